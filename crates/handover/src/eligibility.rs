//! Features of a socket that rule adoption out.

use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{self, RecvFlags};
use shunt_sys::{Errno, option, raw};
use zerocopy::{FromBytes, IntoBytes};

use crate::kernel::{self, Info};
use crate::{Refusal, Result};

/// An integer option's level and name, the only value that allows adoption, and the feature that
/// any other value means.
type Rule = (i32, i32, i32, &'static str);

const RULES: &[Rule] = &[
    (SOL_TCP, libc::TCP_REPAIR, 0, "TCP_REPAIR"),
    (SOL_TCP, kernel::TCP_TX_DELAY, 0, "TCP_TX_DELAY"),
    // This option would defer the `connect` that hand-back makes.
    (SOL_TCP, libc::TCP_FASTOPEN_CONNECT, 0, "TCP_FASTOPEN_CONNECT"),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1, "SO_PEEK_OFF"),
    (SOL_SOCKET, libc::SO_TIMESTAMPING_NEW, 0, "SO_TIMESTAMPING_NEW"),
    // The first of these two turns the second on as well.
    (SOL_SOCKET, libc::SO_TIMESTAMPNS_NEW, 0, "SO_TIMESTAMPNS_NEW"),
    (SOL_SOCKET, libc::SO_TIMESTAMP_NEW, 0, "SO_TIMESTAMP_NEW"),
    (SOL_SOCKET, kernel::SO_ZEROCOPY, 0, "SO_ZEROCOPY"),
    // A transparent socket's address may not be local, so a replayed segment would leave the host.
    (SOL_IP, libc::IP_TRANSPARENT, 0, "IP_TRANSPARENT"),
];
const IPV4_RULE: Rule = (SOL_IP, libc::IP_MINTTL, 0, "IP_MINTTL");
const IPV6_RULE: Rule = (SOL_IPV6, libc::IPV6_MINHOPCOUNT, 0, "IPV6_MINHOPCOUNT");

/// `SO_MEMINFO`, in bytes (`linux/sock_diag.h`).
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Memory {
    /// Segments received, in order or not.
    pub(crate) received: u32,
    _buffers_and_queues: [u32; 5],
    /// Option memory (`sk_omem_alloc`): filters, keys and other attachments.
    attached: u32,
    _backlog: u32,
    /// Not bytes, but the number of segments that the socket has dropped.
    pub(crate) drops: u32,
}

impl Memory {
    pub(crate) fn of(fd: BorrowedFd<'_>) -> Result<Self> {
        kernel::get(fd, SOL_SOCKET, libc::SO_MEMINFO)
    }
}

/// Checks that `fd` is an established connection with none of these features. It needs no privilege.
pub fn check_plain(fd: BorrowedFd<'_>) -> Result<(), Refusal> {
    check_protocol(fd)?;
    let info = Info::of(fd)?;
    if info.state != kernel::ESTABLISHED {
        return Err(Refusal::NotEstablished);
    }
    check_features(fd, &info, kernel::local_address(fd)?.ip().to_canonical().is_ipv4())?;
    let unread = raw::ioctl_int(fd, raw::Query::Unread)? as usize;
    if has_urgent_data(fd, unread)? { Err(Refusal::UrgentData) } else { Ok(()) }
}

pub(crate) fn check_protocol(fd: BorrowedFd<'_>) -> Result<(), Refusal> {
    match option::get(fd, SOL_SOCKET, libc::SO_PROTOCOL)? {
        libc::IPPROTO_TCP => Ok(()),
        libc::IPPROTO_MPTCP => Err(Refusal::Uses("Multipath TCP")),
        _ => Err(Refusal::Uses("another protocol than TCP")),
    }
}

pub(crate) fn check_features(fd: BorrowedFd<'_>, info: &Info, ipv4: bool) -> Result<(), Refusal> {
    let refuse_if = |used, feature| if used { Err(Refusal::Uses(feature)) } else { Ok(()) };
    // An option that this kernel lacks cannot be set, so errors are ignored.
    for &(level, name, acceptable, feature) in
        RULES.iter().chain([if ipv4 { &IPV4_RULE } else { &IPV6_RULE }])
    {
        refuse_if(option::get(fd, level, name).is_ok_and(|value| value != acceptable), feature)?;
    }
    let is_set = |level, name| option::get_bytes(fd, level, name, &mut [0; 40]).unwrap_or(0) != 0;
    if is_set(SOL_TCP, libc::TCP_ULP) {
        return Err(Refusal::UpperLayer);
    }
    refuse_if(ipv4 && is_set(SOL_IP, libc::IP_OPTIONS), "IP_OPTIONS")?;
    // Hand-back would discard a saved SYN, and so would reading it. Asking with an empty buffer
    // detects one and leaves it in place.
    let saved_syn = option::get_bytes(fd, SOL_TCP, libc::TCP_SAVED_SYN, &mut []);
    refuse_if(saved_syn == Err(Errno::INVAL), "an unread TCP_SAVED_SYN")?;
    refuse_if(info.has_accurate_ecn(), "accurate ECN")?;
    refuse_if(fcntl_getfl(fd)?.contains(OFlags::ASYNC), "O_ASYNC")?;
    if Memory::of(fd)?.attached != 0 {
        return Err(name_attachment(fd));
    }
    Ok(())
}

/// Works out what is using the socket's option memory. A TCP-MD5 key cannot be read back, so it is
/// assumed when nothing else is found.
fn name_attachment(fd: BorrowedFd<'_>) -> Refusal {
    const EXTENSION_HEADERS: [i32; 4] =
        [libc::IPV6_HOPOPTS, libc::IPV6_RTHDRDSTOPTS, libc::IPV6_RTHDR, libc::IPV6_DSTOPTS];
    let has_header = |name| option::get_bytes(fd, SOL_IPV6, name, &mut [0; 8]).unwrap_or(0) != 0;
    if option::get_bytes(fd, SOL_SOCKET, libc::SO_GET_FILTER, &mut []) != Ok(0) {
        Refusal::Filter
    } else if EXTENSION_HEADERS.into_iter().any(has_header) {
        Refusal::Uses("IPv6 extension headers")
    } else {
        Refusal::Keyed
    }
}

/// Whether an urgent byte has been announced or is in the receive queue, read or not. With
/// `SO_OOBINLINE`, one behind other bytes is missed here; freezing finds it when its peek stops
/// short.
pub(crate) fn has_urgent_data(fd: BorrowedFd<'_>, unread: usize) -> Result<bool> {
    let flags = RecvFlags::OOB | RecvFlags::PEEK | RecvFlags::DONTWAIT;
    if net::recv(fd, &mut [0; 1], flags) != Err(Errno::INVAL)
        || raw::ioctl_int(fd, raw::Query::AtMark)? != 0
    {
        return Ok(true);
    }
    if unread == 0 || option::get(fd, SOL_SOCKET, libc::SO_OOBINLINE)? != 0 {
        return Ok(false);
    }
    // Once the urgent byte has been read, the only sign of it is that `FIONREAD` stops counting at
    // the mark unless `SO_OOBINLINE` is set.
    option::set(fd, SOL_SOCKET, libc::SO_OOBINLINE, 1)?;
    let with_urgent = kernel::unread(fd);
    option::set(fd, SOL_SOCKET, libc::SO_OOBINLINE, 0)?;
    Ok(with_urgent? > kernel::unread(fd)?)
}
