//! Fault injection, and delayed execution of WQEs.

/// When rung WQEs execute, and so when their buffers are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Execution {
    /// At the doorbell.
    #[default]
    Prompt,
    /// A random few at some steps, none at others, and all before a sleep.
    Late {
        /// Decides which.
        seed: u64,
    },
    /// Only in [`Card::execute`](crate::Card::execute).
    Held,
}

impl Execution {
    /// How many WQEs this step may execute.
    #[inline]
    pub(crate) fn budget(&mut self) -> usize {
        match self {
            Self::Prompt => usize::MAX,
            Self::Held => 0,
            Self::Late { seed } => {
                *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                [0, 0, 0, 0, 0, 1, 2, 4][(*seed >> 61) as usize]
            }
        }
    }
}

/// Something that goes wrong with real cards and wires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The next send WQE fails with this syndrome, and takes its QP to the error state.
    SendError(u8),
    /// The next receive fails with this syndrome. On a raw QP only 2, 4 and 5 stop the queue.
    ReceiveError(u8),
    /// Every QP out of RESET goes to the error state, with an [`Event::QpFatal`](crate::Event::QpFatal).
    /// Of a raw QP, only the send queue does.
    QpFatal,
    /// The wire loses the next so many frames sent.
    DropSent(u32),
    /// The wire loses the next so many frames that would arrive.
    DropReceived(u32),
    /// The next frame arrives with its last byte inverted.
    CorruptReceived,
    /// The link goes down: sends complete, and no frame moves.
    PortDown,
    /// The link comes back.
    PortUp,
    /// The card dies: nothing completes any more, and only destroying commands succeed.
    Fatal,
    /// This many commands succeed, and the next one fails. Destroying ones do not count.
    FailCommand(u32),
}

/// Faults that are waiting to happen, or in force.
#[derive(Debug, Default)]
pub(crate) struct Faults {
    pub(crate) send_error: Option<u8>,
    pub(crate) receive_error: Option<u8>,
    drop_sent: u32,
    drop_received: u32,
    pub(crate) corrupt_received: bool,
    pub(crate) port_down: bool,
    pub(crate) fatal: bool,
    pub(crate) commands_until_failure: Option<u32>,
}

impl Faults {
    pub(crate) fn add(&mut self, fault: Fault) {
        match fault {
            Fault::SendError(syndrome) => self.send_error = Some(syndrome),
            Fault::ReceiveError(syndrome) => self.receive_error = Some(syndrome),
            Fault::DropSent(count) => self.drop_sent = count,
            Fault::DropReceived(count) => self.drop_received = count,
            Fault::CorruptReceived => self.corrupt_received = true,
            Fault::FailCommand(after) => self.commands_until_failure = Some(after),
            Fault::PortDown | Fault::PortUp => self.port_down = fault == Fault::PortDown,
            Fault::Fatal => self.fatal = true,
            Fault::QpFatal => {}
        }
    }

    /// Whether the wire loses the frame that is being sent.
    #[inline]
    pub(crate) fn loses_sent(&mut self) -> bool {
        count_down(&mut self.drop_sent)
    }

    /// Whether it loses the one that is arriving.
    #[inline]
    pub(crate) fn loses_received(&mut self) -> bool {
        count_down(&mut self.drop_received)
    }

    #[inline]
    pub(crate) fn affect_arrivals(&self) -> bool {
        self.fatal | self.corrupt_received | (self.drop_received != 0)
    }
}

/// Takes one off `count`, if it has any left.
#[inline]
fn count_down(count: &mut u32) -> bool {
    count.checked_sub(1).map(|left| *count = left).is_some()
}
