//! Summing up a server's processes, and large sets of like sockets.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::hash::Hash;

use shunt_stats::{Kind, Record};

use super::cells::Traffic;
use super::entry::{End, Entry};
use super::listing::Listing;

/// Fewer sockets than this on one port, or to one peer, are listed one by one.
const LEAST_ALIKE: usize = 10;
/// The gauges that add up. Of the others, a sum has the highest.
const ADDITIVE_GAUGES: [&str; 6] = [
    "rx_queue_bytes",
    "rx_queue_packets",
    "tx_queue_bytes",
    "zero_copy_buffers",
    "free_buffers",
    "total_buffers",
];

/// One listing for each server, with one entry for each set of like sockets.
pub(super) fn sum_up(mut listings: Vec<Listing>) -> Vec<Listing> {
    // A server goes by the name of its first process, even if a worker has a lower ID.
    listings.sort_by_key(|it| (it.server, it.pid != it.server, it.pid));
    let mut servers = merge_by(listings, |listing| listing.server, add_process);
    for server in &mut servers {
        let sockets = std::mem::take(&mut server.sockets);
        server.sockets = sum_alike(if server.count > 1 { once_each(sockets) } else { sockets });
        if server.count > 1 {
            server.pid = server.server;
            let rings = std::mem::take(&mut server.rings);
            server.rings = merge_by(rings, |it| (it.interface.get(), it.device.get()), add);
            let multiplexers = std::mem::take(&mut server.multiplexers);
            server.multiplexers = merge_by(multiplexers, |it| it.name(), add);
        }
    }
    servers
}

/// Merges each item into the first that has the same key.
fn merge_by<T, K: Hash + Eq>(
    items: Vec<T>,
    mut key: impl FnMut(&T) -> K,
    merge: impl Fn(&mut T, T),
) -> Vec<T> {
    let (mut merged, mut places) = (Vec::new(), HashMap::<K, usize>::new());
    for item in items {
        match places.entry(key(&item)) {
            Occupied(place) => merge(&mut merged[*place.get()], item),
            Vacant(place) => {
                place.insert(merged.len());
                merged.push(item);
            }
        }
    }
    merged
}

fn add<R: Record>(sum: &mut R, other: R) {
    for field in R::FIELDS {
        let (sum, other) = ((field.of)(sum), (field.of)(&other).get());
        if field.kind == Kind::Total || ADDITIVE_GAUGES.contains(&field.name) {
            sum.set(sum.get().saturating_add(other));
        } else {
            sum.raise(other);
        }
    }
}

fn add_process(server: &mut Listing, worker: Listing) {
    server.count += worker.count;
    if server.process.status.get().is_empty() {
        server.process.status.set(&worker.process.status.get());
    }
    add(&mut server.process, worker.process);
    add(&mut server.totals, worker.totals);
    server.sockets.extend(worker.sockets);
    server.rings.extend(worker.rings);
    server.groups.extend(worker.groups);
    server.multiplexers.extend(worker.multiplexers);
}

/// Lists a socket that several processes hold once, as the one that uses it most knows it.
fn once_each(sockets: Vec<Entry>) -> Vec<Entry> {
    let rank = |entry: &Entry| (entry.is_adopted(), entry.is_counted, entry.bytes().all());
    let merge = |first: &mut Entry, mut other: Entry| {
        if rank(&other) > rank(first) {
            std::mem::swap(first, &mut other);
        }
        // The kernel counts the socket's bytes once, whichever process moved them.
        for (unseen, bytes) in first.unseen_bytes.iter_mut().zip(Traffic::of(&other, [0; 2]).0) {
            *unseen = unseen.saturating_sub(bytes.all());
        }
        add(&mut first.record, other.record);
    };
    merge_by(sockets, |entry| entry.inode.get(), merge)
}

/// What a crowd of sockets has in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Bond {
    /// The connections that a listener has accepted, or the sockets that share a port.
    LocalPort(u16),
    /// A client's connections to one server.
    Peer(End),
    /// Only their kind.
    Kind,
}

