//! InfiniBand transports: reliable connections and datagrams, within a card and between cards.

mod datagram;
mod message;
mod requester;
mod responder;
mod switch;

use std::path::Path;

use message::{Header, Kind, Outcome};
use requester::Requester;
use switch::Switch;
use zerocopy::TryFromBytes;

use crate::card::Core;
use crate::qp::Qp;
use crate::steering::{Destination, Steering};
use crate::{Access, Card, Error, QpKind};

/// A QP number's bits above these are its card's place on the switch.
pub(crate) const PLACE_SHIFT: u32 = 12;
/// The most messages that one step takes from the switch.
const BURST: usize = 32;

/// A card's addresses on the fabric.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// Its LID on InfiniBand; 0 makes it a RoCE card.
    pub lid: u16,
    /// Its MAC address.
    pub mac: [u8; 6],
    /// Its GIDs.
    pub gids: Vec<[u8; 16]>,
}

/// How packets find their card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Route {
    /// They never leave this one.
    #[default]
    Loopback,
    /// InfiniBand addressing.
    Lid(u16),
    /// RoCE addressing. Both must be right.
    Roce {
        /// The card's GID.
        gid: [u8; 16],
        /// Its MAC address.
        mac: [u8; 6],
    },
}

/// The attributes that an RC or UD QP gains on its way to RTS. RESET clears them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Connection {
    /// What the peer may do through this QP.
    pub access: Access,
    /// Where the peer is.
    pub route: Route,
    /// Its QP number.
    pub remote_qp: u32,
    /// The path MTU in bytes.
    pub mtu: u32,
    /// The next packet sequence number to send.
    pub send_psn: u32,
    /// The next one expected.
    pub receive_psn: u32,
    /// An unanswered request is repeated after 4.096 µs times two to this power; 0 waits for ever.
    pub timeout: u8,
    /// How many times it is repeated.
    pub retries: u8,
    /// How many times a request is repeated while the receiver is not ready; 7 is for ever.
    pub rnr_retries: u8,
    /// How long the peer must then wait, in InfiniBand's encoding.
    pub rnr_timer: u8,
    /// The Q_Key that a UD QP demands.
    pub q_key: u32,
}

/// A QP's state for the RC and UD transports.
#[derive(Debug, Default)]
pub(crate) struct Transport {
    connection: Connection,
    requester: Requester,
    /// The sequence number of the request last served, which a repeat will carry.
    last_served: Option<u32>,
    groups: Vec<[u8; 16]>,
}

/// A card's address, and its link to other cards.
#[derive(Debug, Default)]
pub(crate) struct Fabric {
    address: Address,
    switch: Option<Switch>,
}

impl Fabric {
    #[inline]
    pub(crate) fn is_joined(&self) -> bool {
        self.switch.is_some()
    }

    pub(crate) fn place(&self) -> u32 {
        self.switch.as_ref().map_or(0, |switch| switch.place)
    }

    fn answers_to(&self, route: Route) -> bool {
        let Address { lid: own_lid, mac: own_mac, gids } = &self.address;
        match route {
            Route::Loopback => true,
            Route::Lid(lid) => lid != 0 && lid == *own_lid,
            Route::Roce { gid, mac } => *own_lid == 0 && mac == *own_mac && gids.contains(&gid),
        }
    }
}

impl Card {
    /// Gives the card an address, and joins it to all other cards that name the same directory.
    /// Call it before creating RC or UD QPs. With no directory, the card reaches only itself.
    pub fn join_fabric(&mut self, address: Address, directory: Option<&Path>) -> Result<(), Error> {
        if self.fabric.is_joined() {
            return Err(Error::Busy("fabric"));
        }
        let switch = directory.map(|directory| Switch::join(directory, &address)).transpose()?;
        if let Some(switch) = &switch {
            self.core.wake.add(switch.wake_fd())?;
        }
        self.fabric = Fabric { address, switch };
        Ok(())
    }

    /// The MAC address of the card on the fabric that has this GID.
    pub fn resolve(&self, gid: &[u8; 16]) -> Option<[u8; 6]> {
        let Fabric { address, switch } = &self.fabric;
        if address.gids.contains(gid) { Some(address.mac) } else { switch.as_ref()?.resolve(gid) }
    }

    /// The attributes of an RC or UD QP, to read or change.
    pub fn connection(&mut self, qp: u32) -> Result<&mut Connection, Error> {
        Ok(&mut self.qp_mut(qp)?.transport.connection)
    }

    /// Adds a UD QP to a multicast group, or takes it out.
    pub fn set_membership(&mut self, qp: u32, group: [u8; 16], member: bool) -> Result<(), Error> {
        let qp = self.qp_mut(qp)?;
        if !matches!(qp.kind, QpKind::Datagram | QpKind::Ipoib { .. }) {
            return Err(Error::Invalid("only a UD QP joins a multicast group"));
        }
        qp.transport.groups.retain(|joined| *joined != group);
        qp.transport.groups.extend(member.then_some(group));
        Ok(())
    }

    pub(crate) fn endpoint(&mut self) -> Endpoint<'_> {
        let Self { core, qps, fabric, steering, destinations, .. } = self;
        Endpoint { core, qps, fabric, steering, destinations }
    }
}

/// The parts of a card that send and receive on the fabric.
pub(crate) struct Endpoint<'a> {
    core: &'a mut Core,
    qps: &'a mut [Qp],
    fabric: &'a mut Fabric,
    steering: &'a mut Steering,
    destinations: &'a mut Vec<Destination>,
}

impl Endpoint<'_> {
    /// Handles what other cards have sent.
    #[inline(never)]
    pub(crate) fn serve(&mut self) {
        for _ in 0..BURST {
            let Some(bytes) = self.fabric.switch.as_mut().and_then(Switch::receive) else { return };
            let Ok((header, payload)) = Header::try_read_from_prefix(&bytes) else { continue };
            match header.kind {
                Kind::Datagram => self.receive_datagram(&header, payload),
                Kind::Response => self.take_response(&header, payload.to_vec()),
                Kind::Request => {
                    let (response, data) = self.respond(&header, payload);
                    if let Some(switch) = &mut self.fabric.switch {
                        switch.send(header.from_qp >> PLACE_SHIFT, &response, &data);
                    }
                }
            }
        }
    }

    /// Sends a request. If its fate is known immediately, the response is taken before this returns.
    fn dispatch(&mut self, request: &Header, payload: &[u8]) {
        let place = request.to_qp >> PLACE_SHIFT;
        let is_local = request.route() == Route::Loopback || place == self.fabric.place();
        let (response, data) = if is_local {
            self.respond(request, payload)
        } else {
            let switch = self.fabric.switch.as_mut().filter(|_| self.core.link_up);
            if switch.is_some_and(|switch| switch.send(place, request, payload)) {
                return;
            }
            (request.response(Outcome::Lost, 0), Vec::new())
        };
        self.take_response(&response, data);
    }
}
