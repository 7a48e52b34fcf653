//! Receiving merged datagrams before Linux 6.2, where an offload header cannot describe them.
//!
//! A socket with offload headers drops such a frame. So it is sent to the overflow socket, which
//! then has none. The filter notes each spilled frame's length and segment size in a table, and
//! the reader finds the note by the length.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use rustix::mm::MapFlags;
use shunt_device::{ETHERNET_HEADER_LEN, Protocol};
use shunt_sys::Mapping;

use crate::OpenError;
use crate::bpf::asm::Condition::{Below, Equal, NotEqual};
use crate::bpf::asm::Operation::{Add, And, ShiftLeft, Subtract};
use crate::bpf::asm::Register::{self, R0, R1, R2, R3, R4, Stack};
use crate::bpf::asm::Width::{U8, U16, U32, U64};
use crate::bpf::asm::{Assembler, Helper, Label};
use crate::bpf::{Map, MapKind};
use crate::classifier::{CONTEXT, IPV4_PROTOCOL, IPV6_NEXT_HEADER, SCRATCH, big_endian};
use crate::error::Step;

/// How many frames can wait.
const NOTES: usize = 1 << 16;
/// A frame may overtake this many that other CPUs spilled before it.
const MOST_OVERTAKEN: u64 = 64;

// Offsets in `struct __sk_buff`.
const LENGTH: i16 = 0;
const ETHERTYPE: i16 = 16;
const SEGMENT_SIZE: i16 = 176;

#[repr(C)]
struct Note {
    /// The low half of the frame's place among all that have been spilled.
    number: AtomicU32,
    len: AtomicU16,
    segment_size: AtomicU16,
}

#[repr(C)]
struct Table {
    notes: [Note; NOTES],
    /// The number of the oldest frame whose note may still be needed.
    oldest: AtomicU64,
}

pub(super) fn map() -> Result<Map, OpenError> {
    Map::new::<u32, Table>(MapKind::MappableArray, 1).privileged_step("create a BPF map", "CAP_BPF")
}

/// Emits a jump to `merged` if the frame holds several datagrams.
pub(super) fn emit_check(asm: &mut Assembler, merged: Label) {
    let [read, done] = asm.labels();
    asm.load(U32, R0, CONTEXT, SEGMENT_SIZE);
    asm.jump_if(R0, Equal, 0, done);
    asm.set(R2, ETHERNET_HEADER_LEN as i32 + i32::from(IPV4_PROTOCOL));
    asm.load(U32, R0, CONTEXT, ETHERTYPE);
    asm.jump_if(R0, Equal, big_endian(libc::ETH_P_IP), read);
    asm.set(R2, ETHERNET_HEADER_LEN as i32 + i32::from(IPV6_NEXT_HEADER));
    asm.place(read);
    asm.set(R1, CONTEXT);
    asm.set_to_stack(R3, SCRATCH);
    asm.set(R4, 1);
    asm.call(Helper::SkbLoadBytes);
    asm.load(U8, R0, Stack, SCRATCH);
    asm.jump_if(R0, NotEqual, Protocol::Tcp as i32, merged);
    asm.place(done);
}

/// Emits the noting of the frame with this `number`, or a jump to `full`.
pub(super) fn emit_note(asm: &mut Assembler, table: &Map, number: Register, full: Label) {
    let [has_room] = asm.labels();
    asm.find_entry(table, 0, SCRATCH, full);
    asm.set(R1, R0);
    asm.apply(R1, Add, offset_of!(Table, oldest) as i32);
    asm.load(U64, R2, R1, 0);
    asm.set(R1, number);
    asm.apply(R1, Subtract, R2);
    asm.jump_if(R1, Below, NOTES as i32, has_room);
    asm.jump(full);
    asm.place(has_room);
    asm.set(R1, number);
    asm.apply(R1, And, NOTES as i32 - 1);
    asm.apply(R1, ShiftLeft, size_of::<Note>().ilog2() as i32);
    asm.apply(R0, Add, R1);
    for (from, to) in
        [(LENGTH, offset_of!(Note, len)), (SEGMENT_SIZE, offset_of!(Note, segment_size))]
    {
        asm.load(U32, R1, CONTEXT, from);
        asm.store(U16, R0, to as i16, R1);
    }
    asm.store(U32, R0, offset_of!(Note, number) as i16, number);
}

/// The reader's side of the table.
#[derive(Debug)]
pub(super) struct SegmentSizes(Mapping);

impl SegmentSizes {
    pub(super) fn new(map: &Map) -> Result<Self, OpenError> {
        let memory = Mapping::shared(map, 0, size_of::<Table>(), MapFlags::empty());
        memory.step("map a BPF array").map(Self)
    }

    /// The segment size of the oldest frame of this length, among the first `spilled`.
    pub(super) fn take(&self, len: usize, spilled: u64) -> Option<u16> {
        let Table { notes, oldest } = self.table();
        let first = oldest.load(Relaxed);
        let note_of = |number: u64| &notes[number as usize % NOTES];
        let number = (first..spilled).take(NOTES).find(|&number| {
            let note = note_of(number);
            (note.number.load(Relaxed), note.len.load(Relaxed)) == (number as u32, len as u16)
        })?;
        let segment_size = note_of(number).segment_size.load(Relaxed);
        // The marker is a number that no frame in this slot can have, so the note cannot be used
        // twice.
        note_of(number).number.store(!number as u32, Relaxed);
        self.forget_before(first.max(number.saturating_sub(MOST_OVERTAKEN)));
        Some(segment_size)
    }

    /// Frees the notes of earlier frames, which have all been read or lost.
    pub(super) fn forget_before(&self, number: u64) {
        self.table().oldest.store(number, Release);
    }

    fn table(&self) -> &Table {
        // SAFETY: the mapping starts on a page and holds a table, which is only atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
