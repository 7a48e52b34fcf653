//! The operating system, for code that lives inside another program.
//!
//! Nothing here changes `errno`, or calls a libc symbol that Shunt interposes. Descriptors are
//! hidden from the program. A forked child keeps none of them, and inherits a [`Mapping`] only if
//! its constructor says so.

mod address_space;
mod clock;
mod compare;
mod copy;
pub mod environment;
mod errno;
pub mod executable;
pub mod file;
pub mod helper;
pub mod hidden;
pub mod io_uring;
pub mod landlock;
mod lock;
mod mapping;
pub mod option;
pub mod panics;
mod pause;
mod prefetch;
pub mod probe;
pub mod raw;
pub mod signal;
mod static_ref;
mod tripwire;
mod unobserved;

pub use clock::{Clock, realtime_nanos};
pub use compare::{Lanes, equal_under_mask};
pub use copy::{copy_any, copy_short};
pub use errno::keeping_errno;
pub use hidden::{HiddenFd, Transient};
pub use lock::{Guard, Lock};
pub use mapping::Mapping;
pub use pause::Pause;
pub use prefetch::prefetch;
pub use raw::ProgramFd;
pub use rustix::io::Errno;
pub use static_ref::StaticRef;
pub use tripwire::Tripwire;
pub use unobserved::{Switch, Unobserved};

/// A result whose error is, unless stated, the kernel's.
pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// Tells the compiler that the caller's branch is the rare one.
#[cold]
#[inline(always)]
pub fn cold_path() {}
