//! What a connection reports about itself.

/// The running totals of `TCP_INFO`, which continue from the kernel's. They wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Payload sent, retransmissions included.
    pub bytes_sent: u64,
    /// Payload retransmitted.
    pub bytes_retrans: u64,
    /// Payload acknowledged by the peer.
    pub bytes_acked: u64,
    /// Payload received in order.
    pub bytes_received: u64,
    /// Segments sent.
    pub segs_out: u32,
    /// Segments received.
    pub segs_in: u32,
    /// Segments sent with payload.
    pub data_segs_out: u32,
    /// Segments received with payload.
    pub data_segs_in: u32,
    /// Segments retransmitted.
    pub total_retrans: u32,
    /// Segments known to have reached the peer.
    pub delivered: u32,
    /// Segments that the peer reported receiving twice.
    pub dsack_dups: u32,
    /// Times that segments were seen to overtake one another.
    pub reord_seen: u32,
    /// Segments received out of order.
    pub rcv_ooopack: u32,
}

/// How the sender has spent its time since the engine took the connection, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    /// With bytes unsent or unacknowledged.
    pub busy: u64,
    /// Held back by the peer's window.
    pub rwnd_limited: u64,
    /// Held back by a full send buffer.
    pub sndbuf_limited: u64,
    /// Recovering from retransmission timeouts.
    pub rto_recovery: u64,
    /// How many such recoveries began.
    pub rto_recoveries: u64,
}

/// A total that wraps, as the kernel's do.
pub(crate) trait Tally {
    fn tally(&mut self, amount: u32);
}

impl Tally for u32 {
    #[inline]
    fn tally(&mut self, amount: u32) {
        *self = self.wrapping_add(amount);
    }
}

impl Tally for u64 {
    #[inline]
    fn tally(&mut self, amount: u32) {
        *self = self.wrapping_add(amount.into());
    }
}

/// Rare events since the engine took the connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Retransmission timeouts.
    pub rto_expiries: u64,
    /// Tail loss probes sent.
    pub tail_loss_probes: u64,
    /// Fast recoveries begun.
    pub fast_recoveries: u64,
    /// Recoveries found to be needless and undone.
    pub undone_recoveries: u64,
    /// Probes of a closed window.
    pub window_probes: u64,
    /// Challenge ACKs (RFC 5961).
    pub challenge_acks: u64,
    /// Segments discarded, for any [`DropCause`](crate::DropCause).
    pub dropped: u64,
}

/// The sender's state. The values are those of `tcpi_ca_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CongestionState {
    /// Nothing is amiss.
    #[default]
    Open = 0,
    /// Segments have arrived out of order, but none is thought lost.
    Disorder = 1,
    /// The window is being reduced for ECN.
    WindowReduced = 2,
    /// Fast recovery.
    Recovery = 3,
    /// Recovery after a retransmission timeout.
    Loss = 4,
}

/// The fields of `TCP_INFO` that change while the engine has the connection, under their
/// `tcpi_` names. Every time is in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Info {
    /// The sender's state.
    pub ca_state: CongestionState,
    /// Retransmission timeouts in a row.
    pub retransmits: u8,
    /// Unanswered window or keepalive probes.
    pub probes: u8,
    /// How often the timeout has been doubled.
    pub backoff: u8,
    /// The retransmission timeout.
    pub rto: u32,
    /// The delayed-ACK timeout.
    pub ato: u32,
    /// The payload of a full segment.
    pub snd_mss: u32,
    /// Segments sent and not cumulatively acknowledged.
    pub unacked: u32,
    /// Those of them selectively acknowledged.
    pub sacked: u32,
    /// Those of them thought lost.
    pub lost: u32,
    /// Those of them whose retransmission is in flight.
    pub retrans: u32,
    /// The time since payload was sent.
    pub last_data_sent: u64,
    /// The time since payload was received.
    pub last_data_recv: u64,
    /// The time since an acknowledgement was received.
    pub last_ack_recv: u64,
    /// The largest window that would be offered now.
    pub rcv_ssthresh: u32,
    /// The smoothed round-trip time.
    pub rtt: u32,
    /// Its mean deviation.
    pub rttvar: u32,
    /// The shortest recent round trip, or `u32::MAX` if none is known.
    pub min_rtt: u32,
    /// The slow-start threshold in segments.
    pub snd_ssthresh: u32,
    /// The congestion window in segments.
    pub snd_cwnd: u32,
    /// The round-trip time as the receiver sees it, or zero if unknown.
    pub rcv_rtt: u32,
    /// Bytes written and not yet sent.
    pub notsent_bytes: u32,
    /// The peer's window.
    pub snd_wnd: u32,
    /// The window last offered.
    pub rcv_wnd: u32,
    /// The running totals.
    pub totals: Totals,
    /// The running times.
    pub times: Times,
}
