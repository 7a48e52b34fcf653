//! The process's stacks, and finding a descriptor's socket in them.

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use once_cell::race::OnceRef;
use shunt_sockets::{Host, OwnedElsewhere, STACK_LIMIT, SocketHandle, SocketId, Stack};
use shunt_sys::{Guard, Lock, Pause};

use crate::descriptors::{Descriptors, Place};
use crate::inheritance::heir;

/// Each wait for a peer ends by itself long before this, unless other threads keep starting more.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

/// The table of stacks. A stack is made when it is first needed, and never freed.
pub struct Stacks {
    descriptors: &'static Descriptors,
    stacks: [OnceRef<'static, Lock<Stack>>; STACK_LIMIT],
    /// This lock is also held to add a stack.
    assigned: Lock<Assignments>,
}

/// Which stacks have been given out.
pub(crate) struct Assignments {
    count: usize,
    /// The program's own numbers for rings, in order, each with its stack.
    by_id: Vec<(u32, u8)>,
}

impl Assignments {
    fn next(&mut self, among: Range<usize>) -> u8 {
        self.count += 1;
        let choices = among.end.min(STACK_LIMIT).saturating_sub(among.start).max(1);
        (among.start + (self.count - 1) % choices) as u8
    }
}

/// A socket, with its stack locked.
pub struct Locked<'a> {
    /// The stack.
    pub stack: Guard<'a, Stack>,
    /// The socket.
    pub id: SocketId,
}

impl Locked<'_> {
    /// The calls on the socket.
    #[inline(always)]
    pub fn handle(&mut self) -> SocketHandle<'_> {
        self.stack.socket(self.id)
    }

    pub(crate) fn place(&self) -> Place {
        Place { stack: self.stack.index(), id: self.id }
    }
}

impl Stacks {
    pub(crate) const fn new(descriptors: &'static Descriptors) -> Self {
        let stacks = [const { OnceRef::new() }; STACK_LIMIT];
        Self {
            descriptors,
            stacks,
            assigned: Lock::new(Assignments { count: 0, by_id: Vec::new() }),
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: u8) -> Option<&'static Lock<Stack>> {
        self.stacks[usize::from(index) % STACK_LIMIT].get()
    }

    /// The stack at `index`, made if need be. The caller holds no lock.
    pub(crate) fn open(&self, index: u8, host: &'static Host) -> &'static Lock<Stack> {
        self.get(index).unwrap_or_else(|| {
            let _table = self.assigned.lock();
            let make = || &*Box::leak(Box::new(Lock::new(Stack::new(index, host))));
            self.stacks[usize::from(index)].get_or_init(make)
        })
    }

    /// Picks each of these stacks in turn.
    pub(crate) fn assign(&self, among: Range<usize>) -> u8 {
        self.assigned.lock().next(among)
    }

    /// The same, except that an `id` always gets the stack that it got first.
    pub(crate) fn assign_to(&self, id: u32, among: Range<usize>) -> u8 {
        let mut assigned = self.assigned.lock();
        let index = assigned.by_id.binary_search_by_key(&id, |it| it.0).unwrap_or_else(|index| {
            let stack = assigned.next(among);
            assigned.by_id.insert(index, (id, stack));
            index
        });
        assigned.by_id[index].1
    }

    /// The stacks that exist.
    pub fn iter(&self) -> impl Iterator<Item = &'static Lock<Stack>> {
        self.stacks.iter().filter_map(OnceRef::get)
    }

