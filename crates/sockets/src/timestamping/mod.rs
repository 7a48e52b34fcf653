//! Send timestamps (`SO_TIMESTAMPING`), and the error queue that they are read from.
//!
//! Shunt stamps what its rings send, and the kernel stamps the rest. The queue belongs to the socket
//! and not to its carrier, so a hand-back leaves it as it is.

mod error_queue;
pub(crate) mod flags;
mod keys;
mod stamp;

use std::collections::VecDeque;
use std::task::Poll;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET};
use shunt_settings::StampClock;
use shunt_stats::Reason;
use shunt_sys::{Result, option, realtime_nanos};

use self::error_queue::{Entry, ErrorQueue, Format};
pub(crate) use self::flags::Flags;
use self::flags::{NUMBERED, ON_VIRTUAL_CLOCK, WITH_STATISTICS};
pub(crate) use self::keys::{FirstByte, Keys};
use self::stamp::Stamp;
pub(crate) use self::stamp::{Request, Stamper, Time};
use crate::RecvRequest;
use crate::carrier::Context;
use crate::carrier::datagram::Wanted;
use crate::socket::{Culprit, Socket};

/// How many of the kernel's entries are moved to Shunt's queue in one step.
const TAKEN_AT_ONCE: usize = 128;

/// The state of a socket that has had `SO_TIMESTAMPING` set.
#[derive(Debug, Default)]
pub(crate) struct Timestamping {
    format: Format,
    /// Numbering began out of Shunt's sight, so it cannot go on with it.
    has_foreign_keys: bool,
    /// With `IP_RECVERR`, taking an entry from the kernel could clear the socket's pending error.
    may_hold_errors: bool,
    pub(crate) keys: Keys,
    queue: ErrorQueue,
    /// The stamps whose frames a card has yet to send, each with its ring's slot.
    awaited: VecDeque<(usize, Stamp)>,
}

impl Timestamping {
    pub(crate) fn flags(&self) -> Flags {
        self.format.flags
    }

    /// What keeps Shunt from making the stamps that the flags ask for. `OPT_STATS` and `BIND_PHC`
    /// add what only the kernel knows.
    pub(crate) fn culprit(&self) -> Option<Culprit> {
        let flags = self.flags();
        let candidates = [
            (flags.has(WITH_STATISTICS), "SOF_TIMESTAMPING_OPT_STATS"),
            (flags.has(ON_VIRTUAL_CLOCK) && flags.sending() != 0, "SOF_TIMESTAMPING_BIND_PHC"),
            (self.has_foreign_keys, "SOF_TIMESTAMPING_OPT_ID"),
        ];
        candidates.into_iter().find_map(|(applies, name)| applies.then_some(Culprit::Named(name)))
    }

    /// Whether each of the socket's messages must pass through Shunt, even in the kernel's care.
    pub(crate) fn follows_messages(&self) -> bool {
        self.flags().has(NUMBERED) || !self.queue.is_empty()
    }

    /// The stamps of the parent's sends are the parent's to read.
    pub(crate) fn reset_after_fork(&mut self) {
        self.awaited.clear();
        while self.queue.pop().is_some() {}
    }
}

/// Reads the options that stamps depend on. Returns whether numbering has begun since last time.
fn reread(socket: &mut Socket) -> bool {
    let (fd, family) = (socket.descriptors.fd(), socket.transport().family());
    let flags = Flags::read(fd);
    if flags == Flags::default() && socket.timestamping.is_none() {
        return false;
    }
    let it = socket.timestamping.get_or_insert_default();
    let is_restarted = flags.has(NUMBERED) && !it.flags().has(NUMBERED);
    let get = |level, name| option::get(fd, level, name).unwrap_or(0);
    it.format = Format { flags, wanted: Wanted::read(fd, family == libc::AF_INET6 as u16), family };
    it.may_hold_errors = get(SOL_IP, libc::IP_RECVERR) | get(SOL_IPV6, libc::IPV6_RECVERR) != 0;
    it.queue.limit = get(SOL_SOCKET, libc::SO_RCVBUF) as usize;
    it.has_foreign_keys &= flags.has(NUMBERED);
    is_restarted
}

/// The program has set an option. `adopted_keys` gives the numbering of an adopted connection.
pub(crate) fn follow_option(
    socket: &mut Socket,
    adopted_keys: impl FnOnce(&Socket, Flags) -> Option<Keys>,
) {
    if !reread(socket) {
        return;
    }
    let flags = socket.timestamping.as_ref().map_or(Flags::default(), |it| it.flags());
    let keys = match adopted_keys(socket, flags) {
        None if socket.transport().is_tcp() => Keys::of_kernel_connection(socket.fd(), flags),
        keys => keys.unwrap_or_default(),
    };
    socket.timestamping.iter_mut().zip([keys]).for_each(|(it, keys)| it.keys = keys);
}

