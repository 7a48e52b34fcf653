//! Keeps a connection's TCP timestamps from going backwards as it moves between kernel and engine.
//!
//! A peer may drop a segment whose timestamp is even one tick too old; Linux does once it has
//! closed its end. `TCP_TIMESTAMP` hides the lowest bit of the socket's clock, and setting the
//! clock at every hand-back would make it drift. So the engine assumes that the bit is clear, which
//! keeps it from running ahead of the kernel.
//!
//! The exception is the tick in which the socket freezes. The kernel may already have sent the odd
//! value, so the engine assumes that the bit is set, and a hand-back in that tick must let the
//! kernel catch up. On a paced socket the kernel stamps ACKs with a future time, so the engine
//! holds a later value.

use std::os::fd::BorrowedFd;

use libc::SOL_TCP;
use rustix::thread::{Timespec, nanosleep};
use shunt_sys::{Clock, option};
use shunt_tcp::Timestamps;

use crate::Result;
use crate::kernel::{self, Info, MICROSECOND_TIMESTAMPS, TIMESTAMPS};
use crate::record::Saved;

/// The most bytes that the kernel sends as one paced burst.
const LONGEST_BURST: u64 = 1 << 16;
const LONGEST_WAIT_MICROS: u64 = 1000;
const MICROS_PER_SECOND: u64 = 1_000_000;
/// Keeps a microsecond clock far from wrapping, whatever the rate.
const LONGEST_LEAD_MICROS: u64 = 60 * MICROS_PER_SECOND;

/// The socket's clock. Since Linux 6.7 the lowest bit says whether it counts microseconds.
fn read(fd: BorrowedFd<'_>) -> Result<u32> {
    kernel::get(fd, SOL_TCP, libc::TCP_TIMESTAMP).map(|reading: u32| reading & !1)
}

fn micros_per_tick(saved: &Saved) -> u64 {
    if saved.negotiated & MICROSECOND_TIMESTAMPS == 0 { 1000 } else { 1 }
}

fn ticks(saved: &Saved, micros: u64) -> u32 {
    (micros / micros_per_tick(saved)) as u32
}

/// A lower bound on the socket's timestamp clock at `now`, which is in microseconds of
/// `CLOCK_MONOTONIC`.
pub(crate) fn at(saved: &Saved, now: u64) -> Option<Timestamps> {
    (saved.negotiated & TIMESTAMPS != 0).then(|| Timestamps {
        value: ticks(saved, now).wrapping_add(saved.timestamp_offset),
        microseconds: saved.negotiated & MICROSECOND_TIMESTAMPS != 0,
    })
}

/// The timestamp that the socket would have sent `micros` ago, give or take a tick.
pub(crate) fn ago(fd: BorrowedFd<'_>, saved: &Saved, micros: u32) -> Result<Option<u32>> {
    let then = read(fd)?.wrapping_sub(ticks(saved, micros.into()));
    Ok((saved.negotiated & TIMESTAMPS != 0).then_some(then))
}

/// Saves the timestamp clock of a socket that has stopped sending.
pub(crate) fn save(fd: BorrowedFd<'_>, info: &Info, saved: &mut Saved) -> Result<()> {
    // Read the socket's clock first, so that a delay between the two reads leaves the engine behind
    // the kernel and never ahead.
    let (reading, now) = (read(fd)?, Clock::exact());
    saved.timestamp_offset = reading.wrapping_sub(ticks(saved, now));
    let latest_stamped = now + pacing_lead(info);
    saved.timestamps_held_until = (latest_stamped + 1).next_multiple_of(micros_per_tick(saved));
    Ok(())
}

/// The most microseconds until the rate limit allows the next burst.
fn pacing_lead(info: &Info) -> u64 {
    let burst = info.totals().bytes_sent.min(LONGEST_BURST);
    let lead = (burst * MICROS_PER_SECOND).checked_div(info.max_pacing_rate).unwrap_or(0);
    lead.min(LONGEST_LEAD_MICROS)
}

/// Sets the socket's clock one or two ticks ahead of the engine's, because the option takes only
/// even values.
fn set(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    let time = Clock::exact().max(saved.timestamps_held_until);
    let Some(now) = at(saved, time) else { return Ok(()) };
    let reading = now.value.wrapping_add(2) & !1 | u32::from(now.microseconds);
    option::set(fd, SOL_TCP, libc::TCP_TIMESTAMP, reading as i32)
}

/// Sets the clock if rebuilding changed its unit, which comes from the route. The offset survives
/// otherwise. A connection whose unit changes gains a little at every hand-back.
pub(crate) fn restore(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    let has_changed = (Info::of(fd)?.options ^ saved.negotiated) & MICROSECOND_TIMESTAMPS != 0;
    if has_changed { set(fd, saved) } else { Ok(()) }
}

/// Brings the socket's clock up to the latest timestamp that the engine sent, by a short wait or by
/// setting it. A connection's last hand-back always sets it, because a single jump cannot add up to
/// a drift.
pub(crate) fn catch_up(fd: BorrowedFd<'_>, saved: &Saved, is_last: bool) {
    let (now, until) = (Clock::exact(), saved.timestamps_held_until);
    if until <= now || saved.negotiated & TIMESTAMPS == 0 {
        return;
    }
    if is_last || until - now > LONGEST_WAIT_MICROS {
        // A failure costs only retransmissions.
        let _ = set(fd, saved);
        return;
    }
    while let left @ 1.. = until.saturating_sub(Clock::exact()) {
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1000 * left as i64 });
    }
}
