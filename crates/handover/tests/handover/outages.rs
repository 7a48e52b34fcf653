//! Hand-backs while the host's routes, addresses, links, firewall or sandbox stand in the way.

use std::io::ErrorKind;
use std::net::{IpAddr, Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketType};
use shunt_device::{Commands, Device};
use shunt_handover::{Injector, Origin, Outlook, Persistence};
use shunt_netns::{shell, wait_until};
use smoltcp::wire::TcpPacket;

use crate::adopter::{Adopter, flow};
use crate::endings::next_read;
use crate::faults::forbidding;
use crate::network::{Family, Network, filter, tcp_info};
use crate::traffic::{converse, expect, pattern, send};
use crate::watcher::{spawn, try_spawn};

const ALL_DOWN: &str = "ip link set lo down; ip link set wire down";
const ALL_UP: &str = "ip link set lo up; ip link set wire up";
const DENY: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

/// Hands back a connection of each family and origin between two commands.
fn survives(begin: &str, end: &str) {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let mut pairs = Vec::new();
    for family in Family::ALL {
        pairs.push((Origin::Accepted, network.accepted(family)));
        pairs.push((Origin::Connected, network.connected(family)));
    }
    let names =
        || pairs.iter().map(|(_, (near, _))| near.local_addr().unwrap()).collect::<Vec<_>>();
    let (before, mut adoptions) = (names(), Vec::new());
    for (origin, (near, far)) in &pairs {
        adopter.origin = *origin;
        let mut adoption = adopter.adopt(near);
        send(far, 0..700);
        adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 700);
        adoption.write(&pattern(0..9000));
        adoptions.push(adoption);
    }

    shell(begin);
    adoptions.into_iter().for_each(|adoption| adopter.hand_back(adoption));
    shell(end);

    assert_eq!(names(), before);
    for (_, (near, far)) in &pairs {
        expect(near, 0..700);
        expect(far, 0..9000);
        converse(near, far);
    }
}

fn routes(verb: &str, kind: &str) -> String {
    format!("ip route {verb} {kind} 10.9.0.2; ip route {verb} {kind} fd09::2")
}

fn addresses(verb: &str) -> String {
    let flag = if verb == "del" { "" } else { "nodad" };
    format!(
        "ip address {verb} 10.9.0.1/24 dev wire
        for a in fd09::1 fe80::1; do ip address {verb} $a/64 dev wire {flag}; done"
    )
}

fn bound_to_a_port_alone(network: &Network) -> [(TcpStream, TcpStream); 2] {
    [
        (AddressFamily::INET, "0.0.0.0:7001", "10.9.0.2:7000"),
        (AddressFamily::INET6, "[::]:7002", "[fd09::2]:7000"),
    ]
    .map(|(family, local, remote)| {
        let [local, remote] = [local, remote].map(|it| it.parse::<std::net::SocketAddr>().unwrap());
        let listener = network.far(|| std::net::TcpListener::bind(remote).unwrap());
        let near = net::socket(family, SocketType::STREAM, None).unwrap();
        net::bind(&near, &local).and_then(|()| net::connect(&near, &remote)).unwrap();
        (TcpStream::from(near), listener.accept().unwrap().0)
    })
}

#[test]
fn a_route_that_refuses() {
    for kind in ["blackhole", "unreachable", "prohibit"] {
        survives(&routes("add", kind), &routes("del", kind));
    }
}

#[test]
fn an_address_that_is_away() {
    survives(&addresses("del"), &addresses("add"));
}

#[test]
fn a_link_that_is_down() {
    survives("ip link set wire down", &format!("ip link set wire up; {}", addresses("replace")));
}

#[test]
fn no_address_no_route_and_no_loopback() {
    survives(&format!("ip link set lo down; {}", addresses("del")), &addresses("add"));
}

