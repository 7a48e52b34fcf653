//! A packet socket beside an `xdp` device, for what AF_XDP does slowly or cannot do.

use std::os::fd::{AsFd, BorrowedFd};

use shunt_device::{Counters, Frame, SendError};

use super::filter::{self, ACCEPT, REJECT};
use super::ring::ReceiveRing;
use super::sender::Sender;
use super::socket::PacketSocket;
use crate::bpf::asm::Assembler;
use crate::bpf::asm::Condition::NotEqual;
use crate::bpf::asm::Register::{R0, R1};
use crate::classifier::CONTEXT;
use crate::rules::{Rules, SHARED};
use crate::{Config, OpenError};

/// Gets a copy of each frame of a shared flow on its way to the kernel, and can send.
#[derive(Debug)]
pub(crate) struct Sidecar {
    pub(crate) ring: ReceiveRing,
    sender: Sender,
    ifindex: u32,
    listens: bool,
}

impl Sidecar {
    /// Does all that makes the kernel sleep. The interface's traffic does not meet the socket yet.
    pub(crate) fn new(config: &Config, rules: &Rules) -> Result<Self, OpenError> {
        let filter = filter::load(sharing_filter(rules))?;
        let ring = ReceiveRing::new(PacketSocket::new()?, config, 0, &filter)?;
        let sender = Sender::new(&ring.socket, config)?;
        Ok(Self { ring, sender, ifindex: config.ifindex, listens: false })
    }

    pub(crate) fn listens(&self) -> bool {
        self.listens
    }

    /// Starts receiving, for good: stopping would sleep.
    pub(crate) fn listen(&mut self) -> Result<(), OpenError> {
        self.ring.socket.bind(self.ifindex, libc::ETH_P_ALL)?;
        self.listens = true;
        Ok(())
    }

    /// Takes back the lent frame, and tells whether another waits.
    #[inline]
    pub(crate) fn has_frame(&mut self) -> bool {
        self.listens && self.ring.has_frame()
    }

    #[inline]
    pub(crate) fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        self.sender.send(&self.ring.socket, frame)
    }

    #[inline]
    pub(crate) fn flush(&mut self) {
        self.sender.flush(&self.ring.socket);
    }

    pub(crate) fn finish_sends(&mut self) {
        self.sender.finish(&self.ring.socket);
    }

    /// The housekeeping that takes system calls.
    pub(crate) fn maintain(&mut self) {
        self.ring.collect_drops();
        self.sender.retry_direct_path(&self.ring.socket);
    }

    /// Whether the kernel has refused a frame since the last call.
    pub(crate) fn take_refusal(&mut self) -> bool {
        std::mem::take(&mut self.sender.was_refused)
    }

    /// Clears the error that a link going down leaves, and tells whether there was one.
    pub(crate) fn take_error(&self) -> bool {
        self.listens && self.ring.socket.take_error()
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

fn sharing_filter(rules: &Rules) -> Assembler {
    let mut asm = Assembler::default();
    let [reject] = asm.labels();
    asm.set(CONTEXT, R1);
    filter::emit_match(&mut asm, rules, reject);
    asm.jump_if(R0, NotEqual, SHARED, reject);
    asm.exit_with(ACCEPT);
    asm.place(reject);
    asm.exit_with(REJECT);
    asm
}
