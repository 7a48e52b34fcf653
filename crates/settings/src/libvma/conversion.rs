//! How the value of one of libvma's variables becomes a setting's.

use crate::syntax::{Size, Syntax};
use crate::values::RingPolicy;

/// Roughly how much memory libvma uses for one buffer at an MTU of 1,500.
const BUFFER_BYTES: i64 = 2048;

/// A setting's value, or a description of the valid values.
pub(super) type Translation = Result<String, &'static str>;

/// A way to read a value. Numbers are brought within the setting's limits, not refused.
#[derive(Clone, Copy)]
pub(super) enum Conversion {
    /// Text. An empty value leaves the setting unchanged.
    Text,
    /// Text. An empty value turns the feature off.
    TextOrNone,
    /// On if it starts with a number other than 0, so `true` is off, as in libvma.
    Flag,
    Clamped(i64, i64),
    Bytes(usize, usize),
    /// An MSS, or an MTU from which `headers` is subtracted. 0 leaves the setting unchanged.
    SegmentSize {
        headers: i64,
    },
    Buffers,
    RingLogic,
    /// A function that is given the text and its `atoi` value.
    Custom(fn(&str, i64) -> Translation),
}

/// Merges libvma's pairs of receive and send variables, each of which maps to one setting.
#[derive(Default)]
pub(super) struct Combined {
    buffers: i64,
    finest_rings: Option<RingPolicy>,
}

impl Conversion {
    /// Returns `None` if the value leaves the setting unchanged.
    pub(super) fn translate(self, text: &str, combined: &mut Combined) -> Option<Translation> {
        let number = atoi(text);
        Some(match self {
            Self::Text if text.is_empty() => return None,
            Self::TextOrNone if text.is_empty() => Ok("none".into()),
            Self::Text | Self::TextOrNone => Ok(text.into()),
            Self::Flag => Ok((number != 0).to_string()),
            Self::Clamped(least, most) => Ok(number.clamp(least, most).to_string()),
            Self::Bytes(least, most) => match Size(0, usize::MAX).parse(text) {
                Some(bytes) => Ok(bytes.clamp(least, most).to_string()),
                None => Err("a size such as 64K"),
            },
            Self::SegmentSize { .. } if number <= 0 => return None,
            Self::SegmentSize { headers } => Ok((number - headers).clamp(88, 32767).to_string()),
            Self::Buffers => Ok(combined.add_buffers(number)),
            Self::RingLogic => combined.add_ring_logic(number),
            Self::Custom(translate) => translate(text, number),
        })
    }
}

impl Combined {
    fn add_buffers(&mut self, count: i64) -> String {
        self.buffers += count.max(0);
        (self.buffers * BUFFER_BYTES).clamp(1 << 20, 64 << 30).to_string()
    }

    fn add_ring_logic(&mut self, logic: i64) -> Translation {
        let policy = match logic {
            // For each interface, or each address.
            0 | 1 => RingPolicy::Interface,
            10 => RingPolicy::Socket,
            // For each thread, each core, or each core with its threads pinned.
            20 | 30 | 31 => RingPolicy::Thread,
            _ => return Err("0, 1, 10, 20, 30 or 31"),
        };
        let finest = self.finest_rings.map_or(policy, |other| other.max(policy));
        Ok(self.finest_rings.insert(finest).to_string())
    }
}

/// C's `atoi`, through which libvma reads numbers: text without leading digits is 0.
pub(super) fn atoi(text: &str) -> i64 {
    let digits =
        text.strip_prefix(['-', '+']).unwrap_or(text).bytes().take_while(u8::is_ascii_digit);
    let magnitude =
        digits.fold(0, |sum: i64, digit| (sum * 10 + i64::from(digit - b'0')).min(i32::MAX.into()));
    if text.starts_with('-') { -magnitude } else { magnitude }
}
