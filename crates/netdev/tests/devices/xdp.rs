//! What `xdp` does beyond the contract.

use std::collections::BTreeSet;
use std::time::Duration;

use shunt_device::Delivery::{Exclusive, Shared};
use shunt_device::{Checksum, Doorbell, Health, Protocol};
use shunt_netdev::{Config, OpenError, PacketDevice};
use shunt_netns::{shell, stay_on_this_cpu, wait_until};
use shunt_sys::{option, realtime_nanos};

use crate::backlog::{await_arrivals, number, queued_in_kernel, stamping_socket};
use crate::contract::Open;
use crate::wire::*;

pub(crate) fn every_queue_is_served(open: Open) {
    let wire = Wire::with_options("numtxqueues 4 numrxqueues 4");
    let device = &mut *open(&config()).unwrap();
    device.steer(&udp_flow(near(false, 7), None), Exclusive, 1).unwrap();

    // Each socket's hash picks its queue.
    for number in 0..200 {
        wire.far_socket(far(false, 1000 + u16::from(number)))
            .send_to(&[number], near(false, 7))
            .unwrap();
    }

    let seen: BTreeSet<_> = (0..200).map(|_| take(device).udp_payload()[0]).collect();
    assert_eq!(seen.len(), 200);
    let statistics = shell("ethtool -S near");
    assert!(
        statistics.contains("rx_queue_3_xdp_redirect") && !statistics.contains("xdp_redirect: 0\n")
    );
}

pub(crate) fn a_datagram_does_not_overtake_a_fragmented_one_in_its_batch(open: Open) {
    let wire = Wire::new();
    stay_on_this_cpu();
    let device = &mut *open(&config()).unwrap();
    for ipv6 in [false, true] {
        let (local, peer) = (stamping_socket(&wire, near(ipv6, 7)), wire.far_socket(far(ipv6, 8)));
        device.steer(&udp_flow(near(ipv6, 7), None), Exclusive, 1).unwrap();
        let send = |number: u32, len: usize| {
            peer.send_to(&number.to_ne_bytes().repeat(len / 4), near(ipv6, 7)).unwrap();
        };
        // The frames wait in a queue that then lets them all go at once.
        wire.far(|| shell("tc qdisc add dev far root tbf rate 8bit burst 1600 limit 1mb"));
        [(0, 1400), (1, 2000), (2, 4), (3, 4)]
            .into_iter()
            .for_each(|(number, len)| send(number, len));
        wire.far(|| shell("tc qdisc change dev far root tbf rate 10gbit burst 1mb limit 1mb"));
        await_arrivals(&wire);
        wire.far(|| shell("tc qdisc delete dev far root"));
        send(4, 4);
        await_arrivals(&wire);

        let mut arrivals = queued_in_kernel(&local);
        while arrivals.len() < 5 {
            let frame = take(device);
            arrivals.push((frame.system_time, number(frame.udp_payload())));
        }
        assert_eq!(arrivals[4].1, 4, "the device did not take the datagram after the batch");
        arrivals.sort();
        assert!(arrivals.iter().map(|(_, number)| *number).eq(0..5), "{arrivals:?}");
    }
}

pub(crate) fn a_peers_merged_datagrams_arrive_one_by_one(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    device.steer(&udp_flow(near(true, 7), None), Exclusive, 1).unwrap();
    let peer = wire.far_socket(far(true, 8));
    option::set(&peer, libc::SOL_UDP, libc::UDP_SEGMENT, 1200).unwrap();

    peer.send_to(&pattern(64_000, 0), near(true, 7)).unwrap();

    for expected in pattern(64_000, 0).chunks(1200) {
        let frame = take(device);
        assert_eq!((frame.udp_payload(), frame.checksum), (expected, Checksum::Trusted));
    }
}

