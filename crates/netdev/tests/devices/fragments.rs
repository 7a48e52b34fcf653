//! All the fragments of a datagram go one way: to the device if it has asked, or else to the kernel.

use std::net::SocketAddr;

use shunt_device::Delivery::Exclusive;
use shunt_device::{Device, Protocol, checksum};

use crate::contract::Open;
use crate::wire::{Packet, Wire, config, far, near, pattern, read, take, udp_flow, udp_socket};

/// The last of its three fragments holds one byte.
const LEN: usize = 2 * 1000 - 8 + 1;

fn fragments(to: SocketAddr, identification: u8, payload: &[u8]) -> Vec<Vec<u8>> {
    let whole = Packet::new(Protocol::Udp, far(to.is_ipv6(), 8), to).bytes(payload);
    let (headers, datagram) = whole.split_at(if to.is_ipv6() { 54 } else { 34 });
    let cut = |(start, part): (u16, &[u8])| {
        let (mut frame, len) = (headers.to_vec(), part.len() as u16);
        let more = u16::from(usize::from(start + len) < datagram.len());
        if to.is_ipv6() {
            frame[18..21].copy_from_slice(&[&(8 + len).to_be_bytes()[..], &[44]].concat());
            frame.extend(
                [[17, 0], (start | more).to_be_bytes(), [0; 2], [0, identification]].concat(),
            );
        } else {
            let fields = [20 + len, identification.into(), (more << 13) | (start / 8)];
            frame[16..22].copy_from_slice(&fields.map(u16::to_be_bytes).concat());
            checksum::finish_ipv4_header(&mut frame[14..]);
        }
        [&frame, part].concat()
    };
    (0..).step_by(1000).zip(datagram.chunks(1000)).map(cut).collect()
}

#[track_caller]
fn assert_taken(device: &mut dyn Device, frames: &[Vec<u8>]) {
    frames.iter().for_each(|frame| assert_eq!(&take(device).bytes, frame));
    assert!(device.is_empty());
}

pub(crate) fn a_datagrams_fragments_all_go_the_way_of_the_first_to_arrive(open: Open) {
    let wire = Wire::new();
    shunt_netns::stay_on_this_cpu();
    let device = &mut *open(&config()).unwrap();
    for ipv6 in [false, true] {
        let ([own, other], payload) = ([7, 9].map(|port| near(ipv6, port)), pattern(LEN, 0));
        let (flow, [own_socket, other_socket]) =
            (udp_flow(own, None), [own, other].map(udp_socket));
        let send = |to, identification, order: &[usize]| {
            let all = fragments(to, identification, &payload);
            let chosen: Vec<_> = order.iter().map(|&index| all[index].clone()).collect();
            wire.inject(&chosen);
            chosen
        };
        device.steer(&flow, Exclusive, 1).unwrap();
        send(own, 1, &[0, 1, 2]);
        assert_eq!(read(&own_socket), payload, "the device has not asked for fragments");

        device.steer_fragments(&flow).unwrap();
        assert_taken(device, &send(own, 1, &[0, 1, 2]));
        // Another socket's datagram may have the same identification next, in any order.
        send(other, 1, &[2, 1, 0]);
        assert_eq!(read(&other_socket), payload);

        assert_taken(device, &send(own, 2, &[0, 2, 2, 1]));
        send(other, 2, &[0, 1, 2]);
        assert_eq!(read(&other_socket), payload);

        send(own, 3, &[1, 0, 2]);
        assert_eq!(read(&own_socket), payload, "its first fragment was overtaken");

        assert_taken(device, &send(own, 4, &[0]));
        device.unsteer(&flow).unwrap();
        send(own, 5, &[0, 1, 2]);
        assert_eq!(read(&own_socket), payload);
        assert_taken(device, &send(own, 4, &[1, 2]));
    }
}
