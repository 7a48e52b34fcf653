//! The abstract Unix addresses by which processes on one interface find each other.
//!
//! Such an address belongs to one network namespace, and is free again when its socket closes.

use std::os::fd::BorrowedFd;

use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, getsockname, socket_with,
};
use rustix::process::geteuid;
use shunt_sys::{HiddenFd, Result};

/// So many rings on an interface are their processes' own, before any is leased.
const OWN_RINGS: u32 = 2;
/// The number changes with the greeting, the maps' layouts and the rings' sizes.
const DISPATCHER: &str = "shunt/dispatcher/1";

pub(super) fn new_socket() -> Result<HiddenFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    HiddenFd::new(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

/// Takes one of the interface's places for a process's own ring, until the result closes.
pub(crate) fn claim_own_ring(ifindex: u32) -> Option<HiddenFd> {
    let socket = new_socket().ok()?;
    let claim = |place| bind(&socket, &address(&format!("shunt/ring/{place}/{ifindex}"))?);
    (0..OWN_RINGS).any(|place| claim(place).is_ok()).then_some(socket)
}

/// Where this user's dispatcher for an interface listens.
pub(super) fn of_dispatcher(ifindex: u32) -> Result<SocketAddrUnix> {
    address(&format!("{DISPATCHER}/{}/{ifindex}", geteuid().as_raw()))
}

/// If `socket` has a dispatcher's address, the index of its interface.
pub(super) fn interface_of(socket: BorrowedFd<'_>) -> Option<u32> {
    let address = SocketAddrUnix::try_from(getsockname(socket).ok()?).ok()?;
    let name = str::from_utf8(address.abstract_name()?).ok()?;
    name.strip_prefix(DISPATCHER)?.rsplit('/').next()?.parse().ok()
}

fn address(name: &str) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}
