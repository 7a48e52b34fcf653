//! Keeping the device's pages out of forked children.
//!
//! libmlx5 maps doorbell and clock pages from the device's file, and each mapping holds that file
//! open. A child that inherited one would keep its dead parent's flow rules in force.

use std::ops::Range;

use rustix::mm::{Advice, madvise};
use shunt_sys::file;

/// Marks every mapping of a uverbs file so that a child does not inherit it. rdma-core has no call
/// that lists them.
pub fn keep_mappings_from_children() {
    let marked = file::read(c"/proc/self/maps", usize::MAX).and_then(|maps| {
        String::from_utf8_lossy(&maps).lines().filter_map(device_range).try_for_each(|range| {
            // SAFETY: the advice changes nothing in this process.
            match unsafe { madvise(range.start as *mut _, range.len(), Advice::LinuxDontFork) } {
                // Another thread has closed that device since.
                Err(shunt_sys::Errno::NOMEM) => Ok(()),
                outcome => outcome,
            }
        })
    });
    if let Err(error) = marked {
        tracing::warn!("a forked child may keep this process's flow rules in force: {error}");
    }
}

fn device_range(line: &str) -> Option<Range<usize>> {
    let (range, _) = line.split_once(' ').filter(|(_, rest)| rest.contains("infiniband/uverbs"))?;
    let (start, end) = range.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}
