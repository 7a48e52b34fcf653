//! Real sockets in private network namespaces, adopted by the real engine and device.

mod adopter;
mod cycles;
mod endings;
mod failing_steps;
mod faults;
mod hand_back;
mod network;
mod outages;
mod owner;
mod refusals;
mod shared_arena;
mod standby;
mod timestamps;
mod traffic;
mod watcher;

use std::ffi::{CStr, c_char, c_int};

/// Lets this binary also be the watcher and the program that dies, chosen by its zeroth argument.
#[used]
#[unsafe(link_section = ".init_array")]
static PLAY_ROLE: extern "C" fn(c_int, *const *const c_char) = play_role;

extern "C" fn play_role(_count: c_int, arguments: *const *const c_char) {
    // SAFETY: glibc passes `argv` to initialisers.
    match unsafe { CStr::from_ptr(*arguments) }.to_bytes() {
        b"watcher" => std::process::exit(shunt_handover::watch()),
        b"owner" => owner::run(),
        _ => {}
    }
}
