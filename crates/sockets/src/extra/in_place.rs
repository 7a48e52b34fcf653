//! Looking at a socket's next message while it is still on its ring, and dropping it there.

use std::ptr::NonNull;

use shunt_device::Protocol as IpProtocol;
use shunt_ring::{Fate, Ip, Packet, Receiver, UDP_HEADER_LEN};
use shunt_sys::keeping_errno;

use super::{Details, LONGEST_LOAN, SocketView};
use crate::RecvRequest;
use crate::carrier::{Carrier, Protocol, Sink};
use crate::request::Name;
use crate::stack::Reader;

/// What is known of a message that has been lent without being received.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shown {
    pub(super) bytes: NonNull<[u8]>,
    source: Name,
    destination: Ip,
    hardware_time: u64,
}

/// Leaves every frame, and describes one that its socket's reader would get next.
struct Onlooker<'a> {
    owner: u32,
    carrier: &'a mut Carrier,
    interface: u32,
    family: u16,
    shown: Option<Shown>,
}

impl Receiver for Onlooker<'_> {
    const TAKES_ALL: bool = false;

    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        let is_next = owner == self.owner
            && match self.carrier {
                Carrier::Stream(it) => {
                    it.unread() == 0 && it.may_leave_for_reader(packet, self.interface)
                }
                Carrier::Datagram(it) => it.may_leave_for_reader(packet, self.interface),
                Carrier::Kernel | Carrier::Local(_) => false,
            };
        let header_len = match (packet.protocol, packet.transport.get(12)) {
            (IpProtocol::Tcp, Some(offset)) => usize::from(offset >> 4) * 4,
            _ => UDP_HEADER_LEN,
        };
        let (ip, port) = (packet.source(), packet.source_port());
        self.shown = packet.transport.get(header_len..).filter(|_| is_next).map(|payload| Shown {
            bytes: payload.into(),
            source: Name { ip, scope: self.interface, port, family: self.family },
            destination: packet.destination(),
            hardware_time: packet.frame.hardware_time,
        });
        Fate::Leave
    }
}

impl SocketView<'_> {
    /// Lends the next message where it lies, if that is the front of a ring that can share its
    /// buffers. The socket still has the message. `request` gets its sender.
    pub(super) fn peek_in_place(&mut self, mut request: RecvRequest<'_>) -> Option<NonNull<[u8]>> {
        let slot = match &*self.carrier {
            _ if self.cx.network.has_events() => return None,
            Carrier::Stream(connection) => connection.slot(),
            Carrier::Datagram(datagram) if !datagram.is_draining() => datagram.recent_slot(),
            Carrier::Datagram(_) | Carrier::Kernel | Carrier::Local(_) => return None,
        };
        let (ring, transport) = (self.cx.rings.ring(slot)?, self.socket.transport());
        let (owner, interface, family) =
            (self.socket.id().0, ring.link().index, transport.family());
        let mut onlooker =
            Onlooker { owner, carrier: self.carrier, interface, family, shown: None };
        ring.receive(&mut onlooker);
        let (shown, device) = (onlooker.shown?, ring.device());
        let buffer = keeping_errno(|| device.share())?;
        let system_nanos = device.system_nanos(shown.hardware_time).unwrap_or(0);
        let extra = self.socket.extra.get_or_insert_default();
        extra.loans.share(shown.bytes.as_ptr().cast(), buffer);
        extra.shown = (!transport.is_tcp())
            .then_some((shown.destination, Details { system_nanos, ..Details::default() }));
        request.put_source(|| (!transport.is_tcp()).then_some(shown.source));
        Some(shown.bytes)
    }
}

/// A reader that only asks whether its ring is empty.
#[derive(Clone, Copy)]
pub(super) struct Waiter;

impl Sink for Waiter {
    fn room(&mut self) -> Option<usize> {
        Some(0)
    }

    fn take(&mut self, _: &[u8], _: impl FnOnce() -> Option<Name>) -> Fate {
        Fate::Leave
    }
}

impl Reader for Waiter {
    const TAKES_NOTHING: bool = true;

    fn taken(&self) -> usize {
        0
    }

    fn wants_more(&self, _: usize, _: usize, _: impl FnOnce() -> bool) -> bool {
        false
    }
}

/// A reader that takes one message and copies none of it. It holds that message's length.
#[derive(Clone, Copy, Default)]
pub(super) struct Discarder(usize);

impl Sink for Discarder {
    fn room(&mut self) -> Option<usize> {
        Some(LONGEST_LOAN)
    }

    fn take(&mut self, payload: &[u8], _: impl FnOnce() -> Option<Name>) -> Fate {
        self.0 = payload.len();
        Fate::Consume
    }
}

impl Reader for Discarder {
    fn taken(&self) -> usize {
        self.0
    }

    fn wants_more(&self, _: usize, _: usize, _: impl FnOnce() -> bool) -> bool {
        false
    }
}
