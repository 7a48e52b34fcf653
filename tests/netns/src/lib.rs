//! Private network namespaces and veth pairs, for the crates' tests. They need root and `ip`.
//!
//! A network namespace belongs to a thread, so the tests of one program can each have their own.
//! Threads and programs that a test starts inherit it. No namespace has a name, so none outlives
//! the tests.

mod namespace;
mod veth;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

pub use namespace::{Namespace, isolate};
pub use veth::{FAR_MAC, Hosts, NEAR_MAC, Veth};

/// How long a test waits for something that must happen. Only a failing test waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs a shell script in this thread's namespace, and returns what it prints. It must succeed.
#[track_caller]
pub fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Repeats `attempt` until it gives a value.
#[track_caller]
pub fn eventually<T>(attempt: impl FnMut() -> Option<T>) -> T {
    poll(attempt).expect("gave up waiting")
}

/// Waits until the condition holds. `what` describes it, for the message of a failure.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(poll(|| holds().then_some(())).is_some(), "gave up waiting until {what}");
}

fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_micros(200)),
            outcome => return outcome,
        }
    }
}

/// Keeps this thread's packets in order. A veth delivers on the sender's CPU, so packets can
/// overtake each other when the sender migrates.
pub fn stay_on_this_cpu() {
    stay_on(sched_getcpu());
}

/// Pins this thread to one CPU.
pub fn stay_on(cpu: usize) {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus).unwrap();
}
