//! The groups that a socket has joined, and the interface that it sends to groups on.
//!
//! The kernel keeps both but gives neither back in full, so they are noted as the program sets them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{SOL_IP, SOL_IPV6};
use shunt_netlink::RouteQuery;
use shunt_stats::{Group, Slot};
use shunt_sys::option;

use crate::carrier::Context;
use crate::request::Name;
use crate::socket::options::{OptionName, int, put};

/// For asking which interface has an address: the route to any group from there names it.
const ANY_GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1));

pub(super) fn joins(level: i32, name: i32) -> bool {
    matches!(
        (level, name),
        (SOL_IP, libc::IP_ADD_MEMBERSHIP | libc::IP_ADD_SOURCE_MEMBERSHIP)
            | (SOL_IPV6, libc::IPV6_ADD_MEMBERSHIP)
            | (SOL_IP | SOL_IPV6, libc::MCAST_JOIN_GROUP | libc::MCAST_JOIN_SOURCE_GROUP)
    )
}

fn leaves(level: i32, name: i32) -> bool {
    matches!(
        (level, name),
        (SOL_IP, libc::IP_DROP_MEMBERSHIP)
            | (SOL_IPV6, libc::IPV6_DROP_MEMBERSHIP)
            | (SOL_IP | SOL_IPV6, libc::MCAST_LEAVE_GROUP)
    )
}

/// Whether the option can make a socket hear less of a group than it did.
pub(super) fn narrows(level: i32, name: i32) -> bool {
    use libc::*;
    match (level, name) {
        (SOL_IP, IP_ADD_SOURCE_MEMBERSHIP | IP_DROP_SOURCE_MEMBERSHIP)
        | (SOL_IP, IP_BLOCK_SOURCE | IP_UNBLOCK_SOURCE | IP_MSFILTER)
        | (SOL_IP | SOL_IPV6, MCAST_JOIN_SOURCE_GROUP | MCAST_LEAVE_SOURCE_GROUP)
        | (SOL_IP | SOL_IPV6, MCAST_BLOCK_SOURCE | MCAST_UNBLOCK_SOURCE | MCAST_MSFILTER) => true,
        _ => leaves(level, name),
    }
}

/// The group of a request that joins, leaves or filters one, and that the kernel has accepted.
pub(crate) fn group_of((level, name): OptionName, value: &[u8]) -> Option<IpAddr> {
    match (level, name) {
        // `group_req`, `group_source_req` and `group_filter`
        (_, libc::MCAST_JOIN_GROUP..=libc::MCAST_MSFILTER) => {
            Some(Name::from_c(value.get(8..)?)?.ip.canonical())
        }
        (SOL_IPV6, _) => value.first_chunk::<16>().map(|&octets| octets.into()),
        _ => value.first_chunk::<4>().map(|&octets| octets.into()),
    }
}

/// Whether the socket is a member of `group` on `interface`, with no source filter. For IPv4 this
/// waits for the kernel's routing lock, which a change to any link can hold for many milliseconds.
pub(super) fn hears_every_source(fd: BorrowedFd<'_>, group: IpAddr, interface: u32) -> bool {
    // `group_filter`, with no room for sources.
    const GROUP: usize = 8;
    const MODE: usize = GROUP + size_of::<libc::sockaddr_storage>();
    let (level, family) = match group {
        IpAddr::V4(_) => (SOL_IP, libc::AF_INET),
        IpAddr::V6(_) => (SOL_IPV6, libc::AF_INET6),
    };
    let mut filter = [0; MODE + 2 * size_of::<u32>()];
    put(&mut filter, 0, &interface.to_ne_bytes());
    let name = Name { ip: group.into(), family: family as u16, ..Name::default() };
    put(&mut filter, GROUP, &name.to_c().0);
    // Such a filter is in exclude mode, which is 0, and lists no source.
    option::get_bytes(fd, level, libc::MCAST_MSFILTER, &mut filter).is_ok()
        && filter[MODE..] == [0; 8]
}

/// How a request names an interface. With neither, the routing table chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Via {
    index: Option<u32>,
    address: Option<IpAddr>,
}

impl Via {
    fn new(index: Option<i32>, address: Option<&[u8]>) -> Self {
        let address =
            address.and_then(<[u8]>::first_chunk::<4>).map(|&address| Ipv4Addr::from(address));
        Self {
            index: index.filter(|&index| index > 0).map(|index| index as u32),
            address: address.filter(|address| !address.is_unspecified()).map(IpAddr::V4),
        }
    }
}

struct Membership {
    group: IpAddr,
    interface: Option<u32>,
    /// It has had a source filter at some time.
    is_filtered: bool,
    published: Option<Slot<Group>>,
}

#[derive(Default)]
pub(crate) struct Multicast {
    memberships: Vec<Membership>,
    /// For IPv4 and for IPv6.
    egress: [Via; 2],
}

impl Multicast {
    pub(crate) fn is_empty(&self) -> bool {
        self.memberships.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.memberships.len()
    }

