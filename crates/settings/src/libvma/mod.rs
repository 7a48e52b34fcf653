//! libvma's `VMA_*` variables and XLIO's `XLIO_*`, translated into settings.

mod habits;
mod specs;
mod variables;

use crate::parse::{Honoured, Ignored, Parsed, Variable};
use crate::syntax::{Size, Syntax};
pub use habits::{FullRing, HABITS, Habit, Habits, StampClock};
use variables::{EFFECTIVE, INEFFECTIVE, Reading};

/// What libvma sets aside for one buffer at the usual MTU, near enough.
const BUFFER_BYTES: i64 = 2048;

/// One of libvma's variables, for the manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LibvmaVariable {
    /// Its name without `VMA_` or `XLIO_`.
    pub name: &'static str,
    /// The setting that it sets, or why it has no effect.
    pub effect: Result<&'static str, &'static str>,
}

/// Every variable of libvma's that Shunt knows, but for `SPEC` and those that are only [`HABITS`].
pub fn libvma_variables() -> impl Iterator<Item = LibvmaVariable> {
    let effective =
        EFFECTIVE.iter().map(|&(name, setting, _)| LibvmaVariable { name, effect: Ok(setting) });
    let ineffective = INEFFECTIVE.iter().flat_map(|&(names, why)| {
        names.split_whitespace().map(move |name| LibvmaVariable { name, effect: Err(why) })
    });
    effective.chain(ineffective)
}

/// A variable without its prefix, and the variable that gave it its value.
pub(crate) struct Assignment<'a> {
    name: &'a str,
    value: &'a str,
    origin: &'a str,
}

fn strongest<'a>(assignments: &'a [Assignment<'a>], name: &str) -> Option<&'a Assignment<'a>> {
    assignments.iter().rfind(|assignment| assignment.name == name)
}

/// Comes after the `SHUNT_*` variables, which can cancel a habit.
pub(crate) fn apply_habits(assignments: &[Assignment<'_>], parsed: &mut Parsed) {
    for habit in HABITS {
        if let Some(&Assignment { value, origin, .. }) = strongest(assignments, habit.name)
            && !habit.yields_to.is_some_and(|setting| parsed.is_chosen(setting))
        {
            (habit.apply)(&mut parsed.settings.habits, atoi(value));
            parsed.habits.push(Honoured { habit, value: value.into(), origin: origin.into() });
        }
    }
}

pub(crate) fn apply(assignments: &[Assignment<'_>], parsed: &mut Parsed) {
    let mut buffers = 0;
    let mut rings = 0;
    for &(name, setting, reading) in EFFECTIVE {
        let Some(&Assignment { value, origin, .. }) = strongest(assignments, name) else {
            continue;
        };
        let number = atoi(value);
        // Where two of libvma's variables share one setting, it gets enough for both.
        let translated = match reading {
            Reading::Text if value.is_empty() => continue,
            Reading::Text => Ok(value.to_owned()),
            Reading::TextOrNone => Ok(if value.is_empty() { "none" } else { value }.to_owned()),
            Reading::Flag => Ok(u8::from(number != 0).to_string()),
            Reading::Clamped(least, most) => Ok(number.clamp(least, most).to_string()),
            Reading::SegmentSize { .. } if number <= 0 => continue,
            Reading::SegmentSize { headers } => Ok((number - headers).clamp(88, 32767).to_string()),
            Reading::Custom(translate) => translate(value, number),
            Reading::Buffers => {
                buffers += number.max(0);
                Ok((buffers * BUFFER_BYTES).clamp(1 << 20, 64 << 30).to_string())
            }
            Reading::Bytes(least, most) => match Size(0, usize::MAX).parse(value) {
                Some(bytes) => Ok(bytes.clamp(least, most).to_string()),
                None => Err("a size such as 64K"),
            },
            Reading::RingLogic => {
                let policy = match number {
                    0 | 1 => Ok(0),
                    20 | 30 | 31 => Ok(1),
                    10 => Ok(2),
                    _ => Err("0, 1, 10, 20, 30 or 31"),
                };
                policy.map(|policy| {
                    rings = rings.max(policy);
                    ["interface", "thread", "socket"][rings].to_owned()
                })
            }
        };
        match translated {
            Ok(translated) => parsed.set(setting, &translated, origin),
            Err(expected) => parsed.refuse(origin, value, expected),
        }
    }
}

/// Everything that `variables` set, weakest first. Reports those that set nothing.
pub(crate) fn assignments<'a>(
    variables: &'a [Variable],
    parsed: &mut Parsed,
) -> Vec<Assignment<'a>> {
    let (mut presets, mut explicit) = (Vec::new(), Vec::new());
    for prefix in ["VMA_", "XLIO_"] {
        for Variable { name: origin, value } in variables {
            let Some(name) = origin.strip_prefix(prefix) else { continue };
            if name == "SPEC" {
                match specs::presets(value) {
                    Some(pairs) => presets.extend(pairs.map(|(name, value)| Assignment {
                        name,
                        value,
                        origin,
                    })),
                    None => parsed.refuse(origin, value, &specs::choices()),
                }
                continue;
            }
            let known = libvma_variables().find(|known| known.name == name);
            match known.map_or(Err("Shunt does not know this variable."), |known| known.effect) {
                Err(why) if !HABITS.iter().any(|habit| habit.name == name) => {
                    parsed.ignored.push(Ignored { variable: origin.clone(), why })
                }
                _ => explicit.push(Assignment { name, value, origin }),
            }
        }
    }
    presets.append(&mut explicit);
    presets
}

/// C's `atoi`, through which libvma reads numbers: text without leading digits is 0.
fn atoi(text: &str) -> i64 {
    let digits =
        text.strip_prefix(['-', '+']).unwrap_or(text).bytes().take_while(u8::is_ascii_digit);
    let magnitude =
        digits.fold(0, |sum: i64, digit| (sum * 10 + i64::from(digit - b'0')).min(i32::MAX.into()));
    if text.starts_with('-') { -magnitude } else { magnitude }
}
