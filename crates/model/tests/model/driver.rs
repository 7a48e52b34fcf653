//! The least of drivers: it writes whatever bytes a test gives it.

use std::ptr::NonNull;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_device::{Delivery, FlowKey};
use shunt_model::{
    Access, Card, Config, CqLayout, MemoryPort, Port, QpKind, QpLayout, QpRequest, QpState, Rule,
    RuleId,
};

/// The address by which WQEs know the registered memory, whose byte i starts as i.
pub(crate) const BASE: u64 = 0x1000_0000;
pub(crate) const MEMORY_LEN: usize = 1 << 20;
/// Where receive buffers start in it.
pub(crate) const BUFFERS: usize = 1 << 19;
const BUFFER_LEN: usize = 2048;
pub(crate) const SIGNALLED: u8 = 0x08;
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cqe(pub(crate) [u8; 64]);

impl Cqe {
    pub(crate) fn word(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.0[offset..][..4].try_into().unwrap())
    }

    /// Opcode, WQE counter and, for an error, syndrome.
    pub(crate) fn summary(&self) -> (u8, u16, u8) {
        let opcode = self.0[63] >> 4;
        (opcode, (self.word(60) >> 16) as u16, if opcode >= 13 { self.0[55] } else { 0 })
    }
}

pub(crate) struct Driver {
    pub(crate) card: Card,
    pub(crate) cq: CqLayout,
    pub(crate) qp: QpLayout,
    pub(crate) key: u32,
    pub(crate) produced: u16,
    pub(crate) posted: u16,
    pub(crate) consumed: u32,
    pub(crate) half: usize,
    memory: NonNull<[u8]>,
}

// SAFETY: the driver owns its memory.
unsafe impl Send for Driver {}

impl Driver {
    /// A raw-packet QP in RTS, and the far end of its wire.
    pub(crate) fn new(config: Config) -> (Self, MemoryPort) {
        let (near, far) = MemoryPort::pair(1500).unwrap();
        (Self::on(config, near), far)
    }

    pub(crate) fn on(config: Config, port: impl Port + 'static) -> Self {
        let mut driver =
            Self::in_reset(Card::new(config, port).unwrap(), QpKind::RawPacket, 63, 64);
        driver.start();
        driver
    }

    /// 16 blocks for sends, 16 WQEs of two segments for receives, and one CQ for both.
    pub(crate) fn in_reset(mut card: Card, kind: QpKind, entries: u32, cqe_size: u32) -> Self {
        let cq = card.create_cq(entries, cqe_size).unwrap();
        let request = QpRequest {
            send_cq: cq.number,
            receive_cq: cq.number,
            send_blocks: 16,
            receive_wqes: 16,
            receive_segments: 2,
        };
        let qp = card.create_qp_of(kind, &request).unwrap();
        let bytes: Box<[u8]> = (0..MEMORY_LEN).map(|i| i as u8).collect();
        let memory = NonNull::from(Box::leak(bytes));
        // SAFETY: the memory is freed only when the driver, and so the card, is finished with.
        let key = unsafe { card.register_in(0, memory, BASE, Access(7)) }.unwrap();
        Self { card, cq, qp, key, produced: 0, posted: 0, consumed: 0, half: 0, memory }
    }

