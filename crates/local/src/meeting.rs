//! How the two ends of a connection find each other, and come to share memory.
//!
//! ```text
//!  host                                        guest
//!  listens at a name made of the addresses ◀── connects
//!  checks the guest's user                     checks the host's user
//!                                          ◀── greeting, proof
//!  greeting, proof, memory ──────────────────▶
//! ```
//!
//! `sock_diag` says which socket is the other end, and who owns it. A proof is an `O_PATH` descriptor of
//! the sender's end: it shows the inode, cannot be read or reopened, and keeps nothing open. It goes only
//! to that owner or to root, so whoever takes the name first has nothing to relay.
//!
//! No step waits. Each end takes the next one when it is called again.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::net::SocketAddrUnix;
use shunt_netlink::Diagnostics;
use shunt_sys::{Errno, Result, Transient, option};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::channel::{BACKLOG, Channel, Listener, Message, identify};
use crate::{Address, End, Segment, Side};

/// The one layout of the memory that this release knows.
const VERSION: u16 = 1;
const MAGIC: [u8; 4] = *b"SHNT";

/// Why a meeting has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The other end is not a socket of this network namespace, under the reversed addresses.
    #[error("the other end is not on this host")]
    NoPeer,
    /// Whoever came is not the other end's owner, or has not shown that it holds that end.
    #[error("the other process has not proved that it holds the other end")]
    Unproven,
    /// The two releases have no layout in common, or the peer sent nonsense.
    #[error("the other process speaks another version")]
    Incompatible,
    /// The peer has given up.
    #[error("the other process has left")]
    Left,
    /// A system call has failed.
    #[error(transparent)]
    System(#[from] Errno),
}

/// The one message that each end sends. A later release may add to its end.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 4],
    /// The oldest and the newest layout that a guest knows. The host names its choice in both.
    versions: [u16; 2],
    address: Address,
}

impl Greeting {
    /// That of an end which is woken at `address`.
    pub fn new(address: Address) -> Self {
        Self { magic: MAGIC, versions: [VERSION; 2], address }
    }

    /// Where the sender of `message` is woken, if this release can work with it.
    pub fn parse(message: &[u8]) -> Result<Address, Refusal> {
        match Self::read_from_prefix(message) {
            Ok((Self { magic: MAGIC, versions: [oldest, newest], address }, _))
                if (oldest..=newest).contains(&VERSION) =>
            {
                Ok(address)
            }
            _ => Err(Refusal::Incompatible),
        }
    }
}

/// The socket at the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its inode.
    pub inode: u64,
    /// The user who owns it.
    pub owner: u32,
}

impl Peer {
    /// Asks the kernel for the other end of the connection from `local` to `remote`.
    pub fn find(
        diagnostics: &mut Diagnostics,
        [local, remote]: [SocketAddr; 2],
    ) -> Result<Self, Refusal> {
        let (inode, owner) =
            diagnostics.connection([remote, local]).map_err(|_| Refusal::NoPeer)?;
        Ok(Self { inode, owner })
    }

    fn may_be_behind(self, channel: BorrowedFd<'_>) -> bool {
        // `struct ucred`. Its process ID is 0 for a peer in another PID namespace.
        let mut credentials = [u32::MAX; 3];
        let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
        option::get_bytes(channel, level, name, credentials.as_mut_bytes()).is_ok()
            && [0, self.owner].contains(&credentials[1])
    }

    fn is_shown_by(self, proof: BorrowedFd<'_>, own: BorrowedFd<'_>) -> bool {
        identify(own).is_some_and(|(sockets, _)| identify(proof) == Some((sockets, self.inode)))
    }
}

/// What a meeting has brought about.
#[derive(Debug)]
pub struct Agreement {
    /// This end's rings.
    pub end: End,
    /// Which end that is.
    pub side: Side,
    /// The memory's file, for the watcher.
    pub file: Transient,
    /// Where the peer is woken.
    pub peer: Address,
}

