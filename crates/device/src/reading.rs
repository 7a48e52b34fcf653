//! Questions to the kernel that can wait long: for its RTNL lock, or for a card's firmware.

use std::fmt;
use std::sync::Arc;

use shunt_sys::Lock;

/// Takes a reading, on any thread.
pub type Errand = Box<dyn FnOnce() + Send>;

/// Something that a device's housekeeping asks for, and uses whenever the answer has come.
pub struct SlowReading<T> {
    shared: Arc<Shared<T>>,
    /// Another thread takes the readings, since the first call of [`errand`](Self::errand).
    is_put_off: bool,
    is_wanted: bool,
}

struct Shared<T> {
    read: Lock<Box<dyn FnMut() -> T + Send>>,
    answer: Lock<Option<T>>,
}

impl<T> Shared<T> {
    fn read(&self) {
        let mut read = self.read.lock();
        let answer = read();
        *self.answer.lock() = Some(answer);
    }
}

impl<T: Send + 'static> SlowReading<T> {
    /// `read` takes one reading.
    pub fn new(read: impl FnMut() -> T + Send + 'static) -> Self {
        let shared = Shared { read: Lock::new(Box::new(read) as _), answer: Lock::new(None) };
        Self { shared: Arc::new(shared), is_put_off: false, is_wanted: false }
    }

    /// Asks for a reading, which may come only later.
    pub fn ask(&mut self) {
        if self.is_put_off { self.is_wanted = true } else { self.shared.read() }
    }

    /// The latest reading, unless it has been taken already.
    pub fn take(&mut self) -> Option<T> {
        self.shared.answer.lock().take()
    }

    /// For [`Device::slow_readings`](crate::Device::slow_readings).
    pub fn errand(&mut self) -> Option<Errand> {
        self.is_put_off = true;
        let shared = std::mem::take(&mut self.is_wanted).then(|| Arc::clone(&self.shared))?;
        Some(Box::new(move || shared.read()))
    }
}

impl<T> fmt::Debug for SlowReading<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("SlowReading").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_is_taken_in_place_until_another_thread_offers_to() {
        let mut numbers = 1..;
        let mut reading = SlowReading::new(move || numbers.next().unwrap());
        reading.ask();
        assert_eq!((reading.take(), reading.take()), (Some(1), None));
        assert!(reading.errand().is_none());

        reading.ask();
        assert_eq!(reading.take(), None);
        reading.errand().unwrap()();

        assert_eq!(reading.take(), Some(2));
        assert!(reading.errand().is_none());
    }
}
