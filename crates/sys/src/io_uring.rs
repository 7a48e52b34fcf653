//! The io_urings that this process has mapped.

use crate::file;

const LONGEST_MAPS: usize = 64 << 20;
const NAME: &str = "anon_inode:[io_uring]";

/// One mapped part of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapped {
    /// Where it starts.
    pub address: usize,
    /// The offset that the program gave `mmap`, which says what part it is.
    pub offset: u64,
    /// The ring's inode.
    pub inode: u64,
}

/// All that `/proc` shows.
pub fn mappings() -> Vec<Mapped> {
    let maps = file::read("/proc/thread-self/maps", LONGEST_MAPS).unwrap_or_default();
    let maps = file::as_text(&maps);
    // One search is much quicker than a look at each line, and usually finds nothing.
    if maps.contains(NAME) { maps.lines().filter_map(parse).collect() } else { Vec::new() }
}

fn parse(line: &str) -> Option<Mapped> {
    let mut fields = line.strip_suffix(NAME)?.split(' ');
    Some(Mapped {
        address: usize::from_str_radix(fields.next()?.split_once('-')?.0, 16).ok()?,
        offset: u64::from_str_radix(fields.nth(1)?, 16).ok()?,
        inode: fields.nth(1)?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rings_line_is_read() {
        let start = "7f10a000-7f10e000 rw-s 10000000 00:10 4711       ";
        let ring = Mapped { address: 0x7f10_a000, offset: 0x1000_0000, inode: 4711 };
        assert_eq!(parse(&format!("{start}anon_inode:[io_uring]")), Some(ring));
        assert_eq!(parse(&format!("{start}/usr/lib/liburing.so.2")), None);
    }
}
