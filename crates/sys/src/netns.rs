//! Private network namespaces, for tests that send traffic.

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::Result;

/// Moves the calling thread, and threads and processes that it starts later, into a new, empty
/// network namespace. Needs `CAP_SYS_ADMIN`.
pub fn isolate() -> Result<()> {
    // SAFETY: only unsharing the descriptor table is hazardous, and this keeps it.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
}
