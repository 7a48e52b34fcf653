//! Unreliable datagrams, and IP over them.

use super::message::{Header, Kind};
use super::{Endpoint, Route};
use crate::bytes::{array, be16, be32, put};
use crate::cq::{self, Completion};
use crate::error::Stop;
use crate::packet::Packet;
use crate::wqe::{Data, Ethernet, SEGMENT, Wqe, opcode};
use crate::{QpKind, QpState, Violation};

/// Offsets in an address vector (`mlx5_wqe_av`).
mod av {
    pub(super) const Q_KEY: usize = 0;
    pub(super) const QP: usize = 8;
    pub(super) const SERVICE_LEVEL: usize = 12;
    pub(super) const LID: usize = 14;
    pub(super) const MAC: usize = 20;
    pub(super) const GID_INDEX_AND_FLOW: usize = 28;
    pub(super) const GID: usize = 32;
    pub(super) const LEN: usize = 48;
}

/// In the vector's QP number: the vector is the long form, the only one that cards take.
const EXTENDED: u32 = 1 << 31;
const MULTICAST_QP: u32 = 0xff_ffff;
const LARGEST_DATAGRAM: usize = 4096;
const IPOIB_HEADER: usize = 4;
/// The room for a global route header at the start of each receive buffer.
const GRH: usize = 40;
const CAPTURE_TYPE: u16 = 0x88b5;

