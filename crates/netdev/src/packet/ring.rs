//! The mapped receive ring (`TPACKET_V2`; version 3 holds frames back until a block is full).

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use libc::tpacket2_hdr;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::mm::MapFlags;
use rustix::net::{RecvFlags, recv};
use shunt_device::{Checksum, ETHERNET_HEADER_LEN, Received, ReceivedFrame, checksum};
use shunt_sys::{Errno, HiddenFd, Mapping, option};
use zerocopy::{FromBytes, IntoBytes};

use super::overflow::{Choice, Overflow, STUB};
use super::socket::{Arrival, Offloads, PacketSocket};
use crate::error::Step;
use crate::gauge::{self, Gauge};
use crate::{Config, OpenError, prefetch};

/// Enough for what the kernel puts in a slot ahead of the IP header.
const SLOT_OVERHEAD: usize = 96;
/// A multiple of every page size and every slot size, so that slots are evenly spaced.
const BLOCK_LEN: usize = 1 << 16;
const LONGEST_SLOT: usize = 1 << 14;
/// The kernel's `GRO_MAX_SIZE`, with room for headers. Pages are touched only as frames need them.
const LONGEST_FRAME: usize = (8 << 16) + 4096;
/// The socket's buffer, which holds the frames that are too long for a slot. The kernel doubles it.
const OVERSIZE_BACKLOG: i32 = 16 << 20;
/// What the overflow socket holds beyond the UDP sockets' buffers, since TCP's frames wait there too.
const OVERFLOW_MARGIN: usize = 4 << 20;
/// Linux charges a socket's buffer more than this for any frame.
const LEAST_CHARGE: usize = 256;

/// The frame that is to be received next.
#[derive(Debug)]
struct Head {
    /// Its bytes are a range of the oversize buffer or else of the slots.
    frame: ReceivedFrame<Range<usize>>,
    is_oversize: bool,
    /// False for a frame from the overflow socket.
    has_slot: bool,
}

/// Where frames go when the ring is full.
#[derive(Debug)]
struct Spillway {
    gauge: Gauge,
    overflow: Overflow,
    /// The bytes of UDP socket buffer that it has been asked to match, and that it does match.
    wanted_backlog: usize,
    held_backlog: usize,
    /// The interface's index, and the ethertype.
    binding: (u32, i32),
}

/// Gives a socket a ring of `len` bytes. The kernel sleeps for tens of milliseconds in this.
pub(super) fn set_up(socket: &PacketSocket, slot_len: usize, len: usize) -> Result<(), OpenError> {
    let request = [BLOCK_LEN, len / BLOCK_LEN, slot_len, len / slot_len].map(|field| field as u32);
    socket.set_buffer(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF, OVERSIZE_BACKLOG)?;
    (|| {
        socket.set(libc::PACKET_VERSION, libc::tpacket_versions::TPACKET_V2 as i32)?;
        socket.set(libc::PACKET_IGNORE_OUTGOING, 1)?;
        socket.set(libc::PACKET_COPY_THRESH, 1)?;
        option::set_bytes(socket, libc::SOL_PACKET, libc::PACKET_RX_RING, request.as_bytes())
    })()
    .step("set up the receive ring")
}

/// A packet socket and its ring.
#[derive(Debug)]
pub(crate) struct ReceiveRing {
    slots: Mapping,
    slot_len: usize,
    /// The offset of the oldest slot that has not been consumed.
    position: usize,
    head: Option<Head>,
    /// Holds a frame that did not fit its slot, or that came from the overflow socket.
    oversize: Mapping,
    /// A leased ring has none, and drops what it has no room for.
    spillway: Option<Spillway>,
    pub(super) socket: PacketSocket,
    pub(super) received: u64,
    dropped: u64,
}

