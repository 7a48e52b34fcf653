//! The TCP engine under a peer that sends anything, and a program that calls in any order.

#[path = "../../../crates/tcp/tests/engine/wire.rs"]
#[expect(unused, reason = "the engine's own tests use the rest")]
mod wire;

use shunt_tcp::{
    Algorithm, Connection, DropCause, HandBack, Keepalive, Options, Segment, Seq, Snapshot, Stall,
    Timestamps,
};

use self::wire::{ACK, CWR, ECE, FIN, PSH, Packet, RST, URG};
use crate::input::Input;

const MSS: u32 = 500;
/// Far more round trips than the queued bytes can need.
const MOST_ROUNDS: usize = 100_000;

struct Rig {
    engine: Connection,
    now: u64,
    /// Where the peer's stream began.
    origin: Seq,
    /// The ranges that the engine had stored, as sorted offsets from `origin`.
    stored: Vec<(u32, u32)>,
    /// The furthest that the peer has invited the engine to send.
    invited: Seq,
}

/// The engine reports only bytes that it stored, keeps to both windows, believes nothing in a
/// segment that it refuses, and afterwards still delivers everything to an honest peer.
pub fn tcp(bytes: &[u8]) -> bool {
    let input = &mut Input::new(bytes);
    let snapshot = snapshot(input);
    let engine = Connection::new(&snapshot, &options(input), 0);
    let invited = snapshot.snd_una + snapshot.snd_wnd;
    let mut rig = Rig { engine, now: 0, origin: snapshot.rcv_nxt, stored: Vec::new(), invited };
    while input.remains() {
        let before = rig.engine.snapshot(rig.now);
        if !rig.step(input) {
            return false;
        }
        rig.check(&before);
    }
    rig.drain();
    true
}

fn snapshot(input: &mut Input) -> Snapshot {
    let mut start = || Seq(input.mostly(&[0, u32::MAX - 2000, i32::MAX as u32 - 2000]));
    let (ours, theirs) = (start(), start());
    Snapshot {
        snd_una: ours,
        snd_nxt: ours,
        write_end: ours,
        snd_wnd: input.pick(&[30_000, 0, 700]),
        snd_wl1: theirs,
        read_seq: theirs,
        rcv_nxt: theirs,
        rcv_wup: theirs,
        rcv_wnd: input.pick(&[30_000, 0, 700]),
        mss: input.mostly(&[MSS as u16]),
        snd_wscale: input.pick(&[0, 7, 14]),
        rcv_wscale: input.pick(&[0, 7, 14]),
        sack: input.any(),
        ecn: input.any(),
        timestamps: (input.any::<Option<bool>>())
            .map(|microseconds| Timestamps { value: input.mostly(&[0]), microseconds }),
        srtt: input.mostly(&[0, 50, 20_000]),
        rttvar: input.mostly(&[0, 50]),
        cwnd: input.mostly(&[0, 2, 100]),
        ssthresh: input.mostly(&[0, 2, 20]),
        ..Snapshot::default()
    }
}

fn options(input: &mut Input) -> Options {
    let mut options = Options {
        nodelay: input.any(),
        cork: input.one_in(4),
        keepalive: input.one_in(4).then(|| Keepalive {
            idle: input.mostly(&[1_000_000]),
            interval: input.mostly(&[1_000_000]),
            probes: input.mostly(&[9]),
        }),
        user_timeout: input.one_in(8).then(|| input.mostly(&[5_000_000])),
        congestion: input.pick(&[Algorithm::Cubic, Algorithm::Reno]),
        window_clamp: input.one_in(8).then(|| input.mostly(&[2000])),
        notsent_lowat: input.one_in(8).then(|| input.mostly(&[1, 2000])),
        receive_lowat: input.mostly(&[1]),
        segmentation_limit: input.mostly(&[0, 65_000]),
        ..Options::default()
    };
    options.receive_buffer.locked = input.any();
    options.receive_buffer.size = input.mostly(&[131_072, 2304]);
    options
}

