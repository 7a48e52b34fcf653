//! The program's io_urings. A ring matters only for the sockets that it is given.
//!
//! Submissions are read just before the kernel takes them:
//!
//! | A request that | What Shunt does first |
//! |---|---|
//! | Is an `epoll_ctl` on a tracked file | Makes the change, and puts a request with the same result in its place |
//! | Uses or registers a tracked file in any other way | Leaves that file to the kernel for good |
//! | Cannot be read in time | Leaves the whole process to the kernel |

mod entry;
mod queue;

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};

use rustix::event::{EventfdFlags, epoll, eventfd};
use shunt_sockets::{Look, UnseenRing};
use shunt_stats::Reason;
use shunt_sys::raw::{self, program_fd};
use shunt_sys::{Errno, HiddenFd, Result, probe};

use self::entry::{Entry, EpollChange};
use self::queue::Queue;
pub use self::queue::{Liburing, Parameters};
use crate::alternate_stack::on_alternate_stack;
use crate::cancellation::uncancellable;
use crate::process::Process;
use crate::thread::Thread;

const ENTER_SQ_WAKEUP: u32 = 1 << 1;
const ENTER_REGISTERED_RING: u32 = 1 << 4;
const REGISTER_RESIZE_RINGS: u32 = 33;
const REGISTER_USE_REGISTERED_RING: u32 = 1 << 31;

const UNREADABLE: &str = "the program has an io_uring that Shunt cannot read";

/// The rings that Shunt has seen made.
pub(crate) struct Table {
    /// By the descriptor that each was made with. A closed one stays until its number is reused.
    rings: BTreeMap<RawFd, Ring>,
    decoy: Option<Decoy>,
}

#[derive(Clone, Copy)]
struct Ring {
    inode: u64,
    memory: Memory,
}

#[derive(Clone, Copy)]
enum Memory {
    /// The program maps it after the ring is made.
    Described(Parameters),
    Located(Queue),
    /// A kernel thread may take its entries at any time, or its layout is unknown.
    Unreadable,
}

/// An epoll set with one member, on which the kernel can give the errors that Shunt has found.
struct Decoy {
    set: HiddenFd,
    member: HiddenFd,
}

impl Table {
    pub(crate) const fn new() -> Self {
        Self { rings: BTreeMap::new(), decoy: None }
    }

    /// The decoy is the parent's to close.
    pub(crate) fn reset_after_fork(&mut self) {
        std::mem::forget(self.decoy.take());
    }

    /// The ring behind `fd`, which may be a copy of the descriptor that it was made with.
    fn find(&mut self, fd: RawFd, inode: u64) -> Option<&mut Ring> {
        if self.rings.get(&fd).is_some_and(|ring| ring.inode == inode) {
            return self.rings.get_mut(&fd);
        }
        self.rings.values_mut().find(|ring| ring.inode == inode)
    }

    /// An `epoll_ctl` like `entry` that fails with `error`, whatever else the ring runs first.
    fn failing(&mut self, entry: &Entry, change: EpollChange, error: Errno) -> Option<Entry> {
        self.decoy = self.decoy.take().or_else(|| Decoy::open().ok());
        let Decoy { set, member } = self.decoy.as_ref()?;
        match error {
            Errno::EXIST => {
                // The kernel keys a member by its number too, and a hidden descriptor's can change.
                let (data, events) = (epoll::EventData::new_u64(0), epoll::EventFlags::empty());
                matches!(epoll::add(set, member, data, events), Ok(()) | Err(Errno::EXIST))
                    .then(|| entry.redirected(set.as_raw_fd(), member.as_raw_fd()))
            }
            Errno::NOENT => Some(entry.redirected(change.set, member.as_raw_fd())),
            _ => None,
        }
    }
}

impl Decoy {
    fn open() -> Result<Self> {
        let set = HiddenFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)?;
        Ok(Self { set, member: HiddenFd::new(eventfd(0, EventfdFlags::CLOEXEC)?)? })
    }
}

