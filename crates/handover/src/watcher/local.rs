//! What the watcher does for a program's connections to peers on the same host.
//!
//! After the program's death it does what `close` would have: both rings are emptied into the kernel's
//! connection. The peer then gets every byte, and a reset if the program had left some unread. While the
//! program is stopped, it gives the kernel the bytes that a peer asks back.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use shunt_local::{Address, End, Segment, Side};
use shunt_sys::Transient;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::channel::Deadline;
use super::standby::MappedArena;

/// A peer that takes longer gets its reset when it does give the kernel those bytes.
const PEER_TIMEOUT: Duration = Duration::from_millis(200);
const PAUSE: Duration = Duration::from_micros(200);
/// The pause between two looks for peers that wait, which grows with the connections.
const LEAST_TICK: Duration = Duration::from_millis(50);
const TICK_PER_END: Duration = Duration::from_micros(20);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Terms {
    pub(super) peer: Address,
    pub(super) is_host: u64,
    /// The offset of the program's heartbeat in the shared arena.
    pub(super) heartbeat: u64,
}

#[derive(Default)]
pub(super) struct LocalEnds {
    /// By the keys of their sockets.
    ends: BTreeMap<u64, (End, Address)>,
    shared_arena: MappedArena,
    heartbeat: u64,
    beats: Option<u32>,
    next_tick: Option<Deadline>,
}

impl LocalEnds {
    pub(super) fn add(&mut self, key: u64, file: Transient, terms: &[u8]) {
        if let (Ok(segment), Ok(Terms { peer, is_host, heartbeat })) =
            (Segment::map(file.as_fd()), Terms::read_from_bytes(terms))
        {
            let end = End::new(segment, if is_host != 0 { Side::Host } else { Side::Guest });
            self.ends.insert(key, (end, peer));
            self.heartbeat = heartbeat;
            self.next_tick.get_or_insert_with(|| Deadline::after(LEAST_TICK));
        }
    }

    pub(super) fn remove(&mut self, key: u64) {
        self.ends.remove(&key);
    }

    /// When to call [`tick`](Self::tick).
    pub(super) fn deadline(&self) -> Deadline {
        self.next_tick.unwrap_or(Deadline::NEVER)
    }

    /// Answers the waiting peers of a program whose service thread has not run since the last tick.
    pub(super) fn tick(&mut self, sockets: &BTreeMap<u64, Transient>, arena: BorrowedFd<'_>) {
        if !self.next_tick.is_some_and(|it| it.has_passed()) {
            return;
        }
        self.shared_arena.refresh(arena);
        let beats = self.shared_arena.words(self.heartbeat).map(|words| words.beats()).ok();
        // A ring that is never looked at costs this process no page table.
        let is_silent = std::mem::replace(&mut self.beats, beats) == beats;
        for (key, (end, peer)) in self.ends.iter_mut().take_while(|_| is_silent) {
            if let Some(socket) = sockets.get(key).filter(|_| end.owes_peer()) {
                end.give_back_for_program(socket.as_fd());
                // A peer that is not reached looks again by itself.
                let _ = peer.ring();
            }
        }
        let pause = LEAST_TICK.max(TICK_PER_END * self.ends.len() as u32);
        self.next_tick = (!self.ends.is_empty()).then(|| Deadline::after(pause));
    }

    /// Gives each socket what its peer has not read, and asks the peer to do the same.
    pub(super) fn give_back(&mut self, sockets: &BTreeMap<u64, Transient>) {
        for (key, (end, peer)) in &mut self.ends {
            sockets.get(key).inspect(|socket| end.give_back_for_program(socket.as_fd()));
            end.reader().leave();
            // A peer that has died has a watcher of its own.
            let _ = peer.ring();
        }
    }

    /// Returns once the peers have done that, so that the sockets may close.
    pub(super) fn await_peers(&mut self, sockets: &BTreeMap<u64, Transient>) {
        let deadline = Deadline::after(PEER_TIMEOUT);
        for (key, (end, _)) in &mut self.ends {
            while let Some(socket) = sockets.get(key).filter(|_| end.reader().look().is_pending()) {
                if end.is_stranded(socket.as_fd()) {
                    // A relative of the program's may go on to read the socket. A failure resets it.
                    let _ = end.replay(socket.as_fd(), false);
                    break;
                } else if deadline.has_passed() {
                    break;
                }
                std::thread::sleep(PAUSE);
            }
        }
    }
}
