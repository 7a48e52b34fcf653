//! Route lookups, as `fib`, `addrtype`, `rpfilter` and `rp_filter` make them (`linux/rtnetlink.h`).

use std::iter;
use std::net::IpAddr;

use shunt_netlink::message::{self, Request};
use shunt_netlink::socket::Socket;
use shunt_sys::Result;

const RTM_GETROUTE: u16 = 26;
const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_DST: u16 = 1;
const RTA_SRC: u16 = 2;
const RTA_IIF: u16 = 3;
const RTA_OIF: u16 = 4;
const RTA_MULTIPATH: u16 = 9;
const RTA_MARK: u16 = 16;

pub(crate) const RTN_UNICAST: u8 = 1;
pub(crate) const RTN_LOCAL: u8 = 2;
pub(crate) const RTN_ANYCAST: u8 = 4;
pub(crate) const RTN_MULTICAST: u8 = 5;
pub(crate) const RTN_UNREACHABLE: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RouteQuestion {
    pub(crate) destination: IpAddr,
    pub(crate) source: Option<IpAddr>,
    pub(crate) mark: u32,
    /// Routes a packet that arrives on this interface, which also validates its source.
    pub(crate) arrives_on: Option<u32>,
    /// The interface of a link-local destination.
    pub(crate) scope: Option<u32>,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    /// `RTN_*`.
    pub(crate) kind: u8,
    /// The interface of each next hop.
    pub(crate) interfaces: Vec<u32>,
}

impl RouteQuestion {
    pub(crate) fn to(destination: IpAddr) -> Self {
        Self { destination, source: None, mark: 0, arrives_on: None, scope: None }
    }

    pub(crate) fn ask(&self, routing: &mut Socket) -> Result<Route> {
        let bits = if self.destination.is_ipv4() { 32 } else { 128 };
        let source_bits = if self.source.is_some() { bits } else { 0 };
        // The whole entry shows every next hop. Arriving multicast has no entry to show.
        let flags = if self.arrives_on.is_some() { 0 } else { RTM_F_FIB_MATCH };
        let lengths = u32::from_ne_bytes([message::family(self.destination), bits, source_bits, 0]);
        let mut request = Request::new(RTM_GETROUTE, 0, [lengths, 0, flags]);
        request.put_address(RTA_DST, self.destination).put(RTA_MARK, self.mark);
        if let Some(source) = self.source {
            request.put_address(RTA_SRC, source);
        }
        if let Some(interface) = self.arrives_on {
            request.put(RTA_IIF, interface);
        }
        if let Some(interface) = self.scope {
            request.put(RTA_OIF, interface);
        }
        routing.get(&mut request, |body| {
            // `struct rtmsg` has the route's type in its eighth byte.
            let (header, attributes) = message::split::<[u8; 12]>(body)?;
            let hops = next_hops(attributes.bytes(RTA_MULTIPATH).unwrap_or_default());
            Some(Route {
                kind: header[7],
                interfaces: hops.chain(attributes.get(RTA_OIF)).collect(),
            })
        })
    }
}

/// The interfaces in a run of `struct rtnexthop`.
fn next_hops(mut hops: &[u8]) -> impl Iterator<Item = u32> {
    iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(*hops.first_chunk()?));
        let interface = u32::from_ne_bytes(*hops.get(4..len)?.first_chunk()?);
        hops = hops.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(interface)
    })
}