pub(crate) fn shared_and_exclusive_flows_arrive_in_order_with_their_times(open: Open) {
    let wire = Wire::new();
    stay_on_this_cpu();
    let device = &mut *open(&config()).unwrap();
    let (local, peer) = (udp_socket(near(false, 7)), wire.far_socket(far(false, 8)));
    device.steer(&udp_flow(near(false, 6), None), Exclusive, 1).unwrap();
    device.steer(&udp_flow(near(false, 7), None), Shared, 2).unwrap();
    let ports = [7, 7, 7, 6, 6, 6, 7, 6, 7];

    let mut earlier = realtime_nanos();
    for (number, port) in (0..).zip(ports) {
        peer.send_to(&[number], near(false, port)).unwrap();
        // A driver's batch would stamp the kernel's frames after the device's.
        if port == 7 {
            assert_eq!(read(&local), [number]);
        }
    }

    for number in 0..ports.len() as u8 {
        let frame = take(device);
        assert_eq!(frame.udp_payload(), [number]);
        assert!((earlier..=realtime_nanos()).contains(&frame.system_time));
        earlier = frame.system_time;
    }
    assert_eq!(device.counters().receive_completions, ports.len() as u64);
}

pub(crate) fn a_shared_flow_wakes_the_device_again_after_the_link_was_down(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    device.steer(&udp_flow(near(false, 7), None), Shared, 1).unwrap();

    shell("ip link set near down; ip link set near up");
    wait_until("the device is up", || device.arm() && device.maintain(false) == Health::Up);
    assert!(!is_ready(device.wake_fd(), Duration::ZERO));

    let datagram = Packet::new(Protocol::Udp, far(false, 8), near(false, 7)).bytes(b"again");
    wait_until("the far end is up", || wire.far(|| shell("ip link show far")).contains("state UP"));
    wire.inject(&[datagram]);
    assert_eq!(take(device).udp_payload(), b"again");
}

pub(crate) fn the_longest_frame_fits_beside_its_stamp(open: Open) {
    for mtu in [1768, 3400] {
        let wire = Wire::with_options(&format!("mtu {mtu}"));
        let device = &mut *open(&Config { mtu, ..config() }).unwrap();
        device.steer(&udp_flow(near(false, 7), None), Exclusive, 1).unwrap();
        let payload = pattern(mtu - 28, 0);

        wire.far_socket(far(false, 8)).send_to(&payload, near(false, 7)).unwrap();

        let frame = take(device);
        assert!(frame.udp_payload() == payload && frame.system_time != 0, "at MTU {mtu}");
    }
}

pub(crate) fn finished_sends_are_ahead_of_the_kernels_next(open: Open) {
    let wire = Wire::new();
    stay_on_this_cpu();
    let device = &mut *open(&config()).unwrap();
    let (local, peer) = (udp_socket(near(false, 7)), wire.far_socket(far(false, 8)));
    let packet = Packet::new(Protocol::Udp, near(false, 7), far(false, 8));

    // More than the kernel sends in one call.
    for number in 0..100 {
        device.send(&packet.frame(&packet.headers(1), &[number]), Doorbell::Later).unwrap();
    }
    wait_until("the frames have left", || device.unsent() == (100..100));
    local.send_to(&[100], far(false, 8)).unwrap();

    assert!((0..=100).all(|number| read(&peer) == [number]));
}

pub(crate) fn where_it_cannot_own_the_queues_it_says_why_and_packet_works(open: Open) {
    let wire = Wire::new();
    shell("ip link add bridge0 index 30 type bridge");
    let refusal = |config| match open(&config) {
        Err(OpenError::NoXdp(reason)) => reason,
        other => panic!("{:?}", other.err()),
    };
    assert!(refusal(Config::new(30, 1500)).contains("driver does not run XDP"));
    assert!(refusal(Config { mtu: 9000, ..config() }).contains("MTU"));
    // The queues of a device that has just closed are free for the next.
    drop(open(&config()).unwrap());
    wait_until("the program is detached", || !shell("ip link show near").contains("xdp"));
    let _owner = open(&config()).unwrap();
    assert!(refusal(config()).contains("already has an XDP program"));

    let second = &mut PacketDevice::open(&config()).unwrap();
    shunt_device::Commands::steer(second, &udp_flow(near(false, 7), None), Exclusive, 1).unwrap();
    wire.far_socket(far(false, 8)).send_to(b"packet", near(false, 7)).unwrap();
    assert_eq!(take(second).udp_payload(), b"packet");
}

pub(crate) fn a_new_address_fails_the_device(open: Open) {
    let _wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    assert_eq!(device.maintain(true), Health::Up);
    shell("ip link set near address 2:0:0:0:0:9");
    assert_eq!(device.maintain(true), Health::Failed);
}
