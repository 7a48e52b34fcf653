//! Which of a socket's two queues, the rings' or the kernel's, has the older datagram.

use std::os::fd::BorrowedFd;

use shunt_device::Device;
use shunt_ring::Ip;
use shunt_sys::{Clock, Errno, Result, realtime_nanos};

use super::peek::{peek_with_destination, peek_with_time};
use super::queue::Arrival;
use super::{Datagram, is_group};
use crate::interest::FAILED;
use crate::rings::RingSlot;
use crate::socket::Socket;
use crate::{SocketId, Stack};

/// The longest that the kernel is taken to need between a frame's arrival and its stamp for it.
const KERNEL_LAG_NANOS: u64 = 10_000_000;
/// A payload that Ethernet's usual MTU carries whole, in either IP version.
const USUALLY_WHOLE: usize = 1452;

impl Datagram {
    /// Whether the kernel's socket has what the program must see next.
    pub(super) fn kernel_is_next(&self, fd: BorrowedFd<'_>) -> Result<bool> {
        let Some((arrival, _)) = self.queue.front() else { return Ok(true) };
        let by_default = self.steering.kernel_is_older;
        if self.kernel_events & FAILED != 0 || (by_default && arrival.system_time == 0) {
            return Ok(true);
        }
        // A card stamps at the wire, and the kernel after an interrupt. A datagram that the ring
        // would have taken too came before the rule did, even if its stamp is later. A group's
        // first datagrams have waited for the kernel's instead.
        let may_lag = by_default
            && arrival.hardware_time != 0
            && !is_group(arrival.destination)
            && arrival.system_time > self.steering.released_at;
        let peek = if may_lag { peek_with_destination } else { peek_with_time };
        let peeked = match peek(fd, &self.options) {
            Err(Errno::AGAIN) => return Ok(false),
            peeked => peeked?,
        };
        let came_before_the_rule = may_lag
            && (peeked.source.ip, peeked.source.port) == (arrival.source, arrival.source_port)
            && peeked.destination.map(Ip::from) == Some(arrival.destination)
            && peeked.len <= USUALLY_WHOLE.max(arrival.len.into());
        let limit =
            system_nanos(&arrival) + if came_before_the_rule { KERNEL_LAG_NANOS } else { 0 };
        Ok(peeked.system_time.map_or(by_default, |stamp| stamp <= limit))
    }
}

impl Stack {
    /// Takes in what came before the kernel's next datagram, ready to be compared with it.
    pub(super) fn poll_beside_kernel(&mut self, id: SocketId) {
        if self.poll_until_queued(id) {
            return self.date_next_datagram(id);
        }
        let Some(datagram) = self.sockets.get_mut(id).and_then(Socket::datagram) else { return };
        for (index, port) in self.ports.iter_mut().enumerate() {
            if let Some(device) = port.as_mut().map(|port| port.ring.device())
                && device.capabilities().hardware_time
                && datagram.steering.uses(index)
            {
                device.catch_up();
            }
        }
        self.poll_until_queued(id);
        self.date_next_datagram(id);
    }

    /// Returns whether the socket's queue has a datagram. If not, the rings have none for it.
    fn poll_until_queued(&mut self, id: SocketId) -> bool {
        let has_one = |stack: &mut Self| stack.datagram(id).is_some_and(|it| it.has_queued());
        self.poll_until(has_one)
    }

    /// The ring at `port` is closing, and the next one there may count on another clock.
    pub(crate) fn date_datagrams_from(&mut self, port: usize, device: &mut impl Device) {
        let mut replace_ticks = |arrival: &mut Arrival| {
            if usize::from(arrival.port) == port && arrival.hardware_time != 0 {
                let ticks = std::mem::take(&mut arrival.hardware_time);
                if arrival.system_time == 0 {
                    arrival.system_time = device.system_nanos(ticks).unwrap_or(0);
                }
            }
        };
        for id in self.sockets.ids() {
            if let Some(datagram) = self.sockets.get_mut(id).and_then(Socket::datagram) {
                datagram.queue.amend(usize::MAX, &mut replace_ticks);
            }
        }
    }

    /// Converts the card's time for the next queued datagram, which is put off until it is needed.
    #[inline(never)]
    pub(super) fn date_next_datagram(&mut self, id: SocketId) {
        if let Some(datagram) = self.sockets.get_mut(id).and_then(Socket::datagram) {
            datagram.queue.amend(1, |arrival| date(arrival, &mut self.ports));
        }
    }
}

/// Gives a datagram the system's time, if it has only its card's.
pub(super) fn date(arrival: &mut Arrival, ports: &mut [Option<Box<RingSlot>>]) {
    if arrival.system_time == 0
        && arrival.hardware_time != 0
        && let Some(port) = Stack::port(ports, arrival.port.into())
    {
        arrival.system_time = port.ring.device().system_nanos(arrival.hardware_time).unwrap_or(0);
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
