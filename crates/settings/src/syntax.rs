//! How values are spelt: units, words and lists.

use std::path::PathBuf;
use std::time::Duration;

use crate::values::{PathTemplate, Spin};

/// Reads and writes values of one type. What `show` writes, `parse` reads back.
pub(crate) trait Syntax<T> {
    fn parse(&self, text: &str) -> Option<T>;
    fn show(&self, value: &T) -> String;
    /// The valid choices, as they follow "expected".
    fn expects(&self) -> String;
}

/// An enumeration whose values are words. Each value's first spelling is its name.
pub(crate) trait Word: Copy + PartialEq + 'static {
    const SPELLINGS: &[(Self, &[&str])];
}

impl Word for bool {
    const SPELLINGS: &[(Self, &[&str])] = &[
        (true, &["on", "1", "true", "yes", "y", "enable", "enabled"]),
        (false, &["off", "0", "false", "no", "n", "disable", "disabled"]),
    ];
}

pub(crate) struct Choice<T>(std::marker::PhantomData<T>);

pub(crate) const fn choice<T>() -> Choice<T> {
    Choice(std::marker::PhantomData)
}

impl<T: Word> Syntax<T> for Choice<T> {
    fn parse(&self, text: &str) -> Option<T> {
        let word = text.to_ascii_lowercase().replace(['_', ' '], "-");
        T::SPELLINGS.iter().find(|(_, words)| words.contains(&&*word)).map(|(value, _)| *value)
    }

    fn show(&self, value: &T) -> String {
        T::SPELLINGS.iter().filter(|(known, _)| known == value).map(|(_, words)| words[0]).collect()
    }

    fn expects(&self) -> String {
        one_of(&T::SPELLINGS.iter().map(|(_, words)| words[0]).collect::<Vec<_>>())
    }
}

/// The name and the value in a line of the form `NAME=value` or `export NAME=value`.
pub fn assignment(line: &str) -> Option<(&str, &str)> {
    let (before, value) = line.split_once('=')?;
    let (["export", name] | [name]) = before.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then_some((name, value))
}

/// "a, b or c".
pub(crate) fn one_of(words: &[&str]) -> String {
    match words {
        [others @ .., last] if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => words.concat(),
    }
}

/// A decimal number times the factor that `unit` gives for its suffix, if that is a whole number.
fn scaled(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.to_lowercase().replace('_', "");
    if let Some(hex) = text.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).ok()?.checked_mul(unit("")?);
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let factor = unit(suffix.trim())?;
    // "1.000" is a thousand in much of the world, so a fraction needs a unit to scale it.
    if factor == 1 && !fraction.is_empty() {
        return None;
    }
    let product = digits.checked_mul(factor.into())?;
    (product % divisor == 0).then_some(product / divisor)?.try_into().ok()
}

/// Writes `value` in the largest unit that divides it.
fn in_units(value: u128, units: &[(u128, &str)]) -> String {
    match units.iter().find(|(factor, _)| value != 0 && value.is_multiple_of(*factor)) {
        Some((factor, unit)) => format!("{}{unit}", value / factor),
        None => value.to_string(),
    }
}

/// A whole number between two inclusive limits.
pub(crate) struct Count(pub(crate) u32, pub(crate) u32);

impl Syntax<u32> for Count {
    fn parse(&self, text: &str) -> Option<u32> {
        let count = scaled(text, |unit| match unit {
            "" => Some(1),
            "k" => Some(1 << 10),
            _ => None,
        })?;
        count.try_into().ok().filter(|count| (self.0..=self.1).contains(count))
    }

    fn show(&self, value: &u32) -> String {
        value.to_string()
    }

    fn expects(&self) -> String {
        format!("{} to {}", self.0, self.1)
    }
}

/// A [`Count`] that is rounded up to a power of two.
pub(crate) struct Depth(pub(crate) u32, pub(crate) u32);

impl Syntax<u32> for Depth {
    fn parse(&self, text: &str) -> Option<u32> {
        Count(self.0, self.1).parse(text)?.checked_next_power_of_two()
    }

    fn show(&self, value: &u32) -> String {
        value.to_string()
    }

    fn expects(&self) -> String {
        format!("{} to {}, rounded up to a power of two", self.0, self.1)
    }
}

/// A number of bytes between two inclusive limits. Units are powers of 1024.
pub(crate) struct Size(pub(crate) usize, pub(crate) usize);

impl Syntax<usize> for Size {
    fn parse(&self, text: &str) -> Option<usize> {
        let bytes = scaled(text, |unit| match unit {
            "" | "b" | "byte" | "bytes" => Some(1),
            "k" | "kb" | "ki" | "kib" => Some(1 << 10),
            "m" | "mb" | "mi" | "mib" => Some(1 << 20),
            "g" | "gb" | "gi" | "gib" => Some(1 << 30),
            _ => None,
        })?;
        bytes.try_into().ok().filter(|bytes| (self.0..=self.1).contains(bytes))
    }

