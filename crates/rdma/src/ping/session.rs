//! What both sides do for one operation.

use std::ops::Range;

use super::channel::{Channel, Kind};
use super::{Operation, Plan, Side};
use crate::{
    Adapter, Buffer, Connection, Error, Mtu, PeerAccess, ReceiveSlots, Remote, Request, Result,
};

/// One operation's connection, ready at both ends.
pub(super) struct Session<'a> {
    pub(super) connection: Connection<'a>,
    pub(super) mtu: Mtu,
    peer_slots: Remote,
    run: Run<'a>,
}

/// What stays the same for all operations.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub(super) channel: &'a Channel,
    pub(super) side: &'a Side,
    pub(super) adapter: &'a Adapter,
    pub(super) plan: &'a Plan,
}

impl<'a> Session<'a> {
    pub(super) fn open(run: Run<'a>, buffer: &'a Buffer) -> Result<Self> {
        let Run { channel, side, adapter, plan } = run;
        let incoming = ReceiveSlots { buffer, slots: plan.slots(), slot_len: plan.size as usize };
        let mut connection = Connection::new(adapter, plan.batch, incoming)?;
        let local = connection.endpoint();
        let (peer, peer_slots) = channel.swap_offers(&local, buffer.remote())?;
        connection.connect(&peer, side.next_hop)?;
        channel.notify(Kind::Ready)?;
        channel.wait_for(Kind::Ready)?;
        Ok(Self { connection, mtu: local.mtu.min(peer.mtu), peer_slots, run })
    }

    /// Replaces `requests` with those for the messages in `batch`. Each lies at the same offset in
    /// `local` as in the peer's receive buffer.
    pub(super) fn prepare<'b>(
        &self,
        requests: &mut Vec<Request<'b>>,
        operation: Operation,
        batch: Range<u64>,
        local: &'b Buffer,
    ) -> Result<()> {
        requests.clear();
        for number in batch {
            let offset = self.run.plan.offset(number);
            let action = operation.action(number, self.peer_slots.at(offset));
            requests
                .push(Request { action, local: local.span(offset, self.run.plan.size as usize)? });
        }
        Ok(())
    }

    /// Posts `requests` and waits until they have completed.
    pub(super) fn perform(&mut self, requests: &[Request<'_>]) -> Result<()> {
        self.connection.post(requests)?;
        self.connection.flush(self.run.side.timeout, || self.run.channel.check_peer())
    }

    /// Waits for the messages in `batch`, and checks all about them but their bytes.
    pub(super) fn receive(&mut self, operation: Operation, batch: Range<u64>) -> Result<()> {
        let Run { channel, side, plan, .. } = self.run;
        for number in batch {
            let received = self.connection.receive(side.timeout, || channel.check_peer())?;
            if received.len != plan.size {
                return Err(Error::Corrupt(number, format!("length, {}", received.len)));
            }
            if received.immediate != operation.immediate(number) {
                return Err(Error::Corrupt(number, "immediate".into()));
            }
        }
        Ok(())
    }
}

impl Run<'_> {
    /// A buffer with the plan's slots.
    pub(super) fn buffer(&self, peers: PeerAccess) -> Result<Buffer> {
        let len = self.plan.slots() as usize * self.plan.size as usize;
        self.adapter.buffer(len, peers)
    }
}
