//! What every device must do. `main.rs` runs each of these on each device.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use shunt_device::Delivery::Exclusive;
use shunt_device::{
    Checksum, Device, Doorbell, FlowKey, Frame, Health, Protocol, SendError, checksum,
};
use shunt_netdev::{Config, OpenError};
use shunt_netns::{TIMEOUT, shell, stay_on, stay_on_this_cpu, wait_until};

use crate::wire::*;

pub(crate) type Open = fn(&Config) -> Result<Box<dyn Device>, OpenError>;

pub(crate) fn steered_datagrams_skip_the_kernel_until_unsteered(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    for (ipv6, counter) in [(false, "UdpInDatagrams"), (true, "Udp6InDatagrams")] {
        let (local, peer) = (udp_socket(near(ipv6, 7)), wire.far_socket(far(ipv6, 8)));
        let stranger = wire.far_socket(far(ipv6, 9));
        let exact = udp_flow(near(ipv6, 7), Some(far(ipv6, 8)));
        let any_source = udp_flow(near(ipv6, 7), None);
        let send = |from: &UdpSocket, text: &[u8]| from.send_to(text, near(ipv6, 7)).unwrap();

        device.steer(&exact, Exclusive, 1).unwrap();
        send(&peer, b"exact");
        send(&stranger, b"stranger");
        let frame = take(device);
        assert_eq!((frame.udp_payload(), frame.checksum), (&b"exact"[..], Checksum::Trusted));
        assert_eq!(read(&local), b"stranger");

        device.steer(&any_source, Exclusive, 2).unwrap();
        device.unsteer(&exact).unwrap();
        send(&stranger, b"any");
        assert_eq!(take(device).udp_payload(), b"any");

        device.unsteer(&any_source).unwrap();
        send(&peer, b"back");
        assert_eq!(read(&local), b"back");
        assert_eq!(kernel_counter(counter), 2);
        assert!(device.receive().is_none());
        assert_eq!(device.unsteer(&exact).unwrap_err().kind(), ErrorKind::NotFound);
    }
}

pub(crate) fn steered_segments_never_reach_the_kernels_tcp_whatever_their_options(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    stay_on_this_cpu();
    for (ipv6, most_options) in [(false, 5), (true, 8)] {
        let packet = Packet::new(Protocol::Tcp, far(ipv6, 8), near(ipv6, 7));
        let flow = FlowKey::new(Protocol::Tcp, packet.to, Some(packet.from));
        let frames =
            [0, 1, most_options].map(|options| Packet { options, ..packet.clone() }.bytes(b"data"));
        let before = kernel_counter("TcpInSegs");

        device.steer(&flow, Exclusive, 1).unwrap();
        wire.inject(&frames);
        frames.iter().for_each(|frame| assert_eq!(&take(device).bytes, frame));
        assert_eq!(kernel_counter("TcpInSegs"), before);

        device.unsteer(&flow).unwrap();
        wire.inject(&frames[..2]);
        wait_until("the kernel has both segments", || kernel_counter("TcpInSegs") == before + 2);
    }
}

pub(crate) fn fragments_and_datagrams_with_options_go_to_the_kernel(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    for ipv6 in [false, true] {
        let (local, peer) = (udp_socket(near(ipv6, 7)), wire.far_socket(far(ipv6, 8)));
        device.steer(&udp_flow(near(ipv6, 7), None), Exclusive, 1).unwrap();

        peer.send_to(&pattern(4000, 0), near(ipv6, 7)).unwrap();
        assert_eq!(read(&local), pattern(4000, 0));
        let packet = Packet::new(Protocol::Udp, far(ipv6, 8), near(ipv6, 7));
        wire.inject(&[Packet { options: 1, ..packet }.bytes(b"options")]);
        assert_eq!(read(&local), b"options");
        assert!(device.receive().is_none());
    }
}

pub(crate) fn only_whole_arriving_frames_for_this_host_are_taken(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    stay_on_this_cpu();
    device.steer(&udp_flow(near(false, 7), None), Exclusive, 1).unwrap();
    device.steer(&udp_flow(far(false, 8), None), Exclusive, 2).unwrap();
    let peer = wire.far_socket(far(false, 8));
    udp_socket(near(false, 9)).send_to(b"outgoing", far(false, 8)).unwrap();
    assert_eq!(read(&peer), b"outgoing");

    let good = Packet::new(Protocol::Udp, far(false, 8), near(false, 7)).bytes(b"good");
    let for_another_host = [&[2, 0, 0, 0, 0, 3], &good[6..]].concat();
    let for_a_vlan = [&good[..12], &[0x81, 0, 0, 5], &good[12..]].concat();
    let tcp = Packet::new(Protocol::Tcp, far(false, 8), near(false, 7)).bytes(b"tcp");
    let mut damaged = good.clone();
    damaged[42] ^= 1;
    wire.inject(&[for_another_host, for_a_vlan, tcp, good[..36].to_vec(), good.clone(), damaged]);

    assert_eq!(take(device).bytes, good);
    let damaged = take(device);
    assert_eq!(damaged.checksum, Checksum::Unverified);
    assert!(!checksum::verify(&damaged.bytes[14..]));
    assert!(device.receive().is_none());
}

