//! The kernel's table of UDP sockets, as `/proc` shows it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use shunt_ring::Ip;
use shunt_sys::file;

use super::shares_port;

const LONGEST_TABLE: usize = 16 << 20;

/// The address and the inode of each bound socket in this namespace, unless the kernel will not say.
pub(super) fn bound_sockets() -> Option<Vec<(SocketAddr, u64)>> {
    let mut tables = file::read("/proc/thread-self/net/udp", LONGEST_TABLE).ok()?;
    tables.extend(file::read("/proc/thread-self/net/udp6", LONGEST_TABLE).unwrap_or_default());
    Some(String::from_utf8_lossy(&tables).lines().filter_map(parse_row).collect())
}

/// The addresses of the other sockets on the `port` that `fd` has.
pub(super) fn others_on_port(fd: BorrowedFd<'_>, port: u16) -> Option<Vec<IpAddr>> {
    if !shares_port(fd) {
        return Some(Vec::new());
    }
    let own = rustix::fs::fstat(fd).ok()?.st_ino;
    let sockets = bound_sockets()?.into_iter();
    let others = sockets.filter(|&(local, inode)| local.port() == port && inode != own);
    Some(others.map(|(local, _)| local.ip()).collect())
}

/// A socket's address and inode. The table prints each word of an address in the host's order.
fn parse_row(row: &str) -> Option<(SocketAddr, u64)> {
    let mut fields = row.split_ascii_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..address.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match bytes[..] {
        [a, b, c, d] => IpAddr::from([a, b, c, d]),
        _ => Ip::v6(bytes.try_into().ok()?).canonical(),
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
