//! Which of a socket's two queues, the rings' or the kernel's, has the older datagram.

use std::os::fd::BorrowedFd;

use rustix::io::ioctl_fionread;
use shunt_device::Device;
use shunt_ring::Ip;
use shunt_sys::{Clock, Errno, Result, realtime_nanos};

use super::Datagram;
use super::groups::always_whole;
use super::peek::{peek_with_destination, peek_with_time};
use super::queue::Arrival;
use crate::interest::FAILED;
use crate::socket::Socket;
use crate::{SocketId, Stack};

/// The longest that the kernel is taken to need between a frame's arrival and its stamp for it.
const KERNEL_LAG_NANOS: u64 = 10_000_000;
/// A payload that Ethernet's usual MTU carries whole, in either IP version.
const USUALLY_WHOLE: usize = 1452;

impl Datagram {
    /// Whether the two queues' next datagrams lack a common clock, while the kernel has a backlog.
    pub(super) fn order_is_unsure(&self) -> bool {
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
        // A card stamps at the wire, and the kernel after an interrupt. A datagram that the ring
        // would have taken too came before the rule did, even if its stamp is later.
        let may_lag = by_default
            && arrival.hardware_time != 0
            && arrival.system_time > self.steering.released_at;
        let peek = if may_lag { peek_with_destination } else { peek_with_time };
        let peeked = match peek(fd, &self.options) {
            Err(Errno::AGAIN) => return Ok(false),
            peeked => peeked?,
        };
        let came_before_the_rule = may_lag
            && (peeked.source.ip, peeked.source.port) == (arrival.source, arrival.source_port)
            && peeked.destination.map(Ip::from) == Some(arrival.destination)
            && ioctl_fionread(fd).is_ok_and(|len| len as usize <= self.longest_taken(arrival));
        let limit = system_nanos(arrival) + if came_before_the_rule { KERNEL_LAG_NANOS } else { 0 };
        Ok(peeked.system_time.map_or(by_default, |stamp| stamp <= limit))
    }

    /// The length up to which the ring was sure to take its flow's datagrams when `arrival` came.
    fn longest_taken(&self, arrival: &Arrival) -> usize {
        let mut flows = self.steering.flows.iter();
        let is_filtered =
            flows.any(|flow| flow.shared && flow.is_for(arrival.destination, arrival.port.into()));
        let least = if is_filtered { always_whole(arrival.source) } else { USUALLY_WHOLE };
        least.max(arrival.len.into())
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
