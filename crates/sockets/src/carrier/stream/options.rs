//! Options and queries on an adopted connection, whose frozen socket would misreport them.

use libc::{SOL_SOCKET, SOL_TCP};
use shunt_handover::BoolOption;
use shunt_sys::Result;
use shunt_tcp::{Info, Options, Times};

use super::{Connection, asks_for_reports};
use crate::carrier::Context;
use crate::readiness::{READABLE, WRITABLE};
use crate::socket::Socket;
use crate::socket::options::{OptionName, add_to, int, is_timeout, put};

const SIOCOUTQNSD: libc::c_ulong = 0x894b;

/// Whether the frozen socket can store the option, for the engine to read back.
fn is_stored((level, name): OptionName) -> bool {
    use libc::*;
    is_timeout((level, name))
        || matches!(
            (level, name),
            (SOL_SOCKET, SO_LINGER | SO_RCVLOWAT | SO_PRIORITY | SO_BUSY_POLL)
                | (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF | SO_SNDBUFFORCE | SO_RCVBUFFORCE)
                | (SOL_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT | TCP_USER_TIMEOUT)
                | (SOL_TCP, TCP_NOTSENT_LOWAT | TCP_CONGESTION | TCP_LINGER2)
        )
}

/// Whether a frozen socket can keep the option until it is rebuilt, with no harm to either.
pub(crate) fn survives_rebuilding(option: OptionName) -> bool {
    use libc::*;
    matches!(
        option,
        (SOL_SOCKET, SO_INCOMING_CPU | SO_MARK | SO_OOBINLINE | SO_REUSEPORT)
            | (SOL_IP, IP_MTU_DISCOVER | IP_RECVERR | IP_TOS | IP_TTL)
            | (SOL_IPV6, IPV6_MTU_DISCOVER | IPV6_RECVERR | IPV6_TCLASS | IPV6_UNICAST_HOPS)
            | (SOL_TCP, TCP_DEFER_ACCEPT | TCP_SYNCNT | TCP_THIN_LINEAR_TIMEOUTS)
            | (SOL_TCP, TCP_WINDOW_CLAMP)
    )
}

/// Whether only a live kernel socket can answer a `getsockopt`.
pub(crate) fn needs_live_socket((level, name): OptionName) -> bool {
    use libc::*;
    matches!(
        (level, name),
        (SOL_SOCKET, SO_GET_FILTER | SO_MEMINFO)
            | (SOL_TCP, TCP_REPAIR | TCP_REPAIR_QUEUE | TCP_QUEUE_SEQ | TCP_REPAIR_WINDOW)
            | (SOL_TCP, TCP_TIMESTAMP | TCP_CC_INFO | TCP_ZEROCOPY_RECEIVE)
    )
}

impl Connection {
    /// The answer to an `ioctl` that asks for a number.
    pub(crate) fn query(&self, request: libc::c_ulong) -> Option<i32> {
        match request {
            libc::FIONREAD => Some(self.engine.readable() as i32),
            libc::TIOCOUTQ => Some(self.queued() as i32),
            SIOCOUTQNSD => Some((self.engine.write_end() - self.engine.snd_nxt()) as i32),
            _ => None,
        }
    }

    fn set_bool_option(&mut self, switch: BoolOption, on: bool) {
        self.stream.set_bool_option(switch, on);
        let [nodelay, cork] =
            [BoolOption::NoDelay, BoolOption::Cork].map(|it| self.stream.bool_option(it));
        self.engine.set_options(&Options { nodelay, cork, ..*self.engine.options() });
        match (switch, on) {
            (BoolOption::NoDelay, true) => self.engine.push(),
            (BoolOption::Cork, false) => self.engine.expect_no_more(),
            _ => {}
        }
    }

    /// Replaces what the frozen socket said of an option with the truth.
    pub(crate) fn correct(&self, (level, name): OptionName, value: &mut [u8], now: u64) {
        let Options { send_buffer, receive_buffer, .. } = self.engine.options();
        let truth = match (level, name) {
            (SOL_TCP, libc::TCP_INFO) => {
                let info = self.engine.info(now);
                overlay_info(value, &info);
                return add_times(value, &info.times, self.engine.counters().rto_expiries);
            }
            (SOL_TCP, libc::TCP_MAXSEG) => self.stream.max_segment(),
            (SOL_TCP, libc::TCP_QUICKACK) => self.engine.is_quick_ack().into(),
            // The engine caps a buffer at the largest window, but the program must see what it set.
            (SOL_SOCKET, libc::SO_SNDBUF) => self.engine.send_buffer().max(send_buffer.size),
            (SOL_SOCKET, libc::SO_RCVBUF) => self.engine.receive_buffer().max(receive_buffer.size),
            _ => match BoolOption::of(level, name) {
                Some(switch) => self.stream.bool_option(switch).into(),
                None => return,
            },
        };
        put(value, 0, &truth.to_ne_bytes());
    }

