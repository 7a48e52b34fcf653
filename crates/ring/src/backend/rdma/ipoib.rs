//! IPoIB in datagram mode (RFC 4391), dressed as Ethernet for the layers above.

use std::io;
use std::sync::Arc;

use shunt_device::ETHERNET_HEADER_LEN;
use shunt_netlink::Mac;
use shunt_verbs::ffi::ibv_send_wr;
use shunt_verbs::{AddressHandle, ProtectionDomain};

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

/// The neighbours so far. None is forgotten, since a send in flight may use its handle.
pub(super) struct Peers {
    known: Vec<(IpoibPeer, AddressHandle)>,
    domain: Arc<ProtectionDomain>,
    port: u8,
}

impl Peers {
    pub(super) fn new(domain: &Arc<ProtectionDomain>, port: u8) -> Self {
        Self { known: Vec::new(), domain: Arc::clone(domain), port }
    }

    pub(super) fn add(&mut self, peer: &IpoibPeer) -> io::Result<Mac> {
        let index = self.known.iter().position(|(known, _)| known == peer);
        let index = index.unwrap_or(self.known.len());
        if index == self.known.len() {
            let handle = AddressHandle::new(&self.domain, self.port, peer.lid, peer.service_level)?;
            self.known.push((*peer, handle));
        }
        let ([a, b], [c, d, e, f]) = (ADDRESS_PREFIX, (index as u32).to_be_bytes());
        Ok([a, b, c, d, e, f])
    }

    /// Addresses `request` to the peer that `headers` name, and returns them as IPoIB's.
    pub(super) fn address<'a>(
        &self,
        headers: &'a mut [u8],
        request: &mut ibv_send_wr,
    ) -> Option<&'a [u8]> {
        let index = u32::from_be_bytes(*headers.strip_prefix(&ADDRESS_PREFIX)?.first_chunk()?);
        let (peer, handle) = self.known.get(index as usize)?;
        request.ah = handle.as_ptr();
        (request.remote_qpn, request.remote_qkey) = (peer.queue_pair, peer.queue_key);
        let headers = headers.get_mut(ETHERNET_HEADER_LEN - HEADER_LEN..)?;
        let header = headers.first_chunk_mut::<HEADER_LEN>()?;
        *header = [header[2], header[3], 0, 0];
        Some(headers)
    }
}

/// A received datagram as an Ethernet frame whose addresses are zero.
pub(super) fn as_ethernet(buffer: &mut [u8]) -> &[u8] {
    let start = ROUTE_HEADER_LEN + HEADER_LEN - ETHERNET_HEADER_LEN;
    let Some(frame) = buffer.get_mut(start..).filter(|frame| frame.len() >= ETHERNET_HEADER_LEN)
    else {
        return &[];
    };
    frame.copy_within(ETHER_TYPE_AT - 2..ETHER_TYPE_AT, ETHER_TYPE_AT);
    frame[..ETHER_TYPE_AT].fill(0);
    frame
}
