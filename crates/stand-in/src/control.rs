//! How tests control the card: `NAME=VALUE` words in the environment and in the control file.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use rustix::fs::{Mode, OFlags};
use shunt_model::{Config, Fault};
use shunt_sys::HiddenFd;

use crate::pages::LARGEST_DEVICE_MEMORY;

/// What `scripts/with-model` passes down.
pub(crate) struct Environment {
    pub(crate) directory: PathBuf,
    pub(crate) words: String,
}

impl Environment {
    pub(crate) fn read() -> Option<Self> {
        let directory = std::env::var_os("SHUNT_TEST_CARD_DIR")?.into();
        Some(Self { directory, words: std::env::var("SHUNT_TEST_CARD").unwrap_or_default() })
    }
}

/// The card's configuration. README.md describes each field under its control word.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) card: Config,
    pub(crate) burst: bool,
    pub(crate) checksum: bool,
    pub(crate) raw_packet: bool,
    pub(crate) devx: bool,
    pub(crate) counter: bool,
    /// A read of that counter waits for the frames that have arrived.
    pub(crate) counter_flushes: bool,
    pub(crate) matchers: bool,
    pub(crate) moderation: bool,
    pub(crate) striding: bool,
    pub(crate) device_memory: usize,
    /// Other processes hold all of the device memory.
    pub(crate) device_memory_taken: bool,
    pub(crate) refuse_striding: bool,
    pub(crate) lag: bool,
    pub(crate) failed_lag_port: u8,
    pub(crate) forced_loopback: bool,
    pub(crate) isolated_vl: bool,
    pub(crate) timestamp_format: u8,
    pub(crate) most_wqes: u32,
    pub(crate) most_cqes: u32,
    pub(crate) most_segments: u32,
    pub(crate) largest_wqe: u16,
    pub(crate) refuse_cq_above: u32,
    pub(crate) lockable: u64,
    /// Counts set-up calls down to the one that must fail. 0 means none.
    pub(crate) fail_call: u32,
    pub(crate) late: Option<u64>,
    pub(crate) hold: bool,
    pub(crate) hold_rules: bool,
    pub(crate) spin: bool,
    pub(crate) capture: Option<PathBuf>,
    pub(crate) cable: Option<PathBuf>,
    pub(crate) fabric: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            card: Config { concurrent: true, ..Config::default() },
            burst: true,
            checksum: true,
            raw_packet: true,
            devx: true,
            counter: true,
            counter_flushes: true,
            matchers: true,
            moderation: true,
            striding: true,
            device_memory: LARGEST_DEVICE_MEMORY / 2,
            device_memory_taken: false,
            refuse_striding: false,
            lag: false,
            failed_lag_port: 0,
            forced_loopback: true,
            isolated_vl: true,
            timestamp_format: 0,
            most_wqes: 32768,
            most_cqes: (1 << 22) - 1,
            most_segments: 30,
            largest_wqe: 1024,
            refuse_cq_above: u32::MAX,
            lockable: u64::MAX,
            fail_call: 0,
            late: None,
            hold: false,
            hold_rules: false,
            spin: false,
            capture: None,
            cable: None,
            fabric: None,
        }
    }
}

impl Settings {
    /// Applies the words that are meant for `device`, and returns the faults among them.
    pub(crate) fn apply(&mut self, words: &str, device: &str) -> Result<Vec<Fault>, String> {
        let mut faults = Vec::new();
        for word in words.split_whitespace() {
            let (name, value) = word.split_once('=').unwrap_or((word, "1"));
            let (target, name) = name.split_once(':').unwrap_or((device, name));
            if target == device && self.set(name, value, &mut faults).is_none() {
                return Err(format!(
                    "`{word}` is not a control; crates/stand-in/README.md lists them"
                ));
            }
        }
        Ok(faults)
    }

