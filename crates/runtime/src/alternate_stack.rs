//! Running deep code on a stack of Shunt's own, since the program's may be a small coroutine's.

use std::arch::asm;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use shunt_sys::{Lock, Mapping};

/// Opening a ring takes about 40 KiB. Only the pages in use take memory.
const SIZE: usize = 512 << 10;

/// The last stack used. Keeping it lets sockets be handed back when no more memory can be mapped.
/// Nobody waits for this lock, since a forked child may find it held for good.
static SPARE: Lock<Option<Mapping>> = Lock::new(None);

/// Runs `work` on a stack with a guard page, or on the caller's if none can be mapped. Signal
/// handlers must be deferred meanwhile.
pub(crate) fn on_alternate_stack<T>(work: impl FnOnce() -> T) -> T {
    let spare = SPARE.lock_if_free().and_then(|mut spare| spare.take());
    let Some(stack) = spare.or_else(|| Mapping::stack(SIZE).ok()) else { return work() };
    let (mut work, mut result) = (Some(work), None);
    // No unwinder can follow the switch, so a panic is carried across it.
    switch(&stack, &mut || result = work.take().map(|work| catch_unwind(AssertUnwindSafe(work))));
    if let Some(mut spare) = SPARE.lock_if_free() {
        spare.get_or_insert(stack);
    }
    match result {
        Some(Ok(result)) => result,
        Some(Err(panic)) => resume_unwind(panic),
        None => unreachable!("the switch calls its closure"),
    }
}

fn switch(stack: &Mapping, mut call: &mut dyn FnMut()) {
    extern "C" fn enter(call: &mut &mut dyn FnMut()) {
        call();
    }
    let top = stack.as_ptr().wrapping_add(stack.len());
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the stack is aligned to 16 and outlives the call, which preserves the saved pointer.
    unsafe {
        asm!(
            "mov r12, rsp", "mov rsp, {top}", "call {enter}", "mov rsp, r12",
            top = in(reg) top, enter = sym enter, in("rdi") &raw mut call, out("r12") _,
            clobber_abi("C"),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the stack is aligned to 16 and outlives the call, which preserves the saved pointer.
    unsafe {
        asm!(
            "mov x20, sp", "mov sp, {top}", "bl {enter}", "mov sp, x20",
            top = in(reg) top, enter = sym enter, in("x0") &raw mut call, out("x20") _,
            clobber_abi("C"),
        );
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn work_too_deep_for_its_thread_returns_its_result() {
        #[inline(never)]
        fn deep() -> usize {
            black_box(&[black_box(1_u8); 200 << 10]).iter().map(|&byte| usize::from(byte)).sum()
        }
        let thread = std::thread::Builder::new().stack_size(32 << 10);
        assert_eq!(thread.spawn(|| on_alternate_stack(deep)).unwrap().join().unwrap(), 200 << 10);
    }

    #[test]
    fn a_panic_reaches_the_caller() {
        let panic = catch_unwind(|| on_alternate_stack(|| resume_unwind(Box::new(7)))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&7));
    }
}
