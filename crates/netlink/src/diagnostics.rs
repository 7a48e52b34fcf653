//! Socket monitoring (`linux/inet_diag.h`): listing sockets, which socket the kernel would give a
//! datagram to, and ending a connection as `ss -K` does.

use std::net::{IpAddr, SocketAddr};

use shunt_sys::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::message::{self, AF_INET, AF_INET6, NLM_F_ACK, NLM_F_DUMP, Request};
use crate::socket::{self, Socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const IPPROTO_TCP: u8 = 6;
const IPPROTO_UDP: u8 = 17;
const TCP_TIME_WAIT: u8 = 6;
const TCP_LISTEN: u8 = 10;
/// The attribute that holds a `struct tcp_info`, and the offsets of three counts in that.
const INET_DIAG_INFO: u16 = 2;
const BYTES_RECEIVED: usize = 128;
const BYTES_SENT: usize = 200;
const BYTES_RETRANSMITTED: usize = 208;
const ANY_COOKIE: [u32; 2] = [u32::MAX; 2];

/// `struct inet_diag_sockid`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `struct inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    family: u8,
    protocol: u8,
    extensions_and_padding: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `struct inet_diag_msg`.
#[derive(FromBytes)]
#[repr(C)]
struct Answer {
    family: u8,
    state: u8,
    _timer: [u8; 2],
    id: SocketId,
    _expiry_and_queues: [u32; 3],
    owner: u32,
    inode: u32,
}

/// A TCP or UDP socket that has an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelSocket {
    /// The inode that `/proc/PID/fd` shows.
    pub inode: u64,
    /// Its own address.
    pub local: SocketAddr,
    /// Its peer's address.
    pub remote: Option<SocketAddr>,
    /// Whether it is a TCP listener.
    pub is_listening: bool,
    /// The TCP payload that it has sent, and received. The kernel keeps no such counts for UDP.
    pub bytes: [u64; 2],
}

impl KernelSocket {
    fn parse(body: &[u8]) -> Option<Self> {
        let (Answer { family, state, id, inode, .. }, attributes) = message::split(body)?;
        let end = |end: usize| {
            let ip =
                message::address(&id.addresses[end][..if family == AF_INET { 4 } else { 16 }])?;
            Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(id.ports[end])))
        };
        let info = attributes.bytes(INET_DIAG_INFO).unwrap_or_default();
        let count = |at: usize| info.get(at..at + 8).and_then(|it| u64::read_from_bytes(it).ok());
        let [sent, repeated, received] =
            [BYTES_SENT, BYTES_RETRANSMITTED, BYTES_RECEIVED].map(|at| count(at).unwrap_or(0));
        Some(Self {
            inode: inode.into(),
            local: end(0)?,
            remote: end(1).filter(|remote| remote.port() != 0),
            is_listening: state == TCP_LISTEN,
            bytes: [sent.saturating_sub(repeated), received],
        })
    }
}

/// Asks the kernel about the sockets of every process in a network namespace.
pub struct Diagnostics {
    socket: Socket,
}

impl Diagnostics {
    /// Opens it in the calling thread's namespace. Needs no privilege.
    pub fn open() -> Result<Self> {
        Ok(Self { socket: Socket::open(socket::SOCK_DIAG)? })
    }

    /// The sockets of one IP protocol, in both families.
    pub fn list(&mut self, protocol: u8) -> Result<Vec<KernelSocket>> {
        let mut dump = |family| {
            let extensions_and_padding = [1 << (INET_DIAG_INFO - 1), 0];
            let (states, id) = (!(1 << TCP_TIME_WAIT), SocketId::default());
            let question = Question { family, protocol, extensions_and_padding, states, id };
            let mut request = Request::new(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, question);
            self.socket.dump(&mut request, KernelSocket::parse)
        };
        let mut sockets = dump(AF_INET)?;
        // The kernel may have no IPv6.
        sockets.extend(dump(AF_INET6).unwrap_or_default());
        Ok(sockets)
    }

    /// The inode of the socket that would get a datagram which arrives on `interface`.
    pub fn udp_receiver(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        interface: u32,
    ) -> Result<u64> {
        let question = Question::new(IPPROTO_UDP, [from, to], interface, ANY_COOKIE);
        self.socket.get(&mut Request::new(SOCK_DIAG_BY_FAMILY, 0, question), |body| {
            Answer::read_from_prefix(body).ok().map(|(answer, _)| answer.inode.into())
        })
    }

    /// The inode and the owner of the TCP socket that has this local and this remote address.
    pub fn connection(&mut self, ends: [SocketAddr; 2]) -> Result<(u64, u32)> {
        let question = Question::new(IPPROTO_TCP, ends, 0, ANY_COOKIE);
        self.socket.get(&mut Request::new(SOCK_DIAG_BY_FAMILY, 0, question), |body| {
            let (answer, _) = Answer::read_from_prefix(body).ok()?;
            // The kernel answers with a listener if it has no such connection.
            (answer.state != TCP_LISTEN && answer.inode != 0)
                .then_some((answer.inode.into(), answer.owner))
        })
    }

    /// Aborts the connection whose socket has these addresses, is bound to `interface` or to 0, and
    /// has this `SO_COOKIE`. Needs `CAP_NET_ADMIN`.
    pub fn destroy(&mut self, ends: [SocketAddr; 2], interface: u32, cookie: u64) -> Result<()> {
        let cookie = [cookie as u32, (cookie >> 32) as u32];
        let question = Question::new(IPPROTO_TCP, ends, interface, cookie);
        self.socket.command(&mut Request::new(SOCK_DESTROY, NLM_F_ACK, question))
    }
}

impl Question {
    fn new(protocol: u8, ends: [SocketAddr; 2], interface: u32, cookie: [u32; 2]) -> Self {
        let octets = |address: SocketAddr| match address.ip().to_canonical() {
            IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let ports = ends.map(|address| address.port().to_be_bytes());
        Self {
            family: message::family(ends[1].ip().to_canonical()),
            protocol,
            extensions_and_padding: [0; 2],
            states: u32::MAX,
            id: SocketId { ports, addresses: ends.map(octets), interface, cookie },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[test]
    fn the_receiver_is_the_socket_that_matches_best_in_either_family() {
        for (bound, host) in [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("::", "127.0.0.1")] {
            let at = |ip: &str, port| SocketAddr::new(ip.parse().unwrap(), port);
            let socket = UdpSocket::bind(at(bound, 0)).unwrap();
            let to = at(host, socket.local_addr().unwrap().port());
            let mut diagnostics = Diagnostics::open().unwrap();
            let inode = rustix::fs::fstat(&socket).unwrap().st_ino;
            assert_eq!(diagnostics.udp_receiver(at(host, 9), to, 1), Ok(inode));

            socket.connect(at(host, 10)).unwrap();

            assert_eq!(diagnostics.udp_receiver(at(host, 10), to, 1), Ok(inode));
            assert!(diagnostics.udp_receiver(at(host, 9), to, 1).is_err());
        }
    }
}
