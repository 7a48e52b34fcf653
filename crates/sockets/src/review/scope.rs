//! Which flows a pass looks at.

use shunt_netlink::Prefix;
use shunt_policy::Flow;

use crate::kernel::Advice;
use crate::network::{Neighbour, Path};

/// Each flow is compared with the lists under the lock, so beyond this every path counts as changed.
const LONGEST_LIST: usize = 16;
/// Routers repeat their advice, so any more than this can be dropped.
const MOST_ADVICE: usize = 256;

/// What has changed.
#[derive(Debug, Default)]
pub(crate) struct Scope {
    pub(super) is_routine: bool,
    pub(super) is_for_busy_flows: bool,
    pub(crate) has_policy_changed: bool,
    all_paths: bool,
    prefixes: Vec<Prefix>,
    interfaces: Vec<u32>,
    neighbours: Vec<Neighbour>,
    advice: Vec<Advice>,
}

impl Scope {
    pub(super) fn routine() -> Self {
        Self { is_routine: true, ..Self::default() }
    }

    pub(super) fn busy_only() -> Self {
        Self { is_for_busy_flows: true, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        let listed = self.prefixes.len() + self.interfaces.len() + self.neighbours.len();
        !self.has_policy_changed && !self.all_paths && listed == 0
    }

    /// The routes to these destinations, or with `None` to any.
    pub(super) fn add_routes(&mut self, prefix: Option<Prefix>) {
        self.all_paths |= prefix.is_none_or(|prefix| !insert(&mut self.prefixes, prefix));
    }

    pub(crate) fn add_interface(&mut self, interface: u32) {
        self.all_paths |= !insert(&mut self.interfaces, interface);
    }

    pub(crate) fn add_neighbour(&mut self, neighbour: Neighbour) {
        self.all_paths |= !insert(&mut self.neighbours, neighbour);
    }

    pub(super) fn add_advice(&mut self, advice: Advice) {
        self.add_routes(Some(Prefix::host(advice.remote.ip())));
        if self.advice.len() < MOST_ADVICE && !self.advice.iter().any(|it| it.repeats(&advice)) {
            self.advice.push(advice);
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.has_policy_changed |= other.has_policy_changed;
        self.all_paths |= other.all_paths;
        other.prefixes.iter().for_each(|&it| self.add_routes(Some(it)));
        other.interfaces.iter().for_each(|&it| self.add_interface(it));
        other.neighbours.iter().for_each(|&it| self.add_neighbour(it));
        other.advice.iter().for_each(|it| self.add_advice(it.clone()));
    }

    /// Whether the flow's addresses, route or next hop may have changed.
    pub(super) fn touches(&self, flow: &Flow, path: Option<&Path>) -> bool {
        let is_named = |prefix: &Prefix| {
            prefix.contains(flow.local.ip()) || flow.remote_ip.is_some_and(|it| prefix.contains(it))
        };
        self.all_paths
            || self.interfaces.contains(&flow.interface)
            || self.prefixes.iter().any(is_named)
            || path.is_some_and(|path| self.neighbours.contains(&path.hop.neighbour()))
    }

    pub(super) fn advice_for(&self, flow: &Flow) -> Option<&Advice> {
        self.advice.iter().find(|advice| advice.is_about(flow))
    }
}

/// Returns false if the list has no room.
fn insert<T: PartialEq>(list: &mut Vec<T>, item: T) -> bool {
    list.contains(&item) || (list.len() < LONGEST_LIST).then(|| list.push(item)).is_some()
}