impl ReceiveRing {
    /// A ring for the frames of `ethertype` that `choice` wants, from [`listen`](Self::listen) on.
    pub(super) fn new(
        socket: PacketSocket,
        config: &Config,
        ethertype: i32,
        choice: Choice<'_>,
    ) -> Result<Self, OpenError> {
        let slot_len = (config.mtu + SLOT_OVERHEAD).next_power_of_two().min(LONGEST_SLOT);
        let wanted = config.receive_slots.saturating_mul(slot_len).div_ceil(BLOCK_LEN);
        let blocks = wanted.min(config.receive_memory / BLOCK_LEN).max(1);
        let len = blocks * BLOCK_LEN;

        let gauge_map = gauge::map(1)?;
        // One slot is kept free for the stub that wakes the reader when the overflow socket comes
        // into use.
        let gauge = Gauge::new(&gauge_map, 0, len / slot_len - 1)?;
        let (overflow, filter) = Overflow::new(choice, &gauge_map, config)?;
        option::set(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, filter.as_fd().as_raw_fd())
            .step("attach the socket filter")?;
        set_up(&socket, slot_len, len)?;
        socket.bind(config.ifindex, 0)?;
        let binding = (config.ifindex, ethertype);
        let spillway = Spillway { gauge, overflow, wanted_backlog: 0, held_backlog: 0, binding };
        Self::map(socket, slot_len, len, Some(spillway))
    }

    /// Takes over a ring that has been [set up](set_up), and that another process may have used.
    /// No frame may be arriving.
    pub(super) fn take_over(
        socket: PacketSocket,
        slot_len: usize,
        len: usize,
    ) -> Result<Self, OpenError> {
        let mut ring = Self::map(socket, slot_len, len, None)?;
        let discard = || recv(&ring.socket, &mut [0; 0], RecvFlags::empty());
        while matches!(discard(), Ok(_) | Err(Errno::NETDOWN | Errno::INVAL)) {}
        ring.socket.take_drops();
        ring.position = ring.find_position().step("find a ring's position")?;
        Ok(ring)
    }

    fn map(
        socket: PacketSocket,
        slot_len: usize,
        len: usize,
        spillway: Option<Spillway>,
    ) -> Result<Self, OpenError> {
        Ok(Self {
            slots: Mapping::shared(&socket, 0, len, MapFlags::empty()).step("map the ring")?,
            slot_len,
            position: 0,
            head: None,
            oversize: Mapping::anonymous(LONGEST_FRAME, MapFlags::NORESERVE)
                .step("map a buffer")?,
            spillway,
            socket,
            received: 0,
            dropped: 0,
        })
    }

    /// Empties every slot, and returns the offset of the one that the kernel will fill next.
    ///
    /// The kernel does not tell. But the socket polls readable if the slot before that one is marked
    /// as filled, which allows a binary search.
    fn find_position(&self) -> Result<usize, Errno> {
        let mark_first = |count| {
            for slot in 0..self.slot_count() {
                let status =
                    if slot < count { libc::TP_STATUS_USER } else { libc::TP_STATUS_KERNEL };
                self.status(slot * self.slot_len).store(status, SeqCst);
            }
        };
        let mut candidates = 0..self.slot_count();
        while candidates.len() > 1 {
            let middle = candidates.start.midpoint(candidates.end);
            mark_first(middle);
            let mut entry = [PollFd::new(&self.socket, PollFlags::IN)];
            retry_on_intr(|| poll(&mut entry, Some(&Timespec::default())))?;
            let is_before = entry[0].revents().contains(PollFlags::IN);
            candidates = if is_before { candidates.start..middle } else { middle..candidates.end };
        }
        mark_first(0);
        Ok(self.after(candidates.start * self.slot_len))
    }

    /// Starts receiving. It is never stopped, because unbinding a packet socket sleeps.
    pub(super) fn listen(&self) -> Result<(), OpenError> {
        self.spillway.iter().try_for_each(|it| self.socket.bind(it.binding.0, it.binding.1))
    }

    /// As [`shunt_device::Device::most_waiting`].
    pub(crate) fn most_waiting(&self) -> usize {
        let held = self.spillway.as_ref().map_or(0, |it| it.held_backlog);
        let overflow = if held == 0 { 0 } else { held + OVERFLOW_MARGIN };
        // The kernel doubles the size that it is given.
        self.slot_count() + 2 * overflow / LEAST_CHARGE
    }