/// A thread's calls on io_urings.
#[derive(Clone, Copy)]
pub struct IoUrings<'a> {
    process: &'static Process,
    thread: &'a Thread,
}

impl<'a> IoUrings<'a> {
    /// `None` if Shunt has left the process.
    pub fn of(process: &'static Process, thread: &'a Thread) -> Option<Self> {
        (!process.is_retired()).then_some(Self { process, thread })
    }

    /// `io_uring_setup` has returned `fd`.
    pub fn created(self, fd: RawFd, parameters: Parameters) {
        if !parameters.announces_first_use(fd) {
            return self.give_up();
        }
        let is_polled = parameters.is_polled();
        self.add(fd, if is_polled { Memory::Unreadable } else { Memory::Described(parameters) });
    }

    /// liburing has made `ring`. Its own calls show each entry before even a polling thread sees it.
    pub fn created_by_liburing(self, ring: &Liburing) {
        self.process.forget_if_stale(ring.fd);
        let queue = ring.queue().filter(|_| !ring.is_polled());
        self.add(ring.fd, queue.map_or(Memory::Unreadable, Memory::Located));
    }

    fn add(self, fd: RawFd, memory: Memory) {
        if let Some(inode) = inode_of(fd) {
            self.process.io_urings().rings.insert(fd, Ring { inode, memory });
            self.process.host().note_io_uring(fd, inode);
        }
    }

    /// The program is about to call `io_uring_enter`.
    pub fn entering(self, fd: RawFd, count: u32, flags: u32) {
        if count == 0 && flags & ENTER_SQ_WAKEUP == 0 {
            return;
        } else if flags & ENTER_REGISTERED_RING != 0 {
            return self.give_up();
        }
        // A call on a closed descriptor submits nothing.
        let Some(inode) = inode_of(fd) else { return };
        let queue = self.locate(fd, inode);
        match queue.as_ref().and_then(|queue| Some((queue, queue.submitted(count)?))) {
            Some((queue, slots)) => self.read(queue, slots),
            None => self.give_up(),
        }
    }

    fn locate(self, fd: RawFd, inode: u64) -> Option<Queue> {
        let memory = self.process.io_urings().find(fd, inode)?.memory;
        let queue = match memory {
            Memory::Located(queue) => return Some(queue),
            Memory::Described(parameters) => {
                // Reading `/proc` takes a descriptor, which no `dup2` may replace meanwhile.
                let _process = self.process.extension();
                parameters.locate(inode)
            }
            Memory::Unreadable => return None,
        };
        self.process.io_urings().find(fd, inode)?.memory =
            queue.map_or(Memory::Unreadable, Memory::Located);
        queue
    }

    /// liburing is about to submit what the program has prepared in `ring`.
    pub fn submitting(self, ring: &Liburing) {
        match ring.queue() {
            Some(queue) => self.read(&queue, ring.prepared(&queue)),
            None => self.give_up(),
        }
    }

    /// The program is about to call `io_uring_register`.
    pub fn registering(self, fd: RawFd, opcode: u32, argument: usize, count: u32) {
        let opcode = opcode & !REGISTER_USE_REGISTERED_RING;
        entry::registered_files(opcode, argument, count).for_each(|fd| self.give(fd));
        let mut table = self.process.io_urings();
        let Some(ring) = inode_of(fd).and_then(|inode| table.find(fd, inode)) else { return };
        if opcode == REGISTER_RESIZE_RINGS {
            ring.memory = Memory::Unreadable;
        }
    }

    /// liburing is about to register `count` descriptors.
    pub fn registering_files(self, list: *const RawFd, count: u32) {
        entry::files_at(list as u64, count).for_each(|fd| self.give(fd));
    }

