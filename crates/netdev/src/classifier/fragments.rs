//! The BPF code that sends all the fragments of a datagram the same way.
//!
//! Only the first fragment has the ports. So whichever fragment arrives first leaves a note of the
//! way that it went, and the others follow. A datagram that starts with a later fragment is always
//! the kernel's, because it may be for any socket.

use std::mem::offset_of;

use super::{
    Classifier, DESTINATION, ETHERNET, ETHERTYPE, FRAME, IP, IPV4_DESTINATION, IPV4_FRAGMENT,
    IPV4_LEN, IPV4_PROTOCOL, IPV4_SOURCE, IPV6_ADDRESSES, IPV6_FRAGMENT, IPV6_LEN,
    IPV6_NEXT_HEADER, KEY, MORE_FRAGMENTS_OR_OFFSET, PROTOCOL, SCRATCH, SOURCE, SOURCE_PORT,
    TRANSPORT_OFFSET, UDP, WITHOUT_OPTIONS, big_endian, emit_look_up,
};
use crate::OpenError;
use crate::bpf::asm::Condition::{AnyBitOf, Equal, NotEqual};
use crate::bpf::asm::Operation::{Add, And, ShiftLeft};
use crate::bpf::asm::Register::{R0, R1, R2, R3, R4, R8, Stack};
use crate::bpf::asm::Width::{U8, U16, U32, U64};
use crate::bpf::asm::{Assembler, Helper, Label};
use crate::bpf::{Map, MapKind};
use crate::error::Step;
use crate::rules::{Key, Rules};

/// About as many datagrams as fit the memory that Linux allows for reassembly.
const MOST_NOTES: u32 = 4096;
const IPV6_FRAGMENT_LEN: i32 = 8;

/// The map's value. Its key is a rule's, with the datagram's identification in place of the ports.
#[repr(C)]
struct Note {
    /// How far the fragments have come in order. The note is removed if they reach the end like that.
    reached: u32,
    is_taken: u32,
}

const REACHED: i16 = offset_of!(Note, reached) as i16;
const IS_TAKEN: i16 = offset_of!(Note, is_taken) as i16;

// The stack, below the classifier's.
const NOTE_KEY: i16 = (SCRATCH & !7) - size_of::<Key>() as i16;
const NOTE: i16 = NOTE_KEY - size_of::<Note>() as i16;
/// An IPv6 fragment header, which ends with the identification.
const HEADER: i16 = NOTE - IPV6_FRAGMENT_LEN as i16;
const IDENTIFICATION: i16 = HEADER + 4;
/// Where the fragment's payload starts and ends in the datagram, and whether more follows.
const START: i16 = HEADER - 8;
const END: i16 = START - 8;
const HAS_MORE: i16 = END - 8;

/// `BPF_ANY` and `BPF_NOEXIST`.
const REPLACE: i32 = 0;
const ONLY_IF_NEW: i32 = 1;

/// Where the code goes on if the device does not take the frame.
#[derive(Clone, Copy)]
pub(crate) struct Exits {
    /// It is no fragment of a UDP datagram. The classifier's stack and registers are unchanged.
    pub(crate) other: Label,
    /// It is a fragment for the kernel.
    pub(crate) passed: Label,
}

/// The ways that the datagrams which are now arriving have gone.
pub(crate) struct FragmentNotes(Map);

impl FragmentNotes {
    pub(crate) fn new() -> Result<Self, OpenError> {
        let map = Map::new::<Key, Note>(MapKind::LeastRecentlyUsed, MOST_NOTES);
        map.privileged_step("create a BPF map", "CAP_BPF").map(Self)
    }

