//! The table from descriptor numbers to the sockets and epoll sets that Shunt tracks.

mod wipe;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use shunt_sockets::{Allowance, AllowedCall, EpollSet, STACK_LIMIT, SocketId};
use shunt_sys::StaticRef;

pub(crate) use self::wipe::KeptOnFork;

/// The kernel's default ceiling on descriptor numbers (`fs.nr_open`).
pub(crate) const DESCRIPTOR_LIMIT: usize = 1 << 20;
const SET_LIMIT: usize = 1 << 14;
/// Calls on higher descriptors always take their stack's lock.
const ALLOWANCE_LIMIT: usize = 1 << 14;

/// An entry is 0, [`LOAN`], or one of these two bits above an index and, for a socket, its stack.
const SOCKET: u32 = 1 << 31;
const SET: u32 = 1 << 30;
/// Beside [`SOCKET`], this bit says that the descriptor's allowance may have calls left.
const ALLOWED: u32 = SET;
/// The descriptor was inherited, and may be a connection that is still frozen.
const LOAN: u32 = 1;
const STACK_SHIFT: u32 = 24;
const STACK_MASK: u8 = STACK_LIMIT as u8 - 1;
const INDEX_MASK: u32 = (1 << STACK_SHIFT) - 1;

/// Where a socket lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) stack: u8,
    pub(crate) id: SocketId,
}

/// What a descriptor was at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry(u32);

impl Entry {
    #[inline(always)]
    pub(crate) fn socket(self) -> Option<Place> {
        let place = Place {
            stack: (self.0 >> STACK_SHIFT) as u8 & STACK_MASK,
            id: SocketId(self.0 & INDEX_MASK),
        };
        (self.0 & SOCKET != 0).then_some(place)
    }

    /// As [`socket`](Self::socket), unless a call should try the allowance first.
    #[inline(always)]
    pub(crate) fn socket_to_lock(self) -> Option<Place> {
        // One signed comparison tests both bits.
        if (self.0 as i32) < (SOCKET | ALLOWED) as i32 { self.socket() } else { None }
    }

    #[inline(always)]
    fn is_allowed(self) -> bool {
        self.0 >= SOCKET | ALLOWED
    }
}

/// What each descriptor is. It is all zeros at first, so only the pages in use take memory.
#[derive(Debug)]
#[repr(C, align(4096))]
pub struct Descriptors {
    /// No descriptor from this number up has ever been tracked.
    end: AtomicUsize,
    /// Set with the first entry, and so false again once the kernel has wiped the table.
    is_intact: AtomicBool,
    /// After those two, so that a call on a low descriptor finds all three in one page.
    entries: [AtomicU32; DESCRIPTOR_LIMIT],
    allowances: [Allowance; ALLOWANCE_LIMIT],
    /// Every set that has been made, open or not, with no gaps.
    sets: [StaticRef<EpollSet>; SET_LIMIT],
}

impl Descriptors {
    /// An empty table, too large for anything but a static.
    #[expect(clippy::new_without_default, reason = "it must never be built on a stack")]
    pub const fn new() -> Self {
        Self {
            entries: [const { AtomicU32::new(0) }; DESCRIPTOR_LIMIT],
            end: AtomicUsize::new(0),
            is_intact: AtomicBool::new(false),
            allowances: [const { Allowance::new() }; ALLOWANCE_LIMIT],
            sets: [const { StaticRef::new() }; SET_LIMIT],
        }
    }

    /// Whether calls on `fd` concern Shunt.
    #[inline(always)]
    pub fn is_tracked(&self, fd: RawFd) -> bool {
        self.entry(fd) != Entry(0)
    }

    /// Whether `fd` is a TCP or UDP socket that Shunt follows.
    #[inline(always)]
    pub fn is_socket(&self, fd: RawFd) -> bool {
        self.socket(fd).is_some()
    }

    /// Whether nothing has ever been tracked.
    #[inline(always)]
    pub fn is_unused(&self) -> bool {
        self.end.load(Relaxed) == 0
    }

    #[inline(always)]
    pub(crate) fn socket(&self, fd: RawFd) -> Option<Place> {
        self.entry(fd).socket()
    }

