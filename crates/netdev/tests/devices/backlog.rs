//! Datagrams that arrive while a device's queue is full.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shunt_device::Delivery::{Exclusive, Shared};
use shunt_device::{Checksum, Device, Health};
use shunt_netdev::Config;
use shunt_netns::{TIMEOUT, shell, stay_on, stay_on_this_cpu, wait_until};
use shunt_sys::{option, realtime_nanos};

use crate::contract::Open;
use crate::wire::*;

const GROUP: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(239, 1, 2, 3)), 7);

fn open_smallest(open: Open, backlog: usize) -> Box<dyn Device> {
    let mut device = open(&Config { receive_slots: 1, ..config() }).unwrap();
    device.hold_backlog(backlog);
    device
}

pub(crate) fn number(payload: &[u8]) -> u32 {
    u32::from_ne_bytes(*payload.first_chunk().unwrap())
}

/// Returns once all that was sent before has arrived. It sends from the calling thread's CPU.
pub(crate) fn await_arrivals(wire: &Wire) {
    let marker = udp_socket(near(false, 9));
    wire.far_socket(far(false, 9)).send_to(b"marker", near(false, 9)).unwrap();
    read(&marker);
}

/// The time and the number of each datagram that the kernel has queued.
pub(crate) fn queued_in_kernel(socket: &UdpSocket) -> Vec<(u64, u32)> {
    const SIOCGSTAMPNS: libc::c_ulong = 0x8907;
    let stamp = || {
        let mut time = [0_u64; 2];
        // SAFETY: the array is a whole `timespec`.
        unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(socket), SIOCGSTAMPNS, &mut time) };
        time[0] * 1_000_000_000 + time[1]
    };
    // The first request turns the socket's stamps on.
    stamp();
    let next = || is_ready(socket, Duration::ZERO).then(|| number(&read(socket)));
    std::iter::from_fn(next).map(|number| (stamp(), number)).collect()
}

/// A socket whose datagrams the kernel stamps on arrival, which it starts to do in the background.
pub(crate) fn stamping_socket(wire: &Wire, address: SocketAddr) -> UdpSocket {
    let (socket, peer) = (udp_socket(address), wire.far_socket(far(address.is_ipv6(), 9)));
    wait_until("the burst is drained", || {
        peer.send_to(&[0; 4], address).unwrap();
        let arrived = is_ready(&socket, TIMEOUT).then(realtime_nanos).unwrap();
        queued_in_kernel(&socket)[0].0 < arrived
    });
    socket
}

pub(crate) fn a_burst_waits_in_order_with_its_times_also_after_the_link_was_down(open: Open) {
    const COUNT: u32 = 3000;
    let wire = Wire::new();
    stay_on_this_cpu();
    shell("sysctl -qw net.ipv6.conf.near.keep_addr_on_down=1");
    let device = &mut *open_smallest(open, 4 << 20);
    let locals = [false, true].map(|ipv6| stamping_socket(&wire, near(ipv6, 7)));
    let flows = [(near(false, 7), Exclusive), (near(true, 7), Exclusive), (GROUP, Shared)];
    for (to, delivery) in flows {
        device.steer(&udp_flow(to, None), delivery, 1).unwrap();
    }
    for _ in 0..2 {
        for (to, _) in flows {
            let (peer, start) = (wire.far_socket(far(to.is_ipv6(), 8)), realtime_nanos());
            (0..COUNT).for_each(|number| _ = peer.send_to(&number.to_ne_bytes(), to).unwrap());
            await_arrivals(&wire);
            let end = realtime_nanos();

            // `xdp` leaves the rest of an exclusive flow's burst to its socket.
            let mut arrivals = queued_in_kernel(&locals[usize::from(to.is_ipv6())]);
            let mut from_device = Vec::new();
            while arrivals.len() + from_device.len() < COUNT as usize {
                let frame = take(device);
                assert_eq!(frame.checksum, Checksum::Trusted);
                from_device.push((frame.system_time, number(frame.udp_payload())));
            }
            assert!(
                from_device.len() >= 28 && from_device.is_sorted() && device.receive().is_none()
            );
            arrivals.extend(from_device);
            arrivals.sort();
            assert!(arrivals.iter().map(|(_, number)| *number).eq(0..COUNT), "to {to}");
            assert!(arrivals.iter().all(|(time, _)| (start..end).contains(time)));
        }
        shell("ip link set near down; ip link set near up");
        wire.await_carrier();
        wait_until("the device is up", || device.maintain(true) == Health::Up);
    }
    assert_eq!(device.counters().receive_drops, 0);
}

