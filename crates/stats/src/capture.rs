//! A ring of copied frames for `shunt dump`. Any thread writes; one other process reads.
//!
//! A writer reserves room by advancing the head, and fills it. It then writes the entry's stamp,
//! the complement of its position, which marks the entry as complete. When the ring is full the
//! frame is counted and dropped, so the program never waits.

use std::borrow::Borrow;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::fs::{FallocateFlags, FlockOperation};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cell::Counter;
use crate::layout::{CAPTURE, CAPTURE_LEN, CaptureControl, Header};
use crate::reader::{ReadError, Reader};
use crate::shared::Shared;

const CONTROL: usize = offset_of!(Header, capture);
const STAMP_LEN: usize = size_of::<u64>();
/// Longer than any frame that TSO or GRO produces.
const LONGEST_FRAME: usize = 1 << 19;
/// The writer turns capture off after this many drops, in case the reader was killed. A live reader
/// turns it on again at its next poll.
const DROPS_UNTIL_OFF: u64 = 1 << 16;

/// Which way a frame went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the wire.
    In,
    /// To the wire. Its checksums are not filled in, and it may await segmentation.
    Out,
}

/// An entry's header, between its stamp and its frame.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    nanos: u64,
    len: u32,
    outgoing: u32,
    interface: [u8; 16],
}

fn entry_len(frame_len: usize) -> usize {
    (STAMP_LEN + size_of::<Label>() + frame_len).next_multiple_of(STAMP_LEN)
}

/// Splits `len` bytes at `position` into the ring offsets and lengths of at most two runs.
fn runs(position: u64, len: usize) -> [(usize, usize); 2] {
    let start = position as usize % CAPTURE_LEN;
    let first = len.min(CAPTURE_LEN - start);
    [(CAPTURE + start, first), (CAPTURE, len - first)]
}

/// The writing end.
#[derive(Clone, Debug)]
pub struct Capture {
    /// Points straight at the header's flag, so that checking it takes one load.
    wanted: NonNull<Counter>,
    shared: Arc<Shared>,
}

// SAFETY: the pointer is to an atomic cell, in a mapping that `shared` keeps alive.
unsafe impl Send for Capture {}
// SAFETY: as above.
unsafe impl Sync for Capture {}

impl Capture {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { wanted: NonNull::from(&shared.header().capture.wanted), shared }
    }

    /// Whether anybody is capturing. Call [`record`](Self::record) only then.
    #[inline]
    pub fn wanted(&self) -> bool {
        // SAFETY: the pointer came from a reference into the mapping that `shared` keeps alive.
        unsafe { self.wanted.as_ref() }.get() != 0
    }

    /// Copies the Ethernet frame that `pieces` make up. Never blocks and makes no system call.
    #[cold]
    pub fn record(&self, direction: Direction, interface: &str, pieces: &[&[u8]]) {
        // The ring's memory is allocated only when a reader starts a capture.
        if !self.wanted() {
            return;
        }
        shunt_sys::panics::trap(if direction == Direction::In { "received" } else { "sent" });
        let control = &self.shared.header().capture;
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        let reserve = |head: u64| {
            let end = head.wrapping_add(entry_len(len) as u64);
            let taken = end.wrapping_sub(control.tail.atomic().load(Acquire));
            (len <= LONGEST_FRAME && head.is_multiple_of(8) && taken <= CAPTURE_LEN as u64)
                .then_some(end)
        };
        let Ok(start) = control.head.atomic().fetch_update(Relaxed, Relaxed, reserve) else {
            if control.dropped.atomic().fetch_add(1, Relaxed) % DROPS_UNTIL_OFF
                == DROPS_UNTIL_OFF - 1
            {
                control.wanted.set(0);
            }
            return;
        };
        let mut label = Label {
            nanos: shunt_sys::realtime_nanos(),
            len: len as u32,
            outgoing: (direction == Direction::Out).into(),
            interface: [0; 16],
        };
        label.interface.iter_mut().zip(interface.bytes()).for_each(|(to, from)| *to = from);
        let memory = self.shared.memory.as_ptr();
        let mut position = start.wrapping_add(STAMP_LEN as u64);
        for piece in [label.as_bytes()].iter().chain(pieces) {
            let [(first, first_len), (second, second_len)] = runs(position, piece.len());
            // SAFETY: both runs lie inside the ring, and together they are as long as the piece.
            unsafe {
                memory.add(first).copy_from_nonoverlapping(piece.as_ptr(), first_len);
                memory
                    .add(second)
                    .copy_from_nonoverlapping(piece[first_len..].as_ptr(), second_len);
            }
            position = position.wrapping_add(piece.len() as u64);
        }
        // SAFETY: `start` was checked to be a multiple of 8, so the word is aligned and in the ring.
        let stamp = unsafe { AtomicU64::from_ptr(memory.add(runs(start, 0)[0].0).cast()) };
        stamp.store(!start, Release);
    }
}

