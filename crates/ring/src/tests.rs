//! The packet formats against smoltcp's, and the flow table against a plain map.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shunt_device::{
    Checksum, Delivery, ETHERNET_HEADER_LEN, FlowKey, Protocol, Received, checksum,
};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, UdpPacket, UdpRepr,
};

use crate::address::OwnAddresses;
use crate::flows::Flows;
use crate::packet::Flaw;
use crate::signature::Signature;
use crate::{Envelope, Headers, Ip, Packet};

const IP: usize = ETHERNET_HEADER_LEN;

fn addresses() -> impl Strategy<Value = (SocketAddr, SocketAddr)> {
    let ipv4 = || any::<[u8; 4]>().prop_map(IpAddr::from);
    let ipv6 = || any::<[u8; 16]>().prop_map(IpAddr::from);
    (prop_oneof![(ipv4(), ipv4()), (ipv6(), ipv6())], any::<(u16, u16)>())
        .prop_map(|(ips, ports)| ((ips.0, ports.0).into(), (ips.1, ports.1).into()))
}

/// A UDP frame as smoltcp builds it.
pub(crate) fn frame(
    source: SocketAddr,
    destination: SocketAddr,
    hop_limit: u8,
    payload: &[u8],
) -> Vec<u8> {
    let (from, to, checks) =
        (source.ip().into(), destination.ip().into(), ChecksumCapabilities::default());
    let udp = UdpRepr { src_port: source.port(), dst_port: destination.port() };
    let ip = IpRepr::new(from, to, IpProtocol::Udp, udp.header_len() + payload.len(), hop_limit);
    let mut bytes = vec![0; IP + ip.buffer_len()];
    let ethertype = if source.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
    EthernetFrame::new_unchecked(&mut bytes).set_ethertype(ethertype);
    ip.emit(&mut bytes[IP..], &checks);
    let mut datagram = UdpPacket::new_unchecked(&mut bytes[IP + ip.header_len()..]);
    udp.emit(
        &mut datagram,
        &from,
        &to,
        payload.len(),
        |room| room.copy_from_slice(payload),
        &checks,
    );
    bytes
}

pub(crate) fn received(bytes: &[u8], checksum: Checksum) -> Received<'_> {
    Received { bytes, checksum, tag: 0, segment_size: 0, system_time: 0, hardware_time: 0 }
}

pub(crate) fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn fragments_are_the_kernels_and_mapped_addresses_are_nobodys() {
    let flaw = |bytes: &[u8]| {
        Packet::parse(&received(bytes, Checksum::Trusted))
            .err()
            .map(|flaw| matches!(flaw, Flaw::Fragment(_)))
    };
    let whole = frame(address("10.0.0.2:1"), address("10.0.0.1:2"), 1, b"data");
    for (more, offset) in [(true, 0), (false, 8)] {
        let mut bytes = whole.clone();
        let mut ip = Ipv4Packet::new_unchecked(&mut bytes[IP..]);
        ip.set_more_frags(more);
        ip.set_frag_offset(offset);
        assert_eq!(flaw(&bytes), Some(true));
    }
    let mut bytes = frame(address("[fd00::2]:1"), address("[fd00::1]:2"), 1, b"data");
    Ipv6Packet::new_unchecked(&mut bytes[IP..]).set_next_header(IpProtocol::Ipv6Frag);
    assert_eq!(flaw(&bytes), Some(true));
    let mapped = frame(address("[::ffff:10.0.0.2]:1"), address("[fd00::1]:2"), 1, b"data");
    assert_eq!(flaw(&mapped), Some(false));
}

#[test]
fn options_and_extension_headers_are_stepped_over_and_reported() {
    let mut ipv4 = frame(address("10.0.0.2:1"), address("10.0.0.1:2"), 1, b"data");
    ipv4.splice(IP + 20..IP + 20, [1; 4]);
    let mut ip = Ipv4Packet::new_unchecked(&mut ipv4[IP..]);
    ip.set_header_len(24);
    ip.set_total_len(24 + 12);
    ip.fill_checksum();
    let mut ipv6 = frame(address("[fd00::2]:1"), address("[fd00::1]:2"), 1, b"data");
    ipv6.splice(IP + 40..IP + 40, [17, 0, 1, 4, 0, 0, 0, 0]);
    let mut ip = Ipv6Packet::new_unchecked(&mut ipv6[IP..]);
    ip.set_next_header(IpProtocol::Ipv6Opts);
    ip.set_payload_len(8 + 12);

    for bytes in [ipv4, ipv6] {
        let frame = received(&bytes, Checksum::Unverified);
        let packet = Packet::parse(&frame).unwrap();
        assert_eq!((&packet.transport[8..], packet.has_plain_header()), (&b"data"[..], false));
    }
}

