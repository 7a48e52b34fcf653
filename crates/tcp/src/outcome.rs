//! What the engine tells its caller about a segment or a timeout.

/// The effects of one received segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// More bytes can be read.
    pub readable: bool,
    /// Bytes were acknowledged, which frees their space in the send buffer.
    pub write_space: bool,
    /// Why the segment, or all of its payload, was discarded.
    pub dropped: Option<DropCause>,
    /// Why the kernel must take the connection back.
    pub hand_back: Option<HandBack>,
}

/// A segment that only the kernel can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandBack {
    /// Every byte before the peer's FIN has arrived. Replay a bare FIN at `rcv_nxt`.
    Fin,
    /// A valid reset. Replay one at `rcv_nxt`.
    Reset,
    /// Urgent data. Nothing was taken from the segment: replay it whole.
    Urgent,
}

/// A timeout after which the kernel must take the connection back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// Two retransmission timeouts in a row, or five on a path that is known to lose segments. The
    /// kernel may yet find a smaller path MTU.
    Retransmissions,
    /// Keepalive, window probes or the user timeout ran out. The program must see `ETIMEDOUT`.
    TimedOut,
}

/// Why a segment was discarded. Each has a counterpart among Linux's `SKB_DROP_REASON_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    /// None of ACK, RST and SYN is set.
    MissingAck,
    /// An MD5 or AO signature on a connection that has no key.
    UnexpectedSignature,
    /// The timestamp is older than one already seen (RFC 7323 §5).
    OldTimestamp,
    /// The segment ends before what has been acknowledged.
    OldSequence,
    /// The segment starts beyond the window.
    BeyondWindow,
    /// A reset inside the window but not at its start (RFC 5961 §3).
    InexactReset,
    /// A SYN on an established connection (RFC 5961 §4).
    UnexpectedSyn,
    /// The acknowledgement is more than a window old (RFC 5961 §5).
    AckTooOld,
    /// The acknowledgement covers bytes that were never sent.
    AckOfUnsentData,
    /// All of the payload had arrived before.
    DuplicateData,
    /// Payload arrived while the window was closed.
    ZeroWindow,
    /// Too many separate ranges are waiting for earlier bytes.
    TooManyGaps,
    /// The caller had no memory for the payload.
    NoMemory,
}
