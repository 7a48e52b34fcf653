//! One adoption and one hand-back.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_device::{Commands, Device};
use shunt_handover::{BoolOption, LateSegment, Origin, collect_late_segment};
use shunt_netns::{shell, wait_until};
use shunt_sys::{Errno, option};

use crate::adopter::{Adopter, Adoption, flow};
use crate::network::unread;
use crate::network::{Family, Network, filter, tcp_info, unacknowledged};
use crate::traffic::{KB, MB, assert_pattern, converse, expect, pattern, send};

fn force_buffers(socket: &TcpStream, size: usize) {
    for name in [libc::SO_SNDBUFFORCE, libc::SO_RCVBUFFORCE] {
        option::set(socket, SOL_SOCKET, name, size as i32).unwrap();
    }
}

/// Leaves bytes in every queue: unread from before and during the adoption, unacknowledged and unsent.
fn adopt_and_hand_back(adopter: &mut Adopter, near: &TcpStream, far: &TcpStream) {
    let addresses = || (near.local_addr().unwrap(), near.peer_addr().unwrap());
    let before = addresses();
    send(far, 0..3000);
    wait_until("the first bytes arrive", || unread(near) == 3000);
    let mut adoption = adopter.adopt(near);
    send(far, 3000..9000);
    adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 9000);
    assert_pattern(&adoption.read(1000), 0);
    assert_eq!(adoption.write(&pattern(0..40_000)), 40_000);
    adopter.turn(&mut adoption);
    assert!(adoption.engine.snd_una() < adoption.engine.snd_nxt());
    assert!(adoption.engine.snd_nxt() < adoption.engine.write_end());

    adopter.hand_back(adoption);

    assert_eq!(addresses(), before);
    assert!(near.take_error().unwrap().is_none());
    expect(near, 1000..9000);
    expect(far, 0..40_000);
    converse(near, far);
}

#[test]
fn every_family_and_origin_survives() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for family in Family::ALL {
        for (near, far) in [network.accepted(family), network.connected(family)] {
            adopt_and_hand_back(&mut adopter, &near, &far);
        }
    }
}

#[test]
fn a_low_port_and_a_bound_device_survive() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for (family, port) in [(Family::V4, 80), (Family::V6, 81)] {
        let (near, far) = network.accepted_on(family, port);
        option::set_bytes(&near, SOL_SOCKET, libc::SO_BINDTODEVICE, b"wire").unwrap();
        adopt_and_hand_back(&mut adopter, &near, &far);
    }
}

#[test]
fn a_connection_without_options_survives() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    network.far(|| {
        shell("cd /proc/sys/net/ipv4; echo 0 | tee tcp_timestamps tcp_sack tcp_window_scaling")
    });
    let (near, far) = network.connected(Family::V4);
    adopt_and_hand_back(&mut adopter, &near, &far);
    assert_eq!(tcp_info(&near).tcpi_snd_rcv_wscale, 0);
}

#[test]
fn it_works_without_a_loopback_interface() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    shell("ip link set lo down");
    let (near, far) = network.accepted(Family::V4);
    adopt_and_hand_back(&mut adopter, &near, &far);
}

#[test]
fn megabytes_in_every_queue_fit_small_buffers_without_blocking() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    force_buffers(&near, 8 * MB);
    force_buffers(&far, 8 * MB);
    option::set(&near, SOL_TCP, libc::TCP_WINDOW_CLAMP, 8 * MB as i32).unwrap();
    send(&far, 0..4 * MB);
    wait_until("it all arrives", || unread(&near) == 4 * MB);
    let mut adoption = adopter.adopt(&near);
    assert_eq!(adoption.write(&pattern(0..5 * MB)), 5 * MB);
    adoption.stream.publish_sent(adoption.engine.snd_una() + MB as u32);
    force_buffers(&near, 16 * KB);
    option::set(&near, SOL_TCP, libc::TCP_NOTSENT_LOWAT, 1000).unwrap();
    network.far(|| filter("input", "meta l4proto tcp drop"));

    adopter.hand_back(adoption);

    assert_eq!((unread(&near), unacknowledged(&near)), (4 * MB, 5 * MB));
    assert_eq!(option::get(&near, SOL_SOCKET, libc::SO_SNDBUF), Ok(32 * KB as i32));
    assert_eq!(option::get(&near, SOL_SOCKET, libc::SO_RCVBUF), Ok(32 * KB as i32));
    assert_eq!(option::get(&near, SOL_TCP, libc::TCP_NOTSENT_LOWAT), Ok(1000));
    let mut writable = [PollFd::new(&near, PollFlags::OUT)];
    assert_eq!(poll(&mut writable, Some(&Timespec::default())), Ok(0));
    network.far(|| shell("nft flush ruleset"));
    expect(&near, 0..4 * MB);
    expect(&far, 0..5 * MB);
    converse(&near, &far);
}