#[test]
fn sources_that_linux_refuses_are_martian() {
    let ip = |text: &str| Ip::from(text.parse::<IpAddr>().unwrap());
    let own = OwnAddresses::new(&["10.0.0.1".parse().unwrap()]);
    for source in
        ["0.0.0.0", "127.1.2.3", "224.0.0.1", "255.255.255.255", "10.0.0.1", "::1", "ff02::1"]
    {
        assert!(own.is_martian(ip(source)), "{source}");
    }
    for source in ["10.0.0.2", "240.0.0.1", "fe80::1", "::"] {
        assert!(!own.is_martian(ip(source)), "{source}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_smoltcp_builds_is_parsed(
        (source, destination) in addresses(),
        hop_limit: u8,
        payload in vec(any::<u8>(), 0..100),
        padding in 0..20_usize,
        tagged: bool,
    ) {
        let mut bytes = frame(source, destination, hop_limit, &payload);
        let ip = bytes[IP..].to_vec();
        bytes.resize(bytes.len() + padding, 0xaa);
        if tagged {
            bytes.splice(12..12, [0x81, 0x00, 0xa0, 0x00]);
        }
        let frame = received(&bytes, Checksum::Unverified);
        let packet = Packet::parse(&frame).unwrap();
        prop_assert_eq!(SocketAddr::new(packet.source().canonical(), packet.source_port()), source);
        prop_assert_eq!(SocketAddr::new(packet.destination().canonical(), packet.destination_port()), destination);
        prop_assert_eq!((packet.ip, &packet.transport[8..]), (&ip[..], &payload[..]));
        prop_assert_eq!((packet.hop_limit(), packet.has_plain_header()), (hop_limit, true));
    }

    #[test]
    fn a_flipped_payload_bit_fails_the_checksum(
        (source, destination) in addresses(),
        payload in vec(any::<u8>(), 1..100),
        bit: prop::sample::Index,
    ) {
        let mut bytes = frame(source, destination, 1, &payload);
        let (bit, start) = (bit.index(8 * payload.len()), bytes.len() - payload.len());
        bytes[start + bit / 8] ^= 1 << (bit % 8);
        let frame = received(&bytes, Checksum::Unverified);
        prop_assert_eq!(Packet::parse(&frame).err(), Some(Flaw::Checksum));
    }

    #[test]
    fn a_damaged_frame_is_refused_or_stays_within_its_bytes(
        (source, destination) in addresses(),
        damage in vec((12..66_usize, prop_oneof![any::<u8>(), 0..70_u8]), 0..4),
        len in 0..160_usize,
        checksum in prop::sample::select(&[Checksum::Trusted, Checksum::Unverified][..]),
    ) {
        let mut bytes = frame(source, destination, 1, &[0; 24]);
        damage.into_iter().for_each(|(at, value)| bytes[at] = value);
        bytes.truncate(len);
        match Packet::parse(&received(&bytes, checksum)) {
            Ok(packet) => prop_assert!(packet.transport.len() >= 8 && IP + packet.ip.len() <= bytes.len()),
            // It is replayed as it is, however short.
            Err(Flaw::Fragment(ip)) => _ = checksum::finish_packet(&mut ip.to_vec()),
            Err(Flaw::Checksum) => prop_assert_eq!(checksum, Checksum::Unverified),
            Err(Flaw::Malformed | Flaw::OtherProtocol) => {}
        }
    }

    #[test]
    fn smoltcp_reads_what_the_headers_say(
        (source, destination) in addresses(),
        (hop_limit, traffic_class, dont_fragment, identification) in any::<(u8, u8, bool, u16)>(),
        flow_label in 0..1_u32 << 20,
        payloads in vec((vec(any::<u8>(), 0..50), vec(any::<u8>(), 0..50)), 1..4),
    ) {
        let envelope = Envelope { protocol: Protocol::Udp, source, destination, hop_limit, traffic_class, flow_label, dont_fragment };
        let mut headers = Headers::new(&envelope, [2; 6], [4; 6], identification);
        for (sent, (first, second)) in (0..).zip(payloads) {
            let frame = headers.datagram([&first[..], &second]);
            prop_assert_eq!((frame.protocol, frame.is_ipv6()), (Protocol::Udp, source.is_ipv6()));
            let mut bytes = [frame.headers, &first, &second].concat();
            checksum::finish_packet(&mut bytes[IP..]);
            let ethernet = EthernetFrame::new_checked(&bytes[..]).unwrap();
            prop_assert_eq!((ethernet.src_addr().0, ethernet.dst_addr().0), ([2; 6], [4; 6]));
            let (ips, hops, class, transport): ([IpAddr; 2], _, _, _) = if ethernet.ethertype() == EthernetProtocol::Ipv4 {
                let ip = Ipv4Packet::new_checked(ethernet.payload()).unwrap();
                prop_assert_eq!((ip.ident(), ip.dont_frag()), (identification.wrapping_add(sent), dont_fragment));
                ([ip.src_addr().into(), ip.dst_addr().into()], ip.hop_limit(), ip.dscp() << 2 | ip.ecn(), ip.payload())
            } else {
                let ip = Ipv6Packet::new_checked(ethernet.payload()).unwrap();
                prop_assert_eq!(ip.flow_label(), flow_label);
                ([ip.src_addr().into(), ip.dst_addr().into()], ip.hop_limit(), ip.traffic_class(), ip.payload())
            };
            prop_assert_eq!((ips, hops, class), ([source.ip(), destination.ip()], hop_limit, traffic_class));
            let udp = UdpPacket::new_checked(transport).unwrap();
            prop_assert!(udp.verify_checksum(&ips[0].into(), &ips[1].into()));
            prop_assert_eq!((udp.src_port(), udp.dst_port()), (source.port(), destination.port()));
            prop_assert_eq!(udp.payload(), [first, second].concat());
            let frame = received(&bytes, Checksum::Trusted);
            prop_assert_eq!(Packet::parse(&frame).unwrap().traffic_class(), traffic_class);
        }
    }

    #[test]
    fn a_signature_fits_just_the_plain_packets_of_its_flow(
        (source, destination) in addresses(),
        any_source: bool,
        flips in vec((12..62_usize, 0..8_u8), 0..3),
        (payload_len, padding, cut) in (20..60_usize, 0..3_usize, 0..3_usize),
    ) {
        let mut bytes = frame(source, destination, 1, &vec![7; payload_len]);
        bytes.resize(bytes.len() + padding - cut, 0);
        flips.into_iter().for_each(|(at, bit)| if let Some(byte) = bytes.get_mut(at) { *byte ^= 1 << bit });
        let key = FlowKey::new(Protocol::Udp, destination, Some(source).filter(|_| !any_source));
        let mut flows = Flows::default();
        let tag = flows.add(&key, Delivery::Exclusive, 0);
        let frame = Received { tag, ..received(&bytes, Checksum::Trusted) };
        let parsed = Packet::parse(&frame).ok().filter(|packet| {
            let fills_its_ip_packet = packet.transport.as_ptr_range().end == packet.ip.as_ptr_range().end;
            let is_plain = packet.has_plain_header() && packet.traffic_class() & 1 == 0;
            flows.find(packet).is_some() && is_plain && fills_its_ip_packet
        });
        let seen = Signature::of(&key).recognise(frame);
        prop_assert_eq!(
            seen.map(|it| (it.ip, it.transport, it.source(), it.is_congested())),
            parsed.map(|it| (it.ip, it.transport, it.source(), it.is_congested()))
        );
    }

    /// Odd ports take any source. The sockets never steer a port in both ways at once.
    #[test]
    fn the_headers_decide_the_owners_whatever_the_tag(
        steps in vec((0..3, 1..5_u16, 1..3_u16, 0..3_u32, 0..8_u32), 0..100),
    ) {
        let (mut flows, mut map) = (Flows::default(), HashMap::<FlowKey, Vec<u32>>::new());
        for (action, port, source_port, owner, tag) in steps {
            let (local, remote) = (([10, 0, 0, 1], port).into(), ([10, 0, 0, 2], source_port).into());
            let key = FlowKey::new(Protocol::Udp, local, Some(remote).filter(|_| port % 2 == 0));
            let owners = map.entry(key).or_default();
            if action == 0 && !owners.contains(&owner) {
                flows.add(&key, Delivery::Shared, owner);
                owners.push(owner);
            } else if action == 1 {
                flows.remove(&key, owner);
                owners.retain(|&other| other != owner);
            }
            let bytes = frame(remote, local, 1, &[]);
            let frame = Received { tag, ..received(&bytes, Checksum::Trusted) };
            let found = flows.find(&Packet::parse(&frame).unwrap()).map(|flow| flow.owners.to_vec());
            prop_assert_eq!(found, Some(owners.clone()).filter(|owners| !owners.is_empty()));
            prop_assert_eq!(flows.is_empty(), map.values().all(Vec::is_empty));
        }
    }
}
