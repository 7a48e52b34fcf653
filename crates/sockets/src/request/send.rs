//! What a send call offers: its data, its destination and its control messages.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::slice;

use libc::{iovec, msghdr, sockaddr, socklen_t};
use shunt_sys::{Result, probe, raw};

use super::cursor::{ANY_COUNT, IovCursor, WITH_CONTROLS};
use crate::request::{Addressee, ControlPattern, control_messages};
use crate::socket::Culprit;
use crate::{FastPath, SocketHandle, Transfer};

/// libvma's flag for a send that warms the path and puts nothing on the wire.
pub const MSG_DUMMY: i32 = 0x400;
/// The flags that the fast path serves, or that change nothing on the wire.
const SERVED_FLAGS: i32 =
    libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_MORE | libc::MSG_CONFIRM | libc::MSG_EOR;

/// The arguments of one send call, and how far it has come.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    pub(crate) pieces: IovCursor<'a>,
    pub(crate) flags: i32,
    pub(crate) to: Addressee<'a>,
    pub(crate) control: &'a [u8],
    /// Earlier messages of a batch have gone.
    pub(crate) follows_others: bool,
    /// When it began to wait for the socket's earlier datagrams to leave.
    pub(crate) fenced_at: Option<u64>,
}

impl<'a> SendRequest<'a> {
    #[inline(always)]
    fn of(pieces: IovCursor<'a>, flags: i32) -> Self {
        Self {
            pieces,
            flags,
            to: Addressee::NONE,
            control: &[],
            follows_others: false,
            fenced_at: None,
        }
    }

    /// # Safety
    /// As for send(2), while the value lives.
    #[inline(always)]
    pub unsafe fn new(buffer: *const c_void, len: usize, flags: i32) -> Self {
        // SAFETY: the caller vouches for the buffer, which a send only reads.
        Self::of(unsafe { IovCursor::one(buffer.cast_mut().cast(), len) }, flags)
    }

    /// # Safety
    /// As for writev(2), while the value lives.
    #[inline]
    pub unsafe fn from_vectors(vectors: *const iovec, count: usize, flags: i32) -> Self {
        // SAFETY: the caller vouches for the vectors.
        Self::of(unsafe { IovCursor::many(vectors, count) }, flags)
    }

    /// # Safety
    /// As for sendmsg(2), while the value lives.
    #[inline]
    pub unsafe fn from_message(header: &msghdr, flags: i32) -> Self {
        // SAFETY: the caller vouches for all that the header points at.
        unsafe {
            let mut request = Self::from_vectors(header.msg_iov, header.msg_iovlen, flags);
            request.to = Addressee::of_message(header);
            match (header.msg_control.cast::<u8>(), header.msg_controllen) {
                (_, 0) => {}
                (start, len) if len <= i32::MAX as usize && probe::can_read(start, len) => {
                    request.control = slice::from_raw_parts(start, len)
                }
                _ => request.pieces.faulty = true,
            }
            request
        }
    }

    /// As [`from_message`](Self::from_message), if its vectors are plainly valid.
    ///
    /// # Safety
    /// The same, and it has `COUNT` vectors and no control messages.
    #[inline(always)]
    pub(crate) unsafe fn exactly<const COUNT: usize>(header: &msghdr, flags: i32) -> Option<Self> {
        // SAFETY: this function's contract.
        unsafe {
            let request = Self::of(IovCursor::exactly::<COUNT>(header.msg_iov)?, flags);
            Some(Self { to: Addressee::of_message(header), ..request })
        }
    }

    /// As [`exactly`](Self::exactly), if its control messages are few and can be read.
    ///
    /// # Safety
    /// As for [`from_message`](Self::from_message), and it has one vector.
    #[inline(always)]
    pub(crate) unsafe fn with_controls(header: &msghdr, flags: i32) -> Option<Self> {
        let (start, len) = (header.msg_control.cast::<u8>(), header.msg_controllen);
        (ControlPattern::fits(len) && probe::can_read(start, len)).then_some(())?;
        // SAFETY: this function's contract.
        unsafe {
            let control = slice::from_raw_parts(start, len);
            Some(Self { control, ..Self::exactly::<1>(header, flags)? })
        }
    }

    /// The [fast path](Transfer::fast_path) of a message, compiled for its number of vectors.
    ///
    /// # Safety
    /// As for [`from_message`](Self::from_message). It has `COUNT` vectors and no control messages,
    /// unless that is [`ANY_COUNT`] or [`WITH_CONTROLS`].
    #[inline(always)]
    pub unsafe fn fast_path_of<const COUNT: usize>(
        header: &msghdr,
        flags: i32,
        socket: &mut SocketHandle<'_>,
    ) -> FastPath {
        // SAFETY: this function's contract.
        unsafe {
            let request = match COUNT {
                ANY_COUNT => return Self::join(header, flags, socket.reborrow()),
                WITH_CONTROLS => Self::with_controls(header, flags),
                _ => Self::exactly::<COUNT>(header, flags),
            };
            let Some(request) = request else { return FastPath::Declined };
            request.fast_path(socket)
        }
    }

