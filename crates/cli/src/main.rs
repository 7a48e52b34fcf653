//! The `shunt` command.
//!
//! Rust's own `main` would ignore SIGPIPE and reopen closed standard streams, and the program that
//! `shunt run` becomes must inherit exactly what `shunt` did. So this is C's.

#![no_main]

// SAFETY: `no_main` leaves this symbol to be defined here.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    std::process::exit(shunt_cli::main())
}
