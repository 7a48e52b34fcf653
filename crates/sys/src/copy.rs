//! Copying a few bytes with overlapping moves, which is quicker than a call and spills no register.

use std::sync::atomic::{Ordering, compiler_fence};

/// Copies `bytes` to `to`. Beyond a few hundred, `memcpy` is quicker.
///
/// # Safety
/// `to` is writable for that many bytes, apart from `bytes`.
#[inline(always)]
pub unsafe fn copy_short(bytes: &[u8], to: *mut u8) {
    let (from, len) = (bytes.as_ptr(), bytes.len());
    // SAFETY: every move ends at or before `len`.
    unsafe {
        if len > 32 {
            move_bytes::<32>(from, to, 0);
            let mut done = 32;
            while done + 32 < len {
                move_bytes::<32>(from, to, done);
                // Keeps the compiler from turning the loop back into a call.
                compiler_fence(Ordering::Release);
                done += 32;
            }
            move_bytes::<32>(from, to, len - 32);
        } else if len >= 16 {
            move_bytes::<16>(from, to, 0);
            move_bytes::<16>(from, to, len - 16);
        } else if len >= 8 {
            move_bytes::<8>(from, to, 0);
            move_bytes::<8>(from, to, len - 8);
        } else if len >= 4 {
            move_bytes::<4>(from, to, 0);
            move_bytes::<4>(from, to, len - 4);
        } else if len != 0 {
            move_bytes::<1>(from, to, 0);
            move_bytes::<1>(from, to, len / 2);
            move_bytes::<1>(from, to, len - 1);
        }
    }
}

/// Copies `bytes` to `to`, by whichever way is quicker for their length.
///
/// # Safety
/// As for [`copy_short`].
#[inline(always)]
pub unsafe fn copy_any(bytes: &[u8], to: *mut u8) {
    let (from, len) = (bytes.as_ptr(), bytes.len());
    // SAFETY: the same contract. Every move ends at or before `len`.
    unsafe {
        if len <= 32 {
            copy_short(bytes, to);
        } else if len <= 64 {
            move_bytes::<32>(from, to, 0);
            move_bytes::<32>(from, to, len - 32);
        } else if len <= 128 {
            move_bytes::<64>(from, to, 0);
            move_bytes::<64>(from, to, len - 64);
        } else {
            // This keeps the saving of registers for the call off the short copies' path.
            crate::cold_path();
            to.copy_from_nonoverlapping(from, len);
        }
    }
}

/// # Safety
/// `N` bytes at `offset` are readable from `from` and writable from `to`, and do not overlap.
#[inline(always)]
unsafe fn move_bytes<const N: usize>(from: *const u8, to: *mut u8, offset: usize) {
    // SAFETY: this function's contract.
    unsafe { to.add(offset).copy_from_nonoverlapping(from.add(offset), N) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_copied_and_no_byte_more() {
        let bytes: Vec<u8> = (1..=255).collect();
        for len in 0..=bytes.len() {
            let mut room = [0; 300];
            // SAFETY: there is room for the longest.
            unsafe { copy_short(&bytes[..len], room[3..].as_mut_ptr()) };
            assert_eq!(room[..], [&[0; 3], &bytes[..len], &[0; 297][len..]].concat());
        }
    }
}
