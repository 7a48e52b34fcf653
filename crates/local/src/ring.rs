//! One direction of a connection: a byte ring beside the kernel's stream.
//!
//! The writer may send by either way, and keeps two rules:
//!
//! 1. Before it gives the kernel a byte, it **takes back** what the ring has unread, and gives the
//!    kernel that first.
//! 2. It goes back to the ring only once the kernel has delivered everything.
//!
//! So unread bytes in the ring always come after those in the reader's kernel socket. A take-back
//! leaves the ring *fenced*, which tells the reader to empty that socket first. The reader copies bytes
//! and then claims them with one compare-and-swap, so each byte is either read or taken back.
//!
//! Positions count bytes, and wrap at 2^32. All zeros is an empty, fenced ring with no reader yet.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

/// The bytes that a ring can hold. Its pages take memory only once they have been used.
pub const CAPACITY: usize = 1 << 20;
/// A writer that reaches a multiple of this starts again at the front, if the ring is empty.
pub(crate) const STRETCH: usize = 4096;

/// In [`Control::read`]: the kernel has no bytes that come before the ring's.
const UNFENCED: u64 = 1 << 32;
/// The unread bytes are on their way to the kernel.
const TAKEN: u64 = 1 << 63;

/// In [`Control::reader`]: the reader has mapped the ring, and has not left.
const ATTACHED: u32 = 1;
const LEFT: u32 = 2;
const ASLEEP: u32 = 4;

/// Keeps words that different ends write out of each other's cache lines. The size is a format.
#[derive(Debug, Default)]
#[repr(C, align(128))]
struct Line<T>(T);

/// The shared words of one ring.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Control {
    /// The end of the written bytes. The high half is the position that lies at the ring's front.
    written: Line<AtomicU64>,
    /// The first unread byte, with [`UNFENCED`] and [`TAKEN`].
    read: Line<AtomicU64>,
    reader: Line<AtomicU32>,
    /// How many bytes the writer's kernel socket had accepted before the ring's unread ones.
    accepted: Line<AtomicU64>,
    /// One more than the part of that count which is not data, or 0 if that is not known.
    handshake: Line<AtomicU64>,
}

/// Where a ring lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    control: NonNull<Control>,
    bytes: NonNull<u8>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Memory {}

impl Memory {
    /// # Safety
    /// `control`, and [`CAPACITY`] bytes at `bytes`, stay mapped for as long as any copy is used.
    pub(crate) unsafe fn new(control: NonNull<Control>, bytes: NonNull<u8>) -> Self {
        Self { control, bytes }
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: it is mapped, its cells are atomic, and any bits are valid in them.
        unsafe { self.control.as_ref() }
    }

    /// The two stretches that hold up to [`CAPACITY`] bytes from `offset` on.
    #[inline(always)]
    fn pieces(&self, offset: u32, len: usize) -> [(*mut u8, usize); 2] {
        let (offset, len) = (offset as usize % CAPACITY, len.min(CAPACITY));
        let first = len.min(CAPACITY - offset);
        [(self.bytes.as_ptr().wrapping_add(offset), first), (self.bytes.as_ptr(), len - first)]
    }

    /// The peer can change these bytes at any time, so they are only ever copied.
    #[inline(always)]
    fn slices(&self, offset: u32, len: usize) -> [&[u8]; 2] {
        // SAFETY: both pieces lie within the ring.
        self.pieces(offset, len).map(|(at, len)| unsafe { std::slice::from_raw_parts(at, len) })
    }
}

/// The bytes from `read` to `written`. None if that cannot be, as after a later take-back.
#[inline(always)]
fn distance(read: u64, written: u32) -> usize {
    let len = written.wrapping_sub(read as u32) as usize;
    if len <= CAPACITY { len } else { 0 }
}