/// Sums the sockets of each crowd that take the same path for the same reasons.
fn sum_alike(sockets: Vec<Entry>) -> Vec<Entry> {
    let bonds: [fn(&Entry) -> Option<Bond>; 3] = [
        |entry| entry.ends[0].port().map(Bond::LocalPort),
        |entry| (entry.ends[1] != End::None).then_some(Bond::Peer(entry.ends[1])),
        |_| Some(Bond::Kind),
    ];
    let mut crowds = vec![None; sockets.len()];
    for bond in bonds {
        let crowd =
            |entry: &Entry| Some((entry.protocol.get(), entry.ends[1] == End::None, bond(entry)?));
        let mut members = HashMap::<_, Vec<_>>::new();
        for (index, entry) in sockets.iter().enumerate().filter(|it| crowds[it.0].is_none()) {
            crowd(entry).inspect(|&crowd| members.entry(crowd).or_default().push(index));
        }
        for (crowd, members) in members.into_iter().filter(|it| it.1.len() >= LEAST_ALIKE) {
            members.into_iter().for_each(|index| crowds[index] = Some(crowd));
        }
    }
    let mut crowds = crowds.into_iter().enumerate().map(|(index, crowd)| crowd.ok_or(index));
    let key = |it: &Entry| {
        (crowds.next(), it.path(), it.earlier_whys(), it.host_rule.clone(), it.is_counted)
    };
    merge_by(sockets, key, |sum, other| {
        sum.count += other.count;
        sum.ends = [0, 1].map(|end| sum.ends[end].widen(other.ends[end]));
        sum.unseen_bytes =
            [0, 1].map(|way| sum.unseen_bytes[way].saturating_add(other.unseen_bytes[way]));
        add(&mut sum.record, other.record);
    })
}

#[cfg(test)]
mod tests {
    use shunt_stats::{Reason, Snapshot, Socket};

    use super::*;

    fn socket(inode: u64, local: &str, remote: &str, reason: Option<Reason>) -> Socket {
        let socket = Socket::empty();
        socket.inode.set(inode);
        socket.local.set(local.parse().ok());
        socket.remote.set(remote.parse().ok());
        socket.reason.set(reason);
        socket.tx_bytes.set(100);
        socket.rtt_us.set(inode);
        socket
    }

    fn process(pid: u32, server: u32, sockets: Vec<Socket>) -> Listing {
        Listing { server, ..Listing::new(Snapshot { sockets, ..Snapshot::empty(pid) }) }
    }

    fn rows(listing: &Listing) -> Vec<String> {
        let row = |it: &Entry| {
            let [local, remote] = it.ends.map(|end| end.text_or("-"));
            format!("{} {local} {remote} {}", it.count, it.why().map_or("-", |why| why.name()))
        };
        listing.sockets.iter().map(row).collect()
    }

    #[test]
    fn a_thousand_workers_are_one_server_with_one_listener_and_their_exceptions_stand_out() {
        let worker = |pid: u32| {
            let listener = socket(1, "0.0.0.0:80", "", Some(Reason::Listening));
            let reason = (pid == 500).then_some(Reason::Splice);
            let connection = socket(pid.into(), "10.0.0.1:80", &format!("10.0.0.2:{pid}"), reason);
            process(pid, 1001, vec![listener, connection])
        };

        let servers = sum_up((2..1002).map(worker).chain([process(1, 1, vec![])]).collect());

        let sizes: Vec<_> = servers.iter().map(|it| (it.pid, it.count)).collect();
        assert_eq!(sizes, [(1, 1), (1001, 1000)]);
        let expected = [
            "1 0.0.0.0:80 - listening",
            "999 10.0.0.1:80 10.0.0.2:* -",
            "1 10.0.0.1:80 10.0.0.2:500 splice",
        ];
        assert_eq!(rows(&servers[1]), expected);
        let sum = &servers[1].sockets[1];
        assert_eq!((sum.tx_bytes.get(), sum.rtt_us.get()), (99_900, 1001));
    }

    #[test]
    fn a_proxy_s_two_sides_are_summed_apart_and_a_few_sockets_are_not_summed() {
        let front = (0..10).map(|n| socket(n, "[fd00::1]:80", &format!("[fd01::{n}]:{n}"), None));
        let back = (10..30).map(|n| socket(n, &format!("[fd00::1]:{n}"), "[fd02::1]:81", None));
        let few = (30..32).map(|n| socket(n, &format!("10.0.0.1:{n}"), "10.0.0.3:53", None));

        let servers = sum_up(vec![process(1, 1, front.chain(back).chain(few).collect())]);

        let expected = [
            "10 [fd00::1]:80 *:* -",
            "20 [fd00::1]:* [fd02::1]:81 -",
            "1 10.0.0.1:30 10.0.0.3:53 -",
            "1 10.0.0.1:31 10.0.0.3:53 -",
        ];
        assert_eq!(rows(&servers[0]), expected);
    }
}
