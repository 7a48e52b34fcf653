//! A byte pattern that reveals any loss, repeat or reordering, and a seeded random number
//! generator.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;

pub(crate) const KB: usize = 1024;
pub(crate) const MB: usize = 1024 * KB;

pub(crate) fn pattern(range: Range<usize>) -> Vec<u8> {
    range.map(|position| ((position as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
}

#[track_caller]
pub(crate) fn assert_pattern(bytes: &[u8], start: usize) {
    assert!(bytes == pattern(start..start + bytes.len()), "wrong bytes from {start} on");
}

pub(crate) fn send(mut socket: &TcpStream, range: Range<usize>) {
    socket.write_all(&pattern(range)).unwrap();
}

#[track_caller]
pub(crate) fn expect(mut socket: &TcpStream, range: Range<usize>) {
    let mut bytes = vec![0; range.len()];
    socket.read_exact(&mut bytes).unwrap();
    assert_pattern(&bytes, range.start);
}

/// Checks that new bytes flow both ways.
#[track_caller]
pub(crate) fn converse(near: &TcpStream, far: &TcpStream) {
    for (from, to) in [(near, far), (far, near)] {
        send(from, 0..5000);
        expect(to, 0..5000);
    }
}

pub(crate) struct Dice(pub(crate) u64);

impl Dice {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}