#[test]
fn another_address_that_the_routes_now_prefer() {
    let prefer = "ip address add 10.8.0.1/32 dev wire; ip route add 10.9.0.2 dev wire src 10.8.0.1
        ip address add fd08::1/128 dev wire nodad; ip route add fd09::2 dev wire src fd08::1";
    survives(prefer, "true");

    // `bind` cannot give an address to a socket that the program bound to a port alone.
    let (network, mut adopter) = (Network::new(), Adopter::new());
    adopter.origin = Origin::Connected;
    let pairs = bound_to_a_port_alone(&network);
    let adoptions = pairs.each_ref().map(|(near, _)| adopter.adopt(near));
    shell(prefer);
    adoptions.into_iter().for_each(|adoption| adopter.hand_back(adoption));
    pairs.iter().for_each(|(near, far)| converse(near, far));
}

#[test]
fn a_firewall_that_refuses_replayed_segments() {
    for (hook, verdict) in
        [("input", "reject with tcp reset"), ("output", "reject"), ("input", "drop")]
    {
        let side = &hook[..1];
        let rule = format!("{side}if lo meta l4proto tcp {verdict}");
        let chain = format!("chain c {{ type filter hook {hook} priority 0; {rule}; }}");
        survives(&format!("nft 'table inet t {{ {chain}; }}'"), "true");
    }
}

#[test]
fn an_ending_that_cannot_be_replayed_still_reaches_the_program() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    filter("input", "iif lo drop");
    for (is_reset, ending) in [(false, Ok(0)), (true, Err(ErrorKind::ConnectionReset))] {
        let (near, _far) = network.accepted(Family::V4);
        let mut adoption = adopter.adopt(&near);
        // The peer has sent neither, so no retransmission can make up for the replay.
        if is_reset {
            adoption.stream.note_reset()
        } else {
            adoption.stream.note_fin()
        }
        adopter.hand_back(adoption);
        assert_eq!(next_read(&near), ending);
    }
}

#[test]
fn segments_are_replayed_to_the_socket_and_not_to_the_new_holder_of_its_address() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, _far) = network.accepted(Family::V4);
    let adoption = adopter.adopt(&near);
    shell("ip address add 10.9.0.3/16 dev wire; ip address del 10.9.0.1/24 dev wire");
    filter("output", "oif wire ip saddr 10.9.0.2 counter");
    adopter.hand_back(adoption);
    assert!(shell("nft list ruleset").contains("counter packets 0 "));
    assert_ne!(tcp_info(&near).tcpi_rtt, 0, "the synthetic ACK has not reached the socket");
}

#[test]
fn with_every_interface_down_the_socket_stays_frozen_until_one_returns() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V6);
    shell("sysctl -qw net.ipv6.conf.wire.keep_addr_on_down=1 net.ipv6.conf.wire.accept_dad=0");
    let mut adoption = adopter.adopt(&near);
    adoption.write(&pattern(0..900));
    shell(ALL_DOWN);

    let failure = adopter.handover.restore(adoption.fd, &mut adoption.stream).unwrap_err();

    assert!(!failure.is_final(), "{failure}");
    assert_eq!(near.peer_addr().unwrap(), far.local_addr().unwrap());
    shell(ALL_UP);
    adopter.hand_back(adoption);
    expect(&far, 0..900);
    converse(&near, &far);
}

#[test]
fn the_watcher_keeps_trying_after_a_close_and_after_a_death() {
    for program_dies in [false, true] {
        let (network, mut adopter) = (Network::new(), Adopter::new());
        adopter.watcher = Some(spawn(&adopter.shared_arena, None));
        let (near, far) = network.accepted(Family::V4);
        let mut adoption = adopter.adopt(&near);
        adoption.write(&pattern(0..9000));
        shell(&format!("{ALL_DOWN}; ip address flush dev wire"));
        adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();
        if program_dies {
            adopter.watcher = None;
        } else {
            let watcher = adopter.watcher.as_mut().unwrap();
            watcher
                .take(&mut adoption.stream, adoption.fd, Outlook::Closes, Persistence::KeepTrying)
                .unwrap();
        }
        let _stream = adoption.stream;
        drop(near);
        std::thread::sleep(Duration::from_millis(100));

        shell(&format!("ip address add 10.9.0.1/24 dev wire; {ALL_UP}"));

        expect(&far, 0..9000);
        assert_eq!(next_read(&far), Ok(0));
    }
}

