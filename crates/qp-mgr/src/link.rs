//! Turns the untagged Ethernet headers of the layers above into those of the real link: Ethernet,
//! a VLAN (802.1Q), or IPoIB in datagram mode (RFC 4391).

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use shunt_device::VLAN_TYPE;
use shunt_mlx5::wqe::AddressVector;
use shunt_netlink::{IpoibAddress, Mac};
use shunt_verbs::{AddressHandle, PathQuery, ProtectionDomain, SubnetPath};

use crate::Plan;

const ETHER_TYPE_AT: usize = 12;
/// Starts the locally administered addresses that stand for peers.
const ADDRESS_PREFIX: [u8; 2] = [0x02, 0x00];

/// Room for the longest headers on any link.
pub(crate) type HeaderRoom = [u8; Plan::LONGEST_HEADERS];

/// The kind of link that a queue pair sends on.
pub enum Link {
    /// Untagged Ethernet.
    Ethernet,
    /// The VLAN with this id.
    Vlan(u16),
    /// IPoIB. Each neighbour is given a made-up Ethernet address, for the layers above to use.
    Ipoib(Peers),
}

impl Link {
    /// The link's form of `headers`, which [`Plan::admit`] has passed, and on IPoIB the neighbour
    /// that they name. Returns `None` if there is no such neighbour.
    #[inline(always)]
    pub(crate) fn encapsulate<'a>(
        &self,
        headers: &'a [u8],
        room: &'a mut Option<HeaderRoom>,
    ) -> Option<(&'a [u8], Option<&Destination>)> {
        let (addresses, rest) = headers.split_at(ETHER_TYPE_AT);
        let (parts, destination): ([&[u8]; 4], _) = match self {
            Self::Ethernet => return Some((headers, None)),
            Self::Vlan(id) => ([addresses, &VLAN_TYPE, &id.to_be_bytes(), rest], None),
            // IPoIB's header is the EtherType and two zero bytes.
            Self::Ipoib(peers) => {
                ([&rest[..2], &[0; 2], &rest[2..], &[]], Some(peers.named_by(addresses)?))
            }
        };
        let parts = shunt_device::Payload::from(&parts[..]);
        let room = &mut room.insert([0; Plan::LONGEST_HEADERS])[..parts.len()];
        parts.copy_to(room);
        Some((room, destination))
    }
}

/// A neighbour on an IPoIB link, and the path to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpoibPeer {
    /// Its queue pair: bytes 1 to 3 of its hardware address.
    pub queue_pair: u32,
    /// The link's Q_Key, which is its broadcast group's.
    pub queue_key: u32,
    /// Its port's LID.
    pub lid: u16,
    /// The path's service level.
    pub service_level: u8,
}

impl IpoibPeer {
    /// Asks the subnet for the path to a neighbour with this hardware address, and waits.
    pub fn find(
        interface: u32,
        source: IpAddr,
        destination: IpAddr,
        hardware: &IpoibAddress,
    ) -> io::Result<Self> {
        /// A subnet manager answers in a millisecond or so, and the caller has timers to run.
        const TIMEOUT: Duration = Duration::from_millis(200);
        let query = PathQuery { interface, infiniband: true, source, destination };
        Self::along(&query.ask(TIMEOUT)?, hardware)
    }

    /// The neighbour with this hardware address, if `path` leads to it.
    pub fn along(path: &SubnetPath, hardware: &IpoibAddress) -> io::Result<Self> {
        let [_flags, high, middle, low, gid @ ..] = *hardware;
        if path.gid.octets() != gid {
            return Err(io::Error::other("the subnet's path leads to another port"));
        } else if path.is_routed {
            return Err(io::Error::other("its path crosses an InfiniBand router"));
        }
        let SubnetPath { lid, service_level, queue_key, .. } = *path;
        let queue_pair = u32::from_be_bytes([0, high, middle, low]);
        Ok(Self { queue_pair, queue_key, lid, service_level })
    }
}

/// A neighbour, as each data path addresses it.
pub(crate) struct Destination {
    pub(crate) peer: IpoibPeer,
    pub(crate) handle: AddressHandle,
    /// Present on an mlx5 card.
    pub(crate) vector: Option<AddressVector>,
}

/// The neighbours so far. None is forgotten, since a send in flight may use its handle.
pub struct Peers {
    destinations: Vec<Destination>,
    domain: Arc<ProtectionDomain>,
    port: u8,
}

impl Peers {
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, port: u8) -> Self {
        Self { destinations: Vec::new(), domain: Arc::clone(domain), port }
    }

    pub(crate) fn add(&mut self, peer: &IpoibPeer) -> io::Result<Mac> {
        let index = self.destinations.iter().position(|destination| destination.peer == *peer);
        let index = index.unwrap_or(self.destinations.len());
        if index == self.destinations.len() {
            let handle = AddressHandle::new(&self.domain, self.port, peer.lid, peer.service_level)?;
            let vector = handle.vector().ok();
            let vector =
                vector.map(|path| AddressVector::new(path, peer.queue_pair, peer.queue_key));
            self.destinations.push(Destination { peer: *peer, handle, vector });
        }
        let ([a, b], [c, d, e, f]) = (ADDRESS_PREFIX, (index as u32).to_be_bytes());
        Ok([a, b, c, d, e, f])
    }

    fn named_by(&self, addresses: &[u8]) -> Option<&Destination> {
        let index = u32::from_be_bytes(*addresses.strip_prefix(&ADDRESS_PREFIX)?.first_chunk()?);
        self.destinations.get(index as usize)
    }
}
