//! A file under `/proc` that is read again and again. It stays open, because each opening would
//! take a descriptor number from the program for a moment.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use rustix::fs::{self, Mode, OFlags};
use shunt_sys::{HiddenFd, Result, file};

pub(crate) struct KeptFile(HiddenFd);

impl KeptFile {
    pub(crate) fn open(path: &CStr) -> Result<Self> {
        HiddenFd::new(fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?).map(Self)
    }

    /// Its first page, as it is now.
    pub(crate) fn read(&self) -> Result<String> {
        let mut page = [MaybeUninit::uninit(); 4096];
        rustix::io::retry_on_intr(|| {
            let (bytes, _) = rustix::io::pread(&self.0, &mut page, 0)?;
            Ok(file::as_text(bytes).into_owned())
        })
    }
}
