//! The control messages that a received datagram gets.

use std::os::fd::BorrowedFd;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use shunt_ring::{Ip, Packet};
use shunt_sys::option;

use super::queue::Arrival;
use crate::request::{Controls, Name};

/// Each option that asks for a control message. Its place here is its bit in [`Wanted`].
const OPTIONS: [(i32, i32); 12] = [
    (SOL_SOCKET, libc::SO_TIMESTAMP),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS),
    (SOL_IPV6, libc::IPV6_RECVPKTINFO),
    (SOL_IP, libc::IP_PKTINFO),
    (SOL_IP, libc::IP_RECVTTL),
    (SOL_IP, libc::IP_RECVTOS),
    (SOL_IP, libc::IP_RECVORIGDSTADDR),
    (SOL_IPV6, libc::IPV6_RECVHOPLIMIT),
    (SOL_IPV6, libc::IPV6_RECVTCLASS),
    (SOL_IPV6, libc::IPV6_RECVORIGDSTADDR),
    (SOL_UDP, libc::UDP_GRO),
    (SOL_SOCKET, libc::SO_RXQ_OVFL),
];
/// Two more bits, for `SO_TIMESTAMPING`.
const SOFTWARE_STAMP: u32 = 1 << OPTIONS.len();
const HARDWARE_STAMP: u32 = SOFTWARE_STAMP << 1;
/// And one for `SIOCGSTAMP`, which needs each datagram's time but no message.
const LAST_STAMP: u32 = HARDWARE_STAMP << 1;

/// The control messages that a socket has asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wanted(u32);

/// What the control messages say that an [`Arrival`] does not.
#[derive(Default)]
pub(super) struct Context {
    pub(super) interface: u32,
    /// The address that a reply would come from.
    pub(super) reply_from: Ip,
    pub(super) local_port: u16,
    pub(super) system_nanos: u64,
    pub(super) hardware_nanos: Option<u64>,
    /// How many datagrams the socket had dropped when this one came.
    pub(super) drops: u32,
}

impl Wanted {
    pub(crate) fn read(fd: BorrowedFd<'_>, ipv6: bool) -> Self {
        Self::read_some(fd, |(level, _)| ipv6 || level != SOL_IPV6)
    }

    /// The timestamps alone, which are all that a connection's bytes come with.
    pub(crate) fn read_stamps(fd: BorrowedFd<'_>) -> Self {
        Self::read_some(fd, |option| OPTIONS[..2].contains(&option))
    }

    fn read_some(fd: BorrowedFd<'_>, applies: impl Fn((i32, i32)) -> bool) -> Self {
        let get = |level, name| option::get(fd, level, name).unwrap_or(0) as u32;
        let is_on = |(level, name)| applies((level, name)) && get(level, name) != 0;
        let stamping = get(SOL_SOCKET, libc::SO_TIMESTAMPING);
        let stamps = [libc::SOF_TIMESTAMPING_SOFTWARE, libc::SOF_TIMESTAMPING_RAW_HARDWARE];
        let bits = OPTIONS.map(is_on).into_iter().chain(stamps.map(|flag| stamping & flag != 0));
        Self(bits.enumerate().map(|(bit, is_on)| u32::from(is_on) << bit).sum())
    }

    pub(super) fn with_last_stamp(self, is_asked_for: bool) -> Self {
        // The kernel keeps that time only for a datagram that it has not reported it with.
        Self(self.0 | if is_asked_for && !self.system_stamp() { LAST_STAMP } else { 0 })
    }

    pub(crate) fn without_software_stamp(self) -> Self {
        Self(self.0 & !SOFTWARE_STAMP)
    }

    pub(super) fn last_stamp(self) -> bool {
        self.0 & LAST_STAMP != 0
    }

    pub(super) fn drops(self) -> bool {
        self.has(SOL_SOCKET, libc::SO_RXQ_OVFL)
    }

    #[inline(always)]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether a packet's headers say all that its messages do, unless it is for a group.
    #[inline(always)]
    pub(super) fn is_in_headers(self) -> bool {
        !(self.system_stamp() || self.hardware_stamp() || self.last_stamp() || self.drops())
    }

    /// Whether a message holds the system's time: the first two options, or a software stamp.
    pub(crate) fn system_stamp(self) -> bool {
        self.0 & (0b11 | SOFTWARE_STAMP) != 0
    }

    pub(crate) fn hardware_stamp(self) -> bool {
        self.0 & HARDWARE_STAMP != 0
    }

