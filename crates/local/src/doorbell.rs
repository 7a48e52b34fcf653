//! Waking the peer. One socket serves all of a stack's connections, so none needs a descriptor.
//!
//! Anybody can ring a doorbell. That only makes its owner look at a ring. It is a netlink socket between
//! programs, because a stranger could send a Unix socket a descriptor that takes long to close.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};
use shunt_sys::{Errno, HiddenFd, Result, Transient};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A token takes less of the socket's receive buffer than this.
const TOKEN_COST: usize = 2048;
/// A flood must not hold the owner.
const MOST_AT_ONCE: usize = 256;

/// Whom to wake for one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    port: u32,
    token: u32,
}

fn open_socket() -> Result<OwnedFd> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::USERSOCK));
    net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)
}

impl Address {
    /// Rings from a socket that is made for the purpose.
    pub fn ring(&self) -> Result<()> {
        self.ring_from(Transient::from(open_socket()?).as_fd())
    }

    fn ring_from(&self, socket: BorrowedFd<'_>) -> Result<()> {
        let address = SocketAddrNetlink::new(self.port, 0);
        match net::sendto(socket, self.token.as_bytes(), SendFlags::DONTWAIT, &address) {
            // The owner's queue is full, so it will look at all its rings.
            Err(Errno::AGAIN) => Ok(()),
            sent => sent.map(drop),
        }
    }
}

/// A socket that is readable once a peer has rung.
#[derive(Debug)]
pub struct Doorbell {
    socket: HiddenFd,
    port: u32,
    /// A queue that has held this many may have been full.
    capacity: usize,
}

impl Doorbell {
    /// Opens one in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let (socket, mut port) = (HiddenFd::new(open_socket()?)?, 0_u32);
        // A random port is unlikely to pass to another socket once this one has closed.
        getrandom(port.as_mut_bytes(), GetRandomFlags::INSECURE)?;
        port |= 1 << 31;
        net::bind(&socket, &SocketAddrNetlink::new(port, 0))?;
        let capacity = sockopt::socket_recv_buffer_size(&socket)? / TOKEN_COST;
        Ok(Self { socket, port, capacity: capacity.min(MOST_AT_ONCE) })
    }

    /// The address that makes [`take`](Self::take) report `token`.
    pub fn address(&self, token: u32) -> Address {
        Address { port: self.port, token }
    }

    /// Rings a peer's doorbell. It never waits.
    pub fn ring(&self, peer: &Address) -> Result<()> {
        peer.ring_from(self.socket.as_fd())
    }

    /// Reports the tokens that have come. Returns false if some may have been lost.
    pub fn take(&self, mut report: impl FnMut(u32)) -> bool {
        let (mut token, mut are_tokens) = ([0; 4], true);
        let next = |_| {
            let flags = RecvFlags::DONTWAIT | RecvFlags::TRUNC;
            // A stranger's long message can fill the queue by itself.
            are_tokens &= net::recv(&self.socket, &mut token, flags).ok()?.1 == token.len();
            report(u32::from_ne_bytes(token));
            Some(())
        };
        (0..MOST_AT_ONCE).map_while(next).count() < self.capacity && are_tokens
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
