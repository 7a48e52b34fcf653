//! Netlink notifications of network changes, behind one descriptor.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{Protocol, sockopt};
use shunt_sys::{Errno, HiddenFd, Result};

use crate::Mac;
use crate::link::LinkHeader;
use crate::message;
use crate::neighbour::{Neighbour, RTM_DELNEIGH, RTM_NEWNEIGH};
use crate::socket::{self, Socket};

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
const NFNLGRP_NFTABLES: i32 = 7;
const XFRMNLGRP_EXPIRE: i32 = 2;
const XFRMNLGRP_POLICY: i32 = 4;

const ROUTING_GROUPS: [i32; 9] = [
    RTNLGRP_LINK,
    RTNLGRP_NEIGH,
    RTNLGRP_IPV4_IFADDR,
    RTNLGRP_IPV4_ROUTE,
    RTNLGRP_IPV4_RULE,
    RTNLGRP_IPV6_IFADDR,
    RTNLGRP_IPV6_ROUTE,
    RTNLGRP_IPV6_IFINFO,
    RTNLGRP_IPV6_RULE,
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
/// Ends each nftables transaction.
const NFT_MSG_NEWGEN: u16 = 0x0a0f;

/// Room for a burst of notifications. The kernel caps it at `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 1 << 20;
/// The most datagrams that one `drain` reads from a socket, so that it returns even during a storm
/// of changes.
const DRAIN_LIMIT: usize = 1024;

/// Something that changed in the network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// The interface with this index appeared, changed or was removed. When an interface goes down,
    /// the kernel drops its IPv4 routes without a notification.
    Link(u32),
    /// An address was added, changed or removed.
    Address,
    /// A route, a routing rule or a next-hop object changed.
    Route,
    /// A neighbour's entry changed, perhaps only in its state.
    Neighbour {
        /// The interface that it is on.
        interface: u32,
        /// Its IP address.
        address: IpAddr,
        /// Its Ethernet address; `None` if the entry is gone or not valid.
        mac: Option<Mac>,
    },
    /// This host joined or left a multicast group. See [`Monitor::reports_membership`].
    Membership,
    /// The nftables rules changed. Legacy iptables announces nothing.
    Firewall,
    /// An IPsec policy changed.
    Ipsec,
    /// Notifications were lost, so anything may have changed.
    Overflow,
}

/// Turns a message's kind and body into the change that it announces.
type Decode = fn(u16, &[u8]) -> Option<Change>;

/// Follows changes. Its descriptor polls readable while [`Monitor::drain`] has work.
pub struct Monitor {
    epoll: HiddenFd,
    sources: Vec<(Socket, Decode)>,
    reports_membership: bool,
}

impl Monitor {
    /// Subscribes. Firewall and IPsec changes are left out where the kernel lacks the subsystem
    /// or the caller lacks `CAP_NET_ADMIN`.
    pub fn open() -> Result<Self> {
        let routing = subscribe(socket::ROUTE, &ROUTING_GROUPS)?;
        if let Err(error) = routing.join(RTNLGRP_NEXTHOP) {
            tracing::debug!(%error, "next-hop objects are not followed");
        }
        let reports_membership =
            routing.join(RTNLGRP_IPV4_MCADDR).and(routing.join(RTNLGRP_IPV6_MCADDR)).is_ok();

        let mut sources = vec![(routing, decode_routing as Decode)];
        match subscribe(socket::NETFILTER, &[NFNLGRP_NFTABLES]) {
            Ok(socket) => sources.push((socket, decode_firewall)),
            Err(error) => tracing::debug!(%error, "firewall changes are not followed"),
        }
        match subscribe(socket::XFRM, &[XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE]) {
            Ok(socket) => sources.push((socket, |_, _| Some(Change::Ipsec))),
            Err(error) => tracing::debug!(%error, "IPsec changes are not followed"),
        }

        let epoll = HiddenFd::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        for (socket, _) in &sources {
            epoll::add(&epoll, socket, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self { epoll, sources, reports_membership })
    }

    /// Whether this kernel announces multicast joins, as Linux does from 6.13 on.
    pub fn reports_membership(&self) -> bool {
        self.reports_membership
    }

    /// Reports the changes that are waiting, without blocking.
    pub fn drain(&mut self, mut report: impl FnMut(Change)) {
        for (socket, decode) in &mut self.sources {
            let mut overflowed = false;
            for _ in 0..DRAIN_LIMIT {
                match socket.receive() {
                    Ok(datagram) => message::messages(datagram)
                        .filter_map(|(header, body)| decode(header.kind, body))
                        .for_each(&mut report),
                    Err(Errno::NOBUFS | Errno::MSGSIZE) => overflowed = true,
                    Err(_) => break,
                }
            }
            if overflowed {
                // Discard the queue. Its notifications are older than the lost ones, and would
                // overwrite the state that the caller is about to read again. The kernel also
                // queues nothing more until it is empty.
                while socket.receive().is_ok() {}
                report(Change::Overflow);
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn subscribe(protocol: Option<Protocol>, groups: &[i32]) -> Result<Socket> {
    let socket = Socket::open(protocol)?;
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER)?;
    groups.iter().try_for_each(|&group| socket.join(group))?;
    Ok(socket)
}

fn decode_routing(kind: u16, body: &[u8]) -> Option<Change> {
    Some(match kind {
        RTM_NEWLINK | RTM_DELLINK => Change::Link(message::split::<LinkHeader>(body)?.0.index),
        RTM_NEWADDR | RTM_DELADDR => Change::Address,
        RTM_NEWROUTE | RTM_DELROUTE | RTM_NEWRULE | RTM_DELRULE => Change::Route,
        RTM_NEWNEXTHOP | RTM_DELNEXTHOP => Change::Route,
        RTM_NEWMULTICAST | RTM_DELMULTICAST => Change::Membership,
        RTM_NEWNEIGH | RTM_DELNEIGH => {
            let Neighbour { interface, address, mac, .. } = Neighbour::parse(body)?;
            Change::Neighbour { interface, address, mac: mac.filter(|_| kind == RTM_NEWNEIGH) }
        }
        _ => return None,
    })
}

fn decode_firewall(kind: u16, _body: &[u8]) -> Option<Change> {
    (kind == NFT_MSG_NEWGEN).then_some(Change::Firewall)
}
