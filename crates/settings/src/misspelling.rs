//! What to say about a `SHUNT_*` name that is no setting.

use crate::table::DEFINITIONS;

/// A name that is further than this from every setting's gets no suggestion.
const MOST_EDITS: usize = 2;
/// The start of a name suggests the rest once it is this long.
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
