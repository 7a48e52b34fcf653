//! The figures and labels that several reports derive from the counters.

use std::time::SystemTime;

use shunt_stats::{Address, Counter, Socket};

use super::entry::Entry;

/// Packets on the accelerated path and through the kernel, both ways together.
pub(super) fn packets(socket: &Socket) -> (u64, u64) {
    (
        sum([&socket.tx_packets, &socket.rx_packets]),
        sum([&socket.kernel_tx_packets, &socket.kernel_rx_packets]),
    )
}

pub(super) fn sum<const N: usize>(counters: [&Counter; N]) -> u64 {
    counters.iter().fold(0, |sum, counter| sum.saturating_add(counter.get()))
}

pub(super) fn drops(socket: &Socket) -> u64 {
    sum([
        &socket.drops_buffer_full,
        &socket.drops_ring_full,
        &socket.drops_filtered,
        &socket.drops_send_full,
        &socket.drops_refused,
    ])
}

/// The share of `part` in `part + rest`, rounded down so that 100% means all.
pub(super) fn share(part: u64, rest: u64) -> String {
    let permille = (u128::from(part) * 1000).checked_div(u128::from(part) + u128::from(rest));
    permille.map_or("-".into(), |permille| format!("{}.{}%", permille / 10, permille % 10))
}

/// Payload bytes on each path.
#[derive(Clone, Copy, Default)]
pub(super) struct Bytes {
    pub(super) accelerated: u64,
    pub(super) kernel: u64,
}

impl Bytes {
    pub(super) fn plus(self, other: Self) -> Self {
        let accelerated = self.accelerated.saturating_add(other.accelerated);
        Self { accelerated, kernel: self.kernel.saturating_add(other.kernel) }
    }

    pub(super) fn all(self) -> u64 {
        self.accelerated.saturating_add(self.kernel)
    }

    /// The accelerated share, for people.
    pub(super) fn share(self) -> String {
        share(self.accelerated, self.kernel)
    }

    /// The accelerated share from 0 to 1, unless there are no bytes.
    pub(super) fn ratio(self) -> Option<f64> {
        (self.all() != 0).then(|| self.accelerated as f64 / self.all() as f64)
    }
}

/// The bytes sent, and the bytes received.
#[derive(Clone, Copy)]
pub(super) struct Traffic(pub(super) [Bytes; 2]);

impl Traffic {
    /// `unseen` bytes went through the kernel without being counted in `socket`.
    pub(super) fn of(socket: &Socket, unseen: [u64; 2]) -> Self {
        let bytes = |accelerated: &Counter, kernel: &Counter, unseen| Bytes {
            accelerated: accelerated.get(),
            kernel: kernel.get().saturating_add(unseen),
        };
        Self([
            bytes(&socket.tx_bytes, &socket.kernel_tx_bytes, unseen[0]),
            bytes(&socket.rx_bytes, &socket.kernel_rx_bytes, unseen[1]),
        ])
    }

    pub(super) fn both(self) -> Bytes {
        self.0[0].plus(self.0[1])
    }
}

/// Seconds since 1970, to the millisecond.
pub(super) fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}

pub(super) fn address_or(address: &Address, absent: &str) -> String {
    address.get().map_or_else(|| absent.into(), |address| address.to_string())
}

/// The name of the reason why a socket, or one of its directions, is on the kernel.
pub(crate) fn reason_name(socket: &Socket) -> Option<&'static str> {
    Entry::new(0, socket.clone(), None).why().map(|why| why.name())
}

/// What that name means.
pub(crate) fn reason_sentence(socket: &Socket) -> Option<&'static str> {
    Entry::new(0, socket.clone(), None).why()?.sentence()
}
