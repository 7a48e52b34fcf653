//! The rings of paced sockets, which stay open until they have sent what they hold.

use std::time::Duration;

use rustix::thread::{Timespec, nanosleep};
use shunt_device::{Device, Pacing};
use shunt_stats::Reason;
use shunt_sys::Clock;

use super::RingSlot;
use crate::socket::Socket;
use crate::{SocketId, Stack};

impl RingSlot {
    /// Whether it has a paced backlog that is still worth waiting for.
    fn lingers(&mut self, now: u64) -> bool {
        let backlog = self.ring.device().paced_backlog();
        let deadline = now + backlog.unwrap_or_default().as_micros() as u64;
        now < *self.lingers_until.get_or_insert(deadline) && backlog.is_some()
    }
}

impl Stack {
    /// The ring that a socket sends on: the `shared` one, or its own if it is paced.
    pub(crate) fn sending_port(&mut self, id: SocketId, shared: usize) -> Result<usize, Reason> {
        let Some(pacing) = self.sockets.get(id).and_then(|socket| socket.pacing) else {
            return Ok(shared);
        };
        let ring = &mut Self::port(&mut self.ports, shared).ok_or(Reason::NoDevice)?.ring;
        if !ring.device().capabilities().pacing {
            return Err(Reason::Pacing);
        }
        let link = ring.link().clone();
        let index = match self.find_port(link.index, Some(id)) {
            Some(index) => index,
            None => {
                self.install(self.host.open_device(&link, 0), link, Some((id, Pacing::default())))?
            }
        };
        let port = Self::port(&mut self.ports, index)
            .filter(|port| port.is_serviceable())
            .ok_or(Reason::DeviceFailed)?;
        if port.paced != Some((id, pacing)) {
            port.ring.device().pace(Some(pacing)).map_err(|_| Reason::Pacing)?;
            port.paced = Some((id, pacing));
        }
        Ok(index)
    }

    /// Closes the rings of a socket that no longer sends on them, once they have sent what they hold.
    pub(crate) fn close_paced_ring(&mut self, id: SocketId) {
        let now = self.clock.now();
        for port in self.ports.iter_mut().flatten().filter(|port| port.is_for(Some(id))) {
            port.lingers(now);
        }
        self.close_drained_rings();
    }

    pub(crate) fn close_drained_rings(&mut self) {
        let now = self.clock.now();
        self.close_ports(|port| port.lingers_until.is_some() && !port.lingers(now));
    }

    /// The longest that the rings which no socket uses any more may take to send what they hold.
    pub fn paced_wait(&mut self) -> Duration {
        let now = Clock::exact();
        let waits = self.ports.iter_mut().flatten().filter_map(|port| {
            let (id, _) = port.paced?;
            if port.is_for(Some(id)) && self.sockets.get(id).is_some_and(Socket::is_adopted) {
                return None;
            }
            port.ring.device().maintain(false);
            port.lingers(now).then(|| port.lingers_until.unwrap_or(now) - now)
        });
        Duration::from_micros(waits.max().unwrap_or(0))
    }

    /// The rings are about to go, with the process or its namespace. No socket may be adopted.
    pub(crate) fn await_paced_sends(&mut self) {
        const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        for port in self.ports.iter_mut().flatten().filter(|port| port.paced.is_some()) {
            while port.lingers(Clock::exact()) {
                let _ = nanosleep(&NAP);
                port.ring.device().maintain(false);
            }
        }
    }
}
