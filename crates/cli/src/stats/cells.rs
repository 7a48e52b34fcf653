//! The figures and labels that several reports derive from the counters.

use std::time::SystemTime;

use shunt_stats::{Address, Counter, Reason, Socket};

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

/// The interface of an accelerated socket, or the reason of one that is not.
pub(super) fn path(socket: &Socket) -> String {
    match reason_name(socket) {
        Some(reason) => format!("kernel: {reason}"),
        None => format!("shunt: {}", socket.interface.get()),
    }
}

/// Seconds since 1970, to the millisecond.
pub(super) fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}

pub(super) fn address_or(address: &Address, absent: &str) -> String {
    address.get().map_or_else(|| absent.into(), |address| address.to_string())
}

/// The name of the reason why a socket is on the kernel. It is `unknown` for a reason that a newer
/// library has added.
pub(crate) fn reason_name(socket: &Socket) -> Option<&'static str> {
    (!socket.accelerated()).then(|| socket.reason.get().map_or("unknown", Reason::name))
}
