//! Shunt's own descriptors, which the program must neither see nor disturb.
//!
//! The registry is process-wide because the kernel's descriptor table is. A [`HiddenFd`] names a
//! slot in it, not a number, so the descriptor can move when the program claims that number or
//! changes its limit.

mod placement;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use self::placement::Limits;
use crate::{Clock, Errno, Result, raw};

const SLOT_COUNT: usize = 8192;
/// Marks a slot whose descriptor is being moved or closed.
const BUSY: i32 = 1 << 30;
/// How long another thread is given to finish one system call, in microseconds. In a child that
/// was cloned meanwhile, it never does.
const TIMEOUT: u64 = 1_000_000;

static SLOTS: [Slot; SLOT_COUNT] = [const { Slot::free() }; SLOT_COUNT];
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);
/// No hidden descriptor has ever lain outside these bounds, so most look-ups need no search.
static LOWEST: AtomicI32 = AtomicI32::new(i32::MAX);
static HIGHEST: AtomicI32 = AtomicI32::new(0);

#[derive(Debug)]
struct Slot {
    /// The descriptor plus one, or 0 when the slot is free.
    value: AtomicI32,
    /// The calls of [`HiddenFd::with_number`] under way.
    users: AtomicU32,
    /// Where a C library keeps the descriptor's number, or null.
    location: AtomicPtr<RawFd>,
    /// The program has been told the number, so it must not change with the limit.
    shown: AtomicBool,
    /// While the descriptor is being closed, its inode plus one. Otherwise 0.
    closing: AtomicU64,
}

impl Slot {
    const fn free() -> Self {
        Self {
            value: AtomicI32::new(0),
            users: AtomicU32::new(0),
            location: AtomicPtr::new(ptr::null_mut()),
            shown: AtomicBool::new(false),
            closing: AtomicU64::new(0),
        }
    }

    fn claim(fd: RawFd) -> Result<&'static Self> {
        widen_bounds(fd);
        let claim = |slot: &Self| slot.value.compare_exchange(0, fd + 1, AcqRel, Relaxed).is_ok();
        let index = SLOTS.iter().position(claim).ok_or(Errno::MFILE)?;
        SLOTS_USED.fetch_max(index + 1, AcqRel);
        Ok(&SLOTS[index])
    }

    fn release(&self) {
        self.location.store(ptr::null_mut(), Relaxed);
        self.shown.store(false, Relaxed);
        // The slot stays taken, with no number, until all of it is reset.
        self.value.store(BUSY, SeqCst);
        self.closing.store(0, SeqCst);
        self.value.store(0, SeqCst);
    }

    /// The descriptor, or -1.
    #[inline]
    fn number(&self) -> RawFd {
        (self.value.load(SeqCst) & !BUSY) - 1
    }

    /// Whether it has the number `fd`. If that is being closed, this waits until the number is
    /// free, so that the close cannot hit a file that the program has put there.
    fn holds(&self, fd: RawFd) -> bool {
        let mut held = false;
        wait_until(|| {
            let closing = self.closing.load(SeqCst);
            // The kernel frees the number first. The rest of a close can take milliseconds.
            held = self.number() == fd && (closing == 0 || closing == inode_mark(fd));
            !held || closing == 0
        });
        held
    }

    /// Switches from the number `from` to its copy `to`. `from` stays open, and nothing uses it
    /// any more through [`HiddenFd::with_number`].
    fn switch(&self, from: RawFd, to: Transient) -> bool {
        widen_bounds(to.0);
        if self.value.compare_exchange(from + 1, (to.0 + 1) | BUSY, SeqCst, Acquire).is_err() {
            return false;
        }
        if let Some(location) = NonNull::new(self.location.load(Acquire)) {
            // SAFETY: the record is valid until `unprotect`, which waits while the slot is busy.
            unsafe { location.write(to.0) };
        }
        self.value.store(to.0 + 1, Release);
        std::mem::forget(to);
        wait_until(|| self.users.load(SeqCst) == 0);
        true
    }

    /// Waits for a move to end, and keeps any other from starting. Returns the descriptor.
    fn pin(&self) -> RawFd {
        while self.value.fetch_or(BUSY, SeqCst) & BUSY != 0 {
            rustix::thread::sched_yield();
        }
        self.number()
    }
}

