//! Queue pairs: their memory and their states.

use std::ptr::NonNull;

use shunt_sys::Mapping;

use crate::doorbell::Register;
use crate::fabric::Transport;
use crate::memory::Window;
use crate::pacer::Pacer;
use crate::strides::Strides;
use crate::wqe::BLOCK;
use crate::{Error, Violation};

const RECEIVE_RECORD: usize = 0;
pub(crate) const SEND_RECORD: usize = 4;

/// A QP's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// RESET: counters at zero, nothing moves.
    Reset,
    /// INIT.
    Init,
    /// RTR.
    ReadyToReceive,
    /// RTS.
    ReadyToSend,
    /// ERR: everything posted completes as flushed.
    Error,
}

/// Some of a QP's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Halves {
    /// The send queue.
    pub send: bool,
    /// The receive queue.
    pub receive: bool,
}

#[expect(missing_docs, reason = "the names say it")]
impl Halves {
    pub const NEITHER: Self = Self { send: false, receive: false };
    pub const SEND: Self = Self { send: true, receive: false };
    pub const RECEIVE: Self = Self { send: false, receive: true };
    pub const BOTH: Self = Self { send: true, receive: true };
}

/// What a QP carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpKind {
    /// Ethernet frames.
    RawPacket,
    /// A reliable connection (RC).
    Reliable {
        /// Whether a message of up to 32 bytes arrives inside its CQE, not in its buffer.
        scatter_to_cqe: bool,
    },
    /// Unreliable datagrams (UD).
    Datagram,
    /// IP over InfiniBand: datagrams under another QP's number, received by flow rules.
    Ipoib {
        /// That number.
        source_qp: u32,
    },
}

/// What a QP is, besides its memory.
#[derive(Clone, Copy, Debug)]
pub struct Attachment {
    /// What it carries.
    pub kind: QpKind,
    /// The protection domain whose regions it may use.
    pub domain: u32,
    /// What its completions carry as their user index.
    pub user_index: u32,
    /// The number of the CQ for sends.
    pub send_cq: u32,
    /// The number of the CQ for receives.
    pub receive_cq: u32,
    /// 1, or 2 if its register is either the layout's or the one after it.
    pub registers: usize,
}

/// The QP to create. Sizes are rounded up to powers of two.
#[derive(Clone, Copy, Debug)]
pub struct QpRequest {
    /// The number of the CQ for sends.
    pub send_cq: u32,
    /// The number of the CQ for receives.
    pub receive_cq: u32,
    /// The send queue's length in 64-byte blocks (WQEBBs).
    pub send_blocks: u32,
    /// The receive queue's length in WQEs.
    pub receive_wqes: u32,
    /// Pointer segments in each receive WQE.
    pub receive_segments: u32,
}

/// A QP's memory, as `mlx5dv_qp` gives it.
#[derive(Clone, Copy, Debug)]
pub struct QpLayout {
    /// The QP number, which its send WQEs carry.
    pub number: u32,
    /// The doorbell record: the receive counter, then the send counter.
    pub record: NonNull<u32>,
    /// The send queue.
    pub send_buffer: NonNull<u8>,
    /// Its length in 64-byte blocks.
    pub send_blocks: u32,
    /// The receive queue.
    pub receive_buffer: NonNull<u8>,
    /// Its length in WQEs.
    pub receive_wqes: u32,
    /// The size of each.
    pub receive_stride: u32,
    /// The send register: two halves of 256 bytes.
    pub register: NonNull<u8>,
    /// The size of a half, or 0 if only the 8-byte doorbell is allowed.
    pub blueflame_size: u32,
}

// SAFETY: these are only addresses.
unsafe impl Send for QpLayout {}

#[derive(Debug)]
pub(crate) struct Qp {
    pub(crate) number: u32,
    pub(crate) kind: QpKind,
    pub(crate) state: QpState,
    /// The queues that are in the error state. A raw QP's are two objects, which fail separately.
    pub(crate) failed: Halves,
    pub(crate) transport: Box<Transport>,
    pub(crate) domain: u32,
    pub(crate) user_index: u32,
    pub(crate) send_cq: u32,
    pub(crate) receive_cq: u32,
    pub(crate) record: Window,
    pub(crate) register: Register,

