//! Turning a raw-packet QP's WQEs into frames.

use shunt_device::Protocol;

use crate::card::Core;
use crate::config::FRAME_OVERHEAD;
use crate::error::Stop;
use crate::packet::{ETHERNET_HEADER, Packet};
use crate::qp::Qp;
use crate::wqe::{Ethernet, Piece};
use crate::{Departure, Port, Violation};

/// The shortest frame on a wire, without its FCS.
const SHORTEST_FRAME: usize = 60;

/// What a raw-packet QP needs to put frames on the wire.
pub(crate) struct Wire<'a> {
    pub(crate) core: &'a mut Core,
    pub(crate) port: &'a mut dyn Port,
    pub(crate) qp: &'a mut Qp,
}

impl Core {
    /// Checks an LSO WQE whose headers parse as `packet`, and puts all its bytes in `whole`.
    pub(crate) fn gather_for_cutting(
        &self,
        qp: &Qp,
        wqe: &Ethernet<'_>,
        packet: Option<Packet>,
        mtu: usize,
        whole: &mut Vec<u8>,
    ) -> Result<Packet, Violation> {
        let limit = self.config.lso_limit;
        if limit == 0 {
            return Err(Violation::Opcode);
        }
        self.gather(qp, wqe.header, wqe.data, whole, wqe.header.len() + limit)?;
        let mut packet = packet
            .filter(|packet| packet.protocol == Some(Protocol::Tcp))
            .filter(|packet| packet.payload == wqe.header.len())
            // mlx5e does not offer `NETIF_F_TSO_ECN`, so nothing says what a card makes of CWR.
            .filter(|packet| !packet.reduces_window(wqe.header))
            .filter(|_| wqe.mss != 0 && wqe.ip_checksum && wqe.transport_checksum)
            .ok_or(Violation::Segmentation)?;
        packet.end = whole.len();
        if packet.headers_len() + wqe.mss > mtu { Err(Violation::Length) } else { Ok(packet) }
    }
}

impl Wire<'_> {
    #[inline]
    pub(crate) fn send(&mut self, wqe: Ethernet<'_>, frame: &mut Vec<u8>) -> Result<(), Stop> {
        if wqe.header.len() < self.core.config.min_inline {
            return Err(Violation::InlineHeader.into());
        }
        self.send_whole(&wqe, wqe.data, frame)
    }

    /// An enhanced multi-packet WQE: each data segment is a frame. Linux uses one only for frames
    /// with no inline header (`mlx5e_tx_skb_supports_mpwqe`), and neither it nor DPDK posts an empty one.
    #[inline(never)]
    pub(crate) fn send_each(&mut self, wqe: Ethernet<'_>, frame: &mut Vec<u8>) -> Result<(), Stop> {
        if self.core.config.min_inline != 0 || !wqe.header.is_empty() {
            return Err(Violation::InlineHeader.into());
        } else if wqe.data.0.is_empty() {
            return Err(Violation::Size.into());
        } else if self.core.config.refuses_multi_packet {
            return Err(Stop::Failed(Violation::Opcode.syndrome()));
        }
        wqe.data
            .skip(self.qp.parts_sent)
            .try_for_each(|piece| self.send_whole(&wqe, [piece], frame))?;
        self.core.counters.multi_packet_wqes += 1;
        Ok(())
    }

    #[inline]
    fn send_whole<'a>(
        &mut self,
        wqe: &Ethernet<'_>,
        data: impl IntoIterator<Item = Result<Piece<'a>, Violation>>,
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
    pub(crate) fn send_segments(
        &mut self,
        wqe: Ethernet<'_>,
        whole: &mut Vec<u8>,
        frame: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        let network = Packet::parse(wqe.header);
        let packet =
            self.core.gather_for_cutting(self.qp, &wqe, network, self.port.mtu(), whole)?;
        for number in self.qp.parts_sent..packet.segment_count(wqe.mss) {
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
        let carried = !self.core.faults.loses_sent() && self.core.link_up;
        if carried && !self.port.transmit(&Departure { bytes: frame, flow }) {
            return Err(Stop::Wait);
        }
        if let Some(pacer) = &mut self.qp.pacer {
            pacer.charge(frame.len());
        }
        if let Some(captured) = &mut self.core.captured {
            captured.push(frame.clone());
        }
        self.qp.parts_sent += 1;
        self.core.counters.frames_sent += 1;
        Ok(())
    }
}
