//! The publisher's memory: the file behind it, and the slots that records take in its tables.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;

use rustix::fs::FallocateFlags;
use rustix::mm::MapFlags;
use shunt_sys::{HiddenFd, Lock, Mapping, Result};

use crate::cell::Counter;
use crate::directory;
use crate::layout::{CHUNK, FIRST_PIECE, Header, MAPPED_LEN, OVERFLOW_SLOT, Table};
use crate::reason::Reason;
use crate::record::{Group, Record, Ring, Socket};

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) memory: Mapping,
    pub(crate) file: Option<HiddenFd>,
    /// `None` for a memfd or private memory.
    pub(crate) path: Option<PathBuf>,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    tables: [Allocator; 3],
    serial: u64,
    closed_log: Option<HiddenFd>,
    /// A problem with the file. The status line shows it unless there is a problem with a device.
    file_problem: String,
}

#[derive(Debug, Default)]
struct Allocator {
    highest: usize,
    /// Free slots. The lowest is reused first, so that the table can shrink from its end.
    free: BTreeSet<usize>,
    /// How many bytes of the table have memory behind them.
    reserved: usize,
}

impl Shared {
    fn new(memory: Mapping, file: Option<HiddenFd>, path: Option<PathBuf>) -> Self {
        Self { memory, file, path, state: Lock::default() }
    }

    /// Maps a new file in `directory`, or a memfd if that fails.
    pub(crate) fn readable(directory: &Path, pid: u32) -> Result<Self> {
        let named = directory::create(directory, pid);
        named.and_then(|(file, path)| Self::in_file(file, Some(path))).or_else(|error| {
            let problem = format!("cannot keep counters in {}: {error}", directory.display());
            tracing::warn!("{problem}");
            let shared = Self::in_file(directory::create_nameless(pid)?, None)?;
            shared.report_file_problem(&mut shared.state.lock(), problem);
            Ok(shared)
        })
    }

    /// Maps private memory, which no other process can read.
    pub(crate) fn private() -> Result<Self> {
        Ok(Self::new(Mapping::anonymous(MAPPED_LEN, MapFlags::NORESERVE)?, None, None))
    }

    fn in_file(file: HiddenFd, path: Option<PathBuf>) -> Result<Self> {
        let memory = Mapping::shared(&file, 0, MAPPED_LEN, MapFlags::empty())
            .inspect_err(|_| _ = path.as_ref().map(rustix::fs::unlink))?;
        let shared = Self::new(memory, Some(file), path);
        shared.reserve(0, size_of::<Header>())?;
        shared.reserve(Ring::OFFSET, Ring::STRIDE)?;
        shared.reserve(Group::OFFSET, Group::STRIDE)?;
        shared.reserve(Socket::OFFSET, Socket::STRIDE)?;
        Ok(shared)
    }

    pub(crate) fn set_status(&self, status: &str) {
        let state = self.state.lock();
        self.header().process.status.set(if status.is_empty() {
            &state.file_problem
        } else {
            status
        });
    }

    pub(crate) fn log_closed_sockets(&self, file: HiddenFd) {
        self.state.lock().closed_log = Some(file);
    }

    /// Allocates a slot whose counts are discarded when it is dropped.
    pub(crate) fn slot<T: Table>(self: &Arc<Self>) -> Slot<T> {
        self.publish(self.allocate(|shared, index| shared.release::<T>(index, |_, _| ())))
    }

    /// Allocates a socket's slot. Dropping it adds its totals to the header's `closed` record.
    pub(crate) fn socket_slot(self: &Arc<Self>) -> Slot<Socket> {
        let slot = self.allocate::<Socket>(Self::release_socket);
        slot.reason.set(Reason::NotConnected);
        self.publish(slot)
    }

    pub(crate) fn record_in<T>(&self, slot: &Slot<T>) -> Option<&T> {
        // SAFETY: the slot keeps its record mapped here, and `self` does if it is returned.
        std::ptr::eq(self, &*slot.shared).then_some(unsafe { slot.record.as_ref() })
    }

    fn allocate<T: Table>(self: &Arc<Self>, release: fn(&Self, usize)) -> Slot<T> {
        let index = self.claim::<T>().unwrap_or(OVERFLOW_SLOT);
        let record = NonNull::from(self.record::<T>(index));
        Slot { record, index, release, shared: Arc::clone(self) }
    }

    /// Readers list a record once it has a serial number.
    fn publish<T: Table>(&self, slot: Slot<T>) -> Slot<T> {
        let mut state = self.state.lock();
        state.serial += 1;
        fence(Release);
        slot.serial().set(state.serial);
        slot
    }

    fn report_file_problem(&self, state: &mut State, file_problem: String) {
        let status = &self.header().process.status;
        if status.get().is_empty() {
            status.set(&file_problem);
        }
        state.file_problem = file_problem;
    }

    /// Reserves memory for a range: touching a hole in a full file system would raise SIGBUS.
    fn reserve(&self, offset: usize, len: usize) -> Result<()> {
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
        if (index + 1) * T::STRIDE > table.reserved {
            // Most processes have one ring and few sockets, so a table doubles up to a chunk.
            let growth = table.reserved.clamp(FIRST_PIECE, CHUNK);
            if let Err(error) = self.reserve(T::OFFSET + table.reserved, growth) {
                let file = self.path.as_deref().unwrap_or("their file".as_ref()).display();
                let file_problem =
                    format!("some counters are not listed, since {file} cannot grow: {error}");
                self.report_file_problem(&mut state, file_problem);
                return None;
            }
            table.reserved += growth;
        }
        table.highest = index;
        used.set(index as u64 + 1);
        Some(index)
    }

    fn release<T: Table>(&self, index: usize, keep_totals: impl FnOnce(&T, &State)) {
        let record = self.record::<T>(index);
        let mut state = self.state.lock();
        let sequence = &self.header().sequence;
        sequence.add(1);
        fence(Release);
        keep_totals(record, &state);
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
        sequence.add(1);
        let table = &mut state.tables[T::INDEX];
        table.free.insert(index);
        self.shorten::<T>(table);
    }

    /// Frees the memory behind a table's unused end, keeping one chunk for growth.
    fn shorten<T: Table>(&self, table: &mut Allocator) {
        while table.free.remove(&table.highest) {
            table.highest -= 1;
        }
        self.header().used[T::INDEX].set(table.highest as u64 + 1);
        let kept = ((table.highest + 1) * T::STRIDE).next_multiple_of(CHUNK) + CHUNK;
        if let Some(file) = self.file.as_ref().filter(|_| kept < table.reserved) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let (start, len) = (T::OFFSET + kept, table.reserved - kept);
            if rustix::fs::fallocate(file, punch, start as u64, len as u64).is_ok() {
                table.reserved = kept;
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

    pub(crate) fn remove(&self) {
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
        if self.index != OVERFLOW_SLOT {
            (self.release)(&self.shared, self.index);
        }
    }
}
