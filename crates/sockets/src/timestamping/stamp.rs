//! Making the timestamps of what a ring sends.

use shunt_device::{Doorbell, Frame, SendError, checksum};
use shunt_ring::Ring;
use shunt_sys::realtime_nanos;
use smallvec::SmallVec;

use super::flags::{BOTH_CLOCKS, Flags, HARDWARE, NUMBERED, SCHEDULED, SOFTWARE, WITHOUT_PACKET};

/// The moment that a stamp marks: `SCM_TSTAMP_*` in linux/errqueue.h.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Moment {
    Sent = 0,
    Scheduled = 1,
    Acknowledged = 2,
}

/// A stamp's time, or how to find it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Time {
    /// Nanoseconds of `CLOCK_REALTIME`.
    System(u64),
    /// Nanoseconds on the clock of hardware timestamps.
    Hardware(u64),
    /// The card's ticks, for a stamp in the system's time.
    Ticks(u64),
    /// The card has yet to say when it sent the frame with this ticket.
    Ticket(u64),
}

#[derive(Debug)]
pub(crate) struct Stamp {
    pub(super) moment: Moment,
    pub(super) key: u32,
    pub(super) time: Time,
    /// What the program reads with it: a frame, the bytes that were acknowledged, or nothing.
    pub(super) packet: Vec<u8>,
    /// Where the frame left, or 0 if there is no frame.
    pub(super) interface: u32,
}

/// A send that wants stamps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) flags: Flags,
    pub(crate) key: u32,
}

impl Request {
    fn stamp(self, moment: Moment, time: Time, packet: impl FnOnce() -> (Vec<u8>, u32)) -> Stamp {
        let key = if self.flags.has(NUMBERED) { self.key } else { 0 };
        let (packet, interface) =
            if self.flags.has(WITHOUT_PACKET) { Default::default() } else { packet() };
        Stamp { moment, key, time, packet, interface }
    }
}

/// Sends frames, and keeps their stamps until those can be [posted](super::post).
#[derive(Debug, Default)]
pub(crate) struct Stamper {
    /// The sends that end in the next frame.
    pub(crate) requests: SmallVec<[Request; 1]>,
    pub(super) made: SmallVec<[Stamp; 3]>,
}

impl Stamper {
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        ring: &mut Ring,
        frame: &Frame<'_>,
        doorbell: Doorbell,
    ) -> Result<(), SendError> {
        if self.requests.is_empty() {
            ring.send(frame, doorbell)
        } else {
            self.send_stamped(ring, frame, doorbell)
        }
    }

    #[inline(never)]
    fn send_stamped(
        &mut self,
        ring: &mut Ring,
        frame: &Frame<'_>,
        doorbell: Doorbell,
    ) -> Result<(), SendError> {
        // A driver too takes its software stamp just before it gives the card the frame.
        let now = Time::System(realtime_nanos());
        let mut ticket = if self.requests.iter().any(|request| request.flags.has(HARDWARE)) {
            ring.send_timed(frame)?
        } else {
            ring.send(frame, doorbell).map(|()| None)?
        };
        let packet = || (bytes_of(frame), ring.link().index);
        for request @ Request { flags, .. } in self.requests.drain(..) {
            let hardware = ticket.take_if(|_| flags.has(HARDWARE)).map(Time::Ticket);
            let is_by_software =
                flags.has(SOFTWARE) && (hardware.is_none() || flags.has(BOTH_CLOCKS));
            let times = [
                (Moment::Scheduled, flags.has(SCHEDULED).then_some(now)),
                (Moment::Sent, is_by_software.then_some(now)),
                (Moment::Sent, hardware),
            ];
            let stamps = times
                .into_iter()
                .filter_map(|(moment, time)| Some(request.stamp(moment, time?, packet)));
            self.made.extend(stamps);
        }
        Ok(())
    }

    /// The peer has acknowledged a send's last byte. `bytes` gives the end of that send.
    pub(crate) fn note_acknowledged(
        &mut self,
        request: Request,
        time: Time,
        bytes: impl FnOnce() -> Vec<u8>,
    ) {
        self.made.push(request.stamp(Moment::Acknowledged, time, || (bytes(), 0)));
    }

    pub(crate) fn has_stamps(&self) -> bool {
        !self.made.is_empty()
    }
}

/// The frame as it is on the wire.
fn bytes_of(frame: &Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(frame.total_len());
    bytes.extend_from_slice(frame.headers);
    checksum::finish_frame(frame, &mut bytes);
    frame.payload.for_each(|piece| bytes.extend_from_slice(piece));
    bytes
}
