//! The software ConnectX as a control plane. It has no thread, so doorbells and polls step it.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use shunt_cq_mgr::CompletionMemory;
use shunt_device::{Capabilities, Delivery, FlowKey, MemoryKey, Pacing};
use shunt_model::{Access, Card, CqLayout, Event, QpRequest, QpState, Rule, RuleId};
use shunt_qp_mgr::{ReceiveMemory, SendMemory};
use shunt_settings::Settings;
use shunt_verbs::State;

use super::card::{
    Buffers, CardDevice, Control, DirectMemory, DirectQueues, Features, Notice, Plan,
};
use super::error::Cause;

const CQE_SIZE: u32 = 64;
/// As libmlx5 allots for the default inline limit.
const BLOCKS_PER_SEND: u32 = 4;
const LARGEST_QUEUE: u32 = 1 << 15;

pub(super) struct ModelControl {
    pub(super) card: Card,
    queue_pair: u32,
}

pub(super) fn open(
    mut card: Card,
    settings: &Settings,
) -> Result<CardDevice<ModelControl, DirectQueues>, Cause> {
    let config = *card.config();
    let features = Features {
        mtu: card.mtu(),
        port_mtu: card.mtu(),
        queue_depth: LARGEST_QUEUE,
        segmentation: config.lso_limit,
        pacing: config.pacing,
        clock: config.timestamps,
        vlan: None,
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
        Ok(unsafe { card.register(arena, Access::LOCAL_WRITE) }?)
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
        sent: completion_memory(sent),
        received: completion_memory(received),
    };
    // SAFETY: the card owns the queues' memory, and the device keeps the two together.
    let direct = unsafe { DirectQueues::new(memory, buffers, &plan, None) }?;
    let link_up = card.link_up();
    let control = ModelControl { card, queue_pair: queues.number };
    // A frame that finds the queue full waits in the model's port.
    let capabilities = Capabilities { receive_depth: None, ..plan.capabilities() };
    Ok(CardDevice::start(control, direct, capabilities, link_up)?)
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

impl Control for ModelControl {
    type Rule = RuleId;
    const STEPPED: bool = true;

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

    fn add_rule(&mut self, flow: &FlowKey, delivery: Delivery, tag: u32) -> io::Result<RuleId> {
        Ok(self.card.create_rule(self.queue_pair, Rule::new(flow, delivery, tag))?)
    }

    fn remove_rule(&mut self, rule: RuleId) -> io::Result<()> {
        Ok(self.card.destroy_rule(rule)?)
    }

    unsafe fn register(&mut self, memory: NonNull<[u8]>, writable: bool) -> io::Result<MemoryKey> {
        let access = if writable { Access::LOCAL_WRITE } else { Access::READ_ONLY };
        // SAFETY: the caller's promise is passed on.
        Ok(MemoryKey(unsafe { self.card.register(memory, access) }?))
    }

    fn deregister(&mut self, key: MemoryKey) {
        if let Err(error) = self.card.deregister(key.0) {
            tracing::debug!("cannot deregister memory: {error}");
        }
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

    #[inline(always)]
    fn system_time(&self, ticks: u64) -> u64 {
        if self.card.config().timestamps { self.card.system_time(ticks) } else { 0 }
    }

    fn hold_backlog(&mut self, bytes: usize) {
        self.card.hold_backlog(bytes);
    }

    fn receive_drops(&self) -> u64 {
        self.card.counters().out_of_buffer
    }

    #[inline(always)]
    fn after_doorbell(&mut self) {
        self.card.after_doorbell();
    }

    #[inline(always)]
    fn before_poll(&mut self) {
        self.card.before_poll();
    }

    fn before_sleep(&mut self) -> bool {
        self.card.before_sleep()
    }

    fn maintain(&mut self, thorough: bool) {
        self.card.maintain(thorough);
    }
}
