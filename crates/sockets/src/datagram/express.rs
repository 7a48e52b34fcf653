//! A plain datagram, in either direction, by the fewest instructions.

use shunt_ring::{Behind, Offered, Recognised, Ring, UDP_HEADER_LEN};
use shunt_sys::Tripwire;

use super::destinations::Fast;
use super::filter::GroupKey;
use super::groups::Sighting;
use super::overlap::fingerprint;
use super::{Datagram, is_group};
use crate::address::Name;
use crate::interest::FAILED;
use crate::rings::RingSlot;
use crate::{RecvRequest, SendRequest, SocketId, Stack};

impl Datagram {
    /// The way for a plain datagram in one piece to where the last one went, and its payload.
    #[inline(always)]
    pub(super) fn recent_way<'a>(
        &mut self,
        request: &SendRequest<'a>,
    ) -> Option<(&mut Fast, &'a [u8])> {
        if self.corked || self.kernel_events & FAILED != 0 {
            return None;
        }
        let fast = self.destinations.recent(request.to.name()?)?;
        let payload = request.plain(fast.longest_payload as u16)?;
        fast.used = true;
        Some((fast, payload))
    }

    /// Sends a datagram by the [recent way](Self::recent_way), or else does nothing.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        request: &SendRequest<'_>,
        ports: &mut [Option<Box<RingSlot>>],
    ) -> Option<usize> {
        let (fast, payload) = self.recent_way(request)?;
        let ring = &mut Stack::port(ports, fast.port)?.ring;
        ring.send_now(&fast.headers.datagram(payload)).then_some(payload.len())
    }

    /// Whether an offered datagram is the socket's, and has no other copy. If so, it must be taken.
    #[inline(always)]
    pub(super) fn accepts_offer(
        &mut self,
        packet: &Recognised<'_>,
        behind: Behind<'_>,
        interface: u32,
    ) -> bool {
        let Some(groups) = &mut self.groups else { return true };
        let (address, source) = (packet.destination(), (packet.source(), packet.source_port()));
        let payload = &packet.transport[UDP_HEADER_LEN..];
        !is_group(address) || {
            let copy = Sighting {
                fingerprint: fingerprint(source, address, payload.len(), payload),
                system_time: 0,
                hardware_time: behind.ticks(),
                port: self.recent_port,
            };
            groups.accept_simply(GroupKey { address, interface }, source, copy)
        }
    }

    /// Gives `request` the next frame of the [recent ring](Self::recent_port), if that is its due.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
        ring: &mut Ring,
        tripwire: &Tripwire,
    ) -> Offered<usize> {
        let Some(room) = request.plain_room().filter(|_| self.awaits_a_ring()) else {
            return Offered::Left;
        };
        let scope = ring.link().index;
        ring.offer(
            id.0,
            #[inline(always)]
            |packet, behind| {
                let payload = &packet.transport[UDP_HEADER_LEN..];
                // The kernel may hold a datagram that came before this one.
                if payload.len() > room || tripwire.tripped() {
                    return None;
                }
                if !self.accepts_offer(&packet, behind, scope) {
                    return None;
                }
                request.put_source(|| {
                    let (ip, port) = (packet.source(), packet.source_port());
                    Some(Name { ip, scope, port, family: self.options.family })
                });
                request.put_details(0, |_| {});
                Some(request.put_piece(payload))
            },
        )
    }
}
