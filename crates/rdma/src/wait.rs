//! Polling a card, with a timeout and a check for a fatal error.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use shunt_verbs::{Context, Event};

use crate::{Error, Result};

/// Polls between two readings of the clock.
const BURST: u32 = 256;
/// How long to keep the processor before offering it to others, such as a software card.
const SPIN: Duration = Duration::from_micros(50);
/// The time between checks that take a system call.
const CHECK_EVERY: Duration = Duration::from_millis(1);

/// A device's health. The fatal event is delivered only once, so all waiters on a device share this
/// record.
#[derive(Debug)]
pub(crate) struct Health {
    context: Arc<Context>,
    fatal: AtomicBool,
}

impl Health {
    pub(crate) fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context: Arc::clone(context), fatal: AtomicBool::new(false) })
    }

    fn check_device(&self) -> Result<()> {
        if std::iter::from_fn(|| self.context.next_event()).any(|event| event == Event::Fatal) {
            self.fatal.store(true, Ordering::Relaxed);
        }
        if self.fatal.load(Ordering::Relaxed) { Err(Error::Fatal) } else { Ok(()) }
    }

    /// Polls until there is a value. `check` is called every millisecond, and an error from it ends
    /// the wait.
    pub(crate) fn wait<T>(
        &self,
        what: &'static str,
        timeout: Duration,
        mut check: impl FnMut() -> Result<()>,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut start, mut waited, mut checked) = (None, Duration::ZERO, Duration::ZERO);
        loop {
            for _ in 0..BURST {
                if let Some(value) = poll()? {
                    return Ok(value);
                }
            }
            // Use the time read before the polls. If this thread was descheduled, it then polls
            // once more before it times out.
            if waited >= timeout {
                return Err(Error::Timeout(what, timeout));
            }
            waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited >= checked + CHECK_EVERY {
                checked = waited;
                self.check_device()?;
                check()?;
            }
            if waited >= SPIN {
                std::thread::yield_now();
            }
        }
    }
}
