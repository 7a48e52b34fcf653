//! Writing a stream's bytes into a socket that is being rebuilt.
//!
//! If the program has asked for send timestamps, the kernel must make those that are still owed,
//! and none for the writes of the hand-back itself.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{SO_TIMESTAMPING, SOL_SOCKET};
use rustix::net::{self, SendFlags};
use shunt_sys::{Errno, Result, option, raw};
use shunt_tcp::Seq;

use crate::Stream;

/// The control message that replaces the socket's `SOF_TIMESTAMPING_TX_*` flags for one write.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    flags: u32,
}

/// Writes the send ring's bytes from `start` to `end`.
pub(crate) fn write_sent(
    fd: BorrowedFd<'_>,
    stream: &Stream,
    mut start: Seq,
    end: Seq,
) -> Result<()> {
    let slices = |start: Seq, end: Seq| stream.send_ring().slices(start, (end - start) as usize);
    for request in stream.owed_stamps() {
        if (1..=end - start).contains(&(request.end - start)) {
            let [first, second] = slices(start, request.end);
            let (earlier, last) = if second.is_empty() { (second, first) } else { (first, second) };
            write(fd, earlier, Some(0))?;
            write(fd, last, Some(request.flags))?;
            start = request.end;
        }
    }
    write_all(fd, slices(start, end))
}

/// Writes bytes that get no timestamp.
pub(crate) fn write_all(fd: BorrowedFd<'_>, slices: [&[u8]; 2]) -> Result<()> {
    let has_bytes = slices.iter().any(|bytes| !bytes.is_empty());
    let is_stamped = has_bytes && option::get(fd, SOL_SOCKET, SO_TIMESTAMPING)? != 0;
    slices.into_iter().try_for_each(|bytes| write(fd, bytes, is_stamped.then_some(0)))
}

fn write(fd: BorrowedFd<'_>, mut bytes: &[u8], stamps: Option<u32>) -> Result<()> {
    const FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
    while !bytes.is_empty() {
        let taken = match stamps {
            None => net::send(fd, bytes, FLAGS),
            Some(0) => send_stamped(fd, bytes, 0, FLAGS),
            // A buffer has one request, so later bytes must start another buffer.
            Some(stamps) => send_stamped(fd, bytes, stamps, FLAGS | SendFlags::EOR),
        };
        match taken? {
            0 => return Err(Errno::NOBUFS),
            taken => bytes = &bytes[taken..],
        }
    }
    Ok(())
}

fn send_stamped(fd: BorrowedFd<'_>, bytes: &[u8], stamps: u32, flags: SendFlags) -> Result<usize> {
    let cmsg_len = size_of::<libc::cmsghdr>() + size_of::<u32>();
    let header = libc::cmsghdr { cmsg_len, cmsg_level: SOL_SOCKET, cmsg_type: SO_TIMESTAMPING };
    let mut control = Control { header, flags: stamps };
    let mut vector =
        libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: all zeros is a valid header. It then points at live values, which the kernel only reads.
    unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
        (message.msg_control, message.msg_controllen) = ((&raw mut control).cast(), cmsg_len);
        let arguments =
            [fd.as_raw_fd() as usize, &raw const message as usize, flags.bits() as usize];
        raw::syscall(libc::SYS_sendmsg, arguments)
    }
}
