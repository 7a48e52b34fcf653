//! `select`, as a `poll`.

use std::marker::PhantomData;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDBAND, POLLRDNORM, POLLWRBAND,
    POLLWRNORM,
};
use libc::{fd_set, pollfd};
use shunt_sys::{Errno, file, raw};
use smallvec::SmallVec;

use crate::poll::Convention;
use crate::process::Process;
use crate::thread::Thread;
use crate::wait::{Patience, Waited};

const WORD_BITS: usize = u64::BITS as usize;

/// For reading, writing and exceptions: the events to ask for, and those that count as ready.
const EVENTS: [(i16, i16); 3] = {
    let (read, write) = (POLLIN | POLLRDNORM | POLLRDBAND, POLLOUT | POLLWRNORM | POLLWRBAND);
    [(read, read | POLLHUP | POLLERR), (write, write | POLLERR), (POLLPRI, POLLPRI)]
};

/// The three sets of a `select` call. They may be null, and may be one and the same.
pub struct FdSets<'a> {
    count: usize,
    sets: [*mut u64; 3],
    call: PhantomData<&'a mut fd_set>,
}

impl FdSets<'_> {
    /// # Safety
    /// As for select(2): each set that is not null can be read and written for `count` bits, or for
    /// as many as the process's descriptor table has room for, if those are fewer.
    pub unsafe fn new(count: usize, sets: [*mut fd_set; 3]) -> Self {
        Self { count: within_table(count), sets: sets.map(|set| set.cast()), call: PhantomData }
    }

    fn words(&self) -> std::ops::Range<usize> {
        0..self.count.div_ceil(WORD_BITS)
    }

    fn word(&self, set: usize, index: usize) -> *mut u64 {
        if self.sets[set].is_null() {
            std::ptr::null_mut()
        } else {
            self.sets[set].wrapping_add(index)
        }
    }

    fn entries(&self) -> SmallVec<[pollfd; 16]> {
        let mut entries = SmallVec::new();
        for index in self.words() {
            // SAFETY: the word is within the set, by the constructor's contract.
            let words = [0, 1, 2]
                .map(|set| unsafe { self.word(set, index).as_ref() }.copied().unwrap_or(0));
            let mut any = words[0] | words[1] | words[2];
            while any != 0 {
                let bit = any.trailing_zeros() as usize;
                any &= any - 1;
                let events = words
                    .iter()
                    .zip(EVENTS)
                    .filter(|(word, _)| *word >> bit & 1 != 0)
                    .fold(0, |all, (_, (asked, _))| all | asked);
                let fd = index * WORD_BITS + bit;
                if fd < self.count {
                    entries.push(pollfd { fd: fd as i32, events, revents: 0 });
                }
            }
        }
        entries
    }

    /// Leaves only the ready descriptors in the sets, and counts them.
    fn report(&mut self, entries: &[pollfd]) -> usize {
        let mut count = 0;
        for (set, events) in
            EVENTS.into_iter().enumerate().filter(|&(set, _)| !self.sets[set].is_null())
        {
            // SAFETY: the words are within the set, by the constructor's contract.
            let words =
                unsafe { std::slice::from_raw_parts_mut(self.sets[set], self.words().len()) };
            words.fill(0);
            for entry in entries.iter().filter(|entry| is_ready_for(entry, events)) {
                words[entry.fd as usize / WORD_BITS] |= 1 << (entry.fd as usize % WORD_BITS);
                count += 1;
            }
        }
        count
    }
}

/// The kernel looks no further than its table, so programs pass `getdtablesize()` with small sets.
fn within_table(count: usize) -> usize {
    if count <= libc::FD_SETSIZE
        || rustix::io::fcntl_getfd(raw::program_fd(count as i32 - 1)).is_ok()
    {
        return count;
    }
    let status = file::read_text("/proc/self/status").unwrap_or_default();
    let size = status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok());
    count.min(size.unwrap_or(libc::FD_SETSIZE))
}

fn is_ready_for(entry: &pollfd, (asked, ready): (i16, i16)) -> bool {
    entry.events & asked != 0 && entry.revents & ready != 0
}

/// Whether `select` has anything to say about this result.
pub(crate) fn is_reported(entry: &pollfd) -> bool {
    entry.revents & POLLNVAL != 0 || EVENTS.into_iter().any(|events| is_ready_for(entry, events))
}

impl Process {
    /// Serves `select`.
    pub fn select(
        &'static self,
        thread: &Thread,
        mut sets: FdSets<'_>,
        patience: Patience,
    ) -> Waited {
        let mut entries = sets.entries();
        if !entries.iter().any(|entry| self.descriptors.is_tracked(entry.fd)) {
            return Waited::Untracked;
        }
        match self.poll_entries(thread, &mut entries, patience, Convention::Select) {
            Waited::Done(Ok(_)) if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) => {
                Waited::Done(Err(Errno::BADF))
            }
            Waited::Done(Ok(_)) => Waited::Done(Ok(sets.report(&entries))),
            other => other,
        }
    }
}
