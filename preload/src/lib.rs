//! `libshunt.so`: the libc symbols through which a program reaches its sockets.
//!
//! Each symbol chooses a path, turns C arguments into Rust values and calls the crates below. Its
//! safety contract is that of the libc function of the same name.
//!
//! - A descriptor that Shunt does not track goes straight to libc.
//! - Shunt's code runs only within `enter::inside`, where signal handlers wait and panics stop.
//! - No value with a destructor is alive across a call into libc that can block, because
//!   cancellation and `siglongjmp` may leave such a call for good.

#![allow(unreachable_pub, reason = "the linker exports these symbols, whatever their Rust path")]

mod batches;
mod creation;
mod descriptors;
mod epoll;
mod fortified;
mod hooks;
mod identity;
mod io_uring;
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
mod vectors;
mod watcher;

use shunt_extra as extra;
use shunt_interpose::{DESCRIPTORS, PROCESS, enter, next, thread, wait};
