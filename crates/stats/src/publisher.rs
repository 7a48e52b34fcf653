//! The program's side: the shared memory and the slots in it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use rustix::fs::{FallocateFlags, Mode, OFlags, Uid};
use rustix::mm::MapFlags;
use shunt_sys::{HiddenFd, Lock, Mapping, Result};

use crate::capture::Capture;
use crate::cell::Counter;
use crate::layout::{CHUNK, Header, MAGIC, MAPPED_LEN, Table, VERSION};
use crate::record::{Group, Multiplexer, Process, Record, Ring, Socket};
use crate::{Reason, directory};

/// One process's counters. Clones share them; the file goes when the last clone and slot do.
///
/// A forked child has neither the memory nor the file: it forgets these values and makes its own.
#[derive(Clone, Debug)]
pub struct Publisher {
    shared: Arc<Shared>,
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) memory: Mapping,
    file: Option<HiddenFd>,
    /// Unless the file has no name.
    path: Option<PathBuf>,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    tables: [Allocator; 3],
    serial: u64,
    closed_log: Option<HiddenFd>,
    /// What the status says when it has nothing graver to.
    complaint: String,
}

#[derive(Debug, Default)]
struct Allocator {
    highest: usize,
    /// The lowest is given out first, so that the table's end can empty.
    free: BTreeSet<usize>,
    /// How many bytes of the table have memory behind them.
    backed: usize,
}

impl Publisher {
    /// Publishes in a new file in `directory`, or else in one without a name, which readers find
    /// through `/proc`. Without a directory the counters work all the same, but nobody can read them.
    /// Fails only for want of address space.
    pub fn create(directory: Option<&Path>) -> Result<Self> {
        let pid = rustix::process::getpid().as_raw_pid().unsigned_abs();
        let published = directory.and_then(|directory| {
            let named = directory::create(directory, pid)
                .and_then(|(file, path)| Shared::in_file(file, Some(path)));
            let nameless = |error| -> Result<Shared> {
                let complaint = format!("cannot keep counters in {}: {error}", directory.display());
                tracing::warn!("{complaint}");
                let shared = Shared::in_file(directory::create_nameless(pid)?, None)?;
                shared.complain(&mut shared.state.lock(), complaint);
                Ok(shared)
            };
            named.or_else(nameless).ok()
        });
        let shared = match published {
            Some(shared) => shared,
            None => Shared::new(Mapping::anonymous(MAPPED_LEN, MapFlags::NORESERVE)?, None, None),
        };
        let header = shared.header();
        header.pid.set(pid.into());
        header.version.set(VERSION);
        header.process.program.set(&program_name());
        fence(Release);
        header.magic.set(MAGIC);
        Ok(Self { shared: Arc::new(shared) })
    }

    /// The file, if there is one.
    pub fn path(&self) -> Option<&Path> {
        self.shared.path.as_deref()
    }

    /// Sets the line that says why no device is in use.
    pub fn set_status(&self, status: &str) {
        let state = self.shared.state.lock();
        self.process().status.set(if status.is_empty() { &state.complaint } else { status });
    }

    /// Removes the file, before exit or exec. Counting goes on, unseen.
    pub fn remove(&self) {
        self.shared.remove();
    }

    /// Makes `uid` the file's owner. A process calls this just before it gives up root for good,
    /// so that it can still remove the file.
    pub fn give_to(&self, uid: u32) {
        if let Some(file) = self.shared.file.as_ref().filter(|_| uid != u32::MAX) {
            let _ = rustix::fs::fchown(file, Some(Uid::from_raw(uid)), None);
        }
    }

    /// From now on, appends a line of counters to `path` for each socket whose slot is dropped.
    pub fn log_closed_sockets(&self, path: &Path) -> Result<()> {
        let flags = directory::WARY | OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND;
        let file = HiddenFd::new(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?)?;
        self.shared.state.lock().closed_log = Some(file);
        Ok(())
    }

    /// The process's own record.
    #[inline]
    pub fn process(&self) -> &Process {
        &self.shared.header().process
    }