    fn read(self, queue: &Queue, slots: impl Iterator<Item = u32>) {
        let mut is_waiting = false;
        for place in slots.map(|slot| queue.entry(slot)) {
            // SAFETY: any bytes are an entry.
            let Some(entry) = (unsafe { probe::read(place) }) else { return self.give_up() };
            let is_immediate = !is_waiting && queue.accepts_substitutes();
            match is_immediate.then(|| self.serve(&entry)).flatten() {
                // SAFETY: the program has just written the entry, and has given it to the kernel.
                Some(substitute) => unsafe { place.write(substitute) },
                None => entry.each_file(|fd| self.give(fd)),
            }
            entry.closed_file().inspect(|&fd| self.process.closing(fd));
            if entry.makes_socket() {
                self.process.end_if_strict("the program makes its sockets with io_uring");
            }
            is_waiting = entry.is_linked_to_next();
        }
    }

    /// Makes the `epoll_ctl` that `entry` may be, and returns what the kernel should run instead.
    fn serve(self, entry: &Entry) -> Option<Entry> {
        let change = entry.immediate_epoll_change()?;
        let EpollChange { set, operation, fd, event } = change;
        self.process.descriptors().is_tracked(fd).then_some(())?;
        let arguments = [set as usize, operation as usize, fd as usize, event as usize];
        // SAFETY: the kernel only reads the event.
        let kernel = || unsafe { raw::syscall(libc::SYS_epoll_ctl, arguments) };
        // SAFETY: any bytes are an event. A removal ignores it.
        let event = (operation != libc::EPOLL_CTL_DEL).then(|| unsafe { probe::read(event) });
        match self.process.change_set(self.thread, set, operation, fd, event.flatten(), kernel) {
            Ok(_) => Some(entry.succeeding()),
            Err(error) => self.process.io_urings().failing(entry, change, error),
        }
    }

    /// A ring gets `fd`, and can use it at any time from now on.
    fn give(self, fd: RawFd) {
        if !self.process.descriptors().is_tracked(fd) {
            return;
        }
        let socket = self.process.stacks().find(fd);
        let was_wanted = socket.is_some_and(|mut it| it.handle().may_leave_kernel());
        self.process.export(fd, Reason::AsyncIo);
        if was_wanted {
            self.process.end_if_strict("the program gives its sockets to io_uring");
        }
    }

    /// A socket is about to be adopted. None may be while there is a ring that was made without libc.
    pub(crate) fn look_for_unseen(self, is_urgent: bool) {
        let mappings = || {
            // Reading `/proc` takes a descriptor, which no `dup2` may replace meanwhile.
            let _process = self.process.extension();
            on_alternate_stack(shunt_sys::io_uring::mappings)
        };
        let look = if is_urgent { Look::Urgent } else { Look::Adopting };
        let Some(ring) = self.process.host().find_unseen_io_uring(look, mappings) else { return };
        let react = || match ring {
            UnseenRing::New => hand_back_all(self.process),
            UnseenRing::Lasting => self.process.end_if_strict(UNREADABLE),
        };
        uncancellable(|| on_alternate_stack(react));
    }

    fn give_up(self) {
        if !self.process.host().has_stopped() {
            self.process.stop_accelerating(Reason::AsyncIo);
            self.process.end_if_strict(UNREADABLE);
        }
    }
}

/// The service thread's look for a ring that was made without libc, among mappings of `size` bytes.
pub(crate) fn watch_for_unseen(process: &'static Process, size: u64) {
    let (look, mappings) = (Look::Routine(size), shunt_sys::io_uring::mappings);
    if process.host().find_unseen_io_uring(look, mappings) == Some(UnseenRing::New) {
        hand_back_all(process);
    }
}

fn hand_back_all(process: &'static Process) {
    process.stacks().each_socket(|mut socket| socket.hand_back(Reason::AsyncIo));
    process.stacks().await_peers();
}

fn inode_of(fd: RawFd) -> Option<u64> {
    rustix::fs::fstat(program_fd(fd)).ok().map(|status| status.st_ino)
}
