//! The timestamps of a connection: of the writes that it has yet to see acknowledged, and of the
//! bytes that it received last.

use std::collections::VecDeque;

use shunt_device::{Doorbell, Frame, SendError};
use shunt_handover::{StampRequest, Stream};
use shunt_ring::{Packet, Ring};
use shunt_sys::realtime_nanos;
use shunt_tcp::{Outgoing, Seq};

use super::Source;
use crate::request::control_messages;
use crate::timestamping::flags::ACKNOWLEDGED;
use crate::timestamping::{Flags, Request, Stamper, Time};

/// Linux joins writes that have not left in buffers of up to about this size, and stamps only the
/// last write of each buffer.
const BUFFER_LEN: u32 = 64 << 10;

/// A write that wants stamps. They are those of its last byte.
#[derive(Clone, Copy, Debug)]
struct Mark {
    /// The bytes that share its buffer, up to its own last one.
    start: Seq,
    end: Seq,
    flags: Flags,
    /// With `MSG_EOR`, no later write joins it.
    ends_record: bool,
    /// Its call has more to write, and may wait for room.
    is_unfinished: bool,
}

#[derive(Debug, Default)]
pub(super) struct Stamps {
    /// The socket's.
    pub(super) flags: Flags,
    /// The byte that has the number 0.
    pub(super) first_byte: Seq,
    marks: VecDeque<Mark>,
    pub(super) stamper: Stamper,
    /// When bytes last arrived, in the system's nanoseconds or else 0, and in the card's ticks.
    pub(super) arrival: (u64, u64),
}

impl Stamps {
    fn request(&self, mark: &Mark) -> Request {
        Request { flags: mark.flags, key: (mark.end - self.first_byte).wrapping_sub(1) }
    }

    /// The flags of a write with these control messages. `None` if only the kernel knows one.
    pub(super) fn flags_with(&self, control: &[u8]) -> Option<Flags> {
        control_messages(control)
            .try_fold(self.flags, |flags, message| flags.with_message(message?))
    }

    /// A call has written as far as it can for now. `unsent` is the first byte that has not left.
    pub(super) fn mark(
        &mut self,
        (mut start, end): (Seq, Seq),
        unsent: Seq,
        call: &impl Source,
        stream: &mut Stream,
    ) {
        let Some(mut flags) = self.flags_with(call.control()).filter(|it| it.sending() != 0) else {
            return;
        };
        let ends_record = call.flags() & libc::MSG_EOR != 0;
        let is_unfinished = call.remaining() != 0 && call.flags() & libc::MSG_DONTWAIT == 0;
        let is_joined = |last: &&Mark| {
            !last.ends_record && last.end.beyond(unsent) != 0 && end - last.start <= BUFFER_LEN
        };
        if let Some(&last) = self.marks.back().filter(is_joined) {
            self.unmark(last.end, stream);
            (start, flags) = (last.start, Flags(flags.0 | last.flags.sending()));
        }
        self.marks.push_back(Mark { start, end, flags, ends_record, is_unfinished });
        stream.request_stamps(StampRequest { end, flags: flags.sending() });
    }

    /// The call that had written up to `end` goes on, so that is not its last byte after all.
    pub(super) fn unmark(&mut self, end: Seq, stream: &mut Stream) {
        if self.marks.back().is_some_and(|last| last.end == end) {
            self.marks.pop_back();
            stream.cancel_stamps(end);
        }
    }

    /// The same for a call that is waiting for room, and will go on in the kernel.
    pub(super) fn unmark_unfinished(&mut self, stream: &mut Stream) {
        if let Some(&last) = self.marks.back().filter(|last| last.is_unfinished) {
            self.unmark(last.end, stream);
        }
    }

    /// Sends a segment. As in Linux, one that is sent again is stamped again.
    #[inline(never)]
    pub(super) fn send(
        &mut self,
        outgoing: &Outgoing<'_>,
        frame: &Frame<'_>,
        ring: &mut Ring,
    ) -> Result<(), SendError> {
        let reach = |mark: &Mark| mark.end.beyond(outgoing.seq) as usize;
        let first = self.marks.partition_point(|mark| reach(mark) == 0);
        let carried = self.marks.range(first..).take_while(|mark| reach(mark) <= outgoing.len);
        self.stamper.requests = carried.map(|mark| self.request(mark)).collect();
        self.stamper.send(ring, frame, Doorbell::Later)
    }

    /// A segment has been taken in. Returns whether there are stamps to post.
    #[inline(never)]
    pub(super) fn note_segment(
        &mut self,
        packet: &Packet<'_>,
        has_bytes: bool,
        unacknowledged: Seq,
        stream: &mut Stream,
    ) -> bool {
        let arrival = match (packet.frame.system_time, packet.frame.hardware_time) {
            (0, 0) => (realtime_nanos(), 0),
            known => known,
        };
        if has_bytes {
            self.arrival = arrival;
        }
        while let Some(&mark) = self.marks.front().filter(|it| it.end.beyond(unacknowledged) == 0) {
            self.marks.pop_front();
            stream.note_stamped(mark.end);
            // The kernel stamps what it got while the process was stopped.
            if mark.flags.has(ACKNOWLEDGED) && !stream.has_given(mark.end) {
                let sent = stream.send_ring();
                let time =
                    if arrival.0 == 0 { Time::Ticks(arrival.1) } else { Time::System(arrival.0) };
                // Older bytes than these may have been overwritten in the ring.
                let len = (mark.end - mark.start).min(BUFFER_LEN).min(sent.capacity() as u32);
                let bytes = || sent.slices(mark.end - len, len as usize).concat();
                self.stamper.note_acknowledged(self.request(&mark), time, bytes);
            }
        }
        self.stamper.has_stamps()
    }
}
