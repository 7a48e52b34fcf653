//! A plain packet socket: it sends frames exactly as they are, and can copy arriving ones.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, socket_with};
use shunt_sys::{Errno, HiddenFd, Result, option, raw};

use crate::packet::VLAN_TYPE;

/// Above the largest frame that offloads make.
const LARGEST_COPY: usize = 1 << 17;
const PACKET_IGNORE_OUTGOING: i32 = 23;
const BUFFER_BYTES: i32 = 4 << 20;

/// One `PACKET_AUXDATA` control message.
#[repr(C)]
struct Auxiliary {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

#[derive(Debug)]
pub(super) struct RawSocket {
    fd: HiddenFd,
    interface: u32,
}

impl RawSocket {
    pub(super) fn open(interface: u32) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = HiddenFd::new(socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?)?;
        option::set(&fd, libc::SOL_PACKET, libc::PACKET_AUXDATA, 1)?;
        option::set(&fd, libc::SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)?;
        option::set(&fd, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, BUFFER_BYTES)?;
        option::set(&fd, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER_BYTES)?;
        let socket = Self { fd, interface };
        socket.bind(0)?;
        Ok(socket)
    }

    /// Starts copying every arriving frame.
    pub(super) fn listen(&self) -> Result<()> {
        self.bind(libc::ETH_P_ALL as u16)
    }

    /// False if there is no room yet. Any other failure loses the frame, as a wire may.
    pub(super) fn send(&self, frame: &[u8]) -> bool {
        rustix::net::send(&self.fd, frame, SendFlags::empty()) != Err(Errno::AGAIN)
    }

    /// Reads a frame with its VLAN tag back in place, and says whether its checksum is unfinished.
    pub(super) fn receive(&self, frame: &mut Vec<u8>) -> Option<bool> {
        frame.clear();
        frame.reserve(LARGEST_COPY);
        let mut vector = libc::iovec { iov_base: frame.as_mut_ptr().cast(), iov_len: LARGEST_COPY };
        // SAFETY: both are plain C structures, valid when zero.
        let (mut message, mut auxiliary): (libc::msghdr, Auxiliary) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
        message.msg_control = (&raw mut auxiliary).cast();
        message.msg_controllen = size_of::<Auxiliary>();
        let arguments = [self.fd.as_raw_fd() as usize, &raw mut message as usize, 0];
        // SAFETY: the kernel writes within the buffers named above, and returns how much of `frame`.
        unsafe { frame.set_len(raw::syscall(libc::SYS_recvmsg, arguments).ok()?) };
        let status = auxiliary.data.tp_status;
        if status & libc::TP_STATUS_VLAN_VALID != 0 && frame.len() >= 12 {
            let tag = u32::from(VLAN_TYPE) << 16 | u32::from(auxiliary.data.tp_vlan_tci);
            frame.splice(12..12, tag.to_be_bytes());
        }
        Some(status & libc::TP_STATUS_CSUMNOTREADY != 0)
    }

    fn bind(&self, protocol: u16) -> Result<()> {
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: protocol.to_be(),
            sll_ifindex: self.interface as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let fd = self.fd.as_raw_fd() as usize;
        let arguments = [fd, &raw const address as usize, size_of_val(&address)];
        // SAFETY: the kernel only reads the address.
        unsafe { raw::syscall(libc::SYS_bind, arguments) }.map(drop)
    }
}

impl AsFd for RawSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
