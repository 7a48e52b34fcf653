//! Executing a send queue.

use crate::card::Core;
use crate::config::{FRAME_OVERHEAD, LARGEST_MTU};
use crate::cq::{self, Completion};
use crate::error::{Stop, syndrome};
use crate::qp::Qp;
use crate::wire::Wire;
use crate::wqe::{BLOCK, Control, Ethernet, MOST_SEGMENTS, Piece, SEGMENT, Wqe, opcode};
use crate::{Access, Card, Halves, QpKind, QpState, Violation};

const LARGEST_WQE: usize = MOST_SEGMENTS * SEGMENT;

/// Scratch buffers for executing WQEs, allocated once.
pub(crate) struct Scratch {
    wqe: [u8; LARGEST_WQE],
    pub(crate) message: Vec<u8>,
    segment: Vec<u8>,
}

impl Scratch {
    pub(crate) fn new(lso_limit: usize) -> Self {
        Self {
            wqe: [0; LARGEST_WQE],
            message: Vec::with_capacity(lso_limit.max(LARGEST_MTU) + LARGEST_WQE),
            segment: Vec::with_capacity(LARGEST_MTU + FRAME_OVERHEAD),
        }
    }
}

/// A WQE that succeeded.
#[derive(Clone, Copy, Debug)]
struct Done {
    signalled: bool,
    byte_count: u32,
}

/// A failed WQE gets a completion, whether or not it asked for one.
const REPORTED: Done = Done { signalled: true, byte_count: 0 };

impl Card {
    /// Executes up to `budget` of a QP's rung WQEs, and says how many it did.
    pub(crate) fn run_send_queue(&mut self, index: usize, budget: usize) -> usize {
        let mut done = 0;
        while done < budget && self.qps[index].executed != self.qps[index].rung {
            let qp = &self.qps[index];
            let control = Control::decode(qp.send_ring.load64(usize::from(qp.executed) * BLOCK));
            let outcome = self.execute_wqe(index, control).and_then(|done| {
                self.qps[index].check_register()?;
                Ok(done)
            });
            let (Done { signalled, byte_count }, syndrome) = match outcome {
                Ok(done) => (done, 0),
                Err(Stop::Wait) => break,
                Err(Stop::Failed(syndrome)) => (REPORTED, syndrome),
                Err(Stop::Refused(violation)) => {
                    self.core.record_violation(violation);
                    (REPORTED, violation.syndrome())
                }
            };
            let qp = &mut self.qps[index];
            let counter = qp.executed;
            qp.executed = counter.wrapping_add(control.blocks().min(qp.rung.wrapping_sub(counter)));
            qp.parts_sent = 0;
            if syndrome != 0 {
                qp.fail(Halves::SEND);
            }
            if signalled {
                let completion = Completion {
                    opcode: if syndrome == 0 { cq::opcode::SENT } else { cq::opcode::SEND_ERROR },
                    counter,
                    origin: u32::from(control.opcode) << 24 | qp.number,
                    syndrome,
                    byte_count,
                    timestamp: if syndrome == 0 { self.core.timestamp(0) } else { 0 },
                    ..Completion::default()
                };
                self.core.complete(qp, qp.send_cq, completion);
            }
            done += 1;
        }
        let qp = &mut self.qps[index];
        if let Some(pacer) = qp.pacer.as_mut().filter(|_| qp.executed == qp.rung) {
            pacer.rest();
        }
        self.core.counters.wqes += done as u64;
        done
    }

    #[inline]
    fn execute_wqe(&mut self, index: usize, control: Control) -> Result<Done, Stop> {
        let qp = &mut self.qps[index];
        check(qp, control)?;
        if let Some(syndrome) = self.core.faults.send_error.take() {
            return Err(Stop::Failed(syndrome));
        }
        if qp.kind != QpKind::RawPacket {
            return self.execute_on_fabric(index, control);
        }
        let Scratch { wqe, message, segment } = &mut self.scratch;
        let spare = &mut wqe[..control.segments * SEGMENT];
        let wqe = Wqe::decode(qp.send_ring.view(usize::from(qp.executed) * BLOCK, spare))?;
        let mut wire = Wire { core: &mut self.core, port: &mut *self.port, qp };
        match wqe.opcode {
            opcode::NOP => {}
            opcode::SEND => wire.send(Ethernet::decode(wqe.body)?, message)?,
            opcode::LSO => wire.send_segments(Ethernet::decode(wqe.body)?, message, segment)?,
            opcode::MULTI_PACKET => wire.send_each(Ethernet::decode(wqe.body)?, message)?,
            _ => return Err(Violation::Opcode.into()),
        }
        Ok(Done { signalled: wqe.signalled, byte_count: 0 })
    }

    #[inline(never)]
    fn execute_on_fabric(&mut self, index: usize, control: Control) -> Result<Done, Stop> {
        let qp = &self.qps[index];
        let spare = &mut [0; LARGEST_WQE][..control.segments * SEGMENT];
        let wqe = Wqe::decode(qp.send_ring.view(usize::from(qp.executed) * BLOCK, spare))?;
        let byte_count = match qp.kind {
            _ if wqe.opcode == opcode::NOP => 0,
            QpKind::Reliable { .. } => self.endpoint().request(index, &wqe)?,
            _ => self.endpoint().send_datagram(index, &wqe)?,
        };
        Ok(Done { signalled: wqe.signalled, byte_count })
    }
}

/// Whether the QP may execute the WQE that starts with `control`.
#[inline]
fn check(qp: &mut Qp, control: Control) -> Result<(), Stop> {
    let bad_doorbell = qp.bad_doorbell.take();
    if qp.failed.send {
        return Err(Stop::Failed(syndrome::FLUSHED));
    }
    let violation = if let Some(violation) = bad_doorbell {
        violation
    } else if !matches!(qp.state, QpState::ReadyToSend | QpState::Error) {
        Violation::NotReady
    } else if control.index != qp.executed {
        Violation::Index
    } else if control.queue != qp.number {
        Violation::QueueNumber
    } else if !(1..=MOST_SEGMENTS).contains(&control.segments)
        || control.blocks() > qp.rung.wrapping_sub(qp.executed)
    {
        Violation::Size
    } else {
        return Ok(());
    };
    Err(violation.into())
}

impl Core {
    /// Puts `header` and then the data in `into`, up to `limit` bytes in all.
    #[inline(always)]
    pub(crate) fn gather<'a>(
        &self,
        qp: &Qp,
        header: &[u8],
        data: impl IntoIterator<Item = Result<Piece<'a>, Violation>>,
        into: &mut Vec<u8>,
        limit: usize,
    ) -> Result<(), Violation> {
        into.clear();
        into.extend_from_slice(header);
        for piece in data {
            match piece? {
                Piece::Inline(bytes) => into.extend_from_slice(bytes),
                Piece::Pointer(source) => {
                    self.regions.read((qp.domain, Access::READ_ONLY), source, into, limit)?;
                }
            }
        }
        if into.len() > limit { Err(Violation::Length) } else { Ok(()) }
    }
}