    pub(crate) send_ring: Window,
    /// The counter of the next WQE to execute.
    pub(crate) executed: u16,
    /// The counter after the last WQE whose doorbell has rung.
    pub(crate) rung: u16,
    /// How many frames, or chunks of an RC message, of the WQE at `executed` have left already.
    pub(crate) parts_sent: usize,
    /// A bad doorbell, which fails the next WQE.
    pub(crate) bad_doorbell: Option<Violation>,
    pub(crate) pacer: Option<Pacer>,

    pub(crate) receive_ring: Window,
    pub(crate) receive_stride: usize,
    pub(crate) receive_wqes: u32,
    /// The counter of the next receive WQE to fill.
    pub(crate) received: u16,
    /// Set if its receive queue is a striding one.
    pub(crate) strides: Option<Strides>,
    pub(crate) _memory: Option<Mapping>,
}

impl Qp {
    /// # Safety
    /// The layout has been checked, and its memory stays valid while the QP lives.
    pub(crate) unsafe fn new(
        layout: &QpLayout,
        owner: &Attachment,
        memory: Option<Mapping>,
    ) -> Self {
        let receive_stride = layout.receive_stride as usize;
        // SAFETY: the caller vouches for all four. An empty queue is never read.
        let (record, register, send_ring, receive_ring) = unsafe {
            let record = Window::new(layout.record.cast(), 8);
            let ring = |start, len| if len == 0 { record } else { Window::new(start, len) };
            (
                record,
                Register::new(layout.register, owner.registers, layout.blueflame_size != 0),
                ring(layout.send_buffer, layout.send_blocks as usize * BLOCK),
                ring(layout.receive_buffer, layout.receive_wqes as usize * receive_stride),
            )
        };
        Self {
            number: layout.number,
            state: QpState::Reset,
            failed: Halves::NEITHER,
            kind: owner.kind,
            transport: Box::default(),
            domain: owner.domain,
            user_index: owner.user_index,
            send_cq: owner.send_cq,
            receive_cq: owner.receive_cq,
            record,
            register,
            send_ring,
            executed: 0,
            rung: 0,
            parts_sent: 0,
            bad_doorbell: None,
            pacer: None,
            receive_ring,
            receive_stride,
            receive_wqes: layout.receive_wqes,
            received: 0,
            strides: None,
            _memory: memory,
        }
    }

    /// Receive WQEs that are posted and unused.
    #[inline]
    pub(crate) fn receives_posted(&self) -> u32 {
        u32::from((self.record.load32(RECEIVE_RECORD) as u16).wrapping_sub(self.received))
    }

    pub(crate) fn check_transition(&self, to: QpState) -> Result<(), Error> {
        use QpState::{Error as Failed, Init, ReadyToReceive, ReadyToSend, Reset};
        match (self.state, to) {
            (_, Reset)
            | (Init | ReadyToReceive | ReadyToSend | Failed, Failed)
            | (Reset | Init, Init)
            | (Init, ReadyToReceive)
            | (ReadyToReceive | ReadyToSend, ReadyToSend) => Ok(()),
            (from, _) => Err(Error::Transition(from, to)),
        }
    }

    /// Enters the error state by itself, because of a fault in these queues.
    pub(crate) fn fail(&mut self, Halves { send, receive }: Halves) {
        let failed =
            Halves { send: self.failed.send | send, receive: self.failed.receive | receive };
        self.enter(QpState::Error);
        if self.kind == QpKind::RawPacket {
            self.failed = failed;
        }
    }

    pub(crate) fn enter(&mut self, state: QpState) {
        self.state = state;
        self.failed = if state == QpState::Error { Halves::BOTH } else { Halves::NEITHER };
        if state != QpState::ReadyToSend {
            self.pacer = None;
        }
        if state == QpState::Reset {
            self.record.store64(0, 0);
            self.register.reset();
            (self.executed, self.rung, self.received, self.parts_sent) = (0, 0, 0, 0);
            self.bad_doorbell = None;
            self.strides.iter_mut().for_each(|strides| strides.used = 0);
            *self.transport = Transport::default();
        }
    }
}
