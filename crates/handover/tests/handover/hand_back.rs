//! One adoption and one hand-back.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_device::Device;
use shunt_handover::{LateSegment, Origin, Switch, collect_late_segment};
use shunt_sys::{Errno, option};

use crate::borrower::{Borrower, Loan, flow};
use crate::network::{Family, Network, filter, output, shell, tcp_info, unacknowledged};
use crate::network::{unread, wait_until};
use crate::traffic::{KB, MB, assert_pattern, converse, expect, pattern, send};

fn force_buffers(socket: &TcpStream, size: usize) {
    for name in [libc::SO_SNDBUFFORCE, libc::SO_RCVBUFFORCE] {
        option::set(socket, SOL_SOCKET, name, size as i32).unwrap();
    }
}

/// Leaves bytes in every queue: unread from before and during the loan, unacknowledged and unsent.
fn borrow_and_return(borrower: &mut Borrower, near: &TcpStream, far: &TcpStream) {
    let addresses = || (near.local_addr().unwrap(), near.peer_addr().unwrap());
    let before = addresses();
    send(far, 0..3000);
    wait_until("the first bytes arrive", || unread(near) == 3000);
    let mut loan = borrower.adopt(near);
    send(far, 3000..9000);
    borrower.turn_until(&mut loan, |loan| loan.engine.readable() == 9000);
    assert_pattern(&loan.read(1000), 0);
    assert_eq!(loan.write(&pattern(0..40_000)), 40_000);
    borrower.turn(&mut loan);
    assert!(loan.engine.snd_una() < loan.engine.snd_nxt());
    assert!(loan.engine.snd_nxt() < loan.engine.write_end());

    borrower.hand_back(loan);

    assert_eq!(addresses(), before);
    assert!(near.take_error().unwrap().is_none());
    expect(near, 1000..9000);
    expect(far, 0..40_000);
    converse(near, far);
}

#[test]
fn every_family_and_origin_survives() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    for family in Family::ALL {
        for (near, far) in [network.accepted(family), network.connected(family)] {
            borrow_and_return(&mut borrower, &near, &far);
        }
    }
}

#[test]
fn a_low_port_and_a_bound_device_survive() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    for (family, port) in [(Family::V4, 80), (Family::V6, 81)] {
        let (near, far) = network.accepted_on(family, port);
        option::set_bytes(&near, SOL_SOCKET, libc::SO_BINDTODEVICE, b"wire").unwrap();
        borrow_and_return(&mut borrower, &near, &far);
    }
}

#[test]
fn a_connection_without_options_survives() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    network.far(|| {
        shell("cd /proc/sys/net/ipv4; echo 0 | tee tcp_timestamps tcp_sack tcp_window_scaling")
    });
    let (near, far) = network.connected(Family::V4);
    borrow_and_return(&mut borrower, &near, &far);
    assert_eq!(tcp_info(&near).tcpi_snd_rcv_wscale, 0);
}

#[test]
fn it_works_without_a_loopback_interface() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    shell("ip link set lo down");
    let (near, far) = network.accepted(Family::V4);
    borrow_and_return(&mut borrower, &near, &far);
}

