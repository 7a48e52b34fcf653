//! `shunt dump`: a process's accelerated frames as pcapng.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shunt_device::{ETHERNET_HEADER_LEN, checksum};
use shunt_stats::{Direction, Packet};

use crate::interrupt;
use crate::stats::Selection;

/// The ring holds 8 MiB, so this keeps up with bursts of several gigabytes a second.
const IDLE_PAUSE: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The process
    #[arg(short, long)]
    pid: u32,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,
    /// Stop after this many packets, not only at Ctrl-C or the process's end
    #[arg(short, long)]
    count: Option<usize>,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        let readers = Selection { pid: Some(self.pid), ..Selection::default() }.readers()?;
        let reader = readers.first().context("the process has ended")?;
        interrupt::catch();
        let mut tap = reader.tap()?;
        let mut file = Pcapng::start(BufWriter::new(output(&self.write)?))?;
        eprintln!("shunt: capturing from process {}", self.pid);
        let (limit, mut written) = (self.count.unwrap_or(usize::MAX), 0);
        while written < limit {
            // Asked first, so that one more look finds the last frames.
            let ending = interrupt::requested() || !reader.is_live();
            let packets = tap.take()?;
            let idle = packets.is_empty();
            for mut packet in packets.into_iter().take(limit - written) {
                finish_checksums(&mut packet);
                file.packet(&packet)?;
                written += 1;
            }
            file.out.flush()?;
            if ending {
                break;
            } else if idle {
                std::thread::sleep(IDLE_PAUSE);
            }
        }
        eprintln!("shunt: {written} packets written, {} left out to keep up", tap.dropped()?);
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

/// Fills in what a card does on the way out, or would have for a frame that crossed no wire.
fn finish_checksums(packet: &mut Packet) {
    if let Some(ip) = packet.bytes.get_mut(ETHERNET_HEADER_LEN..)
        && (packet.direction == Direction::Out || checksum::is_unfinished(ip))
    {
        checksum::finish_packet(ip);
    }
}

/// Writes one section of draft-ietf-opsawg-pcapng, little-endian.
struct Pcapng<W> {
    out: W,
    interfaces: Vec<String>,
}

impl<W: Write> Pcapng<W> {
    fn start(out: W) -> io::Result<Self> {
        const SECTION_HEADER: u32 = 0x0a0d_0d0a;
        const BYTE_ORDER: [u8; 4] = 0x1a2b_3c4d_u32.to_le_bytes();
        const VERSION_1_0: [u8; 4] = [1, 0, 0, 0];
        const UNKNOWN_LENGTH: [u8; 8] = [0xff; 8];
        let mut file = Self { out, interfaces: Vec::new() };
        file.block(SECTION_HEADER, &[&BYTE_ORDER, &VERSION_1_0, &UNKNOWN_LENGTH], &[])
            .map(|()| file)
    }

    fn packet(&mut self, packet: &Packet) -> io::Result<()> {
        const ENHANCED_PACKET: u32 = 6;
        const FLAGS: u16 = 2;
        let len = packet.bytes.len() as u32;
        let interface = self.interface(&packet.interface)?;
        let fields = [interface, (packet.nanos >> 32) as u32, packet.nanos as u32, len, len];
        let direction = if packet.direction == Direction::In { 1 } else { 2 };
        let fields = fields.map(u32::to_le_bytes).concat();
        self.block(ENHANCED_PACKET, &[&fields, &packet.bytes], &[(FLAGS, &[direction, 0, 0, 0])])
    }

    /// The interface's number in the file, which describes it when it first appears.
    fn interface(&mut self, name: &str) -> io::Result<u32> {
        const INTERFACE_DESCRIPTION: u32 = 1;
        const ETHERNET_UNCUT: [u8; 8] = [1, 0, 0, 0, 0, 0, 0, 0];
        const NAME: u16 = 2;
        const NANOSECONDS: (u16, &[u8]) = (9, &[9]);
        if let Some(number) = self.interfaces.iter().position(|known| known == name) {
            return Ok(number as u32);
        }
        self.block(
            INTERFACE_DESCRIPTION,
            &[&ETHERNET_UNCUT],
            &[(NAME, name.as_bytes()), NANOSECONDS],
        )?;
        self.interfaces.push(name.into());
        Ok(self.interfaces.len() as u32 - 1)
    }

    fn block(&mut self, kind: u32, fields: &[&[u8]], options: &[(u16, &[u8])]) -> io::Result<()> {
        const END_OF_OPTIONS: (u16, &[u8]) = (0, &[]);
        let mut body = fields.concat();
        for (code, value) in options.iter().chain([&END_OF_OPTIONS]) {
            body.resize(body.len().next_multiple_of(4), 0);
            body.extend([*code, value.len() as u16].map(u16::to_le_bytes).as_flattened());
            body.extend(*value);
        }
        let len = (body.len() as u32 + 12).to_le_bytes();
        [&kind.to_le_bytes()[..], &len, &body, &len]
            .iter()
            .try_for_each(|it| self.out.write_all(it))
    }
}
