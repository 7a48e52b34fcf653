//! Giving the kernel packets that a ring took from it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::BorrowedFd;

use libc::{SO_NETNS_COOKIE, SOL_IP, SOL_IPV6};
use shunt_device::{Protocol, checksum};
use shunt_handover::Injector;
use shunt_ring::UDP_HEADER_LEN;
use shunt_sys::{Result, option};
use zerocopy::IntoBytes;

const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// A separate injector, because replaying sets options that a hand-back's injector must not have.
pub(crate) struct Replay(Injector);

impl Replay {
    pub(crate) fn open() -> Result<Self> {
        let injector = Injector::open()?;
        // Connection tracking would hold a replayed first fragment apart from the others.
        option::set(injector.socket(ANY_IPV4)?, SOL_IP, libc::IP_NODEFRAG, 1)?;
        Ok(Self(injector))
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
    fn send(&self, packet: &mut [u8], interface: u32) {
        let Some(to) = destination(packet, interface) else { return };
        if to.ip().is_multicast() {
            if self.choose_interface(to.ip(), interface).is_err() {
                return;
            }
            // With no hops left, the datagram is looped back to this host's members and no further.
            packet[if to.is_ipv4() { 8 } else { 7 }] = 0;
        }
        checksum::finish_packet(packet);
        if let Err(error) = self.0.transmit(to, packet) {
            tracing::debug!(%error, "cannot replay a packet to the kernel");
        }
    }

    /// Has the next datagram for `group` leave by `interface`.
    fn choose_interface(&self, group: IpAddr, interface: u32) -> Result<()> {
        let socket = self.0.socket(group)?;
        if group.is_ipv4() {
            // `ip_mreqn`
            option::set_bytes(socket, SOL_IP, libc::IP_MULTICAST_IF, [0, 0, interface].as_bytes())
        } else {
            option::set(socket, SOL_IPV6, libc::IPV6_MULTICAST_IF, interface as i32)
        }
    }
}

/// Where an IP packet that arrived on `interface` is going, unless its header is cut short.
fn destination(packet: &[u8], interface: u32) -> Option<SocketAddr> {
    match packet.first()? {
        0x40..0x50 => Some((*packet.get(16..)?.first_chunk::<4>()?, 0).into()),
        _ => {
            let ip = *packet.get(24..)?.first_chunk::<16>()?;
            Some(SocketAddrV6::new(ip.into(), 0, 0, interface).into())
        }
    }
}

/// Identifies a socket's network namespace.
pub(crate) fn namespace_of(fd: BorrowedFd<'_>) -> Result<u64> {
    let mut cookie = [0; 8];
    option::get_bytes(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, &mut cookie)
        .map(|_| u64::from_ne_bytes(cookie))
}