#[test]
fn megabytes_in_every_queue_fit_small_buffers_without_blocking() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, far) = network.accepted(Family::V4);
    force_buffers(&near, 8 * MB);
    force_buffers(&far, 8 * MB);
    option::set(&near, SOL_TCP, libc::TCP_WINDOW_CLAMP, 8 * MB as i32).unwrap();
    send(&far, 0..4 * MB);
    wait_until("it all arrives", || unread(&near) == 4 * MB);
    let mut loan = borrower.adopt(&near);
    assert_eq!(loan.write(&pattern(0..5 * MB)), 5 * MB);
    loan.stream.publish_sent(loan.engine.snd_una() + MB as u32);
    force_buffers(&near, 16 * KB);
    option::set(&near, SOL_TCP, libc::TCP_NOTSENT_LOWAT, 1000).unwrap();
    network.far(|| filter("input", "meta l4proto tcp drop"));

    borrower.hand_back(loan);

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
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, _far) = network.accepted(Family::V4);
    option::set(&near, SOL_SOCKET, libc::SO_KEEPALIVE, 1).unwrap();
    let loan = borrower.adopt(&near);
    assert_eq!((&near).write(b"x").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!((&near).read(&mut [0]).unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(option::get(&near, SOL_SOCKET, libc::SO_KEEPALIVE), Ok(0));
    assert!(borrower.handover.read_options(loan.fd, &loan.stream).unwrap().keepalive.is_some());
    assert_eq!(loan.stream.max_segment(), 1448);
}

#[test]
fn switches_changed_during_the_loan_reach_the_socket() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, _far) = network.accepted(Family::V4);
    let options = [
        (SOL_TCP, libc::TCP_NODELAY),
        (SOL_TCP, libc::TCP_CORK),
        (SOL_SOCKET, libc::SO_KEEPALIVE),
        (SOL_SOCKET, libc::SO_REUSEADDR),
    ];
    for on in [true, false] {
        let mut loan = borrower.adopt(&near);
        for (level, name) in options {
            loan.stream.set_switch(Switch::of(level, name).unwrap(), on);
        }
        borrower.hand_back(loan);
        assert_eq!(
            options.map(|(level, name)| option::get(&near, level, name)),
            [Ok(on.into()); 4]
        );
    }
}

#[test]
fn the_kernel_knows_the_round_trip_time_again() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    for family in Family::ALL {
        let (near, _far) = network.accepted(family);
        let loan = borrower.adopt(&near);
        borrower.hand_back(loan);
        assert!(tcp_info(&near).tcpi_rtt >= 1000, "{family:?}");
        assert_eq!(unacknowledged(&near), 0);
    }
}

#[test]
fn an_ack_that_the_engine_owed_is_sent() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, far) = network.accepted(Family::V4);
    let mut loan = borrower.adopt(&near);
    network.far(|| filter("input", "meta l4proto tcp drop"));
    send(&far, 0..100);
    borrower.turn_until(&mut loan, |loan| loan.engine.readable() == 100);
    // A retransmission would draw the ACK too.
    network.far(|| shell("nft 'flush ruleset; table inet t { chain c { type filter hook output priority 0; meta l4proto tcp drop; }; }'"));
    borrower.hand_back(loan);
    wait_until("the peer has its ACK", || unacknowledged(&far) == 0);
}

#[test]
fn bytes_held_out_of_order_reach_the_kernel() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, far) = network.accepted(Family::V6);
    let mut loan = borrower.adopt(&near);
    let start = loan.engine.rcv_nxt();
    loan.stream.reserve_receive(40_100).unwrap();
    loan.stream.receive_ring_mut().write(start + 100, &pattern(100..40_100));
    network.far(|| filter("input", "meta l4proto tcp drop"));
    let held = shunt_tcp::SeqRange { start: start + 100, end: start + 40_100 };
    assert_eq!(borrower.handover.replay_held(&loan.stream, held), Err(Errno::INVAL));

    borrower.handover.restore(loan.fd, &mut loan.stream).unwrap();
    borrower.handover.replay_held(&loan.stream, held).unwrap();
    borrower.finish(loan);

    assert_eq!(unread(&near), 0);
    send(&far, 0..100);
    expect(&near, 0..40_100);
}

#[test]
fn frames_left_in_the_device_are_replayed_whatever_their_checksum() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    for family in Family::ALL {
        let (near, far) = network.accepted(family);
        let mut loan = borrower.adopt(&near);
        send(&far, 0..1000);
        let mut packet = Vec::new();
        wait_until("a frame comes", || {
            borrower.device.receive().map(|frame| packet = frame.bytes[14..].to_vec()).is_some()
        });
        borrower.handover.restore(loan.fd, &mut loan.stream).unwrap();
        for len in 0..packet.len() {
            let cut = borrower.handover.replay(loan.fd, &loan.stream, &packet[..len]);
            assert_eq!(cut, Err(Errno::INVAL));
        }
        borrower.handover.replay(loan.fd, &loan.stream, &packet).unwrap();
        // The flow is still steered, so no retransmission can bring them.
        wait_until("the replayed bytes arrive", || unread(&near) == 1000);
        borrower.finish(loan);
        expect(&near, 0..1000);
    }
}

