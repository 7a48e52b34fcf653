//! Small files, such as those under `/proc` and `/sys`.

use std::borrow::Cow;
use std::mem::MaybeUninit;

use rustix::fs::{Dir, Mode, OFlags};
use rustix::path::Arg;

use crate::{Errno, Result, Transient};

/// Reads a whole file; one of more than `limit` bytes gives `EFBIG`.
pub fn read(path: impl Arg, limit: usize) -> Result<Vec<u8>> {
    let file = open(path, OFlags::empty())?;
    let (mut content, mut piece) = (Vec::new(), [MaybeUninit::uninit(); 4096]);
    loop {
        match rustix::io::read(&file, &mut piece) {
            Ok(([], _)) => return Ok(content),
            Ok((bytes, _)) if content.len() + bytes.len() > limit => return Err(Errno::FBIG),
            Ok((bytes, _)) => content.extend_from_slice(bytes),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
}

/// As [`String::from_utf8_lossy`], which takes a dozen times as long over valid text.
pub fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

/// Reads a short text file, without surrounding white space.
pub fn read_text(path: impl Arg) -> Result<String> {
    Ok(as_text(&read(path, 1 << 16)?).trim().to_owned())
}

/// The names in a directory, without `.` and `..`.
pub fn list(path: impl Arg) -> Result<Vec<String>> {
    let names = Dir::read_from(open(path, OFlags::DIRECTORY)?)?
        .map_while(Result::ok)
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok(names.filter(|name| name != "." && name != "..").collect())
}

/// Opens a file for reading, with any further `flags`.
pub fn open(path: impl Arg, flags: OFlags) -> Result<Transient> {
    rustix::fs::open(path, flags | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        .map(Transient::from)
}
