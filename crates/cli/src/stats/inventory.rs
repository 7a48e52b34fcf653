//! The TCP and UDP sockets that processes hold, according to the kernel.
//!
//! Shunt has no record of a socket that the program has not used through libc, and sees none of the
//! bytes that bypass libc. `/proc` and `sock_diag` fill both gaps at no cost to the program.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use shunt_netlink::socket::BLANK_MARK;
use shunt_netlink::{Diagnostics, KernelSocket};

pub(super) const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;

/// A socket of any family that a process holds.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    pub(super) pid: u32,
    pub(super) fd: u32,
    pub(super) inode: u64,
}

impl Descriptor {
    /// Each of a process's sockets, once for each descriptor. Empty if the user may not look.
    pub(super) fn all_of(pid: u32) -> Vec<Self> {
        let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let descriptor = |entry: std::fs::DirEntry| {
            let fd = entry.file_name().to_str()?.parse().ok()?;
            Some(Self { pid, fd, inode: socket_at(&entry.path())? })
        };
        entries.filter_map(descriptor).collect()
    }

    /// Its IP protocol, if it is TCP or UDP, the program's own, and still open.
    pub(super) fn protocol(self) -> Option<u8> {
        let (path, mut name) = (format!("/proc/{}/fd/{}", self.pid, self.fd), [0; 32]);
        let len = rustix::fs::getxattr(&path, "system.sockprotoname", &mut name).ok()?;
        let protocol = match &name[..len] {
            b"TCP\0" | b"TCPv6\0" | b"MPTCP\0" | b"MPTCPv6\0" => TCP,
            b"UDP\0" | b"UDPv6\0" if !self.is_shunts_own() => UDP,
            _ => return None,
        };
        (socket_at(path.as_ref()) == Some(self.inode)).then_some(protocol)
    }

    fn is_shunts_own(self) -> bool {
        let info = std::fs::read_to_string(format!("/proc/{}/fdinfo/{}", self.pid, self.fd));
        let flags = info.as_deref().unwrap_or("").lines().find_map(|it| it.strip_prefix("flags:"));
        let flags = flags.and_then(|octal| u32::from_str_radix(octal.trim(), 8).ok());
        flags.is_some_and(|flags| flags & BLANK_MARK.bits() != 0)
    }
}

/// The inode of the socket that a link in `/proc/PID/fd` leads to.
fn socket_at(link: &Path) -> Option<u64> {
    socket_named(link.read_link().ok()?.to_str()?)
}

fn socket_named(name: &str) -> Option<u64> {
    name.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// The sockets among the registered files of a process's io_urings. They may have no descriptor.
fn registered_sockets(pid: u32) -> Vec<u64> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let is_ring = |link: &Path| link.read_link().is_ok_and(|it| it == *"anon_inode:[io_uring]");
    let sockets = |ring: std::fs::DirEntry| {
        let info = format!("/proc/{pid}/fdinfo/{}", ring.file_name().display());
        let info = std::fs::read_to_string(info).unwrap_or_default();
        Vec::from_iter(info.split_ascii_whitespace().filter_map(socket_named))
    };
    entries.filter(|entry| is_ring(&entry.path())).flat_map(sockets).collect()
}

/// The inodes of a process's TCP and UDP sockets that have an address other than a loopback one.
pub(crate) fn network_sockets(pid: u32) -> Vec<u64> {
    let held = Descriptor::all_of(pid).into_iter().filter(|it| it.protocol().is_some());
    let mut tables = Tables::default();
    let is_on_network = |&inode: &u64| {
        [TCP, UDP].into_iter().any(|protocol| {
            let local = tables.find(pid, protocol, inode).map(|socket| socket.local);
            local.is_some_and(|it| !it.ip().to_canonical().is_loopback())
        })
    };
    held.map(|it| it.inode).chain(registered_sockets(pid)).filter(is_on_network).collect()
}

/// The kernel's socket tables. Each is read once, when it is first needed.
#[derive(Default)]
pub(super) struct Tables {
    /// Each process's network namespace.
    namespaces: HashMap<u32, Option<u64>>,
    /// The sockets by inode, for each namespace and protocol.
    sockets: HashMap<(u64, u8), HashMap<u64, KernelSocket>>,
}

impl Tables {
    /// `None` if the socket has no address yet, or is in a namespace that the user may not enter.
    pub(super) fn find(&mut self, pid: u32, protocol: u8, inode: u64) -> Option<&KernelSocket> {
        let path = || format!("/proc/{pid}/ns/net");
        let namespace = (*self.namespaces.entry(pid).or_insert_with(|| inode_of(&path())))?;
        let read = || {
            let sockets = diagnostics_in(&path()).and_then(|mut it| it.list(protocol).ok());
            sockets.into_iter().flatten().map(|socket| (socket.inode, socket)).collect()
        };
        self.sockets.entry((namespace, protocol)).or_insert_with(read).get(&inode)
    }
}

fn inode_of(path: &str) -> Option<u64> {
    std::fs::metadata(path).ok().map(|file| file.ino())
}

/// A netlink socket stays in the namespace in which it was opened, so only a short-lived thread
/// needs to enter that.
fn diagnostics_in(namespace: &str) -> Option<Diagnostics> {
    if inode_of(namespace) == inode_of("/proc/thread-self/ns/net") {
        return Diagnostics::open().ok();
    }
    let namespace = File::open(namespace).ok()?;
    let open = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
        Diagnostics::open().ok()
    };
    std::thread::Builder::new().spawn(open).ok()?.join().ok()?
}
