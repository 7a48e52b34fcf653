//! Noticing a UDP socket whose peers change too quickly for it to gain anything.
//!
//! The kernel carries the first datagram to each new address, and on a shared port also the first
//! from each. On an adopted socket those cost about twice as much as on a plain one.

/// More new destinations than a socket can remember, so that a steady set of peers never counts.
const NEW_DESTINATIONS: u32 = 4097;
/// Datagrams from sources that are not steered. It takes a few from each to steer a steady set.
const NEW_SOURCES: u32 = 32_768;
/// Adoption pays if Shunt has carried this many messages meanwhile.
const WORTHWHILE: u64 = 16_384;

/// Counts datagrams to or from new peers, against the messages that Shunt carries.
#[derive(Debug, Default)]
pub(crate) struct Turnover {
    newcomers: u32,
    /// The socket's count of accelerated messages when the first of those came.
    accelerated_then: u64,
}

impl Turnover {
    /// The kernel has sent to a new destination. Returns whether the socket should go back to it.
    pub(crate) fn note_destination(&mut self, accelerated: u64) -> bool {
        self.note(1, NEW_DESTINATIONS, accelerated)
    }

    /// The same for so many datagrams from new sources.
    pub(crate) fn note_sources(&mut self, datagrams: u32, accelerated: u64) -> bool {
        self.note(datagrams, NEW_SOURCES, accelerated)
    }

    fn note(&mut self, more: u32, most: u32, accelerated: u64) -> bool {
        if self.newcomers == 0 {
            self.accelerated_then = accelerated;
        }
        self.newcomers += more;
        let is_due = self.newcomers >= most;
        if is_due {
            self.newcomers = 0;
        }
        is_due && accelerated.wrapping_sub(self.accelerated_then) < WORTHWHILE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_that_stay_for_a_few_exchanges_repay_their_first() {
        let first_verdict = |accelerated_for_each: u64| {
            let mut turnover = Turnover::default();
            (1..100_000).find(|peer| turnover.note_destination(peer * accelerated_for_each))
        };
        let limit = Some(NEW_DESTINATIONS.into());
        assert_eq!([1, 3, 5].map(first_verdict), [limit, limit, None]);
    }
}
