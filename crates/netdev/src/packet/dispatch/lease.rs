//! A process's lease on one of a dispatcher's rings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::net::{bind, connect};
use rustix::thread::{Timespec, nanosleep};
use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_sys::{Clock, Errno, HiddenFd, Result};

use super::board::Board;
use super::{MOST_RINGS, MOST_RULES, RING_LEN, SLOT_LEN, greeting, name};
use crate::OpenError;
use crate::error::Step;
use crate::packet::ring::ReceiveRing;
use crate::packet::socket::PacketSocket;
use crate::rules::{Key, Rules};

/// Starts a process that calls [`dispatch`](super::dispatch) with a copy of this socket.
pub type Launcher<'a> = &'a dyn Fn(BorrowedFd<'_>) -> Result<()>;

/// Seconds. Among a thousand busy processes, a dispatcher can wait long for a core.
const PATIENCE: i64 = 10;
/// A dispatcher that is just ending closes the connections that it has not answered.
const ATTEMPTS: usize = 2;
const RETRY_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// With more connections than this, a burst is likely to overrun so small a ring.
const MOST_CONNECTIONS: u32 = 64;

#[derive(Debug)]
pub(crate) struct Lease {
    channel: HiddenFd,
    index: u32,
    board: Board,
    /// The ring has been asked to hold datagrams, which it cannot.
    pub(crate) is_wanted_for_udp: bool,
}

impl Lease {
    /// Leases a ring, from a new dispatcher if there is none.
    pub(crate) fn take(
        ifindex: u32,
        launch: Launcher<'_>,
    ) -> Result<(Self, ReceiveRing, Rules), OpenError> {
        let ask = |_| {
            let channel = reach(ifindex, launch)?;
            greeting::send(channel.as_fd(), 0, &[])?;
            greeting::await_input(channel.as_fd(), PATIENCE)?;
            Ok((greeting::receive(channel.as_fd())?, channel))
        };
        let is_answer = |it: &Result<_>| !matches!(it, Err(Errno::PIPE | Errno::CONNRESET));
        let answer = (0..ATTEMPTS).map(ask).find(is_answer).unwrap_or(Err(Errno::CONNRESET));
        let ((index, [socket, rules, board]), channel) = answer.step("lease a ring")?;
        if index as usize >= MOST_RINGS {
            return Err(Errno::PROTO).step("lease a ring");
        }
        let keep = |fd| HiddenFd::duplicate(fd).step("keep a descriptor");
        let (socket, rules) = (keep(socket)?, Rules::shared(keep(rules)?, MOST_RULES));
        let lease = Self { channel, index, board: Board::map(board)?, is_wanted_for_udp: false };
        Ok((lease, ReceiveRing::take_over(PacketSocket::from(socket), SLOT_LEN, RING_LEN)?, rules))
    }

    /// A frame goes to one ring of the group, and only a connection is sure to be one process's.
    pub(crate) fn steer(
        &self,
        rules: &Rules,
        flow: &FlowKey,
        delivery: Delivery,
    ) -> io::Result<()> {
        if flow.protocol != Protocol::Tcp || delivery != Delivery::Exclusive {
            let problem = "a leased ring receives only TCP";
            return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
        }
        let key = Key::new(flow)?;
        // The rule is counted first, in case the process is killed in between.
        self.rule_count().fetch_add(1, SeqCst);
        rules.set(&key, self.index).inspect_err(|_| _ = self.rule_count().fetch_sub(1, SeqCst))
    }

    pub(crate) fn unsteer(&self, rules: &Rules, flow: &FlowKey) -> io::Result<()> {
        rules.remove(&Key::new(flow)?)?;
        let _ = self.rule_count().fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        Ok(())
    }

    /// Whether the process needs more than a leased ring offers.
    pub(crate) fn is_outgrown(&self) -> bool {
        self.is_wanted_for_udp || self.rule_count().load(Relaxed) > MOST_CONNECTIONS
    }

    /// How many leases its dispatcher has granted.
    pub(crate) fn lessees(&self) -> usize {
        self.board.counts().leases.load(Relaxed) as usize
    }

    /// Whether the dispatcher has ended. Costs one system call.
    pub(crate) fn has_lapsed(&self) -> bool {
        greeting::await_input(self.channel.as_fd(), 0).is_ok()
    }

    fn rule_count(&self) -> &AtomicU32 {
        &self.board.counts().rules[self.index as usize]
    }
}

impl AsFd for Lease {
    /// The lease lasts while any process holds a copy of this.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// Connects to the interface's dispatcher. Whoever binds its address first starts it.
fn reach(ifindex: u32, launch: Launcher<'_>) -> Result<HiddenFd> {
    let (address, channel) = (name::of_dispatcher(ifindex)?, name::new_socket()?);
    let deadline = Clock::exact() + PATIENCE as u64 * 1_000_000;
    let mut has_launched = false;
    while Clock::exact() < deadline {
        match connect(&channel, &address) {
            Ok(()) => return greeting::peer_of_this_user(channel.as_fd()).map(|_| channel),
            Err(Errno::CONNREFUSED | Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
        let listener = name::new_socket()?;
        if bind(&listener, &address).is_ok() {
            if std::mem::replace(&mut has_launched, true) {
                return Err(Errno::CONNREFUSED);
            }
            launch(listener.as_fd())?;
        }
        drop(listener);
        let _ = nanosleep(&RETRY_PAUSE);
    }
    Err(Errno::TIMEDOUT)
}
