//! Letting a reader keep a frame where the card put it, while a spare buffer takes its place.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::process::{Pid, getpid};
use shunt_device::{Arena, BufferPool, MemoryKey, Placement};
use shunt_sys::{Lock, Mapping};

use crate::{Behind, Offered, Recognised, Ring};

/// The most frames of one ring that readers can keep, so that they can never starve it.
const SPARES: u32 = 1024;

/// A registered buffer.
#[derive(Clone, Copy)]
struct Buffer {
    address: usize,
    key: u32,
}

/// The buffers that are neither the card's nor a reader's.
pub(crate) struct Spares {
    free: Lock<Vec<Buffer>>,
    /// The ring's own buffers and the spares, which a kept frame keeps mapped past the ring's end.
    memory: ManuallyDrop<[Arc<Mapping>; 2]>,
    owner: Pid,
}

impl Drop for Spares {
    fn drop(&mut self) {
        // A forked child never had the memory, and may have something else at its address.
        if self.owner == getpid() {
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.memory) }
        }
    }
}

/// A frame's buffer, which stays as it is until this drops.
pub struct Kept {
    buffer: Buffer,
    spares: Arc<Spares>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.spares.free.lock().push(self.buffer);
    }
}

impl Ring {
    /// As [`offer`](Self::offer), but what `take` returns of the frame stays valid with the [`Kept`].
    #[inline]
    pub fn lend(
        &mut self,
        owner: u32,
        take: impl for<'a> FnOnce(Recognised<'a>, Behind<'_>) -> Option<&'a [u8]>,
    ) -> Offered<(NonNull<[u8]>, Kept)> {
        let Some(spares) = self.spares() else { return Offered::Left };
        let mut free = spares.free.lock();
        let Some(&spare) = free.last() else { return Offered::Left };
        // The frame is left in place, because its buffer must be exchanged before it is skipped.
        let mut taken = None;
        let offered = self.offer(owner, |packet, behind| {
            taken = take(packet, behind).map(NonNull::from);
            None::<()>
        });
        let (Some(bytes), Some(queues)) = (taken, self.device.direct_queues()) else {
            return if offered == Offered::Nothing { Offered::Nothing } else { Offered::Left };
        };
        free.pop();
        drop(free);
        self.counters.rx_packets.add(1);
        self.counters.rx_bytes.add(queues.peek().map_or(0, |(frame, _)| frame.len() as u64));
        // SAFETY: a frame has arrived, and the spare is registered, full size and nobody else's.
        let (address, key) = unsafe { queues.exchange(spare.address, spare.key) };
        queues.skip();
        Offered::Taken((bytes, Kept { buffer: Buffer { address, key }, spares }))
    }

    /// They are made at first use, so a program that borrows nothing pays nothing.
    fn spares(&mut self) -> Option<Arc<Spares>> {
        if self.spares.is_none() {
            self.spares = Some(self.make_spares());
        }
        self.spares.clone().flatten()
    }

    #[cold]
    fn make_spares(&mut self) -> Option<Arc<Spares>> {
        let own: &BufferPool = self.device.direct_queues()?.receive_buffers();
        let (size, own) = (own.size(), own.mapping());
        let mut arena = Arena::new(SPARES as usize * size, Placement::default()).ok()?;
        let pool = arena.pool(SPARES, size).ok()?;
        // SAFETY: the ring drops its device before its spares.
        let MemoryKey(key) = unsafe { self.device.register_for_receiving(arena.memory()) }?;
        let buffer =
            |index| Buffer { address: pool.buffer(index).as_ptr().expose_provenance(), key };
        Some(Arc::new(Spares {
            free: Lock::new((0..SPARES).map(buffer).collect()),
            memory: ManuallyDrop::new([own, pool.mapping()]),
            owner: getpid(),
        }))
    }
}
