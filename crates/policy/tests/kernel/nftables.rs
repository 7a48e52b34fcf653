use shunt_policy::Direction::{self, In, Out};

use crate::lab::{Drops, Fate, Lab, Passes, Varies};

const DECLARATIONS: &str = "
    set listed { type ipv4_addr; elements = { 10.0.0.2 }; }
    set others { type ipv4_addr; elements = { 10.0.0.3 }; }
    set nets { type ipv4_addr; flags interval; elements = { 10.0.0.0/30, 10.0.0.8/29 }; }
    set nets6 { type ipv6_addr; flags interval; elements = { fd00::/64 }; }
    set timed { type ipv4_addr; flags timeout; elements = { 10.0.0.2 timeout 1h }; }
    set pairs { type ipv4_addr . inet_service; elements = { 10.0.0.2 . 7000 }; }
    set rates { type ipv4_addr; flags dynamic; }
    map marks { type ipv4_addr : mark; elements = { 10.0.0.2 : 5 }; }
    counter tally { }
    quota allowance { over 100 mbytes; }
    chain banning { drop; }
    chain returning { return; drop; }
    chain accepting { accept; }";

fn check(hook: &str, way: (u8, Direction), cases: &[(&str, [Fate; 2])]) {
    let mut lab = Lab::enter();
    for (rules, fates) in cases {
        let chain = format!("chain c {{ type filter hook {hook}; {rules}; }}");
        let script = format!("nft 'table inet t {{ {DECLARATIONS}\n{chain}; }}'");
        lab.check((&script, "nft delete table inet t"), way, *fates);
    }
}

#[test]
fn a_table_that_is_named_for_shunt_still_counts() {
    let mut lab = Lab::enter();
    for table in ["inet shunt-1", "ip shunt-private-rules"] {
        let chain = "chain c { type filter hook input priority 0; policy drop; }";
        let scripts =
            [format!("nft 'table {table} {{ {chain}; }}'"), format!("nft delete table {table}")];
        lab.check((&scripts[0], &scripts[1]), (4, In), [Drops; 2]);
    }
}

#[test]
fn addresses_ports_and_interfaces() {
    let cases = [
        ("policy drop", [Drops; 2]),
        ("ip saddr 10.0.0.2 drop", [Drops; 2]),
        ("ip saddr != 10.0.0.0/24 drop; ip daddr 10.0.0.2 drop; ip6 saddr ::/0 drop", [Passes; 2]),
        ("ip saddr 10.0.0.1-10.0.0.5 reject", [Drops; 2]),
        ("tcp dport 7000 drop", [Drops, Passes]),
        ("udp dport { 53, 6990-7010 } drop", [Passes, Drops]),
        ("th dport > 7000 drop; th dport < 7000 drop; th sport 7000 drop", [Passes; 2]),
        ("th dport >= 7000 th dport <= 7000 drop", [Drops; 2]),
        ("iifname \"wi*\" drop", [Drops; 2]),
        ("iif lo drop; iifname != wire drop; meta pkttype multicast drop", [Passes; 2]),
        ("tcp flags syn drop; ip frag-off & 0x1fff != 0 drop", [Passes; 2]),
        ("tcp flags & (syn | ack) == ack drop", [Drops, Passes]),
        ("fib daddr type local drop", [Drops; 2]),
        ("fib saddr . iif oif missing drop; fib daddr type != local drop", [Passes; 2]),
    ];
    check("input priority 0", (4, In), &cases[..12]);
    check("prerouting priority 0", (4, In), &cases[12..]);
}

#[test]
fn sets_maps_and_jumps() {
    let cases = [
        ("ip saddr @listed drop", [Drops; 2]),
        ("ip saddr @others drop; ip saddr != @listed drop", [Passes; 2]),
        ("ip saddr @nets drop", [Drops; 2]),
        ("ip saddr @timed drop", [Drops; 2]),
        ("ip saddr . udp dport @pairs drop", [Passes, Drops]),
        ("meta l4proto vmap { tcp : jump banning, udp : goto accepting }; drop", [Drops, Passes]),
        ("jump returning; counter name tally; log", [Passes; 2]),
        ("policy drop; goto returning; accept", [Drops; 2]),
        ("meta mark set ip saddr map @marks; meta mark 5 drop", [Drops; 2]),
        ("meta mark set 6; meta mark & 1 == 1 drop", [Passes; 2]),
    ];
    check("input priority 0", (4, In), &cases);
}

#[test]
fn connection_tracking() {
    let cases = [
        ("policy drop; ct state established,related accept", [Passes; 2]),
        ("ct state new,invalid drop; ct direction reply drop; ct status dnat drop", [Passes; 2]),
        ("ct state vmap { established : drop }", [Drops; 2]),
        ("ct original ip saddr 10.0.0.2 ct mark 0 drop", [Drops; 2]),
        ("ct state new limit rate over 1/hour drop", [Passes; 2]),
    ];
    check("input priority 0", (4, In), &cases);
    check("prerouting priority -300", (4, In), &[("ct state established drop", [Passes; 2])]);
}

#[test]
fn what_can_differ_from_packet_to_packet() {
    let cases = [
        ("limit rate over 10/second drop", [Varies; 2]),
        ("policy drop; udp dport 7000 limit rate 10/second accept", [Drops, Varies]),
        ("tcp dport 22 limit rate over 1/hour drop; limit rate 1/second log", [Passes; 2]),
        ("quota name allowance drop", [Varies; 2]),
        ("add @rates { ip saddr limit rate over 5/second } drop", [Varies; 2]),
        ("numgen random mod 100 < 5 drop", [Varies; 2]),
        ("meta length > 1000 drop", [Varies; 2]),
        ("ip ttl < 5 drop", [Varies; 2]),
        ("tcp flags & psh == psh drop", [Varies, Passes]),
        ("udp dport 7000 @th,64,8 63 drop", [Passes, Varies]),
        ("meta hour \"01:00\"-\"02:00\" drop", [Varies; 2]),
        ("ip dscp set cs5", [Varies; 2]),
    ];
    check("input priority 0", (4, In), &cases);
}

#[test]
fn ipv6_and_output() {
    let cases = [
        ("ip6 daddr fd00::2 drop", [Drops; 2]),
        ("ip6 daddr != @nets6 drop; ip daddr 0.0.0.0/0 drop; oifname lo drop", [Passes; 2]),
        ("oif wire ip6 nexthdr udp drop", [Passes, Drops]),
        ("meta skuid 0 drop", [Drops; 2]),
        ("meta skuid > 0 drop; ip6 dscp != cs0 drop; exthdr frag exists drop", [Passes; 2]),
        ("ct direction reply tcp sport 7000 drop", [Drops, Passes]),
    ];
    check("output priority 0", (6, Out), &cases);
    check("postrouting priority 0", (6, Out), &cases[..1]);
    check("ingress device wire priority 0", (6, In), &[("udp dport 7000 drop", [Passes, Drops])]);
    check("forward priority 0", (6, In), &[("policy drop", [Passes; 2])]);
}
