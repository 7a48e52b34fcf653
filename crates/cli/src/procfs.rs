//! What `/proc` says about other processes.

use std::collections::{HashMap, HashSet};

/// The flag of a process that has started no program since its fork (`linux/sched.h`).
const PF_FORKNOEXEC: u64 = 0x40;

/// Every process that `/proc` shows.
pub(crate) fn pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Part of `/proc/PID/stat`.
pub(crate) struct Stat {
    pub(crate) parent: u32,
    flags: u64,
    /// Where its stack starts, which each new program gets at random. It is 0 if that is secret.
    stack: u64,
}

impl Stat {
    /// `None` if the process has ended.
    pub(crate) fn of(pid: u32) -> Option<Self> {
        let line = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let line = String::from_utf8_lossy(&line);
        // The program's name may hold anything, so the fields are counted from its end.
        let fields: Vec<_> = line.rsplit_once(')')?.1.split_ascii_whitespace().collect();
        // The numbers are those of proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let (parent, flags, threads, stack) = (field(4)? as u32, field(9)?, field(20)?, field(28)?);
        // A process whose main thread has exited shows as a zombie while its other threads run.
        (fields[0] != "Z" || threads > 1).then_some(Self { parent, flags, stack })
    }

    /// Whether both still run the program that they had at the fork. An orphan's new parent does not.
    pub(crate) fn is_fork_of(&self, parent: &Self) -> bool {
        self.flags & PF_FORKNOEXEC != 0 && self.stack != 0 && self.stack == parent.stack
    }
}

/// The living processes, and their children.
#[derive(Default)]
pub(crate) struct Tree {
    living: HashSet<u32>,
    children: HashMap<u32, Vec<u32>>,
}

impl Tree {
    pub(crate) fn read() -> Self {
        let mut tree = Self::default();
        for (pid, stat) in pids().filter_map(|pid| Some((pid, Stat::of(pid)?))) {
            tree.living.insert(pid);
            tree.children.entry(stat.parent).or_default().push(pid);
        }
        tree
    }

    pub(crate) fn contains(&self, pid: u32) -> bool {
        self.living.contains(&pid)
    }

    /// The children of `roots`, their children and so on, apart from the roots themselves.
    pub(crate) fn descendants(&self, roots: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let mut found: Vec<_> = roots.into_iter().collect();
        let (mut seen, roots): (HashSet<_>, _) = (found.iter().copied().collect(), found.len());
        let mut visited = 0;
        while let Some(parent) = found.get(visited) {
            let children = self.children.get(parent).into_iter().flatten();
            found.extend(children.filter(|&&child| seen.insert(child)));
            visited += 1;
        }
        found.split_off(roots)
    }
}
