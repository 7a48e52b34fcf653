//! The BPF programs of a fanout group.
//!
//! The kernel runs three on each frame, one after another on the same CPU: the selector, the chosen
//! ring's filter, and the [tc program](crate::packet::tcx). They share a per-CPU word. The selector
//! names a ring in it, and only that ring's filter turns it into an order to drop the kernel's copy.
//! So if a stranger joins or leaves the group, frames go to the kernel and never to a wrong ring.

use crate::OpenError;
use crate::bpf::asm::Assembler;
use crate::bpf::asm::Condition::NotEqual;
use crate::bpf::asm::Operation::Add;
use crate::bpf::asm::Register::{R0, R1, R9};
use crate::bpf::asm::Width::U32;
use crate::bpf::{Program, ProgramKind};
use crate::classifier::{self, CONTEXT};
use crate::error::Step;
use crate::packet::filter;
use crate::packet::tcx::Verdict;
use crate::rules::{EXCLUSIVE, Rules, SHARED};

/// A ring's name in the word is its index plus this, which keeps it apart from the verdicts.
const FIRST_NAME: i32 = 2;

/// Returns the index of the ring for a frame, which is 0 if the frame has no rule.
pub(super) fn selector(rules: &Rules, verdict: &Verdict) -> Result<Program, OpenError> {
    let mut asm = Assembler::default();
    let [miss] = asm.labels();
    asm.set(CONTEXT, R1);
    verdict.emit_find(&mut asm, miss);
    asm.set(R9, R0);
    asm.store(U32, R9, 0, SHARED);
    filter::emit_require_this_host(&mut asm, miss);
    classifier::emit_from_ip_header(&mut asm, rules, miss);
    asm.set(R1, R0);
    asm.apply(R1, Add, FIRST_NAME);
    asm.store(U32, R9, 0, R1);
    asm.exit_with(R0);
    asm.place(miss);
    asm.exit_with(0);
    load(asm)
}

/// The filter of the ring with this index.
pub(super) fn ring_filter(index: usize, verdict: &Verdict) -> Result<Program, OpenError> {
    let mut asm = Assembler::default();
    let [reject] = asm.labels();
    verdict.emit_find(&mut asm, reject);
    asm.load(U32, R1, R0, 0);
    asm.jump_if(R1, NotEqual, FIRST_NAME + index as i32, reject);
    asm.store(U32, R0, 0, EXCLUSIVE);
    asm.exit_with(i32::MAX);
    asm.place(reject);
    asm.exit_with(0);
    load(asm)
}

fn load(program: Assembler) -> Result<Program, OpenError> {
    Program::load(ProgramKind::SocketFilter, program)
        .privileged_step("load a socket filter", "CAP_BPF")
}