    /// Takes the fast path with any message in one piece, which is a copy if it had several.
    #[inline(never)]
    unsafe fn join(header: &msghdr, flags: i32, mut socket: SocketHandle<'_>) -> FastPath {
        const LONGEST_JOINED: usize = 1472;
        // SAFETY: the caller vouches for the header.
        let mut request = unsafe { SendRequest::from_message(header, flags) };
        let (mut joined, len) = (MaybeUninit::<[u8; LONGEST_JOINED]>::uninit(), request.len());
        if request.is_unusual() {
            return FastPath::Declined;
        }
        let (mut piece, mut start) = (request.take(len), joined.as_mut_ptr().cast::<u8>());
        if piece.len() == len && len != 0 {
            start = piece.as_ptr().cast_mut();
        } else if len > LONGEST_JOINED {
            return FastPath::Declined;
        } else {
            while !piece.is_empty() {
                // SAFETY: the pieces have `len` bytes together, for which there is room.
                unsafe { shunt_sys::copy_any(piece, start.add(request.pieces.done - piece.len())) };
                piece = request.take(request.len());
            }
        }
        // SAFETY: the bytes outlive the request, which only reads them.
        request.pieces = unsafe { IovCursor::one(start, request.pieces.done) };
        request.fast_path(&mut socket)
    }

    /// Names the receiver.
    ///
    /// # Safety
    /// As for sendto(2), while the value lives.
    #[inline(always)]
    pub unsafe fn with_destination(mut self, address: *const sockaddr, len: socklen_t) -> Self {
        // SAFETY: the caller vouches for the address.
        self.to = unsafe { Addressee::new(address, len) };
        self
    }

    /// Marks this as a later message of a batch.
    pub fn following_others(self, follows_others: bool) -> Self {
        Self { follows_others, ..self }
    }

    /// The bytes that are left to send.
    pub fn len(&self) -> usize {
        self.pieces.remaining
    }

    /// Whether its buffers are valid and hold nothing.
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// What the call returns, if it is a valid dummy send.
    #[inline(always)]
    pub fn dummy_len(&self) -> Option<usize> {
        (self.has(MSG_DUMMY) && !self.pieces.is_invalid()).then(|| self.len())
    }

    /// The descriptors that it passes with `SCM_RIGHTS`.
    pub fn passed_descriptors(&self) -> impl Iterator<Item = RawFd> {
        control_messages(self.control)
            .flatten()
            .filter(|&(level, kind, _)| (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS))
            .flat_map(|(.., value)| value.as_chunks().0.iter().map(|fd| RawFd::from_ne_bytes(*fd)))
    }

    /// Whether it has anything that the fast path does not serve.
    #[inline(always)]
    pub(crate) fn is_unusual(&self) -> bool {
        self.pieces.is_invalid() | (self.flags & !SERVED_FLAGS != 0)
    }

    /// What makes it unusual.
    pub(crate) fn culprit(&self) -> Culprit {
        let first = || control_messages(self.control).next().flatten();
        match self.flags & !SERVED_FLAGS {
            0 if self.pieces.is_invalid() || self.to.is_invalid() => Culprit::INVALID,
            0 => {
                first().map_or(Culprit::INVALID, |(level, kind, _)| Culprit::Message((level, kind)))
            }
            flags => Culprit::Flags(flags),
        }
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: i32) -> bool {
        self.flags & flag != 0
    }

    /// The whole message, if it has at most two pieces and `limit` bytes, has no sequel, and asks
    /// for nothing unusual.
    #[inline(always)]
    pub(crate) fn plain(&self, limit: u16) -> Option<[&'a [u8]; 2]> {
        let is_plain =
            self.flags & !(SERVED_FLAGS & !libc::MSG_MORE) == 0 && self.control.is_empty();
        if !is_plain
            || self.len() > limit.into()
            || !self.pieces.is_plainly_valid()
            || self.pieces.done != 0
        {
            return None;
        }
        self.pieces.as_pair()
    }

    /// The next contiguous bytes, `limit` at most. The call must not be unusual.
    #[inline(always)]
    pub(crate) fn take(&mut self, limit: usize) -> &'a [u8] {
        match self.pieces.advance(limit) {
            (_, 0) => &[],
            // SAFETY: the constructor's caller vouched for the piece.
            (start, len) => unsafe { slice::from_raw_parts(start, len) },
        }
    }

    /// Gives the kernel the next `len` bytes, without blocking.
    pub(crate) fn send_to_kernel(&self, fd: BorrowedFd<'_>, mut len: usize) -> Result<usize> {
        let (mut vectors, (name, name_len)) = (self.pieces.vectors(), self.to.as_raw());
        for vector in &mut vectors {
            vector.iov_len = vector.iov_len.min(len);
            len -= vector.iov_len;
        }
        // SAFETY: all zeros is a valid header. The constructor's caller vouched for every pointer.
        unsafe {
            let mut message: msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len());
            (message.msg_name, message.msg_namelen) =
                (name.cast_mut().cast(), name_len as socklen_t);
            (message.msg_control, message.msg_controllen) =
                (self.control.as_ptr().cast_mut().cast(), self.control.len());
            let flags = (self.flags | libc::MSG_DONTWAIT) as usize;
            raw::syscall(
                libc::SYS_sendmsg,
                [fd.as_raw_fd() as usize, &raw const message as usize, flags],
            )
        }
    }
}
