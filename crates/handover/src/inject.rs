//! Sends whole IP packets through raw sockets: to this host's own TCP, or to a peer.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};
use shunt_sys::{Errno, HiddenFd, Result};
use shunt_tcp::Seq;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
    TcpTimestampRepr,
};

use crate::record::{Endpoint, Saved};

const HOP_LIMIT: u8 = 64;

/// A synthetic TCP segment.
#[derive(Clone, Copy)]
pub(crate) struct Segment<'a> {
    pub(crate) control: TcpControl,
    pub(crate) seq: Seq,
    pub(crate) ack: Option<Seq>,
    pub(crate) scaled_window: u16,
    /// The timestamp option: TSval and TSecr.
    pub(crate) timestamps: Option<(u32, u32)>,
    pub(crate) payload: &'a [u8],
}

impl Segment<'_> {
    pub(crate) fn reset(seq: Seq) -> Self {
        Self {
            control: TcpControl::Rst,
            seq,
            ack: None,
            scaled_window: 0,
            timestamps: None,
            payload: &[],
        }
    }
}

/// Raw sockets that send whole IP packets. A packet addressed to this host arrives as if its source
/// address had sent it.
#[derive(Debug)]
pub struct Injector {
    ipv4: HiddenFd,
    /// Holds the error on a host without IPv6.
    ipv6: Result<HiddenFd>,
}

impl Injector {
    /// Opens the raw sockets in the calling thread's network namespace. Needs `CAP_NET_RAW`.
    pub fn open() -> Result<Self> {
        let open = |family| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            HiddenFd::new(net::socket_with(family, SocketType::RAW, flags, Some(ipproto::RAW))?)
        };
        Ok(Self { ipv4: open(AddressFamily::INET)?, ipv6: open(AddressFamily::INET6) })
    }

    /// The raw socket of `ip`'s family.
    pub fn socket(&self, ip: IpAddr) -> Result<BorrowedFd<'_>> {
        match ip {
            IpAddr::V4(_) => Ok(self.ipv4.as_fd()),
            IpAddr::V6(_) => self.ipv6.as_ref().map(AsFd::as_fd).map_err(|&error| error),
        }
    }

    pub(crate) fn send_to_peer(&self, saved: &Saved, segment: Segment<'_>) -> Result<()> {
        self.send([saved.local, saved.remote], saved.remote.raw_destination(), segment)
    }

    pub(crate) fn send_as_peer(&self, saved: &Saved, segment: Segment<'_>) -> Result<()> {
        self.send(
            [saved.remote, saved.local],
            saved.replay_destination().ok_or(Errno::HOSTUNREACH)?,
            segment,
        )
    }

    fn send(&self, [from, to]: [Endpoint; 2], via: SocketAddr, segment: Segment<'_>) -> Result<()> {
        let (source, destination) = (from.wire_ip(), to.wire_ip());
        if source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::AFNOSUPPORT);
        }
        let tcp = TcpRepr {
            src_port: from.port(),
            dst_port: to.port(),
            control: segment.control,
            seq_number: TcpSeqNumber(segment.seq.0 as i32),
            ack_number: segment.ack.map(|ack| TcpSeqNumber(ack.0 as i32)),
            window_len: segment.scaled_window,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: segment.timestamps.map(|(own, echo)| TcpTimestampRepr::new(own, echo)),
            payload: segment.payload,
        };
        let (source, destination) = (source.into(), destination.into());
        let ip = IpRepr::new(source, destination, IpProtocol::Tcp, tcp.buffer_len(), HOP_LIMIT);
        let (mut packet, checksums) = (vec![0; ip.buffer_len()], ChecksumCapabilities::default());
        ip.emit(&mut packet[..], &checksums);
        let mut body = TcpPacket::new_unchecked(&mut packet[ip.header_len()..]);
        tcp.emit(&mut body, &source, &destination, &checksums);
        self.transmit(via, &packet)
    }

    /// Checks that `packet` is a TCP segment of this connection from the peer, completes its
    /// checksum, and delivers it to the socket. Returns whether it has FIN or RST.
    pub(crate) fn forward(&self, saved: &Saved, packet: &[u8]) -> Result<bool> {
        let (from, to) = (saved.remote, saved.local);
        let (source, destination) = (from.wire_ip(), to.wire_ip());
        let body = tcp_range(packet, source, destination).ok_or(Errno::INVAL)?;
        let mut copy = packet[..body.end].to_vec();
        let mut tcp = TcpPacket::new_checked(&mut copy[body]).map_err(|_| Errno::INVAL)?;
        if (tcp.src_port(), tcp.dst_port()) != (from.port(), to.port()) {
            return Err(Errno::INVAL);
        }
        tcp.fill_checksum(&source.into(), &destination.into());
        let ends = tcp.fin() || tcp.rst();
        self.transmit(saved.replay_destination().ok_or(Errno::HOSTUNREACH)?, &copy).map(|()| ends)
    }

    /// Sends a whole IP packet as it is. `to` is its destination, with no port.
    pub fn transmit(&self, to: SocketAddr, packet: &[u8]) -> Result<()> {
        net::sendto(self.socket(to.ip())?, packet, SendFlags::NOSIGNAL, &to).map(drop)
    }
}

/// Where the TCP segment is in an IP packet that has these addresses.
fn tcp_range(packet: &[u8], from: IpAddr, to: IpAddr) -> Option<std::ops::Range<usize>> {
    let (header, range): ((IpAddr, IpAddr, _), _) = if from.is_ipv4() {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        let range = usize::from(ip.header_len())..usize::from(ip.total_len());
        ((ip.src_addr().into(), ip.dst_addr().into(), ip.next_header()), range)
    } else {
        let ip = Ipv6Packet::new_checked(packet).ok()?;
        let range = ip.header_len()..ip.total_len();
        ((ip.src_addr().into(), ip.dst_addr().into(), ip.next_header()), range)
    };
    (header == (from, to, IpProtocol::Tcp)).then_some(range)
}
