//! The layout of a connection's record in the shared arena. Any bit pattern is a value of these types.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// How far an adoption has come, and so what a watcher must do with the socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The socket is the kernel's, untouched: do nothing.
    Idle,
    /// The socket still holds the whole connection: thaw it.
    Freezing,
    /// The stream holds the connection: restore the socket and resume it.
    Frozen,
    /// As `Frozen`, but a hand-back has begun, so the socket's own state and options are
    /// unreliable.
    Rebuilding,
    /// The socket holds the connection again: resume it.
    Restored,
    /// As `Rebuilding`, but a failed attempt has been cleaned up, so the socket's options are valid
    /// again.
    Parked,
}

impl Phase {
    pub(crate) fn decode(value: u32) -> Option<Self> {
        [Self::Idle, Self::Freezing, Self::Frozen, Self::Rebuilding, Self::Restored, Self::Parked]
            .into_iter()
            .find(|&phase| phase as u32 == value)
    }

    /// Whether it is the stream, and not the socket, that holds the connection.
    pub(crate) fn is_in_stream(self) -> bool {
        matches!(self, Self::Frozen | Self::Rebuilding | Self::Parked)
    }
}

#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Record {
    pub(crate) live: Live,
    pub(crate) saved: Saved,
}

/// The fields that change with the traffic. They fit in one cache line.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Live {
    /// The low half is the oldest unacknowledged byte. The high half is the peer's window from that
    /// byte.
    pub(crate) acknowledged: AtomicU64,
    pub(crate) sent: AtomicU32,
    pub(crate) written: AtomicU32,
    pub(crate) read: AtomicU32,
    pub(crate) received: AtomicU32,
    pub(crate) window_end: AtomicU32,
    pub(crate) phase: AtomicU32,
    pub(crate) send_ring: AtomicU64,
    pub(crate) receive_ring: AtomicU64,
    /// Where the requests for send timestamps are, or 0 if there has been none.
    pub(crate) stamp_ring: AtomicU64,
    /// An encoded `Ownership`.
    pub(crate) ownership: AtomicU64,
}

/// The state that freezing saves and hand-back restores.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Saved {
    /// `SO_COOKIE`, which ties the record to one socket.
    pub(crate) cookie: u64,
    /// The frozen socket's count of received bytes, which only a late segment raises.
    pub(crate) bytes_received: u64,
    /// The time, in microseconds of `CLOCK_MONOTONIC`, by which the timestamp clock has passed
    /// every timestamp that the socket sent before the freeze.
    pub(crate) timestamps_held_until: u64,
    pub(crate) local: Endpoint,
    pub(crate) remote: Endpoint,
    pub(crate) bound_device: i32,
    /// The interface that the connection used, or 0 if that is not known.
    pub(crate) interface: u32,
    /// The frozen socket's own next byte to read, and next byte to receive.
    pub(crate) kernel_read: u32,
    pub(crate) kernel_received: u32,
    pub(crate) largest_peer_window: u32,
    pub(crate) mss_clamp: u32,
    /// What `TCP_MAXSEG` read before the freeze.
    pub(crate) mss: u32,
    pub(crate) min_rtt_micros: u32,
    /// A lower bound on the timestamp clock's offset from `CLOCK_MONOTONIC`, in the clock's own
    /// unit.
    pub(crate) timestamp_offset: u32,
    /// A recent timestamp of the peer's, or 0.
    pub(crate) peer_timestamp: u32,
    /// How many segments the socket had dropped when it froze.
    pub(crate) drops: u32,
    pub(crate) settings: Settings,
    pub(crate) grown_send_buffer: i32,
    pub(crate) grown_receive_buffer: i32,
    /// `tcpi_options`.
    pub(crate) negotiated: u8,
    pub(crate) send_scale: u8,
    pub(crate) receive_scale: u8,
    /// The state that the connection is in: established, unless a FIN or an RST has come.
    pub(crate) last_state: u8,
    pub(crate) initiated_here: u8,
    pub(crate) bool_options: [u8; 4],
    /// A [`ReplayRoute`]: whether and how synthetic segments reach the rebuilt socket.
    pub(crate) can_replay: u8,
    /// Whether the program has shut down reading, and writing, while the kernel was refusing the
    /// hand-back.
    pub(crate) shut_down: [u8; 2],
    /// Whether the host's routes or links have changed under the connection.
    pub(crate) has_moved: u8,
    padding: [u8; 7],
}

