//! The control protocol between the two sides: fixed-size frames over a stream socket.

use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Operation, Plan};
use crate::{Endpoint, Error, Fabric, Mtu, Remote, Result};

/// Its last byte is the protocol's version.
const MAGIC: [u8; 7] = *b"ShuntR1";
const BODY: usize = 248;

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// What the client asks for.
    Plan = 1,
    /// One end of a connection, and its receive buffer.
    Offer = 2,
    /// The sender's end is connected.
    Ready = 3,
    /// The client is still at work, on an operation that the listener cannot see.
    Busy = 4,
    /// The sender has finished an operation and found nothing wrong.
    Done = 5,
    /// The sender has given up. The body is its reason.
    Failed = 6,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    magic: [u8; 7],
    kind: u8,
    body: [u8; BODY],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PlanBody {
    /// One bit for each operation.
    operations: u8,
    size: U32,
    count: U32,
    batch: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct OfferBody {
    fabric: u8,
    needs_gid: u8,
    reads: u8,
    lid: U16,
    gid: [u8; 16],
    mtu: U32,
    queue: U32,
    psn: U32,
    slots_address: U64,
    slots_key: U32,
}

/// One side of the control connection. It validates everything that the peer sends.
pub struct Channel {
    socket: OwnedFd,
    timeout: Duration,
}

impl Channel {
    /// Talks over a stream socket, and waits up to `timeout` for each frame.
    pub fn new(socket: OwnedFd, timeout: Duration) -> Self {
        Self { socket, timeout }
    }

    /// Does `work`, and if that fails tells the peer why.
    pub(super) fn reporting<T>(self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        work(&self).inspect_err(|error| {
            let _ = self.send(Kind::Failed, error.to_string().as_bytes());
        })
    }

    /// Asks the listener for `plan`.
    pub fn send_plan(&self, plan: &Plan) -> Result<()> {
        let body = PlanBody {
            operations: plan.in_order().map(|operation| 1 << operation as u8).sum(),
            size: plan.size.into(),
            count: plan.count.into(),
            batch: plan.batch.into(),
        };
        self.send(Kind::Plan, body.as_bytes())
    }

    /// The client's plan, checked.
    pub fn receive_plan(&self) -> Result<Plan> {
        let body: PlanBody = self.receive(Kind::Plan)?;
        let asked = |operation: &Operation| body.operations >> *operation as u8 & 1 == 1;
        let plan = Plan {
            operations: Operation::ALL.into_iter().filter(asked).collect(),
            size: body.size.get(),
            count: body.count.get(),
            batch: body.batch.get(),
        };
        plan.check().map_err(|error| Error::Peer(format!("sent a bad plan: {error}")))?;
        Ok(plan)
    }

    /// Sends this end and its receive buffer, and returns the peer's.
    pub fn swap_offers(&self, end: &Endpoint, incoming: Remote) -> Result<(Endpoint, Remote)> {
        let ours = OfferBody {
            fabric: end.fabric as u8,
            needs_gid: end.needs_gid.into(),
            reads: end.reads,
            lid: end.lid.into(),
            gid: end.gid.octets(),
            mtu: end.mtu.bytes().into(),
            queue: end.queue.into(),
            psn: end.psn.into(),
            slots_address: incoming.address.into(),
            slots_key: incoming.key.into(),
        };
        self.send(Kind::Offer, ours.as_bytes())?;
        let theirs: OfferBody = self.receive(Kind::Offer)?;
        let fabrics = [Fabric::InfiniBand, Fabric::RoceV1, Fabric::RoceV2];
        let end = Endpoint {
            fabric: fabrics
                .into_iter()
                .find(|it| *it as u8 == theirs.fabric)
                .ok_or_else(malformed)?,
            lid: theirs.lid.get(),
            gid: Ipv6Addr::from(theirs.gid),
            needs_gid: theirs.needs_gid != 0,
            mtu: Mtu::from_bytes(theirs.mtu.get()).ok_or_else(malformed)?,
            reads: theirs.reads,
            queue: theirs.queue.get(),
            psn: theirs.psn.get(),
        };
        Ok((end, Remote { address: theirs.slots_address.get(), key: theirs.slots_key.get() }))
    }

    /// Sends a frame that has no body.
    pub(super) fn notify(&self, kind: Kind) -> Result<()> {
        self.send(kind, &[])
    }

    /// Waits for a frame of this kind, which has no body.
    pub fn wait_for(&self, kind: Kind) -> Result<()> {
        self.receive(kind)
    }

    /// Fails if the peer has given up or left. It consumes nothing else.
    pub fn check_peer(&self) -> Result<()> {
        let mut start = [0; MAGIC.len() + 1];
        match recv(&self.socket, &mut start, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(closed()),
            Ok(_) if start[MAGIC.len()] == Kind::Failed as u8 => self.next_frame().map(drop),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(_) => Err(closed()),
        }
    }

    /// The protocol never fills a socket's buffer, so a send that would wait is the peer's fault.
    fn send(&self, kind: Kind, body: &[u8]) -> Result<()> {
        let mut frame = Frame { magic: MAGIC, kind: kind as u8, body: [0; BODY] };
        frame.body.iter_mut().zip(body).for_each(|(place, byte)| *place = *byte);
        match send(&self.socket, frame.as_bytes(), SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Ok(sent) if sent == size_of::<Frame>() => Ok(()),
            Ok(_) | Err(Errno::AGAIN) => Err(Error::Peer("has stopped reading".into())),
            Err(_) => self.next_frame().and(Err(closed())),
        }
    }

    fn receive<T: FromBytes>(&self, kind: Kind) -> Result<T> {
        loop {
            let frame = self.next_frame()?;
            if frame.kind == kind as u8 {
                return T::read_from_prefix(&frame.body).map(|(body, _)| body).or(Err(malformed()));
            }
            if (frame.kind, kind) != (Kind::Busy as u8, Kind::Done) {
                return Err(malformed());
            }
        }
    }

    /// The timeout is for the whole frame, however it trickles in.
    fn next_frame(&self) -> Result<Frame> {
        let (mut frame, mut filled, start) = (Frame::new_zeroed(), 0, Instant::now());
        while filled < size_of::<Frame>() {
            match recv(&self.socket, &mut frame.as_mut_bytes()[filled..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(closed()),
                Ok((len, _)) => filled += len,
                Err(Errno::AGAIN | Errno::INTR) => {
                    let rest = self.timeout.checked_sub(start.elapsed());
                    let rest = rest.ok_or(Error::Timeout("the peer", self.timeout))?;
                    let readable = &mut [PollFd::new(&self.socket, PollFlags::IN)];
                    let _ = poll(readable, Timespec::try_from(rest).ok().as_ref());
                }
                Err(_) => return Err(closed()),
            }
            if !MAGIC.starts_with(&frame.magic[..filled.min(MAGIC.len())]) {
                return Err(Error::Peer("is not this version of `shunt rdma ping`".into()));
            }
        }
        if frame.kind == Kind::Failed as u8 {
            let reason = String::from_utf8_lossy(&frame.body);
            let may_steer_a_terminal = |c: char| !c.is_alphanumeric() && !matches!(c, ' '..='~');
            let reason = reason.trim_end_matches('\0').replace(may_steer_a_terminal, "?");
            return Err(Error::Peer(format!("says: {reason}")));
        }
        Ok(frame)
    }
}

fn malformed() -> Error {
    Error::Peer("sent a malformed message".into())
}

fn closed() -> Error {
    Error::Peer("closed the connection".into())
}
