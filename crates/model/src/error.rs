//! Refused commands, and the mistakes that a driver can make in queue memory.

use std::io;

use shunt_sys::Errno;

use crate::QpState;

/// Why a command was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An argument is out of range.
    #[error("{0}")]
    Invalid(&'static str),
    /// The command names an object that does not exist.
    #[error("no such {0}")]
    Unknown(&'static str),
    /// The QP cannot make this transition.
    #[error("a QP cannot go from {0:?} to {1:?}")]
    Transition(QpState, QpState),
    /// Another object still refers to this one.
    #[error("the {0} is still in use")]
    Busy(&'static str),
    /// An identical rule has another tag, or the same QP.
    #[error("a conflicting flow rule exists")]
    Exists,
    /// This card lacks the capability.
    #[error("the card does not support {0}")]
    Unsupported(&'static str),
    /// The card has failed, or was told to fail this command.
    #[error("the card failed the command")]
    Failed,
    /// A system call failed.
    #[error(transparent)]
    System(#[from] Errno),
}

impl Error {
    /// The error number that the kernel's driver would give.
    pub fn errno(self) -> Errno {
        match self {
            Self::Invalid(_) | Self::Unknown(_) | Self::Transition(..) => Errno::INVAL,
            Self::Busy(_) => Errno::BUSY,
            Self::Exists => Errno::EXIST,
            Self::Unsupported(_) => Errno::OPNOTSUPP,
            Self::Failed => Errno::IO,
            Self::System(errno) => errno,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::Error::from(error.errno()).kind(), error)
    }
}

/// The syndromes of error completions.
pub(crate) mod syndrome {
    pub(crate) const LOCAL_LENGTH: u8 = 0x01;
    pub(crate) const LOCAL_OPERATION: u8 = 0x02;
    pub(crate) const LOCAL_PROTECTION: u8 = 0x04;
    pub(crate) const FLUSHED: u8 = 0x05;
    pub(crate) const INVALID_REQUEST: u8 = 0x12;
    pub(crate) const REMOTE_ACCESS: u8 = 0x13;
    pub(crate) const REMOTE_OPERATION: u8 = 0x14;
    pub(crate) const RETRIES_EXHAUSTED: u8 = 0x15;
    pub(crate) const RNR_RETRIES_EXHAUSTED: u8 = 0x16;

    /// Whether a raw receive queue stops after it (`cqe_syndrome_needs_recover` in Linux).
    pub(crate) fn stops_receiving(syndrome: u8) -> bool {
        matches!(syndrome, LOCAL_OPERATION | LOCAL_PROTECTION | FLUSHED)
    }
}

/// Something that a driver did and a card does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// A send was posted before RTS.
    #[error("a send was posted to a QP that is not ready to send")]
    NotReady,
    /// The control segment's counter is not the WQE's position.
    #[error("the WQE's index is not its position in the queue")]
    Index,
    /// The control segment names another queue.
    #[error("the WQE names another queue")]
    QueueNumber,
    /// The opcode, or its modifier, is not one for this QP.
    #[error("the QP does not support the WQE's opcode")]
    Opcode,
    /// The segment count is zero, too large, or at odds with the contents.
    #[error("the WQE's size does not match its contents")]
    Size,
    /// A reserved field is not zero.
    #[error("a reserved field of the WQE is not zero")]
    Reserved,
    /// Fewer bytes are inlined than the card demands.
    #[error("the WQE inlines less of the frame than the card demands")]
    InlineHeader,
    /// An LSO WQE lacks its MSS, checksum flags or exact TCP/IP headers, or a plain one has an MSS.
    #[error("the WQE's segmentation fields are inconsistent")]
    Segmentation,
    /// The frame or message is too short or too long.
    #[error("the message's length is out of range")]
    Length,
    /// A pointer segment's key names no region of the QP's protection domain.
    #[error("a memory key names no registered region")]
    Key,
    /// A pointer segment reaches outside its region. Length 0 means 2 GiB.
    #[error("a buffer lies outside its registered region")]
    Bounds,
    /// The region does not allow the access.
    #[error("a registered region does not allow the access")]
    Access,
    /// More was posted than the queue holds.
    #[error("a doorbell record ran more than a queue's length ahead")]
    QueueOverrun,
    /// What was written to the send register is not what the queue holds.
    #[error("the send register does not hold a copy of the last WQE")]
    Doorbell,
    /// BlueFlame was used where it is not allowed, or twice on one half of the register.
    #[error("BlueFlame is not allowed here")]
    BlueFlame,
    /// The arming register and the arming record disagree.
    #[error("the arming register does not match the completion queue's record")]
    Arming,
    /// A completion found its queue full.
    #[error("a completion queue overran")]
    CqOverrun,
}

impl Violation {
    /// The syndrome of the error completion that reports it.
    pub(crate) fn syndrome(self) -> u8 {
        match self {
            Self::Length => syndrome::LOCAL_LENGTH,
            Self::Key | Self::Bounds | Self::Access => syndrome::LOCAL_PROTECTION,
            _ => syndrome::LOCAL_OPERATION,
        }
    }
}

/// Why a WQE did not complete successfully.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stop {
    /// It cannot finish yet, and is tried again at the next step.
    Wait,
    /// The driver is at fault.
    Refused(Violation),
    /// The driver is not at fault. This is the syndrome.
    Failed(u8),
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Self::Refused(violation)
    }
}