    /// As [`shunt_device::Device::hold_backlog`], for a ring that listens. The limit only grows.
    /// `wake` is the epoll set that the reader sleeps on, if it has one.
    pub(super) fn hold_backlog(&mut self, bytes: usize, wake: Option<&HiddenFd>) {
        let Some(spillway) = &mut self.spillway else { return };
        let Spillway { overflow, wanted_backlog: wanted, held_backlog: held, binding, .. } =
            spillway;
        // Rounding spares a program with many sockets most of the system calls.
        *wanted = (*wanted).max(bytes.min(1 << 30).next_multiple_of(1 << 20));
        if wanted == held {
            return;
        }
        let plus = |margin: usize| (*wanted + margin) as i32;
        let grown = self.socket.grow_receive_buffer(plus(OVERSIZE_BACKLOG as usize));
        let open = |()| overflow.open(&self.socket, *binding, plus(OVERFLOW_MARGIN), wake);
        match grown.and_then(open) {
            Ok(()) => *held = *wanted,
            Err(error) => tracing::debug!("a full ring will drop datagrams: {error}"),
        }
    }

    /// Whether a frame waits. If so, it is the one that [`head`](Self::head) gives.
    #[inline]
    pub(super) fn has_frame(&mut self) -> bool {
        while self.head.is_none() {
            // The overflow socket is looked at first: the ring's frames are the older, and the
            // ring may fill between the two looks.
            let has_spilled = self.has_spilled();
            if self.is_filled(self.position) {
                self.head = self.read_slot();
                if self.head.is_none() {
                    self.release_slot();
                }
            } else if !(has_spilled && self.fetch_spilled()) {
                return false;
            }
        }
        true
    }

    /// Whether nothing waits, and the next frame will make the socket readable.
    pub(super) fn is_idle(&mut self) -> bool {
        let is_empty = !self.has_frame();
        // The fence ensures that either the filter sees the drained overflow socket and sends a
        // wake-up, or this sees the new frame.
        fence(SeqCst);
        is_empty && !self.has_spilled()
    }

    #[inline]
    fn has_spilled(&self) -> bool {
        self.spillway.as_ref().is_some_and(|it| it.overflow.is_in_use(&it.gauge))
    }

