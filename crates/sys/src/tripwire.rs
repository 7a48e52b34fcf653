//! Learning that a descriptor is readable by reading memory, with no system call.

use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use crate::{Lock, Result, raw};

const IOCB_CMD_POLL: u16 = 5;

/// The start of the completion ring that `io_setup` maps (`struct aio_ring` in Linux's fs/aio.c).
#[derive(Debug)]
#[repr(C)]
struct CompletionRing {
    _id_and_size: [u32; 2],
    head: AtomicU32,
    tail: AtomicU32,
}

/// `struct iocb` in linux/aio_abi.h.
#[derive(Debug, Default)]
#[repr(C)]
struct Request {
    _data_key_and_flags: [u64; 2],
    opcode: u16,
    _priority: i16,
    fd: u32,
    events: u64,
    _rest: [u64; 4],
}

const _: () = assert!(size_of::<Request>() == 64);

/// Stands in for the ring while no poll is pending, so that [`Tripwire::tripped`] has no branch.
static UNARMED: CompletionRing =
    CompletionRing { _id_and_size: [0; 2], head: AtomicU32::new(0), tail: AtomicU32::new(1) };

/// One asynchronous poll (`IOCB_CMD_POLL`), whose completion the kernel writes to mapped memory
/// from within the wake-up itself.
///
/// Unarmed, or on a kernel that refuses, it reads as tripped: the caller then asks the kernel.
/// [`tripped`](Self::tripped) takes no lock. The other methods take one, so a caller must not fork
/// while another thread is in them.
#[derive(Debug)]
pub struct Tripwire {
    watched: AtomicPtr<CompletionRing>,
    context: Lock<Option<Context>>,
}

/// The kernel's context. It is never destroyed, because that takes tens of milliseconds.
#[derive(Debug)]
struct Context {
    ring: &'static CompletionRing,
    /// Boxed, because the kernel identifies a pending poll by its request's address.
    request: Box<Request>,
}

impl Context {
    fn new() -> Result<Self> {
        let mut ring = ptr::null::<CompletionRing>();
        // SAFETY: the kernel writes the address of a new ring, which is never unmapped.
        let ring = unsafe {
            raw::syscall(libc::SYS_io_setup, [2, &raw mut ring as usize])?;
            &*ring
        };
        Ok(Self { ring, request: Box::default() })
    }

    fn id(&self) -> usize {
        ptr::from_ref(self.ring).addr()
    }
}

impl Default for Tripwire {
    fn default() -> Self {
        Self::new()
    }
}

impl Tripwire {
    /// An unarmed tripwire, which holds nothing yet.
    pub const fn new() -> Self {
        Self {
            watched: AtomicPtr::new(ptr::from_ref(&UNARMED).cast_mut()),
            context: Lock::new(None),
        }
    }

    /// Whether the descriptor may have been readable since [`arm`](Self::arm).
    #[inline]
    pub fn tripped(&self) -> bool {
        // SAFETY: it points at `UNARMED` or at a ring that is never unmapped.
        let ring = unsafe { &*self.watched.load(Acquire) };
        ring.head.load(Relaxed) != ring.tail.load(Acquire)
    }

    /// Watches `fd`, unless a poll is still pending. It trips immediately if it is readable already.
    pub fn arm(&self, fd: impl AsFd) -> Result<()> {
        let mut context = self.context.lock();
        if !self.tripped() {
            return Ok(());
        }
        self.watch(&UNARMED);
        let context = match &mut *context {
            Some(context) => context,
            none => none.insert(Context::new()?),
        };
        context.ring.head.store(context.ring.tail.load(Acquire), Release);
        *context.request = Request {
            opcode: IOCB_CMD_POLL,
            fd: fd.as_fd().as_raw_fd() as u32,
            events: libc::POLLIN as u64,
            ..Request::default()
        };
        let requests = [&raw mut *context.request];
        // SAFETY: the kernel reads the request and writes its key, both before the call returns.
        unsafe {
            raw::syscall(libc::SYS_io_submit, [context.id(), 1, requests.as_ptr() as usize])
        }?;
        self.watch(context.ring);
        Ok(())
    }

    /// Ends a pending poll, which would keep the descriptor's file open.
    ///
    /// Its completion arrives a moment later, and at worst causes one needless trip after the next `arm`.
    pub fn disarm(&self) {
        let context = self.context.lock();
        if let Some(context) = context.as_ref().filter(|_| !self.tripped()) {
            let arguments = [context.id(), &raw const *context.request as usize, 0];
            // SAFETY: the kernel only reads the request, and writes no result.
            let _ = unsafe { raw::syscall(libc::SYS_io_cancel, arguments) };
        }
        self.watch(&UNARMED);
    }

    /// Forgets the parent's context, in a forked child.
    pub fn forget(&self) {
        let mut context = self.context.lock();
        self.watch(&UNARMED);
        *context = None;
    }

    fn watch(&self, ring: &'static CompletionRing) {
        self.watched.store(ptr::from_ref(ring).cast_mut(), Release);
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::{EventfdFlags, epoll, eventfd};

    use super::*;

    #[test]
    fn it_trips_before_the_waking_call_returns_every_time() {
        let counter = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        epoll::add(&set, &counter, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
        let tripwire = Tripwire::new();
        assert!(tripwire.tripped());

        for _ in 0..1000 {
            tripwire.arm(set.as_fd()).unwrap();
            assert!(!tripwire.tripped());
            rustix::io::write(&counter, &1_u64.to_ne_bytes()).unwrap();
            assert!(tripwire.tripped());
            rustix::io::read(&counter, &mut [0; 8]).unwrap();
        }
    }

    #[test]
    fn threads_that_arm_it_together_leave_one_poll_pending() {
        let counter = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
        let (tripwire, start) = (Tripwire::new(), std::sync::Barrier::new(4));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    start.wait();
                    tripwire.arm(&counter).unwrap();
                });
            }
        });
        assert!(!tripwire.tripped());

        rustix::io::write(&counter, &1_u64.to_ne_bytes()).unwrap();

        assert!(tripwire.tripped());
        assert_eq!(tripwire.context.lock().as_ref().unwrap().ring.tail.load(Acquire), 1);
    }
}
