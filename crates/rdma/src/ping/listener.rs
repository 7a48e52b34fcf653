//! The side that echoes. It registers one buffer at a time, with only the access that is needed.

use super::channel::{Channel, Kind};
use super::payload::Payloads;
use super::session::{Run, Session};
use super::{Operation, Report, Side};
use crate::{Adapter, Mtu, PeerAccess, Result};

pub(super) fn run(channel: &Channel, side: &Side) -> Result<Report> {
    let plan = channel.receive_plan()?;
    let adapter = Adapter::open(&side.selection, side.api)?;
    let mut mtu = adapter.status.mtu;
    for operation in plan.in_order() {
        mtu = answer(Run { channel, side, adapter: &adapter, plan: &plan }, operation)?;
    }
    Ok(Report { adapter, plan, mtu, timings: Vec::new() })
}

fn answer(run: Run<'_>, operation: Operation) -> Result<Mtu> {
    let Run { channel, plan, .. } = run;
    let write = matches!(operation, Operation::Write | Operation::WriteImmediate);
    // The client checks a plain write by reading it back.
    let mut incoming = run.buffer(PeerAccess { read: !operation.is_echoed(), write })?;
    let mut payloads = Payloads::new(plan.size);
    let (count, slots) = (u64::from(plan.count), u64::from(plan.slots()));
    if operation == Operation::Read {
        (0..slots).try_for_each(|slot| payloads.put(slot, &mut incoming, plan.offset(slot)))?;
    }
    let mut session = Session::open(run, &incoming)?;
    if operation.is_echoed() {
        let mut requests = Vec::new();
        for batch in plan.batches() {
            session.prepare(&mut requests, operation, batch.clone(), &incoming)?;
            session.receive(operation, batch)?;
            session.perform(&requests)?;
            session.connection.refill()?;
        }
    }
    channel.wait_for(Kind::Done)?;
    if operation != Operation::Read {
        // Check the payloads here too: the client cannot see corruption that the return path
        // undoes.
        for number in count.saturating_sub(slots)..count {
            payloads.check(number, &incoming, plan.offset(number))?;
        }
    }
    channel.notify(Kind::Done)?;
    Ok(session.mtu)
}
