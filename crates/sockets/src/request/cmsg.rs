//! Writing and reading the control messages of `recvmsg` and `sendmsg`.

use std::ptr;

use libc::{cmsghdr, msghdr};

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
