//! A private namespace with a veth pair in it, set up with the administrator's own tools.

use std::net::IpAddr;

use shunt_netlink::Netlink;
use shunt_netns::{Namespace, Veth, shell, wait_until};

pub(crate) const WIRE: u32 = 10;
pub(crate) const FAR: u32 = 11;

/// Moves this thread to a new namespace in which `wire` has 10.0.0.1 and fd00::1.
pub(crate) fn enter() -> Netlink {
    Veth { indexes: [WIRE, FAR], link_local: false, ..Veth::named("wire", "far") }
        .in_one_namespace();
    shell("ip address add 10.0.0.1/24 dev wire; ip address add fd00::1/64 dev wire nodad");
    wait_until("IPv6 is ready", || shell("ip -6 route show table local").contains("fd00::1"));
    Netlink::open().unwrap()
}

/// Moves `far` to a second namespace, as 10.0.0.2 and fd00::2, and runs `script` there. The
/// namespace lasts as long as the returned value.
pub(crate) fn far_host(script: &str) -> Namespace {
    let namespace = Namespace::create();
    shell(&format!("ip link set far netns {}", namespace.path()));
    let configure = "ip link set far up
                     ip address add 10.0.0.2/24 dev far
                     ip address add fd00::2/64 dev far nodad";
    namespace.run(|| shell(&format!("{configure}\n{script}")));
    namespace
}

/// Replaces the firewall with these chains.
pub(crate) fn firewall(family: &str, chains: &str) {
    shell(&format!("nft 'flush ruleset; table {family} t {{\n{chains}\n}}'"));
}

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Gives up every capability, for this thread alone.
pub(crate) fn drop_capabilities() {
    use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .unwrap();
}
