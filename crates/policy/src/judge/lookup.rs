//! Looks packets up in sets, maps and ipsets.

use super::evaluate::{Evaluated, Evaluator};
use super::packet::State;
use crate::Direction;
use crate::bits::{Bits, Truth, padded};
use crate::ipset::{Dimension, IpsetMatch, Member};
use crate::nftables::{Element, Set};
use crate::questions::Question;
use crate::rules::{End, Lookup, SetRef};

/// What a lookup may find.
pub(super) struct Found {
    /// `None` if it could be any element of a set that is not listed.
    pub(super) elements: Option<Vec<Element>>,
    /// Whether it finds something.
    pub(super) truth: Truth<'static>,
}

/// The parts of a key, each with its length.
type Key = [(Bits, usize)];

impl<'a> Evaluator<'a> {
    /// `None` if the packet lacks a part of the key.
    pub(super) fn find(&mut self, lookup: &'a Lookup, state: &State) -> Option<Found> {
        let (mut key, mut cause) = (Vec::new(), None);
        for (value, len) in &lookup.key {
            let (part, len) = (self.value(value, state)?, usize::from(*len));
            let bits = part.bits.prefix(len);
            cause = cause.or(part.cause.filter(|_| bits.known().is_none()));
            key.push((bits, len));
        }
        let unknown = |cause| Found { elements: None, truth: Truth::Maybe(cause) };
        let Some((set, is_written)) = self.set(&lookup.set) else {
            return Some(unknown(Some("set")));
        };
        let listing = set.listing.as_deref().filter(|_| !is_written);
        let (elements, is_sure) = match (known(&key), listing) {
            (Some(key), Some(listing)) if !set.has_intervals() => {
                let find = |key| listing.iter().find(|element| element.key.as_deref() == key);
                (Vec::from_iter(find(Some(&key)).or_else(|| find(None)).cloned()), true)
            }
            (Some(key), _) => {
                let polled = (is_written || set.changes_silently()).then_some(&*self.policy.polled);
                let mut ask =
                    |key| self.questions.element(Question::Element(set.name.clone(), key), polled);
                match ask(Some(key)).transpose().or_else(|| ask(None).transpose()).transpose() {
                    Ok(element) => (Vec::from_iter(element), true),
                    Err(_) => return Some(unknown(Some("set"))),
                }
            }
            (None, Some(listing)) => {
                let is_possible = |element: &&Element| match &element.key {
                    Some(bytes) => set.has_intervals() || may_equal(&key, bytes),
                    None => true,
                };
                let elements: Vec<_> = listing.iter().filter(is_possible).cloned().collect();
                let has_catch_all = elements.iter().any(|element| element.key.is_none());
                (elements, has_catch_all)
            }
            (None, None) => return Some(unknown(cause)),
        };
        let truth = match &elements[..] {
            [] => Truth::No,
            _ if elements.iter().any(|element| element.is_limited) => Truth::Maybe(Some("limit")),
            _ if is_sure => Truth::Yes,
            _ => Truth::Maybe(cause),
        };
        Some(Found { elements: Some(elements), truth })
    }

    /// The set, and whether packets write to it.
    fn set(&self, set: &'a SetRef) -> Option<(&'a Set, bool)> {
        match set {
            SetRef::Anonymous(set) => Some((set, false)),
            SetRef::Named(name) => {
                Some((self.table?.sets.get(name)?, self.table?.written_sets.contains(name)))
            }
        }
    }

    pub(super) fn is_in_set(
        &mut self,
        lookup: &'a Lookup,
        inverted: bool,
        state: &State,
    ) -> Truth<'a> {
        let Some(Found { elements, truth }) = self.find(lookup, state) else { return Truth::No };
        // Kernels disagree on what an inverted lookup makes of a catch-all element.
        if inverted && elements.iter().flatten().any(|element| element.key.is_none()) {
            return Truth::Maybe(Some("set"));
        }
        truth.inverted_if(inverted)
    }

    pub(super) fn mapped(&mut self, lookup: &'a Lookup, state: &State) -> Option<Evaluated> {
        let Found { elements, truth } = self.find(lookup, state)?;
        match (elements.as_deref(), truth) {
            (Some([]), _) => None,
            (Some([only]), _) => Some(Bits::of(&only.data).into()),
            (_, Truth::Maybe(cause)) => Some(Evaluated::unknown(cause)),
            _ => Some(Evaluated::unknown(None)),
        }
    }

    pub(super) fn is_in_ipset(&mut self, wanted: IpsetMatch) -> Truth<'a> {
        let Ok(set) = self.questions.ipset(wanted.index) else { return Truth::Maybe(Some("set")) };
        let packet = self.packet;
        if set.family.is_some_and(|family| family != packet.family)
            || wanted.ends().len() < set.dimensions.len()
        {
            return Truth::No;
        }
        let mut member = Member::default();
        for (dimension, end) in set.dimensions.iter().zip(wanted.ends()) {
            match (dimension, packet.address(end), packet.port(end)) {
                (Dimension::Address, Some(address), _) => member.addresses.push(address),
                (Dimension::Port, _, Some(port)) => {
                    (member.port, member.protocol) = (Some(port), Some(packet.protocol));
                }
                (Dimension::PortNumber, _, Some(port)) => member.port = Some(port),
                // A received packet has no outgoing interface, and a sent one no incoming.
                (Dimension::Interface, ..)
                    if (end == End::Source) != (packet.direction == Direction::In) =>
                {
                    return Truth::No;
                }
                (Dimension::Interface, ..) if self.device.is_some() => {
                    let name = self.device.and_then(|it| it.name.split(|&byte| byte == 0).next());
                    member.interface = name.map(<[u8]>::to_vec);
                }
                _ => return Truth::Maybe(None),
            }
        }
        let answer =
            self.questions.element(Question::Member(set, member), Some(&self.policy.polled));
        Truth::new(answer.ok().map(|element| element.is_some()), Some("set"))
    }
}

fn known(key: &Key) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for (bits, len) in key {
        bytes.extend_from_slice(bits.known()?.get(..*len)?);
    }
    Some(bytes)
}

fn may_equal(key: &Key, mut bytes: &[u8]) -> bool {
    key.iter().all(|(bits, len)| {
        let Some(part) = bytes.split_off(..*len).map(padded) else { return true };
        bits.is_within(part, part) != Some(false)
    })
}