#[derive(Debug)]
enum State {
    /// A guest has found nobody yet.
    Knocking,
    Listening(Listener),
    /// The process at the other end of the channel belongs to the right user.
    Connected {
        channel: Channel,
        peer: Peer,
        has_greeted: bool,
    },
}

/// One end's part in a meeting.
#[derive(Debug)]
pub struct Meeting {
    side: Side,
    place: SocketAddrUnix,
    state: State,
}

/// The side that the end at `local` takes, and the abstract name at which the host listens.
pub fn meeting_place(ends: [SocketAddr; 2]) -> Result<(Side, SocketAddrUnix), Refusal> {
    let [local, remote] = ends.map(|it| (it.port(), it.ip().to_canonical()));
    if local == remote {
        return Err(Refusal::NoPeer);
    }
    // The higher port is usually the client's, so a server with many clients listens for none.
    let side = if local > remote { Side::Host } else { Side::Guest };
    let (host, guest) = (local.max(remote), local.min(remote));
    let name = format!("shunt/{}/{}/{}/{}", host.1, host.0, guest.1, guest.0);
    Ok((side, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

impl Meeting {
    /// Starts the meeting for a connection, given its local and its remote address.
    pub fn begin(ends: [SocketAddr; 2]) -> Result<Self, Refusal> {
        let (side, place) = meeting_place(ends)?;
        let state = match side {
            Side::Host => State::Listening(Listener::open(&place)?),
            Side::Guest => State::Knocking,
        };
        Ok(Self { side, place, state })
    }

    /// Whether it holds a descriptor. One that does not can be dropped and begun again.
    pub fn is_open(&self) -> bool {
        !matches!(self.state, State::Knocking)
    }

    /// Returns whether the other end's owner has come. `find` is called only once somebody has.
    pub fn make_contact(
        &mut self,
        mut find: impl FnMut() -> Result<Peer, Refusal>,
    ) -> Result<bool, Refusal> {
        for _ in 0..BACKLOG {
            let channel = match &self.state {
                State::Connected { .. } => return Ok(true),
                State::Listening(listener) => listener.accept(),
                State::Knocking => Channel::connect(&self.place),
            };
            let (channel, peer) = match channel {
                Err(Errno::AGAIN | Errno::CONNREFUSED) => break,
                channel => (channel?, find()?),
            };
            if peer.may_be_behind(channel.as_fd()) {
                self.state = State::Connected { channel, peer, has_greeted: false };
                return Ok(true);
            } else if self.side == Side::Guest {
                return Err(Refusal::Unproven);
            }
        }
        Ok(false)
    }

    /// Takes the next step after contact. This end is `socket`, and is woken at `address`.
    pub fn advance(
        &mut self,
        socket: BorrowedFd<'_>,
        address: Address,
    ) -> Result<Option<Agreement>, Refusal> {
        let (side, State::Connected { channel, peer, has_greeted }) = (self.side, &mut self.state)
        else {
            return Ok(None);
        };
        let greeting = Greeting::new(address);
        if side == Side::Guest && !std::mem::replace(has_greeted, true) {
            channel.send(greeting.as_bytes(), &[prove(socket)?.as_fd()])?;
        }
        let Some(Message { bytes, files }) = channel.receive()? else { return Ok(None) };
        let (peer_address, mut files) = (Greeting::parse(&bytes)?, files.into_iter());
        if !files.next().is_some_and(|proof| peer.is_shown_by(proof.as_fd(), socket)) {
            return Err(Refusal::Unproven);
        }
        let file = match side {
            Side::Host => Segment::create()?,
            Side::Guest => files.next().ok_or(Refusal::Incompatible)?,
        };
        let end = End::new(Segment::map(file.as_fd())?, side);
        if side == Side::Host {
            channel.send(greeting.as_bytes(), &[prove(socket)?.as_fd(), file.as_fd()])?;
        }
        Ok(Some(Agreement { end, side, file, peer: peer_address }))
    }
}

/// An `O_PATH` descriptor of `socket`.
fn prove(socket: BorrowedFd<'_>) -> Result<Transient> {
    let path = format!("/proc/thread-self/fd/{}", socket.as_raw_fd());
    fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Transient::from)
}
