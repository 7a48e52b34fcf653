//! Writing and reading the control messages of `recvmsg` and `sendmsg`.

use std::ptr;

use libc::{cmsghdr, msghdr};
use zerocopy::{Immutable, IntoBytes};

use crate::socket::options::{int, number};

const HEADER_LEN: usize = size_of::<cmsghdr>();

/// A message's control buffer, filled as the kernel's `put_cmsg` does.
pub(crate) struct Controls<'a> {
    header: &'a mut msghdr,
    room: usize,
}

impl<'a> Controls<'a> {
    /// Empties the header's control buffer.
    ///
    /// # Safety
    /// That buffer is null, or writable for `room` bytes.
    #[inline(always)]
    pub(crate) unsafe fn new(header: &'a mut msghdr, room: usize) -> Self {
        header.msg_controllen = 0;
        Self { room: if header.msg_control.is_null() { 0 } else { room }, header }
    }

    /// Adds a message whose length is known when it is compiled.
    #[inline(always)]
    pub(crate) fn put<T: IntoBytes + Immutable + Copy>(&mut self, level: i32, kind: i32, value: T) {
        let (used, len) = (self.header.msg_controllen, HEADER_LEN + size_of::<T>());
        let end = used + len.next_multiple_of(size_of::<usize>());
        if end > self.room {
            shunt_sys::cold_path();
            // Only these copies need addresses.
            return Controls { header: self.header, ..*self }.add(
                level,
                kind,
                { value }.as_bytes(),
            );
        }
        // SAFETY: the bytes before `end` lie within the buffer that the caller vouched for.
        unsafe {
            let at = self.header.msg_control.cast::<u8>().add(used);
            let header = cmsghdr { cmsg_len: len, cmsg_level: level, cmsg_type: kind };
            at.cast::<cmsghdr>().write_unaligned(header);
            at.add(HEADER_LEN).cast::<T>().write_unaligned(value);
        }
        self.header.msg_controllen = end;
    }

    /// Adds any message, or as much of it as there is room for.
    #[inline(never)]
    pub(crate) fn add(&mut self, level: i32, kind: i32, value: &[u8]) {
        let (used, whole) = (self.header.msg_controllen, HEADER_LEN + value.len());
        let len = whole.min(self.room - used);
        if len < whole {
            self.header.msg_flags |= libc::MSG_CTRUNC;
        }
        if len < HEADER_LEN {
            return;
        }
        // SAFETY: `len` bytes from `used` lie within the buffer that the caller vouched for.
        unsafe {
            let at = self.header.msg_control.cast::<u8>().add(used);
            let header = cmsghdr { cmsg_len: len, cmsg_level: level, cmsg_type: kind };
            at.cast::<cmsghdr>().write_unaligned(header);
            ptr::copy_nonoverlapping(value.as_ptr(), at.add(HEADER_LEN), len - HEADER_LEN);
        }
        self.header.msg_controllen =
            self.room.min(used + whole.next_multiple_of(size_of::<usize>()));
    }
}

/// The control messages of a send, in a form that is quicker to compare than they are to parse.
#[derive(Clone, Debug)]
pub(crate) struct ControlPattern {
    len: usize,
    bytes: [u8; Self::LONGEST],
    /// It leaves out the padding, which programs seldom clear.
    mask: [u8; Self::LONGEST],
}

impl ControlPattern {
    const LONGEST: usize = 128;

    /// Whether control messages of this length can have a pattern.
    #[inline(always)]
    pub(crate) fn fits(len: usize) -> bool {
        (HEADER_LEN..=Self::LONGEST).contains(&len)
    }

    pub(crate) fn of(control: &[u8]) -> Option<Self> {
        let len = Some(control.len()).filter(|&len| Self::fits(len))?;
        let (mut bytes, mut mask, mut at) = ([0; _], [0; _], 0);
        bytes[..len].copy_from_slice(control);
        for message in control_messages(control) {
            let end = at + HEADER_LEN + message?.2.len();
            mask[at..end].fill(0xff);
            at = end.next_multiple_of(size_of::<usize>());
        }
        Some(Self { len, bytes, mask })
    }

    /// Whether `control` has the same messages.
    #[inline(always)]
    pub(crate) fn matches(&self, control: &[u8]) -> bool {
        if control.len() != self.len {
            return false;
        }
        let mut at = self.len - size_of::<u128>();
        loop {
            // SAFETY: all three have `len` bytes or more, and that is at least one such word.
            let word =
                |bytes: &[u8]| unsafe { bytes.as_ptr().add(at).cast::<u128>().read_unaligned() };
            if (word(control) ^ word(&self.bytes)) & word(&self.mask) != 0 {
                return false;
            } else if at == 0 {
                return true;
            }
            at = at.saturating_sub(size_of::<u128>());
        }
    }
}

/// The level, kind and value of each control message in `buffer`; `None` where one is broken.
pub(crate) fn control_messages(
    mut buffer: &[u8],
) -> impl Iterator<Item = Option<(i32, i32, &[u8])>> {
    std::iter::from_fn(move || {
        let header = buffer.first_chunk::<HEADER_LEN>()?;
        let (len, level, kind) =
            (number(&header[..8]) as usize, int(&header[8..])?, int(&header[12..])?);
        let value = buffer.get(HEADER_LEN..len);
        let rest = value.and_then(|_| buffer.get(len.next_multiple_of(size_of::<usize>())..));
        buffer = rest.unwrap_or_default();
        Some(value.map(|value| (level, kind, value)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_heeds_every_byte_that_the_kernel_does_and_no_other() {
        let message = |value_len: usize| {
            let header = [(HEADER_LEN + value_len).to_ne_bytes(), [1; 8]].concat();
            [header, vec![2; value_len.next_multiple_of(8)]].concat()
        };
        let whole = [message(12), message(1), message(20)].concat();
        for control in [&whole[..24 + 8], &whole[..32 + 17], &whole[..92], &whole] {
            let pattern = ControlPattern::of(control).unwrap();
            assert!(pattern.matches(control) && !pattern.matches(&control[..24]));
            for at in 0..control.len() {
                let mut changed = control.to_vec();
                changed[at] ^= 1;
                let is_same = control_messages(&changed).eq(control_messages(control));
                assert_eq!(pattern.matches(&changed), is_same, "{at} of {}", control.len());
            }
        }
    }
}
