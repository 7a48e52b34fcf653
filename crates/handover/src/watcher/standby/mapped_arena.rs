//! The watcher's view of the shared arena of a program that is still alive.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;

use rustix::mm::MapFlags;
use shunt_sys::{Errno, Mapping, Result};

use crate::heartbeat::HeartbeatWords;
use crate::record::{Live, Phase, Record, Settings};
use crate::{Progress, Stream};

/// The whole file, which is sealed against shrinking. An offset outside it gives `EINVAL`.
#[derive(Default)]
pub(in crate::watcher) struct MappedArena(Option<Mapping>);

impl MappedArena {
    /// Maps the file anew if it has grown.
    pub(in crate::watcher) fn refresh(&mut self, file: BorrowedFd<'_>) {
        let len = rustix::fs::fstat(file).map_or(0, |status| status.st_size as usize);
        if self.0.as_ref().map_or(0, Mapping::len) < len {
            self.0 = Mapping::shared(file, 0, len, MapFlags::empty()).ok().or(self.0.take());
        }
    }

    pub(in crate::watcher) fn words(&self, offset: u64) -> Result<&HeartbeatWords> {
        // SAFETY: the words are in the mapping, atomic, and valid with any content.
        self.locate::<HeartbeatWords>(offset).map(|words| unsafe { &*words })
    }

    pub(super) fn live(&self, record: u64) -> Result<&Live> {
        // SAFETY: as in `words`.
        self.locate::<Record>(record).map(|record| unsafe { &(*record).live })
    }

    /// A value that changes whenever the stream's bytes may have changed or moved.
    pub(super) fn version(&self, record: u64) -> Result<(Progress, [u64; 3])> {
        let live = self.live(record)?;
        let rings = [&live.send_ring, &live.receive_ring, &live.stamp_ring];
        Ok((Progress::of(live), rings.map(|it| it.load(SeqCst))))
    }

    /// Saves the socket's options and enters `Rebuilding`, as the program's own hand-back would.
    pub(super) fn begin_rebuilding(&self, record: u64, settings: Settings) -> Result<()> {
        let place = self.locate::<Record>(record)?;
        // SAFETY: the record is in the mapping, and only the side that owns the socket uses this
        // field.
        unsafe { (&raw mut (*place).saved.settings).write_volatile(settings) };
        self.enter(record, Phase::Rebuilding)
    }

    pub(super) fn enter(&self, record: u64, phase: Phase) -> Result<()> {
        self.live(record).map(|live| live.phase.store(phase as u32, SeqCst))
    }

    /// Records the rebuilt socket's receive positions and replay route, which the program needs
    /// when it resumes.
    pub(super) fn note_rebuilt(&self, record: u64, copy: &Stream) -> Result<()> {
        let (place, Progress { read, received, .. }) =
            (self.locate::<Record>(record)?, copy.progress());
        // SAFETY: as in `begin_rebuilding`.
        unsafe {
            (&raw mut (*place).saved.kernel_read).write_volatile(read.0);
            (&raw mut (*place).saved.kernel_received).write_volatile(received.0);
            (&raw mut (*place).saved.can_replay).write_volatile(copy.saved().can_replay);
        }
        Ok(())
    }

    fn locate<T>(&self, offset: u64) -> Result<*mut T> {
        let (mapping, offset) = (self.0.as_ref().ok_or(Errno::INVAL)?, offset as usize);
        let fits = offset.checked_add(size_of::<T>()).is_some_and(|end| end <= mapping.len());
        let place = mapping.as_ptr().wrapping_add(offset).cast::<T>();
        if fits && place.is_aligned() { Ok(place) } else { Err(Errno::INVAL) }
    }
}