/// An owned descriptor at a number that is out of the program's way, close-on-exec.
#[derive(Debug)]
pub struct HiddenFd {
    slot: &'static Slot,
}

impl HiddenFd {
    /// Moves `fd` out of the program's way.
    pub fn new(fd: OwnedFd) -> Result<Self> {
        Limits::current().move_away(fd.into()).and_then(Self::register)
    }

    /// A hidden copy of `fd`.
    pub fn duplicate(fd: impl AsFd) -> Result<Self> {
        Limits::current().place(fd.as_fd()).and_then(Self::register)
    }

    /// As [`new`](Self::new), for a descriptor that the program is given to wait on. It fits in an
    /// `fd_set`, and stays where it is when the limit changes.
    pub fn shown(fd: OwnedFd) -> Result<Self> {
        let hidden =
            Self::register(Limits::current().place_for_select(Transient::from(fd).as_fd())?)?;
        hidden.slot.shown.store(true, Release);
        Ok(hidden)
    }

    /// Makes a short call on the descriptor, for a caller that holds none of the locks that keep
    /// it from moving. The number is not given to the program before `call` has returned.
    pub fn with_number<T>(&self, call: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
        self.slot.users.fetch_add(1, SeqCst);
        let result = call(self.as_fd());
        self.slot.users.fetch_sub(1, Release);
        result
    }

    fn register(fd: Transient) -> Result<Self> {
        let slot = Slot::claim(fd.0)?;
        std::mem::forget(fd);
        Ok(Self { slot })
    }
}

impl AsFd for HiddenFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        let fd = self.as_raw_fd();
        // SAFETY: the number is not -1, and this value keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
    }
}

impl AsRawFd for HiddenFd {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.slot.number()
    }
}

impl Drop for HiddenFd {
    fn drop(&mut self) {
        let fd = self.slot.pin();
        self.slot.closing.store(inode_mark(fd), SeqCst);
        drop(Transient(fd));
        self.slot.release();
    }
}

/// A descriptor that lives for one operation, and closes without passing through libc.
#[derive(Debug)]
pub struct Transient(RawFd);

impl Transient {
    /// A copy of `fd`, at a number that the program's next `open` is not counting on.
    pub fn duplicate(fd: impl AsFd) -> Result<Self> {
        Limits::current().place_for_select(fd.as_fd())
    }
}

impl From<OwnedFd> for Transient {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into_raw_fd())
    }
}

impl AsFd for Transient {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: this value owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.0) }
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
/// at `location`, which is rewritten now and at each later move.
///
/// # Safety
/// `location` holds the only record of an open descriptor, and stays valid until [`unprotect`].
pub unsafe fn protect(location: NonNull<RawFd>) -> Result<()> {
    // SAFETY: this function's contract.
    let copy = HiddenFd::duplicate(raw::program_fd(unsafe { location.read() }))?;
    // SAFETY: as above. The library now has the copy, so the original is ours to close.
    drop(Transient(unsafe { location.replace(copy.as_raw_fd()) }));
    copy.slot.location.store(location.as_ptr(), Release);
    std::mem::forget(copy);
    Ok(())
}

/// Undoes [`protect`], before the library closes the descriptor.
pub fn unprotect(location: NonNull<RawFd>) {
    if let Some(slot) = used().iter().find(|slot| slot.location.load(Acquire) == location.as_ptr())
    {
        slot.pin();
        slot.release();
    }
}

/// False for nearly every number that is not one of Shunt's, by two comparisons at most.
#[inline(always)]
pub fn may_contain(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed) && fd <= HIGHEST.load(Relaxed)
}

