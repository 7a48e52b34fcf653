//! An `AF_PACKET` socket whose frames carry offload headers.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use shunt_sys::{Errno, HiddenFd, option, raw};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::OpenError;
use crate::error::Step;

/// `struct virtio_net_hdr`, which precedes every frame in both directions.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offloads {
    pub(super) flags: u8,
    pub(super) segmentation: u8,
    pub(super) headers_len: u16,
    pub(super) segment_size: u16,
    pub(super) checksum_start: u16,
    pub(super) checksum_offset: u16,
}

impl Offloads {
    pub(super) const LEN: usize = size_of::<Self>();
    pub(super) const FINISH_CHECKSUM: u8 = 1;
    pub(super) const SEGMENT_TCP_IPV4: u8 = 1;
    pub(super) const FRAGMENT_UDP: u8 = 3;
    pub(super) const SEGMENT_TCP_IPV6: u8 = 4;
    pub(super) const SEGMENT_UDP: u8 = 5;
    /// The first segment alone keeps the CWR flag.
    pub(super) const SEGMENT_ECN: u8 = 0x80;
}

/// What the kernel says of a frame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    /// Its length, with its [`Offloads`].
    pub(super) len: usize,
    /// The `TP_STATUS_` flags.
    pub(super) status: u32,
    /// The VLAN tag that the kernel stripped, if `status` says so.
    pub(super) vlan: u16,
    pub(super) system_time: u64,
}

/// `struct sockaddr_ll`.
#[derive(Default)]
#[repr(C)]
struct LinkAddress {
    family: u16,
    ethertype: [u8; 2],
    ifindex: i32,
    hardware: [u8; 12],
}

const _: () = assert!(size_of::<LinkAddress>() == size_of::<libc::sockaddr_ll>());

#[derive(Debug)]
pub(super) struct PacketSocket(HiddenFd);

impl PacketSocket {
    /// A socket that receives nothing until it is bound.
    pub(super) fn new() -> Result<Self, OpenError> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)
            .and_then(HiddenFd::new)
            .map(Self)
            .privileged_step("open a packet socket", "CAP_NET_RAW")?;
        socket.set(libc::PACKET_VNET_HDR, 1).step("turn on offload headers")?;
        Ok(socket)
    }

    pub(super) fn set(&self, name: i32, value: i32) -> Result<(), Errno> {
        option::set(self, libc::SOL_PACKET, name, value)
    }

    /// Sets a buffer's size, past the system's limit if the process may.
    pub(super) fn set_buffer(&self, forced: i32, plain: i32, bytes: i32) -> Result<(), OpenError> {
        option::set(self, libc::SOL_SOCKET, forced, bytes)
            .or_else(|_| option::set(self, libc::SOL_SOCKET, plain, bytes))
            .step("size a socket buffer")
    }

    /// Raises the limit on the frames that wait in the socket, which the kernel doubles.
    pub(super) fn grow_receive_buffer(&self, bytes: i32) -> Result<(), OpenError> {
        option::set(self, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, bytes)
            .privileged_step("size a socket buffer", "CAP_NET_ADMIN")
    }

    /// Identifies its network namespace.
    pub(super) fn namespace(&self) -> Result<[u8; 8], Errno> {
        let mut cookie = [0; 8];
        option::get_bytes(self, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, &mut cookie)
            .map(|_| cookie)
    }

    /// How many frames it has had no room for since the last call.
    pub(super) fn take_drops(&self) -> u64 {
        let mut seen_and_dropped = [0_u32; 2];
        let answer = seen_and_dropped.as_mut_bytes();
        option::get_bytes(self, libc::SOL_PACKET, libc::PACKET_STATISTICS, answer)
            .map_or(0, |_| seen_and_dropped[1].into())
    }

    /// Asks for the control messages that [`read`](Self::read) needs.
    pub(super) fn describe_arrivals(&self) -> Result<(), Errno> {
        option::set(self, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;
        self.set(libc::PACKET_AUXDATA, 1)
    }

    /// Reads the next frame. One that is longer than `buffer` is lost, and gives `EMSGSIZE`.
    pub(super) fn read(&self, buffer: &mut [u8]) -> Result<Arrival, Errno> {
        /// In the order in which the kernel writes them.
        #[repr(C)]
        struct Controls {
            time_header: libc::cmsghdr,
            time: libc::timespec,
            auxiliary_header: libc::cmsghdr,
            auxiliary: libc::tpacket_auxdata,
        }
        let mut vector =
            libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: both are plain C structures, valid when zero.
        let (mut message, mut controls): (libc::msghdr, Controls) = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut vector, 1);
        message.msg_control = (&raw mut controls).cast();
        message.msg_controllen = size_of::<Controls>();
        let arguments = [self.0.as_raw_fd() as usize, &raw mut message as usize, 0];
        // SAFETY: the kernel writes within the buffers named above.
        let len = unsafe { raw::syscall(libc::SYS_recvmsg, arguments) }?;
        if message.msg_flags & libc::MSG_TRUNC != 0 {
            return Err(Errno::MSGSIZE);
        }
        let Controls { time, auxiliary, .. } = controls;
        let system_time = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        Ok(Arrival { len, status: auxiliary.tp_status, vlan: auxiliary.tp_vlan_tci, system_time })
    }

    /// Ties the socket to an interface, and starts receiving `ethertype` unless that is 0.
    pub(super) fn bind(&self, ifindex: u32, ethertype: i32) -> Result<(), OpenError> {
        let address = LinkAddress {
            family: libc::AF_PACKET as u16,
            ethertype: (ethertype as u16).to_be_bytes(),
            ifindex: ifindex as i32,
            ..LinkAddress::default()
        };
        let arguments =
            [self.0.as_raw_fd() as usize, &raw const address as usize, size_of_val(&address)];
        // SAFETY: the kernel only reads the address.
        unsafe { raw::syscall(libc::SYS_bind, arguments) }.map(drop).step("bind a packet socket")
    }

    /// Whether its interface has left the namespace, even if another now has the same index.
    pub(super) fn is_orphaned(&self) -> bool {
        let (mut address, mut len) = (LinkAddress::default(), size_of::<LinkAddress>() as u32);
        let arguments =
            [self.0.as_raw_fd() as usize, &raw mut address as usize, &raw mut len as usize];
        // SAFETY: the kernel writes at most `len` bytes to the address, and `len` itself.
        unsafe { raw::syscall(libc::SYS_getsockname, arguments) }.is_ok() && address.ifindex < 0
    }

    /// Clears the error that a link going down leaves, which would keep the socket polling ready.
    pub(super) fn take_error(&self) -> bool {
        option::get(self, libc::SOL_SOCKET, libc::SO_ERROR) != Ok(0)
    }
}

impl From<HiddenFd> for PacketSocket {
    /// A socket that another process has opened with [`new`](Self::new).
    fn from(fd: HiddenFd) -> Self {
        Self(fd)
    }
}

impl AsFd for PacketSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
