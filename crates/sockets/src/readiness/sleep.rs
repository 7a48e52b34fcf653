//! Sleeping threads: what they sleep on, who wakes them, and which of them watches the rings.

use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use libc::pollfd;
use rustix::event::{EventfdFlags, eventfd};
use shunt_sys::{HiddenFd, Result, raw};
use smallvec::SmallVec;

use crate::Host;
use crate::lifecycle::{Relays, Starvation};

/// Ends one thread's sleep. Wakers are pooled and never freed.
#[derive(Debug)]
pub struct Waker {
    event: Option<HiddenFd>,
    signalled: AtomicBool,
}

impl Waker {
    /// A new waker, unless descriptors have run out.
    pub fn open() -> Option<&'static Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        let (event, signalled) = (Some(HiddenFd::new(event).ok()?), AtomicBool::new(false));
        Some(Box::leak(Box::new(Self { event, signalled })))
    }

    /// A waker that wakes nobody. Its sleeper has to look again by itself.
    pub fn inert() -> &'static Self {
        static INERT: Waker = Waker { event: None, signalled: AtomicBool::new(true) };
        &INERT
    }

    /// Whether its sleeper has yet to notice a [`wake`](Self::wake).
    pub fn is_signalled(&self) -> bool {
        self.signalled.load(SeqCst)
    }

    /// Ends the current sleep, or else the next.
    pub fn wake(&self) {
        if let Some(event) = self.event.as_ref().filter(|_| !self.signalled.swap(true, SeqCst)) {
            let _ = event.with_number(|fd| rustix::io::write(fd, &1_u64.to_ne_bytes()));
        }
    }
}

/// What one sleep waits for, and how long it may last.
#[derive(Debug)]
pub struct SleepList {
    waker: &'static Waker,
    entries: SmallVec<[pollfd; 8]>,
    /// Which of the entries are rings, and their counters.
    rings: SmallVec<[(usize, Option<&'static shunt_stats::Ring>); 4]>,
    longest: Option<Duration>,
}

impl SleepList {
    /// A sleep that only `waker` ends.
    pub fn new(waker: &'static Waker) -> Self {
        let mut list =
            Self { waker, entries: SmallVec::new(), rings: SmallVec::new(), longest: None };
        list.watch(waker.event.as_ref().map_or(-1, AsRawFd::as_raw_fd), libc::POLLIN);
        list
    }

    /// Also ends it when `fd` has `events`.
    pub fn watch(&mut self, fd: RawFd, events: i16) {
        self.entries.push(pollfd { fd, events, revents: 0 });
    }

    /// The same for a socket whose error queue may stay unread. That would end every sleep at
    /// once, so the sleeper then looks again at intervals.
    pub(crate) fn watch_socket(&mut self, fd: RawFd, events: i16) {
        const INTERVAL: Duration = Duration::from_millis(1);
        if kernel_events(fd, events as u32) == libc::POLLERR as u32 {
            self.limit(INTERVAL);
        } else {
            self.watch(fd, events);
        }
    }

    /// Also ends it when the ring behind `fd`, which has `counters`, gets a frame.
    pub(crate) fn watch_ring(&mut self, fd: RawFd, counters: Option<&'static shunt_stats::Ring>) {
        counters.inspect(|counters| counters.interrupt_requests.add(1));
        self.rings.push((self.entries.len(), counters));
        self.watch(fd, libc::POLLIN);
    }

    /// Also ends it after `duration`.
    pub fn limit(&mut self, duration: Duration) {
        self.longest = Some(self.longest.map_or(duration, |longest| longest.min(duration)));
    }

    /// The least of its limits.
    pub fn longest(&self) -> Option<Duration> {
        self.longest
    }

    /// The descriptors, for `ppoll`.
    pub fn entries(&mut self) -> &mut [pollfd] {
        &mut self.entries
    }

    /// Whether its waker works.
    pub fn can_be_woken(&self) -> bool {
        self.waker.event.is_some()
    }

    /// Counts the rings that ended this sleep.
    pub fn count_interrupts(&self, host: &Host) {
        for (_, ring) in self.rings.iter().filter(|(entry, _)| self.entries[*entry].revents != 0) {
            ring.inspect(|ring| ring.interrupts.add_shared(1));
            host.counters().inspect(|process| process.interrupts.add_shared(1));
        }
    }

    /// Makes the waker ready for another sleep, if it ended this one.
    pub fn consume_wake_up(&self) {
        if let Some(event) = self.waker.event.as_ref().filter(|_| self.entries[0].revents != 0) {
            let _ = event.with_number(|fd| rustix::io::read(fd, &mut [0; 8]));
            self.waker.signalled.store(false, SeqCst);
        }
    }
}

/// Polls kernel descriptors without waiting.
pub fn poll_now(entries: &mut [pollfd]) -> Result<usize> {
    let mut timeout = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let arguments = [entries.as_mut_ptr() as usize, entries.len(), &raw mut timeout as usize, 0, 0];
    // SAFETY: the kernel writes only to the entries and the timeout.
    unsafe { raw::syscall(libc::SYS_ppoll, arguments) }
}

/// Which of `events` the kernel reports for `fd` now.
pub fn kernel_events(fd: impl AsRawFd, events: u32) -> u32 {
    let mut entry = [pollfd { fd: fd.as_raw_fd(), events: events as i16, revents: 0 }];
    poll_now(&mut entry).map_or(0, |_| entry[0].revents as u16 as u32)
}

/// The threads asleep on one stack. Only the leader watches its rings, so that a packet wakes one
/// thread and whoever it is for, not all of them.
#[derive(Debug, Default)]
pub(crate) struct Sleepers {
    leader: Option<&'static Waker>,
    followers: Vec<&'static Waker>,
    starvation: Starvation,
    relays: Relays,
}

impl Sleepers {
    pub(crate) fn has_leader(&self) -> bool {
        self.leader.is_some()
    }

    /// Has the leader look again at what there is to watch.
    pub(crate) fn wake_leader(&self) {
        self.leader.inspect(|leader| leader.wake());
    }

    /// A thread is about to sleep. Returns whether it leads.
    pub(crate) fn join(&mut self, waker: &'static Waker) -> bool {
        if self.leader.is_some() {
            self.followers.push(waker);
            return false;
        }
        self.leader = Some(waker);
        true
    }

    pub(crate) fn leave(&mut self, waker: &'static Waker) {
        if self.leader.take_if(|leader| ptr::eq(*leader, waker)).is_none()
            && let Some(index) = self.followers.iter().position(|other| ptr::eq(*other, waker))
        {
            self.followers.swap_remove(index);
        }
    }

    /// Wakes a follower to lead, if nobody does.
    pub(crate) fn appoint_leader(&self) {
        self.followers.last().filter(|_| self.leader.is_none()).inspect(|it| it.wake());
    }

    /// As [`Relays::count`].
    pub(crate) fn note_relay(&mut self, now: u64, frames: u64) -> bool {
        self.relays.count(now, frames)
    }

    /// Counts the sleep of a thread that is short of a core. Returns whether that has lasted.
    pub(crate) fn note_starved(&mut self, now: u64) -> bool {
        const FEWEST_FOLLOWERS: usize = 2;
        self.followers.len() >= FEWEST_FOLLOWERS && self.starvation.count(now)
    }
}
