//! Limiting the files that a thread, and whatever it starts, can open (`linux/landlock.h`).

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, OFlags};

use crate::{Errno, Result, Transient, file, raw};

const EXECUTE: u64 = 1 << 0;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;
const READ_DIR: u64 = 1 << 3;
const REMOVE_FILE: u64 = 1 << 5;
const MAKE_REG: u64 = 1 << 8;
/// Every right of Landlock's first version, and the one to truncate from its third (Linux 6.2).
const FIRST_RIGHTS: u64 = (1 << 13) - 1;
const TRUNCATE: u64 = 1 << 14;
/// The rights that a rule may give for something other than a folder.
const FILE_RIGHTS: u64 = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE;
const RULE_PATH_BENEATH: usize = 1;

/// What may be done with a file, or with all that is in a folder.
#[derive(Clone, Copy, Debug)]
#[repr(u64)]
pub enum Access {
    /// Reading it and running it.
    Read = EXECUTE | READ_FILE | READ_DIR,
    /// Reading, changing, making and removing plain files.
    Write = READ_FILE | READ_DIR | WRITE_FILE | TRUNCATE | MAKE_REG | REMOVE_FILE,
}

/// `struct landlock_path_beneath_attr`.
#[repr(C, packed)]
struct Rule {
    rights: u64,
    fd: i32,
}

/// A list of all that will stay allowed.
pub struct Ruleset {
    fd: Transient,
    /// The rights that this kernel can withhold.
    handled: u64,
}

impl Ruleset {
    /// One that allows nothing. It fails if the kernel has no Landlock.
    pub fn new() -> Result<Self> {
        let create = |handled: u64| {
            let arguments = [&raw const handled as usize, size_of::<u64>(), 0];
            // SAFETY: the kernel reads one word, and returns a new descriptor.
            let fd = unsafe {
                OwnedFd::from_raw_fd(
                    raw::syscall(libc::SYS_landlock_create_ruleset, arguments)? as i32
                )
            };
            Ok(Self { fd: fd.into(), handled })
        };
        create(FIRST_RIGHTS | TRUNCATE).or_else(|_: Errno| create(FIRST_RIGHTS))
    }

    /// Allows `access` to `path`, if that can be reached at all.
    pub fn allow(&self, path: impl AsRef<Path>, access: Access) -> Result<()> {
        file::open(path.as_ref(), OFlags::PATH)
            .map_or(Ok(()), |it| self.allow_open(it.as_fd(), access))
    }

    /// Allows `access` to the file or folder that is open as `fd`.
    pub fn allow_open(&self, fd: BorrowedFd<'_>, access: Access) -> Result<()> {
        let is_folder = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir();
        let rights = access as u64 & self.handled & if is_folder { u64::MAX } else { FILE_RIGHTS };
        let rule = Rule { rights, fd: fd.as_raw_fd() };
        let arguments = [self.number(), RULE_PATH_BENEATH, &raw const rule as usize, 0];
        // SAFETY: the kernel only reads the rule.
        unsafe { raw::syscall(libc::SYS_landlock_add_rule, arguments) }.map(drop)
    }

    /// Binds the calling thread to it for good.
    pub fn enforce(self) -> Result<()> {
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: it takes no pointer.
        unsafe { raw::syscall(libc::SYS_landlock_restrict_self, [self.number(), 0]) }.map(drop)
    }

    fn number(&self) -> usize {
        self.fd.as_fd().as_raw_fd() as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_can_do_only_what_was_allowed_and_the_others_are_free() {
        let can_open = |path: &str, flags| rustix::fs::open(path, flags, 0.into()).is_ok();
        let tries = move || {
            [("/proc/self/comm", OFlags::RDONLY), ("/dev/null", OFlags::WRONLY)]
                .into_iter()
                .chain([("/proc/self/comm", OFlags::WRONLY), ("/etc/passwd", OFlags::RDONLY)])
                .map(|(path, flags)| can_open(path, flags))
                .collect::<Vec<_>>()
        };
        let confined = std::thread::spawn(move || {
            let rules = Ruleset::new().unwrap();
            rules.allow("/proc", Access::Read).unwrap();
            rules.allow("/dev/null", Access::Write).unwrap();
            rules.allow("/nowhere", Access::Write).unwrap();
            rules.enforce().unwrap();
            tries()
        });

        assert_eq!(confined.join().unwrap(), [true, true, false, false]);
        assert_eq!(tries(), [true; 4]);
    }
}
