//! Looking at the datagrams in a kernel socket without taking them.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use shunt_ring::Ip;
use shunt_sys::{Errno, Result, option, raw, realtime_nanos};

use super::filter::Source;
use super::groups::KernelCopy;
use super::options::Options;
use super::overlap::{FINGERPRINTED, fingerprint};
use crate::RecvRequest;
use crate::request::{Name, control_messages};
use crate::socket::options::number;

const SIOCGSTAMPNS: libc::c_ulong = 0x8907;

/// The next datagram in a kernel socket.
#[derive(Clone, Copy, Debug)]
pub(super) struct Peeked {
    pub(super) source: Name,
    pub(super) len: usize,
    start: [u8; FINGERPRINTED],
    /// Known only if the socket asks for it.
    pub(super) destination: Option<IpAddr>,
    /// Where it came in. For IPv4, known only if `IP_PKTINFO` was on when it arrived.
    pub(super) interface: Option<u32>,
    /// When it came, in nanoseconds of `CLOCK_REALTIME`, unless the kernel was not yet noting that.
    pub(super) system_time: Option<u64>,
    /// Each of these is known only if the socket asks for it.
    pub(super) hop_limit: Option<u8>,
    pub(super) traffic_class: Option<u8>,
    pub(super) segment_size: Option<u16>,
}

impl Peeked {
    /// The sender's address and port.
    pub(super) fn sender(&self) -> Source {
        (self.source.ip, self.source.port)
    }

    /// What pairs this datagram with a ring's copy, if it is for a group.
    pub(super) fn kernel_copy(&self, stamp: u64) -> Option<KernelCopy> {
        let group = self.destination.filter(|address| address.is_multicast())?.into();
        let (source, start) = (self.sender(), &self.start[..self.len.min(FINGERPRINTED)]);
        let fingerprint = fingerprint(source, group, self.len, start);
        Some(KernelCopy { group, interface: self.interface, source, fingerprint, stamp })
    }
}

fn peek(fd: BorrowedFd<'_>) -> Result<Peeked> {
    const FLAGS: i32 = libc::MSG_PEEK | libc::MSG_TRUNC;
    let mut start = [0; FINGERPRINTED];
    let asked_at = realtime_nanos();
    let (mut name, mut control) = ([0_u8; 32], [0_u8; 512]);
    let mut vector = libc::iovec { iov_base: start.as_mut_ptr().cast(), iov_len: start.len() };
    // SAFETY: all zeros is a valid header, and it then points only at buffers that outlive the call.
    let (len, header) = unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as u32);
        (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
        (RecvRequest::from_message(&raw mut header, FLAGS).receive_from_kernel(fd)?, header)
    };
    let source = Name::from_c(&name).ok_or(Errno::AGAIN)?;
    let (mut destination, mut interface, mut stamp) = (None, None, None);
    let (mut hop_limit, mut traffic_class, mut segment_size) = (None, None, None);
    for (level, kind, value) in control_messages(&control[..header.msg_controllen]).flatten() {
        match (level, kind) {
            (SOL_IP, libc::IP_PKTINFO) => {
                destination = value.last_chunk::<4>().map(|&address| address.into());
                interface = value.first_chunk();
            }
            (SOL_IPV6, libc::IPV6_PKTINFO) => {
                destination = value.first_chunk().map(|&address| Ip::v6(address).canonical());
                interface = value.last_chunk();
            }
            (SOL_SOCKET, libc::SCM_TIMESTAMP) => stamp = nanos_of(value, 1000),
            (SOL_SOCKET, libc::SCM_TIMESTAMPNS | libc::SCM_TIMESTAMPING) => {
                stamp = stamp.or(nanos_of(value, 1))
            }
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                hop_limit = Some(number(value) as u8)
            }
            (SOL_IP, libc::IP_TOS) | (SOL_IPV6, libc::IPV6_TCLASS) => {
                traffic_class = Some(number(value) as u8)
            }
            (SOL_UDP, libc::UDP_GRO) => segment_size = Some(number(value) as u16),
            _ => {}
        }
    }
    let interface = interface.copied().map(u32::from_ne_bytes).filter(|&index| index != 0);
    // For a datagram without a stamp, the kernel answers with the present time.
    let is_real = |stamp: &u64| *stamp < asked_at - asked_at % 1000;
    let system_time = stamp.or_else(|| last_kernel_stamp(fd)).filter(is_real);
    Ok(Peeked {
        source,
        len,
        start,
        destination,
        interface,
        system_time,
        hop_limit,
        traffic_class,
        segment_size,
    })
}

/// Reads a `timeval` or a `timespec`, whose second field counts `unit` nanoseconds.
fn nanos_of(time: &[u8], unit: u64) -> Option<u64> {
    Some(number(time.get(..8)?) * 1_000_000_000 + number(time.get(8..16)?) * unit)
}

/// Looks at the kernel's next datagram and its time, whatever the socket asks for.
pub(super) fn peek_with_time(fd: BorrowedFd<'_>, options: &Options) -> Result<Peeked> {
    if !options.hides_time {
        return peek(fd);
    }
    with_option(fd, (SOL_SOCKET, libc::SO_TIMESTAMPNS), || peek(fd))
}

/// As [`peek_with_time`], with the destination too.
pub(super) fn peek_with_destination(fd: BorrowedFd<'_>, options: &Options) -> Result<Peeked> {
    let option = match i32::from(options.local.family) {
        libc::AF_INET6 => (SOL_IPV6, libc::IPV6_RECVPKTINFO),
        _ => (SOL_IP, libc::IP_PKTINFO),
    };
    with_option(fd, option, || peek_with_time(fd, options))
}

fn with_option<T>(fd: BorrowedFd<'_>, (level, name): (i32, i32), look: impl FnOnce() -> T) -> T {
    let borrowed = option::get(fd, level, name) == Ok(0) && option::set(fd, level, name, 1).is_ok();
    let seen = look();
    if borrowed {
        let _ = option::set(fd, level, name, 0);
    }
    seen
}

/// When the last datagram that was read or peeked at arrived.
pub(super) fn last_kernel_stamp(fd: BorrowedFd<'_>) -> Option<u64> {
    let mut time = [0; size_of::<libc::timespec>()];
    let arguments = [fd.as_raw_fd() as usize, SIOCGSTAMPNS as usize, time.as_mut_ptr() as usize];
    // SAFETY: the kernel writes one `timespec`.
    unsafe { raw::syscall(libc::SYS_ioctl, arguments) }.ok()?;
    nanos_of(&time, 1)
}