/// What a writer knows of its reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReaderState {
    /// It has yet to map the ring.
    Absent,
    /// It looks at the ring by itself.
    Polling,
    /// It must be woken.
    Asleep,
    /// It may never look again, so unread bytes must be taken back.
    Left,
}

impl ReaderState {
    #[inline(always)]
    fn of(word: u32) -> Self {
        match word {
            ATTACHED => Self::Polling,
            0 => Self::Absent,
            _ if word == ATTACHED | ASLEEP => Self::Asleep,
            _ => Self::Left,
        }
    }
}

/// The sending side of a ring.
#[derive(Debug)]
pub struct Writer {
    memory: Memory,
    written: u32,
    front: u32,
    /// The reader had come at least this far when it was last asked.
    read: u32,
    /// It has used more than the first [`STRETCH`].
    has_spread: bool,
}

impl Writer {
    pub(crate) fn new(memory: Memory) -> Self {
        Self { memory, written: 0, front: 0, read: 0, has_spread: false }
    }

    /// Goes on from where another process's writer left off.
    pub(crate) fn recover(&mut self) {
        let word = self.memory.control().written.0.load(Acquire);
        (self.written, self.front) = (word as u32, (word >> 32) as u32);
    }

    /// As [`recover`](Self::recover), if that writer may yet add more. The reader is stopped first, so that
    /// it cannot pass the end that this finds.
    pub(crate) fn seize(&mut self) {
        self.memory.control().read.0.fetch_or(TAKEN, SeqCst);
        self.recover();
    }

    /// What the reader last said of itself.
    #[inline(always)]
    pub fn reader(&self) -> ReaderState {
        ReaderState::of(self.memory.control().reader.0.load(Relaxed))
    }

    /// Whether the reader has had every byte.
    pub fn is_empty(&self) -> bool {
        self.memory.control().read.0.load(Acquire) as u32 == self.written
    }

    /// How many bytes the reader has yet to read.
    pub(crate) fn unread(&self) -> usize {
        distance(self.memory.control().read.0.load(Acquire), self.written)
    }

