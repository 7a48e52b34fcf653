//! Rebuilds a connection inside its own socket.
//!
//! Until its last step this can be done again from the start, by a caller that retries or by the
//! watcher: it reads only the stream, and sends the peer nothing.

use std::os::fd::BorrowedFd;

use libc::SOL_TCP;
use rustix::net::{self, SendFlags};
use shunt_sys::{Errno, option};
use zerocopy::IntoBytes;

use crate::error::CORRUPT;
use crate::inject::Segment;
use crate::kernel::{self, Queue, Repair, Windows};
use crate::reconnect::{self, Routes, Start};
use crate::record::{Phase, ReplayRoute, Saved, Settings};
use crate::{
    BoolOption, Failure, Handover, Result, Stream, collect_late_segment, replay, settings,
    timestamps,
};

/// Two ticks of the slowest kernel clock, the least that `TCP_RTO_MIN_US` accepts.
const SHORTEST_RTO_MICROS: i32 = 20_000;

/// What becomes of a connection once the kernel has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// It may be adopted again.
    GoesOn,
    /// It will not be adopted again, so hand-back never waits for the timestamp clock.
    Closes,
    /// It has timed out. The socket hears nothing more, and the kernel ends it with `ETIMEDOUT` at
    /// its first retransmission timeout: in some tens of ms, or 200 ms before Linux 6.15.
    TimesOut,
}

/// How a rebuilt socket learns the round-trip time, without which it takes up to 3 s to notice a
/// loss. The kernel times the acknowledgement of a made-up byte that goes before the send queue, in
/// a place that the peer has long acknowledged.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RttSample {
    /// No such byte: the socket has to wait for new bytes to be acknowledged.
    None,
    /// A made-up ACK acknowledges it. With timestamps, its echo sets the sample. Without them the
    /// sample is the few microseconds that rebuilding takes.
    MadeUp,
    /// The peer acknowledges it, in answer to the window probe that ends the hand-back.
    FromPeer,
}

impl RttSample {
    fn choose(stream: &Stream, outlook: Outlook) -> Self {
        const SHORT_PATH_MICROS: u32 = 1000;
        /// Half of the least retransmission timeout.
        const MODEST_PATH_MICROS: u32 = 100_000;
        const FEW_BYTES: usize = 64 << 10;
        let (saved, progress) = (stream.saved(), stream.progress());
        let has_timestamps = saved.negotiated & kernel::TIMESTAMPS != 0;
        // Far too short a sample would have congestion control throttle all that is still to send.
        let is_harmless = match outlook {
            Outlook::TimesOut => true,
            Outlook::Closes if progress.queued() <= FEW_BYTES => {
                saved.min_rtt_micros <= MODEST_PATH_MICROS
            }
            _ => saved.min_rtt_micros <= SHORT_PATH_MICROS,
        };
        if saved.can_replay() && (has_timestamps || is_harmless) {
            Self::MadeUp
        } else if !has_timestamps && progress.sent != progress.acknowledged {
            // Only with bytes in flight: an idle connection must not start to need its peer.
            Self::FromPeer
        } else {
            Self::None
        }
    }
}

