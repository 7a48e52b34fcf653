//! BBR's model of the path: the best recent delivery rate, times the shortest round trip.
//!
//! A program asks for BBR so that stray losses do not slow it. The engine does not pace, so it
//! keeps the model as a floor under CUBIC's window. Heavy loss takes the floor down to what the
//! path holds without any queue.

use crate::{MILLISECOND, Totals};

/// In sixteenths. The most is BBR's own `cwnd_gain`.
const LEAST_GAIN: u8 = 16;
const MOST_GAIN: u8 = 32;
/// Segments on top, for delayed acknowledgements and so that a loss is followed by enough to show.
const HEADROOM: u64 = 6;
/// A rate is remembered for one or two periods of this many rounds.
const ROUNDS_PER_PERIOD: u8 = 8;
/// Acknowledgements come in bunches, which a shorter round would take for a high rate.
const SHORTEST_ROUND: u64 = MILLISECOND;
/// Loss is judged over at least this many delivered segments, and one in eight is heavy.
const LOSS_SAMPLE: u32 = 64;
const HEAVY_LOSS: u32 = 8;

#[derive(Debug)]
pub(crate) struct Bbr {
    round_start: u64,
    /// [`Totals::delivered`] as the round began.
    round_delivered: u32,
    /// The totals of delivered and retransmitted segments when loss was last judged.
    judged: (u32, u32),
    /// The best rates of this period and the last, in segments per second.
    rates: [u32; 2],
    rounds: u8,
    gain: u8,
}

impl Bbr {
    pub(crate) fn new(totals: &Totals, now: u64) -> Self {
        Bbr {
            round_start: now,
            round_delivered: totals.delivered,
            judged: (totals.delivered, totals.total_retrans),
            rates: [0; 2],
            rounds: 0,
            gain: MOST_GAIN,
        }
    }

    /// Ends the round if it has lasted a round trip, and says whether it did.
    pub(crate) fn end_round(&mut self, totals: &Totals, now: u64, smoothed_rtt: u64) -> bool {
        let elapsed = now.saturating_sub(self.round_start);
        if elapsed < smoothed_rtt.max(SHORTEST_ROUND) {
            return false;
        }
        self.rounds = (self.rounds + 1) % ROUNDS_PER_PERIOD;
        if self.rounds == 0 {
            self.rates = [0, self.rates[0]];
        }
        let delivered = totals.delivered.wrapping_sub(self.round_delivered);
        let rate = u64::from(delivered) * crate::SECOND / elapsed;
        self.rates[0] = self.rates[0].max(rate.try_into().unwrap_or(u32::MAX));
        (self.round_start, self.round_delivered) = (now, totals.delivered);
        self.judge_loss(totals);
        true
    }

    fn judge_loss(&mut self, totals: &Totals) {
        let delivered = totals.delivered.wrapping_sub(self.judged.0);
        let lost = totals.total_retrans.wrapping_sub(self.judged.1);
        if lost > delivered.max(LOSS_SAMPLE) / HEAVY_LOSS {
            self.gain = LEAST_GAIN;
        } else if delivered >= LOSS_SAMPLE {
            self.gain = (self.gain + 1).min(MOST_GAIN);
        } else {
            return;
        }
        self.judged = (totals.delivered, totals.total_retrans);
    }

    /// The window, in segments, below which loss is not taken for congestion.
    pub(crate) fn floor(&self, min_rtt: u64) -> u32 {
        let on_path = u64::from(self.rates[0].max(self.rates[1])) * min_rtt / crate::SECOND;
        let window = on_path * u64::from(self.gain) / u64::from(LEAST_GAIN) + HEADROOM;
        window.try_into().unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: u64 = 10 * MILLISECOND;

    /// The floor after each round, given the segments that each delivers and loses.
    fn floors(rounds: impl IntoIterator<Item = (u32, u32)>) -> Vec<u32> {
        let (mut totals, mut now) = (Totals::default(), 0);
        let mut bbr = Bbr::new(&totals, now);
        let play = |(delivered, lost)| {
            totals.delivered += delivered;
            totals.total_retrans += lost;
            now += RTT;
            assert!(bbr.end_round(&totals, now, RTT));
            bbr.floor(RTT) - HEADROOM as u32
        };
        rounds.into_iter().map(play).collect()
    }

    #[test]
    fn heavy_loss_takes_away_the_queue_and_light_loss_lets_it_return() {
        assert_eq!(floors([(160, 8), (160, 40), (160, 8), (160, 0)]), [320, 160, 170, 180]);
    }

    #[test]
    fn a_rate_that_is_no_longer_reached_is_forgotten() {
        let floors = floors([(1000, 0)].into_iter().chain([(100, 0); 16]));

        assert_eq!((floors[8], floors[16]), (2000, 200));
    }
}
