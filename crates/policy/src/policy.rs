//! One reading of a namespace's policy.

use std::sync::Arc;

use crate::Objection;
use crate::interfaces::Interface;
use crate::questions::Polled;
use crate::rules::{Base, Chain, Check, Hook, Needs, Table};

/// An immutable reading of one namespace. The default is a host with no policy.
#[derive(Default)]
pub struct Policy {
    /// In the order in which packets pass them.
    pub(crate) base_chains: Vec<BaseChain>,
    pub(crate) needs: Needs,
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) ipsec: Vec<Check>,
    /// The BPF programs that are not attached to an interface.
    pub(crate) programs: Vec<Check>,
    pub(crate) unreadable: Option<Objection>,
    pub(crate) polled: Arc<Polled>,
}

pub(crate) struct BaseChain {
    pub(crate) table: Arc<Table>,
    pub(crate) chain: Arc<Chain>,
    pub(crate) base: Base,
}

impl Policy {
    /// A policy of nothing but netfilter's tables.
    pub(crate) fn of_tables<'a>(tables: impl Iterator<Item = &'a Arc<Table>>) -> Self {
        let mut policy = Self::default();
        for table in tables {
            for chain in table.chains.values() {
                policy.needs.add(chain.needs);
                let acts = |base: &&Base| base.drops || !chain.rules.is_empty();
                if let Some(base) = chain.base.as_ref().filter(acts).filter(|_| !table.is_dormant) {
                    let (table, chain, base) = (table.clone(), chain.clone(), base.clone());
                    policy.base_chains.push(BaseChain { table, chain, base });
                }
            }
        }
        policy.base_chains.sort_by_cached_key(|BaseChain { table, chain, base }| {
            (base.hook, base.priority, table.label.clone(), chain.name.clone())
        });
        policy
    }

    /// Whether no flow can meet an objection, so that judging is not needed.
    pub fn is_empty(&self) -> bool {
        !self.has_firewall()
            && self.ipsec.is_empty()
            && self.programs.is_empty()
            && self.interfaces.iter().all(Interface::is_plain)
    }

    /// Whether some rule has switched connection tracking on, so that flows have entries.
    pub fn tracks(&self) -> bool {
        self.needs.tracking || self.unreadable.is_some()
    }

    /// Whether there is a netfilter rule or drop policy, which a packet replayed through loopback
    /// may meet.
    pub fn has_firewall(&self) -> bool {
        !self.base_chains.is_empty() || self.unreadable.is_some()
    }

    /// The objection that every flow meets if a part of the policy could not be read.
    pub fn unreadable(&self) -> Option<&Objection> {
        self.unreadable.as_ref()
    }

    pub(crate) fn depends_on_routes(&self) -> bool {
        self.needs.routes || self.interfaces.iter().any(|interface| interface.filters_reverse_path)
    }

    pub(crate) fn chains_at(&self, hook: Hook) -> impl Iterator<Item = &BaseChain> {
        self.base_chains.iter().filter(move |chain| chain.base.hook == hook)
    }

    pub(crate) fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.device.index == index)
    }
}
