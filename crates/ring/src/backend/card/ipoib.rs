//! IPoIB in datagram mode (RFC 4391), dressed as Ethernet for the layers above.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use shunt_device::ETHERNET_HEADER_LEN;
use shunt_mlx5::wqe::AddressVector;
use shunt_netlink::{IpoibAddress, Mac};
use shunt_verbs::{AddressHandle, PathQuery, ProtectionDomain, SubnetPath};

/// The EtherType and two zero bytes.
const HEADER_LEN: usize = 4;
/// What the card leaves free, or fills with a global route header, before a datagram.
const ROUTE_HEADER_LEN: usize = 40;
const ETHER_TYPE_AT: usize = 12;
/// Starts the locally administered addresses that stand for peers.
const ADDRESS_PREFIX: [u8; 2] = [0x02, 0x00];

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
        const PATIENCE: Duration = Duration::from_millis(200);
        let query = PathQuery { interface, infiniband: true, source, destination };
        Self::along(&query.ask(PATIENCE)?, hardware)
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
pub(crate) struct Peers {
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

    /// The peer that `headers` name, and the headers as IPoIB's.
    pub(crate) fn address<'a>(&self, headers: &'a mut [u8]) -> Option<(&Destination, &'a [u8])> {
        let index = u32::from_be_bytes(*headers.strip_prefix(&ADDRESS_PREFIX)?.first_chunk()?);
        let destination = self.destinations.get(index as usize)?;
        let headers = headers.get_mut(ETHERNET_HEADER_LEN - HEADER_LEN..)?;
        let header = headers.first_chunk_mut::<HEADER_LEN>()?;
        *header = [header[2], header[3], 0, 0];
        Some((destination, headers))
    }
}

/// A received datagram as an Ethernet frame whose addresses are zero.
#[inline(never)]
pub(crate) fn as_ethernet(buffer: &mut [u8]) -> &[u8] {
    let start = ROUTE_HEADER_LEN + HEADER_LEN - ETHERNET_HEADER_LEN;
    let Some(frame) = buffer.get_mut(start..).filter(|frame| frame.len() >= ETHERNET_HEADER_LEN)
    else {
        return &[];
    };
    frame.copy_within(ETHER_TYPE_AT - 2..ETHER_TYPE_AT, ETHER_TYPE_AT);
    frame[..ETHER_TYPE_AT].fill(0);
    frame
}
