//! The kernel, this user's privileges, memory, rdma-core and Shunt's own files.

use std::ffi::CStr;
use std::path::Path;

use anyhow::Result;
use rustix::fs::Access;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use shunt_settings::{DeviceChoice, Parsed, Settings};
use shunt_verbs::Sysfs;

use super::findings::Findings;
use super::findings::Level::{Note, Problem, Warning};
use crate::{config, library};

const OLDEST_TESTED_KERNEL: (u32, u32) = (6, 1);
/// Enough for a few rings at the default queue sizes.
const ENOUGH_LOCKED_MEMORY: u64 = 64 << 20;
pub(super) const GRANT: &str = "run it as root, or with ambient capabilities: AmbientCapabilities= in a \
    systemd unit, --cap-add in Docker, or setpriv --ambient-caps";

pub(super) fn check(parsed: &Parsed, findings: &mut Findings) -> Result<()> {
    let has_card = !Sysfs::default().is_empty();
    let held = rustix::thread::capabilities(None)?.effective;
    kernel(findings);
    installation(parsed, findings);
    match missing_capabilities(held, &parsed.settings) {
        None => findings.ok("capabilities", "this user has the capabilities that Shunt needs"),
        Some(missing) => {
            findings.add(Problem, "capabilities", format!("this user lacks {missing}"), GRANT)
        }
    }
    user_namespace("self", findings);
    locked_memory(held, has_card, findings);
    huge_pages(findings);
    rdma_core(has_card, findings);
    Ok(())
}

/// The capabilities that the device in `settings` needs and `held` lacks, by name.
pub(super) fn missing_capabilities(held: CapabilitySet, settings: &Settings) -> Option<String> {
    let loads_bpf = match settings.device {
        DeviceChoice::Auto => Sysfs::default().is_empty(),
        DeviceChoice::Mlx5 | DeviceChoice::Verbs => false,
        DeviceChoice::Packet | DeviceChoice::Xdp | DeviceChoice::Model => true,
    };
    let may_load_bpf = held.intersects(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN);
    let missing = [
        ("CAP_NET_RAW", !held.contains(CapabilitySet::NET_RAW)),
        ("CAP_NET_ADMIN", !held.contains(CapabilitySet::NET_ADMIN)),
        ("CAP_BPF", loads_bpf && !may_load_bpf),
    ];
    let names: Vec<_> =
        missing.iter().filter(|(_, missing)| *missing).map(|(name, _)| *name).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

pub(super) fn user_namespace(process: &str, findings: &mut Findings) {
    let map = std::fs::read_to_string(format!("/proc/{process}/uid_map"));
    if map.is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"])) {
        findings.add(
            Problem,
            "user_namespace",
            "capabilities in a user namespace do not reach the host's network or its RDMA cards, nor load BPF",
            "leave the namespace: PrivateUsers=no in a systemd unit, --userns=host in Docker, and no rootless container",
        );
    }
}

fn kernel(findings: &mut Findings) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_TESTED_KERNEL {
        return findings.ok("kernel", format!("Linux {release}"));
    }
    let (major, minor) = OLDEST_TESTED_KERNEL;
    let message =
        format!("Linux {release} is older than any that Shunt has been tested on; it needs 5.14");
    findings.add(Warning, "kernel", message, format!("use Linux {major}.{minor} or later"));
}

fn installation(parsed: &Parsed, findings: &mut Findings) {
    match library::find() {
        Ok(path) => findings.ok("library", format!("the library is {}", path.display())),
        Err(error) => {
            findings.add(Problem, "library", error.to_string(), "install it beside the command")
        }
    }
    for mistake in config::mistakes(parsed) {
        findings.add(Problem, "settings", mistake, "correct it; `shunt config` shows the result");
    }
    let closed = |it: &&Path| {
        it.ancestors()
            .find(|it| it.exists())
            .is_some_and(|it| rustix::fs::access(it, Access::WRITE_OK).is_err())
    };
    if let Some(directory) = parsed.settings.stats_dir.as_deref().filter(closed) {
        let message = format!(
            "{} is not writable, so `shunt stats` finds counters only through /proc",
            directory.display()
        );
        findings.add(Warning, "stats_dir", message, "set SHUNT_STATS_DIR to a writable tmpfs");
    }
}

fn locked_memory(held: CapabilitySet, has_card: bool, findings: &mut Findings) {
    let limit =
        getrlimit(Resource::Memlock).current.filter(|_| !held.contains(CapabilitySet::IPC_LOCK));
    match limit.filter(|limit| *limit < ENOUGH_LOCKED_MEMORY) {
        None => findings.ok("locked_memory", "enough memory can be locked"),
        Some(limit) => findings.add(
            if has_card { Warning } else { Note },
            "locked_memory",
            format!(
                "only {} KiB can be locked; a card's or AF_XDP's buffers may not fit",
                limit >> 10
            ),
            "ulimit -l unlimited, LimitMEMLOCK=infinity in a systemd unit, or grant CAP_IPC_LOCK",
        ),
    }
}

fn huge_pages(findings: &mut Findings) {
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    match proc_field(&memory, "HugePages_Free").filter(|free| *free != "0") {
        Some(free) => findings.ok("huge_pages", format!("{free} huge pages are free")),
        None => findings.add(
            Note,
            "huge_pages",
            "no huge page is free, so a card's buffers go on ordinary pages",
            "sysctl -w vm.nr_hugepages=64",
        ),
    }
}

fn rdma_core(has_card: bool, findings: &mut Findings) {
    let loads = |name: &CStr| {
        // SAFETY: the name is a C string, and rdma-core's initialisers only register providers.
        !unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }.is_null()
    };
    match [c"libibverbs.so.1", c"libmlx5.so.1"].into_iter().find(|name| !loads(name)) {
        None => findings.ok("rdma_core", "rdma-core is installed"),
        Some(name) => findings.add(
            if has_card { Problem } else { Note },
            "rdma_core",
            format!("{} does not load; only RDMA cards need it", name.to_string_lossy()),
            "apt install libibverbs1 ibverbs-providers",
        ),
    }
    if !has_card {
        return;
    }
    let nodes = std::fs::read_dir("/dev/infiniband").into_iter().flatten().flatten();
    let mut nodes = nodes.filter(|node| node.file_name().as_encoded_bytes().starts_with(b"uverbs"));
    if !nodes
        .any(|node| rustix::fs::access(node.path(), Access::READ_OK | Access::WRITE_OK).is_ok())
    {
        findings.add(
            Warning,
            "uverbs",
            "there is an RDMA card, but no /dev/infiniband/uverbs* that this user can open",
            "modprobe ib_uverbs; in a container, add --device /dev/infiniband",
        );
    }
}

/// The value of `name` in a file such as `/proc/meminfo`, without any unit.
pub(super) fn proc_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    rest.split_whitespace().next()
}