#[test]
fn a_frozen_socket_fails_loudly_and_sends_no_keepalive() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, _far) = network.accepted(Family::V4);
    option::set(&near, SOL_SOCKET, libc::SO_KEEPALIVE, 1).unwrap();
    let adoption = adopter.adopt(&near);
    assert_eq!((&near).write(b"x").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!((&near).read(&mut [0]).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(option::get(&near, SOL_SOCKET, libc::SO_KEEPALIVE), Ok(0));
    assert!(
        adopter.handover.read_options(adoption.fd, &adoption.stream).unwrap().keepalive.is_some()
    );
    assert_eq!(adoption.stream.max_segment(), 1448);
}

#[test]
fn options_changed_during_the_adoption_reach_the_socket() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, _far) = network.accepted(Family::V4);
    let options = [
        (SOL_TCP, libc::TCP_NODELAY),
        (SOL_TCP, libc::TCP_CORK),
        (SOL_SOCKET, libc::SO_KEEPALIVE),
        (SOL_SOCKET, libc::SO_REUSEADDR),
    ];
    for on in [true, false] {
        let mut adoption = adopter.adopt(&near);
        for (level, name) in options {
            adoption.stream.set_bool_option(BoolOption::of(level, name).unwrap(), on);
        }
        adopter.hand_back(adoption);
        assert_eq!(
            options.map(|(level, name)| option::get(&near, level, name)),
            [Ok(on.into()); 4]
        );
    }
}

#[test]
fn the_kernel_knows_the_round_trip_time_again() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for family in Family::ALL {
        let (near, _far) = network.accepted(family);
        let adoption = adopter.adopt(&near);
        adopter.hand_back(adoption);
        assert!(tcp_info(&near).tcpi_rtt >= 1000, "{family:?}");
        assert_eq!(unacknowledged(&near), 0);
    }
}

#[test]
fn an_ack_that_the_engine_owed_is_sent() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    let mut adoption = adopter.adopt(&near);
    network.far(|| filter("input", "meta l4proto tcp drop"));
    send(&far, 0..100);
    adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 100);
    // A retransmission by the peer would also produce the ACK, and hide the fault.
    network.far(|| shell("nft 'flush ruleset; table inet t { chain c { type filter hook output priority 0; meta l4proto tcp drop; }; }'"));
    adopter.hand_back(adoption);
    wait_until("the peer has its ACK", || unacknowledged(&far) == 0);
}

#[test]
fn bytes_held_out_of_order_reach_the_kernel() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V6);
    let mut adoption = adopter.adopt(&near);
    let start = adoption.engine.rcv_nxt();
    adoption.stream.reserve_receive(40_100).unwrap();
    adoption.stream.receive_ring_mut().write(start + 100, &pattern(100..40_100));
    network.far(|| filter("input", "meta l4proto tcp drop"));
    let held = shunt_tcp::SeqRange { start: start + 100, end: start + 40_100 };
    assert_eq!(adopter.handover.replay_held(&adoption.stream, held), Err(Errno::INVAL));

    adopter.handover.restore(adoption.fd, &mut adoption.stream).unwrap();
    adopter.handover.replay_held(&adoption.stream, held).unwrap();
    adopter.finish(adoption);

    assert_eq!(unread(&near), 0);
    send(&far, 0..100);
    expect(&near, 0..40_100);
}

