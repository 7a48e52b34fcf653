//! Keeping a connection's timestamps from running backwards as it changes hands.
//!
//! A peer may drop a segment whose timestamp is one tick too old, as Linux does once it has closed.
//! The kernel hides its clock's lowest bit, and setting the clock would make it drift. So the engine
//! takes the bit as clear, and is never ahead, except in the tick of the freeze. There it takes the
//! bit as set, because the kernel may have sent that value, and a hand-back has to catch up.
//! A rate limit has it hold a later value, since the kernel then stamps ACKs with a future time.

use std::os::fd::BorrowedFd;

use libc::SOL_TCP;
use rustix::thread::{Timespec, nanosleep};
use shunt_sys::{Clock, option};
use shunt_tcp::Timestamps;

use crate::Result;
use crate::kernel::{self, Info, MICROSECOND_TIMESTAMPS, TIMESTAMPS};
use crate::record::Saved;

/// The most that the kernel sends, and paces, as one.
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

/// The least that the socket's clock shows at `now`, in microseconds of `CLOCK_MONOTONIC`.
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

/// Notes the clock of a silenced socket.
pub(crate) fn save(fd: BorrowedFd<'_>, info: &Info, saved: &mut Saved) -> Result<()> {
    // In this order, a delay between the two leaves the engine behind, never ahead.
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

/// Sets the socket's clock a tick or two ahead of the engine's, since it takes only even values.
fn set(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    let time = Clock::exact().max(saved.timestamps_held_until);
    let Some(now) = at(saved, time) else { return Ok(()) };
    let reading = now.value.wrapping_add(2) & !1 | u32::from(now.microseconds);
    option::set(fd, SOL_TCP, libc::TCP_TIMESTAMP, reading as i32)
}

/// The clock's offset survives a rebuild, but its unit comes from the route, which may have changed.
/// The clock of such a connection gains a little at every hand-back.
pub(crate) fn restore(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    let has_changed = (Info::of(fd)?.options ^ saved.negotiated) & MICROSECOND_TIMESTAMPS != 0;
    if has_changed { set(fd, saved) } else { Ok(()) }
}

/// Has the socket's clock reach all that the engine has sent, by a short wait or by a jump.
/// The last hand-back of a connection always jumps, as that cannot add up to a drift.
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
