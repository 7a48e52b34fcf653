//! A stack's sockets, by number.

use std::collections::BTreeSet;

use libc::epoll_event;

use crate::SocketId;
use crate::carrier::Carrier;
use crate::readiness::{Announced, Member, SENDABLE};
use crate::socket::Socket;

/// The descriptor table has 24 bits for a socket's number.
const SOCKET_LIMIT: usize = 1 << 24;

pub(super) struct Entry {
    pub(super) carrier: Carrier,
    pub(super) socket: Socket,
    /// Tells it from earlier sockets with the same number.
    pub(super) generation: u32,
    /// The program has closed it, and it is pinned until the kernel takes its connection back.
    pub(super) outlives_close: bool,
}

impl Entry {
    /// Whether it has been handed back, and Shunt still has datagrams for it.
    #[inline(always)]
    pub(super) fn is_draining(&self) -> bool {
        matches!(&self.carrier, Carrier::Datagram(it) if it.is_draining())
    }

    /// What `poll` would report, unless it is on the kernel. Events that are not `wanted` may be
    /// missing. If it is draining, review that first.
    #[inline(always)]
    pub(super) fn readiness(&mut self, wanted: u32, announced: Announced) -> Option<u32> {
        let events = self.carrier.readiness_for(wanted)?;
        let Socket { subscribers, is_send_blocked, .. } = &self.socket;
        Some(
            amend(events, subscribers.errors(), *is_send_blocked)
                | announced.events_of(self.socket.id()),
        )
    }

    /// As [`Subscribers::report`](crate::readiness::Subscribers::report).
    #[inline(always)]
    pub(super) fn report(
        &mut self,
        (id, serial): Member,
        announced: &Announced,
    ) -> Option<(epoll_event, bool)> {
        let Self { carrier, socket: Socket { subscribers, is_send_blocked, .. }, .. } = self;
        subscribers.report(
            serial,
            #[inline(always)]
            |wanted, errors| {
                let Some(events) = carrier.readiness_for(wanted) else { return 0 };
                amend(events, errors, *is_send_blocked) | announced.events_of(id)
            },
        )
    }
}

/// Corrects a carrier's events by what only its socket knows.
#[inline(always)]
fn amend(events: u32, errors: u32, is_send_blocked: bool) -> u32 {
    if is_send_blocked {
        shunt_sys::cold_path();
        return (events | errors) & !SENDABLE;
    }
    events | errors
}

#[derive(Default)]
pub(super) struct Table {
    /// Every call looks here, and a null pointer is quicker to test for than a slab's tag.
    entries: Vec<Option<Box<Entry>>>,
    vacant: Vec<SocketId>,
    generation: u32,
    udp: BTreeSet<SocketId>,
    /// The sockets that the next `fork` has yet to prepare. A closed one stays, since its number is
    /// soon reused.
    unshared: BTreeSet<SocketId>,
}

impl Table {
    #[inline(always)]
    pub(super) fn get(&self, id: SocketId) -> Option<&Entry> {
        self.entries.get(id.0 as usize)?.as_deref()
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: SocketId) -> Option<&mut Entry> {
        self.entries.get_mut(id.0 as usize)?.as_deref_mut()
    }

    /// Every number that may be in use.
    pub(super) fn ids(&self) -> impl ExactSizeIterator<Item = SocketId> + use<> {
        (0..self.entries.len() as u32).map(SocketId)
    }

    /// The first UDP socket from `start` on.
    pub(super) fn next_udp(&self, start: SocketId) -> Option<SocketId> {
        self.udp.range(start..).next().copied()
    }

    /// A connection's record lasts, but each `fork` has to look at every UDP socket.
    pub(super) fn begin_fork(&mut self) {
        self.unshared.extend(&self.udp);
    }

    /// A socket that the caller must prepare for a `fork`.
    pub(super) fn take_unshared(&mut self) -> Option<SocketId> {
        self.unshared.pop_first()
    }

    pub(super) fn is_full(&self) -> bool {
        self.entries.len() - self.vacant.len() == SOCKET_LIMIT
    }

    /// Adds a socket that is on the kernel. The table must not be full.
    pub(super) fn insert(&mut self, mut socket: Socket) -> SocketId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            SocketId(self.entries.len() as u32 - 1)
        });
        socket.renumber(id);
        self.unshared.insert(id);
        self.udp.extend((!socket.transport().is_tcp()).then_some(id));
        self.generation = self.generation.wrapping_add(1);
        let (carrier, generation) = (Carrier::Kernel, self.generation);
        self.entries[id.0 as usize] =
            Some(Box::new(Entry { carrier, socket, generation, outlives_close: false }));
        id
    }

    pub(super) fn remove(&mut self, id: SocketId) -> Option<Box<Entry>> {
        self.udp.remove(&id);
        self.entries.get_mut(id.0 as usize)?.take().inspect(|_| self.vacant.push(id))
    }
}
