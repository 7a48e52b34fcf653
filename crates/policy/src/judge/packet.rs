//! What is known about a flow's steady packets.

use std::net::IpAddr;

use crate::bits::Bits;
use crate::rules::{ESTABLISHED, End, Family, INVALID, NEW, RELATED, UNTRACKED};
use crate::{Direction, Flow, Tracking};

pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
const IPS_EXPECTED: u32 = 0x01;
const IPS_SEEN_REPLY: u32 = 0x02;
/// `IPS_ASSURED`, which later packets may set.
const IPS_ASSURED: u32 = 0x04;
/// `IPS_SRC_NAT` and `IPS_DST_NAT`.
const IPS_NAT: u32 = 0x30;

/// An IPv6 header and a TCP header.
const HEADERS_LEN: usize = 60;

pub(super) struct Packet {
    pub(super) direction: Direction,
    pub(super) family: Family,
    pub(super) protocol: u8,
    pub(super) interface: u32,
    /// The source's and the destination's.
    addresses: [Option<IpAddr>; 2],
    ports: [Option<u16>; 2],
    pub(super) mark: u32,
    /// The user and the group of the socket that sends it.
    pub(super) owner: Option<(u32, u32)>,
    headers: [u8; HEADERS_LEN],
    /// The bits that differ from packet to packet.
    varying: [u8; HEADERS_LEN],
    /// The bits of the addresses and ports that are left open.
    wildcards: [u8; HEADERS_LEN],
}

impl Packet {
    pub(super) fn new(flow: &Flow, direction: Direction) -> Self {
        let local = Some(flow.local.ip()).filter(|ip| !ip.is_unspecified());
        let remote = flow.remote_ip.map(|ip| ip.to_canonical());
        let mut addresses = [local, remote.filter(|ip| ip.is_ipv4() == flow.local.is_ipv4())];
        let mut ports = [Some(flow.local.port()).filter(|&port| port != 0), flow.remote_port];
        let is_sent = direction == Direction::Out;
        if !is_sent {
            addresses.reverse();
            ports.reverse();
        }
        let mut packet = Self {
            direction,
            family: if flow.local.is_ipv4() { Family::Ipv4 } else { Family::Ipv6 },
            protocol: flow.protocol,
            interface: flow.interface,
            addresses,
            ports,
            mark: if is_sent { flow.mark } else { 0 },
            owner: is_sent.then_some((flow.uid, flow.gid)),
            headers: [0; HEADERS_LEN],
            varying: [0xff; HEADERS_LEN],
            wildcards: [0; HEADERS_LEN],
        };
        packet.write_headers(is_sent.then_some(flow.tos));
        packet
    }

    fn write_headers(&mut self, tos: Option<u8>) {
        // TCP sets the two ECN bits for each segment.
        let (tos, known_tos) = tos.map_or((0, 0), |tos| (tos, 0xfc));
        let addresses_at = if self.family == Family::Ipv4 {
            self.fix(0, &[0x45, tos], &[0xff, known_tos]);
            // It is not a fragment, though it may forbid fragmenting.
            self.fix(6, &[0, 0], &[0xbf, 0xff]);
            self.fix(9, &[self.protocol], &[0xff]);
            12
        } else {
            self.fix(0, &[0x60 | tos >> 4, tos << 4], &[0xf0 | known_tos >> 4, known_tos << 4]);
            self.fix(6, &[self.protocol], &[0xff]);
            8
        };
        let (len, transport) = (self.family.address_len(), self.transport_offset());
        for index in 0..2 {
            let address = self.addresses[index].map(octets);
            self.fix_or_leave_open(
                addresses_at + index * len,
                len,
                address.as_ref().map(|a| &a[..len]),
            );
            let port = self.ports[index].map(u16::to_be_bytes);
            self.fix_or_leave_open(transport + 2 * index, 2, port.as_ref().map(|port| &port[..]));
        }
        if self.protocol == TCP {
            // ACK is set, and SYN, FIN and RST are clear.
            self.fix(transport + 13, &[0x10], &[0x17]);
        }
    }

    fn fix(&mut self, offset: usize, bytes: &[u8], mask: &[u8]) {
        for (index, (byte, mask)) in bytes.iter().zip(mask).enumerate() {
            self.headers[offset + index] = *byte;
            self.varying[offset + index] = !mask;
        }
    }

    fn fix_or_leave_open(&mut self, offset: usize, len: usize, bytes: Option<&[u8]>) {
        self.varying[offset..][..len].fill(0);
        match bytes {
            Some(bytes) => self.headers[offset..][..len].copy_from_slice(bytes),
            None => self.wildcards[offset..][..len].fill(0xff),
        }
    }

    pub(super) fn transport_offset(&self) -> usize {
        if self.family == Family::Ipv4 { 20 } else { 40 }
    }

