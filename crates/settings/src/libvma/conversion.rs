//! How the value of one of libvma's variables becomes a setting's.

use super::assignments::{Assignment, Assignments};
use crate::syntax::{Size, Syntax};

/// How long both libraries poll by default, and the most that they accept.
pub(super) const DEFAULT_POLLS: i64 = 100_000;
const MOST_POLLS: i64 = 100_000_000;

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
    /// A function that is given the text and its `atoi` value.
    Custom(fn(&str, i64) -> Translation),
    /// A function that also looks at the other variables.
    Dependent(fn(Assignment<'_>, &Assignments<'_>) -> Option<Translation>),
}

impl Conversion {
    /// Returns `None` if the value leaves the setting unchanged.
    pub(super) fn translate(
        self,
        assignment: Assignment<'_>,
        all: &Assignments<'_>,
    ) -> Option<Translation> {
        let (text, number) = (assignment.value, atoi(assignment.value));
        Some(match self {
            Self::Text if text.is_empty() => return None,
            Self::TextOrNone if text.is_empty() => Ok("none".into()),
            Self::Text | Self::TextOrNone => Ok(text.into()),
            Self::Flag => Ok((number != 0).to_string()),
            Self::Clamped(least, most) => Ok(number.clamp(least, most).to_string()),
            Self::Bytes(least, most) => bytes(text).map(|it| it.clamp(least, most).to_string()),
            Self::SegmentSize { .. } if number <= 0 => return None,
            Self::SegmentSize { headers } => Ok((number - headers).clamp(88, 32767).to_string()),
            Self::Custom(translate) => translate(text, number),
            Self::Dependent(translate) => translate(assignment, all)?,
        })
    }
}

pub(super) fn bytes(text: &str) -> Result<usize, &'static str> {
    Size(0, usize::MAX).parse(text).ok_or("a size such as 64K")
}

/// The value of `RX_POLL` or `SELECT_POLL`, or `None` for no end. Both libraries replace a value
/// that is out of range with the default.
pub(super) fn polls(count: i64) -> Option<u64> {
    let count = if (-1..=MOST_POLLS).contains(&count) { count } else { DEFAULT_POLLS };
    count.try_into().ok()
}

/// C's `atoi`, through which libvma reads numbers: text without leading digits is 0.
pub(super) fn atoi(text: &str) -> i64 {
    let digits =
        text.strip_prefix(['-', '+']).unwrap_or(text).bytes().take_while(u8::is_ascii_digit);
    let magnitude =
        digits.fold(0, |sum: i64, digit| (sum * 10 + i64::from(digit - b'0')).min(i32::MAX.into()));
    if text.starts_with('-') { -magnitude } else { magnitude }
}
