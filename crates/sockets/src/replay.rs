//! Giving the kernel packets that a ring took from it.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};

use libc::{SOL_IP, SOL_IPV6};
use rustix::net::{
    AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, sendto, socket_with,
};
use shunt_device::{Protocol, checksum};
use shunt_ring::UDP_HEADER_LEN;
use shunt_sys::{HiddenFd, Result, option};

const SO_NETNS_COOKIE: i32 = 71;

/// Raw sockets, through which a packet for this host arrives as if from its source.
pub(crate) struct Replay {
    ipv4: HiddenFd,
    /// `None` on a kernel without IPv6.
    ipv6: Option<HiddenFd>,
}

impl Replay {
    pub(crate) fn open() -> Result<Self> {
        let open = |family| {
            HiddenFd::new(socket_with(
                family,
                SocketType::RAW,
                SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
                Some(ipproto::RAW),
            )?)
        };
        let ipv4 = open(AddressFamily::INET)?;
        // Connection tracking would hold a replayed first fragment apart from the others.
        option::set(ipv4.as_fd(), SOL_IP, libc::IP_NODEFRAG, 1)?;
        Ok(Self { ipv4, ipv6: open(AddressFamily::INET6).ok() })
    }

    pub(crate) fn namespace(&self) -> Result<u64> {
        namespace_of(self.ipv4.as_fd())
    }

    /// Replays an IP packet that arrived on `interface`, cutting merged datagrams apart.
    pub(crate) fn send_merged(&self, packet: &mut [u8], segment_size: usize, interface: u32) {
        let (ip_len, protocol) = match *packet {
            [0x45, _, _, _, _, _, _, _, _, protocol, ..] => (20, protocol),
            [0x60..0x70, _, _, _, _, _, protocol, ..] => (40, protocol),
            _ => (0, 0),
        };
        let split = packet.split_at_checked(ip_len + UDP_HEADER_LEN);
        let Some((headers, payload)) =
            split.filter(|_| segment_size != 0 && protocol == Protocol::Udp as u8)
        else {
            return self.send(packet, interface);
        };
        for piece in payload.chunks(segment_size) {
            let (mut single, len) = ([headers, piece].concat(), UDP_HEADER_LEN + piece.len());
            let (at, counted) = if ip_len == 20 { (2, ip_len + len) } else { (4, len) };
            single[at..at + 2].copy_from_slice(&(counted as u16).to_be_bytes());
            single[ip_len + 4..ip_len + 6].copy_from_slice(&(len as u16).to_be_bytes());
            self.send(&mut single, interface);
        }
    }

    /// Replays a sound IP packet. One that the kernel refuses is lost, as it could be on a wire.
    pub(crate) fn send(&self, packet: &mut [u8], interface: u32) {
        checksum::finish_packet(packet);
        let target = match packet.first() {
            Some(0x40..0x50) => address::<4>(packet, 16)
                .map(|to| (&self.ipv4, SocketAddr::new(IpAddr::from(to), 0))),
            _ => self.ipv6.as_ref().zip(
                address::<16>(packet, 24)
                    .map(|to| SocketAddrV6::new(to.into(), 0, 0, interface).into()),
            ),
        };
        // A multicast packet would go out on the wire again.
        if let Some((socket, to)) = target.filter(|(_, to)| !to.ip().is_multicast()) {
            transmit(socket, packet, to);
        }
    }

    /// Replays a group's datagram to this host's members on `interface`. With no hops left it is
    /// looped back, and goes no further.
    pub(crate) fn send_to_members(&self, packet: &mut [u8], interface: u32) {
        let target = match (&mut *packet, &self.ipv6) {
            ([0x45, _, _, _, _, _, _, _, hop_limit, ..], _) => {
                *hop_limit = 0;
                // `ip_mreqn`
                let request = [0, 0, interface].map(u32::to_ne_bytes);
                option::set_bytes(
                    self.ipv4.as_fd(),
                    SOL_IP,
                    libc::IP_MULTICAST_IF,
                    request.as_flattened(),
                )
                .ok()
                .and_then(|_| Some((&self.ipv4, (address::<4>(packet, 16)?, 0).into())))
            }
            ([0x60..0x70, _, _, _, _, _, _, hop_limit, ..], Some(socket)) => {
                *hop_limit = 0;
                option::set(socket.as_fd(), SOL_IPV6, libc::IPV6_MULTICAST_IF, interface as i32)
                    .ok()
                    .and_then(|_| address::<16>(packet, 24))
                    .map(|group| (socket, SocketAddrV6::new(group.into(), 0, 0, interface).into()))
            }
            _ => None,
        };
        if let Some((socket, to)) = target {
            checksum::finish_packet(packet);
            transmit(socket, packet, to);
        }
    }
}

fn transmit(socket: &HiddenFd, packet: &[u8], to: SocketAddr) {
    if let Err(error) = sendto(socket, packet, SendFlags::empty(), &to) {
        tracing::debug!(%error, "cannot replay a packet to the kernel");
    }
}

fn address<const N: usize>(packet: &[u8], at: usize) -> Option<[u8; N]> {
    packet.get(at..)?.first_chunk().copied()
}

/// Identifies a socket's network namespace.
pub(crate) fn namespace_of(fd: BorrowedFd<'_>) -> Result<u64> {
    let mut cookie = [0; 8];
    option::get_bytes(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie)
        .map(|_| u64::from_ne_bytes(cookie))
}
