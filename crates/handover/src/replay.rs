//! Gives a restored socket the segments that it missed.

use std::os::fd::BorrowedFd;

use shunt_sys::{Clock, Errno, Result};
use shunt_tcp::{Seq, SeqRange};
use smoltcp::wire::TcpControl;

use crate::eligibility::Memory;
use crate::inject::Segment;
use crate::kernel::{self, Info};
use crate::record::Phase;
use crate::{Handover, Stream};

/// The payload of a replayed segment. With its headers and the kernel's overhead, it just fills a
/// 16 KB allocation.
const HELD_SEGMENT_LEN: usize = 15 * 1024;
/// How old the probe segment's acknowledgement number is. This is larger than any window.
const PROBE_ACK_LAG: u32 = 1 << 30;
/// After a probe segment is lost, hand-backs do not wait for their probes for this long.
const PROBE_BACK_OFF_MICROS: u64 = 1_000_000;

/// The result of the latest probe.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReplayProbe {
    arrived: bool,
    no_wait_until: u64,
}

/// Every method here needs a stream that [`restore`](Self::restore) has succeeded on (`EINVAL`
/// otherwise), and returns once the kernel has processed the segment. A failure, such as a
/// loopback interface that is down, costs only the peer's retransmission.
impl Handover {
    /// Replays an IP packet from the peer. Offloads can leave the checksum unfinished, so it is
    /// recomputed: pass only a packet that is known to be intact.
    pub fn replay(&self, fd: BorrowedFd<'_>, stream: &Stream, packet: &[u8]) -> Result<()> {
        check_restored(stream)?;
        if self.injector.forward(stream.saved(), packet)? {
            await_end(fd);
        }
        Ok(())
    }

    /// Replays bytes that the receive ring holds out of order.
    pub fn replay_held(&self, stream: &Stream, held: SeqRange) -> Result<()> {
        check_restored(stream)?;
        let mut seq = held.start;
        let slices = stream.receive_ring().slices(held.start, held.len() as usize);
        for payload in slices.into_iter().flat_map(|slice| slice.chunks(HELD_SEGMENT_LEN)) {
            self.inject(stream, Segment { seq, payload, ..from_peer(stream) })?;
            seq += payload.len() as u32;
        }
        Ok(())
    }

    /// Replays a bare FIN whose sequence number is `seq`.
    pub fn replay_fin(&self, fd: BorrowedFd<'_>, stream: &Stream, seq: Seq) -> Result<()> {
        check_restored(stream)?;
        self.inject(stream, Segment { control: TcpControl::Fin, seq, ..from_peer(stream) })?;
        if seq == stream.progress().received {
            await_end(fd);
        }
        Ok(())
    }

    /// Replays an RST whose sequence number is `seq`. The kernel judges it as it would any other.
    pub fn replay_reset(&self, fd: BorrowedFd<'_>, stream: &Stream, seq: Seq) -> Result<()> {
        check_restored(stream)?;
        self.inject(stream, Segment::reset(seq))?;
        await_end(fd);
        Ok(())
    }

    pub(crate) fn inject(&self, stream: &Stream, segment: Segment<'_>) -> Result<()> {
        self.injector.send_as_peer(stream.saved(), segment)
    }
}

impl Handover {
    /// Whether the firewall let replayed segments pass at the latest hand-back.
    pub fn replay_has_worked(&self) -> bool {
        self.replay_probe.arrived
    }

    /// Tests whether synthetic segments reach the socket, by sending one and watching the socket's
    /// drop counter. The socket must still have its drop-all filter.
    ///
    /// A firewall that rejects the probe sends the real peer a reset, whose sequence number is the
    /// probe's acknowledgement number. That number is made so old that the peer ignores the reset.
    pub(crate) fn probe_replay(&mut self, fd: BorrowedFd<'_>, stream: &Stream) -> bool {
        let drops = || Memory::of(fd).map(|memory| memory.drops);
        let Ok(before) = drops() else { return false };
        let ack = Some(stream.progress().acknowledged - PROBE_ACK_LAG);
        let (saved, now) = (stream.saved(), Clock::exact());
        let sent = self.injector.send_as_peer(saved, Segment { ack, ..from_peer(stream) });
        let has_arrived = || drops().is_ok_and(|after| after != before);
        let waits = sent.is_ok() && now >= self.replay_probe.no_wait_until;
        self.replay_probe.arrived =
            if waits { kernel::wait_briefly_for(has_arrived) } else { has_arrived() };
        if waits && !self.replay_probe.arrived {
            self.replay_probe.no_wait_until = now + PROBE_BACK_OFF_MICROS;
        }
        self.replay_probe.arrived
    }
}

impl Stream {
    /// Records that the peer's FIN has come, straight after the last byte received.
    pub fn note_fin(&mut self) {
        self.saved_mut().last_state = kernel::CLOSE_WAIT;
    }

    /// Records that the peer has reset the connection.
    pub fn note_reset(&mut self) {
        self.saved_mut().last_state = kernel::CLOSE;
    }
}

/// Builds a segment that repeats the peer's latest ACK, as the stream recorded it.
pub(crate) fn from_peer(stream: &Stream) -> Segment<'static> {
    let progress = stream.progress();
    let scaled = progress.peer_window.checked_shr(stream.saved().send_scale.into()).unwrap_or(0);
    Segment {
        control: TcpControl::None,
        seq: progress.received,
        ack: Some(progress.acknowledged),
        scaled_window: scaled.try_into().unwrap_or(u16::MAX),
        timestamps: None,
        payload: &[],
    }
}

/// Refuses to replay to a socket that is still being rebuilt. It may be closed, and the kernel
/// would then send the peer a reset.
fn check_restored(stream: &Stream) -> Result<()> {
    if matches!(stream.phase(), Phase::Restored | Phase::Idle) { Ok(()) } else { Err(Errno::INVAL) }
}

fn await_end(fd: BorrowedFd<'_>) {
    kernel::wait_briefly_for(|| Info::of(fd).is_ok_and(|info| info.state != kernel::ESTABLISHED));
}
