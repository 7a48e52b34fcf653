//! What the holders of a socket or an epoll set tell each other.
//!
//! Each gets a record in memory that its holders share. A process counts itself as a user before
//! its first use, and may adopt only while it is the only one. An adopter sets `owner` and then
//! reads `users`; a newcomer adds to `users` and then reads `owner`; so one of them sees the other.
//! A user that dies stays counted, which only keeps the socket on the kernel.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};

use rustix::process::getpid;
use shunt_sys::{Lock, Mapping};

use super::Heirs;
use super::crowd::Roll;
use super::terms::Terms;

const RECORDS_PER_BLOCK: usize = 1024;

#[repr(C)]
pub(super) struct Record {
    users: AtomicU32,
    /// The process that has the socket adopted, and its watcher; 0 for none.
    pub(super) owner: AtomicI32,
    pub(super) watcher: AtomicI32,
    terms: Terms,
}

#[repr(C)]
struct BlockContents {
    taken: AtomicU32,
    records: [Record; RECORDS_PER_BLOCK],
}

/// Records that any process which has the mapping may hand out, each of them once.
#[derive(Debug)]
struct Block(Mapping);

impl Block {
    fn new() -> Option<Self> {
        Mapping::shared_with_children(size_of::<BlockContents>()).ok().map(Self)
    }

    fn contents(&self) -> &BlockContents {
        // SAFETY: the mapping is aligned and holds nothing else; its cells are atomic, and start as 0.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

#[repr(C)]
struct Common {
    requests: AtomicU32,
    roll: Roll,
}

/// What a process has in common with all its forked descendants.
#[derive(Debug)]
pub(crate) struct Family {
    common: Mapping,
    /// The block that records come from. It is locked only under the lock of a stack or an epoll
    /// set, so a forked child finds it free.
    block: Lock<Option<Arc<Block>>>,
}

impl Family {
    pub(crate) fn new() -> Option<Self> {
        let common = Mapping::shared_with_children(size_of::<Common>()).ok()?;
        Some(Self { common, block: Lock::default() })
    }

    /// A new record, unless memory has run out.
    pub(super) fn record(&'static self) -> Option<Share> {
        let mut block = self.block.lock();
        loop {
            if let Some(share) = block.as_ref().and_then(|block| Share::new(block, self)) {
                return Some(share);
            }
            *block = Some(Arc::new(Block::new()?));
        }
    }

    /// The count of requests for hand-back.
    pub(crate) fn requests(&self) -> &AtomicU32 {
        &self.common().requests
    }

    pub(crate) fn roll(&self) -> &Roll {
        &self.common().roll
    }

    fn common(&self) -> &Common {
        // SAFETY: the mapping is aligned and holds nothing else; its cells are atomic, and start as 0.
        unsafe { &*self.common.as_ptr().cast() }
    }
}

/// One process's handle on a shared record.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    block: Arc<Block>,
    index: usize,
    family: &'static Family,
    counted: bool,
}

impl Share {
    /// A new record, if the block has one left.
    fn new(block: &Arc<Block>, family: &'static Family) -> Option<Self> {
        let index = block.contents().taken.fetch_add(1, SeqCst) as usize;
        let share = || Self { index, block: block.clone(), family, counted: false };
        (index < RECORDS_PER_BLOCK).then(share)
    }

    pub(super) fn record(&self) -> &Record {
        &self.block.contents().records[self.index]
    }

    /// Counts this process as a user, and asks any other to hand back.
    pub(crate) fn join(&mut self) {
        if !std::mem::replace(&mut self.counted, true)
            && self.record().users.fetch_add(1, SeqCst) != 0
        {
            self.family.requests().fetch_add(1, SeqCst);
        }
    }

    pub(crate) fn leave(&mut self) {
        if std::mem::take(&mut self.counted) {
            self.record().users.fetch_sub(1, SeqCst);
        }
    }

    /// In a forked child, whose parent's count is not its own.
    pub(crate) fn reset_after_fork(&mut self) {
        self.counted = false;
    }

    pub(crate) fn is_sole_user(&self) -> bool {
        !self.is_needed_elsewhere() && !self.may_have_heirs()
    }

    /// Whether another process uses it, or inherits it and cannot wait for a hand-back.
    pub(crate) fn is_needed_elsewhere(&self) -> bool {
        !self.counted || self.record().users.load(SeqCst) != 1 || self.terms().is_urgent()
    }

    pub(crate) fn terms(&self) -> &Terms {
        &self.record().terms
    }

    pub(crate) fn may_have_heirs(&self) -> bool {
        self.terms().current().is_some()
    }

    /// Notes that `heirs` may inherit it, and tells any owner.
    pub(crate) fn bequeath(&self, heirs: Heirs) {
        self.terms().renew(heirs);
        self.family.requests().fetch_add(1, SeqCst);
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.record().owner.load(SeqCst) != 0
    }

    /// Becomes the owner, unless another process is a user.
    pub(crate) fn own(&self, watcher: i32) -> bool {
        let record = self.record();
        if !self.is_sole_user() {
            return false;
        }
        self.note_watcher(watcher);
        record.owner.store(getpid().as_raw_nonzero().get(), SeqCst);
        let alone = self.is_sole_user();
        if !alone {
            self.disown();
        }
        alone
    }

    /// Names the process that tidies up after the owner's death.
    pub(crate) fn note_watcher(&self, watcher: i32) {
        self.record().watcher.store(watcher, SeqCst);
    }

    pub(crate) fn disown(&self) {
        self.record().owner.store(0, SeqCst);
    }
}
