//! Whether a spawned program may hold a shared socket, in one word.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Heirs;

pub(crate) const SINCE_SHIFT: u32 = 20;
/// Some heir cannot wait for a hand-back.
const URGENT: u64 = 1 << (SINCE_SHIFT - 1);
const RENEWALS: u64 = URGENT - 1;

/// Zero if none may; else the earliest start of any heir, above [`URGENT`] and a count of renewals.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct Terms(AtomicU64);

impl Terms {
    pub(crate) fn renew(&self, Heirs { since, can_wait }: Heirs) {
        let _ = self.0.fetch_update(SeqCst, SeqCst, |old| {
            let since = if old == 0 { since } else { since.min(old >> SINCE_SHIFT) };
            let urgent = if can_wait { old & URGENT } else { URGENT };
            Some(since << SINCE_SHIFT | urgent | ((old & RENEWALS) % RENEWALS + 1))
        });
    }

    pub(crate) fn current(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|&terms| terms != 0)
    }

    pub(crate) fn is_urgent(&self) -> bool {
        self.0.load(SeqCst) & URGENT != 0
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
        terms.renew(Heirs { since: 0, can_wait: false });
        let searched = terms.current().unwrap();
        terms.renew(Heirs { since: 500, can_wait: true });

        terms.end(searched);

        let renewed = terms.current().unwrap();
        assert_eq!((renewed >> SINCE_SHIFT, terms.is_urgent()), (0, true));
        terms.end(renewed);
        assert_eq!(terms.current(), None);
        terms.renew(Heirs { since: 900, can_wait: true });
        assert_eq!((terms.current().unwrap() >> SINCE_SHIFT, terms.is_urgent()), (900, false));
    }
}
