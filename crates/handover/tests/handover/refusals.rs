//! What inspection reports, and what it turns down.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, ipproto, socket};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use shunt_handover::{Handover, Origin, Refusal, SharedArena, freeze};
use shunt_netns::{shell, wait_until};
use shunt_sys::option;
use shunt_tcp::{Algorithm, Keepalive};

use crate::adopter::Adopter;
use crate::network::{Family, Network, filter, unacknowledged};
use crate::traffic::{converse, expect, send};

fn refusal(socket: &impl AsFd) -> Refusal {
    Handover::open().unwrap().inspect(socket.as_fd()).unwrap_err()
}

#[test]
fn facts_follow_the_options() {
    let network = Network::new();
    for (family, level, hops, class) in [
        (Family::Mapped, SOL_IP, libc::IP_TTL, libc::IP_TOS),
        (Family::V6, SOL_IPV6, libc::IPV6_UNICAST_HOPS, libc::IPV6_TCLASS),
    ] {
        let (near, far) = network.accepted(family);
        let mut handover = Handover::open().unwrap();
        network.sysctl("ip_default_ttl", "33");
        assert_eq!(handover.inspect(near.as_fd()).unwrap().has_default_ttl, family != Family::V6);
        for (level, name, value) in [
            (level, hops, 9),
            (level, class, 0x28),
            (SOL_SOCKET, libc::SO_MARK, 5),
            (SOL_SOCKET, libc::SO_PRIORITY, 3),
            (SOL_SOCKET, libc::SO_KEEPALIVE, 1),
            (SOL_SOCKET, libc::SO_SNDBUF, 30_000),
            (SOL_SOCKET, libc::SO_RCVLOWAT, 17),
            (SOL_SOCKET, libc::SO_MAX_PACING_RATE, 1_000_000),
            (SOL_TCP, libc::TCP_KEEPIDLE, 300),
            (SOL_TCP, libc::TCP_KEEPINTVL, 100),
            (SOL_TCP, libc::TCP_KEEPCNT, 3),
            (SOL_TCP, libc::TCP_USER_TIMEOUT, 2500),
            (SOL_TCP, libc::TCP_NODELAY, 1),
        ] {
            option::set(&near, level, name, value).unwrap();
        }
        option::set_bytes(&near, SOL_TCP, libc::TCP_CONGESTION, b"reno").unwrap();

        let socket_info = handover.inspect(near.as_fd()).unwrap();
        assert!(!socket_info.has_default_ttl);
        assert_eq!(
            (socket_info.local, socket_info.remote),
            (far.peer_addr().unwrap(), far.local_addr().unwrap())
        );
        assert_eq!(
            (
                socket_info.hop_limit,
                socket_info.traffic_class,
                socket_info.mark,
                socket_info.priority
            ),
            (9, 0x28, 5, 3)
        );
        assert_eq!((socket_info.path_mtu, socket_info.max_pacing_rate), (1500, Some(1_000_000)));
        assert_eq!(
            (socket_info.flow_label != 0, !socket_info.dont_fragment),
            (family == Family::V6, family == Family::V6)
        );
        let options = socket_info.options;
        let keepalive = Keepalive { idle: 300_000_000, interval: 100_000_000, probes: 3 };
        assert_eq!((options.keepalive, options.user_timeout), (Some(keepalive), Some(2_500_000)));
        assert_eq!(
            (options.nodelay, options.cork, options.congestion),
            (true, false, Algorithm::Reno)
        );
        assert_eq!((options.send_buffer.size, options.receive_lowat), (60_000, 17));
        assert!(options.send_buffer.locked && !options.receive_buffer.locked);
    }
}

#[test]
fn each_unsupported_feature_is_named() {
    let network = Network::new();
    let on = &1_i32.to_ne_bytes()[..];
    let mut md5 = [0; 216];
    md5[..8].copy_from_slice(&[libc::AF_INET as u8, 0, 0, 0, 10, 9, 0, 2]);
    md5[130] = 4;
    let transmit_stamps = libc::SOF_TIMESTAMPING_TX_SOFTWARE.to_ne_bytes();
    for (family, level, name, value, feature) in [
        (Family::V4, SOL_TCP, libc::TCP_REPAIR, on, "TCP_REPAIR"),
        (Family::V4, SOL_TCP, libc::TCP_MD5SIG, &md5, "TCP-MD5"),
        (Family::V4, SOL_SOCKET, libc::SO_ZEROCOPY, on, "SO_ZEROCOPY"),
        (Family::V4, SOL_SOCKET, libc::SO_TIMESTAMPING_NEW, &transmit_stamps, "TIMESTAMPING_NEW"),
        (Family::V4, SOL_SOCKET, libc::SO_TIMESTAMPNS_NEW, on, "TIMESTAMPNS_NEW"),
        (Family::Mapped, SOL_IP, libc::IP_MINTTL, on, "IP_MINTTL"),
        (Family::Mapped, SOL_IP, libc::IP_OPTIONS, &[1, 1, 1, 0], "IP_OPTIONS"),
        (Family::V6, SOL_IPV6, libc::IPV6_TRANSPARENT, on, "IP_TRANSPARENT"),
        (Family::V6, SOL_IPV6, libc::IPV6_MINHOPCOUNT, on, "IPV6_MINHOPCOUNT"),
        (Family::V6, SOL_IPV6, libc::IPV6_DSTOPTS, &[0, 0, 1, 4, 0, 0, 0, 0], "extension headers"),
    ] {
        let (near, _far) = network.accepted(family);
        option::set_bytes(&near, level, name, value).unwrap();
        let reason = refusal(&near);
        assert!(
            reason.to_string().contains(feature) && !reason.is_temporary(),
            "{feature}: {reason}"
        );
    }

    let (near, _far) = network.accepted(Family::V4);
    let accept_all = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: u32::MAX };
    option::attach_filter(&near, &[accept_all]).unwrap();
    assert_eq!(refusal(&near), Refusal::Filter);
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::fcntl(near.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC) }, 0);
    assert_eq!(refusal(&near), Refusal::Uses("O_ASYNC"));
}

