//! Recognising a program that has system call instructions of its own, as with Go or rustix.
//!
//! Shunt would not see its first use of a connection that it has inherited on loan. So such a program
//! waits for all of them before it starts. A false alarm costs only that wait.

use std::ffi::{OsStr, c_ulong};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::PROCESS;
use crate::elf::{self, Object};
use crate::enter::inside;

/// Waits for the connections that the program has inherited on loan, if it may use them unseen.
pub fn settle_loans() {
    inside(|_| {
        if PROCESS.has_loans() && is_in_program() {
            PROCESS.settle_loans();
        }
    });
}

fn is_in_program() -> bool {
    let mut found = false;
    elf::each_object(|object| {
        found = !is_of_system(&object) && object.code().any(has_system_call);
        if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    found
}

/// Whether it is libc, the loader, the vDSO or a preloaded library, which use no inherited socket.
fn is_of_system(object: &Object) -> bool {
    // SAFETY: it only reads the auxiliary vector.
    let auxiliary = |kind: c_ulong| unsafe { libc::getauxval(kind) } as usize;
    let name = Path::new(OsStr::from_bytes(object.path.to_bytes())).file_name();
    let preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut preloads = preloads.as_bytes().split(|byte| b": ".contains(byte));
    [libc::AT_BASE, libc::AT_SYSINFO_EHDR]
        .iter()
        .any(|&it| object.segment_at(auxiliary(it)).is_some())
        || name.is_some_and(|name| {
            name == "libc.so.6"
                || preloads.any(|entry| Path::new(OsStr::from_bytes(entry)).ends_with(name))
        })
}

/// Looks for `syscall` without decoding, and so has to rule out the same two bytes in an operand.
#[cfg(target_arch = "x86_64")]
fn has_system_call(code: &[u8]) -> bool {
    /// The upper half of a displacement within 3 MiB. No compiler puts such bytes after `syscall`.
    const NEAR: std::ops::RangeInclusive<i16> = -48..=48;
    /// The number of `rt_sigreturn`, whose call libgcc's unwinder holds as a constant.
    const SIGNAL_RETURN: [u8; 4] = [15, 0, 0, 0];
    code.windows(4).enumerate().any(|(at, bytes)| {
        matches!(*bytes, [0x0f, 0x05, low, high]
            if low != 0
                && !NEAR.contains(&i16::from_le_bytes([low, high]))
                && !code[..at].ends_with(&SIGNAL_RETURN))
    })
}

#[cfg(target_arch = "aarch64")]
fn has_system_call(code: &[u8]) -> bool {
    const SVC: u32 = 0xd400_0001;
    code.chunks_exact(4).any(|word| word == SVC.to_le_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_program_has_calls_of_its_own_and_its_libraries_have_none() {
        // The linker keeps only the calls that are used.
        assert!(shunt_sys::file::list("/").is_ok());
        let mut culprits = Vec::new();
        elf::each_object(|object| {
            if !is_of_system(&object) && object.code().any(has_system_call) {
                culprits.push(object.path);
            }
            ControlFlow::Continue(())
        });
        assert_eq!(culprits, [c""], "the program has no path, and rustix is part of it");
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_displacement_is_not_taken_for_the_instruction() {
        let (compare, clear_edi) = ([0x0f, 0x05, 0x3d, 0], [0x0f, 0x05, 0x31, 0xff]);
        assert!(has_system_call(&compare) && has_system_call(&clear_edi));
        for offset in [0x050f, 0x02_050f, 0x05_0f79, -0xfaf1_i32] {
            assert!(!has_system_call(&[&[0xe8][..], &offset.to_le_bytes(), &[0x48]].concat()));
        }
    }
}
