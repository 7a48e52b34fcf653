//! The "did you mean" message for an unknown `SHUNT_*` variable.

use crate::table::DEFINITIONS;

/// A name more than this many edits from every setting gets no suggestion.
const MOST_EDITS: usize = 2;
/// A prefix of a setting's name gets a suggestion if it is at least this long.
const SHORTEST_START: usize = "SHUNT_".len() + 3;

pub(crate) fn no_such_setting(name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let nearest = DEFINITIONS
        .iter()
        .map(|known| (strsim::levenshtein(&name, known.name), known.name))
        .filter(|(distance, known)| {
            *distance <= MOST_EDITS || name.len() >= SHORTEST_START && known.starts_with(&name)
        })
        .min();
    match nearest {
        Some((_, known)) => format!("no such setting; did you mean {known}?"),
        None => "no such setting; `shunt config` lists them".into(),
    }
}
