//! Running receive callbacks inside `poll`, `select` and `epoll_wait`, which report a socket as
//! readable only for what its callback lets through.

use std::ffi::c_int;
use std::time::Duration;
use std::{ptr, slice};

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec};
use shunt_interpose::enter::{errno, inside, set_errno};
use shunt_interpose::wait::{time_left, to_timespec, wait};
use shunt_interpose::{DESCRIPTORS, PROCESS, next};
use shunt_runtime::{FdSets, Poll, SetWait, WaitLimits};
use shunt_sockets::SocketHandle;
use shunt_sys::Clock;

use crate::callback::{Next, Turn};

const READABLE: i16 = libc::POLLIN | libc::POLLRDNORM;

/// Whether the callback, if `fd` has one, has left nothing to report. A socket that is
/// `edge_triggered` must be reported unless it is known to be empty.
fn is_drained(fd: c_int, edge_triggered: bool) -> bool {
    let filter = |turn: Turn| {
        let next = turn.filter();
        turn.end(0, if let Next::Failed(error) = next { Some(error) } else { None });
        next
    };
    let (Ok(next) | Err(next)) = Turn::take(fd).map(filter);
    next == Next::Nothing || (next == Next::More && !edge_triggered)
}

/// Repeats a wait until something is left once `filter` has had its results, or time is up.
fn until_reported(
    limits: WaitLimits,
    mut wait: impl FnMut(WaitLimits) -> c_int,
    mut filter: impl FnMut(c_int) -> c_int,
) -> c_int {
    let (started, saved_errno, mut timeout) = (Clock::exact(), errno(), limits.timeout);
    loop {
        let ready = wait(WaitLimits { timeout, ..limits });
        if ready <= 0 {
            return ready;
        }
        let left = filter(ready);
        set_errno(saved_errno);
        timeout = limits.timeout.map(|whole| time_left(whole, started));
        if left != 0 || timeout == Some(Duration::ZERO) {
            return left;
        }
    }
}

/// Calls `kernel` with the timeout and the signal mask in their C forms.
fn in_c(
    limits: WaitLimits,
    kernel: impl FnOnce(*const timespec, *const sigset_t) -> c_int,
) -> c_int {
    const LONGEST: Duration = Duration::from_secs(i64::MAX as u64);
    let timeout = limits.timeout.map(|timeout| to_timespec(timeout.min(LONGEST)));
    let mask = limits.signal_mask.map(|first| {
        let mut words = [0; size_of::<sigset_t>() / size_of::<u64>()];
        words[0] = first;
        words
    });
    let mask = mask.as_ref().map_or(ptr::null(), |mask| mask.as_ptr().cast());
    kernel(timeout.as_ref().map_or(ptr::null(), ptr::from_ref), mask)
}

/// Serves `poll`.
///
/// # Safety
/// As for poll(2); `entries` is not null.
#[cold]
pub unsafe fn poll_filtered(entries: *mut pollfd, count: nfds_t, limits: WaitLimits) -> c_int {
    // SAFETY: the caller vouches for the array, and no two slices of it are alive at once.
    let list = || unsafe { slice::from_raw_parts_mut(entries, count as usize) };
    // SAFETY: likewise.
    let kernel = |timeout, mask| unsafe { next::ppoll(entries, count, timeout, mask) };
    let once = |limits| wait(|waiter| Poll::run(waiter, list(), limits), || in_c(limits, kernel));
    until_reported(limits, once, |_| {
        for entry in list() {
            let is_readable = entry.revents & READABLE != 0 && entry.revents & libc::POLLERR == 0;
            if is_readable && is_drained(entry.fd, false) {
                entry.revents &= !READABLE;
            }
        }
        list().iter().filter(|entry| entry.revents != 0).count() as c_int
    })
}

