//! A stack's table of rings: one that sockets share on each interface, and one for each paced socket.

mod commands;
mod fences;
mod forecast;
mod ipoib;
mod opening;
mod slot;

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::thread::{Timespec, nanosleep};
use shunt_device::FlowKey;
use shunt_ring::Ring;
use shunt_stats::Reason;
use shunt_sys::Clock;

pub(crate) use self::commands::PROVISIONAL;
pub use self::commands::RuleChanges;
use self::fences::Fence;
use self::forecast::Forecast;
pub use self::opening::OpenedRing;
pub(crate) use self::opening::{Hop, Need, Opener};
pub(crate) use self::slot::RingSlot;
use crate::network::Network;
use crate::readiness::Sleepers;
use crate::review::{LinkState, News};
use crate::{HashMap, Host, SECOND, SleepList, SocketId};

/// How long an interface without a ring is left alone, unless it changes.
const RETRY_AFTER: u64 = 5 * SECOND;

/// How long rings stay open once the kernel has been found to be faster. Opening one again can hold a
/// call up, so this doubles with each closing, to about a minute.
const SHUNNED_FOR: u64 = SECOND / 4;
const LONGEST_SHUNNED: u64 = 256 * SHUNNED_FOR;

/// Why an interface has no ring.
enum Absence {
    Opening,
    Refused { reason: Reason, until: u64 },
}

/// A ring is known by its slot's index.
pub(crate) struct Rings {
    /// A closed ring leaves a gap, so that the others keep their indices.
    slots: Vec<Option<Box<RingSlot>>>,
    /// Shared rings that have left their slots. Queued datagrams may still need their clocks.
    retired: Vec<(usize, Box<RingSlot>)>,
    absent: HashMap<u32, Absence>,
    /// For each slot, the sum of the receive buffers of the UDP sockets that it brings datagrams.
    backlogs: HashMap<usize, usize>,
    forecast: Forecast,
    /// The oldest first.
    fences: Vec<Fence>,
    /// The sockets whose fences have gone, and that have yet to be told.
    unfenced: Vec<SocketId>,
    /// The sockets that wait for a device's commands.
    awaiting: Vec<SocketId>,
    /// For each socket's number, the flow and the slot of a rule that has outlived its hand-back.
    departed: HashMap<u32, (FlowKey, usize)>,
    /// The sockets that have found a ring still opening, and those for which one has opened since.
    postponed: BTreeSet<SocketId>,
    resumable: BTreeSet<SocketId>,
    /// When a socket was left to the kernel because that is faster, if none has wanted a ring since.
    shunned_at: Option<u64>,
    /// How long after that the idle rings close.
    patience: u64,
    sleepers: Sleepers,
    host: &'static Host,
    stack: u8,
}

impl Rings {
    pub(crate) fn new(stack: u8, host: &'static Host) -> Self {
        Self {
            slots: Vec::new(),
            retired: Vec::new(),
            absent: HashMap::default(),
            backlogs: HashMap::default(),
            forecast: Forecast::default(),
            fences: Vec::new(),
            unfenced: Vec::new(),
            awaiting: Vec::new(),
            departed: HashMap::default(),
            postponed: BTreeSet::new(),
            resumable: BTreeSet::new(),
            shunned_at: None,
            patience: SHUNNED_FOR,
            sleepers: Sleepers::default(),
            host,
            stack,
        }
    }

    #[inline(always)]
    pub(crate) fn slot(&mut self, index: usize) -> Option<&mut RingSlot> {
        self.slots.get_mut(index)?.as_deref_mut()
    }

    #[inline(always)]
    pub(crate) fn ring(&mut self, index: usize) -> Option<&mut Ring> {
        self.slot(index).map(|slot| &mut slot.ring)
    }

