//! From the environment to [`Settings`], remembering where each value came from.

use std::ffi::OsStr;
use std::fmt;

use crate::libvma;
use crate::syntax::{Syntax, choice};
use crate::table::{DEFINITIONS, Definition, Settings};
use crate::values::Profile;

/// Names that are not settings: Shunt's processes talk through one, its tests through the other.
const RESERVED_PREFIXES: [&str; 2] = ["SHUNT_INTERNAL_", "SHUNT_TEST_"];

/// The settings, and what there is to say about them.
#[derive(Clone, Debug, Default)]
pub struct Parsed {
    /// The effective values.
    pub settings: Settings,
    /// Wrong values and misspelt names. Each left the setting as it was.
    pub warnings: Vec<Warning>,
    /// libvma's variables that are set and have no effect here.
    pub ignored: Vec<Ignored>,
    /// libvma's variables that are in force without a setting of their own.
    pub habits: Vec<Honoured>,
    sources: Vec<(&'static str, Source)>,
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// Nothing set it.
    Default,
    /// This variable: the setting's own, one of libvma's, or a profile's.
    Variable(String),
}

/// A variable that could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable}: {problem}")]
pub struct Warning {
    /// Its name.
    pub variable: String,
    /// What is wrong, and what would be right.
    pub problem: String,
}

/// One of libvma's variables that has no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ignored {
    /// Its name.
    pub variable: String,
    /// Why not.
    pub why: &'static str,
}

/// One of libvma's variables that has changed [`Settings::habits`].
#[derive(Clone, Debug)]
pub struct Honoured {
    /// What it does.
    pub habit: &'static libvma::Habit,
    /// Its value.
    pub value: String,
    /// The variable that gave it that value: itself, or a profile's.
    pub origin: String,
}

pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) value: String,
}

impl Settings {
    /// Reads the settings from an environment, such as [`std::env::vars_os`].
    ///
    /// From weakest to strongest: the default, `VMA_SPEC`, libvma's variables, `SHUNT_PROFILE`,
    /// the setting's own variable. An empty `SHUNT_*` variable counts as unset.
    pub fn parse(
        environment: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Parsed {
        let mut parsed = Parsed::default();
        let (mut own, mut foreign) = (Vec::new(), Vec::new());
        for (name, value) in environment {
            let list = match name.as_ref().as_encoded_bytes() {
                [b'V', b'M', b'A', b'_', ..] | [b'X', b'L', b'I', b'O', b'_', ..] => &mut foreign,
                [b'S', b'H', b'U', b'N', b'T', b'_', ..] => &mut own,
                _ => continue,
            };
            let name = name.as_ref().to_string_lossy().into_owned();
            if RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
                continue;
            }
            match value.as_ref().to_str() {
                Some(value) => list.push(Variable { name, value: unquote(value).into() }),
                None => parsed.warn(&name, "the value is not UTF-8".into()),
            }
        }
        let assignments = libvma::assignments(&foreign, &mut parsed);
        libvma::apply(&assignments, &mut parsed);
        own.retain(|variable| !variable.value.is_empty());
        let profile = own.iter().rfind(|variable| variable.name == "SHUNT_PROFILE");
        if let Some(profile) = profile.and_then(|it| choice::<Profile>().parse(&it.value)) {
            for (name, value) in profile.presets() {
                parsed.set(name, value, "SHUNT_PROFILE");
            }
        }
        for Variable { name, value } in &own {
            parsed.set(name, value, name);
        }
        libvma::apply_habits(&assignments, &mut parsed);
        let settings = &mut parsed.settings;
        settings.signal_interval = settings.signal_interval.min(settings.send_queue / 2);
        settings.receive_batch = settings.receive_batch.min(settings.receive_queue / 2);
        parsed
    }
}

impl Parsed {
    /// Where a setting's value came from.
    pub fn source(&self, definition: &Definition) -> Source {
        let last = self.sources.iter().rfind(|(name, _)| *name == definition.name);
        last.map_or(Source::Default, |(_, source)| source.clone())
    }

    /// Whether a `SHUNT_*` variable has given the setting `name` its value.
    pub(crate) fn is_chosen(&self, name: &str) -> bool {
        let is_own = |source: &Source| source.to_string().starts_with("SHUNT_");
        self.sources.iter().any(|(set, source)| *set == name && is_own(source))
    }

    /// Gives the setting `name` a value on behalf of the variable `origin`.
    pub(crate) fn set(&mut self, name: &str, value: &str, origin: &str) {
        let Some(definition) = DEFINITIONS.iter().find(|definition| definition.name == name) else {
            return self.warn(origin, no_such_setting(name));
        };
        match (definition.set)(&mut self.settings, value) {
            Some(()) => self.sources.push((definition.name, Source::Variable(origin.into()))),
            None => self.refuse(origin, value, &(definition.expects)()),
        }
    }

    pub(crate) fn refuse(&mut self, variable: &str, value: &str, expected: &str) {
        self.warn(variable, format!("{value:?} is not valid; expected {expected}"));
    }

    fn warn(&mut self, variable: &str, problem: String) {
        self.warnings.push(Warning { variable: variable.escape_debug().to_string(), problem });
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Default => "default",
            Self::Variable(name) => name,
        })
    }
}

/// Docker's env files keep quotes, and files from Windows keep a carriage return.
fn unquote(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value)
}

fn no_such_setting(name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let nearest = DEFINITIONS
        .iter()
        .map(|known| (edit_distance(&name, known.name), known.name))
        .filter(|(distance, known)| *distance <= 2 || name.len() > 8 && known.starts_with(&name))
        .min();
    match nearest {
        Some((_, known)) => format!("no such setting; did you mean {known}?"),
        None => "no such setting; `shunt config` lists them".into(),
    }
}

fn edit_distance(from: &str, to: &str) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for (done, from_byte) in from.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (at, to_byte) in to.bytes().enumerate() {
            let replace = diagonal + usize::from(from_byte != to_byte);
            diagonal = row[at + 1];
            row[at + 1] = replace.min(diagonal + 1).min(row[at] + 1);
        }
    }
    row[to.len()]
}
