//! A plain packet socket that takes the frames for which a ring has no room.
//!
//! It holds them in kernel memory, as a UDP socket would, and costs none while it is empty. Frames
//! go to it from when the ring is full until it is empty again, and the reader turns to it only when
//! the ring is empty. So their order is kept.

mod filters;
mod segment_sizes;

use std::os::fd::{AsFd, AsRawFd};

use shunt_device::wake;
use shunt_sys::{Errno, HiddenFd, option};
use zerocopy::IntoBytes;

pub(crate) use self::filters::Choice;
pub(super) use self::filters::STUB;
use self::segment_sizes::SegmentSizes;
use super::socket::{Arrival, Offloads, PacketSocket};
use crate::bpf::{Map, Program};
use crate::error::Step;
use crate::gauge::Gauge;
use crate::{Config, OpenError};

#[derive(Debug)]
enum Stage {
    /// Only the filter has been loaded. Closing a packet socket is slow, and most programs never
    /// need this one.
    Prepared {
        filter: HiddenFd,
    },
    Open(PacketSocket),
}

#[derive(Debug)]
pub(super) struct Overflow {
    stage: Stage,
    /// Present if its frames come without offload headers.
    sizes: Option<SegmentSizes>,
    /// The frames that have been read or lost.
    drained: u64,
    dropped: u64,
}

impl Overflow {
    /// Also returns the filter that the ring must have. `gauge` is the map of the ring's gauge.
    pub(super) fn new(
        choice: Choice<'_>,
        gauge: &Map,
        config: &Config,
    ) -> Result<(Self, Program), OpenError> {
        let sizes = (!config.use_udp_offload_headers).then(segment_sizes::map).transpose()?;
        let [for_ring, own] = filters::load(choice, gauge, sizes.as_ref())?;
        let sizes = sizes.as_ref().map(SegmentSizes::new).transpose()?;
        let filter = own.keep().step("keep a socket filter")?;
        Ok((Self { stage: Stage::Prepared { filter }, sizes, drained: 0, dropped: 0 }, for_ring))
    }

    /// Opens the socket, bound like `ring`, for the frames that the ring has no room for. If it is
    /// open already, this only grows its buffer. `wake` is the epoll set that the reader sleeps on,
    /// if it has one.
    pub(super) fn open(
        &mut self,
        ring: &PacketSocket,
        (ifindex, ethertype): (u32, i32),
        bytes: i32,
        wake: Option<&HiddenFd>,
    ) -> Result<(), OpenError> {
        let filter = match &self.stage {
            Stage::Open(socket) => return socket.grow_receive_buffer(bytes),
            Stage::Prepared { filter } => filter.as_fd().as_raw_fd(),
        };
        let socket = PacketSocket::new()?;
        // The calling thread may have moved to another namespace, where the index means another link.
        if socket.namespace() != ring.namespace() {
            return Err(OpenError::NoInterface(ifindex));
        }
        socket.grow_receive_buffer(bytes)?;
        option::set(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, filter)
            .and_then(|()| socket.set(libc::PACKET_IGNORE_OUTGOING, 1))
            .and_then(|()| socket.set(libc::PACKET_VNET_HDR, self.sizes.is_none().into()))
            .and_then(|()| socket.describe_arrivals())
            .step("set up the overflow socket")?;
        wake.map(|set| wake::add(set, socket.as_fd())).transpose().step("watch a socket")?;
        socket.bind(ifindex, ethertype)?;
        self.stage = Stage::Open(socket);
        Ok(())
    }

    /// Whether it has a frame, or is about to get one.
    #[inline]
    pub(super) fn is_in_use(&self, gauge: &Gauge) -> bool {
        gauge.spilled() != self.drained
    }

    /// Reads its oldest frame into `buffer`, behind the offload header.
    pub(super) fn read(&mut self, gauge: &Gauge, buffer: &mut [u8]) -> Option<Arrival> {
        while self.is_in_use(gauge) {
            let Stage::Open(socket) = &self.stage else { break };
            let outcome = match &self.sizes {
                None => socket.read(buffer),
                Some(sizes) => read_with_note(socket, sizes, gauge, buffer),
            };
            match outcome {
                // A read reports each loss of the link once, before it returns queued frames.
                Err(Errno::NETDOWN) => {}
                // The kernel has taken a frame from the queue that it cannot hand over whole.
                Err(Errno::INVAL | Errno::MSGSIZE) => self.count(gauge, 0, 1),
                Err(_) => {
                    self.collect_drops(gauge);
                    break;
                }
                Ok(arrival) => {
                    self.count(gauge, 1, 0);
                    return Some(arrival);
                }
            }
        }
        None
    }

    /// Learns how many frames its buffer had no room for.
    pub(super) fn collect_drops(&mut self, gauge: &Gauge) {
        if let (true, Stage::Open(socket)) = (self.is_in_use(gauge), &self.stage) {
            self.count(gauge, 0, socket.take_drops());
        }
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped
    }

    fn count(&mut self, gauge: &Gauge, read: u64, dropped: u64) {
        self.drained += read + dropped;
        self.dropped += dropped;
        gauge.set_drained(self.drained);
        if let (false, Some(sizes)) = (self.is_in_use(gauge), &self.sizes) {
            sizes.forget_before(self.drained);
        }
    }
}

/// Reads a frame that has no offload header, and gives it one.
fn read_with_note(
    socket: &PacketSocket,
    sizes: &SegmentSizes,
    gauge: &Gauge,
    buffer: &mut [u8],
) -> Result<Arrival, Errno> {
    let (header, frame) = buffer.split_at_mut(Offloads::LEN);
    let arrival = socket.read(frame)?;
    let is_whole = arrival.len != STUB as usize;
    let segment_size = is_whole.then(|| sizes.take(arrival.len, gauge.spilled())).flatten();
    let segment_size = segment_size.ok_or(Errno::MSGSIZE)?;
    header.copy_from_slice(Offloads { segment_size, ..Offloads::default() }.as_bytes());
    Ok(Arrival { len: Offloads::LEN + arrival.len, ..arrival })
}
