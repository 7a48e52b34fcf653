//! Steering round a fault in libmlx5's `ibv_post_send`.
//!
//! When the headers of a segmented send wrap at the end of the send queue, it writes the pointer
//! 32 bytes too far, and the card reads a stale one. So there the first segment goes by itself.

use shunt_device::{ETHERNET_HEADER_LEN, Frame};
use shunt_mlx5::wqe::{BLOCK, ControlSegment, EthernetSegment};
use shunt_verbs::QueuePair;

use crate::backend::card::Plan;
use crate::backend::card::vlan::HeaderRoom;

const PUSH_AND_FIN: u8 = 0x09;
const WINDOW_REDUCED: u8 = 0x80;

/// Whether the longest headers would wrap in the next WQE. Nothing may be waiting to be posted.
pub(super) fn is_near(queue_pair: &QueuePair) -> bool {
    const REACH: usize =
        size_of::<ControlSegment>() + size_of::<EthernetSegment>() + Plan::LONGEST_HEADERS;
    let Ok(queue) = queue_pair.expose() else { return false };
    // SAFETY: the queue pair is live, and the second word of its record counts the blocks posted.
    let posted = u32::from_be(unsafe { queue.dbrec.add(1).read_volatile() });
    let left = queue.sq_wqe_cnt - (posted & queue.sq_wqe_cnt.wrapping_sub(1));
    (left as usize) * BLOCK < REACH
}

/// The first segment of a frame that [`Plan::admit`] would cut, and the rest.
pub(super) fn split<'a>(frame: &Frame<'a>, rooms: &'a mut [HeaderRoom; 2]) -> [Frame<'a>; 2] {
    let (size, len) = (usize::from(frame.segment_size), frame.headers.len());
    let (ip, ipv4) = (ETHERNET_HEADER_LEN, !frame.ipv6);
    let (length_at, counted_from, tcp) =
        if ipv4 { (ip + 2, ip, ip + 20) } else { (ip + 4, ip + 40, ip + 40) };
    let [first, rest] = rooms;
    for (room, payload) in [(&mut *first, size), (&mut *rest, frame.payload_len() - size)] {
        room[..len].copy_from_slice(frame.headers);
        let length = (len + payload - counted_from) as u16;
        room[length_at..][..2].copy_from_slice(&length.to_be_bytes());
    }
    first[tcp + 13] &= !PUSH_AND_FIN;
    rest[tcp + 13] &= !WINDOW_REDUCED;
    add(&mut rest[tcp + 4..][..4], size);
    add(&mut rest[ip + 4..][..2], ipv4.into());

    let (front, front_rest) = frame.payload[0].split_at(size.min(frame.payload[0].len()));
    let (back, back_rest) = frame.payload[1].split_at(size - front.len());
    [
        Frame { headers: &first[..len], payload: [front, back], segment_size: 0, ..*frame },
        Frame { headers: &rest[..len], payload: [front_rest, back_rest], ..*frame },
    ]
}

/// Adds to a big-endian field, which wraps.
fn add(field: &mut [u8], mut amount: usize) {
    for byte in field.iter_mut().rev() {
        amount += usize::from(*byte);
        *byte = amount as u8;
        amount >>= 8;
    }
}
