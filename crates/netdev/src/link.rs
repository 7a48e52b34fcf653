//! Questions about an interface, asked through a socket in its namespace.

use std::os::fd::{AsFd, AsRawFd};

use shunt_device::Health;
use shunt_sys::{Errno, raw};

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

/// Checks that the interface exists and is Ethernet, and returns its name.
pub(crate) fn ethernet_name(socket: impl AsFd, ifindex: u32) -> Result<String, OpenError> {
    let answer = Request::named_by_index(&socket, ifindex)
        // SAFETY: this request follows no pointer.
        .and_then(|request| unsafe { request.ask(&socket, libc::SIOCGIFHWADDR) });
    if matches!(answer, Err(Errno::NODEV)) {
        return Err(OpenError::NoInterface(ifindex));
    }
    let answer = answer.step("read the interface's type")?;
    if answer.value[0] as u16 != libc::ARPHRD_ETHER {
        return Err(OpenError::NotEthernet(answer.name()));
    }
    Ok(answer.name())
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