    /// Whether a message would show that a datagram to `destination` was sent round again.
    pub(super) fn shows_replay(self, destination: Ip) -> bool {
        let is_for_group = destination.canonical().is_multicast();
        self.system_stamp()
            || self.hardware_stamp()
            || self.last_stamp()
            || is_for_group && !self.is_empty()
    }

    /// Whether a message holds the address that would answer an IPv4 datagram.
    pub(super) fn reply_address(self) -> bool {
        self.has(SOL_IP, libc::IP_PKTINFO)
    }

    /// Whether datagrams that arrive merged are read that way.
    pub(super) fn merging(self) -> bool {
        self.has(SOL_UDP, libc::UDP_GRO)
    }

    #[inline(always)]
    fn has(self, level: i32, name: i32) -> bool {
        let bit = OPTIONS.iter().position(|option| *option == (level, name));
        bit.is_some_and(|bit| self.0 >> bit & 1 != 0)
    }

    /// Adds the messages, in the kernel's order.
    #[inline(always)]
    pub(super) fn fill(self, controls: &mut Controls<'_>, arrival: &Arrival, context: &Context) {
        self.fill_stamps(controls, context.system_nanos, context.hardware_nanos);
        if self.drops() && context.drops != 0 {
            controls.put(SOL_SOCKET, libc::SO_RXQ_OVFL, context.drops);
        }
        self.fill_headers(
            controls,
            #[inline(always)]
            || *arrival,
            context,
        );
    }

    /// Adds the messages about a packet's headers.
    #[inline(always)]
    pub(crate) fn fill_for_packet(
        self,
        controls: &mut Controls<'_>,
        packet: &Packet<'_>,
        (interface, reply_from): (u32, Ip),
    ) {
        let local_port = packet.destination_port();
        let context = Context { interface, reply_from, local_port, ..Context::default() };
        self.fill_headers(
            controls,
            #[inline(always)]
            || Arrival {
                destination: packet.destination(),
                hop_limit: packet.hop_limit(),
                traffic_class: packet.traffic_class(),
                ..Arrival::default()
            },
            &context,
        );
    }

    /// Each message asks for the `arrival` anew, so a packet's fields are read only if they are wanted.
    #[inline(always)]
    fn fill_headers(
        self,
        controls: &mut Controls<'_>,
        arrival: impl Fn() -> Arrival,
        context: &Context,
    ) {
        let (ip, interface) = (arrival().destination, context.interface);
        if self.merging() && arrival().segment_size != 0 {
            controls.put(SOL_UDP, libc::UDP_GRO, i32::from(arrival().segment_size));
        }
        if self.has(SOL_IPV6, libc::IPV6_RECVPKTINFO) {
            let [a, b, c, d]: [u32; 4] = zerocopy::transmute!(ip);
            controls.put(SOL_IPV6, libc::IPV6_PKTINFO, [a, b, c, d, interface]);
        }
        let destination = Name { ip, scope: interface, port: context.local_port, family: 0 };
        if ip.is_v4() {
            if self.has(SOL_IP, libc::IP_PKTINFO) {
                let info =
                    [interface.to_ne_bytes(), context.reply_from.v4_octets(), ip.v4_octets()];
                controls.put(SOL_IP, libc::IP_PKTINFO, info);
            }
            if self.has(SOL_IP, libc::IP_RECVTTL) {
                controls.put(SOL_IP, libc::IP_TTL, i32::from(arrival().hop_limit));
            }
            if self.has(SOL_IP, libc::IP_RECVTOS) {
                controls.put(SOL_IP, libc::IP_TOS, arrival().traffic_class);
            }
            if self.has(SOL_IP, libc::IP_RECVORIGDSTADDR) {
                let (name, _) = Name { family: libc::AF_INET as u16, ..destination }.to_c();
                let name: [u8; size_of::<libc::sockaddr_in>()] = std::array::from_fn(|at| name[at]);
                controls.put(SOL_IP, libc::IP_ORIGDSTADDR, name);
            }
            return;
        }
        if self.has(SOL_IPV6, libc::IPV6_RECVHOPLIMIT) {
            controls.put(SOL_IPV6, libc::IPV6_HOPLIMIT, i32::from(arrival().hop_limit));
        }
        if self.has(SOL_IPV6, libc::IPV6_RECVTCLASS) {
            controls.put(SOL_IPV6, libc::IPV6_TCLASS, i32::from(arrival().traffic_class));
        }
        if self.has(SOL_IPV6, libc::IPV6_RECVORIGDSTADDR) {
            let (name, _) = Name { family: libc::AF_INET6 as u16, ..destination }.to_c();
            controls.put(SOL_IPV6, libc::IPV6_ORIGDSTADDR, name);
        }
    }

