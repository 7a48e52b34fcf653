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

impl Attachment {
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
        let (port, failover) = match carrier.kind {
            LinkKind::Bond { mode, active } => bond_port(carrier, mode, active, links, sysfs)?,
            _ => (sysfs.port_of(&carrier.name, carrier.index).ok_or(Cause::NoCard)?, None),
        };
        let ipoib = link.kind == LinkKind::Infiniband;
        let underlay = ipoib.then(|| underlay(link, &port, sysfs)).transpose()?;
        Ok(Self {
            port,
            mac: link.mac,
            mtu: link.mtu,
            port_mtu: carrier.mtu,
            vlan,
            failover,
            underlay,
        })
    }
}

fn bond_port(
    bond: &Link,
    mode: BondMode,
    active: Option<u32>,
    links: &[Link],
    sysfs: &Sysfs,
) -> Result<(Port, Option<Failover>), Cause> {
    let members = links.iter().filter(|link| link.master == Some(bond.index));
    let mut ports: Vec<_> = members
        .filter(|member| member.kind == LinkKind::Ethernet)
        .filter_map(|member| Some((member.index, sysfs.port_of(&member.name, member.index)?)))
        .collect();
    if ports.is_empty() {
        return Err(Cause::NoCard);
    }
    // Under hardware LAG one device serves every member, and the card itself fails over.
    if let Some(lag) = ports.iter().position(|(_, port)| port.is_lag()) {
        return Ok((ports.swap_remove(lag).1, None));
    }
    if mode != BondMode::ActiveBackup {
        return Err(Cause::SoftwareBond);
    }
    let active = active.ok_or(Cause::NoActiveMember)?;
    let (_, port) = ports.into_iter().find(|&(member, _)| member == active).ok_or(Cause::NoCard)?;
    Ok((port, Some(Failover { bond: bond.index, active })))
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
