//! Runs a test again in a process that has a card.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use shunt_rdma::{Adapter, Api, PeerAccess, Selection};

pub(crate) const OPEN: PeerAccess = PeerAccess { read: true, write: true };
/// Longer than any test, so that only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(100);

/// Runs `test` with an InfiniBand card, which needs no interface and no privilege.
pub(crate) fn with_card(test: impl FnOnce()) {
    if env::var_os("SHUNT_TEST_CARD_DIR").is_some() {
        return test();
    }
    let (program, thread) = (env::current_exe().unwrap(), std::thread::current());
    let name = thread.name().unwrap();
    let directory =
        env::temp_dir().join(format!("shunt-rdma-{}-{:?}", std::process::id(), thread.id()));
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-model"))
        .args(["--interface", "absent0", "--infiniband", "7", "--library"])
        .arg(program.with_file_name("libshunt_stand_in.so"))
        .arg("--dir")
        .args([&directory, Path::new("--"), &program])
        .args(["--exact", name, "--nocapture"])
        .output()
        .unwrap();
    let statuses = statuses(&directory);
    fs::remove_dir_all(directory).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!statuses.is_empty(), "the test opened no card");
    for status in statuses {
        assert!(status.lines().any(|line| line == "objects=0"), "a leak: {status}");
    }
}

pub(crate) fn open(api: Api) -> Adapter {
    Adapter::open(&Selection::default(), api).unwrap()
}

/// Gives the card a control word, and returns once it has taken effect.
pub(crate) fn control(adapter: &Adapter, word: &str) {
    let mut file = fs::File::options().append(true).open(directory().join("control")).unwrap();
    file.write_all(format!("{word}\n").as_bytes()).unwrap();
    // The card reads its controls before any command, even one that then fails.
    let _ = adapter.buffer(1, OPEN);
}

/// A counter of the process's only card.
pub(crate) fn counter(adapter: &Adapter, name: &str) -> u64 {
    control(adapter, "");
    let status = statuses(&directory()).concat();
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
        .unwrap()
}

fn directory() -> PathBuf {
    env::var_os("SHUNT_TEST_CARD_DIR").unwrap().into()
}

fn statuses(directory: &Path) -> Vec<String> {
    let files = fs::read_dir(directory.join("status")).into_iter().flatten();
    files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}
