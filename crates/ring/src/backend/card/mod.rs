//! A device on a card's queue pair: any data path, under any control plane.

mod direct;
pub(super) mod ipoib;
mod parts;
mod plan;
mod recovery;
pub(super) mod vlan;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use shunt_device::{
    Capabilities, Counters, Delivery, Device, FlowKey, Frame, Health, MemoryKey, Pacing, Received,
    SendError,
};

pub(crate) use self::direct::{DirectMemory, DirectQueues};
pub(super) use self::parts::{Control, Notice, Queues};
pub(super) use self::plan::{Buffers, Features, Plan};
use self::recovery::Status;

pub(super) struct CardDevice<C: Control, Q> {
    // Fields drop in this order, so the card is done with the buffers before they are unmapped.
    rules: HashMap<FlowKey, C::Rule>,
    pub(super) control: C,
    pub(super) queues: Q,
    capabilities: Capabilities,
    status: Status,
    pacing: Option<Pacing>,
    send_full: u64,
    /// How many sends had been posted at the last housekeeping, to tell when the queue is idle.
    posted_before: u64,
}

impl<C: Control, Q: Queues> CardDevice<C, Q> {
    /// Takes a queue pair from the reset state into service.
    pub(super) fn start(
        control: C,
        queues: Q,
        capabilities: Capabilities,
        link_up: bool,
    ) -> io::Result<Self> {
        let mut device = Self {
            rules: HashMap::new(),
            control,
            queues,
            capabilities,
            status: Status::new(link_up),
            pacing: None,
            send_full: 0,
            posted_before: 0,
        };
        device.bring_up()?;
        Ok(device)
    }

    #[inline(never)]
    fn send_any(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        match self.queues.send(frame) {
            Err(SendError::Full) => self.send_when_full(frame),
            outcome => outcome,
        }
    }

    /// Completions are read only here and in housekeeping, which keeps them off the usual send.
    #[cold]
    fn send_when_full(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        self.queues.reap();
        let mut outcome = self.queues.send(frame);
        if outcome == Err(SendError::Full) {
            self.reclaim();
            outcome = self.queues.send(frame);
        }
        self.send_full += u64::from(outcome == Err(SendError::Full));
        outcome
    }

    /// Asks for every outstanding send to complete, and frees those that have.
    fn reclaim(&mut self) {
        self.queues.signal();
        self.queues.flush();
        self.control.after_doorbell();
        self.queues.reap();
    }
}

impl<C: Control, Q: Queues> Device for CardDevice<C, Q> {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    #[inline(always)]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if self.queues.send_quickly(frame) { Ok(()) } else { self.send_any(frame) }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if self.queues.flush() {
            self.control.after_doorbell();
        }
    }

    #[inline(always)]
    fn receive(&mut self) -> Option<Received<'_>> {
        if C::STEPPED && !self.queues.has_received() {
            self.control.before_poll();
        }
        let frame = self.queues.receive()?;
        Some(Received { system_time: self.control.system_time(frame.hardware_time), ..frame })
    }

    fn finish_sends(&mut self) {
        if self.await_completions() && self.queues.has_unsignalled_sends() {
            self.control.round_trip();
        }
    }

    fn paced_backlog(&mut self) -> Option<Duration> {
        self.longest_backlog()
    }

    fn catch_up(&mut self) {
        self.control.catch_up();
    }

    fn hold_backlog(&mut self, bytes: usize) {
        self.control.hold_backlog(bytes);
    }

    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        let Entry::Vacant(place) = self.rules.entry(*flow) else {
            return Err(io::ErrorKind::AlreadyExists.into());
        };
        // The card merges equal rules of all processes into one, which has a single tag.
        let shareable = delivery == Delivery::Shared || flow.local.0.is_multicast();
        place.insert(self.control.add_rule(flow, delivery, if shareable { 0 } else { tag })?);
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        let rule = self.rules.remove(flow).ok_or(io::ErrorKind::NotFound)?;
        self.control.remove_rule(rule)
    }

    fn arm(&mut self) -> bool {
        let wakeups = self.control.read_wakeups();
        self.queues.arm(wakeups) && self.control.before_sleep() && !self.queues.has_received()
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.control.wake_fd()
    }

    fn rule_handles(&self, flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        self.rules.get(flow).and_then(|rule| self.control.rule_handle(rule)).into_iter().collect()
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.control.keep_alive_fds()
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        self.control.maintain(thorough);
        if self.status.is_running() {
            let posted = self.queues.counters().send_wqes;
            if std::mem::replace(&mut self.posted_before, posted) == posted {
                self.reclaim();
            } else {
                self.queues.reap();
            }
            self.queues.refill();
        }
        if thorough {
            self.control.count_drops(self.queues.take_was_full());
        }
        self.recover(thorough)
    }

    fn counters(&self) -> Counters {
        let counters = self.queues.counters();
        let receive_drops = counters.receive_drops + self.control.receive_drops();
        Counters { send_full: self.send_full, receive_drops, ..counters }
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        if !Q::GATHERS {
            return None;
        }
        // SAFETY: the caller's promise is passed on.
        let key = unsafe { self.control.register(memory, false) };
        key.inspect_err(|error| tracing::debug!("sends will be copied: {error}")).ok()
    }

    fn deregister(&mut self, key: MemoryKey) {
        if Q::GATHERS {
            self.await_sends();
            self.control.deregister(key);
        }
    }

    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()> {
        if !self.capabilities.pacing {
            return Err(io::ErrorKind::Unsupported.into());
        }
        if pacing != self.pacing {
            match pacing {
                _ if self.status.is_running() => self.control.pace(pacing)?,
                // Only a running card can say whether it takes the rate.
                Some(_) => return Err(io::ErrorKind::NetworkDown.into()),
                None => {}
            }
        }
        self.pacing = pacing;
        self.queues.set_paced(pacing.is_some());
        Ok(())
    }

    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.control.hardware_nanos(ticks).filter(|_| self.capabilities.hardware_time)
    }

    fn system_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.control.system_nanos(ticks).filter(|_| self.capabilities.hardware_time)
    }
}
