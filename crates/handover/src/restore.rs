//! Rebuilds a connection inside its own socket.
//!
//! Rebuilding reads only the stream and sends the peer nothing. So until its last step, the caller
//! or the watcher can start it again from the beginning.

use std::os::fd::BorrowedFd;

use libc::SOL_TCP;
use rustix::net;
use shunt_sys::option;
use zerocopy::IntoBytes;

use crate::eligibility::Memory;
use crate::error::CORRUPT;
use crate::inject::Segment;
use crate::kernel::{self, Queue, Repair, Windows};
use crate::reconnect::{self, Routes, Start};
use crate::record::{Phase, ReplayRoute, Saved, Settings};
use crate::refill::{write_all, write_sent};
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
    /// The connection has timed out. The socket receives nothing more, and the kernel ends it with
    /// `ETIMEDOUT` at its first retransmission timeout: after some tens of ms, or 200 ms before
    /// Linux 6.15.
    TimesOut,
}

/// How a rebuilt socket gets its first round-trip sample, without which it takes up to 3 s to
/// detect a loss. A padding byte is queued ahead of the real data, at a sequence number that the
/// peer has already acknowledged, and the kernel times the ACK for it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RttSample {
    /// There is no padding byte, so the first sample comes when new data is acknowledged.
    None,
    /// A synthetic ACK acknowledges the padding byte. With timestamps, its TSecr sets the sample.
    /// Without them, the sample is the few microseconds that rebuilding takes.
    Synthetic,
    /// The peer acknowledges the padding byte, in answer to the window probe that ends the
    /// hand-back.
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
        // A sample far below the real round-trip time would make congestion control throttle the
        // remaining data.
        let is_harmless = match outlook {
            Outlook::TimesOut => true,
            Outlook::Closes if progress.queued() <= FEW_BYTES => {
                saved.min_rtt_micros <= MODEST_PATH_MICROS
            }
            _ => saved.min_rtt_micros <= SHORT_PATH_MICROS,
        };
        if saved.can_replay() && (has_timestamps || is_harmless) {
            Self::Synthetic
        } else if !has_timestamps && progress.sent != progress.acknowledged {
            // This needs bytes in flight. On an idle connection the padding byte would start a
            // retransmission timer, which would end the connection if the peer were unreachable.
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

    /// As [`restore`](Self::restore), but `outlook` says whether the connection is about to close
    /// or time out.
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
        // Only some firewalls need this update, so the hand-back goes on if it fails.
        if let Err(error) = self.conntrack.make_liberal(local, remote) {
            tracing::warn!(%local, %remote, %error, "cannot update connection tracking");
        }

        // The socket is closed for a moment, and the kernel would answer a segment with a reset.
        // Steering keeps segments away, but only on its own interface.
        let is_withholding = may_be_bypassed(fd, saved) && self.withhold_resets(0, saved);
        let rebuilt = self.rebuild(fd, stream, routes, outlook);
        match rebuilt {
            Ok(()) => {
                timestamps::catch_up(fd, stream.saved(), outlook != Outlook::GoesOn);
                stream.enter(Phase::Restored);
            }
            Err(_) => park(fd, stream, routes),
        }
        if is_withholding {
            self.allow_resets(0, stream.saved());
        }
        rebuilt
    }

    /// Keeps the kernel from resetting the peer while the socket is closed, and returns whether it
    /// could. `id` tells apart the calls that are in force together.
    pub(crate) fn withhold_resets(&mut self, id: u64, saved: &Saved) -> bool {
        let (local, remote) = (saved.local.address(), saved.remote.address());
        let withheld = self.conntrack.withhold_resets(id, local, remote);
        withheld
            .inspect_err(|error| tracing::debug!(%remote, %error, "cannot withhold resets"))
            .is_ok()
    }

    pub(crate) fn allow_resets(&mut self, id: u64, saved: &Saved) {
        let remote = saved.remote.address();
        if let Err(error) = self.conntrack.allow_resets(id, remote) {
            tracing::warn!(%remote, %error, "cannot stop withholding resets");
        }
    }

    fn rebuild(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        routes: Routes,
        outlook: Outlook,
    ) -> Result<(), Failure> {
        // The replay probe needs a connected socket. So assume that replay works, and start again
        // if it does not.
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
        if sample == RttSample::Synthetic && !self.give_rtt_sample(fd, stream, outlook) {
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

    /// Injects the ACK for [`RttSample::Synthetic`], which also gives the socket a timestamp to
    /// echo.
    fn give_rtt_sample(&self, fd: BorrowedFd<'_>, stream: &Stream, outlook: Outlook) -> bool {
        /// A sample of 0 would make BBR compute a bandwidth-delay product of 0.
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

/// Whether the peer's segments may be reaching the kernel in spite of the flow's steering.
fn may_be_bypassed(fd: BorrowedFd<'_>, saved: &Saved) -> bool {
    saved.has_moved != 0 || Memory::of(fd).is_ok_and(|memory| memory.drops != saved.drops)
}

fn check_progress(stream: &Stream) -> Result<()> {
    let progress = stream.progress();
    let sound = stream.phase().is_in_stream()
        && (progress.sent - progress.acknowledged) as usize <= progress.queued()
        && progress.queued() <= stream.send_ring().capacity()
        && progress.unread() <= stream.receive_ring().capacity();
    if sound { Ok(()) } else { Err(CORRUPT) }
}

/// How many padding bytes precede the send queue. A connection that has timed out gets an extra one
/// that is never acknowledged, so that its retransmission timer runs.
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

/// Returns the socket to a frozen, empty state after a failure. A half-built connection would
/// retransmit by itself. A closed socket would lose its port, and the kernel would then reset the
/// peer.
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

/// The MSS to connect with. Linux limits it to half of the peer's largest window
/// (`tcp_bound_to_half_wnd`), but recomputes it only when that window grows. A segment larger than
/// the window would be sent only as a window probe.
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

/// Restores an empty socket's options and queues, except for the unsent bytes, and removes its
/// drop-all filter.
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
    // Start with a zero window, so that the kernel takes the synthetic ACK as a window update.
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
    // Write each padding byte separately, because the kernel takes a sample only when a whole
    // buffer is acknowledged.
    (0..padding).try_for_each(|_| write_all(fd, [&[0], &[]]))?;
    write_sent(fd, stream, progress.acknowledged, progress.sent)?;
    // Uncorking marks as sent whatever automatic corking held back.
    BoolOption::Cork.set(fd, false)?;
    kernel::select(fd, Queue::None)
}

/// Queues a padding byte that counts as sent just now. Data written in repair mode counts as
/// retransmitted, which gives no sample without timestamps (Karn's rule). So the byte is written
/// outside repair mode, where the zero window holds it, and then pushed in repair mode, which marks
/// it as sent without sending it.
fn write_timed_byte(fd: BorrowedFd<'_>) -> Result<()> {
    kernel::repair(fd, Repair::OffSilently)?;
    write_all(fd, [&[0], &[]])?;
    kernel::repair(fd, Repair::On)?;
    kernel::select(fd, Queue::Send)?;
    BoolOption::Cork.set(fd, false)
}

/// Queues the unsent bytes behind a zero window, so that nothing is sent yet. This must precede
/// unsteering: after that, a write could consume the error of a reset that the program should see.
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
    write_sent(fd, stream, progress.sent, progress.written)?;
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