#[test]
fn frames_left_in_the_device_are_replayed_whatever_their_checksum() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for family in Family::ALL {
        let (near, far) = network.accepted(family);
        let mut adoption = adopter.adopt(&near);
        send(&far, 0..1000);
        let mut packet = Vec::new();
        wait_until("a frame comes", || {
            adopter.device.receive().map(|frame| packet = frame.bytes[14..].to_vec()).is_some()
        });
        adopter.handover.restore(adoption.fd, &mut adoption.stream).unwrap();
        for len in 0..packet.len() {
            let cut = adopter.handover.replay(adoption.fd, &adoption.stream, &packet[..len]);
            assert_eq!(cut, Err(Errno::INVAL));
        }
        adopter.handover.replay(adoption.fd, &adoption.stream, &packet).unwrap();
        // The flow is still steered, so no retransmission can bring them.
        wait_until("the replayed bytes arrive", || unread(&near) == 1000);
        adopter.finish(adoption);
        expect(&near, 0..1000);
    }
}

/// Lets segments reach the frozen socket, as if they had been inside the kernel at the freeze.
pub(crate) fn let_late_segments_in(
    adopter: &mut Adopter,
    adoption: &Adoption<'_>,
    arrive: impl FnOnce(),
) {
    option::set(adoption.fd, SOL_SOCKET, libc::SO_DETACH_FILTER, 0).unwrap();
    adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();
    arrive();
    adopter
        .device
        .steer(&flow(&adoption.socket_info), shunt_device::Delivery::Exclusive, 1)
        .unwrap();
}

#[test]
fn late_segments_are_collected_when_asked_and_at_hand_back() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    send(&far, 0..500);
    wait_until("the first bytes arrive", || unread(&near) == 500);
    let mut adoption = adopter.adopt(&near);
    assert_pattern(&adoption.read(200), 0);
    assert_eq!(collect_late_segment(adoption.fd, &mut adoption.stream), Ok(LateSegment::default()));
    let_late_segments_in(&mut adopter, &adoption, || {
        send(&far, 500..5000);
        wait_until("the kernel acknowledges", || unacknowledged(&far) == 0);
    });
    let found = collect_late_segment(adoption.fd, &mut adoption.stream);
    assert_eq!(found, Ok(LateSegment { len: 4500, ended: false }));
    assert_eq!(collect_late_segment(adoption.fd, &mut adoption.stream), Ok(LateSegment::default()));
    adopter.hand_back(adoption);

    let adoption = adopter.adopt(&near);
    let_late_segments_in(&mut adopter, &adoption, || {
        send(&far, 5000..6000);
        far.shutdown(std::net::Shutdown::Write).unwrap();
        wait_until("the kernel acknowledges", || unacknowledged(&far) == 0);
    });
    adopter.hand_back(adoption);
    expect(&near, 200..6000);
    assert_eq!((&near).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stateful_firewall_lets_the_connection_carry_on() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let rules = "policy drop; ct state invalid counter drop; ct state established accept; \
                 tcp flags syn accept; meta l4proto icmpv6 accept";
    filter("input", rules);
    filter("output", rules);
    for (family, origin) in [(Family::V4, Origin::Accepted), (Family::V6, Origin::Connected)] {
        let accepted = origin == Origin::Accepted;
        let (near, far) =
            if accepted { network.accepted(family) } else { network.connected(family) };
        adopter.origin = origin;
        let mut adoption = adopter.adopt(&near);
        // Far beyond the windows that connection tracking last saw.
        std::thread::scope(|scope| {
            scope.spawn(|| (expect(&far, 0..2 * MB), send(&far, 0..2 * MB)));
            let (bytes, mut written, mut read) = (pattern(0..2 * MB), 0, 0);
            adopter.turn_until(&mut adoption, |adoption| {
                written += adoption.write(&bytes[written..]);
                read += adoption.read(MB).len();
                read == 2 * MB
            });
        });
        adopter.hand_back(adoption);
        converse(&near, &far);
    }
    assert_eq!(shell("nft list ruleset").matches("counter packets 0 ").count(), 2);
}

#[test]
fn ipv4_is_handed_back_while_its_link_is_down() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::Mapped);
    let mut adoption = adopter.adopt(&near);
    adoption.write(&pattern(0..20_000));
    shell("ip link set wire down");
    adopter.hand_back(adoption);
    shell("ip link set wire up");
    expect(&far, 0..20_000);
    converse(&near, &far);
    assert_eq!(tcp_info(&near).tcpi_snd_mss, 1448);
}
