//! The reader notices each kind of change, and names the rule.

use rustix::thread::{CapabilitySet, Gid, Uid, capabilities, set_capabilities};
use shunt_netns::shell;
use shunt_policy::Direction::In;

use crate::lab::{Drops, Lab, Passes, TCP, UDP};

#[test]
fn what_linux_announces_needs_no_thorough_reading() {
    let mut lab = Lab::enter();
    let flow = lab.pair(TCP, 4).flow;
    let many: Vec<_> = (0..2000).map(|n| format!("10.1.{}.{}", n / 250, n % 250)).collect();
    let table = format!(
        "table ip t {{ set s {{ type ipv4_addr; elements = {{ {} }}; }}
        chain c {{ type filter hook input priority 0; }}; chain d {{ ip saddr @s drop; }}; }}",
        many.join(",")
    );
    for (change, fate) in [
        (&*table, Passes),
        ("add rule ip t c jump d", Passes),
        ("add element ip t s { 10.0.0.2 }", Drops),
        ("rename chain ip t d e", Drops),
        ("add table ip t { flags dormant; }", Passes),
        ("add table ip t", Drops),
        ("flush set ip t s", Passes),
        ("add chain ip t c { policy drop; }", Drops),
        ("delete table ip t", Passes),
    ] {
        shell(&format!("nft '{change}'"));
        assert!(lab.follow(false), "{change}");
        assert_eq!(lab.fate(&flow, In), fate, "{change}");
    }
    assert!(!lab.follow(true));
}

#[test]
fn a_thorough_reading_finds_the_rest() {
    let mut lab = Lab::enter();
    let pair = lab.pair(UDP, 4);
    shell("ipset create a hash:ip; ipset create b hash:ip; ipset add b 10.0.0.2");
    for (change, fate) in [
        ("iptables-legacy -w -A INPUT -m set --match-set a src -j DROP", Passes),
        ("ipset add a 10.0.0.2", Drops),
        ("ipset flush a", Passes),
        ("ipset swap a b", Drops),
        ("iptables-legacy -w -R INPUT 1 -m set --match-set b src -j DROP", Passes),
    ] {
        shell(change);
        assert!(lab.follow(true), "{change}");
        assert_eq!(lab.fate(&pair.flow, In), fate, "{change}");
        assert!(!lab.follow(true), "after {change}");
    }
}

#[test]
fn an_objection_names_the_rule_as_its_tool_does() {
    for (script, name) in [
        ("iptables-legacy -w -A INPUT -j LOG; iptables-legacy -w -A INPUT -j DROP", "INPUT rule 2"),
        (
            "nft 'table ip t { chain c { type filter hook input priority 0; quota over 1 mbytes drop; }; }'",
            "nft ip t c handle 2 (quota)",
        ),
    ] {
        let mut lab = Lab::enter();
        let pair = lab.pair(UDP, 4);
        lab.change(script);
        let rule = lab.objection(&pair.flow, In).unwrap().rule;
        assert!(rule.contains(name), "{rule}");
    }
}

#[test]
fn reading_as_root_creates_no_legacy_table() {
    let lab = Lab::enter();

    assert!(!lab.reader.policy().has_firewall());
    assert_eq!(std::fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap(), "");
}

#[test]
fn a_user_with_only_net_admin_sees_legacy_rules() {
    let mut lab = Lab::enter();
    let flows = [TCP, UDP].map(|protocol| lab.pair(protocol, 4).flow);
    shell("iptables-legacy -w -A INPUT -p udp -j DROP");
    rustix::thread::set_keep_capabilities(true).unwrap();
    rustix::thread::set_thread_groups(&[]).unwrap();
    rustix::thread::set_thread_gid(Gid::from_raw(65534)).unwrap();
    rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective = CapabilitySet::NET_ADMIN;
    set_capabilities(None, sets).unwrap();

    lab.reader = shunt_policy::Reader::open(Box::new(|link| link.name == "wire")).unwrap();

    assert_eq!(flows.map(|flow| lab.fate(&flow, In)), [Passes, Drops]);
}