    /// The number of slots, gaps included.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub(crate) fn iter(&mut self) -> impl Iterator<Item = (usize, &mut Ring)> {
        let slots = self.slots.iter_mut().enumerate();
        slots.filter_map(|(index, slot)| Some((index, &mut slot.as_mut()?.ring)))
    }

    fn open_slots(&mut self) -> impl Iterator<Item = &mut RingSlot> {
        self.slots.iter_mut().filter_map(Option::as_deref_mut)
    }

    fn find(&self, interface: u32, paced_for: Option<SocketId>) -> Option<usize> {
        let fits = |slot: &RingSlot| slot.ring.link().index == interface && slot.is_for(paced_for);
        self.slots.iter().position(|slot| slot.as_deref().is_some_and(fits))
    }

    pub(crate) fn is_serviceable(&self, index: usize) -> bool {
        self.slots.get(index).and_then(Option::as_deref).is_some_and(RingSlot::is_serviceable)
    }

    /// The most processes that lease rings on an interface where this stack leases one.
    pub(crate) fn lessees(&mut self) -> usize {
        self.iter().map(|(_, ring)| ring.device().lessees()).max().unwrap_or(0)
    }

    /// Rings every doorbell.
    #[inline]
    pub(crate) fn flush(&mut self) {
        self.iter().for_each(|(_, ring)| ring.device().flush());
    }

    /// The threads asleep on these rings.
    pub(crate) fn sleepers(&mut self) -> &mut Sleepers {
        &mut self.sleepers
    }

    /// Arms the rings, and has `sleep` end when one gets a frame.
    pub(crate) fn watch_during(&mut self, sleep: &mut SleepList) {
        let published = self.host.published();
        for (_, ring) in self.iter() {
            if !ring.device().arm() {
                sleep.limit(Duration::ZERO);
            }
            let counters = published.and_then(|all| all.record_in(ring.counters()));
            sleep.watch_ring(ring.device().wake_fd().as_raw_fd(), counters);
        }
    }

    pub(crate) fn maintain(&mut self, thorough: bool) {
        self.open_slots().for_each(|slot| slot.maintain(thorough));
        self.dispatch_commands();
        if thorough {
            (0..self.len()).for_each(|index| _ = self.end_outgrown_lease(index));
            self.close_drained();
            self.ask_for_readings(false);
        }
    }

    fn ask_for_readings(&mut self, are_urgent: bool) {
        let errands: Vec<_> = self.iter().flat_map(|it| it.1.device().slow_readings()).collect();
        if !errands.is_empty() && !self.host.is_winding_down() {
            // Without a service thread there is no more housekeeping to use them.
            let _ = self.host.want(self.stack, Need::Readings { errands, are_urgent });
        }
    }

    /// Acts on announcements, given the `states` of the rings' interfaces that they concern.
    pub(crate) fn follow(&mut self, news: &News, states: &[LinkState], network: &mut Network) {
        self.absent.retain(|&index, it| matches!(it, Absence::Opening) || !news.concerns(index));
        for &((interface, address), _) in news.neighbours.iter().filter(|it| it.1.is_none()) {
            let slot = self.find(interface, None).and_then(|index| self.slot(index));
            let hardware = || network.kernel().ipoib_neighbour(interface, address);
            if let Some(slot) = slot
                && slot.paths.has_moved(address, hardware)
            {
                (slot.condemned, slot.has_link_changed) = (true, true);
            }
        }
        for state in states {
            let on_link = self.open_slots().filter(|it| it.ring.link().index == state.interface);
            on_link.for_each(|slot| slot.follow_link(state));
            self.close_drained();
            self.ask_for_readings(true);
        }
    }

    /// Why the ring in a slot cannot serve its sockets, if it cannot.
    pub(crate) fn fault(&self, index: usize) -> Option<Reason> {
        let slot = self.slots.get(index).and_then(Option::as_deref);
        slot.map_or(Some(Reason::DeviceFailed), RingSlot::fault)
    }

    /// Whether some ring cannot serve its sockets, or was held by a watcher other than `watcher`.
    pub(crate) fn any_is_troubled(&mut self, watcher: i32) -> bool {
        self.open_slots()
            .any(|slot| !slot.is_serviceable() || ![0, watcher].contains(&slot.watcher))
    }

    /// The sockets have left the troubled rings, so those that will never serve again can close.
    pub(crate) fn close_condemned(&mut self, watcher: i32) {
        self.open_slots().filter(|it| it.watcher != watcher).for_each(|it| it.watcher = 0);
        for index in 0..self.len() {
            if self.slot(index).is_some_and(|slot| slot.condemned && slot.ring.is_unused()) {
                let host = self.host;
                let successor = self.slot(index).and_then(|old| old.take_successor(host));
                self.replace(index, successor);
            }
        }
    }

    /// A socket stays on the kernel, or goes back there, for `reason`.
    pub(crate) fn note_reason(&mut self, reason: Reason, now: u64) {
        if matches!(reason, Reason::Crowded | Reason::Bulk | Reason::ShortLived) {
            self.shunned_at.get_or_insert(now);
        }
    }

    /// Whether it is time to [close the idle taps](Self::close_idle_taps).
    pub(crate) fn are_shunned(&self, now: u64) -> bool {
        self.shunned_at.is_some_and(|at| now >= at + self.patience)
    }

    /// Closes the rings that have no flows, if they still slow every packet that the kernel carries.
    /// No UDP socket may be adopted.
    pub(crate) fn close_idle_taps(&mut self) {
        let is_idle_tap = |ring: &mut Ring| {
            let is_tap = ring.is_unused() && ring.device().should_close_when_idle();
            is_tap && ring.device().is_empty() && ring.device().unsent().is_empty()
        };
        for index in 0..self.len() {
            if self.ring(index).is_some_and(is_idle_tap) {
                self.patience = LONGEST_SHUNNED.min(2 * self.patience);
                self.replace(index, None);
            }
        }
    }

    /// The namespace is being left. No socket may be adopted.
    pub(crate) fn close_all(&mut self) {
        (0..self.len()).for_each(|index| self.replace(index, None));
        drop(self.host.take_wanted(self.stack));
        (self.absent, self.backlogs, self.forecast, self.departed) = Default::default();
    }

    /// Closes the ring in a slot, and puts `new` there.
    fn replace(&mut self, index: usize, new: Option<Box<RingSlot>>) {
        let Some(slot) = self.slots.get_mut(index) else { return };
        let Some(old) = std::mem::replace(slot, new) else { return };
        // The fast path does less when there is one slot, so gaps at the end must not count.
        while let [_, .., None] = self.slots[..] {
            self.slots.pop();
        }
        self.remove_fences_from(index);
        self.sleepers.wake_leader();
        let _raised = self.host.raise();
        self.host.watch().release_ring(&old);
        // A paced ring brings no datagrams, so nothing needs its clock.
        if old.paced.is_some() { self.dispose_of(old) } else { self.retired.push((index, old)) }
    }

    /// Frees a ring's device. That takes tens of milliseconds, so the service thread does it if it can.
    pub(crate) fn dispose_of(&mut self, slot: Box<RingSlot>) {
        let _raised = self.host.raise();
        if !self.host.is_winding_down() {
            // A need that is refused is dropped.
            let _ = self.host.want(self.stack, Need::Close(slot));
        }
    }

    /// A shared ring that has closed, with the index that it had.
    pub(crate) fn take_retired(&mut self) -> Option<(usize, Box<RingSlot>)> {
        self.retired.pop()
    }

    /// Closes the rings of a socket that no longer sends on them, once they have sent what they hold.
    pub(crate) fn close_paced(&mut self, id: SocketId) {
        let own = self.open_slots().filter(|slot| slot.is_for(Some(id)));
        own.for_each(|slot| _ = slot.lingers(Clock::exact()));
        self.close_drained();
    }

    fn close_drained(&mut self) {
        let is_drained =
            |it: &mut RingSlot| it.lingers_until.is_some() && !it.lingers(Clock::exact());
        for index in 0..self.len() {
            if self.slot(index).is_some_and(is_drained) {
                self.replace(index, None);
            }
        }
    }

    /// The longest that the frames of sockets that are no longer adopted may take to leave.
    pub(crate) fn paced_wait(&mut self, is_adopted: impl Fn(SocketId) -> bool) -> Duration {
        let now = Clock::exact();
        let waits = self.open_slots().filter_map(|slot| {
            slot.paced.filter(|&(id, _)| !(slot.is_for(Some(id)) && is_adopted(id)))?;
            slot.ring.device().maintain(false);
            slot.lingers(now).then(|| slot.lingers_until.unwrap_or(now) - now)
        });
        let paced = waits.max();
        Duration::from_micros(paced.max(self.longest_fence(now)).unwrap_or(0))
    }

    /// The rings are about to go with the process. Its caller has waited with the lock free, so this
    /// finds only what other threads have sent since. No socket may be adopted.
    pub(crate) fn await_paced_sends(&mut self) {
        const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        for slot in self.open_slots().filter(|slot| slot.paced.is_some()) {
            while slot.lingers(Clock::exact()) {
                let _ = nanosleep(&NAP);
                slot.ring.device().maintain(false);
            }
        }
    }
}
