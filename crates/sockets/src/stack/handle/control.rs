//! Options, `ioctl`, `fcntl`, `shutdown` and `epoll_ctl`, on any path.

use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use shunt_stats::Reason;
use shunt_sys::{Errno, Result, realtime_nanos};

use super::SocketHandle;
use crate::carrier::Carrier;
use crate::carrier::datagram::{Datagram, Effect, Keep, effect_of, group_of};
use crate::carrier::stream::{asks_for_reports, needs_live_socket, survives_rebuilding};
use crate::readiness::Change;
use crate::request::control_messages;
use crate::socket::options::{LastStamp, OptionName, int, is_timeout, raise_receive_buffer};
use crate::socket::{Culprit, Socket, unchanged};
use crate::timestamping::{self, flags::NUMBERED};
use crate::{EpollSet, Progress, RecvRequest, SendRequest, SocketView};

/// `SIOCGSTAMP` and `SIOCGSTAMPNS`, each also by its number for a 64-bit `time_t`.
const MICROSECOND_REQUESTS: [libc::c_ulong; 2] = [0x8906, 0x8010_8906];
const NANOSECOND_REQUESTS: [libc::c_ulong; 2] = [0x8907, 0x8010_8907];

const HARDWARE_STAMPS: u32 =
    libc::SOF_TIMESTAMPING_RX_HARDWARE | libc::SOF_TIMESTAMPING_RAW_HARDWARE;