pub(crate) fn each_datagram_goes_one_way_while_its_rule_comes_and_goes(open: Open) {
    const COUNT: usize = 20_000;
    const WINDOW: usize = 128;
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    let (local, peer) = (udp_socket(near(false, 7)), wire.far_socket(far(false, 8)));
    local.set_nonblocking(true).unwrap();
    let flow = udp_flow(near(false, 7), None);
    let (mut seen, mut by_device) = (BTreeSet::new(), 0);
    let arrived = AtomicUsize::new(0);
    // Apart, so that the rule can change while the kernel is working on a datagram.
    let [sending_cpu, steering_cpu] = two_cpus();
    stay_on(steering_cpu);

    std::thread::scope(|scope| {
        scope.spawn(|| {
            stay_on(sending_cpu);
            for number in 0..COUNT {
                wait_until("the window opens", || number < arrived.load(Relaxed) + WINDOW);
                peer.send_to(&number.to_ne_bytes(), near(false, 7)).unwrap();
            }
        });
        let start = std::time::Instant::now();
        for steered in [true, false].into_iter().cycle() {
            if steered { device.steer(&flow, Exclusive, 1) } else { device.unsteer(&flow) }
                .unwrap();
            let mut number = [0; 8];
            while local.recv(&mut number).is_ok() {
                assert!(seen.insert(number.to_vec()), "a datagram went both ways");
            }
            while let Some(frame) = device.receive() {
                assert!(seen.insert(frame.bytes[42..].to_vec()), "a datagram went both ways");
                by_device += 1;
            }
            arrived.store(seen.len(), Relaxed);
            if seen.len() == COUNT || start.elapsed() > 2 * TIMEOUT {
                break;
            }
        }
    });
    assert_eq!(seen.len(), COUNT);
    assert_eq!(kernel_counter("UdpInDatagrams") + by_device, COUNT as u64);
}

pub(crate) fn the_table_of_flows_fills_and_says_so(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    for port in 0..=u16::MAX {
        device.steer(&udp_flow(near(true, 7), Some(far(true, port))), Exclusive, 1).unwrap();
    }
    let error = device.steer(&udp_flow(near(true, 8), None), Exclusive, 1).unwrap_err();
    assert_eq!(error.to_string(), "the device already steers its limit of 65536 flows");

    wire.far_socket(far(true, 65_535)).send_to(b"last", near(true, 7)).unwrap();
    assert_eq!(take(device).udp_payload(), b"last");
    let mixed = udp_flow(near(true, 7), Some(far(false, 8)));
    assert_eq!(device.steer(&mixed, Exclusive, 1).unwrap_err().kind(), ErrorKind::InvalidInput);
}

pub(crate) fn rules_last_as_long_as_a_copy_of_the_keep_alives(open: Open) {
    let wire = Wire::new();
    let mut device = open(&config()).unwrap();
    stay_on_this_cpu();
    let (local, peer) = (udp_socket(near(false, 7)), wire.far_socket(far(false, 8)));
    let marker = udp_socket(near(false, 9));
    device.steer(&udp_flow(near(false, 7), None), Exclusive, 1).unwrap();
    let keep_alive_fds: Vec<_> =
        device.keep_alive_fds().iter().map(|fd| fd.try_clone_to_owned().unwrap()).collect();

    drop(device);
    peer.send_to(b"held", near(false, 7)).unwrap();
    peer.send_to(b"marker", near(false, 9)).unwrap();
    assert_eq!(read(&marker), b"marker");
    assert!(!is_ready(&local, Duration::ZERO));

    drop(keep_alive_fds);
    // Another test's child may hold copies for a moment, between its fork and its exec.
    wait_until("the kernel has the flow again", || {
        peer.send_to(b"free", near(false, 7)).unwrap();
        is_ready(&local, Duration::ZERO)
    });
    assert_eq!(read(&local), b"free");
    wait_until("no rule is left", || {
        !shell("ip link show near").contains("xdp") && shell("nft list ruleset").is_empty()
    });
}

pub(crate) fn sent_batches_arrive_in_order_with_right_checksums(open: Open) {
    let wire = Wire::new();
    // The kernel then finishes checksums in software, and the far side checks them.
    shell("ethtool -K near tx off");
    wire.far(|| shell("ethtool -K far rx off"));
    let device = &mut *open(&config()).unwrap();
    stay_on_this_cpu();
    for ipv6 in [false, true] {
        let peer = wire.far_socket(far(ipv6, 8));
        let packet = Packet::new(Protocol::Udp, near(ipv6, 7), far(ipv6, 8));
        let mut send = |len: usize, dummy| {
            let (headers, payload) = (packet.headers(len), pattern(len, len));
            device.send(&Frame { dummy, ..packet.frame(&headers, &payload) }, Doorbell::Later)
        };
        let longest = if ipv6 { 1452 } else { 1472 };
        let lens = || (0..300).chain([longest]);
        assert_eq!(send(5, true), Ok(()));
        assert_eq!(send(longest + 1, false), Err(SendError::TooLong));
        lens().for_each(|len| send(len, false).unwrap());
        device.flush();
        lens().for_each(|len| assert_eq!(read(&peer), pattern(len, len)));
    }
    device.maintain(true);
    let counters = device.counters();
    assert_eq!((counters.send_wqes, counters.send_completions), (602, 602));
    assert_eq!(counters.free_buffers, counters.total_buffers);
    assert!(counters.doorbells < 40, "{counters:?}");
}

