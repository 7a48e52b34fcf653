//! Payloads that differ from message to message and from word to word.

use crate::{Buffer, Error, Result};

pub(super) struct Payloads {
    expected: Vec<u8>,
    found: Vec<u8>,
}

impl Payloads {
    pub(super) fn new(size: u32) -> Self {
        Self { expected: vec![0; size as usize], found: vec![0; size as usize] }
    }

    /// Puts message `number` at `offset`.
    pub(super) fn put(&mut self, number: u64, buffer: &mut Buffer, offset: usize) -> Result<()> {
        generate(number, &mut self.expected);
        buffer.write(offset, &self.expected)
    }

    /// Fails unless message `number` is at `offset`.
    pub(super) fn check(&mut self, number: u64, buffer: &Buffer, offset: usize) -> Result<()> {
        buffer.read(offset, &mut self.found)?;
        self.compare(number)
    }

    fn compare(&mut self, number: u64) -> Result<()> {
        generate(number, &mut self.expected);
        if self.found == self.expected {
            return Ok(());
        }
        let same = self.found.iter().zip(&self.expected).take_while(|(a, b)| a == b).count();
        Err(Error::Corrupt(number, format!("byte at offset {same}")))
    }
}

/// Generates a message's payload. The result must not depend on the version or the CPU, because
/// both sides compute it.
fn generate(number: u64, bytes: &mut [u8]) {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    for (index, chunk) in (1..).zip(bytes.chunks_mut(8)) {
        let word = (number << 32 | index).wrapping_mul(GOLDEN_RATIO);
        chunk.copy_from_slice(&(word ^ word >> 32).to_be_bytes()[..chunk.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_bit_and_a_stale_message_are_both_found() {
        let mut payloads = Payloads::new(1001);
        generate(7, &mut payloads.found);
        assert_eq!(payloads.compare(7), Ok(()));
        assert!(payloads.compare(11).is_err());
        payloads.found[1000] ^= 1;
        let error = payloads.compare(7).unwrap_err();
        assert_eq!(error.to_string(), "message 7 arrived with a wrong byte at offset 1000");
    }
}
