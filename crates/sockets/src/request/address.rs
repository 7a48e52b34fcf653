//! Socket addresses as C programs pass them.

use std::marker::PhantomData;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::BorrowedFd;

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use shunt_ring::Ip;

/// A `sockaddr_in` or `sockaddr_in6`, or with family 0 the absence of one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) ip: Ip,
    pub(crate) scope: u32,
    pub(crate) port: u16,
    pub(crate) family: u16,
}

impl Name {
    pub(crate) fn address(self) -> SocketAddr {
        match self.ip.canonical() {
            std::net::IpAddr::V6(ip) => SocketAddrV6::new(ip, self.port, 0, self.scope).into(),
            ip => (ip, self.port).into(),
        }
    }

    /// The C form, and its length.
    #[inline(always)]
    pub(crate) fn to_c(self) -> ([u8; size_of::<sockaddr_in6>()], usize) {
        let mut bytes = [0; size_of::<sockaddr_in6>()];
        bytes[..2].copy_from_slice(&self.family.to_ne_bytes());
        bytes[2..4].copy_from_slice(&self.port.to_be_bytes());
        if self.family == libc::AF_INET as u16 {
            bytes[4..8].copy_from_slice(&self.ip.v4_octets());
            return (bytes, size_of::<sockaddr_in>());
        }
        bytes[8..24].copy_from_slice(&self.ip.octets());
        if has_link_scope(self.ip.octets().into()) {
            bytes[24..].copy_from_slice(&self.scope.to_ne_bytes());
        }
        (bytes, size_of::<sockaddr_in6>())
    }

    /// Stores the C form at `to`, cut to `room` bytes, and sets `room` to its whole length.
    ///
    /// # Safety
    /// `to` is writable for `room` bytes.
    #[inline(always)]
    pub(crate) unsafe fn write(self, to: *mut u8, room: &mut socklen_t) {
        const IPV4_LEN: usize = size_of::<sockaddr_in>();
        // SAFETY: each copy is within the room.
        unsafe {
            if self.family == libc::AF_INET as u16 && *room as usize >= IPV4_LEN {
                *room = IPV4_LEN as socklen_t;
                return to.cast::<sockaddr_in>().write_unaligned(sockaddr_in {
                    sin_family: self.family,
                    sin_port: self.port.to_be(),
                    sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(self.ip.v4_octets()) },
                    sin_zero: [0; 8],
                });
            }
            let (bytes, len) = self.to_c();
            let room = std::mem::replace(room, len as socklen_t) as usize;
            shunt_sys::copy_short(&bytes[..len.min(room)], to);
        }
    }

    /// `None` for another family, or a length that the kernel might refuse.
    #[inline]
    pub(crate) fn from_c(bytes: &[u8]) -> Option<Self> {
        let head = bytes.first_chunk::<{ size_of::<sockaddr_in>() }>()?;
        let (family, port) =
            (u16::from_ne_bytes([head[0], head[1]]), u16::from_be_bytes([head[2], head[3]]));
        let (ip, scope) = match i32::from(family) {
            libc::AF_INET => (Ip::v4([head[4], head[5], head[6], head[7]]), 0),
            libc::AF_INET6 => {
                let (ip, scope) = bytes.get(8..28)?.split_first_chunk::<16>()?;
                (Ip::v6(*ip), u32::from_ne_bytes(*scope.first_chunk()?))
            }
            _ => return None,
        };
        Some(Self { ip, scope, port, family })
    }
}

/// What counts of an address argument, which is quicker to compare than to parse. The default is
/// that of a call without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Spelling {
    /// Its length, with the [number](Self::with_controls) of the call's control messages.
    len: u64,
    /// The family and the port, and then an IPv4 address or IPv6's flow information.
    head: u64,
    /// An IPv6 address and its scope.
    rest: Option<[u8; 20]>,
}

impl Spelling {
    /// No argument has this length.
    const NO_ADDRESS: u64 = u64::MAX;

    /// The spelling of a call that also has the control messages with this number, or none for 0.
    #[inline(always)]
    pub(crate) fn with_controls(self, number: u16) -> Self {
        Self { len: self.len ^ u64::from(number) << u32::BITS, ..self }
    }
}

impl Default for Spelling {
    fn default() -> Self {
        Self { len: Self::NO_ADDRESS, head: 0, rest: None }
    }
}

