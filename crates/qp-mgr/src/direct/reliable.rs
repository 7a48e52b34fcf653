//! The WQEs of a reliable connection.

use shunt_mlx5::wqe::{DataSegment, InlineSegment, Opcode, RemoteSegment};
use zerocopy::IntoBytes;

use crate::{PostError, SendQueue, Tracking};

/// What a WQE does. An immediate is in host order.
#[derive(Clone, Copy, Debug)]
pub enum Reliable {
    /// Sends a message, with or without an immediate.
    Send(Option<u32>),
    /// Writes the peer's memory. With an immediate, that also completes a receive.
    Write(RemoteSegment, Option<u32>),
    /// Reads the peer's memory.
    Read(RemoteSegment),
}

/// A WQE's own data.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Copied into the WQE. Not for a read.
    Inline(&'a [u8]),
    /// Registered memory, which is the card's until a completion.
    Pointer(DataSegment),
}

impl SendQueue {
    /// Posts one operation of a reliable connection.
    #[inline]
    pub fn post_reliable(
        &mut self,
        operation: Reliable,
        payload: Payload<'_>,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        let (opcode, remote, immediate) = match &operation {
            Reliable::Send(None) => (Opcode::Send, &[][..], None),
            Reliable::Send(immediate) => (Opcode::SendWithImmediate, &[][..], *immediate),
            Reliable::Write(to, None) => (Opcode::Write, to.as_bytes(), None),
            Reliable::Write(to, value) => (Opcode::WriteWithImmediate, to.as_bytes(), *value),
            Reliable::Read(from) => (Opcode::Read, from.as_bytes(), None),
        };
        let announcement;
        let parts: [&[u8]; 3] = match &payload {
            Payload::Inline(_) if opcode == Opcode::Read => return Err(PostError::BadSize),
            Payload::Inline(bytes) if !bytes.is_empty() => {
                announcement = InlineSegment::new(bytes.len() as u32);
                [remote, announcement.as_bytes(), bytes]
            }
            Payload::Pointer(piece) if !piece.is_empty() => [remote, piece.as_bytes(), &[]],
            _ => [remote, &[], &[]],
        };
        self.post_parts(opcode, &parts, Default::default(), tracking)?;
        if let Some(immediate) = immediate {
            self.set_immediate(immediate);
        }
        Ok(())
    }
}
