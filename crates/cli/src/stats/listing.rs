//! What is reported of one process, or of a server's processes together.

use std::collections::{HashMap, HashSet};

use shunt_stats::{Group, Multiplexer, Process, Reason, Record, Ring, Snapshot, Socket};

use super::cells::Traffic;
use super::entry::Entry;
use super::inventory::{Descriptor, TCP, Tables};

#[derive(Clone, Debug)]
pub(crate) struct Listing {
    pub(super) pid: u32,
    /// The first process of the server that it belongs to, which may be itself.
    pub(super) server: u32,
    /// How many processes it sums up.
    pub(super) count: usize,
    pub(super) process: Process,
    /// The totals of all its counted sockets, open and closed.
    pub(super) totals: Socket,
    pub(super) sockets: Vec<Entry>,
    pub(super) rings: Vec<Ring>,
    pub(super) groups: Vec<Group>,
    pub(super) multiplexers: Vec<Multiplexer>,
}

impl Listing {
    /// Only the sockets that Shunt has a record of.
    pub(super) fn new(snapshot: Snapshot) -> Self {
        let Snapshot { pid, process, totals, sockets, rings, groups, multiplexers, .. } = snapshot;
        let entry = |socket: Socket| {
            let host_rule = process.host_rules.name(socket.host_rule.get());
            Entry::new(pid, socket, host_rule)
        };
        let sockets = sockets.into_iter().map(entry).collect();
        Self { pid, server: pid, count: 1, process, totals, sockets, rings, groups, multiplexers }
    }

    /// Adds the sockets that are `held` but have no record, with `reason`, and the bytes that Shunt
    /// has not seen.
    pub(super) fn complete(&mut self, held: &[Descriptor], reason: Reason, tables: &mut Tables) {
        let mut listed: HashSet<_> = self.sockets.iter().map(|it| it.inode.get()).collect();
        for descriptor in held.iter().filter(|it| listed.insert(it.inode)) {
            self.sockets.extend(unrecorded(*descriptor, reason, tables));
        }
        self.sockets.sort_by_cached_key(|entry| entry.fd.get());
        if let Some(most) = self.process.listed_sockets.get().checked_sub(1) {
            self.sockets.truncate(most as usize);
        }
        // A program that opens connections at a high rate does not stop to read their addresses.
        for entry in self.sockets.iter_mut().filter(|it| it.remote.get().is_some()) {
            if entry.local.get().is_none()
                && let Some(socket) = tables.find(self.pid, TCP, entry.inode.get())
            {
                entry.set_local(socket.local);
            }
        }
        for entry in self.sockets.iter_mut().filter(|entry| may_bypass_libc(entry)) {
            if let Some(socket) = tables.find(self.pid, TCP, entry.inode.get()) {
                let seen = entry.traffic().0.map(|bytes| bytes.all());
                entry.unseen_bytes = [0, 1].map(|way| socket.bytes[way].saturating_sub(seen[way]));
            }
        }
    }

    /// The bytes of all its sockets. Those that Shunt did not see are known only for open ones.
    pub(super) fn traffic(&self) -> Traffic {
        Traffic::of(&self.totals, self.unseen_bytes())
    }

    pub(super) fn unseen_bytes(&self) -> [u64; 2] {
        let unseen = |way: usize| self.sockets.iter().map(move |entry| entry.unseen_bytes[way]);
        [0, 1].map(|way| unseen(way).fold(0, u64::saturating_add))
    }

    /// How many of its sockets are accelerated, and how many it has.
    pub(super) fn socket_counts(&self) -> (usize, usize) {
        let accelerated = self.sockets.iter().filter(|entry| entry.is_accelerated());
        (accelerated.map(|it| it.count).sum(), self.sockets.iter().map(|it| it.count).sum())
    }

    /// Subtracts `earlier` from every total, leaving the growth since then.
    pub(super) fn subtract(&mut self, earlier: &Self) {
        self.process.subtract_totals(&earlier.process);
        self.totals.subtract_totals(&earlier.totals);
        Record::subtract_each(&self.rings, &earlier.rings);
        Record::subtract_each(&self.multiplexers, &earlier.multiplexers);
        let key = |entry: &Entry| (entry.serial().get(), entry.inode.get());
        let earlier: HashMap<_, _> = earlier.sockets.iter().map(|it| (key(it), it)).collect();
        for entry in &mut self.sockets {
            let Some(earlier) = earlier.get(&key(entry)) else { continue };
            entry.subtract_totals(earlier);
            for (bytes, earlier) in entry.unseen_bytes.iter_mut().zip(earlier.unseen_bytes) {
                *bytes = bytes.saturating_sub(earlier);
            }
        }
    }

    /// Turns every total into a rate.
    pub(super) fn divide(&mut self, seconds: f64) {
        fn each<'a, R: Record>(
            records: impl IntoIterator<Item = &'a R>,
            rate: impl Fn(u64) -> u64,
        ) {
            for record in records {
                R::totals().map(|field| (field.of)(record)).for_each(|it| it.set(rate(it.get())));
            }
        }
        let rate = |total: u64| (total as f64 / seconds).round() as u64;
        each([&self.process], rate);
        each(self.sockets.iter().map(|entry| &entry.record).chain([&self.totals]), rate);
        each(&self.rings, rate);
        each(&self.multiplexers, rate);
        self.sockets.iter_mut().for_each(|entry| entry.unseen_bytes = entry.unseen_bytes.map(rate));
    }
}

/// `None` if the socket is neither TCP nor UDP.
fn unrecorded(descriptor: Descriptor, reason: Reason, tables: &mut Tables) -> Option<Entry> {
    let (Descriptor { pid, fd, inode }, protocol) = (descriptor, descriptor.protocol()?);
    let record = Socket::empty();
    record.fd.set(fd.into());
    record.inode.set(inode);
    record.protocol.set(protocol.into());
    record.reason.set(reason);
    if let Some(socket) = tables.find(pid, protocol, inode) {
        record.local.set(socket.local);
        record.remote.set(socket.remote);
        if socket.is_listening && reason != Reason::NotLoaded {
            record.reason.set(Reason::Listening);
        }
    }
    Some(Entry { is_counted: false, ..Entry::new(pid, record, None) })
}

/// Whether it is a connection that the program may use where Shunt cannot count.
fn may_bypass_libc(entry: &Entry) -> bool {
    use Reason::{AsyncIo, NotLoaded, RawCalls, Stdio, Unseen};
    entry.protocol.get() == u64::from(TCP)
        && matches!(entry.reason.get(), Some(AsyncIo | NotLoaded | RawCalls | Stdio | Unseen))
}