impl<'a> SocketHandle<'a> {
    /// Serves `setsockopt`. `kernel` makes the call as the program did.
    pub fn set_option(
        &mut self,
        level: i32,
        name: i32,
        value: &[u8],
        kernel: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        let (option, settings) = ((level, name), self.stack.cx.host.settings());
        if self.local().exists() && !self.is_unchanged(option, value) {
            self.local().prepare_for(option);
        }
        if self.local().exists()
            && is_timeout(option)
            && value.first_chunk().is_some_and(|&it| i64::from_ne_bytes(it) >= 0)
        {
            return kernel().inspect(|_| self.status_changed());
        }
        match option {
            (SOL_SOCKET, libc::SO_MAX_PACING_RATE) => return self.set_rate(value, kernel),
            (SOL_SOCKET, libc::SO_TIMESTAMPING)
                if int(value).is_some_and(|flags| flags as u32 & HARDWARE_STAMPS != 0)
                    && settings.vma_options.stamp_clock.is_none() =>
            {
                return Err(Errno::PERM);
            }
            // With a negative timeout the kernel never waits, but reads it back as "for ever".
            _ if is_timeout(option)
                && value.first_chunk().is_some_and(|&it| i64::from_ne_bytes(it) < 0) =>
            {
                self.blame(Reason::SocketOption, Culprit::Named("a negative timeout"));
                self.disable_with_children(Reason::SocketOption)
            }
            _ => {}
        }
        if self.with_datagram(|it, socket, _| it.has_option(socket, option, value)) == Some(true) {
            return Ok(0);
        }
        let is_unchanged = self.is_unchanged(option, value);
        match self.with_stream(|it, socket, cx| it.set_option(socket, option, value, &kernel, cx)) {
            Some(Some(result)) => {
                self.follow_reports(option);
                if self.stack.cx.timers.has_output() {
                    self.stack.run_pending();
                }
                return result;
            }
            _ if is_unchanged => {}
            Some(None) if survives_rebuilding(option) => {
                self.blame(Reason::SocketOption, Culprit::Option(option));
                self.try_hand_back(Reason::SocketOption);
                self.stack.run_pending();
            }
            Some(None) => self.hand_back_for(Reason::SocketOption, Culprit::Option(option)),
            // The datagrams that have arrived so far must be judged by the old options.
            None => match effect_of(option) {
                Effect::Merging => {
                    self.release_now(|it, socket, cx| it.steering().release_all(socket, cx))
                }
                Effect::Everything => self.release_now(|it, socket, cx| it.relearn(socket, cx)),
                Effect::Unserved => {
                    self.hand_back_for(Reason::SocketOption, Culprit::Option(option))
                }
                _ => {}
            },
        }
        kernel()?;
        let Some(socket) = self.get() else { return Ok(0) };
        match option {
            (SOL_TCP, libc::TCP_WINDOW_CLAMP) => {
                socket.options.window_clamp = int(value).filter(|&it| it > 0).map(|it| it as u32)
            }
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_UNICAST_HOPS) => {
                socket.options.chose_hop_limit = true
            }
            (SOL_SOCKET, libc::SO_RCVBUF) if !socket.transport().is_tcp() => {
                raise_receive_buffer(socket.fd(), settings)
            }
            // No announcement and no option shows a policy that one socket has to itself.
            (SOL_IP, libc::IP_XFRM_POLICY | libc::IP_IPSEC_POLICY)
            | (SOL_IPV6, libc::IPV6_XFRM_POLICY | libc::IPV6_IPSEC_POLICY) => {
                self.disable_with_children(Reason::Ipsec)
            }
            _ => {}
        }
        if !is_unchanged {
            self.follow_reports(option);
            self.follow_udp_option(option, value);
        }
        Ok(0)
    }

    /// Whether an option that could cost the socket something has this value already.
    pub(super) fn is_unchanged(&mut self, option: OptionName, value: &[u8]) -> bool {
        let Some((carrier, socket, _)) = self.parts() else { return false };
        let (is_tcp, new) = (socket.transport().is_tcp(), unchanged::integer(option, value));
        let matters = match effect_of(option) {
            Effect::Unserved if !is_tcp => true,
            Effect::Nothing if !is_tcp => false,
            _ => !carrier.is_kernel(),
        };
        match option {
            _ if !matters => false,
            (SOL_TCP, libc::TCP_WINDOW_CLAMP) => {
                new == Some(socket.options.window_clamp.unwrap_or(0) as i32)
            }
            // Until one is chosen, the route decides, whatever the option reads as.
            (SOL_IP, libc::IP_TTL) | (SOL_IPV6, libc::IPV6_UNICAST_HOPS)
                if !socket.options.chose_hop_limit =>
            {
                carrier.stream().is_some_and(|it| new == Some(it.route_hop_limit().into()))
            }
            _ => unchanged::has_value(socket.fd(), is_tcp, option, value),
        }
    }

    /// The kernel has accepted an option.
    fn follow_udp_option(&mut self, option: OptionName, value: &[u8]) {
        let Some((_, socket, cx)) = self.parts().filter(|it| !it.1.transport().is_tcp()) else {
            return;
        };
        let egress = |socket: &Socket| [true, false].map(|ipv4| socket.multicast.egress(ipv4));
        let (before, is_membership) =
            (egress(socket), socket.multicast.note_option(option, value, cx));
        if matches!(option, (SOL_IP, libc::IP_MULTICAST_IF) | (SOL_IPV6, libc::IPV6_MULTICAST_IF))
            && egress(socket) == before
        {
            return;
        } else if is_membership {
            socket.publish_names();
            let bytes = shunt_sys::option::get(socket.fd(), SOL_SOCKET, libc::SO_RCVBUF);
            let joined = socket.multicast.latest_interface().zip(bytes.ok().map(|it| it as usize));
            cx.rings.forecast().note_member(socket.id(), joined);
            self.stack.follow_announcements(true);
        }
        match effect_of(option) {
            Effect::Unserved if option == (SOL_SOCKET, libc::SO_ATTACH_FILTER) => {
                self.disable(Reason::Filter)
            }
            Effect::Unserved => {
                self.blame(Reason::SocketOption, Culprit::Option(option));
                self.disable(Reason::SocketOption)
            }
            Effect::Reading | Effect::Merging => self.check_datagram(Datagram::reread),
            Effect::Shaping => _ = self.with_datagram(|it, socket, _| it.reread_shape(socket)),
            Effect::Sending => _ = self.with_datagram(|it, _, _| it.forget_destinations()),
            Effect::Everything => self.check_datagram(Datagram::rebind),
            effect @ (Effect::Narrowing | Effect::Joining) => {
                if effect == Effect::Narrowing {
                    let group = group_of(option, value);
                    self.release_now(|it, socket, cx| it.steering().narrow(group, socket, cx));
                }
                self.with_datagram(|it, socket, cx| it.steering().steer_memberships(socket, cx));
                if effect == Effect::Joining {
                    self.with_datagram(|it, socket, cx| it.steering().steer_exclusive(socket, cx));
                }
                self.stack.drop_retired_rings();
            }
            Effect::Nothing => {}
        }
    }

    /// A new rate changes a paced ring in place. To start or stop being paced is to change rings.
    fn set_rate(&mut self, value: &[u8], kernel: impl Fn() -> Result<usize>) -> Result<usize> {
        let Some((carrier, socket, cx)) = self.parts() else { return kernel() };
        let before = socket.options.pacing;
        socket.options.set_rate(socket.descriptors.fd(), value, kernel)?;
        if socket.options.pacing == before {
            return Ok(0);
        }

        let changes_rings = socket.options.pacing.is_some() != before.is_some();
        if let Some(slot) = carrier.stream().map(|connection| connection.slot())
            && (changes_rings || cx.opener().for_sender(socket, slot) != Ok(slot))
        {
            let culprit = Culprit::Option((SOL_SOCKET, libc::SO_MAX_PACING_RATE));
            self.hand_back_for(Reason::SocketOption, culprit);
        }
        self.with_datagram(|it, socket, cx| {
            it.forget_destinations();
            socket.fence_sends(cx)
        });
        if changes_rings {
            self.stack.cx.rings.close_paced(self.id);
        }
        Ok(0)
    }

    /// Serves `getsockopt`. `kernel` makes the call and returns the bytes that it gave the program.
    pub fn get_option<'v>(
        &mut self,
        level: i32,
        name: i32,
        kernel: impl FnOnce() -> Result<&'v mut [u8]>,
    ) -> Result<()> {
        let option = (level, name);
        match self.parts().map(|it| it.0) {
            Some(Carrier::Stream(_)) if needs_live_socket(option) => {
                self.hand_back_for(Reason::UnusualCall, Culprit::Option(option))
            }
            _ if option == (SOL_SOCKET, libc::SO_GET_FILTER) => {
                self.release_now(|it, socket, cx| it.steering().release_all(socket, cx))
            }
            _ => self.catch_up(),
        }
        let value = kernel()?;
        let Some((carrier, socket, cx)) = self.parts() else { return Ok(()) };
        match carrier {
            Carrier::Stream(connection) => connection.correct(option, value, cx.clock.now()),
            Carrier::Local(connection) => connection.report_totals(socket),
            Carrier::Datagram(it) if option == (SOL_SOCKET, libc::SO_ERROR) => {
                it.recheck_kernel(socket.fd())
            }
            _ => {}
        }
        socket.history.correct(option, value);
        Ok(())
    }

    /// Takes in what has reached an adopted connection's ring, before a call that reports the
    /// connection's state. The kernel would already have acted on a reset that is waiting there.
    pub fn catch_up(&mut self) {
        let Some((Carrier::Stream(connection), _, cx)) = self.parts() else { return };
        let device = cx.rings.ring(connection.slot()).map(|ring| ring.device());
        // Only a card with a clock can be asked quickly whether it has a frame under way.
        device
            .filter(|it| it.capabilities().hardware_time)
            .into_iter()
            .for_each(|it| it.catch_up());
        self.stack.poll();
    }

    /// The answer to an `ioctl`, unless the kernel has it.
    pub fn query(&mut self, request: libc::c_ulong) -> Option<i32> {
        if self.is_adopted() {
            self.stack.poll();
            self.review_draining();
        }
        if self.with_datagram(|it, _, _| it.has_kernel_events()) == Some(true) {
            self.poll_for_older_datagram();
        }
        match self.parts()? {
            (Carrier::Stream(connection), ..) => connection.query(request),
            (Carrier::Local(it), socket, _) => it.query(request, socket),
            (Carrier::Datagram(it), socket, cx) if request == libc::FIONREAD => {
                it.next_queued_len(socket.fd(), &mut cx.rings).map(i32::from)
            }
            _ => None,
        }
    }

    /// The program has changed its status flags.
    pub fn status_changed(&mut self) {
        self.parts().filter(|it| !it.0.is_kernel()).into_iter().for_each(|it| it.1.read_blocking());
    }

    /// Serves `shutdown`, which is always the kernel's.
    pub fn shut_down(&mut self, how: i32, kernel: impl FnOnce() -> Result<usize>) -> Result<usize> {
        if self.is_adopted() {
            self.try_hand_back(Reason::Closing);
            self.stack.run_pending();
        }
        // If the kernel has refused the connection, the call must not reach its frozen socket.
        if self.with_stream(|connection, _, _| connection.shut_down_later(how)).is_some() {
            return Ok(0);
        }
        let result = kernel();
        // The program can read on from the ring, so nothing need wait for the peer.
        if self.local().exists() {
            return result
                .inspect(|_| self.get().into_iter().for_each(|it| it.disable(Reason::Closing)));
        }
        // An unconnected datagram socket is shut down although the call fails.
        if self.is(|socket| result.is_ok() || !socket.transport().is_tcp()) {
            self.disable(Reason::Closing);
        }
        result
    }

    /// Serves `epoll_ctl`. `set` is `None` if Shunt does not track it.
    pub fn change_interest(
        &mut self,
        set: Option<&'static EpollSet>,
        operation: i32,
        fd: RawFd,
        event: Option<libc::epoll_event>,
        kernel: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let is_known = operation == EPOLL_CTL_DEL
            || matches!((operation, event), (EPOLL_CTL_ADD | EPOLL_CTL_MOD, Some(_)));
        let Some(set) = set.filter(|_| is_known) else {
            self.hand_back(Reason::Epoll);
            self.with_datagram(|it, socket, cx| {
                it.return_interests(socket);
                it.requeue(socket, Keep::Order, cx);
            });
            return kernel().inspect(|_| self.disable(Reason::Epoll));
        };
        let (events, data) = event.map_or((0, 0), |event| (event.events, event.u64));
        let change = Change { set, operation, fd, events, data };
        set.note_socket();
        if operation != EPOLL_CTL_DEL && (change.needs_kernel() || !set.is_private()) {
            self.hand_back(Reason::Epoll);
            if change.needs_kernel() {
                self.with_datagram(|it, socket, _| it.return_interests(socket));
            }
        }
        if operation != EPOLL_CTL_DEL && set.has_sleepers() {
            self.local().arm();
        }
        let Some((carrier, socket, cx)) = self.parts() else { return kernel() };
        // Asking for readiness subscribes a full connection to space, which a removal must not do.
        let ready =
            (operation != EPOLL_CTL_DEL).then(|| carrier.readiness()).flatten().unwrap_or(0);
        socket.subscribers.change((socket.id(), ready), change, &mut cx.ready, kernel).map(|()| 0)
    }

    /// The last descriptor of `set`, which it is in, is closing.
    pub(crate) fn leave_set(&mut self, set: &EpollSet) {
        // The set lives on in another process, with this socket in it.
        if !set.is_private() {
            self.disable_for_epoll();
        }
        self.get().into_iter().for_each(|socket| socket.subscribers.forget(Some(set)));
    }

    /// What libvma's extra API needs of the socket.
    pub fn view(self) -> Option<SocketView<'a>> {
        let entry = self.stack.sockets.get_mut(self.id)?;
        Some(SocketView::new(&mut entry.socket, &mut entry.carrier, &mut self.stack.cx))
    }
}