/// A captured frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// When, in nanoseconds since 1970.
    pub nanos: u64,
    /// Which way.
    pub direction: Direction,
    /// The interface's name.
    pub interface: String,
    /// The frame, from its Ethernet header on.
    pub bytes: Vec<u8>,
}

/// The reading end. The process copies its frames for as long as this lives.
#[derive(Debug)]
pub struct Tap<R: Borrow<Reader>> {
    reader: R,
    tail: u64,
    dropped_before: u64,
}

impl<R: Borrow<Reader>> Tap<R> {
    /// Starts a capture from the process whose counters are `source`.
    pub fn start(source: R) -> Result<Self, ReadError> {
        let reader = source.borrow();
        let failed = |errno: rustix::io::Errno| reader.failed(errno.into());
        match rustix::fs::fcntl_lock(&reader.file, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::AGAIN) => return Err(ReadError::Busy),
            locked => locked.map_err(failed)?,
        }
        rustix::fs::fallocate(
            &reader.file,
            FallocateFlags::empty(),
            CAPTURE as u64,
            CAPTURE_LEN as u64,
        )
        .map_err(failed)?;
        let control: CaptureControl = reader.read(CONTROL)?;
        let tap = Self {
            reader: source,
            tail: control.head.get(),
            dropped_before: control.dropped.get(),
        };
        tap.renew().map(|()| tap)
    }

    /// The process's counters.
    pub fn reader(&self) -> &Reader {
        self.reader.borrow()
    }

    /// The frames since the last call, in order.
    pub fn take(&mut self) -> Result<Vec<Packet>, ReadError> {
        let head = self.reader().read::<CaptureControl>(CONTROL)?.head.get();
        let waiting = head.wrapping_sub(self.tail);
        if waiting > CAPTURE_LEN as u64 {
            return Err(self.reader().corrupt());
        }
        // `pread` copies bytes in no defined order. So the first copy only finds the complete
        // entries, and a second one reads their content.
        let (_, finished) = self.entries(&self.copy(waiting as usize)?);
        fence(Acquire);
        let (packets, len) = self.entries(&self.copy(finished)?);
        self.tail = self.tail.wrapping_add(len as u64);
        self.renew().map(|()| packets)
    }

    /// How many frames found the ring full.
    pub fn dropped(&self) -> Result<u64, ReadError> {
        let control: CaptureControl = self.reader().read(CONTROL)?;
        Ok(control.dropped.get().wrapping_sub(self.dropped_before))
    }

    fn copy(&self, len: usize) -> Result<Vec<u8>, ReadError> {
        let mut bytes = vec![0; len];
        let [(first, first_len), (second, _)] = runs(self.tail, len);
        self.reader().read_into(first, &mut bytes[..first_len])?;
        self.reader().read_into(second, &mut bytes[first_len..]).map(|()| bytes)
    }

    /// The finished entries at the front of `bytes`, and the room that they take.
    fn entries(&self, bytes: &[u8]) -> (Vec<Packet>, usize) {
        let entry = |at: usize| {
            let (stamp, rest) = u64::read_from_prefix(bytes.get(at..)?).ok()?;
            let (label, rest) = Label::read_from_prefix(rest).ok()?;
            let name = label.interface.split(|byte| *byte == 0).next()?;
            (stamp == !self.tail.wrapping_add(at as u64)).then_some(())?;
            Some(Packet {
                nanos: label.nanos,
                direction: if label.outgoing == 0 { Direction::In } else { Direction::Out },
                interface: String::from_utf8_lossy(name).into_owned(),
                bytes: rest.get(..label.len as usize)?.to_vec(),
            })
        };
        let (mut packets, mut at) = (Vec::new(), 0);
        while let Some(packet) = entry(at) {
            at += entry_len(packet.bytes.len());
            packets.push(packet);
        }
        (packets, at.min(bytes.len()))
    }

    fn renew(&self) -> Result<(), ReadError> {
        fence(SeqCst);
        self.reader().write(CONTROL + offset_of!(CaptureControl, tail), self.tail.as_bytes())?;
        self.want(1)
    }

    fn want(&self, wanted: u64) -> Result<(), ReadError> {
        self.reader().write(CONTROL + offset_of!(CaptureControl, wanted), wanted.as_bytes())
    }
}

impl<R: Borrow<Reader>> Drop for Tap<R> {
    fn drop(&mut self) {
        let _ = self.want(0);
        let _ = rustix::fs::fcntl_lock(&self.reader().file, FlockOperation::Unlock);
    }
}
