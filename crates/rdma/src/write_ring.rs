//! The fenced write ring: how mlx5 software steering writes its tables into device memory.
//!
//! An update is an RDMA WRITE and an RDMA READ of the same bytes, under one doorbell. A write is
//! acknowledged once it has arrived, but a read is answered only after earlier writes have landed.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use shunt_qp_mgr::Payload;

use crate::devx::Queues;
use crate::error::within;
use crate::wait::Health;
use crate::{Action, Adapter, Buffer, Doorbell, Error, PeerAccess, Remote, Result};

/// The shape of a set of rings.
#[derive(Clone, Copy, Debug)]
pub struct RingOptions {
    /// How many rings there are, up to 64.
    pub rings: usize,
    /// One WQE in this many is signalled, up to 1024. An update is two WQEs.
    pub signal_every: u32,
    /// An update longer than this is split into chunks of this length. At most 16 MiB.
    pub largest_send: usize,
    /// The kind of doorbell; by default cached, if the host has that.
    pub doorbell: Option<Doorbell>,
    /// How long to wait for a completion.
    pub timeout: Duration,
}

impl Default for RingOptions {
    fn default() -> Self {
        let timeout = Duration::from_secs(10);
        Self { rings: 1, signal_every: 16, largest_send: 4096, doorbell: None, timeout }
    }
}

/// Where an update goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rings {
    /// To the ring with this index.
    One(usize),
    /// To every ring, so that it lands before whatever is later given to any of them. A slow ring's
    /// copy can undo a later update of the same bytes, unless that goes to all rings too.
    All,
}

/// Queue pairs that are connected to themselves, and write memory of the same adapter. That memory
/// must allow peers both to write and to read.
///
/// Each ring has its own lock and keeps its updates in order; there is no order between rings. An
/// update's failure shows in a later call, and then in every call on that ring. Dropping the rings
/// abandons what has not landed, so [`drain`](Self::drain) first.
#[derive(Debug)]
pub struct WriteRings {
    /// Padded, so that threads which write to different rings share no cache line.
    rings: Vec<CachePadded<Mutex<Ring>>>,
    largest_send: usize,
    doorbell: Doorbell,
    forced_loopback: bool,
}

#[derive(Debug)]
struct Ring {
    /// Declared first, so that the queues are destroyed before the staging buffer.
    queues: Queues,
    /// `slots` slots for updates that are too long to inline, and one more that every fence reads
    /// into.
    staging: Buffer,
    slots: usize,
    next_slot: usize,
    /// Wrapping counts of the WQEs posted and completed.
    posted: u32,
    completed: u32,
    failure: Option<Error>,
    health: Arc<Health>,
    options: RingOptions,
}

impl WriteRings {
    /// Makes the rings on an adapter that was opened for DevX.
    pub fn new(adapter: &Adapter, options: &RingOptions) -> Result<Self> {
        within("the number of rings", options.rings as u64, 64)?;
        within("the signalling interval", options.signal_every.into(), 1024)?;
        within("the largest send", options.largest_send as u64, 16 << 20)?;
        let (first, forced_loopback) = Ring::new(adapter, *options)?;
        let doorbell = first.queues.doorbell;
        let mut rings = vec![CachePadded::new(Mutex::new(first))];
        for _ in 1..options.rings {
            let alike = RingOptions { doorbell: Some(doorbell), ..*options };
            rings.push(CachePadded::new(Mutex::new(Ring::new(adapter, alike)?.0)));
        }
        Ok(Self { rings, largest_send: options.largest_send, doorbell, forced_loopback })
    }

    /// The kind of doorbell in use.
    pub fn doorbell(&self) -> Doorbell {
        self.doorbell
    }

    /// Whether the card forces the loopback. If not, the rings address their own port.
    pub fn is_loopback_forced(&self) -> bool {
        self.forced_loopback
    }

    /// Writes `bytes` at `to`. They are copied before this returns.
    pub fn write(&self, rings: Rings, to: Remote, bytes: &[u8]) -> Result<()> {
        self.on(rings, |ring| ring.write(to, bytes))
    }

