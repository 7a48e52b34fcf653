//! What a ConnectX-4 or later reads and writes: descriptors, completions, doorbells and commands.
//!
//! Everything that the card sees is big-endian, and each layout's offsets are checked at compile
//! time. This crate keeps no queue state; `shunt-qp-mgr` and `shunt-cq-mgr` do.

pub mod barrier;
mod clock;
pub mod cqe;
pub mod devx;
pub mod doorbell;
pub mod wqe;

pub use clock::ClockSnapshot;

/// A queue's shape is one that no card has. The text names the part at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadGeometry(pub &'static str);

impl std::fmt::Display for BadGeometry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the driver reported an unusable {}", self.0)
    }
}

impl std::error::Error for BadGeometry {}

/// Starts to bring the cache line at `address` near. It never faults.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is only a hint, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}
