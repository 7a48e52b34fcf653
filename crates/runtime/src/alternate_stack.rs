//! Running deep code on a stack of Shunt's own, since the program's may be a small coroutine's.

use corosensei::stack::{Stack, StackPointer};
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
    let mut stack = Guarded(stack);
    let result = corosensei::on_stack(&mut stack, work);
    if let Some(mut spare) = SPARE.lock_if_free() {
        spare.get_or_insert(stack.0);
    }
    result
}

struct Guarded(Mapping);

// SAFETY: the mapping is aligned to a page, and `Mapping::stack` made its lowest page a guard.
unsafe impl Stack for Guarded {
    fn base(&self) -> StackPointer {
        self.limit().saturating_add(self.0.len())
    }

    fn limit(&self) -> StackPointer {
        self.0.memory().addr()
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::panic::{catch_unwind, resume_unwind};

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
