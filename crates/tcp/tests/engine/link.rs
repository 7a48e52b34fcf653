//! Two engines joined by a seeded, faulty link whose clock jumps to the next event.

use std::collections::BTreeMap;

use shunt_tcp::{Connection, Options, Segment, Seq, Snapshot, Stall};

use crate::wire::{CWR, Packet, byte_at};

const RING_LEN: usize = 1 << 21;
const MAX_STEPS: usize = 1_000_000;

/// The link and the two programs. Chances are in thousandths, times in microseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conditions {
    pub(crate) delay: u64,
    pub(crate) loss: u64,
    pub(crate) reordering: u64,
    pub(crate) duplication: u64,
    pub(crate) marking: u64,
    pub(crate) device_full: u64,
    /// The chance, at each step, that an engine is replaced by one made from its snapshot.
    pub(crate) replacement: u64,
    pub(crate) largest_write: u64,
    /// The time between reads, each of at most 16 KiB.
    pub(crate) read_pause: u64,
}

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % bound
    }

    pub(crate) fn chance(&mut self, thousandths: u64) -> bool {
        self.below(1000) < thousandths
    }
}

pub(crate) struct End {
    pub(crate) engine: Connection,
    ring: Vec<u8>,
    unwritten: usize,
    unread: usize,
    next_read: u64,
}

pub(crate) struct Link {
    pub(crate) ends: [End; 2],
    pub(crate) now: u64,
    conditions: Conditions,
    random: Random,
    /// Packets and their destinations, by arrival time and then by order of sending.
    wire: BTreeMap<(u64, u64), (usize, Packet)>,
    sent: u64,
    /// Segments with payload that the link lost.
    pub(crate) lost: u32,
}

impl Link {
    /// Both streams start just before the sequence numbers wrap.
    pub(crate) fn new(
        common: Snapshot,
        options: Options,
        conditions: Conditions,
        seed: u64,
    ) -> Self {
        let mut random = Random(seed);
        let starts = [(); 2].map(|()| Seq(0) - random.below(50_000) as u32);
        let window = (options.receive_buffer.size / 2).min(60_000);
        let ends = [0, 1].map(|side| {
            let (ours, theirs) = (starts[side], starts[1 - side]);
            let snapshot = Snapshot {
                snd_una: ours,
                snd_nxt: ours,
                write_end: ours,
                snd_wnd: window,
                snd_wl1: theirs,
                read_seq: theirs,
                rcv_nxt: theirs,
                rcv_wup: theirs,
                rcv_wnd: window,
                srtt: 2 * conditions.delay as u32,
                ..common
            };
            let engine = Connection::new(&snapshot, &options, 0);
            End { engine, ring: vec![0; RING_LEN], unwritten: 0, unread: 0, next_read: 0 }
        });
        Link { ends, now: 0, conditions, random, wire: BTreeMap::new(), sent: 0, lost: 0 }
    }

    /// Sends `lengths[side]` bytes from each side, and checks every byte as it is read.
    pub(crate) fn transfer(&mut self, lengths: [usize; 2]) {
        for side in [0, 1] {
            self.ends[side].unwritten = lengths[side];
            self.ends[1 - side].unread = lengths[side];
        }
        for _ in 0..MAX_STEPS {
            self.deliver();
            for side in [0, 1] {
                self.run_program(side);
                self.transmit(side);
            }
            let Some(next) = self.next_event() else {
                let left = self.ends.each_ref().map(|end| end.unread);
                return assert_eq!(left, [0, 0], "both ends are idle with bytes undelivered");
            };
            self.now = self.now.max(next);
        }
        panic!("the transfer does not end");
    }

    fn next_event(&self) -> Option<u64> {
        let ends = self.ends.iter().flat_map(|end| {
            let busy = end.engine.wants_transmit() || end.unwritten > 0 && end.engine.writable();
            let read = (end.engine.readable() > 0).then_some(end.next_read);
            [end.engine.deadline(), busy.then_some(self.now + 1), read]
        });
        ends.flatten().chain(self.wire.keys().next().map(|key| key.0)).min()
    }

