//! A connection's queues, made and driven through libibverbs.

use std::sync::Arc;

use shunt_verbs::ffi::*;
use shunt_verbs::{CompletionQueue, Peering, QueuePair, QueueSizes, Transport};

use crate::connection::INLINE;
use crate::{Action, Adapter, Error, ReceiveSlots, Received, Request, Result, Span};

#[derive(Debug)]
pub(crate) struct Queues {
    pair: Arc<QueuePair>,
    sent: Arc<CompletionQueue>,
    received: Arc<CompletionQueue>,
    /// Wrapping counts of the receives posted and completed.
    offered: u32,
    taken: u32,
    /// Reused space for building chains of work requests.
    segments: Vec<ibv_sge>,
    sends: Vec<ibv_send_wr>,
    receives: Vec<ibv_recv_wr>,
}

impl Queues {
    pub(crate) fn new(adapter: &Adapter, sends: u32, receives: u32) -> Result<Self> {
        let sent = CompletionQueue::extended(&adapter.context, sends)?;
        let received = CompletionQueue::extended(&adapter.context, receives)?;
        if sent.capacity() < sends || received.capacity() < receives {
            return Err(Error::Unsuitable("the device's completion queues are too small".into()));
        }
        let create = |inline| {
            let sizes = QueueSizes { sends, receives, pieces: 1, inline, segmentation_header: 0 };
            QueuePair::new(&adapter.domain, Transport::Reliable, sizes, &sent, &received)
        };
        let pair = match create(INLINE as u32) {
            Err(error) if error.is_about_size() => create(0)?,
            outcome => outcome?,
        };
        Ok(Self {
            pair,
            sent,
            received,
            offered: 0,
            taken: 0,
            segments: Vec::with_capacity(sends.max(receives) as usize),
            sends: Vec::with_capacity(sends as usize),
            receives: Vec::with_capacity(receives as usize),
        })
    }

    pub(crate) fn number(&self) -> u32 {
        self.pair.number()
    }

    pub(crate) fn connect(&self, peering: &Peering) -> Result<()> {
        Ok(self.pair.connect(peering)?)
    }

    /// Posts a chain whose last request completes with `mark`.
    pub(crate) fn post(&mut self, requests: &[Request<'_>], mark: u32) -> Result<()> {
        let inline = self.pair.sizes().inline;
        self.segments.clear();
        self.segments.extend(requests.iter().map(|request| segment(request.local)));
        self.sends.clear();
        for (request, segment) in requests.iter().zip(&mut self.segments) {
            let (opcode, remote, immediate) = match request.action {
                Action::Send(None) => (IBV_WR_SEND, None, 0),
                Action::Send(Some(value)) => (IBV_WR_SEND_WITH_IMM, None, value),
                Action::Write(to, None) => (IBV_WR_RDMA_WRITE, Some(to), 0),
                Action::Write(to, Some(value)) => (IBV_WR_RDMA_WRITE_WITH_IMM, Some(to), value),
                Action::Read(from) => (IBV_WR_RDMA_READ, Some(from), 0),
            };
            let fits = opcode != IBV_WR_RDMA_READ && segment.length <= inline;
            let mut send = ibv_send_wr {
                wr_id: mark.into(),
                num_sge: (segment.length != 0).into(),
                sg_list: segment,
                opcode,
                send_flags: if fits { IBV_SEND_INLINE } else { 0 },
                imm_data: immediate.to_be(),
                ..Default::default()
            };
            if let Some(remote) = remote {
                send.set_remote(remote.address, remote.key);
            }
            self.sends.push(send);
        }
        if let Some(last) = self.sends.last_mut() {
            last.send_flags |= IBV_SEND_SIGNALED;
        }
        // SAFETY: the spans are valid now. If a buffer is dropped meanwhile, it is deregistered
        // first, and the card fails the request.
        Ok(unsafe { self.pair.post_sends(&mut self.sends) }?)
    }

    /// The mark of the next chain that has completed.
    pub(crate) fn poll_sent(&self) -> Result<Option<u32>> {
        Ok(poll(&self.sent)?.map(|completion| completion.wr_id as u32))
    }

    pub(crate) fn poll_received(&mut self) -> Result<Option<Received>> {
        let Some(completion) = poll(&self.received)? else { return Ok(None) };
        self.taken = self.taken.wrapping_add(1);
        let has_immediate = completion.wc_flags & IBV_WC_WITH_IMM != 0;
        Ok(Some(Received {
            slot: completion.wr_id as u32,
            len: completion.byte_len,
            immediate: has_immediate.then_some(u32::from_be(completion.imm_data)),
        }))
    }

    pub(crate) fn refill(&mut self, incoming: &ReceiveSlots<'_>) -> Result<()> {
        let (first, end) = (self.offered, self.taken.wrapping_add(incoming.slots));
        let slots =
            (0..end.wrapping_sub(first)).map(|step| first.wrapping_add(step) % incoming.slots);
        self.segments.clear();
        for slot in slots.clone() {
            self.segments.push(segment(incoming.slot(slot)?));
        }
        self.receives.clear();
        self.receives.extend(slots.zip(&mut self.segments).map(|(slot, segment)| ibv_recv_wr {
            wr_id: slot.into(),
            sg_list: segment,
            num_sge: 1,
            ..Default::default()
        }));
        self.offered = end;
        // SAFETY: the receive buffer outlives the connection, and no reference to its bytes is ever
        // made.
        Ok(unsafe { self.pair.post_receives(&mut self.receives) }?)
    }
}

fn segment(span: Span<'_>) -> ibv_sge {
    ibv_sge { addr: span.address(), length: span.len, lkey: span.key }
}

fn poll(queue: &CompletionQueue) -> Result<Option<ibv_wc>> {
    let mut completion = [ibv_wc::default()];
    match (queue.poll(&mut completion)?, completion) {
        (0, _) => Ok(None),
        (_, [completion]) if completion.status == IBV_WC_SUCCESS => Ok(Some(completion)),
        (_, [completion]) => Err(Error::Completion(queue.explain(&completion))),
    }
}
