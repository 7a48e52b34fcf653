//! The socket filters of a ring and of its overflow socket.
//!
//! The kernel runs packet sockets' filters newest first, and keeps that order when a link comes
//! back. So once the overflow socket is bound, its filter decides for both sockets. It leaves the
//! ring's verdict in a per-CPU word, which the ring's filter reads.

use super::segment_sizes;
use crate::OpenError;
use crate::bpf::asm::Condition::{Below, Equal, NotEqual};
use crate::bpf::asm::Operation::Add;
use crate::bpf::asm::Register::{R0, R1, R2, R7, R8, R9};
use crate::bpf::asm::Width::{U32, U64};
use crate::bpf::asm::{Assembler, Label};
use crate::bpf::{Map, MapKind, Program, ProgramKind};
use crate::classifier::{CONTEXT, SCRATCH};
use crate::error::Step;
use crate::gauge::{DRAINED, LIMIT, SPILLED, TAKEN};

/// Emits code that falls through if the device wants the frame in [`CONTEXT`], and otherwise jumps
/// to the label.
pub(crate) type Choice<'a> = &'a dyn Fn(&mut Assembler, Label);

// A filter returns how many bytes of the frame to keep.
const REJECT: i32 = 0;
const ACCEPT: i32 = i32::MAX - 1;
/// A frame cut to this length carries no data. In the ring it wakes a sleeping reader, and in the
/// overflow socket it stands for a frame that was lost.
pub(crate) const STUB: i32 = 1;
/// The per-CPU word holds this, or else one more than the ring's answer.
const UNDECIDED: i32 = 0;

/// Loads the ring's filter and the overflow socket's. `sizes` is the table of [`segment_sizes`].
pub(super) fn load(
    choice: Choice<'_>,
    gauge: &Map,
    sizes: Option<&Map>,
) -> Result<[Program; 2], OpenError> {
    let answer = Map::new::<u32, u32>(MapKind::PerCpuArray, 1)
        .privileged_step("create a BPF map", "CAP_BPF")?;
    let load = |filter| {
        Program::load(ProgramKind::SocketFilter, filter)
            .privileged_step("load a socket filter", "CAP_BPF")
    };
    Ok([
        load(for_ring(choice, gauge, &answer))?,
        load(for_overflow(choice, gauge, &answer, sizes))?,
    ])
}

fn for_ring(choice: Choice<'_>, gauge: &Map, answer: &Map) -> Assembler {
    let mut asm = Assembler::default();
    let [undecided, reject] = asm.labels();
    asm.set(CONTEXT, R1);
    asm.find_entry(answer, 0, SCRATCH, reject);
    asm.load(U32, R1, R0, 0);
    asm.jump_if(R1, Equal, UNDECIDED, undecided);
    asm.store(U32, R0, 0, UNDECIDED);
    asm.apply(R1, Add, -1);
    asm.exit_with(R1);

    asm.place(undecided);
    choice(&mut asm, reject);
    asm.find_entry(gauge, 0, SCRATCH, reject);
    asm.fetch_add(R1, R0, TAKEN, 1);
    asm.exit_with(ACCEPT);
    asm.place(reject);
    asm.exit_with(REJECT);
    asm
}

fn for_overflow(choice: Choice<'_>, gauge: &Map, answer: &Map, sizes: Option<&Map>) -> Assembler {
    let mut asm = Assembler::default();
    let [spill, for_ring, unwanted, reject] = asm.labels();
    asm.set(CONTEXT, R1);
    choice(&mut asm, unwanted);
    asm.find_entry(answer, 0, SCRATCH, reject);
    asm.set(R7, R0);
    asm.find_entry(gauge, 0, SCRATCH, reject);
    asm.set(R8, R0);
    if sizes.is_some() {
        segment_sizes::emit_check(&mut asm, spill);
    }
    // No frame may go to the ring while an older one waits in the overflow socket.
    asm.load(U64, R1, R8, SPILLED);
    asm.load(U64, R2, R8, DRAINED);
    asm.jump_if(R1, NotEqual, R2, spill);
    asm.fetch_add(R1, R8, TAKEN, 1);
    asm.load(U64, R2, R8, LIMIT);
    asm.jump_if(R1, Below, R2, for_ring);
    asm.fetch_add(R1, R8, TAKEN, -1);

    asm.place(spill);
    asm.store(U32, R7, 0, REJECT + 1);
    asm.fetch_add(R9, R8, SPILLED, 1);
    if let Some(sizes) = sizes {
        let [no_note] = asm.labels();
        // The ring cannot take a stub of a merged frame. None is needed, because here the reader
        // sleeps on both sockets.
        segment_sizes::emit_note(&mut asm, sizes, R9, no_note);
        asm.exit_with(ACCEPT);
        asm.place(no_note);
        asm.exit_with(STUB);
    } else {
        let [accept] = asm.labels();
        asm.load(U64, R2, R8, DRAINED);
        asm.jump_if(R9, NotEqual, R2, accept);
        // The overflow socket was empty, so the reader may have gone to sleep.
        asm.fetch_add(R1, R8, TAKEN, 1);
        asm.store(U32, R7, 0, STUB + 1);
        asm.place(accept);
        asm.exit_with(ACCEPT);
    }

    asm.place(for_ring);
    asm.store(U32, R7, 0, ACCEPT + 1);
    asm.jump(reject);
    asm.place(unwanted);
    asm.find_entry(answer, 0, SCRATCH, reject);
    asm.store(U32, R0, 0, REJECT + 1);
    asm.place(reject);
    asm.exit_with(REJECT);
    asm
}
