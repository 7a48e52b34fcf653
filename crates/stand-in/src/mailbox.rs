//! Where the program's threads hand commands to a context's thread, and wait for the answer.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64};

use rustix::fs::{FileType, Mode};
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::thread::{CapabilitySet, futex};
use shunt_sys::{Errno, Lock, Result, Transient, raw};

use crate::control::Environment;
use crate::request::Request;
use crate::{pages, verbs, worker};

const MOST_CONTEXTS: usize = 256;

const HELD_COMMAND_PAUSE: rustix::thread::Timespec =
    rustix::thread::Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// A fixed array, so that a look-up needs no lock that a `fork` could leave held.
static MAILBOXES: [Mailbox; MOST_CONTEXTS] = [const { Mailbox::vacant() }; MOST_CONTEXTS];

/// A command, with the facts that only the calling thread can find out.
pub(crate) struct Job {
    pub(crate) request: Request,
    pub(crate) may_use_raw_packets: bool,
    /// The program's number for the event descriptor that the command creates.
    pub(crate) new_fd: RawFd,
    /// The inode of the completion channel that the command names.
    pub(crate) channel: Option<u64>,
}

pub(crate) struct Mailbox {
    /// The process that owns it, or 0 while vacant.
    process: AtomicI32,
    /// The inode of the socket that the program holds.
    inode: AtomicU64,
    device: AtomicU32,
    /// `CLOCK_REALTIME` when the card's clock read zero; 0 if it has none.
    pub(crate) epoch: AtomicU64,
    /// Whether a read of the clock waits for the context's thread.
    pub(crate) clock_flushes: AtomicBool,
    /// The path of the card's pages.
    pub(crate) pages: Lock<String>,
    request_lock: Lock<()>,
    job: AtomicPtr<Job>,
    /// Set to make the context's thread run the card and update its status, without a command.
    flush_requested: AtomicU32,
    /// 0 while the caller waits; then one more than the error number.
    answer: AtomicU32,
    /// Messages for the calling thread to print, because the context's thread has no standard
    /// error.
    complaints: Lock<String>,
}

impl Mailbox {
    const fn vacant() -> Self {
        Self {
            process: AtomicI32::new(0),
            inode: AtomicU64::new(0),
            device: AtomicU32::new(0),
            epoch: AtomicU64::new(0),
            clock_flushes: AtomicBool::new(true),
            pages: Lock::new(String::new()),
            request_lock: Lock::new(()),
            job: AtomicPtr::new(ptr::null_mut()),
            flush_requested: AtomicU32::new(0),
            answer: AtomicU32::new(0),
            complaints: Lock::new(String::new()),
        }
    }

    /// Starts a context on `uverbsN`, and returns the program's descriptor for it.
    pub(crate) fn open(device: u32) -> Result<OwnedFd> {
        let environment = Environment::read().ok_or(Errno::NOENT)?;
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (near, far) = rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        let (far, inode) = (Transient::from(far), rustix::fs::fstat(&near)?.st_ino);
        let claim =
            |mailbox: &&Self| mailbox.process.compare_exchange(0, pid(), AcqRel, Relaxed).is_ok();
        let mailbox = MAILBOXES.iter().find(claim).ok_or(Errno::MFILE)?;
        let guard = mailbox.request_lock.lock();
        mailbox.device.store(device, Relaxed);
        mailbox.inode.store(inode, Release);
        mailbox.answer.store(0, Relaxed);
        let started =
            worker::start(mailbox, environment, far.as_raw_fd()).and_then(|()| mailbox.wait());
        drop(guard);
        started.inspect_err(|_| mailbox.vacate()).map(|()| near)
    }

