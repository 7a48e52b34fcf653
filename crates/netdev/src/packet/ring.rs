//! The mapped receive ring (`TPACKET_V2`; version 3 holds frames back until a block is full).

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use libc::tpacket2_hdr;
use rustix::mm::MapFlags;
use rustix::net::{RecvFlags, recv};
use shunt_device::{Checksum, ETHERNET_HEADER_LEN, Received, checksum};
use shunt_sys::{Errno, Mapping, option};
use zerocopy::{FromBytes, IntoBytes};

use super::socket::{Offloads, PacketSocket};
use crate::bpf::Program;
use crate::error::Step;
use crate::{Config, OpenError, prefetch};

/// Enough for what the kernel puts in a slot ahead of the IP header.
const SLOT_OVERHEAD: usize = 96;
/// A multiple of every page size and every slot size, so that slots are evenly spaced.
const BLOCK_LEN: usize = 1 << 16;
const LONGEST_SLOT: usize = 1 << 14;
/// The kernel's `GRO_MAX_SIZE`, with room for headers. Pages are touched only as frames need them.
const LONGEST_FRAME: usize = (8 << 16) + 4096;
/// Bounds the frames too long for a slot that wait in the socket. The kernel doubles it.
const OVERSIZE_BACKLOG: i32 = 16 << 20;

/// A packet socket and its ring.
#[derive(Debug)]
pub(crate) struct ReceiveRing {
    slots: Mapping,
    slot_len: usize,
    /// The offset of the slot that is lent out, or else of the one to be filled next.
    position: usize,
    lent: bool,
    /// Holds the lent frame if it did not fit its slot.
    oversize: Mapping,
    pub(super) socket: PacketSocket,
    pub(super) received: u64,
    pub(super) dropped: u64,
}

impl ReceiveRing {
    /// Starts receiving the frames of `ethertype` that `filter` accepts.
    pub(super) fn new(
        socket: PacketSocket,
        config: &Config,
        ethertype: i32,
        filter: &Program,
    ) -> Result<Self, OpenError> {
        let slot_len = (config.mtu + SLOT_OVERHEAD).next_power_of_two().min(LONGEST_SLOT);
        let wanted = config.receive_slots.saturating_mul(slot_len).div_ceil(BLOCK_LEN);
        let blocks = wanted.min(config.receive_memory / BLOCK_LEN).max(1);
        let len = blocks * BLOCK_LEN;
        let request = [BLOCK_LEN, blocks, slot_len, len / slot_len].map(|field| field as u32);

        socket.set_buffer(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF, OVERSIZE_BACKLOG)?;
        option::set(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, filter.as_fd().as_raw_fd())
            .step("attach the socket filter")?;
        let slots = (|| {
            socket.set(libc::PACKET_VERSION, libc::tpacket_versions::TPACKET_V2 as i32)?;
            socket.set(libc::PACKET_IGNORE_OUTGOING, 1)?;
            socket.set(libc::PACKET_COPY_THRESH, 1)?;
            option::set_bytes(&socket, libc::SOL_PACKET, libc::PACKET_RX_RING, request.as_bytes())?;
            Mapping::shared(&socket, 0, len, MapFlags::empty())
        })()
        .step("set up the receive ring")?;
        let oversize =
            Mapping::anonymous(LONGEST_FRAME, MapFlags::NORESERVE).step("map a buffer")?;
        socket.bind(config.ifindex, ethertype)?;
        Ok(Self {
            slots,
            slot_len,
            position: 0,
            lent: false,
            oversize,
            socket,
            received: 0,
            dropped: 0,
        })
    }

    /// Takes back the lent frame, and tells whether another waits.
    #[inline]
    pub(super) fn has_frame(&mut self) -> bool {
        if self.lent {
            self.lent = false;
            // Release: the frame has been read before the kernel may overwrite it.
            self.status(self.position).store(libc::TP_STATUS_KERNEL, Release);
            self.position = self.after(self.position);
        }
        self.is_filled(self.position)
    }

