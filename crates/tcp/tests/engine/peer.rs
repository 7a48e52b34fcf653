//! One engine, and a peer whose every segment the test writes. Both streams start at zero.

use shunt_tcp::{Connection, Info, Options, Outcome, Segment, Snapshot, Stall, Timestamps};

use crate::wire::{ACK, Packet, byte_at};

pub(crate) const MSS: u32 = 1000;
pub(crate) const MS: u64 = 1000;
pub(crate) const RTT: u64 = 10 * MS;
/// One round trip and Linux's 200 ms floor on the margin.
pub(crate) const RTO: u64 = 210 * MS;
pub(crate) const WINDOW: u16 = 60_000;

/// SACK, but no timestamps, scaling or ECN.
pub(crate) fn plain() -> Snapshot {
    Snapshot {
        snd_wnd: WINDOW.into(),
        rcv_wnd: WINDOW.into(),
        mss: MSS as u16,
        sack: true,
        srtt: RTT as u32,
        ..Snapshot::default()
    }
}

pub(crate) fn stamped() -> Snapshot {
    let timestamps = Some(Timestamps { value: 5000, microseconds: false });
    Snapshot { mss: MSS as u16 + 12, timestamps, ..plain() }
}

pub(crate) fn nodelay() -> Options {
    Options { nodelay: true, ..Options::default() }
}

pub(crate) fn ack(ack: u32) -> Packet {
    Packet { ack, flags: ACK, window: WINDOW, ..Packet::default() }
}

pub(crate) fn sack(up_to: u32, blocks: &[(u32, u32)]) -> Packet {
    Packet { sack: blocks.to_vec(), ..ack(up_to) }
}

pub(crate) fn data(seq: u32, len: u32) -> Packet {
    Packet { seq, len, ..ack(0) }
}

/// The position and length of each packet.
pub(crate) fn spans(packets: &[Packet]) -> Vec<(u32, u32)> {
    packets.iter().map(|packet| (packet.seq, packet.len)).collect()
}

pub(crate) struct Bench {
    pub(crate) engine: Connection,
    pub(crate) now: u64,
    /// Each call of `store`: position, length, and whether in order.
    pub(crate) stored: Vec<(u32, usize, bool)>,
}

impl Bench {
    pub(crate) fn new(snapshot: Snapshot, options: Options) -> Self {
        let now = 77_000 * MS;
        Bench { engine: Connection::new(&snapshot, &options, now), now, stored: Vec::new() }
    }

    pub(crate) fn established() -> Self {
        Bench::new(plain(), nodelay())
    }

    /// `segments` full segments were sent a round trip ago.
    pub(crate) fn with_flight(snapshot: Snapshot, segments: u32) -> Self {
        let mut bench = Bench::new(snapshot, nodelay());
        assert_eq!(bench.write(segments * MSS).len(), segments as usize);
        bench.now += RTT;
        bench
    }

    pub(crate) fn feed(&mut self, packet: Packet) -> Outcome {
        let bytes = packet.encode();
        let segment = Segment::parse(&bytes, packet.marked).unwrap();
        self.engine.handle_segment(self.now, &segment, |seq, bytes, in_order| {
            assert_eq!(bytes[0], byte_at(seq.0));
            self.stored.push((seq.0, bytes.len(), in_order));
            true
        })
    }

    pub(crate) fn sent(&mut self) -> Vec<Packet> {
        let mut packets = Vec::new();
        if self.engine.wants_transmit() {
            self.engine.transmit(self.now, |outgoing| {
                packets.push(Packet::decode(outgoing));
                true
            });
        }
        assert!(!self.engine.wants_transmit());
        packets
    }

    pub(crate) fn answer_to(&mut self, packet: Packet) -> Vec<Packet> {
        self.feed(packet);
        self.sent()
    }

    pub(crate) fn write(&mut self, len: u32) -> Vec<Packet> {
        self.engine.written(len as usize, false);
        self.sent()
    }

    pub(crate) fn read(&mut self, len: u32) -> Vec<Packet> {
        self.engine.consumed(len as usize);
        self.sent()
    }

    /// Jumps to the next deadline. Returns the wait and the verdict.
    pub(crate) fn expire(&mut self) -> (u64, Option<Stall>) {
        let wait = self.engine.deadline().expect("a timer is running") - self.now;
        self.now += wait;
        (wait, self.engine.handle_timeout(self.now))
    }

    pub(crate) fn info(&self) -> Info {
        self.engine.info(self.now)
    }
}
