//! Where libshunt.so is.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

pub(crate) const FILE_NAME: &str = "libshunt.so";

/// The library that belongs to this command: beside it, or in `../lib`.
pub(crate) fn find() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot tell where this command is")?;
    let beside = command.with_file_name(FILE_NAME);
    let installed = command.ancestors().nth(2).map(|prefix| prefix.join("lib").join(FILE_NAME));
    match [&beside].into_iter().chain(&installed).find(|path| path.is_file()) {
        Some(path) => Ok(path.clone()),
        None => bail!(
            "cannot find {} or ../lib/{FILE_NAME}; `cargo build` in the source's top folder makes it",
            beside.display()
        ),
    }
}
