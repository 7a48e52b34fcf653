//! Received frames, against smoltcp's reading of the same bytes.

use std::net::IpAddr;

use shunt_device::{Checksum, ETHERNET_HEADER_LEN, Received, checksum};
use shunt_ring::Packet;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6ExtHeader, Ipv6Packet, UdpPacket};

use crate::input::Input;

const TCP: u8 = 6;
const UDP: u8 = 17;

/// What a socket is told of a packet.
#[derive(Debug, PartialEq)]
struct Reading<'a> {
    ip: &'a [u8],
    transport: &'a [u8],
    ips: [IpAddr; 2],
    protocol: u8,
    hop_limit: u8,
    traffic_class: u8,
    plain: bool,
}

/// Shunt accepts the frames that smoltcp finds sound and no others, and reads the same from them.
pub fn frames(bytes: &[u8]) -> bool {
    let mut input = Input::new(bytes);
    let bytes = frame(&mut input);
    let checksum = input.pick(&[Checksum::Unverified, Checksum::Trusted]);
    let frame = Received {
        bytes: &bytes,
        checksum,
        tag: 0,
        segment_size: 0,
        system_time: 0,
        hardware_time: 0,
    };
    let packet = Packet::parse(&frame).ok();
    let reading = packet.map(|packet| Reading {
        ip: packet.ip,
        transport: packet.transport,
        ips: [packet.source().canonical(), packet.destination().canonical()],
        protocol: packet.protocol as u8,
        hop_limit: packet.hop_limit(),
        traffic_class: packet.traffic_class(),
        plain: packet.has_plain_header(),
    });
    let expected = read(&bytes).filter(|it| checksum == Checksum::Trusted || sums_are_right(it));
    // smoltcp does not judge options. tests/e2e/test_bad_packets.py asks the kernel about those.
    assert_eq!(reading, expected.filter(|it| it.plain || reading.is_some()));

    let Some(packet) = packet else { return false };
    let ports = [packet.source_port(), packet.destination_port()].map(u16::to_be_bytes);
    assert_eq!(ports.as_flattened(), &packet.transport[..4]);
    // A packet that is replayed to the kernel has its checksums finished first.
    let mut replayed = bytes.clone();
    let start = packet.ip.as_ptr().addr() - bytes.as_ptr().addr();
    if checksum::finish_packet(&mut replayed[start..]) {
        assert!(sums_are_right(&read(&replayed).unwrap()));
    }
    true
}

fn frame(input: &mut Input) -> Vec<u8> {
    let protocol = input.mostly(&[TCP, UDP]);
    let mut transport = input.any::<[u8; 20]>().to_vec();
    transport.extend(input.bytes(64));
    if protocol == UDP {
        let len = transport.len() as u16;
        transport[4..6].copy_from_slice(&input.mostly(&[len, len, 8]).to_be_bytes());
    }
    let (ethertype, mut ip) = match input.any() {
        false => ([0x08, 0x00], ipv4(input, protocol, &transport)),
        true => ([0x86, 0xdd], ipv6(input, protocol, &transport)),
    };
    input.damage(&mut ip);
    if !input.one_in(4) {
        checksum::finish_packet(&mut ip);
    }
    let tag: &[u8] = input.pick(&[&[][..], &[], &[0x81, 0x00, 0xa0, 0x00]]);
    let mut frame = [&[2; ETHERNET_HEADER_LEN - 2], tag, &ethertype, &ip, input.bytes(4)].concat();
    input.damage(&mut frame);
    frame
}

fn ipv4(input: &mut Input, protocol: u8, transport: &[u8]) -> Vec<u8> {
    let option_words = input.pick(&[0, 0, 1, 10]);
    let header_len = 20 + 4 * usize::from(option_words);
    let mut ip = vec![0x45 + option_words, input.any()];
    let len = (header_len + transport.len()) as u16;
    ip.extend([len, 0, input.mostly(&[0, 0x4000])].map(u16::to_be_bytes).concat());
    ip.extend([input.any(), protocol, 0, 0]);
    ip.extend(input.any::<[u8; 8]>());
    ip.extend(input.bytes(header_len - 20 + 1));
    ip.resize(header_len, 1);
    [&ip, transport].concat()
}

