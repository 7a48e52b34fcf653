//! Why one process is not accelerated.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::thread::CapabilitySet;
use shunt_settings::{Parsed, Settings};
use shunt_stats::{ReadError, Reason, Snapshot};
use shunt_sys::executable::{self, Obstacle};

use super::findings::Findings;
use super::findings::Level::{Note, Problem, Warning};
use super::host::{self, proc_field};
use crate::library;
use crate::run::GO_PROBLEM;
use crate::stats::{Selection, network_sockets, reason_name, reason_sentence};

const BEYOND_HELP: &str = "run it without Shunt, which cannot carry such sockets";

struct Process {
    directory: PathBuf,
    name: String,
    status: String,
    maps: String,
    parsed: Parsed,
}

pub(super) fn check(pid: u32, findings: &mut Findings) -> Result<()> {
    let process = Process::read(pid)?;
    if executable::is_go(&process.directory.join("exe")) {
        findings.add(Problem, "go", format!("{} {GO_PROBLEM}", process.name), BEYOND_HELP);
        return Ok(());
    }
    // These come before the counters, or a socket that opens meanwhile would seem to have no record.
    let mut beside_ring = if process.has_io_uring() { network_sockets(pid) } else { Vec::new() };
    let selection = Selection { pid: Some(pid), ..Selection::default() };
    let (snapshot, unreadable) = match selection.since_start() {
        Ok(mut snapshots) => (snapshots.pop(), None),
        Err(error) => (None, error.downcast::<ReadError>().ok()),
    };
    if snapshot.is_none() && unreadable.is_none() && !process.check_library(findings) {
        return Ok(());
    }
    for warning in &process.parsed.warnings {
        findings.add(Warning, "settings", warning.to_string(), "correct it; the default is in use");
    }
    let accelerated = snapshot.iter().flat_map(|it| &it.sockets).any(|it| it.accelerated());
    if !accelerated {
        process.check_privileges(findings);
        host::user_namespace(&pid.to_string(), findings);
    }
    let recorded: HashSet<_> =
        snapshot.iter().flat_map(|it| &it.sockets).map(|it| it.inode.get()).collect();
    let records_all = unreadable.is_none()
        && process.parsed.settings.stats_dir.is_some()
        && snapshot.as_ref().is_none_or(|it| !it.has_overflowed);
    beside_ring.retain(|inode| records_all && !recorded.contains(inode));
    process.check_unseen_calls(snapshot.as_ref(), accelerated, !beside_ring.is_empty(), findings);
    // If a ring has opened, any seccomp filter evidently allows what Shunt needs.
    if snapshot.as_ref().is_none_or(|it| it.rings.is_empty()) {
        process.check_seccomp(findings);
    }
    match (snapshot, unreadable) {
        (Some(snapshot), _) => sockets(&snapshot, findings),
        (None, Some(error)) => findings.add(
            Warning,
            "unreadable_counters",
            error.to_string(),
            "run this as root; after an upgrade of Shunt, restart the program",
        ),
        (None, None) => findings.add(
            Warning,
            "no_counters",
            format!("{} has the library, but publishes no counters", process.name),
            "check its children, SHUNT_STATS_DIR, and that it opens sockets through libc",
        ),
    }
    Ok(())
}

impl Process {
    fn read(pid: u32) -> Result<Self> {
        let directory = PathBuf::from(format!("/proc/{pid}"));
        ensure!(directory.exists(), "there is no process {pid}");
        let read = |name| {
            let context = || format!("cannot inspect process {pid} (try as root)");
            std::fs::read(directory.join(name)).with_context(context)
        };
        let text = |name| read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let environment = read("environ")?;
        let variables = environment.split(|byte| *byte == 0).filter_map(|entry| {
            let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
            Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
        });
        Ok(Self {
            name: text("comm")?.trim_end().into(),
            status: text("status")?,
            maps: text("maps")?,
            parsed: Settings::parse(variables),
            directory,
        })
    }

    /// Whether the library is in the process.
    fn check_library(&self, findings: &mut Findings) -> bool {
        if self.maps.contains(library::FILE_NAME) {
            return true;
        }
        let program = self.directory.join("exe");
        let Some(obstacle) = executable::linkage(&program).or_else(|| self.secure_start(&program))
        else {
            let message = format!("{} was not started with {}", self.name, library::FILE_NAME);
            let fix = "start it with `shunt run`; sudo and systemctl do not pass LD_PRELOAD on";
            findings.add(Problem, "not_preloaded", message, fix);
            return false;
        };
        let check = match obstacle {
            Obstacle::Static => "static",
            Obstacle::ThirtyTwoBit => "32_bit",
            Obstacle::FileCapabilities => "setcap",
            Obstacle::SetId => "setuid",
        };
        findings.add(
            Problem,
            check,
            format!("{} {}", self.name, obstacle.problem()),
            obstacle.fix(),
        );
        false
    }

