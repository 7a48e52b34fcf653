//! Executing a send queue.

use shunt_device::Protocol;

use crate::card::Core;
use crate::config::{FRAME_OVERHEAD, LARGEST_MTU};
use crate::cq::{self, Completion};
use crate::error::syndrome;
use crate::packet::{ETHERNET_HEADER, Packet};
use crate::qp::Qp;
use crate::wqe::{BLOCK, Control, Data, Ethernet, MOST_SEGMENTS, Piece, SEGMENT, Wqe, opcode};
use crate::{Access, Card, Departure, Port, QpKind, QpState, Violation};

/// The shortest frame on a wire, without its FCS.
const SHORTEST_FRAME: usize = 60;
const LARGEST_WQE: usize = MOST_SEGMENTS * SEGMENT;

/// Room to work in, allocated once.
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

/// A failed WQE completes whether or not it asked to.
const REPORTED: Done = Done { signalled: true, byte_count: 0 };

/// Why a WQE did not complete successfully.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stop {
    /// It cannot finish yet, and is tried again at the next step.
    Wait,
    /// The driver is at fault.
    Refused(Violation),
    /// Something else is; this is the syndrome.
    Failed(u8),
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Self::Refused(violation)
    }
}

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
                    self.core.blame(violation);
                    (REPORTED, violation.syndrome())
                }
            };
            let qp = &mut self.qps[index];
            let counter = qp.executed;
            qp.executed = counter.wrapping_add(control.blocks().min(qp.rung.wrapping_sub(counter)));
            qp.frames_sent = 0;
            if syndrome != 0 {
                qp.enter(QpState::Error);
            }
            if signalled {
                let completion = Completion {
                    opcode: if syndrome == 0 { cq::opcode::SENT } else { cq::opcode::SEND_ERROR },
                    counter,
                    origin: u32::from(control.opcode) << 24 | qp.number,
                    syndrome,
                    byte_count,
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
            QpKind::Reliable { .. } => self.request(index, &wqe)?,
            _ => self.send_datagram(index, &wqe)?,
        };
        Ok(Done { signalled: wqe.signalled, byte_count })
    }
}

#[inline]
fn check(qp: &mut Qp, control: Control) -> Result<(), Stop> {
    let bad_doorbell = qp.bad_doorbell.take();
    Err(Stop::Refused(if qp.state == QpState::Error {
        return Err(Stop::Failed(syndrome::FLUSHED));
    } else if let Some(violation) = bad_doorbell {
        violation
    } else if qp.state != QpState::ReadyToSend {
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
    }))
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

/// A raw-packet QP's way out.
struct Wire<'a> {
    core: &'a mut Core,
    port: &'a mut dyn Port,
    qp: &'a mut Qp,
}

impl Wire<'_> {
    #[inline]
    fn send(&mut self, wqe: Ethernet<'_>, frame: &mut Vec<u8>) -> Result<(), Stop> {
        if wqe.header.len() < self.core.config.min_inline {
            return Err(Violation::InlineHeader.into());
        }
        self.send_whole(&wqe, wqe.data, frame)
    }

    /// An enhanced multi-packet WQE: each data segment is a frame.
    #[inline(never)]
    fn send_each(&mut self, wqe: Ethernet<'_>, frame: &mut Vec<u8>) -> Result<(), Stop> {
        if self.core.config.min_inline != 0 || !wqe.header.is_empty() {
            return Err(Violation::InlineHeader.into());
        }
        wqe.data
            .skip(self.qp.frames_sent)
            .try_for_each(|piece| self.send_whole(&wqe, [piece], frame))
    }

    #[inline]
    fn send_whole<'a>(
        &mut self,
        wqe: &Ethernet<'_>,
        data: impl IntoIterator<Item = <Data<'a> as Iterator>::Item>,
        frame: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        if wqe.mss != 0 {
            return Err(Violation::Segmentation.into());
        }
        self.core.gather(self.qp, wqe.header, data, frame, self.port.mtu() + FRAME_OVERHEAD)?;
        if frame.len() < ETHERNET_HEADER {
            return Err(Violation::Length.into());
        }
        let packet = Packet::parse(frame);
        if let Some(packet) = &packet {
            packet.fill_checksums(frame, wqe);
        }
        self.transmit(frame, packet.as_ref(), wqe.ip_checksum && wqe.transport_checksum)
    }

    #[inline(never)]
    fn send_segments(
        &mut self,
        wqe: Ethernet<'_>,
        whole: &mut Vec<u8>,
        frame: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        let limit = self.core.config.lso_limit;
        if limit == 0 {
            return Err(Violation::Opcode.into());
        }
        self.core.gather(self.qp, wqe.header, wqe.data, whole, wqe.header.len() + limit)?;
        let mut packet = Packet::parse(wqe.header)
            .filter(|packet| packet.protocol == Some(Protocol::Tcp))
            .filter(|packet| packet.payload == wqe.header.len())
            .filter(|_| wqe.mss != 0 && wqe.ip_checksum && wqe.transport_checksum)
            .ok_or(Violation::Segmentation)?;
        packet.end = whole.len();
        if packet.headers_len() + wqe.mss > self.port.mtu() {
            return Err(Violation::Length.into());
        }
        for number in self.qp.frames_sent..packet.segment_count(wqe.mss) {
            let piece = packet.cut(whole, wqe.mss, number, frame);
            self.transmit(frame, Some(&piece), true)?;
        }
        self.core.counters.lso_wqes += 1;
        Ok(())
    }

    #[inline(always)]
    fn transmit(
        &mut self,
        frame: &mut Vec<u8>,
        packet: Option<&Packet>,
        checksummed: bool,
    ) -> Result<(), Stop> {
        if self.qp.pacer.as_mut().is_some_and(|pacer| !pacer.admits()) {
            return Err(Stop::Wait);
        }
        if frame.len() < SHORTEST_FRAME {
            frame.resize(SHORTEST_FRAME, 0);
        }
        let flow = match packet {
            Some(packet) if packet.is_untagged() => {
                let flags = packet.completion_flags(frame, checksummed);
                packet.flow(frame).map(|flow| (flow, flags))
            }
            _ => None,
        };
        if self.core.faults.drop_sent != 0 {
            self.core.faults.drop_sent -= 1;
        } else if self.core.link_up && !self.port.transmit(&Departure { bytes: frame, flow }) {
            return Err(Stop::Wait);
        }
        if let Some(pacer) = &mut self.qp.pacer {
            pacer.charge(frame.len());
        }
        if let Some(captured) = &mut self.core.captured {
            captured.push(frame.clone());
        }
        self.qp.frames_sent += 1;
        self.core.counters.frames_sent += 1;
        Ok(())
    }
}
