//! What rules match on: addresses, ports and program names.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

/// A set of socket addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    /// An address and its prefix length; `None` matches both families.
    pub(super) network: Option<(IpAddr, u32)>,
    pub(super) ports: RangeInclusive<u16>,
}

impl Endpoint {
    pub(super) const ANY: Self = Self { network: None, ports: 0..=u16::MAX };

    pub(super) fn matches(&self, address: SocketAddr) -> bool {
        let in_network = |(network, prefix)| match (network, address.ip().to_canonical()) {
            (IpAddr::V4(network), IpAddr::V4(ip)) => {
                (network.to_bits() ^ ip.to_bits()).leading_zeros() >= prefix
            }
            (IpAddr::V6(network), IpAddr::V6(ip)) => {
                (network.to_bits() ^ ip.to_bits()).leading_zeros() >= prefix
            }
            _ => false,
        };
        self.ports.contains(&address.port()) && self.network.is_none_or(in_network)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.network {
            None => write!(formatter, "*"),
            Some((IpAddr::V4(ip), 32)) => write!(formatter, "{ip}"),
            Some((IpAddr::V4(ip), prefix)) => write!(formatter, "{ip}/{prefix}"),
            Some((IpAddr::V6(ip), 128)) => write!(formatter, "[{ip}]"),
            Some((IpAddr::V6(ip), prefix)) => write!(formatter, "[{ip}]/{prefix}"),
        }?;
        match (*self.ports.start(), *self.ports.end()) {
            (0, u16::MAX) => write!(formatter, ":*"),
            (first, last) if first == last => write!(formatter, ":{first}"),
            (first, last) => write!(formatter, ":{first}-{last}"),
        }
    }
}

/// A shell glob with `*`, `?` and `[...]`. Takes time in proportion to the two lengths' product.
pub(super) fn glob(pattern: &str, name: &str) -> bool {
    let (pattern, name): (Vec<_>, Vec<_>) = (pattern.chars().collect(), name.chars().collect());
    let (mut pattern, mut name) = (&pattern[..], &name[..]);
    let mut after_star = None;
    loop {
        if let ['*', rest @ ..] = pattern {
            pattern = rest;
            after_star = Some((pattern, name));
            continue;
        }
        let [first, others @ ..] = name else { return pattern.is_empty() };
        if let Some(rest) = match_one(pattern, *first) {
            (pattern, name) = (rest, others);
        } else if let Some((retry, [_, later @ ..])) = after_star {
            (pattern, name) = (retry, later);
            after_star = Some((pattern, name));
        } else {
            return false;
        }
    }
}

/// Whether the glob `wide` is sure to match every name that the glob `narrow` does.
pub(super) fn covers(wide: &str, narrow: &str) -> bool {
    // Read as a name, `narrow` has wildcards that only a star of `wide` may stand for.
    let is_comparable =
        !narrow.contains(['*', '?', '[']) || !wide.contains(['?', '[']) && !narrow.contains('[');
    wide == "*" || wide == narrow || is_comparable && glob(wide, narrow)
}

/// The rest of `pattern`, if its first element matches `wanted`.
fn match_one(pattern: &[char], wanted: char) -> Option<&[char]> {
    let (first, rest) = pattern.split_first()?;
    let class_end = if *first == '[' { rest.iter().position(|c| *c == ']') } else { None };
    let Some(end) = class_end else { return (*first == '?' || *first == wanted).then_some(rest) };
    let (negated, mut class) = match &rest[..end] {
        ['!' | '^', class @ ..] => (true, class),
        class => (false, class),
    };
    let mut found = false;
    while let [low, '-', high, others @ ..] | [low @ high, others @ ..] = class {
        found |= (*low..=*high).contains(&wanted);
        class = others;
    }
    (found != negated).then_some(&rest[end + 1..])
}
