//! Completion moderation: how long the card lets a sleeper's wake-up wait for more frames.

use std::sync::Arc;

use shunt_device::{Errand, SlowReading};
use shunt_settings::Settings;
use shunt_sys::{Clock, Lock};
use shunt_verbs::{CompletionQueue, Moderation};

/// Adapts a queue's moderation to its traffic. Each change is a firmware command, and so an errand.
pub(super) struct Moderator {
    policy: Policy,
    /// When the present interval began, and how many completions there had been.
    start: (u64, u64),
    wanted: Arc<Lock<Moderation>>,
    change: SlowReading<()>,
}

#[derive(Clone, Copy)]
struct Policy {
    interval: u64,
    /// The wake-ups in a second to aim at.
    rate: u64,
    most: Moderation,
}

impl Moderator {
    /// Moderates `queue` as `settings` say, within what the card can do at `most`. Returns a
    /// moderator if that is to be adapted.
    pub(super) fn start(
        queue: &Arc<CompletionQueue>,
        most: Moderation,
        settings: &Settings,
    ) -> Option<Self> {
        let first =
            within(most, settings.moderation_count.into(), settings.moderation_micros.into());
        queue.moderate(first).inspect_err(|error| tracing::warn!("{error}")).ok()?;
        let policy = Policy {
            interval: settings.moderation_interval.as_micros() as u64,
            rate: settings.moderation_rate.into(),
            most: within(
                most,
                settings.moderation_max_count.into(),
                settings.moderation_max_micros.into(),
            ),
        };
        let (queue, wanted) = (Arc::clone(queue), Arc::new(Lock::new(first)));
        let latest = Arc::clone(&wanted);
        let change = SlowReading::new(move || {
            let moderation = *latest.lock();
            queue.moderate(moderation).unwrap_or_else(|error| tracing::debug!("{error}"));
        });
        (policy.interval != 0).then(|| Self { policy, start: (Clock::exact(), 0), wanted, change })
    }

    /// `received` counts all the queue's completions.
    pub(super) fn adapt(&mut self, received: u64) {
        let (now, (since, before)) = (Clock::exact(), self.start);
        if now - since >= self.policy.interval {
            self.start = (now, received);
            let next = self.policy.for_rate((received - before) * 1_000_000 / (now - since));
            if std::mem::replace(&mut *self.wanted.lock(), next) != next {
                self.change.ask();
            }
        }
    }

    /// As [`SlowReading::errand`].
    pub(super) fn errand(&mut self) -> Option<Errand> {
        self.change.errand()
    }
}

impl Policy {
    /// For this many frames in a second.
    fn for_rate(self, frames: u64) -> Moderation {
        // The wait starts with the first frame after a wake-up.
        let micros = 1_000_000 / self.rate - 1_000_000 / frames.max(self.rate);
        within(self.most, frames / self.rate, micros)
    }
}

/// Without a time limit, the last frames of a burst would never wake anybody.
fn within(most: Moderation, count: u64, micros: u64) -> Moderation {
    let (count, micros) =
        (count.min(most.count.into()) as u16, micros.min(most.micros.into()) as u16);
    if count <= 1 || micros == 0 { Moderation::default() } else { Moderation { count, micros } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_traffic_above_the_wanted_rate_is_delayed_and_never_beyond_the_limits() {
        let policy =
            Policy { interval: 1, rate: 5000, most: Moderation { count: 560, micros: 195 } };
        let chosen = [0, 5000, 50_000, 10_000_000].map(|frames| policy.for_rate(frames));
        assert_eq!(chosen.map(|it| (it.count, it.micros)), [(0, 0), (0, 0), (10, 180), (560, 195)]);
        assert_eq!(within(policy.most, 48, 0), Moderation::default());
    }
}
