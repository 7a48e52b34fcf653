//! Why a socket is not adopted, and why a hand-back fails.

use shunt_sys::Errno;

/// Why a socket stays with the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Some bytes are not yet acknowledged.
    #[error("the kernel's send queue is not empty")]
    SendQueueBusy,
    /// A segment arrived while the socket was being frozen, or out-of-order segments are queued.
    #[error("the kernel is still receiving")]
    Receiving,
    /// The program has yet to read past urgent data.
    #[error("urgent data is pending")]
    UrgentData,
    /// It is not connected yet, or is closing.
    #[error("the connection is not established")]
    NotEstablished,
    /// It uses the named feature, which the engine or hand-back would not preserve.
    #[error("the socket uses {0}")]
    Uses(&'static str),
    /// It has a socket filter, which hand-back would replace.
    #[error("the socket has a filter")]
    Filter,
    /// It has a TCP-MD5 or TCP-AO key, or BPF socket storage, which looks the same from outside.
    #[error("the socket has a TCP-MD5 or TCP-AO key, or storage of a BPF program")]
    Keyed,
    /// It has an upper-layer protocol.
    #[error("the socket uses an upper-layer protocol such as kernel TLS")]
    UpperLayer,
    /// NAT translates the connection, so its addresses on the wire differ from the socket's.
    #[error("the connection's addresses are translated")]
    Translated,
    /// It belongs to another network namespace than the [`Handover`](crate::Handover).
    #[error("the socket is in another network namespace")]
    ForeignNamespace,
    /// Hand-back would need the named capability.
    #[error("the thread lacks {0}")]
    Lacks(&'static str),
    /// A system call failed.
    #[error("cannot take the socket over: {0}")]
    System(#[from] Errno),
}

impl Refusal {
    /// Whether the cause can go away by itself, so that adoption is worth trying again.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::SendQueueBusy | Self::Receiving | Self::UrgentData)
    }
}

/// The step at which a hand-back failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("hand-back cannot {step}: {error}")]
pub struct Failure {
    /// The step that failed.
    pub step: &'static str,
    /// The kernel's error.
    pub error: Errno,
}

impl Failure {
    pub(crate) fn at(step: &'static str) -> impl Fn(Errno) -> Self {
        move |error| Self { step, error }
    }

    /// Whether another try is pointless: the descriptor is gone, or the stream is corrupt.
    pub fn is_final(self) -> bool {
        matches!(self.error, Errno::BADF | Errno::NOTSOCK | CORRUPT)
    }

    /// Whether the calling thread lacks a permission, which the watcher may still have.
    pub fn is_forbidden(self) -> bool {
        is_forbidden(self.error)
    }
}

/// The error for a stream that contradicts itself.
pub(crate) const CORRUPT: Errno = Errno::BADMSG;

/// Whether Landlock, a security module or a seccomp filter could have caused `error`.
pub(crate) fn is_forbidden(error: Errno) -> bool {
    matches!(error, Errno::ACCESS | Errno::PERM | Errno::NOSYS)
}
