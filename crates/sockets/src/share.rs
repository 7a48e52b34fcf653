//! Sockets and epoll sets that have crossed a `fork`, or have been lent.
//!
//! Each gets a record in memory that its holders share. A process counts itself as a user before
//! its first use, and may adopt only while it is the only one. An adopter sets `owner` and then
//! reads `users`; a newcomer adds to `users` and then reads `owner`; so one of them sees the other.
//! A user that dies stays counted, which only keeps the socket on the kernel.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32};

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use rustix::thread::{Timespec, nanosleep};
use shunt_stats::Reason;
use shunt_sys::{Errno, Mapping, Transient};

use crate::loan::Terms;
use crate::sleep::kernel_events;
use crate::socket::Path;
use crate::{Host, SocketId, Stack};

const RECORDS_PER_BLOCK: usize = 1024;
const OWNER_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

#[repr(C)]
struct Record {
    users: AtomicU32,
    /// The process that has the socket adopted, and its watcher; 0 for none.
    owner: AtomicI32,
    watcher: AtomicI32,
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

    fn has_room(&self) -> bool {
        (self.contents().taken.load(SeqCst) as usize) < RECORDS_PER_BLOCK
    }

    fn take(&self) -> Option<usize> {
        Some(self.contents().taken.fetch_add(1, SeqCst) as usize).filter(|&i| i < RECORDS_PER_BLOCK)
    }
}

/// A word that a process and all its forked descendants share: it counts requests for hand-back.
#[derive(Debug)]
pub(crate) struct Family(Mapping);

impl Family {
    pub(crate) fn requests(&self) -> &AtomicU32 {
        // SAFETY: the mapping is aligned, zeroed and never used in any other way.
        unsafe { &*self.0.as_ptr().cast() }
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
    fn record(&self) -> &Record {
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
    pub(crate) fn start_afresh(&mut self) {
        self.counted = false;
    }

    pub(crate) fn is_sole_user(&self) -> bool {
        self.counted && self.record().users.load(SeqCst) == 1 && !self.is_lent()
    }

    pub(crate) fn terms(&self) -> &Terms {
        &self.record().terms
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.terms().current().is_some()
    }

    /// Begins or renews a loan, and asks any owner to hand back.
    pub(crate) fn lend(&self, since: u64) {
        self.terms().renew(since);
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
        record.watcher.store(watcher, SeqCst);
        record.owner.store(getpid().as_raw_nonzero().get(), SeqCst);
        let alone = self.is_sole_user();
        if !alone {
            self.disown();
        }
        alone
    }

    pub(crate) fn disown(&self) {
        self.record().owner.store(0, SeqCst);
    }
}

/// A socket that another process has adopted, and has been asked to hand back.
#[derive(Debug)]
pub struct OwnedElsewhere(Share);

impl OwnedElsewhere {
    /// Returns once the owner, or after its death its watcher, has handed the socket back. The
    /// first holder to learn of such a death gets `true`.
    pub fn await_hand_back(self) -> bool {
        let record = self.0.record();
        while let owner @ 1.. = record.owner.load(SeqCst) {
            if has_ended(owner)
                && has_ended(record.watcher.load(SeqCst))
                && record.owner.compare_exchange(owner, 0, SeqCst, SeqCst).is_ok()
            {
                return true;
            }
            // libc's sleeps are cancellation points.
            let _ = nanosleep(&OWNER_NAP);
        }
        false
    }
}

/// A zombie has ended too.
fn has_ended(pid: i32) -> bool {
    match Pid::from_raw(pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(process)) => kernel_events(Transient::from(process), libc::POLLIN as u32) != 0,
        Some(Err(error)) => error == Errno::SRCH,
        None => true,
    }
}

/// Hands out records for one `fork` or one round of loans.
pub struct Sharing {
    host: &'static Host,
    block: Option<Arc<Block>>,
}

impl Sharing {
    /// Maps nothing until a record is needed.
    pub fn new(host: &'static Host) -> Self {
        Self { host, block: None }
    }

    /// The parent is about to exit, so it is nobody's fellow user.
    pub(crate) fn parent_is_leaving(&self) -> bool {
        self.host.stopped() == Some(Reason::Exiting)
    }

