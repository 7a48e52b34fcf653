//! A socket that has come from another process, over `exec` or with `SCM_RIGHTS`.
//!
//! Its holders share no record, so it counts as inherited by every process until a search of `/proc`
//! finds that none holds it. No search shows a copy that is still on its way to a process. So each
//! receiver gives the socket a new Fast Open key, which only a listener uses, and the others notice.

use std::os::fd::BorrowedFd;

use libc::{SOL_TCP, TCP_FASTOPEN_KEY};
use rustix::fs::fstat;
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use shunt_sys::option;

use super::Heirs;

/// Any process may hold the socket.
const ANY_PROCESS: u64 = 0;
/// The same, but this process's user made it. So init and other users' processes are taken not to hold
/// it, if their descriptors cannot be read.
pub(super) const ANY_OF_OWN_USER: u64 = 1;

/// The socket as it was when the latest receiver got it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    key: [u8; 16],
    is_own_users: bool,
}

impl Arrival {
    /// Tells the socket's other holders that this process has it too.
    pub fn announce(fd: BorrowedFd<'_>) -> Option<Self> {
        // The key is random as the kernel's own is, in case the socket does become a listener.
        let mut key = [0; 16];
        getrandom(&mut key, GetRandomFlags::INSECURE).ok()?;
        option::set_bytes(fd, SOL_TCP, TCP_FASTOPEN_KEY, &key).ok()?;
        Self::with_key(fd, key)
    }

    /// The arrival that has followed this one, if there is any.
    pub(crate) fn later(self, fd: BorrowedFd<'_>) -> Option<Self> {
        let mut key = self.key;
        option::get_bytes(fd, SOL_TCP, TCP_FASTOPEN_KEY, &mut key).ok()?;
        if key == self.key { None } else { Self::with_key(fd, key) }
    }

    fn with_key(fd: BorrowedFd<'_>, key: [u8; 16]) -> Option<Self> {
        Some(Self { key, is_own_users: fstat(fd).ok()?.st_uid == geteuid().as_raw() })
    }

    /// The processes that may hold the socket.
    pub(crate) fn heirs(self) -> Heirs {
        let since = if self.is_own_users { ANY_OF_OWN_USER } else { ANY_PROCESS };
        Heirs { since, can_wait: false }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn each_receiver_is_noticed_and_leaves_the_sockets_times_alone() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let fd = connection.as_fd();
        let times = || fstat(fd).map(|it| [it.st_atime, it.st_mtime, it.st_ctime]).unwrap();
        let before = times();

        let first = Arrival::announce(fd).unwrap();
        assert_eq!(first.later(fd), None);
        let second = Arrival::announce(fd).unwrap();

        assert_eq!((first.later(fd), times()), (Some(second), before));
    }
}