    /// The record of `select`, or else of `poll`.
    #[inline]
    pub fn poll_or_select(&self, select: bool) -> &Multiplexer {
        &self.shared.header().multiplexers[usize::from(select)]
    }

    /// The record of the process's `index`th epoll set, if there is room for it.
    #[inline]
    pub fn epoll_set(&self, index: usize) -> Option<&Multiplexer> {
        self.shared.header().multiplexers[2..].get(index)
    }

    /// A socket's record, on the kernel as [`Reason::NotConnected`]. Its totals outlive it.
    pub fn socket(&self) -> Slot<Socket> {
        let slot = self.allocate::<Socket>(Shared::release_socket);
        slot.reason.set(Reason::NotConnected);
        self.publish(slot)
    }

    /// A ring's record.
    pub fn ring(&self) -> Slot<Ring> {
        self.publish(self.allocate(|shared, index| shared.release::<Ring>(index, |_, _| ())))
    }

    /// A multicast membership's record.
    pub fn group(&self) -> Slot<Group> {
        self.publish(self.allocate(|shared, index| shared.release::<Group>(index, |_, _| ())))
    }

    /// The record in one of its slots. It outlasts the slot, and then counts for the next user.
    pub fn record_in<T>(&self, slot: &Slot<T>) -> Option<&T> {
        // SAFETY: the record lies in this publisher's mapping, and is valid for any bits.
        Arc::ptr_eq(&self.shared, &slot.shared).then_some(unsafe { slot.record.as_ref() })
    }

    /// A handle that records packets for `shunt dump`.
    pub fn capture(&self) -> Capture {
        Capture::new(Arc::clone(&self.shared))
    }

    fn allocate<T: Table>(&self, release: fn(&Shared, usize)) -> Slot<T> {
        let index = self.shared.claim::<T>().unwrap_or(0);
        let record = NonNull::from(self.shared.record::<T>(index));
        Slot { record, index, release, shared: Arc::clone(&self.shared) }
    }

    fn publish<T: Table>(&self, slot: Slot<T>) -> Slot<T> {
        let mut state = self.shared.state.lock();
        state.serial += 1;
        fence(Release);
        slot.serial().set(state.serial);
        slot
    }
}

impl Shared {
    fn new(memory: Mapping, file: Option<HiddenFd>, path: Option<PathBuf>) -> Self {
        Self { memory, file, path, state: Lock::default() }
    }

    fn in_file(file: HiddenFd, path: Option<PathBuf>) -> Result<Self> {
        let memory = Mapping::shared(&file, 0, MAPPED_LEN, MapFlags::empty())
            .inspect_err(|_| _ = path.as_ref().map(rustix::fs::unlink))?;
        let shared = Self::new(memory, Some(file), path);
        shared.back(0, size_of::<Header>())?;
        shared.back(Ring::OFFSET, Ring::STRIDE)?;
        shared.back(Group::OFFSET, Group::STRIDE)?;
        shared.back(Socket::OFFSET, Socket::STRIDE)?;
        Ok(shared)
    }

    fn complain(&self, state: &mut State, complaint: String) {
        let status = &self.header().process.status;
        if status.get().is_empty() {
            status.set(&complaint);
        }
        state.complaint = complaint;
    }

