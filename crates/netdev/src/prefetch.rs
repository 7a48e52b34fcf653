//! Fetching a frame that another core has written.

const CACHE_LINE: usize = 64;

/// Starts fetching the two cache lines from `start` on, which hold all of a short frame. Left to
/// the code that reads the frame, each line's miss would wait for the one before.
#[inline]
pub(crate) fn short_frame(start: *const u8) {
    shunt_sys::prefetch(start);
    shunt_sys::prefetch(start.wrapping_add(CACHE_LINE));
}