    pub(crate) fn record(&mut self) -> Option<Share> {
        let family = match self.host.family.get() {
            Some(family) => family,
            None => self
                .host
                .family
                .install(Family(Mapping::shared_with_children(size_of::<u32>()).ok()?)),
        };
        loop {
            if let Some(index) = self.block.as_ref().and_then(|block| block.take()) {
                return Some(Share { block: self.block.clone()?, index, family, counted: false });
            }
            self.block = Some(Arc::new(Block::new()?));
        }
    }
}

impl Stack {
    /// Whether [`claim`](Self::claim) has anything to do.
    #[inline]
    pub fn is_unclaimed(&self, id: SocketId) -> bool {
        self.sockets.get(id).is_some_and(|socket| socket.unclaimed)
    }

    /// Prepares for a use of the socket. If another process has it, wait for that and claim again.
    #[inline]
    pub fn claim(&mut self, id: SocketId) -> Option<OwnedElsewhere> {
        if self.is_unclaimed(id) { self.claim_inherited(id) } else { None }
    }

    #[cold]
    fn claim_inherited(&mut self, id: SocketId) -> Option<OwnedElsewhere> {
        let socket = self.sockets.get_mut(id)?;
        if let Some(share) = &mut socket.share {
            share.join();
            if share.is_owned() {
                return Some(OwnedElsewhere(share.clone()));
            }
        }
        socket.unclaimed = false;
        if socket.share.is_some() && !socket.multicast.is_empty() {
            // An owner that was killed has left its filter behind.
            crate::datagram::detach_filter(socket.fd());
        }
        socket.publish(self.host);
        None
    }

    /// What to wait for, if another process has the socket adopted.
    pub fn other_owner(&self, id: SocketId) -> Option<OwnedElsewhere> {
        let share = self.share_of(id).filter(|share| share.is_owned() && !self.is_adopted(id))?;
        Some(OwnedElsewhere(share.clone()))
    }

    pub(crate) fn share_of(&self, id: SocketId) -> Option<&Share> {
        self.sockets.get(id)?.share.as_ref()
    }

    /// Gives a record to each socket that could be adopted, before a `fork`.
    pub fn share_sockets(&mut self, sharing: &mut Sharing) {
        let watcher = self.host.watcher_pid();
        // A block for each `fork` could come to a mapping for each socket.
        let mut blocks = self.sockets.ids().filter_map(|id| Some(&self.share_of(id)?.block));
        sharing.block = sharing.block.take().or_else(|| blocks.find(|it| it.has_room()).cloned());
        for id in self.sockets.ids() {
            let Some(socket) = self
                .sockets
                .get_mut(id)
                .filter(|socket| socket.share.is_none() && !socket.is_barred())
            else {
                continue;
            };
            let Some(mut share) = sharing.record() else {
                self.bar(id, Reason::NoResources);
                continue;
            };
            // Otherwise the parent may merely hold it, as a forking server does.
            socket.unclaimed = sharing.parent_is_leaving() || !socket.is_in_use();
            if !socket.unclaimed {
                share.join();
            }
            if !matches!(socket.path, Path::Kernel) {
                share.own(watcher);
            }
            socket.share = Some(share);
        }
    }

    /// Hands back every socket that something out of this process's sight now uses or waits for.
    pub fn hand_back_shared(&mut self) {
        for id in self.sockets.ids() {
            let Some(socket) = self.sockets.get(id).filter(|socket| socket.is_adopted()) else {
                continue;
            };
            if socket.export_requested {
                self.bar(id, Reason::Inherited);
            } else if let Err(reason) = socket.check_privacy() {
                self.hand_back(id, reason);
            }
        }
    }

    /// For a `vfork` child: returns true once the socket is on the kernel for good.
    pub fn request_export(&mut self, id: SocketId) -> bool {
        let Some(socket) = self.sockets.get_mut(id) else { return true };
        if socket.is_adopted() {
            socket.export_requested = true;
            self.host.request_hand_back();
            return false;
        }
        let owned_elsewhere = socket.share.as_mut().is_some_and(|share| {
            share.join();
            share.is_owned()
        });
        if !owned_elsewhere {
            socket.bar(Reason::Inherited);
        }
        !owned_elsewhere
    }
}