impl Handover {
    /// The first step of hand-back, while the flow is still steered: puts all of the stream's
    /// published state and bytes, sent or not, into the socket. Just after a freeze it may
    /// wait a millisecond for the socket's timestamp clock.
    ///
    /// After a failure the stream still holds the connection, and the socket is frozen as before.
    /// The engine may carry on and try again later, or the watcher can [take](crate::Watcher::take)
    /// the connection over.
    pub fn restore(&mut self, fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<(), Failure> {
        self.restore_for(fd, stream, Outlook::GoesOn)
    }

    /// [`restore`](Self::restore), for a connection whose future is known.
    pub fn restore_for(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        outlook: Outlook,
    ) -> Result<(), Failure> {
        if !stream.withdraw() {
            return self.catch_up(fd, stream);
        }
        check_progress(stream).map_err(Failure::at("check the stream"))?;
        let routes = Routes::probe(&mut self.netlink, stream.saved())
            .map_err(Failure::at("find any route"))?;
        if stream.phase() == Phase::Rebuilding {
            reconnect::restore_options(fd, stream.saved())
                .map_err(Failure::at("clear up an earlier attempt"))?;
        } else {
            collect_late_segment(fd, stream).map_err(Failure::at("collect late segments"))?;
            stream.saved_mut().settings =
                Settings::read(fd).map_err(Failure::at("read options"))?;
            stream.enter(Phase::Rebuilding);
        }

        let saved = stream.saved();
        let (local, remote) = (saved.local.address(), saved.remote.address());
        // Only some firewalls need this, so it is no reason to give the connection up.
        if let Err(error) = self.conntrack.make_liberal(local, remote, saved.initiated_here != 0) {
            tracing::warn!(%local, %remote, %error, "cannot update connection tracking");
        }

        let rebuilt = self.rebuild(fd, stream, routes, outlook);
        match rebuilt {
            Ok(()) => {
                timestamps::catch_up(fd, stream.saved(), outlook != Outlook::GoesOn);
                stream.enter(Phase::Restored);
            }
            Err(_) => park(fd, stream, routes),
        }
        rebuilt
    }

    fn rebuild(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        routes: Routes,
        outlook: Outlook,
    ) -> Result<(), Failure> {
        // The trial needs the socket to be connected, so its usual result is taken for granted.
        let route =
            if routes.has_address() { ReplayRoute::OwnAddress } else { ReplayRoute::Loopback };
        stream.saved_mut().can_replay = route as u8;
        let mut sample = RttSample::choose(stream, outlook);
        empty(fd, stream, routes, padding_len(sample, outlook))?;
        if !self.probe_replay(fd, stream) {
            stream.saved_mut().can_replay = ReplayRoute::None as u8;
            sample = RttSample::choose(stream, outlook);
            empty(fd, stream, routes, padding_len(sample, outlook))?;
        }
        shunt_sys::panics::trap("restore");
        fill(fd, stream, sample, outlook)?;
        if sample == RttSample::MadeUp && !self.give_rtt_sample(fd, stream, outlook) {
            empty(fd, stream, routes, padding_len(RttSample::None, outlook))?;
            fill(fd, stream, RttSample::None, outlook)?;
        }
        if outlook == Outlook::TimesOut {
            kernel::attach_drop_filter(fd)
                .and_then(|()| option::set(fd, SOL_TCP, libc::TCP_USER_TIMEOUT, 1))
                .map_err(Failure::at("arrange the timeout"))?;
        }
        queue_unsent(fd, stream).map_err(Failure::at("queue the unsent bytes"))?;
        settings::restore_limits(fd, stream).map_err(Failure::at("restore the buffers"))?;
        set_windows(fd, stream, stream.progress().peer_window)
            .map_err(Failure::at("restore the windows"))
    }

    /// Sends the ACK of [`RttSample::MadeUp`], which also gives the socket a timestamp to echo.
    fn give_rtt_sample(&self, fd: BorrowedFd<'_>, stream: &Stream, outlook: Outlook) -> bool {
        /// A sample of 0 would tell BBR that the path holds no bytes.
        const SHORTEST_MICROS: u32 = 1000;
        const LONGEST_MICROS: u32 = 1_000_000;
        let (saved, progress) = (stream.saved(), stream.progress());
        let rtt = saved.min_rtt_micros.clamp(SHORTEST_MICROS, LONGEST_MICROS);
        let Ok(echo) = timestamps::ago(fd, saved, rtt) else { return false };
        let ack = progress.acknowledged - padding_len(RttSample::None, outlook);
        let segment = Segment {
            ack: Some(ack),
            timestamps: echo.map(|echo| (saved.peer_timestamp, echo)),
            ..replay::from_peer(stream)
        };
        let left = (progress.sent - ack) as usize;
        self.inject(stream, segment).is_ok()
            && kernel::wait_briefly_for(|| kernel::queued(fd).is_ok_and(|queued| queued <= left))
    }
}

fn check_progress(stream: &Stream) -> Result<()> {
    let progress = stream.progress();
    let sound = stream.phase().is_in_stream()
        && (progress.sent - progress.acknowledged) as usize <= progress.queued()
        && progress.queued() <= stream.send_ring().capacity()
        && progress.unread() <= stream.receive_ring().capacity();
    if sound { Ok(()) } else { Err(CORRUPT) }
}

/// How many made-up bytes go before the send queue. A connection that has timed out gets one that
/// stays, so that its retransmission timer runs.
fn padding_len(sample: RttSample, outlook: Outlook) -> u32 {
    u32::from(sample != RttSample::None) + u32::from(outlook == Outlook::TimesOut)
}

/// Leaves the socket frozen and connected, with empty queues.
fn empty(fd: BorrowedFd<'_>, stream: &Stream, routes: Routes, padding: u32) -> Result<(), Failure> {
    kernel::attach_drop_filter(fd)
        .and_then(|()| kernel::repair(fd, Repair::On))
        .map_err(Failure::at("freeze the socket"))?;
    let progress = stream.progress();
    let start = Start {
        send: progress.acknowledged - padding,
        receive: progress.read,
        mss: first_mss(stream),
    };
    routes.reconnect(fd, stream.saved(), start)
}

/// Clears up after a failure. Half a connection would retransmit on its own, and a closed socket
/// would lose its port and have the kernel reset the peer.
fn park(fd: BorrowedFd<'_>, stream: &Stream, routes: Routes) {
    let steps = [
        reconnect::restore_options(fd, stream.saved()).is_ok(),
        empty(fd, stream, routes, 0).is_ok(),
        kernel::select(fd, Queue::None).is_ok(),
        settings::restore_limits(fd, stream).is_ok(),
        // If the socket could not be connected again, its disconnect has left an error.
        net::sockopt::socket_error(fd).is_ok(),
    ];
    if !steps.contains(&false) {
        stream.saved().settings.apply_timers(fd);
        stream.enter(Phase::Parked);
    }
}

/// The segment size to start with. Linux keeps it within half of the peer's largest window
/// (`tcp_bound_to_half_wnd`), but works it out anew only when that window grows. A segment that is
/// larger than the window would leave only at each window probe.
fn first_mss(stream: &Stream) -> u32 {
    /// The range that `TCP_MAXSEG` accepts.
    const USER_MSS: (u32, u32) = (88, 32_767);
    /// A window this small is not halved.
    const TINY_WINDOW: u32 = 536;
    const TIMESTAMPS_LEN: u32 = 12;
    let saved = stream.saved();
    let options_len = if saved.negotiated & kernel::TIMESTAMPS != 0 { TIMESTAMPS_LEN } else { 0 };
    let bound = match largest_peer_window(stream) {
        0 => u32::MAX,
        window @ ..=TINY_WINDOW => window + options_len,
        window => window / 2 + options_len,
    };
    saved.mss_clamp.min(bound).clamp(USER_MSS.0, USER_MSS.1)
}

fn largest_peer_window(stream: &Stream) -> u32 {
    stream.saved().largest_peer_window.max(stream.progress().peer_window)
}

/// Gives an empty socket its options and all but the unsent bytes, and lets it hear segments.
fn fill(
    fd: BorrowedFd<'_>,
    stream: &Stream,
    sample: RttSample,
    outlook: Outlook,
) -> Result<(), Failure> {
    let saved = stream.saved();
    negotiate(fd, saved).map_err(Failure::at("restore the TCP options"))?;
    saved.settings.apply_timers(fd);
    if outlook == Outlook::TimesOut {
        // An older kernel lacks the option, and takes longer.
        let _ = option::set(fd, SOL_TCP, kernel::TCP_RTO_MIN_US, SHORTEST_RTO_MICROS);
    }
    settings::lift_limits(fd).map_err(Failure::at("enlarge the buffers"))?;
    fill_queues(fd, stream, sample, outlook).map_err(Failure::at("refill the queues"))?;
    // A closed window for now, so that the made-up ACK is news to the kernel.
    set_windows(fd, stream, 0).map_err(Failure::at("restore the windows"))?;
    kernel::detach_drop_filter(fd).map_err(Failure::at("detach the filter"))
}

fn negotiate(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    const MSS: u32 = 2;
    const WINDOW_SCALE: u32 = 3;
    const SACK_PERMITTED: u32 = 4;
    const TIMESTAMPS: u32 = 8;
    // Scales of 0 must be set too, because `connect` has chosen one of its own.
    let scales = u32::from(saved.receive_scale) << 16 | u32::from(saved.send_scale);
    let mut options = vec![[MSS, saved.mss_clamp], [WINDOW_SCALE, scales]];
    for (bit, kind) in [(kernel::SACK, SACK_PERMITTED), (kernel::TIMESTAMPS, TIMESTAMPS)] {
        if saved.negotiated & bit != 0 {
            options.push([kind, 0]);
        }
    }
    option::set_bytes(fd, SOL_TCP, libc::TCP_REPAIR_OPTIONS, options.as_bytes())?;
    timestamps::restore(fd, saved)
}

/// Writes the unread bytes, and the unacknowledged ones as if they had just been sent.
fn fill_queues(
    fd: BorrowedFd<'_>,
    stream: &Stream,
    sample: RttSample,
    outlook: Outlook,
) -> Result<()> {
    let progress = stream.progress();
    write_all(fd, stream.receive_ring().slices(progress.read, progress.unread()))?;
    let mut padding = padding_len(sample, outlook);
    if sample != RttSample::None && stream.saved().negotiated & kernel::TIMESTAMPS == 0 {
        write_timed_byte(fd)?;
        padding -= 1;
    }
    kernel::select(fd, Queue::Send)?;
    // One write each, since only a whole buffer's ACK is timed.
    (0..padding).try_for_each(|_| write_all(fd, [&[0], &[]]))?;
    let in_flight = (progress.sent - progress.acknowledged) as usize;
    write_all(fd, stream.send_ring().slices(progress.acknowledged, in_flight))?;
    // Uncorking marks as sent whatever automatic corking held back.
    BoolOption::Cork.set(fd, false)?;
    kernel::select(fd, Queue::None)
}

/// Adds a byte that counts as sent just now. What is written in repair mode counts as retransmitted,
/// and only timestamps can time that. So the byte is written outside it, behind the closed window
/// of a new socket, and then pushed inside it, which sends nothing.
fn write_timed_byte(fd: BorrowedFd<'_>) -> Result<()> {
    kernel::repair(fd, Repair::OffSilently)?;
    write_all(fd, [&[0], &[]])?;
    kernel::repair(fd, Repair::On)?;
    kernel::select(fd, Queue::Send)?;
    BoolOption::Cork.set(fd, false)
}

/// Writes behind a closed window, so that nothing leaves yet. After unsteering, a write could
/// swallow the error of a reset that the program should see.
fn queue_unsent(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    BoolOption::NoDelay.set(fd, stream.bool_option(BoolOption::NoDelay))?;
    if stream.bool_option(BoolOption::Cork) {
        BoolOption::Cork.set(fd, true)?;
    }
    let progress = stream.progress();
    if progress.sent == progress.written {
        return Ok(());
    }
    set_windows(fd, stream, 0)?;
    kernel::repair(fd, Repair::OffSilently)?;
    let unsent = (progress.written - progress.sent) as usize;
    write_all(fd, stream.send_ring().slices(progress.sent, unsent))?;
    kernel::repair(fd, Repair::On)
}

fn set_windows(fd: BorrowedFd<'_>, stream: &Stream, peer: u32) -> Result<()> {
    let progress = stream.progress();
    let windows = Windows {
        peer_updated_by: progress.received.0.wrapping_sub(1),
        peer,
        largest_peer: largest_peer_window(stream),
        own: progress.window_end - progress.received,
        own_start: progress.received.0,
    };
    option::set_bytes(fd, SOL_TCP, libc::TCP_REPAIR_WINDOW, windows.as_bytes())
}

fn write_all(fd: BorrowedFd<'_>, slices: [&[u8]; 2]) -> Result<()> {
    for mut rest in slices {
        while !rest.is_empty() {
            match net::send(fd, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)? {
                0 => return Err(Errno::NOBUFS),
                taken => rest = &rest[taken..],
            }
        }
    }
    Ok(())
}
