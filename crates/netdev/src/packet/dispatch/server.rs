//! What the dispatcher process does.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{SocketFlags, accept_with, listen};
use shunt_sys::{Errno, Result, Transient};

use super::pool::Pool;
use super::{MOST_RINGS, greeting, name};

/// It ends when it has had no lease for this long.
const LINGER: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const EVENTS_AT_ONCE: usize = 256;

/// If `socket` is one that a [`Launcher`](super::Launcher) was given, returns the body of the
/// dispatcher. The process must exit when that returns, because the rings are left to its exit.
pub fn dispatch(socket: BorrowedFd<'_>) -> Option<impl FnOnce() + '_> {
    let ifindex = name::interface_of(socket)?;
    // A lessee learns of a failure by the connection's end, and opens a ring of its own.
    Some(move || _ = serve(socket, ifindex))
}

fn serve(listener: BorrowedFd<'_>, ifindex: u32) -> Result<()> {
    // The kernel shows the process that listens as the peer of each connection.
    listen(listener, MOST_RINGS as i32)?;
    let epoll = Transient::from(epoll::create(CreateFlags::CLOEXEC)?);
    let pool = Pool::open(ifindex).map_err(|_| Errno::NODEV)?;
    let mut server = Server { listener, epoll, pool, clients: BTreeMap::new() };
    let outcome = server.run();
    server.clients.clear();
    server.pool.abandon();
    outcome
}

struct Client {
    channel: Transient,
    /// The ring that it has been lent.
    ring: Option<usize>,
}

struct Server<'a> {
    listener: BorrowedFd<'a>,
    epoll: Transient,
    pool: Pool,
    clients: BTreeMap<RawFd, Client>,
}

impl Server<'_> {
    fn run(&mut self) -> Result<()> {
        // If descriptors run out, a connection that cannot be accepted must not keep it awake.
        self.watch(self.listener, EventFlags::IN | EventFlags::ET)?;
        let mut space = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
        while !self.pool.is_orphaned() {
            let timeout = (!self.pool.has_leases()).then_some(&LINGER);
            let ready: Vec<_> = match epoll::wait(&self.epoll, &mut space, timeout) {
                Ok(([], _)) => break,
                Ok((events, _)) => events.iter().map(|it| { it.data }.u64() as RawFd).collect(),
                Err(Errno::INTR) => continue,
                Err(error) => return Err(error),
            };
            // A lessee has nothing more to say, so any event is the end of its lease.
            let (ended, asking): (Vec<_>, Vec<_>) = (ready.into_iter())
                .filter(|fd| self.clients.contains_key(fd))
                .partition(|fd| self.clients[fd].ring.is_some());
            let rings: Vec<_> =
                ended.iter().filter_map(|fd| self.clients.remove(fd)?.ring).collect();
            self.pool.take_back(&rings);
            for (served, &fd) in asking.iter().enumerate() {
                if self.answer(fd, asking.len() - served).is_none() {
                    let ring = self.clients.remove(&fd).and_then(|client| client.ring);
                    self.pool.take_back(ring.as_slice());
                }
            }
            self.accept_all();
        }
        Ok(())
    }

    fn accept_all(&mut self) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        while let Ok(channel) = accept_with(self.listener, flags).map(Transient::from) {
            if greeting::peer_of_this_user(channel.as_fd()).is_ok()
                && self.watch(channel.as_fd(), EventFlags::IN).is_ok()
            {
                self.clients.insert(channel.as_raw_fd(), Client { channel, ring: None });
            }
        }
    }

    fn answer(&mut self, fd: RawFd, demand: usize) -> Option<()> {
        let Client { channel, ring } = self.clients.get_mut(&fd)?;
        greeting::receive::<0>(channel.as_fd()).ok()?;
        let index = *ring.insert(self.pool.lend(demand)?);
        greeting::send(channel.as_fd(), index as u32, &self.pool.descriptors(index)).ok()
    }

    fn watch(&self, fd: BorrowedFd<'_>, events: EventFlags) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(fd.as_raw_fd() as u64), events)
    }
}