pub(crate) fn a_full_ring_drops_segments_counts_and_recovers(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&Config { receive_slots: 64, ..config() }).unwrap();
    stay_on_this_cpu();
    let (peer, marker) = (wire.far_socket(far(false, 8)), udp_socket(near(false, 9)));
    let packet = Packet::new(Protocol::Tcp, far(false, 8), near(false, 7));
    let frames: Vec<_> = (0..100).map(|number| packet.bytes(&[number])).collect();
    device.steer(&FlowKey::new(Protocol::Tcp, packet.to, None), Exclusive, 1).unwrap();
    for round in 1..=3 {
        wire.inject(&frames);
        peer.send_to(b"marker", near(false, 9)).unwrap();
        read(&marker);

        frames[..64].iter().for_each(|frame| assert_eq!(&take(device).bytes, frame));
        assert!(device.receive().is_none());
        device.maintain(true);
        assert_eq!(device.counters().receive_drops, 36 * round);
    }
    assert_eq!(kernel_counter("TcpInSegs"), 0);

    // What was dropped takes up no room.
    device.hold_backlog(1 << 20);
    device.steer(&udp_flow(near(false, 7), None), Exclusive, 2).unwrap();
    peer.send_to(b"datagram", near(false, 7)).unwrap();
    assert_eq!(take(device).udp_payload(), b"datagram");
}

pub(crate) fn health_follows_the_link_and_the_wake_descriptor_stays_quiet(open: Open) {
    let wire = Wire::new();
    let device = &mut *open(&config()).unwrap();
    device.steer(&udp_flow(near(false, 7), None), Exclusive, 1).unwrap();
    let packet = Packet::new(Protocol::Udp, near(false, 7), far(false, 8));
    let headers = packet.headers(2);
    let frame = packet.frame(&headers, b"hi");
    let peer = wire.far_socket(far(false, 8));
    let settle = |device: &mut dyn Device, health| {
        // After a frame, the link's error may end one sleep, but no second.
        assert!(device.arm() && device.arm() && !is_ready(device.wake_fd(), Duration::ZERO));
        wait_until("the health changes", || device.maintain(true) == health);
        assert!(device.arm() && !is_ready(device.wake_fd(), Duration::ZERO));
    };
    let set_near = |state: &str| shell(&format!("ip link set near {state}"));
    let set_far = |state: &str| wire.far(|| shell(&format!("ip link set far {state}")));

    for set_link in [&set_near as &dyn Fn(&str) -> String, &set_far] {
        set_link("down");
        settle(device, Health::Down);
        assert_eq!(device.send(&frame, Doorbell::Later), Err(SendError::Down));

        set_link("up");
        settle(device, Health::Up);
        wait_until("the far end is up", || {
            wire.far(|| shell("ip link show far")).contains("state UP")
        });
        device.send(&frame, Doorbell::Later).unwrap();
        device.flush();
        assert_eq!(read(&peer), b"hi");
        wire.inject(&[Packet::new(Protocol::Udp, far(false, 8), near(false, 7)).bytes(b"ho")]);
        assert_eq!(take(device).udp_payload(), b"ho");
    }

    shell(
        "ip link delete near; ip link add near index 10 up type veth peer name other; ip link set other up",
    );
    settle(device, Health::Failed);
    assert_eq!(device.send(&frame, Doorbell::Later), Err(SendError::Down));
}

pub(crate) fn errors_name_the_cause(open: Open) {
    let _wire = Wire::new();
    let refusal = |config| open(&config).err().expect("it opened").to_string();
    assert_eq!(refusal(Config::new(99, 1500)), "no interface has index 99; `ip link` lists them");
    assert_eq!(refusal(Config::new(1, 1500)), "lo is not an Ethernet interface; name one that is");
    assert_eq!(refusal(Config { mtu: 0, ..config() }), "the MTU must be from 68 to 65535");

    let needed = [
        (CapabilitySet::NET_RAW, "CAP_NET_RAW"),
        (CapabilitySet::BPF, "CAP_BPF"),
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
    ];
    let enough = needed.iter().fold(CapabilitySet::IPC_LOCK, |all, (one, _)| all | *one);
    let keep = |effective| {
        let sets = rustix::thread::CapabilitySets { effective, ..capabilities(None).unwrap() };
        set_capabilities(None, sets).unwrap();
    };
    for (capability, name) in needed {
        keep(enough - capability);
        let text = refusal(config());
        assert!(text.contains(name), "without {name}: {text}");
    }
    keep(enough);
    open(&config()).unwrap();
}
