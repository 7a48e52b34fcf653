//! Traffic control, IPsec, reverse-path filtering, and flows that stand for many.

use shunt_policy::Direction::{In, Out};
use shunt_policy::{Flow, Judge, ObjectionKind, Tracking};

use crate::lab::{Drops, Lab, Passes, UDP, Varies};

#[test]
fn shapers_and_the_filters_that_a_flow_can_match() {
    let mut lab = Lab::enter();
    let root = |qdisc| format!("tc qdisc add dev wire root {qdisc}");
    for (qdisc, direction, fate) in [
        ("tbf rate 8mbit burst 10k latency 50ms", Out, Varies),
        ("tbf rate 8mbit burst 10k latency 50ms", In, Passes),
        ("htb", Out, Varies),
        ("pfifo", Out, Passes),
    ] {
        lab.check((&root(qdisc), "tc qdisc del dev wire root"), (4, direction), [fate; 2]);
    }
    for (filter, direction, fates) in [
        ("ingress protocol ip u32 match ip protocol 17 0xff classid 1:1", In, [Passes, Varies]),
        ("ingress protocol ip u32 match ip dport 53 0xffff classid 1:1", In, [Passes; 2]),
        ("ingress protocol ipv6 u32 match u32 0 0 classid 1:1", In, [Passes; 2]),
        ("egress bpf da bytecode '1,6 0 0 2'", Out, [Varies; 2]),
        ("egress bpf da bytecode '1,6 0 0 2'", In, [Passes; 2]),
    ] {
        let script = format!("tc qdisc add dev wire clsact; tc filter add dev wire {filter}");
        lab.check((&script, "tc qdisc del dev wire clsact"), (4, direction), fates);
    }
}

#[test]
fn an_ipsec_policy_concerns_the_flows_that_it_selects() {
    let mut lab = Lab::enter();
    for (selector, fates) in [
        ("dst 10.0.0.0/24 proto udp", [Passes, Varies]),
        ("dst 10.9.9.9", [Passes; 2]),
        ("src 10.0.0.1 proto tcp sport 7000", [Varies, Passes]),
    ] {
        let script = format!("ip xfrm policy add {selector} dir out action block");
        lab.check((&script, "ip xfrm policy flush"), (4, Out), fates);
    }
}

#[test]
fn reverse_path_filtering_follows_the_routes() {
    let mut lab = Lab::enter();
    lab.change("echo 1 > /proc/sys/net/ipv4/conf/wire/rp_filter");
    lab.check(("", ""), (4, In), [Passes; 2]);
    let route = |verb| format!("ip route {verb} blackhole 10.0.0.2");
    let pair = lab.pair(UDP, 4);

    lab.change(&route("add"));
    assert_eq!(lab.objection(&pair.flow, In).unwrap().rule, "rp_filter on wire");
    lab.change(&route("delete"));
    assert_eq!(lab.fate(&pair.flow, In), Passes);
}

#[test]
fn a_flow_from_anyone_passes_only_if_every_source_would() {
    let mut lab = Lab::enter();
    let anyone = Flow { remote_ip: None, remote_port: None, ..lab.pair(UDP, 4).flow };
    for (rules, fate) in [
        ("policy drop; udp dport 7000 accept", Passes),
        ("udp dport 7000 drop", Drops),
        ("ip saddr 192.0.2.1 drop", Varies),
        ("policy drop; ct state established accept", Varies),
    ] {
        let chain = format!("chain c {{ type filter hook input priority 0; {rules}; }}");
        lab.change(&format!(
            "nft 'table inet t; delete table inet t; table inet t {{ {chain}; }}'"
        ));
        assert_eq!(lab.fate(&anyone, In), fate, "{rules}");
    }
}

#[test]
fn a_groups_tracking_entries_may_have_any_mark() {
    let mut lab = Lab::enter();
    let local = "239.1.1.1:7000".parse().unwrap();
    let flow = Flow { local, remote_port: None, ..lab.pair(UDP, 4).flow };

    lab.change(
        "nft 'table ip t { chain c { type filter hook input priority 0; ct mark 9 drop; }; }'",
    );

    let verdict = Judge::open().unwrap().judge(&lab.reader.policy(), &flow, In, Tracking::Missing);
    assert_eq!(verdict.map_err(|it| it.kind), Err(ObjectionKind::Varies));
}

#[test]
fn a_survey_of_the_usual_firewalls_finds_only_dockers_translation() {
    for (load, files, expected) in [
        ("iptables-legacy-restore -w <", "ufw.v4", None),
        ("iptables-nft-restore", "ufw.v4", None),
        ("nft -f", "firewalld.nft", None),
        ("iptables-nft-restore", "docker.v4", Some(ObjectionKind::Translates)),
    ] {
        let mut lab = Lab::enter();
        lab.change(&format!("{load} {}/../../tests/firewalls/{files}", env!("CARGO_MANIFEST_DIR")));
        let (policy, mut judge) = (lab.reader.policy(), Judge::open().unwrap());
        let found = [In, Out].map(|way| judge.survey(&policy, 10, [10, 0, 0, 1].into(), way));
        let found = found.concat();
        assert!(found.iter().all(|it| Some(it.kind) == expected), "{files}: {found:?}");
        assert_eq!(found.is_empty(), expected.is_none(), "{files}");
    }
}
