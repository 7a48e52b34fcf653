//! A stack: the socket table, the ring table and the poll loop. One socket's calls go through a
//! [`SocketHandle`].

mod handle;
mod local;
mod poll;
mod table;
#[cfg(test)]
mod tests;
mod upkeep;

use std::mem::{self, MaybeUninit};
use std::os::fd::RawFd;
use std::time::Duration;

use libc::epoll_event;
use shunt_stats::Reason;

pub(crate) use self::handle::Reader;
pub use self::handle::{Adoption, KernelCall, NewRule, SocketHandle, Ticket};
use self::local::LocalPoller;
use self::poll::PollTimes;
use self::table::{Entry, Table};
use crate::carrier::{Carrier, Context};
use crate::kernel::{Kernel, Linux};
use crate::socket::Socket;
use crate::{EpollSet, Host, Origin, Sharing, SleepList, SocketId, Transport, Waker};

/// Sockets, their rings and their timers: all that one lock protects.
pub struct Stack {
    sockets: Table,
    cx: Context,
    polls: PollTimes,
    /// A sender looks for acknowledgements and resets first if nobody has for this many microseconds.
    send_poll_interval: u64,
    /// An empty list, to exchange for that of the connections with output.
    spare_output: Vec<SocketId>,
    /// The next socket that the service thread visits.
    next_visit: u32,
    /// Where the search goes on for connections that the watcher has taken.
    next_taken: u32,
    /// A call has waited in vain for the kernel to take a connection, so until then no other does.
    no_waiting_until: u64,
    index: u8,
}

impl Stack {
    /// The process's `index`th stack, empty.
    pub fn new(index: u8, host: &'static Host) -> Self {
        Self::with_kernel(index, host, Box::new(Linux::new(host)))
    }

    fn with_kernel(index: u8, host: &'static Host, kernel: Box<dyn Kernel>) -> Self {
        Self {
            sockets: Table::default(),
            cx: Context::new(index, host, kernel),
            polls: PollTimes::new(host.poll_time(index)),
            send_poll_interval: host.settings().send_poll_interval.as_micros() as u64,
            spare_output: Vec::new(),
            next_visit: 0,
            next_taken: 0,
            no_waiting_until: 0,
            index,
        }
    }

    /// Its place among the process's stacks.
    #[inline]
    pub fn index(&self) -> u8 {
        self.index
    }

    /// Starts tracking a new kernel socket.
    pub fn open(&mut self, fd: RawFd, transport: Transport, origin: Origin) -> Option<SocketId> {
        let socket =
            (!self.sockets.is_full()).then(|| Socket::new(fd, transport, origin, &mut self.cx))?;
        Some(self.sockets.insert(socket))
    }

