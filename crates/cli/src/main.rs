//! The `shunt` command.
//!
//! Rust's start-up code would ignore SIGPIPE and reopen closed standard streams. `shunt run` execs
//! a program, which must inherit exactly what `shunt` did. So this is a C `main`.

#![no_main]

// SAFETY: `no_main` leaves this symbol to be defined here.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    std::process::exit(shunt_cli::main())
}
