//! Fetching a frame that another core has written.

const CACHE_LINE: usize = 64;

/// Starts fetching the two cache lines from `start` on, which hold all of a short frame. Left to
/// the code that reads the frame, each line's miss would wait for the one before.
#[inline]
pub(crate) fn short_frame(start: *const u8) {
    for line in [start, start.wrapping_add(CACHE_LINE)] {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch of any address has no effect but on caches.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast())
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly))
        };
    }
}
