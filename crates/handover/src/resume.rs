//! Leaving repair mode: by resuming, thawing or resetting. Each is safe to repeat, because the
//! watcher may repeat it after a crash.

use std::os::fd::BorrowedFd;

use rustix::net::{self, Shutdown};
use shunt_netlink::Diagnostics;
use shunt_sys::Errno;

use crate::error::CORRUPT;
use crate::inject::Segment;
use crate::kernel::{self, Info, Repair};
use crate::record::Phase;
use crate::{BoolOption, Failure, Handover, Result, Stream, mark, replay};

/// A sequence offset that lies beyond any window, but below 2^31, where it would count as old data.
const BEYOND_ANY_WINDOW: u32 = 3 << 29;

impl Handover {
    /// The last step of hand-back, once the flow is unsteered and what the device still held is
    /// replayed: gives the socket back to the program, and sends what is unsent. It does nothing
    /// if the watcher has [taken](crate::Watcher::take) the connection.
    pub fn resume(&self, fd: BorrowedFd<'_>, stream: &Stream) -> Result<(), Failure> {
        match stream.phase() {
            Phase::Restored => {}
            Phase::Idle => return Ok(()),
            _ => return Err(Failure::at("check the stream")(CORRUPT)),
        }
        if stream.saved().last_state == kernel::DESTROYED {
            leave_repair(fd, stream, Repair::OffSilently)
                .map_err(Failure::at("leave repair mode"))?;
            destroy(fd, stream);
            return Ok(());
        }
        let missed_end =
            self.replay_last_state(fd, stream).map_err(Failure::at("read the state"))?;
        leave_repair(fd, stream, Repair::Off).map_err(Failure::at("leave repair mode"))?;
        // Uncorking sends now what would otherwise wait for an ACK.
        if !stream.bool_option(BoolOption::Cork) {
            BoolOption::Cork.set(fd, false).map_err(Failure::at("send the unsent bytes"))?;
        }
        apply_ending(fd, stream, missed_end).map_err(Failure::at("shut down"))?;
        mark::clear(fd);
        stream.enter(Phase::Idle);
        Ok(())
    }

    /// Replays the peer's FIN or RST, if there was one. Returns true if the replay did not reach
    /// the socket.
    fn replay_last_state(&self, fd: BorrowedFd<'_>, stream: &Stream) -> Result<bool> {
        let (received, last_state) = (stream.progress().received, stream.saved().last_state);
        if !matches!(last_state, kernel::CLOSE_WAIT | kernel::CLOSE) {
            // The engine may owe the peer an ACK or a window update, and the peer ignores the ones
            // that a window probe carries. So inject an out-of-window byte, which the kernel
            // answers with a normal ACK.
            let seq = received + BEYOND_ANY_WINDOW;
            let _ =
                self.inject(stream, Segment { seq, payload: &[0], ..replay::from_peer(stream) });
            return Ok(false);
        }
        let is_established = || Info::of(fd).map(|info| info.state == kernel::ESTABLISHED);
        if !is_established()? {
            return Ok(false);
        }
        let _ = match last_state {
            kernel::CLOSE_WAIT => self.replay_fin(fd, stream, received),
            _ => self.replay_reset(fd, stream, received),
        };
        is_established()
    }

    /// The last resort when hand-back fails: resets the peer, and leaves the program a closed
    /// socket with `ECONNRESET`, or `ECONNABORTED` if rebuilding had closed it already.
    pub fn reset(&self, fd: BorrowedFd<'_>, stream: &Stream) {
        let (saved, progress) = (stream.saved(), stream.progress());
        // The socket's own sequence numbers are stale. The peer expects a number between these two,
        // and answers an inexact reset with a challenge ACK (RFC 5961). The kernel answers that
        // with an exact reset.
        for seq in [progress.sent, progress.acknowledged] {
            let _ = self.injector.send_to_peer(saved, Segment::reset(seq));
        }
        let _ = unfreeze(fd, stream);
        stream.enter(Phase::Idle);
        abort(fd);
        self.solicit_reset(stream);
    }

    /// Provokes an exact reset, in case an earlier one missed because the peer never received some
    /// of the sent bytes. Challenge ACKs are rate-limited, but the peer always acknowledges an old
    /// byte, and the kernel answers that ACK with an exact reset.
    pub(crate) fn solicit_reset(&self, stream: &Stream) {
        let (saved, progress) = (stream.saved(), stream.progress());
        let old_byte = Segment {
            seq: progress.acknowledged - 1,
            ack: Some(progress.received),
            payload: &[0],
            ..replay::from_peer(stream)
        };
        let _ = self.injector.send_to_peer(saved, old_byte);
    }
}

/// Applies the program's pending `shutdown`. Also imitates a FIN or an RST that could not be
/// replayed, because the peer may never send it again.
fn apply_ending(fd: BorrowedFd<'_>, stream: &Stream, missed_end: bool) -> Result<()> {
    let saved = stream.saved();
    let missed = |state| missed_end && saved.last_state == state;
    // Aborting would discard unread bytes. If there are any, rely on the window probe to make the
    // peer send its reset again.
    if missed(kernel::CLOSE) && stream.progress().unread() == 0 {
        abort(fd);
        return Ok(());
    }
    let [reading, writing] = saved.shut_down.map(|flag| flag != 0);
    let how = match (reading || missed(kernel::CLOSE_WAIT), writing) {
        (false, false) => return Ok(()),
        (true, false) => Shutdown::Read,
        (false, true) => Shutdown::Write,
        (true, true) => Shutdown::Both,
    };
    match net::shutdown(fd, how) {
        Err(Errno::NOTCONN) => Ok(()),
        done => done,
    }
}

/// Repeats an `ss -K` that met the frozen socket, whose reset had a stale sequence number.
fn destroy(fd: BorrowedFd<'_>, stream: &Stream) {
    let saved = stream.saved();
    let (ends, interface) = ([saved.local.address(), saved.remote.address()], saved.bound_device);
    if Diagnostics::open()
        .and_then(|mut it| it.destroy(ends, interface as u32, saved.cookie))
        .is_err()
    {
        abort(fd);
    }
    stream.enter(Phase::Idle);
}

/// Undoes a freeze before the engine has used the connection.
pub(crate) fn thaw(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    let thawed = unfreeze(fd, stream);
    mark::clear(fd);
    thawed.map(|()| stream.enter(Phase::Idle))
}

fn unfreeze(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    kernel::detach_drop_filter(fd).and(leave_repair(fd, stream, Repair::OffSilently))
}

/// Closes the connection in a socket, so that reads find an error and then the end.
pub(crate) fn abort(fd: BorrowedFd<'_>) {
    let _ = net::connect_unspec(fd);
    // `shutdown` takes effect here, although it returns `ENOTCONN`.
    let _ = net::shutdown(fd, Shutdown::Both);
    mark::clear(fd);
}

fn leave_repair(fd: BorrowedFd<'_>, stream: &Stream, mode: Repair) -> Result<()> {
    let left = kernel::repair(fd, mode);
    for flag in [BoolOption::ReuseAddress, BoolOption::KeepAlive] {
        flag.set(fd, stream.bool_option(flag))?;
    }
    left
}
