//! Which of a socket's two queues, the rings' or the kernel's, has the older datagram.

use std::os::fd::BorrowedFd;

use rustix::io::ioctl_fionread;
use shunt_device::Device;
use shunt_sys::{Clock, Errno, Result, realtime_nanos};

use super::Datagram;
use super::peek::peek;
use super::queue::Arrival;
use crate::interest::FAILED;
use crate::socket::Socket;
use crate::{SocketId, Stack};

/// The longest that the kernel is taken to need between a frame's arrival and its stamp for it.
const KERNEL_LAG_NANOS: u64 = 10_000_000;
/// A payload that Ethernet's usual MTU carries whole, in either IP version.
const USUALLY_WHOLE: u64 = 1452;

impl Datagram {
    /// Whether [`Self::kernel_is_next`] may put a newer datagram of the kernel's before the rings'.
    pub(super) fn favours_kernel(&self) -> bool {
        let is_unsure = |arrival: &Arrival| arrival.system_time == 0 || arrival.hardware_time != 0;
        self.steering.kernel_is_older && self.queue.front().is_some_and(|(it, _)| is_unsure(it))
    }

    /// Whether the kernel's socket has what the program must see next.
    pub(super) fn kernel_is_next(&self, fd: BorrowedFd<'_>) -> Result<bool> {
        let Some((arrival, _)) = self.queue.front() else { return Ok(true) };
        let by_default = self.steering.kernel_is_older;
        if self.kernel_events & FAILED != 0 || (by_default && arrival.system_time == 0) {
            return Ok(true);
        }
        let peeked = match peek(fd, &mut []) {
            Err(Errno::AGAIN) => return Ok(false),
            peeked => peeked?,
        };
        // A card stamps at the wire, and the kernel after an interrupt. A whole datagram that the
        // kernel has from the same source came before the rule did, even if its stamp is later.
        let came_before_the_rule = by_default
            && arrival.hardware_time != 0
            && arrival.system_time > self.steering.released_at
            && (peeked.source.ip, peeked.source.port) == (arrival.source, arrival.source_port)
            && ioctl_fionread(fd).is_ok_and(|len| len <= USUALLY_WHOLE.max(arrival.len.into()));
        let limit = system_nanos(arrival) + if came_before_the_rule { KERNEL_LAG_NANOS } else { 0 };
        Ok(peeked.system_time.map_or(by_default, |stamp| stamp <= limit))
    }
}

impl Stack {
    /// Takes in what came before the kernel's next datagram, ready to be compared with it.
    pub(super) fn poll_beside_kernel(&mut self, id: SocketId) {
        self.poll();
        let datagram = self.sockets.get_mut(id).and_then(Socket::datagram);
        let Some(datagram) = datagram.filter(|datagram| datagram.queue.is_empty()) else {
            return self.date_next_datagram(id);
        };
        let mut any = false;
        for (index, port) in self.ports.iter_mut().enumerate() {
            if let Some(device) = port.as_mut().map(|port| port.ring.device())
                && device.capabilities().hardware_time
                && datagram.steering.flows.iter().any(|flow| flow.port == index)
            {
                device.catch_up();
                any = true;
            }
        }
        if any {
            self.poll();
            self.date_next_datagram(id);
        }
    }

    /// The ring at `port` is closing, and the next one there may count on another clock.
    pub(crate) fn date_datagrams_from(&mut self, port: usize, device: &mut impl Device) {
        for id in self.sockets.ids() {
            if let Some(datagram) = self.sockets.get_mut(id).and_then(Socket::datagram) {
                datagram.queue.replace_ticks(port, |ticks| device.system_nanos(ticks));
            }
        }
    }

    /// Converts the card's time for the next queued datagram, which is put off until it is needed.
    #[inline(never)]
    pub(super) fn date_next_datagram(&mut self, id: SocketId) {
        let datagram = self.sockets.get_mut(id).and_then(Socket::datagram);
        if let Some(arrival) = datagram.and_then(|datagram| datagram.queue.front_mut())
            && arrival.system_time == 0
            && arrival.hardware_time != 0
            && let Some(port) = Self::port(&mut self.ports, arrival.port.into())
        {
            arrival.system_time =
                port.ring.device().system_nanos(arrival.hardware_time).unwrap_or(0);
        }
    }
}

/// When it arrived, or failing that when Shunt first saw it, in nanoseconds of `CLOCK_REALTIME`.
pub(super) fn system_nanos(arrival: &Arrival) -> u64 {
    match arrival.system_time {
        0 => {
            realtime_nanos().saturating_sub(Clock::exact().saturating_sub(arrival.polled_at) * 1000)
        }
        known => known,
    }
}
