//! The card, and the steps that drive it.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use shunt_device::Health;
use shunt_sys::realtime_nanos;

use crate::cq::{Completion, Cq};
use crate::doorbell::Rang;
use crate::fabric::Fabric;
use crate::fault::Faults;
use crate::qp::Qp;
use crate::regions::Regions;
use crate::send::Scratch;
use crate::steering::{Destination, Steering};
use crate::wake::Wake;
use crate::{Config, Error, Execution, Fault, Halves, Port, QpState, Violation};

/// The most frames that one step takes from the port.
const BURST: usize = 32;

/// Something that a card reports outside its completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The link went down.
    PortDown,
    /// The link came up.
    PortUp,
    /// The CQ with this number overran, and completes nothing more.
    CqError(u32),
    /// The QP with this number went to the error state without an error completion.
    QpFatal(u32),
    /// The card is dead.
    DeviceFatal,
}

/// Totals since the card was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Doorbells noticed.
    pub doorbells: u64,
    /// Of those, the BlueFlame copies, each compared with its queue.
    pub blueflames: u64,
    /// Send WQEs executed, NOPs included.
    pub wqes: u64,
    /// Of those, the LSO ones.
    pub lso_wqes: u64,
    /// And the multi-packet ones.
    pub multi_packet_wqes: u64,
    /// Frames sent.
    pub frames_sent: u64,
    /// Requests served for reliable connections.
    pub requests_served: u64,
    /// Frames written to receive buffers.
    pub frames_received: u64,
    /// Frames dropped for want of a receive WQE, or of room to wait for one in the port.
    pub out_of_buffer: u64,
    /// Times that a rate limit was set or lifted.
    pub rate_changes: u64,
    /// The driver's mistakes.
    pub violations: u64,
}

/// How many objects exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Objects {
    /// Completion queues.
    pub cqs: usize,
    /// Queue pairs.
    pub qps: usize,
    /// Registered regions.
    pub regions: usize,
    /// Flow rules.
    pub rules: usize,
}

/// The state that all of a card's QPs share.
#[derive(Debug)]
pub(crate) struct Core {
    pub(crate) config: Config,
    pub(crate) cqs: Vec<Cq>,
    pub(crate) regions: Regions,
    pub(crate) faults: Faults,
    pub(crate) counters: Counters,
    pub(crate) link_up: bool,
    /// `CLOCK_REALTIME` when the card's clock read zero.
    pub(crate) epoch: u64,
    carrier: bool,
    events: VecDeque<Event>,
    first_violation: Option<Violation>,
    pub(crate) wake: Wake,
    /// What has been sent, while capturing.
    pub(crate) captured: Option<Vec<Vec<u8>>>,
}

/// A software ConnectX with one port. The crate's documentation says how to drive it.
pub struct Card {
    pub(crate) core: Core,
    pub(crate) qps: Vec<Qp>,
    pub(crate) steering: Steering,
    pub(crate) port: Box<dyn Port>,
    pub(crate) execution: Execution,
    pub(crate) scratch: Scratch,
    pub(crate) destinations: Vec<Destination>,
    pub(crate) fabric: Fabric,
    pub(crate) next_cq: u32,
    pub(crate) next_qp: u32,
}

impl Card {
    /// How fast the clock in completions ticks.
    pub const CLOCK_KHZ: u64 = 1_000_000;

    /// A card with nothing on it.
    pub fn new(config: Config, port: impl Port + 'static) -> Result<Self, Error> {
        if !matches!(config.min_inline, 0 | 18) {
            return Err(Error::Invalid("the minimum inline header is 0 or 18 bytes"));
        }
        let core = Core {
            config,
            cqs: Vec::new(),
            regions: Regions::default(),
            faults: Faults::default(),
            counters: Counters::default(),
            link_up: true,
            epoch: realtime_nanos(),
            carrier: true,
            events: VecDeque::new(),
            first_violation: None,
            captured: None,
            wake: Wake::new(&port.wake_fds())?,
        };
        Ok(Self {
            core,
            qps: Vec::new(),
            steering: Steering::default(),
            port: Box::new(port),
            execution: Execution::Prompt,
            scratch: Scratch::new(config.lso_limit),
            destinations: Vec::with_capacity(8),
            next_cq: 4,
            next_qp: 0,
            fabric: Fabric::default(),
        })
    }

