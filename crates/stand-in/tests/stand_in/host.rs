//! A private network namespace with a veth pair, and commands run on its cards.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use shunt_netns::{Veth, shell};

pub(crate) const MACS: [&str; 2] = ["02:00:00:00:00:01", "02:00:00:00:00:02"];

/// The calling thread's namespace, whose interfaces `wire1` and `wire2` are joined.
pub(crate) struct Host {
    pub(crate) directory: PathBuf,
}

impl Host {
    pub(crate) fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Veth::named("wire1", "wire2").in_one_namespace();
        shell("ip address add 10.0.1.1/24 dev wire1; ip address add 10.0.2.2/24 dev wire2");
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let directory =
            std::env::temp_dir().join(format!("stand-in-{}-{number}", std::process::id()));
        fs::create_dir_all(directory.join("fabric")).unwrap();
        Self { directory }
    }

    /// Starts `command` with a card on `wire1` or `wire2`. Both are split at spaces.
    pub(crate) fn start(&self, side: u8, options: &str, command: &str) -> Running {
        let library = std::env::current_exe().unwrap().with_file_name("libshunt_stand_in.so");
        let state = self.directory.join(side.to_string());
        let child = Command::new("timeout")
            .args(["60", concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-model")])
            .args(["--interface", &format!("wire{side}"), "--library"])
            .arg(library)
            .arg("--dir")
            .arg(&state)
            .args(["--set", &format!("fabric={}/fabric", self.directory.display())])
            .args(options.split_whitespace())
            .arg("--")
            .args(command.split_whitespace())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Running { child, state }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}

pub(crate) struct Running {
    child: Child,
    state: PathBuf,
}

/// What a command printed, and the sums of its cards' status files.
pub(crate) struct Finished {
    pub(crate) succeeded: bool,
    pub(crate) output: String,
    pub(crate) status: BTreeMap<String, u64>,
}

impl Running {
    pub(crate) fn status(&self) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        for file in fs::read_dir(self.state.join("status")).into_iter().flatten() {
            for line in fs::read_to_string(file.unwrap().path()).unwrap().lines() {
                if let Some((name, Ok(value))) =
                    line.split_once('=').map(|(name, value)| (name, value.parse::<u64>()))
                {
                    *sums.entry(name.to_owned()).or_default() += value;
                }
            }
        }
        sums
    }

    pub(crate) fn wait(mut self) -> Finished {
        let text = |pipe: &mut dyn std::io::Read| std::io::read_to_string(pipe).unwrap();
        let output =
            text(self.child.stdout.as_mut().unwrap()) + &text(self.child.stderr.as_mut().unwrap());
        Finished { succeeded: self.child.wait().unwrap().success(), output, status: self.status() }
    }

    #[track_caller]
    pub(crate) fn succeed(self) -> Finished {
        let finished = self.wait();
        assert!(finished.succeeded && finished.status["violations"] == 0, "{}", finished.output);
        finished
    }
}
