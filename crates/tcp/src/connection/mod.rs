//! A connection's state, and how it is taken from and given to the kernel.

mod acknowledgement;
mod emit;
mod input;
mod merging;
mod output;
mod payload;
mod prediction;
mod program;
mod timers;
mod validation;

use crate::chronograph::Chronograph;
use crate::congestion::Congestion;
use crate::delayed_ack::{self, DelayedAck};
use crate::flight::{Fate, Flight};
use crate::rack::Rack;
use crate::reassembly::Reassembly;
use crate::receiver::Receiver;
use crate::recovery::Recovery;
use crate::rtt::Rtt;
use crate::segment::TIMESTAMP_LEN;
use crate::sender::{More, Sender};
use crate::timestamps::StampClock;
use crate::{CongestionState, Counters, Info, Options, Seq, SeqRange, Snapshot, Totals};
pub use merging::Run;
use timers::{Probe, Timers};

/// `tcp_min_snd_mss`.
const MIN_MSS: u16 = 48;

/// One established TCP connection.
///
/// Events go in through [`written`](Self::written), [`consumed`](Self::consumed),
/// [`handle_segment`](Self::handle_segment), [`handle_timeout`](Self::handle_timeout) and the
/// setters; none of them sends. After one event or several, call [`transmit`](Self::transmit) if
/// [`wants_transmit`](Self::wants_transmit), and then look at [`deadline`](Self::deadline).
#[derive(Debug)]
pub struct Connection {
    sender: Sender,
    receiver: Receiver,
    acks: DelayedAck,
    clock: Option<StampClock>,
    flight: Flight,
    rtt: Rtt,
    congestion: Congestion,
    timers: Timers,
    /// The payload of a full segment, after the timestamp option.
    mss: u32,
    sack: bool,
    ecn: bool,
    /// Nothing unusual is going on, so header prediction applies. See [`Self::predict`].
    predictable: bool,
    /// The caller has more to do for each segment than the predicted calls allow for.
    forbids_prediction: bool,
    /// Something has changed that may let data or a probe leave.
    may_send: bool,
    /// The peer has yet to confirm that it saw our ECE.
    echo_congestion: bool,
    probe_due: Option<Probe>,
    /// Where the peer's FIN is, once seen.
    fin: Option<Seq>,
    totals: Totals,
    chronograph: Chronograph,
    options: Options,
    recovery: Recovery,
    rack: Rack,
    reassembly: Reassembly,
    counters: Counters,
}

// Ten thousand idle connections must stay cheap.
const _: () = assert!(size_of::<Connection>() <= 1100);

impl Connection {
    /// Continues the connection that `snapshot` describes. Impossible values are clamped.
    pub fn new(snapshot: &Snapshot, options: &Options, now: u64) -> Self {
        let sender = Sender::new(snapshot, now);
        let receiver = Receiver::new(snapshot, now);
        let mut connection = Connection {
            acks: DelayedAck::new(now, receiver.wup != receiver.nxt),
            clock: snapshot.timestamps.map(|reading| StampClock::new(reading, now)),
            flight: Flight::default(),
            rtt: Rtt::new(snapshot.srtt, snapshot.rttvar, sender.nxt),
            congestion: Congestion::new(options.congestion, snapshot, now),
            timers: Timers::new(now),
            mss: u32::from(
                snapshot.mss.max(MIN_MSS) - timestamp_len(snapshot.timestamps.is_some()),
            ),
            sack: snapshot.sack,
            ecn: snapshot.ecn,
            predictable: false,
            forbids_prediction: false,
            may_send: false,
            echo_congestion: false,
            probe_due: None,
            fin: None,
            totals: snapshot.totals,
            chronograph: Chronograph::default(),
            options: Options { keepalive: None, ..*options },
            recovery: Recovery::new(sender.una),
            rack: Rack::default(),
            reassembly: Reassembly::default(),
            counters: Counters::default(),
            sender,
            receiver,
        };

        connection.set_options(options);
        let outstanding = connection.sender.outstanding();
        if !outstanding.is_empty() {
            connection.flight.push(
                outstanding,
                outstanding.len().div_ceil(connection.mss),
                now,
                true,
            );
            connection.chronograph.start_flight(now);
            connection.restart_retransmission_timer(now);
        }
        connection.predict();
        connection
    }

    /// Until `time`, segments carry the timestamp of that time. Call it before any is sent.
    pub fn hold_timestamps_until(&mut self, time: u64) {
        self.clock.iter_mut().for_each(|clock| clock.hold_until(time));
    }

    /// Makes every segment take the general path, so that the predicted calls need no test for
    /// a rare feature of the caller's.
    pub fn forbid_prediction(&mut self, is_forbidden: bool) {
        self.forbids_prediction = is_forbidden;
        self.predict();
    }