#[test]
fn only_an_idle_established_tcp_socket_of_this_namespace_qualifies() {
    let network = Network::new();
    assert_eq!(refusal(&TcpListener::bind("10.9.0.1:0").unwrap()), Refusal::NotEstablished);
    assert!(matches!(refusal(&UdpSocket::bind("10.9.0.1:0").unwrap()), Refusal::Uses(_)));
    assert!(matches!(refusal(&std::io::pipe().unwrap().0), Refusal::System(_)));
    let (near, far) = network.accepted(Family::V4);
    assert_eq!(refusal(&far), Refusal::ForeignNamespace);
    network.far(|| filter("input", "meta l4proto tcp drop"));
    send(&near, 0..1);
    assert_eq!(refusal(&near), Refusal::SendQueueBusy);
}

#[test]
fn a_translated_connection_is_refused() {
    let network = Network::new();
    shell(
        "nft 'table ip nat { chain out { type nat hook postrouting priority 100; meta l4proto tcp snat to 10.9.0.1:999; }; }'",
    );
    assert_eq!(refusal(&network.connected(Family::V4).0), Refusal::Translated);
}

#[test]
fn missing_capabilities_are_named() {
    let network = Network::new();
    let (near, _far) = network.accepted_on(Family::V4, 80);
    let mut handover = Handover::open().unwrap();
    for (capability, name) in [
        (CapabilitySet::NET_BIND_SERVICE, "CAP_NET_BIND_SERVICE"),
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
    ] {
        let mut sets = capabilities(None).unwrap();
        sets.effective -= capability;
        set_capabilities(None, sets).unwrap();
        assert_eq!(handover.inspect(near.as_fd()), Err(Refusal::Lacks(name)));
    }
}

#[test]
fn urgent_data_is_refused_until_the_program_has_read_past_it() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    send(&far, 0..100);
    rustix::net::send(&far, b"!", SendFlags::OOB).unwrap();
    send(&far, 100..200);
    wait_until("it all arrives", || unacknowledged(&far) == 0);
    let mut refused = || adopter.try_adopt(&near).err() == Some(Refusal::UrgentData);

    assert!(refused());
    option::set(&near, SOL_SOCKET, libc::SO_OOBINLINE, 1).unwrap();
    assert!(refused());
    option::set(&near, SOL_SOCKET, libc::SO_OOBINLINE, 0).unwrap();
    rustix::net::recv(&near, &mut [0; 1], RecvFlags::OOB).unwrap();
    assert!(refused());
    expect(&near, 0..100);
    assert!(refused());
    expect(&near, 100..200);
    assert!(!refused());
}

#[test]
fn a_failed_freeze_leaves_the_socket_as_it_was() {
    let network = Network::new();
    let (near, far): (TcpStream, _) = network.accepted(Family::V4);
    option::set(&near, SOL_SOCKET, libc::SO_KEEPALIVE, 1).unwrap();
    send(&far, 0..3000);
    wait_until("it all arrives", || unacknowledged(&far) == 0);
    let socket_info = Handover::open().unwrap().inspect(near.as_fd()).unwrap();
    network.far(|| filter("input", "meta l4proto tcp drop"));
    send(&near, 0..10);

    let mut stream = SharedArena::new().unwrap().stream().unwrap();
    let frozen = freeze(near.as_fd(), &socket_info, Origin::Accepted, &mut stream, 0);

    assert_eq!(frozen, Err(Refusal::SendQueueBusy));
    assert_eq!(option::get(&near, SOL_SOCKET, libc::SO_KEEPALIVE), Ok(1));
    assert_eq!(option::get(&near, SOL_SOCKET, libc::SO_REUSEADDR), Ok(1));
    network.far(|| shell("nft flush ruleset"));
    expect(&near, 0..3000);
    expect(&far, 0..10);
    converse(&near, &far);
}

/// An older kernel rejects each of these, and then there is nothing to refuse.
#[test]
fn newer_features_are_refused_wherever_the_kernel_has_them() {
    let network = Network::new();
    let outcome = |socket: &dyn AsFd| Handover::open().unwrap().inspect(socket.as_fd()).err();

    let (near, _far) = network.accepted(Family::V4);
    let has_offset = option::set(&near, SOL_SOCKET, libc::SO_PEEK_OFF, 0).is_ok();
    assert_eq!(outcome(&near), has_offset.then_some(Refusal::Uses("SO_PEEK_OFF")));

    let multipath = socket(AddressFamily::INET, SocketType::STREAM, Some(ipproto::MPTCP));
    assert!(multipath.iter().all(|socket| refusal(socket) == Refusal::Uses("Multipath TCP")));

    let ask_for_accuracy = || std::fs::write("/proc/sys/net/ipv4/tcp_ecn", "3").is_ok();
    let is_accurate = ask_for_accuracy() && network.far(ask_for_accuracy);
    let (near, _far) = network.accepted(Family::V4);
    assert_eq!(outcome(&near), is_accurate.then_some(Refusal::Uses("accurate ECN")));
}
