//! CUBIC's growth curve (RFC 9438) and HyStart's delay test. Windows are in segments.

use crate::{MILLISECOND, Seq};

/// β = 0.7, in 1024ths.
const BETA: u64 = 717;
/// 1/C, with C = 0.4 segments per second cubed, in milliseconds cubed per segment.
const CUBED_MS_PER_SEGMENT: u64 = 2_500_000_000;
/// Keeps the cube within 64 bits; the curve is far above any window by then.
const MAX_OFFSET_MS: u64 = 1 << 20;
const HYSTART_MIN_WINDOW: u32 = 16;
const HYSTART_SAMPLES: u8 = 8;

#[derive(Debug, Default)]
pub(crate) struct Cubic {
    /// The window at which the last loss happened.
    last_max: u32,
    epoch: Option<Epoch>,
    round: Option<Round>,
}

/// A period of growth between two reductions.
#[derive(Debug)]
struct Epoch {
    start: u64,
    plateau: u32,
    plateau_ms: u64,
    /// The window that Reno would have (§4.3), and acknowledgements towards its next step.
    reno_window: u64,
    reno_credit: u64,
}

/// One round trip of slow start.
#[derive(Debug)]
struct Round {
    end: Seq,
    shortest: u64,
    samples: u8,
}

impl Cubic {
    /// Notes a congestion event and returns the new slow-start threshold (§4.6, §4.7).
    pub(crate) fn reduce(&mut self, cwnd: u32) -> u32 {
        let scaled = |factor: u64| (u64::from(cwnd) * factor / 1024) as u32;
        self.epoch = None;
        self.last_max = if cwnd < self.last_max { scaled((1024 + BETA) / 2) } else { cwnd };
        scaled(BETA)
    }

    /// Stops the curve's clock for time in which nothing was sent (§5.8).
    #[inline]
    pub(crate) fn skip_idle(&mut self, idle: u64) {
        if let Some(epoch) = &mut self.epoch {
            epoch.start = epoch.start.saturating_add(idle);
        }
    }

    /// How many acknowledged segments earn the window one more.
    pub(crate) fn acks_per_step(&mut self, cwnd: u32, acked: u32, now: u64, min_rtt: u64) -> u32 {
        let last_max = self.last_max;
        let epoch = self.epoch.get_or_insert_with(|| Epoch {
            start: now,
            plateau: last_max.max(cwnd),
            plateau_ms: cube_root(u64::from(last_max.saturating_sub(cwnd)) * CUBED_MS_PER_SEGMENT),
            reno_window: cwnd.into(),
            reno_credit: 0,
        });
        let cwnd = u64::from(cwnd);
        // α = 3(1 − β)/(1 + β), so Reno gains a segment per 15/8 of a window.
        let reno_step = cwnd * 15 / 8;
        epoch.reno_credit += u64::from(acked);
        epoch.reno_window += epoch.reno_credit / reno_step;
        epoch.reno_credit %= reno_step;

        let target = epoch.curve(now + min_rtt).max(epoch.reno_window);
        let acks = if target > cwnd { cwnd / (target - cwnd) } else { 100 * cwnd };
        // Before the first loss there is no plateau to linger on: grow 5% per round trip.
        let acks = if last_max == 0 { acks.min(20) } else { acks };
        acks.max(2) as u32
    }

    /// Whether round trips have grown enough in slow start to show that a queue is building.
    pub(crate) fn queue_is_building(
        &mut self,
        cwnd: u32,
        rtt: u64,
        min_rtt: u64,
        (snd_una, snd_nxt): (Seq, Seq),
    ) -> bool {
        self.round.take_if(|round| snd_una > round.end);
        let round = self.round.get_or_insert(Round { end: snd_nxt, shortest: rtt, samples: 0 });
        round.shortest = round.shortest.min(rtt);
        round.samples = round.samples.saturating_add(1);
        let threshold = (min_rtt / 8).clamp(4 * MILLISECOND, 16 * MILLISECOND);
        cwnd >= HYSTART_MIN_WINDOW
            && round.samples > HYSTART_SAMPLES
            && round.shortest > min_rtt + threshold
    }
}

impl Epoch {
    fn curve(&self, at: u64) -> u64 {
        let elapsed_ms = at.saturating_sub(self.start) / MILLISECOND;
        let offset = elapsed_ms.abs_diff(self.plateau_ms).min(MAX_OFFSET_MS);
        let distance = offset.pow(3) / CUBED_MS_PER_SEGMENT;
        if elapsed_ms < self.plateau_ms {
            u64::from(self.plateau).saturating_sub(distance)
        } else {
            u64::from(self.plateau) + distance
        }
    }
}

fn cube_root(value: u64) -> u64 {
    (0..21).rev().fold(0, |root: u64, bit| {
        let larger = root | 1 << bit;
        if larger.pow(3) <= value { larger } else { root }
    })
}
