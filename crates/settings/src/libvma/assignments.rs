//! The values that the environment gives to libvma's variables, directly or through a profile.

use super::conversion::atoi;
use super::specs::Spec;
use super::{queues, why_ignored};
use crate::parsed::{Ignored, Parsed, Variable};

/// The two libraries share most names, but not every unit and default.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Library {
    Vma,
    Xlio,
}

/// Lowest precedence first.
const PREFIXES: [(&str, Library); 2] = [("VMA_", Library::Vma), ("XLIO_", Library::Xlio)];

/// One value for one of libvma's variables.
#[derive(Clone, Copy)]
pub(super) struct Assignment<'a> {
    /// The variable's name without its prefix.
    pub(super) name: &'a str,
    pub(super) value: &'a str,
    /// The environment variable that made the assignment: itself, or one that selects a profile.
    pub(super) origin: &'a str,
    /// The library whose meaning the value has.
    pub(super) library: Library,
}

/// Every assignment that has an effect, lowest precedence first.
pub(crate) struct Assignments<'a>(Vec<Assignment<'a>>);

impl<'a> Assignments<'a> {
    /// Expands the profiles among `variables`. Those that have no effect are recorded in `parsed`.
    pub(crate) fn new(variables: &'a [Variable], parsed: &mut Parsed) -> Self {
        let given = PREFIXES.iter().flat_map(|&(prefix, library)| {
            variables.iter().filter_map(move |Variable { name: origin, value }| {
                Some(Assignment { name: origin.strip_prefix(prefix)?, value, origin, library })
            })
        });
        let given = Self(given.collect());
        let mut all = given.presets(parsed);
        for &assignment in &given.0 {
            let Assignment { name, value, origin, .. } = assignment;
            match why_ignored(origin, name)
                .or(queues::why_ignored(assignment, &given).map(Into::into))
            {
                Some(why) => parsed.ignored.push(Ignored {
                    variable: origin.into(),
                    why,
                    hides_settings: (name, value) == ("USE_NEW_CONFIG", "1"),
                }),
                None => all.push(assignment),
            }
        }
        Self(all)
    }

    /// The strongest assignment to the variable `name`.
    pub(super) fn get(&self, name: &str) -> Option<Assignment<'a>> {
        self.0.iter().rfind(|assignment| assignment.name == name).copied()
    }

    /// The value of the variable `name`, read as libvma reads a number.
    pub(super) fn number(&self, name: &str) -> Option<i64> {
        self.get(name).map(|assignment| atoi(assignment.value))
    }

    /// The assignments made by the profiles that these select.
    fn presets(&self, parsed: &mut Parsed) -> Vec<Assignment<'a>> {
        let mut specs = Vec::new();
        for &Assignment { value, origin, library, .. } in
            self.0.iter().filter(|it| it.name == "SPEC")
        {
            match Spec::find(value, library) {
                Some(spec) => specs.push((spec, origin)),
                None => parsed.refuse(origin, value, &Spec::choices(library)),
            }
        }
        if let Some(workers) = self.get("NGINX_WORKERS_NUM").filter(|it| atoi(it.value) > 0)
            && specs.iter().all(|(spec, _)| spec.is_none())
        {
            specs.extend(Spec::find("nginx", Library::Xlio).map(|spec| (spec, workers.origin)));
        }
        parsed.settings.vma_options.keeps_quiet_connections =
            specs.iter().any(|(spec, _)| spec.is_for_latency());
        let striding = queues::is_striding(self);
        specs.into_iter().flat_map(|(spec, origin)| spec.assignments(origin, striding)).collect()
    }
}
