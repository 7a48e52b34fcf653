//! Taking frames from the rings to their sockets.

use std::sync::atomic::Ordering::Relaxed;

use shunt_ring::{Packet, Receiver};
use shunt_sys::Tripwire;

use crate::interest::ReadyLists;
use crate::socket::{Path, Sockets};
use crate::timer_queue::{Stray, TimerQueue};
use crate::{RecvRequest, SocketId, Stack};

/// Frames taken from one ring before their answers are sent.
const BATCH: usize = 32;
/// Enough batches to empty a ring, and few enough that a flood cannot hold the caller.
const BATCHES: usize = 64;
/// Enough batches to empty the largest ring, and a gigabyte's worth of what overflowed it.
const DRAINING_BATCHES: usize = (2 << 20) / BATCH;

/// A receive call whose socket's data may go straight into its buffer.
pub(crate) struct Reader<'a, 'call> {
    pub(crate) id: SocketId,
    pub(crate) request: &'a mut RecvRequest<'call>,
    /// It wants nothing more. For a datagram socket this holds the call's result.
    pub(crate) served: Option<usize>,
}

/// All that a packet's delivery may touch.
pub(crate) struct Input<'a, 'reader, 'call> {
    pub(crate) timers: &'a mut TimerQueue,
    pub(crate) ready: &'a mut ReadyLists,
    pub(crate) staged: &'a mut Vec<SocketId>,
    pub(crate) tripwire: &'a Tripwire,
    pub(crate) reader: Option<&'a mut Reader<'reader, 'call>>,
    pub(crate) now: u64,
    /// The ring, and its interface.
    pub(crate) port: usize,
    pub(crate) interface: u32,
}

struct Dispatch<'a, 'reader, 'call> {
    sockets: &'a mut Sockets,
    input: Input<'a, 'reader, 'call>,
}

impl Receiver for Dispatch<'_, '_, '_> {
    #[inline(always)]
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) {
        let id = SocketId(owner);
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let gained = match &mut socket.path {
            Path::Stream(connection) => connection.input(id, packet, &mut self.input),
            Path::Datagram(datagram) => {
                datagram.input(id, packet, &mut self.input, &socket.counters)
            }
            Path::Kernel => 0,
        };
        if gained != 0 {
            socket.notify(id, gained, self.input.ready);
        }
    }

    #[cold]
    fn stray(&mut self, ip: &[u8], segment_size: u16) {
        self.input.timers.add_stray(Stray {
            packet: ip.to_vec(),
            segment_size,
            port: self.input.port,
        });
    }
}

impl Stack {
    /// Takes what has arrived, and does all that is due.
    #[inline]
    pub fn poll(&mut self) {
        self.poll_for(None);
    }

    #[inline(always)]
    pub(crate) fn poll_for(&mut self, reader: Option<&mut Reader<'_, '_>>) {
        let now = self.clock.now();
        self.note_poll(now);
        self.take_all(now, reader);
    }

    #[inline(always)]
    pub(crate) fn note_poll(&mut self, now: u64) {
        self.polled_at = now;
        self.published_poll_time.store(now, Relaxed);
    }

    /// Returns whether any frame had arrived.
    #[inline(always)]
    pub(crate) fn take_all(
        &mut self,
        mut now: u64,
        mut reader: Option<&mut Reader<'_, '_>>,
    ) -> bool {
        if self.tripwire.tripped() {
            self.take_kernel_events();
        }
        let mut any = false;
        for _ in 0..BATCHES {
            let most = self.take_batch(now, reader.as_deref_mut());
            any |= most != 0;
            if self.timers.is_due(now) {
                self.run_pending();
            }
            if most < BATCH || reader.as_ref().is_some_and(|reader| self.has_served(reader)) {
                break;
            }
            now = self.clock.now();
        }
        any
    }

    /// Whether the reader has its data, or need only take a datagram from its socket's queue.
    fn has_served(&self, reader: &Reader<'_, '_>) -> bool {
        let path = self.sockets.get(reader.id).map(|socket| &socket.path);
        reader.served.is_some() || matches!(path, Some(Path::Datagram(it)) if it.has_queued())
    }

    /// Takes frames until `is_enough`, and returns true, or until the rings are empty.
    pub(crate) fn poll_until(&mut self, is_enough: impl Fn(&mut Self) -> bool) -> bool {
        let now = self.clock.now();
        self.note_poll(now);
        let _ =
            (0..DRAINING_BATCHES).find(|_| self.take_batch(now, None) < BATCH || is_enough(self));
        if self.timers.is_due(now) {
            self.run_pending();
        }
        is_enough(self)
    }

    /// Takes every frame that is waiting, leaving what follows from them on the timer queue.
    pub(crate) fn drain_rings(&mut self) {
        let now = self.clock.now();
        let _ = (0..DRAINING_BATCHES).find(|_| self.take_batch(now, None) < BATCH);
    }

    /// Returns the most frames that any ring had.
    #[inline(never)]
    fn take_batch(&mut self, now: u64, reader: Option<&mut Reader<'_, '_>>) -> usize {
        let input = Input {
            timers: &mut self.timers,
            ready: &mut self.ready,
            staged: &mut self.staged,
            tripwire: &self.tripwire,
            reader,
            now,
            port: 0,
            interface: 0,
        };
        let (mut dispatch, mut most) = (Dispatch { sockets: &mut self.sockets, input }, 0);
        for port in &mut self.ports {
            if let Some(port) = port {
                dispatch.input.interface = port.ring.link().index;
                let mut taken = 0;
                while taken < BATCH && port.ring.receive(&mut dispatch) {
                    taken += 1;
                    if dispatch.input.reader.as_ref().is_some_and(|reader| reader.served.is_some())
                    {
                        break;
                    }
                }
                most = most.max(taken);
            }
            dispatch.input.port += 1;
        }
        if !self.staged.is_empty() {
            self.sort_staged(None);
        }
        most
    }

    /// What `poll` would report for an adopted socket; `None` if it is on the kernel.
    #[inline]
    pub fn readiness(&mut self, id: SocketId) -> Option<u32> {
        if self.sockets.get(id)?.is_draining() {
            self.review_draining(id);
        }
        self.sockets.get_mut(id)?.readiness()
    }
}
