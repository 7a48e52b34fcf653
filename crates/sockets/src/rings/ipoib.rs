//! The paths to an IPoIB ring's neighbours. The subnet is asked for each once, with no lock held.

use std::net::IpAddr;

use shunt_netlink::{IpoibAddress, Mac, Route};
use shunt_ring::IpoibPeer;
use shunt_stats::Reason;

use super::RETRY_AFTER;
use crate::kernel::Kernel;
use crate::lifecycle::Obstacle;
use crate::{HashMap, SECOND};

/// A question can be dropped unanswered, as when the process changes its namespace.
const LONGEST_WAIT: u64 = 2 * SECOND;

/// A neighbour whose path is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Question {
    pub(super) route: Route,
    pub(super) hardware: IpoibAddress,
}

impl Question {
    pub(crate) fn ask(&self, kernel: &dyn Kernel) -> Option<IpoibPeer> {
        let next_hop = self.route.next_hop;
        kernel
            .ipoib_peer(&self.route, &self.hardware)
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
    outcome: Result<Mac, (Obstacle, u64)>,
}

impl Paths {
    /// `None` if the subnet is to be asked now.
    pub(super) fn find(
        &mut self,
        address: IpAddr,
        hardware: IpoibAddress,
        now: u64,
    ) -> Option<Result<Mac, Obstacle>> {
        match self.0.get(&address).filter(|path| path.hardware == hardware).map(|it| it.outcome) {
            Some(Ok(mac)) => return Some(Ok(mac)),
            Some(Err((reason, until))) if now < until => return Some(Err(reason)),
            _ => {}
        }
        let outcome = Err((Obstacle::Opening, now + LONGEST_WAIT));
        self.0.insert(address, Path { hardware, outcome });
        None
    }

    pub(super) fn answer(
        &mut self,
        address: IpAddr,
        hardware: IpoibAddress,
        mac: Option<Mac>,
        now: u64,
    ) {
        if let Some(path) = self.0.get_mut(&address).filter(|path| path.hardware == hardware) {
            path.outcome = mac.ok_or((Reason::Unresolved.into(), now + RETRY_AFTER));
        }
    }

    /// Whether frames for `address` may be going to another queue pair or port than `hardware`.
    pub(super) fn has_moved(
        &self,
        address: IpAddr,
        hardware: impl FnOnce() -> Option<IpoibAddress>,
    ) -> bool {
        let known = self.0.get(&address).filter(|path| path.outcome.is_ok());
        known.is_some_and(|path| hardware().is_some_and(|hardware| hardware != path.hardware))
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
        assert_eq!(paths.find(PEER, OLD, 1), Some(Err(Obstacle::Opening)));
        paths.answer(PEER, OLD, Some([7; 6]), 2);
        assert_eq!(paths.find(PEER, OLD, 1000 * SECOND), Some(Ok([7; 6])));
        assert!(!paths.has_moved(PEER, || Some(OLD)) && paths.has_moved(PEER, || Some(NEW)));

        assert_eq!(paths.find(PEER, NEW, 0), None);
        paths.answer(PEER, OLD, Some([7; 6]), 1);
        assert_eq!(paths.find(PEER, NEW, 2), Some(Err(Obstacle::Opening)), "a late answer counted");
    }

    #[test]
    fn a_lost_question_or_a_refusal_is_repeated_after_a_while() {
        let mut paths = Paths::default();
        paths.find(PEER, OLD, 0);
        assert_eq!(paths.find(PEER, OLD, LONGEST_WAIT), None);
        paths.answer(PEER, OLD, None, 0);
        assert_eq!(paths.find(PEER, OLD, RETRY_AFTER - 1), Some(Err(Reason::Unresolved.into())));
        assert_eq!(paths.find(PEER, OLD, RETRY_AFTER), None);
    }
}
