//! A hint to the processor's cache.

/// Starts to fetch the cache line at `address`. It never faults.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is only a hint, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}
