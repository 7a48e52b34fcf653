//! The operating system, for code that lives inside another program.
//!
//! Nothing here calls a libc symbol that Shunt interposes or changes `errno`. Descriptors are
//! hidden from the program, and neither they nor mappings outlive a `fork`.

mod clock;
mod copy;
mod errno;
pub mod file;
pub mod hidden;
mod lock;
mod mapping;
pub mod netns;
pub mod option;
pub mod panics;
mod prefetch;
pub mod raw;
mod static_ref;
mod tripwire;

pub use clock::{Clock, realtime_nanos};
pub use copy::copy_short;
pub use errno::keeping_errno;
pub use hidden::{HiddenFd, Transient};
pub use lock::{Guard, Lock};
pub use mapping::Mapping;
pub use prefetch::prefetch;
pub use rustix::io::Errno;
pub use static_ref::StaticRef;
pub use tripwire::Tripwire;

/// A result whose error is, unless stated, the kernel's.
pub type Result<T, E = Errno> = std::result::Result<T, E>;