/// How synthetic segments reach the rebuilt socket. The kernel routes a raw packet by the address
/// that it is sent to, and not by the one in its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReplayRoute {
    /// Replay is impossible, because loopback is down or the firewall drops the segments.
    None,
    /// Segments go to the socket's own address, so that they seem to arrive on its interface.
    OwnAddress,
    /// Segments go to the loopback address. The socket's own has been removed from this host, so
    /// they would otherwise leave it.
    Loopback,
}

impl Saved {
    pub(crate) fn can_replay(&self) -> bool {
        self.can_replay != ReplayRoute::None as u8
    }

    /// Where a raw socket must send a packet for this socket.
    pub(crate) fn replay_destination(&self) -> Option<SocketAddr> {
        match self.local.wire_ip() {
            _ if !self.can_replay() => None,
            _ if self.can_replay == ReplayRoute::OwnAddress as u8 => {
                Some(self.local.raw_destination())
            }
            IpAddr::V4(_) => Some((Ipv4Addr::LOCALHOST, 0).into()),
            IpAddr::V6(_) => Some((Ipv6Addr::LOCALHOST, 0).into()),
        }
    }
}

/// The socket options that rebuilding overwrites.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Settings {
    pub(crate) send_buffer: i32,
    pub(crate) receive_buffer: i32,
    pub(crate) buffer_locks: i32,
    pub(crate) window_clamp: i32,
    pub(crate) unsent_lowat: i32,
    /// 0 where the kernel lacks the option.
    pub(crate) rto_min_micros: i32,
    /// 0 where the kernel lacks the option.
    pub(crate) ack_delay_micros: i32,
    /// `IP_LOCAL_PORT_RANGE`.
    pub(crate) port_range: i32,
    /// `IP_BIND_ADDRESS_NO_PORT`.
    pub(crate) binds_no_port: i32,
    pub(crate) ipv6_only: i32,
}

/// A socket address as the socket reports it, so perhaps IPv4-mapped.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Endpoint {
    ip: [u8; 16],
    flow_info: u32,
    scope: u32,
    port: u16,
    is_ipv4: u16,
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        let (ip, flow_info, scope) = match address {
            SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), 0, 0),
            SocketAddr::V6(v6) => (*v6.ip(), v6.flowinfo(), v6.scope_id()),
        };
        let is_ipv4 = address.is_ipv4().into();
        Self { ip: ip.octets(), flow_info, scope, port: address.port(), is_ipv4 }
    }
}

impl Endpoint {
    pub(crate) fn address(self) -> SocketAddr {
        match self.is_ipv4 {
            0 => SocketAddrV6::new(self.ip.into(), self.port, self.flow_info, self.scope).into(),
            _ => SocketAddr::new(self.wire_ip(), self.port),
        }
    }

    pub(crate) fn wire_ip(self) -> IpAddr {
        Ipv6Addr::from(self.ip).to_canonical()
    }

    pub(crate) fn port(self) -> u16 {
        self.port
    }

    /// Where a raw socket must send to reach this address.
    pub(crate) fn raw_destination(self) -> SocketAddr {
        match self.wire_ip() {
            IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, self.scope).into(),
            ip => SocketAddr::new(ip, 0),
        }
    }
}

const _: () = assert!(size_of::<Live>() <= 64 && size_of::<Record>() <= 256);
