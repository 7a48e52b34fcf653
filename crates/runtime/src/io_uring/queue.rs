//! Where a ring's submission queue lies in the program's memory.
//!
//! Shunt reads the program's own mapping. One of its own would keep a closed ring alive.

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::mm::MapFlags;
use shunt_sys::raw::program_fd;
use shunt_sys::{Mapping, io_uring, probe};

use super::entry::Entry;

const SETUP_IOPOLL: u32 = 1 << 0;
const SETUP_SQPOLL: u32 = 1 << 1;
const SETUP_ATTACH_WQ: u32 = 1 << 5;
const SETUP_R_DISABLED: u32 = 1 << 6;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_NO_MMAP: u32 = 1 << 14;
const SETUP_REGISTERED_FD_ONLY: u32 = 1 << 15;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
/// Later flags change how entries are laid out or consumed.
const KNOWN_SETUP_FLAGS: u32 = (1 << 19) - 1;
const SQ_NEED_WAKEUP: u32 = 1 << 0;
/// The offsets at which a program maps the ring's indices and its entries.
const OFF_SQ_RING: u64 = 0;
const OFF_SQES: u64 = 0x1000_0000;
/// A new polling thread goes to sleep as soon as it has run.
const POLLER_START_TIMEOUT: Duration = Duration::from_millis(200);

/// `struct io_uring_params`, as `io_uring_setup` has filled it in.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Parameters {
    entries: u32,
    _completions: u32,
    flags: u32,
    _settings: [u32; 7],
    /// These are offsets into the ring's memory.
    head: u32,
    tail: u32,
    _sizes: [u32; 2],
    status: u32,
    _dropped: u32,
    array: u32,
    _reserved: u32,
    /// This and the last field hold addresses only if the program has supplied the memory.
    entries_address: u64,
    _completion_offsets: [u32; 8],
    ring_address: u64,
}

const _: () = assert!(size_of::<Parameters>() == 120);

impl Parameters {
    /// Whether a kernel thread takes the submissions, without a system call while it is awake.
    pub(super) fn is_polled(&self) -> bool {
        self.flags & SETUP_SQPOLL != 0
    }

    /// Whether Shunt will see a call before the kernel takes the first submission from the new ring
    /// behind `fd`. A polling thread must be asleep for that, so this waits until it is.
    pub(super) fn announces_first_use(&self, fd: RawFd) -> bool {
        if !self.is_polled() {
            return true;
        } else if self.flags & (SETUP_ATTACH_WQ | SETUP_REGISTERED_FD_ONLY) != 0 {
            return false;
        }
        let len = self.status as usize + size_of::<u32>();
        Mapping::shared(program_fd(fd), OFF_SQ_RING, len, MapFlags::empty()).is_ok_and(|ring| {
            let status = ring.as_ptr() as usize + self.status as usize;
            let is_asleep = || read_index(status).is_some_and(|it| it & SQ_NEED_WAKEUP != 0);
            crate::sleep::until(POLLER_START_TIMEOUT, is_asleep)
        })
    }

    /// Finds the queue of the ring with `inode`, which the program has mapped by now.
    pub(super) fn locate(&self, inode: u64) -> Option<Queue> {
        let (ring, entries) = if self.flags & SETUP_NO_MMAP != 0 {
            (self.ring_address as usize, self.entries_address as usize)
        } else {
            let mappings = io_uring::mappings();
            let find = |offset| {
                // Before Linux 5.16 all rings have one inode, so only a sole match is certain.
                let mut found =
                    mappings.iter().filter(|it| (it.inode, it.offset) == (inode, offset));
                found.next().filter(|_| found.next().is_none()).map(|it| it.address)
            };
            (find(OFF_SQ_RING)?, find(OFF_SQES)?)
        };
        let [head, tail, array] = [self.head, self.tail, self.array].map(|it| ring + it as usize);
        Queue::new(self.flags, [head, tail, array, entries], self.entries)
    }
}

/// The start of liburing's `struct io_uring`, whose layout is part of that library's interface.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Liburing {
    head: usize,
    tail: usize,
    _mask: usize,
    len: usize,
    _status: [usize; 2],
    array: usize,
    entries: usize,
    /// The entries that the program has prepared, and liburing has yet to show the kernel.
    prepared: [u32; 2],
    _rest: [u64; 15],
    flags: u32,
    pub(super) fd: RawFd,
}

