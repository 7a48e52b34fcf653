//! "Did you mean", for a variable that does not exist.

use crate::table::DEFINITIONS;

/// A name more than this many edits from every known one gets no suggestion.
const MOST_EDITS: usize = 2;
/// The start of a known name gets a suggestion if it is at least this long.
const SHORTEST_START: usize = 3;

/// The one of `known` that `name` was probably meant to be. None of them has its prefix.
pub(crate) fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_ascii_uppercase();
    let is_near = |&(distance, known): &(usize, &str)| {
        distance <= MOST_EDITS || name.len() >= SHORTEST_START && known.starts_with(&name)
    };
    let distances = known.map(|known| (strsim::levenshtein(&name, known), known));
    distances.filter(is_near).min().map(|(_, known)| known)
}

pub(crate) fn no_such_setting(name: &str) -> String {
    let known = DEFINITIONS.iter().map(|known| known.name.trim_start_matches("SHUNT_"));
    match nearest(name.trim_start_matches("SHUNT_"), known) {
        Some(known) => format!("no such setting; did you mean SHUNT_{known}?"),
        None => "no such setting; `shunt config` lists them".into(),
    }
}
