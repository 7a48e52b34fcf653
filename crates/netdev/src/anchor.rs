//! Changing a device's steering from another process, which holds only copies of its anchors.

use std::io;
use std::os::fd::BorrowedFd;

use shunt_device::FlowKey;
use zerocopy::IntoBytes;

use crate::rules::Key;
use crate::{bpf, packet};

/// Gives the kernel an exclusive flow, if `anchor` is the one of its device's that holds the rules.
/// The device's own `unsteer` must still follow, and may then report that the rule is gone.
pub fn unsteer_through(anchor: BorrowedFd<'_>, flow: &FlowKey) -> io::Result<()> {
    let key = Key::new(flow)?;
    // SAFETY: the only map among a device's anchors is that of its rules.
    let removed = unsafe { bpf::remove_from(anchor, key.as_bytes()) };
    Ok(removed.or_else(|_| packet::remove_through(anchor, &key))?)
}