const _: () = assert!(std::mem::offset_of!(Liburing, flags) == 192);

impl Liburing {
    pub(super) fn is_polled(&self) -> bool {
        self.flags & SETUP_SQPOLL != 0
    }

    pub(super) fn queue(&self) -> Option<Queue> {
        let addresses = [self.head, self.tail, self.array, self.entries];
        Queue::new(self.flags, addresses, read_index(self.len)?)
    }

    /// The slots of the prepared entries.
    pub(super) fn prepared(&self, queue: &Queue) -> impl Iterator<Item = u32> {
        let [head, tail] = self.prepared;
        queue.span(head, tail).map(move |index| head.wrapping_add(index) & (queue.len - 1))
    }
}

/// A submission queue. Its addresses are tested at each use, since the program may have unmapped it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Queue {
    flags: u32,
    head: usize,
    tail: usize,
    array: usize,
    entries: usize,
    /// A power of two.
    len: u32,
}

impl Queue {
    fn new(flags: u32, [head, tail, array, entries]: [usize; 4], len: u32) -> Option<Self> {
        (flags & !KNOWN_SETUP_FLAGS == 0 && len.is_power_of_two()).then_some(Self {
            flags,
            head,
            tail,
            array,
            entries,
            len,
        })
    }

    /// Whether the ring takes an `epoll_ctl`, and a no-op in its place. A ring that starts disabled
    /// may have been restricted.
    pub(super) fn accepts_substitutes(&self) -> bool {
        self.flags & (SETUP_IOPOLL | SETUP_R_DISABLED) == 0
    }

    fn span(&self, head: u32, tail: u32) -> Range<u32> {
        0..tail.wrapping_sub(head).min(self.len)
    }

    /// The slots of the next `count` entries that the kernel will take.
    pub(super) fn submitted(&self, count: u32) -> Option<impl Iterator<Item = u32>> {
        let (head, tail) = (read_index(self.head)?, read_index(self.tail)?);
        let slot = move |index: u32| {
            let position = head.wrapping_add(index) & (self.len - 1);
            match self.flags & SETUP_NO_SQARRAY {
                0 => read_index(self.array + position as usize * size_of::<u32>()),
                _ => Some(position),
            }
        };
        // The kernel drops an entry whose slot is out of range.
        let slots = self.span(head, tail).take(count as usize).filter_map(slot);
        Some(slots.filter(|&slot| slot < self.len))
    }

    pub(super) fn entry(&self, slot: u32) -> *mut Entry {
        let width = if self.flags & SETUP_SQE128 != 0 { 2 } else { 1 };
        (self.entries as *mut Entry).wrapping_add(slot as usize * width)
    }
}

fn read_index(address: usize) -> Option<u32> {
    let index = address as *const u32;
    // SAFETY: it can be read, and is aligned as the kernel laid it out. The kernel may be writing it.
    probe::can_read(index, 1).then(|| unsafe { index.read_volatile() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn submitted(flags: u32, [head, tail]: [u32; 2], count: u32) -> Vec<u32> {
        let array = [3_u32, 2, 9, 0];
        let addresses = [&raw const head, &raw const tail, array.as_ptr(), std::ptr::null()];
        let queue = Queue::new(flags, addresses.map(|it| it as usize), 4).unwrap();
        queue.submitted(count).unwrap().collect()
    }

    #[test]
    fn submissions_are_read_as_the_kernel_takes_them() {
        assert_eq!(submitted(SETUP_NO_SQARRAY, [u32::MAX, 2], 9), [3, 0, 1]);
        assert_eq!(submitted(SETUP_NO_SQARRAY, [5, 8], 2), [1, 2]);
        assert_eq!(submitted(0, [4, 8], 4), [3, 2, 0]);
    }

    #[test]
    fn a_ring_of_an_unknown_kind_has_no_queue() {
        assert!(Queue::new(KNOWN_SETUP_FLAGS + 1, [0; 4], 4).is_none());
    }
}