    /// Delivers a short batch of what has arrived.
    fn deliver(&mut self) {
        for _ in 0..=self.random.below(3) {
            let Some(next) = self.wire.first_entry().filter(|it| it.key().0 <= self.now) else {
                return;
            };
            let (side, packet) = next.remove();
            let End { engine, ring, .. } = &mut self.ends[side];
            let bytes = packet.encode();
            let segment = Segment::parse(&bytes, packet.marked).unwrap();
            let outcome = engine.handle_segment(self.now, &segment, |seq, bytes, _| {
                for (offset, &byte) in bytes.iter().enumerate() {
                    ring[(seq.0 as usize + offset) % RING_LEN] = byte;
                }
                true
            });
            assert_eq!(outcome.hand_back, None);
        }
    }

    fn run_program(&mut self, side: usize) {
        let end = &mut self.ends[side];
        if self.random.chance(self.conditions.replacement) {
            let mut options = *end.engine.options();
            options.receive_buffer.size = end.engine.receive_buffer();
            end.engine = Connection::new(&end.engine.snapshot(self.now), &options, self.now);
        }
        if end.engine.deadline().is_some_and(|at| at <= self.now) {
            assert_ne!(end.engine.handle_timeout(self.now), Some(Stall::TimedOut));
        }
        if end.engine.readable() > 0 && self.now >= end.next_read {
            let limit = if self.conditions.read_pause == 0 { usize::MAX } else { 16 << 10 };
            let len = end.engine.readable().min(limit);
            for seq in (0..len as u32).map(|offset| end.engine.read_seq() + offset) {
                assert_eq!(end.ring[seq.0 as usize % RING_LEN], byte_at(seq.0), "at {seq:?}");
            }
            end.engine.consumed(len);
            end.unread -= len;
            end.next_read = self.now + self.conditions.read_pause;
        }
        if end.unwritten > 0 && end.engine.writable() {
            let wanted = 1 + self.random.below(self.conditions.largest_write) as usize;
            let len = wanted.min(end.unwritten).min(end.engine.send_space());
            end.unwritten -= len;
            end.engine.written(len, end.unwritten > 0 && self.random.chance(50));
        }
    }

    fn transmit(&mut self, side: usize) {
        let engine = &mut self.ends[side].engine;
        if !engine.wants_transmit() {
            return;
        }
        let (edge, una, write_end) = (engine.window_edge(), engine.snd_una(), engine.write_end());
        let mut packets = Vec::new();
        engine.transmit(self.now, |outgoing| {
            let end = outgoing.seq + outgoing.len as u32;
            assert!(outgoing.len == 0 || una <= outgoing.seq && end <= write_end);
            let accepted = !self.random.chance(self.conditions.device_full);
            packets.extend(accepted.then(|| Packet::decode(outgoing)));
            accepted
        });
        assert!(engine.window_edge() >= edge);
        assert!(engine.window_edge() - engine.read_seq() <= engine.receive_buffer());
        for packet in packets.into_iter().flat_map(cut_into_segments) {
            self.carry(1 - side, packet);
        }
    }

    fn carry(&mut self, to: usize, mut packet: Packet) {
        let Conditions { delay, loss, reordering, duplication, marking, .. } = self.conditions;
        packet.marked &= self.random.chance(marking);
        for _ in 0..=u8::from(self.random.chance(duplication)) {
            let late =
                if self.random.chance(reordering) { self.random.below(3 * delay) } else { 0 };
            self.sent += 1;
            if self.random.chance(loss) {
                self.lost += u32::from(packet.len > 0);
            } else {
                self.wire.insert((self.now + delay + late, self.sent), (to, packet.clone()));
            }
        }
    }
}

/// What a device does with an offloaded segment.
fn cut_into_segments(whole: Packet) -> impl Iterator<Item = Packet> {
    let size = if whole.segment_size == 0 { whole.len.max(1) } else { whole.segment_size.into() };
    (0..whole.len.max(1)).step_by(size as usize).map(move |offset| Packet {
        seq: whole.seq.wrapping_add(offset),
        len: size.min(whole.len - offset),
        flags: if offset == 0 { whole.flags } else { whole.flags & !CWR },
        ..whole.clone()
    })
}