    /// Returns whether `len` more bytes fit, with at most `limit` unread.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, limit: usize) -> bool {
        let fits =
            |it: &Self| it.written.wrapping_sub(it.read) as usize + len <= limit.min(CAPACITY);
        let offset = self.written.wrapping_sub(self.front) as usize;
        if offset % STRETCH + len < STRETCH && fits(self) {
            return true;
        }
        self.read = self.memory.control().read.0.load(Acquire) as u32;
        // Short messages thus stay within one page, and in the cache.
        if self.read == self.written {
            self.front = self.written;
        }
        self.has_spread |= self.written.wrapping_sub(self.front) as usize + len >= STRETCH;
        fits(self)
    }

    /// Adds bytes for which there is [room](Self::reserve). The reader does not see them yet.
    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        let [first, second] =
            self.memory.pieces(self.written.wrapping_sub(self.front), bytes.len());
        // SAFETY: both pieces lie within the ring, and are together no longer than `bytes`.
        unsafe {
            shunt_sys::copy_any(&bytes[..first.1], first.0);
            if second.1 != 0 {
                shunt_sys::copy_any(&bytes[first.1..][..second.1], second.0);
            }
        }
        self.written = self.written.wrapping_add(bytes.len() as u32);
    }

    /// Shows the reader what has been put. Each of its sleeps gives [`ReaderState::Asleep`] once.
    #[inline(always)]
    pub fn publish(&mut self) -> ReaderState {
        let control = self.memory.control();
        control.written.0.store(u64::from(self.front) << 32 | u64::from(self.written), Release);
        // A reader that sleeps or leaves says so and then looks, so one of the two sees the other.
        fence(SeqCst);
        let state = self.reader();
        if state == ReaderState::Asleep {
            let _ =
                control.reader.0.compare_exchange(ATTACHED | ASLEEP, ATTACHED, Relaxed, Relaxed);
        }
        state
    }

    /// Takes the unread bytes from the reader, and returns those that the kernel has yet to get.
    /// [`finish_take_back`](Self::finish_take_back) must follow once it has them.
    ///
    /// `accepted` counts all the bytes that the kernel's socket has accepted. It lets a successor
    /// finish the job if the writer is killed in the middle of it.
    pub fn take_back(&mut self, accepted: u64) -> [&[u8]; 2] {
        let control = self.memory.control();
        let (mut read, mut done) = (control.read.0.load(Acquire), 0);
        if distance(read, self.written) == 0 {
            return [&[], &[]];
        } else if read & TAKEN == 0 {
            // Unlike a loop of compare-and-swap, this ends whatever the peer does.
            read = control.read.0.fetch_add(TAKEN, SeqCst);
        } else {
            done = accepted.saturating_sub(control.accepted.0.load(Relaxed)) as usize;
        }
        let len = distance(read, self.written).saturating_sub(done);
        self.memory.slices(self.written.wrapping_sub(self.front).wrapping_sub(len as u32), len)
    }

    /// Says how many bytes the kernel's socket has accepted, before the empty ring is written again.
    pub(crate) fn note_accepted(&self, accepted: u64) {
        self.memory.control().accepted.0.store(accepted, Relaxed);
    }

    /// Whether that count has become `accepted` other than by a take-back.
    pub(crate) fn is_bypassed(&self, accepted: u64) -> bool {
        let control = self.memory.control();
        control.read.0.load(Acquire) & TAKEN == 0 && control.accepted.0.load(Relaxed) != accepted
    }

    /// Says how much of that count is the SYN's.
    pub(crate) fn note_handshake(&self, len: u64) {
        self.memory.control().handshake.0.store(len + 1, Relaxed);
    }

    /// Leaves the ring empty and fenced.
    pub fn finish_take_back(&mut self) {
        self.read = self.written;
        self.memory.control().read.0.swap(self.written.into(), Release);
    }

    /// The pages that an empty ring no longer needs, once for each time that it has used them.
    pub(crate) fn take_spare_pages(&mut self, page: usize) -> Option<(*mut u8, usize)> {
        (self.has_spread && self.is_empty()).then_some(())?;
        (self.has_spread, self.front) = (false, self.written);
        Some(self.memory.pieces(page as u32, CAPACITY)[0])
    }
}

/// One look at a ring.
#[derive(Clone, Copy, Debug)]
pub struct Unread {
    read: u64,
    offset: u32,
    len: usize,
}

impl Unread {
    /// How many bytes there are to read.
    #[inline(always)]
    pub fn len(&self) -> usize {
        if self.is_returning() { 0 } else { self.len }
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many are neither read nor, for certain, in the kernel's socket.
    #[inline(always)]
    pub fn pending_len(&self) -> usize {
        self.len
    }

    /// Whether there are any of those.
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.len != 0
    }

    /// Whether the kernel's socket must be found empty, after this look, before they are read.
    #[inline(always)]
    pub fn is_fenced(&self) -> bool {
        self.read & UNFENCED == 0
    }

    /// Whether the writer is in the middle of giving them to the kernel.
    #[inline(always)]
    pub fn is_returning(&self) -> bool {
        self.read & TAKEN != 0
    }
}

/// The receiving side of a ring.
#[derive(Debug)]
pub struct Reader {
    memory: Memory,
    /// The position that it expects to read next.
    read: u32,
    /// The end of the bytes that [`has_news`](Self::has_news) has reported.
    reported: u32,
    has_left: bool,
}

impl Reader {
    pub(crate) fn new(memory: Memory) -> Self {
        Self { memory, read: 0, reported: 0, has_left: false }
    }

    /// Lets the writer use the ring, and stop waking the reader.
    pub fn poll(&mut self) {
        if !self.has_left {
            self.memory.control().reader.0.store(ATTACHED, Relaxed);
        }
    }

