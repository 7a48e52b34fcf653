//! A completion queue that libibverbs polls, a batch of entries at a time.

use std::ops::Range;
use std::sync::Arc;

use shunt_verbs::ffi::{IBV_WC_IP_CSUM_OK, IBV_WC_SUCCESS, ibv_wc};
use shunt_verbs::{CompletionQueue, Result};

use crate::{Completion, Completions, Failure};

const BATCH: usize = 16;

/// A libibverbs completion queue, and the entries that were polled but not yet skipped.
pub struct VerbsCompletions {
    queue: Arc<CompletionQueue>,
    entries: [ibv_wc; BATCH],
    ticks: [u64; BATCH],
    unread: Range<usize>,
    /// The entries read since a poll last emptied the queue, and the most that there have been.
    backlog: u32,
    longest_backlog: u32,
}

impl VerbsCompletions {
    /// Takes over a queue that nothing else polls.
    pub fn new(queue: Arc<CompletionQueue>) -> Self {
        let (entries, ticks) = Default::default();
        Self { queue, entries, ticks, unread: 0..0, backlog: 0, longest_backlog: 0 }
    }
}

impl Completions for VerbsCompletions {
    #[inline]
    fn front(&mut self) -> Result<Option<Completion>> {
        if self.unread.is_empty() {
            let count = self.queue.poll_stamped(&mut self.entries, &mut self.ticks)?.min(BATCH);
            self.unread = 0..count;
            let backlog = self.backlog.saturating_add(count as u32);
            self.longest_backlog = self.longest_backlog.max(backlog);
            self.backlog = if count < BATCH { 0 } else { backlog };
        }
        Ok(self.unread.clone().next().map(|index| {
            let ibv_wc { wr_id, status, vendor_err: vendor, byte_len, wc_flags, .. } =
                self.entries[index];
            Completion {
                id: wr_id,
                failure: (status != IBV_WC_SUCCESS).then_some(Failure::Verbs { status, vendor }),
                len: byte_len,
                checksums_verified: wc_flags & IBV_WC_IP_CSUM_OK != 0,
                tag: 0,
                ticks: self.ticks[index],
            }
        }))
    }

    fn skip(&mut self) {
        self.unread.next();
    }

    fn arm(&mut self, _events_read: u32) -> Result<bool> {
        if self.front()?.is_none() {
            self.queue.arm()?;
        }
        Ok(self.front()?.is_none())
    }

    /// Verbs cannot look ahead, so a backlog of half the buffers has to count as a full queue.
    fn was_full(&mut self, posted: u32) -> bool {
        std::mem::take(&mut self.longest_backlog).max(self.backlog) > posted / 2
    }
}
