//! A wire in memory, for tests.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use shunt_sys::{HiddenFd, Lock, Result};

use super::{Arrival, Departure, Port};

/// The frames on their way to one end.
#[derive(Debug)]
struct Inbox {
    /// The frames, and whether the end is armed.
    state: Lock<(VecDeque<Vec<u8>>, bool)>,
    signal: HiddenFd,
}

/// One end of a wire in memory. Give the other end to a second card, or keep it as the test's own.
///
/// Like a real wire it does not wait: a frame that finds no receive WQE is lost.
#[derive(Debug)]
pub struct MemoryPort {
    mtu: usize,
    near: Arc<Inbox>,
    far: Arc<Inbox>,
    current: Option<Vec<u8>>,
}

impl MemoryPort {
    /// Both ends of a wire that carries IP packets of up to `mtu` bytes.
    pub fn pair(mtu: usize) -> Result<(Self, Self)> {
        let inbox = || -> Result<_> {
            let signal =
                HiddenFd::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
            Ok(Arc::new(Inbox { state: Lock::default(), signal }))
        };
        let (one, other) = (inbox()?, inbox()?);
        let end = |near, far| Self { mtu, near, far, current: None };
        Ok((end(one.clone(), other.clone()), end(other, one)))
    }

    /// Sends a frame to the other end.
    pub fn send(&self, frame: &[u8]) {
        let (frames, armed) = &mut *self.far.state.lock();
        frames.push_back(frame.to_vec());
        if std::mem::take(armed) {
            let _ = rustix::io::write(&self.far.signal, &1_u64.to_ne_bytes());
        }
    }

    /// The oldest frame that the other end has sent.
    pub fn recv(&self) -> Option<Vec<u8>> {
        self.near.state.lock().0.pop_front()
    }
}

impl Port for MemoryPort {
    fn mtu(&self) -> usize {
        self.mtu
    }

    fn transmit(&mut self, frame: &Departure<'_>) -> bool {
        self.send(frame.bytes);
        true
    }

    fn peek(&mut self) -> Option<Arrival<'_>> {
        self.current = self.current.take().or_else(|| self.recv());
        let bytes = self.current.as_deref()?;
        Some(Arrival { bytes, trusted: false, can_wait: false, system_time: 0, digest: None })
    }

    fn consume(&mut self) -> bool {
        self.current = None;
        true
    }

    fn arm(&mut self) -> bool {
        let (frames, armed) = &mut *self.near.state.lock();
        let _ = rustix::io::read(&self.near.signal, &mut [0; 8]);
        *armed = true;
        frames.is_empty() && self.current.is_none()
    }

    fn wake_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.near.signal.as_fd()]
    }
}
