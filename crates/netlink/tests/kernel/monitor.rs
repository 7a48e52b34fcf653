use std::net::{Ipv4Addr, UdpSocket};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_netlink::{Change, Monitor, Prefix};
use shunt_netns::{FAR_MAC, shell};

use crate::lab::{self, WIRE, ip};

const LINK: Change = Change::Link { interface: WIRE, is_bonded: false, mtu: Some(1400) };

fn route(address: &str, len: u8) -> Change {
    Change::Route(Some(Prefix { address: ip(address), len }))
}

/// What `action` causes. The kernel announces a change before it acknowledges the request.
fn changes_from(monitor: &mut Monitor, action: impl FnOnce()) -> Vec<Change> {
    monitor.drain(drop);
    action();
    let mut changes = Vec::new();
    while poll(&mut [PollFd::new(monitor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) {
        monitor.drain(|change| changes.push(change));
    }
    changes
}

#[test]
fn each_kind_of_change_is_announced() {
    lab::enter();
    let mut monitor = Monitor::routing().unwrap();
    let neighbour = |host, mac| Change::Neighbour { interface: WIRE, address: ip(host), mac };

    for (command, expected) in [
        ("ip link set wire mtu 1400", LINK),
        ("ip address add 10.1.0.1/24 dev wire", Change::Address(WIRE)),
        ("ip address del fd00::1/64 dev wire", Change::Address(WIRE)),
        ("ip route add 10.5.0.0/16 dev wire", route("10.5.0.0", 16)),
        ("ip route add fd05::/64 dev wire", route("fd05::", 64)),
        ("ip route add default dev wire", route("0.0.0.0", 0)),
        ("ip rule add fwmark 1 table 7", Change::Route(None)),
        ("ip -6 rule add fwmark 1 table 7", Change::Route(None)),
        ("ip nexthop add id 1 via 10.0.0.9 dev wire", Change::Route(None)),
        (
            "ip neighbour add 10.0.0.2 dev wire lladdr 02:00:00:00:00:02",
            neighbour("10.0.0.2", Some(FAR_MAC)),
        ),
        ("ip neighbour del 10.0.0.2 dev wire", neighbour("10.0.0.2", None)),
        ("ip link del wire", LINK),
    ] {
        let changes = changes_from(&mut monitor, || drop(shell(command)));
        assert!(changes.contains(&expected), "{command}: {changes:?}");
    }
}

#[test]
fn a_join_is_announced_unless_the_kernel_refuses_the_subscription() {
    lab::enter();
    let mut monitor = Monitor::links().unwrap();
    if let Err(error) = monitor.add_memberships() {
        return assert_eq!(error, shunt_sys::Errno::INVAL);
    }
    let member = UdpSocket::bind("0.0.0.0:0").unwrap();

    let changes = changes_from(&mut monitor, || {
        member.join_multicast_v4(&[239, 1, 1, 1].into(), &Ipv4Addr::new(10, 0, 0, 1)).unwrap();
    });

    assert!(changes.contains(&Change::Membership(ip("239.1.1.1"))), "{changes:?}");
}

#[test]
fn a_flood_ends_in_an_overflow_and_then_announcements_resume() {
    lab::enter();
    let mut monitor = Monitor::routing().unwrap();

    let flood = "seq 8000 | sed 's/.*/route add fd05::& dev wire/' | ip -batch -";
    let changes = changes_from(&mut monitor, || drop(shell(flood)));
    assert_eq!(changes.last(), Some(&Change::Overflow));

    let changes = changes_from(&mut monitor, || drop(shell("ip link set wire mtu 1400")));
    assert!(changes.contains(&LINK) && !changes.contains(&Change::Overflow));
}

#[test]
fn routes_are_followed_without_privilege() {
    lab::enter();
    let unprivileged = std::thread::spawn(|| {
        lab::drop_capabilities();
        Monitor::routing().unwrap()
    });
    let mut monitor = unprivileged.join().unwrap();

    let changes = changes_from(&mut monitor, || drop(shell("ip route add 10.5.0.0/16 dev wire")));

    assert!(changes.contains(&route("10.5.0.0", 16)));
}
