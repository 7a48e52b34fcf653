//! The timestamp clock, as a connection changes hands.

use std::net::TcpStream;
use std::time::Duration;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};
use shunt_handover::Outlook;
use shunt_netns::{shell, wait_until};
use shunt_sys::{Clock, option};
use shunt_tcp::Seq;

use crate::adopter::{Adopter, Adoption};
use crate::network::{Family, IFINDEX, Network, tcp_info, unread};
use crate::traffic::{Dice, converse, expect, pattern, send};

const TCPI_OPT_USEC_TS: u8 = 64;

fn engines(adoption: &Adoption) -> Seq {
    Seq(adoption.engine.snapshot(Clock::exact()).timestamps.unwrap().value)
}

/// The least and the most that the socket's timestamp clock can be ahead of `CLOCK_MONOTONIC`.
fn timestamp_offset(socket: &TcpStream) -> (Seq, Seq) {
    let ticks = || (Clock::exact() / 1000) as u32;
    let (before, stamp, after) =
        (ticks(), option::get(socket, SOL_TCP, libc::TCP_TIMESTAMP), ticks());
    let stamp = stamp.unwrap() as u32;
    (Seq(stamp & !1) - after, Seq(stamp | 1) - before)
}

/// Reads the millisecond clock in an even and an odd tick. The two readings reveal its hidden
/// lowest bit.
pub(crate) fn exact_timestamp_offset(socket: &TcpStream) -> u32 {
    let (mut least, mut most) = timestamp_offset(socket);
    wait_until("the readings agree", || {
        let (low, high) = timestamp_offset(socket);
        least = least.later(low);
        most = if high < most { high } else { most };
        least == most
    });
    least.0
}

#[test]
fn the_clock_neither_runs_backwards_nor_drifts() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    let offset = exact_timestamp_offset(&near);
    let kernels = || Seq((Clock::exact() / 1000) as u32) + offset;
    let mut dice = Dice(7);

    for _ in 0..200 {
        let before = kernels();
        let adoption = adopter.adopt(&near);
        assert!(engines(&adoption) >= before);
        std::thread::sleep(Duration::from_micros((dice.below(2) * dice.below(2000)) as u64));
        let last = engines(&adoption);
        adopter.hand_back(adoption);
        assert!(kernels() >= last);
    }

    assert_eq!(exact_timestamp_offset(&near), offset);
    converse(&near, &far);
}

#[test]
fn a_closing_connections_clock_jumps_no_further_than_it_must() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    for _ in 0..30 {
        let (near, far) = network.accepted(Family::V4);
        let before = exact_timestamp_offset(&near);
        let mut adoption = adopter.adopt(&near);
        let last = engines(&adoption);

        adopter.handover.restore_for(adoption.fd, &mut adoption.stream, Outlook::Closes).unwrap();

        let (now, after) = (Seq((Clock::exact() / 1000) as u32), exact_timestamp_offset(&near));
        assert!(now + after >= last && Seq(after) <= Seq(before) + 2);
        adopter.finish(adoption);
        converse(&near, &far);
    }
}

#[test]
fn the_peer_of_a_paced_socket_finds_no_timestamp_too_old() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let (near, far) = network.accepted(Family::V4);
    near.set_nodelay(true).unwrap();
    option::set(&near, SOL_SOCKET, libc::SO_MAX_PACING_RATE, 20_000).unwrap();
    // Pacing begins at the tenth segment. Each later segment delays the next by 70 ms, and ACKs are
    // stamped with that future time.
    for start in (0..12 * 1400).step_by(1400) {
        send(&near, start..start + 1400);
        expect(&far, start..start + 1400);
    }
    send(&far, 0..1);
    expect(&near, 0..1);

    let mut adoption = adopter.adopt(&near);
    adoption.write(&pattern(0..100));
    adopter.turn_until(&mut adoption, |_| unread(&far) == 100);
    adopter.hand_back(adoption);
    send(&near, 100..200);
    expect(&far, 0..200);

    let refused = network.far(|| shell("nstat -asz TcpExtPAWSEstab | awk 'NR == 2 { print $2 }'"));
    assert_eq!(refused.trim(), "0");
}

/// `ip route add 10.9.0.2 dev wire features tcp_usec_ts`, which an older `ip` does not know.
fn add_microsecond_route() {
    const RTAX_FEATURES: u16 = 12;
    const USEC_TS: u32 = 1 << 4;
    let attribute = |kind: u16, value: &[u8]| {
        [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    };
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
    let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_LINK);
    let body = [
        [libc::RTM_NEWROUTE, flags].map(u16::to_ne_bytes).as_flattened(),
        &[0; 8],
        &[libc::AF_INET as u8, 32, 0, 0, table, libc::RTPROT_BOOT, scope, libc::RTN_UNICAST],
        &[0; 4],
        &attribute(libc::RTA_DST, &[10, 9, 0, 2]),
        &attribute(libc::RTA_OIF, &IFINDEX.to_ne_bytes()),
        &attribute(libc::RTA_METRICS, &attribute(RTAX_FEATURES, &USEC_TS.to_ne_bytes())),
    ]
    .concat();
    let request = [&(4 + body.len() as u32).to_ne_bytes()[..], &body].concat();
    let netlink = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
    rustix::net::send(&netlink, &request, SendFlags::empty()).unwrap();
    let mut answer = [0; 20];
    rustix::net::recv(&netlink, &mut answer, RecvFlags::empty()).unwrap();
    assert_eq!(answer[16..], [0; 4], "this test needs Linux 6.7");
}

#[test]
fn the_clock_keeps_its_unit_when_the_route_changes() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let remove_route = || _ = shell("ip route delete 10.9.0.2");
    for (microseconds, change_route) in
        [(false, add_microsecond_route as fn()), (true, remove_route)]
    {
        let (near, far) = network.connected(Family::V4);
        let counts_microseconds = || tcp_info(&near).tcpi_options & TCPI_OPT_USEC_TS != 0;
        assert_eq!(counts_microseconds(), microseconds);
        let adoption = adopter.adopt(&near);
        change_route();
        let (started, last) = (Clock::exact(), engines(&adoption));

        adopter.hand_back(adoption);

        let now = Seq(option::get(&near, SOL_TCP, libc::TCP_TIMESTAMP).unwrap() as u32 | 1);
        let elapsed = (Clock::exact() - started) / if microseconds { 1 } else { 1000 };
        assert_eq!(counts_microseconds(), microseconds);
        assert!(last <= now && u64::from(now - last) <= elapsed + 5);
        converse(&near, &far);
    }
}
