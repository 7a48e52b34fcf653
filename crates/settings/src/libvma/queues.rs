//! The depths of the queues and the memory behind them, where one variable's unit or limit depends
//! on others.
//!
//! XLIO's receive queue is a striding one unless `STRQ` is off. Each of its work requests then has
//! a buffer of many strides, and a frame takes one stride or more. Shunt has a buffer for each
//! frame, so it counts a frame for each stride: no burst that XLIO would hold is too long.

use super::assignments::{Assignment, Assignments, Library};
use super::conversion::{Translation, atoi, bytes};

/// The defaults and limits in the libraries' `sys_vars.h` (libvma 9.8 and XLIO 3.61).
const DEFAULT_STRIDES: i64 = 2048;
const FEWEST_STRIDES: i64 = 512;
const MOST_STRIDES: i64 = 65536;
const DEFAULT_STRIDING_REQUESTS: i64 = 128;
const DEFAULT_BUFFERS: i64 = 200_000;
const VMA_RECEIVE_BATCH: i64 = 64;
const LARGEST_RECEIVE_BATCH: i64 = 1024;
const LARGEST_SEND_BATCH: i64 = 64;

/// Roughly how much memory libvma uses for one buffer at an MTU of 1,500.
const BUFFER_BYTES: i64 = 2048;

/// Whether XLIO would use a striding receive queue. It takes an unknown word for `on`.
pub(super) fn is_striding(all: &Assignments<'_>) -> bool {
    let is_off = |value: &str| {
        matches!(&*value.to_ascii_lowercase(), "off" | "disabled" | "0" | "regular_rq" | "2")
    };
    !all.get("STRQ").is_some_and(|it| is_off(it.value))
}

/// How many strides each receive buffer has, if `assignment` is about a striding queue.
fn strides(assignment: Assignment<'_>, all: &Assignments<'_>) -> Option<i64> {
    let asked = all.number("STRQ_NUM_STRIDES").unwrap_or(DEFAULT_STRIDES);
    let strides = (asked.clamp(FEWEST_STRIDES, MOST_STRIDES) as u32).next_power_of_two();
    (assignment.library == Library::Xlio && is_striding(all)).then_some(strides.into())
}

/// Why `assignment` has no effect with the kind of queue that `all` select.
pub(super) fn why_ignored(
    assignment: Assignment<'_>,
    all: &Assignments<'_>,
) -> Option<&'static str> {
    match (assignment.name, strides(assignment, all)) {
        ("RX_WRE_BATCHING", Some(_)) => Some(
            "With a striding queue it counts buffers of thousands of frames; use SHUNT_RECEIVE_BATCH.",
        ),
        ("STRQ_NUM_STRIDES", None) => {
            Some("Only XLIO has strides, and only while XLIO_STRQ is on.")
        }
        _ => None,
    }
}

/// `RX_WRE`.
pub(super) fn receive_depth(
    requests: Assignment<'_>,
    all: &Assignments<'_>,
) -> Option<Translation> {
    let count = atoi(requests.value);
    if let Some(strides) = strides(requests, all) {
        return depth(at_least_two_batches(count, 1) * strides);
    }
    let batch = match (all.number("RX_WRE_BATCHING"), requests.library) {
        (Some(batch), _) => batch.clamp(1, LARGEST_RECEIVE_BATCH),
        (None, Library::Vma) => VMA_RECEIVE_BATCH,
        (None, Library::Xlio) => LARGEST_RECEIVE_BATCH,
    };
    depth(at_least_two_batches(count, batch))
}

/// `STRQ_NUM_STRIDES`, which `RX_WRE` overrides.
pub(super) fn default_receive_depth(
    assignment: Assignment<'_>,
    all: &Assignments<'_>,
) -> Option<Translation> {
    depth(DEFAULT_STRIDING_REQUESTS * strides(assignment, all)?)
}

/// `TX_WRE`.
pub(super) fn send_depth(requests: Assignment<'_>, all: &Assignments<'_>) -> Option<Translation> {
    let batch = all.number("TX_WRE_BATCHING").unwrap_or(LARGEST_SEND_BATCH);
    depth(at_least_two_batches(atoi(requests.value), batch.clamp(1, LARGEST_SEND_BATCH)))
}

/// Both libraries deepen a queue that is shorter than this.
fn at_least_two_batches(requests: i64, batch: i64) -> i64 {
    requests.max(2 * batch)
}

fn depth(frames: i64) -> Option<Translation> {
    Some(Ok(frames.clamp(16, 32768).to_string()))
}

/// `RX_BUFS` and `TX_BUFS` together. Shunt's limit covers both directions, so the one that is not
/// set counts with its default.
pub(super) fn buffer_memory(_: Assignment<'_>, all: &Assignments<'_>) -> Option<Translation> {
    let receive = all.get("RX_BUFS").map(|it| atoi(it.value) * strides(it, all).unwrap_or(1));
    let counts = [receive, all.number("TX_BUFS")].map(|it| it.unwrap_or(DEFAULT_BUFFERS).max(0));
    Some(Ok(memory((counts.iter().sum::<i64>() * BUFFER_BYTES) as usize)))
}

/// `MEMORY_LIMIT`, where 0 asks for the default. XLIO shares the limit out among nginx's workers.
pub(super) fn memory_limit(limit: Assignment<'_>, all: &Assignments<'_>) -> Option<Translation> {
    let workers = all.number("NGINX_WORKERS_NUM").unwrap_or(1).max(1) as usize;
    match bytes(limit.value) {
        Ok(0) => None,
        total => Some(total.map(|total| memory(total / workers))),
    }
}

fn memory(bytes: usize) -> String {
    bytes.clamp(1 << 20, 64 << 30).to_string()
}
