//! One of an interface's queues: an `AF_XDP` socket, its buffers and its rings.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use rustix::mm::MapFlags;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use shunt_device::{Counters, Frame, SendError, checksum};
use shunt_sys::{Errno, HiddenFd, Mapping, option, raw};
use zerocopy::{FromBytes, IntoBytes};

use super::ring::{Consumer, Producer, Role};
use crate::bpf::Map;
use crate::error::Step;
use crate::gauge::Gauge;
use crate::{Config, OpenError, prefetch};

/// The kernel frees a closed socket's queue a little later, so a busy queue is tried again.
const BIND_ATTEMPTS: usize = 100;
const BIND_PAUSE: Duration = Duration::from_millis(5);
/// In copy mode, one system call sends at most this many frames.
const COPY_BATCH: u32 = 32;

/// `struct xdp_desc`.
#[derive(Debug, FromBytes)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    options: u32,
}

/// The size of a queue's buffers, and how many it has for each direction. All are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffers {
    pub(super) len: usize,
    pub(super) receive: usize,
    pub(super) send: usize,
    /// Whether the driver may use them in place of its own.
    pub(super) may_replace_drivers: bool,
}

#[derive(Debug)]
pub(super) struct Queue {
    arrived: Consumer<Descriptor>,
    fill: Producer<u64>,
    outgoing: Producer<Descriptor>,
    completed: Consumer<u64>,
    pub(super) socket: HiddenFd,
    /// The receive buffers, then the send buffers. The kernel pins it for as long as it needs it.
    memory: Mapping,
    buffers: Buffers,
    gauge: Gauge,
    /// Where the next frame should be, so that it can be fetched together with its descriptor.
    likely_next: u64,
    /// The last frame's length, as a guess at the next one's.
    likely_len: usize,
    idle_send_buffers: Vec<u64>,
    pub(super) zero_copy: bool,
    busy_polls: bool,
    /// Set when the kernel refuses to send, which may mean that the link is down.
    pub(super) was_refused: bool,
    counters: Counters,
}

pub(super) fn socket() -> Result<HiddenFd, OpenError> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    match net::socket_with(AddressFamily::XDP, SocketType::RAW, flags, None) {
        Err(Errno::AFNOSUPPORT) => Err(OpenError::NoXdp("the kernel lacks AF_XDP")),
        socket => {
            socket.and_then(HiddenFd::new).privileged_step("open an XDP socket", "CAP_NET_RAW")
        }
    }
}

impl Queue {
    /// Takes queue `index` of the interface, without copying if its driver can.
    pub(super) fn new(
        socket: HiddenFd,
        config: &Config,
        index: u32,
        buffers: Buffers,
        gauges: &Map,
    ) -> Result<Self, OpenError> {
        let total = buffers.receive + buffers.send;
        let memory =
            Mapping::anonymous(total * buffers.len, MapFlags::empty()).step("map XDP buffers")?;
        // `struct xdp_umem_reg`, with no headroom.
        let region = [memory.as_ptr() as u64, memory.len() as u64, buffers.len as u64];
        match option::set_bytes(&socket, libc::SOL_XDP, libc::XDP_UMEM_REG, region.as_bytes()) {
            Err(Errno::NOBUFS | Errno::PERM) => return Err(OpenError::LockedMemory),
            result => result.step("register XDP buffers")?,
        }
        let mut addresses = (0..memory.len() as u64).step_by(buffers.len);
        let step = "set up an XDP ring";
        let mut fill = Producer::new(&socket, Role::Fill, buffers.receive).step(step)?;
        addresses.by_ref().take(buffers.receive).for_each(|address| fill.push(address));
        let arrived = Consumer::new(&socket, Role::Receive, buffers.receive).step(step)?;
        let outgoing = Producer::new(&socket, Role::Send, buffers.send).step(step)?;
        let completed = Consumer::new(&socket, Role::Completion, buffers.send).step(step)?;
        bind(&socket, config.ifindex, index, buffers.may_replace_drivers)?;
        let options =
            option::get(&socket, libc::SOL_XDP, libc::XDP_OPTIONS).step("read XDP options")?;
        let zero_copy = options as u32 & libc::XDP_OPTIONS_ZEROCOPY != 0;
        Ok(Self {
            busy_polls: (zero_copy || config.always_drive) && prefer_busy_polling(&socket).is_ok(),
            arrived,
            fill,
            outgoing,
            completed,
            socket,
            memory,
            buffers,
            // Datagrams may fill seven eighths. The rest is kept for TCP, and for a zero-copy
            // driver, which needs a buffer even to pass a frame to the kernel.
            gauge: Gauge::new(gauges, index, buffers.receive / 8 * 7)?,
            likely_next: 0,
            likely_len: 0,
            idle_send_buffers: addresses.collect(),
            zero_copy,
            was_refused: false,
            counters: Counters { total_buffers: total as u64, ..Counters::default() },
        })
    }

