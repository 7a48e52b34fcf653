//! Handles a program that is stopped or frozen. The watcher gives its connections to the kernel, so
//! that their peers get answers. [`crate::ownership`] says why that is safe.

mod mapped_arena;
mod offer;
mod threads;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use shunt_sys::{Errno, Result, Transient};

pub(super) use self::mapped_arena::MappedArena;
use self::offer::Offer;
use self::threads::Threads;
use super::channel::Deadline;
use crate::ownership::Ownership;
use crate::record::{Phase, Settings};
use crate::{Fate, Handover, SharedArena, Stream, kernel};

const TICK: Duration = Duration::from_millis(50);
/// A tick is as long as the program's pause between beats, up to this. A program that asks for a
/// hand-back waits a second for it.
const LONGEST_TICK: Duration = Duration::from_millis(500);
/// Ticks without a heartbeat before the watcher acts for a program that has a stopped thread. The
/// kernel then has the connection in time for the peer's first retransmission, at 200 ms.
const STOPPED_AFTER: u32 = 2;
/// The same limit for a program none of whose threads can run, as in a frozen cgroup.
const FROZEN_AFTER: u32 = 20;
/// Ticks between attempts at connections that the kernel has refused.
const RETRY_INTERVAL: u32 = 20;

/// The parts of the watcher's state that this module uses.
pub(super) struct Held<'a> {
    pub(super) program: Option<&'a Transient>,
    pub(super) program_arena: BorrowedFd<'a>,
    pub(super) own_arena: &'a SharedArena,
    pub(super) handover: &'a mut Handover,
    pub(super) keep_alive_fds: &'a BTreeMap<u64, Vec<Transient>>,
    pub(super) sockets: &'a BTreeMap<u64, Transient>,
}

#[derive(Default)]
pub(super) struct Standby {
    /// Keyed by record offset. An offer whose socket has been released is stale, and is ignored.
    offers: BTreeMap<u64, Offer>,
    /// Where the program's heartbeat is, once it has made an offer.
    heartbeat: Option<u64>,
    shared_arena: MappedArena,
    next_tick: Option<Deadline>,
    beats: u32,
    silent_ticks: u32,
    /// The count of silent ticks at which there is work to do again.
    idle_until: u32,
}

impl Standby {
    pub(super) fn add_offer(&mut self, record: u64, payload: &[u8]) {
        if let Some(offer) = Offer::decode(payload) {
            self.heartbeat = Some(offer.heartbeat);
            self.offers.insert(record, offer);
            self.next_tick.get_or_insert_with(|| Deadline::after(TICK));
            // Look again: a debugger can let one thread adopt sockets while the heartbeat's thread
            // stays stopped.
            self.idle_until = 0;
        }
    }

    /// When to call [`tick`](Self::tick).
    pub(super) fn deadline(&self) -> Deadline {
        self.next_tick.unwrap_or(Deadline::NEVER)
    }

    /// Checks the program's heartbeat if a check is due. The caller must first handle every message
    /// that the program has sent.
    pub(super) fn tick(&mut self, mut held: Held<'_>) {
        let Some(heartbeat) = self.heartbeat.filter(|_| self.deadline().has_passed()) else {
            return;
        };
        self.shared_arena.refresh(held.program_arena);
        let mut tick = TICK;
        if let Ok(words) = self.shared_arena.words(heartbeat) {
            tick = words.pause().clamp(TICK, LONGEST_TICK);
            if let Some(request) = words.open_request() {
                // Threads that still run can change a stream while it is being copied.
                const ATTEMPTS: usize = 8;
                let _ = (0..ATTEMPTS).any(|_| self.take_all(&mut held, request.fate(), || true));
                words.answer(request);
            }
            let beats = words.beats();
            if std::mem::replace(&mut self.beats, beats) != beats {
                (self.silent_ticks, self.idle_until) = (0, 0);
            } else {
                self.silent_ticks = self.silent_ticks.saturating_add(1);
            }
            if self.silent_ticks >= self.idle_until && self.is_stopped(held.program) {
                let done = self.take_all(&mut held, Fate::MayGoOn, || words.beats() == beats);
                self.idle_until =
                    if done { u32::MAX } else { self.silent_ticks.saturating_add(RETRY_INTERVAL) };
            }
        }
        self.next_tick = Some(Deadline::after(tick));
    }

