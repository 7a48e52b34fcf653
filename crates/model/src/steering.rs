//! Flow rules: which QPs get an arriving frame.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use shunt_device::{Delivery, FlowKey};

use crate::flow::Flow;
use crate::{Error, packet};

/// How many flows' destinations are remembered.
const RECENT: usize = 32;

/// The frames that a rule matches. An absent field matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Match {
    /// Protocol, addresses and ports. Only a multicast group's matches IP fragments.
    pub flow: Option<FlowKey>,
    /// The destination MAC address.
    pub mac: Option<[u8; 6]>,
    /// The VLAN tag.
    pub vlan: Vlan,
}

/// What a rule asks of a frame's VLAN tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Vlan {
    /// Nothing, as a verbs rule that names no VLAN.
    #[default]
    Any,
    /// That there is none.
    Untagged,
    /// This identifier.
    Id(u16),
}

impl Vlan {
    pub(crate) fn id(self) -> Option<u16> {
        if let Self::Id(id) = self { Some(id) } else { None }
    }
}

impl Match {
    fn key(&self) -> Flow {
        self.flow.map(Flow::from).unwrap_or_default()
    }

    /// Whether the frame's Ethernet header fits.
    #[inline]
    pub(crate) fn fits_link(&self, frame: &[u8]) -> bool {
        self.mac.is_none_or(|mac| frame.starts_with(&mac))
            && (self.vlan == Vlan::Any || self.vlan.id() == packet::vlan(frame))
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

    /// The table that Linux puts it in (`get_flow_table`). Tables are searched from 0 up.
    pub fn table(&self) -> u16 {
        const MULTICAST: u16 = 32;
        let is_multicast = self.matches.flow.is_some_and(|flow| flow.local.0.is_multicast());
        match self.delivery {
            Delivery::Shared => 2 * self.priority,
            Delivery::Exclusive if is_multicast => MULTICAST,
            Delivery::Exclusive => 2 * self.priority + 1,
        }
    }
}

/// Names an installed rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(u64);

#[derive(Clone, Copy, Debug)]
struct Entry {
    id: RuleId,
    /// The first of the identical rules that share its place in the table.
    place: RuleId,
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
    table: u16,
    place: u64,
    delivery: Delivery,
    pub(crate) retired: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Steering {
    by_flow: FxHashMap<Flow, Vec<Entry>>,
    live: FxHashMap<RuleId, (Rule, u32)>,
    /// Oldest first, each with the time at which it retired.
    retired: VecDeque<(u64, RuleId, Match)>,
    /// How many entries have a whole flow, a flow with no source, and no flow. A kind with none is
    /// not looked up.
    with_source: usize,
    any_source: usize,
    any_flow: usize,
    /// How many entries look at the Ethernet header.
    link_rules: usize,
    /// Flows' fingerprints, each with the only QP that gets the flow. Any change empties it.
    recent: [Option<(u64, Destination)>; RECENT],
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
        self.edit(&rule.matches, |entries| {
            entries.retain(|entry| !entry.retired || entry.rule.matches != rule.matches);
            let is_twin =
                |it: &&Entry| it.rule.matches == rule.matches && it.rule.table() == rule.table();
            let place = entries.iter().find(is_twin).map_or(id, |twin| twin.place);
            entries.push(Entry { id, place, rule, qp, retired: false });
        });
        id
    }

    pub(crate) fn retire(&mut self, id: RuleId, now: u64) -> Option<Rule> {
        let (rule, _) = self.live.remove(&id)?;
        self.edit(&rule.matches, |entries| {
            entries.iter_mut().for_each(|entry| entry.retired |= entry.id == id);
        });
        self.retired.push_back((now, id, rule.matches));
        Some(rule)
    }

    /// Forgets the rules that had retired by `time`.
    pub(crate) fn sweep(&mut self, time: u64) {
        while let Some(&(_, id, matches)) = self.retired.front().filter(|(at, ..)| *at <= time) {
            self.retired.pop_front();
            self.edit(&matches, |entries| entries.retain(|entry| entry.id != id));
        }
    }

