use std::net::{Ipv4Addr, UdpSocket};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_netlink::{Change, Monitor};
use shunt_netns::{FAR_MAC, shell};

use crate::lab::{self, WIRE, ip};

/// What `action` causes. The kernel announces a change before it acknowledges the request.
fn changes_from(monitor: &mut Monitor, action: impl FnOnce()) -> Vec<Change> {
    monitor.drain(drop);
    action();
    let mut descriptor = [PollFd::new(monitor, PollFlags::IN)];
    assert_eq!(poll(&mut descriptor, Some(&Timespec::default())), Ok(1));
    let mut changes = Vec::new();
    monitor.drain(|change| changes.push(change));
    changes
}

#[test]
fn each_kind_of_change_is_announced() {
    lab::enter();
    let mut monitor = Monitor::open().unwrap();
    let neighbour = |host, mac| Change::Neighbour { interface: WIRE, address: ip(host), mac };

    for (command, expected) in [
        ("ip link set wire mtu 1400", Change::Link(WIRE)),
        ("ip address add 10.1.0.1/24 dev wire", Change::Address),
        ("ip address del fd00::1/64 dev wire", Change::Address),
        ("ip route add 10.5.0.0/16 dev wire", Change::Route),
        ("ip route add fd05::/64 dev wire", Change::Route),
        ("ip rule add fwmark 1 table 7", Change::Route),
        ("ip -6 rule add fwmark 1 table 7", Change::Route),
        ("ip nexthop add id 1 via 10.0.0.9 dev wire", Change::Route),
        (
            "ip neighbour add 10.0.0.2 dev wire lladdr 02:00:00:00:00:02",
            neighbour("10.0.0.2", Some(FAR_MAC)),
        ),
        ("ip neighbour del 10.0.0.2 dev wire", neighbour("10.0.0.2", None)),
        ("nft add table inet t", Change::Firewall),
        ("ip xfrm policy add dst 10.0.0.2 dir out action block", Change::Ipsec),
        ("ip link del wire", Change::Link(WIRE)),
    ] {
        let changes = changes_from(&mut monitor, || drop(shell(command)));
        assert!(changes.contains(&expected), "{command}: {changes:?}");
    }
}

#[test]
fn a_join_is_announced_exactly_if_the_monitor_says_so() {
    lab::enter();
    let mut monitor = Monitor::open().unwrap();
    let member = UdpSocket::bind("0.0.0.0:0").unwrap();

    let changes = changes_from(&mut monitor, || {
        member.join_multicast_v4(&[239, 1, 1, 1].into(), &Ipv4Addr::new(10, 0, 0, 1)).unwrap();
        shell("nft add table inet t");
    });

    assert_eq!(changes.contains(&Change::Membership), monitor.reports_membership());
}

#[test]
fn a_flood_ends_in_an_overflow_and_then_announcements_resume() {
    lab::enter();
    let mut monitor = Monitor::open().unwrap();

    let flood = "seq 8000 | sed 's/.*/route add fd05::& dev wire/' | ip -batch -";
    let changes = changes_from(&mut monitor, || drop(shell(flood)));
    assert_eq!(changes.last(), Some(&Change::Overflow));

    let changes = changes_from(&mut monitor, || drop(shell("ip link set wire mtu 1400")));
    assert!(changes.contains(&Change::Link(WIRE)) && !changes.contains(&Change::Overflow));
}

#[test]
fn routes_are_followed_without_privilege() {
    lab::enter();
    let unprivileged = std::thread::spawn(|| {
        lab::drop_capabilities();
        Monitor::open().unwrap()
    });
    let mut monitor = unprivileged.join().unwrap();

    let changes = changes_from(&mut monitor, || drop(shell("ip route add 10.5.0.0/16 dev wire")));

    assert!(changes.contains(&Change::Route));
}
