//! The one message that each end of a lease sends, with the proof that its sender is privileged.
//!
//! Anyone can bind or connect to an abstract address. The proof is a socket that the sender has
//! made, with `SO_DEBUG` on. That takes `CAP_NET_ADMIN`, gives its receiver no power, and is no
//! proof for another process, because the kernel records who made the socket.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::geteuid;
use shunt_sys::{Errno, Result, Transient, option};
use zerocopy::IntoBytes;

const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(4));
/// Linux 6.5.
const SO_PEERPIDFD: i32 = 77;

/// Sends a number and some descriptors.
pub(super) fn send(channel: BorrowedFd<'_>, number: u32, fds: &[BorrowedFd<'_>]) -> Result<()> {
    let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let [proof, _other] = <[OwnedFd; 2]>::from(pair?).map(Transient::from);
    option::set(&proof, libc::SOL_SOCKET, libc::SO_DEBUG, 1)?;
    let fds = [fds, &[proof.as_fd()]].concat();
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    let parts = [IoSlice::new(number.as_bytes())];
    net::sendmsg(channel, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Receives what [`send`] has sent. It gives `EPIPE` if the other end has closed, and `EACCES`
/// unless that end is privileged and this user's.
pub(super) fn receive<const FDS: usize>(
    channel: BorrowedFd<'_>,
) -> Result<(u32, [Transient; FDS])> {
    let (mut number, mut space) = (0_u32, [MaybeUninit::uninit(); CONTROL_LEN]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let (parts, flags) = (&mut [IoSliceMut::new(number.as_mut_bytes())], RecvFlags::CMSG_CLOEXEC);
    let len = net::recvmsg(channel, parts, &mut control, flags)?.bytes;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights.map(Transient::from));
        }
    }
    if len == 0 {
        return Err(Errno::PIPE);
    }
    let peer = peer_of_this_user(channel)?;
    fds.pop().filter(|proof| is_proof_by(proof.as_fd(), peer)).ok_or(Errno::ACCESS)?;
    Ok((number, fds.try_into().map_err(|_| Errno::PROTO)?))
}

/// The process at the other end, if it is this user's and in this PID namespace.
pub(super) fn peer_of_this_user(socket: BorrowedFd<'_>) -> Result<u32> {
    let mut credentials = [0_u32; 3];
    option::get_bytes(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, credentials.as_mut_bytes())?;
    let [pid, user, _group] = credentials;
    (pid != 0 && user == geteuid().as_raw()).then_some(pid).ok_or(Errno::ACCESS)
}

fn is_proof_by(proof: BorrowedFd<'_>, pid: u32) -> bool {
    // The ID of a process that has ended may be another's now.
    let has_living_maker = || {
        let Ok(maker) = option::get(proof, libc::SOL_SOCKET, SO_PEERPIDFD) else { return false };
        // SAFETY: the kernel has just made this descriptor.
        let maker = Transient::from(unsafe { OwnedFd::from_raw_fd(maker) });
        await_input(maker.as_fd(), 0) == Err(Errno::TIMEDOUT)
    };
    option::get(proof, libc::SOL_SOCKET, libc::SO_DEBUG) == Ok(1)
        && peer_of_this_user(proof) == Ok(pid)
        && has_living_maker()
}

/// Waits until `fd` is readable or has closed, or else gives `ETIMEDOUT`.
pub(super) fn await_input(fd: BorrowedFd<'_>, seconds: i64) -> Result<()> {
    let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let wait = || poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], Some(&timeout));
    (rustix::io::retry_on_intr(wait)? != 0).then_some(()).ok_or(Errno::TIMEDOUT)
}
