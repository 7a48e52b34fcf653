//! Which descriptors are open, without `/proc`.

use std::ops::Range;
use std::os::fd::RawFd;

use libc::{POLLNVAL, pollfd};
use shunt_sockets::poll_now;
use shunt_sys::{Errno, hidden, raw};

const WORD_BITS: usize = u64::BITS as usize;
/// The size of a new process's descriptor table.
pub(crate) const SMALLEST_TABLE: usize = WORD_BITS;
/// `poll` takes no more entries than `RLIMIT_NOFILE`.
const BATCH: usize = 128;

/// The size of the kernel's descriptor table, or the nearest of `sizes`. It is a power of two.
pub(crate) fn table_size(sizes: Range<usize>) -> usize {
    let mut size = sizes.start;
    while size < sizes.end && table_reaches(size) {
        size *= 2;
    }
    size
}

/// Whether the table has a place for `fd`. If not, `select` leaves its bit alone.
fn table_reaches(fd: usize) -> bool {
    let mut set = vec![0_u64; fd / WORD_BITS + 1];
    set[fd / WORD_BITS] = 1 << (fd % WORD_BITS);
    let mut timeout = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let arguments = [fd + 1, 0, 0, set.as_mut_ptr() as usize, &raw mut timeout as usize, 0];
    // SAFETY: the kernel writes only to the set and the timeout.
    let result = unsafe { raw::syscall(libc::SYS_pselect6, arguments) };
    match result {
        Ok(0) => set[fd / WORD_BITS] == 0,
        _ => matches!(result, Ok(_) | Err(Errno::BADF | Errno::INTR)),
    }
}

/// The program's open descriptors among `numbers`, in order.
pub(crate) fn among(numbers: Range<usize>) -> impl DoubleEndedIterator<Item = RawFd> {
    let end = numbers.end;
    numbers.step_by(BATCH).flat_map(move |first| {
        let entry = |fd| pollfd { fd: fd as RawFd, events: 0, revents: 0 };
        let mut entries: Vec<_> = (first..end.min(first + BATCH)).map(entry).collect();
        let is_polled = poll_now(&mut entries).is_ok();
        let is_open = move |entry: &pollfd| match is_polled {
            true => entry.revents & POLLNVAL == 0,
            false => rustix::io::fcntl_getfd(raw::program_fd(entry.fd)).is_ok(),
        };
        entries.into_iter().filter(is_open).map(|it| it.fd).filter(|&fd| !hidden::contains(fd))
    })
}
