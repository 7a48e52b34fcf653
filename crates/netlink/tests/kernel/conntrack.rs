use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use shunt_netlink::{Conntrack, Entry, Timeouts};
use shunt_netns::shell;
use shunt_sys::Errno;

use crate::lab::{self, firewall};

const TCP: u8 = 6;

/// Lets through handshakes and what tracking holds to be established.
const STATEFUL: &str = "chain input {
    type filter hook input priority 0; policy drop;
    ct state established accept;
    tcp flags == syn accept;
}";

/// Both ends of a connection to `target`, where a server on port 80 answers.
fn connection(target: &str) -> [TcpStream; 2] {
    let listener = TcpListener::bind("[::]:80").unwrap();
    let client = TcpStream::connect(target).unwrap();
    [client, listener.accept().unwrap().0]
}

fn ends(stream: &TcpStream) -> (SocketAddr, SocketAddr) {
    (stream.local_addr().unwrap(), stream.peer_addr().unwrap())
}

fn lookup(conntrack: &mut Conntrack, stream: &TcpStream) -> Option<Entry> {
    let (local, remote) = ends(stream);
    conntrack.lookup(TCP, local, remote).unwrap()
}

/// Passes `len` bytes each way.
fn exchange([client, server]: &[TcpStream; 2], len: usize) {
    for (mut from, mut to) in [(client, server), (server, client)] {
        to.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        from.write_all(&vec![7; len]).unwrap();
        to.read_exact(&mut vec![0; len]).expect("the firewall stalled the connection");
    }
}

#[test]
fn either_end_finds_the_entry() {
    for target in ["10.0.0.1:80", "[fd00::1]:80"] {
        lab::enter();
        firewall("inet", STATEFUL);
        let mut conntrack = Conntrack::open().unwrap();

        for stream in connection(target) {
            let entry = lookup(&mut conntrack, &stream).unwrap();
            assert!(!entry.translated && entry.has_seen_reply());
            assert_eq!(entry.initiated_here, ends(&stream).1.port() == 80);
        }
    }
}

#[test]
fn either_end_sees_either_kind_of_translation() {
    for (hook, rule) in [("output", "dnat to 127.0.0.1"), ("postrouting", "snat to 127.0.0.5")] {
        lab::enter();
        firewall("ip", &format!("chain c {{ type nat hook {hook} priority 0; {rule}; }}"));
        let mut conntrack = Conntrack::open().unwrap();

        for stream in connection("127.0.0.2:80") {
            assert!(lookup(&mut conntrack, &stream).unwrap().translated, "{rule}");
        }
    }
}

#[test]
fn a_liberal_entry_accepts_segments_after_a_gap() {
    lab::enter();
    firewall("inet", STATEFUL);
    let streams = connection("10.0.0.1:80");
    exchange(&streams, 1);
    // As during an adoption, tracking misses several windows' worth of segments.
    shell(
        "nft 'table inet unseen {
            chain out { type filter hook output priority raw; notrack; }
        }; add rule inet t input ct state untracked accept'",
    );
    (0..1000).for_each(|_| exchange(&streams, 30_000));

    let (local, remote) = ends(&streams[1]);
    Conntrack::open().unwrap().make_liberal(local, remote).unwrap();
    shell("nft delete table inet unseen");

    exchange(&streams, 1000);
}

#[test]
fn an_entry_is_refreshed_with_the_current_timeout_and_a_deleted_one_stays_gone() {
    for (target, end) in [("10.0.0.1:80", 0), ("10.0.0.1:80", 1), ("[fd00::1]:80", 1)] {
        lab::enter();
        firewall("inet", STATEFUL);
        let (streams, mut timeouts) = (connection(target), Timeouts::open());
        let (mut conntrack, (local, remote)) = (Conntrack::open().unwrap(), ends(&streams[end]));
        let entry = lookup(&mut conntrack, &streams[end]).unwrap();
        shell("echo 500 > /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established");
        timeouts.reread();

        conntrack
            .refresh((TCP, local, remote), &entry, timeouts.after_packet(TCP, &entry))
            .unwrap();
        assert!((400..=500).contains(&lookup(&mut conntrack, &streams[end]).unwrap().timeout));

        conntrack.delete(TCP, local, remote).unwrap();
        conntrack.refresh((TCP, local, remote), &entry, 500).unwrap();
        conntrack.make_liberal(local, remote).unwrap();
        assert_eq!(lookup(&mut conntrack, &streams[end]), None);
    }
}

#[test]
fn a_namespace_without_rules_stays_untracked() {
    lab::enter();
    let mut conntrack = Conntrack::open().unwrap();
    let streams = connection("10.0.0.1:80");

    let (local, remote) = ends(&streams[0]);
    conntrack.make_liberal(local, remote).unwrap();
    exchange(&streams, 1);

    assert_eq!(lookup(&mut conntrack, &streams[0]), None);
    assert_eq!(shell("conntrack -C"), "0\n");
}

#[test]
fn a_refusal_is_not_mistaken_for_a_missing_entry() {
    lab::enter();
    let mut conntrack = Conntrack::open().unwrap();
    let (local, remote) = ends(&connection("10.0.0.1:80")[0]);

    lab::drop_capabilities();

    assert_eq!(conntrack.lookup(TCP, local, remote), Err(Errno::PERM));
    assert_eq!(conntrack.make_liberal(local, remote), Err(Errno::PERM));
}
