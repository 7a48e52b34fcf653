//! Brings a socket that the watcher has rebuilt up to date with what its program has done since.
//!
//! The socket is live, and its flow is no longer steered. Usually the kernel is far ahead of the
//! engine, and the program has done nothing.

use std::os::fd::BorrowedFd;

use rustix::net::{self, RecvFlags, SendFlags};
use rustix::thread::{Timespec, nanosleep};
use shunt_sys::{Errno, raw};
use shunt_tcp::Seq;

use crate::error::CORRUPT;
use crate::kernel::{self, Info, Queue, Repair};
use crate::ownership::Ownership;
use crate::record::{Phase, Settings};
use crate::{BoolOption, ByteRing, Failure, Handover, Result, Stream, settings};

/// Time for a segment that has passed the socket's filter to reach its queue.
const IN_FLIGHT_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

impl Handover {
    /// Stands for [`restore`](Self::restore) once a stream [is taken](Stream::is_taken). After a
    /// failure it can be done again.
    pub(crate) fn catch_up(&self, fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<(), Failure> {
        let Ownership::Taken { written } = Ownership::of(stream.live()) else {
            return Err(Failure::at("check the stream")(CORRUPT));
        };
        stream.saved_mut().settings = Settings::read(fd).map_err(Failure::at("read options"))?;
        add_received(fd, stream).map_err(Failure::at("add the received bytes"))?;
        discard_read(fd, stream).map_err(Failure::at("discard the bytes that were read"))?;
        [BoolOption::NoDelay, BoolOption::Cork]
            .into_iter()
            .try_for_each(|flag| flag.set(fd, stream.bool_option(flag)))
            .and_then(|()| add_written(fd, stream, written))
            .or_else(|error| if is_open(fd) { Err(error) } else { Ok(()) })
            .map_err(Failure::at("add the written bytes"))?;
        stream.enter(Phase::Restored);
        Ok(())
    }
}

/// The engine may have acknowledged bytes that were in its ring, so the peer will not resend them.
fn add_received(fd: BorrowedFd<'_>, stream: &Stream) -> Result<()> {
    let received = stream.progress().received;
    let is_behind = |end: Seq| end != received && end.later(received) == received;
    if received == Seq(stream.saved().kernel_received)
        || !is_open(fd)
        || !is_behind(in_repair(fd, Queue::Receive, || kernel::queue_end(fd))?)
    {
        return Ok(());
    }
    kernel::attach_drop_filter(fd)?;
    let _ = nanosleep(&IN_FLIGHT_WAIT);
    let added = with_lifted_limits(fd, stream, || {
        in_repair(fd, Queue::Receive, || {
            let end = kernel::queue_end(fd)?;
            if !is_behind(end) {
                return Ok(());
            }
            write(fd, stream.receive_ring(), end, received)?;
            // A segment that landed meanwhile would now be in the queue twice.
            if kernel::queue_end(fd)? == received { Ok(()) } else { Err(CORRUPT) }
        })
    });
    kernel::detach_drop_filter(fd).and(added)
}

fn discard_read(fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<()> {
    let read = stream.progress().read;
    let mut scratch = Vec::new();
    loop {
        let start = Seq(stream.saved().kernel_read);
        // Reading an empty queue would take the error of a reset that the program should see.
        let len = if start == read { 0 } else { kernel::unread(fd)?.min((read - start) as usize) };
        if len == 0 {
            return Ok(());
        }
        scratch.resize(len.min(1 << 16), 0);
        match net::recv(fd, &mut scratch[..], RecvFlags::DONTWAIT)?.0 {
            0 => return Ok(()),
            taken => stream.saved_mut().kernel_read = (start + taken as u32).0,
        }
    }
}

/// `given` is the end of what the watcher gave the socket.
fn add_written(fd: BorrowedFd<'_>, stream: &Stream, given: Seq) -> Result<()> {
    let progress = stream.progress();
    let unsent = || raw::ioctl_int(fd, raw::Query::Unsent).map(|len| len as u32);
    let is_behind = |kernel_sent: Seq| kernel_sent.later(progress.sent) != kernel_sent;
    let has_sent_less = is_behind(given - unsent()?);
    if (progress.written == given && !has_sent_less) || !is_open(fd) {
        return Ok(());
    }
    with_lifted_limits(fd, stream, || {
        let end = in_repair(fd, Queue::Send, || {
            let start = kernel::queue_end(fd)?;
            if !has_sent_less {
                return Ok(start);
            }
            // The kernel ignores an ACK for bytes that it has not sent, so it must count the
            // engine's as sent. That marks its whole queue, and loss recovery sends the rest.
            let end = start.later(progress.sent);
            write(fd, stream.send_ring(), start, end)?;
            BoolOption::Cork.set(fd, false).map(|()| end)
        })?;
        BoolOption::Cork.set(fd, stream.bool_option(BoolOption::Cork))?;
        write(fd, stream.send_ring(), end, progress.written)
    })
}

/// Whether it can still take bytes. Writing to one that cannot would take its error.
fn is_open(fd: BorrowedFd<'_>) -> bool {
    Info::of(fd).is_ok_and(|info| matches!(info.state, kernel::ESTABLISHED | kernel::CLOSE_WAIT))
}

/// Resuming puts back `SO_REUSEADDR`, which this overwrites.
fn in_repair<T>(fd: BorrowedFd<'_>, queue: Queue, work: impl FnOnce() -> Result<T>) -> Result<T> {
    kernel::repair(fd, Repair::On)?;
    let result = kernel::select(fd, queue).and_then(|()| work());
    kernel::repair(fd, Repair::OffSilently).and(result)
}

fn with_lifted_limits(
    fd: BorrowedFd<'_>,
    stream: &Stream,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let result = settings::lift_limits(fd).and_then(|()| work());
    settings::restore_limits(fd, stream).and(result)
}

/// Bytes that the ring has since overwritten are ones that the program has read or the peer has
/// acknowledged, so only their number matters.
fn write(fd: BorrowedFd<'_>, ring: &ByteRing, mut start: Seq, end: Seq) -> Result<()> {
    while start != end {
        let [bytes, _] = ring.slices(start, (end - start) as usize);
        match net::send(fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)? {
            0 => return Err(Errno::NOBUFS),
            taken => start += taken as u32,
        }
    }
    Ok(())
}
