//! A stand-in for `std` that runs Shunt's own source files under loom.
//!
//! loom's atomics cannot lie in a mapped file, so these keep `std`'s layout and are tied to loom's
//! by their addresses. A test takes this crate as `std`, includes the files by path, and calls
//! `model::check`, which also weakens each ordering in turn to show that the test would notice.

#![cfg(feature = "loom")]

mod atomics;
mod memory;
pub mod model;

pub use std::*;

/// `std::sync`, with atomics that loom sees.
pub mod sync {
    pub use std::sync::*;

    /// The types that Shunt's protocols use are replaced.
    pub mod atomic {
        pub use std::sync::atomic::*;

        pub use crate::atomics::{AtomicI32, AtomicU32, AtomicU64, compiler_fence, fence};
    }
}

/// `std::hint`, with a spin that loom need not follow to its end.
pub mod hint {
    pub use crate::memory::spin_loop;
}

/// `std::os`, where reading a mapped file reads the modelled words in it.
pub mod os {
    pub use std::os::*;

    #[expect(missing_docs, reason = "it is `std`'s")]
    pub mod unix {
        pub use std::os::unix::*;

        pub mod fs {
            pub use std::os::unix::fs::*;

            pub use crate::memory::FileExt;
        }
    }
}
