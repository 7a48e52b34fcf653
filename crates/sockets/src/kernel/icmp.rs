//! Routers' advice about a path: a smaller MTU, or a better gateway.
//!
//! Linux takes such advice about a connection only if it quotes a byte that the socket has in
//! flight, which a frozen socket never has. So Shunt listens too.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_LDX, BPF_MSH};
use libc::{BPF_RET, sock_filter};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};
use shunt_policy::Flow;
use shunt_sys::{HiddenFd, Result, option};
use shunt_tcp::Seq;

use crate::SleepList;
use crate::network::remote_of;

/// ICMP's type and code for "fragmentation needed" (RFC 1191), and its type for a redirect.
const NEEDS_FRAGMENTATION: u32 = 0x0304;
const REDIRECT: u8 = 5;
const ICMPV6_TOO_BIG: u8 = 2;
const ICMPV6_REDIRECT: u8 = 137;
const REDIRECTED_HEADER: u8 = 4;
const ICMP_HEADER_LEN: usize = 8;
const IPV6_HEADER_LEN: usize = 40;
/// A redirect's header, target and destination, which its options follow (RFC 4861 §4.5).
const REDIRECT_LEN: usize = 40;
const LONGEST_MESSAGE: usize = 1280;
const MESSAGES_AT_ONCE: usize = 64;

/// An ICMP message, and the packet that it quotes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Advice {
    pub(crate) protocol: u8,
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    /// The sequence number, if the packet is a segment.
    pub(crate) seq: Seq,
    pub(crate) message: Vec<u8>,
}

impl Advice {
    pub(crate) fn is_about(&self, flow: &Flow) -> bool {
        (self.protocol, self.local, Some(self.remote))
            == (flow.protocol, flow.local, remote_of(flow))
    }

    /// Whether both are about one flow.
    pub(crate) fn repeats(&self, other: &Self) -> bool {
        (self.protocol, self.local, self.remote) == (other.protocol, other.local, other.remote)
    }

    /// An IPv4 raw socket gives the IP header too.
    fn parse_v4(packet: &[u8]) -> Option<Self> {
        let after_header = |ip: &[u8]| Some(usize::from(ip.first()? & 0xf) * 4);
        let message = packet.get(after_header(packet)?..)?;
        let quoted = message.get(ICMP_HEADER_LEN..)?;
        let address = |at| Some(IpAddr::from(*quoted.get(at..)?.first_chunk::<4>()?));
        let transport = quoted.get(after_header(quoted)?..)?;
        Self::new(*quoted.get(9)?, [address(12)?, address(16)?], transport, message)
    }

    fn parse_v6(message: &[u8]) -> Option<Self> {
        let mut start = 0;
        if message.first() == Some(&ICMPV6_REDIRECT) {
            start = REDIRECT_LEN;
            while *message.get(start)? != REDIRECTED_HEADER {
                start += 8 * usize::from(*message.get(start + 1).filter(|&&len| len != 0)?);
            }
        }
        let quoted = message.get(start + ICMP_HEADER_LEN..)?;
        let address = |at| Some(IpAddr::from(*quoted.get(at..)?.first_chunk::<16>()?));
        let transport = quoted.get(IPV6_HEADER_LEN..)?;
        Self::new(*quoted.get(6)?, [address(8)?, address(24)?], transport, message)
    }

    fn new(
        protocol: u8,
        [from, to]: [IpAddr; 2],
        transport: &[u8],
        message: &[u8],
    ) -> Option<Self> {
        let [a, b, c, d, seq @ ..] = *transport.first_chunk::<8>()?;
        let local = SocketAddr::new(from, u16::from_be_bytes([a, b]));
        let remote = SocketAddr::new(to, u16::from_be_bytes([c, d]));
        let (seq, message) = (Seq(u32::from_be_bytes(seq)), message.to_vec());
        Some(Self { protocol, local, remote, seq, message })
    }
}

/// Raw sockets that get the advice which the firewall has let in.
pub(super) struct Icmp {
    ipv4: HiddenFd,
    /// `None` on a host without IPv6.
    ipv6: Option<HiddenFd>,
}

