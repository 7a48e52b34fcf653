//! Keeping datagrams in order while some of them go through the kernel.
//!
//! A UDP socket merges what the kernel and the device bring by their arrival times. The kernel
//! stamps a frame only at the end of the driver's batch, when a later one may already have got its
//! stamp from the XDP program. So after passing a datagram, the program passes the others on that
//! CPU too, until the sidecar's filter has seen a frame reach the stack.

use crate::OpenError;
use crate::bpf::asm::Condition::{Below, Equal};
use crate::bpf::asm::Operation::Add;
use crate::bpf::asm::Register::{R0, R1, R9};
use crate::bpf::asm::Width::U64;
use crate::bpf::asm::{Assembler, Helper, Label};
use crate::bpf::{Map, MapKind};
use crate::classifier::SCRATCH;
use crate::error::Step;

/// No driver batch lasts this long. With RPS the sidecar's filter runs on another CPU, so only this
/// timeout ends a detour.
const LONGEST_NANOS: i32 = 10_000_000;

/// For each CPU, when its detour ends at the latest, or 0 if it has none.
pub(super) struct Detour(Map);

impl Detour {
    pub(super) fn new() -> Result<Self, OpenError> {
        let map = Map::new::<u32, u64>(MapKind::PerCpuArray, 1);
        map.privileged_step("create a BPF map", "CAP_BPF").map(Self)
    }

    /// Emits a jump to `pass` if this CPU has a detour.
    pub(super) fn emit_check(&self, asm: &mut Assembler, pass: Label) {
        let [none] = asm.labels();
        asm.find_entry(&self.0, 0, SCRATCH, none);
        asm.set(R9, R0);
        asm.load(U64, R1, R9, 0);
        asm.jump_if(R1, Equal, 0, none);
        asm.call(Helper::MonotonicNanos);
        asm.load(U64, R1, R9, 0);
        asm.jump_if(R0, Below, R1, pass);
        asm.store(U64, R9, 0, 0);
        asm.place(none);
    }

    pub(super) fn emit_start(&self, asm: &mut Assembler) {
        let [done] = asm.labels();
        asm.find_entry(&self.0, 0, SCRATCH, done);
        asm.set(R9, R0);
        asm.call(Helper::MonotonicNanos);
        asm.apply(R0, Add, LONGEST_NANOS);
        asm.store(U64, R9, 0, R0);
        asm.place(done);
    }

    pub(super) fn emit_end(&self, asm: &mut Assembler) {
        let [done] = asm.labels();
        asm.find_entry(&self.0, 0, SCRATCH, done);
        asm.store(U64, R0, 0, 0);
        asm.place(done);
    }
}
