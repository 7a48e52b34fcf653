//! What a socket reports beside its data: its error queue, and when its last datagram arrived.

use shunt_stats::Reason;
use shunt_sys::{Errno, realtime_nanos};

use super::SocketHandle;
use crate::carrier::Carrier;
use crate::carrier::datagram::{Datagram, Effect, effect_of};
use crate::carrier::stream::asks_for_reports;
use crate::request::control_messages;
use crate::socket::options::{LastStamp, OptionName};
use crate::timestamping::{self, flags::NUMBERED};
use crate::{Progress, RecvRequest, SendRequest};

/// `SIOCGSTAMP` and `SIOCGSTAMPNS`, each also by its number for a 64-bit `time_t`.
const MICROSECOND_REQUESTS: [libc::c_ulong; 2] = [0x8906, 0x8010_8906];
const NANOSECOND_REQUESTS: [libc::c_ulong; 2] = [0x8907, 0x8010_8907];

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
        for message in control_messages(request.readable_control()).flatten() {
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
            Carrier::Kernel => true,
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