impl Icmp {
    pub(super) fn open() -> Result<Self> {
        let open = |family, protocol, filter: &[sock_filter]| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let fd = net::socket_with(family, SocketType::RAW, flags, Some(protocol))?;
            option::attach_filter(&fd, filter).and_then(|()| HiddenFd::new(fd))
        };
        let step = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
        let accept_if = |value, distance| step(BPF_JMP | BPF_JEQ | BPF_K, value, distance);
        let [refuse, accept] = [0, u32::MAX].map(|len| step(BPF_RET | BPF_K, len, 0));
        let ipv4 = [
            step(BPF_LDX | BPF_B | BPF_MSH, 0, 0),
            step(BPF_LD | BPF_H | BPF_IND, 0, 0),
            accept_if(NEEDS_FRAGMENTATION, 3),
            step(BPF_LD | BPF_B | BPF_IND, 0, 0),
            accept_if(REDIRECT.into(), 1),
            refuse,
            accept,
        ];
        let ipv6 = [
            step(BPF_LD | BPF_B | BPF_ABS, 0, 0),
            accept_if(ICMPV6_TOO_BIG.into(), 2),
            accept_if(ICMPV6_REDIRECT.into(), 1),
            refuse,
            accept,
        ];
        Ok(Self {
            ipv4: open(AddressFamily::INET, ipproto::ICMP, &ipv4)?,
            ipv6: open(AddressFamily::INET6, ipproto::ICMPV6, &ipv6).ok(),
        })
    }

    pub(super) fn watch_during(&self, sleep: &mut SleepList) {
        self.ipv6
            .iter()
            .chain([&self.ipv4])
            .for_each(|it| sleep.watch(it.as_raw_fd(), libc::POLLIN));
    }

    pub(super) fn drain(&self, report: &mut dyn FnMut(Advice)) {
        let mut drain = |socket: &HiddenFd, parse: fn(&[u8]) -> Option<Advice>| {
            let mut bytes = [0; LONGEST_MESSAGE];
            for _ in 0..MESSAGES_AT_ONCE {
                let Ok((len, _)) = net::recv(socket, &mut bytes[..], RecvFlags::empty()) else {
                    break;
                };
                parse(&bytes[..len]).into_iter().for_each(&mut *report);
            }
        };
        drain(&self.ipv4, Advice::parse_v4);
        self.ipv6.iter().for_each(|socket| drain(socket, Advice::parse_v6));
    }

    /// Sends advice to this host again, for a socket that can now take it. If that fails, the router
    /// repeats it after a retransmission. A redirect counts only if the router sends it.
    pub(super) fn repeat(&self, advice: &Advice) {
        let (socket, to) = match (advice.local.ip(), advice.message.first()) {
            (IpAddr::V4(_), Some(&REDIRECT)) | (IpAddr::V6(_), Some(&ICMPV6_REDIRECT)) => return,
            (ip @ IpAddr::V4(_), _) => (Some(&self.ipv4), SocketAddr::new(ip, 0)),
            (IpAddr::V6(ip), _) => (self.ipv6.as_ref(), SocketAddrV6::new(ip, 0, 0, 0).into()),
        };
        let _ = socket.map(|socket| net::sendto(socket, &advice.message, SendFlags::NOSIGNAL, &to));
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    const SEGMENT: [u8; 8] = [0, 80, 1, 0, 0, 0, 0, 7];

    fn summary(advice: Option<Advice>) -> Option<String> {
        advice.map(|it| format!("{} {} {} {}", it.protocol, it.local, it.remote, it.seq.0))
    }

    #[test]
    fn the_quoted_flow_is_found_behind_options_and_a_cut_message_is_ignored() {
        let header = |words: u8| {
            let fixed = [0x40 | words, 0, 0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
            [&fixed[..], &vec![1; usize::from(words) * 4 - 20]].concat()
        };
        let ipv4 = [&header(6)[..], &[3, 4, 0, 0, 0, 0, 5, 0], &header(7), &SEGMENT].concat();
        let [from, to] = [1, 2].map(|last| Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, last).octets());
        let quoted = [&[0x60, 0, 0, 0, 0, 0, 6, 64][..], &from, &to, &SEGMENT].concat();
        let too_big = [&[ICMPV6_TOO_BIG; 8][..], &quoted].concat();
        let options = [2, 1, 0, 0, 0, 0, 0, 0, REDIRECTED_HEADER, 7, 0, 0, 0, 0, 0, 0];
        let redirect = [&[ICMPV6_REDIRECT; REDIRECT_LEN][..], &options, &quoted].concat();

        assert_eq!(summary(Advice::parse_v4(&ipv4)).unwrap(), "6 10.0.0.1:80 10.0.0.2:256 7");
        assert!((0..ipv4.len()).all(|len| Advice::parse_v4(&ipv4[..len]).is_none()));
        for message in [too_big, redirect] {
            assert_eq!(
                summary(Advice::parse_v6(&message)).unwrap(),
                "6 [fd00::1]:80 [fd00::2]:256 7"
            );
            assert!((0..message.len()).all(|len| Advice::parse_v6(&message[..len]).is_none()));
        }
    }
}
