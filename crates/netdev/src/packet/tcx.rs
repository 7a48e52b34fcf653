//! Keeping frames from the kernel with a tcx program (Linux 6.6).
//!
//! The kernel runs the ring's filter and then the tc program on the same frame and the same CPU,
//! with no other frame in between. So only the filter reads the rules: it leaves its verdict in a
//! per-CPU word, and the tc program carries it out.

use shunt_sys::{Errno, HiddenFd};

use super::filter;
use crate::OpenError;
use crate::bpf::asm::Condition::NotEqual;
use crate::bpf::asm::Register::{R0, R1, R9};
use crate::bpf::asm::Width::U32;
use crate::bpf::asm::{Assembler, Label};
use crate::bpf::{Hook, Map, MapKind, Program, ProgramKind};
use crate::classifier::{FragmentNotes, SCRATCH};
use crate::error::Step;
use crate::rules::{EXCLUSIVE, Rules, SHARED};

const TCX_NEXT: i32 = -1;
const TCX_DROP: i32 = 2;

/// For each CPU, whether the latest frame's rule was exclusive.
pub(super) struct Verdict(Map);

/// Attaches the tc program. Returns its link and the verdict that it obeys, or `None` if the kernel
/// has no tcx.
pub(super) fn attach(ifindex: u32) -> Result<Option<(HiddenFd, Verdict)>, OpenError> {
    let verdict = Map::new::<u32, u32>(MapKind::PerCpuArray, 1)
        .privileged_step("create a BPF map", "CAP_BPF")?;
    let dropper = Program::load(ProgramKind::TrafficControl, dropper(&verdict))
        .privileged_step("load a tc program", "CAP_NET_ADMIN")?;
    let link = match dropper.attach(ifindex, Hook::TcxIngress) {
        Err(Errno::INVAL) => return Ok(None),
        Err(Errno::RANGE) => return Err(OpenError::TooManyPrograms),
        link => link.privileged_step("attach a tc program", "CAP_NET_ADMIN")?,
    };
    Ok(Some((link, Verdict(verdict))))
}

impl Verdict {
    /// Emits `R0 = &verdict`.
    pub(super) fn emit_find(&self, asm: &mut Assembler, missing: Label) {
        asm.find_entry(&self.0, 0, SCRATCH, missing);
    }

    /// Emits the ring's choice of frames, which sets the verdict.
    pub(super) fn emit_choice(
        &self,
        asm: &mut Assembler,
        rules: &Rules,
        notes: &FragmentNotes,
        reject: Label,
    ) {
        self.emit_find(asm, reject);
        asm.set(R9, R0);
        // The verdict is cleared first, because another tc program may have consumed the previous
        // frame before this one's saw it.
        asm.store(U32, R9, 0, SHARED);
        filter::emit_match(asm, rules, Some(notes), reject);
        asm.store(U32, R9, 0, R0);
    }
}

fn dropper(verdict: &Map) -> Assembler {
    let mut asm = Assembler::default();
    let [pass] = asm.labels();
    asm.find_entry(verdict, 0, SCRATCH, pass);
    asm.load(U32, R1, R0, 0);
    asm.jump_if(R1, NotEqual, EXCLUSIVE, pass);
    // The verdict is cleared after use. Otherwise it would apply to every frame once the ring has
    // closed and its filter no longer runs.
    asm.store(U32, R0, 0, SHARED);
    asm.exit_with(TCX_DROP);
    asm.place(pass);
    asm.exit_with(TCX_NEXT);
    asm
}
