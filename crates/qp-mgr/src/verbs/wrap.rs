//! A workaround for a bug in libmlx5's `ibv_post_send`.
//!
//! When the headers of a segmented send wrap at the end of the send queue, libmlx5 writes the
//! payload's pointer 32 bytes too far, and the card reads a stale one. So near the end of the
//! queue, the first segment is sent by itself.

use shunt_device::{ETHERNET_HEADER_LEN, Frame};
use shunt_mlx5::wqe::{BLOCK, ControlSegment, EthernetSegment};
use shunt_verbs::QueuePair;

use crate::Plan;
use crate::link::HeaderRoom;

/// The rest of a frame may be near the end once more, and be split again.
pub(super) const MOST_PARTS: u32 = 3;

const IPV4_LENGTH: usize = ETHERNET_HEADER_LEN + 2;
const IPV4_IDENTIFICATION: usize = ETHERNET_HEADER_LEN + 4;
const IPV6_LENGTH: usize = ETHERNET_HEADER_LEN + 4;
const TCP_SEQUENCE: usize = 4;
const TCP_FLAGS: usize = 13;
const PUSH_AND_FIN: u8 = 0x09;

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
pub(super) fn split<'a>(
    frame: &Frame<'a>,
    rooms: &'a mut [HeaderRoom; 2],
) -> Option<[Frame<'a>; 2]> {
    let [front, back] = frame.payload.as_pair()?;
    let (size, len) = (usize::from(frame.segment_size), frame.headers.len());
    let tcp = frame.transport_offset();
    let (length_at, counted_from) =
        if frame.is_ipv6() { (IPV6_LENGTH, tcp) } else { (IPV4_LENGTH, ETHERNET_HEADER_LEN) };
    let [first, rest] = rooms;
    for (room, payload) in [(&mut *first, size), (&mut *rest, frame.payload.len() - size)] {
        room[..len].copy_from_slice(frame.headers);
        let length = (len + payload - counted_from) as u16;
        room[length_at..][..2].copy_from_slice(&length.to_be_bytes());
    }
    first[tcp + TCP_FLAGS] &= !PUSH_AND_FIN;

    add(&mut rest[tcp + TCP_SEQUENCE..][..4], size);
    if !frame.is_ipv6() {
        add(&mut rest[IPV4_IDENTIFICATION..][..2], 1);
    }

    let (front, front_rest) = front.split_at(size.min(front.len()));
    let (back, back_rest) = back.split_at(size - front.len());
    Some([
        Frame { headers: &first[..len], payload: [front, back].into(), segment_size: 0, ..*frame },
        Frame { headers: &rest[..len], payload: [front_rest, back_rest].into(), ..*frame },
    ])
}

/// Adds to a big-endian field, which wraps.
fn add(field: &mut [u8], mut amount: usize) {
    for byte in field.iter_mut().rev() {
        amount += usize::from(*byte);
        *byte = amount as u8;
        amount >>= 8;
    }
}
