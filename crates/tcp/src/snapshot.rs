//! The state that moves between the kernel and the engine.

use crate::{Seq, Totals};

/// An established connection at one instant. The names are those of RFC 9293 and Linux.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// The first byte that the peer has not acknowledged.
    pub snd_una: Seq,
    /// One past the highest byte sent.
    pub snd_nxt: Seq,
    /// One past the last byte that the program wrote.
    pub write_end: Seq,
    /// The peer's window in bytes, counted from `snd_una`.
    pub snd_wnd: u32,
    /// The sequence number of the segment that last set `snd_wnd`.
    pub snd_wl1: Seq,
    /// The largest window that the peer has offered.
    pub max_window: u32,
    /// The next byte that the program reads.
    pub read_seq: Seq,
    /// The next byte expected from the peer.
    pub rcv_nxt: Seq,
    /// The last acknowledgement sent.
    pub rcv_wup: Seq,
    /// The window offered to the peer in bytes, counted from `rcv_wup`.
    pub rcv_wnd: u32,
    /// The payload of a segment with no TCP options. Timestamps take 12 bytes of it.
    pub mss: u16,
    /// The shift of windows that the peer sends.
    pub snd_wscale: u8,
    /// The shift of windows sent to the peer.
    pub rcv_wscale: u8,
    /// Whether selective acknowledgements were negotiated.
    pub sack: bool,
    /// Whether explicit congestion notification was negotiated.
    pub ecn: bool,
    /// The timestamp clock, if timestamps were negotiated.
    pub timestamps: Option<Timestamps>,
    /// The smoothed round-trip time (`tcpi_rtt`), or zero if unknown.
    pub srtt: u32,
    /// Its mean deviation (`tcpi_rttvar`).
    pub rttvar: u32,
    /// The congestion window in segments, or zero for the initial window.
    pub cwnd: u32,
    /// The slow-start threshold in segments, or zero for none.
    pub ssthresh: u32,
    /// The running totals of `TCP_INFO`.
    pub totals: Totals,
}

/// A reading of a connection's timestamp clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timestamps {
    /// The value that a segment sent now would carry.
    pub value: u32,
    /// Whether the clock counts microseconds instead of milliseconds.
    pub microseconds: bool,
}
