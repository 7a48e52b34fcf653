//! Filling receive queues.

use shunt_sys::realtime_nanos;

use crate::card::Core;
use crate::cq::{Completion, opcode};
use crate::error::syndrome;
use crate::packet::Packet;
use crate::qp::Qp;
use crate::steering::{Destination, Steering};
use crate::wqe::{self, SEGMENT, TERMINATOR_KEY};
use crate::{Access, Arrival, Halves, QpKind, QpState, Violation};

/// What a CQE says of a frame that is not IP: only that its Ethernet checksum is right.
const NOT_IP: [u8; 2] = [1, 0];

impl Core {
    /// Delivers a frame from the cable without parsing it, if its flow's QP is cached and has a
    /// receive WQE, and no fault is pending.
    #[inline(always)]
    pub(crate) fn take_by_digest(
        &mut self,
        qps: &mut [Qp],
        steering: &Steering,
        arrival: &Arrival<'_>,
    ) -> Option<()> {
        let digest = arrival.digest.filter(|_| self.link_up && !self.faults.affect_arrivals())?;
        let to = steering.recall(digest.fingerprint)?;
        let qp =
            qps.iter_mut().find(|qp| qp.is_named_by(&to) && qp.has_room(arrival.bytes.len()))?;
        let completion = self.frame_completion(arrival, digest.packet_flags);
        self.deliver(qp, arrival.bytes, Completion { origin: to.tag, ..completion });
        Some(())
    }

    /// Delivers or drops a frame. False leaves it waiting for a receive WQE.
    #[inline(never)]
    pub(crate) fn take(
        &mut self,
        qps: &mut [Qp],
        steering: &mut Steering,
        arrival: &Arrival<'_>,
        destinations: &mut Vec<Destination>,
        spare: &mut Vec<u8>,
    ) -> bool {
        let mut frame = arrival.bytes;
        let packet = Packet::parse(frame);
        let mut flow = packet.and_then(|packet| packet.flow(frame));
        if self.config.first_fragments {
            flow = flow.or_else(|| packet?.first_fragment_flow(frame));
        }
        steering.route(frame, flow, packet.and_then(|packet| packet.group(frame)), destinations);
        if let Some(digest) = arrival.digest {
            steering.remember(digest.fingerprint, destinations);
        }
        if self.faults.fatal || !self.link_up || destinations.is_empty() {
            return true;
        }
        if self.faults.loses_received() {
            return true;
        }
        let tag = |qp: &Qp| destinations.iter().find(|to| qp.is_named_by(to)).map(|to| to.tag);
        // A driver on another thread expects nothing more once it has removed a rule.
        let unwanted = self.config.concurrent && destinations.iter().all(|to| to.retired);
        if arrival.can_wait
            && !unwanted
            && qps.iter().any(|qp| tag(qp).is_some() && !qp.has_room(frame.len()))
        {
            return false;
        }
        let corrupt = std::mem::take(&mut self.faults.corrupt_received);
        if corrupt {
            let last = packet.map_or(frame.len(), |packet| packet.end).saturating_sub(1);
            frame.clone_into(spare);
            spare.iter_mut().skip(last).take(1).for_each(|byte| *byte ^= 0xff);
            frame = spare;
        }
        let flags = match (arrival.digest, packet) {
            (Some(digest), _) if !corrupt => digest.packet_flags,
            (_, Some(packet)) => packet.completion_flags(frame, arrival.trusted && !corrupt),
            (_, None) => NOT_IP,
        };
        let completion = self.frame_completion(arrival, flags);
        for qp in qps {
            if let Some(origin) = tag(qp) {
                self.deliver(qp, frame, Completion { origin, ..completion });
            }
        }
        true
    }

