//! Flow rules: which QPs get an arriving frame.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use shunt_device::{Delivery, FlowKey};

use crate::{Error, packet};

/// The frames that a rule matches. An absent field matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Match {
    /// Protocol, addresses and ports. It never matches an IP fragment.
    pub flow: Option<FlowKey>,
    /// The destination MAC address.
    pub mac: Option<[u8; 6]>,
    /// The VLAN identifier.
    pub vlan: Option<u16>,
}

impl Match {
    /// Whether the frame's Ethernet header fits.
    #[inline]
    pub(crate) fn fits_link(&self, frame: &[u8]) -> bool {
        self.mac.is_none_or(|mac| frame.starts_with(&mac))
            && self.vlan.is_none_or(|id| packet::vlan(frame) == Some(id))
    }
}

/// Directs frames to a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Which frames.
    pub matches: Match,
    /// Whether the search, and the frame, go on afterwards.
    pub delivery: Delivery,
    /// What their completions carry: 24 bits, 0 for none.
    pub tag: u32,
    /// From 0, which is searched first, to 15.
    pub priority: u16,
}

impl Rule {
    /// A rule for `flow`, which wins over those without a source if it has one.
    pub fn new(flow: &FlowKey, delivery: Delivery, tag: u32) -> Self {
        let matches = Match { flow: Some(*flow), ..Match::default() };
        Self { matches, delivery, tag, priority: flow.remote.is_none().into() }
    }
}

/// Names an installed rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(u64);

#[derive(Clone, Copy, Debug)]
struct Entry {
    id: RuleId,
    rule: Rule,
    qp: u32,
    /// Destroyed, but the port may still give frames that it took before then.
    retired: bool,
}

/// A QP that gets a frame, and the tag that it sees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Destination {
    pub(crate) qp: u32,
    pub(crate) tag: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Steering {
    by_flow: FxHashMap<Option<FlowKey>, Vec<Entry>>,
    live: FxHashMap<RuleId, (Rule, u32)>,
    /// Oldest first, each with the time at which it retired.
    retired: VecDeque<(u64, RuleId, Option<FlowKey>)>,
    /// How many entries have no flow, and how many have a flow with no source.
    wide: [usize; 2],
    next_id: u64,
}

impl Steering {
    pub(crate) fn count(&self) -> usize {
        self.live.len()
    }

    pub(crate) fn directs_to(&self, qp: u32) -> bool {
        self.live.values().any(|&(_, target)| target == qp)
    }

    /// Checks a new rule, and gives it the tag of an identical one if it has none.
    pub(crate) fn admit(&self, qp: u32, mut rule: Rule) -> Result<Rule, Error> {
        if rule.tag >> 24 != 0 || rule.priority > 15 {
            return Err(Error::Invalid("a flow tag has 24 bits, and a priority 4"));
        }
        for twin in self.live_entries(&rule.matches) {
            if (twin.rule.priority, twin.rule.delivery) == (rule.priority, rule.delivery) {
                if twin.qp == qp || rule.tag != 0 && rule.tag != twin.rule.tag {
                    return Err(Error::Exists);
                }
                rule.tag = twin.rule.tag;
            }
        }
        Ok(rule)
    }

    /// Whether a live rule has exactly this match.
    pub(crate) fn has(&self, matches: &Match) -> bool {
        self.live_entries(matches).next().is_some()
    }

    pub(crate) fn insert(&mut self, qp: u32, rule: Rule) -> RuleId {
        self.next_id += 1;
        let id = RuleId(self.next_id);
        self.live.insert(id, (rule, qp));
        self.edit(rule.matches.flow, |entries| {
            entries.retain(|entry| !entry.retired || entry.rule.matches != rule.matches);
            entries.push(Entry { id, rule, qp, retired: false });
        });
        id
    }

    pub(crate) fn retire(&mut self, id: RuleId, now: u64) -> Option<Rule> {
        let (rule, _) = self.live.remove(&id)?;
        self.edit(rule.matches.flow, |entries| {
            entries.iter_mut().for_each(|entry| entry.retired |= entry.id == id);
        });
        self.retired.push_back((now, id, rule.matches.flow));
        Some(rule)
    }

    /// Forgets the rules that had retired by `time`.
    pub(crate) fn sweep(&mut self, time: u64) {
        while let Some(&(_, id, flow)) = self.retired.front().filter(|(at, ..)| *at <= time) {
            self.retired.pop_front();
            self.edit(flow, |entries| entries.retain(|entry| entry.id != id));
        }
    }

    /// Lists who gets a frame of this flow.
    #[inline]
    pub(crate) fn route(&self, frame: &[u8], flow: Option<FlowKey>, into: &mut Vec<Destination>) {
        let find = |key| self.by_flow.get(&key).map_or(&[][..], Vec::as_slice);
        let mut lists = [&[][..]; 3];
        if let Some(flow) = flow {
            lists[0] = find(Some(flow));
            if self.wide[1] != 0 {
                lists[1] = find(Some(FlowKey { remote: None, ..flow }));
            }
        }
        if self.wide[0] != 0 {
            lists[2] = find(None);
        }
        let fitting = || lists.into_iter().flatten().filter(|it| it.rule.matches.fits_link(frame));
        // A retired rule gets only what no live one wants.
        let retired = fitting().all(|entry| entry.retired);
        let matching = || fitting().filter(|entry| entry.retired == retired);
        let taker = matching()
            .filter(|entry| entry.rule.delivery == Delivery::Exclusive)
            .min_by_key(|entry| entry.rule.priority);
        into.clear();
        for entry in matching() {
            let gets_it = taker.is_none_or(|taker| match entry.rule.delivery {
                Delivery::Shared => entry.rule.priority <= taker.rule.priority,
                Delivery::Exclusive => entry.rule == taker.rule,
            });
            if gets_it {
                into.push(Destination { qp: entry.qp, tag: entry.rule.tag });
            }
        }
    }

    fn live_entries<'a>(&'a self, matches: &'a Match) -> impl Iterator<Item = &'a Entry> {
        let entries = self.by_flow.get(&matches.flow).into_iter().flatten();
        entries.filter(move |entry| !entry.retired && entry.rule.matches == *matches)
    }

    #[cold]
    fn edit(&mut self, flow: Option<FlowKey>, change: impl FnOnce(&mut Vec<Entry>)) {
        let entries = self.by_flow.entry(flow).or_default();
        let before = entries.len();
        change(entries);
        let after = entries.len();
        if after == 0 {
            self.by_flow.remove(&flow);
        }
        if flow.is_none_or(|flow| flow.remote.is_none()) {
            let count = &mut self.wide[usize::from(flow.is_some())];
            *count = *count + after - before;
        }
    }
}