    /// Asks to be woken for any bytes that the next look does not show.
    pub fn sleep(&mut self) {
        self.announce(if self.has_left { LEFT } else { ATTACHED | ASLEEP });
    }

    /// Asks the writer to take back any bytes, at once if the next look does not show them.
    pub fn leave(&mut self) {
        self.has_left = true;
        self.announce(LEFT);
    }

    fn announce(&self, state: u32) {
        self.memory.control().reader.0.store(state, Relaxed);
        fence(SeqCst);
    }

    /// Whether bytes have been written since this was last asked.
    #[inline(always)]
    pub fn has_news(&mut self) -> bool {
        let written = self.memory.control().written.0.load(Relaxed) as u32;
        std::mem::replace(&mut self.reported, written) != written
    }

    /// What there is to read.
    #[inline(always)]
    pub fn look(&self) -> Unread {
        let control = self.memory.control();
        // In this order, no fence that was set before these bytes were written can be missed.
        let written = control.written.0.load(Acquire);
        let read = control.read.0.load(Acquire);
        let offset = (read as u32).wrapping_sub((written >> 32) as u32);
        Unread { read, offset, len: distance(read, written as u32) }
    }

    /// Whether the writer has given the kernel some of the ring's bytes since this was last asked.
    #[inline(always)]
    pub fn has_missed(&mut self, unread: &Unread) -> bool {
        std::mem::replace(&mut self.read, unread.read as u32) != unread.read as u32
    }

    /// The first `len` unread bytes. A copy of them counts only if it is then
    /// [consumed](Self::consume) or [confirmed](Self::confirm).
    #[inline(always)]
    pub fn bytes(&self, unread: &Unread, len: usize) -> [&[u8]; 2] {
        self.memory.slices(unread.offset, len.min(unread.len()))
    }

    /// Claims the first `len` unread bytes, unless the writer has taken them back.
    #[inline(always)]
    pub fn consume(&mut self, unread: &Unread, len: usize) -> bool {
        let next = (unread.read as u32).wrapping_add(len.min(unread.len()) as u32);
        let (word, new) = (&self.memory.control().read.0, u64::from(next) | UNFENCED);
        let is_claimed =
            !unread.is_empty() && word.compare_exchange(unread.read, new, Release, Relaxed).is_ok();
        if is_claimed {
            self.read = next;
        }
        is_claimed
    }

    /// How many of the bytes that are being returned the kernel has, given all that it has `received`.
    pub(crate) fn count_returned(&self, unread: &Unread, received: u64) -> Option<usize> {
        let control = self.memory.control();
        let handshake = control.handshake.0.load(Relaxed).checked_sub(1)?;
        let before = control.accepted.0.load(Relaxed).checked_sub(handshake)?;
        Some(received.checked_sub(before)? as usize).filter(|&count| count <= unread.len)
    }

    /// Whether the kernel has `received` bytes that the writer gave it after the ring's first unread one.
    /// That count must be older than this call.
    pub(crate) fn is_overtaken(&self, received: u64) -> bool {
        let (unread, control) = (self.look(), self.memory.control());
        let handshake = control.handshake.0.load(Relaxed).saturating_sub(1);
        !unread.is_empty() && received.saturating_add(handshake) > control.accepted.0.load(Relaxed)
    }

    /// Ends a dead writer's take-back after `len` bytes. The rest can then be read from the ring.
    pub(crate) fn cut_take_back(&mut self, unread: &Unread, len: usize) {
        let next = (unread.read as u32).wrapping_add(len as u32);
        self.memory.control().read.0.store(next.into(), Relaxed);
    }

    /// Whether the bytes that a peek has copied are still the ring's.
    pub fn confirm(&self, unread: &Unread) -> bool {
        let word = &self.memory.control().read.0;
        word.compare_exchange(unread.read, unread.read, Release, Relaxed).is_ok()
    }
}
