//! Giving a UDP socket back to the kernel, with the datagrams that the program has not read.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use shunt_device::{ETHERNET_HEADER_LEN, Protocol};
use shunt_ring::{Envelope, Headers, Ip};
use shunt_sys::file;

use super::queue::{Arrival, Queue};
use super::shares_port;
use crate::socket::{Path, Socket};
use crate::{SocketId, Stack};

/// How often the queue is replayed and filled again before the flows go regardless.
const CATCH_UP_ROUNDS: usize = 16;
const LONGEST_TABLE: usize = 16 << 20;

impl Stack {
    #[allow(dead_code)]
    pub(crate) fn return_datagram_for(&mut self, id: SocketId, _: shunt_stats::Reason) -> bool {
        self.return_datagram(id)
    }

    /// Gives the kernel the socket's flows, and what it has received but not read.
    pub(crate) fn return_datagram(&mut self, id: SocketId) -> bool {
        self.finish_sends(id);
        // What the kernel gets from now on must queue behind what is here already.
        for _ in 0..CATCH_UP_ROUNDS {
            self.drain_rings();
            if self.datagram(id).is_none_or(|datagram| datagram.queue.is_empty()) {
                break;
            }
            self.replay_queue(id);
        }
        self.unsteer(id, |_| true);
        self.replay_queue(id);
        let Some(socket) = self.sockets.get_mut(id) else { return false };
        socket.path = Path::Kernel;
        let fd = socket.fd();
        self.unwatch_kernel_side(fd);
        true
    }

    fn replay_queue(&mut self, id: SocketId) {
        let (Some(socket), Some(network)) = (self.sockets.get_mut(id), &self.network) else {
            return;
        };
        let fd = socket.fd();
        let Path::Datagram(datagram) = &mut socket.path else { return };
        let (local_port, mut others_bound) = (datagram.options.local.port(), None);
        while let Some((arrival, payload)) = datagram.queue.front() {
            let mut packet = packet_of(arrival, local_port, payload);
            let interface = Self::port(&mut self.ports, arrival.port.into())
                .map_or(0, |port| port.ring.link().index);
            let to = arrival.destination.canonical();
            // A group's datagram is replayed only if no other member would get it a second time.
            let is_alone = |others: &Vec<IpAddr>| {
                !others.iter().any(|&other| other == to || other.is_unspecified())
            };
            if !to.is_multicast() {
                network.replay.send(&mut packet, interface);
            } else if others_bound
                .get_or_insert_with(|| others_on_port(fd, local_port))
                .as_ref()
                .is_some_and(is_alone)
            {
                network.replay.send_to_members(&mut packet, interface);
            } else {
                socket.counters.drops_filtered.add(1);
            }
            datagram.queue.pop();
        }
    }

    /// The socket is closing, so nobody will read what it holds, unless a forked process has it too.
    pub(crate) fn discard_unshared_datagrams(&mut self, id: SocketId) {
        if let Some(datagram) = self
            .sockets
            .get_mut(id)
            .filter(|socket| socket.share.is_none())
            .and_then(Socket::datagram)
        {
            (datagram.queue, datagram.options.receive_buffer) = (Queue::default(), 0);
        }
    }
}

fn packet_of(arrival: &Arrival, port: u16, payload: [&[u8]; 2]) -> Vec<u8> {
    let envelope = Envelope {
        protocol: Protocol::Udp,
        source: (arrival.source.canonical(), arrival.source_port).into(),
        destination: (arrival.destination.canonical(), port).into(),
        hop_limit: arrival.hop_limit,
        traffic_class: arrival.traffic_class,
        flow_label: 0,
        dont_fragment: false,
    };
    let mut headers = Headers::new(&envelope, [0; 6], [0; 6], 0);
    [&headers.datagram(payload).headers[ETHERNET_HEADER_LEN..], payload[0], payload[1]].concat()
}

/// The addresses of the host's other UDP sockets on `port`, unless the kernel will not say.
fn others_on_port(fd: BorrowedFd<'_>, port: u16) -> Option<Vec<IpAddr>> {
    if !shares_port(fd) {
        return Some(Vec::new());
    }
    let own = rustix::fs::fstat(fd).ok()?.st_ino;
    let mut tables = file::read("/proc/thread-self/net/udp", LONGEST_TABLE).ok()?;
    tables.extend(file::read("/proc/thread-self/net/udp6", LONGEST_TABLE).unwrap_or_default());
    let tables = String::from_utf8_lossy(&tables);
    let others = tables
        .lines()
        .filter_map(parse_row)
        .filter(|&(local, inode)| local.port() == port && inode != own);
    Some(others.map(|(local, _)| local.ip()).collect())
}

/// A socket's address and inode. The table prints each word of an address in the host's order.
fn parse_row(row: &str) -> Option<(SocketAddr, u64)> {
    let mut fields = row.split_ascii_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    let word = |index: usize| {
        Some(u32::from_str_radix(address.get(8 * index..8 * index + 8)?, 16).ok()?.to_ne_bytes())
    };
    let ip = match address.len() {
        8 => Ipv4Addr::from(word(0)?).into(),
        _ => Ip::v6([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened().try_into().ok()?)
            .canonical(),
    };
    Some((SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?), fields.nth(7)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket, sockopt};

    use super::*;

    #[test]
    fn the_other_sockets_on_a_port_are_found_in_both_families() {
        let open = |address: SocketAddr| {
            let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
            let fd = socket(family, SocketType::DGRAM, None).unwrap();
            sockopt::set_socket_reuseaddr(&fd, true).unwrap();
            bind(&fd, &address).unwrap();
            fd
        };
        let own = open("127.0.0.1:0".parse().unwrap());
        let port = SocketAddr::try_from(getsockname(&own).unwrap()).unwrap().port();
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let _others =
            ["127.0.0.2", "::1", "::ffff:127.0.0.3"].map(|other| open((ip(other), port).into()));

        let mut found = others_on_port(own.as_fd(), port).unwrap();

        found.sort();
        assert_eq!(found, ["127.0.0.2", "127.0.0.3", "::1"].map(ip));
    }
}
