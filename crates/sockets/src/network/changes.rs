//! Acting on what the kernel announces: changes to the network, and datagrams that it has taken.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::event::{Timespec, epoll};
use shunt_device::Device;
use shunt_netlink::{Change, Mac, Policy};
use shunt_stats::Reason;

use super::{LinkState, MONITOR, Neighbour, Network};
use crate::socket::Path;
use crate::{SocketId, Stack};

const EVENTS_AT_ONCE: usize = 64;

/// What a batch of announcements amounts to.
#[derive(Default)]
struct News {
    paths: bool,
    policy: bool,
    membership: bool,
    moved: Vec<(Neighbour, Mac)>,
}

impl Stack {
    /// Takes the kernel side's news, and sets the tripwire again.
    #[cold]
    pub(crate) fn take_kernel_events(&mut self) {
        const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
        let Some(network) = &self.network else { return };
        let mut room = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
        let Ok((events, _)) = epoll::wait(&network.kernel_side, &mut room, Some(&NO_WAIT)) else {
            return;
        };
        for event in events {
            match event.data.u64() {
                MONITOR => self.follow_changes(),
                id => self.note_kernel_events(SocketId(id as u32), { event.flags }.bits()),
            }
        }
        if let Some(network) = &self.network {
            // Unarmed, it only costs a system call at each poll.
            let _ = self.tripwire.arm(network.kernel_side.as_fd());
        }
    }

    fn follow_changes(&mut self) {
        let Some(Network { monitor, neighbours, links, .. }) = self.network.as_deref_mut() else {
            return;
        };
        let (mut news, mut without_mac) = (News::default(), Vec::new());
        monitor.drain(|change| match change {
            Change::Link(interface) => {
                links.retain(|&index, state| {
                    index != interface || matches!(state, LinkState::Opening)
                });
                news.paths = true;
            }
            Change::Address | Change::Route => news.paths = true,
            Change::Firewall | Change::Ipsec => news.policy = true,
            Change::Membership => news.membership = true,
            Change::Overflow => (news.paths, news.policy) = (true, true),
            Change::Neighbour { interface, address, mac } => {
                match (neighbours.get_mut(&(interface, address)), mac) {
                    (Some((known, _)), Some(mac)) if *known != mac => {
                        *known = mac;
                        news.moved.push(((interface, address), mac));
                    }
                    // Its next use has the kernel look for it again.
                    (Some((_, told)), None) => {
                        *told = 0;
                        without_mac.push((interface, address));
                    }
                    _ => {}
                }
            }
        });
        for neighbour in without_mac {
            news.paths |= self.follow_ipoib_neighbour(neighbour);
        }
        if news.paths || news.policy || news.membership || !news.moved.is_empty() {
            self.apply(&news);
        }
    }

    fn apply(&mut self, news: &News) {
        let _raised = self.host.raise();
        let Some(network) = &mut self.network else { return };
        let before = network.policy;
        if news.policy {
            (network.policy, network.policy_is_guess) = Policy::read_or_guess();
        }
        // New rules apply to old connections too, so the kernel gets to judge each one again.
        let rejudge = news.policy && (before, network.policy) != Default::default();
        if news.paths {
            self.check_links();
        }
        for id in self.sockets.ids() {
            match self.sockets.get_mut(id).map(|socket| &mut socket.path) {
                Some(Path::Stream(connection)) => {
                    news.moved
                        .iter()
                        .for_each(|&(neighbour, mac)| connection.neighbour_moved(neighbour, mac));
                    if rejudge || (news.paths && !self.stream_path_holds(id)) {
                        self.try_hand_back(id, Reason::PathChanged);
                    }
                }
                Some(Path::Datagram(_)) if rejudge => self.relearn(id),
                Some(Path::Datagram(_)) => {
                    self.refresh_destinations(id);
                    if news.paths {
                        self.unsteer_stale(id);
                    }
                }
                _ => {}
            }
        }
        self.run_pending();
    }

    fn check_links(&mut self) {
        // A bond's device learns here that a member has come or gone.
        self.ports.iter_mut().flatten().for_each(|port| port.ring.device().note_link_change());
        self.maintain_devices(true);
        let Some(network) = &mut self.network else { return };
        for port in self.ports.iter_mut().flatten() {
            let opened = port.ring.link();
            let link = network
                .netlink
                .link(opened.index)
                .ok()
                .filter(|link| (link.mtu, link.mac) == (opened.mtu, opened.mac));
            port.condemned |= link.is_none();
            port.link_running = link.is_some_and(|link| link.running);
            port.ring
                .set_own_addresses(&network.netlink.addresses(opened.index).unwrap_or_default());
        }
    }
}