    /// Emits what follows a miss of [`emit`](super::emit). It falls through for a fragment that the
    /// device must take. `require_room` emits a jump to its label if no datagram may begin now.
    pub(crate) fn emit(
        &self,
        asm: &mut Assembler,
        (rules, reader): (&Rules, Helper),
        exits @ Exits { passed, .. }: Exits,
        require_room: impl FnOnce(&mut Assembler, Label),
    ) {
        let [refused, later, taken] = asm.labels();
        emit_parse(asm, reader, exits);
        asm.load(U64, R0, Stack, START);
        asm.jump_if(R0, NotEqual, 0, later);
        // RFC 6946: a fragment that is a whole datagram has nothing to do with any other.
        asm.load(U64, R0, Stack, HAS_MORE);
        asm.jump_if(R0, Equal, 0, passed);
        asm.jump_if(TRANSPORT_OFFSET, Equal, 0, refused);
        Classifier { asm, reader, miss: refused, skipped: 0 }.read(
            SOURCE_PORT,
            TRANSPORT_OFFSET,
            4,
        );
        asm.store(U8, Stack, KEY + offset_of!(Key, is_for_fragments) as i16, 1);
        emit_look_up(asm, rules, refused);
        require_room(asm, refused);
        self.emit_claim(asm, passed);
        asm.jump(taken);

        // This replaces any note that an earlier datagram with the same identification has left.
        asm.place(refused);
        asm.load(U64, R0, Stack, END);
        asm.store(U32, Stack, NOTE + REACHED, R0);
        self.emit_write(asm, REPLACE);
        asm.jump(passed);

        asm.place(later);
        self.emit_follow(asm, passed);
        asm.place(taken);
    }

    /// For a first fragment that the device wants. It goes to the kernel if a later one has.
    fn emit_claim(&self, asm: &mut Assembler, passed: Label) {
        asm.store(U32, Stack, NOTE + IS_TAKEN, 1);
        self.emit_write(asm, ONLY_IF_NEW);
        asm.look_up(&self.0, NOTE_KEY);
        asm.jump_if(R0, Equal, 0, passed);
        asm.load(U64, R1, Stack, END);
        asm.store(U32, R0, REACHED, R1);
        asm.load(U32, R1, R0, IS_TAKEN);
        asm.jump_if(R1, Equal, 0, passed);
    }

    /// For a later fragment.
    fn emit_follow(&self, asm: &mut Assembler, passed: Label) {
        let [noted, decided] = asm.labels();
        asm.look_up(&self.0, NOTE_KEY);
        asm.jump_if(R0, NotEqual, 0, noted);
        // Another CPU may have the first fragment, and be quicker.
        self.emit_write(asm, ONLY_IF_NEW);
        asm.look_up(&self.0, NOTE_KEY);
        asm.jump_if(R0, Equal, 0, passed);

        asm.place(noted);
        asm.load(U32, R8, R0, IS_TAKEN);
        asm.load(U32, R1, R0, REACHED);
        asm.load(U64, R2, Stack, START);
        asm.jump_if(R1, NotEqual, R2, decided);
        asm.load(U64, R1, Stack, END);
        asm.store(U32, R0, REACHED, R1);
        asm.load(U64, R1, Stack, HAS_MORE);
        asm.jump_if(R1, NotEqual, 0, decided);
        asm.set_to_map(R1, &self.0);
        asm.set_to_stack(R2, NOTE_KEY);
        asm.call(Helper::MapDelete);
        asm.place(decided);
        asm.jump_if(R8, Equal, 0, passed);
    }

    fn emit_write(&self, asm: &mut Assembler, mode: i32) {
        asm.set_to_map(R1, &self.0);
        asm.set_to_stack(R2, NOTE_KEY);
        asm.set_to_stack(R3, NOTE);
        asm.set(R4, mode);
        asm.call(Helper::MapUpdate);
    }
}

/// Fills in the stack, with a note of zeros. [`TRANSPORT_OFFSET`] says where a first fragment has its
/// ports, or is 0 if that fragment is not one that a rule can match.
fn emit_parse(asm: &mut Assembler, reader: Helper, Exits { other, passed }: Exits) {
    let [has_headers, ipv6, parsed] = asm.labels();
    asm.load(U16, R0, Stack, ETHERTYPE);
    asm.jump_if(R0, NotEqual, 0, has_headers);
    // A last fragment may end before the place of the ports, and then nothing has been read.
    Classifier { asm, reader, miss: other, skipped: 0 }.read(FRAME, 0, ETHERNET + IPV4_LEN);
    asm.load(U16, R0, Stack, ETHERTYPE);
    asm.place(has_headers);
    asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IP), ipv6);
    emit_parse_ipv4(asm, other, parsed);
    asm.place(ipv6);
    asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IPV6), other);
    asm.load(U8, R0, Stack, IP + IPV6_NEXT_HEADER);
    asm.jump_if(R0, NotEqual, i32::from(IPV6_FRAGMENT), other);
    emit_parse_ipv6(Classifier { asm, reader, miss: passed, skipped: 0 }, parsed);

    asm.place(parsed);
    asm.set(PROTOCOL, UDP);
    for word in (0..-KEY).step_by(8) {
        asm.load(U64, R0, Stack, KEY + word);
        asm.store(U64, Stack, NOTE_KEY + word, R0);
    }
    asm.load(U32, R0, Stack, IDENTIFICATION);
    asm.store(U32, Stack, NOTE_KEY + (SOURCE_PORT - KEY), R0);
}

