//! Recognising a `setsockopt` that gives an option the value that it has.
//!
//! Libraries set options again and again, some before each send. Such a call must not cost a socket
//! its flows or its adoption.

use std::os::fd::BorrowedFd;

use libc::*;
use shunt_sys::option;

use super::options::{OptionName, int, is_timeout};

/// The bits of a traffic class that TCP keeps for itself.
const ECN_BITS: i32 = 0b11;
/// IPv4's options are the longest value that is compared.
const LONGEST_VALUE: usize = 40;

/// Whether the option is an integer that reads back as it was set, and whose setting has no other
/// effect. A list is needed, because reading some options consumes something.
fn is_plain_integer(option: OptionName) -> bool {
    const SO_PREFER_BUSY_POLL: i32 = 69;
    const SO_TXREHASH: i32 = 74;
    const SO_RCVMARK: i32 = 75;
    const TCP_TX_DELAY: i32 = 37;
    matches!(
        option,
        (SOL_SOCKET, SO_BINDTOIFINDEX | SO_BROADCAST | SO_DEBUG | SO_DONTROUTE | SO_INCOMING_CPU)
            | (SOL_SOCKET, SO_LOCK_FILTER | SO_MARK | SO_NO_CHECK | SO_OOBINLINE | SO_PEEK_OFF)
            | (SOL_SOCKET, SO_PREFER_BUSY_POLL | SO_RCVMARK | SO_REUSEPORT | SO_RXQ_OVFL)
            | (SOL_SOCKET, SO_SELECT_ERR_QUEUE | SO_TXREHASH | SO_WIFI_STATUS | SO_ZEROCOPY)
            | (SOL_IP, IP_BIND_ADDRESS_NO_PORT | IP_CHECKSUM | IP_FREEBIND | IP_MINTTL)
            | (SOL_IP, IP_MTU_DISCOVER | IP_MULTICAST_LOOP | IP_MULTICAST_TTL | IP_PASSSEC)
            | (
                SOL_IP,
                IP_PKTINFO | IP_RECVERR | IP_RECVFRAGSIZE | IP_RECVOPTS | IP_RECVORIGDSTADDR
            )
            | (SOL_IP, IP_RECVTOS | IP_RECVTTL | IP_RETOPTS | IP_TOS | IP_TRANSPARENT | IP_TTL)
            | (SOL_IP, IP_UNICAST_IF)
            | (SOL_IPV6, IPV6_AUTOFLOWLABEL | IPV6_DONTFRAG | IPV6_FLOWINFO | IPV6_FLOWINFO_SEND)
            | (
                SOL_IPV6,
                IPV6_FREEBIND | IPV6_MINHOPCOUNT | IPV6_MTU_DISCOVER | IPV6_MULTICAST_HOPS
            )
            | (SOL_IPV6, IPV6_MULTICAST_LOOP | IPV6_RECVDSTOPTS | IPV6_RECVERR | IPV6_RECVFRAGSIZE)
            | (SOL_IPV6, IPV6_RECVHOPLIMIT | IPV6_RECVHOPOPTS | IPV6_RECVORIGDSTADDR)
            | (SOL_IPV6, IPV6_RECVPATHMTU | IPV6_RECVPKTINFO | IPV6_RECVRTHDR | IPV6_RECVTCLASS)
            | (SOL_IPV6, IPV6_TCLASS | IPV6_TRANSPARENT | IPV6_UNICAST_HOPS | IPV6_UNICAST_IF)
            | (SOL_IPV6, IPV6_V6ONLY)
            | (SOL_TCP, TCP_DEFER_ACCEPT | TCP_FASTOPEN | TCP_FASTOPEN_CONNECT | TCP_SAVE_SYN)
            | (SOL_TCP, TCP_SYNCNT | TCP_THIN_DUPACK | TCP_THIN_LINEAR_TIMEOUTS | TCP_TX_DELAY)
            | (SOL_UDP, UDP_CORK | UDP_ENCAP | UDP_GRO | UDP_NO_CHECK6_RX | UDP_NO_CHECK6_TX)
            | (SOL_UDP, UDP_SEGMENT)
    )
}

/// The integer that the kernel would take `value` for. IPv4's options may be a single byte.
pub(crate) fn integer((level, _): OptionName, value: &[u8]) -> Option<i32> {
    int(value).or_else(|| value.first().filter(|_| level == SOL_IP).map(|&byte| byte.into()))
}

/// Whether the kernel's socket has this value for the option already.
pub(crate) fn has_value(
    fd: BorrowedFd<'_>,
    is_tcp: bool,
    option @ (level, name): OptionName,
    value: &[u8],
) -> bool {
    let has_bytes = |value: &[u8]| {
        let mut bytes = [0; LONGEST_VALUE];
        option::get_bytes(fd, level, name, &mut bytes)
            .is_ok_and(|len| bytes.get(..len) == Some(value))
    };
    let has_integer = |ignored: i32| {
        let is_same =
            |new: i32| option::get(fd, level, name).is_ok_and(|old| (old ^ new) & !ignored == 0);
        integer(option, value).is_some_and(is_same)
    };
    match option {
        (SOL_IP, IP_TOS) | (SOL_IPV6, IPV6_TCLASS) if is_tcp => has_integer(ECN_BITS),
        // A UDP socket's is a plain option, but a frozen connection's is Shunt's own.
        (SOL_SOCKET, SO_REUSEADDR) => !is_tcp && has_integer(0),
        (SOL_IP, IP_OPTIONS) => has_bytes(value),
        // The kernel gives an interface's name with a terminating zero, and no name without one.
        (SOL_SOCKET, SO_BINDTODEVICE) => match value.split(|&byte| byte == 0).next() {
            Some(name @ [_, ..]) => has_bytes(&[name, &[0]].concat()),
            _ => has_bytes(&[]),
        },
        _ if is_timeout(option) => has_bytes(value),
        _ => is_plain_integer(option) && has_integer(0),
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_value_is_unchanged_only_once_it_has_been_set() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        for (option, value) in [
            ((SOL_IP, IP_TOS), &2_i32.to_ne_bytes()[..]),
            ((SOL_IP, IP_TOS), &[3]),
            ((SOL_UDP, UDP_SEGMENT), &1200_i32.to_ne_bytes()),
            ((SOL_IP, IP_OPTIONS), &[1; 4]),
            ((SOL_IP, IP_OPTIONS), &[]),
            ((SOL_SOCKET, SO_RCVTIMEO), [2_i64.to_ne_bytes(), [0; 8]].as_flattened()),
            ((SOL_SOCKET, SO_BINDTODEVICE), b"lo"),
        ] {
            assert!(!has_value(socket.as_fd(), false, option, value), "{option:?}");
            option::set_bytes(&socket, option.0, option.1, value).unwrap();
            assert!(has_value(socket.as_fd(), false, option, value), "{option:?}");
        }
    }

    #[test]
    fn a_pending_error_is_not_consumed() {
        let closed = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(closed).and_then(|()| socket.send(&[])).unwrap();

        assert!(!has_value(socket.as_fd(), false, (SOL_SOCKET, SO_ERROR), &[0; 4]));

        assert_eq!(option::get(&socket, SOL_SOCKET, SO_ERROR), Ok(ECONNREFUSED));
    }
}