    #[inline]
    fn frame_completion(
        &self,
        arrival: &Arrival<'_>,
        packet_flags: [u8; 2],
    ) -> Completion<'static> {
        let timestamp = self.timestamp(arrival.system_time);
        Completion { opcode: opcode::RECEIVED, packet_flags, timestamp, ..Completion::default() }
    }

    /// The card's clock at `system_time`, or now if that is 0.
    #[inline]
    pub(crate) fn timestamp(&self, system_time: u64) -> u64 {
        match system_time {
            _ if !self.config.timestamps => 0,
            0 => realtime_nanos().wrapping_sub(self.epoch),
            time => time.wrapping_sub(self.epoch),
        }
    }

    /// Receives a whole message into the QP's next WQE, or drops it if there is none.
    #[inline(always)]
    pub(crate) fn deliver(&mut self, qp: &mut Qp, message: &[u8], completion: Completion) {
        if qp.strides.is_some() {
            self.deliver_in_strides(qp, message, completion);
        } else if qp.receives_posted() == 0 {
            self.counters.out_of_buffer += 1;
        } else if self.scatter(qp, 0, message).is_ok() {
            self.counters.frames_received += 1;
            self.finish_receive(qp, Completion { byte_count: message.len() as u32, ..completion });
        }
    }

    /// Writes `bytes` at `offset` into the buffers of the QP's next WQE. If that fails, so does the
    /// WQE, and this is its syndrome.
    #[inline(always)]
    pub(crate) fn scatter(&mut self, qp: &mut Qp, offset: usize, bytes: &[u8]) -> Result<(), u8> {
        let syndrome = match self.faults.receive_error.take() {
            Some(syndrome) => syndrome,
            None => {
                let Err(violation) = self.write_buffers(qp, offset, bytes) else { return Ok(()) };
                // Frames above the MTU do reach a queue, as from another function of the card.
                if (violation, qp.kind) != (Violation::Length, QpKind::RawPacket) {
                    self.record_violation(violation);
                }
                violation.syndrome()
            }
        };
        self.fail_receive(qp, syndrome);
        if syndrome::stops_receiving(syndrome) || qp.kind != QpKind::RawPacket {
            qp.fail(Halves::RECEIVE);
            self.flush_receives(qp);
        }
        Err(syndrome)
    }

    #[inline(always)]
    fn write_buffers(&self, qp: &Qp, mut skip: usize, mut bytes: &[u8]) -> Result<(), Violation> {
        if qp.receives_posted() > qp.receive_wqes {
            return Err(Violation::QueueOverrun);
        }
        let start = usize::from(qp.received) * qp.receive_stride;
        for at in (start..start + qp.receive_stride).step_by(SEGMENT) {
            let target = wqe::pointer(&qp.receive_ring.load::<SEGMENT>(at));
            if target.key == TERMINATOR_KEY {
                break;
            }
            // The whole list is checked, so a missing terminator shows even with a short message.
            let target = target.after(&mut skip);
            bytes =
                &bytes[self.regions.write((qp.domain, Access::LOCAL_WRITE), target, bytes)?..];
        }
        if bytes.is_empty() { Ok(()) } else { Err(Violation::Length) }
    }

    #[inline(always)]
    pub(crate) fn finish_receive(&mut self, qp: &mut Qp, completion: Completion) {
        let counter = qp.received;
        qp.received = counter.wrapping_add(1);
        self.complete(qp, qp.receive_cq, Completion { counter, ..completion });
    }

    /// Completes as flushed whatever a QP in the error state has posted.
    #[cold]
    pub(crate) fn flush_receives(&mut self, qp: &mut Qp) {
        for _ in 0..qp.receives_posted() {
            self.fail_receive(qp, syndrome::FLUSHED);
        }
    }

    #[cold]
    pub(crate) fn fail_receive(&mut self, qp: &mut Qp, syndrome: u8) {
        let (opcode, origin) = (opcode::RECEIVE_ERROR, qp.number);
        self.finish_receive(qp, Completion { opcode, origin, syndrome, ..Completion::default() });
    }
}

impl Qp {
    /// Whether a rule's frames reach this QP. A raw QP's receive queue is live from INIT.
    #[inline]
    fn is_named_by(&self, destination: &Destination) -> bool {
        destination.qp == self.number
            && self.kind == QpKind::RawPacket
            && self.state != QpState::Reset
            && !self.failed.receive
    }
}
