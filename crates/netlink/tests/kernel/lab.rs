//! A private namespace with a veth pair in it, set up with the administrator's own tools.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

use shunt_netlink::{Mac, Netlink};

pub(crate) const WIRE: u32 = 10;
pub(crate) const FAR: u32 = 11;
pub(crate) const WIRE_MAC: Mac = [2, 0, 0, 0, 0, 1];
pub(crate) const FAR_MAC: Mac = [2, 0, 0, 0, 0, 2];

/// Moves this thread to a new namespace in which `wire` has 10.0.0.1 and fd00::1.
pub(crate) fn enter() -> Netlink {
    shunt_sys::netns::isolate().expect("these tests need root to make a network namespace");
    sh("ip link add wire index 10 address 02:00:00:00:00:01 \
            type veth peer name far index 11 address 02:00:00:00:00:02
        ip link set lo up
        ip link set wire addrgenmode none up
        ip link set far addrgenmode none up
        ip address add 10.0.0.1/24 dev wire
        ip address add fd00::1/64 dev wire nodad");
    let mut netlink = Netlink::open().unwrap();
    eventually("the link runs", || netlink.link(WIRE).unwrap().running);
    eventually("IPv6 is ready", || sh("ip -6 route show table local").contains("fd00::1"));
    netlink
}

/// Moves `far` to a second namespace, as 10.0.0.2 and fd00::2, and runs `script` there. The
/// namespace lasts as long as the returned file.
pub(crate) fn far_host(script: &str) -> File {
    let enter = || {
        shunt_sys::netns::isolate().unwrap();
        File::open("/proc/thread-self/ns/net").unwrap()
    };
    let namespace = std::thread::spawn(enter).join().unwrap();
    let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
    sh(&format!(
        "ip link set far netns {path}
         nsenter --net={path} sh -ec '
             ip link set far up
             ip address add 10.0.0.2/24 dev far
             ip address add fd00::2/64 dev far nodad
             {script}'"
    ));
    namespace
}

/// Runs shell commands in this thread's namespace and returns what they print.
pub(crate) fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Replaces the firewall with these chains.
pub(crate) fn firewall(family: &str, chains: &str) {
    sh(&format!("nft 'flush ruleset; table {family} t {{\n{chains}\n}}'"));
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Gives up every capability, for this thread alone.
pub(crate) fn drop_capabilities() {
    use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .unwrap();
}