/// The address argument of a call, as yet unread.
#[derive(Clone, Copy, Debug)]
pub struct Addressee<'a> {
    address: *const sockaddr,
    len: socklen_t,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> Addressee<'a> {
    pub(crate) const NONE: Self = Self { address: std::ptr::null(), len: 0, memory: PhantomData };

    /// # Safety
    /// `address` is null or readable for `len` bytes while the value lives.
    #[inline(always)]
    pub unsafe fn new(address: *const sockaddr, len: socklen_t) -> Self {
        Self { address, len, memory: PhantomData }
    }

    /// A message's, which has none if its length is 0.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub(crate) unsafe fn of_message(header: &libc::msghdr) -> Self {
        match header.msg_namelen {
            0 => Self::NONE,
            // SAFETY: this function's contract.
            len => unsafe { Self::new(header.msg_name.cast(), len) },
        }
    }

    #[inline(always)]
    pub(crate) fn is_absent(self) -> bool {
        self.address.is_null()
    }

    /// Whether the kernel would refuse it without looking at it.
    #[inline(always)]
    pub(crate) fn is_invalid(self) -> bool {
        !self.address.is_null()
            && !(1..=size_of::<sockaddr_storage>()).contains(&(self.len as usize))
    }

    #[inline(always)]
    fn bytes(self) -> &'a [u8] {
        if self.address.is_null() || self.is_invalid() {
            return &[];
        }
        // SAFETY: the constructor's caller vouched for the range.
        unsafe { std::slice::from_raw_parts(self.address.cast(), self.len as usize) }
    }

    /// The address, if it is an Internet one.
    pub fn read(self) -> Option<SocketAddr> {
        Name::from_c(self.bytes()).map(Name::address)
    }

    /// The default name if there is no address; `None` if it is not one that Shunt understands.
    #[inline(always)]
    pub(crate) fn name(self) -> Option<Name> {
        if self.address.is_null() { Some(Name::default()) } else { Name::from_c(self.bytes()) }
    }

    /// Its bytes, for [`is`](Self::is), unless it is too short or too long to be an address.
    #[inline]
    pub(crate) fn spelling(self) -> Option<Spelling> {
        if self.address.is_null() {
            return Some(Spelling::default());
        }
        let (head, rest) = self.bytes().split_first_chunk()?;
        let is_ipv6 = head[..2] == (libc::AF_INET6 as u16).to_ne_bytes();
        let rest = if is_ipv6 { Some(*rest.first_chunk()?) } else { None };
        Some(Spelling { len: self.len.into(), head: u64::from_ne_bytes(*head), rest })
    }

    /// Whether it is the same argument as an earlier one, and comes with the same `controls`.
    #[inline(always)]
    pub(crate) fn is(self, earlier: &Spelling, controls: u16) -> bool {
        let len = earlier.with_controls(controls).len;
        if self.address.is_null() {
            return len == Spelling::NO_ADDRESS;
        }
        // SAFETY: it is as long as the earlier address, which had these parts.
        u64::from(self.len) == len
            && unsafe {
                let head = self.address.cast::<[u8; 8]>();
                u64::from_ne_bytes(*head) == earlier.head
                    && earlier
                        .rest
                        .as_ref()
                        .is_none_or(|rest| *head.add(1).cast::<[u8; 20]>() == *rest)
            }
    }

    pub(crate) fn as_raw(self) -> (*const u8, usize) {
        let bytes = self.bytes();
        (if bytes.is_empty() { std::ptr::null() } else { bytes.as_ptr() }, bytes.len())
    }
}

/// A socket's own address, unmapped.
pub(crate) fn local_of(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    rustix::net::getsockname(fd).ok()?.try_into().ok().map(unmapped)
}

/// A socket's peer, unmapped.
pub(crate) fn peer_of(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    rustix::net::getpeername(fd).ok()??.try_into().ok().map(unmapped)
}

pub(crate) fn unmapped(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => (ip, address.port()).into(),
        _ => address,
    }
}

/// The interface that a link-local address names.
pub(crate) fn scope_of(address: SocketAddr) -> Option<u32> {
    let SocketAddr::V6(address) = address else { return None };
    Some(address.scope_id()).filter(|&scope| has_link_scope(*address.ip()) && scope != 0)
}

#[inline]
fn has_link_scope(ip: Ipv6Addr) -> bool {
    ip.is_unicast_link_local() || ip.segments()[0] & 0xff0f == 0xff02
}
