//! Giving a card a receive queue that is deep enough for its UDP sockets' buffers.
//!
//! A card drops what its queue cannot hold, and a queue cannot grow. So a deeper one is opened
//! while the old one still serves. It takes over once the old one has no flows.

use shunt_device::Device;
use shunt_netlink::LinkKind;
use shunt_ring::Backend;
use shunt_stats::Reason;

use super::{Need, RingSlot, Urgency, Wanted};
use crate::Stack;
use crate::socket::Path;

/// How far a ring has got in being replaced by a deeper one.
#[derive(Default)]
pub(super) struct Depth {
    /// The most frames that have been asked for. The card may have granted fewer.
    asked: u32,
    is_opening: bool,
    successor: Option<Box<Backend>>,
}

impl Depth {
    pub(super) fn has_successor(&self) -> bool {
        self.successor.is_some()
    }
}

impl Stack {
    /// Has a shared ring hold as many unread datagrams as socket buffers of `bytes` would.
    ///
    /// `Err(Reason::Opening)` means that a deeper ring is on its way, so new flows should wait.
    pub(crate) fn hold_backlog(
        &mut self,
        index: usize,
        bytes: usize,
        urgency: Urgency,
    ) -> Result<(), Reason> {
        let port = Self::port(&mut self.ports, index).ok_or(Reason::NoDevice)?;
        let Some(needed) = port.ring.hold_backlog(bytes) else { return Ok(()) };
        if needed > port.depth.asked && !port.depth.is_opening && !port.condemned {
            // Moving flows disturbs them, so a ring that has some gets room to spare.
            let frames = if port.ring.is_unused() { needed } else { 2 * needed };
            (port.depth.asked, port.depth.is_opening) = (frames, true);
            let present = port.ring.device().capabilities().receive_depth.unwrap_or(0);
            let need = Need::Depth { link: port.ring.link().clone(), present, frames };
            self.want(Wanted { stack: self.index, need }, urgency)?;
        }
        match Self::port(&mut self.ports, index).map(|port| &port.depth) {
            Some(depth) if !depth.is_opening && !depth.has_successor() => Ok(()),
            _ => Err(Reason::Opening),
        }
    }

    /// The largest receive buffer of an adopted UDP socket. A ring that starts with room for it is
    /// seldom opened twice. Their sum would count the sockets that only send.
    pub(super) fn expected_backlog(&self) -> usize {
        let buffer_of = |id| match &self.sockets.get(id)?.path {
            Path::Datagram(datagram) => Some(datagram.receive_buffer()),
            _ => None,
        };
        self.sockets.ids().filter_map(buffer_of).max().unwrap_or(0)
    }

    /// `device` is `None` if no deeper queue could be had. The present one then has to do.
    pub(super) fn install_deeper(&mut self, interface: u32, device: Option<Backend>) {
        let Some(index) = self.find_port(interface, None) else { return };
        let port = Self::port(&mut self.ports, index);
        let Some(port) = port.filter(|port| port.depth.is_opening) else { return };
        (port.depth.is_opening, port.depth.successor) = (false, device.map(Box::new));
        // On IPoIB a sender's headers name a peer that only this device knows.
        if !port.ring.is_unused() || port.ring.link().kind == LinkKind::Infiniband {
            port.condemned |= port.depth.has_successor();
        } else if let Some(mut old) = self.ports[index].take() {
            self.ports[index] = Some(match self.take_successor(&mut old) {
                Some(new) => {
                    old.ring.device().finish_sends();
                    self.close_port(index, old);
                    new
                }
                None => old,
            });
        }
    }

    /// The ring that is to take the place of `old`, if there is one and it still fits the interface.
    pub(super) fn take_successor(&mut self, old: &mut RingSlot) -> Option<Box<RingSlot>> {
        let device = *old.depth.successor.take()?;
        let mut new = self.make_port((device, None), old.ring.link().clone(), None).ok()?;
        new.depth.asked = old.depth.asked;
        Some(new)
    }
}
