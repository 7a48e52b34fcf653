//! `shunt rdma ping`: finding the peer, and printing the result.

use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::ArgGroup;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::{Value, json};
use shunt_rdma::ping::{self, Operation, Plan, Report, Side, Timing};
use shunt_rdma::{Adapter, Api};

use super::{Common, gigabits_per_second};
use crate::exit::Exit;
use crate::table::Table;

/// A name, and the share of round trips that are no longer.
const PERCENTILES: [(&str, f64); 5] =
    [("min", 0.0), ("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
const RETRY_AFTER: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(group(ArgGroup::new("role").required(true)))]
pub(crate) struct Arguments {
    /// The host where `shunt rdma ping --listen` runs
    #[arg(group = "role")]
    host: Option<String>,
    /// Wait for one peer, and run the test that it asks for
    #[arg(short, long, group = "role", conflicts_with_all = ["operation", "size", "count", "batch"])]
    listen: bool,
    /// Ping this host's own port
    #[arg(long, group = "role")]
    loopback: bool,
    /// How this side drives its card; the peer may differ
    #[arg(long, default_value = "verbs", value_parser = api())]
    api: Api,
    /// What to try, separated by commas [default: all]
    #[arg(short, long, value_name = "NAME", value_delimiter = ',', value_parser = operation())]
    operation: Vec<Operation>,
    /// Bytes in a message
    #[arg(short, long, value_name = "BYTES", default_value_t = 64)]
    size: u32,
    /// Messages for each operation
    #[arg(short, long, default_value_t = 1000)]
    count: u32,
    /// Messages to post together
    #[arg(short, long, value_name = "DEPTH", default_value_t = 1)]
    batch: u32,
    /// The TCP port on which the two sides meet
    #[arg(long, value_name = "NUMBER", default_value_t = 18525)]
    tcp_port: u16,
    /// Listen on this address alone
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["host", "loopback"])]
    bind: Option<IpAddr>,
    /// For DevX on RoCE, the peer's or the router's MAC address [default: ask the kernel]
    #[arg(long, value_name = "MAC", value_parser = mac)]
    peer_mac: Option<[u8; 6]>,
    #[command(flatten)]
    common: Common,
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        let outcome = self.ping();
        let text = match (&outcome, self.common.json) {
            (Ok(report), false) => as_text(report),
            (Ok(report), true) => format!("{}\n", as_json(report)),
            (Err(error), true) => format!("{}\n", json!({ "error": format!("{error:#}") })),
            (Err(_), false) => String::new(),
        };
        let written = io::stdout().write_all(text.as_bytes());
        outcome.and(Ok(written?))
    }

    fn ping(&self) -> Result<Report> {
        let Self { api, size, count, batch, peer_mac, .. } = *self;
        if peer_mac.is_some() && api == Api::Verbs {
            bail!(Exit::usage("--peer-mac needs --api devx"));
        }
        let operations =
            if self.operation.is_empty() { &Operation::ALL } else { &self.operation[..] };
        let plan = Plan { operations: operations.to_vec(), size, count, batch };
        plan.check()?;
        let timeout = self.common.timeout;
        let mut side =
            Side { selection: self.common.selection(), api, next_hop: peer_mac, timeout };
        if self.loopback {
            return Ok(ping::loopback(&side, &plan)?);
        }
        // A fault on this host should show before anyone waits for the other.
        Adapter::open(&side.selection, api)?;
        let port = self.tcp_port;
        let peer = match &self.host {
            Some(host) => connect(host, port, timeout)
                .with_context(|| format!("cannot reach a listener at {host}, TCP port {port}"))?,
            None => accept(self.bind, port)
                .with_context(|| format!("cannot listen on TCP port {port}"))?,
        };
        peer.set_nodelay(true)?;
        side.selection.address = Some(peer.local_addr()?.ip());
        Ok(if self.listen { ping::serve(peer, &side) } else { ping::run(peer, &side, &plan) }?)
    }
}

