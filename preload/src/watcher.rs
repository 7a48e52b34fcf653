//! The library's ELF entry point: run as a program, it is the watcher.

use std::arch::naked_asm;

#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shunt_watcher_entry() -> ! {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("xor ebp, ebp", "and rsp, -16", "call {}", sym main);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x29, #0", "mov x30, #0", "bl {}", sym main);
}

extern "C" fn main() {
    // For good: whatever reaches the interposed symbols from here on goes straight to libc.
    crate::thread::current().enter();
    let status = std::panic::catch_unwind(shunt_runtime::watch).unwrap_or(1);
    // SAFETY: nothing is left to do.
    unsafe { crate::next::_exit(status) }
}
