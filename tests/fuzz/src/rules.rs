//! The rules file, from its bytes to its verdicts.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use shunt_settings::{Role, Rules, Verdict};

use crate::input::Input;

const ROLES: [(&str, Role); 5] = [
    ("tcp_server", Role::TcpServer),
    ("tcp_client", Role::TcpClient),
    ("udp_receiver", Role::UdpReceiver),
    ("udp_sender", Role::UdpSender),
    ("UDP_CONNECT", Role::UdpConnect),
];
const NETWORKS: [&str; 8] = [
    "*",
    "10.0.0.1",
    "10.0.0.0/8",
    "0.0.0.0/0",
    "[fd00::1]",
    "[fd00::/16]",
    "[::ffff:10.0.0.0]/104",
    "[::ffff:0:0]/95",
];
const PROGRAMS: [&str; 7] = ["*", "redis*", "r?dis-[a-s]*", "[!r]*", "*-*-*", "[", "İ"];
const PROBES: [&str; 4] = ["10.0.0.1:80", "10.9.9.9:0", "[fd00::1]:65535", "[::]:5000"];

/// A mistake is reported at a place in the text and adds nothing. What is accepted means the same
/// once printed and read again, and treats an IPv4-mapped address as the IPv4 one.
pub fn rules(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let blank = Rules::new("redis-server", input.pick(&[None, Some("a"), Some("*")]));
    let text = through_a_file(&file(input));
    assert!(!text.contains(['\r', '\u{feff}']));
    let mut rules = blank.clone();
    if let Err(error) = rules.extend(&text) {
        let line = text.lines().nth(error.line - 1).unwrap();
        assert!((1..=line.to_lowercase().chars().count() + 1).contains(&error.column));
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
        assert_eq!(rules, blank);
        return false;
    }
    let mut again = blank;
    again.extend(&rules.to_string()).unwrap();
    assert_eq!(again.to_string(), rules.to_string());
    assert_eq!(verdicts(&again, |probe| probe), verdicts(&rules, |probe| probe));
    let mapped = |probe| match probe {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        v6 => v6,
    };
    assert_eq!(verdicts(&rules, mapped), verdicts(&rules, |probe| probe));
    true
}

fn verdicts(rules: &Rules, spell: impl Fn(SocketAddr) -> SocketAddr) -> Vec<Option<Verdict>> {
    let probes = PROBES.map(|probe| spell(probe.parse().unwrap()));
    let pairs = probes.iter().flat_map(|&local| probes.map(|remote| (local, remote)));
    pairs
        .flat_map(|(local, remote)| ROLES.map(|(_, role)| rules.decide(role, local, remote)))
        .collect()
}

fn file(input: &mut Input) -> Vec<u8> {
    let mut text = String::new();
    for _ in 0..input.below(8) {
        text += &statement(input);
        text += input.pick(&["\n", "\r\n", "\r", " # a comment\n", "\n\u{feff}"]);
    }
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(unit).collect()
    };
    let mut bytes = match input.below(8) {
        6 => utf16(u16::to_le_bytes),
        7 => utf16(u16::to_be_bytes),
        _ => text.into_bytes(),
    };
    input.damage(&mut bytes);
    bytes
}

fn statement(input: &mut Input) -> String {
    if input.one_in(4) {
        return format!(
            "application-id {} {}",
            input.pick(&PROGRAMS),
            input.pick(&["*", "A", "b"])
        );
    }
    let transport = input.pick(&["shunt", "os", "vma", "*", "sdp"]);
    let role = input.pick(&ROLES).0;
    let endpoints: Vec<_> = (0..=input.below(2))
        .map(|_| format!("{}:{}", input.pick(&NETWORKS), input.pick(&["*", "80", "0-5000"])))
        .collect();
    format!("use {transport} {role} {}", endpoints.join(":"))
}

fn through_a_file(bytes: &[u8]) -> String {
    let file = memfd_create("rules", MemfdFlags::CLOEXEC).unwrap();
    assert_eq!(rustix::io::write(&file, bytes), Ok(bytes.len()));
    Rules::file_text(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()).unwrap()
}
