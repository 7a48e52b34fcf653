//! Bit fields of firmware commands, counted from the top bit of the first byte.

/// A field's offset and width in bits. None is wider than 32.
#[derive(Clone, Copy)]
pub(super) struct Field(pub(super) usize, pub(super) usize);

pub(super) const OPCODE: Field = Field(0, 16);
pub(super) const MODIFIER: Field = Field(0x30, 16);
pub(super) const STATUS: Field = Field(0, 8);
pub(super) const SYNDROME: Field = Field(0x20, 32);
/// The number of the object that a command names or creates.
pub(super) const NUMBER: Field = Field(0x48, 24);
/// The length of the commands that create and modify queues.
pub(super) const QUEUE_COMMAND_LEN: usize = 272;

/// A field of the QP context.
pub(super) const fn qp(offset: usize, width: usize) -> Field {
    Field(0xc0 + offset, width)
}

pub(super) const QP_LAG_PORT: Field = qp(0x04, 4);
pub(super) const MIGRATION: Field = qp(0x13, 2);
pub(super) const MIGRATED: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct Command<'a>(pub(super) &'a [u8]);

impl Command<'_> {
    /// A field; 0 past the end.
    pub(super) fn get(self, Field(offset, width): Field) -> u32 {
        let bit = |at: usize| self.0.get(at / 8).map_or(0, |byte| byte >> (7 - at % 8) & 1);
        (offset..offset + width).fold(0, |value, at| value << 1 | u32::from(bit(at)))
    }

    /// The bytes that start at a field.
    pub(super) fn bytes<const N: usize>(self, Field(offset, _): Field) -> [u8; N] {
        crate::request::zero_extended(self.0.get(offset / 8..).unwrap_or_default())
    }
}

pub(super) struct Reply(pub(super) Vec<u8>);

impl Reply {
    /// Sets a field that is still zero, if the reply has room for it.
    pub(super) fn set(&mut self, Field(offset, width): Field, value: u32) {
        for (shift, at) in (offset..offset + width).rev().enumerate() {
            if let Some(byte) = self.0.get_mut(at / 8) {
                *byte |= ((value >> shift & 1) as u8) << (7 - at % 8);
            }
        }
    }
}
