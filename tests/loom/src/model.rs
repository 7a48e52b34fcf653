//! What a test calls.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::{Arc, Once};

pub use loom::cell::Cell as Checked;
pub use loom::thread::{JoinHandle, Thread, current, park, yield_now};

use crate::memory::{Place, RUN, Run, SITES, Sites, report_plain_writes};

/// How often an execution may switch away from a thread that could go on.
const PREEMPTIONS: usize = 2;

thread_local! {
    static EXPECTS_FAILURE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `model` in every interleaving. Then relaxes the orderings that it met, and requires that
/// `model` fails: with all of them relaxed, and for at least `needed` of them relaxed alone.
///
/// The executions of one search share what `prepare` returns, and must all start alike.
pub fn check<T: Send + Sync + 'static>(needed: usize, prepare: fn() -> T, model: fn(&Arc<T>)) {
    silence_expected_failures();
    SITES.take();
    let executions = explore(prepare(), model);
    let (sites, mut caught) = (SITES.take().seen, 0);
    println!("{}: {executions} executions", std::thread::current().name().unwrap_or_default());
    let fails_without = |weakened| {
        SITES.set(Sites { weakened, ..Sites::default() });
        let fixture = prepare();
        EXPECTS_FAILURE.set(true);
        let failed = panic::catch_unwind(AssertUnwindSafe(|| explore(fixture, model))).is_err();
        EXPECTS_FAILURE.set(false);
        std::mem::forget(RUN.take());
        failed
    };
    assert!(fails_without(sites.clone()), "the model passes with no ordering at all");
    for site in &sites {
        let failed = fails_without([*site].into());
        caught += usize::from(failed);
        let file = site.file().rsplit("../").next().unwrap_or_default();
        println!("  {} {file}:{}", if failed { "caught" } else { "passes" }, site.line());
    }
    assert!(caught >= needed, "only {caught} of {} weakened orderings were caught", sites.len());
}

fn explore<T: Send + Sync + 'static>(fixture: T, model: fn(&Arc<T>)) -> usize {
    let (fixture, executions) = (Arc::new(fixture), Arc::new(AtomicUsize::new(0)));
    let (mut builder, count) = (loom::model::Builder::new(), Arc::clone(&executions));
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        count.fetch_add(1, Relaxed);
        RUN.set(Run::new());
        let fixture = Arc::clone(&fixture);
        spawn(move || {
            model(&fixture);
            stop_watching();
        });
    });
    executions.load(Relaxed)
}

fn silence_expected_failures() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !EXPECTS_FAILURE.get() {
                usual(panic);
            }
        }));
    });
}

/// Starts one of loom's threads, with room for real code on its stack.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    report_plain_writes();
    let body = || {
        let result = work();
        report_plain_writes();
        result
    };
    loom::thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

/// Models every word that is accessed atomically from now on.
pub fn watch_all_atomics() {
    RUN.with_borrow_mut(|run| run.watches_all = true);
}

/// Models a word of four or eight bytes, however it is written.
///
/// # Safety
/// It stays mapped until the model returns or calls [`stop_watching`].
pub unsafe fn watch<T>(word: *const T) {
    RUN.with_borrow_mut(|run| run.watch(word.expose_provenance(), size_of::<T>()));
}

/// Says where the file is mapped that the model reads with `pread`. `before_read` gets each offset.
pub fn watch_file(base: *const u8, before_read: impl Fn(u64) + 'static) {
    RUN.with_borrow_mut(|run| run.file = Some((base.addr(), Rc::new(before_read))));
}

/// From here on the code runs on plain memory.
pub fn stop_watching() {
    RUN.take();
}

/// Reads a watched word.
pub fn load<T>(word: *const T, order: Ordering) -> u64 {
    Place::modelled(word).expect("the word is not watched").load(order)
}

/// Sets a watched word in real memory alone.
pub fn overwrite<T>(word: *const T, value: u64) {
    Place::modelled(word).expect("the word is not watched").set_latest(value);
}
