//! The program that an `exec` or a spawn is about to start, and whether it will load Shunt.

use std::ffi::{OsStr, OsString, c_char};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use shunt_sys::{Errno, executable, probe};

const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// The kernel's limit on one string of the environment (`MAX_ARG_STRLEN`).
const LONGEST_STRING: usize = 128 << 10;

/// A call's arguments, which are read only if many connections depend on them.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    path: *const c_char,
    /// `None` stands for the process's own.
    environment: Option<*const *const c_char>,
    searches_path: bool,
    may_change_directory: bool,
}

impl Program {
    /// One that is not known, and so is taken to run without Shunt.
    pub const UNKNOWN: Self = Self::at(std::ptr::null());
    /// What `system`, `popen` and `wordexp` start.
    pub const SHELL: Self = Self::at(c"/bin/sh".as_ptr());

    /// The file at `path`, with the process's environment. Any pointer will do.
    pub const fn at(path: *const c_char) -> Self {
        Self { path, environment: None, searches_path: false, may_change_directory: false }
    }

    /// The same with another environment.
    pub fn with_environment(self, environment: *const *const c_char) -> Self {
        Self { environment: Some(environment), ..self }
    }

    /// Says whether a name without a slash is looked for in `PATH`.
    pub fn searching_path(self, searches_path: bool) -> Self {
        Self { searches_path, ..self }
    }

    /// Says whether the child may change its directory before it opens the file.
    pub fn changing_directory(self, may_change_directory: bool) -> Self {
        Self { may_change_directory, ..self }
    }

    /// Its file, if that can be told.
    fn file(self) -> Option<PathBuf> {
        let name = read_string(self.path, LONGEST_STRING)?;
        let file = if self.searches_path { executable::resolve(&name)? } else { name.into() };
        (file.is_absolute() || !self.may_change_directory).then_some(file)
    }

    /// A sentence that says why no library can be preloaded into it, if that is so.
    pub(crate) fn obstacle(self) -> Option<String> {
        // glibc's `ldconfig` is static everywhere, and start-up scripts run it on their way.
        let is_relevant = |it: &PathBuf| {
            access(it, Access::EXEC_OK).is_ok() && it.file_stem() != Some("ldconfig".as_ref())
        };
        let file = self.file().filter(is_relevant)?;
        Some(format!("{} {}", file.display(), executable::obstacle(&file)?.problem()))
    }

    /// Whether it is sure either to load `library`, or not to start at all.
    pub(super) fn cannot_run_without(self, library: &Path) -> bool {
        let Some(file) = self.file() else { return false };
        // Programs search `PATH` by trying an `exec` in each of its folders.
        access(&file, Access::EXISTS) == Err(Errno::NOENT)
            || self.preloads().is_some_and(|list| names_library(&list, library))
                && access(library, Access::READ_OK).is_ok()
                && executable::is_loaded_like_this_process(&file)
    }

    /// Its `LD_PRELOAD`. Of several, the loader takes the last.
    fn preloads(self) -> Option<OsString> {
        let Some(environment) = self.environment else { return std::env::var_os("LD_PRELOAD") };
        // SAFETY: any bytes are a pointer.
        let entries = (0..).map_while(|at| unsafe { probe::read(environment.wrapping_add(at)) });
        let is_preload = |&entry: &_| {
            read_string(entry, PRELOAD.len()).is_some_and(|it| it.as_bytes() == PRELOAD)
        };
        let entry = entries.take_while(|entry| !entry.is_null()).filter(is_preload).last()?;
        read_string(entry.wrapping_add(PRELOAD.len()), LONGEST_STRING)
    }
}

/// Whether the loader finds `library` through `list`, whatever the directory and the search path.
fn names_library(list: &OsStr, library: &Path) -> bool {
    let is_installed = ["/usr/lib", "/usr/lib64", "/lib", "/lib64"].map(|it| Some(Path::new(it)));
    let bare_name = library.file_name().filter(|_| is_installed.contains(&library.parent()));
    let mut entries = list.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    entries.any(|entry| Path::new(entry) == library || Some(entry) == bare_name)
}

/// At most `limit` bytes of a C string, unless they cannot be read.
fn read_string(start: *const c_char, limit: usize) -> Option<OsString> {
    // SAFETY: any byte will do.
    let bytes = (0..limit).map(|at| unsafe { probe::read(start.cast::<u8>().wrapping_add(at)) });
    bytes.take_while(|&byte| byte != Some(0)).collect::<Option<_>>().map(OsString::from_vec)
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;
    use std::ptr::null;

    use super::*;

    /// Any readable file can stand for the library.
    const LIBRARY: &str = "/bin/sh";

    fn is_sure(program: Program, environment: &[&str]) -> bool {
        let entries: Vec<_> = environment.iter().map(|it| CString::new(*it).unwrap()).collect();
        let pointers: Vec<_> = entries.iter().map(|it| it.as_ptr()).chain([null()]).collect();
        program.with_environment(pointers.as_ptr()).cannot_run_without(Path::new(LIBRARY))
    }

    #[test]
    fn the_last_preload_variable_must_name_the_library() {
        let [ours, other] = ["LD_PRELOAD=/other.so:/bin/sh", "LD_PRELOAD=/other.so sh"];
        assert!(is_sure(Program::SHELL, &["A=1", other, ours]));
        assert!(!is_sure(Program::SHELL, &[ours, other]));
        assert!(!is_sure(Program::SHELL, &["LD_PRELOAD"]));
        assert!(names_library("libshunt.so".as_ref(), Path::new("/usr/lib/libshunt.so")));
    }

    #[test]
    fn a_file_that_cannot_be_told_is_taken_to_run_without_it() {
        let preload = &["LD_PRELOAD=/bin/sh"];
        assert!(is_sure(Program::at(c"sh".as_ptr()).searching_path(true), preload));
        assert!(!is_sure(Program::at(c"./sh".as_ptr()).changing_directory(true), preload));
        assert!(!is_sure(Program::UNKNOWN, preload));
    }

    #[test]
    fn a_missing_file_starts_nothing() {
        assert!(is_sure(Program::at(c"/nowhere/sh".as_ptr()), &[]));
    }
}