pub(crate) fn a_slow_reader_who_sleeps_misses_nothing(open: Open) {
    const BURSTS: u32 = 150;
    const BURST: u32 = 100;
    let wire = Wire::new();
    let (device, peer) = (&mut *open_smallest(open, 1 << 20), wire.far_socket(far(false, 8)));
    device.steer(&udp_flow(GROUP, None), Shared, 1).unwrap();
    let ([sending_cpu, reading_cpu], received) = (two_cpus(), AtomicU32::new(0));
    stay_on(reading_cpu);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            stay_on(sending_cpu);
            for number in 0..BURSTS * BURST {
                // Each burst's last datagram must wake the reader by itself.
                wait_until("the burst has arrived", || {
                    number % BURST != 0 || received.load(Relaxed) == number
                });
                peer.send_to(&number.to_ne_bytes(), GROUP).unwrap();
            }
        });
        for expected in 0..BURSTS * BURST {
            assert_eq!(number(take(device).udp_payload()), expected);
            received.store(expected + 1, Relaxed);
            if expected % (BURST + 1) == 0 {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    });
}

pub(crate) fn what_exceeds_the_backlog_is_counted_and_the_ring_is_used_again(open: Open) {
    const COUNT: u32 = 12_000;
    let wire = Wire::new();
    stay_on_this_cpu();
    let (device, peer) = (&mut *open_smallest(open, 1), wire.far_socket(far(false, 8)));
    device.steer(&udp_flow(GROUP, None), Shared, 1).unwrap();
    option::set(&peer, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, 32 << 20).unwrap();

    (0..COUNT).for_each(|seed| _ = peer.send_to(&pattern(1400, seed as usize), GROUP).unwrap());
    await_arrivals(&wire);

    let mut held = 0;
    while let Some(frame) = device.receive() {
        assert!(frame.bytes[42..] == pattern(1400, held));
        held += 1;
    }
    device.maintain(true);
    assert!(held < COUNT as usize);
    assert_eq!(held as u64 + device.counters().receive_drops, COUNT.into());
    assert!(device.arm());
    peer.send_to(b"again", GROUP).unwrap();
    await_arrivals(&wire);
    let counters = device.counters();
    assert_eq!(counters.total_buffers - counters.free_buffers, 1);
    assert_eq!(take(device).udp_payload(), b"again");
}

pub(crate) fn merged_datagrams_keep_their_segment_sizes(open: Open) {
    let wire = Wire::new();
    stay_on_this_cpu();
    let device = &mut *open_smallest(open, 8 << 20);
    for (to, delivery) in [(near(false, 7), Exclusive), (near(true, 7), Exclusive), (GROUP, Shared)]
    {
        let peer = wire.far_socket(far(to.is_ipv6(), 8));
        device.steer(&udp_flow(to, None), delivery, 1).unwrap();
        let sends = || {
            let kinds = [(1000, 0), (1000, 100), (1000, 300), (20_000, 1200), (1000, 0)];
            kinds.into_iter().cycle().take(200).enumerate()
        };

        for (seed, (len, segment_size)) in sends() {
            option::set(&peer, libc::SOL_UDP, libc::UDP_SEGMENT, i32::from(segment_size)).unwrap();
            peer.send_to(&pattern(len, seed), to).unwrap();
        }

        for (seed, (len, segment_size)) in sends() {
            let frame = take(device);
            assert!(frame.udp_payload() == pattern(len, seed), "datagram {seed} differs");
            assert_eq!((frame.segment_size, frame.checksum), (segment_size, Checksum::Trusted));
        }
    }
}
