//! Taking a connection's consecutive segments from a ring as one.

use shunt_handover::Stream;
use shunt_ring::{Fate, Packet, Polled, Receiver, Ring};
use shunt_tcp::{Run, Seq};

use super::store;
use crate::RecvRequest;

/// Takes the frames that continue a run, and leaves the first that does not.
pub(super) struct Merger<'a, 'call> {
    pub(super) owner: u32,
    pub(super) run: Run,
    /// Without a call to take them, the bytes go to the stream's ring, which is read from `read` on.
    pub(super) request: Option<&'a mut RecvRequest<'call>>,
    pub(super) stream: &'a mut Stream,
    pub(super) read: Seq,
}

impl Merger<'_, '_> {
    /// Extends the run to `most` segments at the most.
    #[inline(always)]
    pub(super) fn take_from(mut self, ring: &mut Ring, most: usize) -> Run {
        while self.run.segments() < most && ring.receive(&mut self) == Polled::Taken {}
        self.run
    }
}

impl Receiver for Merger<'_, '_> {
    const TAKES_ALL: bool = false;

    #[inline(always)]
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        let is_ours = owner == self.owner && !packet.is_congested();
        let Some(payload) = self.run.payload_of(packet.transport).filter(|_| is_ours) else {
            return Fate::Leave;
        };
        if let Some(request) = &mut self.request {
            request.put(payload);
        } else if !store(self.stream, self.read, self.run.end(), payload) {
            return Fate::Leave;
        }
        self.run.extend(payload.len());
        Fate::Consume
    }
}
