//! A dispatcher's fanout group: its rings, which of them are free, and their rules.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use shunt_sys::{Clock, Errno, HiddenFd, option};
use zerocopy::IntoBytes;

use super::board::Board;
use super::{MOST_RINGS, MOST_RULES, RING_LEN, SLOT_LEN, programs};
use crate::bpf::Map;
use crate::error::Step;
use crate::packet::ring;
use crate::packet::socket::PacketSocket;
use crate::packet::tcx::{self, Verdict};
use crate::rules::Rules;
use crate::{Config, OpenError};

// From linux/if_packet.h.
const PACKET_FANOUT_DATA: i32 = 22;
const FANOUT_EBPF: u16 = 7;
const FANOUT_UNIQUE_ID: u16 = 0x2000;
const FANOUT_IGNORE_OUTGOING: u16 = 0x4000;

/// Microseconds for which a ring rests between leases, so that no frame is still on its way to it.
const REST: u64 = 100_000;
/// How many rings are made at once.
const FEWEST_NEW: usize = 4;
const MOST_NEW: usize = 64;

pub(super) struct Pool {
    _link: HiddenFd,
    verdict: Verdict,
    rules: Rules,
    board: Board,
    board_memory: Map,
    ifindex: u32,
    /// The group's ID, once it has a member.
    group: Option<u16>,
    /// In the order of their making, which is also how the kernel numbers them after the link has
    /// been down.
    rings: Vec<PacketSocket>,
    /// Each with the time from which it may be lent, the earliest first.
    free: VecDeque<(usize, u64)>,
}

impl Pool {
    pub(super) fn open(ifindex: u32) -> Result<Self, OpenError> {
        let rules = Rules::new(&Config { max_flows: MOST_RULES, ..Config::new(ifindex, 0) })?;
        let (_link, verdict) = tcx::attach(ifindex)?.ok_or(OpenError::NoHook)?;
        let board_memory = Board::create()?;
        let (board, (group, rings, free)) = (Board::map(&board_memory)?, Default::default());
        let mut pool =
            Self { _link, verdict, rules, board, board_memory, ifindex, group, rings, free };
        pool.join(PacketSocket::new()?)?;
        let selector = programs::selector(&pool.rules, &pool.verdict)?;
        (pool.rings[0].set(PACKET_FANOUT_DATA, selector.as_fd().as_raw_fd()))
            .step("attach the fanout program")?;
        Ok(pool)
    }

    /// Whether its interface has left the namespace.
    pub(super) fn is_orphaned(&self) -> bool {
        self.rings[0].is_orphaned()
    }

    pub(super) fn has_leases(&self) -> bool {
        self.free.len() + 1 < self.rings.len()
    }

    /// Detaches the tc program. Closing the rings takes long, so they are left to the process's
    /// exit, and its address can be freed before that.
    pub(super) fn abandon(self) {
        std::mem::forget(self.rings);
    }

    /// Lends a ring, if there can be one. `demand` is how many processes are waiting.
    pub(super) fn lend(&mut self, demand: usize) -> Option<usize> {
        let has_rested = |&(_, from): &(usize, u64)| from <= Clock::exact();
        if !self.free.front().is_some_and(has_rested) {
            // The rings that were made before a failure still serve.
            let _ = self.grow(demand.clamp(FEWEST_NEW, MOST_NEW));
        }
        let (index, _) = self.free.front().copied().filter(has_rested)?;
        self.free.pop_front();
        self.board.counts().leases.fetch_add(1, SeqCst);
        Some(index)
    }

    /// What the lessee of a ring needs: its socket, the rules and the board.
    pub(super) fn descriptors(&self, index: usize) -> [BorrowedFd<'_>; 3] {
        [self.rings[index].as_fd(), self.rules.map.as_fd(), self.board_memory.as_fd()]
    }

    /// Takes rings back, and gives the kernel the flows that their lessees have left behind.
    pub(super) fn take_back(&mut self, indices: &[usize]) {
        let counts = self.board.counts();
        let has_rules = |&index: &usize| counts.rules[index].swap(0, SeqCst) != 0;
        let littered: BTreeSet<_> = indices.iter().copied().filter(has_rules).collect();
        if !littered.is_empty() {
            self.rules.map.remove_where(|ring| littered.contains(&(ring as usize)));
        }
        counts.leases.fetch_sub(indices.len() as u32, SeqCst);
        let from = Clock::exact() + REST;
        self.free.extend(indices.iter().map(|&index| (index, from)));
    }

    fn grow(&mut self, count: usize) -> Result<(), OpenError> {
        let count = count.min(MOST_RINGS - self.rings.len());
        let sockets: Vec<_> = (0..count).map_while(|_| PacketSocket::new().ok()).collect();
        // The kernel sleeps for an RCU grace period while it sets a ring up. Threads share one.
        let outcomes: Vec<_> = thread::scope(|scope| {
            let start = |socket| {
                let set_up = move || ring::set_up(socket, SLOT_LEN, RING_LEN);
                thread::Builder::new().spawn_scoped(scope, set_up).map_err(|_| set_up())
            };
            let started: Vec<_> = sockets.iter().map(start).collect();
            let finish = |started: Result<thread::ScopedJoinHandle<'_, _>, _>| match started {
                Ok(thread) => thread.join().unwrap_or(Err(Errno::IO).step("set up a ring")),
                Err(outcome) => outcome,
            };
            started.into_iter().map(finish).collect()
        });
        for (socket, outcome) in sockets.into_iter().zip(outcomes) {
            outcome.and_then(|()| self.join(socket))?;
            self.free.push_front((self.rings.len() - 1, 0));
        }
        Ok(())
    }

    fn join(&mut self, socket: PacketSocket) -> Result<(), OpenError> {
        let filter = programs::ring_filter(self.rings.len(), &self.verdict)?;
        option::set(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, filter.as_fd().as_raw_fd())
            .step("attach the socket filter")?;
        socket.bind(self.ifindex, libc::ETH_P_ALL)?;
        let (id, flag) = self.group.map_or((0, FANOUT_UNIQUE_ID), |id| (id, 0));
        let kind = FANOUT_EBPF | FANOUT_IGNORE_OUTGOING | flag;
        // `struct fanout_args`.
        let arguments = [u32::from(kind) << 16 | u32::from(id), MOST_RINGS as u32];
        let joined =
            option::set_bytes(&socket, libc::SOL_PACKET, libc::PACKET_FANOUT, arguments.as_bytes())
                .and_then(|()| option::get(&socket, libc::SOL_PACKET, libc::PACKET_FANOUT));
        self.group = Some(joined.step("join a fanout group")? as u16);
        self.rings.push(socket);
        Ok(())
    }
}