/// What it reports beside its data: its error queue, and when its last datagram arrived.
impl SocketHandle<'_> {
    /// Whether its error queue has entries that the kernel does not know of.
    #[inline]
    pub fn holds_errors(&self) -> bool {
        self.is(|socket| socket.subscribers.errors() != 0)
    }

    /// Whether Shunt must see each message of a batch, even if the kernel then carries it.
    #[inline]
    pub fn follows_messages(&self) -> bool {
        self.is_adopted()
            || self.corrects_receives()
            || self.is(|it| it.timestamping.as_ref().is_some_and(|it| it.follows_messages()))
    }

    /// Whether the kernel would tell a receive something wrong.
    #[inline]
    pub(crate) fn corrects_receives(&self) -> bool {
        self.is(|socket| socket.drops.needs_correction(&socket.counters))
    }

    /// The kernel has accepted an option, which may concern what the socket reports.
    pub(super) fn follow_reports(&mut self, option: OptionName) {
        use libc::*;
        let Some((carrier, socket, _)) = self.parts() else { return };
        socket.counters.withdraw_allowance();
        let concerns_stamps = effect_of(option) == Effect::Reading
            || matches!(option, (SOL_IP, IP_RECVERR) | (SOL_IPV6, IPV6_RECVERR));
        if option == (SOL_SOCKET, SO_RXQ_OVFL) {
            socket.drops.is_reported =
                shunt_sys::option::get(socket.fd(), SOL_SOCKET, SO_RXQ_OVFL) == Ok(1);
        } else if option == (SOL_SOCKET, SO_TIMESTAMPING)
            || concerns_stamps && socket.timestamping.is_some()
        {
            timestamping::follow_option(socket, |socket, flags| {
                Some(carrier.stream()?.restart_keys(socket.fd(), flags))
            });
        }
        if asks_for_reports(option) {
            carrier.stream().into_iter().for_each(|connection| connection.follow_reports(socket));
            if let Some(culprit) = socket.timestamping.as_ref().and_then(|it| it.culprit()) {
                self.hand_back_for(Reason::SocketOption, culprit);
            }
        }
    }

    /// A send is about to go to the kernel, which may give it a number.
    pub(super) fn expect_kernel_send(&mut self, request: &SendRequest<'_>) {
        let Some(socket) = self.get().filter(|socket| !socket.transport().is_tcp()) else { return };
        let Some(it) = &mut socket.timestamping else { return };
        let (mut flags, mut has_own_key) = (it.flags(), false);
        for message in control_messages(request.control).flatten() {
            const SCM_TS_OPT_ID: i32 = 81;
            flags = flags.with_message(message).unwrap_or(flags);
            has_own_key |= (message.0, message.1) == (libc::SOL_SOCKET, SCM_TS_OPT_ID);
        }
        let is_last_piece = !request.has(libc::MSG_MORE);
        it.keys.intend(
            flags.has(NUMBERED) && flags.stamps_datagram() && is_last_piece && !has_own_key,
        );
    }

    /// Serves a receive with `MSG_ERRQUEUE`, which never blocks.
    #[cold]
    pub(super) fn receive_error(&mut self, request: &mut RecvRequest<'_>) -> Progress {
        if self.is(|socket| socket.timestamping.is_none()) || request.pieces.is_invalid() {
            return Progress::Kernel;
        }
        if self.is_adopted() && !self.holds_errors() {
            self.stack.poll();
        }
        let Some((carrier, socket, cx)) = self.parts() else { return Progress::Kernel };
        timestamping::collect(socket, cx);
        let asks_kernel = match carrier {
            Carrier::Kernel | Carrier::Local(_) => true,
            Carrier::Stream(_) => false,
            Carrier::Datagram(datagram) => datagram.has_error() || datagram.is_draining(),
        };
        let result = timestamping::receive(socket, request, asks_kernel);
        carrier
            .datagram()
            .filter(|_| asks_kernel)
            .into_iter()
            .for_each(|it| it.recheck_kernel(socket.fd()));
        Progress::Done(result.unwrap_or(Err(Errno::AGAIN)))
    }

    /// The `timeval` or `timespec` that an `ioctl` gives, unless the kernel has the answer.
    pub fn last_stamp(&mut self, request: libc::c_ulong) -> Option<[u64; 2]> {
        let unit = match request {
            _ if MICROSECOND_REQUESTS.contains(&request) => 1000,
            _ if NANOSECOND_REQUESTS.contains(&request) => 1,
            _ => return None,
        };
        let (carrier, socket, _) = self.parts().filter(|it| !it.1.transport().is_tcp())?;
        if socket.options.last_stamp == LastStamp::Unasked {
            // As in the kernel, a datagram that was read before the first request has its time.
            let has_read = socket.counters.rx_packets.get() != 0;
            let is_reported = carrier.datagram().is_some_and(|it| it.reports_system_time());
            socket.options.last_stamp = if has_read && !is_reported {
                LastStamp::At(realtime_nanos())
            } else {
                LastStamp::InKernel
            };
            self.check_datagram(Datagram::reread);
        }
        let LastStamp::At(nanos) = self.get()?.options.last_stamp else { return None };
        Some([nanos / 1_000_000_000, nanos % 1_000_000_000 / unit])
    }
}
