//! A queue pair as a device: any data path, under any control plane.

mod recovery;
mod send_times;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use shunt_cq_mgr::{Framing, Reaper, ReceiveSlots, Receiver};
use shunt_device::{
    Capabilities, Commands, Counters, Delivery, Device, Doorbell, Errand, FlowKey, Frame, Health,
    Kept, MemoryKey, Occupancy, Pacing, Received, SendError,
};
use shunt_netlink::Mac;
use shunt_verbs::DeviceMemory;

use self::recovery::{DRAIN_MICROS, Status};
use self::send_times::SendTimes;
use crate::direct::DeviceRing;
use crate::{Buffers, Control, DataPath, IpoibPeer, Link, Outbound, Parts, Plan};

/// A send queue and a receive queue on a card, with their buffers and their flow rules.
pub struct QueuePair<C: Control, D: DataPath, S: ReceiveSlots = <D as DataPath>::Slots> {
    // Fields drop in this order, so the card is done with the buffers before they are unmapped.
    path: D,
    reaper: Reaper<D::Completions>,
    control: C,
    receiver: Receiver<D::Completions, S>,
    out: Outbound,
    gate: Gate,
    status: Status,
    send_full: u64,
    send_times: SendTimes,
    /// How many sends had been posted at the last housekeeping, to tell when the queue is idle.
    posted_before: u64,
}

/// Which sends are accepted. The default accepts none.
#[derive(Default)]
struct Gate {
    is_open: bool,
    /// Frames shorter than this may take the fast path. It is 0 on a VLAN and on IPoIB.
    fast_below: u8,
}

impl<C: Control, D: DataPath, S: ReceiveSlots> QueuePair<C, D, S> {
    /// Takes a queue pair from the reset state into service. `plan` is the one that sized `parts`.
    pub fn start(
        control: C,
        parts: Parts<D, S>,
        plan: &Plan,
        link: Link,
        link_up: bool,
    ) -> io::Result<Self> {
        let Parts { path, sent, slots, received, buffers: Buffers { send, receive, key } } = parts;
        let framing = match link {
            Link::Ethernet => Framing::ethernet(0),
            Link::Vlan(id) => Framing::ethernet(id),
            Link::Ipoib(_) => Framing::IPOIB,
        };
        // SAFETY: the parts were made together, with a slot for each receive buffer.
        let receiver =
            unsafe { Receiver::new(received, slots, receive, plan.receive_batch(), framing) };
        let mut queue_pair = Self {
            path,
            reaper: Reaper::new(sent),
            control,
            receiver,
            out: Outbound {
                plan: *plan,
                link,
                buffers: send,
                key,
                device_ring: None,
                pacing: None,
                doorbells: 0,
            },
            gate: Gate::default(),
            status: Status::new(link_up),
            send_full: 0,
            send_times: SendTimes::default(),
            posted_before: 0,
        };
        queue_pair.bring_up()?;
        Ok(queue_pair)
    }

    /// From now on payloads that would be sent from a buffer are sent from `memory`, while it has room.
    pub(crate) fn sending_from(mut self, memory: Option<DeviceMemory>) -> Self {
        self.out.device_ring = memory.map(|it| Box::new(DeviceRing::new(it, self.out.plan.sends)));
        self
    }

    /// Its control plane.
    pub fn control(&mut self) -> &mut C {
        &mut self.control
    }

