//! A directory that joins cards in any processes and namespaces.
//!
//! The card in place N holds a lock on `N.card`, which lists its addresses, and receives on the
//! datagram socket `N`.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use shunt_sys::{Errno, HiddenFd, Result, file};
use zerocopy::IntoBytes;

use super::message::{CHUNK, Header};
use super::{Address, PLACE_SHIFT};

const PLACES: u32 = (1 << (24 - PLACE_SHIFT)) - 1;
/// The most messages that wait for room at their receivers; more are lost.
const LONGEST_OUTBOX: usize = 4096;

#[derive(Debug)]
pub(super) struct Switch {
    pub(super) place: u32,
    directory: PathBuf,
    socket: HiddenFd,
    outbox: VecDeque<(u32, Vec<u8>)>,
    buffer: Vec<u8>,
    _card: HiddenFd,
}

impl Switch {
    pub(super) fn join(directory: &Path, address: &Address) -> Result<Self> {
        for place in 0..PLACES {
            let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let mode = Mode::from_raw_mode(0o644);
            let card = HiddenFd::new(rustix::fs::open(card_path(directory, place), flags, mode)?)?;
            match rustix::fs::flock(&card, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::AGAIN) => continue,
                locked => locked?,
            }
            rustix::fs::ftruncate(&card, 0)?;
            rustix::io::write(&card, &[&address.mac, address.gids.as_flattened()].concat())?;

            let path = directory.join(place.to_string());
            let _ = rustix::fs::unlink(&path);
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None);
            let socket = HiddenFd::new(socket?)?;
            rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
            return Ok(Self {
                place,
                directory: directory.to_owned(),
                socket,
                outbox: VecDeque::new(),
                buffer: vec![0; size_of::<Header>() + CHUNK],
                _card: card,
            });
        }
        Err(Errno::NOSPC)
    }

    pub(super) fn wake_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) fn resolve(&self, gid: &[u8; 16]) -> Option<[u8; 6]> {
        self.cards().find_map(|(_, card)| {
            let (mac, gids) = card.split_first_chunk()?;
            gids.as_chunks().0.contains(gid).then_some(*mac)
        })
    }

    /// Sends now or soon. False if there is no card in that place.
    pub(super) fn send(&mut self, place: u32, header: &Header, payload: &[u8]) -> bool {
        let message = [header.as_bytes(), payload].concat();
        let queued = self.outbox.iter().any(|(waiting, _)| *waiting == place);
        let result = if queued { Err(Errno::AGAIN) } else { self.send_now(place, &message) };
        if result == Err(Errno::AGAIN) && self.outbox.len() < LONGEST_OUTBOX {
            self.outbox.push_back((place, message));
        }
        matches!(result, Ok(()) | Err(Errno::AGAIN))
    }

    /// Sends to every other card.
    pub(super) fn flood(&mut self, header: &Header, payload: &[u8]) {
        let others = self.cards().map(|(place, _)| place).filter(|place| *place != self.place);
        for place in others.collect::<Vec<_>>() {
            self.send(place, header, payload);
        }
    }

    pub(super) fn receive(&mut self) -> Option<Vec<u8>> {
        let (mut outbox, mut full) = (std::mem::take(&mut self.outbox), Vec::new());
        outbox.retain(|(place, message)| {
            if !full.contains(place) && self.send_now(*place, message) == Err(Errno::AGAIN) {
                full.push(*place);
            }
            full.contains(place)
        });
        self.outbox = outbox;
        let (len, _) =
            rustix::net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty()).ok()?;
        Some(self.buffer[..len].to_vec())
    }

    fn send_now(&self, place: u32, message: &[u8]) -> Result<()> {
        let to = SocketAddrUnix::new(self.directory.join(place.to_string()))?;
        rustix::net::sendto(&self.socket, message, SendFlags::NOSIGNAL, &to).map(drop)
    }

    /// Cards take the lowest free place, so the first missing file ends the list.
    fn cards(&self) -> impl Iterator<Item = (u32, Vec<u8>)> {
        let read = |place| file::read(card_path(&self.directory, place), 1 << 16).ok();
        (0..PLACES).map_while(move |place| Some((place, read(place)?)))
    }
}

fn card_path(directory: &Path, place: u32) -> PathBuf {
    directory.join(format!("{place}.card"))
}
