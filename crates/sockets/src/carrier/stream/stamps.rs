//! The timestamps of a connection: of the writes that it has yet to see acknowledged, and of the
//! bytes that it received last.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use shunt_device::{Doorbell, Frame, SendError};
use shunt_handover::{ByteRing, StampRequest};
use shunt_ring::{Packet, Ring};
use shunt_sys::realtime_nanos;
use shunt_tcp::{Outgoing, Seq};

use super::Connection;
use crate::carrier::Context;
use crate::request::control_messages;
use crate::socket::Socket;
use crate::timestamping::flags::{ACKNOWLEDGED, NUMBERED_FROM_WRITE};
use crate::timestamping::{self, FirstByte, Flags, Keys, Request, Stamper, Time};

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
}

#[derive(Debug, Default)]
pub(super) struct Stamps {
    /// The socket's.
    flags: Flags,
    /// The byte that has the number 0.
    first_byte: Seq,
    marks: VecDeque<Mark>,
    stamper: Stamper,
    /// When bytes last arrived, in the system's nanoseconds or else 0, and in the card's ticks.
    pub(super) arrival: (u64, u64),
}

impl Stamps {
    fn request(&self, mark: &Mark) -> Request {
        Request { flags: mark.flags, key: (mark.end - self.first_byte).wrapping_sub(1) }
    }

    /// The flags of a write with these control messages. `None` if only the kernel knows one.
    fn flags_with(&self, control: &[u8]) -> Option<Flags> {
        control_messages(control)
            .try_fold(self.flags, |flags, message| flags.with_message(message?))
    }

    /// A call has written as far as it can for now. `unsent` is the first byte that has not left.
    pub(super) fn mark(
        &mut self,
        (mut start, end): (Seq, Seq),
        unsent: Seq,
        control: &[u8],
        ends_record: bool,
    ) {
        let Some(mut flags) = self.flags_with(control).filter(|it| it.sending() != 0) else {
            return;
        };
        let is_joined = |last: &&Mark| {
            !last.ends_record && last.end.beyond(unsent) != 0 && end - last.start <= BUFFER_LEN
        };
        if let Some(&last) = self.marks.back().filter(is_joined) {
            self.marks.pop_back();
            (start, flags) = (last.start, Flags(flags.0 | last.flags.sending()));
        }
        self.marks.push_back(Mark { start, end, flags, ends_record });
    }

    /// The call that had written up to `end` goes on, so that is not its last byte after all.
    pub(super) fn unmark(&mut self, end: Seq) {
        if self.marks.back().is_some_and(|last| last.end == end) {
            self.marks.pop_back();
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
        sent: &ByteRing,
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
            if mark.flags.has(ACKNOWLEDGED) {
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

impl Connection {
    /// Follows the socket's timestamp options. Returns whether it has ever had any.
    pub(super) fn follow_stamps(&mut self, socket: &mut Socket) -> bool {
        if socket.timestamping.is_none() && socket.options.reports.stamps.is_empty() {
            return self.stamps.is_some();
        }
        let acknowledged = self.acknowledged_bytes();
        let stamps = self.stamps.get_or_insert_default();
        if let Some(it) = &mut socket.timestamping {
            stamps.flags = it.flags();
            if let Some(first) = &mut it.keys.first_byte {
                stamps.first_byte = match *first {
                    FirstByte::After(count) => {
                        self.engine.snd_una() - acknowledged.wrapping_sub(count) as u32
                    }
                    FirstByte::At(seq) => seq,
                };
                *first = FirstByte::At(stamps.first_byte);
            }
        }
        true
    }

    fn acknowledged_bytes(&self) -> u64 {
        self.engine.info(0).totals.bytes_acked
    }

    /// The numbering that starts now, because the program has set `flags`.
    pub(crate) fn restart_keys(&self, fd: BorrowedFd<'_>, flags: Flags) -> Keys {
        let skipped = if flags.has(NUMBERED_FROM_WRITE) { self.queued() as u32 } else { 0 };
        let count = self.acknowledged_bytes() + u64::from(skipped);
        Keys::of_adopted_connection(fd, self.engine.snd_una() + skipped, count)
    }

    /// Whether a write may have these control messages.
    #[inline(always)]
    pub(crate) fn serves(&self, control: &[u8]) -> bool {
        control.is_empty()
            || self
                .stamps
                .as_ref()
                .is_some_and(|it| it.flags != Flags::default() && it.flags_with(control).is_some())
    }

    /// Moves the stamps that have been made to the socket's error queue.
    #[inline(always)]
    pub(crate) fn post_stamps(&mut self, socket: &mut Socket, cx: &mut Context) {
        if let Some(stamps) = &mut self.stamps {
            timestamping::post(socket, &mut stamps.stamper, self.slot, cx);
        }
    }

    /// Has the kernel make the stamps that are still owed, once it has the connection.
    pub(super) fn pass_on_stamps(&mut self, socket: &mut Socket, cx: &mut Context) {
        self.post_stamps(socket, cx);
        let marks = self.stamps.iter().flat_map(|stamps| &stamps.marks);
        let requests =
            marks.map(|mark| StampRequest { end: mark.end, flags: mark.flags.sending() });
        self.stream.set_stamp_requests(requests.collect());
    }
}