    /// Makes an IPoIB neighbour reachable. Frames to it carry the returned destination address.
    pub fn add_ipoib_peer(&mut self, peer: &IpoibPeer) -> io::Result<Mac> {
        match &mut self.out.link {
            Link::Ipoib(peers) => peers.add(peer),
            Link::Ethernet | Link::Vlan(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// How many doorbells it has rung.
    pub fn doorbells(&self) -> u64 {
        self.out.doorbells
    }

    /// Reads send completions, and frees what they cover. The fast path leaves this to housekeeping
    /// and to a send that finds the queue full.
    pub fn reap(&mut self) {
        self.reaper.reap(&mut self.out.buffers, |id, ticks| {
            let mark = self.path.retire(id);
            self.send_times.note_completion(self.path.incomplete().start, ticks);
            mark
        });
        if self.reaper.tally().fault.is_some() {
            self.close();
        }
    }

    /// Asks for every outstanding send to complete, and frees those that have.
    fn reclaim(&mut self) {
        self.path.signal(&self.out);
        self.flush();
        self.reap();
    }

    #[inline(never)]
    fn send_slow(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        match self.post(frame, doorbell) {
            Err(SendError::Full) => self.send_when_full(frame, doorbell),
            outcome => outcome,
        }
    }

    #[cold]
    fn send_when_full(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        for make_room in [Self::reap, Self::reclaim] {
            make_room(self);
            match self.post(frame, doorbell) {
                Err(SendError::Full) => {}
                outcome => return outcome,
            }
        }
        self.send_full += 1;
        Err(SendError::Full)
    }

    #[inline(always)]
    fn post(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        if self.out.device_ring.as_ref().is_some_and(|ring| ring.is_low()) && self.gate.is_open {
            self.reap();
        }
        if !self.gate.is_open {
            return Err(SendError::Down);
        }
        self.path.post(frame, &mut self.out)?;
        if doorbell == Doorbell::Now {
            self.flush();
        }
        Ok(())
    }
}

impl<C: Control, D: DataPath, S: ReceiveSlots> Commands for QueuePair<C, D, S> {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        self.control.steer(flow, delivery, tag)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.control.unsteer(flow)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.control.register(memory) }
    }

    fn deregister(&mut self, key: MemoryKey) {
        self.control.deregister(key);
    }
}

impl<C: Control, D: DataPath, S: ReceiveSlots> Device for QueuePair<C, D, S> {
    fn capabilities(&self) -> Capabilities {
        self.out.plan.capabilities()
    }

    #[inline(always)]
    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        if frame.total_len() < self.gate.fast_below.into()
            && frame.segment_size == 0
            && self.path.post_fast(frame, doorbell)
        {
            self.out.doorbells += u64::from(doorbell == Doorbell::Now);
            return Ok(());
        }
        shunt_sys::cold_path();
        if self.gate.fast_below != 0 && self.path.post_buffered(frame, &mut self.out, doorbell) {
            self.out.doorbells += u64::from(doorbell == Doorbell::Now);
            return Ok(());
        }
        // Only this copy needs an address, so on the fast path the frame stays in registers.
        self.send_slow(&{ *frame }, doorbell)
    }

    fn send_timed(&mut self, frame: &Frame<'_>) -> Result<Option<u64>, SendError> {
        if !self.out.plan.features.clock {
            return self.send_slow(frame, Doorbell::Now).map(|()| None);
        }
        self.path.signal_next();
        if self.post(frame, Doorbell::Later).is_err() {
            self.reclaim();
            self.path.signal_next();
            self.post(frame, Doorbell::Later)
                .inspect_err(|&error| self.send_full += u64::from(error == SendError::Full))?;
        }
        let number = self.path.posted();
        self.send_times.expect(number, 2 * self.out.plan.sends as usize);
        self.path.signal(&self.out);
        self.flush();
        Ok(Some(number))
    }

