//! One end of a reliable connection, over either API.

use std::time::Duration;

use shunt_qp_mgr::PostError;

use crate::devx::{self, Route};
use crate::error::within;
use crate::{Adapter, Buffer, Endpoint, Error, Remote, Result, Span, verbs};

/// The most bytes that go inside a WQE, which then fills two blocks.
pub(crate) const INLINE: usize = 92;

/// What a request does. An immediate is in host order.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Sends a message, with or without an immediate.
    Send(Option<u32>),
    /// Writes the peer's memory. With an immediate, that also completes one of its receives.
    Write(Remote, Option<u32>),
    /// Reads the peer's memory.
    Read(Remote),
}

/// One operation and its local bytes.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// What to do.
    pub action: Action,
    /// The bytes to send, or the room for those that are read.
    pub local: Span<'a>,
}

/// The receive buffers: equal slots of one buffer, which messages fill in turn.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveSlots<'a> {
    /// The memory.
    pub buffer: &'a Buffer,
    /// How many slots it has: a power of two, from 4 up.
    pub slots: u32,
    /// A slot's length, and so the longest message.
    pub slot_len: usize,
}

/// A message, or an RDMA WRITE with an immediate, that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// The receive slot that it used up. A write leaves the slot's bytes alone.
    pub slot: u32,
    /// Its length.
    pub len: u32,
    /// Its immediate.
    pub immediate: Option<u32>,
}

/// A queue pair and its completion queues. After a request has failed, all later ones do.
#[derive(Debug)]
pub struct Connection<'a> {
    adapter: &'a Adapter,
    incoming: ReceiveSlots<'a>,
    queues: Queues,
    local: Endpoint,
    depth: u32,
    /// Wrapping counts of the requests posted and completed.
    posted: u32,
    completed: u32,
    connected: bool,
}

#[derive(Debug)]
enum Queues {
    Verbs(verbs::Queues),
    Devx(Box<devx::Queues>),
}

impl<'a> ReceiveSlots<'a> {
    pub(crate) fn slot(&self, slot: u32) -> Result<Span<'a>> {
        self.buffer.span((slot as usize).saturating_mul(self.slot_len), self.slot_len)
    }
}

impl<'a> Connection<'a> {
    /// Makes queues for `depth` outstanding requests, by the adapter's API.
    pub fn new(adapter: &'a Adapter, depth: u32, incoming: ReceiveSlots<'a>) -> Result<Self> {
        let most = adapter.limits.queue_depth.into();
        within("on this device, the number of outstanding requests", depth.into(), most)?;
        within("on this device, the number of receives", incoming.slots.into(), most)?;
        if !incoming.slots.is_power_of_two() || incoming.slots < 4 || incoming.slot_len == 0 {
            return Err(Error::Invalid(
                "there must be 4, 8, 16 or more receive slots, none empty".into(),
            ));
        }
        incoming.slot(incoming.slots - 1)?;
        let (number, queues) = if adapter.card.is_some() {
            let queues = devx::Queues::for_peer(adapter, depth, &incoming)?;
            (queues.number(), Queues::Devx(Box::new(queues)))
        } else {
            let queues = verbs::Queues::new(adapter, depth, incoming.slots)?;
            (queues.number(), Queues::Verbs(queues))
        };
        let local = adapter.endpoint(number)?;
        Ok(Self {
            adapter,
            incoming,
            queues,
            local,
            depth,
            posted: 0,
            completed: 0,
            connected: false,
        })
    }

    /// What the peer needs to [`connect`](Self::connect).
    pub fn endpoint(&self) -> Endpoint {
        self.local
    }

    /// Makes this end ready, and posts every receive slot. Send only once the peer has done the same.
    ///
    /// DevX on RoCE sends to `next_hop`, if given. Otherwise the kernel finds the MAC address.
    pub fn connect(&mut self, peer: &Endpoint, next_hop: Option<[u8; 6]>) -> Result<()> {
        let adapter = self.adapter;
        let peering = self.local.peering(adapter.port, adapter.gid_index().unwrap_or(0), peer)?;
        match &self.queues {
            Queues::Verbs(queues) => queues.connect(&peering)?,
            Queues::Devx(queues) => {
                queues.connect(&peering, Route::new(adapter, &peering, next_hop)?)?
            }
        }
        self.connected = true;
        self.refill()
    }

    /// Posts `requests` under one doorbell, or else none of them.
    pub fn post(&mut self, requests: &[Request<'_>]) -> Result<()> {
        self.demand_connected()?;
        if requests.len() > (self.depth - self.posted.wrapping_sub(self.completed)) as usize {
            return Err(PostError::Full.into());
        }
        let mark = self.posted.wrapping_add(requests.len() as u32);
        match &mut self.queues {
            Queues::Verbs(queues) => queues.post(requests, mark)?,
            Queues::Devx(queues) => queues.post(requests, mark)?,
        }
        self.posted = mark;
        Ok(())
    }

    /// Waits until every request has completed. `check` is called every millisecond, and an error
    /// from it ends the wait.
    pub fn flush(&mut self, timeout: Duration, check: impl FnMut() -> Result<()>) -> Result<()> {
        self.adapter.health.wait("a completion", timeout, check, || {
            let mark = match &mut self.queues {
                Queues::Verbs(queues) => queues.poll_sent()?,
                Queues::Devx(queues) => queues.poll_sent()?,
            };
            self.completed = mark.unwrap_or(self.completed);
            Ok((self.completed == self.posted).then_some(()))
        })
    }

    /// Waits for the next message; `check` is as for [`flush`](Self::flush). Its slot stays as it is
    /// until [`refill`](Self::refill).
    pub fn receive(
        &mut self,
        timeout: Duration,
        check: impl FnMut() -> Result<()>,
    ) -> Result<Received> {
        self.adapter.health.wait("a message", timeout, check, || match &mut self.queues {
            Queues::Verbs(queues) => queues.poll_received(),
            Queues::Devx(queues) => queues.poll_received(),
        })
    }

    /// Gives the slots of all received messages back to the card.
    pub fn refill(&mut self) -> Result<()> {
        self.demand_connected()?;
        match &mut self.queues {
            Queues::Verbs(queues) => queues.refill(&self.incoming)?,
            Queues::Devx(queues) => queues.refill(),
        }
        Ok(())
    }

    fn demand_connected(&self) -> Result<()> {
        if self.connected { Ok(()) } else { Err(Error::Invalid("connect first".into())) }
    }
}
