//! The ways out of repair mode. Each can be done twice, as the watcher may have to.

use std::os::fd::BorrowedFd;

use rustix::net::{self, Shutdown};
use shunt_sys::Errno;

use crate::inject::Segment;
use crate::kernel::{self, Repair};
use crate::record::Phase;
use crate::{Failure, Handover, Result, Stream, Switch, replay};

/// Further than the largest window reaches, and not so far as to look old.
const BEYOND_ANY_WINDOW: u32 = 3 << 29;

impl Handover {
    /// The last step of hand-back, once the flow is unsteered and what the device still held is
    /// replayed: gives the socket back to the program, and sends what is unsent.
    pub fn resume(&self, fd: BorrowedFd<'_>, stream: &Stream) -> Result<(), Failure> {
        if stream.phase() != Phase::Restored {
            return Err(Failure::at("check the stream")(Errno::INVAL));
        }
        let received = stream.progress().received;
        let replayed = match stream.saved().last_state {
            kernel::CLOSE_WAIT => self.replay_fin(fd, stream, received),
            kernel::CLOSE => self.replay_reset(fd, stream, received),
            // The engine may owe the peer an ACK or a window update, and the peer discards the one
            // in a window probe. The kernel answers a byte beyond its window with a proper ACK.
            _ => {
                let seq = received + BEYOND_ANY_WINDOW;
                self.inject(stream, Segment { seq, payload: &[0], ..replay::from_peer(stream) })
            }
        };
        if let Err(error) = replayed {
            tracing::debug!(%error, "cannot replay a segment to the kernel");
        }
        leave_repair(fd, stream, Repair::Off).map_err(Failure::at("leave repair mode"))?;
        // Uncorking sends now what would otherwise wait for an ACK.
        if !stream.switch(Switch::Cork) {
            Switch::Cork.set(fd, false).map_err(Failure::at("send the unsent bytes"))?;
        }
        stream.enter(Phase::Idle);
        Ok(())
    }

    /// The last resort when hand-back fails: resets the peer, and leaves the program a closed
    /// socket with `ECONNRESET`, or `ECONNABORTED` if rebuilding had closed it already.
    pub fn reset(&self, fd: BorrowedFd<'_>, stream: &Stream) {
        let (saved, progress) = (stream.saved(), stream.progress());
        // The socket's own numbers are stale. The peer expects something between these two, and
        // challenges a near miss, which the kernel answers with an exact reset.
        for seq in [progress.sent, progress.acknowledged] {
            let _ = self.injector.send(saved.local, saved.remote, Segment::reset(seq));
        }
        let _ = thaw(fd, stream);
        abort(fd);
        self.solicit_reset(stream);
    }

    /// Follows a reset that may have missed, because the peer never got some of what counts as
    /// sent. Its challenge to a near miss is rate-limited, but it always acknowledges an old byte,
    /// and the kernel answers that with an exact reset.
    pub(crate) fn solicit_reset(&self, stream: &Stream) {
        let (saved, progress) = (stream.saved(), stream.progress());
        let old_byte = Segment {
            seq: progress.acknowledged - 1,
            ack: Some(progress.received),
            payload: &[0],
            ..replay::from_peer(stream)
        };
        let _ = self.injector.send(saved.local, saved.remote, old_byte);
    }
}

/// Undoes a freeze that the engine never built on.
pub(crate) fn thaw(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    let thawed = kernel::detach_drop_filter(fd).and(leave_repair(fd, stream, Repair::OffSilently));
    stream.enter(Phase::Idle);
    thawed
}

/// Closes the connection in a socket, so that reads find an error and then the end.
pub(crate) fn abort(fd: BorrowedFd<'_>) {
    let _ = net::connect_unspec(fd);
    // It takes effect although it reports that the socket is not connected.
    let _ = net::shutdown(fd, Shutdown::Both);
}

fn leave_repair(fd: BorrowedFd<'_>, stream: &Stream, mode: Repair) -> Result<()> {
    let left = kernel::repair(fd, mode);
    for switch in [Switch::ReuseAddress, Switch::KeepAlive] {
        switch.set(fd, stream.switch(switch))?;
    }
    left
}
