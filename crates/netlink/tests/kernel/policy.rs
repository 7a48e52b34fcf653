use shunt_netlink::Policy;
use shunt_netns::shell;

use crate::lab::{self, firewall};

const NOTHING: Policy =
    Policy { filters_input: false, filters_output: false, translates: false, ipsec: false };
const INPUT: Policy = Policy { filters_input: true, ..NOTHING };
const OUTPUT: Policy = Policy { filters_output: true, ..NOTHING };
const NAT: Policy = Policy { translates: true, ..NOTHING };

#[test]
fn a_chain_counts_if_it_can_touch_this_hosts_packets() {
    lab::enter();
    assert_eq!(Policy::read(), NOTHING);

    for (family, chain, expected) in [
        ("inet", "type filter hook input priority 0;", NOTHING),
        ("inet", "udp dport 1 drop;", NOTHING),
        ("inet", "type filter hook forward priority 0; policy drop;", NOTHING),
        ("arp", "type filter hook input priority 0; policy drop;", NOTHING),
        ("ip", "type nat hook postrouting priority 0;", NOTHING),
        ("inet", "type filter hook input priority 0; policy drop;", INPUT),
        ("ip6", "type filter hook prerouting priority 0; udp dport 1 drop;", INPUT),
        ("netdev", "type filter hook ingress device wire priority 0; udp dport 1 drop;", INPUT),
        ("ip", "type filter hook output priority 0; udp dport 1 drop;", OUTPUT),
        ("inet", "type filter hook postrouting priority 0; policy drop;", OUTPUT),
        ("ip", "type nat hook postrouting priority 0; masquerade;", NAT),
    ] {
        firewall(family, &format!("chain c {{ {chain} }}"));
        assert_eq!(Policy::read(), expected, "{family}: {chain}");
    }
}

#[test]
fn shunts_own_steering_is_no_firewall() {
    lab::enter();

    shell(
        "nft 'table netdev shunt-1 {
            chain c { type filter hook ingress device wire priority 0; udp dport 1 drop; }
        }'",
    );

    assert_eq!(Policy::read(), NOTHING);
}

#[test]
fn legacy_tables_count_once_they_are_used() {
    lab::enter();

    shell("iptables-legacy -w -t nat -A POSTROUTING -j MASQUERADE");
    assert_eq!(Policy::read(), NAT);

    shell("ip6tables-legacy -w -P INPUT DROP");
    assert_eq!(Policy::read(), Policy { filters_input: true, filters_output: true, ..NAT });
}

#[test]
fn an_ipsec_policy_is_noticed() {
    lab::enter();

    shell("ip xfrm policy add dst 10.0.0.2 dir out action block");

    assert_eq!(Policy::read(), Policy { ipsec: true, ..NOTHING });
}

#[test]
fn what_cannot_be_read_counts_as_yes() {
    lab::enter();

    lab::drop_capabilities();

    let everything = Policy { filters_input: true, filters_output: true, ipsec: true, ..NAT };
    assert_eq!(Policy::read(), everything);
}
