use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use shunt_netlink::{Route, RouteKind, RouteQuery};
use shunt_netns::{shell, wait_until};
use shunt_sys::Errno;

use crate::lab::{self, FAR, WIRE, ip};

fn to(destination: &str) -> RouteQuery {
    RouteQuery::to(ip(destination))
}

#[test]
fn a_host_on_the_link_is_its_own_next_hop() {
    let mut netlink = lab::enter();

    for (destination, source) in
        [("10.0.0.2", "10.0.0.1"), ("fd00::2", "fd00::1"), ("::ffff:10.0.0.2", "10.0.0.1")]
    {
        let expected = Route {
            interface: WIRE,
            source: ip(source),
            next_hop: ip(destination).to_canonical(),
            mtu: 1500,
            hop_limit: 64,
            kind: RouteKind::Unicast,
        };
        assert_eq!(netlink.route(&to(destination)), Ok(expected));
    }
}

#[test]
fn gateways_and_metrics_come_from_the_route() {
    let mut netlink = lab::enter();
    shell(
        "ip route add 10.5.0.0/16 via 10.0.0.9 mtu 1300 hoplimit 7
        ip route add 10.6.0.0/16 via inet6 fd00::9 dev wire mtu 1300 hoplimit 7
        ip route add fd05::/64 via fd00::9 mtu 1300 hoplimit 7",
    );

    for (destination, gateway) in
        [("10.5.0.1", "10.0.0.9"), ("10.6.0.1", "fd00::9"), ("fd05::1", "fd00::9")]
    {
        let route = netlink.route(&to(destination)).unwrap();
        assert_eq!((route.next_hop, route.mtu, route.hop_limit), (ip(gateway), 1300, 7));
    }
}

#[test]
fn defaults_come_from_the_system_and_the_interface() {
    let mut netlink = lab::enter();
    shell(
        "ip link set wire mtu 1400
        cd /proc/sys/net
        echo 33 > ipv4/ip_default_ttl
        echo 44 > ipv6/conf/wire/hop_limit
        echo 1350 > ipv6/conf/wire/mtu",
    );

    let [v4, v6] = ["10.0.0.2", "fd00::2"].map(|host| netlink.route(&to(host)).unwrap());
    assert_eq!((v4.mtu, v4.hop_limit), (1400, 33));
    assert_eq!((v6.mtu, v6.hop_limit), (1350, 44));
}

#[test]
fn a_learnt_path_mtu_is_reported() {
    let mut netlink = lab::enter();
    let _router = lab::far_host(
        "ip link add narrow mtu 1300 up type veth
         ip address add 10.5.0.2/24 dev narrow
         echo 1 > /proc/sys/net/ipv4/ip_forward",
    );
    shell("ip route add 10.5.0.0/24 via 10.0.0.2");
    assert_eq!(netlink.route(&to("10.5.0.1")).unwrap().mtu, 1500);

    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    wait_until("the path MTU is learnt", || {
        socket.send_to(&[0; 1400], "10.5.0.1:9").unwrap();
        netlink.route(&to("10.5.0.1")).unwrap().mtu == 1300
    });
}

#[test]
fn rules_see_every_field_of_the_query() {
    let mut netlink = lab::enter();

    for (family, host, source, gateway) in
        [("-4", "10.0.0.2", "10.0.0.1", "10.0.0.9"), ("-6", "fd00::2", "fd00::1", "fd00::9")]
    {
        shell(&format!("ip {family} route add default via {gateway} table 7"));
        let plain = RouteQuery { source: Some(ip(source)), ..to(host) };
        let cases = [
            ("fwmark 5", RouteQuery { mark: 5, ..plain }),
            ("tos 0x10", RouteQuery { tos: 0x12, ..plain }),
            ("ipproto tcp", RouteQuery { protocol: 6, ..plain }),
            ("sport 1000", RouteQuery { source_port: 1000, ..plain }),
            ("dport 2000", RouteQuery { destination_port: 2000, ..plain }),
            ("uidrange 42-42", RouteQuery { uid: Some(42), ..plain }),
            ("oif wire", RouteQuery { interface: Some(WIRE), ..plain }),
        ];
        for (selector, query) in cases {
            shell(&format!("ip {family} rule add from {source} {selector} table 7"));
            assert_eq!(netlink.route(&query).unwrap().next_hop, ip(gateway), "{selector}");
            assert_eq!(netlink.route(&plain).unwrap().next_hop, ip(host), "{selector}");
        }
    }
}

#[test]
fn a_bound_interface_beats_a_better_route() {
    let mut netlink = lab::enter();
    shell("ip route add 10.0.0.0/24 dev far metric 999; ip route add fd00::/64 dev far metric 999");

    for (host, source) in [("10.0.0.2", "10.0.0.1"), ("fd00::2", "fd00::1")] {
        let query = RouteQuery { source: Some(ip(source)), interface: Some(FAR), ..to(host) };
        let route = netlink.route(&query).unwrap();
        assert_eq!((route.interface, route.source), (FAR, ip(source)));
    }
}

#[test]
fn special_destinations_are_told_apart() {
    let mut netlink = lab::enter();
    shell(
        "ip route add 10.7.0.0/16 encap ip id 1 dst 10.0.0.9 dev wire
        ip route add fd07::/64 encap ip6 id 1 dst fd00::9 dev wire",
    );

    for (destination, kind) in [
        ("10.0.0.1", RouteKind::Local),
        ("127.0.0.1", RouteKind::Local),
        ("fd00::1", RouteKind::Local),
        ("10.0.0.255", RouteKind::Broadcast),
        ("10.7.0.1", RouteKind::Other),
        ("fd07::1", RouteKind::Other),
    ] {
        assert_eq!(netlink.route(&to(destination)).unwrap().kind, kind, "{destination}");
    }
}

#[test]
fn a_group_has_local_members_once_a_socket_joins_it_on_that_interface() {
    let mut netlink = lab::enter();
    let mut kinds = |interface| {
        ["239.1.1.1", "ff15::1"].map(|group| {
            netlink.route(&RouteQuery { interface: Some(interface), ..to(group) }).unwrap().kind
        })
    };
    assert_eq!(kinds(WIRE), [RouteKind::Multicast { local_members: false }; 2]);

    let member = UdpSocket::bind("[::]:0").unwrap();
    member.join_multicast_v4(&Ipv4Addr::new(239, 1, 1, 1), &Ipv4Addr::new(10, 0, 0, 1)).unwrap();
    member.join_multicast_v6(&Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, 1), WIRE).unwrap();

    assert_eq!(kinds(WIRE), [RouteKind::Multicast { local_members: true }; 2]);
    assert_eq!(kinds(FAR), [RouteKind::Multicast { local_members: false }; 2]);
}

#[test]
fn an_unroutable_packet_gives_the_error_that_connect_would() {
    let mut netlink = lab::enter();
    shell("ip route add prohibit 10.8.0.0/16; ip route add prohibit fd08::/64");

    assert_eq!(netlink.route(&to("10.9.0.1")), Err(Errno::NETUNREACH));
    assert_eq!(netlink.route(&to("fd09::1")), Err(Errno::NETUNREACH));
    assert_eq!(netlink.route(&to("10.8.0.1")), Err(Errno::ACCESS));
    assert_eq!(netlink.route(&to("fd08::1")), Err(Errno::ACCESS));
    let mixed = RouteQuery { source: Some(ip("fd00::1")), ..to("10.0.0.2") };
    assert_eq!(netlink.route(&mixed), Err(Errno::AFNOSUPPORT));
}
