//! Arrival times, which order a socket's datagrams among those that the kernel delivers.
//!
//! The program puts a stamp ahead of a UDP frame: a marker, then the time. XDP's metadata would do,
//! but not every driver has it. BPF cannot read `CLOCK_REALTIME`, so the time is `CLOCK_TAI`'s.

use rustix::time::{DynamicClockId, clock_gettime_dynamic};
use shunt_device::Protocol;
use shunt_sys::realtime_nanos;

use crate::bpf::asm::Condition::NotEqual;
use crate::bpf::asm::Register::{R0, R1, R2, R3, R4, Stack};
use crate::bpf::asm::Width::{U16, U64};
use crate::bpf::asm::{Assembler, Helper};
use crate::classifier::{CONTEXT, PROTOCOL};

/// The start of a broadcast address, which no steered frame has.
const MARKER: u16 = 0xffff;
pub(super) const LEN: usize = size_of::<u16>() + size_of::<u64>();
const SECOND: u64 = 1_000_000_000;

/// Emits the stamping of a frame that the classifier has matched.
pub(super) fn emit(asm: &mut Assembler) {
    const STAMP: i16 = -(LEN as i16);
    let [done] = asm.labels();
    asm.jump_if(PROTOCOL, NotEqual, Protocol::Udp as i32, done);
    asm.call(Helper::TaiNanos);
    asm.store(U16, Stack, STAMP, i32::from(MARKER));
    asm.store(U64, Stack, STAMP + 2, R0);
    asm.set(R1, CONTEXT);
    asm.set(R2, i32::from(STAMP));
    asm.call(Helper::XdpAdjustHead);
    // Some drivers leave no room.
    asm.jump_if(R0, NotEqual, 0, done);
    asm.set(R1, CONTEXT);
    asm.set(R2, 0);
    asm.set_to_stack(R3, STAMP);
    asm.set(R4, LEN as i32);
    asm.call(Helper::XdpStoreBytes);
    asm.place(done);
}

/// How far `CLOCK_TAI` is ahead of `CLOCK_REALTIME`.
#[derive(Clone, Copy, Debug)]
pub(super) struct LeapSeconds {
    nanos: u64,
}

impl LeapSeconds {
    pub(super) fn now() -> Self {
        let read = || {
            let (before, tai) = (realtime_nanos(), clock_gettime_dynamic(DynamicClockId::Tai));
            let tai = tai.map_or(0, |tai| tai.tv_sec as u64 * SECOND + tai.tv_nsec as u64);
            (tai + SECOND / 2).saturating_sub(before) / SECOND * SECOND
        };
        // A pause between the two clocks' readings can only add to their difference.
        Self { nanos: read().min(read()) }
    }

    /// Splits what the program sent into its system time, or 0, and the frame.
    #[inline]
    pub(super) fn split(self, bytes: &[u8]) -> (u64, &[u8]) {
        match bytes.split_first_chunk::<LEN>() {
            Some(([first, second, time @ ..], frame))
                if [*first, *second] == MARKER.to_ne_bytes() =>
            {
                (u64::from_ne_bytes(*time).saturating_sub(self.nanos), frame)
            }
            _ => (0, bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_loses_the_leap_seconds_and_a_frame_without_one_stays_whole() {
        let (leap_seconds, frame) = (LeapSeconds { nanos: 37 * SECOND }, [2; 60]);
        let stamped = [&[0xff; 2][..], &(100 * SECOND + 5).to_ne_bytes(), &frame].concat();
        assert_eq!(leap_seconds.split(&stamped), (63 * SECOND + 5, &frame[..]));
        assert_eq!(leap_seconds.split(&frame), (0, &frame[..]));
    }
}
