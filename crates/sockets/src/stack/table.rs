//! A stack's sockets, by number.

use std::collections::BTreeSet;

use slab::Slab;

use crate::SocketId;
use crate::carrier::Carrier;
use crate::readiness::{Announced, SENDABLE};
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

    /// What `poll` would report, unless it is on the kernel. If it is draining, review that first.
    #[inline(always)]
    pub(super) fn readiness(&mut self, announced: Announced) -> Option<u32> {
        let Self { carrier, socket, .. } = self;
        let events =
            carrier.readiness()? | socket.subscribers.errors() | announced.events_of(socket.id());
        if socket.is_send_blocked {
            shunt_sys::cold_path();
            return Some(events & !SENDABLE);
        }
        Some(events)
    }
}

#[derive(Default)]
pub(super) struct Table {
    entries: Slab<Box<Entry>>,
    /// One more than the highest number that has been in use.
    end: u32,
    generation: u32,
    udp: BTreeSet<SocketId>,
    /// The sockets that the next `fork` has yet to prepare.
    unshared: BTreeSet<SocketId>,
}

impl Table {
    #[inline(always)]
    pub(super) fn get(&self, id: SocketId) -> Option<&Entry> {
        self.entries.get(id.0 as usize).map(|entry| &**entry)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: SocketId) -> Option<&mut Entry> {
        self.entries.get_mut(id.0 as usize).map(|entry| &mut **entry)
    }

    /// Every number that may be in use.
    pub(super) fn ids(&self) -> impl ExactSizeIterator<Item = SocketId> + use<> {
        (0..self.end).map(SocketId)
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
        self.entries.len() == SOCKET_LIMIT
    }

    /// Adds a socket that is on the kernel. The table must not be full.
    pub(super) fn insert(&mut self, mut socket: Socket) -> SocketId {
        let id = SocketId(self.entries.vacant_key() as u32);
        socket.renumber(id);
        self.unshared.insert(id);
        self.udp.extend((!socket.transport().is_tcp()).then_some(id));
        (self.end, self.generation) = (self.end.max(id.0 + 1), self.generation.wrapping_add(1));
        let (carrier, generation) = (Carrier::Kernel, self.generation);
        self.entries.insert(Box::new(Entry { carrier, socket, generation, outlives_close: false }));
        id
    }

    pub(super) fn remove(&mut self, id: SocketId) -> Option<Box<Entry>> {
        self.udp.remove(&id);
        self.unshared.remove(&id);
        self.entries.try_remove(id.0 as usize)
    }
}
