//! The heartbeat by which the watcher sees that its program is running, and the signals between the
//! two.
//!
//! All are atomic words in the shared arena, so even a signal handler can use them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use shunt_sys::Result;

use crate::SharedArena;
use crate::arena::Block;

/// What becomes of a program that asks its watcher to give the kernel its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The program may continue, so the watcher skips any connection that it is working on.
    MayGoOn = 0,
    /// The program is ending, so the watcher also takes connections that it was working on.
    Ends = 1,
}

/// A request for the watcher to take every connection: a serial number, with the [`Fate`] in bit 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(u32);

impl Request {
    pub(crate) fn fate(self) -> Fate {
        if self.0 & 1 == 0 { Fate::MayGoOn } else { Fate::Ends }
    }
}

#[repr(C)]
pub(crate) struct HeartbeatWords {
    beats: AtomicU32,
    /// `taken` counts the connections that the watcher has given to the kernel. `released` counts
    /// those whose hand-back the program has since completed.
    taken: AtomicU32,
    released: AtomicU32,
    requested: AtomicU32,
    answered: AtomicU32,
    /// The microseconds between beats, if that is longer than usual.
    pause: AtomicU32,
}

impl HeartbeatWords {
    pub(crate) fn beats(&self) -> u32 {
        self.beats.load(Relaxed)
    }

    pub(crate) fn pause(&self) -> Duration {
        Duration::from_micros(self.pause.load(Relaxed).into())
    }

    pub(crate) fn count_taken(&self) {
        self.taken.fetch_add(1, SeqCst);
    }

    pub(crate) fn open_request(&self) -> Option<Request> {
        let requested = self.requested.load(SeqCst);
        (requested != self.answered.load(SeqCst)).then_some(Request(requested))
    }

    pub(crate) fn answer(&self, request: Request) {
        self.answered.store(request.0, SeqCst);
    }
}

/// The program's side of the heartbeat.
#[derive(Debug)]
pub struct Heartbeat(Block);

impl Heartbeat {
    /// Allocates a heartbeat in `shared_arena`.
    pub fn new(shared_arena: &SharedArena) -> Result<Self> {
        // Use a record's size, so that the block does not fragment the arena.
        let block = shared_arena.allocate(size_of::<crate::record::Record>())?;
        // SAFETY: the block is large enough, and nothing refers to it yet.
        unsafe { block.start().cast::<HeartbeatWords>().write_bytes(0, 1) };
        Ok(Self(block))
    }

    /// Announces that beats will be `micros` apart.
    pub fn set_pause(&self, micros: u32) {
        self.words().pause.store(micros, Relaxed);
    }

    /// Shows that the process runs. It must be called at least every 25 ms, or as announced.
    pub fn beat(&self) {
        self.words().beats.fetch_add(1, Relaxed);
    }

    /// Whether the watcher may have [taken](crate::Stream::is_taken) a stream that the program has
    /// not handed back yet.
    #[inline]
    pub fn has_taken(&self) -> bool {
        self.taken() != self.words().released.load(Relaxed)
    }

    /// How many streams have ever been taken.
    #[inline]
    pub fn taken(&self) -> u32 {
        self.words().taken.load(SeqCst)
    }

    /// Records that the program has handed back every stream that was taken when
    /// [`taken`](Self::taken) returned `count`.
    pub fn note_released(&self, count: u32) {
        self.words().released.store(count, Relaxed);
    }

    /// Asks the watcher to give the kernel every connection now.
    pub fn request(&self, fate: Fate) -> Request {
        let next = |last: u32| last.wrapping_add(2) | fate as u32;
        let last = self.words().requested.fetch_update(SeqCst, SeqCst, |last| Some(next(last)));
        Request(next(last.unwrap_or_else(|last| last)))
    }

    /// Whether the watcher has carried out `request`, or a later one.
    pub fn has_answered(&self, request: Request) -> bool {
        self.words().answered.load(SeqCst).wrapping_sub(request.0) as i32 >= 0
    }

    pub(crate) fn offset(&self) -> u64 {
        self.0.offset()
    }

    #[inline]
    fn words(&self) -> &HeartbeatWords {
        // SAFETY: the block is aligned and this value's own, and holds only atomic words.
        unsafe { self.0.start().cast().as_ref() }
    }
}
