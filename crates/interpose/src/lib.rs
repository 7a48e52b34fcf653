//! Standing between a program and libc.
//!
//! - [`enter`] crosses into Shunt's code, where signal handlers wait and panics stop.
//! - [`next`] reaches the functions that Shunt's symbols hide.
//! - No value with a destructor may be alive across a call into libc that can block, because
//!   cancellation and `siglongjmp` may leave such a call for good.

pub mod allowed;
pub mod batch;
#[doc(hidden)]
pub mod chain;
pub mod creation;
pub mod data;
mod elf;
pub mod enter;
pub mod go;
mod libc_table;
pub mod next;
pub mod raw_calls;
pub mod sanitizers;
pub mod thread;
pub mod wait;

use shunt_runtime::{Descriptors, Process};

/// The process's descriptor table. It is a static of its own so that it takes no room in the file.
pub static DESCRIPTORS: Descriptors = Descriptors::new();
/// The process.
pub static PROCESS: Process = Process::new(&DESCRIPTORS, thread::current);
