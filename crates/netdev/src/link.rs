//! Queries about an interface, made by `ioctl` on a socket in its namespace.

use std::os::fd::{AsFd, AsRawFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use shunt_device::Health;
use shunt_sys::{Errno, HiddenFd, raw};
use zerocopy::IntoBytes;

use crate::OpenError;
use crate::error::Step;

/// `struct ifreq`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    value: [u64; 3],
}

const _: () = assert!(size_of::<Request>() == size_of::<libc::ifreq>());

impl Request {
    fn named_by_index(socket: impl AsFd, ifindex: u32) -> Result<Self, Errno> {
        let request = Self { value: [ifindex.into(), 0, 0], ..Self::default() };
        // SAFETY: this request follows no pointer.
        unsafe { request.ask(socket, libc::SIOCGIFNAME) }
    }

    /// # Safety
    /// If `question` takes the value as a pointer, it points at what `question` needs.
    unsafe fn ask(mut self, socket: impl AsFd, question: libc::c_ulong) -> Result<Self, Errno> {
        let fd = socket.as_fd().as_raw_fd() as usize;
        // SAFETY: the kernel writes within the request, and where the caller allows.
        unsafe { raw::syscall(libc::SYS_ioctl, [fd, question as usize, &raw mut self as usize]) }?;
        Ok(self)
    }

    fn name(&self) -> String {
        String::from_utf8_lossy(&self.name).trim_end_matches('\0').to_owned()
    }
}

/// A socket for these queries, which an `AF_XDP` socket does not answer.
pub(crate) fn control_socket() -> Result<HiddenFd, OpenError> {
    socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .and_then(HiddenFd::new)
        .step("open a socket")
}

pub(crate) struct Ethernet {
    pub(crate) name: String,
    pub(crate) mac: [u8; 6],
}

/// Checks that the interface exists and is Ethernet.
pub(crate) fn ethernet(socket: impl AsFd, ifindex: u32) -> Result<Ethernet, OpenError> {
    let answer = Request::named_by_index(&socket, ifindex)
        // SAFETY: this request follows no pointer.
        .and_then(|request| unsafe { request.ask(&socket, libc::SIOCGIFHWADDR) });
    if matches!(answer, Err(Errno::NODEV)) {
        return Err(OpenError::NoInterface(ifindex));
    }
    let answer = answer.step("read the interface's type")?;
    let [low, high, mac @ ..] = answer.value[0].to_ne_bytes();
    if u16::from_ne_bytes([low, high]) != libc::ARPHRD_ETHER {
        return Err(OpenError::NotEthernet(answer.name()));
    }
    Ok(Ethernet { name: answer.name(), mac })
}

/// How many queues the interface receives on; at least one.
pub(crate) fn receive_queues(socket: impl AsFd, ifindex: u32) -> Result<u32, Errno> {
    match ethtool(socket, ifindex, Ethtool::Channels) {
        Ok([_, _, _, _, _, receive, _, _, combined, ..]) => {
            Ok(receive.saturating_add(combined).max(1))
        }
        Err(Errno::OPNOTSUPP) => Ok(1),
        Err(errno) => Err(errno),
    }
}

/// How many buffers the driver keeps in each receive queue; 0 if it does not say.
pub(crate) fn receive_ring_len(socket: impl AsFd, ifindex: u32) -> usize {
    ethtool(socket, ifindex, Ethtool::Rings)
        .map_or(0, |[_, _, _, _, _, receive, ..]| receive as usize)
}

pub(crate) fn is_veth(socket: impl AsFd, ifindex: u32) -> bool {
    ethtool(socket, ifindex, Ethtool::Driver)
        .is_ok_and(|answer| answer[1..].as_bytes().starts_with(b"veth\0"))
}

/// The ethtool commands in use. Each one's reply fits 64 words.
enum Ethtool {
    /// `struct ethtool_drvinfo`.
    Driver = 0x03,
    /// `struct ethtool_ringparam`.
    Rings = 0x10,
    /// `struct ethtool_channels`.
    Channels = 0x3c,
}

fn ethtool(socket: impl AsFd, ifindex: u32, question: Ethtool) -> Result<[u32; 64], Errno> {
    let mut answer = [0; 64];
    answer[0] = question as u32;
    let mut request = Request::named_by_index(&socket, ifindex)?;
    request.value[0] = answer.as_mut_ptr() as u64;
    // SAFETY: the value points at room for the answer.
    unsafe { request.ask(socket, libc::SIOCETHTOOL) }?;
    Ok(answer)
}

/// Whether the interface is up and has a carrier.
pub(crate) fn health(socket: impl AsFd, ifindex: u32) -> Health {
    let request = match Request::named_by_index(&socket, ifindex) {
        Ok(request) => request,
        Err(Errno::NODEV) => return Health::Failed,
        Err(_) => return Health::Down,
    };
    // SAFETY: this request follows no pointer.
    match unsafe { request.ask(socket, libc::SIOCGIFFLAGS) } {
        Ok(answer) if answer.value[0] as i32 & libc::IFF_RUNNING != 0 => Health::Up,
        _ => Health::Down,
    }
}
