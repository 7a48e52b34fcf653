//! Giving a reader a segment's bytes where the card put them.

use shunt_ring::{Offered, Ring};
use shunt_tcp::Segment;

use super::Connection;
use crate::extra::InPlace;
use crate::timer_queue::TimerQueue;
use crate::{RecvRequest, SocketId};

impl Connection {
    /// As [`receive_at_once`](Self::receive_at_once), for one segment whatever follows it.
    pub(crate) fn lend(
        &mut self,
        id: SocketId,
        request: &mut RecvRequest<'_>,
        now: u64,
        ring: &mut Ring,
        timers: &mut TimerQueue,
    ) -> Offered<InPlace> {
        if self.needs_general_input() {
            return Offered::Left;
        }
        let engine = &mut self.engine;
        let offered = ring.lend(id.0, |packet, _| {
            let segment = Segment::parse_plain(packet.transport)?;
            let len = segment.payload().len();
            let satisfies = len != 0 && len >= engine.options().receive_lowat as usize;
            (satisfies && engine.read_through(now, &segment))
                .then(|| &packet.transport[packet.transport.len() - len..])
        });
        if let Offered::Taken(_) = offered {
            self.after_read_through(id, timers);
            request.put_source(|| None);
        }
        offered
    }
}