impl Endpoint<'_> {
    pub(crate) fn send_datagram(&mut self, index: usize, wqe: &Wqe<'_>) -> Result<u32, Stop> {
        let is_lso =
            wqe.opcode == opcode::LSO && matches!(self.qps[index].kind, QpKind::Ipoib { .. });
        if !is_lso && !matches!(wqe.opcode, opcode::SEND | opcode::SEND_WITH_IMMEDIATE) {
            return Err(Violation::Opcode.into());
        }
        let (vector, rest) = wqe.body.split_at_checked(av::LEN).ok_or(Violation::Size)?;
        if be32(vector, av::QP) >> 24 != EXTENDED >> 24 {
            return Err(Violation::Reserved.into());
        }
        let (qp, mut payload) = (&self.qps[index], Vec::new());
        let from_qp = if let QpKind::Ipoib { source_qp } = qp.kind {
            let ethernet = Ethernet::decode(rest.get(SEGMENT..).ok_or(Violation::Size)?)?;
            if ethernet.header.len() < IPOIB_HEADER {
                return Err(Violation::InlineHeader.into());
            }
            // As `mlx5i_sq_xmit` in Linux posts it.
            if is_lso {
                let (network, mtu) =
                    (parse_ipoib(ethernet.header), LARGEST_DATAGRAM - IPOIB_HEADER);
                let packet =
                    self.core.gather_for_cutting(qp, &ethernet, network, mtu, &mut payload)?;
                let (mut segment, plain) = (Vec::new(), Wqe { opcode: opcode::SEND, ..*wqe });
                for number in 0..packet.segment_count(ethernet.mss) {
                    packet.cut(&payload, ethernet.mss, number, &mut segment);
                    self.transmit_datagram(&plain, vector, source_qp, &segment);
                }
                self.core.counters.lso_wqes += 1;
                return Ok(payload.len() as u32);
            } else if ethernet.mss != 0 {
                return Err(Violation::Segmentation.into());
            }
            self.core.gather(qp, ethernet.header, ethernet.data, &mut payload, LARGEST_DATAGRAM)?;
            if let Some(packet) = parse_ipoib(&payload) {
                packet.fill_checksums(&mut payload, &ethernet);
            }
            source_qp
        } else {
            self.core.gather(qp, &[], Data(rest), &mut payload, LARGEST_DATAGRAM)?;
            qp.number
        };
        self.transmit_datagram(wqe, vector, from_qp, &payload);
        Ok(payload.len() as u32)
    }

    fn transmit_datagram(&mut self, wqe: &Wqe<'_>, vector: &[u8], from_qp: u32, payload: &[u8]) {
        let (own, gid, lid) = (&self.fabric.address, array(vector, av::GID), be16(vector, av::LID));
        let route = match own.lid {
            0 => Route::Roce { gid, mac: array(vector, av::MAC) },
            _ => Route::Lid(lid),
        };
        let source_index = usize::from((be32(vector, av::GID_INDEX_AND_FLOW) >> 20) as u8);
        let header = Header {
            kind: Kind::Datagram,
            opcode: wqe.opcode,
            to_qp: be32(vector, av::QP) & !EXTENDED,
            from_qp,
            key: be32(vector, av::Q_KEY),
            immediate: wqe.immediate,
            solicited: wqe.solicited,
            gid,
            source_gid: own.gids.get(source_index).copied().unwrap_or_default(),
            source_lid: own.lid,
            ..Header::along(route)
        };
        if let Some(captured) = &mut self.core.captured {
            captured.push(capture_record(vector, payload));
        }
        self.core.counters.frames_sent += 1;
        if !self.core.faults.loses_sent() && self.core.link_up {
            // An IPoIB QP's number says nothing of where it is, so every card gets every datagram.
            self.fabric.switch.iter_mut().for_each(|switch| switch.flood(&header, payload));
            self.receive_datagram(&header, payload);
        }
    }

    pub(super) fn receive_datagram(&mut self, header: &Header, payload: &[u8]) {
        let multicast = header.to_qp == MULTICAST_QP;
        let addressed = multicast || self.fabric.answers_to(header.route());
        if !addressed || self.core.faults.fatal || !self.core.link_up {
            return;
        }
        let packet = parse_ipoib(payload);
        let flow = packet.and_then(|packet| packet.flow(payload));
        self.steering.route(&[], flow, None, self.destinations);
        let global = header.gid != [0; 16];
        let mut message = vec![0; GRH];
        if global {
            message[0] = 0x60;
            put(&mut message, 8, header.source_gid);
            put(&mut message, 24, header.gid);
        }
        message.extend_from_slice(payload);

        for qp in &mut *self.qps {
            let rule = self.destinations.iter().find(|to| to.qp == qp.number);
            let member = multicast && qp.transport.groups.contains(&header.gid);
            let gets_it = match qp.kind {
                QpKind::Datagram => {
                    (member || header.to_qp == qp.number)
                        && header.key == qp.transport.connection.q_key
                }
                QpKind::Ipoib { source_qp } => {
                    member || rule.is_some() && (multicast || header.to_qp == source_qp)
                }
                _ => false,
            };
            if !gets_it || !matches!(qp.state, QpState::ReadyToReceive | QpState::ReadyToSend) {
                continue;
            }
            let checked = packet.filter(|_| qp.kind != QpKind::Datagram);
            let completion = Completion {
                opcode: match header.opcode {
                    opcode::SEND => cq::opcode::RECEIVED,
                    _ => cq::opcode::RECEIVED_WITH_IMMEDIATE,
                },
                origin: rule.map_or(qp.number, |rule| rule.tag),
                source: u32::from(global) << 28 | header.from_qp & 0xff_ffff,
                source_lid: header.source_lid,
                packet_flags: checked.map_or([0; 2], |ip| ip.completion_flags(payload, false)),
                immediate: header.immediate,
                timestamp: self.core.timestamp(0),
                solicited: header.solicited,
                ..Completion::default()
            };
            self.core.deliver(qp, &message, completion);
        }
    }
}

/// A datagram as [`Card::capture`](crate::Card::capture) describes it.
fn capture_record(vector: &[u8], payload: &[u8]) -> Vec<u8> {
    let mut front = [0; 26];
    put(&mut front, 12, CAPTURE_TYPE.to_be_bytes());
    put(&mut front, 14, (be32(vector, av::QP) & !EXTENDED).to_be_bytes());
    put(&mut front, 18, array::<4>(vector, av::Q_KEY));
    put(&mut front, 22, array::<2>(vector, av::LID));
    front[24] = vector[av::SERVICE_LEVEL] & 15;
    [&front[..], payload].concat()
}

fn parse_ipoib(payload: &[u8]) -> Option<Packet> {
    Packet::parse_ip(payload, be16(payload, 0), IPOIB_HEADER)
}
