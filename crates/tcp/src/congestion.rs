//! The congestion window (RFC 5681), counted in segments as Linux counts it.

use crate::bbr::Bbr;
use crate::cubic::Cubic;
use crate::rtt::Rtt;
use crate::{Algorithm, Seq, Snapshot, Totals};

/// RFC 6928.
const INITIAL_WINDOW: u32 = 10;
const MAX_WINDOW: u32 = 1 << 20;
/// Stands for no limit: it is more than any send buffer holds.
const UNLIMITED_WINDOW: u32 = 1 << 16;
/// `TCP_INFINITE_SSTHRESH`.
const NO_THRESHOLD: u32 = 0x7fff_ffff;

#[derive(Debug)]
pub(crate) struct Congestion {
    pub(crate) algorithm: Algorithm,
    cwnd: u32,
    ssthresh: u32,
    /// Acknowledged segments towards the next step of congestion avoidance.
    credit: u32,
    cubic: Cubic,
    bbr: Bbr,
    /// No loss takes the threshold below this.
    floor: u32,
    /// The window grows only while acknowledgements are for data before this point, which was
    /// sent when the window was really in use (RFC 7661).
    in_use_until: Option<Seq>,
}

/// The window before a reduction, kept in case the reduction proves needless.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved {
    cwnd: u32,
    ssthresh: u32,
}

impl Congestion {
    pub(crate) fn new(algorithm: Algorithm, snapshot: &Snapshot, now: u64) -> Self {
        let Snapshot { cwnd, ssthresh, .. } = *snapshot;
        let cwnd = if algorithm == Algorithm::Unlimited { UNLIMITED_WINDOW } else { cwnd };
        Congestion {
            algorithm,
            cwnd: if cwnd == 0 { INITIAL_WINDOW } else { cwnd.min(MAX_WINDOW) },
            ssthresh: if ssthresh == 0 { NO_THRESHOLD } else { ssthresh.clamp(2, NO_THRESHOLD) },
            credit: 0,
            cubic: Cubic::default(),
            bbr: Bbr::new(&snapshot.totals, now),
            floor: 0,
            in_use_until: None,
        }
    }

    #[inline]
    pub(crate) fn cwnd(&self) -> u32 {
        self.cwnd
    }

    pub(crate) fn ssthresh(&self) -> u32 {
        self.ssthresh
    }

    pub(crate) fn set_cwnd(&mut self, cwnd: u32) {
        if self.algorithm != Algorithm::Unlimited {
            self.cwnd = cwnd.clamp(1, MAX_WINDOW);
        }
    }

    /// Notes that `outstanding` segments, ending at `snd_nxt`, are unacknowledged.
    #[inline]
    pub(crate) fn note_use(&mut self, outstanding: u32, snd_nxt: Seq) {
        if outstanding > self.cwnd / 2 && (outstanding >= self.cwnd || self.cwnd < self.ssthresh) {
            self.in_use_until = Some(snd_nxt);
        }
    }

    #[inline]
    pub(crate) fn in_use(&self) -> bool {
        self.in_use_until.is_some()
    }

    /// Forgets a use of the window once all of that data is acknowledged.
    pub(crate) fn expire_use(&mut self, snd_una: Seq) {
        self.in_use_until.take_if(|end| snd_una >= *end);
    }

    /// Opens the window for `acked` newly delivered segments.
    pub(crate) fn grow(&mut self, mut acked: u32, now: u64, rtt: &Rtt) {
        if self.cwnd < self.ssthresh {
            let step = acked.min(self.ssthresh - self.cwnd);
            self.set_cwnd(self.cwnd + step);
            acked -= step;
        }
        if acked == 0 {
            return;
        }
        let acks_per_step = match self.algorithm {
            Algorithm::Reno | Algorithm::Unlimited => self.cwnd,
            Algorithm::Cubic | Algorithm::Bbr => {
                self.cubic.acks_per_step(self.cwnd, acked, now, rtt.minimum().min(rtt.smoothed()))
            }
        };
        // Credit from when a step took more acknowledgements counts for one step at most.
        self.credit = self.credit.min(acks_per_step) + acked;
        self.set_cwnd(self.cwnd + self.credit / acks_per_step);
        self.credit %= acks_per_step;
    }

    /// Leaves slow start early if `sample` shows a queue building on the path.
    pub(crate) fn watch_delay(&mut self, sample: u64, rtt: &Rtt, outstanding: (Seq, Seq)) {
        if matches!(self.algorithm, Algorithm::Cubic | Algorithm::Bbr)
            && self.cwnd < self.ssthresh
            && self.cubic.queue_is_building(self.cwnd, sample, rtt.minimum(), outstanding)
        {
            self.ssthresh = self.cwnd;
        }
    }

    /// Gives BBR what has been delivered. Returns whether that has set the floor anew.
    pub(crate) fn model_path(&mut self, totals: &Totals, now: u64, rtt: &Rtt) -> bool {
        let ended =
            self.algorithm == Algorithm::Bbr && self.bbr.end_round(totals, now, rtt.smoothed());
        if ended {
            self.floor = self.bbr.floor(rtt.minimum().min(rtt.smoothed())).min(MAX_WINDOW);
            self.ssthresh = self.ssthresh.max(self.floor);
        }
        ended
    }

    /// Lowers the threshold for a congestion event. The caller brings the window down to it.
    pub(crate) fn reduce_threshold(&mut self) {
        let threshold = match self.algorithm {
            Algorithm::Reno => self.cwnd / 2,
            Algorithm::Cubic => self.cubic.reduce(self.cwnd),
            Algorithm::Bbr => self.cubic.reduce(self.cwnd).max(self.floor),
            Algorithm::Unlimited => self.cwnd,
        };
        self.ssthresh = threshold.max(2);
        self.credit = 0;
    }

    /// Starts again from one segment, after a retransmission timeout.
    pub(crate) fn collapse(&mut self) {
        self.set_cwnd(1);
        self.credit = 0;
        self.cubic = Cubic::default();
    }

    pub(crate) fn save(&self) -> Saved {
        Saved { cwnd: self.cwnd, ssthresh: self.ssthresh.max(self.cwnd * 3 / 4) }
    }

    pub(crate) fn restore(&mut self, saved: Saved) {
        self.cwnd = self.cwnd.max(saved.cwnd);
        self.ssthresh = self.ssthresh.max(saved.ssthresh);
    }

    #[inline]
    pub(crate) fn skip_idle(&mut self, idle: u64) {
        self.cubic.skip_idle(idle);
    }

    /// Halves the window for each timeout spent idle, down to the initial window (RFC 2861).
    pub(crate) fn restart(&mut self, idle: u64, rto: u64) {
        self.ssthresh = self.save().ssthresh;
        let halvings = (idle.saturating_sub(1) / rto).min(31);
        self.set_cwnd((self.cwnd >> halvings).max(self.cwnd.min(INITIAL_WINDOW)));
    }
}
