//! The values that records are made of. All are atomic, because another process reads them.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::{FromBytes, IntoBytes};

use crate::reason::Reason;

/// A total or a gauge.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds without an atomic read-modify-write. Counts can be lost if two threads write at once.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Adds exactly, however many threads write.
    #[inline]
    pub fn add_shared(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Keeps the highest value seen.
    #[inline]
    pub fn raise(&self, value: u64) {
        self.set(self.get().max(value));
    }

    /// Keeps the highest value seen, however many threads write.
    pub fn raise_shared(&self, value: u64) {
        if value > self.get() {
            self.0.fetch_max(value, Relaxed);
        }
    }

    /// The value.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn atomic(&self) -> &AtomicU64 {
        &self.0
    }
}

/// Up to `N` bytes of text.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct Text<const N: usize>([AtomicU8; N]);

impl<const N: usize> Text<N> {
    /// Stores as much of `text` as fits.
    pub fn set(&self, text: &str) {
        let end = (0..=N.min(text.len())).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
        let padded = text.bytes().take(end).chain(std::iter::repeat(0));
        self.0.iter().zip(padded).for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }

    /// The text, with `?` in place of control and bidirectional characters, which could manipulate
    /// a terminal.
    pub fn get(&self) -> String {
        let bytes = self.0.iter().map(|cell| cell.load(Relaxed)).take_while(|byte| *byte != 0);
        let steers = |c: char| {
            c.is_control()
                || matches!(c, '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        };
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).replace(steers, "?")
    }
}

/// A socket address, or none.
#[derive(Clone, Debug, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Address {
    ip: [Counter; 2],
    /// The port, and a bit above it that is set if there is an address.
    port: Counter,
}

impl Address {
    /// Stores an address. An IPv4-mapped one is kept as IPv4.
    pub fn set(&self, address: impl Into<Option<SocketAddr>>) {
        let Some(address) = address.into() else { return self.port.set(0) };
        let bits = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        self.ip[0].set((bits >> 64) as u64);
        self.ip[1].set(bits as u64);
        self.port.set(1 << 16 | u64::from(address.port()));
    }

    /// The address.
    pub fn get(&self) -> Option<SocketAddr> {
        let [high, low] = self.ip.each_ref().map(|half| u128::from(half.get()));
        let ip = Ipv6Addr::from_bits(high << 64 | low).to_canonical();
        Some(self.port.get()).filter(|port| *port != 0).map(|port| (ip, port as u16).into())
    }
}

/// A [`Reason`], or none.
#[derive(Debug, FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct ReasonCell(AtomicU32);

impl ReasonCell {
    /// Stores a reason.
    #[inline]
    pub fn set(&self, reason: impl Into<Option<Reason>>) {
        self.0.store(reason.into().map_or(0, |reason| reason as u32 + 1), Relaxed);
    }

    /// Whether it holds no reason, not even one that this version does not know.
    pub fn is_none(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    /// The reason.
    pub fn get(&self) -> Option<Reason> {
        Reason::ALL.get(self.0.load(Relaxed).checked_sub(1)? as usize).copied()
    }
}

// Cloning copies the current value. A reader's snapshots are made of such clones.

impl Clone for Counter {
    fn clone(&self) -> Self {
        Self(self.get().into())
    }
}

impl<const N: usize> Clone for Text<N> {
    fn clone(&self) -> Self {
        Self(self.0.each_ref().map(|cell| cell.load(Relaxed).into()))
    }
}

impl Clone for ReasonCell {
    fn clone(&self) -> Self {
        Self(self.0.load(Relaxed).into())
    }
}