fn emit_parse_ipv4(asm: &mut Assembler, other: Label, parsed: Label) {
    const TOTAL_LEN: i16 = 2;
    const OWN_IDENTIFICATION: i16 = 4;
    const MORE: i32 = 0x2000;
    let [is_fragment] = asm.labels();
    asm.load(U16, R0, Stack, IP + IPV4_FRAGMENT);
    asm.jump_if(R0, AnyBitOf, big_endian(MORE_FRAGMENTS_OR_OFFSET), is_fragment);
    asm.jump(other);
    asm.place(is_fragment);
    asm.load(U8, R0, Stack, IP + IPV4_PROTOCOL);
    asm.jump_if(R0, NotEqual, UDP, other);
    emit_clear(asm);
    for (field, offset) in [(SOURCE, IPV4_SOURCE), (DESTINATION, IPV4_DESTINATION)] {
        asm.load(U32, R0, Stack, IP + offset);
        asm.store(U32, Stack, field, R0);
    }
    asm.load(U16, R0, Stack, IP + OWN_IDENTIFICATION);
    asm.store(U32, Stack, IDENTIFICATION, R0);
    emit_place(asm, IP + IPV4_FRAGMENT, MORE);
    asm.apply(R2, And, MORE - 1);
    asm.apply(R2, ShiftLeft, 3);
    emit_extent(asm, IP + TOTAL_LEN, IPV4_LEN);
    asm.load(U8, R0, Stack, IP);
    asm.jump_if(R0, NotEqual, WITHOUT_OPTIONS, parsed);
    asm.set(TRANSPORT_OFFSET, ETHERNET + IPV4_LEN);
    asm.jump(parsed);
}

fn emit_parse_ipv6(mut classifier: Classifier<'_>, parsed: Label) {
    const PAYLOAD_LEN: i16 = 4;
    emit_clear(classifier.asm);
    classifier.read(SOURCE, ETHERNET + IPV6_ADDRESSES, IPV6_LEN - IPV6_ADDRESSES);
    classifier.read(HEADER, ETHERNET + IPV6_LEN, IPV6_FRAGMENT_LEN);
    let asm = classifier.asm;
    asm.store(U8, Stack, KEY + offset_of!(Key, is_ipv6) as i16, 1);
    emit_place(asm, HEADER + 2, 1);
    asm.apply(R2, And, !7);
    emit_extent(asm, IP + PAYLOAD_LEN, IPV6_FRAGMENT_LEN);
    asm.load(U8, R0, Stack, HEADER);
    asm.jump_if(R0, NotEqual, UDP, parsed);
    asm.set(TRANSPORT_OFFSET, ETHERNET + IPV6_LEN + IPV6_FRAGMENT_LEN);
}

fn emit_clear(asm: &mut Assembler) {
    asm.set(TRANSPORT_OFFSET, 0);
    for offset in (KEY..0).step_by(8).chain([NOTE, HEADER]) {
        asm.store(U64, Stack, offset, 0);
    }
}

/// Stores the bit `more` of the field with a fragment's offset and flags, and leaves the field in `R2`.
fn emit_place(asm: &mut Assembler, field: i16, more: i32) {
    emit_number(asm, field);
    asm.set(R2, R0);
    asm.apply(R0, And, more);
    asm.store(U64, Stack, HAS_MORE, R0);
}

/// Stores the extent of a fragment that starts at `R2`, and whose length field counts `headers` too.
fn emit_extent(asm: &mut Assembler, field: i16, headers: i32) {
    asm.store(U64, Stack, START, R2);
    emit_number(asm, field);
    asm.apply(R0, Add, -headers);
    asm.apply(R0, Add, R2);
    asm.store(U64, Stack, END, R0);
}

/// Emits `R0 =` the big-endian 16-bit field on the stack.
fn emit_number(asm: &mut Assembler, field: i16) {
    asm.load(U8, R0, Stack, field);
    asm.apply(R0, ShiftLeft, 8);
    asm.load(U8, R1, Stack, field + 1);
    asm.apply(R0, Add, R1);
}
