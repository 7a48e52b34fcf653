//! Follows an interface down through VLANs, bonds and netvsc to the RDMA ports that carry its frames.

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
            _ if sysfs.is_empty() => Vec::new(),
            LinkKind::Vlan { .. } | LinkKind::Bond { .. } => all_links()?,
            _ if sysfs.is_netvsc(&link.name) => all_links()?,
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
            is_lag: false,
            underlay: None,
        };
        let members = links.iter().filter(|link| link.master == Some(carrier.index));
        let members = members.filter(|member| member.kind == LinkKind::Ethernet);
        let mut members = members.map(|it| (it, sysfs.port_of(&it.name, it.index).map(on)));
        if let LinkKind::Bond { mode, active } = carrier.kind {
            let members: Vec<_> = members.collect();
            return match lag_device(&members, sysfs) {
                Some(lag) => Ok(Self::One(Attachment { is_lag: true, ..lag.clone() })),
                None => Self::of_bond(carrier.index, mode, active, members),
            };
        }
        if sysfs.is_netvsc(&carrier.name) {
            let (active, card) =
                members.find_map(|(it, card)| Some((it.index, card?))).ok_or(NoCard)?;
            let failover = Some(Failover { master: carrier.index, active });
            return Ok(Self::One(Attachment { failover, ..card }));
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
                RdmaDevice::Striding(device) => Backend::new(DeviceChoice::Mlx5, device),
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
        members.iter().find(|(_, card)| card.is_some()).ok_or(NoCard)?;
        let mut members = members.into_iter().map(|(member, card)| {
            (member.index, card.ok_or_else(|| Cause::MemberWithoutCard(member.name.clone())))
        });
        match mode {
            BondMode::ActiveBackup => {
                let member = members.find(|&(member, _)| Some(member) == active);
                let (active, card) = member.ok_or(Cause::NoActiveMember)?;
                Ok(Self::One(Attachment {
                    failover: Some(Failover { master: bond, active }),
                    ..card?
                }))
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

pub(crate) fn all_links() -> Result<Vec<Link>, Cause> {
    Ok(Netlink::open().and_then(|mut netlink| netlink.links()).map_err(Links)?)
}

/// Under hardware LAG one device serves every member, and the card itself fails over. The kernel
/// gives that device a name of its own, but udev usually replaces it. It then shows as the only
/// device of several functions of one card.
fn lag_device<'a>(
    members: &'a [(&Link, Option<Attachment>)],
    sysfs: &Sysfs,
) -> Option<&'a Attachment> {
    let cards: Vec<_> = members.iter().filter_map(|(_, card)| card.as_ref()).collect();
    let named = cards.iter().find(|card| card.port.has_lag_name());
    let serves_all = |card: &Attachment| {
        members.len() > 1 && members.iter().all(|(it, _)| sysfs.is_on_card(&it.name, &card.port))
    };
    named.copied().or(match cards[..] {
        [only] if serves_all(only) => Some(only),
        _ => None,
    })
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