    /// The stacks whose bits are set in `mask`.
    #[inline(always)]
    pub(crate) fn among(&self, mask: u64) -> impl Iterator<Item = &'static Lock<Stack>> {
        indices(mask).map_while(|index| self.get(index))
    }

    /// Locks each stack in turn.
    pub(crate) fn each(&self, mut work: impl FnMut(&mut Stack)) {
        let _pause = Pause::begin();
        self.iter().for_each(|stack| work(&mut stack.lock()));
    }

    /// Locks every stack at once. The second guard keeps others from being added.
    pub(crate) fn lock_all(&self) -> (Vec<Guard<'static, Stack>>, Guard<'_, Assignments>) {
        let table = self.assigned.lock();
        (self.iter().map(Lock::lock).collect(), table)
    }

    pub(crate) fn place(&self, fd: RawFd) -> Option<Place> {
        self.descriptors.socket(fd)
    }

    /// As [`find`](Self::find), except that it also gives up if it would have to wait or try again,
    /// or if the call may need no lock.
    #[inline(always)]
    pub(crate) fn find_if_free(&self, fd: RawFd) -> Option<Locked<'static>> {
        let entry = self.descriptors.entry(fd);
        let place = entry.socket_to_lock()?;
        let stack = self.get(place.stack)?.lock_if_free()?;
        (self.descriptors.entry(fd) == entry).then(|| Locked { stack, id: place.id })
    }

    /// Locks the socket behind `fd`, without counting that as a use of it.
    #[inline(always)]
    pub fn find(&self, fd: RawFd) -> Option<Locked<'static>> {
        loop {
            let entry = self.descriptors.entry(fd);
            let place = entry.socket()?;
            let stack = self.get(place.stack)?.lock();
            if self.descriptors.entry(fd) == entry {
                return Some(Locked { stack, id: place.id });
            }
        }
    }

    /// Locks the socket behind `fd` in order to use it. If another process has it adopted, this
    /// waits until that one has handed it back.
    #[inline]
    pub fn lock(&self, fd: RawFd) -> Option<Locked<'static>> {
        loop {
            let Some(mut socket) = self.find(fd) else {
                heir::await_loan(self.descriptors, fd);
                return None;
            };
            let Some(owned_elsewhere) = socket.handle().claim() else { return Some(socket) };
            drop(socket);
            self.await_hand_back(fd, owned_elsewhere);
        }
    }

    #[cold]
    pub(crate) fn await_hand_back(&self, fd: RawFd, socket: OwnedElsewhere) {
        let _pause = Pause::begin();
        let owner_died = socket.await_hand_back();
        if owner_died && let Some(mut socket) = self.find(fd) {
            socket.handle().restore_interests();
        }
    }

    /// Moves a socket that is on the kernel to another stack, if nobody is using it.
    pub(crate) fn migrate(&self, fd: RawFd, from: Place, to: u8, host: &'static Host) {
        let [low, high] = [from.stack.min(to), from.stack.max(to)].map(|it| self.open(it, host));
        let (low, high) = (low.lock(), high.lock());
        let (mut source, mut target) = if from.stack < to { (low, high) } else { (high, low) };
        if self.descriptors.socket(fd) == Some(from)
            && let Some(id) = source.migrate(from.id, &mut target)
        {
            let place = Place { stack: to, id };
            for &fd in target.socket(id).descriptors().iter() {
                self.descriptors.put_socket(fd, place);
            }
        }
    }

    /// Lets paced backlogs leave, with no lock held meanwhile, so that other threads carry on.
    pub(crate) fn await_paced_sends(&self) {
        for stack in self.iter() {
            let longest = stack.lock().paced_wait();
            crate::sleep::until(longest, || stack.lock().paced_wait().is_zero());
        }
    }

    /// Waits, with no lock held, for a peer on this host to complete the hand-back of one socket.
    pub(crate) fn await_peer(&self, Place { stack, id }: Place) {
        let (_pause, Some(stack)) = (Pause::begin(), self.get(stack)) else { return };
        crate::sleep::until(PEER_TIMEOUT, || !stack.lock().socket(id).awaits_peer());
    }

    /// The same for all the sockets that the kernel needs.
    pub(crate) fn await_peers(&self) {
        for stack in self.iter() {
            crate::sleep::until(PEER_TIMEOUT, || !stack.lock().awaits_peers());
        }
    }

    /// Takes the unread datagrams that other holders of UDP sockets have. After a change of user
    /// or root, the process may be unable to open the files in which they would be left.
    pub fn secure_unread_datagrams(&self) {
        for fd in self.descriptors.all() {
            while let Some(owner) = self.find(fd).and_then(|mut it| it.handle().secure_parked()) {
                self.await_hand_back(fd, owner);
            }
        }
    }
}

/// The indices of the stacks whose bits are set in `mask`.
#[inline(always)]
pub(crate) fn indices(mut mask: u64) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(index as u8)
    })
}
