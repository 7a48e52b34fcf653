//! Finds what in a program's file stops the loader from preloading a library into it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::{getgid, getuid};

/// Why `LD_PRELOAD` has no effect on a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    Static,
    ThirtyTwoBit,
    FileCapabilities,
    SetId,
}

impl Obstacle {
    /// The rest of a sentence that begins with the program's name.
    pub(crate) fn problem(self) -> &'static str {
        match self {
            Self::Static => "is linked statically, so nothing can be preloaded into it",
            Self::ThirtyTwoBit => "is a 32-bit program, and the library is 64-bit",
            Self::FileCapabilities => "has file capabilities, so the loader ignores LD_PRELOAD",
            Self::SetId => "is setuid or setgid, so the loader ignores LD_PRELOAD",
        }
    }

    pub(crate) fn fix(self) -> &'static str {
        match self {
            Self::Static => "use a build that is linked against glibc dynamically",
            Self::ThirtyTwoBit => "use a 64-bit build",
            Self::FileCapabilities => "remove them (setcap -r) and grant ambient capabilities",
            Self::SetId => "start it as the user and group that own it",
        }
    }
}

/// The file that `execvp` would run.
pub(crate) fn resolve(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    std::env::split_paths(&std::env::var_os("PATH")?).map(|it| it.join(program)).find(runs)
}

/// What would stop preloading if this user started `path`.
pub(crate) fn obstacle(path: &Path) -> Option<Obstacle> {
    let file = path.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let changes_id = file.mode() & libc::S_ISUID != 0 && file.uid() != getuid().as_raw()
        || file.mode() & libc::S_ISGID != 0 && file.gid() != getgid().as_raw();
    linkage(path)
        .or(changes_id.then_some(Obstacle::SetId))
        .or((!getuid().is_root() && has_capabilities(path)).then_some(Obstacle::FileCapabilities))
}

pub(crate) fn has_capabilities(path: &Path) -> bool {
    rustix::fs::getxattr(path, "security.capability", &mut [0; 64]).is_ok()
}

/// Finds an obstacle in the ELF headers. A script or an unreadable file gives `None`.
pub(crate) fn linkage(path: &Path) -> Option<Obstacle> {
    let file = File::open(path).ok()?;
    let field = |offset: usize, len: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..len], offset as u64)
            .ok()
            .map(|()| usize::from_le_bytes(bytes))
    };
    if field(0, 4)? != u32::from_le_bytes(*b"\x7fELF") as usize {
        return None;
    }
    if field(libc::EI_CLASS, 1)? != usize::from(libc::ELFCLASS64) {
        return Some(Obstacle::ThirtyTwoBit);
    }
    // The dynamic loader has no interpreter either, but is not static: it honours LD_PRELOAD.
    let target = path.read_link().unwrap_or_else(|_| path.into());
    if target.file_name()?.as_encoded_bytes().starts_with(b"ld-") {
        return None;
    }
    let table = field(std::mem::offset_of!(libc::Elf64_Ehdr, e_phoff), 8)?;
    for index in 0..field(std::mem::offset_of!(libc::Elf64_Ehdr, e_phnum), 2)? {
        let entry = table.checked_add(index * size_of::<libc::Elf64_Phdr>())?;
        if field(entry, 4)? == libc::PT_INTERP as usize {
            return None;
        }
    }
    Some(Obstacle::Static)
}
