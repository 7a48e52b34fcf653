//! Follows an interface down through VLANs and bonds to the RDMA ports that carry its frames.

use shunt_netlink::{BondMode, Link, LinkKind, Netlink};
use shunt_qp_mgr::OpenError::{Links, NoCard};
use shunt_qp_mgr::{Attachment, Failover, RdmaDevice};
use shunt_settings::{DeviceChoice, Settings};
use shunt_verbs::{Port, Sysfs};

use crate::bond::Bond;
use crate::error::Cause;
use crate::{AnyDevice, Backend};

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
                Netlink::open().and_then(|mut netlink| netlink.links()).map_err(Links)?
            }
            _ => Vec::new(),
        };
        Self::among(link, &links, &sysfs)
    }

    pub(crate) fn among(link: &Link, links: &[Link], sysfs: &Sysfs) -> Result<Self, Cause> {
        let (carrier, vlan) = match link.kind {
            LinkKind::Vlan { id, parent } => {
                let parent = links.iter().find(|other| Some(other.index) == parent);
                (parent.ok_or(NoCard)?, Some(id))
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
        let port = sysfs.port_of(&carrier.name, carrier.index).ok_or(NoCard)?;
        let ipoib = link.kind == LinkKind::Infiniband;
        let underlay = ipoib.then(|| underlay(link, &port, sysfs)).transpose()?;
        Ok(Self::One(Attachment { underlay, ..on(port) }))
    }

    /// Opens a device on each port.
    pub(crate) fn open(&self, settings: &Settings) -> Result<Backend, Cause> {
        let open = |port| -> Result<_, Cause> {
            Ok(match RdmaDevice::open(port, settings)? {
                RdmaDevice::Mlx5(device) => Backend(AnyDevice::Mlx5(device)),
                RdmaDevice::Verbs(device) => Backend::new(DeviceChoice::Verbs, device),
            })
        };
        match self {
            Self::One(port) => open(port),
            Self::Spread { bond, is_lacp, members } => {
                let devices = members.iter().map(|(index, port)| Ok((*index, open(port)?)));
                Bond::join(*bond, *is_lacp, devices.collect::<Result<_, Cause>>()?)
            }
        }
    }

    fn of_bond(
        bond: u32,
        mode: BondMode,
        active: Option<u32>,
        members: Vec<(&Link, Option<Attachment>)>,
    ) -> Result<Self, Cause> {
        let cards = || members.iter().filter_map(|(_, card)| card.as_ref());
        cards().next().ok_or(NoCard)?;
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
    let address = attribute("address").ok_or(NoCard)?;
    let digits: String = address.split(':').skip(1).take(3).collect();
    u32::from_str_radix(&digits, 16).map_err(|_| NoCard.into())
}
