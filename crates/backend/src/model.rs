//! The `model` device: the mlx5 data path on a software ConnectX.
//!
//! The model has no thread. So its queue pair is wrapped in a device that runs the model after each
//! doorbell and before each poll.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::task::Poll;
use std::time::Duration;

use shunt_cq_mgr::CompletionMemory;
use shunt_device::{
    Capabilities, Commands, Counters, Delivery, Device, Doorbell, FlowKey, Frame, Health, Kept,
    MemoryKey, Occupancy, Pacing, Received, SendError,
};
use shunt_mlx5::wqe::LARGEST_QUEUE;
use shunt_model::{Access, Card, CqLayout, Event, QpRequest, QpState, Rule, RuleId};
use shunt_qp_mgr::{
    Buffers, Control, Direct, DirectMemory, Features, Link, Notice, OpenError, Plan, QueuePair,
    ReceiveMemory, SendMemory, rule_tag,
};
use shunt_settings::{DeviceChoice, Settings};
use shunt_verbs::State;

use crate::Backend;
use crate::error::Cause;

const CQE_SIZE: u32 = 64;
/// The blocks that libmlx5 allots to each send at the default inline limit.
const BLOCKS_PER_SEND: u32 = 4;

/// Implements the listed methods by calling the same ones on another device.
macro_rules! forward {
    ($self:ident: $receiver:ty => $to:expr;
     $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name($self: $receiver, $($argument: $type),*) $(-> $result)? {
            $to.$name($($argument),*)
        })*
    };
}

pub(crate) struct ModelDevice {
    queue_pair: QueuePair<ModelControl, Direct>,
    /// Sends that were refused only because the model had not run yet, and so were tried again.
    retries: u64,
}

struct ModelControl {
    card: Card,
    queue_pair: u32,
    rules: HashMap<FlowKey, RuleId>,
}

pub(crate) fn open(mut card: Card, settings: &Settings) -> Result<Backend, Cause> {
    let config = *card.config();
    let features = Features {
        mtu: card.mtu(),
        port_mtu: card.mtu(),
        queue_depth: LARGEST_QUEUE,
        segmentation: config.lso_limit,
        pacing: config.pacing,
        striding: false,
        multi_packet: config.min_inline == 0,
        clock: config.timestamps,
        counter: config.timestamps,
        node: None,
    };
    let plan = Plan::new(&features, settings);
    let send_blocks = (plan.sends * BLOCKS_PER_SEND).min(LARGEST_QUEUE);
    let sent = card.create_cq(send_blocks - 1, CQE_SIZE)?;
    let received = card.create_cq(plan.receives - 1, CQE_SIZE)?;
    let queues = card.create_qp(&QpRequest {
        send_cq: sent.number,
        receive_cq: received.number,
        send_blocks,
        receive_wqes: plan.receives,
        receive_segments: 1,
    })?;
    let buffers = Buffers::new(&plan, |arena| {
        // SAFETY: the device steps the card only while it also holds the buffers.
        Ok::<_, Cause>(unsafe { card.register(arena, Access::LOCAL_WRITE) }?)
    })?;
    let memory = DirectMemory {
        send: SendMemory {
            ring: queues.send_buffer,
            blocks: queues.send_blocks,
            record: queues.record,
            register: queues.register,
            blueflame_size: queues.blueflame_size,
            number: queues.number,
        },
        receive: ReceiveMemory {
            ring: queues.receive_buffer,
            entries: queues.receive_wqes,
            stride: queues.receive_stride,
            record: queues.record,
        },
        completions: [sent, received].map(completion_memory),
    };
    // SAFETY: the card owns the queues' memory, and the device keeps the two together.
    let parts = unsafe { Direct::parts(memory, buffers, &plan) }.map_err(OpenError::from)?;
    let link_up = card.link_up();
    let control = ModelControl { card, queue_pair: queues.number, rules: HashMap::new() };
    let queue_pair = QueuePair::start(control, parts, &plan, Link::Ethernet, link_up)?;
    Ok(Backend::new(DeviceChoice::Model, ModelDevice { queue_pair, retries: 0 }))
}

fn completion_memory(layout: CqLayout) -> CompletionMemory {
    CompletionMemory {
        ring: layout.buffer,
        entries: layout.cqe_count,
        entry_size: layout.cqe_size,
        record: layout.record,
        page: layout.uar,
        number: layout.number,
    }
}

impl ModelDevice {
    pub(crate) fn card(&mut self) -> &mut Card {
        &mut self.queue_pair.control().card
    }

    /// Does `work`, and then runs the model if that has rung the doorbell.
    fn stepping<T>(&mut self, work: impl FnOnce(&mut QueuePair<ModelControl, Direct>) -> T) -> T {
        let before = self.queue_pair.doorbells();
        let result = work(&mut self.queue_pair);
        if self.queue_pair.doorbells() != before {
            self.card().after_doorbell();
        }
        result
    }
}

impl Commands for ModelDevice {
    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue_pair.register(memory) }
    }

    forward! { self: &mut Self => self.queue_pair;
        fn steer(flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()>;
        fn unsteer(flow: &FlowKey) -> io::Result<()>;
        fn deregister(key: MemoryKey);
    }
}

