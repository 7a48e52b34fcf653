//! What the watcher does for a dead program's connections to peers on the same host.
//!
//! It does what the program's `close` would have: both rings are emptied into the kernel's connection.
//! The peer then gets every byte, and a reset if the program had left some unread.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::Duration;

use shunt_local::{Address, End, Segment, Side};
use shunt_sys::Transient;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::channel::Deadline;

/// A peer that takes longer gets its reset when it does give the kernel those bytes.
const PEER_TIMEOUT: Duration = Duration::from_millis(200);
const PAUSE: Duration = Duration::from_micros(200);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Terms {
    pub(super) peer: Address,
    pub(super) is_host: u32,
}

/// By the keys of their sockets.
#[derive(Default)]
pub(super) struct LocalEnds(BTreeMap<u64, (End, Address)>);

impl LocalEnds {
    pub(super) fn add(&mut self, key: u64, file: Transient, terms: &[u8]) {
        if let (Ok(segment), Ok(terms)) =
            (Segment::map(file.as_fd()), Terms::read_from_bytes(terms))
        {
            let side = if terms.is_host != 0 { Side::Host } else { Side::Guest };
            self.0.insert(key, (End::new(segment, side), terms.peer));
        }
    }

    pub(super) fn remove(&mut self, key: u64) {
        self.0.remove(&key);
    }

    /// Gives each socket what its peer has not read, and asks the peer to do the same.
    pub(super) fn give_back(&mut self, sockets: &BTreeMap<u64, Transient>) {
        self.0.retain(|key, (end, peer)| {
            let Some(socket) = sockets.get(key) else { return false };
            // A failure has reset the connection.
            let _ = end.give_back_after_death(socket.as_fd());
            end.reader().leave();
            peer.ring().is_ok()
        });
    }

    /// Returns once the peers have done that, so that the sockets may close.
    pub(super) fn await_peers(&mut self) {
        let deadline = Deadline::after(PEER_TIMEOUT);
        for (end, _) in self.0.values_mut() {
            while end.reader().look().is_pending() && !deadline.has_passed() {
                std::thread::sleep(PAUSE);
            }
        }
    }
}
