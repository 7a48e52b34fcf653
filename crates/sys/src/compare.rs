//! Comparing bytes under a mask, with vector instructions that the compiler would not reliably choose.

/// Sixteen bytes, aligned so that an instruction can take them straight from memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(16))]
pub struct Lanes(pub [u8; 16]);

/// Whether `bytes` equal `pattern` in every bit that is set in `mask`.
#[inline(always)]
pub fn equal_under_mask(bytes: &[u8; 48], pattern: &[Lanes; 3], mask: &[Lanes; 3]) -> bool {
    let (bytes, _) = bytes.as_chunks::<16>();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE2, and any sixteen bytes are a vector.
    unsafe {
        use std::arch::x86_64::*;
        let vector = |bytes| std::mem::transmute::<[u8; 16], __m128i>(bytes);
        let mut differences = _mm_setzero_si128();
        for index in 0..3 {
            let difference = _mm_xor_si128(vector(bytes[index]), vector(pattern[index].0));
            differences =
                _mm_or_si128(differences, _mm_and_si128(difference, vector(mask[index].0)));
        }
        _mm_movemask_epi8(_mm_cmpeq_epi8(differences, _mm_setzero_si128())) == 0xffff
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        let word = u128::from_ne_bytes;
        let difference = |at: usize| (word(bytes[at]) ^ word(pattern[at].0)) & word(mask[at].0);
        difference(0) | difference(1) | difference(2) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bit_counts_exactly_if_it_is_in_the_mask() {
        let (pattern, mask) = ([Lanes([0x5a; 16]); 3], [Lanes([0x3c; 16]); 3]);
        for bit in 0..8 * 48 {
            let mut bytes = [0x5a; 48];
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(equal_under_mask(&bytes, &pattern, &mask), 0x3c >> (bit % 8) & 1 == 0);
        }
    }
}
