//! The result of reading the environment: the values, their sources, and what could not be used.

use std::fmt;

use crate::libvma::VmaOption;
use crate::misspelling::no_such_setting;
use crate::table::{DEFINITIONS, Definition, Settings};

/// The settings, with their sources and any warnings.
#[derive(Clone, Debug, Default)]
pub struct Parsed {
    /// The effective values.
    pub settings: Settings,
    /// Wrong values and misspelt names. Each left the setting as it was.
    pub warnings: Vec<Warning>,
    /// libvma's variables that are set and have no effect here.
    pub ignored: Vec<Ignored>,
    /// libvma's variables that are in force without a setting of their own.
    pub vma_options: Vec<AppliedOption>,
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
    /// Why it has no effect.
    pub why: String,
    /// Whether it points to further settings, which are lost with it.
    pub hides_settings: bool,
}

/// One of libvma's variables that has changed [`Settings::vma_options`].
#[derive(Clone, Debug)]
pub struct AppliedOption {
    /// What it does.
    pub option: &'static VmaOption,
    /// Its value.
    pub value: String,
    /// The variable that gave it that value: itself, or a profile's.
    pub origin: String,
}

/// One variable of the environment.
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) value: String,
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

    pub(crate) fn warn(&mut self, variable: &str, problem: String) {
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