    /// The epoll set that `fd` is.
    #[inline(always)]
    pub fn set(&self, fd: RawFd) -> Option<&'static EpollSet> {
        let Entry(entry) = self.entry(fd);
        // A socket's entry is negative.
        if (entry as i32) < SET as i32 { None } else { self.sets[entry as usize % SET_LIMIT].get() }
    }

    /// Whether `fd` is a set of which no process that shares it has adopted a member. This is
    /// false until the first wait, because Shunt must learn that the program waits through libc.
    #[inline(always)]
    pub fn set_is_all_on_kernel(&self, fd: RawFd) -> bool {
        self.set(fd)
            .is_some_and(|set| set.stacks() == 0 && !set.is_unclaimed() && set.is_waited_on())
    }

    pub(crate) fn has_room_for(&self, fd: RawFd) -> bool {
        (fd as usize) < DESCRIPTOR_LIMIT
    }

    pub(crate) fn put_socket(&self, fd: RawFd, place: Place) {
        self.put(fd, SOCKET | u32::from(place.stack) << STACK_SHIFT | place.id.0);
    }

    /// Has the next calls on `fd` try its allowance, if `renew` renews that. The caller holds the
    /// lock of its socket's stack.
    #[inline]
    pub(crate) fn allow(&'static self, fd: RawFd, renew: impl FnOnce(&'static Allowance) -> bool) {
        if self.allowances.get(fd as usize).is_some_and(renew) {
            self.entries[fd as usize].fetch_or(ALLOWED, Release);
        }
    }

    /// Begins a call that goes to the kernel without a lock, if `fd` has one left and the call
    /// `is_allowable`. Otherwise calls take the lock again, until the allowance is renewed.
    #[inline(always)]
    pub fn begin_allowed_call(
        &self,
        fd: RawFd,
        is_allowable: impl FnOnce() -> bool,
    ) -> Option<AllowedCall<'_>> {
        let Entry(entry) = Some(self.entry(fd)).filter(|entry| entry.is_allowed())?;
        let call = self.allowances.get(fd as usize).filter(|_| is_allowable());
        call.and_then(Allowance::begin).or_else(|| {
            let plain = entry & !ALLOWED;
            let _ = self.entries[fd as usize].compare_exchange(entry, plain, Release, Relaxed);
            None
        })
    }

    /// Whether `fd` was inherited, and may be a connection that its owner has yet to hand back.
    #[inline(always)]
    pub fn is_loan(&self, fd: RawFd) -> bool {
        self.entry(fd) == Entry(LOAN)
    }

    pub(crate) fn put_loan(&self, fd: RawFd) {
        self.put(fd, LOAN);
    }

    /// Leaves any other entry alone, since another thread may have given the number a new use.
    pub(crate) fn clear_loan(&self, fd: RawFd) {
        let entry = self.entries.get(fd as usize);
        entry.inspect(|entry| _ = entry.compare_exchange(LOAN, 0, Release, Relaxed));
    }

    pub(crate) fn put_set(&self, fd: RawFd, set: &EpollSet) {
        set.add_descriptor(fd);
        self.put(fd, SET | set.index() as u32);
    }

    pub(crate) fn sets(&self) -> impl Iterator<Item = &'static EpollSet> {
        self.sets.iter().map_while(StaticRef::get)
    }

    /// Makes another set, if there is room. The caller holds the lock of the table of sets.
    pub(crate) fn add_set(&self) -> Option<&'static EpollSet> {
        let index = self.sets().count();
        Some(self.sets.get(index)?.install(EpollSet::new(index)))
    }

    pub(crate) fn clear(&self, fd: RawFd) {
        self.put(fd, 0);
    }

    /// No descriptor from this number up has ever been tracked.
    pub(crate) fn end(&self) -> RawFd {
        self.end.load(Acquire) as RawFd
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = RawFd> {
        self.tracked(0, u32::MAX)
    }

    /// The tracked descriptors from `first` to `last`.
    pub(crate) fn tracked(&self, first: u32, last: u32) -> impl Iterator<Item = RawFd> {
        let end = self.end.load(Acquire).min(last as usize + 1);
        (first as usize..end).map(|fd| fd as RawFd).filter(|&fd| self.is_tracked(fd))
    }

    #[inline(always)]
    pub(crate) fn entry(&self, fd: RawFd) -> Entry {
        Entry(self.entries.get(fd as u32 as usize).map_or(0, |entry| entry.load(Acquire)))
    }

    fn put(&self, fd: RawFd, value: u32) {
        if let Some(entry) = self.entries.get(fd as usize) {
            self.wipe_on_fork();
            self.end.fetch_max(fd as usize + 1, Release);
            entry.store(value, Release);
        }
    }
}
