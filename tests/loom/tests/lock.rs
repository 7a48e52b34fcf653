//! The lock, with its futex.

#![allow(unused, unreachable_pub, reason = "only parts of the included files are needed")]

extern crate self as rustix;
extern crate shunt_loom as std;

#[path = "../../../crates/sys/src/lock.rs"]
mod lock;

use std::model::{self, Checked};
use std::sync::Arc;

use lock::Lock;

/// The model does not time waits.
struct Pause;

impl Pause {
    fn begin() -> Self {
        Self
    }
}

mod thread {
    pub(crate) struct Timespec {
        pub(crate) tv_sec: i64,
        pub(crate) tv_nsec: u32,
    }

    pub(crate) fn nanosleep(time: &Timespec) -> bool {
        std::thread::sleep(std::time::Duration::new(time.tv_sec as u64, time.tv_nsec));
        true
    }

    /// What the kernel does, without the order that a real system call brings.
    pub(crate) mod futex {
        use std::cell::RefCell;
        use std::model::{self, Thread};
        use std::sync::atomic::AtomicU32;
        use std::sync::atomic::Ordering::Relaxed;

        thread_local! {
            /// `None` in the lock's own tests, which have real threads. A wait may always return.
            pub(crate) static SLEEPERS: RefCell<Option<Vec<Thread>>> = RefCell::default();
        }

        pub(crate) enum Flags {
            #[expect(clippy::upper_case_acronyms, reason = "the name is rustix's")]
            PRIVATE,
        }

        pub(crate) fn wait(word: &AtomicU32, _: Flags, expected: u32, _: Option<()>) -> bool {
            let sleeps = word.fetch_add(0, Relaxed) == expected
                && SLEEPERS
                    .with_borrow_mut(|all| all.as_mut().map(|all| all.push(model::current())))
                    .is_some();
            sleeps.then(model::park).is_some()
        }

        pub(crate) fn wake(word: &AtomicU32, _: Flags, _: u32) -> bool {
            word.fetch_add(0, Relaxed);
            let sleeper = SLEEPERS.with_borrow_mut(|all| all.as_mut()?.pop());
            sleeper.filter(|_| !std::thread::panicking()).map(|it| it.unpark()).is_some()
        }
    }
}

/// loom reports two holders as a race on the cell, and a lost wake-up as a deadlock.
#[test]
fn one_thread_holds_the_lock_and_every_sleeper_wakes() {
    model::check(3, <()>::default, |_| {
        thread::futex::SLEEPERS.set(Some(Vec::new()));
        let lock = Arc::new(Lock::new(Checked::new(0)));
        model::watch_all_atomics();
        let add = |count: &Checked<u32>| count.set(count.get() + 1);
        let others = [(); 2].map(|()| {
            let lock = Arc::clone(&lock);
            model::spawn(move || add(&lock.lock()))
        });

        let tried = lock.try_lock().map(|count| add(&count));

        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(lock.try_lock().unwrap().get(), 2 + u32::from(tried.is_some()));
        model::stop_watching();
    });
}
