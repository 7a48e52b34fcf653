//! Keeping track of the calls that the kernel is making on a socket, with no lock held.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use shunt_stats::Reason;
use shunt_sys::{Errno, Result};

use crate::datagram::Trial;
use crate::socket::Path;
use crate::{Direction, SocketId, Stack};

/// Stands for one call in the kernel. While it is out, no ring takes over its socket's input.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    stack: u8,
    id: SocketId,
    generation: u32,
    trial: Option<Trial>,
    is_traffic: bool,
}

impl Ticket {
    /// The stack to return it to.
    pub fn stack(self) -> u8 {
        self.stack
    }

    /// Says whether the call's bytes count as traffic.
    pub fn counting(self, is_traffic: bool) -> Self {
        Self { is_traffic, ..self }
    }
}

/// What the kernel did under a [`Ticket`].
#[derive(Clone, Copy, Debug)]
pub enum KernelCall {
    /// It moved data.
    Transfer {
        /// Which way.
        direction: Direction,
        /// The bytes, or the error.
        result: Result<usize>,
        /// How many messages those bytes were.
        messages: u32,
    },
    /// It was asked to connect.
    Connected {
        /// What it answered.
        result: Result<usize>,
        /// Where to, if that was an Internet address.
        to: Option<SocketAddr>,
    },
    /// Something else.
    Other,
}

impl Stack {
    /// A call that may block is about to use the socket in the kernel.
    #[inline]
    pub fn enter_kernel(&mut self, id: SocketId) -> Ticket {
        let (mut generation, mut trial) = (0, None);
        if let Some(socket) = self.sockets.get_mut(id) {
            socket.candidacy.in_kernel += 1;
            generation = socket.generation;
            if let Path::Datagram(datagram) = &mut socket.path {
                trial = datagram.take_trial();
            }
        }
        Ticket { stack: self.index, id, generation, trial, is_traffic: true }
    }

    /// As [`enter_kernel`](Self::enter_kernel), for a call that needs the socket handed back.
    pub fn enter_kernel_for(&mut self, id: SocketId, reason: Reason) -> Ticket {
        self.hand_back(id, reason);
        self.enter_kernel(id)
    }

    /// The program is about to `connect`. `None` if that cannot change the socket.
    pub fn enter_connect(&mut self, id: SocketId, to: Option<SocketAddr>) -> Option<Ticket> {
        if self.is_adopted(id) {
            self.catch_up_with_closes(id);
        }
        match self.sockets.get(id)?.path {
            Path::Stream(_) if to.is_some() => return None,
            Path::Stream(_) => self.hand_back(id, Reason::UnusualCall),
            Path::Datagram(_) => self.relearn(id),
            Path::Kernel => {}
        }
        if to.is_none() {
            // A disconnect starts the totals afresh.
            self.sockets.get_mut(id)?.carryover = None;
        }
        Some(self.enter_kernel(id))
    }

    /// The call is over. Returns the socket's descriptor if its addresses may have changed.
    pub fn leave_kernel(&mut self, ticket: Ticket, call: KernelCall) -> Option<RawFd> {
        let socket = self
            .sockets
            .get_mut(ticket.id)
            .filter(|socket| socket.generation == ticket.generation)?;
        socket.candidacy.in_kernel = socket.candidacy.in_kernel.saturating_sub(1);
        match call {
            KernelCall::Transfer { direction, result, messages } => {
                let messages = if ticket.is_traffic { messages } else { 0 };
                socket.count_kernel(direction, result, messages);
                if let Ok(len) = result {
                    socket.candidacy.count(messages);
                    socket.candidacy.note_len(len);
                }
                if let Path::Datagram(_) = socket.path {
                    self.after_kernel_transfer(ticket.id, ticket.trial, result);
                }
                None
            }
            KernelCall::Connected { result: Ok(_) | Err(Errno::INPROGRESS | Errno::INTR), to } => {
                socket.remote = to;
                socket.descriptors.first().copied()
            }
            KernelCall::Connected { .. } | KernelCall::Other => None,
        }
    }
}
