//! A port on a kernel interface, with an optional cable to a second card.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use shunt_device::{Delivery, Health};

use super::cable::{Cable, Sent};
use super::link::{Link, untagged_flow};
use super::{Arrival, Departure, Port};
use crate::Match;

/// Bounds the frames that one change of rules sets aside, however fast they keep coming.
const MOST_SET_ASIDE: usize = 1 << 14;

/// A frame that was read ahead of its turn.
struct SetAside {
    bytes: Vec<u8>,
    trusted: bool,
    system_time: u64,
}

#[derive(Clone, Copy)]
enum Source {
    SetAside,
    Link,
    Cable,
}

/// A port on a `packet` device, which talks to real kernel peers.
///
/// With a cable, frames that the card at the far end steers exclusively take the cable, and all
/// others the interface. A flow's frames stay in order when it moves: what the interface holds is
/// read before what the cable holds, and both are set aside when a flow leaves the cable.
pub struct InterfacePort {
    link: Link,
    cable: Option<Cable>,
    set_aside: VecDeque<SetAside>,
    peeked: Source,
}

impl InterfacePort {
    /// Opens the interface, and joins the cable at `cable`, creating it if need be.
    pub fn open(config: &shunt_netdev::Config, cable: Option<&Path>) -> io::Result<Self> {
        let cable = cable.map(Cable::join).transpose()?;
        let link = Link::open(config)?;
        Ok(Self { link, cable, set_aside: VecDeque::new(), peeked: Source::Link })
    }

    /// Names the kernel's interface for a VLAN, so that the VLAN's rules keep frames from the kernel.
    pub fn add_vlan(&mut self, id: u16, config: &shunt_netdev::Config) -> io::Result<()> {
        self.link.add_vlan(id, config)
    }

    /// Shows the card first fragments, for [`crate::Config::first_fragments`].
    pub fn copy_first_fragments(&mut self) -> io::Result<()> {
        self.link.copy_first_fragments()
    }

    #[inline(always)]
    fn peek_wires(&mut self) -> Option<Arrival<'_>> {
        // The cable is checked first, because any frame sent before the cable's next one is then in
        // the link already.
        let on_cable = self.cable.as_ref().and_then(Cable::arrival);
        if self.link.ready() {
            self.peeked = Source::Link;
            return Some(self.link.arrival());
        }
        self.peeked = Source::Cable;
        on_cable
    }
}

impl From<Arrival<'_>> for SetAside {
    fn from(Arrival { bytes, trusted, system_time, .. }: Arrival<'_>) -> Self {
        Self { bytes: bytes.to_vec(), trusted, system_time }
    }
}

impl Port for InterfacePort {
    fn mtu(&self) -> usize {
        self.link.mtu
    }

    fn transmit(&mut self, frame: &Departure<'_>) -> bool {
        match self.cable.as_mut().map(|cable| cable.send(frame)) {
            Some(Sent::Yes) => true,
            Some(Sent::NoRoom) => {
                self.maintain(false);
                false
            }
            Some(Sent::NotSteered) | None => self.link.transmit(frame.bytes),
        }
    }

    fn peek(&mut self) -> Option<Arrival<'_>> {
        if self.set_aside.is_empty() {
            return self.peek_wires();
        }
        self.peeked = Source::SetAside;
        let &SetAside { ref bytes, trusted, system_time } = self.set_aside.front()?;
        Some(Arrival { bytes, trusted, can_wait: true, system_time, digest: None })
    }

    fn consume(&mut self) -> bool {
        match self.peeked {
            Source::SetAside => drop(self.set_aside.pop_front()),
            Source::Link => self.link.consume(),
            Source::Cable => self.cable.iter_mut().for_each(Cable::consume),
        }
        // A look at the cable's next slot is a cache miss.
        !matches!(self.peeked, Source::Cable)
    }

    fn steer(&mut self, matches: &Match, delivery: Delivery) -> io::Result<()> {
        self.link.steer(matches, delivery)?;
        if let (Some(cable), Some(flow)) = (&mut self.cable, untagged_flow(matches))
            && delivery == Delivery::Exclusive
        {
            cable.announce(flow.into());
        }
        Ok(())
    }

    fn unsteer(&mut self, matches: &Match) -> io::Result<()> {
        let released = self.link.unsteer(matches);
        let Some(flow) = untagged_flow(matches).filter(|_| self.cable.is_some()) else {
            return released;
        };
        while self.set_aside.len() < MOST_SET_ASIDE {
            let Some(frame) = self.peek_wires().map(SetAside::from) else { break };
            self.consume();
            self.set_aside.push_back(frame);
        }
        let mut withdrawn = Vec::new();
        if let Some(cable) = &mut self.cable {
            cable.withdraw(flow.into(), |arrival| withdrawn.push(SetAside::from(arrival)));
        }
        // The kernel may deliver late a frame that was sent before those on the cable. Unless
        // another rule also matches the flow, all of its frames in the link are older than the
        // cable's.
        if !withdrawn.is_empty() && !self.link.takes(flow.into()) {
            while self.set_aside.len() < MOST_SET_ASIDE && self.link.ready() {
                self.set_aside.push_back(self.link.arrival().into());
                self.link.consume();
            }
        }
        self.set_aside.extend(withdrawn);
        released
    }

    fn hold_backlog(&mut self, bytes: usize) {
        self.link.hold_backlog(bytes);
    }

    fn take_drops(&mut self) -> u64 {
        self.link.take_drops()
    }

    /// The kernel may be preempted between running the filter on a frame and putting it in the
    /// ring.
    fn lateness_micros(&self) -> u64 {
        1_000_000
    }

    fn arm(&mut self) -> bool {
        self.set_aside.is_empty() && self.cable.as_mut().is_none_or(Cable::arm) && self.link.arm()
    }

    fn wake_fds(&self) -> Vec<BorrowedFd<'_>> {
        let mut fds = self.link.wake_fds();
        fds.extend(self.cable.as_ref().map(Cable::wake_fd));
        fds
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.link.keep_alive_fds()
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        if let Some(cable) = &mut self.cable {
            cable.maintain(|stranded| _ = self.link.transmit(stranded));
        }
        self.link.maintain(thorough)
    }
}
