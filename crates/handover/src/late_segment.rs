//! Segments that were already inside the kernel when a socket froze.
//!
//! The kernel acknowledges such a segment, so the peer never sends it again.

use std::os::fd::BorrowedFd;

use rustix::net::{self, RecvFlags};
use shunt_sys::{Errno, Result};
use shunt_tcp::Seq;

use crate::Stream;
use crate::kernel::{self, Info, Queue};
use crate::record::Phase;

/// What reached a frozen socket after its state was copied to the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LateSegment {
    /// How many bytes were added to the receive ring and published. The caller must tell the
    /// engine.
    pub len: usize,
    /// A FIN or an RST arrived. The caller must hand the connection back, which replays it.
    pub ended: bool,
}

/// Copies bytes that reached a frozen socket into its stream. Call it shortly after freezing;
/// hand-back checks once more by itself. If there are none, it costs one system call.
pub fn collect_late_segment(fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<LateSegment> {
    if stream.phase() != Phase::Frozen {
        return Ok(LateSegment::default());
    }
    let info = Info::of(fd)?;
    match (info.state, stream.saved().last_state) {
        (kernel::ESTABLISHED, _) | (_, kernel::CLOSE | kernel::DESTROYED) => {}
        (kernel::CLOSE, _) if !was_reset(fd)? => stream.saved_mut().last_state = kernel::DESTROYED,
        (state, _) => stream.saved_mut().last_state = state,
    }
    let len = if kernel_is_ahead(&info, stream) { collect_bytes(fd, stream)? } else { 0 };
    Ok(LateSegment { len, ended: info.state != kernel::ESTABLISHED })
}

/// Whether the peer closed this socket. Otherwise it was closed on this host, as by `ss -K`.
fn was_reset(fd: BorrowedFd<'_>) -> Result<bool> {
    Ok(matches!(net::sockopt::socket_error(fd)?, Err(Errno::CONNRESET | Errno::PIPE)))
}

fn collect_bytes(fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<usize> {
    // Peeking always starts at the front, where the bytes from before the freeze still are.
    let mut bytes = vec![0; kernel::unread(fd)?];
    if bytes.is_empty() {
        return Ok(0);
    }
    kernel::select(fd, Queue::Receive)?;
    let peeked = net::recv(fd, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    kernel::select(fd, Queue::None)?;
    let progress = stream.progress();
    let known = (progress.received - Seq(stream.saved().kernel_read)) as usize;
    let late = bytes.get(known..peeked?.0).unwrap_or_default();
    stream.reserve_receive(progress.unread() + late.len())?;
    stream.receive_ring_mut().write(progress.received, late);
    stream.publish_received(progress.received + late.len() as u32);
    Ok(late.len())
}

fn kernel_is_ahead(info: &Info, stream: &Stream) -> bool {
    let by_engine = stream.progress().received - Seq(stream.saved().kernel_received);
    info.bytes_received.wrapping_sub(stream.saved().bytes_received) > u64::from(by_engine)
}