    /// Whether a frame waits.
    #[inline]
    pub(super) fn has_frame(&mut self) -> bool {
        let arrived = self.arrived.waiting() != 0;
        if arrived {
            let start = self.memory.as_ptr().wrapping_add(self.likely_next as usize);
            prefetch::frame(start, self.likely_len);
        }
        arrived
    }

    /// The next frame, which stays the next.
    pub(super) fn peek(&self) -> Option<&[u8]> {
        self.arrived.peek().map(|descriptor| self.frame(&descriptor))
    }

    pub(super) fn waiting(&self) -> usize {
        self.arrived.waiting() as usize
    }

    /// Moves past the next frame, and gives its buffer back to the kernel.
    #[inline]
    pub(super) fn consume(&mut self) {
        let Some(descriptor) = self.arrived.pop() else { return };
        self.fill.push(descriptor.address);
        self.gauge.release();
        // Buffers come back in the order in which they were given.
        let receive_len = (self.buffers.receive * self.buffers.len) as u64;
        self.likely_next = (descriptor.address + self.buffers.len as u64) & (receive_len - 1);
        self.likely_len = descriptor.len as usize;
        self.counters.receive_completions += 1;
    }

    /// Runs the driver's receive path in this thread, if it is busy-polled or has asked for a
    /// wake-up.
    #[inline]
    pub(super) fn drive(&self) {
        if self.busy_polls || self.fill.needs_wakeup() {
            let _ = net::recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
    }

    #[inline]
    pub(super) fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if self.idle_send_buffers.is_empty() {
            self.flush();
            self.reclaim();
        }
        let Some(&address) = self.idle_send_buffers.last() else {
            self.counters.send_full += 1;
            return Err(SendError::Full);
        };
        let start = self.memory.as_ptr().wrapping_add(address as usize);
        // SAFETY: an idle buffer lies in `memory`, and the kernel does not use it.
        let buffer = unsafe { std::slice::from_raw_parts_mut(start, self.buffers.len) };
        let bytes = buffer.get_mut(..frame.total_len()).ok_or(SendError::TooLong)?;
        let (headers, payload) = bytes.split_at_mut(frame.headers.len());
        headers.copy_from_slice(frame.headers);
        frame.payload.copy_to(payload);
        if !checksum::finish_frame(frame, headers) {
            return Err(SendError::TooLong);
        }
        if !frame.dummy {
            self.idle_send_buffers.pop();
            self.outgoing.push(Descriptor { address, len: frame.total_len() as u32, options: 0 });
            self.counters.send_wqes += 1;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn flush(&mut self) {
        if self.outgoing.waiting() != 0 {
            self.transmit();
        }
    }

    /// Flushes, and numbers the frames in the driver that the kernel could overtake.
    pub(super) fn unsent(&mut self) -> Range<u64> {
        let waiting = if self.zero_copy && self.idle_send_buffers.len() < self.buffers.send {
            // Some drivers report completions only when they are run.
            self.transmit();
            self.buffers.send - self.idle_send_buffers.len()
        } else {
            self.flush();
            self.outgoing.waiting() as usize
        };
        self.counters.send_wqes - waiting as u64..self.counters.send_wqes
    }

    /// Takes back the buffers whose frames have left.
    pub(super) fn reclaim(&mut self) {
        while let Some(address) = self.completed.pop() {
            self.idle_send_buffers.push(address);
            self.counters.send_completions += 1;
        }
    }

    /// Reads how many frames the kernel found no buffer for.
    pub(super) fn collect_drops(&mut self) {
        let mut statistics = [0_u64; 6];
        let answer = statistics.as_mut_bytes();
        if option::get_bytes(&self.socket, libc::SOL_XDP, libc::XDP_STATISTICS, answer).is_ok() {
            let [dropped, _, _, ring_full, ..] = statistics;
            let before = std::mem::replace(&mut self.counters.receive_drops, dropped + ring_full);
            self.gauge.release_dropped(dropped + ring_full - before);
        }
    }

    /// Whether the interface has left the namespace. Asking clears the socket's error, so this is
    /// true only once.
    pub(super) fn was_orphaned(&self) -> bool {
        option::get(&self.socket, libc::SOL_SOCKET, libc::SO_ERROR) == Ok(libc::ENETDOWN)
    }

    pub(super) fn counters(&self) -> Counters {
        let receiving = self.buffers.receive - self.waiting();
        let free_buffers = (receiving + self.idle_send_buffers.len()) as u64;
        Counters { free_buffers, ..self.counters }
    }

    /// The frame that an entry of `arrived` names.
    #[inline]
    fn frame(&self, &Descriptor { address, len, .. }: &Descriptor) -> &[u8] {
        // SAFETY: the kernel wrote this frame in `memory`, and leaves it until its buffer is back.
        unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().add(address as usize), len as usize)
        }
    }