    /// Who got the last frame of the flow with this fingerprint, if that is remembered.
    #[inline]
    pub(crate) fn recall(&self, fingerprint: u64) -> Option<Destination> {
        let (known, destination) = self.recent[(fingerprint >> 32) as usize % RECENT]?;
        (known == fingerprint).then_some(destination)
    }

    pub(crate) fn remember(&mut self, fingerprint: u64, destinations: &[Destination]) {
        if let ([only], 0) = (destinations, self.link_rules) {
            self.recent[(fingerprint >> 32) as usize % RECENT] = Some((fingerprint, *only));
        }
    }

    /// Lists who gets a frame of this flow, and to this multicast group.
    #[inline]
    pub(crate) fn route(
        &self,
        frame: &[u8],
        flow: Option<Flow>,
        group: Option<Flow>,
        into: &mut Vec<Destination>,
    ) {
        into.clear();
        if let Some(group) = group {
            self.collect(frame, group, into);
        }
        if let Some(flow) = flow {
            if self.with_source != 0 {
                self.collect(frame, flow, into);
            }
            if self.any_source != 0 {
                self.collect(frame, flow.with_any_source(), into);
            }
        }
        if self.any_flow != 0 {
            self.collect(frame, Flow::default(), into);
        }
        if into.len() > 1 {
            arbitrate(into);
        }
    }

    #[inline(always)]
    fn collect(&self, frame: &[u8], key: Flow, into: &mut Vec<Destination>) {
        let Some(entries) = self.by_flow.get(&key) else { return };
        for &Entry { ref rule, qp, retired, place: RuleId(place), .. } in entries {
            if rule.matches.fits_link(frame) {
                let Rule { tag, delivery, .. } = *rule;
                into.push(Destination { qp, tag, table: rule.table(), place, delivery, retired });
            }
        }
    }

    fn live_entries<'a>(&'a self, matches: &'a Match) -> impl Iterator<Item = &'a Entry> {
        let entries = self.by_flow.get(&matches.key()).into_iter().flatten();
        entries.filter(move |entry| !entry.retired && entry.rule.matches == *matches)
    }

    #[cold]
    fn edit(&mut self, matches: &Match, change: impl FnOnce(&mut Vec<Entry>)) {
        let count = match matches.flow {
            Some(FlowKey { remote: Some(_), .. }) => &mut self.with_source,
            Some(_) => &mut self.any_source,
            None => &mut self.any_flow,
        };
        let entries = self.by_flow.entry(matches.key()).or_default();
        let link_rules = |entries: &[Entry]| {
            let matches = entries.iter().map(|entry| entry.rule.matches);
            matches.filter(|it| it.mac.is_some() || it.vlan != Vlan::Any).count()
        };
        *count -= entries.len();
        self.link_rules -= link_rules(entries);
        change(entries);
        *count += entries.len();
        self.link_rules += link_rules(entries);
        self.recent = [None; RECENT];
        if entries.is_empty() {
            self.by_flow.remove(&matches.key());
        }
    }
}

/// Keeps the rules that a search reaches. Only the first hit in each table counts, and the search
/// ends at one that takes the frame.
fn arbitrate(candidates: &mut Vec<Destination>) {
    // A retired rule gets a frame only if no live rule matches it.
    if candidates.iter().any(|candidate| !candidate.retired) {
        candidates.retain(|candidate| !candidate.retired);
    }
    candidates.sort_unstable_by_key(|candidate| (candidate.table, candidate.place));
    let mut hit: Option<Destination> = None;
    candidates.retain(|candidate| match hit {
        Some(hit) if hit.table == candidate.table => hit.place == candidate.place,
        Some(hit) if hit.delivery == Delivery::Exclusive => false,
        _ => {
            hit = Some(*candidate);
            true
        }
    });
}
