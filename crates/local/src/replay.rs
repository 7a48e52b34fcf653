//! Giving a kernel socket the bytes that a dead peer has left in its ring.
//!
//! Without privileges, only a connection's other end can put bytes into a socket. So the same socket is
//! connected to a substitute, which sends all that was unread and then ends as the peer did. Its holders
//! see no difference but in the port numbers.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, Shutdown, SocketFlags, SocketType};
use shunt_sys::{Errno, Result, Transient, raw};

use crate::tcp::{self, Info};

/// Loopback does each step within its call, unless a firewall drops the packets.
const TIMEOUT: Duration = Duration::from_millis(100);
/// Each acknowledgement lets the substitute send more, until the receive buffer is full.
const MOST_WINDOWS: usize = 16;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Leaves `socket`, whose connection has ended, with its own unread bytes and then those of `ring`. A
/// reset follows them if it has had one, or if `resets`.
pub(crate) fn replay(socket: BorrowedFd<'_>, ring: [&[u8]; 2], resets: bool) -> Result<()> {
    let (listener, info) = (listen_beside(socket)?, Info::of(socket));
    let resets = sockopt::socket_error(socket)? == Err(Errno::CONNRESET) || resets;
    let mut bytes = take_unread(socket)?;
    ring.into_iter().for_each(|piece| bytes.extend_from_slice(piece));
    let substitute = reconnect(socket, listener.as_fd())?;
    tcp::make_room(socket, bytes.len())?;
    // A reset discards what is unsent, so neither Nagle's algorithm nor pacing may hold bytes back.
    sockopt::set_tcp_nodelay(&substitute, true)?;
    let _ = sockopt::set_tcp_congestion(&substitute, "reno");
    let pieces = &mut [IoSlice::new(&bytes)];
    let sent = tcp::send_all(substitute.as_fd(), pieces, TIMEOUT.as_micros() as u64);
    if resets || sent.is_err() {
        (0..MOST_WINDOWS).for_each(|_| _ = sockopt::set_tcp_quickack(socket, true));
        tcp::reset_at_close(substitute.as_fd());
    } else if !info.may_send() {
        net::shutdown(socket, Shutdown::Write)?;
    }
    sent
}

fn listen_beside(socket: BorrowedFd<'_>) -> Result<Transient> {
    let mut address = SocketAddr::try_from(net::getsockname(socket)?)?;
    address.set_port(0);
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let listener = Transient::from(net::socket_with(family, SocketType::STREAM, FLAGS, None)?);
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&listener, false)?;
    }
    net::bind(&listener, &address)?;
    net::listen(&listener, 1).map(|()| listener)
}

fn take_unread(socket: BorrowedFd<'_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // The count stops at urgent data, and so does a receive.
    while let unread @ 1.. = raw::ioctl_int(socket, raw::Query::Unread)? {
        let start = bytes.len();
        bytes.resize(start + unread as usize, 0);
        let (len, _) = net::recv(socket, &mut bytes[start..], RecvFlags::DONTWAIT)?;
        bytes.truncate(start + len);
        if len == 0 {
            break;
        }
    }
    Ok(bytes)
}

/// Connects `socket` to `listener`, and returns the new connection's other end.
fn reconnect(socket: BorrowedFd<'_>, listener: BorrowedFd<'_>) -> Result<Transient> {
    let (address, before) =
        (net::getsockname(listener)?, sockopt::socket_timeout(socket, Timeout::Send)?);
    net::connect_unspec(socket)?;
    sockopt::set_socket_timeout(socket, Timeout::Send, Some(TIMEOUT))?;
    let connected = net::connect(socket, &address);
    sockopt::set_socket_timeout(socket, Timeout::Send, before)?;
    if !matches!(connected, Err(Errno::INPROGRESS | Errno::INTR)) {
        connected?;
    }
    let timeout = Timespec { tv_sec: 0, tv_nsec: TIMEOUT.subsec_nanos().into() };
    poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&timeout))?;
    let (accepted, caller) = net::acceptfrom_with(listener, FLAGS)?;
    let accepted = Transient::from(accepted);
    // A stranger that came first must not get the bytes.
    (caller == Some(net::getsockname(socket)?)).then_some(accepted).ok_or(Errno::CONNREFUSED)
}