    pub(crate) fn start(&mut self) {
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            self.card.modify_qp(self.qp.number, state).unwrap();
        }
    }

    pub(crate) fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the card runs only through `self`, which this borrows.
        unsafe { self.memory.as_mut() }
    }

    /// Registers the memory a second time.
    pub(crate) fn register_again(&mut self, domain: u32, access: Access) -> u32 {
        // SAFETY: as for the first time.
        unsafe { self.card.register_in(domain, self.memory, BASE, access) }.unwrap()
    }

    pub(crate) fn pointer(&self, offset: usize, len: usize) -> Vec<u8> {
        pointer(self.key, offset, len)
    }

    /// A signalled WQE for the next place in the queue.
    pub(crate) fn wqe(&self, opcode: u8, body: &[&[u8]]) -> Vec<u8> {
        let body = body.concat();
        let first = u32::from(self.produced) << 8 | u32::from(opcode);
        let second = self.qp.number << 8 | (1 + body.len() as u32 / 16);
        [[first, second, SIGNALLED.into(), 0].map(u32::to_be_bytes).as_flattened(), &body].concat()
    }

    /// A WQE that carries the whole frame, and asks for its checksums.
    pub(crate) fn inline_send(&self, frame: &[u8]) -> Vec<u8> {
        self.wqe(0x0a, &[&ethernet(0xc0, 0, &frame[..18]), &inline(&frame[18..])])
    }

    /// Writes a WQE to the queue and the record, but not the register.
    pub(crate) fn write(&mut self, wqe: &[u8]) {
        for block in wqe.chunks(64) {
            poke(self.qp.send_buffer, usize::from(self.produced % 16) * 64, block);
            self.produced = self.produced.wrapping_add(1);
        }
        poke(self.qp.record.cast(), 4, &u32::from(self.produced).to_be_bytes());
    }

    pub(crate) fn ring(&mut self, bytes: &[u8]) {
        poke(self.qp.register, self.half, bytes);
        self.half ^= 256;
        self.card.after_doorbell();
    }

    pub(crate) fn post(&mut self, wqe: &[u8]) {
        self.write(wqe);
        self.ring(&wqe[..8]);
    }

    pub(crate) fn post_receive_wqe(&mut self, segments: &[u8]) {
        poke(self.qp.receive_buffer, usize::from(self.posted % 16) * 32, segments);
        self.posted = self.posted.wrapping_add(1);
        poke(self.qp.record.cast(), 0, &u32::from(self.posted).to_be_bytes());
    }

    pub(crate) fn post_receives(&mut self, count: usize) {
        for _ in 0..count {
            let buffer =
                self.pointer(BUFFERS + usize::from(self.posted % 16) * BUFFER_LEN, BUFFER_LEN);
            self.post_receive_wqe(&[buffer, terminator()].concat());
        }
    }

    pub(crate) fn steer(&mut self, flow: &FlowKey, tag: u32) -> RuleId {
        self.card.create_rule(self.qp.number, Rule::new(flow, Delivery::Exclusive, tag)).unwrap()
    }

    pub(crate) fn poll(&mut self) -> Option<Cqe> {
        self.card.before_poll();
        let (count, size) = (self.cq.cqe_count, self.cq.cqe_size as usize);
        let end = (self.consumed % count + 1) as usize * size;
        // SAFETY: the entry lies within the queue.
        let entry = unsafe { self.cq.buffer.add(end - 64).cast::<[u8; 64]>().read() };
        if entry[63] >> 4 == 15 || u32::from(entry[63] & 1) != (self.consumed / count) & 1 {
            return None;
        }
        self.consumed += 1;
        poke(self.cq.record.cast(), 0, &self.consumed.to_be_bytes());
        Some(Cqe(entry))
    }

    pub(crate) fn summaries(&mut self) -> Vec<(u8, u16, u8)> {
        std::iter::from_fn(|| self.poll()).map(|cqe| cqe.summary()).collect()
    }

    /// What a receive completion's buffer holds.
    pub(crate) fn received(&mut self, cqe: Cqe) -> Vec<u8> {
        let start = BUFFERS + usize::from(cqe.summary().1 % 16) * BUFFER_LEN;
        self.memory()[start..][..cqe.word(44) as usize].to_vec()
    }

    /// The next frame if there is one, with its buffer posted again.
    pub(crate) fn next_frame(&mut self) -> Option<(Cqe, Vec<u8>)> {
        let cqe = std::iter::from_fn(|| self.poll()).find(|cqe| cqe.summary().0 != 0)?;
        assert_eq!(cqe.summary().0, 2, "{cqe:?}");
        let frame = self.received(cqe);
        self.post_receives(1);
        Some((cqe, frame))
    }

    pub(crate) fn arm(&mut self, sequence: u32) {
        let command = (sequence << 28 | self.consumed).to_be_bytes();
        poke(self.cq.record.cast(), 4, &command);
        poke(self.cq.uar, 0x20, &[command, self.cq.number.to_be_bytes()].concat());
    }

    pub(crate) fn is_woken_within(&self, time: Duration) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.card.wake_fd(), PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::try_from(time).unwrap())).unwrap() == 1
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the card is not stepped again.
        drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
    }
}

pub(crate) fn poke(start: NonNull<u8>, offset: usize, bytes: &[u8]) {
    // SAFETY: the tests name only places within a queue's memory.
    unsafe { start.add(offset).as_ptr().copy_from(bytes.as_ptr(), bytes.len()) }
}

pub(crate) fn pointer(key: u32, offset: usize, len: usize) -> Vec<u8> {
    let address = BASE + offset as u64;
    [&(len as u32).to_be_bytes()[..], &key.to_be_bytes(), &address.to_be_bytes()].concat()
}

pub(crate) fn terminator() -> Vec<u8> {
    padded(vec![0, 0, 0, 0, 0, 0, 1])
}

pub(crate) fn inline(bytes: &[u8]) -> Vec<u8> {
    padded([&(1 << 31 | bytes.len() as u32).to_be_bytes(), bytes].concat())
}

pub(crate) fn ethernet(checksums: u8, mss: u16, header: &[u8]) -> Vec<u8> {
    let len = (header.len() as u16).to_be_bytes();
    padded([&[0, 0, 0, 0, checksums, 0][..], &mss.to_be_bytes(), &[0; 4], &len, header].concat())
}

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(16), 0);
    bytes
}

/// A directory that is removed afterwards.
pub(crate) struct Scratch(pub(crate) std::path::PathBuf);

impl Scratch {
    pub(crate) fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("shunt-model-{}-{name}", std::process::id()));
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
