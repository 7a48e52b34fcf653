//! A fuzzer's bytes as choices. Once they run out, every choice is the first.

use arbitrary::{Arbitrary, Unstructured};

pub(crate) struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub(crate) fn remains(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0.int_in_range(0..=bound.saturating_sub(1)).unwrap_or(0)
    }

    pub(crate) fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of `usual`, and now and then anything.
    pub(crate) fn mostly<T: Arbitrary<'a> + Default + Copy>(&mut self, usual: &[T]) -> T {
        if self.one_in(8) { self.any() } else { self.pick(usual) }
    }

    /// Fewer than `bound` bytes.
    pub(crate) fn bytes(&mut self, bound: usize) -> &'a [u8] {
        let len = self.below(bound).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }

    /// Overwrites, inserts, removes or cuts off bytes. Half of the time it leaves them alone.
    pub(crate) fn damage(&mut self, bytes: &mut Vec<u8>) {
        while self.any() {
            let at = self.below(bytes.len() + 1);
            match self.below(8) {
                0 => bytes.truncate(at),
                1 => drop(bytes.splice(at..at, self.bytes(64).iter().copied())),
                2 => drop(bytes.drain(at..(at + self.below(8)).min(bytes.len()))),
                _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte = self.any()),
            }
        }
    }
}