/// Whether `fd` is one of Shunt's.
#[inline]
pub fn contains(fd: RawFd) -> bool {
    may_contain(fd) && slot_of(fd).is_some()
}

/// The numbers of all hidden descriptors, ascending.
pub fn numbers() -> Vec<RawFd> {
    let held = |slot: &Slot| Some(slot.number()).filter(|&fd| fd >= 0 && slot.holds(fd));
    let mut numbers: Vec<_> = used().iter().filter_map(held).collect();
    numbers.sort_unstable();
    numbers
}

/// Frees the number `fd` for the program by moving the hidden descriptor that has it.
///
/// The old copy stays open, so a call in progress on it finishes; the program's `dup2` replaces it.
pub fn vacate(fd: RawFd) -> Result<()> {
    while let Some(slot) = slot_of(fd) {
        if slot.switch(fd, Limits::current().place(raw::program_fd(fd).as_fd())?) {
            break;
        }
    }
    Ok(())
}

/// Moves each descriptor for which a changed `RLIMIT_NOFILE` offers a better number. Returns the
/// old copies, to be dropped once no thread sleeps on them.
pub fn follow_limit() -> Vec<HiddenFd> {
    let limits = Limits::current();
    let move_out = |slot: &Slot| {
        let fd = Some(slot.number()).filter(|&fd| fd >= 0 && !slot.shown.load(Acquire))?;
        slot.switch(fd, limits.improve(fd)?).then_some(Transient(fd))
    };
    // An old copy may take a slot that is yet to be visited, so all move before any is registered.
    let old: Vec<_> = used().iter().filter_map(move_out).collect();
    old.into_iter().filter_map(|fd| HiddenFd::register(fd).ok()).collect()
}

/// Gives up the descriptors that the program has closed without libc, of which it has just been
/// given `reused` again. Their owners get `EBADF` from now on. Returns whether there were any.
pub fn disown_closed(reused: RawFd) -> bool {
    const NEVER_OPEN: RawFd = BUSY - 2;
    let is_lost = |fd| fd == reused || rustix::io::fcntl_getfd(raw::program_fd(fd)).is_err();
    let disown = |slot: &&Slot| {
        let fd = slot.number();
        let disowned = (0..NEVER_OPEN).contains(&fd)
            && is_lost(fd)
            && slot.value.compare_exchange(fd + 1, NEVER_OPEN + 1, SeqCst, Acquire).is_ok();
        if let Some(location) = NonNull::new(slot.location.load(Acquire)).filter(|_| disowned) {
            // SAFETY: the record is valid until `unprotect`, which the caller's locks keep away.
            unsafe { location.write(NEVER_OPEN) };
        }
        disowned
    };
    used().iter().filter(disown).count() != 0
}

/// Closes every hidden descriptor, in a forked child.
///
/// # Safety
/// No [`HiddenFd`] that exists now is used or dropped afterwards.
pub unsafe fn close_all() {
    for slot in used() {
        let (fd, closing) = (slot.number(), slot.closing.load(Relaxed));
        if fd >= 0 && (closing == 0 || closing == inode_mark(fd)) {
            drop(Transient(fd));
        }
        slot.users.store(0, Relaxed);
        slot.release();
    }
}

fn used() -> &'static [Slot] {
    &SLOTS[..SLOTS_USED.load(Acquire)]
}

fn slot_of(fd: RawFd) -> Option<&'static Slot> {
    used().iter().find(|slot| fd >= 0 && slot.number() == fd && slot.holds(fd))
}

fn widen_bounds(fd: RawFd) {
    LOWEST.fetch_min(fd, Relaxed);
    HIGHEST.fetch_max(fd, Relaxed);
}

/// The inode of `fd` plus one, or 0 if it is closed.
fn inode_mark(fd: RawFd) -> u64 {
    rustix::fs::fstat(raw::program_fd(fd)).map_or(0, |status| status.st_ino.wrapping_add(1))
}

