//! Following as much of the host's policy for loopback as the process may read.
//!
//! Any user may read traffic control. The firewall, IPsec and BPF programs take `CAP_NET_ADMIN`.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::thread::{CapabilitySet, capabilities};
use shunt_netlink::{Link, Netlink};
use shunt_policy::{Policy, Reader};
use shunt_sys::{Result, option};

use crate::Host;

/// Loopback is every namespace's first interface.
pub(crate) const LOOPBACK: u32 = 1;

/// The service thread's reader, once a connection to a peer on this host has asked for it.
#[derive(Default)]
pub struct Loopback {
    reader: Option<Box<Reader>>,
    is_privileged: bool,
}

impl Loopback {
    /// Whether [`follow`](Self::follow) is to be called twice a second.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.reader.is_some()
    }

    /// Gives `host` a fresh reading. It may be slow, so the caller holds no stack's lock.
    #[cold]
    pub fn follow(&mut self, host: &Host) {
        let _raised = host.raise();
        let policy = self.read();
        host.namespace().loopback_policy = Some(policy);
    }

    fn read(&mut self) -> Result<Arc<Policy>> {
        let is_privileged = capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN);
        if let Some(reader) = self.reader.as_mut().filter(|_| is_privileged == self.is_privileged) {
            reader.follow(true);
            return Ok(reader.policy());
        }
        let open = if is_privileged && governs_network()? {
            Reader::open
        } else {
            Reader::open_unprivileged
        };
        let reader = Box::new(open(Box::new(|link: &Link| link.index == LOOPBACK))?);
        self.is_privileged = is_privileged;
        Ok(self.reader.insert(reader).policy())
    }
}

/// Root of a user namespace has every capability, but none over a network that it did not make.
fn governs_network() -> Result<bool> {
    Ok(option::set(Netlink::open()?.as_fd(), libc::SOL_SOCKET, libc::SO_MARK, 0).is_ok())
}