    /// Writes `count` copies of `entry` from `to` on. A chunk holds whole entries, if one fits.
    pub fn fill(&self, rings: Rings, to: Remote, entry: &[u8], count: usize) -> Result<()> {
        let total = entry.len().checked_mul(count);
        let total = total.ok_or_else(|| Error::Invalid("the table is too large".into()))?;
        let per_chunk = self.largest_send.checked_div(entry.len()).unwrap_or(0);
        let chunk = entry.repeat(per_chunk.min(count).max(1));
        self.on(rings, |ring| {
            (0..total).step_by(chunk.len().max(1)).try_for_each(|offset| {
                ring.write(to.at(offset), &chunk[..chunk.len().min(total - offset)])
            })
        })
    }

    /// Returns when every update given so far has landed.
    pub fn drain(&self) -> Result<()> {
        self.on(Rings::All, Ring::drain)
    }

    /// Runs `work` on the chosen rings. If one ring fails, the others still run it.
    fn on(&self, rings: Rings, work: impl Fn(&mut Ring) -> Result<()>) -> Result<()> {
        let chosen = match rings {
            Rings::All => &self.rings[..],
            Rings::One(index) => {
                self.rings.get(index).map(std::slice::from_ref).ok_or_else(|| {
                    Error::Invalid(format!("there is no ring {index} among {}", self.rings.len()))
                })?
            }
        };
        let mut outcome = Ok(());
        for ring in chosen {
            let ring = &mut *ring.lock();
            if ring.failure.is_none() {
                ring.failure = work(ring).err();
            }
            outcome = outcome.and(ring.failure.clone().map_or(Ok(()), Err));
        }
        outcome
    }
}

impl Ring {
    fn new(adapter: &Adapter, options: RingOptions) -> Result<(Self, bool)> {
        // With N for `signal_every`, fewer than 2N WQEs are pending when an update starts. At most
        // N of them are writes, so N + 1 slots used in turn are never overwritten in flight. The
        // send queue needs four blocks for each of the N, or it would signal more often.
        let (every, slots) = (options.signal_every, options.signal_every as usize + 1);
        let (queues, forced) = Queues::looped(adapter, 4 * every, every, options.doorbell)?;
        let longest = 1 << queues.log_largest_message;
        within("on this card, the largest send", options.largest_send as u64, longest)?;
        let ring = Self {
            queues,
            staging: adapter.buffer((slots + 1) * options.largest_send, PeerAccess::default())?,
            slots,
            next_slot: 0,
            posted: 0,
            completed: 0,
            failure: None,
            health: Arc::clone(&adapter.health),
            options,
        };
        Ok((ring, forced))
    }

    fn write(&mut self, to: Remote, bytes: &[u8]) -> Result<()> {
        let largest = self.options.largest_send;
        let mut chunks = bytes.chunks(largest).enumerate();
        chunks.try_for_each(|(index, chunk)| self.update(to.at(index * largest), chunk))
    }

    fn update(&mut self, to: Remote, bytes: &[u8]) -> Result<()> {
        let (threshold, slot_len) = (self.options.signal_every, self.options.largest_send);
        if self.pending() >= 2 * threshold {
            self.wait_until_below(threshold)?;
        } else if self.pending() >= threshold {
            self.reap()?;
        }
        let payload = if bytes.len() <= self.queues.inline {
            Payload::Inline(bytes)
        } else {
            let offset = self.next_slot * slot_len;
            self.next_slot = (self.next_slot + 1) % self.slots;
            self.staging.write(offset, bytes)?;
            Payload::Pointer(self.staging.span(offset, bytes.len())?.segment())
        };
        let sink = self.staging.span(self.slots * slot_len, bytes.len())?.segment();
        for (action, payload) in
            [(Action::Write(to, None), payload), (Action::Read(to), Payload::Pointer(sink))]
        {
            self.posted = self.posted.wrapping_add(1);
            self.queues.post_one(action, payload, self.posted)?;
        }
        self.queues.ring();
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.queues.signal(self.posted);
        self.wait_until_below(1)
    }

    fn pending(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    /// Takes in one completion, if there is any.
    fn reap(&mut self) -> Result<()> {
        self.completed = self.queues.poll_sent()?.unwrap_or(self.completed);
        Ok(())
    }

    fn wait_until_below(&mut self, limit: u32) -> Result<()> {
        let timeout = self.options.timeout;
        while self.pending() >= limit {
            let poll = || self.queues.poll_sent();
            self.completed = self.health.wait("a completion", timeout, || Ok(()), poll)?;
        }
        Ok(())
    }
}