    /// Why the program started in secure-execution mode (`AT_SECURE`), in which the loader ignores
    /// `LD_PRELOAD`.
    fn secure_start(&self, program: &Path) -> Option<Obstacle> {
        let secure = self.auxiliary(libc::AT_SECURE)? != 0;
        let capabilities = executable::has_capabilities(program);
        secure.then_some(if capabilities { Obstacle::FileCapabilities } else { Obstacle::SetId })
    }

    fn check_privileges(&self, findings: &mut Findings) {
        // With SHUNT_KEEP_CAPABILITIES, the capabilities need not be the main thread's.
        let threads =
            std::fs::read_dir(self.directory.join("task")).into_iter().flatten().flatten();
        let held = threads.filter_map(|thread| {
            let status = std::fs::read_to_string(thread.path().join("status")).ok()?;
            u64::from_str_radix(proc_field(&status, "CapPrm")?, 16).ok()
        });
        let held = CapabilitySet::from_bits_retain(held.fold(0, |all, bits| all | bits));
        let Some(missing) = host::missing_capabilities(held, &self.parsed.settings) else { return };
        if self.started_as_root() && proc_field(&self.status, "Uid") != Some("0") {
            let message = format!("{} gave up root, and with it {missing}", self.name);
            findings.add(
                Problem,
                "dropped_privileges",
                message,
                "start it with SHUNT_KEEP_CAPABILITIES=1",
            );
        } else {
            findings.add(
                Problem,
                "capabilities",
                format!("{} lacks {missing}", self.name),
                host::GRANT,
            );
        }
    }

    /// The auxiliary vector keeps the ids that the program had at its exec, also across a fork.
    fn started_as_root(&self) -> bool {
        self.auxiliary(libc::AT_EUID) == Some(0)
    }

    fn auxiliary(&self, key: u64) -> Option<u64> {
        let vector = std::fs::read(self.directory.join("auxv")).ok()?;
        let words: Vec<_> = vector.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        words.as_chunks().0.iter().find_map(|&[known, value]| (known == key).then_some(value))
    }

    fn has_io_uring(&self) -> bool {
        self.maps.contains("[io_uring]")
    }

    /// Looks for sockets whose data moves without libc. `ring_has_sockets` if it has an io_uring, and
    /// sockets that it did not make through libc.
    fn check_unseen_calls(
        &self,
        snapshot: Option<&Snapshot>,
        accelerated: bool,
        ring_has_sockets: bool,
        findings: &mut Findings,
    ) {
        let sockets = || snapshot.iter().flat_map(|it| &it.sockets);
        let any_has = |reason| sockets().any(|socket| socket.reason.get() == Some(reason));
        let (level, name) = (if accelerated { Warning } else { Problem }, &self.name);
        if any_has(Reason::RawCalls) {
            let message = format!("{name} makes system calls without libc, as Go code does");
            findings.add(level, "raw_calls", message, BEYOND_HELP);
        }
        let fix = "have it wait with epoll, and send and receive through libc";
        if ring_has_sockets || any_has(Reason::AsyncIo) {
            findings.add(
                level,
                "io_uring",
                format!("{name} serves sockets through io_uring or AIO"),
                fix,
            );
        } else if !accelerated && self.has_io_uring() {
            let message =
                format!("{name} has an io_uring; Shunt cannot carry sockets that it serves");
            findings.add(Note, "io_uring", message, fix);
        }
    }

    fn check_seccomp(&self, findings: &mut Findings) {
        if proc_field(&self.status, "Seccomp").is_some_and(|mode| mode != "0") {
            findings.add(
                Warning,
                "seccomp",
                format!(
                    "{} runs under a system call filter, which may refuse what Shunt needs",
                    self.name
                ),
                "allow bpf, capset, mbind, sched_setaffinity, AF_NETLINK, AF_PACKET and AF_XDP",
            );
        }
    }
}

fn sockets(snapshot: &Snapshot, findings: &mut Findings) {
    let status = snapshot.process.status.get();
    if !status.is_empty() {
        findings.add(
            Problem,
            "no_device",
            status,
            "`shunt doctor`, run as the program is, checks the host",
        );
    }
    let mut by_reason = BTreeMap::new();
    for socket in &snapshot.sockets {
        by_reason.entry(reason_name(socket)).or_insert_with(|| (0, reason_sentence(socket))).0 += 1;
    }
    let all = snapshot.sockets.len();
    for (name, (count, sentence)) in by_reason {
        let Some(name) = name else {
            findings.ok("accelerated", format!("{count} of {all} sockets accelerated"));
            continue;
        };
        let sentence = sentence.unwrap_or_default();
        let message = format!("{count} of {all} sockets on the kernel ({name}): {sentence}");
        findings.add(
            Note,
            "on_kernel",
            message,
            format!("`shunt stats --pid {}` lists them", snapshot.pid),
        );
    }
}
