use shunt_netlink::{Link, LinkKind};
use shunt_netns::{NEAR_MAC, shell, wait_until};
use shunt_sys::Errno;

use crate::lab::{self, FAR, WIRE, ip};

#[test]
fn a_link_is_described_and_follows_its_carrier() {
    let mut netlink = lab::enter();
    shell("ip link add hub index 20 type bridge; ip link set wire mtu 9000 master hub");

    let expected = Link {
        index: WIRE,
        name: "wire".into(),
        mac: NEAR_MAC,
        mtu: 9000,
        up: true,
        running: true,
        kind: LinkKind::Ethernet,
        master: Some(20),
    };
    assert_eq!(netlink.link(WIRE), Ok(expected));

    shell("ip link set far down");
    wait_until("the carrier is lost", || !netlink.link(WIRE).unwrap().running);
    assert!(netlink.link(WIRE).unwrap().up);
    assert!(!netlink.link(FAR).unwrap().up);
}

#[test]
fn loopback_and_tunnels_are_not_ethernet() {
    let mut netlink = lab::enter();
    shell("ip link add overlay index 20 type vxlan id 1 dstport 4789");

    assert_eq!(netlink.link(1).unwrap().kind, LinkKind::Loopback);
    assert_eq!(netlink.link(20).unwrap().kind, LinkKind::Tunnel);
}

#[test]
fn a_missing_link_is_an_error_that_leaves_the_socket_usable() {
    let mut netlink = lab::enter();

    assert_eq!(netlink.link(999), Err(Errno::NODEV));
    assert_eq!(netlink.link(WIRE).unwrap().name, "wire");
}

#[test]
fn a_dump_of_many_datagrams_is_read_whole() {
    let mut netlink = lab::enter();
    let before = netlink.links().unwrap().len();
    shell("seq 40 | sed 's/.*/link add a& type veth peer name b&/' | ip -batch -");

    assert_eq!(netlink.links().unwrap().len(), before + 80);
}

#[test]
fn only_usable_addresses_of_the_one_link_are_listed() {
    let mut netlink = lab::enter();
    shell(
        "echo 1000 > /proc/sys/net/ipv6/conf/wire/dad_transmits
        ip address add fd00::99/64 dev wire
        ip address add 10.1.0.1 peer 10.1.0.2 dev wire
        ip address add 10.2.0.1/24 dev far",
    );

    assert_eq!(netlink.addresses(WIRE).unwrap(), ["10.0.0.1", "10.1.0.1", "fd00::1"].map(ip));
}
