//! Whether a spawned program may hold a shared socket, in one word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

pub(crate) const RENEWAL_BITS: u32 = 20;
const RENEWALS: u64 = (1 << RENEWAL_BITS) - 1;

/// Zero if none may; else the earliest start of any heir, above a count of renewals.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Terms(AtomicU64);

impl Terms {
    pub(crate) fn renew(&self, since: u64) {
        let _ = self.0.fetch_update(SeqCst, SeqCst, |old| {
            let since = if old == 0 { since } else { since.min(old >> RENEWAL_BITS) };
            Some(since << RENEWAL_BITS | ((old & RENEWALS) % RENEWALS + 1))
        });
    }

    pub(crate) fn current(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|&terms| terms != 0)
    }

    /// Ends the inheritance, unless it was renewed after `seen` was current.
    pub(crate) fn end(&self, seen: u64) {
        let _ = self.0.compare_exchange(seen, 0, SeqCst, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_keeps_the_earliest_start_and_outlives_an_older_search() {
        let terms = Terms::default();
        terms.renew(0);
        let searched = terms.current().unwrap();
        terms.renew(500);

        terms.end(searched);

        let renewed = terms.current().unwrap();
        assert_eq!(renewed >> RENEWAL_BITS, 0);
        terms.end(renewed);
        assert_eq!(terms.current(), None);
        terms.renew(900);
        assert_eq!(terms.current().unwrap() >> RENEWAL_BITS, 900);
    }
}
