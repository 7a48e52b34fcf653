//! Sending datagrams on a ring.

use shunt_device::{Device, Frame, SendError};
use shunt_ring::Ring;
use shunt_settings::FullRing;
use shunt_sys::{Clock, Errno};

use super::Datagram;
use super::ancillary::Overrides;
use super::destinations::{Key, State, Trial};
use crate::interest::FAILED;
use crate::{Direction, MILLISECOND, Progress, SendRequest, SocketId, Stack};

/// How long a sender waits for a full device before the kernel gets its datagram.
const FULL_DEVICE_PATIENCE: u64 = 20 * MILLISECOND;

impl Datagram {
    pub(crate) fn take_trial(&mut self) -> Option<Trial> {
        self.destinations.trial.take()
    }

    /// A frame like the one that `request` would make, if it would go by a ring.
    pub(crate) fn dummy<'a, 'call: 'a>(
        &'a mut self,
        request: &mut SendRequest<'call>,
    ) -> Option<(usize, Frame<'a>)> {
        let index =
            *self.destinations.indices.get(&Key { name: request.to.name()?, ..Key::default() })?;
        let State::Fast(fast) = &mut self.destinations.list.get_mut(index)?.state else {
            return None;
        };
        Some((fast.port, fast.headers.datagram([request.take(fast.longest_payload), &[]])))
    }
}

impl Stack {
    /// Sends one datagram of a batch, whose doorbell the caller rings.
    #[inline(always)]
    pub(crate) fn queue_datagram(
        &mut self,
        id: SocketId,
        request: &mut SendRequest<'_>,
    ) -> Progress {
        if !self.tripwire.tripped()
            && let Some(socket) = self.sockets.get_mut(id)
            && let Some((fast, payload)) = socket.datagram().and_then(|it| it.recent_way(request))
            && let Some(port) = Self::port(&mut self.ports, fast.port)
            && port.ring.send(&fast.headers.datagram([payload, &[]])).is_ok()
        {
            return socket.done(Direction::Send, Ok(payload.len()));
        }
        self.send_datagram(id, request, false)
    }

    /// Sends any datagram, and rings the doorbell if `flush`.
    #[inline(never)]
    pub(crate) fn send_datagram(
        &mut self,
        id: SocketId,
        request: &mut SendRequest<'_>,
        flush: bool,
    ) -> Progress {
        self.send_on_ring(id, request, flush).unwrap_or_else(|| {
            self.finish_sends(id);
            Progress::Kernel
        })
    }

    /// `None` leaves the datagram to the kernel.
    fn send_on_ring(
        &mut self,
        id: SocketId,
        request: &mut SendRequest<'_>,
        flush: bool,
    ) -> Option<Progress> {
        if self.tripwire.tripped() {
            self.take_kernel_events();
        }
        let datagram = self.datagram(id).filter(|datagram| datagram.draining.is_none())?;
        let more = request.has(libc::MSG_MORE);
        datagram.destinations.trial = None;
        // A batch offers this message again before the kernel gets it.
        let corked =
            if flush { std::mem::replace(&mut datagram.corked, more) } else { datagram.corked };
        if corked
            || more
            || request.is_unusual()
            || request.to.invalid
            || datagram.kernel_events & FAILED != 0
        {
            return None;
        }
        let key = Key { name: request.to.name()?, overrides: Overrides::parse(request.control)? };
        let index = datagram.destinations.index_of(key);
        match datagram.destinations.list[index].state {
            State::Untried => datagram.destinations.put_on_trial(index),
            State::Approved { at, .. } if at <= Clock::exact() => {
                self.resolve_destination(id, index)
            }
            State::Approved { .. } | State::Fast(_) => {}
        }

        let socket = self.sockets.get_mut(id)?;
        let may_wait = !socket.nonblocking && !request.has(libc::MSG_DONTWAIT);
        let full_ring =
            if may_wait { FullRing::Wait } else { self.host.settings().vma_options.full_ring };
        let destinations = &mut socket.datagram()?.destinations;
        let (State::Fast(fast), len) =
            (&mut destinations.list.get_mut(index)?.state, request.len())
        else {
            return None;
        };
        if len > fast.longest_payload {
            return None;
        }
        let payload = gather(request, &mut self.scratch);
        let ring = &mut Self::port(&mut self.ports, fast.port)?.ring;
        let frame = fast.headers.datagram(payload);
        let sent = if full_ring == FullRing::Wait {
            send_patiently(ring, &frame)
        } else {
            ring.send(&frame)
        };
        if sent == Err(SendError::Full) && full_ring != FullRing::Wait {
            ring.flush();
            if full_ring == FullRing::Refuse {
                // A batch offers this message again, and that is the failure that counts.
                let refused = Err(Errno::AGAIN);
                return Some(if flush {
                    socket.done(Direction::Send, refused)
                } else {
                    Progress::Done(refused)
                });
            }
            socket.counters.drops_send_full.add(1);
            return Some(Progress::Done(Ok(len)));
        }
        sent.ok()?;
        if flush {
            ring.flush();
        }
        fast.used = true;
        destinations.note_use(index);
        Some(socket.done(Direction::Send, Ok(len)))
    }
}

/// The whole message in two pieces at most, joined in `scratch` if it has more. The request keeps
/// its position, since the kernel may yet have to send it.
fn gather<'a, 'call: 'a>(
    request: &mut SendRequest<'call>,
    scratch: &'a mut Vec<u8>,
) -> [&'a [u8]; 2] {
    let (start, len) = (request.pieces, request.len());
    let mut payload = [request.take(len), request.take(len)];
    if !request.is_empty() {
        scratch.clear();
        payload.iter().for_each(|piece| scratch.extend_from_slice(piece));
        while !request.is_empty() {
            scratch.extend_from_slice(request.take(len));
        }
        payload = [scratch, &[]];
    }
    request.pieces = start;
    payload
}

/// A device drains by itself, and the kernel would block here too, so this waits where it is.
fn send_patiently(ring: &mut Ring, frame: &Frame<'_>) -> Result<(), SendError> {
    let mut deadline = None;
    loop {
        match ring.send(frame) {
            Err(SendError::Full)
                if Clock::exact()
                    < *deadline.get_or_insert_with(|| Clock::exact() + FULL_DEVICE_PATIENCE) =>
            {
                ring.flush();
                ring.device().maintain(false);
            }
            result => return result,
        }
    }
}
