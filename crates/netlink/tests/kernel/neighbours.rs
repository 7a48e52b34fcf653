use shunt_netns::{FAR_MAC, shell, wait_until};

use crate::lab::{self, WIRE, ip};

const HOSTS: [&str; 2] = ["10.0.0.2", "fd00::2"];

#[test]
fn only_a_valid_entry_gives_an_address() {
    let mut netlink = lab::enter();

    for host in HOSTS {
        assert_eq!(netlink.neighbour(WIRE, ip(host)), Ok(None));
        shell(&format!("ip neighbour add {host} dev wire lladdr 02:00:00:00:00:02 nud stale"));
        assert_eq!(netlink.neighbour(WIRE, ip(host)), Ok(Some(FAR_MAC)));
        shell(&format!("ip neighbour change {host} dev wire nud failed"));
        assert_eq!(netlink.neighbour(WIRE, ip(host)), Ok(None));
    }
}

#[test]
fn using_an_unknown_neighbour_resolves_it() {
    let mut netlink = lab::enter();
    let _neighbour = lab::far_host("");
    // With no queued packet to take a source address from, IPv6 solicits from the link-local
    // address.
    shell("ip address add fe80::1/64 dev wire nodad");

    for host in HOSTS.map(ip) {
        wait_until("it is resolved", || {
            netlink.use_neighbour(WIRE, host).unwrap();
            netlink.neighbour(WIRE, host) == Ok(Some(FAR_MAC))
        });
    }
}

#[test]
fn using_a_stale_neighbour_has_it_checked_again() {
    let mut netlink = lab::enter();
    shell("ip neighbour add 10.0.0.2 dev wire lladdr 02:00:00:00:00:02 nud stale");

    netlink.use_neighbour(WIRE, ip("10.0.0.2")).unwrap();

    assert!(!shell("ip neighbour show 10.0.0.2").contains("STALE"));
}

#[test]
fn confirming_a_stale_entry_makes_it_reachable_only_at_its_own_address() {
    let mut netlink = lab::enter();
    shell("ip neighbour add 10.0.0.9 dev wire lladdr 02:00:00:00:00:02 nud stale");

    for (mac, state) in [([2; 6], "STALE"), (FAR_MAC, "REACHABLE")] {
        assert_eq!(netlink.confirm_neighbour(WIRE, ip("10.0.0.9"), mac), Ok(mac == FAR_MAC));
        assert!(shell("ip neighbour show 10.0.0.9").contains(state));
    }
}

#[test]
fn using_an_administrators_entry_leaves_it_alone() {
    let mut netlink = lab::enter();

    for kind in ["nud permanent", "nud noarp", "nud stale extern_learn"] {
        for host in HOSTS {
            shell(&format!("ip neighbour replace {host} dev wire lladdr 02:00:00:00:00:02 {kind}"));
            let show = || shell(&format!("ip neighbour show {host} nud all"));
            let before = show();
            netlink.use_neighbour(WIRE, ip(host)).unwrap();
            assert_eq!(show(), before);
        }
    }
}
