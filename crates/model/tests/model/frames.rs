//! Frames between host 1 and host 2.

use std::net::{IpAddr, SocketAddr};

use shunt_device::{FlowKey, Protocol, checksum};

pub(crate) fn address(ipv6: bool, host: u8, port: u16) -> SocketAddr {
    let ip = if ipv6 { format!("fd00::{host}") } else { format!("10.0.0.{host}") };
    SocketAddr::new(ip.parse().unwrap(), port)
}

/// UDP over IPv4 from port 9 of the other host to this port of `host`.
pub(crate) fn udp_to(host: u8, port: u16) -> FlowKey {
    FlowKey::new(Protocol::Udp, address(false, host, port), Some(address(false, 3 - host, 9)))
}

/// Each protocol over each version of IP, towards host 1.
pub(crate) fn each_kind() -> impl Iterator<Item = FlowKey> {
    [false, true].into_iter().flat_map(|ipv6| {
        [Protocol::Udp, Protocol::Tcp]
            .map(|protocol| FlowKey::new(protocol, address(ipv6, 1, 7), Some(address(ipv6, 2, 9))))
    })
}

/// A frame whose checksum fields hold rubbish. TCP's has PSH and FIN, and wraps its sequence.
pub(crate) fn unfinished(flow: &FlowKey, payload: &[u8]) -> Vec<u8> {
    let ((to, to_port), (from, from_port)) = (flow.local, flow.remote.unwrap());
    let rest: &[u8] = match flow.protocol {
        Protocol::Udp => &[(8 + payload.len() as u16).to_be_bytes(), [0xee; 2]].concat(),
        Protocol::Tcp => &[255, 255, 255, 0, 0, 0, 0, 1, 0x50, 0x19, 1, 0, 0xee, 0xee, 0, 0],
    };
    let segment = [&from_port.to_be_bytes()[..], &to_port.to_be_bytes(), rest, payload].concat();
    let (len, next) = (segment.len() as u16, flow.protocol as u8);
    let ip = match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let fields = [0, 5, 0x40, 0, 64, next, 0xee, 0xee];
            [&[8, 0, 0x45, 0][..], &(20 + len).to_be_bytes(), &fields, &from.octets(), &to.octets()]
                .concat()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => [
            &[0x86, 0xdd, 0x60, 0, 0, 0][..],
            &len.to_be_bytes(),
            &[next, 64],
            &from.octets(),
            &to.octets(),
        ]
        .concat(),
        _ => unreachable!(),
    };
    let host = *ip.last().unwrap();
    [&[2, 0, 0, 0, 0, host, 2, 0, 0, 0, 0, 3 - host][..], &ip, &segment].concat()
}

pub(crate) fn finished(flow: &FlowKey, payload: &[u8]) -> Vec<u8> {
    let mut frame = unfinished(flow, payload);
    if flow.local.0.is_ipv4() {
        assert!(checksum::finish_ipv4_header(&mut frame[14..]));
    }
    assert!(checksum::finish_packet(&mut frame[14..]));
    frame
}

pub(crate) fn has_right_checksums(frame: &[u8]) -> bool {
    checksum::verify(&frame[14..])
}

/// A datagram's payload that is long enough to need no padding.
pub(crate) fn numbered(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(8)
}

pub(crate) fn number_in(frame: &[u8]) -> u32 {
    u32::from_be_bytes(*frame.last_chunk().unwrap())
}

pub(crate) fn tagged(frame: &[u8], vlan: u8) -> Vec<u8> {
    [&frame[..12], &[0x81, 0, 0, vlan], &frame[12..]].concat()
}
