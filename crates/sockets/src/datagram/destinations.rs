//! The destinations that a socket has sent to, and which of them it can reach without the kernel.

use shunt_ring::Headers;
use shunt_stats::Reason;
use shunt_sys::Result;

use super::ancillary::Overrides;
use crate::address::Name;
use crate::network::Neighbour;
use crate::socket::Socket;
use crate::{HashMap, MILLISECOND, SECOND, SocketId, Stack};

/// When there are more, all are forgotten and those in use are learnt again.
const MOST_DESTINATIONS: usize = 4096;
/// The most that are looked up again at once; the others are when they are next used.
const MOST_REFRESHED: usize = 64;
const LONGEST_RETRY_DELAY: u64 = 2 * SECOND;
/// Connection tracking forgets a UDP flow that it has not seen for 30 s.
const TRACKING_REFRESH: u64 = 20 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) name: Name,
    pub(super) overrides: Overrides,
}

pub(super) struct Fast {
    pub(super) headers: Headers,
    pub(super) port: usize,
    pub(super) longest_payload: usize,
    pub(super) neighbour: Neighbour,
    /// It has been sent to since the service thread last looked.
    pub(super) used: bool,
}

pub(super) enum State {
    /// The kernel has not sent to it yet.
    Untried,
    /// The kernel has. It is looked up at its next use after `at`.
    Approved {
        at: u64,
        delay: u64,
    },
    Fast(Fast),
}

pub(super) struct Destination {
    key: Key,
    pub(super) state: State,
    approved_at: u64,
}

/// A send that the kernel is making to an untried destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trial {
    index: u32,
    epoch: u32,
}

#[derive(Default)]
pub(super) struct Destinations {
    pub(super) list: Vec<Destination>,
    /// One more than the index of the last one used that has no overrides.
    recent: usize,
    pub(super) indices: HashMap<Key, usize>,
    epoch: u32,
    pub(super) trial: Option<Trial>,
    refreshed_at: u64,
}

impl Destinations {
    pub(super) fn clear(&mut self) {
        *self = Self { epoch: self.epoch.wrapping_add(1), ..Self::default() };
    }

    pub(super) fn any_is_fast(&self) -> bool {
        self.list.iter().any(|destination| matches!(destination.state, State::Fast(_)))
    }

    /// The destination last used without overrides, if it is `name`'s and is fast.
    #[inline(always)]
    pub(super) fn recent(&mut self, name: Name) -> Option<&mut Fast> {
        match self.list.get_mut(self.recent.wrapping_sub(1))? {
            Destination { key, state: State::Fast(fast), .. }
                if key.name.family == name.family && (name.family == 0 || key.name == name) =>
            {
                Some(fast)
            }
            _ => None,
        }
    }

    pub(super) fn note_use(&mut self, index: usize) {
        if self.list[index].key.overrides.version == 0 {
            self.recent = index + 1;
        }
    }

    /// Has the kernel's next send decide whether the destination at `index` is approved.
    pub(super) fn put_on_trial(&mut self, index: usize) {
        self.trial = Some(Trial { index: index as u32, epoch: self.epoch });
    }

    pub(super) fn index_of(&mut self, key: Key) -> usize {
        if self.list.len() == MOST_DESTINATIONS && !self.indices.contains_key(&key) {
            self.clear();
        }
        *self.indices.entry(key).or_insert_with(|| {
            self.list.push(Destination { key, state: State::Untried, approved_at: 0 });
            self.list.len() - 1
        })
    }
}

impl Stack {
    /// The kernel has sent or received for an adopted socket.
    pub(crate) fn after_kernel_transfer(
        &mut self,
        id: SocketId,
        trial: Option<Trial>,
        result: Result<usize>,
    ) {
        let now = self.clock.now();
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Some(datagram) = socket.datagram() else { return };
        if datagram.kernel_events != 0 {
            datagram.recheck_kernel(fd);
        }
        let Destinations { list, epoch, .. } = &mut datagram.destinations;
        if let Some(destination) = trial
            .filter(|trial| result.is_ok() && trial.epoch == *epoch)
            .and_then(|trial| list.get_mut(trial.index as usize))
        {
            (destination.state, destination.approved_at) =
                (State::Approved { at: 0, delay: MILLISECOND }, now);
        }
        // Its first send gives an unbound socket a port.
        if datagram.options.local.port() == 0 {
            self.reread_datagram_options(id);
        }
        self.note_kernel_message(id);
    }

    #[cold]
    pub(super) fn resolve_destination(&mut self, id: SocketId, index: usize) {
        let Some(key) =
            self.datagram(id).and_then(|datagram| Some(datagram.destinations.list.get(index)?.key))
        else {
            return;
        };
        let _raised = self.host.raise();
        let (resolved, now) = (self.resolve_fast(id, key), self.clock.now());
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let Some(destination) =
            socket.datagram().and_then(|datagram| datagram.destinations.list.get_mut(index))
        else {
            return;
        };
        match resolved {
            Ok(fast) => {
                let port = fast.port;
                destination.state = State::Fast(fast);
                Self::port(&mut self.ports, port)
                    .inspect(|port| socket.note_accelerated(&port.ring.link().name));
            }
            Err(reason) => {
                let delay = match destination.state {
                    State::Approved { delay, .. } if reason != Reason::Opening => {
                        (2 * delay).min(LONGEST_RETRY_DELAY)
                    }
                    _ => MILLISECOND,
                };
                destination.state = State::Approved { at: now + delay, delay };
                socket.note_refusal(reason);
            }
        }
    }

    /// Looks the destinations up again, after a change that may concern them.
    pub(crate) fn refresh_destinations(&mut self, id: SocketId) {
        let Some(datagram) = self.datagram(id) else { return };
        let mut refreshed = Vec::new();
        for (index, destination) in datagram.destinations.list.iter_mut().enumerate() {
            match destination.state {
                State::Untried => continue,
                State::Fast(_) if refreshed.len() < MOST_REFRESHED => refreshed.push(index),
                _ => {}
            }
            destination.state = State::Approved { at: 0, delay: MILLISECOND };
        }
        refreshed.into_iter().for_each(|index| self.resolve_destination(id, index));
    }

    /// Follows what the kernel does not announce: path MTUs, and on older kernels local members.
    pub(super) fn age_destinations(&mut self, id: SocketId, now: u64) {
        let (Some(network), Some(datagram)) =
            (&mut self.network, self.sockets.get_mut(id).and_then(Socket::datagram))
        else {
            return;
        };
        let (destinations, mut any_used) = (&mut datagram.destinations, false);
        if now - destinations.refreshed_at
            < if network.monitor.reports_membership() { SECOND } else { 0 }
        {
            return;
        }
        destinations.refreshed_at = now;
        let tracked = network.policy.filters_input || network.policy.filters_output;
        for destination in &mut destinations.list {
            let State::Fast(fast) = &mut destination.state else { continue };
            if std::mem::take(&mut fast.used) {
                any_used = true;
                network.keep_fresh(fast.neighbour, now);
            }
            if tracked && now - destination.approved_at > TRACKING_REFRESH {
                destination.state = State::Untried;
            }
        }
        if any_used {
            self.refresh_destinations(id);
        }
    }
}
