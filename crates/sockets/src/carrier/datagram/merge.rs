//! Receiving from the kernel's queue and the rings' queue in the order of arrival, without repeats.

use std::os::fd::BorrowedFd;

use rustix::net::{RecvFlags, recv};
use shunt_device::Device;
use shunt_ring::Ip;
use shunt_stats::Reason;
use shunt_sys::{Clock, Errno, Result, realtime_nanos};

use super::groups::KernelCopy;
use super::peek::{Peeked, last_kernel_stamp, peek_with_destination, peek_with_time};
use super::queue::Arrival;
use super::{Datagram, Parked, is_group};
use crate::carrier::Context;
use crate::readiness::{FAILED, READABLE};
use crate::rings::Rings;
use crate::socket::Socket;
use crate::socket::options::LastStamp;
use crate::{Direction, RecvRequest, Transfer};

/// The longest that the kernel is taken to need between a frame's arrival and its stamp for it.
const KERNEL_LAG_NANOS: u64 = 10_000_000;
/// A payload that Ethernet's usual MTU carries whole, in either IP version.
const USUALLY_WHOLE: usize = 1452;
/// How far the dropping of second copies may run ahead of the reader in one call.
const DROPPED_AHEAD: usize = 4;

/// What is at the front of the kernel's queue.
enum Front {
    /// Nothing, or a datagram that no ring has.
    Sole,
    /// A datagram that a ring may yet bring too.
    First(KernelCopy),
    /// A datagram that came after the next one from a ring. It may be a second copy.
    Later,
}

impl Datagram {
    /// Whether the kernel's socket has a datagram or an error.
    #[inline(always)]
    pub(crate) fn has_kernel_events(&self) -> bool {
        self.kernel_events != 0
    }

    pub(crate) fn has_error(&self) -> bool {
        self.kernel_events & FAILED != 0
    }

    /// Waits for the frames that are under way inside the cards that serve the socket.
    pub(crate) fn catch_up(&self, rings: &mut Rings) {
        let used =
            rings.iter().filter(|&(slot, _)| self.steering.uses(slot)).map(|(_, it)| it.device());
        used.filter(|device| device.capabilities().hardware_time).for_each(|it| it.catch_up());
    }

    /// Receives from the kernel, unless the rings' queue has an older datagram. The rings must have
    /// been polled. Any of the peeks that this makes may be the one that is told of an error.
    pub(crate) fn receive_from_kernel(
        &mut self,
        socket: &mut Socket,
        request: &mut RecvRequest<'_>,
        cx: &mut Context,
    ) -> Option<Result<usize>> {
        self.queue.amend(1, |arrival| date(arrival, &mut cx.rings));
        if socket.drops.is_reported {
            self.sample_drops(socket);
        }
        self.parked().inspect(|parked| parked.lock_kernel_queue());
        let result = self.receive_if_next(socket, request, cx);
        self.parked().inspect(|parked| parked.unlock_kernel_queue());
        let result = Some(result).filter(|&it| it != Err(Errno::AGAIN))?;
        socket.count_kernel(Direction::Receive, result, request.is_traffic().into());
        if result.is_ok() {
            socket.drops.correct(request, self.queue.is_empty().then_some(&socket.counters));
            // Shunt's next look at the kernel's queue will replace the kernel's own note.
            if let Some(nanos) =
                self.options.wanted.last_stamp().then(|| last_kernel_stamp(socket.fd())).flatten()
            {
                socket.options.last_stamp = LastStamp::At(nanos);
            }
        }
        Some(result)
    }

    pub(super) fn sample_drops(&mut self, socket: &mut Socket) {
        let has_groups = self.steering.groups().is_some_and(|it| it.steered().next().is_some());
        socket.drops.sample(socket.descriptors.fd(), has_groups);
    }

    fn receive_if_next(
        &mut self,
        socket: &mut Socket,
        request: &mut RecvRequest<'_>,
        cx: &mut Context,
    ) -> Result<usize> {
        let front = self.drop_second_copies(socket.fd())?;
        // A datagram that arrives from here on has not been looked at.
        let is_ahead = !matches!(front, Front::Later) && self.has_kernel_events();
        if !is_ahead || !self.kernel_is_next(socket.fd())? {
            return Err(Errno::AGAIN);
        }
        self.steering.steer_memberships(socket, cx);
        if !self.has_error()
            && self.draining.is_none()
            && let Some(obstacle) = self.steering.learn(socket, cx)?
        {
            self.note_refusal(socket, obstacle);
        }
        let len = request.receive_from_kernel(socket.fd())?;
        if request.is_traffic() && !self.is_draining() {
            let cause =
                if self.has_error() { Reason::PendingError.into() } else { self.steering.cause() };
            self.detours.note(Direction::Receive, cause, socket);
        }
        if let (Front::First(copy), Some(groups), true) =
            (front, self.steering.groups(), request.is_traffic())
        {
            groups.accept_from_kernel(&copy);
        }
        Ok(len)
    }

