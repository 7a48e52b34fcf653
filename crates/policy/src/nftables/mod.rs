//! Keeps a copy of the nftables rules, reading again only what announcements name.

mod chain;
mod expression;
mod loads;
mod set;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use shunt_netlink::message::{self, NLM_F_DUMP, NetfilterHeader, Request};
use shunt_netlink::socket::Socket;
use shunt_sys::{Errno, Result};

use self::chain::{NFTA_CHAIN_NAME, NFTA_RULE_CHAIN};
use self::set::NFTA_SET_NAME;
pub(crate) use self::set::{Element, Set, SetName};
use crate::rules::{Family, Name, Table};
use crate::subscription::Subscription;

const NFNLGRP_NFTABLES: i32 = 7;

const NFT_MSG_NEWTABLE: u16 = 0x0a00;
const NFT_MSG_GETTABLE: u16 = 0x0a01;
const NFT_MSG_DELTABLE: u16 = 0x0a02;
const NFT_MSG_NEWCHAIN: u16 = 0x0a03;
const NFT_MSG_GETCHAIN: u16 = 0x0a04;
const NFT_MSG_DELCHAIN: u16 = 0x0a05;
const NFT_MSG_NEWRULE: u16 = 0x0a06;
const NFT_MSG_GETRULE: u16 = 0x0a07;
const NFT_MSG_DELRULE: u16 = 0x0a08;
const NFT_MSG_NEWSET: u16 = 0x0a09;
const NFT_MSG_GETSET: u16 = 0x0a0a;
const NFT_MSG_DELSET: u16 = 0x0a0b;
const NFT_MSG_NEWSETELEM: u16 = 0x0a0c;
const NFT_MSG_GETSETELEM: u16 = 0x0a0d;
const NFT_MSG_DELSETELEM: u16 = 0x0a0e;
const NFT_MSG_NEWGEN: u16 = 0x0a0f;
const NFT_MSG_DESTROYTABLE: u16 = 0x0a1a;
const NFT_MSG_DESTROYCHAIN: u16 = 0x0a1b;
const NFT_MSG_DESTROYRULE: u16 = 0x0a1c;
const NFT_MSG_DESTROYSET: u16 = 0x0a1d;
const NFT_MSG_DESTROYSETELEM: u16 = 0x0a1e;

/// Every kind of message names its table with this attribute.
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_TABLE_HANDLE: u16 = 4;
const NFTA_CHAIN_HANDLE: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_TABLE_F_OWNER: u32 = 2;

/// How often one `follow` reads again because more changes arrived while it was reading.
const ROUNDS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct TableName {
    family: Family,
    name: Name,
}

impl TableName {
    /// The table that a message is about, unless it is Shunt's own.
    fn of(body: &[u8]) -> Option<(Self, message::Attributes<'_>)> {
        let (header, attributes) = message::split::<NetfilterHeader>(body)?;
        let (family, name) =
            (Family::from_number(header.family)?, attributes.text(NFTA_TABLE_NAME)?);
        (!shunt_netlink::netfilter::is_own_table(name))
            .then(|| (Self { family, name: name.into() }, attributes))
    }

    fn request(&self, kind: u16, flags: u16) -> Request {
        let mut request = Request::new(kind, flags, NetfilterHeader::new(self.family as u8));
        request.put_text(NFTA_TABLE_NAME, &self.name);
        request
    }

    fn empty_table(&self) -> Table {
        let family = match self.family {
            Family::Inet => "inet",
            Family::Ipv4 => "ip",
            Family::Arp => "arp",
            Family::Netdev => "netdev",
            Family::Bridge => "bridge",
            Family::Ipv6 => "ip6",
        };
        let label = format!("nft {family} {}", String::from_utf8_lossy(&self.name));
        Table::new(self.family, label, "handle")
    }
}

/// A table as it was read.
struct Reading {
    table: Arc<Table>,
    /// Tells it from a later table of the same name.
    handle: u64,
    /// Whether it vanishes, without an announcement, when the process that made it ends.
    is_owned: bool,
    /// The chains' names by their handles. A renamed chain is announced only under its new name.
    chain_names: BTreeMap<u64, Name>,
}

