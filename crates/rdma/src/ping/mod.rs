//! A ping-pong that checks a card and its fabric.
//!
//! The two sides agree on a [`Plan`] over a stream socket, and make a connection for each
//! operation. The listener echoes sends and immediates straight from its receive buffers. A plain
//! write or read does not involve the listener, and is timed until it completes. Payloads are
//! generated and compared outside the timed part.

mod channel;
mod client;
mod listener;
mod payload;
mod plan;
mod session;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub use channel::{Channel, Kind};
use hdrhistogram::Histogram;
pub use plan::{Operation, Plan};

use crate::{Adapter, Api, Error, Mtu, Result, Selection};

/// The settings that each side chooses for itself.
#[derive(Clone, Debug)]
pub struct Side {
    /// Its port.
    pub selection: Selection,
    /// Its API, which need not be the peer's.
    pub api: Api,
    /// See [`Connection::connect`](crate::Connection::connect).
    pub next_hop: Option<[u8; 6]>,
    /// The timeout for each step.
    pub timeout: Duration,
}

/// A ping that passed.
#[derive(Debug)]
pub struct Report {
    /// The port that this side used.
    pub adapter: Adapter,
    /// What was done.
    pub plan: Plan,
    /// The MTU that the sides agreed on.
    pub mtu: Mtu,
    /// The client's times for each operation. The listener has none.
    pub timings: Vec<Timing>,
}

/// How long one operation took.
#[derive(Debug)]
pub struct Timing {
    /// The operation.
    pub operation: Operation,
    /// The nanoseconds from posting a batch until it had been echoed, or else had completed.
    pub round_trips: Histogram<u64>,
    /// Their sum.
    pub elapsed: Duration,
    /// The payload that crossed in that time, echoes included.
    pub bytes: u64,
}

/// Runs `plan` against the listener at the far end of the stream socket `peer`.
pub fn run(peer: impl Into<OwnedFd>, side: &Side, plan: &Plan) -> Result<Report> {
    Channel::new(peer.into(), side.timeout).reporting(|channel| client::run(channel, side, plan))
}

/// Runs the plan of the client at the far end of the stream socket `peer`, which it distrusts.
pub fn serve(peer: impl Into<OwnedFd>, side: &Side) -> Result<Report> {
    Channel::new(peer.into(), side.timeout).reporting(|channel| listener::run(channel, side))
}

/// Runs `plan` from a port to itself, with the listener on another thread.
pub fn loopback(side: &Side, plan: &Plan) -> Result<Report> {
    let failed = |error| Error::Unsuitable(format!("cannot start the listener: {error}"));
    let (near, far) = UnixStream::pair().map_err(failed)?;
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, || serve(far, side)).map_err(failed)?;
        // The listener's errors come to the client over the socket.
        run(near, side, plan)
    })
}
