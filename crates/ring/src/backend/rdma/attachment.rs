//! From an interface down through VLANs and bonds to the port that carries its frames.

use shunt_netlink::{BondMode, Link, LinkKind, Mac, Netlink};
use shunt_verbs::{Port, Sysfs};

use crate::backend::error::Cause;

/// How an interface sits on an RDMA port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Attachment {
    pub(super) port: Port,
    pub(super) mac: Mac,
    pub(super) mtu: u32,
    pub(super) port_mtu: u32,
    pub(super) vlan: Option<u16>,
    /// A bond that the kernel fails over, and the member that is active now.
    pub(super) failover: Option<Failover>,
    /// For IPoIB, the number of the kernel's queue pair.
    pub(super) underlay: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Failover {
    pub(super) bond: u32,
    pub(super) active: u32,
}

impl Failover {
    /// With no member active there is nowhere else to go, and the port may yet come back.
    pub(super) fn still_holds(self, bond: &Link) -> bool {
        matches!(bond.kind, LinkKind::Bond { active, .. } if active.is_none_or(|now| now == self.active))
    }
}

/// The ports that carry an interface's frames.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Attachments {
    One(Attachment),
    /// A bond's index, and each member's with its port. Frames may arrive on any.
    Spread {
        bond: u32,
        is_lacp: bool,
        members: Vec<(u32, Attachment)>,
    },
}

impl Attachments {
    /// Looks at the host's sysfs and, if need be, its other interfaces.
    pub(crate) fn of(link: &Link) -> Result<Self, Cause> {
        let sysfs = Sysfs::default();
        let links = match link.kind {
            LinkKind::Vlan { .. } | LinkKind::Bond { .. } if !sysfs.is_empty() => {
                Netlink::open().and_then(|mut netlink| netlink.links()).map_err(Cause::Links)?
            }
            _ => Vec::new(),
        };
        Self::among(link, &links, &sysfs)
    }

    pub(crate) fn among(link: &Link, links: &[Link], sysfs: &Sysfs) -> Result<Self, Cause> {
        let (carrier, vlan) = match link.kind {
            LinkKind::Vlan { id, parent } => {
                let parent = links.iter().find(|other| Some(other.index) == parent);
                (parent.ok_or(Cause::NoCard)?, Some(id))
            }
            _ => (link, None),
        };
        let on = |port| Attachment {
            port,
            mac: link.mac,
            mtu: link.mtu,
            port_mtu: carrier.mtu,
            vlan,
            failover: None,
            underlay: None,
        };
        if let LinkKind::Bond { mode, active } = carrier.kind {
            let members = links.iter().filter(|link| link.master == Some(carrier.index));
            let members = members.filter(|member| member.kind == LinkKind::Ethernet);
            let members = members.map(|it| (it, sysfs.port_of(&it.name, it.index).map(on)));
            return Self::of_bond(carrier.index, mode, active, members.collect());
        }
        let port = sysfs.port_of(&carrier.name, carrier.index).ok_or(Cause::NoCard)?;
        let ipoib = link.kind == LinkKind::Infiniband;
        let underlay = ipoib.then(|| underlay(link, &port, sysfs)).transpose()?;
        Ok(Self::One(Attachment { underlay, ..on(port) }))
    }

    fn of_bond(
        bond: u32,
        mode: BondMode,
        active: Option<u32>,
        members: Vec<(&Link, Option<Attachment>)>,
    ) -> Result<Self, Cause> {
        let cards = || members.iter().filter_map(|(_, card)| card.as_ref());
        cards().next().ok_or(Cause::NoCard)?;
        // Under hardware LAG one device serves every member, and the card itself fails over.
        if let Some(lag) = cards().find(|card| card.port.is_lag()) {
            return Ok(Self::One(lag.clone()));
        }
        let mut members = members.into_iter().map(|(member, card)| {
            (member.index, card.ok_or_else(|| Cause::MemberWithoutCard(member.name.clone())))
        });
        match mode {
            BondMode::ActiveBackup => {
                let member = members.find(|&(member, _)| Some(member) == active);
                let (active, card) = member.ok_or(Cause::NoActiveMember)?;
                Ok(Self::One(Attachment { failover: Some(Failover { bond, active }), ..card? }))
            }
            BondMode::Lacp | BondMode::Xor | BondMode::RoundRobin => {
                let members = members.map(|(member, card)| Ok((member, card?)));
                let members = members.collect::<Result<_, Cause>>()?;
                Ok(Self::Spread { bond, is_lacp: mode == BondMode::Lacp, members })
            }
            BondMode::Other => Err(Cause::BondMode),
        }
    }
}

/// An IPoIB hardware address is a byte of flags, the queue pair's number and a GID (RFC 4391 §9.1.1).
fn underlay(link: &Link, port: &Port, sysfs: &Sysfs) -> Result<u32, Cause> {
    let attribute = |name| sysfs.attribute(port, &link.name, name);
    // A kernel without connected mode has no such file.
    if attribute("mode").is_some_and(|mode| mode != "datagram") {
        return Err(Cause::NotDatagramMode);
    }
    let address = attribute("address").ok_or(Cause::NoCard)?;
    let digits: String = address.split(':').skip(1).take(3).collect();
    u32::from_str_radix(&digits, 16).map_err(|_| Cause::NoCard)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bond_has_failed_over_once_another_member_is_active() {
        let bond = |active| Link {
            index: 9,
            name: "bond0".into(),
            mac: [0; 6],
            mtu: 1500,
            up: true,
            running: true,
            kind: LinkKind::Bond { mode: BondMode::ActiveBackup, active },
            master: None,
        };
        let failover = Failover { bond: 9, active: 3 };
        assert!(failover.still_holds(&bond(Some(3))) && failover.still_holds(&bond(None)));
        assert!(!failover.still_holds(&bond(Some(4))));
    }
}
