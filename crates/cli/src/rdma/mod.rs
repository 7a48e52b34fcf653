//! `shunt rdma`: checks a card and its fabric with reliable connections, without the socket layer.

mod path;
mod ping;
mod write_ring;

use std::time::Duration;

use anyhow::Result;
use shunt_rdma::{Mtu, Selection};

use crate::exit::Exit;

#[derive(clap::Subcommand)]
pub(crate) enum Tool {
    /// Exchange verified messages with a peer, and time them
    Ping(ping::Arguments),
    /// Exercise and time the fenced write ring on one ConnectX
    WriteRing(write_ring::Arguments),
    /// Ask the subnet for the path to a neighbour, as Shunt does on IPoIB
    Path(path::Arguments),
}

impl Tool {
    pub(crate) fn run(self) -> Result<()> {
        let outcome = match self {
            Self::Ping(arguments) => arguments.run(),
            Self::WriteRing(arguments) => arguments.run(),
            Self::Path(arguments) => arguments.run(),
        };
        outcome.map_err(|error| match error.downcast_ref() {
            Some(shunt_rdma::Error::Invalid(message)) => Exit::usage(message.clone()).into(),
            _ => error,
        })
    }
}

#[derive(clap::Args)]
struct Common {
    /// The RDMA device, such as mlx5_0 [default: the best with an active port]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// The device's port, counted from 1
    #[arg(long, value_name = "NUMBER")]
    port: Option<u8>,
    /// The GID to send from [default: the address that reaches the peer, or IPv4 on RoCE v2]
    #[arg(long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// 256, 512, 1024, 2048 or 4096 [default: the port's]
    #[arg(long, value_name = "BYTES", value_parser = mtu)]
    mtu: Option<Mtu>,
    /// How long to wait for any one thing
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Common {
    fn selection(&self) -> Selection {
        let Self { port, gid_index, mtu, .. } = *self;
        Selection { device: self.device.clone(), port, gid_index, mtu, address: None }
    }
}

fn mtu(text: &str) -> Result<Mtu, &'static str> {
    text.parse().ok().and_then(Mtu::from_bytes).ok_or("expected 256, 512, 1024, 2048 or 4096")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.2..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected from 0.2 to 3600")
}

fn gigabits_per_second(bytes: u64, elapsed: Duration) -> f64 {
    8.0 * bytes as f64 / elapsed.as_nanos().max(1) as f64
}
