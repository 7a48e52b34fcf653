//! Prebuilt headers, of which a send changes only the lengths and the transport's own fields.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use shunt_device::{ETHERNET_HEADER_LEN, Frame, Payload, Protocol};
use shunt_netlink::Mac;

use crate::Ip;
use crate::packet::{ETHERTYPE_IPV4, ETHERTYPE_IPV6, UDP_HEADER_LEN};

const IP: usize = ETHERNET_HEADER_LEN;
const LONGEST_TCP_HEADER: usize = 60;
const ECT_0: u8 = 0b10;

/// What a flow's IP headers say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The transport protocol.
    pub protocol: Protocol,
    /// The sender. An IPv4-mapped address counts as IPv4.
    pub source: SocketAddr,
    /// The receiver, of the same family.
    pub destination: SocketAddr,
    /// The TTL or hop limit.
    pub hop_limit: u8,
    /// The TOS or traffic class.
    pub traffic_class: u8,
    /// The IPv6 flow label.
    pub flow_label: u32,
    /// IPv4's DF flag.
    pub dont_fragment: bool,
}

/// Where the transport header starts, which also tells the two IP versions apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum TransportStart {
    Ipv4 = IP + 20,
    Ipv6 = IP + 40,
}

/// One flow's Ethernet, IP and transport headers.
#[derive(Clone, Debug)]
pub struct Headers {
    bytes: [u8; 128],
    transport: TransportStart,
    protocol: Protocol,
    identification: u16,
    ect: bool,
}

impl Headers {
    /// Builds the headers. `identification` is the first IPv4 packet's.
    pub fn new(envelope: &Envelope, source: Mac, destination: Mac, identification: u16) -> Self {
        let ends = [envelope.source, envelope.destination];
        let (ethertype, ip, transport) = match ends.map(|end| end.ip().to_canonical()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                (ETHERTYPE_IPV4, ipv4_header(envelope, from, to), TransportStart::Ipv4)
            }
            [from, to] => (ETHERTYPE_IPV6, ipv6_header(envelope, from, to), TransportStart::Ipv6),
        };
        let ports = ends.map(|end| end.port().to_be_bytes());
        let fields = [&destination[..], &source, &ethertype, &ip, ports.as_flattened()].concat();
        let mut bytes = [0; 128];
        bytes[..fields.len()].copy_from_slice(&fields);
        Self { bytes, transport, protocol: envelope.protocol, identification, ect: false }
    }

    /// Sends later frames to another neighbour.
    pub fn redirect(&mut self, destination: Mac) {
        self.bytes[..destination.len()].copy_from_slice(&destination);
    }

    /// The length of the IP header.
    #[inline]
    pub fn ip_len(&self) -> usize {
        self.transport as usize - IP
    }

    #[inline(always)]
    fn is_ipv6(&self) -> bool {
        self.transport == TransportStart::Ipv6
    }

    /// The room for a TCP header, with the ports filled in.
    #[inline]
    pub fn tcp_mut(&mut self) -> &mut [u8; LONGEST_TCP_HEADER] {
        self.transport_mut()
    }

    #[inline(always)]
    fn transport_mut(&mut self) -> &mut [u8; LONGEST_TCP_HEADER] {
        self.bytes[self.transport as usize..]
            .first_chunk_mut()
            .expect("the buffer holds the longest headers")
    }

    /// Marks later TCP packets as capable of ECN, or not.
    #[inline]
    pub fn set_ect(&mut self, ect: bool) {
        if ect != self.ect {
            self.ect = ect;
            self.bytes[IP + 1] ^= if self.is_ipv6() { ECT_0 << 4 } else { ECT_0 };
        }
    }

    /// The frame of a UDP datagram, which must fit an IP packet.
    #[inline(always)]
    pub fn datagram<'a>(&'a mut self, payload: impl Into<Payload<'a>>) -> Frame<'a> {
        self.datagrams(payload, 0)
    }

    /// The same, for a device to cut into datagrams of `size` bytes unless that is 0.
    #[inline(always)]
    pub fn datagrams<'a>(&'a mut self, payload: impl Into<Payload<'a>>, size: u16) -> Frame<'a> {
        let payload = payload.into();
        let len = ((UDP_HEADER_LEN + payload.len()) as u16).to_be_bytes();
        self.transport_mut()[4..6].copy_from_slice(&len);
        self.frame(UDP_HEADER_LEN, payload, size)
    }

    /// The frame whose transport header, of `header_len` bytes, is in place.
    #[inline(always)]
    pub fn frame<'a>(
        &'a mut self,
        header_len: usize,
        payload: impl Into<Payload<'a>>,
        segment_size: u16,
    ) -> Frame<'a> {
        let header_len = header_len.min(LONGEST_TCP_HEADER);
        let payload = payload.into();
        let payload_len = payload.len();
        let len = (header_len + payload_len) as u16;
        if self.is_ipv6() {
            self.bytes[IP + 4..IP + 6].copy_from_slice(&len.to_be_bytes());
        } else {
            let word = u32::from(len.wrapping_add(20)) << 16 | u32::from(self.identification);
            self.bytes[IP + 2..IP + 6].copy_from_slice(&word.to_be_bytes());
            let packets =
                if segment_size == 0 { 1 } else { payload_len.div_ceil(segment_size.into()) };
            self.identification = self.identification.wrapping_add(packets as u16);
        }
        let headers = &self.bytes[..self.transport as usize + header_len];
        Frame { segment_size, ..Frame::new(headers, payload, self.protocol) }
    }
}

/// With no length, identification or checksum yet.
fn ipv4_header(envelope: &Envelope, from: Ipv4Addr, to: Ipv4Addr) -> Vec<u8> {
    const VERSION_AND_LENGTH: u8 = 0x45;
    const DONT_FRAGMENT: u8 = 0x40;
    let words = [
        [VERSION_AND_LENGTH, envelope.traffic_class, 0, 0],
        [0, 0, if envelope.dont_fragment { DONT_FRAGMENT } else { 0 }, 0],
        [envelope.hop_limit, envelope.protocol as u8, 0, 0],
        from.octets(),
        to.octets(),
    ];
    words.concat()
}

/// With no length yet.
fn ipv6_header(envelope: &Envelope, from: IpAddr, to: IpAddr) -> Vec<u8> {
    const VERSION: u32 = 6 << 28;
    const FLOW_LABEL_MASK: u32 = 0xf_ffff;
    let first =
        VERSION | u32::from(envelope.traffic_class) << 20 | envelope.flow_label & FLOW_LABEL_MASK;
    let second = [0, 0, envelope.protocol as u8, envelope.hop_limit];
    [&first.to_be_bytes()[..], &second, &Ip::from(from).octets(), &Ip::from(to).octets()].concat()
}
