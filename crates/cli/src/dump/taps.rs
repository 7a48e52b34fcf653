//! The captures of a process and of its descendants, which come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use shunt_stats::{Packet, Reader, Tap};

use crate::procfs::Tree;
use crate::stats::Selection;

/// A new worker is found this soon. It carries its first messages through the kernel anyway.
const SEARCH_INTERVAL: Duration = Duration::from_millis(50);
/// On a host with very many processes, the pause between two searches is this many times as long
/// as a search, so that there is time left to collect frames.
const PAUSE_PER_SEARCH: u32 = 4;

pub(super) struct Taps {
    root: u32,
    /// The root and its descendants. A worker stays a member when its parent ends.
    family: BTreeSet<u32>,
    open: BTreeMap<u32, Tap<Reader>>,
    /// The tapped processes of which the user has not been told yet.
    new: Vec<u32>,
    /// Workers that could not be tapped, of which the user has been told.
    refused: BTreeSet<u32>,
    next_search: Instant,
    /// The frames that the taps which have closed left out.
    dropped: u64,
}

impl Taps {
    /// Fails if neither `root` nor a descendant has counters.
    pub(super) fn start(root: u32) -> Result<Self> {
        let mut taps = Self {
            root,
            family: [root].into(),
            open: BTreeMap::new(),
            new: Vec::new(),
            refused: BTreeSet::new(),
            next_search: Instant::now(),
            dropped: 0,
        };
        let own = Selection { pid: Some(root), ..Selection::default() }.readers();
        let problem = match own.map(|readers| readers.into_iter().next()) {
            Ok(Some(reader)) => taps.add(reader).map(|()| None)?,
            other => other.err(),
        };
        let has_workers = taps.search();
        problem.filter(|_| !has_workers).map_or(Ok(taps), Err)
    }

    fn add(&mut self, reader: Reader) -> Result<()> {
        let pid = reader.pid();
        self.open.insert(pid, Tap::start(reader)?);
        self.new.push(pid);
        Ok(())
    }

    /// Tells the user of the processes that have been tapped since the last call.
    pub(super) fn announce(&mut self) {
        self.new.drain(..).for_each(|pid| eprintln!("shunt: capturing from process {pid}"));
    }

    /// Taps the members that accelerate something. Returns whether any untapped member had counters.
    fn search(&mut self) -> bool {
        let (started, mut has_any) = (Instant::now(), false);
        self.update_family();
        for pid in self.family.clone() {
            // Opening a tapped process's file again, and closing it, would release the tap's lock.
            if self.open.contains_key(&pid) || self.refused.contains(&pid) {
                continue;
            }
            let Some(reader) = shunt_stats::mapped_by(pid).into_iter().find_map(Result::ok) else {
                continue;
            };
            has_any = true;
            // A capture takes 8 MiB, which a worker that accelerates nothing would never use.
            let has_adopted =
                || reader.since_start().is_ok_and(|it| it.totals.adoptions.get() != 0);
            if (pid == self.root || reader.has_had_ring() || has_adopted())
                && let Err(error) = self.add(reader)
            {
                eprintln!("shunt: leaving out process {pid}: {error}");
                self.refused.insert(pid);
            }
        }
        self.next_search =
            Instant::now() + SEARCH_INTERVAL.max(PAUSE_PER_SEARCH * started.elapsed());
        has_any
    }

    fn update_family(&mut self) {
        let tree = Tree::read();
        self.family.extend(tree.descendants(self.family.iter().copied()));
        self.family.retain(|&pid| tree.contains(pid));
        self.refused.retain(|&pid| tree.contains(pid));
    }

    /// Whether every member has ended.
    pub(super) fn is_over(&self) -> bool {
        self.family.is_empty() && self.open.is_empty()
    }

    /// The frames since the last call, in order of time.
    pub(super) fn take(&mut self) -> Result<Vec<Packet>> {
        let (mut packets, mut ended) = (Vec::new(), Vec::new());
        for (&pid, tap) in &mut self.open {
            // Check this before reading, so that the last pass still collects the final frames.
            ended.extend((!tap.reader().is_live()).then_some(pid));
            packets.extend(tap.take()?);
        }
        for tap in ended.iter().filter_map(|pid| self.open.remove(pid)) {
            self.dropped += tap.dropped()?;
        }
        if Instant::now() >= self.next_search {
            self.search();
        }
        packets.sort_by_key(|packet| packet.nanos);
        Ok(packets)
    }

    /// How many frames have been left out.
    pub(super) fn dropped(&self) -> Result<u64> {
        self.open.values().try_fold(self.dropped, |sum, tap| Ok(sum + tap.dropped()?))
    }
}
