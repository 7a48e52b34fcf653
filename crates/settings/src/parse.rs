//! From the environment to [`Settings`], one layer over another.

use std::ffi::OsStr;

use crate::libvma;
use crate::parsed::{Parsed, Variable};
use crate::syntax::{Syntax, choice};
use crate::table::Settings;
use crate::values::Profile;

/// These prefixes are not settings. Shunt's own processes use the first, and its tests the second.
const RESERVED_PREFIXES: [&str; 2] = ["SHUNT_INTERNAL_", "SHUNT_TEST_"];

impl Settings {
    /// Reads the settings from an environment, such as [`std::env::vars_os`].
    ///
    /// From weakest to strongest: the default, `VMA_SPEC`, libvma's variables, `SHUNT_PROFILE`,
    /// the setting's own variable. An empty `SHUNT_*` variable counts as unset.
    pub fn parse(
        environment: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Parsed {
        let mut parsed = Parsed::default();
        let (mut own, foreign) = relevant_variables(environment, &mut parsed);
        let assignments = libvma::Assignments::new(&foreign, &mut parsed);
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
        libvma::apply_vma_options(&assignments, &mut parsed);
        let settings = &mut parsed.settings;
        settings.signal_interval = settings.signal_interval.min(settings.send_queue / 2);
        settings.receive_batch = settings.receive_batch.min(settings.receive_queue / 2);
        parsed
    }
}

/// Shunt's own variables, and those of libvma and XLIO.
fn relevant_variables(
    environment: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    parsed: &mut Parsed,
) -> (Vec<Variable>, Vec<Variable>) {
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
    (own, foreign)
}

/// Strips quotes and white space. Docker's env files keep quotes in the value, and files from
/// Windows leave a carriage return.
fn unquote(value: &str) -> &str {
    let value = value.trim();
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value)
}
