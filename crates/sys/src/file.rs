//! Small files, such as those under `/proc` and `/sys`.

use rustix::fs::{Dir, Mode, OFlags};
use rustix::path::Arg;

use crate::{Errno, Result, Transient};

/// Reads a whole file; one of more than `limit` bytes gives `EFBIG`.
pub fn read(path: impl Arg, limit: usize) -> Result<Vec<u8>> {
    let file = open(path, OFlags::empty())?;
    let (mut content, mut piece) = (Vec::new(), [0; 4096]);
    loop {
        match rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut piece))? {
            0 => return Ok(content),
            len if content.len() + len > limit => return Err(Errno::FBIG),
            len => content.extend_from_slice(&piece[..len]),
        }
    }
}

/// Reads a short text file, without surrounding white space.
pub fn read_text(path: impl Arg) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path, 1 << 16)?).trim().to_owned())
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
