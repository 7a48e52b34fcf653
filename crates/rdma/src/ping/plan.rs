//! What a ping does.

use crate::error::within;
use crate::{Action, Error, Remote, Result};

/// The five operations of a reliable connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// SEND.
    Send,
    /// SEND with an immediate.
    SendImmediate,
    /// RDMA WRITE.
    Write,
    /// RDMA WRITE with an immediate.
    WriteImmediate,
    /// RDMA READ.
    Read,
}

impl Operation {
    /// All of them.
    pub const ALL: [Self; 5] =
        [Self::Send, Self::SendImmediate, Self::Write, Self::WriteImmediate, Self::Read];

    /// Its name on a command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::SendImmediate => "send-imm",
            Self::Write => "write",
            Self::WriteImmediate => "write-imm",
            Self::Read => "read",
        }
    }

    /// Whether the listener learns of each message, and sends it back.
    pub(super) fn is_echoed(self) -> bool {
        !matches!(self, Self::Write | Self::Read)
    }

    /// The immediate value of message `number`. Its four bytes differ, so a byte-order mistake is
    /// detected.
    pub(super) fn immediate(self, number: u64) -> Option<u32> {
        matches!(self, Self::SendImmediate | Self::WriteImmediate)
            .then_some(0x0102_0304_u32.wrapping_add(number as u32))
    }

    /// What to post for message `number`, whose slot at the peer is `slot`.
    pub(super) fn action(self, number: u64, slot: Remote) -> Action {
        match self {
            Self::Send | Self::SendImmediate => Action::Send(self.immediate(number)),
            Self::Write | Self::WriteImmediate => Action::Write(slot, self.immediate(number)),
            Self::Read => Action::Read(slot),
        }
    }
}

/// What a client asks of a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The operations to try. Each runs once, in the order of [`Operation::ALL`].
    pub operations: Vec<Operation>,
    /// Bytes in a message.
    pub size: u32,
    /// Messages for each operation.
    pub count: u32,
    /// Messages that are posted together, up to 1024. A batch holds at most 16 MiB.
    pub batch: u32,
}

impl Plan {
    /// The most bytes in a batch. A peer can make a listener pin at most four times this.
    const LARGEST_BATCH: u64 = 16 << 20;
    const MOST_IN_BATCH: u64 = 1024;

    /// Refuses what is out of range.
    pub fn check(&self) -> Result<()> {
        if self.operations.is_empty() {
            return Err(Error::Invalid("there is no operation to try".into()));
        }
        within("the count", self.count.into(), u32::MAX.into())?;
        within("the batch", self.batch.into(), Self::MOST_IN_BATCH)?;
        within(
            "with that batch, the size",
            self.size.into(),
            Self::LARGEST_BATCH / u64::from(self.batch),
        )
    }

    pub(super) fn in_order(&self) -> impl Iterator<Item = Operation> {
        Operation::ALL.into_iter().filter(|operation| self.operations.contains(operation))
    }

    /// The numbers of the messages in each batch.
    pub(super) fn batches(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        let (count, batch) = (u64::from(self.count), u64::from(self.batch));
        (0..count).step_by(batch as usize).map(move |first| first..count.min(first + batch))
    }

    /// The receive slots hold two batches, so that the next batch finds receives posted while one
    /// is being echoed.
    pub(super) fn slots(&self) -> u32 {
        (2 * self.batch).next_power_of_two().max(4)
    }

    /// Where message `number` lies in the receive buffer.
    pub(super) fn offset(&self, number: u64) -> usize {
        (number % u64::from(self.slots())) as usize * self.size as usize
    }
}
