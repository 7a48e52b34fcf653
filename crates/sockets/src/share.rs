//! Sockets and epoll sets that have crossed a `fork`, or have been lent.

mod record;
pub(crate) mod terms;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{Timespec, nanosleep};
use shunt_stats::Reason;
use shunt_sys::{Errno, Transient};

use self::record::Block;
pub(crate) use self::record::{Family, Share};
use crate::datagram::Keep;
use crate::interest::Interest;
use crate::sleep::kernel_events;
use crate::{Host, SocketId, Stack};

const OWNER_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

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

impl Share {
    /// Asks the process that has the socket adopted, if any has, to hand it back. This one then
    /// counts as a user.
    pub(crate) fn ask_owner(&mut self) -> Option<OwnedElsewhere> {
        self.is_owned().then(|| {
            self.join();
            OwnedElsewhere(self.clone())
        })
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
            None => self.host.family.install(Family::new()?),
        };
        loop {
            if let Some(share) = self.block.as_ref().and_then(|block| Share::new(block, family)) {
                return Some(share);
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
            if let Some(owner) = share.ask_owner() {
                return Some(owner);
            }
        }
        socket.unclaimed = false;
        if socket.share.is_some() && !socket.multicast.is_empty() {
            // An owner that was killed with its watcher has left its filter behind.
            crate::datagram::detach_filter(socket.fd());
        }
        socket.publish(self.host);
        self.take_up_parked(id);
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
        let mut blocks = self.sockets.iter().filter_map(|it| Some(&it.share.as_ref()?.block));
        sharing.block =
            sharing.block.take().or_else(move || blocks.find(|it| it.has_room()).cloned());
        for id in self.sockets.ids() {
            self.bequeath_unread(id);
            let Some(socket) = self
                .sockets
                .get_mut(id)
                .filter(|socket| socket.share.is_none() && !socket.is_disabled())
            else {
                continue;
            };
            let Some(mut share) = sharing.record() else {
                self.disable(id, Reason::NoResources);
                continue;
            };
            // Otherwise the parent may merely hold it, as a forking server does.
            socket.unclaimed = sharing.parent_is_leaving() || !socket.is_in_use();
            if !socket.unclaimed {
                share.join();
            }
            if socket.is_adopted() && !socket.is_draining() {
                share.own(watcher);
            }
            socket.share = Some(share);
            self.guard_filter(id);
        }
    }

    /// Hands back every socket that something out of this process's sight now uses or waits for.
    pub fn hand_back_shared(&mut self) {
        for id in self.sockets.ids() {
            let Some(socket) = self.sockets.get(id).filter(|socket| socket.is_adopted()) else {
                continue;
            };
            if socket.export_requested {
                self.disable(id, Reason::Inherited);
                self.requeue_unread(id, Keep::Everything);
            } else if let Err(reason) = socket.check_privacy() {
                let needs_kernel = socket.interests.iter().any(Interest::needs_kernel);
                self.hand_back(id, reason);
                if needs_kernel {
                    self.return_interests(id);
                }
            }
        }
    }

    /// For a `vfork` child: returns true once the socket is on the kernel for good.
    pub fn request_export(&mut self, id: SocketId) -> bool {
        let Some(socket) = self.sockets.get_mut(id) else { return true };
        if socket.is_adopted() && !socket.is_parked() {
            socket.export_requested = true;
            self.host.request_hand_back();
            return false;
        }
        let owned_elsewhere = socket.share.as_mut().is_some_and(|share| {
            share.join();
            share.is_owned()
        });
        if !owned_elsewhere {
            socket.disable(Reason::Inherited);
        }
        !owned_elsewhere
    }
}