impl Device for ModelDevice {
    fn capabilities(&self) -> Capabilities {
        // A frame that finds the queue full waits in the model's port.
        Capabilities { receive_depth: None, ..self.queue_pair.capabilities() }
    }

    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        match self.stepping(|inner| inner.send(frame, doorbell)) {
            Err(SendError::Full) => self.retries += 1,
            outcome => return outcome,
        }
        self.card().after_doorbell();
        self.stepping(|inner| inner.send(frame, doorbell))
    }

    fn send_timed(&mut self, frame: &Frame<'_>) -> Result<Option<u64>, SendError> {
        self.stepping(|inner| inner.send_timed(frame))
    }

    fn flush(&mut self) {
        self.stepping(Device::flush);
    }

    fn unsent(&mut self) -> Range<u64> {
        if !self.queue_pair.unsent().is_empty() {
            self.card().after_doorbell();
        }
        self.queue_pair.unsent()
    }

    fn paced_backlog(&mut self) -> Option<Duration> {
        self.queue_pair.paced_backlog()?;
        self.card().after_doorbell();
        self.queue_pair.paced_backlog()
    }

    fn peek(&mut self) -> Option<Received<'_>> {
        if self.queue_pair.is_empty() {
            self.card().before_poll();
        }
        let ticks = self.queue_pair.peek()?.hardware_time;
        let system_time = self.system_nanos(ticks).unwrap_or(0);
        Some(Received { system_time, ..self.queue_pair.peek()? })
    }

    fn occupancy(&mut self) -> Occupancy {
        self.card().before_poll();
        self.queue_pair.occupancy()
    }

    fn hold_backlog(&mut self, bytes: usize) {
        self.card().hold_backlog(bytes);
    }

    fn arm(&mut self) -> bool {
        self.queue_pair.arm() && self.card().before_sleep() && self.queue_pair.is_empty()
    }

    /// Reading the model's events takes no system call, so the queue pair is always thorough.
    fn maintain(&mut self, thorough: bool) -> Health {
        self.card().maintain(thorough);
        self.queue_pair.maintain(true);
        self.card().after_doorbell();
        self.queue_pair.reap();
        self.queue_pair.recover(true)
    }

    fn counters(&self) -> Counters {
        let counters = self.queue_pair.counters();
        Counters { send_full: counters.send_full - self.retries, ..counters }
    }

    forward! { self: &Self => self.queue_pair;
        fn wake_fd() -> BorrowedFd<'_>;
        fn keep_alive_fds() -> Vec<BorrowedFd<'_>>;
    }

    forward! { self: &mut Self => self.queue_pair;
        fn consume();
        fn send_time(ticket: u64) -> Poll<Option<u64>>;
        fn can_keep() -> bool;
        fn keep() -> Option<Kept>;
        fn share() -> Option<std::sync::Arc<Kept>>;
        fn pace(pacing: Option<Pacing>) -> io::Result<()>;
        fn hardware_nanos(ticks: u64) -> Option<u64>;
        fn system_nanos(ticks: u64) -> Option<u64>;
    }
}

impl Commands for ModelControl {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<()> {
        let Entry::Vacant(place) = self.rules.entry(*flow) else {
            return Err(io::ErrorKind::AlreadyExists.into());
        };
        let rule = Rule::new(flow, delivery, rule_tag(flow, delivery, tag).unwrap_or(0));
        place.insert(self.card.create_rule(self.queue_pair, rule)?);
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        let rule = self.rules.remove(flow).ok_or(io::ErrorKind::NotFound)?;
        Ok(self.card.destroy_rule(rule)?)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Option<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        let key = unsafe { self.card.register(memory, Access::READ_ONLY) };
        key.inspect_err(|error| tracing::debug!("sends will be copied: {error}"))
            .ok()
            .map(MemoryKey)
    }

    fn deregister(&mut self, key: MemoryKey) {
        if let Err(error) = self.card.deregister(key.0) {
            tracing::debug!("cannot deregister memory: {error}");
        }
    }
}

impl Control for ModelControl {
    fn enter(&mut self, state: State) -> io::Result<()> {
        let state = match state {
            State::Reset => QpState::Reset,
            State::Init => QpState::Init,
            State::Receiving => QpState::ReadyToReceive,
            State::Sending => QpState::ReadyToSend,
            State::Error => QpState::Error,
        };
        Ok(self.card.modify_qp(self.queue_pair, state)?)
    }

    unsafe fn register_writable(&mut self, memory: NonNull<[u8]>) -> io::Result<MemoryKey> {
        // SAFETY: the caller's promise is passed on.
        Ok(MemoryKey(unsafe { self.card.register(memory, Access::LOCAL_WRITE) }?))
    }

    fn pace(&mut self, pacing: Option<Pacing>) -> io::Result<()> {
        Ok(self.card.set_rate_limit(self.queue_pair, pacing)?)
    }

    fn next_notice(&mut self) -> Option<Notice> {
        Some(match self.card.take_event()? {
            Event::PortDown => Notice::Link(false),
            Event::PortUp => Notice::Link(true),
            Event::QpFatal(_) => Notice::QueueError,
            Event::CqError(_) | Event::DeviceFatal => Notice::Lost("the card has failed"),
        })
    }

    fn read_wakeups(&mut self) -> u32 {
        std::iter::from_fn(|| self.card.take_completion_event()).count() as u32
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.card.wake_fd()
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.card.keep_alive_fds()
    }

    fn hardware_nanos(&mut self, ticks: u64) -> Option<u64> {
        Some(self.card.system_time(ticks))
    }

    fn system_nanos(&mut self, ticks: u64) -> Option<u64> {
        self.hardware_nanos(ticks)
    }

    fn receive_drops(&self) -> u64 {
        self.card.counters().out_of_buffer
    }
}
