//! `shunt rdma write-ring`: random updates through the rings, compared with a plain copy.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use fastrand::Rng;
use serde_json::json;
use shunt_rdma::{
    Adapter, Api, Buffer, DeviceBuffer, Doorbell, PeerAccess, Remote, RingOptions, Rings,
    WriteRings,
};

use super::{Common, gigabits_per_second};

/// A steering table's entry.
const ENTRY: usize = 64;
/// A thread's table holds this many of the largest send.
const SENDS_PER_TABLE: usize = 8;
/// The longest update is this many of them.
const SENDS_PER_UPDATE: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Updates in all
    #[arg(short = 'n', long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    updates: u32,
    /// Threads that make them; each has its own table, and uses one ring
    #[arg(short, long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    threads: u8,
    /// Rings [default: one for each thread]
    #[arg(short, long)]
    rings: Option<usize>,
    /// One WQE in this many asks for a completion
    #[arg(long, value_name = "N", default_value_t = RingOptions::default().signal_every)]
    signal_every: u32,
    /// A longer update goes in chunks
    #[arg(long, value_name = "BYTES", default_value_t = 4096, value_parser = value_parser!(u32).range(64..=1 << 20))]
    largest_send: u32,
    /// How the doorbell is mapped [default: cached, if the host can]
    #[arg(long, value_parser = doorbell())]
    doorbell: Option<Doorbell>,
    /// Write to the card's own memory; each thread takes 16 times the largest send of it
    #[arg(long)]
    device_memory: bool,
    /// Chooses the updates
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    common: Common,
}

/// The memory that the rings write.
enum Target {
    Host(Buffer),
    Device(DeviceBuffer),
}

impl Target {
    fn new(adapter: &Adapter, len: usize, is_on_device: bool) -> shunt_rdma::Result<Self> {
        let peers = PeerAccess { read: true, write: true };
        match is_on_device {
            true => adapter.device_buffer(len, peers).map(Self::Device),
            false => adapter.buffer(len, peers).map(Self::Host),
        }
    }

    fn remote(&self) -> Remote {
        match self {
            Self::Host(buffer) => buffer.remote(),
            Self::Device(buffer) => buffer.remote(),
        }
    }

    /// At least its first `len` bytes.
    fn contents(&self, len: usize) -> shunt_rdma::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self {
            Self::Host(buffer) => buffer.read(0, &mut bytes).map(|()| bytes),
            Self::Device(buffer) => Ok(buffer.contents()),
        }
    }
}

/// One thread's share of the work.
struct Writer<'a> {
    rings: &'a WriteRings,
    ring: usize,
    largest_send: usize,
    /// Two tables: the first is written through `ring`, the second through all rings.
    target: Remote,
    copy: &'a mut [u8],
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        let (threads, largest_send) = (usize::from(self.threads), self.largest_send as usize);
        let options = RingOptions {
            rings: self.rings.unwrap_or(threads),
            signal_every: self.signal_every,
            largest_send,
            doorbell: self.doorbell,
            timeout: self.common.timeout,
        };
        let adapter = Adapter::open(&self.common.selection(), Api::Devx)?;
        let share = 2 * SENDS_PER_TABLE * largest_send;
        let target = Target::new(&adapter, threads * share, self.device_memory)?;
        let rings = WriteRings::new(&adapter, &options)?;
        let mut copy = vec![0; threads * share];

        let (start, mut random) = (Instant::now(), Rng::with_seed(self.seed));
        let bytes = std::thread::scope(|scope| {
            let mut running = Vec::new();
            for (index, copy) in copy.chunks_mut(share).enumerate() {
                let (ring, target) = (index % options.rings, target.remote().at(index * share));
                let writer = Writer { rings: &rings, ring, largest_send, target, copy };
                let (updates, random) = ((self.updates as usize + index) / threads, random.fork());
                let thread = std::thread::Builder::new()
                    .spawn_scoped(scope, move || writer.run(updates, random));
                running.push(thread.context("cannot start a thread")?);
            }
            let join = |thread: std::thread::ScopedJoinHandle<'_, shunt_rdma::Result<u64>>| {
                Ok(thread.join().map_err(|_| anyhow!("a thread panicked"))??)
            };
            running.into_iter().map(join).sum::<Result<u64>>()
        })?;
        rings.drain()?;
        let elapsed = start.elapsed();

        let found = target.contents(copy.len())?;
        if let Some(offset) = found.iter().zip(&copy).position(|(found, copy)| found != copy) {
            bail!("the target differs from a plain copy at byte {offset} (seed {})", self.seed);
        }
        let (updates, count) = (self.updates, options.rings);
        let (rate, gigabits) =
            (f64::from(updates) / elapsed.as_secs_f64(), gigabits_per_second(bytes, elapsed));
        let doorbell = if rings.doorbell() == Doorbell::Cached { "cached" } else { "uncached" };
        let loopback = if rings.is_loopback_forced() { "forced" } else { "addressed" };
        let text = if self.common.json {
            let report = json!({
                "device": adapter.device(), "port": adapter.port(), "loopback": loopback,
                "doorbell": doorbell, "rings": count, "threads": threads, "updates": updates,
                "bytes": bytes, "seconds": elapsed.as_secs_f64(), "updates_per_second": rate,
                "gbit_per_second": gigabits,
            });
            report.to_string()
        } else {
            format!(
                "{adapter}\nrings: {count}, threads: {threads}, loopback: {loopback}, doorbell: {doorbell}\n\
                 {updates} updates in {elapsed:.3?}: {rate:.0} a second, {gigabits:.3} Gbit/s\n\
                 passed: the target equals a plain copy"
            )
        };
        Ok(writeln!(std::io::stdout(), "{text}")?)
    }
}

impl Writer<'_> {
    /// Returns the bytes written. Most updates are an entry or less, as in steering.
    fn run(self, updates: usize, mut random: Rng) -> shunt_rdma::Result<u64> {
        let (table, longest) = (self.copy.len() / 2, SENDS_PER_UPDATE * self.largest_send);
        let mut noise = vec![0; 2 * longest];
        random.fill(&mut noise);
        let mut total = 0;
        for _ in 0..updates {
            let (len, repeats) = match random.u8(..100) {
                0..80 => (random.usize(1..=ENTRY), 1),
                80..96 => (random.usize(ENTRY..=self.largest_send), 1),
                96..98 => (random.usize(self.largest_send..=longest), 1),
                _ => (ENTRY, random.usize(1..=longest / ENTRY)),
            };
            let (rings, base) = match random.u8(..50) {
                0 => (Rings::All, table),
                _ => (Rings::One(self.ring), 0),
            };
            let offset = base + random.usize(..=table - len * repeats);
            let bytes = &noise[random.usize(..longest)..][..len];
            match repeats {
                1 => self.rings.write(rings, self.target.at(offset), bytes)?,
                _ => self.rings.fill(rings, self.target.at(offset), bytes, repeats)?,
            }
            let places = self.copy[offset..].chunks_exact_mut(len).take(repeats);
            places.for_each(|place| place.copy_from_slice(bytes));
            total += (len * repeats) as u64;
        }
        Ok(total)
    }
}

fn doorbell() -> impl TypedValueParser<Value = Doorbell> {
    PossibleValuesParser::new(["cached", "uncached"])
        .map(|name| if name == "cached" { Doorbell::Cached } else { Doorbell::Uncached })
}
