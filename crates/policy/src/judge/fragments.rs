//! Finding the rules that would see a flow's fragments one by one.
//!
//! They are not run on fragments, most of which have no ports. Any such rule is an objection.

use crate::interfaces::Interface;
use crate::policy::BaseChain;
use crate::rules::{Family, Hook};
use crate::{Direction, Flow, Objection, Policy};

/// `NF_IP_PRI_CONNTRACK_DEFRAG`.
const REASSEMBLY_PRIORITY: i32 = -400;

pub(super) fn objection(policy: &Policy, flow: &Flow, direction: Direction) -> Option<Objection> {
    let devices = || policy.interface(flow.interface).into_iter().flat_map(Interface::devices);
    if let Some(check) = devices().flat_map(|it| &it.checks).find(|it| it.direction == direction) {
        return Some(check.objection.clone());
    }
    let is_bridged = devices().any(|device| device.is_bridge_port);
    let other_family = if flow.local.is_ipv4() { Family::Ipv6 } else { Family::Ipv4 };
    let chains = || policy.base_chains.iter().filter(|it| it.table.family != other_family);
    // Connection tracking has the kernel join fragments as soon as they arrive.
    let joins_early = chains().any(|BaseChain { table, base, .. }| {
        matches!(base.hook, Hook::Prerouting | Hook::Input | Hook::Output | Hook::Postrouting)
            && table.chains.values().any(|chain| chain.needs.tracking)
    });
    let sees_fragments = |BaseChain { base, .. }: &&BaseChain| match (direction, base.hook) {
        (Direction::In, Hook::Ingress) | (Direction::Out, Hook::Egress) => true,
        (Direction::In, Hook::BridgePrerouting | Hook::BridgeInput)
        | (Direction::Out, Hook::BridgeOutput | Hook::BridgePostrouting) => is_bridged,
        (Direction::In, Hook::Prerouting) => !joins_early || base.priority <= REASSEMBLY_PRIORITY,
        // IPv4 joins them before this hook, and IPv6 after it.
        (Direction::In, Hook::Input) => !joins_early && flow.local.is_ipv6(),
        _ => false,
    };
    let BaseChain { table, chain, .. } = chains().find(sees_fragments)?;
    let name = String::from_utf8_lossy(&chain.name);
    Some(Objection::varies(format!("{} {name} (sees fragments)", table.label)))
}