    /// The state from which the kernel, or another engine, can continue.
    pub fn snapshot(&self, now: u64) -> Snapshot {
        Snapshot {
            snd_una: self.sender.una,
            snd_nxt: self.sender.nxt,
            write_end: self.sender.write_end,
            snd_wnd: self.sender.window,
            snd_wl1: self.sender.wl1,
            max_window: self.sender.max_window,
            read_seq: self.receiver.read_seq,
            rcv_nxt: self.receiver.nxt,
            rcv_wup: self.receiver.wup,
            rcv_wnd: self.receiver.edge - self.receiver.wup,
            mss: self.mss as u16 + timestamp_len(self.clock.is_some()),
            snd_wscale: self.sender.scale,
            rcv_wscale: self.receiver.scale,
            sack: self.sack,
            ecn: self.ecn,
            timestamps: self.clock.as_ref().map(|clock| clock.reading(now)),
            srtt: self.rtt.smoothed() as u32,
            rttvar: self.rtt.deviation() as u32,
            cwnd: self.congestion.cwnd(),
            ssthresh: self.congestion.ssthresh(),
            totals: self.totals,
        }
    }

    /// The peer's timestamp that the next segment echoes, or 0 if none has been seen.
    pub fn timestamp_echo(&self) -> u32 {
        self.clock.as_ref().map_or(0, StampClock::recent)
    }

    /// The engine's part of `TCP_INFO`.
    pub fn info(&self, now: u64) -> Info {
        Info {
            ca_state: self.recovery.state,
            retransmits: self.timers.timeouts,
            probes: self.timers.unanswered_probes,
            backoff: self.timers.backoff,
            rto: self.rtt.backed_off(self.timers.backoff) as u32,
            ato: delayed_ack::DELAY as u32,
            snd_mss: self.mss,
            unacked: self.flight.outstanding(),
            sacked: self.flight.count(Fate::Sacked) + self.recovery.duplicate_acks,
            lost: self.flight.lost(),
            retrans: self.flight.count(Fate::Resent),
            last_data_sent: now.saturating_sub(self.sender.last_data),
            last_data_recv: now.saturating_sub(self.acks.last_data),
            last_ack_recv: now.saturating_sub(self.timers.last_heard),
            rcv_ssthresh: self.receiver.clamp,
            rtt: self.rtt.smoothed() as u32,
            rttvar: self.rtt.deviation() as u32,
            min_rtt: self.rtt.minimum() as u32,
            snd_ssthresh: self.congestion.ssthresh(),
            snd_cwnd: self.congestion.cwnd(),
            rcv_rtt: self.receiver.rtt as u32,
            notsent_bytes: self.sender.unsent(),
            snd_wnd: self.sender.window,
            rcv_wnd: self.receiver.edge - self.receiver.wup,
            totals: self.totals,
            times: self.chronograph.read(now, !self.flight.is_empty()),
        }
    }

    /// Rare events since [`new`](Self::new).
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The first byte that the peer has not acknowledged.
    #[inline]
    pub fn snd_una(&self) -> Seq {
        self.sender.una
    }

    /// One past the highest byte sent.
    #[inline]
    pub fn snd_nxt(&self) -> Seq {
        self.sender.nxt
    }

    /// Where the program's next byte goes.
    #[inline]
    pub fn write_end(&self) -> Seq {
        self.sender.write_end
    }

    /// The peer's window in bytes, counted from [`snd_una`](Self::snd_una).
    #[inline]
    pub fn snd_wnd(&self) -> u32 {
        self.sender.window
    }

    /// The next byte that the program reads.
    #[inline]
    pub fn read_seq(&self) -> Seq {
        self.receiver.read_seq
    }

    /// The next byte expected from the peer.
    #[inline]
    pub fn rcv_nxt(&self) -> Seq {
        self.receiver.nxt
    }

    /// The last acknowledgement sent.
    #[inline]
    pub fn rcv_wup(&self) -> Seq {
        self.receiver.wup
    }

    /// One past the highest byte that the peer has been invited to send.
    #[inline]
    pub fn window_edge(&self) -> Seq {
        self.receiver.edge
    }

    /// The bytes stored beyond a gap, in order.
    #[inline]
    pub fn out_of_order(&self) -> &[SeqRange] {
        self.reassembly.ranges()
    }

    /// The segments thought to be on the path.
    fn in_flight(&self) -> u32 {
        let unaccounted = self.flight.count(Fate::InFlight);
        unaccounted.saturating_sub(self.recovery.duplicate_acks) + self.flight.count(Fate::Resent)
    }

    /// Decides whether header prediction applies. Every slow path ends here.
    fn predict(&mut self) {
        self.predictable = !self.forbids_prediction
            && self.recovery.state == CongestionState::Open
            && self.recovery.probe.is_none()
            && !(self.ecn && self.recovery.announce_reduction)
            && self.flight.first().is_none_or(|first| !first.ambiguous)
            && self.timers.are_predictable()
            && self.probe_due.is_none()
            && self.sender.push_until.is_none()
            && self.sender.more != More::Hinted
            && !self.sender.has_record_ends()
            && !self.chronograph.is_timing()
            && self.reassembly.ranges().is_empty()
            && self.reassembly.duplicate.is_none()
            && self.acks.bare == 0
            && self.fin.is_none()
            && !self.echo_congestion;
    }
}

/// What the timestamp option takes of each segment.
fn timestamp_len(negotiated: bool) -> u16 {
    if negotiated { TIMESTAMP_LEN as u16 } else { 0 }
}
