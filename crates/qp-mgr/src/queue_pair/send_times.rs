//! The times at which the card completed the sends that were timed.

use std::collections::VecDeque;
use std::task::Poll;

/// Each timed send's number among all that were posted, and its ticks or 0, oldest first.
#[derive(Debug, Default)]
pub(super) struct SendTimes(VecDeque<(u64, u64)>);

impl SendTimes {
    /// Keeps at most `limit`, because a socket that has closed never asks for its times.
    pub(super) fn expect(&mut self, number: u64, limit: usize) {
        if self.0.len() >= limit {
            self.0.pop_front();
        }
        self.0.push_back((number, 0));
    }

    pub(super) fn note_completion(&mut self, number: u64, ticks: u64) {
        if let Some(index) = self.find(number).filter(|_| ticks != 0) {
            self.0[index].1 = ticks;
        }
    }

    /// `completed` is how many sends the card is done with.
    pub(super) fn take(&mut self, number: u64, completed: u64) -> Poll<Option<u64>> {
        match self.find(number) {
            Some(_) if completed < number => Poll::Pending,
            found => {
                let ticks = found.and_then(|index| self.0.remove(index)).map(|(_, ticks)| ticks);
                Poll::Ready(ticks.filter(|&ticks| ticks != 0))
            }
        }
    }

    fn find(&self, number: u64) -> Option<usize> {
        self.0.binary_search_by_key(&number, |&(other, _)| other).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_has_its_own_time_and_none_if_a_reset_has_overtaken_it() {
        let mut times = SendTimes::default();
        [3, 5, 6].into_iter().for_each(|number| times.expect(number, 8));
        [(3, 300), (4, 400), (5, 500)]
            .into_iter()
            .for_each(|(it, at)| times.note_completion(it, at));

        assert_eq!(
            (times.take(5, 5), times.take(3, 5)),
            (Poll::Ready(Some(500)), Poll::Ready(Some(300)))
        );
        assert_eq!((times.take(6, 5), times.take(6, 6)), (Poll::Pending, Poll::Ready(None)));
    }
}