    /// The calls on one socket. They do nothing once it has closed.
    #[inline(always)]
    pub fn socket(&mut self, id: SocketId) -> SocketHandle<'_> {
        SocketHandle::new(self, id)
    }

    /// Every number that a socket may have.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = SocketId> + use<> {
        self.sockets.ids()
    }

    /// The first UDP socket from `start` on.
    pub fn next_udp(&self, start: SocketId) -> Option<SocketId> {
        self.sockets.next_udp(start)
    }

    /// Runs `work` on each UDP socket, however many connections there are.
    fn for_each_udp(&mut self, mut work: impl FnMut(&mut SocketHandle<'_>)) {
        let mut start = SocketId(0);
        while let Some(id) = self.sockets.next_udp(start) {
            work(&mut self.socket(id));
            start = SocketId(id.0 + 1);
        }
    }

    /// Whether Shunt serves the socket's calls.
    #[inline]
    pub fn is_adopted(&self, id: SocketId) -> bool {
        self.sockets.get(id).is_some_and(|entry| !entry.carrier.is_kernel())
    }

    /// Moves an idle kernel socket to `target`, and returns its number there.
    pub fn migrate(&mut self, id: SocketId, target: &mut Self) -> Option<SocketId> {
        let Entry { carrier, socket, .. } = self.sockets.get(id)?;
        let is_idle = !socket.is_in_kernel_call() && !socket.descriptors.is_pinned();
        (carrier.is_kernel() && is_idle && !target.sockets.is_full()).then_some(())?;
        self.cx.rings.close_paced(id);
        self.cx.rings.forecast().note_member(id, None);
        self.cx.local.cancel_meeting(id);
        Some(target.sockets.insert(self.sockets.remove(id)?.socket))
    }

    /// Gives every socket to the kernel now. Its one hold of the lock suits only the process's end.
    pub fn hand_back_all(&mut self, reason: Reason) {
        self.hand_back_each(self.ids(), reason);
    }

    /// A `fork` is coming, for which [`share_next`](Self::share_next) can prepare in steps.
    pub fn begin_fork(&mut self) {
        self.sockets.begin_fork();
    }

    /// Gives a record to one socket that could be adopted. Returns false once all have theirs.
    pub fn share_next(&mut self, sharing: &Sharing) -> bool {
        self.sockets.take_unshared().map(|id| self.socket(id).share_with_child(sharing)).is_some()
    }

    /// The last step before a `fork`, after which the stack stays locked.
    pub fn share_sockets(&mut self, sharing: &Sharing) {
        while self.share_next(sharing) {}
        self.for_each_udp(|socket| _ = socket.with_datagram(|it, socket, cx| it.park(socket, cx)));
    }

    /// The process is about to end or exec: the kernel gets everything.
    pub fn release_all(&mut self) {
        let is_exiting = self.cx.host.stopped() == Some(Reason::Exiting);
        self.hand_back_all(Reason::Exiting);
        self.cx.rings.await_paced_sends();
        self.ids().for_each(|id| self.socket(id).leave_to_holders(is_exiting));
    }

    /// Closes the rings and all else that belongs to a namespace. No socket may be adopted.
    pub fn close_network(&mut self) {
        self.cx.rings.close_all();
        self.drop_retired_rings();
        self.cx.network.close();
        self.cx.local = Default::default();
        self.for_each_udp(|socket| socket.review_draining());
    }

    /// The longest that the rings which no socket uses any more may take to send what they hold.
    pub fn paced_wait(&mut self) -> Duration {
        let is_adopted = |id| self.sockets.get(id).is_some_and(|it| !it.carrier.is_kernel());
        self.cx.rings.paced_wait(is_adopted)
    }

    /// Keeps only the sockets, in a forked child. The rest is the parent's, and is not even mapped.
    pub fn reset_after_fork(&mut self) {
        self.reset_with_kernel(Box::new(Linux::new(self.cx.host)));
    }

    fn reset_with_kernel(&mut self, kernel: Box<dyn Kernel>) {
        let mut parent = mem::replace(self, Self::with_kernel(self.index, self.cx.host, kernel));
        self.sockets = mem::take(&mut parent.sockets);
        mem::forget(parent);
        for id in self.ids() {
            let Some(Entry { carrier, socket, .. }) = self.sockets.get_mut(id) else { continue };
            socket.holders.keep_parked(carrier.datagram().and_then(|it| it.take_parked()));
            mem::forget(mem::replace(carrier, Carrier::Kernel));
            socket.reset_after_fork();
            if socket.descriptors.is_closed() {
                self.sockets.remove(id);
            }
        }
    }

    /// Takes the events of `set`'s members in this stack.
    #[inline(always)]
    pub fn collect(&mut self, set: &EpollSet, events: &mut [MaybeUninit<epoll_event>]) -> usize {
        let Some((list, announced)) = self.cx.ready.view(set) else { return 0 };
        let Some((id, serial)) = list.front() else { return 0 };
        // A lone member needs no loop, and no turns.
        if !list.has_several()
            && let Some(slot) = events.first_mut()
            && let Some(entry) = self.sockets.get_mut(id)
            && !entry.is_draining()
        {
            let Some((event, stays)) = entry.report((id, serial), announced) else {
                list.pop_lone();
                return 0;
            };
            slot.write(event);
            if !stays {
                list.pop_lone();
            }
            return 1;
        }
        self.collect_in_turn(set, events)
    }

    #[inline(never)]
    fn collect_in_turn(
        &mut self,
        set: &EpollSet,
        events: &mut [MaybeUninit<epoll_event>],
    ) -> usize {
        let Some((mut list, mut announced)) = self.cx.ready.view(set) else { return 0 };
        // Level-triggered members go round to the back, and must not be met twice.
        let (mut count, mut left) = (0, list.len());
        while left != 0
            && let Some(slot) = events.get_mut(count)
            && let Some((id, serial)) = list.front()
        {
            left -= 1;
            let mut entry = self.sockets.get_mut(id);
            if matches!(&entry, Some(it) if it.is_draining()) {
                self.review_draining(id);
                let Some(view) = self.cx.ready.view(set) else { break };
                ((list, announced), entry) = (view, self.sockets.get_mut(id));
            }
            list.pop_front();
            if let Some(entry) = entry
                && let Some((event, stays)) = entry.report((id, serial), announced)
            {
                slot.write(event);
                count += 1;
                if stays {
                    list.push_back((id, serial));
                }
            }
        }
        count
    }

    /// Lets a draining socket find that it has nothing left. It leaves `errno` alone.
    #[cold]
    #[inline(never)]
    fn review_draining(&mut self, id: SocketId) {
        shunt_sys::keeping_errno(|| self.socket(id).review_draining());
    }

    /// How many of `set`'s members in this stack may be ready.
    pub fn count_ready(&mut self, set: &EpollSet) -> usize {
        self.poll();
        LocalPoller(self).poll();
        self.cx.ready.of(set).len()
    }

    /// `set` has closed, and its members have [forgotten](SocketHandle::forget_set) it.
    pub fn forget_set(&mut self, set: &EpollSet) {
        *self.cx.ready.of(set) = Default::default();
    }

    /// A thread that waits for this stack's sockets is about to sleep.
    pub fn begin_sleep(&mut self, waker: &'static Waker, sleep: &mut SleepList) {
        LocalPoller(self).arm(false);
        if self.cx.rings.sleepers().join(waker) {
            self.watch_during(sleep);
        }
    }

    /// Undoes [`begin_sleep`](Self::begin_sleep).
    pub fn end_sleep(&mut self, waker: &'static Waker) {
        self.cx.rings.sleepers().leave(waker);
    }

    /// A thread that slept returns to the program, so another may have to watch the rings.
    pub fn pass_on_watch(&mut self) {
        LocalPoller(self).disarm();
        self.cx.rings.sleepers().appoint_leader();
    }

    /// Arms the rings for a sleep outside Shunt, and lists what to sleep on.
    pub fn arm(&mut self, sleep: &mut SleepList) {
        self.poll();
        LocalPoller(self).arm(true);
        LocalPoller(self).poll();
        self.watch_during(sleep);
    }
}
