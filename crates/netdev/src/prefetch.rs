//! Fetching a frame that another core has written.

const CACHE_LINE: usize = 64;
/// Beyond this, the processor's own prefetcher takes over.
const MOST_BYTES: usize = 4 * CACHE_LINE;

/// Starts fetching the cache lines of a frame's first bytes. Left to the code that reads the frame,
/// each line's miss would wait for the one before.
#[inline]
pub(crate) fn frame(start: *const u8, len: usize) {
    let lead = start.addr() % CACHE_LINE;
    for offset in (0..lead + len.min(MOST_BYTES)).step_by(CACHE_LINE) {
        shunt_sys::prefetch(start.wrapping_sub(lead).wrapping_add(offset));
    }
}
