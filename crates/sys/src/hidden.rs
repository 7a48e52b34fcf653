//! Shunt's own descriptors, which the program must neither see nor disturb.
//!
//! The registry is process-wide because the kernel's descriptor table is. A [`HiddenFd`] names a
//! slot in it, not a number, so the descriptor can move when the program claims that number.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicUsize};

use rustix::process::{Resource, getrlimit};

use crate::{Errno, Result, raw};

const SLOT_COUNT: usize = 8192;
/// Hidden descriptors start just below this. Higher ones would grow the kernel's table, which is
/// all that keeps a careless `select(getdtablesize(), ..)` inside its `fd_set`.
const CEILING: u64 = libc::FD_SETSIZE as u64;
/// Marks a slot whose descriptor a C library knows by number, so that it cannot move.
const PINNED: i32 = 1 << 30;

/// Each slot holds its descriptor plus one, or 0 when free.
static SLOTS: [AtomicI32; SLOT_COUNT] = [const { AtomicI32::new(0) }; SLOT_COUNT];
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
        let slot = claim_slot(high.0, 0)?;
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
        // Closed first: once the slot is free, the program could close the number and reuse it.
        drop(Transient(self.as_raw_fd()));
        self.slot.store(0, Release);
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

/// Hides a descriptor that a C library owns, where it is. Call [`unprotect`] before it closes.
pub fn protect(fd: RawFd) -> Result<()> {
    claim_slot(fd, PINNED).map(drop)
}

/// Undoes [`protect`].
pub fn unprotect(fd: RawFd) {
    if let Some(slot) = slot_of(fd) {
        slot.store(0, Release);
    }
}

/// Whether `fd` is one of Shunt's.
#[inline]
pub fn contains(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed) && fd <= HIGHEST.load(Relaxed) && slot_of(fd).is_some()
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
/// A protected descriptor cannot move, and gives `EBUSY`.
pub fn vacate(fd: RawFd) -> Result<()> {
    let Some(slot) = slot_of(fd) else { return Ok(()) };
    if slot.load(Acquire) & PINNED != 0 {
        return Err(Errno::BUSY);
    }
    let moved = duplicate_high(raw::program_fd(fd))?;
    widen_bounds(moved.0);
    if slot.compare_exchange(fd + 1, moved.0 + 1, AcqRel, Acquire).is_ok() {
        std::mem::forget(moved);
    }
    Ok(())
}

/// Closes every hidden descriptor, in a forked child.
///
/// # Safety
/// No [`HiddenFd`] that exists now is used or dropped afterwards.
pub unsafe fn close_all() {
    for slot in used() {
        match number(slot.swap(0, AcqRel)) {
            -1 => {}
            fd => drop(Transient(fd)),
        }
    }
}

#[inline]
fn number(slot_value: i32) -> RawFd {
    (slot_value & !PINNED) - 1
}

fn used() -> &'static [AtomicI32] {
    &SLOTS[..SLOTS_USED.load(Acquire)]
}

fn slot_of(fd: RawFd) -> Option<&'static AtomicI32> {
    used().iter().find(|slot| fd >= 0 && number(slot.load(Acquire)) == fd)
}

fn widen_bounds(fd: RawFd) {
    LOWEST.fetch_min(fd, Relaxed);
    HIGHEST.fetch_max(fd, Relaxed);
}

fn claim_slot(fd: RawFd, flags: i32) -> Result<&'static AtomicI32> {
    widen_bounds(fd);
    let claim =
        |slot: &AtomicI32| slot.compare_exchange(0, (fd + 1) | flags, AcqRel, Relaxed).is_ok();
    let index = SLOTS.iter().position(claim).ok_or(Errno::MFILE)?;
    SLOTS_USED.fetch_max(index + 1, AcqRel);
    Ok(&SLOTS[index])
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
    use rustix::event::{EventfdFlags, eventfd};

    use super::*;

    #[test]
    fn a_hidden_descriptor_sits_high_and_follows_a_move() {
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
    fn a_protected_descriptor_refuses_to_move() {
        let owned = eventfd(0, EventfdFlags::empty()).unwrap();
        protect(owned.as_raw_fd()).unwrap();
        assert_eq!(vacate(owned.as_raw_fd()), Err(Errno::BUSY));
        unprotect(owned.as_raw_fd());
        assert!(!contains(owned.as_raw_fd()));
    }
}
