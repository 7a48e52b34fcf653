//! Where libshunt.so is.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) const FILE_NAME: &str = "libshunt.so";
/// The library itself after `cargo install --git`, and otherwise empty. See build.rs.
static BUNDLED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libshunt.so"));

/// The library that belongs to this command: inside it, beside it, or in `../lib`.
pub(crate) fn find() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot tell where this command is")?;
    let lib = command.ancestors().nth(2).unwrap_or(Path::new("/")).join("lib");
    if !BUNDLED.is_empty() {
        let cache = std::env::home_dir().map(|home| home.join(".cache"));
        let unpacked = unpack(&lib).or_else(|error| cache.map_or(Err(error), |it| unpack(&it)));
        let context = || format!("cannot unpack {FILE_NAME} into {} or ~/.cache", lib.display());
        return unpacked.with_context(context);
    }
    let beside = command.with_file_name(FILE_NAME);
    let context = || {
        let advice = "`cargo build` in the source's top folder makes it";
        format!("cannot find {} or ../lib/{FILE_NAME}; {advice}", beside.display())
    };
    [beside.clone(), lib.join(FILE_NAME)].into_iter().find(|it| it.is_file()).with_context(context)
}

/// Each build has a directory of its own, so an upgrade never touches a file that is in use.
fn unpack(parent: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    hasher.write(BUNDLED);
    let directory = parent.join(format!("shunt-{:016x}", hasher.finish()));
    let path = directory.join(FILE_NAME);
    if !std::fs::read(&path).is_ok_and(|content| content == BUNDLED) {
        std::fs::DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
        let draft = directory.join(std::process::id().to_string());
        let mut file =
            std::fs::File::options().write(true).create_new(true).mode(0o644).open(&draft)?;
        let written = file.write_all(BUNDLED).and_then(|()| std::fs::rename(&draft, &path));
        written.inspect_err(|_| _ = std::fs::remove_file(&draft))?;
    }
    Ok(path)
}
