//! `select`, as a `poll`.

use std::marker::PhantomData;
use std::ops::Range;

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, POLLRDBAND, POLLRDNORM, POLLWRBAND,
    POLLWRNORM,
};
use libc::{fd_set, pollfd};
use shunt_stats::Call;
use shunt_sys::{Errno, Result, hidden, probe, raw};
use smallvec::SmallVec;

use super::poll::Poll;
use super::{WaitLimits, Waited, Waiter};
use crate::open_files;
use crate::process::Process;

const WORD_BITS: usize = u64::BITS as usize;

/// For reading, writing and exceptions: the events to ask for, and those that count as ready.
const EVENTS: [(i16, i16); 3] = {
    let (read, write) = (POLLIN | POLLRDNORM | POLLRDBAND, POLLOUT | POLLWRNORM | POLLWRBAND);
    [(read, read | POLLHUP | POLLERR), (write, write | POLLERR), (POLLPRI, POLLPRI)]
};

/// The three sets of a `select` call. They may be null, and may be one and the same.
#[derive(Clone, Copy)]
pub struct FdSets<'a> {
    count: usize,
    sets: [*mut u64; 3],
    call: PhantomData<&'a mut fd_set>,
}

impl FdSets<'_> {
    /// `None` if a set cannot be read for `count` bits.
    ///
    /// # Safety
    /// Nothing else uses or unmaps the sets while the value lives.
    #[inline(always)]
    pub unsafe fn new(count: usize, sets: [*mut fd_set; 3]) -> Option<Self> {
        let new = Self { count, sets: sets.map(|set| set.cast()), call: PhantomData };
        for set in new.sets {
            (set.is_null() || probe::can_read(set, new.words().len())).then_some(())?;
        }
        Some(new)
    }

    /// How many of `count` descriptors, more than `FD_SETSIZE`, a `select` would look at without
    /// Shunt.
    ///
    /// The kernel looks no further than its table, so programs pass `getdtablesize()` with small
    /// sets. Shunt's descriptors enlarge that table, and it stays large over `fork` and `exec`.
    pub fn reach(process: &Process, count: i32) -> i32 {
        let last = count - 1;
        if process.descriptors().is_tracked(last)
            || rustix::io::fcntl_getfd(raw::program_fd(last)).is_ok() && !hidden::contains(last)
        {
            return count;
        }
        // A table's size is a power of two, so one descriptor in its upper half accounts for it.
        let size = open_files::table_size(libc::FD_SETSIZE..count as usize);
        let highest = open_files::among(libc::FD_SETSIZE..size).next_back();
        let needed = highest.map_or(libc::FD_SETSIZE, |fd| (fd as usize + 1).next_power_of_two());
        needed.min(count as usize) as i32
    }

    /// Serves `select`.
    pub fn select(mut self, waiter: Waiter<'_>, limits: WaitLimits) -> Waited {
        let mut entries = SmallVec::new();
        self.list(&mut entries);
        if Poll::fast_path_as(Call::Select, waiter, &mut entries, limits.may_wait()).is_some() {
            return Waited::Done(self.report(&entries));
        }
        if !entries.iter().any(|entry| waiter.process.descriptors().is_tracked(entry.fd)) {
            return Waited::Untracked;
        }
        match Poll::run_as(Call::Select, waiter, &mut entries, limits) {
            Waited::Done(Ok(_)) if entries.iter().any(|entry| entry.revents & POLLNVAL != 0) => {
                Waited::Done(Err(Errno::BADF))
            }
            Waited::Done(Ok(_)) => Waited::Done(self.report(&entries)),
            other => other,
        }
    }

    fn words(&self) -> Range<usize> {
        0..self.count.div_ceil(WORD_BITS)
    }

    #[inline(always)]
    fn list(&self, entries: &mut SmallVec<[pollfd; 16]>) {
        for index in self.words() {
            // SAFETY: the word is within the set, by the constructor's contract.
            let word = |set: *mut u64| if set.is_null() { 0 } else { unsafe { *set.add(index) } };
            let words = [word(self.sets[0]), word(self.sets[1]), word(self.sets[2])];
            let mut any = words[0] | words[1] | words[2];
            while any != 0 {
                let bit = any.trailing_zeros() as usize;
                any &= any - 1;
                let asked = |set: usize| if words[set] >> bit & 1 != 0 { EVENTS[set].0 } else { 0 };
                let (fd, events) = (index * WORD_BITS + bit, asked(0) | asked(1) | asked(2));
                if fd < self.count {
                    entries.push(pollfd { fd: fd as i32, events, revents: 0 });
                }
            }
        }
    }

    /// Leaves only the ready descriptors in the sets, and counts them.
    fn report(&mut self, entries: &[pollfd]) -> Result<usize> {
        let (mut count, len) = (0, self.words().len());
        for (&set, &events) in self.sets.iter().zip(&EVENTS) {
            if set.is_null() {
                continue;
            }
            // SAFETY: the set is this call's to change, by the constructor's contract.
            if !unsafe { probe::can_write(set, len) } {
                return Err(Errno::FAULT);
            }
            // SAFETY: as above, and the words have just been found writable.
            let words = unsafe { std::slice::from_raw_parts_mut(set, len) };
            words.fill(0);
            for entry in entries.iter().filter(|entry| is_ready_for(entry, events)) {
                words[entry.fd as usize / WORD_BITS] |= 1 << (entry.fd as usize % WORD_BITS);
                count += 1;
            }
        }
        Ok(count)
    }
}

fn is_ready_for(entry: &pollfd, (asked, ready): (i16, i16)) -> bool {
    entry.events & asked != 0 && entry.revents & ready != 0
}

/// Whether `select` has anything to say about this result.
#[inline(always)]
pub(super) fn is_reported(entry: &pollfd) -> bool {
    entry.revents & POLLNVAL != 0 || EVENTS.iter().any(|&events| is_ready_for(entry, events))
}
