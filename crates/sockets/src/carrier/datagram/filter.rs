//! The socket filter that drops the kernel's copy of multicast that a ring delivers.
//!
//! The kernel must still get a steered group, for the host's other members. The filter is classic
//! BPF, which needs no capability. It is a tree of comparisons, so a further group costs two
//! instructions.

use std::os::fd::BorrowedFd;

use libc::{BPF_ABS, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
use libc::{SKF_AD_IFINDEX, SKF_AD_OFF, SKF_AD_PKTTYPE, SKF_AD_PROTOCOL, SKF_NET_OFF};
use shunt_device::{FlowKey, Protocol};
use shunt_ring::Ip;
use shunt_sys::option;

const KEEP: sock_filter = instruction(BPF_RET, 0, 0, u32::MAX);
const DROP: sock_filter = instruction(BPF_RET, 0, 0, 0);

/// A group on one interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupKey {
    pub(super) address: Ip,
    pub(super) interface: u32,
}

impl GroupKey {
    /// The rule that brings the group's datagrams for `port`.
    pub(super) fn flow(self, port: u16) -> FlowKey {
        FlowKey::new(Protocol::Udp, (self.address.canonical(), port).into(), None)
    }
}

/// A sender's address and port.
pub(super) type Source = (Ip, u16);

/// The datagrams to drop: a whole group's, or only one sender's.
pub(super) type Selector = (GroupKey, Option<Source>);

/// A field of the datagram, and the value that it must have.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Test {
    size: u32,
    offset: i32,
    value: u32,
}

const fn instruction(code: u32, jump_if_true: u8, jump_if_false: u8, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: jump_if_true, jf: jump_if_false, k }
}

/// The filter sees the datagram from its UDP header on, and other headers at special offsets.
fn tests(&(group, source): &Selector) -> Vec<Test> {
    let metadata = |field, value| Test { size: BPF_W, offset: SKF_AD_OFF + field, value };
    let (ethertype, source_at, destination_at, skipped_words) = match group.address.is_v4() {
        true => (libc::ETH_P_IP, 12, 16, 3),
        false => (libc::ETH_P_IPV6, 8, 24, 0),
    };
    let address = |at: i32, ip: Ip| {
        let words = (skipped_words..4).map(move |index| ip.octets().as_chunks().0[index]);
        let test = |(word, offset)| Test { size: BPF_W, offset, value: u32::from_be_bytes(word) };
        words.zip((SKF_NET_OFF + at..).step_by(4)).map(test)
    };
    // No ring sees what this host loops back, or what comes in a frame for the host alone.
    let mut tests = vec![
        metadata(SKF_AD_PKTTYPE, libc::PACKET_MULTICAST.into()),
        metadata(SKF_AD_PROTOCOL, ethertype as u32),
        metadata(SKF_AD_IFINDEX, group.interface),
    ];
    tests.extend(address(destination_at, group.address));
    if let Some((ip, port)) = source {
        tests.extend(address(source_at, ip));
        tests.push(Test { size: BPF_H, offset: 0, value: port.into() });
    }
    tests
}

/// The code for sorted `paths` whose first `depth` tests have passed. It ends in a verdict.
fn compile(paths: &[Vec<Test>], depth: usize) -> Vec<sock_filter> {
    let Some(Test { size, offset, .. }) = paths[0].get(depth) else { return vec![DROP] };
    let mut code = vec![instruction(BPF_LD | size | BPF_ABS, 0, 0, *offset as u32)];
    for alike in paths.chunk_by(|one, other| one[depth] == other[depth]) {
        let (value, branch) = (alike[0][depth].value, compile(alike, depth + 1));
        match u8::try_from(branch.len()) {
            Ok(len) => code.push(instruction(BPF_JMP | BPF_JEQ, 0, len, value)),
            // A conditional jump does not reach that far.
            Err(_) => code.extend([
                instruction(BPF_JMP | BPF_JEQ, 1, 0, value),
                instruction(BPF_JMP | BPF_JA, 0, 0, branch.len() as u32),
            ]),
        }
        code.extend(branch);
    }
    code.push(KEEP);
    code
}

