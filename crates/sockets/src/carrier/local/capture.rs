//! Showing `shunt dump` the rings' bytes, as the TCP segments that would have carried them.

use shunt_device::Protocol;
use shunt_ring::{Envelope, Headers};
use shunt_stats::{Capture, Direction};

use super::INTERFACE;
use crate::request::IovCursor;
use crate::socket::Socket;

const HEADER_LEN: usize = 20;
/// An IP packet's length has 16 bits.
const LONGEST_SEGMENT: usize = 65_000;
const PUSH_AND_ACK: u8 = 0x18;

pub(super) struct Recorder {
    capture: Option<Capture>,
    /// The bytes that it has recorded in each [`Direction`], which stand in for sequence numbers.
    positions: [u32; 2],
}

impl Recorder {
    pub(super) fn new(capture: Option<Capture>) -> Self {
        Self { capture, positions: [1; 2] }
    }

    #[inline(always)]
    pub(super) fn is_wanted(&self) -> bool {
        self.capture.as_ref().is_some_and(Capture::wanted)
    }

    /// Records the next `len` bytes of the valid buffers at `pieces`.
    #[cold]
    pub(super) fn record(
        &mut self,
        direction: Direction,
        socket: &Socket,
        mut pieces: IovCursor<'_>,
        len: usize,
    ) {
        let (Some(capture), Some(local), Some(remote)) =
            (&self.capture, socket.local, socket.remote)
        else {
            return;
        };
        let (source, destination) =
            if direction == Direction::Out { (local, remote) } else { (remote, local) };
        let envelope = Envelope {
            protocol: Protocol::Tcp,
            source,
            destination,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
            dont_fragment: true,
        };
        let (mut headers, way) = (Headers::new(&envelope, [0; 6], [0; 6], 0), direction as usize);
        for start in (0..len).step_by(LONGEST_SEGMENT) {
            let payload = pieces.copy_out((len - start).min(LONGEST_SEGMENT));
            let tcp = headers.tcp_mut();
            tcp[4..8].copy_from_slice(&self.positions[way].to_be_bytes());
            tcp[8..12].copy_from_slice(&self.positions[1 - way].to_be_bytes());
            tcp[12..16].copy_from_slice(&[
                (HEADER_LEN as u8 / 4) << 4,
                PUSH_AND_ACK,
                u8::MAX,
                u8::MAX,
            ]);
            let mut frame =
                [headers.frame(HEADER_LEN, [&payload[..], &[]], 0).headers, &payload].concat();
            if direction == Direction::In {
                shunt_device::checksum::finish_packet(
                    &mut frame[shunt_device::ETHERNET_HEADER_LEN..],
                );
            }
            capture.record(direction, INTERFACE, &[&frame]);
            self.positions[way] = self.positions[way].wrapping_add(payload.len() as u32);
        }
    }
}
