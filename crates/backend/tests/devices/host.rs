//! A private host whose interfaces `near` and `far`, the ends of a veth, each have a card.
//!
//! The real libibverbs and libmlx5 drive the cards, which are the model behind its stand-in.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use shunt_backend::{Backend, OpenError};
use shunt_device::{Checksum, Delivery, Doorbell, FlowKey, Frame, SendError};
use shunt_netlink::{Link, Netlink};
use shunt_netns::{Veth, eventually};
use shunt_settings::{DeviceChoice, Settings};

use crate::frames::*;

pub(crate) const BOTH: [DeviceChoice; 2] = [DeviceChoice::Mlx5, DeviceChoice::Verbs];

/// Moves this thread to a new network namespace with the veth in it.
pub(crate) fn make_wire() {
    Veth::named("near", "far").in_one_namespace();
}

pub(crate) fn link(name: &str) -> Link {
    Netlink::open().unwrap().links().unwrap().into_iter().find(|link| link.name == name).unwrap()
}

pub(crate) struct Host {
    pub(crate) directory: PathBuf,
}

impl Host {
    /// Runs the calling test again, in a process that has the cards, and there calls `test`.
    pub(crate) fn run(options: &[&str], test: impl FnOnce(&Self)) {
        if let Some(directory) = std::env::var_os("SHUNT_TEST_CARD_DIR") {
            let host = Self { directory: directory.into() };
            test(&host);
            for status in host.statuses() {
                assert_eq!((status["violations"], status["objects"]), (0, 0), "{status:?}");
            }
            return;
        }
        make_wire();
        let program = std::env::current_exe().unwrap();
        let output =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/with-model"))
                .args(["--interface", "near", "--interface", "far", "--library"])
                .arg(program.with_file_name("libshunt_stand_in.so"))
                .args(options)
                .arg("--")
                .arg(&program)
                .args(["--exact", std::thread::current().name().unwrap()])
                .output()
                .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains("1 passed"), "{text}");
    }

    /// Changes the cards. They obey within moments, and before their next command.
    pub(crate) fn append(&self, words: &str) {
        let mut file = File::options().append(true).open(self.directory.join("control")).unwrap();
        file.write_all(format!("{words}\n").as_bytes()).unwrap();
    }

    /// Changes the near card alone.
    pub(crate) fn control(&self, words: &str) {
        let words: Vec<_> = words.split_whitespace().map(|word| format!("mlx5_0:{word}")).collect();
        self.append(&words.join(" "));
    }

    /// Sets the control `word` to a new file of this host's.
    pub(crate) fn share_file(&self, word: &str, name: &str) -> PathBuf {
        let path = self.directory.join(name);
        self.append(&format!("{word}={}", path.display()));
        path
    }

    /// What each context so far has held and done, oldest first.
    pub(crate) fn statuses(&self) -> Vec<HashMap<String, u64>> {
        let path = |number| self.directory.join(format!("status/{}.{number}", std::process::id()));
        let parse = |text: String| {
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs.filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?))).collect()
        };
        (0..).map_while(|number| fs::read_to_string(path(number)).ok()).map(parse).collect()
    }

    /// A figure of the newest context.
    pub(crate) fn status(&self, name: &str) -> u64 {
        self.statuses().last().unwrap()[name]
    }

    pub(crate) fn open(&self, name: &str, device: DeviceChoice) -> Result<Backend, OpenError> {
        Backend::open(&link(name), &settings(device))
    }

    /// Checks that `mlx5` and `verbs` send the same frames, whatever the card wants inline. `send`
    /// is given a name for its capture file, and returns what reached the wire.
    pub(crate) fn assert_same_wire(&self, send: fn(&Self, DeviceChoice, &str) -> Vec<Vec<u8>>) {
        for min_inline in [0, 18] {
            self.control(&format!("min_inline={min_inline}"));
            let [ours, theirs] =
                BOTH.map(|device| send(self, device, &format!("{device:?}{min_inline}")));
            assert_eq!(ours.len(), theirs.len());
            ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        }
    }

    /// The near device, opened last, and the far one, each steering what the other sends.
    pub(crate) fn pair(&self, device: DeviceChoice) -> Pair {
        let far = self.open("far", DeviceChoice::Mlx5).unwrap();
        Pair::new(self.open("near", device).unwrap(), far)
    }
}

pub(crate) fn settings(device: DeviceChoice) -> Settings {
    Settings { device, send_queue: 32, receive_queue: 64, ..Settings::default() }
}

/// The frames in a capture file.
pub(crate) fn captured(path: &Path) -> Vec<Vec<u8>> {
    let bytes = fs::read(path).unwrap();
    let mut rest = bytes.get(24..).unwrap_or_default();
    std::iter::from_fn(|| {
        let (record, after) = rest.split_first_chunk::<16>()?;
        let len = u32::from_ne_bytes(record[8..12].try_into().unwrap());
        let (frame, after) = after.split_at_checked(len as usize)?;
        rest = after;
        Some(frame.to_vec())
    })
    .collect()
}

/// Queues a frame as soon as there is room.
pub(crate) fn queue(device: &mut Backend, frame: &Frame<'_>) {
    eventually(|| {
        Some(device.send(frame, Doorbell::Later)).filter(|outcome| *outcome != Err(SendError::Full))
    })
    .unwrap();
}

pub(crate) fn send(device: &mut Backend, talk: Talk, from: u8, payload: &[u8]) {
    queue(device, &talk.frame(&talk.headers(from, payload.len(), 0), payload));
    device.flush();
}

#[track_caller]
pub(crate) fn receive(device: &mut Backend) -> (Vec<u8>, Checksum) {
    let first_look = eventually(|| device.peek().map(|frame| frame.bytes.to_vec()));
    let frame = device.receive().unwrap();
    assert_eq!(frame.bytes, first_look, "peeking must neither move on nor change the frame");
    (frame.bytes, frame.checksum)
}

/// Returns once the card has obeyed the controls so far, which it does before any command.
pub(crate) fn synchronise(device: &mut Backend) {
    let flow = FlowKey { remote: None, ..TCP.flow() };
    if device.steer(&flow, Delivery::Exclusive, 99).is_ok() {
        device.unsteer(&flow).unwrap();
    }
}

pub(crate) struct Pair {
    pub(crate) near: Backend,
    pub(crate) far: Backend,
}

impl Pair {
    pub(crate) fn new(mut near: Backend, mut far: Backend) -> Self {
        for (tag, talk) in (1..).zip(TALKS) {
            near.steer(&talk.flow(), Delivery::Exclusive, tag).unwrap();
            let back = FlowKey::new(talk.protocol, talk.address(FAR), Some(talk.address(NEAR)));
            far.steer(&back, Delivery::Exclusive, tag).unwrap();
        }
        Self { near, far }
    }

    /// Checks that short and long frames of every kind pass each way.
    #[track_caller]
    pub(crate) fn assert_carries(&mut self) {
        for (talk, len) in TALKS.into_iter().flat_map(|talk| [(talk, 64), (talk, 1400)]) {
            let payload = pattern(len, len);
            send(&mut self.near, talk, NEAR, &payload);
            assert_eq!(receive(&mut self.far).0, talk.on_wire(NEAR, &payload));
            send(&mut self.far, talk, FAR, &payload);
            assert_eq!(receive(&mut self.near).0, talk.on_wire(FAR, &payload));
        }
    }
}