/// A distance that is mostly small, so that most segments get past the first checks.
fn offset(input: &mut Input) -> u32 {
    match input.below(16) {
        0..6 => 0,
        6..12 => input.below(12) as u32 * MSS,
        12..14 => input.any::<i16>() as u32,
        14 => (1u32 << 31).wrapping_add(input.any::<i8>() as u32),
        _ => input.any(),
    }
}

impl Rig {
    /// Returns false once the kernel would have the connection.
    fn step(&mut self, input: &mut Input) -> bool {
        match input.below(32) {
            0..12 => {
                let packet = self.packet(input);
                let mut bytes = packet.encode();
                if input.one_in(8) {
                    input.damage(&mut bytes);
                }
                return self.feed(&bytes, packet.marked);
            }
            12..16 => {
                self.engine.written(input.below(9000).min(self.engine.send_space()), input.any())
            }
            16..18 => self.engine.consumed(input.below(9000)),
            18..26 => drop(self.transmit(input.below(20))),
            26..28 => self.now += input.below(30_000) as u64,
            28..30 => return self.expire() != Some(Stall::TimedOut),
            _ => self.engine.set_options(&options(input)),
        }
        true
    }

    fn packet(&self, input: &mut Input) -> Packet {
        let una = self.engine.snd_una();
        let block = |input: &mut Input| {
            let start = una + offset(input);
            (start.0, (start + offset(input)).0)
        };
        let clock = self.engine.snapshot(self.now).timestamps.unwrap_or_default().value;
        let acks = [una + offset(input), self.engine.snd_nxt()];
        Packet {
            seq: (self.engine.rcv_nxt() + offset(input)).0,
            ack: input.pick(&acks).0,
            len: input.pick(&[0, 0, 1, 77, MSS, 3 * MSS]),
            flags: input.mostly(&[ACK, ACK, ACK, ACK | PSH, ACK | ECE, ACK | CWR]),
            window: input.mostly(&[30_000, 30_000, 0]),
            stamp: input.any::<bool>().then(|| (offset(input), clock.wrapping_sub(offset(input)))),
            sack: (0..input.pick(&[0, 0, 1, 3])).map(|_| block(input)).collect(),
            marked: input.one_in(8),
            ..Packet::default()
        }
    }

    fn feed(&mut self, bytes: &[u8], marked: bool) -> bool {
        let Some(segment) = Segment::parse(bytes, marked) else { return true };
        let (before, edge) = (self.engine.snapshot(self.now), self.engine.window_edge());
        let held = self.engine.out_of_order().last().map(|range| range.end);
        let next = before.rcv_nxt;
        let outcome = self.engine.handle_segment(self.now, &segment, |seq, payload, in_order| {
            assert!(u64::from(seq - next) + payload.len() as u64 <= u64::from(edge - next));
            assert_eq!((in_order, payload.is_empty()), (seq == next, false));
            let place = &segment.payload()[(seq - segment.seq()) as usize..][..payload.len()];
            assert!(std::ptr::eq(place, payload), "bytes moved within the stream");
            let has_memory = payload.len() % 16 != 3;
            if has_memory {
                let range = (seq - self.origin, seq - self.origin + payload.len() as u32);
                self.stored.insert(self.stored.partition_point(|other| *other < range), range);
            }
            has_memory
        });
        let after = self.engine.snapshot(self.now);
        self.invited = self.invited.later(after.snd_una + after.snd_wnd);
        assert_eq!(outcome.readable, after.rcv_nxt != before.rcv_nxt);
        assert_eq!(outcome.write_space, after.snd_una != before.snd_una);
        let flags = bytes[13];
        if outcome.dropped.is_some_and(condemns_all) || flags & (RST | URG) != 0 {
            let believed = |it: Snapshot| (it.snd_una, it.snd_wnd, it.rcv_nxt, it.cwnd);
            assert_eq!(believed(before), believed(after), "{outcome:?}");
        }
        match outcome.hand_back {
            Some(HandBack::Reset) => {
                assert!(flags & RST != 0 && [Some(next), held].contains(&Some(segment.seq())))
            }
            Some(HandBack::Urgent) => assert!(flags & URG != 0),
            Some(HandBack::Fin) => assert!(flags & FIN != 0 || outcome.readable),
            None => {}
        }
        // Only a FIN ends the run. After any other cause, the engine must be able to carry on
        // while its hand-back is delayed.
        outcome.hand_back != Some(HandBack::Fin)
    }

