//! Changing a device's steering from a process that holds only its keep-alive descriptors.

use std::io;
use std::os::fd::BorrowedFd;

use shunt_device::FlowKey;
use zerocopy::IntoBytes;

use crate::rules::Key;
use crate::{bpf, packet};

/// Gives the kernel an exclusive flow, if `keep_alive` is the descriptor that holds the rules.
/// The device's own `unsteer` must still follow, and may then report that the rule is gone.
pub fn unsteer_through(keep_alive: BorrowedFd<'_>, flow: &FlowKey) -> io::Result<()> {
    let key = Key::new(flow)?;
    // SAFETY: the only map among a device's keep-alive descriptors is that of its rules.
    let removed = unsafe { bpf::remove_from(keep_alive, key.as_bytes()) };
    Ok(removed.or_else(|_| packet::remove_through(keep_alive, &key))?)
}
