//! `libshunt.so`: the libc symbols through which a program reaches its sockets.
//!
//! Each symbol chooses a path, turns C arguments into Rust values and calls `shunt-runtime`. Its
//! safety contract is that of the libc function of the same name.
//!
//! - A descriptor that Shunt does not track goes straight to libc.
//! - Shunt's code runs only within `enter::inside`, where signal handlers wait and panics stop.
//! - No value with a destructor is alive across a call into libc that can block, because
//!   cancellation and `siglongjmp` may leave such a call for good.

#![allow(unreachable_pub, reason = "the linker exports these symbols, whatever their Rust path")]

mod allocator;
mod batches;
mod creation;
mod descriptors;
mod elf;
mod enter;
mod epoll;
mod extra;
mod fortified;
mod go;
mod handles;
mod hooks;
mod identity;
mod next;
mod numbers;
mod options;
mod poll;
mod process;
mod pthread;
mod receive;
mod select;
mod send;
mod signals;
mod sockets;
mod spawn;
mod syscall;
mod thread;
mod vectors;
mod wait;
mod watcher;

use shunt_runtime::{Descriptors, Process};

static DESCRIPTORS: Descriptors = Descriptors::new();
static PROCESS: Process = Process::new(&DESCRIPTORS, thread::current);
