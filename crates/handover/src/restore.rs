//! Rebuilds a connection inside its own socket.
//!
//! Until its last step this can be done again from the start, by a caller that retries or by the
//! watcher: it reads only the stream, and sends the peer nothing.

use std::os::fd::BorrowedFd;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::net::{self, SendFlags};
use shunt_sys::{Errno, option};
use shunt_tcp::Seq;
use zerocopy::IntoBytes;

use crate::inject::Segment;
use crate::kernel::{self, Queue, Repair, SO_BINDTOIFINDEX, Windows};
use crate::record::{Phase, Saved, Settings};
use crate::{
    Failure, Handover, Result, Stream, Switch, collect_straggler, replay, settings, timestamps,
};

/// The range that `TCP_MAXSEG` accepts.
const USER_MSS: (u32, u32) = (88, 32_767);
const LOOPBACK_INDEX: i32 = 1;
/// Two ticks of the slowest kernel clock, the least that `TCP_RTO_MIN_US` accepts.
const SHORTEST_RTO_MICROS: i32 = 20_000;

/// Made-up bytes that go before the send queue. The peer has long acknowledged their places.
#[derive(Clone, Copy)]
struct Padding {
    /// One that a made-up ACK acknowledges: see [`Handover::give_rtt_sample`].
    for_rtt: bool,
    /// One that stays, so that the retransmission timer runs.
    for_timeout: bool,
}

impl Padding {
    fn len(self) -> u32 {
        u32::from(self.for_rtt) + u32::from(self.for_timeout)
    }
}

/// What becomes of a connection once the kernel has it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outlook {
    GoesOn,
    Closes,
    TimesOut,
}