    /// Confirms through `/proc` that the program is stopped. A missed heartbeat is not enough,
    /// because a busy program can starve the thread that beats.
    fn is_stopped(&self, program: Option<&Transient>) -> bool {
        self.silent_ticks >= STOPPED_AFTER
            && program.and_then(Threads::of).is_some_and(|threads| {
                threads.any_stopped || (!threads.any_runs && self.silent_ticks >= FROZEN_AFTER)
            })
    }

    /// Returns false if some connection needs another attempt.
    fn take_all(&self, held: &mut Held<'_>, fate: Fate, is_needed: impl Fn() -> bool) -> bool {
        let mut done = true;
        for (&record, socket) in held.sockets.iter().take_while(|_| is_needed()) {
            if let Some(offer) = self.offers.get(&record) {
                done &= self.take(held, record, socket.as_fd(), offer, fate).is_ok();
            }
        }
        done
    }

    fn take(
        &self,
        held: &mut Held<'_>,
        record: u64,
        fd: BorrowedFd<'_>,
        offer: &Offer,
        fate: Fate,
    ) -> Result<()> {
        let (live, words) =
            (self.shared_arena.live(record)?, self.shared_arena.words(offer.heartbeat)?);
        let before = Ownership::of(live);
        let may_take =
            before == Ownership::Offered || (before == Ownership::Program && fate == Fate::Ends);
        if !may_take || !before.change_to(Ownership::Taking, live) {
            return Ok(());
        }
        let taken = self.copy(held, record, fd).and_then(|copy| {
            copy.map(|copy| self.give_to_kernel(held, record, fd, offer, copy)).transpose()
        });
        let after = taken.ok().flatten();
        Ownership::Taking.change_to(after.unwrap_or(before), live);
        after.inspect(|_| words.count_taken());
        taken.map(drop)
    }

    /// A copy of the stream as it was at one instant, if it holds a connection.
    fn copy(&self, held: &Held<'_>, record: u64, fd: BorrowedFd<'_>) -> Result<Option<Stream>> {
        let cookie = kernel::get(fd, libc::SOL_SOCKET, kernel::SO_COOKIE)?;
        let before = self.shared_arena.version(record)?;
        let copy = held.own_arena.import(held.program_arena, record, cookie)?;
        if self.shared_arena.version(record)? != before {
            return Err(Errno::AGAIN);
        }
        let copy = copy.filter(|copy| copy.phase() != Phase::Freezing);
        Ok(copy.inspect(|copy| _ = Ownership::Taking.change_to(Ownership::Program, copy.live())))
    }

    /// Returns the ownership that the program's stream then has.
    fn give_to_kernel(
        &self,
        held: &mut Held<'_>,
        record: u64,
        fd: BorrowedFd<'_>,
        offer: &Offer,
        mut copy: Stream,
    ) -> Result<Ownership> {
        // An ending program may have been interrupted just before the last step of its own
        // hand-back.
        let was_restored = copy.phase() == Phase::Restored;
        if !was_restored {
            if copy.phase() != Phase::Rebuilding {
                // Mark the socket's state as unreliable first, in case the watcher is killed while
                // rebuilding.
                self.shared_arena.begin_rebuilding(record, Settings::read(fd)?)?;
            }
            if let Err(failure) = held.handover.restore(fd, &mut copy) {
                return self.shared_arena.enter(record, copy.phase()).and(Err(failure.error));
            }
        }
        offer.unsteer(held.keep_alive_fds, &copy);
        // If this fails, so does the program's own attempt, which then reports it.
        let _ = held.handover.resume(fd, &copy);
        self.shared_arena.note_rebuilt(record, &copy)?;
        Ok(if was_restored {
            Ownership::Program
        } else {
            Ownership::Taken { written: copy.progress().written }
        })
    }
}
