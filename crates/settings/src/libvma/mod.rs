//! libvma's `VMA_*` variables and XLIO's `XLIO_*`, translated into settings.

mod assignments;
mod conversion;
mod queues;
mod specs;
mod variables;
mod vma_options;

use crate::misspelling::nearest;
use crate::parsed::{AppliedOption, Parsed};
use assignments::Assignment;
pub(crate) use assignments::Assignments;
use conversion::atoi;
use variables::{EFFECTIVE, INDIRECT, INEFFECTIVE};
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
    /// It changes what other variables say, in this way.
    Indirect(&'static str),
    /// Nothing, for this reason.
    Nothing(&'static str),
}

/// Every variable of libvma and XLIO, except those that appear only in [`VMA_OPTIONS`].
pub fn libvma_variables() -> impl Iterator<Item = LibvmaVariable> {
    let effective = EFFECTIVE
        .iter()
        .map(|&(name, setting, _)| LibvmaVariable { name, effect: Effect::Sets(setting) });
    let indirect =
        INDIRECT.iter().map(|&(name, how)| LibvmaVariable { name, effect: Effect::Indirect(how) });
    let ineffective = INEFFECTIVE.iter().flat_map(|&(names, why)| {
        names
            .split_whitespace()
            .map(move |name| LibvmaVariable { name, effect: Effect::Nothing(why) })
    });
    effective.chain(indirect).chain(ineffective)
}

/// Applies [`VMA_OPTIONS`]. Call it after the `SHUNT_*` variables are applied, because those can
/// cancel an option.
pub(crate) fn apply_vma_options(assignments: &Assignments<'_>, parsed: &mut Parsed) {
    for option in VMA_OPTIONS {
        if let Some(Assignment { value, origin, .. }) = assignments.get(option.name)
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
pub(crate) fn apply(assignments: &Assignments<'_>, parsed: &mut Parsed) {
    for &(name, setting, conversion) in EFFECTIVE {
        let Some(assignment) = assignments.get(name) else { continue };
        match conversion.translate(assignment, assignments) {
            Some(Ok(translated)) => parsed.set(setting, &translated, assignment.origin),
            Some(Err(expected)) => parsed.refuse(assignment.origin, assignment.value, expected),
            None => {}
        }
    }
}

/// Why `variable`, which is `name` after its prefix, never has an effect.
fn why_ignored(variable: &str, name: &str) -> Option<String> {
    let options = VMA_OPTIONS.iter().map(|option| option.name);
    if options.clone().any(|option| option == name) {
        return None;
    }
    match libvma_variables().find(|known| known.name == name).map(|known| known.effect) {
        Some(Effect::Sets(_) | Effect::Indirect(_)) => None,
        Some(Effect::Nothing(why)) => Some(why.into()),
        None => {
            let prefix = variable.strip_suffix(name).unwrap_or_default();
            let known = libvma_variables().map(|known| known.name).chain(options);
            let hint = nearest(name, known).map(|known| format!(" Did you mean {prefix}{known}?"));
            Some(format!("Neither libvma 9.8 nor XLIO 3.70 has it.{}", hint.unwrap_or_default()))
        }
    }
}