fn ipv6(input: &mut Input, protocol: u8, transport: &[u8]) -> Vec<u8> {
    let (mut next, mut payload) = (protocol, transport.to_vec());
    while input.one_in(3) {
        let units = input.below(3) as u8;
        let mut extension = vec![next, units, input.mostly(&[0, 1, 0x1e]), 8 * units + 4];
        extension.resize(8 + 8 * usize::from(units), 0);
        (next, payload) = (input.mostly(&[0, 43, 44, 60]), [extension, payload].concat());
    }
    let [high, low] = (payload.len() as u16).to_be_bytes();
    let fixed = [0x60 | input.below(16) as u8, input.any(), 0, 0, high, low, next, input.any()];
    let mut address = || input.mostly(&[0xfd << 120 | 1, 1, 0xffff_0a00_0001_u128]).to_be_bytes();
    [&fixed[..], &address(), &address(), &payload].concat()
}

fn read(frame: &[u8]) -> Option<Reading<'_>> {
    let untagged = match frame.get(ETHERNET_HEADER_LEN - 2..)? {
        // A tag may carry only a priority. With an ID, the frame is another VLAN's.
        [0x81, 0x00, high, low, ..] if high & 0x0f | low != 0 => return None,
        [0x81, 0x00, _, _, rest @ ..] | rest => rest,
    };
    let mut reading = match untagged {
        [0x08, 0x00, ip @ ..] => read_ipv4(ip),
        [0x86, 0xdd, ip @ ..] => read_ipv6(ip),
        _ => None,
    }?;
    match reading.protocol {
        UDP => {
            let len = UdpPacket::new_checked(reading.transport).ok()?.len();
            reading.transport = &reading.transport[..len.into()];
        }
        // The engine checks the rest of the header.
        TCP if reading.transport.len() >= 8 => {}
        _ => return None,
    }
    Some(reading)
}

fn read_ipv4(bytes: &[u8]) -> Option<Reading<'_>> {
    let ip = Ipv4Packet::new_checked(bytes).ok()?;
    let whole = !ip.more_frags() && ip.frag_offset() == 0;
    (ip.version() == 4 && ip.header_len() >= 20 && whole).then(|| Reading {
        ip: &bytes[..ip.total_len().into()],
        transport: ip.payload(),
        ips: [ip.src_addr().into(), ip.dst_addr().into()],
        protocol: ip.next_header().into(),
        hop_limit: ip.hop_limit(),
        traffic_class: ip.dscp() << 2 | ip.ecn(),
        plain: ip.header_len() == 20,
    })
}

fn read_ipv6(bytes: &[u8]) -> Option<Reading<'_>> {
    let ip = Ipv6Packet::new_checked(bytes).ok()?;
    let (mut next, mut transport) = (ip.next_header(), ip.payload());
    while let IpProtocol::HopByHop | IpProtocol::Ipv6Route | IpProtocol::Ipv6Opts = next {
        let extension = Ipv6ExtHeader::new_checked(transport).ok()?;
        (next, transport) = (extension.next_header(), &transport[2 + extension.payload().len()..]);
    }
    let ips = [ip.src_addr(), ip.dst_addr()];
    (ip.version() == 6 && ips.iter().all(|ip| ip.to_ipv4_mapped().is_none())).then(|| Reading {
        ip: &bytes[..ip.total_len()],
        transport,
        ips: ips.map(IpAddr::from),
        protocol: next.into(),
        hop_limit: ip.hop_limit(),
        traffic_class: ip.traffic_class(),
        plain: next == ip.next_header(),
    })
}

/// smoltcp passes every checksum in a build for fuzzing, so this is RFC 1071 as a remainder.
fn sums_are_right(reading: &Reading) -> bool {
    let Reading { ip, transport, ips, protocol, .. } = *reading;
    let sum = |bytes: &[u8]| -> usize {
        bytes.iter().zip([256, 1].iter().cycle()).map(|(&byte, by)| usize::from(byte) * by).sum()
    };
    let is_ipv4 = ips[0].is_ipv4();
    if is_ipv4 && sum(&ip[..usize::from(ip[0] & 0x0f) * 4]) % 0xffff != 0 {
        return false;
    }
    let addresses = if is_ipv4 { &ip[12..20] } else { &ip[8..40] };
    let total = sum(addresses) + usize::from(protocol) + transport.len() + sum(transport);
    match protocol {
        UDP if transport[6..8] == [0, 0] => is_ipv4,
        TCP if transport.len() < 20 => false,
        _ => total % 0xffff == 0,
    }
}
