//! Filling receive queues.

use shunt_sys::realtime_nanos;

use crate::card::Core;
use crate::cq::{Completion, opcode};
use crate::error::syndrome;
use crate::packet::Packet;
use crate::qp::Qp;
use crate::wqe::{self, SEGMENT, TERMINATOR_KEY};
use crate::{Access, Card, QpKind, QpState, Violation};

/// The most frames that one step takes from the port.
const BURST: usize = 32;
/// What a CQE says of a frame that is not IP: only that its Ethernet checksum is right.
const NOT_IP: [u8; 2] = [1, 0];

impl Card {
    /// Takes frames from the port, and says whether it stopped only because it had taken many.
    #[inline]
    pub(crate) fn receive(&mut self) -> bool {
        let Self { core, qps, steering, port, destinations, scratch, .. } = self;
        for _ in 0..BURST {
            let Some(arrival) = port.peek() else { return false };
            let (mut frame, mut trusted) = (arrival.bytes, arrival.trusted);
            let packet = Packet::parse(frame);
            steering.route(frame, packet.and_then(|packet| packet.flow(frame)), destinations);
            if core.faults.fatal || !core.link_up {
                destinations.clear();
            } else if core.faults.drop_received != 0 && !destinations.is_empty() {
                core.faults.drop_received -= 1;
                destinations.clear();
            }
            let gets_it = |qp: &Qp| {
                let live = qp.kind == QpKind::RawPacket
                    && !matches!(qp.state, QpState::Reset | QpState::Error);
                destinations.iter().find(|to| live && to.qp == qp.number).map(|to| to.tag)
            };
            if arrival.can_wait
                && qps.iter().any(|qp| gets_it(qp).is_some() && qp.receives_posted() == 0)
            {
                return false;
            }
            if core.faults.corrupt_received && !destinations.is_empty() {
                core.faults.corrupt_received = false;
                let last = packet.map_or(frame.len(), |packet| packet.end).saturating_sub(1);
                scratch.message.clear();
                scratch.message.extend_from_slice(frame);
                scratch.message.iter_mut().skip(last).take(1).for_each(|byte| *byte ^= 0xff);
                (frame, trusted) = (&scratch.message, false);
            }
            let completion = Completion {
                opcode: opcode::RECEIVED,
                packet_flags: packet
                    .map_or(NOT_IP, |packet| packet.completion_flags(frame, trusted)),
                timestamp: core.timestamp(arrival.system_time),
                ..Completion::default()
            };
            for qp in qps.iter_mut() {
                if let Some(tag) = gets_it(qp) {
                    core.deliver(qp, frame, Completion { origin: tag, ..completion });
                }
            }
            port.consume();
        }
        true
    }
}

impl Core {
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
    #[inline]
    pub(crate) fn deliver(&mut self, qp: &mut Qp, message: &[u8], completion: Completion) {
        if qp.receives_posted() == 0 {
            self.counters.out_of_buffer += 1;
        } else if self.scatter(qp, 0, message).is_ok() {
            self.counters.frames_received += 1;
            self.finish_receive(qp, Completion { byte_count: message.len() as u32, ..completion });
        }
    }

    /// Writes `bytes` at `offset` into the buffers of the QP's next WQE. If that fails, so does the
    /// WQE, and this is its syndrome.
    #[inline]
    pub(crate) fn scatter(&mut self, qp: &mut Qp, offset: usize, bytes: &[u8]) -> Result<(), u8> {
        let syndrome = match self.faults.receive_error.take() {
            Some(syndrome) => syndrome,
            None => {
                let Err(violation) = self.write_buffers(qp, offset, bytes) else { return Ok(()) };
                self.blame(violation);
                violation.syndrome()
            }
        };
        qp.enter(QpState::Error);
        self.fail_receive(qp, syndrome);
        self.flush_receives(qp);
        Err(syndrome)
    }

    #[inline]
    fn write_buffers(&self, qp: &Qp, mut skip: usize, mut bytes: &[u8]) -> Result<(), Violation> {
        if qp.receives_posted() > qp.receive_wqes {
            return Err(Violation::QueueOverrun);
        }
        let start = usize::from(qp.received) * qp.receive_stride;
        for at in (start..start + qp.receive_stride).step_by(SEGMENT) {
            let mut segment = [0; SEGMENT];
            qp.receive_ring.read(at, &mut segment);
            let target = wqe::pointer(&segment);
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

    #[inline]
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
    fn fail_receive(&mut self, qp: &mut Qp, syndrome: u8) {
        let (opcode, origin) = (opcode::RECEIVE_ERROR, qp.number);
        self.finish_receive(qp, Completion { opcode, origin, syndrome, ..Completion::default() });
    }
}
