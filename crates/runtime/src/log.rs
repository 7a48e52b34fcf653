//! Where `tracing` events go: one line each, to stderr or the log file, never to stdout.

pub mod standard_error;

use std::fmt::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::process::{Resource, getrlimit};
use shunt_settings::{PathTemplate, Settings};
use shunt_sys::{Errno, Transient};
use tracing::field::Field;
use tracing::level_filters::LevelFilter as Filter;
use tracing::{Event, Metadata, Subscriber, span};

use crate::process::own_pid;

/// In the order of [`shunt_settings::LogLevel`].
const LEVELS: [Filter; 6] =
    [Filter::OFF, Filter::ERROR, Filter::WARN, Filter::INFO, Filter::DEBUG, Filter::TRACE];

/// Starts logging, which includes any panic's message.
pub(crate) fn start(settings: &Settings) {
    standard_error::start();
    let details = settings.vma_options.log_details.map_or(0, |it| usize::from(it) + 1).into();
    let level = AtomicUsize::new(settings.log_level as usize);
    let log = Log { level, details, file: settings.log_file.clone() };
    let _ = tracing::subscriber::set_global_default(log);
    tracing::info!("version {} is loaded into process {}", env!("CARGO_PKG_VERSION"), own_pid());
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.to_string().replace('\n', " ");
        tracing::error!("internal error, so sockets return to the kernel: {message}");
    }));
}

/// Applies the log level and detail that the `shunt` command has written to the process's counters.
pub(crate) fn follow_requests(counters: &shunt_stats::Process) {
    let [level, details] = [&counters.log_level, &counters.log_details].map(|it| it.get() as usize);
    let level = level.wrapping_sub(1);
    let changed = tracing::dispatcher::get_default(|dispatch| {
        dispatch.downcast_ref::<Log>().is_some_and(|log| {
            if details != 0 {
                log.details.store(details, Relaxed);
            }
            level < LEVELS.len() && log.level.swap(level, Relaxed) != level
        })
    });
    if changed {
        shunt_sys::panics::trap("service");
        tracing::callsite::rebuild_interest_cache();
        tracing::info!("the log level is now {}", LEVELS[level]);
    }
}

struct Log {
    /// An index into [`LEVELS`].
    level: AtomicUsize,
    /// One more than libvma's `LOG_DETAILS`, or 0 to go by the level.
    details: AtomicUsize,
    file: Option<PathTemplate>,
}

impl Log {
    fn level(&self) -> Filter {
        LEVELS[self.level.load(Relaxed)]
    }

    fn prefix(&self, pid: i32) -> String {
        let thread = || rustix::thread::gettid().as_raw_pid();
        match self.details.load(Relaxed) {
            0 if self.level() > Filter::INFO => format!("shunt[{pid}]:"),
            0 | 1 => "shunt:".into(),
            2 => format!("shunt[tid={}]:", thread()),
            3 => format!("shunt[pid={pid} tid={}]:", thread()),
            _ => {
                let seconds = shunt_sys::realtime_nanos() as f64 / 1e9;
                format!("shunt[time={seconds:.6} pid={pid} tid={}]:", thread())
            }
        }
    }

    /// Opens the file for each line: lines are rare, and a forked child then has nothing to close.
    fn append(path: &PathBuf, line: &str) -> shunt_sys::Result<usize> {
        let flags =
            OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NOCTTY;
        let file = Transient::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o644))?);
        write_within_limit(file.as_fd(), line.as_bytes())
    }
}

/// Writes nothing to a file that has reached the process's limit, which would raise `SIGXFSZ`.
fn write_within_limit(fd: BorrowedFd<'_>, line: &[u8]) -> shunt_sys::Result<usize> {
    let status = rustix::fs::fstat(fd)?;
    let end = (status.st_size as u64).max(rustix::fs::tell(fd).unwrap_or(0)) + line.len() as u64;
    if FileType::from_raw_mode(status.st_mode).is_file()
        && getrlimit(Resource::Fsize).current.is_some_and(|limit| end > limit)
    {
        return Err(Errno::FBIG);
    }
    rustix::io::write(fd, line)
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.level() >= *metadata.level()
    }

    fn max_level_hint(&self) -> Option<Filter> {
        Some(self.level())
    }

    fn event(&self, event: &Event<'_>) {
        let pid = own_pid();
        let mut line = self.prefix(pid);
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => _ = write!(line, " {value:?}"),
            name => _ = write!(line, " {name}={value:?}"),
        });
        if let Some(path) = self.file.as_ref().map(|file| file.for_process(pid as u32)) {
            let Err(error) = Self::append(&path, &format!("{line}\n")) else { return };
            let _ = write!(line, " (cannot write {}: {error})", path.display());
        }
        line.push('\n');
        standard_error::write(line.as_bytes());
    }

    // Shunt logs events only, so spans need no identity.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
