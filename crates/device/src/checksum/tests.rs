use proptest::collection::vec;
use proptest::prelude::*;
use smoltcp::wire::{IpAddress, Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket};

use super::*;

/// A packet whose checksum fields hold zero, with `extra` as IP options or an extension header.
fn blank(protocol: Protocol, ipv6: bool, extra: bool, payload: &[u8]) -> Vec<u8> {
    let mut segment = vec![0x12, 0x34, 0xab, 0xcd];
    match protocol {
        Protocol::Tcp => segment.extend([1, 2, 3, 4, 5, 6, 7, 8, 0x50, 0x10, 9, 9, 0, 0, 0, 0]),
        Protocol::Udp => {
            segment.extend([(8 + payload.len() as u16).to_be_bytes(), [0; 2]].concat())
        }
    }
    segment.extend(payload);
    let number = protocol as u8;
    let extra = if extra { &[number, 0, 1, 4, 0, 0, 0, 0][..] } else { &[] };
    let [high, low] =
        ((extra.len() + segment.len() + if ipv6 { 0 } else { 20 }) as u16).to_be_bytes();
    let mut packet = if ipv6 {
        vec![0x60, 0, 0, 0, high, low, if extra.is_empty() { number } else { 60 }, 64]
    } else {
        vec![0x45 + extra.len() as u8 / 4, 0, high, low, 7, 7, 0x40, 0, 64, number, 0, 0]
    };
    packet.extend((200..).take(if ipv6 { 32 } else { 8 }));
    [&packet[..], extra, &segment].concat()
}

fn finished_by_smoltcp(protocol: Protocol, ipv6: bool, extra: bool, payload: &[u8]) -> Vec<u8> {
    let mut packet = blank(protocol, ipv6, extra, payload);
    let (from, to, header_len): (IpAddress, IpAddress, _) = if ipv6 {
        let ip = Ipv6Packet::new_unchecked(&packet);
        (ip.src_addr().into(), ip.dst_addr().into(), 40)
    } else {
        let mut ip = Ipv4Packet::new_unchecked(&mut packet);
        ip.fill_checksum();
        (ip.src_addr().into(), ip.dst_addr().into(), 20)
    };
    let segment = &mut packet[header_len + 8 * usize::from(extra)..];
    match protocol {
        Protocol::Tcp => TcpPacket::new_unchecked(segment).fill_checksum(&from, &to),
        Protocol::Udp => UdpPacket::new_unchecked(segment).fill_checksum(&from, &to),
    }
    packet
}

fn protocols() -> impl Strategy<Value = Protocol> {
    prop_oneof![Just(Protocol::Tcp), Just(Protocol::Udp)]
}

proptest! {
    #[test]
    fn packets_agree_with_smoltcp(
        protocol in protocols(), ipv6: bool, extra: bool, payload in vec(any::<u8>(), 1..300),
    ) {
        let expected = finished_by_smoltcp(protocol, ipv6, extra, &payload);
        let mut packet = blank(protocol, ipv6, extra, &payload);
        for _ in 0..2 {
            prop_assert!(finish_packet(&mut packet));
            prop_assert_eq!(&packet, &expected);
        }
        prop_assert!(verify(&[&packet[..], b"padding"].concat()));
        prop_assert!(!verify(&packet[..packet.len() - 1]));
        *packet.last_mut().unwrap() ^= 4;
        prop_assert!(!verify(&packet));
    }

    #[test]
    fn frames_agree_with_smoltcp_wherever_the_payload_is_cut(
        protocol in protocols(), ipv6: bool, payload in vec(any::<u8>(), 0..300), cuts: [usize; 3],
    ) {
        let bytes = [&[0; ETHERNET_HEADER_LEN][..], &blank(protocol, ipv6, false, &payload)].concat();
        let headers = &bytes[..bytes.len() - payload.len()];
        let mut rest = &payload[..];
        let mut pieces = cuts.map(|cut| rest.split_off(..cut % (rest.len() + 1)).unwrap()).to_vec();
        pieces.push(rest);
        let pieces = pieces[..].into();
        let frame =
            Frame::new(headers, pieces, protocol);

        let mut copy = bytes.clone();
        prop_assert!(start_frame(&frame, &mut copy));
        prop_assert!(is_unfinished(&copy[ETHERNET_HEADER_LEN..]));
        prop_assert!(finish_frame(&frame, &mut copy));
        let expected = finished_by_smoltcp(protocol, ipv6, false, &payload);
        prop_assert_eq!(&copy[ETHERNET_HEADER_LEN..], expected);
        let short = Frame { headers: &headers[..41], ..frame };
        prop_assert!(!finish_frame(&short, &mut copy));
    }

    #[test]
    fn whatever_can_be_finished_verifies(
        protocol in protocols(), ipv6: bool, extra: bool, len in 0..90usize,
        damage in vec((0..60usize, any::<u8>()), 0..4),
    ) {
        let mut packet = blank(protocol, ipv6, extra, &[3; 32]);
        damage.into_iter().for_each(|(at, byte)| packet[at] = byte);
        packet.truncate(len);
        prop_assert_eq!(finish_packet(&mut packet), verify(&packet));
    }
}

#[test]
fn largest_packet_of_ones_loses_no_carry() {
    let payload = [0xff; 65_495];
    let mut packet = blank(Protocol::Tcp, false, false, &payload);
    assert!(finish_packet(&mut packet));
    assert_eq!(packet, finished_by_smoltcp(Protocol::Tcp, false, false, &payload));
}

#[test]
fn bad_ipv4_header_fails() {
    let mut packet = finished_by_smoltcp(Protocol::Udp, false, false, b"x");
    packet[8] -= 1;
    assert!(!verify(&packet));
}

/// RFC 768 and RFC 8200 §8.1.
#[test]
fn udp_zero_is_never_sent_and_only_ipv4_accepts_it() {
    for ipv6 in [false, true] {
        let mut packet = blank(Protocol::Udp, ipv6, false, &[0, 0]);
        finish_ipv4_header(&mut packet);
        assert_eq!(verify(&packet), !ipv6);

        // With its own checksum as payload, the datagram's checksum comes to zero.
        let field = packet.len() - 4;
        finish_packet(&mut packet);
        packet.copy_within(field..field + 2, field + 2);
        finish_packet(&mut packet);
        assert_eq!(packet[field..][..2], [0xff, 0xff]);
        assert!(verify(&packet));
    }
}
