//! Sockets that must let earlier frames leave a device before they send again.
//!
//! A full device has to drain, and a datagram that goes through the kernel must not overtake those
//! on a ring. Nothing here waits: a socket gets a fence, and the stack's polls see it passed.

use std::ops::Range;

use shunt_sys::Clock;
use smallvec::{SmallVec, smallvec};

use super::Rings;
use crate::{MILLISECOND, SocketId};

/// A device that takes longer than this no longer holds up the kernel's datagrams.
const LONGEST_WAIT: u64 = 500 * MILLISECOND;
/// The bounds of the time between two looks at a fence, in microseconds.
const SHORTEST_PAUSE: u64 = 50;
const LONGEST_PAUSE: u64 = MILLISECOND;

pub(super) struct Fence {
    /// `None` once the socket has closed. Its frames must still leave before the process ends.
    owner: Option<SocketId>,
    /// For each slot, where its device's unsent frames have to start.
    marks: SmallVec<[(usize, u64); 2]>,
    since: u64,
}

impl Rings {
    /// Puts a fence behind the frames on every ring that the socket may have sent on.
    pub(crate) fn fence_all(&mut self, id: SocketId, now: u64) {
        let slots = self.slots.iter_mut().enumerate().filter_map(|(index, slot)| {
            let slot = slot.as_deref_mut().filter(|it| it.is_for(None) || it.is_for(Some(id)))?;
            let unsent = slot.ring.device().unsent();
            (!unsent.is_empty()).then_some((index, unsent.end))
        });
        let marks: SmallVec<_> = slots.collect();
        if !marks.is_empty() {
            self.fences.push(Fence { owner: Some(id), marks, since: now });
        }
    }

    /// Puts a fence halfway along a full ring, which is when Linux would wake a sender.
    pub(crate) fn fence_half(&mut self, id: SocketId, slot: usize, now: u64) {
        if self.fences.iter().any(|it| it.owner == Some(id) && it.is_on(slot)) {
            return;
        }
        let Range { start, end } = self.ring(slot).map_or(0..0, |it| it.device().unsent());
        let marks = smallvec![(slot, start + (end - start).div_ceil(2))];
        self.fences.push(Fence { owner: Some(id), marks, since: now });
    }

    /// When the socket got the oldest of its fences that still stand.
    pub(crate) fn fenced_since(&mut self, id: SocketId, clock: &mut Clock) -> Option<u64> {
        self.fences.iter().find(|it| it.owner == Some(id))?;
        self.review_fences(clock.now());
        self.fences.iter().find(|it| it.owner == Some(id)).map(|it| it.since)
    }

    /// Removes the fences that have been passed, or that have stood for too long.
    pub(crate) fn review_fences(&mut self, now: u64) {
        if self.fences.is_empty() {
            return;
        }
        let mut fences = std::mem::take(&mut self.fences);
        for (slot, ring) in self.iter() {
            if fences.iter().any(|it| it.is_on(slot)) {
                let sent = ring.device().unsent().start;
                let is_ahead = |&mut (other, mark): &mut _| other != slot || mark > sent;
                fences.iter_mut().for_each(|fence| fence.marks.retain(is_ahead));
            }
        }
        let is_over = |it: &mut Fence| it.marks.is_empty() || now >= it.since + LONGEST_WAIT;
        self.unfenced.extend(fences.extract_if(.., is_over).filter_map(|it| it.owner));
        self.fences = fences;
    }

    /// A socket that has lost a fence.
    pub(crate) fn take_unfenced(&mut self) -> Option<SocketId> {
        self.unfenced.pop()
    }

    /// How soon the fences should be reviewed, if there are any. A slow device is asked less often.
    pub(crate) fn fence_pause(&self, now: u64) -> Option<u64> {
        let pause = |it: &Fence| now.saturating_sub(it.since) / 8;
        let pauses = self.fences.iter().map(pause).chain(self.unfenced.first().map(|_| 0));
        pauses.min().map(|pause| pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    /// The longest that the present fences can stand.
    pub(super) fn longest_fence(&mut self, now: u64) -> Option<u64> {
        self.review_fences(now);
        self.fences.iter().map(|it| it.since + LONGEST_WAIT - now).max()
    }

    /// The socket has closed, and another may get its number.
    pub(crate) fn disown_fences(&mut self, id: SocketId) {
        self.fences.iter_mut().for_each(|fence| _ = fence.owner.take_if(|owner| *owner == id));
    }

    /// The ring in `slot` has closed, and the next one there numbers its frames anew.
    pub(super) fn remove_fences_from(&mut self, slot: usize) {
        self.fences.iter_mut().for_each(|fence| fence.marks.retain(|mark| mark.0 != slot));
    }
}

impl Fence {
    fn is_on(&self, slot: usize) -> bool {
        self.marks.iter().any(|mark| mark.0 == slot)
    }
}
