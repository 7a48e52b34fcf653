//! The receiving side of a reliable connection.

use super::Endpoint;
use super::message::{CHUNK, Header, Outcome};
use crate::card::Core;
use crate::cq::{self, Completion, ROOM_IN_CQE};
use crate::error::syndrome;
use crate::qp::Qp;
use crate::regions::Pointer;
use crate::wqe::opcode;
use crate::{Access, Event, QpKind, QpState};

/// An outcome other than success, and its detail.
type Failure = (Outcome, u8);

impl Endpoint<'_> {
    /// Serves a request, and returns the response with any data that was read.
    pub(super) fn respond(&mut self, request: &Header, payload: &[u8]) -> (Header, Vec<u8>) {
        let reachable = !self.core.faults.fatal
            && (self.core.link_up || request.loopback)
            && self.fabric.answers_to(request.route());
        let qp = self.qps.iter_mut().find(|qp| {
            qp.number == request.to_qp
                && matches!(qp.kind, QpKind::Reliable { .. })
                && matches!(qp.state, QpState::ReadyToReceive | QpState::ReadyToSend)
                && qp.transport.connection.remote_qp == request.from_qp
        });
        let served = match qp {
            Some(qp) if reachable => self.core.serve(qp, request, payload),
            _ => Err((Outcome::Lost, 0)),
        };
        match served {
            Ok(data) => (request.response(Outcome::Done, 0), data),
            Err((outcome, detail)) => (request.response(outcome, detail), Vec::new()),
        }
    }
}

impl Core {
    fn serve(&mut self, qp: &mut Qp, request: &Header, payload: &[u8]) -> Result<Vec<u8>, Failure> {
        let connection = qp.transport.connection;
        let repeated = qp.transport.last_served == Some(request.psn);
        if self.faults.loses_received() {
            return Err((Outcome::Lost, 0));
        }
        if repeated && request.opcode != opcode::READ {
            return Ok(Vec::new());
        }
        if !repeated && request.psn != connection.receive_psn {
            return Err((Outcome::Lost, 0));
        }
        if request.mtu != connection.mtu && request.total > request.mtu.min(connection.mtu) {
            return Err(self.refuse(qp, syndrome::INVALID_REQUEST));
        }
        let is_send = matches!(request.opcode, opcode::SEND | opcode::SEND_WITH_IMMEDIATE);
        let needs_wqe =
            is_send || request.opcode == opcode::WRITE_WITH_IMMEDIATE && request.is_last();
        if needs_wqe && qp.receives_posted() == 0 {
            return Err((Outcome::NotReady, connection.rnr_timer));
        }
        let (mut data, mut message) = (Vec::new(), &[][..]);
        if is_send {
            message = self.place_message(qp, request, payload)?;
        } else if self.access_memory(qp, request, payload, &mut data).is_none() {
            return Err(self.refuse(qp, syndrome::REMOTE_ACCESS));
        }
        qp.transport.last_served = Some(request.psn);
        qp.transport.connection.receive_psn = request.next_psn();
        self.counters.requests_served += 1;
        if needs_wqe && request.is_last() {
            let completion = Completion {
                opcode: match request.opcode {
                    opcode::SEND => cq::opcode::RECEIVED,
                    opcode::SEND_WITH_IMMEDIATE => cq::opcode::RECEIVED_WITH_IMMEDIATE,
                    _ => cq::opcode::WRITTEN_WITH_IMMEDIATE,
                },
                origin: qp.number,
                immediate: request.immediate,
                byte_count: request.total,
                timestamp: self.timestamp(0),
                solicited: request.solicited,
                message,
                ..Completion::default()
            };
            self.finish_receive(qp, completion);
        }
        Ok(data)
    }

    /// Puts one chunk of a SEND in the next receive WQE, or returns it if the CQE is to carry it.
    fn place_message<'a>(
        &mut self,
        qp: &mut Qp,
        request: &Header,
        payload: &'a [u8],
    ) -> Result<&'a [u8], Failure> {
        let in_cqe = qp.kind == QpKind::Reliable { scatter_to_cqe: true };
        if in_cqe && request.total as usize <= ROOM_IN_CQE {
            return Ok(payload);
        }
        match self.scatter(qp, request.offset as usize, payload) {
            Ok(()) => Ok(&[]),
            Err(syndrome::LOCAL_LENGTH) => Err((Outcome::Refused, syndrome::INVALID_REQUEST)),
            Err(_) => Err((Outcome::Refused, syndrome::REMOTE_OPERATION)),
        }
    }

    /// Does one chunk of an RDMA READ or WRITE, if the whole of it is allowed.
    fn access_memory(
        &self,
        qp: &Qp,
        request: &Header,
        payload: &[u8],
        data: &mut Vec<u8>,
    ) -> Option<()> {
        let reading = request.opcode == opcode::READ;
        let access = if reading { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        qp.transport.connection.access.allows(access).then_some(())?;
        if request.total == 0 {
            return Some(());
        }
        let whole =
            Pointer { len: request.total as usize, key: request.key, address: request.address };
        self.regions.resolve(qp.domain, access, whole).ok()?;
        let chunk =
            Pointer { len: request.chunk_len(), ..whole.after(&mut (request.offset as usize)) };
        if reading {
            self.regions.read((qp.domain, access), chunk, data, CHUNK).ok()
        } else {
            self.regions.write((qp.domain, access), chunk, payload).ok().map(drop)
        }
    }

    /// A bad request ends the connection at both ends.
    fn refuse(&mut self, qp: &mut Qp, syndrome: u8) -> Failure {
        qp.enter(QpState::Error);
        self.report(Event::QpFatal(qp.number));
        (Outcome::Refused, syndrome)
    }
}