    pub(crate) fn reset_after_fork(&mut self) {
        self.memberships.iter_mut().for_each(|it| std::mem::forget(it.published.take()));
    }

    /// The interface and the source address that the program chose for sending.
    pub(crate) fn egress(&self, ipv4: bool) -> (Option<u32>, Option<IpAddr>) {
        let via = self.egress[usize::from(!ipv4)];
        (via.index, via.address)
    }

    /// The interfaces on which the socket has joined `group`.
    pub(super) fn interfaces(&self, group: IpAddr) -> Vec<u32> {
        let joined = self.memberships.iter().filter(|membership| membership.group == group);
        joined.filter_map(|membership| membership.interface).collect()
    }

    /// As [`hears_every_source`], by what this process has set.
    pub(super) fn has_joined_whole(&self, group: IpAddr, interface: u32) -> bool {
        let is_it = |it: &&Membership| (it.group, it.interface) == (group, Some(interface));
        self.memberships.iter().find(is_it).is_some_and(|it| !it.is_filtered)
    }

    /// The `index`th group that the socket has joined, and on which interface.
    pub(super) fn membership(&self, index: usize) -> Option<(IpAddr, Option<u32>)> {
        self.memberships.get(index).map(|membership| (membership.group, membership.interface))
    }

    /// The interface of the group that it joined last.
    pub(crate) fn latest_interface(&self) -> Option<u32> {
        self.memberships.last()?.interface
    }

    /// Notes an option that the kernel has accepted. Returns whether it joined or left a group.
    pub(crate) fn note_option(
        &mut self,
        (level, name): OptionName,
        value: &[u8],
        cx: &mut Context,
    ) -> bool {
        let is_filtered = narrows(level, name) && !leaves(level, name);
        if let Some(group) = is_filtered.then(|| group_of((level, name), value)).flatten() {
            let of_group = self.memberships.iter_mut().filter(|it| it.group == group);
            of_group.for_each(|it| it.is_filtered = true);
        }
        let request = match (level, name) {
            (SOL_IPV6, libc::IPV6_MULTICAST_IF) => {
                self.egress[1] = Via::new(int(value), None);
                None
            }
            (SOL_IP, libc::IP_MULTICAST_IF) => {
                // The value is an address, an `ip_mreq` or an `ip_mreqn`.
                let address = if value.len() < 8 { value } else { &value[4..] };
                Some((ANY_GROUP, Via::new(value.get(8..).and_then(int), Some(address))))
            }
            _ if joins(level, name) || leaves(level, name) => parse_request(level, name, value),
            _ => None,
        };
        let Some((group, via)) = request else { return false };
        // The kernel chooses the interface once, when it is asked.
        let query = RouteQuery { source: via.address, ..RouteQuery::to(group) };
        let interface = via.index.or_else(|| Some(cx.kernel().route(&query).ok()?.interface));
        if (level, name) == (SOL_IP, libc::IP_MULTICAST_IF) {
            self.egress[0] = Via { index: interface.filter(|_| via != Via::default()), ..via };
            return false;
        }
        let memberships = &mut self.memberships;
        let same = memberships.iter().position(|it| (it.group, it.interface) == (group, interface));
        if leaves(level, name) {
            // A leave that names no interface takes whichever membership there is.
            let any = || memberships.iter().position(|membership| membership.group == group);
            same.or_else(any).map(|index| memberships.remove(index));
        } else if same.is_none() {
            let published = cx.host.publisher().map(shunt_stats::Publisher::group);
            let link = interface.and_then(|index| cx.kernel().link(index).ok());
            published.iter().zip(link).for_each(|(slot, link)| slot.interface.set(&link.name));
            // Many sockets join one group, and a first push would make room for four.
            memberships.reserve_exact(memberships.is_empty().into());
            memberships.push(Membership { group, interface, is_filtered, published });
        }
        true
    }

    /// Shows the socket's present descriptor and port beside each group.
    pub(crate) fn publish(&self, fd: BorrowedFd<'_>, local: Option<SocketAddr>) {
        for Membership { group, published, .. } in &self.memberships {
            if let Some(slot) = published {
                slot.address.set(SocketAddr::new(*group, local.map_or(0, |local| local.port())));
                slot.fd.set(fd.as_raw_fd() as u64);
            }
        }
    }
}

/// The group and the interface of a join or a leave that the kernel has accepted.
fn parse_request(level: i32, name: i32, value: &[u8]) -> Option<(IpAddr, Via)> {
    let int_at = |offset: usize| value.get(offset..).and_then(int);
    let via = match (level, name) {
        (_, libc::MCAST_JOIN_GROUP..=libc::MCAST_MSFILTER) => Via::new(int_at(0), None),
        // `ipv6_mreq`
        (SOL_IPV6, _) => Via::new(int_at(16), None),
        // `ip_mreq_source`, whose third word is the source
        (_, libc::IP_ADD_SOURCE_MEMBERSHIP) => Via::new(None, value.get(4..)),
        // `ip_mreq` and `ip_mreqn`
        _ => Via::new(int_at(8), value.get(4..)),
    };
    Some((group_of((level, name), value)?, via))
}