    /// Reads the send registers, and executes what they announce.
    #[inline(never)]
    pub fn after_doorbell(&mut self) {
        let budget = self.execution.budget();
        self.execute(budget);
    }

    /// Moves arrived frames into receive queues, and carries on with sends that had to wait.
    #[inline(never)]
    pub fn before_poll(&mut self) {
        if self.fabric.is_joined() {
            self.endpoint().serve();
        }
        if !self.qps.iter().all(Qp::is_idle) {
            self.after_doorbell();
        }
        self.receive();
    }

    /// Reads the arming registers and prepares [`wake_fd`](Self::wake_fd). Returns false if there
    /// is a completion event to take or a frame to poll for, so the caller must not sleep.
    #[inline(never)]
    pub fn before_sleep(&mut self) -> bool {
        if self.execution != Execution::Held {
            self.execute(usize::MAX);
        }
        self.take_armings();
        if self.core.cqs.iter().any(|cq| cq.pending_events != 0) {
            return false;
        }
        self.core.wake.lower();
        if self.core.faults.fatal {
            self.receive();
        }
        self.port.arm()
    }

    /// Housekeeping. Only a `thorough` call, due about ten times a second, asks after the link.
    #[inline(never)]
    pub fn maintain(&mut self, thorough: bool) {
        match self.port.maintain(thorough) {
            Health::Failed => self.inject(Fault::Fatal),
            health => self.core.carrier = health == Health::Up,
        }
        self.core.update_link();
        if thorough {
            self.core.counters.out_of_buffer += self.port.take_drops();
            self.forget_retired_rules();
        }
        self.after_doorbell();
    }

    /// Has the port keep frames that arrive while the card is not stepped or has no receive WQE, as
    /// many as the kernel would keep in socket buffers of `bytes`.
    pub fn hold_backlog(&mut self, bytes: usize) {
        self.port.hold_backlog(bytes);
    }

    /// Executes up to `budget` rung WQEs whatever the [`Execution`], and says how many it did.
    #[inline]
    pub fn execute(&mut self, budget: usize) -> usize {
        if self.core.faults.fatal {
            return 0;
        }
        let mut done = 0;
        for index in 0..self.qps.len() {
            let qp = &mut self.qps[index];
            let rang = qp.take_doorbell(self.core.config.concurrent);
            self.core.counters.doorbells += u64::from(rang != Rang::No);
            self.core.counters.blueflames += u64::from(rang == Rang::BlueFlame);
            if qp.executed != qp.rung {
                done += self.run_send_queue(index, budget - done);
            }
            let qp = &mut self.qps[index];
            if let Err(violation) = qp.check_register() {
                qp.bad_doorbell = Some(violation);
            }
            if qp.failed.receive {
                self.core.flush_receives(qp);
            }
        }
        done
    }

    /// Takes frames from the port, and says whether there may be more to take without waiting.
    #[inline(always)]
    pub(crate) fn receive(&mut self) -> bool {
        let Self { core, qps, steering, port, destinations, scratch, .. } = self;
        for _ in 0..BURST {
            let Some(arrival) = port.peek() else { return false };
            let taken = core.take_by_digest(qps, steering, &arrival).is_some()
                || core.take(qps, steering, &arrival, destinations, &mut scratch.message);
            if !taken {
                return false;
            }
            if !port.consume() {
                break;
            }
        }
        true
    }

    /// Chooses when WQEs execute from now on.
    pub fn set_execution(&mut self, execution: Execution) {
        self.execution = execution;
    }

    /// Makes something go wrong.
    pub fn inject(&mut self, fault: Fault) {
        let was_dead = self.core.faults.fatal;
        self.core.faults.add(fault);
        match fault {
            Fault::PortDown | Fault::PortUp => self.core.update_link(),
            Fault::QpFatal => {
                for qp in self.qps.iter_mut().filter(|qp| qp.state != QpState::Reset) {
                    qp.fail(Halves::SEND);
                    self.core.report(Event::QpFatal(qp.number));
                }
            }
            Fault::Fatal if !was_dead => self.core.report(Event::DeviceFatal),
            _ => {}
        }
    }

