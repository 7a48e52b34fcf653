//! `shunt dump`: the accelerated frames of a process and its workers, as pcapng.

mod filter;
mod taps;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shunt_device::{ETHERNET_HEADER_LEN, checksum};
use shunt_stats::{Direction, Packet};

use self::filter::Filter;
use self::taps::Taps;
use crate::interrupt;
use crate::pcapng::Pcapng;

/// The ring holds 8 MiB, so this keeps up with bursts of several gigabytes a second.
const IDLE_PAUSE: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The process; its descendants are followed too
    #[arg(short, long)]
    pid: u32,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Stop after this many packets, not only at Ctrl-C or when the processes have ended
    #[arg(short, long)]
    count: Option<usize>,
    #[command(flatten)]
    filter: Filter,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let mut taps = Taps::start(self.pid)?;
        let mut file = Pcapng::start(BufWriter::new(output(&self.write)?))?;
        // Catch signals only now. Opening a named pipe waits for its reader, and Ctrl-C must be
        // able to end that wait.
        interrupt::catch();
        taps.announce();
        let (limit, mut written) = (self.count.unwrap_or(usize::MAX), 0);
        while written < limit {
            // Check this before reading, so that the last pass still collects the final frames.
            let ending = interrupt::requested() || taps.is_over();
            let packets = taps.take()?;
            taps.announce();
            let idle = packets.is_empty();
            for mut packet in packets
                .into_iter()
                .filter(|it| self.filter.accepts(&it.bytes))
                .take(limit - written)
            {
                finish_checksums(&mut packet);
                file.packet(&packet)?;
                written += 1;
            }
            file.flush()?;
            if ending {
                break;
            } else if idle {
                std::thread::sleep(IDLE_PAUSE);
            }
        }
        eprintln!("shunt: {written} packets written, {} left out to keep up", taps.dropped()?);
        Ok(())
    }
}

fn output(path: &Path) -> Result<Box<dyn Write>> {
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "pcapng is binary; pipe it into `tshark -r -`");
        return Ok(Box::new(io::stdout()));
    }
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    Ok(Box::new(file.with_context(|| format!("cannot write {}", path.display()))?))
}

/// Fills in the checksums that the card would compute: on outgoing frames, and on incoming ones
/// that came over a veth.
fn finish_checksums(packet: &mut Packet) {
    if let Some(ip) = packet.bytes.get_mut(ETHERNET_HEADER_LEN..)
        && (packet.direction == Direction::Out || checksum::is_unfinished(ip))
    {
        checksum::finish_packet(ip);
    }
}
