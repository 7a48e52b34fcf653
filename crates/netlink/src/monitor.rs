//! Netlink notifications of changes to links, addresses, routes, neighbours and memberships.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::sockopt;
use shunt_sys::{Errno, Result};

use crate::link::{self, LinkHeader};
use crate::neighbour::{Neighbour, RTM_DELNEIGH, RTM_NEWNEIGH};
use crate::socket::{self, Socket};
use crate::{Mac, Prefix, message, route};

const RTNLGRP_LINK: i32 = 1;
const RTNLGRP_NEIGH: i32 = 3;
const RTNLGRP_IPV4_IFADDR: i32 = 5;
const RTNLGRP_IPV4_ROUTE: i32 = 7;
const RTNLGRP_IPV4_RULE: i32 = 8;
const RTNLGRP_IPV6_IFADDR: i32 = 9;
const RTNLGRP_IPV6_ROUTE: i32 = 11;
const RTNLGRP_IPV6_IFINFO: i32 = 12;
const RTNLGRP_IPV6_RULE: i32 = 19;
const RTNLGRP_NEXTHOP: i32 = 32;
const RTNLGRP_IPV4_MCADDR: i32 = 37;
const RTNLGRP_IPV6_MCADDR: i32 = 38;

const ROUTING_GROUPS: [i32; 10] = [
    RTNLGRP_LINK,
    RTNLGRP_NEIGH,
    RTNLGRP_IPV4_IFADDR,
    RTNLGRP_IPV4_ROUTE,
    RTNLGRP_IPV4_RULE,
    RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV6_ROUTE,
    RTNLGRP_IPV6_IFINFO,
    RTNLGRP_IPV6_RULE,
    RTNLGRP_NEXTHOP,
];

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const RTM_NEWADDR: u16 = 20;
const RTM_DELADDR: u16 = 21;
const RTM_NEWROUTE: u16 = 24;
const RTM_DELROUTE: u16 = 25;
const RTM_NEWRULE: u16 = 32;
const RTM_DELRULE: u16 = 33;
const RTM_NEWMULTICAST: u16 = 56;
const RTM_DELMULTICAST: u16 = 57;
const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;

/// Room for a burst of notifications. The kernel caps it at `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 1 << 20;
/// The most datagrams that one `drain` reads, so that it is brief even during a storm of changes.
const DRAIN_LIMIT: usize = 256;

/// Something that changed in the network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// An interface appeared, changed or was removed. When one goes down, the kernel drops its IPv4
    /// routes without a notification.
    Link {
        /// Its index.
        interface: u32,
        /// Whether it is a bond, or a member of one.
        is_bonded: bool,
        /// Its MTU, if the notification has one.
        mtu: Option<u32>,
    },
    /// The interface with this index gained, changed or lost an address. Routes that depended on
    /// that address may be gone without a notification.
    Address(u32),
    /// A route to these destinations changed. A routing rule or a next-hop object names none.
    Route(Option<Prefix>),
    /// A neighbour's entry changed, perhaps only in its state.
    Neighbour {
        /// The interface that it is on.
        interface: u32,
        /// Its IP address.
        address: IpAddr,
        /// Its Ethernet address; `None` if the entry is gone or not valid.
        mac: Option<Mac>,
    },
    /// This host joined or left this multicast group.
    Membership(IpAddr),
    /// Notifications were lost, so anything may have changed.
    Overflow,
}

/// Follows changes. Its descriptor polls readable while [`Monitor::drain`] has work.
pub struct Monitor {
    socket: Socket,
    /// Notifications were lost. The kernel queues no more until the older ones have been read.
    has_overflowed: bool,
}

impl Monitor {
    /// Subscribes to everything but memberships. Needs no privilege.
    pub fn routing() -> Result<Self> {
        Self::subscribe(&ROUTING_GROUPS)
    }

    /// Subscribes to links alone.
    pub fn links() -> Result<Self> {
        Self::subscribe(&[RTNLGRP_LINK])
    }

    /// Adds multicast memberships. Before Linux 6.13 this fails with `EINVAL`.
    pub fn add_memberships(&self) -> Result<()> {
        [RTNLGRP_IPV4_MCADDR, RTNLGRP_IPV6_MCADDR].iter().try_for_each(|&it| self.socket.join(it))
    }

    fn subscribe(groups: &[i32]) -> Result<Self> {
        let socket = Socket::open(socket::ROUTE)?;
        sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER)?;
        groups.iter().try_for_each(|&group| socket.join(group))?;
        Ok(Self { socket, has_overflowed: false })
    }

    /// Reports some of the changes that are waiting, without blocking.
    pub fn drain(&mut self, mut report: impl FnMut(Change)) {
        for _ in 0..DRAIN_LIMIT {
            match self.socket.receive() {
                Ok(datagram) => message::messages(&datagram)
                    .filter_map(|(header, body)| decode(header.kind, body))
                    .for_each(&mut report),
                Err(Errno::NOBUFS | Errno::MSGSIZE) => self.has_overflowed = true,
                Err(_) if std::mem::take(&mut self.has_overflowed) => {
                    return report(Change::Overflow);
                }
                Err(_) => return,
            }
        }
        // The limit may have been reached with the last datagram, and then no call would follow.
        if self.has_overflowed {
            report(Change::Overflow);
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn decode(kind: u16, body: &[u8]) -> Option<Change> {
    Some(match kind {
        RTM_NEWLINK | RTM_DELLINK => {
            let (header, attributes) = message::split::<LinkHeader>(body)?;
            let mtu = attributes.get(link::IFLA_MTU);
            Change::Link { interface: header.index, is_bonded: header.is_bonded(), mtu }
        }
        RTM_NEWADDR | RTM_DELADDR => Change::Address(link::interface_of_address(body)?),
        RTM_NEWROUTE | RTM_DELROUTE => Change::Route(Some(route::destinations(body)?)),
        RTM_NEWRULE | RTM_DELRULE | RTM_NEWNEXTHOP | RTM_DELNEXTHOP => Change::Route(None),
        RTM_NEWMULTICAST | RTM_DELMULTICAST => Change::Membership(link::group_of_membership(body)?),
        RTM_NEWNEIGH | RTM_DELNEIGH => {
            let Neighbour { interface, address, mac, .. } = Neighbour::parse(body)?;
            Change::Neighbour { interface, address, mac: mac.filter(|_| kind == RTM_NEWNEIGH) }
        }
        _ => return None,
    })
}