/// Prepares a socket for its adoption. It fails if Shunt cannot make the socket's stamps.
pub(crate) fn prepare(socket: &mut Socket, cx: &mut Context) -> Result<(), Reason> {
    let is_foreign = reread(socket);
    let Some(it) = &mut socket.timestamping else { return Ok(()) };
    it.has_foreign_keys |= is_foreign;
    if let Some(culprit) = it.culprit() {
        return Err(socket.blame(Reason::SocketOption, culprit));
    }
    take_from_kernel(socket, cx);
    Ok(())
}

/// Moves the kernel's stamps to Shunt's queue, so that Shunt's next ones can follow them.
pub(crate) fn take_from_kernel(socket: &mut Socket, cx: &mut Context) {
    let (fd, is_tcp) = (socket.descriptors.fd(), socket.transport().is_tcp());
    let Some(it) = socket.timestamping.as_mut().filter(|it| is_tcp || !it.may_hold_errors) else {
        return;
    };
    let mut is_any = false;
    for _ in 0..TAKEN_AT_ONCE {
        let Ok(entry) = Entry::take(fd, it.flags(), &mut it.keys) else { break };
        it.queue.push(entry);
        is_any = true;
    }
    if is_any {
        announce(socket, cx);
    }
}

/// Queues the stamps of what the ring in `slot` has sent.
pub(crate) fn post(socket: &mut Socket, stamper: &mut Stamper, slot: usize, cx: &mut Context) {
    let Some(it) = socket.timestamping.as_mut().filter(|_| stamper.has_stamps()) else { return };
    let mut is_any = false;
    for stamp in stamper.made.drain(..) {
        let time = match stamp.time {
            Time::Ticket(_) => {
                it.awaited.push_back((slot, stamp));
                continue;
            }
            Time::Ticks(ticks) => Time::System(system_nanos(ticks, slot, cx)),
            known => known,
        };
        it.queue.push(Entry::Own(Stamp { time, ..stamp }));
        is_any = true;
    }
    if is_any {
        announce(socket, cx);
    }
    collect(socket, cx);
}

/// Queues the stamps of the frames that the cards have sent by now. A fence stands for the rest,
/// and this is called again when it has been passed.
pub(crate) fn collect(socket: &mut Socket, cx: &mut Context) {
    let id = socket.id();
    let Some(it) = socket.timestamping.as_mut().filter(|it| !it.awaited.is_empty()) else { return };
    if cx.rings.fenced_since(id, &mut cx.clock).is_none() {
        cx.rings.fence_all(id, cx.clock.now());
    }
    let mut is_any = false;
    while let Some((slot, stamp)) = it.awaited.pop_front() {
        let answer = match (cx.rings.ring(slot), stamp.time) {
            (Some(ring), Time::Ticket(ticket)) => ring.device().send_time(ticket),
            _ => Poll::Ready(None),
        };
        let Poll::Ready(ticks) = answer else {
            it.awaited.push_front((slot, stamp));
            cx.timers.hasten_maintenance(0);
            // A thread that is asleep on the rings has to look at the fence now and then.
            cx.rings.sleepers().wake_leader();
            break;
        };
        if let Some(nanos) = ticks.and_then(|ticks| hardware_nanos(ticks, slot, cx)) {
            it.queue.push(Entry::Own(Stamp { time: Time::Hardware(nanos), ..stamp }));
            is_any = true;
        }
    }
    if is_any {
        announce(socket, cx);
    }
}

fn announce(socket: &mut Socket, cx: &mut Context) {
    socket.subscribers.set_errors(true);
    socket.notify(libc::EPOLLERR as u32, &mut cx.ready);
}

/// Serves a receive with `MSG_ERRQUEUE`. `None` if Shunt's queue is empty, and the kernel's is not
/// to be asked.
pub(crate) fn receive(
    socket: &mut Socket,
    request: &mut RecvRequest<'_>,
    asks_kernel: bool,
) -> Option<Result<usize>> {
    let (fd, it) = (socket.descriptors.fd(), socket.timestamping.as_mut()?);
    let from_kernel = |keys| asks_kernel.then(|| Entry::take(fd, it.format.flags, keys));
    let entry = it.queue.pop().map(Ok).or_else(|| from_kernel(&mut it.keys))?;
    socket.subscribers.set_errors(!it.queue.is_empty());
    Some(entry.map(|entry| entry.put(request, it.format)))
}

/// A card's ticks on the clock that the settings choose for hardware timestamps.
pub(crate) fn hardware_nanos(ticks: u64, slot: usize, cx: &mut Context) -> Option<u64> {
    let device = cx.rings.ring(slot).filter(|_| ticks != 0)?.device();
    match cx.host.settings().vma_options.stamp_clock? {
        StampClock::Card => device.hardware_nanos(ticks),
        StampClock::System => device.system_nanos(ticks),
    }
}

/// A card's ticks in the system's time, or else the present.
pub(crate) fn system_nanos(ticks: u64, slot: usize, cx: &mut Context) -> u64 {
    let ring = cx.rings.ring(slot).filter(|_| ticks != 0);
    ring.and_then(|ring| ring.device().system_nanos(ticks)).unwrap_or_else(realtime_nanos)
}
