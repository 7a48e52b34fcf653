//! What `packet` does beyond the contract: sharing, and offloads.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use shunt_device::Delivery::{Exclusive, Shared};
use shunt_device::{Checksum, Device, Doorbell, FlowKey, Frame, Protocol, SendError, checksum};
use shunt_netdev::{Config, PacketDevice};
use shunt_netns::{shell, stay_on_this_cpu, wait_until};
use shunt_sys::{option, realtime_nanos};

use crate::contract::Open;
use crate::wire::*;

pub(crate) fn a_shared_group_reaches_every_device_and_the_kernel(open: Open) {
    let wire = Wire::new();
    let group = Ipv4Addr::new(239, 1, 2, 3);
    let address = SocketAddr::from((group, 7));
    let (member, peer) = (udp_socket(address), wire.far_socket(far(false, 8)));
    member.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED).unwrap();
    let mut devices = [open(&config()).unwrap(), open(&config()).unwrap()];
    devices.iter_mut().for_each(|it| it.steer(&udp_flow(address, None), Shared, 1).unwrap());

    let before = realtime_nanos();
    peer.send_to(b"news", address).unwrap();

    assert_eq!(read(&member), b"news");
    for device in &mut devices {
        let frame = take(&mut **device);
        assert_eq!(frame.udp_payload(), b"news");
        assert!((before..=realtime_nanos()).contains(&frame.system_time));
    }
}

pub(crate) fn a_groups_rule_copies_the_fragments_that_a_ports_rule_misses(open: Open) {
    let wire = Wire::new();
    stay_on_this_cpu();
    let group = Ipv4Addr::new(239, 1, 2, 3);
    let address = SocketAddr::from((group, 7));
    let (member, peer) = (udp_socket(address), wire.far_socket(far(false, 8)));
    member.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED).unwrap();
    for (whole_groups, lens) in [(false, &[1514, 35][..]), (true, &[142, 1514, 35])] {
        let device = &mut *open(&Config { whole_groups, ..config() }).unwrap();
        device.steer(&FlowKey::group(group.into()), Shared, 1).unwrap();

        for payload in [pattern(100, 0), pattern(1473, 0)] {
            peer.send_to(&payload, address).unwrap();
            assert_eq!(read(&member), payload);
        }

        lens.iter().for_each(|&len| assert_eq!(take(device).bytes.len(), len));
        assert!(device.receive().is_none());
    }
}

pub(crate) fn a_rule_with_a_source_wins_and_devices_keep_to_their_own(open: Open) {
    let wire = Wire::new();
    let (first, second) = (&mut *open(&config()).unwrap(), &mut *open(&config()).unwrap());
    stay_on_this_cpu();
    let local = udp_socket(near(false, 7));
    let [known, stranger] = [8, 9].map(|port| wire.far_socket(far(false, port)));
    let exact = udp_flow(near(false, 7), Some(far(false, 8)));
    first.steer(&udp_flow(near(false, 7), None), Exclusive, 1).unwrap();
    first.steer(&exact, Shared, 2).unwrap();
    second.steer(&udp_flow(near(false, 6), None), Exclusive, 1).unwrap();

    stranger.send_to(b"second", near(false, 6)).unwrap();
    stranger.send_to(b"exclusive", near(false, 7)).unwrap();
    known.send_to(b"shared", near(false, 7)).unwrap();
    assert_eq!(read(&local), b"shared");
    first.steer(&exact, Exclusive, 2).unwrap();
    known.send_to(b"changed", near(false, 7)).unwrap();

    for expected in ["exclusive", "shared", "changed"] {
        assert_eq!(take(first).udp_payload(), expected.as_bytes());
    }
    assert_eq!(take(second).udp_payload(), b"second");
    assert!(first.receive().is_none() && second.receive().is_none());
    assert!(!is_ready(&local, std::time::Duration::ZERO));
    assert_eq!(kernel_counter("UdpNoPorts"), 0);
}

pub(crate) fn merged_datagrams_arrive_whole_and_in_order(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    stay_on_this_cpu();
    for ipv6 in [false, true] {
        let peer = wire.far_socket(far(ipv6, 8));
        option::set(&peer, libc::SOL_UDP, libc::UDP_SEGMENT, 1200).unwrap();
        device.steer(&udp_flow(near(ipv6, 7), None), Exclusive, 1).unwrap();
        let lens = || [64_000, 10, 1300, 2500].into_iter().cycle().take(600).enumerate();

        lens()
            .for_each(|(seed, len)| _ = peer.send_to(&pattern(len, seed), near(ipv6, 7)).unwrap());

        for (seed, len) in lens() {
            let frame = take(device);
            assert!(frame.udp_payload() == pattern(len, seed), "datagram {seed} differs");
            assert_eq!(frame.segment_size, if len > 1200 { 1200 } else { 0 });
            assert_eq!(frame.checksum, Checksum::Trusted);
        }
    }
}

