//! The fields of the kernel's C structures.

/// Reads a C structure by its offsets, in the host's byte order.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn bytes(self, offset: usize, len: usize) -> Option<&'a [u8]> {
        self.0.get(offset..)?.get(..len)
    }

    /// The C string in an array of `len` bytes.
    pub(crate) fn text(self, offset: usize, len: usize) -> Option<&'a [u8]> {
        self.bytes(offset, len)?.split(|&byte| byte == 0).next()
    }

    pub(crate) fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub(crate) fn u16(self, offset: usize) -> Option<u16> {
        self.0.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
    }

    pub(crate) fn u32(self, offset: usize) -> Option<u32> {
        self.0.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }
}