fn wait_until(mut done: impl FnMut() -> bool) {
    let mut deadline = None;
    while !done() && Clock::exact() < *deadline.get_or_insert_with(|| Clock::exact() + TIMEOUT) {
        rustix::thread::sched_yield();
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::io::Write;
    use std::iter::repeat_with;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use rustix::event::{EventfdFlags, eventfd};
    use rustix::io::fcntl_dupfd_cloexec;
    use rustix::net::sockopt::set_socket_linger;
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use super::*;

    /// The registry is the process's, so one test could get a number that another is giving up.
    pub(crate) static ONE_AT_A_TIME: crate::Lock<()> = crate::Lock::new(());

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
        let hidden = HiddenFd::shown(stream.into()).unwrap();
        let number = hidden.as_raw_fd();

        let closer = std::thread::spawn(|| drop(hidden));
        let mut copies = repeat_with(|| fcntl_dupfd_cloexec(&listener, number).unwrap());
        let reused = copies.find(|copy| copy.as_raw_fd() == number);

        assert!(!contains(number) && !closer.is_finished());
        drop((reused, listener));
        closer.join().unwrap();
    }

    #[test]
    fn a_descriptor_stays_above_the_soft_limit_as_that_is_raised() {
        let _turn = ONE_AT_A_TIME.lock();
        let original = getrlimit(Resource::Nofile);
        let limit_to = |soft| {
            let limits = Rlimit { current: Some(soft), ..original };
            setrlimit(Resource::Nofile, limits).unwrap();
            limits
        };
        let limits = limit_to(1024);
        let hidden = HiddenFd::new(eventfd(7, EventfdFlags::empty()).unwrap()).unwrap();
        let shown = HiddenFd::shown(eventfd(0, EventfdFlags::empty()).unwrap()).unwrap();
        let first = hidden.as_raw_fd();
        assert!(first >= 1024 && follow_limit().is_empty());
        assert_eq!(getrlimit(Resource::Nofile), limits);

        limit_to(3000);
        let old = follow_limit();

        assert_eq!(old.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>(), [first]);
        assert!(hidden.as_raw_fd() >= 3000 && shown.as_raw_fd() < 1024);
        drop(old);
        assert!(!contains(first));
        assert_eq!(rustix::io::read(&hidden, &mut [0; 8]), Ok(8));
        setrlimit(Resource::Nofile, original).unwrap();
    }

    #[test]
    fn a_number_is_not_vacated_under_a_call_that_uses_it() {
        let _turn = ONE_AT_A_TIME.lock();
        let hidden = HiddenFd::new(eventfd(0, EventfdFlags::empty()).unwrap()).unwrap();

        let mover = hidden.with_number(|fd| {
            let number = fd.as_raw_fd();
            let mover = std::thread::spawn(move || vacate(number));
            wait_until(|| hidden.as_raw_fd() != number);
            std::thread::sleep(Duration::from_millis(10));
            assert!(!mover.is_finished());
            mover
        });

        mover.join().unwrap().unwrap();
    }

    #[test]
    fn a_librarys_record_of_a_protected_descriptor_follows_each_move() {
        let _turn = ONE_AT_A_TIME.lock();
        let mut record = eventfd(7, EventfdFlags::empty()).unwrap().into_raw_fd();
        let location = NonNull::from(&mut record);
        // SAFETY: `record` outlives its protection, and is reached only through `location`.
        let [first, second] = unsafe {
            protect(location).unwrap();
            let first = location.read();
            vacate(first).unwrap();
            [first, location.read()]
        };
        assert!(first > 200 && !contains(first) && contains(second));

        unprotect(location);

        assert!(!contains(second));
        let mut count = [0; 8];
        rustix::io::read(Transient(second), &mut count).unwrap();
        assert_eq!(u64::from_ne_bytes(count), 7);
    }
}
