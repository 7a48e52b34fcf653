//! Shunt's own descriptors, which the program must neither see nor disturb.
//!
//! The registry is process-wide because the kernel's descriptor table is. A [`HiddenFd`] names a
//! slot in it, not a number, so the descriptor can move when the program claims that number.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};

use rustix::process::{Resource, getrlimit};

use crate::{Errno, Result, raw};

const SLOT_COUNT: usize = 8192;
/// Hidden descriptors start just below this. Higher ones would grow the kernel's table, which is
/// all that keeps a careless `select(getdtablesize(), ..)` inside its `fd_set`.
const CEILING: u64 = libc::FD_SETSIZE as u64;
/// Marks a slot whose home is being changed.
const BUSY: i32 = 1 << 30;

/// Each slot holds its descriptor plus one, or 0 when free.
static SLOTS: [AtomicI32; SLOT_COUNT] = [const { AtomicI32::new(0) }; SLOT_COUNT];
/// For each slot, where a C library keeps the descriptor's number, or null.
static HOMES: [AtomicPtr<RawFd>; SLOT_COUNT] =
    [const { AtomicPtr::new(ptr::null_mut()) }; SLOT_COUNT];
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);
/// No hidden descriptor has ever lain outside these bounds, which settles most look-ups at once.
static LOWEST: AtomicI32 = AtomicI32::new(i32::MAX);
static HIGHEST: AtomicI32 = AtomicI32::new(0);

/// An owned descriptor at a high number, close-on-exec.
#[derive(Debug)]
pub struct HiddenFd {
    slot: &'static AtomicI32,
}

impl HiddenFd {
    /// Moves `fd` out of the program's way.
    pub fn new(fd: OwnedFd) -> Result<Self> {
        Self::duplicate(Transient::from(fd))
    }

    /// A hidden copy of `fd`.
    pub fn duplicate(fd: impl AsFd) -> Result<Self> {
        let high = duplicate_high(fd.as_fd())?;
        let slot = &SLOTS[claim_slot(high.0)?];
        std::mem::forget(high);
        Ok(Self { slot })
    }
}

impl AsFd for HiddenFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        raw::program_fd(self.as_raw_fd())
    }
}

impl AsRawFd for HiddenFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        number(self.slot.load(Relaxed))
    }
}

impl Drop for HiddenFd {
    fn drop(&mut self) {
        // The slot goes first. The kernel frees the number at once, and may give it to the program
        // while the close goes on, which for a packet socket takes milliseconds.
        drop(Transient(number(self.slot.swap(0, AcqRel))));
    }
}

/// A descriptor that lives for one operation, and closes without passing through libc.
#[derive(Debug)]
pub struct Transient(RawFd);

impl From<OwnedFd> for Transient {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into_raw_fd())
    }
}

impl AsFd for Transient {
    fn as_fd(&self) -> BorrowedFd<'_> {
        raw::program_fd(self.0)
    }
}

impl AsRawFd for Transient {
    fn as_raw_fd(&self) -> RawFd {
        self.0
    }
}

impl Drop for Transient {
    fn drop(&mut self) {
        // SAFETY: this value owns the descriptor.
        let _ = unsafe { raw::close(self.0) };
    }
}

/// Moves a descriptor that a C library owns out of the program's way. The library keeps its number
/// at `home`, which is rewritten now and at each later move.
///
/// # Safety
/// `home` holds the only record of an open descriptor, and stays valid until [`unprotect`].
pub unsafe fn protect(home: NonNull<RawFd>) -> Result<()> {
    // SAFETY: this function's contract.
    let high = duplicate_high(raw::program_fd(unsafe { home.read() }))?;
    let index = claim_slot(high.0)?;
    // SAFETY: as above. The library now has the copy, so the original is ours to close.
    drop(Transient(unsafe { home.replace(high.0) }));
    HOMES[index].store(home.as_ptr(), Release);
    std::mem::forget(high);
    Ok(())
}

/// Undoes [`protect`], before the library closes the descriptor.
pub fn unprotect(home: NonNull<RawFd>) {
    let mut slots = used().iter().zip(&HOMES);
    if let Some((slot, known)) = slots.find(|(_, known)| known.load(Acquire) == home.as_ptr()) {
        while slot.fetch_or(BUSY, AcqRel) & BUSY != 0 {
            rustix::thread::sched_yield();
        }
        known.store(ptr::null_mut(), Relaxed);
        slot.store(0, Release);
    }
}

/// Whether `fd` is one of Shunt's.
#[inline]
pub fn contains(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed) && fd <= HIGHEST.load(Relaxed) && index_of(fd).is_some()
}

/// The numbers of all hidden descriptors, ascending.
pub fn numbers() -> Vec<RawFd> {
    let mut numbers: Vec<_> = used().iter().map(|slot| number(slot.load(Acquire))).collect();
    numbers.retain(|&fd| fd >= 0);
    numbers.sort_unstable();
    numbers
}

