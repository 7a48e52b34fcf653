//! Lending sockets to programs that may have inherited them. Nobody adopts what is on loan.

use std::os::fd::RawFd;

use shunt_stats::Reason;

use crate::share::Share;
use crate::share::terms::RENEWAL_BITS;
use crate::socket::Socket;
use crate::{Sharing, SocketId, Stack};

/// How to recognise a file among another process's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// A socket.
    Socket {
        /// Its inode number.
        inode: u64,
    },
    /// An epoll set. They all have one inode.
    Set {
        /// This process's descriptor for it.
        fd: RawFd,
    },
}

/// A loan, as it stood when it was looked up.
#[derive(Debug)]
pub struct Inheritance {
    /// What is lent.
    pub identity: Identity,
    share: Share,
    terms: u64,
}

impl Inheritance {
    pub(crate) fn of(share: &Share, identify: impl FnOnce() -> Option<Identity>) -> Option<Self> {
        let terms = share.terms().current()?;
        Some(Self { identity: identify()?, share: share.clone(), terms })
    }

    /// No process that started before this can have inherited it.
    pub fn since(&self) -> u64 {
        self.terms >> RENEWAL_BITS
    }

    /// Ends it, unless it has been renewed meanwhile.
    pub fn end(&self) {
        self.share.terms().end(self.terms);
    }
}

impl Socket {
    fn loan(&self) -> Option<Inheritance> {
        Inheritance::of(self.share.as_ref()?, || {
            rustix::fs::fstat(self.fd())
                .ok()
                .map(|status| Identity::Socket { inode: status.st_ino })
        })
    }
}

impl Stack {
    /// Lends the socket to the processes that start from `since` on.
    pub fn lend(&mut self, id: SocketId, since: u64, sharing: &mut Sharing) {
        let unrecorded = |socket: &Socket| socket.share.is_none() && !socket.is_disabled();
        if self.sockets.get(id).is_some_and(unrecorded) {
            self.hand_back(id, Reason::Inherited);
            match (self.sockets.get_mut(id), sharing.record()) {
                (Some(socket), Some(share)) => socket.share.insert(share).join(),
                _ => self.disable(id, Reason::Inherited),
            }
        }
        self.renew_inheritance(id, since);
        self.park_unread(id);
    }

    /// As [`lend`](Self::lend) for a socket that has a record, leaving the hand-back to its owner.
    pub fn renew_inheritance(&self, id: SocketId, since: u64) {
        self.share_of(id).inspect(|share| share.lend(since));
    }

    /// Whether no process has the socket adopted, as far as a loan requires.
    pub fn is_handed_over(&self, id: SocketId) -> bool {
        self.share_of(id).is_none_or(|share| !share.is_owned())
    }

    /// Whether the end of a loan, its own or an epoll set's, could get the socket adopted.
    pub fn awaits_heirs(&self, id: SocketId) -> bool {
        let is_lent = |socket: &Socket| {
            socket.share.as_ref().is_some_and(Share::is_lent)
                || socket.interests.iter().any(|interest| interest.set.loan().is_some())
        };
        self.sockets.get(id).is_some_and(is_lent) && self.host.check_adopting().is_ok()
    }

    /// The loans of the sockets that could otherwise be adopted.
    pub fn loans(&self) -> impl Iterator<Item = Inheritance> {
        self.sockets.iter().filter(|socket| !socket.is_disabled()).filter_map(Socket::loan)
    }
}