/// Lets segments reach the frozen socket, as if they had been inside the kernel at the freeze.
pub(crate) fn let_late_segments_in(
    borrower: &mut Borrower,
    loan: &Loan<'_>,
    arrive: impl FnOnce(),
) {
    option::set(loan.fd, SOL_SOCKET, libc::SO_DETACH_FILTER, 0).unwrap();
    borrower.device.unsteer(&flow(&loan.facts)).unwrap();
    arrive();
    borrower.device.steer(&flow(&loan.facts), shunt_device::Delivery::Exclusive, 1).unwrap();
}

#[test]
fn late_segments_are_collected_when_asked_and_at_hand_back() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, far) = network.accepted(Family::V4);
    send(&far, 0..500);
    wait_until("the first bytes arrive", || unread(&near) == 500);
    let mut loan = borrower.adopt(&near);
    assert_pattern(&loan.read(200), 0);
    assert_eq!(collect_late_segment(loan.fd, &mut loan.stream), Ok(LateSegment::default()));
    let_late_segments_in(&mut borrower, &loan, || {
        send(&far, 500..5000);
        wait_until("the kernel acknowledges", || unacknowledged(&far) == 0);
    });
    let found = collect_late_segment(loan.fd, &mut loan.stream);
    assert_eq!(found, Ok(LateSegment { len: 4500, ended: false }));
    assert_eq!(collect_late_segment(loan.fd, &mut loan.stream), Ok(LateSegment::default()));
    borrower.hand_back(loan);

    let loan = borrower.adopt(&near);
    let_late_segments_in(&mut borrower, &loan, || {
        send(&far, 5000..6000);
        far.shutdown(std::net::Shutdown::Write).unwrap();
        wait_until("the kernel acknowledges", || unacknowledged(&far) == 0);
    });
    borrower.hand_back(loan);
    expect(&near, 200..6000);
    assert_eq!((&near).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stateful_firewall_lets_the_connection_carry_on() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let rules = "policy drop; ct state invalid counter drop; ct state established accept; \
                 tcp flags syn accept; meta l4proto icmpv6 accept";
    filter("input", rules);
    filter("output", rules);
    for (family, origin) in [(Family::V4, Origin::Accepted), (Family::V6, Origin::Connected)] {
        let accepted = origin == Origin::Accepted;
        let (near, far) =
            if accepted { network.accepted(family) } else { network.connected(family) };
        borrower.origin = origin;
        let mut loan = borrower.adopt(&near);
        // Far beyond the windows that connection tracking last saw.
        std::thread::scope(|scope| {
            scope.spawn(|| (expect(&far, 0..2 * MB), send(&far, 0..2 * MB)));
            let (bytes, mut written, mut read) = (pattern(0..2 * MB), 0, 0);
            borrower.turn_until(&mut loan, |loan| {
                written += loan.write(&bytes[written..]);
                read += loan.read(MB).len();
                read == 2 * MB
            });
        });
        borrower.hand_back(loan);
        converse(&near, &far);
    }
    assert_eq!(output("nft list ruleset").matches("counter packets 0 ").count(), 2);
}

#[test]
fn ipv4_is_handed_back_while_its_link_is_down() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let (near, far) = network.accepted(Family::Mapped);
    let mut loan = borrower.adopt(&near);
    loan.write(&pattern(0..20_000));
    shell("ip link set wire down");
    borrower.hand_back(loan);
    shell("ip link set wire up");
    expect(&far, 0..20_000);
    converse(&near, &far);
    assert_eq!(tcp_info(&near).tcpi_snd_mss, 1448);
}