/// The parts of a table that have changed since it was read.
#[derive(Default)]
struct Stale {
    is_whole: bool,
    chains: BTreeSet<Name>,
    /// The sets that were made or deleted.
    sets: BTreeSet<Name>,
    /// The sets whose elements changed.
    elements: BTreeSet<Name>,
}

pub(crate) struct Nftables {
    announcements: Subscription,
    tables: BTreeMap<TableName, Reading>,
    stale: BTreeMap<TableName, Stale>,
    /// Nothing has been read yet, announcements were lost, or the last reading failed.
    is_all_stale: bool,
    /// Tables may have come, gone or changed their flags.
    is_list_stale: bool,
    /// Only some of a transaction's announcements have arrived.
    is_mid_transaction: bool,
}

impl Nftables {
    pub(crate) fn new(announcements: Subscription) -> Self {
        Self {
            announcements,
            tables: BTreeMap::new(),
            stale: BTreeMap::new(),
            is_all_stale: true,
            is_list_stale: false,
            is_mid_transaction: false,
        }
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        self.tables.values().map(|reading| &reading.table)
    }

    /// A chain stays attached to an interface that is renamed, and nftables does not announce that.
    pub(crate) fn note_renamed_interface(&mut self) {
        for (name, Reading { table, .. }) in &self.tables {
            let attached = table
                .chains
                .values()
                .filter(|chain| chain.base.as_ref().is_some_and(|base| !base.devices.is_empty()));
            for chain in attached {
                self.stale.entry(name.clone()).or_default().chains.insert(chain.name.clone());
            }
        }
    }

    /// Discards announcements while there is no use in reading the rules.
    pub(crate) fn skip(&mut self) {
        self.announcements.drain(|_, _| ());
        self.is_all_stale = true;
    }

    /// Returns whether verdicts may have changed.
    pub(crate) fn follow(&mut self, netfilter: &mut Socket, thorough: bool) -> Result<bool> {
        self.is_list_stale |= thorough && self.tables.values().any(|reading| reading.is_owned);
        let mut has_changed = false;
        for _ in 0..ROUNDS {
            self.drain();
            let is_stale = self.is_all_stale || self.is_list_stale || !self.stale.is_empty();
            // Half a transaction could be a jump without its chain. The rest is on its way, except
            // for the few announcements that belong to no transaction.
            if !is_stale || (self.is_mid_transaction && !thorough) {
                break;
            }
            has_changed |= self.read(netfilter).inspect_err(|_| self.is_all_stale = true)?;
        }
        Ok(has_changed)
    }

    fn drain(&mut self) {
        let has_lost = self.announcements.drain(|kind, body| {
            self.is_mid_transaction = kind != NFT_MSG_NEWGEN;
            let Some((table, attributes)) = TableName::of(body).filter(|_| kind != NFT_MSG_NEWGEN)
            else {
                return;
            };
            let reading = self.tables.get_mut(&table);
            let name = |kind| attributes.text(kind).map(Name::from);
            let stale = self.stale.entry(table).or_default();
            match kind {
                NFT_MSG_NEWTABLE | NFT_MSG_DELTABLE | NFT_MSG_DESTROYTABLE => {
                    self.is_list_stale = true;
                }
                NFT_MSG_NEWCHAIN | NFT_MSG_DELCHAIN | NFT_MSG_DESTROYCHAIN => {
                    let handle = attributes.get(NFTA_CHAIN_HANDLE).map_or(0, u64::from_be_bytes);
                    let (Some(reading), Some(name)) = (reading, name(NFTA_CHAIN_NAME)) else {
                        return;
                    };
                    let before = match kind {
                        NFT_MSG_NEWCHAIN => reading.chain_names.insert(handle, name.clone()),
                        _ => reading.chain_names.remove(&handle),
                    };
                    // The rules that jump to a renamed chain still have its old name here.
                    stale.is_whole |= before.is_some_and(|before| before != name);
                    stale.chains.insert(name);
                }
                NFT_MSG_NEWRULE | NFT_MSG_DELRULE | NFT_MSG_DESTROYRULE => {
                    stale.chains.extend(name(NFTA_RULE_CHAIN));
                }
                NFT_MSG_NEWSET | NFT_MSG_DELSET | NFT_MSG_DESTROYSET => {
                    stale.sets.extend(name(NFTA_SET_NAME));
                }
                NFT_MSG_NEWSETELEM | NFT_MSG_DELSETELEM | NFT_MSG_DESTROYSETELEM => {
                    stale.elements.extend(name(NFTA_SET_NAME));
                }
                _ => {}
            }
        });
        if has_lost {
            (self.is_all_stale, self.is_mid_transaction) = (true, false);
        }
    }

