//! Ordering between the processor and the card (`util/udma_barrier.h` in rdma-core).
//!
//! Rust's fences will not do: on aarch64 they order only among processors, and on x86-64 they leave
//! write-combining stores alone. Every function here is also a compiler barrier.

use core::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the mlx5 barriers exist for x86-64 and aarch64 only");

macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!($aarch64, options(nostack, preserves_flags));
        }
    };
}

/// The card sees earlier stores to memory before later ones.
#[inline(always)]
pub fn to_device() {
    barrier!(x86_64: "", aarch64: "dmb oshst");
}

/// Later loads see what the card wrote before the value just loaded.
#[inline(always)]
pub fn from_device() {
    barrier!(x86_64: "", aarch64: "dmb oshld");
}

/// Earlier loads and stores finish before a later store lets the card overwrite their memory.
#[inline(always)]
pub fn before_reuse() {
    barrier!(x86_64: "", aarch64: "dmb osh");
}

/// Earlier stores, write-combining ones too, leave the processor before later ones.
#[inline(always)]
pub fn flush_stores() {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}