    /// Bytes from the start of the IP header on, and whether some differ from packet to packet.
    pub(super) fn bytes(&self, offset: usize, len: usize) -> (Bits, bool) {
        let span = offset..offset + len;
        let Some(varying) = self.varying.get(span.clone()) else {
            return (Bits::UNKNOWN.prefix(len), true);
        };
        let mut unknown = crate::bits::padded(varying);
        unknown
            .iter_mut()
            .zip(&self.wildcards[span.clone()])
            .for_each(|(bits, open)| *bits |= open);
        (Bits::partly(&self.headers[span], &unknown), varying.iter().any(|&bits| bits != 0))
    }

    pub(super) fn address(&self, end: End) -> Option<IpAddr> {
        self.addresses[end as usize]
    }

    pub(super) fn port(&self, end: End) -> Option<u16> {
        self.ports[end as usize]
    }

    pub(super) fn address_bits(&self, end: End) -> Bits {
        let open = Bits::UNKNOWN.prefix(self.family.address_len());
        self.address(end).map_or(open, |address| Bits::of(&octets(address)))
    }

    pub(super) fn port_bits(&self, end: End) -> Bits {
        self.port(end).map_or(Bits::UNKNOWN.prefix(2), |port| Bits::of(&port.to_be_bytes()))
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => crate::bits::padded(&address.octets()),
        IpAddr::V6(address) => address.octets(),
    }
}

/// What connection tracking makes of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Connection {
    /// The packet has not come to connection tracking yet. Rules see it as invalid.
    Pending,
    Invalid,
    Untracked,
    New,
    Related,
    Established {
        is_reply: bool,
    },
}

impl Connection {
    pub(super) fn state(self) -> u32 {
        match self {
            Self::Pending | Self::Invalid => INVALID,
            Self::Untracked => UNTRACKED,
            Self::New => NEW,
            Self::Related => RELATED,
            Self::Established { .. } => ESTABLISHED,
        }
    }

    pub(super) fn has_entry(self) -> bool {
        self >= Self::New
    }

    pub(super) fn is_reply(self) -> bool {
        self == Self::Established { is_reply: true }
    }
}

/// What connection tracking may make of a flow's packets.
pub(super) struct Tracked {
    pub(super) connections: &'static [Connection],
    pub(super) status: Bits,
    pub(super) mark: Bits,
    /// Whether the connection's first packet, which alone passes NAT chains, has gone by.
    pub(super) is_past_nat: bool,
}

const ORIGINAL: Connection = Connection::Established { is_reply: false };
const REPLY: Connection = Connection::Established { is_reply: true };

impl Tracked {
    pub(super) fn new(tracking: Tracking, packet: &Packet, rules_set_mark: bool) -> Self {
        use Connection::{Invalid, New, Related, Untracked};
        let unknown = Bits::number(None);
        let is_multicast = packet.address(End::Destination).is_some_and(|it| it.is_multicast());
        match tracking {
            Tracking::Any => Self {
                connections: &[New, ORIGINAL, REPLY, Related, Invalid, Untracked],
                status: unknown,
                mark: unknown,
                is_past_nat: false,
            },
            Tracking::Missing => Self {
                connections: if packet.protocol == TCP { &[New, Invalid] } else { &[New] },
                // A translation on the way is an objection by itself.
                status: unknown & Bits::number(Some(!(IPS_NAT | IPS_SEEN_REPLY))),
                // A group's senders have entries, which an administrator may have marked.
                mark: if rules_set_mark || is_multicast { unknown } else { Bits::ZERO },
                is_past_nat: false,
            },
            Tracking::Entry(entry) => {
                let is_reply = entry.initiated_here == (packet.direction == Direction::In);
                let status = entry.status | if is_reply { IPS_SEEN_REPLY } else { 0 };
                let pending = IPS_ASSURED & !status;
                Self {
                    connections: match status {
                        _ if is_reply => &[REPLY],
                        _ if entry.has_seen_reply() => &[ORIGINAL],
                        _ if status & IPS_EXPECTED != 0 => &[Related],
                        _ => &[New],
                    },
                    status: Bits::partly(&status.to_ne_bytes(), &pending.to_ne_bytes()),
                    mark: Bits::number(Some(entry.mark)),
                    is_past_nat: true,
                }
            }
        }
    }

    /// Any connection that has had packets both ways.
    pub(super) fn long_lived() -> Self {
        let (status, mark) = (Bits::number(None), Bits::number(None));
        Self { connections: &[ORIGINAL, REPLY], status, mark, is_past_nat: true }
    }
}

/// What rules have made of a packet so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct State {
    pub(super) connection: Connection,
    pub(super) mark: Bits,
    pub(super) connection_mark: Bits,
}