/// Tries again while the listener may only be starting.
fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let (addresses, start): (Vec<_>, _) =
        ((host, port).to_socket_addrs()?.collect(), Instant::now());
    loop {
        let mut error = io::Error::from(ErrorKind::AddrNotAvailable);
        for address in &addresses {
            match TcpStream::connect_timeout(address, timeout) {
                Ok(stream) => return Ok(stream),
                Err(_) if error.kind() == ErrorKind::ConnectionRefused => {}
                Err(other) => error = other,
            }
        }
        if error.kind() != ErrorKind::ConnectionRefused || start.elapsed() >= timeout {
            return Err(error);
        }
        std::thread::sleep(RETRY_AFTER);
    }
}

/// Takes one connection, and stops listening.
fn accept(address: Option<IpAddr>, port: u16) -> io::Result<TcpStream> {
    let anywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let choices = address.map_or(anywhere, |only| [only; 2]).map(|ip| SocketAddr::new(ip, port));
    let listener = TcpListener::bind(&choices[..])?;
    let _ = writeln!(io::stderr(), "waiting for a peer on {}", listener.local_addr()?);
    Ok(listener.accept()?.0)
}

fn as_text(Report { adapter, plan, mtu, timings }: &Report) -> String {
    let Plan { size, count, batch, .. } = plan;
    let mut table =
        Table::new(&["OPERATION", ">MIN µs", ">P50", ">P99", ">P99.9", ">MAX", ">Gbit/s"]);
    for timing in timings {
        let times = PERCENTILES.map(|(_, share)| format!("{:.2}", micros(timing, share)));
        let rate = format!("{:.3}", gigabits_per_second(timing.bytes, timing.elapsed));
        table.row([timing.operation.name().into()].into_iter().chain(times).chain([rate]));
    }
    let names: Vec<_> = plan.operations.iter().map(|operation| operation.name()).collect();
    format!(
        "{adapter}, MTU {}\n{table}passed: {count} messages of {size} bytes, {batch} per round trip, by {}\n",
        mtu.bytes(),
        names.join(", ")
    )
}

fn as_json(Report { adapter, plan, mtu, timings }: &Report) -> Value {
    let timings = timings.iter().map(|timing| {
        let times = PERCENTILES.map(|(name, share)| (name, micros(timing, share)));
        json!({
            "operation": timing.operation.name(),
            "round_trips": timing.round_trips.len(),
            "round_trip_us": Value::from_iter(times),
            "bytes": timing.bytes,
            "gbit_per_second": gigabits_per_second(timing.bytes, timing.elapsed),
        })
    });
    json!({
        "device": adapter.device(),
        "port": adapter.port(),
        "fabric": adapter.fabric().to_string(),
        "gid_index": adapter.gid_index(),
        "mtu": mtu.bytes(),
        "size": plan.size,
        "count": plan.count,
        "batch": plan.batch,
        "operations": Value::from_iter(plan.operations.iter().map(|operation| operation.name())),
        "timings": Value::from_iter(timings),
    })
}

fn micros(timing: &Timing, share: f64) -> f64 {
    timing.round_trips.value_at_quantile(share) as f64 / 1e3
}

fn api() -> impl TypedValueParser<Value = Api> {
    PossibleValuesParser::new(["verbs", "devx"])
        .map(|name| if name == "devx" { Api::Devx } else { Api::Verbs })
}

fn operation() -> impl TypedValueParser<Value = Operation> {
    PossibleValuesParser::new(Operation::ALL.map(Operation::name))
        .try_map(|name| Operation::ALL.into_iter().find(|it| it.name() == name).ok_or("unknown"))
}

fn mac(text: &str) -> Result<[u8; 6], &'static str> {
    let octets: Option<Vec<u8>> =
        text.split(':').map(|it| u8::from_str_radix(it, 16).ok()).collect();
    octets.and_then(|it| it.try_into().ok()).ok_or("expected six bytes, as in 02:00:5e:10:00:01")
}
