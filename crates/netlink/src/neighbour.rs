//! The ARP and neighbour discovery tables (`linux/neighbour.h`).

use std::net::IpAddr;

use shunt_sys::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::message::{self, AF_INET, AF_INET6, NLM_F_ACK, NLM_F_CREATE, Request};
use crate::{IpoibAddress, Mac, Netlink};

pub(crate) const RTM_NEWNEIGH: u16 = 28;
pub(crate) const RTM_DELNEIGH: u16 = 29;
const RTM_GETNEIGH: u16 = 30;

const NDA_DST: u16 = 1;
const NDA_LLADDR: u16 = 2;
const NDA_FLAGS_EXT: u16 = 15;

const NTF_USE: u8 = 0x01;
const NTF_PROXY: u8 = 0x08;
const NTF_EXT_LEARNED: u8 = 0x10;

const NUD_REACHABLE: u16 = 0x02;
const NUD_STALE: u16 = 0x04;
const NUD_DELAY: u16 = 0x08;
const NUD_PROBE: u16 = 0x10;
const NUD_NOARP: u16 = 0x40;
const NUD_PERMANENT: u16 = 0x80;
const STATIC: u16 = NUD_NOARP | NUD_PERMANENT;
const VALID: u16 = STATIC | NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE;

/// `struct ndmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NeighbourHeader {
    family: u8,
    padding: [u8; 3],
    interface: u32,
    state: u16,
    flags: u8,
    kind: u8,
}

/// One entry of a neighbour table.
pub(crate) struct Neighbour {
    pub(crate) interface: u32,
    pub(crate) address: IpAddr,
    /// The Ethernet address, if the entry is in a state in which the kernel would send to it.
    pub(crate) mac: Option<Mac>,
    /// The IPoIB address, on the same condition.
    ipoib: Option<IpoibAddress>,
    /// Whether an administrator or a daemon maintains the entry.
    is_managed: bool,
    /// Whether the kernel trusts the entry, or is checking it already.
    is_fresh: bool,
    is_reachable: bool,
}

impl Neighbour {
    /// Returns `None` for proxy entries and bridge forwarding entries, which use the same messages.
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = message::split::<NeighbourHeader>(body)?;
        if !matches!(header.family, AF_INET | AF_INET6) || header.flags & NTF_PROXY != 0 {
            return None;
        }
        Some(Self {
            interface: header.interface,
            address: attributes.address(NDA_DST)?,
            mac: attributes.mac(NDA_LLADDR).filter(|_| header.state & VALID != 0),
            ipoib: attributes
                .bytes(NDA_LLADDR)
                .and_then(|address| address.try_into().ok())
                .filter(|_| header.state & VALID != 0),
            is_managed: header.state & STATIC != 0
                || header.flags & NTF_EXT_LEARNED != 0
                || attributes.get(NDA_FLAGS_EXT).is_some_and(|flags: u32| flags != 0),
            is_fresh: header.state & (NUD_REACHABLE | NUD_DELAY | NUD_PROBE) != 0,
            is_reachable: header.state & NUD_REACHABLE != 0,
        })
    }
}

impl Netlink {
    /// A neighbour's Ethernet address, if the kernel has one that it would send to.
    pub fn neighbour(&mut self, interface: u32, address: IpAddr) -> Result<Option<Mac>> {
        Ok(self.find_neighbour(interface, address)?.and_then(|entry| entry.mac))
    }

    /// As [`neighbour`](Self::neighbour), on IPoIB.
    pub fn ipoib_neighbour(
        &mut self,
        interface: u32,
        address: IpAddr,
    ) -> Result<Option<IpoibAddress>> {
        Ok(self.find_neighbour(interface, address)?.and_then(|entry| entry.ipoib))
    }

    /// Tells the kernel that a neighbour is in use, so that it resolves it or checks it again, as
    /// if it had sent the traffic itself. Needs `CAP_NET_ADMIN`. If its entry needs neither, this
    /// returns what [`neighbour`](Self::neighbour) would.
    pub fn use_neighbour(&mut self, interface: u32, address: IpAddr) -> Result<Option<Mac>> {
        // On a managed entry, `NTF_USE` would clear the permanent state or the flags.
        let entry = self.find_neighbour(interface, address)?;
        if let Some(entry) = entry.filter(|entry| entry.is_managed || entry.is_fresh) {
            return Ok(entry.mac);
        }
        let header = NeighbourHeader { interface, flags: NTF_USE, ..Default::default() };
        let mut request = request(RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_ACK, header, address);
        self.socket.command(&mut request).map(|()| None)
    }

    /// Tells the kernel that a neighbour has answered at `mac`. Returns false if the kernel has
    /// another address for it, or none. Needs `CAP_NET_ADMIN`.
    pub fn confirm_neighbour(&mut self, interface: u32, address: IpAddr, mac: Mac) -> Result<bool> {
        match self.find_neighbour(interface, address)?.filter(|entry| entry.mac == Some(mac)) {
            None => Ok(false),
            Some(entry) if entry.is_managed || entry.is_reachable => Ok(true),
            Some(_) => {
                // Without `NLM_F_REPLACE`, an address that the kernel has learnt meanwhile stays.
                let header =
                    NeighbourHeader { interface, state: NUD_REACHABLE, ..Default::default() };
                let mut request = request(RTM_NEWNEIGH, NLM_F_ACK, header, address);
                self.socket.command(request.put(NDA_LLADDR, mac)).map(|()| true)
            }
        }
    }

    fn find_neighbour(&mut self, interface: u32, address: IpAddr) -> Result<Option<Neighbour>> {
        let header = NeighbourHeader { interface, ..Default::default() };
        match self.socket.get(&mut request(RTM_GETNEIGH, 0, header, address), Neighbour::parse) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(Some),
        }
    }
}

fn request(kind: u16, flags: u16, header: NeighbourHeader, address: IpAddr) -> Request {
    let address = address.to_canonical();
    let header = NeighbourHeader { family: message::family(address), ..header };
    let mut request = Request::new(kind, flags, header);
    request.put_address(NDA_DST, address);
    request
}

/// No IPoIB interface can be made without a card, so this writes the kernel's message itself.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipoib_neighbour_has_its_twenty_bytes_while_it_is_valid() {
        const NUD_FAILED: u16 = 0x20;
        let hardware: IpoibAddress = std::array::from_fn(|index| index as u8);
        for (state, expected) in [(NUD_STALE, Some(hardware)), (NUD_FAILED, None)] {
            let header = NeighbourHeader { state, ..Default::default() };
            let mut entry = request(RTM_NEWNEIGH, 0, header, [10, 0, 0, 2].into());
            let (_, body) =
                message::messages(entry.put(NDA_LLADDR, hardware).seal(0)).next().unwrap();
            let neighbour = Neighbour::parse(body).unwrap();
            assert_eq!((neighbour.ipoib, neighbour.mac), (expected, None));
        }
    }
}