    fn set(&mut self, name: &str, value: &str, faults: &mut Vec<Fault>) -> Option<()> {
        fn parse<T: FromStr>(value: &str) -> Option<T> {
            value.parse().ok()
        }
        let flag = || parse::<u8>(value).filter(|flag| *flag <= 1).map(|flag| flag == 1);
        match name {
            "min_inline" => self.card.min_inline = parse(value).filter(|n| matches!(n, 0 | 18))?,
            "refuse_multi_packet" => self.card.refuses_multi_packet = flag()?,
            "blueflame" => self.card.blueflame = flag()?,
            "max_tso" => self.card.lso_limit = parse(value).filter(|bytes| *bytes <= 1 << 18)?,
            "pacing" => self.card.pacing = flag()?,
            "clock" => self.card.timestamps = flag()?,
            "first_fragments" => self.card.first_fragments = flag()?,
            "burst" => self.burst = flag()?,
            "checksum" => self.checksum = flag()?,
            "raw_packet" => self.raw_packet = flag()?,
            "devx" => self.devx = flag()?,
            "counter" => self.counter = flag()?,
            "counter_flushes" => self.counter_flushes = flag()?,
            "matchers" => self.matchers = flag()?,
            "moderation" => self.moderation = flag()?,
            "striding" => self.striding = flag()?,
            "refuse_striding" => self.refuse_striding = flag()?,
            "device_memory" => {
                self.device_memory = parse(value).filter(|len| *len <= LARGEST_DEVICE_MEMORY)?
            }
            "device_memory_taken" => self.device_memory_taken = flag()?,
            "lag" => self.lag = flag()?,
            "failed_lag_port" => self.failed_lag_port = parse(value).filter(|port| *port <= 2)?,
            "forced_loopback" => self.forced_loopback = flag()?,
            "isolated_vl" => self.isolated_vl = flag()?,
            "ts_format" => self.timestamp_format = parse(value).filter(|format| *format <= 2)?,
            "max_qp_wr" => self.most_wqes = parse(value).filter(|n| (1..=32768).contains(n))?,
            "max_cqe" => self.most_cqes = parse(value).filter(|n| (1..1 << 22).contains(n))?,
            "max_sge" => self.most_segments = parse(value)?,
            "max_wqe" => self.largest_wqe = parse(value)?,
            "refuse_cq_above" => self.refuse_cq_above = parse(value)?,
            "memlock" => self.lockable = parse(value)?,
            "fail_call" => self.fail_call = parse(value)?,
            "late" => self.late = Some(parse(value)?).filter(|seed| *seed != 0),
            "hold" => self.hold = flag()?,
            "hold_rules" => self.hold_rules = flag()?,
            "spin" => self.spin = flag()?,
            "capture" => self.capture = Some(value.into()),
            "cable" => self.cable = Some(value.into()),
            "fabric" => self.fabric = Some(value.into()),
            _ => faults.push(match name {
                "send_error" => Fault::SendError(parse(value).filter(|syndrome| *syndrome != 0)?),
                "receive_error" => {
                    Fault::ReceiveError(parse(value).filter(|syndrome| *syndrome != 0)?)
                }
                "qp_fatal" => Fault::QpFatal,
                "drop_sent" => Fault::DropSent(parse(value)?),
                "drop_received" => Fault::DropReceived(parse(value)?),
                "corrupt_received" => Fault::CorruptReceived,
                "port_down" => Fault::PortDown,
                "port_up" => Fault::PortUp,
                "fatal" => Fault::Fatal,
                _ => return None,
            }),
        }
        Some(())
    }
}

/// A file to which tests append lines of words.
pub(crate) struct ControlFile {
    file: HiddenFd,
    unfinished: Vec<u8>,
}

impl ControlFile {
    pub(crate) fn open(path: &Path) -> shunt_sys::Result<Self> {
        let file = HiddenFd::new(rustix::fs::open(path, OFlags::RDONLY, Mode::empty())?)?;
        Ok(Self { file, unfinished: Vec::new() })
    }

    /// The whole lines that are new since the last call.
    pub(crate) fn new_lines(&mut self) -> String {
        let mut piece = [0; 512];
        while let Ok(len @ 1..) = rustix::io::read(&self.file, &mut piece) {
            self.unfinished.extend_from_slice(&piece[..len]);
        }
        let whole = self.unfinished.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        String::from_utf8_lossy(self.unfinished.drain(..whole).as_slice()).into_owned()
    }
}