    fn show(&self, value: &usize) -> String {
        in_units(*value as u128, &[(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")])
    }

    fn expects(&self) -> String {
        format!("a size from {} to {}", self.show(&self.0), self.show(&self.1))
    }
}

/// A duration of at most an hour. Only zero needs no unit.
pub(crate) struct Span;

impl Syntax<Duration> for Span {
    fn parse(&self, text: &str) -> Option<Duration> {
        let nanos = scaled(text, |unit| match unit {
            "" if text == "0" => Some(1),
            "ns" | "nsec" | "nanoseconds" => Some(1),
            "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "usecs" | "microseconds" => Some(1_000),
            "ms" | "msec" | "msecs" | "milliseconds" => Some(1_000_000),
            "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
            "min" | "minute" | "minutes" => Some(60_000_000_000),
            _ => None,
        })?;
        Some(Duration::from_nanos(nanos)).filter(|span| *span <= Duration::from_secs(3600))
    }

    fn show(&self, value: &Duration) -> String {
        let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us"), (1, "ns")];
        in_units(value.as_nanos(), &units)
    }

    fn expects(&self) -> String {
        "0, or up to an hour with a unit (ns, us, ms, s)".into()
    }
}

/// A [`Span`], or no end.
pub(crate) struct Budget;

impl Syntax<Spin> for Budget {
    fn parse(&self, text: &str) -> Option<Spin> {
        match &*text.to_ascii_lowercase() {
            "forever" | "always" | "infinite" | "inf" | "-1" => Some(Spin::Forever),
            "never" | "off" | "none" => Some(Spin::For(Duration::ZERO)),
            _ => Span.parse(text).map(Spin::For),
        }
    }

    fn show(&self, value: &Spin) -> String {
        match value {
            Spin::For(span) => Span.show(span),
            Spin::Forever => "forever".into(),
        }
    }

    fn expects(&self) -> String {
        format!("forever, {}", Span.expects())
    }
}

/// Another syntax, or a word that stands for no value.
pub(crate) struct Or<S>(pub(crate) &'static str, pub(crate) S);

impl<T, S: Syntax<T>> Syntax<Option<T>> for Or<S> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if text.eq_ignore_ascii_case(self.0) { Some(None) } else { self.1.parse(text).map(Some) }
    }

    fn show(&self, value: &Option<T>) -> String {
        value.as_ref().map_or_else(|| self.0.into(), |value| self.1.show(value))
    }

    fn expects(&self) -> String {
        format!("{}, or {}", self.0, self.1.expects())
    }
}

/// Any text.
pub(crate) struct Name;

impl Syntax<String> for Name {
    fn parse(&self, text: &str) -> Option<String> {
        Some(text.into())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn expects(&self) -> String {
        "a name".into()
    }
}

/// A file's or directory's path.
pub(crate) struct Path;

impl Syntax<PathBuf> for Path {
    fn parse(&self, text: &str) -> Option<PathBuf> {
        Some(text.into())
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }

    fn expects(&self) -> String {
        "a path".into()
    }
}

/// A [`PathTemplate`].
pub(crate) struct Template;

impl Syntax<PathTemplate> for Template {
    fn parse(&self, text: &str) -> Option<PathTemplate> {
        Some(text.into())
    }

    fn show(&self, value: &PathTemplate) -> String {
        value.0.clone()
    }

    fn expects(&self) -> String {
        "a path, where %d is the process id".into()
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// A list of interface names.
pub(crate) struct Interfaces;

impl Syntax<Vec<String>> for Interfaces {
    fn parse(&self, text: &str) -> Option<Vec<String>> {
        const LONGEST_NAME: usize = 15;
        let mut names = Vec::<String>::new();
        for name in items(text) {
            if name.len() > LONGEST_NAME || name.contains(['/', ':', '#']) {
                return None;
            }
            if !names.iter().any(|known| known == name) {
                names.push(name.into());
            }
        }
        Some(names)
    }

    fn show(&self, value: &Vec<String>) -> String {
        value.join(",")
    }

    fn expects(&self) -> String {
        "interface names of up to 15 characters, such as eth0,eth1".into()
    }
}

/// A set of CPUs, as a list or a mask. Empty means any.
pub(crate) struct Cpus;

impl Syntax<Vec<usize>> for Cpus {
    fn parse(&self, text: &str) -> Option<Vec<usize>> {
        const CPU_SET_SIZE: usize = 1024;
        let text = text.to_ascii_lowercase();
        if matches!(&*text, "any" | "all" | "-1") {
            return Some(Vec::new());
        }
        let mut cpus = Vec::new();
        if let Some(mask) = text.strip_prefix("0x") {
            for (place, digit) in mask.chars().rev().filter(|c| *c != ',').enumerate() {
                let bits = digit.to_digit(16)?;
                cpus.extend((0..4).filter(|bit| bits >> bit & 1 == 1).map(|bit| place * 4 + bit));
            }
        } else {
            for item in items(&text) {
                let (first, last) = item.split_once('-').unwrap_or((item, item));
                let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
                if first > last || last >= CPU_SET_SIZE {
                    return None;
                }
                cpus.extend(first..=last);
            }
        }
        cpus.sort_unstable();
        cpus.dedup();
        (*cpus.last()? < CPU_SET_SIZE).then_some(cpus)
    }

    fn show(&self, value: &Vec<usize>) -> String {
        if value.is_empty() {
            return "any".into();
        }
        value.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
    }

    fn expects(&self) -> String {
        "any, a list such as 2,6-9, or a mask such as 0x3".into()
    }
}
