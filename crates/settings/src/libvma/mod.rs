//! libvma's `VMA_*` variables and XLIO's `XLIO_*`, translated into settings.

mod conversion;
mod specs;
mod variables;
mod vma_options;

use crate::parsed::{AppliedOption, Ignored, Parsed, Variable};
use conversion::{Combined, atoi};
use variables::{EFFECTIVE, INEFFECTIVE};
pub use vma_options::{FullRing, StampClock, VMA_OPTIONS, VmaOption, VmaOptions};

/// One of libvma's variables, for the manual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LibvmaVariable {
    /// Its name without `VMA_` or `XLIO_`.
    pub name: &'static str,
    /// What it does here.
    pub effect: Effect,
}

/// What one of libvma's variables does here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It gives a value to the setting with this name.
    Sets(&'static str),
    /// Nothing, for this reason.
    Nothing(&'static str),
}

/// Every libvma variable that Shunt knows, except `SPEC` and those that appear only in
/// [`VMA_OPTIONS`].
pub fn libvma_variables() -> impl Iterator<Item = LibvmaVariable> {
    let effective = EFFECTIVE
        .iter()
        .map(|&(name, setting, _)| LibvmaVariable { name, effect: Effect::Sets(setting) });
    let ineffective = INEFFECTIVE.iter().flat_map(|&(names, why)| {
        names
            .split_whitespace()
            .map(move |name| LibvmaVariable { name, effect: Effect::Nothing(why) })
    });
    effective.chain(ineffective)
}

/// A libvma variable's name without its prefix, its value, and the environment variable that set
/// it: itself, or a `SPEC`.
pub(crate) struct Assignment<'a> {
    name: &'a str,
    value: &'a str,
    origin: &'a str,
}

fn strongest<'a>(assignments: &'a [Assignment<'a>], name: &str) -> Option<&'a Assignment<'a>> {
    assignments.iter().rfind(|assignment| assignment.name == name)
}

/// Applies [`VMA_OPTIONS`]. Call it after the `SHUNT_*` variables are applied, because those can
/// cancel an option.
pub(crate) fn apply_vma_options(assignments: &[Assignment<'_>], parsed: &mut Parsed) {
    for option in VMA_OPTIONS {
        if let Some(&Assignment { value, origin, .. }) = strongest(assignments, option.name)
            && !option.yields_to.is_some_and(|setting| parsed.is_chosen(setting))
        {
            (option.apply)(&mut parsed.settings.vma_options, atoi(value));
            parsed.vma_options.push(AppliedOption {
                option,
                value: value.into(),
                origin: origin.into(),
            });
        }
    }
}

/// Gives each setting the value that libvma's variables ask for.
pub(crate) fn apply(assignments: &[Assignment<'_>], parsed: &mut Parsed) {
    let mut combined = Combined::default();
    for &(name, setting, conversion) in EFFECTIVE {
        let Some(&Assignment { value, origin, .. }) = strongest(assignments, name) else {
            continue;
        };
        match conversion.translate(value, &mut combined) {
            Some(Ok(translated)) => parsed.set(setting, &translated, origin),
            Some(Err(expected)) => parsed.refuse(origin, value, expected),
            None => {}
        }
    }
}

/// Lists every assignment that `variables` make, lowest precedence first. Variables that have no
/// effect are recorded in `parsed`.
pub(crate) fn assignments<'a>(
    variables: &'a [Variable],
    parsed: &mut Parsed,
) -> Vec<Assignment<'a>> {
    let (mut presets, mut explicit) = (Vec::new(), Vec::new());
    for prefix in ["VMA_", "XLIO_"] {
        for Variable { name: origin, value } in variables {
            let Some(name) = origin.strip_prefix(prefix) else { continue };
            if name == "SPEC" {
                let Some(pairs) = specs::presets(value) else {
                    parsed.refuse(origin, value, &specs::choices());
                    continue;
                };
                parsed.settings.vma_options.keeps_quiet_connections |= specs::is_for_latency(value);
                presets.extend(pairs.map(|(name, value)| Assignment { name, value, origin }));
            } else if let Some(why) = why_ignored(name) {
                parsed.ignored.push(Ignored { variable: origin.clone(), why });
            } else {
                explicit.push(Assignment { name, value, origin });
            }
        }
    }
    presets.append(&mut explicit);
    presets
}

fn why_ignored(name: &str) -> Option<&'static str> {
    if VMA_OPTIONS.iter().any(|option| option.name == name) {
        return None;
    }
    match libvma_variables().find(|known| known.name == name).map(|known| known.effect) {
        Some(Effect::Sets(_)) => None,
        Some(Effect::Nothing(why)) => Some(why),
        None => Some("Shunt does not know this variable."),
    }
}
