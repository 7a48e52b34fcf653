//! The socket filter that drops the kernel's copy of multicast that a ring delivers.
//!
//! The kernel must still get a steered group, for the host's other members.

use std::os::fd::BorrowedFd;

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_LEN, BPF_RET, BPF_W, sock_filter,
};
use libc::{SKF_AD_IFINDEX, SKF_AD_OFF, SKF_AD_PKTTYPE, SKF_NET_OFF};
use shunt_ring::{Ip, UDP_HEADER_LEN};
use shunt_sys::option;

use super::steering::{Flow, Source};

/// As many IPv6 sources as fit the 4,096 instructions of a classic program.
pub(super) const MOST_FILTERED: usize = 150;

/// What a datagram must show to be dropped.
enum Test {
    Equals { size: u32, offset: i32, value: u32 },
    NoLongerThan(u32),
}

fn instruction(code: u32, jump_if_true: u8, jump_if_false: u8, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: jump_if_true, jf: jump_if_false, k }
}

/// The tests for one source of one group. The filter sees the datagram from its UDP header on.
fn tests(flow: &Flow, source: &Source, longest: usize) -> Vec<Test> {
    let group = Ip::from(flow.key.local.0);
    let byte = |offset, value| Test::Equals { size: BPF_B, offset: SKF_NET_OFF + offset, value };
    let word = |offset, bytes: [u8; 4]| Test::Equals {
        size: BPF_W,
        offset: SKF_NET_OFF + offset,
        value: u32::from_be_bytes(bytes),
    };
    let words = |offset: i32, ip: Ip| {
        (0..4).map(move |index| word(offset + 4 * index as i32, ip.octets().as_chunks().0[index]))
    };
    // The kernel delivers what has IP options or extension headers.
    let mut tests: Vec<_> = match group.is_v4() {
        true => vec![word(16, group.v4_octets()), word(12, source.ip.v4_octets()), byte(0, 0x45)],
        false => [byte(6, libc::IPPROTO_UDP as u32)]
            .into_iter()
            .chain(words(24, group))
            .chain(words(8, source.ip))
            .collect(),
    };
    tests.push(Test::Equals {
        size: BPF_W,
        offset: SKF_AD_OFF + SKF_AD_IFINDEX,
        value: flow.interface,
    });
    tests.extend(source.port.map(|port| Test::Equals {
        size: BPF_H,
        offset: 0,
        value: port.into(),
    }));
    tests.push(Test::NoLongerThan((UDP_HEADER_LEN + longest) as u32));
    tests
}

/// Filters out what `flows` deliver, in place of any earlier filter. Returns false on failure.
pub(super) fn install(fd: BorrowedFd<'_>, flows: &[Flow]) -> bool {
    let (keep, discard) = (instruction(BPF_RET, 0, 0, u32::MAX), instruction(BPF_RET, 0, 0, 0));
    let mut program = vec![
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, (SKF_AD_OFF + SKF_AD_PKTTYPE) as u32),
        instruction(BPF_JMP | BPF_JEQ, 0, 1, libc::PACKET_LOOPBACK.into()),
        keep,
    ];
    let preamble = program.len();
    // A load past the end drops the datagram. IPv4's tests stay within any IP header, and IPv6's
    // look beyond only after a byte that is never 17 in an IPv4 header: the flags of a whole datagram.
    for flow in flows.iter().filter(|flow| flow.shared) {
        for source in &flow.sources {
            let Some(longest) = source.longest else { continue };
            let tests = tests(flow, source, longest);
            for (index, test) in tests.iter().enumerate() {
                let to_next = (2 * (tests.len() - index) - 1) as u8;
                program.extend(match *test {
                    Test::Equals { size, offset, value } => [
                        instruction(BPF_LD | size | BPF_ABS, 0, 0, offset as u32),
                        instruction(BPF_JMP | BPF_JEQ, 0, to_next, value),
                    ],
                    Test::NoLongerThan(len) => [
                        instruction(BPF_LD | BPF_W | BPF_LEN, 0, 0, 0),
                        instruction(BPF_JMP | BPF_JGT, to_next, 0, len),
                    ],
                });
            }
            program.push(discard);
        }
    }
    if program.len() == preamble {
        detach_filter(fd);
        return true;
    }
    program.push(keep);
    option::attach_filter(fd, &program).is_ok()
}

/// As [`install`], but the earlier filter goes in any case. With none, `flows` deliver nothing.
pub(super) fn shrink(fd: BorrowedFd<'_>, flows: &mut [Flow]) {
    if install(fd, flows) {
        return;
    }
    // The socket is charged for the old filter and the new at once, and may afford only one.
    detach_filter(fd);
    if !install(fd, flows) {
        flows.iter_mut().filter(|flow| flow.shared).for_each(|flow| flow.sources.clear());
    }
}

pub(crate) fn detach_filter(fd: BorrowedFd<'_>) {
    // It fails only when there is none.
    let _ = option::set(fd, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, 0);
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::net::{AddressFamily, SocketType, socket};
    use shunt_device::{FlowKey, Protocol};

    use super::*;

    fn group(number: u8) -> Flow {
        let ip = Ip::v4([10, 0, 0, 2]);
        let source = Source {
            ip,
            port: None,
            reply_from: ip,
            longest: Some(548),
            longest_planned: 548,
            longest_seen: 0,
        };
        let key = FlowKey::new(Protocol::Udp, ([239, 0, 0, number], 7000).into(), None);
        Flow { key, port: 0, interface: 1, sources: vec![source], shared: true }
    }

    #[test]
    fn short_of_memory_the_rings_deliver_only_what_a_filter_drops() {
        shunt_sys::netns::isolate().expect("this test needs root");
        let allow = |bytes: usize| {
            std::fs::write("/proc/sys/net/core/optmem_max", bytes.to_string()).unwrap();
        };
        let owned = socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
        let (fd, mut flows) = (owned.as_fd(), (0..10).map(group).collect::<Vec<_>>());
        let has_filter =
            || option::get_bytes(fd, libc::SOL_SOCKET, libc::SO_GET_FILTER, &mut []) != Ok(0);
        let sources = |flows: &[Flow]| flows.iter().map(|flow| flow.sources.len()).sum::<usize>();
        let least = (0..100_000).step_by(64).find(|&bytes| {
            allow(bytes);
            install(fd, &flows)
        });
        flows.pop();
        assert!(least.is_some() && !install(fd, &flows));

        shrink(fd, &mut flows);
        assert_eq!((has_filter(), sources(&flows)), (true, 9));

        allow(0);
        shrink(fd, &mut flows);
        assert_eq!((has_filter(), sources(&flows)), (false, 0));
    }
}
