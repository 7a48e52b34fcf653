//! Finds what in a program's file stops the loader from preloading a library into it.

use std::ffi::OsStr;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{Elf64_Ehdr, Elf64_Phdr};
use rustix::fs::{Access, FileType, OFlags, Stat};
use rustix::process::{getegid, geteuid, getgid, getuid};

use crate::{Transient, file};

/// The kernel reads this much of a script's first line (`BINPRM_BUF_SIZE`).
const FIRST_LINE_LEN: usize = 256;

/// Why `LD_PRELOAD` has no effect on a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It has no loader.
    Static,
    /// The library does not fit it.
    ThirtyTwoBit,
    /// It gains capabilities.
    FileCapabilities,
    /// It changes user or group.
    SetId,
}

impl Obstacle {
    /// The rest of a sentence that begins with the program's name.
    pub fn problem(self) -> &'static str {
        match self {
            Self::Static => "is linked statically, so nothing can be preloaded into it",
            Self::ThirtyTwoBit => "is a 32-bit program, and the library is 64-bit",
            Self::FileCapabilities => "has file capabilities, so the loader ignores LD_PRELOAD",
            Self::SetId => "is setuid or setgid, so the loader ignores LD_PRELOAD",
        }
    }

    /// What the user can do about it.
    pub fn fix(self) -> &'static str {
        match self {
            Self::Static => "use a build that is linked against glibc dynamically",
            Self::ThirtyTwoBit => "use a 64-bit build",
            Self::FileCapabilities => "remove them (setcap -r) and grant ambient capabilities",
            Self::SetId => "start it as the user and group that own it",
        }
    }
}

/// The file that `execvp` would run.
pub fn resolve(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let runs = |path: &PathBuf| {
        regular_file(path).is_some() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
    };
    std::env::split_paths(&std::env::var_os("PATH")?).map(|it| it.join(program)).find(runs)
}

/// What would stop preloading if this user started `path`.
pub fn obstacle(path: &Path) -> Option<Obstacle> {
    let file = regular_file(path)?;
    linkage(path).or_else(|| privilege(path, &file))
}

/// Whether an `exec` of `path` runs this process's own loader, and that heeds `LD_PRELOAD`.
pub fn is_loaded_like_this_process(path: &Path) -> bool {
    let interpreter = Executable::open(path).and_then(|it| it.script_interpreter());
    let path = interpreter.as_deref().unwrap_or(path);
    let loader = |path| Executable::open(path)?.loader()?;
    // With IDs that differ, every program starts in secure-execution mode.
    (getuid(), getgid()) == (geteuid(), getegid())
        && regular_file(path).is_some_and(|file| privilege(path, &file).is_none())
        && loader(path).is_some_and(|it| Some(it) == loader(Path::new("/proc/self/exe")))
}

fn regular_file(path: &Path) -> Option<Stat> {
    rustix::fs::stat(path).ok().filter(|it| FileType::from_raw_mode(it.st_mode).is_file())
}

fn privilege(path: &Path, file: &Stat) -> Option<Obstacle> {
    let changes_id = file.st_mode & libc::S_ISUID != 0 && file.st_uid != getuid().as_raw()
        || file.st_mode & libc::S_ISGID != 0 && file.st_gid != getgid().as_raw();
    (changes_id.then_some(Obstacle::SetId))
        .or((!getuid().is_root() && has_capabilities(path)).then_some(Obstacle::FileCapabilities))
}

/// Whether it is a Go program, which makes its system calls without libc.
pub fn is_go(path: &Path) -> bool {
    /// The type and the owner of the note that holds Go's build ID.
    const NOTE: &[u8] = b"\x04\0\0\0Go\0\0";
    let notes = Executable::open(path).and_then(|file| file.segments(libc::PT_NOTE));
    notes.iter().flatten().any(|notes| notes.windows(NOTE.len()).any(|it| it == NOTE))
}

/// Whether the file has capabilities.
pub fn has_capabilities(path: &Path) -> bool {
    rustix::fs::getxattr(path, "security.capability", &mut [0; 64]).is_ok()
}