    #[inline]
    pub(crate) fn receive(&mut self) -> Option<Received<'_>> {
        let (header, with_offloads) = loop {
            if !self.has_frame() {
                return None;
            }
            self.lent = true;
            let (slot, header) = (self.slots.as_ptr().wrapping_add(self.position), self.header());
            prefetch::frame(slot.wrapping_add(header.tp_mac.into()), header.tp_snaplen as usize);
            let (start, len) = if header.tp_snaplen == header.tp_len {
                let start = slot.wrapping_add(usize::from(header.tp_mac) - Offloads::LEN);
                (start, Offloads::LEN + header.tp_len as usize)
            } else if let Some(len) = self.fetch_oversize(header.tp_status) {
                (self.oversize.as_ptr(), len)
            } else {
                continue;
            };
            // SAFETY: the kernel wrote these bytes, which stay until the next call on `self`.
            break (header, unsafe { std::slice::from_raw_parts(start, len) });
        };
        self.received += 1;
        let (offloads, bytes) = Offloads::read_from_prefix(with_offloads).ok()?;
        // The kernel's word covers the transport checksum only.
        let trusted =
            header.tp_status & (libc::TP_STATUS_CSUMNOTREADY | libc::TP_STATUS_CSUM_VALID) != 0
                && bytes.get(ETHERNET_HEADER_LEN..).is_some_and(checksum::verify_ip_header);
        Some(Received {
            bytes,
            checksum: if trusted { Checksum::Trusted } else { Checksum::Unverified },
            tag: 0,
            segment_size: offloads.segment_size,
            system_time: system_time(&header),
            hardware_time: 0,
        })
    }

    /// When the frame that [`has_frame`](Self::has_frame) found arrived.
    pub(crate) fn next_system_time(&self) -> u64 {
        system_time(&self.header())
    }

    /// Adds the frames that the kernel found no slot for to `dropped`.
    pub(super) fn collect_drops(&mut self) {
        let mut seen_and_dropped = [0_u32; 2];
        let answer = seen_and_dropped.as_mut_bytes();
        if option::get_bytes(&self.socket, libc::SOL_PACKET, libc::PACKET_STATISTICS, answer)
            .is_ok()
        {
            self.dropped += u64::from(seen_and_dropped[1]);
        }
    }

    pub(super) fn slot_count(&self) -> usize {
        self.slots.len() / self.slot_len
    }

    /// How many frames wait, not counting a lent one.
    pub(super) fn waiting(&self) -> usize {
        let positions = std::iter::successors(Some(self.position), |&at| Some(self.after(at)));
        let unlent = positions.take(self.slot_count()).skip(self.lent.into());
        unlent.take_while(|&at| self.is_filled(at)).count()
    }

    /// Reads the whole of a frame that its slot cut short. The kernel queues such frames in the
    /// order of their slots, or drops them when the backlog is full.
    #[cold]
    fn fetch_oversize(&mut self, status: u32) -> Option<usize> {
        // SAFETY: the mapping is private, and no frame is borrowed while `self` is.
        let buffer = unsafe { self.oversize.memory().as_mut() };
        if status & libc::TP_STATUS_COPY != 0 {
            let read = || recv(&self.socket, &mut *buffer, RecvFlags::TRUNC);
            // Each time the link goes down, that is reported once, ahead of the queue.
            let result = std::iter::repeat_with(read).find(|it| *it != Err(Errno::NETDOWN));
            if let Some(Ok((len, whole))) = result
                && len == whole
            {
                return Some(len);
            }
        }
        self.dropped += 1;
        None
    }

    /// Of the present slot, which must be filled.
    #[inline]
    fn header(&self) -> tpacket2_hdr {
        // SAFETY: an aligned slot starts with this header, and the kernel leaves a filled one alone.
        unsafe { self.slots.as_ptr().add(self.position).cast::<tpacket2_hdr>().read() }
    }

    #[inline]
    fn after(&self, position: usize) -> usize {
        let next = position + self.slot_len;
        if next == self.slots.len() { 0 } else { next }
    }

    #[inline]
    fn is_filled(&self, position: usize) -> bool {
        // Acquire: the kernel writes the frame before its status.
        self.status(position).load(Acquire) & libc::TP_STATUS_USER != 0
    }

    #[inline]
    fn status(&self, position: usize) -> &AtomicU32 {
        // SAFETY: positions are slots' starts, where the kernel keeps an aligned status word.
        unsafe { AtomicU32::from_ptr(self.slots.as_ptr().add(position).cast()) }
    }
}

#[inline]
fn system_time(header: &tpacket2_hdr) -> u64 {
    u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec)
}