    /// This process's contexts. A forked child has none of its parent's.
    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        MAILBOXES.iter().filter(|mailbox| mailbox.inode.load(Acquire) != 0 && mailbox.is_ours())
    }

    pub(crate) fn of(fd: RawFd) -> Option<&'static Self> {
        let status = rustix::fs::fstat(raw::program_fd(fd)).ok()?;
        Self::of_file(status.st_mode, status.st_ino)
    }

    pub(crate) fn of_file(mode: u32, inode: u64) -> Option<&'static Self> {
        let is_socket = FileType::from_raw_mode(mode) == FileType::Socket;
        MAILBOXES
            .iter()
            .take_while(|_| is_socket)
            .find(|mailbox| mailbox.inode.load(Acquire) == inode)
    }

    pub(crate) fn device(&self) -> u32 {
        self.device.load(Relaxed)
    }

    pub(crate) fn epoch(&self) -> Option<u64> {
        Some(self.epoch.load(Relaxed)).filter(|&epoch| epoch != 0)
    }

    /// Maps one of the card's pages, as `mmap` of the device would.
    pub(crate) fn map(&self, offset: u64, len: usize) -> Result<usize> {
        if !self.is_ours() {
            return Err(Errno::ACCESS);
        }
        pages::map_again(&self.pages.lock(), offset, len)
    }

    /// Has the context's thread run a command.
    pub(crate) fn submit(&self, fd: RawFd, request: Request) -> Result<()> {
        if !self.is_ours() {
            complain("a forked child used its parent's verbs context");
            return Err(Errno::ACCESS);
        }
        let pipe = verbs::creates_event_fd(&request).then(event_pipe).transpose()?;
        let (reader, writer) =
            pipe.map(|(reader, writer)| (reader, Transient::from(writer))).unzip();
        let inode = |channel| rustix::fs::fstat(raw::program_fd(channel)).map(|file| file.st_ino);
        let capabilities = rustix::thread::capabilities(None)?.effective;
        let mut job = Job {
            may_use_raw_packets: capabilities.contains(CapabilitySet::NET_RAW),
            new_fd: reader.as_ref().map_or(-1, AsRawFd::as_raw_fd),
            channel: verbs::named_channel(&request).map(inode).transpose()?,
            request,
        };
        let mut run = || {
            let _guard = self.request_lock.lock();
            self.answer.store(0, Relaxed);
            self.job.store(&raw mut job, Release);
            send_byte(raw::program_fd(fd).as_fd(), writer.as_ref().map(AsFd::as_fd).as_slice())?;
            self.wait()
        };
        // A held command keeps only its own thread waiting, as a slow one does on a card.
        loop {
            match run() {
                Err(Errno::INPROGRESS) => _ = rustix::thread::nanosleep(&HELD_COMMAND_PAUSE),
                result => break result?,
            }
        }
        // The program owns it now.
        let _ = reader.map(IntoRawFd::into_raw_fd);
        Ok(())
    }

    /// Waits until the card has seen every doorbell so far, as a real one would have by now.
    pub(crate) fn flush(&self) {
        // An exit from a signal handler may have interrupted a command.
        if let Some(_guard) = self.request_lock.try_lock().filter(|_| self.inode.load(Acquire) != 0)
        {
            self.answer.store(0, Relaxed);
            self.flush_requested.store(1, Release);
            let _ = self.wait();
        }
    }

    /// Runs the command that a byte on the socket has announced.
    pub(crate) fn serve(&self, run: impl FnOnce(&mut Job) -> Result<()>) {
        // SAFETY: the submitter leaves its job alone until it is answered.
        if let Some(job) = unsafe { self.job.swap(ptr::null_mut(), Acquire).as_mut() } {
            self.answer(run(job));
        }
    }

    pub(crate) fn is_asked_to_flush(&self) -> bool {
        self.flush_requested.swap(0, Acquire) != 0
    }

    pub(crate) fn answer(&self, result: Result<()>) {
        self.answer.store(1 + result.err().map_or(0, Errno::raw_os_error) as u32, Release);
        let _ = futex::wake(&self.answer, futex::Flags::PRIVATE, 1);
    }

    pub(crate) fn add_complaints(&self, complaints: impl IntoIterator<Item = String>) {
        self.complaints.lock().extend(complaints.into_iter().map(|line| line + "\n"));
    }

    pub(crate) fn vacate(&self) {
        self.inode.store(0, Release);
        // Another thread may have just asked for a flush, and be waiting for the answer.
        while self.request_lock.try_lock().is_none() {
            self.answer(Err(Errno::IO));
            rustix::thread::sched_yield();
        }
        self.flush_requested.store(0, Relaxed);
        self.process.store(0, Release);
    }

    fn is_ours(&self) -> bool {
        self.process.load(Acquire) == pid()
    }

    fn wait(&self) -> Result<()> {
        let answer = loop {
            match self.answer.load(Acquire) {
                0 => _ = futex::wait(&self.answer, futex::Flags::PRIVATE, 0, None),
                answer => break answer as i32 - 1,
            }
        };
        std::mem::take(&mut *self.complaints.lock()).lines().for_each(complain);
        if answer == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(answer)) }
    }
}

/// Sends one byte, with these descriptors.
pub(crate) fn send_byte(socket: BorrowedFd<'_>, fds: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(Errno::TOOMANYREFS);
    }
    let byte = [IoSlice::new(&[0])];
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(socket, &byte, &mut control, SendFlags::NOSIGNAL).map(drop)
    })
}

fn event_pipe() -> Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    // Retracting events reopens the pipe through `/proc`, perhaps after the program has changed its
    // user.
    rustix::fs::fchmod(&writer, Mode::from_raw_mode(0o666))?;
    Ok((reader, writer))
}

fn complain(line: &str) {
    let _ = rustix::io::write(raw::program_fd(2), format!("stand-in: {line}\n").as_bytes());
}

fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}
