//! The sending side of a reliable connection. One chunk is in flight at a time.

use shunt_sys::Clock;

use super::message::{CHUNK, Header, Outcome};
use super::{Connection, Endpoint};
use crate::bytes::{be32, be64};
use crate::card::Core;
use crate::error::{Stop, syndrome};
use crate::wqe::{Data, Piece, SEGMENT, Wqe, opcode};
use crate::{Access, Violation};

const LARGEST_MESSAGE: usize = 1 << 30;
const RETRY_FOR_EVER: u8 = 7;
/// The least time that a peer gets to answer, since it may be waiting for a processor.
const LEAST_TIMEOUT_MICROS: u64 = 1_000_000;

#[derive(Debug, Default)]
pub(super) struct Requester {
    in_flight: bool,
    /// When to give the request up for lost, or, if none is in flight, to send the next.
    due: u64,
    response: Option<(Header, Vec<u8>)>,
    retries: u8,
    rnr_retries: u8,
}

impl Requester {
    /// Schedules a repeat of a request that failed, unless it has failed for good.
    fn retry(&mut self, connection: &Connection, outcome: Outcome, detail: u8) -> Result<(), Stop> {
        let delay = match outcome {
            Outcome::Refused => return Err(Stop::Failed(detail)),
            Outcome::NotReady if connection.rnr_retries == RETRY_FOR_EVER => rnr_micros(detail),
            Outcome::NotReady if self.rnr_retries >= connection.rnr_retries => {
                return Err(Stop::Failed(syndrome::RNR_RETRIES_EXHAUSTED));
            }
            Outcome::NotReady => {
                self.rnr_retries += 1;
                rnr_micros(detail)
            }
            _ if connection.timeout == 0 => LEAST_TIMEOUT_MICROS,
            _ if self.retries >= connection.retries => {
                return Err(Stop::Failed(syndrome::RETRIES_EXHAUSTED));
            }
            _ => {
                self.retries += 1;
                timeout_micros(connection)
            }
        };
        (self.in_flight, self.due) = (false, Clock::exact() + delay);
        Ok(())
    }
}

impl Endpoint<'_> {
    /// Carries on with a WQE, and returns its length once the peer has acknowledged all of it.
    pub(crate) fn request(&mut self, index: usize, wqe: &Wqe<'_>) -> Result<u32, Stop> {
        let (remote, data) = match wqe.opcode {
            opcode::SEND | opcode::SEND_WITH_IMMEDIATE => (&[][..], wqe.body),
            opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE | opcode::READ => {
                wqe.body.split_at_checked(SEGMENT).ok_or(Violation::Size)?
            }
            _ => return Err(Violation::Opcode.into()),
        };
        if be32(remote, 12) != 0 {
            return Err(Violation::Reserved.into());
        }
        let local = Local { domain: self.qps[index].domain, data: Data(data) };
        let reading = wqe.opcode == opcode::READ;
        let total = local.checked_len(self.core, reading)?;
        loop {
            let qp = &mut self.qps[index];
            let (connection, requester) =
                (&mut qp.transport.connection, &mut qp.transport.requester);
            let offset = qp.parts_sent * CHUNK;
            if let Some((response, data)) = requester.response.take() {
                if response.outcome != Outcome::Done {
                    requester.retry(connection, response.outcome, response.detail)?;
                    return Err(Stop::Wait);
                }
                (*requester, connection.send_psn) = (Requester::default(), response.next_psn());
                local.write(self.core, offset, &data)?;
                qp.parts_sent += 1;
                if response.is_last() {
                    return Ok(total);
                }
                continue;
            }
            if requester.due != 0 && Clock::exact() < requester.due {
                return Err(Stop::Wait);
            }
            if requester.in_flight {
                requester.retry(connection, Outcome::Lost, 0)?;
            }
            requester.in_flight = true;
            requester.due = Clock::exact() + timeout_micros(connection).max(LEAST_TIMEOUT_MICROS);
            let request = Header {
                address: be64(remote, 0),
                key: be32(remote, 8),
                to_qp: connection.remote_qp,
                from_qp: qp.number,
                psn: connection.send_psn,
                mtu: connection.mtu,
                offset: offset as u32,
                total,
                immediate: wqe.immediate,
                opcode: wqe.opcode,
                solicited: wqe.solicited,
                ..Header::along(connection.route)
            };
            let payload = if reading { Vec::new() } else { local.read(self.core, offset)? };
            self.dispatch(&request, &payload);
        }
    }

    pub(super) fn take_response(&mut self, response: &Header, data: Vec<u8>) {
        let Some(qp) = self.qps.iter_mut().find(|qp| qp.number == response.to_qp) else { return };
        let transport = &mut qp.transport;
        if transport.requester.in_flight && response.psn == transport.connection.send_psn {
            transport.requester.response = Some((*response, data));
        }
    }
}

/// A WQE's own buffers.
#[derive(Clone, Copy)]
struct Local<'a> {
    domain: u32,
    data: Data<'a>,
}

impl Local<'_> {
    fn checked_len(mut self, core: &Core, reading: bool) -> Result<u32, Violation> {
        let access = if reading { Access::LOCAL_WRITE } else { Access::READ_ONLY };
        let len = self.data.try_fold(0, |len, piece| match piece? {
            Piece::Inline(_) if reading => Err(Violation::Opcode),
            Piece::Inline(bytes) => Ok(len + bytes.len()),
            Piece::Pointer(pointer) => {
                core.regions.resolve(self.domain, access, pointer).map(|_| len + pointer.len)
            }
        })?;
        if len > LARGEST_MESSAGE { Err(Violation::Length) } else { Ok(len as u32) }
    }

    /// The chunk that starts `skip` bytes in.
    fn read(self, core: &Core, mut skip: usize) -> Result<Vec<u8>, Violation> {
        let mut chunk = Vec::new();
        for piece in self.data {
            let room = CHUNK - chunk.len();
            match piece? {
                Piece::Inline(bytes) => {
                    chunk.extend(bytes.iter().skip(skip).take(room));
                    skip = skip.saturating_sub(bytes.len());
                }
                Piece::Pointer(pointer) => {
                    let mut source = pointer.after(&mut skip);
                    source.len = source.len.min(room);
                    core.regions.read(
                        (self.domain, Access::READ_ONLY),
                        source,
                        &mut chunk,
                        CHUNK,
                    )?;
                }
            }
        }
        Ok(chunk)
    }

    fn write(self, core: &Core, mut skip: usize, mut bytes: &[u8]) -> Result<(), Violation> {
        for piece in self.data {
            if let (Piece::Pointer(pointer), false) = (piece?, bytes.is_empty()) {
                let access = (self.domain, Access::LOCAL_WRITE);
                bytes = &bytes[core.regions.write(access, pointer.after(&mut skip), bytes)?..];
            }
        }
        Ok(())
    }
}

fn timeout_micros(connection: &Connection) -> u64 {
    (4096 << (connection.timeout & 31)) / 1000
}

/// InfiniBand's scale runs 10, 20, 30, 40, 60, 80, 120 µs and so on, and 0 stands for step 32.
fn rnr_micros(code: u8) -> u64 {
    match code & 31 {
        0 => 10 << 16,
        1 => 10,
        code if code % 2 == 0 => 10 << (code / 2),
        code => 15 << (code / 2),
    }
}
