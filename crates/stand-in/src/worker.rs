//! A context's thread: it answers commands and, in between, runs the card.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use shunt_sys::{Clock, Errno, HiddenFd, Result, raw};

use crate::context::Context;
use crate::control::Environment;
use crate::events::EventPipe;
use crate::mailbox::{Mailbox, send_byte};

/// A doorbell write cannot wake the thread, so it polls: quickly just after work, and more slowly
/// when idle.
const SHORTEST_SLEEP_MICROS: u64 = 10;
const LONGEST_SLEEP_MICROS: u64 = 1000;

/// Starts the thread, which answers through the mailbox once it has its own copy of `socket`.
pub(crate) fn start(
    mailbox: &'static Mailbox,
    environment: Environment,
    socket: RawFd,
) -> Result<()> {
    let run = move || match prepare(mailbox, environment, socket) {
        Ok(worker) => worker.run(),
        Err(errno) => mailbox.answer(Err(errno)),
    };
    // SAFETY: the sets are plain data. The new thread inherits the mask, so no handler runs on it.
    let spawned = unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = thread::Builder::new().name("stand-in".into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        spawned
    };
    spawned.map(drop).map_err(|_| Errno::AGAIN)
}

fn prepare(mailbox: &'static Mailbox, environment: Environment, socket: RawFd) -> Result<Worker> {
    let number = socket as usize;
    // SAFETY: the first call gives this thread a table of its own, in which it owns everything.
    unsafe {
        let unshare = libc::CLOSE_RANGE_UNSHARE as usize;
        raw::syscall(libc::SYS_close_range, [number + 1, u32::MAX as usize, unshare])?;
        raw::syscall(libc::SYS_close_range, [0, number.saturating_sub(1), 0])?;
    }
    ask_to_wake_promptly();
    let context = Context::open(environment, mailbox.device()).map_err(|complaint| {
        mailbox.add_complaints([complaint]);
        Errno::INVAL
    })?;
    let socket = raw::program_fd(socket);
    send_byte(socket.as_fd(), &context.card.keep_alive_fds())?;
    mailbox.pages.lock().clone_from(&context.pages.path);
    let has_counter = context.settings.card.timestamps && context.settings.counter;
    let epoch = if has_counter { context.card.system_time(0) } else { 0 };
    mailbox.epoch.store(epoch, Relaxed);
    mailbox.clock_flushes.store(context.settings.counter_flushes, Relaxed);
    Ok(Worker { mailbox, context, socket: Some(socket) })
}

/// The program may be spinning on this thread's processor, waiting for a completion. A short time
/// slice lets the thread preempt it. Kernels that refuse only make the card slower.
fn ask_to_wake_promptly() {
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1000));
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the attributes.
    let _ =
        unsafe { raw::syscall(libc::SYS_sched_setattr, [0, &raw const attributes as usize, 0]) };
}

struct Worker {
    mailbox: &'static Mailbox,
    context: Context,
    /// `None` once every copy of the program's end is closed.
    socket: Option<raw::ProgramFd>,
}

impl Worker {
    fn run(mut self) {
        self.mailbox.answer(Ok(()));
        let mut last_work = Clock::exact();
        while self.is_held() {
            if self.mailbox.is_asked_to_flush() {
                self.context.flush();
                self.mailbox.add_complaints(self.context.complaints.drain(..));
                self.mailbox.answer(Ok(()));
            }
            let worked = self.context.step();
            let now = Clock::exact();
            if worked {
                last_work = now;
            }
            let sleep = ((now - last_work) / 16).clamp(SHORTEST_SLEEP_MICROS, LONGEST_SLEEP_MICROS);
            if self.sleep(if worked || self.context.settings.spin { 0 } else { sleep }) {
                self.take_command();
                last_work = Clock::exact();
            }
        }
        self.context.flush();
        self.mailbox.vacate();
    }

    /// As in the kernel, a mapped doorbell page or an open completion channel keeps a context
    /// alive after its descriptor.
    fn is_held(&self) -> bool {
        self.socket.is_some()
            || self.context.pages.any_allocated()
            || self.context.channels.iter().any(EventPipe::is_open)
    }

    /// Sleeps for up to `micros`. Returns whether the socket may have a command.
    fn sleep(&mut self, micros: u64) -> bool {
        // A frame that waits for a receive WQE keeps the card's descriptor readable.
        let watch_card = micros != 0 && self.context.card.before_sleep();
        let card = watch_card.then(|| self.context.card.wake_fd());
        let fds = self.socket.iter().map(AsFd::as_fd).chain(card);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let pause = Timespec { tv_sec: 0, tv_nsec: micros as i64 * 1000 };
        // `poll` refuses more entries than RLIMIT_NOFILE, which a sandbox sets to 0.
        let blind = poll(&mut fds, Some(&pause)) == Err(Errno::INVAL);
        if blind {
            let _ = poll(&mut [], Some(&pause));
        }
        self.socket.is_some() && (blind || !fds[0].revents().is_empty())
    }

    fn take_command(&mut self) {
        let Some(socket) = self.socket else { return };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let into = &mut [IoSliceMut::new(&mut byte)];
        match rustix::net::recvmsg(socket.as_fd(), into, &mut control, RecvFlags::DONTWAIT) {
            Ok(message) if message.bytes != 0 => {}
            Err(Errno::AGAIN | Errno::INTR) => return,
            _ => return self.socket = None,
        }
        let pipe = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => HiddenFd::new(fds.next()?).ok(),
            _ => None,
        });
        self.mailbox.serve(|job| {
            let result = self.context.command(job, pipe);
            self.mailbox.add_complaints(self.context.complaints.drain(..));
            result
        });
    }
}