/// Frees the number `fd` for the program by moving the hidden descriptor that has it.
///
/// The old copy stays open, so a call in progress on it finishes; the program's `dup2` replaces it.
pub fn vacate(fd: RawFd) -> Result<()> {
    let Some(index) = index_of(fd) else { return Ok(()) };
    let moved = duplicate_high(raw::program_fd(fd))?;
    widen_bounds(moved.0);
    if SLOTS[index].compare_exchange(fd + 1, (moved.0 + 1) | BUSY, AcqRel, Acquire).is_ok() {
        if let Some(home) = NonNull::new(HOMES[index].load(Acquire)) {
            // SAFETY: a home is valid until `unprotect`, which waits while the slot is busy.
            unsafe { home.write(moved.0) };
        }
        SLOTS[index].store(moved.0 + 1, Release);
        std::mem::forget(moved);
    }
    Ok(())
}

/// Closes every hidden descriptor, in a forked child.
///
/// # Safety
/// No [`HiddenFd`] that exists now is used or dropped afterwards.
pub unsafe fn close_all() {
    for (slot, home) in used().iter().zip(&HOMES) {
        home.store(ptr::null_mut(), Relaxed);
        match number(slot.swap(0, AcqRel)) {
            -1 => {}
            fd => drop(Transient(fd)),
        }
    }
}

#[inline]
fn number(slot_value: i32) -> RawFd {
    (slot_value & !BUSY) - 1
}

fn used() -> &'static [AtomicI32] {
    &SLOTS[..SLOTS_USED.load(Acquire)]
}

fn index_of(fd: RawFd) -> Option<usize> {
    used().iter().position(|slot| fd >= 0 && number(slot.load(Acquire)) == fd)
}

fn widen_bounds(fd: RawFd) {
    LOWEST.fetch_min(fd, Relaxed);
    HIGHEST.fetch_max(fd, Relaxed);
}

fn claim_slot(fd: RawFd) -> Result<usize> {
    widen_bounds(fd);
    let claim = |slot: &AtomicI32| slot.compare_exchange(0, fd + 1, AcqRel, Relaxed).is_ok();
    let index = SLOTS.iter().position(claim).ok_or(Errno::MFILE)?;
    SLOTS_USED.fetch_max(index + 1, AcqRel);
    Ok(index)
}

/// Copies `fd` to a number near the ceiling, reaching lower only when nothing above is free.
fn duplicate_high(fd: BorrowedFd<'_>) -> Result<Transient> {
    const FIRST_AFTER_STDIO: RawFd = 3;
    let top = getrlimit(Resource::Nofile).current.unwrap_or(CEILING).min(CEILING) as RawFd;
    let mut room = 64.min(top / 4).max(1);
    loop {
        let from = (top - room).max(FIRST_AFTER_STDIO);
        match rustix::io::fcntl_dupfd_cloexec(fd, from) {
            Err(Errno::MFILE) if from > FIRST_AFTER_STDIO => room *= 2,
            result => return result.map(Transient::from),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::iter::repeat_with;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use rustix::event::{EventfdFlags, eventfd};
    use rustix::io::fcntl_dupfd_cloexec;
    use rustix::net::sockopt::set_socket_linger;

    use super::*;

    /// The registry is the process's, so one test could get a number that another is giving up.
    static ONE_AT_A_TIME: crate::Lock<()> = crate::Lock::new(());

    #[test]
    fn a_hidden_descriptor_sits_high_and_follows_a_move() {
        let _turn = ONE_AT_A_TIME.lock();
        let hidden = HiddenFd::new(eventfd(7, EventfdFlags::empty()).unwrap()).unwrap();
        let first = hidden.as_raw_fd();
        assert!(first > 200 && contains(first));

        vacate(first).unwrap();

        assert!(!contains(first) && numbers().contains(&hidden.as_raw_fd()));
        let mut count = [0; 8];
        rustix::io::read(&hidden, &mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 7);
    }

    #[test]
    fn a_number_is_the_programs_as_soon_as_a_slow_close_frees_it() {
        let _turn = ONE_AT_A_TIME.lock();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_nonblocking(true).unwrap();
        while stream.write(&[0; 1 << 16]).is_ok() {}
        // With bytes that nobody reads, the close lasts until the listener goes.
        set_socket_linger(&stream, Some(Duration::from_secs(60))).unwrap();
        let hidden = HiddenFd::new(stream.into()).unwrap();
        let number = hidden.as_raw_fd();

        let closer = std::thread::spawn(|| drop(hidden));
        let mut copies = repeat_with(|| fcntl_dupfd_cloexec(&listener, number).unwrap());
        let reused = copies.find(|copy| copy.as_raw_fd() == number);

        assert!(!contains(number) && !closer.is_finished());
        drop((reused, listener));
        closer.join().unwrap();
    }

    #[test]
    fn a_librarys_record_of_a_protected_descriptor_follows_each_move() {
        let _turn = ONE_AT_A_TIME.lock();
        let mut record = eventfd(7, EventfdFlags::empty()).unwrap().into_raw_fd();
        let home = NonNull::from(&mut record);
        // SAFETY: `record` outlives its protection, and is reached only through `home`.
        let [first, second] = unsafe {
            protect(home).unwrap();
            let first = home.read();
            vacate(first).unwrap();
            [first, home.read()]
        };
        assert!(first > 200 && !contains(first) && contains(second));

        unprotect(home);

        assert!(!contains(second));
        let mut count = [0; 8];
        rustix::io::read(Transient(second), &mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 7);
    }
}