    /// Sends at most `room` segments, and returns how many left.
    fn transmit(&mut self, room: usize) -> usize {
        let before = self.engine.snapshot(self.now);
        let mut packets = Vec::new();
        self.engine.transmit(self.now, |outgoing| {
            let fits = packets.len() < room;
            packets.extend(fits.then(|| Packet::decode(outgoing)));
            fits
        });
        for packet in &packets {
            assert_eq!(Seq(packet.ack), before.rcv_nxt);
            if packet.len > 0 {
                let end = Seq(packet.seq) + packet.len;
                assert!(before.snd_una <= Seq(packet.seq) && end <= before.write_end);
                assert!(end <= self.engine.snd_nxt() && end <= self.invited);
                let size =
                    if packet.segment_size == 0 { packet.len } else { packet.segment_size.into() };
                assert!(size <= before.mss.into());
            }
            // The first block may report a duplicate, which need never have been stored.
            for &(start, end) in packet.sack.iter().skip(1) {
                assert!(self.has_stored(Seq(start), Seq(end)));
            }
        }
        packets.len()
    }

    fn expire(&mut self) -> Option<Stall> {
        self.now = self.engine.deadline().unwrap_or(0).clamp(self.now, self.now + (1 << 32));
        let stall = self.engine.handle_timeout(self.now);
        assert!(self.engine.deadline().is_none_or(|next| next > self.now), "a timer spins");
        stall
    }

    fn has_stored(&self, start: Seq, end: Seq) -> bool {
        let extend = |reach: u32, &(from, to): &(u32, u32)| match from <= reach {
            true => reach.max(to),
            false => reach,
        };
        self.stored.iter().fold(start - self.origin, extend) >= end - self.origin
    }

    fn check(&self, before: &Snapshot) {
        let engine = &self.engine;
        let (una, edge) = (engine.snd_una(), engine.window_edge());
        let sending = [before.snd_una, una, engine.snd_nxt(), engine.write_end()];
        assert!(sending.is_sorted() && before.snd_nxt <= engine.snd_nxt());
        assert!([before.read_seq, engine.read_seq(), engine.rcv_nxt(), edge].is_sorted());
        assert!(before.rcv_wup + before.rcv_wnd <= edge, "the window shrank");
        assert!(self.has_stored(before.rcv_nxt, engine.rcv_nxt()));
        let mut end = engine.rcv_nxt();
        for range in engine.out_of_order() {
            assert!(end < range.start && range.start < range.end && range.end <= edge);
            assert!(self.has_stored(range.start, range.end));
            end = range.end;
        }
        let info = engine.info(self.now);
        assert_eq!(info.unacked > 0, una != engine.snd_nxt());
        assert!(info.snd_cwnd > 0);
        let waiting = engine.deadline().is_some() || engine.wants_transmit();
        assert!(waiting || una == engine.write_end(), "bytes are queued and nothing is due");
    }

    /// From here on the peer is honest, and acknowledges whatever leaves.
    fn drain(&mut self) {
        self.engine.set_options(&Options { nodelay: true, ..Options::default() });
        for _ in 0..MOST_ROUNDS {
            if self.engine.snd_una() == self.engine.write_end() {
                return;
            }
            let (seq, ack) = (self.engine.window_edge().0, self.engine.snd_nxt().0);
            let answer = Packet { seq, ack, flags: ACK, window: 30_000, ..Packet::default() };
            self.feed(&answer.encode(), false);
            if self.transmit(usize::MAX) == 0 {
                self.expire();
            }
        }
        panic!("an honest peer never gets the rest: {:?}", self.engine);
    }
}

/// Whether the whole segment is refused, and not just its payload.
fn condemns_all(cause: DropCause) -> bool {
    use DropCause::*;
    !matches!(cause, BeyondWindow | DuplicateData | ZeroWindow | TooManyGaps | NoMemory)
}
