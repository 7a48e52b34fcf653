//! Spare receive buffers, which let a reader keep a frame where the card put it.

use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use crate::{Arena, BufferPool, MemoryKey, Placement};

/// The most frames that readers can keep. Each has a spare, so readers never starve the card.
const SPARES: u32 = 1024;

/// A receive buffer in registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    /// Where it starts.
    pub address: usize,
    /// The key under which the card knows it.
    pub key: u32,
}

/// A receive queue's spares. Only the queue takes from them; any thread may give one back.
#[derive(Debug)]
pub struct Spares(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// It has no lock that another thread could be holding when the program forks.
    free: ArrayQueue<Buffer>,
    /// The queue's own buffers and the spares, which a kept frame may need after the queue is gone.
    _memory: [Arc<shunt_sys::Mapping>; 2],
}

impl Spares {
    /// Allocates spares for the buffers of `own`, and has `register` give them to the card.
    pub fn new(
        own: &BufferPool,
        register: impl FnOnce(NonNull<[u8]>) -> Option<MemoryKey>,
    ) -> Option<Self> {
        let mut arena = Arena::new(SPARES as usize * own.size(), Placement::default()).ok()?;
        let pool = arena.pool(SPARES, own.size()).ok()?;
        let (MemoryKey(key), free) = (register(arena.memory())?, ArrayQueue::new(SPARES as usize));
        for index in 0..SPARES {
            let address = pool.buffer(index).as_ptr().expose_provenance();
            free.force_push(Buffer { address, key });
        }
        Some(Self(Arc::new(Shared { free, _memory: [own.mapping(), pool.mapping()] })))
    }

    /// Whether readers hold them all.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.free.is_empty()
    }

    /// Takes a spare, which is to replace `buffer` before the card gets that back, and keeps `buffer`.
    #[inline]
    pub fn reserve_for(&mut self, buffer: Buffer) -> Option<(Buffer, Kept)> {
        Some((self.0.free.pop()?, Kept { buffer, spares: Arc::clone(&self.0) }))
    }
}

/// A received frame's buffer, whose bytes stay as they are until this drops.
#[derive(Debug)]
pub struct Kept {
    buffer: Buffer,
    spares: Arc<Shared>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        // A spare was taken out for this buffer, so there is room.
        self.spares.free.force_push(self.buffer);
    }
}
