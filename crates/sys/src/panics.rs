//! What a panic carries out of a data call, and the places where a test can cause one.

use std::any::Any;
use std::cell::Cell;
use std::mem;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

/// What unwinding carries.
pub type Panic = Box<dyn Any + Send>;

/// Each place that is armed, and how many passes it has left.
static TRAPS: OnceBox<Vec<(String, AtomicI64)>> = OnceBox::new();

thread_local! {
    /// The bytes that this thread's panicking call had moved, or 0.
    static MOVED: Cell<usize> = const { Cell::new(0) };
}

/// Reports its count if unwinding drops it.
struct Moved(usize);

impl Drop for Moved {
    #[inline(always)]
    fn drop(&mut self) {
        report(self.0);
    }
}

/// Keeps the first report, because it comes from the innermost frame, whose count is the latest.
#[cold]
#[inline(never)]
fn report(len: usize) {
    if MOVED.get() == 0 {
        MOVED.set(len);
    }
}

/// Runs the rest of a data call that has moved `len` bytes for good. If that panics, the call must
/// still return `len`: made again in the kernel, it would repeat or lose them.
#[inline(always)]
pub fn having_moved<T>(len: usize, work: impl FnOnce() -> T) -> T {
    let on_panic = Moved(len);
    let result = work();
    mem::forget(on_panic);
    result
}

/// Goes on unwinding from a call that had moved `len` bytes.
#[cold]
pub fn resume_having_moved(len: usize, panic: Panic) -> ! {
    report(len);
    resume_unwind(panic)
}

/// The bytes that the call which has just panicked on this thread had moved, if any.
pub fn take_moved() -> Option<usize> {
    Some(MOVED.take()).filter(|&len| len != 0)
}

/// Arms [`trap`]s, once in a process. `sent:50,restore:1` panics at the fiftieth pass through
/// `sent` and at the first through `restore`.
pub fn arm(list: &str) {
    let parse = |entry: &str| {
        let (place, pass) = entry.split_once(':')?;
        Some((place.to_owned(), AtomicI64::new(pass.parse().ok()?)))
    };
    TRAPS.get_or_init(|| Box::new(list.split(',').filter_map(parse).collect()));
}

/// Panics if a test has [armed](arm) `place`. It belongs only in code that is cold anyway.
pub fn trap(place: &str) {
    let mut armed = TRAPS.get().into_iter().flatten();
    if armed.any(|(name, passes)| name == place && passes.fetch_sub(1, Relaxed) == 1) {
        panic!("a test's trap at {place}");
    }
}
