//! Brings a socket that the watcher has rebuilt up to date with what its program has done since.
//!
//! By now the kernel runs the connection, and its flow is no longer steered. Usually the program
//! has done nothing in the meantime, and there is nothing to add.

use std::os::fd::BorrowedFd;

use rustix::net::{self, RecvFlags};
use rustix::thread::{Timespec, nanosleep};
use shunt_sys::raw;
use shunt_tcp::Seq;

use crate::error::CORRUPT;
use crate::kernel::{self, Info, Queue, Repair};
use crate::ownership::Ownership;
use crate::record::{Phase, Settings};
use crate::refill::{write_all, write_sent};
use crate::{BoolOption, ByteRing, Failure, Handover, Result, Stream, settings};

/// How long to wait for a segment that has already passed the socket's filter to be queued.
const IN_FLIGHT_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

impl Handover {
    /// Replaces [`restore`](Self::restore) for a stream that the watcher [has
    /// taken](Stream::is_taken). It can be repeated after a failure.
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

/// Adds the received bytes that the socket lacks. The engine may have acknowledged them, so the
/// peer will not send them again.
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

/// Adds the bytes that the program wrote after `given`, which is where the watcher's copy ended.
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
            // The kernel ignores an ACK for bytes that it has not sent, so the bytes that the
            // engine sent must count as sent. Writing in repair mode marks the whole queue as sent,
            // and loss recovery then transmits whatever was not.
            let end = start.later(progress.sent);
            write_with_stamps(fd, stream, start, end)?;
            BoolOption::Cork.set(fd, false).map(|()| end)
        })?;
        BoolOption::Cork.set(fd, stream.bool_option(BoolOption::Cork))?;
        write_with_stamps(fd, stream, end, progress.written)
    })
}

/// Whether the connection can still take bytes. A write to a closed one would consume the pending
/// error that the program should see.
fn is_open(fd: BorrowedFd<'_>) -> bool {
    Info::of(fd).is_ok_and(|info| matches!(info.state, kernel::ESTABLISHED | kernel::CLOSE_WAIT))
}

/// Runs `work` in repair mode. That overwrites `SO_REUSEADDR`, which resuming restores.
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

/// Writes a range of the send ring, and asks for the timestamps that it is owed.
fn write_with_stamps(fd: BorrowedFd<'_>, stream: &Stream, start: Seq, end: Seq) -> Result<()> {
    let intact = end - (end - start).min(stream.send_ring().capacity() as u32);
    write(fd, stream.send_ring(), start, intact)?;
    write_sent(fd, stream, intact, end)
}

/// Writes a range of the ring to the socket. The ring may have overwritten part of the range, but
/// only bytes that are already read or acknowledged, so their content does not matter.
fn write(fd: BorrowedFd<'_>, ring: &ByteRing, mut start: Seq, end: Seq) -> Result<()> {
    while start != end {
        let [bytes, _] = ring.slices(start, (end - start) as usize);
        write_all(fd, [bytes, &[]])?;
        start += bytes.len() as u32;
    }
    Ok(())
}