/// Drops what `selectors` name, in place of any earlier filter. Returns false, and leaves that
/// filter, if the new one is too long or the socket has no memory for it.
pub(super) fn install(fd: BorrowedFd<'_>, selectors: &[Selector]) -> bool {
    if selectors.is_empty() {
        detach_filter(fd);
        return true;
    }
    let mut paths: Vec<_> = selectors.iter().map(tests).collect();
    paths.sort_unstable();
    let program = compile(&paths, 0);
    program.len() <= libc::BPF_MAXINSNS as usize && option::attach_filter(fd, &program).is_ok()
}

pub(crate) fn detach_filter(fd: BorrowedFd<'_>) {
    // This fails only if the socket has no filter.
    let _ = option::set(fd, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, 0);
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, UdpSocket};
    use std::os::fd::AsFd;

    use super::*;

    fn group(address: &str, interface: u32) -> GroupKey {
        GroupKey { address: address.parse::<IpAddr>().unwrap().into(), interface }
    }

    /// Runs the program on a datagram that passes exactly the tests of `datagram`.
    fn drops(selectors: &[Selector], datagram: Selector) -> bool {
        let mut paths: Vec<_> = selectors.iter().map(tests).collect();
        paths.sort_unstable();
        let (program, fields) = (compile(&paths, 0), tests(&datagram));
        let (mut at, mut loaded) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            at += 1 + match u32::from(code) {
                BPF_RET => return k == 0,
                code if code == BPF_JMP | BPF_JA => k as usize,
                code if code == BPF_JMP | BPF_JEQ => if loaded == k { jt } else { jf }.into(),
                _ => {
                    loaded = fields.iter().find(|it| it.offset == k as i32).unwrap().value;
                    0
                }
            };
        }
    }

    #[test]
    fn it_drops_what_is_selected_and_nothing_else() {
        let (v4, v6) = (Ip::v4([10, 0, 0, 2]), Ip::v6([0xfd; 16]));
        let mut selectors: Vec<_> = (0..1000)
            .flat_map(|n| [format!("239.1.{}.{}", n / 250, n % 250), format!("ff15::{:x}", n / 4)])
            .map(|address| (group(&address, 2), None))
            .collect();
        selectors.extend([
            (group("239.2.0.1", 2), Some((v4, 9))),
            (group("239.1.0.1", 2), Some((v4, 9))),
            (group("ff15::1:1", 3), Some((v6, 9))),
        ]);

        for (address, interface, source, expected) in [
            ("239.1.3.249", 2, (v4, 1), true),
            ("239.1.0.1", 2, (v4, 1), true),
            ("239.1.3.250", 2, (v4, 1), false),
            ("239.1.0.1", 3, (v4, 1), false),
            ("239.2.0.1", 2, (v4, 9), true),
            ("239.2.0.1", 2, (v4, 1), false),
            ("239.2.0.1", 2, (Ip::v4([10, 0, 0, 3]), 9), false),
            ("ff15::f9", 2, (v6, 1), true),
            ("ff15::fa", 2, (v6, 1), false),
            ("ff15::1:1", 3, (v6, 9), true),
            ("ff15::1:1", 2, (v6, 9), false),
        ] {
            let datagram = (group(address, interface), Some(source));
            assert_eq!(drops(&selectors, datagram), expected, "{datagram:?}");
        }
    }

    #[test]
    fn the_kernel_takes_a_thousand_groups_and_keeps_its_filter_if_given_too_many() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let groups = |count: u32| -> Vec<Selector> {
            let address = |n: u32| Ip::v4((0xef00_0000 + n).to_be_bytes());
            (0..count).map(|n| (GroupKey { address: address(n), interface: 2 }, None)).collect()
        };
        let len = || option::get_bytes(&socket, libc::SOL_SOCKET, libc::SO_GET_FILTER, &mut []);

        assert!(install(socket.as_fd(), &groups(1000)));
        assert!(!install(socket.as_fd(), &groups(3000)));
        assert!(len().unwrap() > 2000);

        assert!(install(socket.as_fd(), &[]));
        assert_eq!(len(), Ok(0));
    }
}