    fn read(&mut self, netfilter: &mut Socket) -> Result<bool> {
        let mut has_changed = false;
        if mem::take(&mut self.is_all_stale) {
            self.announcements.join(&[NFNLGRP_NFTABLES])?;
            has_changed = !mem::take(&mut self.tables).is_empty();
            self.is_list_stale = true;
        }
        if mem::take(&mut self.is_list_stale) {
            has_changed |= self.list_tables(netfilter)?;
        }
        for (name, stale) in mem::take(&mut self.stale) {
            if let Some(reading) = self.tables.get_mut(&name) {
                has_changed |= reading.update(netfilter, &name, stale)?;
            }
        }
        Ok(has_changed)
    }

    /// Drops the tables that have gone, and marks the new ones as stale.
    fn list_tables(&mut self, netfilter: &mut Socket) -> Result<bool> {
        let mut request = Request::new(NFT_MSG_GETTABLE, NLM_F_DUMP, NetfilterHeader::default());
        let listed = netfilter.dump(&mut request, |body| {
            let (name, table) = TableName::of(body)?;
            let handle = table.get(NFTA_TABLE_HANDLE).map_or(0, u64::from_be_bytes);
            Some((name, handle, table.big_endian(NFTA_TABLE_FLAGS).unwrap_or(0)))
        });
        // A kernel without nftables gives this error.
        let listed = if listed == Err(Errno::INVAL) { Vec::new() } else { listed? };

        let (mut before, mut has_changed) = (mem::take(&mut self.tables), false);
        for (name, handle, flags) in listed {
            let kept = before.remove(&name).filter(|reading| reading.handle == handle);
            let mut reading = kept.unwrap_or_else(|| {
                self.stale.entry(name.clone()).or_default().is_whole = true;
                let table = name.empty_table().into();
                Reading { table, handle, is_owned: false, chain_names: BTreeMap::new() }
            });
            reading.is_owned = flags & NFT_TABLE_F_OWNER != 0;
            let is_dormant = flags & NFT_TABLE_F_DORMANT != 0;
            if reading.table.is_dormant != is_dormant {
                Arc::make_mut(&mut reading.table).is_dormant = is_dormant;
                has_changed = true;
            }
            self.tables.insert(name, reading);
        }
        Ok(has_changed || !before.is_empty())
    }
}

impl Reading {
    fn update(
        &mut self,
        netfilter: &mut Socket,
        name: &TableName,
        mut stale: Stale,
    ) -> Result<bool> {
        if stale.is_whole {
            let mut request = name.request(NFT_MSG_GETCHAIN, NLM_F_DUMP);
            let chains = netfilter.dump(&mut request, |body| {
                let (_, chain) = TableName::of(body).filter(|(table, _)| table == name)?;
                let handle = u64::from_be_bytes(chain.get(NFTA_CHAIN_HANDLE)?);
                Some((handle, Name::from(chain.text(NFTA_CHAIN_NAME)?)))
            })?;
            self.chain_names = chains.into_iter().collect();
            self.table = Table { is_dormant: self.table.is_dormant, ..name.empty_table() }.into();
            stale.chains = self.chain_names.values().cloned().collect();
        }
        let mut has_changed = stale.is_whole || !stale.chains.is_empty();
        for set in stale.sets.union(&stale.elements) {
            let Some(before) = self.table.sets.get(set) else { continue };
            has_changed = true;
            if before.listing.is_none() && !stale.sets.contains(set) {
                continue;
            }
            let sets = &mut Arc::make_mut(&mut self.table).sets;
            match Set::read(netfilter, name, set) {
                Err(Errno::NOENT) => sets.remove(set),
                read => sets.insert(set.clone(), read?.into()),
            };
        }
        for chain in stale.chains {
            chain::read(netfilter, name, Arc::make_mut(&mut self.table), chain)?;
        }
        Ok(has_changed)
    }
}
