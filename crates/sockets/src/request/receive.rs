//! Where a receive call wants its data, its sender's address and its control messages.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use libc::{iovec, msghdr, sockaddr, socklen_t};
use shunt_sys::{Result, probe, raw};

use super::cursor::{ANY_COUNT, IovCursor, WITH_CONTROLS};
use crate::request::Controls;
use crate::request::Name;
use crate::socket::{Culprit, Socket};
use crate::transfer::WithControls;
use crate::{FastPath, SocketHandle, Transfer};

/// The flags that the fast path serves, or that mean nothing to a receive.
const SERVED_FLAGS: i32 = libc::MSG_PEEK
    | libc::MSG_TRUNC
    | libc::MSG_DONTWAIT
    | libc::MSG_WAITALL
    | libc::MSG_NOSIGNAL
    | libc::MSG_CMSG_CLOEXEC;

/// The arguments of one receive call, and how far it has come.
#[derive(Clone, Copy, Debug)]
pub struct RecvRequest<'a> {
    pub(crate) pieces: IovCursor<'a>,
    pub(crate) flags: i32,
    /// The bytes that satisfy a stream's reader.
    pub(crate) goal: usize,
    /// The bytes that a peek has copied, which do not move the position.
    pub(crate) peeked: usize,
    /// Earlier messages of a batch are in hand, so a pending error must wait for the next call.
    pub(crate) follows_others: bool,
    name: *mut u8,
    name_len: *mut socklen_t,
    header: *mut msghdr,
    /// The size of the control buffer. Each attempt overwrites the header's own field.
    control_room: usize,
}

impl<'a> RecvRequest<'a> {
    #[inline(always)]
    fn of(pieces: IovCursor<'a>, flags: i32) -> Self {
        let (name, name_len, header) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let (goal, peeked, follows_others, control_room) = Default::default();
        Self { pieces, flags, goal, peeked, follows_others, name, name_len, header, control_room }
    }

    /// # Safety
    /// As for recv(2), while the value lives.
    #[inline(always)]
    pub unsafe fn new(buffer: *mut c_void, len: usize, flags: i32) -> Self {
        // SAFETY: the caller vouches for the buffer.
        Self::of(unsafe { IovCursor::one(buffer.cast(), len) }, flags)
    }

    /// # Safety
    /// As for readv(2), while the value lives.
    #[inline]
    pub unsafe fn from_vectors(vectors: *const iovec, count: usize, flags: i32) -> Self {
        // SAFETY: the caller vouches for the vectors.
        Self::of(unsafe { IovCursor::many(vectors, count) }, flags)
    }

    /// # Safety
    /// As for recvmsg(2), while the value lives; `header` is not null.
    #[inline]
    pub unsafe fn from_message(header: *mut msghdr, flags: i32) -> Self {
        // SAFETY: the caller vouches for the header and all that it points at.
        unsafe {
            Self::in_message(
                IovCursor::many((*header).msg_iov, (*header).msg_iovlen),
                header,
                flags,
            )
        }
    }

    /// `pieces` are the header's vectors.
    #[inline(always)]
    unsafe fn in_message(mut pieces: IovCursor<'a>, header: *mut msghdr, flags: i32) -> Self {
        // SAFETY: the caller vouches for the header.
        let (&msghdr { msg_name, msg_namelen, msg_controllen, .. }, name_len) =
            unsafe { (&*header, &raw mut (*header).msg_namelen) };
        if !msg_name.is_null() && (msg_namelen as i32) < 0 {
            shunt_sys::cold_path();
            pieces.faulty = true;
        }
        let (name, control_room) = (msg_name.cast(), msg_controllen);
        Self { header, control_room, name, name_len, ..Self::of(pieces, flags) }
    }

    /// As [`from_message`](Self::from_message), if its vectors are plainly valid.
    ///
    /// # Safety
    /// The same, and it has `COUNT` vectors.
    #[inline(always)]
    pub(crate) unsafe fn exactly<const COUNT: usize>(
        header: *mut msghdr,
        flags: i32,
    ) -> Option<Self> {
        // SAFETY: this function's contract.
        unsafe {
            Some(Self::in_message(IovCursor::exactly::<COUNT>((*header).msg_iov)?, header, flags))
        }
    }

