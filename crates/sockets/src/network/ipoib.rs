//! The paths to an IPoIB ring's neighbours. The subnet is asked for each once, with no lock held.

use std::net::IpAddr;

use shunt_netlink::{IpoibAddress, Mac, Route};
use shunt_ring::IpoibPeer;
use shunt_stats::Reason;

use super::Neighbour;
use crate::rings::{RETRY_AFTER, Urgency, Wanted};
use crate::{HashMap, SECOND, Stack};

/// A question can be dropped unanswered, as when the process changes its namespace.
const LONGEST_WAIT: u64 = 2 * SECOND;

/// A neighbour whose path is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Question {
    route: Route,
    hardware: IpoibAddress,
}

impl Question {
    pub(crate) fn ask(&self) -> Option<IpoibPeer> {
        let Route { interface, source, next_hop, .. } = self.route;
        IpoibPeer::find(interface, source, next_hop, &self.hardware)
            .inspect_err(|error| tracing::warn!("{next_hop} stays with the kernel: {error}"))
            .ok()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Paths(HashMap<IpAddr, Path>);

#[derive(Debug)]
struct Path {
    hardware: IpoibAddress,
    /// The address that stands for it in frames, or why there is none and until when.
    outcome: Result<Mac, (Reason, u64)>,
}

impl Paths {
    /// `None` if the subnet is to be asked now.
    fn find(
        &mut self,
        address: IpAddr,
        hardware: IpoibAddress,
        now: u64,
    ) -> Option<Result<Mac, Reason>> {
        match self.0.get(&address).filter(|path| path.hardware == hardware).map(|it| it.outcome) {
            Some(Ok(mac)) => return Some(Ok(mac)),
            Some(Err((reason, until))) if now < until => return Some(Err(reason)),
            _ => {}
        }
        self.0.insert(
            address,
            Path { hardware, outcome: Err((Reason::Opening, now + LONGEST_WAIT)) },
        );
        None
    }

    fn answer(&mut self, address: IpAddr, hardware: IpoibAddress, mac: Option<Mac>, now: u64) {
        if let Some(path) = self.0.get_mut(&address).filter(|path| path.hardware == hardware) {
            path.outcome = mac.ok_or((Reason::Unresolved, now + RETRY_AFTER));
        }
    }

    /// Whether frames for `address` may be going to another queue pair or port than `hardware`.
    fn has_moved(&self, address: IpAddr, hardware: IpoibAddress) -> bool {
        self.0.get(&address).is_some_and(|path| path.outcome.is_ok() && path.hardware != hardware)
    }
}

impl Stack {
    /// The address that the ring at `port` knows the route's next hop by.
    pub(super) fn resolve_ipoib(&mut self, port: usize, route: Route) -> Result<Mac, Reason> {
        let (netlink, now) =
            (&mut self.network.as_mut().ok_or(Reason::NoDevice)?.netlink, self.clock.now());
        let hardware = netlink.ipoib_neighbour(route.interface, route.next_hop).ok().flatten();
        let hardware = hardware.ok_or(Reason::Unresolved)?;
        let paths = &mut Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.paths;
        if let Some(outcome) = paths.find(route.next_hop, hardware, now) {
            return outcome;
        }
        self.want(Wanted::path(self.index, Question { route, hardware }), Urgency::Soon)?;
        Err(Reason::Opening)
    }

    pub(crate) fn install_path(&mut self, question: &Question, peer: Option<IpoibPeer>) {
        let (Question { route, hardware }, now) = (*question, self.clock.now());
        let port = self.find_port(route.interface, None);
        if let Some(port) = port.and_then(|port| Self::port(&mut self.ports, port)) {
            let mac = peer.and_then(|peer| port.ring.device().add_ipoib_peer(&peer).ok());
            port.paths.answer(route.next_hop, hardware, mac, now);
        }
    }

    /// Gives up the neighbour's ring if it has a new hardware address, and says whether it did.
    pub(super) fn follow_ipoib_neighbour(&mut self, (interface, address): Neighbour) -> bool {
        let port = self.find_port(interface, None);
        let port = port.and_then(|port| Self::port(&mut self.ports, port));
        let (Some(port), Some(network)) =
            (port.filter(|it| !it.paths.0.is_empty()), &mut self.network)
        else {
            return false;
        };
        let hardware = network.netlink.ipoib_neighbour(interface, address).ok().flatten();
        let moved = hardware.is_some_and(|hardware| port.paths.has_moved(address, hardware));
        port.condemned |= moved;
        moved
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const PEER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
    const OLD: IpoibAddress = [1; 20];
    const NEW: IpoibAddress = [2; 20];

    #[test]
    fn the_subnet_is_asked_once_for_each_hardware_address() {
        let mut paths = Paths::default();
        assert_eq!(paths.find(PEER, OLD, 0), None);
        assert_eq!(paths.find(PEER, OLD, 1), Some(Err(Reason::Opening)));
        paths.answer(PEER, OLD, Some([7; 6]), 2);
        assert_eq!(paths.find(PEER, OLD, 1000 * SECOND), Some(Ok([7; 6])));
        assert!(!paths.has_moved(PEER, OLD) && paths.has_moved(PEER, NEW));

        assert_eq!(paths.find(PEER, NEW, 0), None);
        paths.answer(PEER, OLD, Some([7; 6]), 1);
        assert_eq!(paths.find(PEER, NEW, 2), Some(Err(Reason::Opening)), "a late answer counted");
    }

    #[test]
    fn a_lost_question_or_a_refusal_is_repeated_after_a_while() {
        let mut paths = Paths::default();
        paths.find(PEER, OLD, 0);
        assert_eq!(paths.find(PEER, OLD, LONGEST_WAIT), None);
        paths.answer(PEER, OLD, None, 0);
        assert_eq!(paths.find(PEER, OLD, RETRY_AFTER - 1), Some(Err(Reason::Unresolved)));
        assert_eq!(paths.find(PEER, OLD, RETRY_AFTER), None);
    }
}