#[test]
fn a_socket_that_cannot_be_connected_without_its_address_resets_nobody() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    (adopter.watcher, adopter.origin) =
        (Some(spawn(&adopter.shared_arena, None)), Origin::Connected);
    for (near, far) in bound_to_a_port_alone(&network) {
        let mut adoption = adopter.adopt(&near);
        adoption.write(&pattern(0..9000));
        shell(&addresses("del"));
        adopter.device.unsteer(&flow(&adoption.socket_info)).unwrap();
        let (watcher, fd) = (adopter.watcher.as_mut().unwrap(), adoption.fd);
        watcher.take(&mut adoption.stream, fd, Outlook::Closes, Persistence::KeepTrying).unwrap();
        let _stream = adoption.stream;
        drop(near);
        wait_until("resets are withheld", || shell("nft list tables").contains("shunt-"));

        shell(&addresses("add"));
        far.shutdown(Shutdown::Write).unwrap();

        expect(&far, 0..9000);
        assert_eq!(next_read(&far), Ok(0));
        assert_eq!(shell("nft list tables"), "");
    }
}

#[test]
fn the_watcher_does_what_a_later_sandbox_forbids() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let mut watcher = spawn(&adopter.shared_arena, None);
    for call in [libc::SYS_bind, libc::SYS_connect, libc::SYS_sendto] {
        let (near, far) = network.accepted(Family::V6);
        let mut adoption = adopter.adopt(&near);
        send(&far, 0..700);
        far.shutdown(Shutdown::Write).unwrap();
        adopter.turn_until(&mut adoption, |adoption| adoption.ending.is_some());
        adoption.write(&pattern(0..9000));

        let (handover, stream) = (&mut adopter.handover, &mut adoption.stream);
        forbidding(call, DENY, || {
            let failure = handover.restore(near.as_fd(), stream).unwrap_err();
            assert!(failure.is_forbidden(), "{failure}");
            watcher.take(stream, near.as_fd(), Outlook::GoesOn, Persistence::TryOnce).unwrap();
        });
        adopter.finish(adoption);

        expect(&near, 0..700);
        assert_eq!(next_read(&near), Ok(0));
        expect(&far, 0..9000);
    }
}

#[test]
fn a_watcher_that_is_in_the_sandbox_too_says_so_beforehand() {
    let (network, adopter) = (Network::new(), Adopter::new());
    let ((near, far), shared_arena) = (network.accepted(Family::V4), &adopter.shared_arena);
    for (call, allowed) in [(libc::SYS_listen, true), (libc::SYS_connect, false)] {
        let mut watcher = forbidding(call, DENY, || spawn(shared_arena, None));
        for origin in [Origin::Accepted, Origin::Connected] {
            assert_eq!(watcher.check_can_hand_back(near.as_fd(), origin).is_ok(), allowed);
        }
    }
    let kill = libc::SECCOMP_RET_KILL_PROCESS;
    assert!(forbidding(libc::SYS_connect, kill, || try_spawn(shared_arena, None)).is_err());
    converse(&near, &far);
}

/// Takes the peer's next packet from the device, with its checksum completed.
fn intercept(adopter: &mut Adopter, from: IpAddr, to: IpAddr) -> Vec<u8> {
    let mut packet = Vec::new();
    wait_until("the peer's segment arrives", || {
        packet = adopter.device.receive().map_or(vec![], |it| it.bytes[14..].to_vec());
        !packet.is_empty()
    });
    let header_len = if from.is_ipv4() { 20 } else { 40 };
    TcpPacket::new_unchecked(&mut packet[header_len..]).fill_checksum(&from.into(), &to.into());
    packet
}

#[test]
fn segments_that_come_by_another_interface_cause_no_reset() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let injector = Injector::open().unwrap();
    for family in [Family::V4, Family::V6, Family::Mapped].repeat(10) {
        let (near, far) = network.accepted(family);
        let [from, to] = [&far, &near].map(|it| it.local_addr().unwrap().ip().to_canonical());
        let adoption = adopter.adopt(&near);
        send(&far, 0..100);
        let packet = intercept(&mut adopter, from, to);
        let stray = || injector.transmit((to, 0).into(), &packet).unwrap();

        stray();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..2000).for_each(|_| stray()));
            adopter.hand_back(adoption);
        });

        expect(&near, 0..100);
        converse(&near, &far);
    }
    assert_eq!(shell("nft list tables"), "");
}