/// Finds an obstacle in the ELF headers. A script or an unreadable file gives `None`.
pub fn linkage(path: &Path) -> Option<Obstacle> {
    let file = Executable::open(path)?;
    if !file.is_64_bit()? {
        return Some(Obstacle::ThirtyTwoBit);
    }
    // The dynamic loader has no interpreter either, but is not static: it honours LD_PRELOAD.
    let target = rustix::fs::readlink(path, Vec::new());
    let target = target.as_ref().map_or(path, |it| Path::new(OsStr::from_bytes(it.to_bytes())));
    let is_loader = target.file_name()?.as_bytes().starts_with(b"ld-");
    (!is_loader && file.loader()?.is_none()).then_some(Obstacle::Static)
}

/// An open program file.
struct Executable(Transient);

impl Executable {
    fn open(path: &Path) -> Option<Self> {
        regular_file(path).and_then(|_| file::open(path, OFlags::empty()).ok()).map(Self)
    }

    /// Up to `len` bytes from `offset`.
    fn bytes(&self, offset: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let read = rustix::io::pread(&self.0, &mut bytes[..], offset as u64).ok()?;
        bytes.truncate(read);
        Some(bytes)
    }

    fn field(&self, offset: usize, len: usize) -> Option<usize> {
        let bytes = self.bytes(offset, len).filter(|bytes| bytes.len() == len)?;
        Some(bytes.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    /// `None` unless it is an ELF file.
    fn is_64_bit(&self) -> Option<bool> {
        (self.bytes(0, 4)? == b"\x7fELF").then_some(())?;
        Some(self.field(libc::EI_CLASS, 1)? == usize::from(libc::ELFCLASS64))
    }

    /// The path of a 64-bit program's dynamic loader, if it has one.
    fn loader(&self) -> Option<Option<Vec<u8>>> {
        self.segments(libc::PT_INTERP).map(|paths| paths.into_iter().next())
    }

    /// The start of each of a 64-bit program's segments of one `kind`.
    fn segments(&self, kind: u32) -> Option<Vec<Vec<u8>>> {
        self.is_64_bit()?.then_some(())?;
        let (table, mut found) = (self.field(offset_of!(Elf64_Ehdr, e_phoff), 8)?, Vec::new());
        for index in 0..self.field(offset_of!(Elf64_Ehdr, e_phnum), 2)? {
            let entry = table.checked_add(index * size_of::<Elf64_Phdr>())?;
            if self.field(entry, 4)? == kind as usize {
                let start = self.field(entry + offset_of!(Elf64_Phdr, p_offset), 8)?;
                let len = self.field(entry + offset_of!(Elf64_Phdr, p_filesz), 8)?;
                found.push(self.bytes(start, len.min(libc::PATH_MAX as usize))?);
            }
        }
        Some(found)
    }

    /// The program that a script's `#!` line names.
    fn script_interpreter(&self) -> Option<PathBuf> {
        let start = self.bytes(0, FIRST_LINE_LEN)?;
        let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
        let name = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
        Some(OsStr::from_bytes(name).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_program_with_this_loader_or_a_script_for_one_is_loaded_like_this_process() {
        let path = std::env::temp_dir().join(format!("shunt-executable-{}", std::process::id()));
        let is_alike = |content: &[u8]| {
            std::fs::write(&path, content).unwrap();
            is_loaded_like_this_process(&path)
        };
        let mut shell = std::fs::read("/bin/sh").unwrap();

        assert!(is_alike(&shell) && is_alike(b"#! /bin/sh -e\ntrue\n"));
        assert!(!is_alike(b"#!/nowhere/sh\n") && !is_alike(b"true\n") && !is_alike(&shell[..70]));
        let loader = shell.windows(9).position(|it| it == b"/ld-linux").unwrap();
        shell[loader..][..9].copy_from_slice(b"/ld-other");
        assert!(!is_alike(&shell));

        std::fs::remove_file(&path).unwrap();
    }
}