pub(crate) fn a_bulk_stream_is_seen_whole_in_merged_frames(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    let listener = TcpListener::bind(near(false, 7)).unwrap();
    let mut sender = wire.far(|| TcpStream::connect(near(false, 7))).unwrap();
    let (mut receiver, from) = listener.accept().unwrap();
    device.steer(&FlowKey::new(Protocol::Tcp, near(false, 7), Some(from)), Shared, 1).unwrap();
    stay_on_this_cpu();
    let data = pattern(2 << 20, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut receiver, &mut std::io::sink()).unwrap());
        sender.write_all(&data).unwrap();
        drop(sender);
    });

    let (mut done, mut longest, mut first_sequence) = (0, 0, None);
    while done < data.len() {
        let frame = take(device);
        let sequence = u32::from_be_bytes(frame.bytes[38..42].try_into().unwrap());
        let offset = sequence.wrapping_sub(*first_sequence.get_or_insert(sequence)) as usize;
        let payload = &frame.bytes[34 + usize::from(frame.bytes[46] >> 4) * 4..];
        assert!(offset <= done && data[offset..].starts_with(payload), "a gap at {done}");
        assert!(payload.len() <= 1448 || frame.segment_size == 1448);
        (done, longest) = (done.max(offset + payload.len()), longest.max(payload.len()));
    }
    assert!(longest > 4096, "the sender merged nothing");
}

pub(crate) fn large_sends_are_cut_into_segments_even_if_the_driver_cannot(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    let observer: &mut dyn Device =
        &mut wire.far(|| PacketDevice::open(&Config::new(20, 1500))).unwrap();
    stay_on_this_cpu();
    let payload = pattern(device.capabilities().segmentation_limit, 0);
    for (driver_segments, ipv6) in [(true, false), (true, true), (false, false), (false, true)] {
        if !driver_segments {
            shell("ethtool -K near tx off");
        }
        let packet = Packet::new(Protocol::Tcp, near(ipv6, 7), far(ipv6, 8));
        observer.steer(&FlowKey::new(Protocol::Tcp, packet.to, None), Exclusive, 1).unwrap();
        let (small, headers) = (packet.headers(0), packet.headers(payload.len()));
        let frame = packet.frame(&headers, &payload);

        assert_eq!(device.send(&frame, Doorbell::Later), Err(SendError::TooLong));
        device.send(&packet.frame(&small, &[]), Doorbell::Later).unwrap();
        device.send(&Frame { segment_size: 1400, ..frame }, Doorbell::Later).unwrap();
        device.flush();

        assert_eq!(take(observer).bytes.len(), small.len());
        for expected in payload.chunks(if driver_segments { payload.len() } else { 1400 }) {
            let segment = take(observer);
            assert!(&segment.bytes[headers.len()..] == expected);
            assert!(driver_segments || checksum::verify(&segment.bytes[14..]));
        }
        device.maintain(true);
    }
    assert_eq!(device.counters().error_completions, 0);
}

pub(crate) fn a_slow_qdisc_pushes_back_and_loses_nothing(open: Open) {
    let wire = Wire::with_options("mtu 9000");
    shell("tc qdisc add dev near root tbf rate 8bit burst 10000 limit 100mb");
    let device = &mut *open(&Config { bypass_qdisc: false, mtu: 9000, ..config() }).unwrap();
    let peer = wire.far_socket(far(false, 8));
    let packet = Packet::new(Protocol::Udp, near(false, 7), far(false, 8));
    let mut accepted = Vec::new();
    // The longer frames fill the socket buffer, and the shorter ones then fill the slots.
    for len in [8000, 100] {
        let headers = packet.headers(len);
        let refusal = (0..2000).find_map(|seed| {
            let payload = pattern(len, seed);
            device
                .send(&packet.frame(&headers, &payload), Doorbell::Later)
                .map(|()| accepted.push(payload))
                .err()
        });
        assert_eq!(refusal, Some(SendError::Full));
    }
    assert_eq!(device.counters().send_full, 2);
    let unsent = device.unsent();
    assert!(!unsent.is_empty() && unsent.end == accepted.len() as u64);

    shell("tc qdisc change dev near root tbf rate 10gbit burst 10mb limit 100mb");
    udp_socket(near(false, 9)).send_to(b"restarts the qdisc", far(false, 9)).unwrap();
    wait_until("the frames have arrived", || {
        device.maintain(false);
        device.counters().send_completions == accepted.len() as u64
    });

    assert_eq!(device.unsent(), unsent.end..unsent.end);

    // The qdisc may run on several CPUs, and a veth keeps order only on each.
    let mut arrived: Vec<_> = accepted.iter().map(|_| read(&peer)).collect();
    arrived.sort();
    accepted.sort();
    assert!(arrived == accepted);
}

pub(crate) fn a_datagram_that_a_lowered_mtu_refuses_is_left_to_the_caller(open: Open) {
    let wire = Wire::with_options("mtu 9000");
    let device = &mut *open(&Config { mtu: 9000, ..config() }).unwrap();
    let peer = wire.far_socket(far(false, 8));
    let packet = Packet::new(Protocol::Udp, near(false, 7), far(false, 8));
    shell("ip link set near mtu 1300");

    for len in [1400, 100, 8000, 1272] {
        let (headers, payload) = (packet.headers(len), pattern(len, 0));
        let sent = device.send(&packet.frame(&headers, &payload), Doorbell::Now);
        assert_eq!(sent, if len > 1272 { Err(SendError::TooLong) } else { Ok(()) });
    }

    assert_eq!([read(&peer).len(), read(&peer).len()], [100, 1272]);
}