    /// The [fast path](Transfer::fast_path) of a message, compiled for its number of vectors.
    ///
    /// # Safety
    /// As for [`from_message`](Self::from_message). It has `COUNT` vectors, unless that is
    /// [`ANY_COUNT`] or [`WITH_CONTROLS`].
    #[inline(always)]
    pub unsafe fn fast_path_of<const COUNT: usize>(
        header: *mut msghdr,
        flags: i32,
        socket: &mut SocketHandle<'_>,
    ) -> FastPath {
        // SAFETY: this function's contract.
        let request = unsafe {
            match COUNT {
                ANY_COUNT => Some(Self::from_message(header, flags)),
                WITH_CONTROLS => Self::exactly::<1>(header, flags),
                _ => Self::exactly::<COUNT>(header, flags),
            }
        };
        match request {
            Some(request) if COUNT == WITH_CONTROLS => socket
                .receive_fast(&WithControls(request), |it| request.must_fail(it))
                .unwrap_or_else(
                    #[inline(always)]
                    // SAFETY: this function's contract.
                    || unsafe { Self::fast_path_of_stream(header, flags, socket.reborrow()) },
                ),
            Some(request) => request.fast_path(socket),
            None => FastPath::Declined,
        }
    }

    /// A connection that is on the fast path has no control messages to give.
    ///
    /// # Safety
    /// As for [`exactly`](Self::exactly), with one vector.
    #[inline(never)]
    unsafe fn fast_path_of_stream(
        header: *mut msghdr,
        flags: i32,
        mut socket: SocketHandle<'_>,
    ) -> FastPath {
        if socket.is_udp() {
            return FastPath::Declined;
        }
        // SAFETY: this function's contract.
        unsafe { Self::fast_path_of::<1>(header, flags, &mut socket) }
    }

    /// Whether finding nothing on `socket` ends it with `EAGAIN`.
    #[inline(always)]
    pub(crate) fn must_fail(&self, socket: &Socket) -> bool {
        self.pieces.done == 0 && (socket.options.nonblocking || self.has(libc::MSG_DONTWAIT))
    }

    /// Also asks for the sender's address.
    ///
    /// # Safety
    /// As for recvfrom(2), while the value lives.
    #[inline(always)]
    pub unsafe fn with_source(mut self, name: *mut sockaddr, len: *mut socklen_t) -> Self {
        if !name.is_null() {
            // SAFETY: any bytes are a length.
            if unsafe { probe::read(len) }.is_none_or(|len| (len as i32) < 0) {
                shunt_sys::cold_path();
                self.pieces.faulty = true;
            }
            (self.name, self.name_len) = (name.cast(), len);
        }
        self
    }

    /// Marks this as a later message of a batch.
    pub fn following_others(self, follows_others: bool) -> Self {
        Self { follows_others, ..self }
    }

    #[inline(always)]
    pub(crate) fn has_control_room(&self) -> bool {
        self.control_room != 0
    }