    fn send_time(&mut self, ticket: u64) -> Poll<Option<u64>> {
        if self.status.owns_sends() {
            self.reap();
        }
        self.send_times.take(ticket, self.path.incomplete().start)
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.path.ring(&mut self.out);
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<Received<'_>> {
        self.receiver.peek(|| self.gate = Gate::default())
    }

    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        !self.receiver.has_completion()
    }

    #[inline(always)]
    fn occupancy(&mut self) -> Occupancy {
        self.receiver.occupancy()
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.receiver.consume();
    }

    #[inline]
    fn can_keep(&mut self) -> bool {
        self.receiver.has_spare(|spares| {
            // SAFETY: the receiver holds the spares, and drops after the control plane.
            let key = unsafe { self.control.register_writable(spares) };
            key.inspect_err(|error| tracing::warn!("zero-copy receives will copy: {error}")).ok()
        })
    }

    #[inline]
    fn keep(&mut self) -> Option<Kept> {
        if self.can_keep() { self.receiver.keep() } else { None }
    }

    fn share(&mut self) -> Option<Arc<Kept>> {
        // This makes the spares at first use. A frame that is shared already needs none.
        self.can_keep();
        self.receiver.share()
    }

    fn unsent(&mut self) -> Range<u64> {
        if self.status.owns_sends() {
            self.reclaim();
        }
        self.path.incomplete()
    }

    fn paced_backlog(&mut self) -> Option<Duration> {
        /// The bytes that a frame occupies on the wire beside its IP packet.
        const FRAMING: u64 = 42;
        let pacing = self.out.pacing.filter(|_| self.status.is_running())?;
        self.reclaim();
        let Counters { send_wqes, total_buffers, .. } = self.counters();
        let bits = 8 * send_wqes.min(total_buffers) * (self.out.plan.features.mtu as u64 + FRAMING);
        let micros = bits * 1000 / u64::from(pacing.kilobits_per_second.max(1));
        (!self.path.incomplete().is_empty()).then(|| Duration::from_micros(micros + DRAIN_MICROS))
    }

    fn catch_up(&mut self) {
        self.control.catch_up();
    }

    fn arm(&mut self) -> bool {
        let wakeups = self.control.read_wakeups();
        self.receiver.arm(wakeups)
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.control.wake_fd()
    }

    fn rule_handles(&self, flow: &FlowKey) -> Vec<(BorrowedFd<'_>, u32)> {
        self.control.rule_handles(flow)
    }

    fn most_waiting(&self) -> usize {
        2 * self.out.plan.receive_slots() as usize
    }

    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        self.control.slow_commands()
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.control.keep_alive_fds()
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        if self.status.is_running() {
            let posted = self.path.posted();
            if std::mem::replace(&mut self.posted_before, posted) == posted {
                self.reclaim();
            } else {
                self.reap();
            }
            self.receiver.refill();
        }
        if thorough {
            self.control.maintain(self.receiver.take_was_full(), self.receiver.tally().completions);
        }
        self.recover(thorough)
    }

    fn slow_readings(&mut self) -> Vec<Errand> {
        self.control.slow_readings()
    }

    fn counters(&self) -> Counters {
        let (sent, received) = (self.reaper.tally(), self.receiver.tally());
        Counters {
            send_wqes: self.path.posted(),
            send_completions: sent.completions,
            receive_completions: received.completions,
            error_completions: sent.errors + received.errors,
            doorbells: self.out.doorbells,
            send_full: self.send_full,
            receive_drops: received.discarded + self.control.receive_drops(),
            free_buffers: (self.out.buffers.free() + self.receiver.idle_buffers()).into(),
            total_buffers: (self.out.plan.sends + self.receiver.total_buffers()).into(),
        }
    }

    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()> {
        if !self.out.plan.features.pacing {
            return Err(io::ErrorKind::Unsupported.into());
        }
        if pacing != self.out.pacing {
            match pacing {
                _ if self.status.is_running() => self.control.pace(pacing)?,
                // Only a running card can say whether it takes the rate.
                Some(_) => return Err(io::ErrorKind::NetworkDown.into()),
                None => {}
            }
        }
        self.out.pacing = pacing;
        Ok(())
    }

    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.control.hardware_nanos(ticks).filter(|_| self.out.plan.features.clock)
    }

    fn system_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.control.system_nanos(ticks).filter(|_| self.out.plan.features.clock)
    }
}
