//! A connection's queues, made by firmware commands and driven by `shunt-qp-mgr` and `shunt-cq-mgr`.

mod card;
mod connect;
mod create;

use std::sync::Arc;

pub(crate) use card::Card;
pub(crate) use connect::Route;
use create::{Completions, Shape};
use shunt_cq_mgr::{Completions as _, ReceiveSlots as _};
use shunt_qp_mgr::{Payload, ReceiveQueue, Reliable, SendQueue, Tracking};
use shunt_verbs::devx::{DoorbellPage, Object, QueueMemory};
use shunt_verbs::{Path, Peering, ProtectionDomain};

use crate::connection::INLINE;
use crate::{Action, Adapter, Error, ReceiveSlots, Received, Request, Result};

/// How a doorbell register is mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbell {
    /// Write-combining: the write can carry a whole WQE (BlueFlame), but must be flushed each time.
    Cached,
    /// Uncached: one plain store. Every host has it.
    Uncached,
}

/// A DevX queue pair and its completion queues. Fields drop in order, each before the objects that
/// it depends on.
#[derive(Debug)]
pub(crate) struct Queues {
    send: SendQueue,
    receive: ReceiveQueue,
    /// The most bytes that go inside a WQE.
    pub(crate) inline: usize,
    pub(crate) doorbell: Doorbell,
    pub(crate) log_largest_message: u32,
    pair: Object,
    _memory: QueueMemory,
    sent: Completions,
    received: Completions,
    _page: DoorbellPage,
    _domain: Arc<ProtectionDomain>,
}

impl Queues {
    /// Queues that are yet to be connected.
    pub(crate) fn for_peer(
        adapter: &Adapter,
        sends: u32,
        incoming: &ReceiveSlots<'_>,
    ) -> Result<Self> {
        let slots = (0..incoming.slots).map(|slot| Ok(incoming.slot(slot)?.segment()));
        let receives = &slots.collect::<Result<Vec<_>>>()?;
        let shape =
            Shape { sends, signal_every: u32::MAX, receives, doorbell: None, isolated_vl: false };
        Self::new(adapter, card(adapter)?, &shape)
    }

    /// Creates a queue pair that is connected to itself. Also returns whether the card forces the
    /// loopback.
    pub(crate) fn looped(
        adapter: &Adapter,
        sends: u32,
        signal_every: u32,
        doorbell: Option<Doorbell>,
    ) -> Result<(Self, bool)> {
        let card = card(adapter)?;
        let isolated_vl = card.forced_loopback && card.isolated_vl;
        let shape = Shape { sends, signal_every, receives: &[], doorbell, isolated_vl };
        let queues = Self::new(adapter, card, &shape)?;
        if card.forced_loopback {
            let peering = Peering {
                path: Path { port: adapter.port, lid: 0, global: None },
                mtu: adapter.status.mtu,
                remote_queue: queues.number(),
                send_psn: 0,
                receive_psn: 0,
                reads: adapter.reads(),
            };
            queues.connect(&peering, Route::ForcedLoopback)?;
        } else {
            let own = adapter.endpoint(queues.number())?;
            let peering = own.peering(adapter.port, adapter.gid_index().unwrap_or(0), &own)?;
            queues.connect(&peering, Route::new(adapter, &peering, None)?)?;
        }
        Ok((queues, card.forced_loopback))
    }

    pub(crate) fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Writes one WQE. It asks for a completion if the signalling interval has been reached.
    pub(crate) fn post_one(
        &mut self,
        action: Action,
        payload: Payload<'_>,
        mark: u32,
    ) -> Result<()> {
        let tracking = Tracking { mark, signal: false };
        Ok(self.send.post_reliable(reliable(action), payload, tracking)?)
    }

    /// Writes a chain of WQEs whose last one completes with `mark`, and rings the doorbell.
    pub(crate) fn post(&mut self, requests: &[Request<'_>], mark: u32) -> Result<()> {
        let mut room = [0; INLINE];
        for (later, request) in (0..requests.len() as u32).rev().zip(requests) {
            let inline = match request.action {
                Action::Read(_) => None,
                _ => request.local.copy_to(&mut room[..self.inline]),
            };
            let payload = inline.map_or(Payload::Pointer(request.local.segment()), Payload::Inline);
            let tracking = Tracking { mark: mark.wrapping_sub(later), signal: later == 0 };
            self.send.post_reliable(reliable(request.action), payload, tracking)?;
        }
        self.ring();
        Ok(())
    }

    /// Ensures that a completion with `mark` will follow everything posted so far.
    pub(crate) fn signal(&mut self, mark: u32) {
        self.send.signal(mark);
        self.ring();
    }

    pub(crate) fn ring(&mut self) {
        match self.doorbell {
            Doorbell::Cached => self.send.ring(),
            Doorbell::Uncached => self.send.ring_uncached(),
        };
    }

    /// The mark of the next signalled WQE that has completed.
    pub(crate) fn poll_sent(&mut self) -> Result<Option<u32>> {
        let Some(entry) = self.sent.queue.poll() else { return Ok(None) };
        let (counter, error) = (entry.wqe_counter(), entry.error());
        self.sent.queue.release();
        let mark = self.send.complete(counter);
        error.map_or(Ok(mark), |syndrome| Err(syndrome.into()))
    }

    pub(crate) fn poll_received(&mut self) -> Result<Option<Received>> {
        let Some(entry) = self.received.queue.poll() else { return Ok(None) };
        let slot = self.receive.next_slot();
        let received = Received { slot, len: entry.byte_count(), immediate: entry.immediate() };
        let error = entry.error();
        self.received.queue.release();
        self.receive.complete(1);
        error.map_or(Ok(Some(received)), |syndrome| Err(syndrome.into()))
    }

    pub(crate) fn refill(&mut self) {
        self.receive.refill();
    }
}

fn card(adapter: &Adapter) -> Result<&Card> {
    adapter.card.as_ref().ok_or_else(|| Error::Invalid("the adapter is not open for DevX".into()))
}

fn reliable(action: Action) -> Reliable {
    match action {
        Action::Send(immediate) => Reliable::Send(immediate),
        Action::Write(to, immediate) => Reliable::Write(to.segment(), immediate),
        Action::Read(from) => Reliable::Read(from.segment()),
    }
}