/// Serves `select`.
///
/// # Safety
/// As for select(2); `count` is from 0 to `FD_SETSIZE`.
#[cold]
pub unsafe fn select_filtered(count: c_int, sets: [*mut fd_set; 3], limits: WaitLimits) -> c_int {
    const WORD_BITS: usize = u64::BITS as usize;
    let len = (count as usize).div_ceil(WORD_BITS);
    let words = |set: *mut fd_set| {
        if set.is_null() {
            &mut [][..]
        } else {
            // SAFETY: the caller vouches for the sets, and no two slices of them are alive at once.
            unsafe { slice::from_raw_parts_mut(set.cast::<u64>(), len) }
        }
    };
    let asked = sets.map(|set| {
        std::array::from_fn::<_, { libc::FD_SETSIZE / WORD_BITS }, _>(|index| {
            words(set).get(index).copied().unwrap_or(0)
        })
    });
    let once = |limits| {
        for (set, asked) in sets.into_iter().zip(asked) {
            words(set).iter_mut().zip(asked).for_each(|(word, asked)| *word = asked);
        }
        // SAFETY: the caller vouches for the sets.
        unsafe {
            let kernel =
                |timeout, mask| next::pselect(count, sets[0], sets[1], sets[2], timeout, mask);
            let kernel = || in_c(limits, kernel);
            let Some(sets) = FdSets::new(count as usize, sets) else { return kernel() };
            wait(|waiter| sets.select(waiter, limits), kernel)
        }
    };
    until_reported(limits, once, |mut ready| {
        for fd in 0..count {
            let bit = 1 << (fd as usize % WORD_BITS);
            let word = words(sets[0]).get_mut(fd as usize / WORD_BITS);
            if let Some(word) = word.filter(|word| **word & bit != 0 && is_drained(fd, false)) {
                *word &= !bit;
                ready -= 1;
            }
        }
        ready
    })
}

/// The socket with a callback that `set` reports as `data`, and the events that it is there for.
fn filtered_member(set: c_int, data: u64) -> Option<(c_int, u32)> {
    let (set, stacks) = (DESCRIPTORS.set(set)?, PROCESS.stacks());
    // Most programs use the descriptor as the data.
    let entry = |socket: SocketHandle<'_>| socket.view()?.filtered_entry(set, data);
    let mut found = stacks.find(data as c_int).and_then(|mut it| entry(it.handle()));
    if found.is_none() {
        stacks.each_socket(|socket| found = found.or_else(|| entry(socket)));
    }
    found
}

/// Serves `epoll_wait`.
///
/// # Safety
/// As for epoll_wait(2); `events` is not null and `room` is positive.
#[cold]
pub unsafe fn wait_on_set_filtered(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    limits: WaitLimits,
) -> c_int {
    let once = |limits: WaitLimits| {
        let millis = limits.timeout.map_or(-1, |timeout| {
            timeout.as_nanos().div_ceil(1_000_000).min(c_int::MAX as u128) as c_int
        });
        // SAFETY: the caller vouches for the array, which may be uninitialised.
        unsafe {
            let kernel = |_, mask| next::epoll_pwait(set, events, room, millis, mask);
            let list = || slice::from_raw_parts_mut(events.cast(), room as usize);
            wait(|waiter| SetWait::run(waiter, set, list(), limits), || in_c(limits, kernel))
        }
    };
    until_reported(limits, once, |ready| {
        // SAFETY: that many events have just been written.
        let (list, mut kept) = (unsafe { slice::from_raw_parts_mut(events, ready as usize) }, 0);
        for index in 0..list.len() {
            let mut event = list[index];
            if event.events & READABLE as u32 != 0
                && event.events & libc::EPOLLERR as u32 == 0
                && let Some((fd, asked)) = inside(|_| filtered_member(set, event.u64)).flatten()
                && is_drained(fd, asked & libc::EPOLLET as u32 != 0)
                // The program must hear of an entry that it has to arm again.
                && asked & libc::EPOLLONESHOT as u32 == 0
            {
                event.events &= !(READABLE as u32);
            }
            list[kept] = event;
            kept += usize::from(event.events != 0);
        }
        kept as c_int
    })
}
