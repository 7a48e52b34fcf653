//! Learning that a descriptor is readable by reading memory, with no system call.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use crate::{Result, raw};

const IOCB_CMD_POLL: u16 = 5;

/// The start of the completion ring that `io_setup` maps (`struct aio_ring` in Linux's fs/aio.c).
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
/// Any thread may call `tripped`; the caller serialises the other methods. The kernel's context
/// lives as long as the process, because destroying one takes tens of milliseconds.
#[derive(Debug)]
pub struct Tripwire {
    watched: AtomicPtr<CompletionRing>,
    context: AtomicPtr<CompletionRing>,
    request: AtomicPtr<Request>,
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
            context: AtomicPtr::new(ptr::null_mut()),
            request: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// Whether the descriptor may have been readable since [`arm`](Self::arm).
    #[inline]
    pub fn tripped(&self) -> bool {
        // SAFETY: it points at `UNARMED` or at a ring that is never unmapped.
        let ring = unsafe { &*self.watched.load(Acquire) };
        ring.head.load(Relaxed) != ring.tail.load(Acquire)
    }

    /// Watches `fd`, unless a poll is still pending. Trips at once if it is readable already.
    pub fn arm(&self, fd: BorrowedFd<'_>) -> Result<()> {
        if !self.tripped() {
            return Ok(());
        }
        self.read_as_tripped();
        let context = self.context()?;
        // SAFETY: the ring is never unmapped.
        let ring = unsafe { &*context };
        ring.head.store(ring.tail.load(Acquire), Release);
        let mut request = self.request.load(Relaxed);
        let poll = Request {
            opcode: IOCB_CMD_POLL,
            fd: fd.as_raw_fd() as u32,
            events: libc::POLLIN as u64,
            ..Request::default()
        };
        // SAFETY: `context` allocated the request, which is never freed; no poll is pending on it.
        unsafe {
            request.write(poll);
            raw::syscall(libc::SYS_io_submit, [context as usize, 1, &raw mut request as usize])?;
        }
        self.watched.store(context, Release);
        Ok(())
    }

    /// Ends a pending poll, which would keep the descriptor's file open.
    ///
    /// Its completion arrives a moment later, and at worst trips the next `arm` for nothing.
    pub fn disarm(&self) {
        if !self.tripped() {
            let (context, request) = (self.context.load(Relaxed), self.request.load(Relaxed));
            // SAFETY: the kernel only reads the request, which is never freed, and writes no result.
            let _ = unsafe {
                raw::syscall(libc::SYS_io_cancel, [context as usize, request as usize, 0])
            };
        }
        self.read_as_tripped();
    }

    /// Forgets the parent's context, in a forked child.
    pub fn forget(&self) {
        self.read_as_tripped();
        self.context.store(ptr::null_mut(), Relaxed);
    }

    fn read_as_tripped(&self) {
        self.watched.store(ptr::from_ref(&UNARMED).cast_mut(), Release);
    }

    fn context(&self) -> Result<*mut CompletionRing> {
        let mut context = self.context.load(Relaxed);
        if context.is_null() {
            // SAFETY: the kernel writes the address of the new ring to `context`.
            unsafe { raw::syscall(libc::SYS_io_setup, [2, &raw mut context as usize]) }?;
            self.context.store(context, Relaxed);
            self.request.store(Box::into_raw(Box::default()), Relaxed);
        }
        Ok(context)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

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
}
