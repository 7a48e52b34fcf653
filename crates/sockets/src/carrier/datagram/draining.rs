//! What is left of a UDP socket after its hand-back: the datagrams that the program has not read.
//!
//! They are not sent round again, where a firewall, another socket or newer traffic could get in
//! their way. The socket goes on being read through Shunt, with no ring, until they are gone.

use std::os::fd::BorrowedFd;
use std::path::Path;

use shunt_sys::{Errno, Result, realtime_nanos};

use super::overlap::Note;
use super::parked::Parked;
use super::queue::{Arrival, Queue};

/// How long the kernel may take to bring its copy of a datagram that a ring brought before the
/// hand-back, in nanoseconds.
const COPY_LAG: u64 = 10_000_000;

/// The state of a socket between its hand-back and the reading of its last unread datagram.
#[derive(Debug, Default)]
pub(super) struct Draining {
    /// Set once another process may read the socket. Its queue then holds only a copy of the first
    /// record, which was at `position`.
    pub(super) parked: Option<Parked>,
    position: u64,
    /// This process received the datagrams itself, and did not find them parked.
    pub(super) is_origin: bool,
    /// The kernel's copies of what the rings brought have all arrived by this time.
    pub(super) copies_until: u64,
    /// The stack is told when the kernel's socket gets something.
    pub(super) is_watched: bool,
}

impl Draining {
    /// For a socket whose flows have just gone back to the kernel.
    pub(super) fn new() -> Self {
        let copies_until = realtime_nanos() + COPY_LAG;
        Self { copies_until, is_origin: true, is_watched: true, ..Self::default() }
    }

    /// Takes up what another process has parked, with its notes.
    pub(super) fn take_up(parked: Parked) -> (Self, Vec<Note>) {
        let (notes, copies_until) = parked.notes();
        let (notes, parked) = (notes.collect(), Some(parked));
        (Self { parked, copies_until, ..Self::default() }, notes)
    }

    /// Moves `queue` to where the socket's other holders find it.
    pub(super) fn park(
        &mut self,
        stats_dir: Option<&Path>,
        fd: BorrowedFd<'_>,
        queue: &mut Queue,
        notes: &[Note],
    ) -> Result<()> {
        let notes = (notes, self.copies_until);
        let file =
            stats_dir.ok_or(Errno::NOENT).and_then(|it| Parked::create(it, fd, queue, notes));
        self.parked = Some(file.or_else(|error| {
            tracing::debug!(%error, "only a forked child will find these unread datagrams");
            Parked::create_nameless(queue, notes)
        })?);
        *queue = Queue::default();
        self.refill(queue);
        Ok(())
    }

    /// Has `queue` show the first record that no process has taken.
    pub(super) fn refill(&mut self, queue: &mut Queue) {
        let Some(parked) = &self.parked else { return };
        queue.pop();
        if let Some((position, arrival, payload)) = parked.front() {
            self.position = position;
            // The ring that it came by may be another process's.
            queue.push(&Arrival { hardware_time: 0, ..arrival }, payload);
        }
    }

    /// Makes the front of `queue`, if it has one then, this process's alone to read.
    pub(super) fn claim(&mut self, queue: &mut Queue) {
        while let (Some(parked), Some((arrival, _))) = (&self.parked, queue.front())
            && !parked.advance(self.position, self.position + arrival.record_len() as u64)
        {
            self.refill(queue);
        }
    }

    /// Undoes [`claim`](Self::claim), unless another process has read on meanwhile.
    pub(super) fn unclaim(&self, arrival: &Arrival) {
        let end = self.position + arrival.record_len() as u64;
        self.parked.as_ref().inspect(|parked| _ = parked.advance(end, self.position));
    }

    /// How many datagrams are unread, and the newest of them.
    pub(super) fn count_and_last(&self, queue: &mut Queue) -> Option<(u64, Arrival)> {
        if let Some(parked) = &self.parked {
            return (1..).zip(parked.arrivals()).last();
        }
        let (mut count, mut last) = (0, None);
        queue.amend(usize::MAX, |arrival| (count, last) = (count + 1, Some(*arrival)));
        Some((count, last?))
    }
}
