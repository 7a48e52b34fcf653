//! Reads one chain with its rules.

use std::sync::Arc;

use shunt_netlink::message::{self, Attributes, NLM_F_DUMP, NetfilterHeader};
use shunt_netlink::socket::Socket;
use shunt_sys::{Errno, Result};

use super::expression::Translator;
use super::set::Set;
use super::{NFT_MSG_GETCHAIN, NFT_MSG_GETRULE, TableName};
use crate::rules::{Base, Chain, Family, Hook, Name, Role, Rule, Step, Table};

pub(super) const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_PREFIX: u16 = 2;
const NF_DROP: u32 = 0;

pub(super) const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;

/// Brings a chain of `table` up to date, and adds the named sets that it newly refers to.
pub(super) fn read(
    netfilter: &mut Socket,
    table_name: &TableName,
    table: &mut Table,
    name: Name,
) -> Result<()> {
    let mut request = table_name.request(NFT_MSG_GETCHAIN, 0);
    let base = netfilter.get(request.put_text(NFTA_CHAIN_NAME, &name), |body| {
        Some(base(table.family, message::split::<NetfilterHeader>(body)?.1))
    });
    if base == Err(Errno::NOENT) {
        table.chains.remove(&name);
        return Ok(());
    }
    let mut request = table_name.request(NFT_MSG_GETRULE, NLM_F_DUMP);
    request.put_text(NFTA_RULE_CHAIN, &name);
    let bodies = netfilter.dump(&mut request, |body| Some(body.to_vec()))?;

    let mut failure = Ok(());
    let mut find_set = |name: &[u8]| match table.sets.get(name) {
        Some(set) => Some(set.clone()),
        None => {
            let set = Set::read(netfilter, table_name, name);
            // A set that has gone took its rule along, and that change is still to be announced.
            failure = failure.and(set.as_ref().map(drop).or_else(|&error| match error {
                Errno::NOENT => Ok(()),
                error => Err(error),
            }));
            let set = Arc::new(set.ok()?);
            if !set.is_anonymous() {
                table.sets.insert(name.into(), set.clone());
            }
            Some(set)
        }
    };
    let mut translator = Translator::new(table.family, &mut find_set);
    let rules = bodies.iter().map(|body| {
        let (_, rule) = message::split::<NetfilterHeader>(body)?;
        let number = u64::from_be_bytes(rule.get(NFTA_RULE_HANDLE)?);
        Some(Rule { number, steps: translator.rule(rule.nested(NFTA_RULE_EXPRESSIONS)) })
    });
    let rules: Box<[Rule]> = rules.collect::<Option<_>>().ok_or(Errno::BADMSG)?;
    let needs = translator.needs();
    failure?;

    for step in rules.iter().flat_map(|rule| &rule.steps) {
        if let Step::WriteSet(set) = step {
            table.written_sets.insert(set.clone());
        }
    }
    table.chains.insert(name.clone(), Arc::new(Chain { name, base: base?, rules, needs }));
    Ok(())
}

/// `None` unless the chain is attached to a hook that local flows pass.
fn base(family: Family, chain: Attributes<'_>) -> Option<Base> {
    let hook = chain.nested(NFTA_CHAIN_HOOK);
    let role = match chain.text(NFTA_CHAIN_TYPE)? {
        b"nat" => Role::Nat,
        b"route" => Role::Route,
        _ => Role::Filter,
    };
    let base = Base::new(
        Hook::new(family, hook.big_endian(NFTA_HOOK_HOOKNUM)?)?,
        hook.big_endian(NFTA_HOOK_PRIORITY)? as i32,
        role,
        chain.big_endian(NFTA_CHAIN_POLICY) == Some(NF_DROP),
    );
    let several = hook.nested(NFTA_HOOK_DEVS).iter().map(|(kind, name)| match kind {
        NFTA_DEVICE_PREFIX => name.strip_suffix(&[0]).unwrap_or(name),
        _ => name,
    });
    let devices = several.chain(hook.bytes(NFTA_HOOK_DEV)).map(<[u8]>::to_vec).collect();
    Some(Base { devices, ..base })
}