    /// The length of the next datagram, if a ring brought it.
    pub(crate) fn next_queued_len(&mut self, fd: BorrowedFd<'_>, rings: &mut Rings) -> Option<u16> {
        self.queue.amend(1, |arrival| date(arrival, rings));
        // An error is not a datagram, and a peek would consume it.
        let kernel_first = self.kernel_events == READABLE && self.kernel_is_next(fd) == Ok(true);
        self.queue.front().filter(|_| !kernel_first).map(|(arrival, _)| arrival.len)
    }

    /// Whether the kernel's socket has what the program must see next.
    fn kernel_is_next(&self, fd: BorrowedFd<'_>) -> Result<bool> {
        let Some((arrival, _)) = self.queue.front() else { return Ok(true) };
        let released_at = self.steering.older_backlog();
        let by_default = released_at.is_some();
        if self.has_error() || (by_default && arrival.system_time == 0) {
            return Ok(true);
        }
        // A card stamps at the wire, and the kernel after an interrupt. A datagram that the ring
        // would have taken too came before the rule did, even if its stamp is later. A group's
        // first datagrams have waited for the kernel's instead.
        let may_lag = released_at.is_some_and(|time| arrival.system_time > time)
            && arrival.hardware_time != 0
            && !is_group(arrival.destination);
        let peek = if may_lag { peek_with_destination } else { peek_with_time };
        let peeked = match peek(fd, &self.options) {
            Err(Errno::AGAIN) => return Ok(false),
            peeked => peeked?,
        };
        let came_before_the_rule = may_lag
            && peeked.sender() == (arrival.source, arrival.source_port)
            && peeked.destination.map(Ip::from) == Some(arrival.destination)
            && peeked.len <= USUALLY_WHOLE.max(arrival.len.into());
        let limit =
            system_nanos(&arrival) + if came_before_the_rule { KERNEL_LAG_NANOS } else { 0 };
        Ok(peeked.system_time.map_or(by_default, |stamp| stamp <= limit))
    }

    /// Drops the datagrams at the front of the kernel's queue that a ring has brought already.
    fn drop_second_copies(&mut self, fd: BorrowedFd<'_>) -> Result<Front> {
        for dropped in 0.. {
            let Some(groups) = self.steering.groups().filter(|groups| groups.overlaps()) else {
                break;
            };
            if self.kernel_events & READABLE == 0 {
                groups.pass(realtime_nanos());
                break;
            }
            let stamp = match peek_with_time(fd, &self.options) {
                Ok(Peeked { system_time: Some(stamp), .. }) => stamp,
                Ok(_) | Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            };
            groups.pass(stamp);
            let next = self.queue.front().map(|(arrival, _)| system_nanos(&arrival));
            if !groups.may_have_copy(stamp) {
                break;
            } else if dropped >= DROPPED_AHEAD && next.is_some_and(|next| next < stamp) {
                return Ok(Front::Later);
            }
            let Some(copy) = peek_with_destination(fd, &self.options)?.kernel_copy(stamp) else {
                break;
            };
            if !groups.is_second_from_kernel(&copy) {
                return Ok(Front::First(copy));
            }
            recv(fd, &mut [0; 0], RecvFlags::DONTWAIT)?;
            self.recheck_kernel(fd);
        }
        Ok(Front::Sole)
    }

    /// Drops second copies outside a receive, which could not report an error that a peek used up.
    pub(crate) fn drop_second_copies_quietly(&mut self, fd: BorrowedFd<'_>) {
        if !self.has_error() {
            self.parked().inspect(|parked| parked.lock_kernel_queue());
            let _ = self.drop_second_copies(fd);
            self.parked().inspect(|parked| parked.unlock_kernel_queue());
        }
    }

    /// Set while other processes may be draining the socket too.
    pub(super) fn parked(&self) -> Option<&Parked> {
        self.draining.as_ref()?.parked.as_ref()
    }

    /// The ring that was in `slot` is closing, and the next one there may count on another clock.
    pub(crate) fn date_datagrams_from(&mut self, slot: usize, device: &mut dyn Device) {
        self.queue.amend(usize::MAX, |arrival| {
            if usize::from(arrival.slot) == slot && arrival.hardware_time != 0 {
                let ticks = std::mem::take(&mut arrival.hardware_time);
                if arrival.system_time == 0 {
                    arrival.system_time = device.system_nanos(ticks).unwrap_or(0);
                }
            }
        });
    }
}

/// Gives a datagram the system's time, if it has only its card's. This is put off until it is needed.
#[inline]
pub(super) fn date(arrival: &mut Arrival, rings: &mut Rings) {
    if arrival.system_time == 0
        && arrival.hardware_time != 0
        && let Some(ring) = rings.ring(arrival.slot.into())
    {
        arrival.system_time = ring.device().system_nanos(arrival.hardware_time).unwrap_or(0);
    }
}

/// When a datagram arrived, or else when Shunt first saw it, in nanoseconds of `CLOCK_REALTIME`.
#[inline]
pub(super) fn system_nanos(arrival: &Arrival) -> u64 {
    let age = || match arrival.polled_at {
        0 => 0,
        at => Clock::exact().saturating_sub(at) * 1000,
    };
    match arrival.system_time {
        0 => realtime_nanos().saturating_sub(age()),
        known => known,
    }
}
