//! What a ring's socket filter is built from.

use crate::bpf::asm::Condition::{AnyBitOf, Equal, NotEqual};
use crate::bpf::asm::Register::R0;
use crate::bpf::asm::Width::U32;
use crate::bpf::asm::{Assembler, Helper, Label};
use crate::classifier::{self, CONTEXT, Exits, FragmentNotes};
use crate::rules::{EXCLUSIVE, Rules};

// Offsets in `struct __sk_buff`.
pub(super) const PACKET_TYPE: i16 = 4;
const VLAN_PRESENT: i16 = 20;
const VLAN_TAG: i16 = 24;

/// Jumps to `miss` if the frame is for another host or for a VLAN.
pub(super) fn emit_require_this_host(asm: &mut Assembler, miss: Label) {
    const VLAN_ID: i32 = 0xfff;
    let [for_this_host, untagged] = asm.labels();
    asm.load(U32, R0, CONTEXT, PACKET_TYPE);
    asm.jump_if(R0, Equal, i32::from(libc::PACKET_HOST), for_this_host);
    asm.jump_if(R0, NotEqual, i32::from(libc::PACKET_MULTICAST), miss);
    asm.place(for_this_host);
    asm.load(U32, R0, CONTEXT, VLAN_PRESENT);
    asm.jump_if(R0, Equal, 0, untagged);
    asm.load(U32, R0, CONTEXT, VLAN_TAG);
    asm.jump_if(R0, AnyBitOf, VLAN_ID, miss);
    asm.place(untagged);
}

/// Like [`classifier::emit`], but frames for another host or for a VLAN are misses, and a multicast
/// frame may match its group's rule. With `notes`, a unicast fragment may match too.
pub(super) fn emit_match(
    asm: &mut Assembler,
    rules: &Rules,
    notes: Option<&FragmentNotes>,
    miss: Label,
) {
    let [no_flow, multicast, found] = asm.labels();
    emit_require_this_host(asm, miss);
    classifier::emit(asm, rules, Helper::SkbLoadBytes, no_flow);
    asm.jump(found);
    asm.place(no_flow);
    asm.load(U32, R0, CONTEXT, PACKET_TYPE);
    if let Some(notes) = notes {
        asm.jump_if(R0, Equal, i32::from(libc::PACKET_MULTICAST), multicast);
        let exits = Exits { other: miss, passed: miss };
        notes.emit(asm, (rules, Helper::SkbLoadBytes), exits, |_, _| ());
        asm.set(R0, EXCLUSIVE);
        asm.jump(found);
    } else {
        asm.jump_if(R0, NotEqual, i32::from(libc::PACKET_MULTICAST), miss);
    }
    asm.place(multicast);
    classifier::emit_group(asm, rules, Helper::SkbLoadBytes, miss);
    asm.place(found);
}