    /// Reserves memory for a range: touching a hole in a full file system would raise SIGBUS.
    fn back(&self, offset: usize, len: usize) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(file, FallocateFlags::empty(), offset as u64, len as u64)
        })
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, whose cells are atomic and valid for any bits.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    fn record<T: Table>(&self, index: usize) -> &T {
        let offset = T::OFFSET + index.min(T::SLOTS - 1) * T::STRIDE;
        // SAFETY: the slot is aligned and inside the mapping; its cells are as the header's.
        unsafe { &*self.memory.as_ptr().add(offset).cast() }
    }

    fn claim<T: Table>(&self) -> Option<usize> {
        let mut state = self.state.lock();
        let table = &mut state.tables[T::INDEX];
        if let Some(index) = table.free.pop_first() {
            return Some(index);
        }
        let used = &self.header().used[T::INDEX];
        used.raise(1);
        let index = Some(table.highest + 1).filter(|index| *index < T::SLOTS)?;
        if (index + 1) * T::STRIDE > table.backed {
            if let Err(error) = self.back(T::OFFSET + table.backed, CHUNK) {
                let file = self.path.as_deref().unwrap_or("their file".as_ref()).display();
                let complaint =
                    format!("some counters are not listed, since {file} cannot grow: {error}");
                self.complain(&mut state, complaint);
                return None;
            }
            table.backed += CHUNK;
        }
        table.highest = index;
        used.set(index as u64 + 1);
        Some(index)
    }

    fn release<T: Table>(&self, index: usize, farewell: impl FnOnce(&T, &State)) {
        let record = self.record::<T>(index);
        let mut state = self.state.lock();
        let folds = &self.header().folds;
        folds.add(1);
        fence(Release);
        farewell(record, &state);
        record.serial().set(0);
        // SAFETY: a record is whole, aligned words of atomic cells, and its slot has no writer now.
        let words = unsafe {
            std::slice::from_raw_parts(
                std::ptr::from_ref(record).cast::<Counter>(),
                size_of::<T>() / 8,
            )
        };
        words.iter().for_each(|word| word.set(0));
        fence(Release);
        folds.add(1);
        let table = &mut state.tables[T::INDEX];
        table.free.insert(index);
        self.shorten::<T>(table);
    }

    /// Gives back the memory behind a table's free end, but for a chunk to grow into.
    fn shorten<T: Table>(&self, table: &mut Allocator) {
        while table.free.remove(&table.highest) {
            table.highest -= 1;
        }
        self.header().used[T::INDEX].set(table.highest as u64 + 1);
        let kept = ((table.highest + 1) * T::STRIDE).next_multiple_of(CHUNK) + CHUNK;
        if let Some(file) = self.file.as_ref().filter(|_| kept < table.backed) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let (start, len) = (T::OFFSET + kept, table.backed - kept);
            if rustix::fs::fallocate(file, punch, start as u64, len as u64).is_ok() {
                table.backed = kept;
            }
        }
    }

    fn release_socket(&self, index: usize) {
        self.release(index, |socket: &Socket, state| {
            self.header().closed.add_totals(socket);
            if let Some(log) = &state.closed_log {
                let _ = rustix::io::write(log, format!("{}\n", socket.summary()).as_bytes());
            }
        });
    }

    fn remove(&self) {
        if let Some(path) = &self.path {
            let _ = rustix::fs::unlink(path);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.remove();
    }
}

impl Socket {
    /// Everything about the socket, as `name=value` pairs on one line.
    pub fn summary(&self) -> String {
        let mut line = format!("fd={} protocol={}", self.fd.get(), self.protocol_name());
        for (name, address) in [("local", &self.local), ("remote", &self.remote)] {
            if let Some(address) = address.get() {
                let _ = write!(line, " {name}={address}");
            }
        }
        for (name, reason) in [("reason", &self.reason), ("last_hand_back", &self.last_hand_back)] {
            if let Some(reason) = reason.get() {
                let _ = write!(line, " {name}={}", reason.name());
            }
        }
        for field in Self::FIELDS {
            let _ = write!(line, " {}={}", field.name, (field.of)(self).get());
        }
        line
    }
}

/// The kernel's name for the process, which for a script is the script's.
fn program_name() -> String {
    shunt_sys::file::read_text("/proc/self/comm").unwrap_or_default()
}

/// A record that is published until this handle drops.
#[derive(Debug)]
pub struct Slot<T> {
    record: NonNull<T>,
    index: usize,
    release: fn(&Shared, usize),
    shared: Arc<Shared>,
}

// SAFETY: a slot only lends `&T`, in memory that `shared` keeps mapped for any thread.
unsafe impl<T: Sync> Send for Slot<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Slot<T> {}

impl<T> Deref for Slot<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the pointer came from a reference into the mapping that `shared` keeps alive.
        unsafe { self.record.as_ref() }
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if self.index != 0 {
            (self.release)(&self.shared, self.index);
        }
    }
}