    fn transmit(&mut self) {
        // The index just published must be visible before the driver's flag is read.
        fence(Ordering::SeqCst);
        // The batches are counted beforehand, because older kernels update the consumer index only
        // once the ring is empty.
        let mut batches_left = self.outgoing.waiting() / COPY_BATCH;
        while self.busy_polls || self.outgoing.needs_wakeup() {
            self.counters.doorbells += 1;
            match net::send(&self.socket, &[], SendFlags::DONTWAIT) {
                Err(Errno::AGAIN) if !self.zero_copy && batches_left > 0 => batches_left -= 1,
                Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS) => break,
                // The driver dropped one frame, and the rest still wait.
                Err(Errno::BUSY) if !self.zero_copy => {
                    self.counters.error_completions += 1;
                    self.was_refused = true;
                }
                Err(_) => {
                    self.was_refused = true;
                    break;
                }
            }
        }
        self.reclaim();
    }
}

fn bind(socket: &HiddenFd, ifindex: u32, index: u32, zero_copy: bool) -> Result<(), OpenError> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: libc::XDP_USE_NEED_WAKEUP | if zero_copy { 0 } else { libc::XDP_COPY },
        sxdp_ifindex: ifindex,
        sxdp_queue_id: index,
        sxdp_shared_umem_fd: 0,
    };
    let arguments =
        [socket.as_raw_fd() as usize, &raw const address as usize, size_of_val(&address)];
    for _ in 0..BIND_ATTEMPTS {
        // SAFETY: the kernel only reads the address.
        match unsafe { raw::syscall(libc::SYS_bind, arguments) } {
            Err(Errno::BUSY) => std::thread::sleep(BIND_PAUSE),
            result => return result.map(drop).step("bind an XDP socket"),
        }
    }
    Err(OpenError::NoXdp("another XDP socket holds one of the interface's queues"))
}

fn prefer_busy_polling(socket: impl AsFd) -> Result<(), Errno> {
    const MICROSECONDS: i32 = 20;
    const FRAMES: i32 = 64;
    option::set(&socket, libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
    option::set(&socket, libc::SOL_SOCKET, libc::SO_BUSY_POLL, MICROSECONDS)?;
    option::set(&socket, libc::SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, FRAMES)
}
