//! The names of the firewall rules and qdiscs that keep sockets on the kernel.

use std::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, IntoBytes};

use crate::cell::{Counter, Text};

const NAMES: u64 = 32;

/// The latest names. Many sockets share a rule, so each socket holds only its number.
#[derive(Clone, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub struct HostRules {
    latest: Counter,
    names: [Text<120>; NAMES as usize],
}

impl HostRules {
    /// The number of a rule, which is never 0. A new rule replaces the oldest.
    pub fn number(&self, name: &str) -> u64 {
        let mut numbers = (1..=self.latest.get()).rev().take(NAMES as usize);
        numbers.find(|&number| self.name(number).as_deref() == Some(name)).unwrap_or_else(|| {
            let number = self.latest.atomic().fetch_add(1, Relaxed).wrapping_add(1);
            self.names[(number % NAMES) as usize].set(name);
            number
        })
    }

    /// The rule with this number, unless it has been replaced.
    pub fn name(&self, number: u64) -> Option<String> {
        let is_kept = number != 0 && self.latest.get().checked_sub(number)? < NAMES;
        is_kept.then(|| self.names[(number % NAMES) as usize].get())
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_rule_keeps_its_number_and_a_replaced_one_is_not_misnamed() {
        let rules = HostRules::new_zeroed();
        let first = rules.number("first");
        (1..NAMES).for_each(|other| _ = rules.number(&other.to_string()));
        assert_eq!((rules.number("first"), rules.name(0)), (first, None));

        let last = rules.number("one too many");

        assert_eq!((rules.name(first), rules.name(last)), (None, Some("one too many".into())));
    }
}