    /// Whether its buffers are valid and hold nothing.
    pub fn has_no_room(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The call's flags and the room that is left, unless only the kernel can serve it.
    pub fn request(&self) -> Option<(i32, usize)> {
        (!self.is_unusual()).then_some((self.flags, self.pieces.remaining))
    }

    /// Adds a stream's bytes, and returns how many there are now.
    pub fn append(&mut self, bytes: &[u8]) -> usize {
        if self.is_unusual() {
            return 0;
        } else if self.has(libc::MSG_TRUNC) {
            self.pieces.skip(bytes.len());
        } else {
            self.put(bytes);
        }
        self.put_no_details();
        self.pieces.done
    }

    #[inline(always)]
    pub(crate) fn is_unusual(&self) -> bool {
        self.pieces.is_invalid() | (self.flags & !SERVED_FLAGS != 0)
    }

    /// What makes it unusual.
    pub(crate) fn culprit(&self) -> Culprit {
        match self.flags & !SERVED_FLAGS {
            0 => Culprit::INVALID,
            flags => Culprit::Flags(flags),
        }
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: i32) -> bool {
        self.flags & flag != 0
    }

    /// Notes how much of a stream satisfies it, given `SO_RCVLOWAT`.
    #[inline(always)]
    pub(crate) fn set_goal(&mut self, low_water: usize) {
        let whole = self.pieces.remaining + self.pieces.done;
        self.goal = if self.has(libc::MSG_WAITALL) { whole } else { low_water.min(whole) }.max(1);
    }

    /// The room that is left, if it is valid and asks for nothing but data.
    #[inline(always)]
    pub(crate) fn plain_room(&self) -> Option<usize> {
        const PLAIN_FLAGS: i32 = SERVED_FLAGS & !(libc::MSG_PEEK | libc::MSG_TRUNC);
        (self.flags & !PLAIN_FLAGS == 0 && self.pieces.is_plainly_valid())
            .then_some(self.pieces.remaining)
    }

    /// Copies as much of `bytes` as there is room for. The call must not be unusual.
    #[inline(always)]
    pub(crate) fn put(&mut self, bytes: &[u8]) {
        // SAFETY: the constructor's caller vouched for each piece.
        unsafe { self.pieces.scatter(bytes) }
    }

    /// Gives it a datagram, cut short if need be, and returns the call's result.
    #[inline(always)]
    pub(crate) fn put_datagram(
        &mut self,
        payload: &[u8],
        source: Name,
        controls: impl FnOnce(&mut Controls<'_>),
    ) -> usize {
        let (len, room) = (payload.len(), self.pieces.remaining);
        self.put(payload);
        self.put_source(|| Some(source));
        self.put_details(if len > room { libc::MSG_TRUNC } else { 0 }, controls);
        if self.has(libc::MSG_TRUNC) { len } else { len.min(room) }
    }

    /// Reports the sender, if asked to. A stream has none.
    #[inline(always)]
    pub(crate) fn put_source(&mut self, source: impl FnOnce() -> Option<Name>) {
        if self.name.is_null() {
            return;
        }
        // SAFETY: the constructor's caller vouched for the length, and for that many bytes.
        unsafe {
            match source() {
                Some(name) => name.write(self.name, &mut *self.name_len),
                None => *self.name_len = 0,
            }
        }
    }

    /// Reports the message's flags, and the control messages that `fill` adds.
    #[inline(always)]
    pub(crate) fn put_details(&mut self, flags: i32, fill: impl FnOnce(&mut Controls<'_>)) {
        // SAFETY: the constructor's caller vouched for the header.
        let Some(header) = (unsafe { self.header.as_mut() }) else { return };
        header.msg_flags = flags | self.flags & libc::MSG_CMSG_CLOEXEC;
        // SAFETY: and for its control buffer.
        fill(&mut unsafe { Controls::new(header, self.control_room) });
    }

    /// Lets `fill` write the control messages anew, given those that the kernel has just written.
    pub(crate) fn rewrite_controls(&mut self, fill: impl FnOnce(&[u8], &mut Controls<'_>)) {
        // SAFETY: the constructor's caller vouched for the header.
        let Some(header) = (unsafe { self.header.as_ref() }) else { return };
        let old = match header.msg_controllen {
            0 => Vec::new(),
            // SAFETY: the kernel has written that much of the control buffer.
            len => unsafe { std::slice::from_raw_parts(header.msg_control.cast(), len) }.to_vec(),
        };
        self.put_details(header.msg_flags, |controls| fill(&old, controls));
    }

    /// Reports what a stream's bytes and a socket's end have: no sender, flags or control messages.
    #[inline(always)]
    pub(crate) fn put_no_details(&mut self) {
        self.put_source(|| None);
        self.put_details(0, |_| {});
    }

    /// Receives from the kernel into what room is left, without blocking.
    pub(crate) fn receive_from_kernel(&mut self, fd: BorrowedFd<'_>) -> Result<usize> {
        let mut vectors = self.pieces.vectors();
        // SAFETY: all zeros is a valid header. The constructor's caller vouched for every pointer.
        unsafe {
            let mut message: msghdr = self.header.as_ref().copied().unwrap_or(std::mem::zeroed());
            (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len());
            (message.msg_name, message.msg_namelen) =
                (self.name.cast(), if self.name.is_null() { 0 } else { *self.name_len });
            message.msg_controllen = self.control_room;
            let flags = (self.flags | libc::MSG_DONTWAIT) as usize;
            let len = raw::syscall(
                libc::SYS_recvmsg,
                [fd.as_raw_fd() as usize, &raw mut message as usize, flags],
            )?;
            if let Some(header) = self.header.as_mut() {
                (header.msg_controllen, header.msg_flags) =
                    (message.msg_controllen, message.msg_flags);
            }
            if !self.name.is_null() {
                *self.name_len = message.msg_namelen;
            }
            Ok(len)
        }
    }
}
