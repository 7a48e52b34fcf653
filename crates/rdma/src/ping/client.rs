//! The side that starts each batch, times it and checks it.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::channel::{Channel, Kind};
use super::payload::Payloads;
use super::session::{Run, Session};
use super::{Operation, Plan, Report, Side, Timing};
use crate::{Adapter, Error, Mtu, PeerAccess, Result};

/// How often the client sends a keep-alive during an operation that the listener cannot observe.
const BUSY_EVERY: Duration = Duration::from_millis(100);

pub(super) fn run(channel: &Channel, side: &Side, plan: &Plan) -> Result<Report> {
    plan.check()?;
    let adapter = Adapter::open(&side.selection, side.api)?;
    channel.send_plan(plan)?;
    let (mut mtu, mut timings) = (adapter.status.mtu, Vec::new());
    for operation in plan.in_order() {
        let timing;
        (timing, mtu) = measure(Run { channel, side, adapter: &adapter, plan }, operation)?;
        timings.push(timing);
    }
    Ok(Report { adapter, plan: plan.clone(), mtu, timings })
}

fn measure(run: Run<'_>, operation: Operation) -> Result<(Timing, Mtu)> {
    let Run { channel, plan, .. } = run;
    let write = operation == Operation::WriteImmediate;
    let incoming = run.buffer(PeerAccess { read: false, write })?;
    let mut outgoing = run.buffer(PeerAccess::default())?;
    let mut session = Session::open(run, &incoming)?;
    let mut payloads = Payloads::new(plan.size);
    let mut round_trips = Histogram::new(3).map_err(|error| Error::Invalid(error.to_string()))?;
    let (mut elapsed, mut last_notice) = (Duration::ZERO, Instant::now());
    for batch in plan.batches() {
        // A read lands in the send buffer, on top of a payload that differs from the one expected.
        for number in batch.clone() {
            let content = if operation == Operation::Read { !number } else { number };
            payloads.put(content, &mut outgoing, plan.offset(number))?;
        }
        let mut requests = Vec::new();
        session.prepare(&mut requests, operation, batch.clone(), &outgoing)?;

        let start = Instant::now();
        session.perform(&requests)?;
        if operation.is_echoed() {
            session.receive(operation, batch.clone())?;
        }
        let round_trip = start.elapsed();
        elapsed += round_trip;
        // The histogram grows to hold any value.
        let _ = round_trips.record(round_trip.as_nanos() as u64);

        // A plain write is checked by reading it back.
        if operation == Operation::Write {
            session.prepare(&mut requests, Operation::Read, batch.clone(), &incoming)?;
            session.perform(&requests)?;
        }
        for number in batch {
            // For reads, the listener has filled each slot once, with the slot's number.
            let (expected, buffer) = match operation {
                Operation::Read => (number % u64::from(plan.slots()), &outgoing),
                _ => (number, &incoming),
            };
            payloads.check(expected, buffer, plan.offset(number))?;
        }
        session.connection.refill()?;
        if !operation.is_echoed() && last_notice.elapsed() >= BUSY_EVERY {
            channel.notify(Kind::Busy)?;
            last_notice = Instant::now();
        }
    }
    channel.notify(Kind::Done)?;
    channel.wait_for(Kind::Done)?;
    let crossings = 1 + u64::from(operation.is_echoed());
    let bytes = crossings * u64::from(plan.count) * u64::from(plan.size);
    Ok((Timing { operation, round_trips, elapsed, bytes }, session.mtu))
}
