//! Which processes to report on, and their counters.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shunt_settings::Settings;
use shunt_stats::{ReadError, Reader, Reason, Snapshot};

use super::bystanders::Bystander;
use super::inventory::{Descriptor, Tables};
use super::listing::Listing;
use super::servers;
use crate::procfs::{self, Tree};

#[derive(clap::Args, Default)]
pub(crate) struct Selection {
    /// Only this process
    #[arg(short, long)]
    pub(crate) pid: Option<u32>,
    /// Only programs with this name
    #[arg(short, long)]
    pub(crate) name: Option<String>,
    /// Also look for counters here [default: SHUNT_STATS_DIR, or /dev/shm]
    #[arg(short = 'k', long, value_name = "DIR")]
    pub(crate) directory: Option<PathBuf>,
    /// Whether to skip an unreadable process without a message.
    #[arg(skip)]
    pub(crate) quiet: bool,
    /// Whether `pid` stands for its descendants too.
    #[arg(skip)]
    pub(crate) has_descendants: bool,
}

/// When counts begin.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Since {
    Start,
    /// The latest `--zero`, or else the start.
    Zero,
}

impl Selection {
    /// Opens the selected processes' counters. An unreadable process is an error only if it was
    /// selected by pid.
    pub(crate) fn readers(&self) -> Result<Vec<Reader>> {
        self.some(self.open(&self.descendants())?)
    }

    pub(crate) fn since_start(&self) -> Result<Vec<Snapshot>> {
        self.usable(self.readers()?.iter().map(Reader::since_start))
    }

    pub(crate) fn zero(&self) -> Result<()> {
        self.usable(self.open(&self.descendants())?.iter().map(Reader::zero)).map(drop)
    }

    /// Every socket of each selected process, whether or not Shunt counts it, in order of pid.
    pub(super) fn listings(&self, since: Since) -> Result<Vec<Listing>> {
        let (descendants, mut tables) = (self.descendants(), Tables::default());
        let readers = self.open(&descendants)?;
        let mut listings = self.usable(readers.iter().map(|it| list(it, since, &mut tables)))?;
        let counted: HashSet<_> = readers.iter().map(Reader::pid).collect();
        let others = match self.pid {
            Some(pid) => [descendants, vec![pid]].concat(),
            None => procfs::pids().collect(),
        };
        let others = others.into_iter().filter(|pid| !counted.contains(pid));
        for other in others.filter_map(Bystander::inspect).filter(|it| self.admits(it)) {
            let mut listing = Listing::new(other.snapshot());
            listing.complete(&Descriptor::all_of(other.pid), other.reason, &mut tables);
            listings.extend((!listing.sockets.is_empty()).then_some(listing));
        }
        listings.sort_by_cached_key(|listing| listing.pid);
        servers::assign(&mut listings, self.pid);
        self.some(listings)
    }

    /// What to say when no process is selected.
    pub(super) fn nobody(&self) -> String {
        let named = self.name.as_ref().map_or(String::new(), |name| format!(" named {name:?}"));
        format!("No process{named} that you may see has opened a socket under Shunt.")
    }

    fn descendants(&self) -> Vec<u32> {
        let root = self.pid.filter(|_| self.has_descendants);
        root.map_or(Vec::new(), |root| Tree::read().descendants([root]))
    }

    fn open(&self, descendants: &[u32]) -> Result<Vec<Reader>> {
        // Each process's counters take a descriptor, and the usual soft limit is only 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let configured = || Settings::parse(std::env::vars_os()).settings.stats_dir;
        let directory = self.directory.clone().or_else(configured).unwrap_or_default();
        let mut found = shunt_stats::discover(&directory, self.pid);
        found.extend(descendants.iter().flat_map(|&pid| shunt_stats::mapped_by(pid)));
        found.retain(|reader| !matches!(reader, Err(ReadError::Gone)));
        let mut readers = self.usable(found)?;
        if self.name.is_some() {
            readers.retain(|reader| reader.program().is_ok_and(|program| self.is_named(&program)));
        }
        Ok(readers)
    }

    fn admits(&self, other: &Bystander) -> bool {
        (other.is_under_shunt || self.pid == Some(other.pid)) && self.is_named(&other.program)
    }

    /// Compares names, allowing for the kernel cutting a program's name to 15 bytes.
    fn is_named(&self, program: &str) -> bool {
        const KEPT_LEN: usize = 15;
        let is_cut = |name: &str| program.len() == KEPT_LEN && name.starts_with(program);
        self.name.as_ref().is_none_or(|name| program == name || is_cut(name))
    }

    /// Fails if nothing was found of a process that was selected by pid.
    fn some<T>(&self, found: Vec<T>) -> Result<Vec<T>> {
        self.pid.filter(|_| found.is_empty()).map_or(Ok(found), |pid| Err(absence(pid)))
    }

    fn usable<T>(&self, results: impl IntoIterator<Item = Result<T, ReadError>>) -> Result<Vec<T>> {
        let mut usable = Vec::new();
        for result in results {
            match result {
                Ok(value) => usable.push(value),
                Err(error) if self.pid.is_some() => bail!(error),
                Err(_) if self.quiet => {}
                Err(error) => eprintln!("shunt: {error}"),
            }
        }
        Ok(usable)
    }
}

fn absence(pid: u32) -> Error {
    if PathBuf::from(format!("/proc/{pid}")).exists() {
        anyhow!("process {pid} has no counters that you can read; try `shunt doctor --pid {pid}`")
    } else {
        anyhow!("there is no process {pid}")
    }
}

fn list(reader: &Reader, since: Since, tables: &mut Tables) -> Result<Listing, ReadError> {
    // The descriptors come first, or a socket that opens meanwhile would seem to have no record.
    let held = if reader.is_in_proc() { Descriptor::all_of(reader.pid()) } else { Vec::new() };
    let snapshot = if since == Since::Zero { reader.since_zero() } else { reader.since_start() }?;
    let reason = if snapshot.has_overflowed { Reason::Uncounted } else { Reason::Unseen };
    let mut listing = Listing::new(snapshot);
    listing.complete(&held, reason, tables);
    Ok(listing)
}

/// Reads the time between two reports.
pub(super) fn period(text: &str) -> Result<Duration, &'static str> {
    let (number, scale) = match text.strip_suffix("ms") {
        Some(number) => (number, 1e-3),
        None => (text.strip_suffix('s').unwrap_or(text), 1.0),
    };
    let seconds = number.trim().parse().map(|number: f64| number * scale).ok();
    let seconds = seconds.filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected 10ms to 86400 seconds")
}

/// Turns totals into growth per second.
pub(super) struct Rates {
    earlier: Vec<Listing>,
    then: Instant,
}

impl Rates {
    pub(super) fn start(selection: &Selection) -> Result<Self> {
        Ok(Self { earlier: selection.listings(Since::Start)?, then: Instant::now() })
    }

    /// Takes listings in which each total is replaced by its rate since the last call.
    pub(super) fn next(&mut self, selection: &Selection) -> Result<Vec<Listing>> {
        let Self { earlier, then } = std::mem::replace(self, Self::start(selection)?);
        let earlier: HashMap<_, _> = earlier.iter().map(|it| (it.pid, it)).collect();
        let mut rates = self.earlier.clone();
        for rate in &mut rates {
            if let Some(earlier) = earlier.get(&rate.pid) {
                rate.subtract(earlier);
            }
            rate.divide((self.then - then).as_secs_f64());
        }
        Ok(rates)
    }
}
