//! Which processes to report on, and their counters.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shunt_settings::Settings;
use shunt_stats::{Field, ReadError, Reader, Record, Snapshot};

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
}

impl Selection {
    /// Opens the selected processes' counters. An unreadable process is an error only if it was
    /// selected by pid.
    pub(crate) fn readers(&self) -> Result<Vec<Reader>> {
        let configured = || Settings::parse(std::env::vars_os()).settings.stats_dir;
        let directory = self.directory.clone().or_else(configured).unwrap_or_default();
        // Each process's counters take a descriptor, and the usual soft limit is only 1,024.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        let mut readers = self.usable(shunt_stats::discover(&directory, self.pid))?;
        if let Some(name) = &self.name {
            readers.retain(|reader| reader.program().is_ok_and(|program| is_named(&program, name)));
        }
        match self.pid {
            Some(pid) if readers.is_empty() && !PathBuf::from(format!("/proc/{pid}")).exists() => {
                bail!("there is no process {pid}")
            }
            Some(pid) if readers.is_empty() => {
                bail!(
                    "process {pid} has no counters that you can read; try `shunt doctor --pid {pid}`"
                )
            }
            _ => Ok(readers),
        }
    }

    pub(crate) fn since_start(&self) -> Result<Vec<Snapshot>> {
        self.usable(self.readers()?.iter().map(Reader::since_start))
    }

    pub(crate) fn since_zero(&self) -> Result<Vec<Snapshot>> {
        self.usable(self.readers()?.iter().map(Reader::since_zero))
    }

    pub(crate) fn zero(&self) -> Result<()> {
        self.usable(self.readers()?.iter().map(Reader::zero)).map(drop)
    }

    /// What to say when no process is selected.
    pub(super) fn nobody(&self) -> String {
        let named = self.name.as_ref().map_or(String::new(), |name| format!(" named {name:?}"));
        format!("No process{named} that you may see has opened a socket under Shunt.")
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

/// Compares names, allowing for the kernel cutting a program's name to 15 bytes.
fn is_named(program: &str, name: &str) -> bool {
    const KEPT_LEN: usize = 15;
    program == name || program.len() == KEPT_LEN && name.starts_with(program)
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
pub(crate) struct Rates {
    earlier: Vec<Snapshot>,
    then: Instant,
}

impl Rates {
    pub(crate) fn start(selection: &Selection) -> Result<Self> {
        Ok(Self { earlier: selection.since_start()?, then: Instant::now() })
    }

    /// Takes a snapshot in which each total is replaced by its rate since the last call.
    pub(crate) fn next(&mut self, selection: &Selection) -> Result<Vec<Snapshot>> {
        let Self { earlier, then } = std::mem::replace(self, Self::start(selection)?);
        let seconds = (self.then - then).as_secs_f64();
        let rates: Vec<_> = self.earlier.iter().map(Snapshot::clone).collect();
        for rate in &rates {
            if let Some(earlier) = earlier.iter().find(|earlier| earlier.pid == rate.pid) {
                rate.subtract(earlier);
            }
            divide([&rate.process], seconds);
            divide(rate.sockets.iter().chain([&rate.totals]), seconds);
            divide(&rate.rings, seconds);
            divide(&rate.multiplexers, seconds);
        }
        Ok(rates)
    }
}

fn divide<'a, R: Record>(records: impl IntoIterator<Item = &'a R>, seconds: f64) {
    for record in records {
        for Field { of, .. } in R::totals() {
            of(record).set((of(record).get() as f64 / seconds).round() as u64);
        }
    }
}
