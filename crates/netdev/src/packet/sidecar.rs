//! A packet socket beside an `xdp` device, for what AF_XDP does slowly or cannot do.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use shunt_device::{Counters, Doorbell, Frame, SendError, wake};
use shunt_sys::HiddenFd;

use super::filter;
use super::ring::ReceiveRing;
use super::sender::Sender;
use super::socket::PacketSocket;
use crate::bpf::asm::Assembler;
use crate::bpf::asm::Condition::NotEqual;
use crate::bpf::asm::Register::R0;
use crate::error::Step;
use crate::rules::{Rules, SHARED};
use crate::{Config, OpenError};

/// How much of the interface's traffic a sidecar deals with. It only ever takes on more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Duty {
    /// The socket is not bound, so traffic never reaches its filter.
    None,
    /// Its filter runs, but there is no shared flow for it to accept.
    Watching,
    Receiving,
}

/// Gets a copy of each frame of a shared flow on its way to the kernel, and can send.
#[derive(Debug)]
pub(crate) struct Sidecar {
    pub(crate) ring: ReceiveRing,
    sender: Sender,
    duty: Duty,
    /// As for [`shunt_device::Device::hold_backlog`].
    backlog: usize,
}

impl Sidecar {
    /// Does the slow part of the set-up, so that listening later is quick. `on_frame` emits code
    /// that runs for each frame that the filter sees.
    pub(crate) fn new(
        config: &Config,
        rules: &Rules,
        on_frame: impl Fn(&mut Assembler),
    ) -> Result<Self, OpenError> {
        let choice = |asm: &mut Assembler, reject| {
            on_frame(asm);
            filter::emit_match(asm, rules, None, reject);
            asm.jump_if(R0, NotEqual, SHARED, reject);
        };
        let ring = ReceiveRing::new(PacketSocket::new()?, config, libc::ETH_P_ALL, &choice)?;
        let sender = Sender::new(&ring.socket, config)?;
        Ok(Self { ring, sender, duty: Duty::None, backlog: 0 })
    }

    pub(crate) fn listens(&self) -> bool {
        self.duty == Duty::Receiving
    }

    /// Has its filter run on each frame that reaches the kernel's stack.
    pub(crate) fn watch(&mut self) -> Result<(), OpenError> {
        if self.duty == Duty::None {
            self.ring.listen()?;
            self.duty = Duty::Watching;
        }
        Ok(())
    }

    /// Starts receiving. Here and below, `wake` is the epoll set that its reader sleeps on.
    pub(crate) fn listen(&mut self, wake: &HiddenFd) -> Result<(), OpenError> {
        wake::add(wake, self.as_fd()).step("watch a socket")?;
        self.watch()?;
        self.duty = Duty::Receiving;
        self.hold_backlog(self.backlog, Some(wake));
        Ok(())
    }

    pub(crate) fn hold_backlog(&mut self, bytes: usize, wake: Option<&HiddenFd>) {
        self.backlog = bytes;
        if self.listens() {
            self.ring.hold_backlog(bytes, wake);
        }
    }

    /// Whether a frame waits in its ring.
    #[inline]
    pub(crate) fn has_frame(&mut self) -> bool {
        self.listens() && self.ring.has_frame()
    }

    /// Whether nothing waits, and the next frame will make the socket readable.
    pub(crate) fn is_idle(&mut self) -> bool {
        !self.listens() || self.ring.is_idle()
    }

    #[inline]
    pub(crate) fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        self.sender.send(&self.ring.socket, frame, doorbell)
    }

    #[inline]
    pub(crate) fn flush(&mut self) {
        self.sender.flush(&self.ring.socket);
    }

    pub(crate) fn unsent(&mut self) -> Range<u64> {
        self.sender.unsent(&self.ring.socket)
    }

    /// The housekeeping that takes system calls.
    pub(crate) fn maintain(&mut self, wake: Option<&HiddenFd>) {
        self.ring.maintain(wake);
        self.sender.retry_direct_path(&self.ring.socket);
    }

    /// Whether the kernel has refused a frame since the last call.
    pub(crate) fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.sender.was_refused)
    }

    /// Clears the error that a link going down leaves, and tells whether there was one.
    pub(crate) fn take_error(&self) -> bool {
        self.duty != Duty::None && self.ring.socket.take_error()
    }

    pub(crate) fn counters(&self) -> Counters {
        super::counters(&self.sender, [&self.ring])
    }
}

impl AsFd for Sidecar {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.socket.as_fd()
    }
}
