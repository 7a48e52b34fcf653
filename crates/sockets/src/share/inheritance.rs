//! Sockets and sets that a spawned program may have inherited. Nobody adopts such a socket.

use std::os::fd::RawFd;

use super::Share;
use super::arrival::ANY_OF_OWN_USER;
use super::terms::SINCE_SHIFT;

/// The programs that are about to inherit a file.
#[derive(Clone, Copy, Debug)]
pub struct Heirs {
    /// They start at this time or later, in the clock ticks by which `/proc` dates processes.
    pub since: u64,
    /// They run under Shunt, and wait for a connection's hand-back before they use it.
    pub can_wait: bool,
}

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

/// A file that may have heirs, as things stood when it was looked up.
#[derive(Debug)]
pub struct Inheritance {
    /// The file.
    pub identity: Identity,
    share: Share,
    terms: u64,
}

impl Inheritance {
    pub(crate) fn of(share: &Share, identity: Identity) -> Option<Self> {
        share.terms().current().map(|terms| Self { identity, share: share.clone(), terms })
    }

    /// No process that started before this can have inherited it.
    pub fn since(&self) -> u64 {
        self.terms >> SINCE_SHIFT
    }

    /// Whether it may be a socket that came from another process.
    pub fn has_arrived(&self) -> bool {
        self.since() <= ANY_OF_OWN_USER
    }

    /// Whether init, or another user's process, counts as a holder if its descriptors cannot be read.
    pub fn concerns_other_users(&self) -> bool {
        self.since() != ANY_OF_OWN_USER
    }

    /// Ends the inheritance, unless it has been renewed meanwhile.
    pub fn end(&self) {
        self.share.terms().end(self.terms);
    }
}
