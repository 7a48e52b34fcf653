use shunt_netns::shell;
use shunt_policy::Direction::{self, In, Out};

use crate::lab::{Drops, Fate, Lab, Passes, Varies};

/// Each case is a table's rules, which both kinds of iptables load.
fn check(table: &str, way: (u8, Direction), cases: &[(&str, [Fate; 2])]) {
    let mut lab = Lab::enter();
    shell(
        "ipset restore <<END
create listed hash:ip
add listed 10.0.0.2
create nets hash:net
add nets 10.9.0.0/16
create pairs hash:ip,port
add pairs 10.0.0.2,udp:7000
create ports bitmap:port range 0-9000
add ports 7000
create links hash:net,iface
add links 10.0.0.0/8,wire
END",
    );
    let six = if way.0 == 6 { "6" } else { "" };
    for (rules, fates) in cases {
        for kind in ["legacy", "nft"] {
            let load = |rules: &str| {
                let rules = rules.replace("; ", "\n");
                format!("ip{six}tables-{kind}-restore -w <<END\n*{table}\n{rules}\nCOMMIT\nEND")
            };
            let undo = if table == "filter" { ":INPUT ACCEPT" } else { "" };
            lab.check((&load(rules), &load(undo)), way, *fates);
        }
    }
}

#[test]
fn input() {
    let cases = [
        (":INPUT DROP", [Drops; 2]),
        ("-A INPUT -s 10.0.0.0/30 -i wi+ -j REJECT", [Drops; 2]),
        (
            "-A INPUT ! -s 10.0.0.2 -j DROP; -A INPUT -i lo -j DROP; -A INPUT -f -j DROP",
            [Passes; 2],
        ),
        ("-A INPUT -p tcp --dport 6000:8000 ! --syn -j DROP", [Drops, Passes]),
        ("-A INPUT -p udp -m multiport --dports 1,6999:7001 -j DROP", [Passes, Drops]),
        ("-A INPUT -m iprange --src-range 10.0.0.2-10.0.0.9 -j DROP", [Drops; 2]),
        (":INPUT DROP; -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT", [Passes; 2]),
        ("-A INPUT -m state ! --state NEW -m comment --comment why -j DROP", [Drops; 2]),
        ("-A INPUT -m conntrack --ctorigsrc 10.0.0.2 --ctorigdstport 7000 -j DROP", [Drops; 2]),
        ("-A INPUT -m addrtype --dst-type LOCAL ! --src-type LOCAL -j DROP", [Drops; 2]),
        (":ban -; -A INPUT -j ban; -A ban -p tcp -j RETURN; -A ban -j DROP", [Passes, Drops]),
        (":on -; -A INPUT -g on; -A INPUT -j DROP; -A on -j LOG", [Passes; 2]),
        ("-A INPUT -j MARK --set-mark 3; -A INPUT -m mark --mark 1/1 -j DROP", [Drops; 2]),
    ];
    check("filter", (4, In), &cases);
}

#[test]
fn ipsets_and_limits() {
    let cases = [
        ("-A INPUT -m set --match-set listed src -j DROP", [Drops; 2]),
        ("-A INPUT -m set --match-set listed dst -j DROP", [Passes; 2]),
        ("-A INPUT -m set ! --match-set nets src -j DROP", [Drops; 2]),
        ("-A INPUT -m set --match-set pairs src,dst -j DROP", [Passes, Drops]),
        ("-A INPUT -m set --match-set ports dst -j DROP", [Drops; 2]),
        ("-A INPUT -m set --match-set ports src -j DROP", [Passes; 2]),
        ("-A INPUT -m set --match-set links src,src -j DROP", [Drops; 2]),
        ("-A INPUT -m set --match-set links src,dst -j DROP", [Passes; 2]),
        ("-A INPUT -p udp -m limit --limit 1/s -j ACCEPT; -A INPUT -j DROP", [Drops, Varies]),
        ("-A INPUT -m hashlimit --hashlimit-above 9/s --hashlimit-name n -j DROP", [Varies; 2]),
        ("-A INPUT -m statistic --mode nth --every 2 --packet 0 -j DROP", [Varies; 2]),
        ("-A INPUT -p tcp --dport 22 -m recent --update --seconds 9 -j DROP", [Passes; 2]),
    ];
    check("filter", (4, In), &cases);
}

#[test]
fn ipv6_output_and_other_tables() {
    let cases = [
        ("-A OUTPUT -d fd00::/64 -o wire -p udp -j DROP", [Passes, Drops]),
        ("-A OUTPUT ! -d fd00::2 -j DROP; -A OUTPUT -p icmpv6 -j DROP", [Passes; 2]),
        ("-A OUTPUT -m owner --uid-owner 0 -j DROP", [Drops; 2]),
        ("-A OUTPUT -m owner --uid-owner 1-9 -j DROP", [Passes; 2]),
    ];
    check("filter", (6, Out), &cases);
    check("raw", (6, In), &[("-A PREROUTING -m rpfilter --invert -j DROP", [Passes; 2])]);
    check("raw", (4, In), &[("-A PREROUTING -p udp -j DROP", [Passes, Drops])]);
    check("mangle", (4, Out), &[("-A POSTROUTING -p tcp -j DSCP --set-dscp 9", [Varies, Passes])]);
    check("nat", (4, Out), &[("-A POSTROUTING -j MASQUERADE", [Passes; 2])]);
}