    /// Obeys arming commands without preparing to sleep.
    pub fn take_armings(&mut self) {
        for index in 0..self.core.cqs.len() {
            if self.core.cqs[index].end_delay() {
                self.core.wake.raise();
            }
            match self.core.cqs[index].take_arming(self.core.config.concurrent) {
                Ok(true) => self.core.wake.raise(),
                Ok(false) => {}
                Err(violation) => self.core.record_violation(violation),
            }
        }
    }

    /// The number of a CQ whose arming has fired, as `ibv_get_cq_event` gives it. The driver adds
    /// one to that CQ's arming sequence number; an arming with a stale number is ignored.
    #[inline(never)]
    pub fn take_completion_event(&mut self) -> Option<u32> {
        let cq = self.core.cqs.iter_mut().find(|cq| cq.pending_events != 0)?;
        cq.pending_events -= 1;
        Some(cq.number)
    }

    /// The oldest asynchronous event not yet taken.
    pub fn take_event(&mut self) -> Option<Event> {
        self.core.events.pop_front()
    }

    /// The descriptor to sleep on after [`before_sleep`](Self::before_sleep).
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.core.wake.fd()
    }

    /// Descriptors that keep the kernel away from steered flows while any process holds a copy.
    pub fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.port.keep_alive_fds()
    }

    /// What kind of card this is.
    pub fn config(&self) -> &Config {
        &self.core.config
    }

    /// The largest IP packet that the port carries.
    pub fn mtu(&self) -> usize {
        self.port.mtu()
    }

    /// Whether the link is up.
    pub fn link_up(&self) -> bool {
        self.core.link_up
    }

    /// Converts a completion's timestamp to nanoseconds of `CLOCK_REALTIME`. For a frame that the
    /// port timed, this is exactly the port's time.
    #[inline]
    pub fn system_time(&self, ticks: u64) -> u64 {
        ticks.wrapping_add(self.core.epoch)
    }

    /// The card's clock now.
    pub fn ticks(&self) -> u64 {
        realtime_nanos().wrapping_sub(self.core.epoch)
    }

    /// Starts keeping a copy of each frame and datagram sent, and returns those kept so far.
    ///
    /// A datagram has 26 bytes in front: 12 of zero, EtherType 0x88b5, then destination QP (4),
    /// Q_Key (4), DLID (2), service level (1) and zero (1), all big-endian.
    pub fn capture(&mut self) -> Vec<Vec<u8>> {
        self.core.captured.replace(Vec::new()).unwrap_or_default()
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.core.counters
    }

    /// How often it has read or written a region whose addresses start at 0, as device memory's do.
    pub fn device_memory_accesses(&self) -> u64 {
        self.core.regions.zero_based_accesses.get()
    }

    /// The driver's first mistake.
    pub fn first_violation(&self) -> Option<Violation> {
        self.core.first_violation
    }

    /// What has been created and not destroyed.
    pub fn objects(&self) -> Objects {
        Objects {
            cqs: self.core.cqs.len(),
            qps: self.qps.len(),
            regions: self.core.regions.count(),
            rules: self.steering.count(),
        }
    }
}

impl Core {
    /// Writes a completion for `qp`, which fails if the queue has overrun.
    #[inline(always)]
    pub(crate) fn complete(&mut self, qp: &mut Qp, cq: u32, completion: Completion) {
        let Some(cq) = self.cqs.iter_mut().find(|candidate| candidate.number == cq) else { return };
        if !cq.overrun {
            match cq.push(&Completion { user_index: qp.user_index, ..completion }) {
                Ok(false) => return,
                Ok(true) => return self.wake.raise(),
                Err(violation) => {
                    let event = Event::CqError(cq.number);
                    self.record_violation(violation);
                    self.report(event);
                }
            }
        }
        if qp.state != QpState::Error {
            qp.enter(QpState::Error);
            self.report(Event::QpFatal(qp.number));
        }
    }

    #[cold]
    pub(crate) fn record_violation(&mut self, violation: Violation) {
        tracing::warn!(%violation, "the model refused the driver's work");
        self.counters.violations += 1;
        self.first_violation.get_or_insert(violation);
    }

    #[cold]
    pub(crate) fn report(&mut self, event: Event) {
        self.events.push_back(event);
        self.wake.raise();
    }

    pub(crate) fn update_link(&mut self) {
        let up = self.carrier && !self.faults.port_down;
        if std::mem::replace(&mut self.link_up, up) != up {
            self.report(if up { Event::PortUp } else { Event::PortDown });
        }
    }
}