    /// Serves `setsockopt`. `None` means that only a live kernel socket can.
    pub(crate) fn set_option(
        &mut self,
        socket: &mut Socket,
        option: OptionName,
        value: &[u8],
        kernel: impl Fn() -> Result<usize>,
        cx: &mut Context,
    ) -> Option<Result<usize>> {
        let reread = match (BoolOption::of(option.0, option.1), int(value).map(|it| it != 0)) {
            (Some(switch), Some(on)) => {
                self.set_bool_option(switch, on);
                switch == BoolOption::KeepAlive
            }
            (None, Some(on)) if option == (SOL_TCP, libc::TCP_QUICKACK) => {
                self.engine.quick_ack(on);
                false
            }
            _ if asks_for_reports(option) => return Some(kernel()),
            _ if is_stored(option) => match kernel() {
                Ok(_) => true,
                failed => return Some(failed),
            },
            _ => return None,
        };
        if reread && let Some(stored) = cx.kernel().stored_options(socket.fd(), &self.stream) {
            // The frozen socket does not store these as the engine uses them.
            let Options { segmentation_limit, window_clamp, congestion, .. } =
                *self.engine.options();
            let is_chosen = option == (SOL_TCP, libc::TCP_CONGESTION);
            let congestion = if is_chosen { stored.congestion } else { congestion };
            let options = Options { segmentation_limit, window_clamp, congestion, ..stored };
            self.engine.set_options(&options);
        }
        self.schedule(socket.id(), &mut cx.timers);
        // As in the kernel, a threshold that is met already is an event.
        let gained = match option {
            (SOL_SOCKET, libc::SO_RCVLOWAT) => self.readiness(READABLE),
            _ if reread && self.wants_space => self.readiness(WRITABLE) & WRITABLE,
            _ => 0,
        };
        socket.notify(gained, &mut cx.ready);
        if is_timeout(option) {
            socket.read_blocking();
        }
        Some(Ok(0))
    }
}

/// Writes the engine's values at their offsets in `struct tcp_info` (linux/tcp.h).
fn overlay_info(value: &mut [u8], info: &Info) {
    let (totals, millis) = (&info.totals, |micros: u64| (micros / 1000) as u32);
    put(value, 1, &[info.ca_state as u8, info.retransmits, info.probes, info.backoff]);
    let words = [
        (8, info.rto),
        (12, info.ato),
        (16, info.snd_mss),
        (24, info.unacked),
        (28, info.sacked),
        (32, info.lost),
        (36, info.retrans),
        (44, millis(info.last_data_sent)),
        (52, millis(info.last_data_recv)),
        (56, millis(info.last_ack_recv)),
        (64, info.rcv_ssthresh),
        (68, info.rtt),
        (72, info.rttvar),
        (76, info.snd_ssthresh),
        (80, info.snd_cwnd),
        (92, info.rcv_rtt),
        (100, totals.total_retrans),
        (136, totals.segs_out),
        (140, totals.segs_in),
        (144, info.notsent_bytes),
        (148, info.min_rtt),
        (152, totals.data_segs_in),
        (156, totals.data_segs_out),
        (192, totals.delivered),
        (216, totals.dsack_dups),
        (220, totals.reord_seen),
        (224, totals.rcv_ooopack),
        (228, info.snd_wnd),
        (232, info.rcv_wnd),
    ];
    words.iter().for_each(|(at, word)| put(value, *at, &word.to_ne_bytes()));
    let counts = [
        (120, totals.bytes_acked),
        (128, totals.bytes_received),
        (200, totals.bytes_sent),
        (208, totals.bytes_retrans),
    ];
    counts.iter().for_each(|(at, count)| put(value, *at, &count.to_ne_bytes()));
}

/// Adds the engine's times and timeouts to those that the socket had when it was frozen.
fn add_times(value: &mut [u8], times: &Times, timeouts: u64) {
    let fields = [
        (168..176, times.busy),
        (176..184, times.rwnd_limited),
        (184..192, times.sndbuf_limited),
        (240..242, timeouts),
        (242..244, times.rto_recoveries),
        (244..248, times.rto_recovery / 1000),
    ];
    for (place, amount) in fields {
        let Some(field) = value.get_mut(place) else { return };
        add_to(field, amount);
    }
}
