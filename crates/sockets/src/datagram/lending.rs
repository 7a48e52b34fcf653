//! Giving a reader a datagram where the card put it.

use shunt_ring::{Offered, Ring, UDP_HEADER_LEN};
use shunt_sys::Tripwire;

use super::Datagram;
use crate::address::Name;
use crate::extra::InPlace;
use crate::{RecvRequest, SocketId};

impl Datagram {
    /// As [`receive_at_once`](Self::receive_at_once), but `request` gets only the sender.
    pub(crate) fn lend(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
        ring: &mut Ring,
        tripwire: &Tripwire,
    ) -> Offered<InPlace> {
        if !self.awaits_a_ring() {
            return Offered::Left;
        }
        let scope = ring.link().index;
        ring.lend(id.0, |packet, behind| {
            let payload = &packet.transport[UDP_HEADER_LEN..];
            let is_its_due = !tripwire.tripped() && self.accepts_offer(&packet, behind, scope);
            is_its_due.then_some(payload).inspect(|_| {
                let (ip, port) = (packet.source(), packet.source_port());
                request.put_source(|| Some(Name { ip, scope, port, family: self.options.family }));
            })
        })
    }
}