impl Handover {
    /// The first step of hand-back, while the flow is still steered: puts all of the stream's
    /// published state and bytes, sent or not, into the socket. Just after a freeze it may
    /// wait a millisecond for the socket's timestamp clock.
    ///
    /// After a failure the socket may be closed, but the stream still holds the connection and the
    /// flow must stay steered. The engine may carry on and try again later, or
    /// [`reset`](Self::reset) can end it.
    pub fn restore(&mut self, fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<(), Failure> {
        self.restore_with(fd, stream, Outlook::GoesOn)
    }

    /// [`restore`](Self::restore) for a connection that will not be adopted again. It never waits.
    pub fn restore_closing(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
    ) -> Result<(), Failure> {
        self.restore_with(fd, stream, Outlook::Closes)
    }

    /// [`restore`](Self::restore) for a connection that has timed out. The socket hears nothing
    /// more, and the kernel ends it with `ETIMEDOUT` at its first retransmission timeout: in some tens
    /// of ms, or 200 ms before Linux 6.15, or up to 3 s without timestamps.
    pub fn restore_timed_out(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
    ) -> Result<(), Failure> {
        self.restore_with(fd, stream, Outlook::TimesOut)
    }

    fn restore_with(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        outlook: Outlook,
    ) -> Result<(), Failure> {
        check_progress(stream).map_err(Failure::at("check the stream"))?;
        kernel::repair(fd, Repair::On).map_err(Failure::at("enter repair mode"))?;
        if stream.phase() == Phase::Frozen {
            collect_straggler(fd, stream).map_err(Failure::at("collect late segments"))?;
            stream.saved_mut().settings =
                Settings::read(fd).map_err(Failure::at("read options"))?;
            stream.enter(Phase::Rebuilding);
        } else {
            // An earlier attempt may have died inside `connect_without_route`.
            let _ = option::set(fd, SOL_SOCKET, SO_BINDTOIFINDEX, stream.saved().bound_device);
        }

        let saved = stream.saved();
        let (local, remote) = (saved.local.address(), saved.remote.address());
        // Only some firewalls need this, so it is no reason to give the connection up.
        if let Err(error) = self.conntrack.make_liberal(local, remote, saved.initiated_here != 0) {
            tracing::warn!(%local, %remote, %error, "cannot update connection tracking");
        }

        let padding = Padding { for_rtt: true, for_timeout: outlook == Outlook::TimesOut };
        let rebuilt = self.rebuild(fd, stream, padding);
        match rebuilt {
            Ok(()) => {
                timestamps::catch_up(fd, stream.saved(), outlook != Outlook::GoesOn);
                stream.enter(Phase::Restored);
            }
            // Half a connection would retransmit on its own.
            Err(_) => {
                let _ = kernel::repair(fd, Repair::On).and_then(|()| net::connect_unspec(fd));
                let _ = settings::restore_limits(fd, stream);
            }
        }
        rebuilt
    }

    fn rebuild(
        &self,
        fd: BorrowedFd<'_>,
        stream: &Stream,
        padding: Padding,
    ) -> Result<(), Failure> {
        let (saved, progress) = (stream.saved(), stream.progress());
        let send_start = progress.acknowledged - padding.len();
        disconnect(fd, send_start, progress.read).map_err(Failure::at("disconnect"))?;
        reconnect(fd, saved)?;
        shunt_sys::panics::trap("restore");
        negotiate(fd, saved).map_err(Failure::at("restore the TCP options"))?;
        saved.settings.apply_timers(fd);
        if padding.for_timeout {
            // An older kernel lacks the option, and takes longer.
            let _ = option::set(fd, SOL_TCP, kernel::TCP_RTO_MIN_US, SHORTEST_RTO_MICROS);
        }
        settings::lift_limits(fd).map_err(Failure::at("enlarge the buffers"))?;
        fill_queues(fd, stream, padding).map_err(Failure::at("refill the queues"))?;
        // A closed window for now, so that the made-up ACK is news to the kernel.
        set_windows(fd, stream, 0).map_err(Failure::at("restore the windows"))?;
        kernel::detach_drop_filter(fd).map_err(Failure::at("detach the filter"))?;
        if padding.for_rtt && !self.give_rtt_sample(fd, stream, padding) {
            return self.rebuild(fd, stream, Padding { for_rtt: false, ..padding });
        }
        if padding.for_timeout {
            kernel::attach_drop_filter(fd)
                .and_then(|()| option::set(fd, SOL_TCP, libc::TCP_USER_TIMEOUT, 1))
                .map_err(Failure::at("arrange the timeout"))?;
        }
        queue_unsent(fd, stream).map_err(Failure::at("queue the unsent bytes"))?;
        settings::restore_limits(fd, stream).map_err(Failure::at("restore the buffers"))?;
        set_windows(fd, stream, progress.peer_window).map_err(Failure::at("restore the windows"))
    }

    /// Acknowledges the first byte of padding, echoing a timestamp one round trip old. A rebuilt socket has no
    /// round-trip estimate, and without this sample would take up to 3 s to notice a loss.
    fn give_rtt_sample(&self, fd: BorrowedFd<'_>, stream: &Stream, padding: Padding) -> bool {
        /// A sample of 0 would tell BBR that the path holds no bytes.
        const SHORTEST_MICROS: u32 = 1000;
        const LONGEST_MICROS: u32 = 1_000_000;
        let (saved, progress) = (stream.saved(), stream.progress());
        let rtt = saved.min_rtt_micros.clamp(SHORTEST_MICROS, LONGEST_MICROS);
        let Ok(echo) = timestamps::ago(fd, saved, rtt) else { return false };
        let segment = Segment {
            ack: Some(progress.acknowledged - u32::from(padding.for_timeout)),
            echo,
            ..replay::from_peer(stream)
        };
        let left =
            (progress.sent - progress.acknowledged) as usize + usize::from(padding.for_timeout);
        self.inject(stream, segment).is_ok()
            && kernel::wait_briefly_for(|| kernel::queued(fd).is_ok_and(|queued| queued <= left))
    }
}

fn check_progress(stream: &Stream) -> Result<()> {
    let progress = stream.progress();
    let sound = matches!(stream.phase(), Phase::Frozen | Phase::Rebuilding)
        && (progress.sent - progress.acknowledged) as usize <= progress.queued()
        && progress.queued() <= stream.send_ring().capacity()
        && progress.unread() <= stream.receive_ring().capacity();
    if sound { Ok(()) } else { Err(Errno::INVAL) }
}

/// Silent in repair mode. The error that it leaves on the socket is cleared by `connect`.
fn disconnect(fd: BorrowedFd<'_>, send_start: Seq, receive_start: Seq) -> Result<()> {
    net::connect_unspec(fd)?;
    [(Queue::Send, send_start), (Queue::Receive, receive_start)].into_iter().try_for_each(
        |(queue, start)| {
            kernel::select(fd, queue)?;
            option::set(fd, SOL_TCP, libc::TCP_QUEUE_SEQ, start.0 as i32)
        },
    )
}

fn reconnect(fd: BorrowedFd<'_>, saved: &Saved) -> Result<(), Failure> {
    let (local, remote) = (saved.local.address(), saved.remote.address());
    match net::bind(fd, &local) {
        // A port that the program chose stays bound.
        Ok(()) | Err(Errno::INVAL) => {}
        Err(error) => return Err(Failure::at("bind")(error)),
    }
    // `connect` works out the segment size, before the negotiated options can be set.
    let mss = saved.mss_clamp.clamp(USER_MSS.0, USER_MSS.1);
    option::set(fd, SOL_TCP, libc::TCP_MAXSEG, mss as i32).map_err(Failure::at("set the MSS"))?;
    match net::connect(fd, &remote) {
        Err(Errno::NETUNREACH | Errno::HOSTUNREACH) if saved.remote.wire_ip().is_ipv4() => {
            connect_without_route(fd, saved)
        }
        connected => connected,
    }
    .map_err(Failure::at("connect"))?;
    // A socket that kept only its port has just been given its address by the routes.
    match kernel::local_address(fd) {
        Ok(bound) if (bound.ip(), bound.port()) == (local.ip(), local.port()) => Ok(()),
        _ => Err(Failure::at("regain the local address")(Errno::ADDRNOTAVAIL)),
    }
}

/// A link that is down takes its routes with it, and the kernel's own connections outlive that.
/// IPv4 assumes that any address is on the link that a socket is bound to.
fn connect_without_route(fd: BorrowedFd<'_>, saved: &Saved) -> Result<()> {
    option::set(fd, SOL_SOCKET, SO_BINDTOIFINDEX, LOOPBACK_INDEX)?;
    let connected = net::connect(fd, &saved.remote.address());
    option::set(fd, SOL_SOCKET, SO_BINDTOIFINDEX, saved.bound_device).and(connected)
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
fn fill_queues(fd: BorrowedFd<'_>, stream: &Stream, padding: Padding) -> Result<()> {
    let progress = stream.progress();
    write_all(fd, stream.receive_ring().slices(progress.read, progress.unread()))?;
    kernel::select(fd, Queue::Send)?;
    // One write each, since only a whole buffer's ACK is timed.
    (0..padding.len()).try_for_each(|_| write_all(fd, [&[0], &[]]))?;
    let in_flight = (progress.sent - progress.acknowledged) as usize;
    write_all(fd, stream.send_ring().slices(progress.acknowledged, in_flight))?;
    // Uncorking marks as sent whatever automatic corking held back.
    Switch::Cork.set(fd, false)?;
    kernel::select(fd, Queue::None)
}

/// Writes behind a closed window, so that nothing leaves yet. After unsteering, a write could
/// swallow the error of a reset that the program should see.
fn queue_unsent(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    Switch::NoDelay.set(fd, stream.switch(Switch::NoDelay))?;
    if stream.switch(Switch::Cork) {
        Switch::Cork.set(fd, true)?;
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
        largest_peer: stream.saved().largest_peer_window.max(progress.peer_window),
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
