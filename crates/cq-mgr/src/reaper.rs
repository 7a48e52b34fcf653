//! The send side: a completion frees the buffers of its send, and of all sends before it.

use shunt_device::BufferPool;

use crate::{Completions, Tally};

/// Reads a send queue's completions.
pub struct Reaper<C> {
    completions: C,
    tally: Tally,
}

impl<C: Completions> Reaper<C> {
    /// Takes over a queue that nobody has read yet.
    pub fn new(completions: C) -> Self {
        Self { completions, tally: Tally::default() }
    }

    /// Reads every completion. `retire` is given each one's id and the card's ticks, or 0 for a
    /// failure. It answers with the mark of `buffers` as it stood when that send was posted.
    pub fn reap(
        &mut self,
        buffers: &mut BufferPool,
        mut retire: impl FnMut(u64, u64) -> Option<u32>,
    ) {
        let before = self.tally.completions;
        while let Ok(Some(completion)) =
            self.completions.front().map_err(|error| self.tally.note_fault(error))
        {
            self.completions.skip();
            self.tally.completions += 1;
            let ticks = if completion.failure.is_none() { completion.ticks } else { 0 };
            if let Some(mark) = retire(completion.id, ticks) {
                buffers.release_before(mark);
            }
            if let Some(failure) = completion.failure {
                self.tally.note_failure("send", failure);
            }
        }
        if self.tally.completions != before {
            self.completions.release();
        }
    }

    /// What it has read so far.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// Forgets the fault, because the queue pair has come up again.
    pub fn open(&mut self) {
        self.tally.fault = None;
    }
}
