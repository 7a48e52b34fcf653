//! The XDP program, which hands exclusive flows to their queue's socket and passes the rest.

use shunt_device::Protocol;
use shunt_sys::{Errno, HiddenFd};

use super::detour::Detour;
use super::stamp;
use crate::OpenError;
use crate::bpf::asm::Condition::{AnyBitOf, Below, Equal, NotEqual};
use crate::bpf::asm::Operation::Add;
use crate::bpf::asm::Register::{R0, R1, R2, R3, R8, Stack};
use crate::bpf::asm::Width::{U8, U16, U32, U64};
use crate::bpf::asm::{Assembler, Helper, Label};
use crate::bpf::{Hook, Map, Program, ProgramKind};
use crate::classifier::{self, CONTEXT, Exits, FRAME, FragmentNotes, PROTOCOL, SCRATCH};
use crate::error::Step;
use crate::gauge::{LIMIT, TAKEN};
use crate::rules::{EXCLUSIVE, Rules};

const XDP_DROP: i32 = 1;
const XDP_PASS: i32 = 2;
/// The offset in `struct xdp_md`.
const QUEUE_INDEX: i16 = 16;
/// The longest datagram has this many fragments at IPv6's least MTU.
const MOST_FRAGMENTS: i32 = 54;

/// What the program reads and writes.
#[derive(Clone, Copy)]
pub(super) struct Maps<'a> {
    pub(super) rules: &'a Rules,
    /// Each queue's socket, and its gauge.
    pub(super) sockets: &'a Map,
    pub(super) gauges: &'a Map,
    pub(super) detour: &'a Detour,
}

/// Attaches the program in the interface's driver, and returns its link.
pub(super) fn attach(ifindex: u32, mac: [u8; 6], maps: Maps<'_>) -> Result<HiddenFd, OpenError> {
    let notes = FragmentNotes::new()?;
    let load = |stamps| Program::load(ProgramKind::Xdp, assemble(mac, maps, &notes, stamps));
    // Stamping needs Linux 6.1.
    let program = match load(true).or_else(|_| load(false)) {
        Err(Errno::INVAL) => Err(OpenError::NoXdp("the kernel is older than Linux 5.18")),
        program => program.privileged_step("load an XDP program", "CAP_NET_ADMIN"),
    }?;
    match program.attach(ifindex, Hook::XdpDriver) {
        Err(Errno::BUSY | Errno::EXIST) => {
            Err(OpenError::NoXdp("the interface already has an XDP program"))
        }
        Err(Errno::OPNOTSUPP) => Err(OpenError::NoXdp(
            "the interface's driver does not run XDP programs as it is set up",
        )),
        link => link.privileged_step("attach an XDP program", "CAP_NET_ADMIN"),
    }
}

fn assemble(mac: [u8; 6], maps: Maps<'_>, notes: &FragmentNotes, stamps: bool) -> Assembler {
    let Maps { rules, sockets, gauges, detour } = maps;
    let mut asm = Assembler::default();
    let [take, redirect, miss, unmatched, start_detour, pass] = asm.labels();
    let find_gauge = |asm: &mut Assembler, missing| {
        asm.load(U32, R0, CONTEXT, QUEUE_INDEX);
        asm.find_entry(gauges, R0, SCRATCH, missing);
        asm.set(R8, R0);
    };
    let require_room = |asm: &mut Assembler, further: i32, full| {
        let [has_room] = asm.labels();
        asm.load(U64, R1, R8, TAKEN);
        asm.apply(R1, Add, further);
        asm.load(U64, R2, R8, LIMIT);
        asm.jump_if(R1, Below, R2, has_room);
        asm.jump(full);
        asm.place(has_room);
    };
    asm.set(CONTEXT, R1);
    classifier::emit(&mut asm, rules, Helper::XdpLoadBytes, miss);
    asm.jump_if(R0, NotEqual, EXCLUSIVE, pass);
    require_destination(&mut asm, mac, pass);
    find_gauge(&mut asm, redirect);
    // A TCP segment is never passed to the kernel, whose socket is frozen. If the queue is full,
    // the peer sends it again.
    asm.jump_if(PROTOCOL, NotEqual, Protocol::Udp as i32, take);
    detour.emit_check(&mut asm, pass);
    require_room(&mut asm, 0, start_detour);

    asm.place(take);
    // One CPU at a time serves a queue, so this need not be atomic.
    asm.load(U64, R1, R8, TAKEN);
    asm.apply(R1, Add, 1);
    asm.store(U64, R8, TAKEN, R1);
    asm.place(redirect);
    if stamps {
        stamp::emit(&mut asm);
    }
    asm.set_to_map(R1, sockets);
    asm.load(U32, R2, CONTEXT, QUEUE_INDEX);
    // If the queue has no socket, as after the owner's death, the frame is dropped: the kernel
    // still must not see it.
    asm.set(R3, XDP_DROP);
    asm.call(Helper::RedirectMap);
    asm.exit_with(R0);

    asm.place(miss);
    let exits = Exits { other: unmatched, passed: start_detour };
    notes.emit(&mut asm, (rules, Helper::XdpLoadBytes), exits, |asm, refused| {
        require_destination(asm, mac, refused);
        detour.emit_check(asm, refused);
        find_gauge(asm, refused);
        // The rest of the datagram will follow in any case, so all of it must fit.
        require_room(asm, MOST_FRAGMENTS, refused);
    });
    find_gauge(&mut asm, redirect);
    asm.jump(take);

    asm.place(unmatched);
    classifier::emit_require_unmatchable(&mut asm, pass);
    asm.place(start_detour);
    detour.emit_start(&mut asm);
    asm.place(pass);
    asm.exit_with(XDP_PASS);
    asm
}

/// Jumps to `other` unless the frame is for `mac` or for a multicast group.
fn require_destination(asm: &mut Assembler, mac: [u8; 6], other: Label) {
    const GROUP_BIT: i32 = 1;
    let [group, done] = asm.labels();
    asm.load(U8, R0, Stack, FRAME);
    asm.jump_if(R0, AnyBitOf, GROUP_BIT, group);
    for (offset, pair) in (FRAME..).step_by(2).zip(mac.as_chunks().0) {
        asm.load(U16, R0, Stack, offset);
        asm.jump_if(R0, NotEqual, i32::from(u16::from_ne_bytes(*pair)), other);
    }
    asm.jump(done);
    asm.place(group);
    asm.jump_if(R0, Equal, 0xff, other);
    asm.place(done);
}
