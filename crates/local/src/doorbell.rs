//! Waking the peer. One datagram socket serves all of a stack's connections, so none needs a descriptor.
//!
//! Anybody can ring a doorbell. That only makes its owner look at a ring.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};
use shunt_sys::{Errno, HiddenFd, Result, Transient, option};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SO_PASSRIGHTS: i32 = 83;
/// A queue that has held this many may have been full. `net.unix.max_dgram_qlen` starts at 10.
const SHORTEST_QUEUE: usize = 10;
/// A flood must not hold the owner.
const MOST_AT_ONCE: usize = 256;

/// Whom to wake for one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    doorbell: [u8; 12],
    token: u32,
}

fn name(doorbell: [u8; 12]) -> Result<SocketAddrUnix> {
    const PREFIX: &[u8] = b"shunt/doorbell/";
    let mut name = [0; PREFIX.len() + 12];
    name[..PREFIX.len()].copy_from_slice(PREFIX);
    name[PREFIX.len()..].copy_from_slice(&doorbell);
    SocketAddrUnix::new_abstract_name(&name)
}

fn open_socket() -> Result<std::os::fd::OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
}

impl Address {
    /// Rings from a socket that is made for the purpose.
    pub fn ring(&self) -> Result<()> {
        match self.ring_from(Transient::from(open_socket()?).as_fd()) {
            // The owner's queue is full, so it will look at all its rings.
            Err(Errno::AGAIN) => Ok(()),
            result => result,
        }
    }

    fn ring_from(&self, socket: BorrowedFd<'_>) -> Result<()> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        net::sendto(socket, self.token.as_bytes(), flags, &name(self.doorbell)?).map(drop)
    }
}

/// A socket that is readable once a peer has rung.
#[derive(Debug)]
pub struct Doorbell {
    socket: HiddenFd,
    name: [u8; 12],
}

impl Doorbell {
    /// Opens one in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let (socket, mut random) = (HiddenFd::new(open_socket()?)?, [0; 12]);
        // Closing a descriptor that a stranger has sent could block. Linux before 6.16 lacks the option.
        let _ = option::set(&socket, libc::SOL_SOCKET, SO_PASSRIGHTS, 0);
        getrandom(&mut random, GetRandomFlags::INSECURE)?;
        // Letters keep the name fit for `ss -x`.
        let letters = random.map(|byte| b'a' + byte % 26);
        net::bind(&socket, &name(letters)?).map(|()| Self { socket, name: letters })
    }

    /// The address that makes [`take`](Self::take) report `token`.
    pub fn address(&self, token: u32) -> Address {
        Address { doorbell: self.name, token }
    }

    /// Rings a peer's doorbell. It never waits.
    pub fn ring(&self, peer: &Address) -> Result<()> {
        match peer.ring_from(self.socket.as_fd()) {
            // Other peers that do not listen may have used up this socket's send buffer.
            Err(Errno::AGAIN) => peer.ring(),
            result => result,
        }
    }

    /// Reports the tokens that have come. Returns false if some may have been lost.
    pub fn take(&self, mut report: impl FnMut(u32)) -> bool {
        let mut token = [0; 4];
        let next = |_| {
            net::recv(&self.socket, &mut token, RecvFlags::DONTWAIT).ok()?;
            report(u32::from_ne_bytes(token));
            Some(())
        };
        (0..MOST_AT_ONCE).map_while(next).count() < SHORTEST_QUEUE
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