    /// Adds the timestamps, which are in nanoseconds.
    #[inline(always)]
    pub(crate) fn fill_stamps(
        self,
        controls: &mut Controls<'_>,
        system: u64,
        hardware: Option<u64>,
    ) {
        let time = |nanos: u64, unit: u64| [nanos / 1_000_000_000, nanos % 1_000_000_000 / unit];
        if self.has(SOL_SOCKET, libc::SO_TIMESTAMPNS) {
            controls.put(SOL_SOCKET, libc::SCM_TIMESTAMPNS, time(system, 1));
        } else if self.has(SOL_SOCKET, libc::SO_TIMESTAMP) {
            controls.put(SOL_SOCKET, libc::SCM_TIMESTAMP, time(system, 1000));
        }
        if self.0 & (SOFTWARE_STAMP | HARDWARE_STAMP) == 0 {
            return;
        }
        let software = if self.0 & SOFTWARE_STAMP != 0 { system } else { 0 };
        let hardware = hardware.filter(|_| self.hardware_stamp()).unwrap_or(0);
        if software | hardware != 0 {
            let stamps = [time(software, 1), [0; 2], time(hardware, 1)];
            controls.put(SOL_SOCKET, libc::SCM_TIMESTAMPING, stamps);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, UdpSocket};
    use std::os::fd::AsFd;
    use std::time::Duration;

    use super::*;
    use crate::RecvRequest;
    use crate::carrier::datagram::queue::tests::arrival;

    /// The control bytes and the flags that `receive` leaves, given `room` bytes.
    fn controls(room: usize, receive: impl FnOnce(&mut RecvRequest<'_>)) -> (Vec<u8>, i32) {
        let mut buffer = vec![0; room];
        // SAFETY: all zeros is a valid header, and it then points only at `buffer`.
        let header = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_control, header.msg_controllen) = (buffer.as_mut_ptr().cast(), room);
            receive(&mut RecvRequest::from_message(&raw mut header, 0));
            header
        };
        (buffer[..header.msg_controllen].to_vec(), header.msg_flags)
    }

    #[test]
    fn messages_are_the_kernels_byte_for_byte_in_any_room() {
        for (bound, to) in [("0.0.0.0:0", "127.0.0.1"), ("[::]:0", "127.0.0.1"), ("[::]:0", "::1")]
        {
            let (socket, to) = (UdpSocket::bind(bound).unwrap(), to.parse::<IpAddr>().unwrap());
            let (fd, local) = (socket.as_fd(), socket.local_addr().unwrap());
            socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            for &(level, name) in OPTIONS
                .iter()
                .filter(|(level, _)| *level == SOL_IP || *level == SOL_IPV6 && local.is_ipv6())
            {
                option::set(fd, level, name, 1).unwrap();
            }
            let sender = UdpSocket::bind((to, 0)).unwrap();
            let (level, hops, class) = match to {
                IpAddr::V4(_) => (SOL_IP, libc::IP_TTL, libc::IP_TOS),
                IpAddr::V6(_) => (SOL_IPV6, libc::IPV6_UNICAST_HOPS, libc::IPV6_TCLASS),
            };
            let arrival = Arrival { destination: to.into(), ..arrival(1, 0) };
            option::set(sender.as_fd(), level, hops, arrival.hop_limit.into()).unwrap();
            option::set(sender.as_fd(), level, class, arrival.traffic_class.into()).unwrap();
            let context = Context {
                interface: 1,
                reply_from: to.into(),
                local_port: local.port(),
                ..Context::default()
            };
            let wanted = Wanted::read(fd, local.is_ipv6());

            for room in 0..200 {
                sender.send_to(&[], (to, local.port())).unwrap();
                socket.peek(&mut []).unwrap();
                let kernels =
                    controls(room, |request| _ = request.receive_from_kernel(fd).unwrap());
                let own = controls(room, |request| {
                    request.put_details(0, |controls| wanted.fill(controls, &arrival, &context))
                });
                assert_eq!(own, kernels, "to {to} on {bound}, with {room} bytes");
            }
        }
    }
}
