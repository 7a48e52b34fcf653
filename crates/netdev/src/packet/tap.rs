//! A ring that only listens, for a device that cannot share a flow with the kernel by itself.

use std::os::fd::{AsFd, BorrowedFd};

use super::filter::{self, ACCEPT, REJECT};
use super::ring::ReceiveRing;
use super::socket::PacketSocket;
use crate::bpf::asm::Assembler;
use crate::bpf::asm::Condition::NotEqual;
use crate::bpf::asm::Register::{R0, R1};
use crate::classifier::CONTEXT;
use crate::rules::{Rules, SHARED};
use crate::{Config, OpenError};

/// Gets a copy of each frame of a shared flow, on its way to the kernel.
#[derive(Debug)]
pub(crate) struct Tap {
    pub(crate) ring: ReceiveRing,
    ifindex: u32,
    listens: bool,
}

impl Tap {
    /// Does all that makes the kernel sleep. The interface's traffic does not meet the tap yet.
    pub(crate) fn new(config: &Config, rules: &Rules) -> Result<Self, OpenError> {
        let filter = filter::load(sharing_filter(rules))?;
        let ring = ReceiveRing::new(PacketSocket::new()?, config, 0, &filter)?;
        Ok(Self { ring, ifindex: config.ifindex, listens: false })
    }

    /// Starts receiving, for good: stopping would sleep.
    pub(crate) fn listen(&mut self) -> Result<(), OpenError> {
        if !self.listens {
            self.ring.socket.bind(self.ifindex, libc::ETH_P_ALL)?;
            self.listens = true;
        }
        Ok(())
    }

    /// Takes back the lent frame, and tells whether another waits.
    #[inline]
    pub(crate) fn has_frame(&mut self) -> bool {
        self.listens && self.ring.has_frame()
    }

    /// Clears the error that a link going down leaves, and tells whether there was one.
    pub(crate) fn take_error(&self) -> bool {
        self.listens && self.ring.socket.take_error()
    }
}

impl AsFd for Tap {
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
