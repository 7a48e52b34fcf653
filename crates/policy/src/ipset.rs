//! Tests of an ipset's membership (`linux/netfilter/ipset/ip_set.h`).

use std::net::IpAddr;

use shunt_netlink::message::{self, NLM_F_ACK, NetfilterHeader, Request};
use shunt_netlink::socket::Socket;
use shunt_sys::{Errno, Result};

use crate::rules::{End, Family};

const IPSET_CMD_TEST: u16 = 0x060b;
const IPSET_CMD_HEADER: u16 = 0x060c;
const IPSET_CMD_GET_BYINDEX: u16 = 0x060f;
const IPSET_PROTOCOL: u8 = 7;
const IPSET_ERR_EXIST: u32 = 4103;

const IPSET_ATTR_PROTOCOL: u16 = 1;
const IPSET_ATTR_SETNAME: u16 = 2;
const IPSET_ATTR_TYPENAME: u16 = 3;
const IPSET_ATTR_FAMILY: u16 = 5;
const IPSET_ATTR_DATA: u16 = 7;
const IPSET_ATTR_INDEX: u16 = 11;
const IPSET_ATTR_IP: u16 = 1;
const IPSET_ATTR_PORT: u16 = 4;
const IPSET_ATTR_PROTO: u16 = 7;
const IPSET_ATTR_IP2: u16 = 20;
const IPSET_ATTR_IFACE: u16 = 23;
const IPSET_ATTR_IPADDR_IPV4: u16 = 1;
const IPSET_ATTR_IPADDR_IPV6: u16 = 2;
const NLA_F_NET_BYTEORDER: u16 = 0x4000;

/// What iptables' `--match-set` holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IpsetMatch {
    pub(crate) index: u16,
    pub(crate) dimensions: u8,
    /// Bit N is set if dimension N, counting from 1, takes the source.
    pub(crate) sources: u8,
}

impl IpsetMatch {
    /// The end of the packet that each dimension takes.
    pub(crate) fn ends(self) -> impl ExactSizeIterator<Item = End> {
        (0..self.dimensions.min(6)).map(move |dimension| match self.sources & 2 << dimension {
            0 => End::Destination,
            _ => End::Source,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Dimension {
    Address,
    Port,
    /// A port of any protocol.
    PortNumber,
    Interface,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ipset {
    name: Vec<u8>,
    /// `None` if it holds for both.
    pub(crate) family: Option<Family>,
    pub(crate) dimensions: Vec<Dimension>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Member {
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) port: Option<u16>,
    pub(crate) protocol: Option<u8>,
    pub(crate) interface: Option<Vec<u8>>,
}

impl Ipset {
    /// Fails with `NOTSUP` for a set of anything but addresses, networks, ports and interfaces.
    pub(crate) fn read(netfilter: &mut Socket, index: u16) -> Result<Self> {
        let mut by_index = request(IPSET_CMD_GET_BYINDEX, 0);
        by_index.put(IPSET_ATTR_INDEX | NLA_F_NET_BYTEORDER, index.to_be_bytes());
        let name = netfilter.get(&mut by_index, |body| {
            Some(message::split::<NetfilterHeader>(body)?.1.text(IPSET_ATTR_SETNAME)?.to_vec())
        })?;
        let mut header = request(IPSET_CMD_HEADER, 0);
        let (kind, family) = netfilter.get(header.put_text(IPSET_ATTR_SETNAME, &name), |body| {
            let (_, set) = message::split::<NetfilterHeader>(body)?;
            Some((set.text(IPSET_ATTR_TYPENAME)?.to_vec(), set.get(IPSET_ATTR_FAMILY)?))
        })?;
        // A type's name lists its dimensions, as in `hash:ip,port`.
        let dimensions = kind.split(|byte| b":,".contains(byte)).skip(1).map(|part| match part {
            b"ip" | b"net" => Ok(Dimension::Address),
            b"port" if kind.starts_with(b"bitmap") => Ok(Dimension::PortNumber),
            b"port" => Ok(Dimension::Port),
            b"iface" => Ok(Dimension::Interface),
            _ => Err(Errno::NOTSUP),
        });
        let dimensions = dimensions.collect::<Result<_>>()?;
        Ok(Self { name, family: Family::from_number(family), dimensions })
    }

    pub(crate) fn has(&self, netfilter: &mut Socket, member: &Member) -> Result<bool> {
        let mut test = request(IPSET_CMD_TEST, NLM_F_ACK);
        test.put_text(IPSET_ATTR_SETNAME, &self.name).nest(IPSET_ATTR_DATA, |data| {
            for (kind, &address) in
                [IPSET_ATTR_IP, IPSET_ATTR_IP2].into_iter().zip(&member.addresses)
            {
                let family =
                    if address.is_ipv4() { IPSET_ATTR_IPADDR_IPV4 } else { IPSET_ATTR_IPADDR_IPV6 };
                data.nest(kind, |ip| ip.put_address(family | NLA_F_NET_BYTEORDER, address));
            }
            if let Some(port) = member.port {
                data.put(IPSET_ATTR_PORT | NLA_F_NET_BYTEORDER, port.to_be_bytes());
            }
            if let Some(protocol) = member.protocol {
                data.put(IPSET_ATTR_PROTO, protocol);
            }
            if let Some(name) = &member.interface {
                data.put_text(IPSET_ATTR_IFACE, name);
            }
            data
        });
        match netfilter.error_number(&mut test)? {
            0 => Ok(true),
            IPSET_ERR_EXIST => Ok(false),
            _ => Err(Errno::PROTO),
        }
    }
}

fn request(command: u16, flags: u16) -> Request {
    let mut request = Request::new(command, flags, NetfilterHeader::default());
    request.put(IPSET_ATTR_PROTOCOL, IPSET_PROTOCOL);
    request
}