    /// The frame that [`has_frame`](Self::has_frame) has found.
    #[inline]
    pub(crate) fn head(&self) -> Option<Received<'_>> {
        let Head { frame, is_oversize, .. } = self.head.as_ref()?;
        Some(frame.with_bytes(self.bytes(*is_oversize, frame.bytes.clone())))
    }

    /// Moves past that frame.
    #[inline]
    pub(crate) fn consume(&mut self) {
        if let Some(head) = self.head.take() {
            self.received += 1;
            if head.has_slot {
                self.release_slot();
            }
        }
    }

    /// Counts the frames that the kernel had no room for, and retries what it has refused.
    pub(super) fn maintain(&mut self, wake: Option<&HiddenFd>) {
        let dropped = self.socket.take_drops();
        self.dropped += dropped;
        if let Some(Spillway { gauge, overflow, .. }) = &mut self.spillway {
            gauge.release_dropped(dropped);
            overflow.collect_drops(gauge);
        }
        self.hold_backlog(0, wake);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped + self.spillway.as_ref().map_or(0, |it| it.overflow.dropped())
    }

    pub(super) fn slot_count(&self) -> usize {
        self.slots.len() / self.slot_len
    }

    /// How many slots are filled.
    pub(super) fn waiting(&self) -> usize {
        let positions = std::iter::successors(Some(self.position), |&at| Some(self.after(at)));
        positions.take(self.slot_count()).take_while(|&at| self.is_filled(at)).count()
    }

    /// The frame in the present slot, which is filled. A wake-up stub or a lost frame gives `None`.
    #[inline]
    fn read_slot(&mut self) -> Option<Head> {
        // SAFETY: an aligned slot starts with this header, and the kernel leaves a filled one alone.
        let header =
            unsafe { self.slots.as_ptr().add(self.position).cast::<tpacket2_hdr>().read() };
        let start = self.position + usize::from(header.tp_mac);
        prefetch::frame(self.slots.as_ptr().wrapping_add(start), header.tp_snaplen as usize);
        let is_oversize = header.tp_snaplen != header.tp_len;
        let (start, len) = match is_oversize {
            false => (start - Offloads::LEN, Offloads::LEN + header.tp_len as usize),
            true if header.tp_snaplen == STUB as u32 => return None,
            true => (0, self.fetch_oversize(header.tp_status)?),
        };
        let system_time = u64::from(header.tp_sec) * 1_000_000_000 + u64::from(header.tp_nsec);
        let arrival = Arrival { len, status: header.tp_status, vlan: 0, system_time };
        let frame = self.describe(is_oversize, start, arrival)?;
        Some(Head { frame, is_oversize, has_slot: true })
    }

    /// Reads a frame from the overflow socket, and returns whether it had one.
    #[cold]
    fn fetch_spilled(&mut self) -> bool {
        // SAFETY: the mapping is private, and no frame is borrowed while `self` is.
        let buffer = unsafe { self.oversize.memory().as_mut() };
        let arrival = self.spillway.as_mut().and_then(|it| it.overflow.read(&it.gauge, buffer));
        let frame = arrival.and_then(|arrival| self.describe(true, 0, arrival));
        self.head = frame.map(|frame| Head { frame, is_oversize: true, has_slot: false });
        self.head.is_some()
    }

    /// Interprets the offload header at `start`, which the frame follows.
    #[inline]
    fn describe(
        &self,
        is_oversize: bool,
        start: usize,
        Arrival { len, status, system_time, .. }: Arrival,
    ) -> Option<ReceivedFrame<Range<usize>>> {
        let (offloads, bytes) =
            Offloads::read_from_prefix(self.bytes(is_oversize, start..start + len)).ok()?;
        // The kernel vouches for the transport checksum only.
        let trusted = status & (libc::TP_STATUS_CSUMNOTREADY | libc::TP_STATUS_CSUM_VALID) != 0
            && bytes.get(ETHERNET_HEADER_LEN..).is_some_and(checksum::verify_ip_header);
        Some(ReceivedFrame {
            bytes: start + Offloads::LEN..start + len,
            checksum: if trusted { Checksum::Trusted } else { Checksum::Unverified },
            tag: 0,
            segment_size: offloads.segment_size,
            system_time,
            hardware_time: 0,
        })
    }

    /// `range` lies within the next frame and its offload header.
    #[inline]
    fn bytes(&self, is_oversize: bool, range: Range<usize>) -> &[u8] {
        let memory = if is_oversize { &self.oversize } else { &self.slots };
        // SAFETY: the kernel wrote these bytes, which stay as they are until the frame is consumed.
        unsafe { std::slice::from_raw_parts(memory.as_ptr().add(range.start), range.len()) }
    }

    #[inline]
    fn release_slot(&mut self) {
        // Release: the frame has been read before the kernel may overwrite it.
        self.status(self.position).store(libc::TP_STATUS_KERNEL, Release);
        self.position = self.after(self.position);
        if let Some(spillway) = &mut self.spillway {
            spillway.gauge.release();
        }
    }

    /// Reads the whole of a frame that its slot cut short. The kernel queues such frames in the
    /// order of their slots, or drops them when the backlog is full.
    #[cold]
    fn fetch_oversize(&mut self, status: u32) -> Option<usize> {
        // SAFETY: the mapping is private, and no frame is borrowed while `self` is.
        let buffer = unsafe { self.oversize.memory().as_mut() };
        if status & libc::TP_STATUS_COPY != 0 {
            let read = || recv(&self.socket, &mut *buffer, RecvFlags::TRUNC);
            // A read reports each loss of the link once, before it returns queued frames.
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
