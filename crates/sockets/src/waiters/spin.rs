//! Telling a program that spins on a non-blocking socket from one that sleeps where Shunt cannot see.
//!
//! Both make calls that would block. The difference is whether the thread goes to sleep between
//! such a call and the one that succeeds, which the kernel's count of its sleeps shows.

use shunt_sys::{Clock, raw};

use crate::{Direction, MILLISECOND, SECOND};

/// A wait is looked at from this failure on. An event loop usually stops after the first.
const FIRST_LOOK: u32 = 3;
/// A long wait is looked at again after each this many failures.
const LOOK_INTERVAL: u32 = 8;
/// This many waits in a row without a sleep are evidence, and so is one that lasts this long.
const SPUN_WAITS: u8 = 4;
const LONG_SPIN: u64 = 10 * MILLISECOND;
/// A program that tries again this often does not rely on being woken, even if it naps in between.
const LONGEST_NAP: u64 = MILLISECOND / 2;

/// What the kernel says of the calling thread. Times are in microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    thread: usize,
    time: u64,
    processor_time: u64,
    sleeps: u64,
}

impl Usage {
    pub(super) fn now() -> Self {
        // SAFETY: zeros are a valid `rusage`, which is all that the kernel writes to.
        let (usage, thread) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            let arguments = [libc::RUSAGE_THREAD as usize, &raw mut usage as usize];
            let _ = raw::syscall(libc::SYS_getrusage, arguments);
            (usage, libc::pthread_self() as usize)
        };
        let micros = |time: libc::timeval| time.tv_sec as u64 * SECOND + time.tv_usec as u64;
        let processor_time = micros(usage.ru_utime) + micros(usage.ru_stime);
        Self { thread, time: Clock::exact(), processor_time, sleeps: usage.ru_nvcsw as u64 }
    }

    /// How often the thread has slept since `earlier`, unless that was another thread's.
    pub(super) fn sleeps_since(self, earlier: Self) -> Option<u64> {
        (self.thread == earlier.thread).then(|| self.sleeps.wrapping_sub(earlier.sleeps))
    }

    #[cfg(test)]
    pub(super) fn after_sleeps(sleeps: u64) -> Self {
        Self { sleeps, ..Self::default() }
    }
}

/// Follows one socket's calls. A wait is a run of calls that would block, up to one that does not.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SpinDetector {
    /// The direction of the wait in progress.
    waiting: Option<Direction>,
    failures: u32,
    /// The thread's usage at the wait's [`FIRST_LOOK`].
    start: Usage,
    spun_waits: u8,
}

impl SpinDetector {
    pub(super) fn is_convinced(&self) -> bool {
        self.spun_waits >= SPUN_WAITS
    }

    /// A call would have blocked.
    pub(super) fn fail(&mut self, direction: Direction, usage: impl FnOnce() -> Usage) {
        (self.waiting, self.failures) = (Some(direction), self.failures.saturating_add(1));
        if self.is_convinced() {
            return;
        }
        match self.failures.checked_sub(FIRST_LOOK) {
            Some(0) => self.start = usage(),
            Some(since) if since % LOOK_INTERVAL == 0 => match self.time_spun(usage()) {
                Some(LONG_SPIN..) => self.spun_waits = SPUN_WAITS,
                Some(_) => {}
                None => (self.failures, self.spun_waits) = (0, 0),
            },
            _ => {}
        }
    }

    /// A call has succeeded.
    pub(super) fn succeed(&mut self, direction: Direction, usage: impl FnOnce() -> Usage) {
        if self.waiting.take_if(|waiting| *waiting == direction).is_none() {
            return;
        }
        if self.failures >= FIRST_LOOK && !self.is_convinced() {
            self.spun_waits = self.time_spun(usage()).map_or(0, |_| self.spun_waits + 1);
        }
        self.failures = 0;
    }

    /// How long the thread has spun since the first look; `None` if it has waited in another way.
    fn time_spun(&self, now: Usage) -> Option<u64> {
        let (start, tries) = (self.start, u64::from(self.failures - FIRST_LOOK));
        let (sleeps, time) = (now.sleeps.wrapping_sub(start.sleeps), now.time - start.time);
        if now.thread != start.thread {
            None
        } else if sleeps == 0 {
            // Time during which the thread was preempted shows nothing.
            Some(now.processor_time.saturating_sub(start.processor_time))
        } else {
            let naps = tries >= LOOK_INTERVAL.into() && 2 * sleeps >= tries;
            (naps && time < tries * LONGEST_NAP).then_some(time)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A thread and the socket that it reads.
    #[derive(Default)]
    struct Reader {
        detector: SpinDetector,
        usage: Usage,
    }

    impl Reader {
        fn fail(&mut self, times: u32) {
            for _ in 0..times {
                self.compute(1);
                self.detector.fail(Direction::Receive, || self.usage);
            }
        }

        fn succeed(&mut self, direction: Direction) {
            self.detector.succeed(direction, || self.usage);
        }

        fn compute(&mut self, time: u64) {
            self.usage.time += time;
            self.usage.processor_time += time;
        }

        fn sleep(&mut self, time: u64) {
            self.usage.time += time;
            self.usage.sleeps += 1;
        }
    }

    fn convinces(rounds: u32, round: impl Fn(&mut Reader)) -> bool {
        let mut reader = Reader::default();
        (0..rounds).for_each(|_| round(&mut reader));
        reader.detector.is_convinced()
    }

    #[test]
    fn a_spinner_may_sleep_between_its_waits_and_send_during_them() {
        assert!(convinces(SPUN_WAITS.into(), |reader| {
            reader.fail(2);
            reader.succeed(Direction::Send);
            reader.fail(2);
            reader.succeed(Direction::Receive);
            reader.sleep(SECOND);
        }));
    }

    #[test]
    fn a_spinner_needs_no_traffic_and_may_compute_or_nap_between_tries() {
        for pause in [|it: &mut Reader| it.compute(5 * MILLISECOND), |it: &mut Reader| it.sleep(60)]
        {
            assert!(convinces(200, |reader| {
                reader.fail(1);
                pause(reader);
            }));
        }
    }

    #[test]
    fn failures_at_the_ticks_of_a_timer_are_no_evidence() {
        for burst in [1, 2, 3, 8, 100] {
            assert!(!convinces(10_000, |reader| {
                reader.fail(burst);
                reader.sleep(2 * MILLISECOND);
            }));
        }
    }

    #[test]
    fn neither_is_spinning_for_a_while_before_each_sleep() {
        for burst in [1, 2, 3, 11, 12, 1000] {
            assert!(!convinces(1000, |reader| {
                reader.fail(burst);
                reader.sleep(20);
                reader.succeed(Direction::Receive);
            }));
        }
    }

    #[test]
    fn nor_is_being_preempted_in_a_burst() {
        assert!(!convinces(1, |reader| {
            reader.fail(10);
            reader.usage.time += SECOND;
            reader.fail(10);
        }));
    }
}
