//! A queue pair that carries packets or a reliable connection.

use std::any::Any;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use shunt_device::Pacing;

use crate::error::{created, provided, status};
use crate::ffi::*;
use crate::library::Lag;
use crate::owned::Owned;
use crate::{CompletionQueue, Context, ProtectionDomain, Result, StridingQueue};

/// What a queue pair carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Whole Ethernet frames.
    Ethernet {
        /// The device's port, counted from 1.
        port: u8,
    },
    /// IPoIB datagrams, sent and received in the name of the kernel's own queue pair. The
    /// P_Key index and the Q_Key that arriving datagrams must have are that queue pair's.
    Ipoib {
        /// The device's port, counted from 1.
        port: u8,
        /// The kernel's queue pair, whose number is in the interface's hardware address.
        underlay: u32,
    },
    /// Messages and RDMA over a reliable connection (RC); see [`QueuePair::connect`].
    Reliable,
}

/// The sizes of a queue pair, as asked for or as granted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueSizes {
    /// Outstanding sends.
    pub sends: u32,
    /// Outstanding receives, each with one buffer.
    pub receives: u32,
    /// Pieces in one send.
    pub pieces: u32,
    /// Bytes that a send can carry in its descriptor.
    pub inline: u32,
    /// The longest headers of a send that the card cuts into segments; 0 if there are no such sends.
    pub segmentation_header: u16,
}

/// A queue pair's state. It rises through the first four in order; any can fall to the first or last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum State {
    /// Empty, with its counters at 0.
    Reset = IBV_QPS_RESET,
    /// Bound to its port.
    Init = IBV_QPS_INIT,
    /// Ready to receive (RTR).
    Receiving = IBV_QPS_RTR,
    /// Ready to send as well (RTS).
    Sending = IBV_QPS_RTS,
    /// Completing every request with an error.
    Error = IBV_QPS_ERR,
}

/// A send queue and a receive queue. Post through this type or directly, never both.
#[derive(Debug)]
pub struct QueuePair {
    pub(crate) raw: Owned<ibv_qp>,
    pub(crate) transport: Transport,
    sizes: QueueSizes,
    /// The queues that it completes into, or leads to.
    _rests_on: Box<dyn Any + Send + Sync>,
    domain: Arc<ProtectionDomain>,
}

impl QueuePair {
    /// Makes a queue pair in the reset state.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        transport: Transport,
        sizes: QueueSizes,
        sent: &Arc<CompletionQueue>,
        received: &Arc<CompletionQueue>,
    ) -> Result<Arc<Self>> {
        const ACTION: &str = "create a queue pair";
        let mut request = ibv_qp_init_attr_ex {
            send_cq: sent.raw.as_ptr(),
            recv_cq: received.raw.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: sizes.sends,
                max_recv_wr: sizes.receives,
                max_send_sge: sizes.pieces,
                max_recv_sge: 1,
                max_inline_data: sizes.inline,
            },
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: domain.raw.as_ptr(),
            max_tso_header: sizes.segmentation_header,
            ..Default::default()
        };
        if sizes.segmentation_header != 0 {
            request.comp_mask |= IBV_QP_INIT_ATTR_MAX_TSO_HEADER;
        }
        match transport {
            Transport::Ethernet { .. } => request.qp_type = IBV_QPT_RAW_PACKET,
            Transport::Reliable => request.qp_type = IBV_QPT_RC,
            Transport::Ipoib { underlay, .. } => {
                request.qp_type = IBV_QPT_UD;
                request.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
                request.create_flags = IBV_QP_CREATE_SOURCE_QPN;
                request.source_qpn = underlay;
            }
        }
        let context = &domain.context;
        let extended = context.extended().and_then(|all| all.create_qp_ex);
        let needs_extended = request.comp_mask != IBV_QP_INIT_ATTR_PD;
        let prefers_extended = transport == Transport::Reliable && extended.is_some();
        // SAFETY: the request names live objects, and starts as the plain call's request does.
        let raw = unsafe {
            if needs_extended || prefers_extended {
                provided(ACTION, extended)?(context.raw.as_ptr(), &mut request)
            } else {
                (context.verbs.ibv_create_qp)(domain.raw.as_ptr(), &mut request)
            }
        };
        let (raw, destroy) = (created(ACTION, raw)?, context.verbs.ibv_destroy_qp);
        Ok(Arc::new(Self {
            // SAFETY: the queue pair is new, and every rule that leads to it holds it alive.
            raw: unsafe { Owned::new(raw, destroy, "destroy a queue pair") },
            transport,
            sizes: QueueSizes {
                sends: request.cap.max_send_wr,
                receives: request.cap.max_recv_wr,
                pieces: request.cap.max_send_sge,
                inline: request.cap.max_inline_data,
                ..sizes
            },
            _rests_on: Box::new([Arc::clone(sent), Arc::clone(received)]),
            domain: Arc::clone(domain),
        }))
    }

    /// Makes a queue pair that only takes flow rules for `queue`. It has no state.
    pub fn leading_to(queue: &Arc<StridingQueue>, port: u8) -> Result<Arc<Self>> {
        const ACTION: &str = "create a queue pair for flow rules";
        let domain = &queue.domain;
        // The kernel demands a key, although no field is hashed.
        let mut key = [0; 40];
        let mut request = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_RAW_PACKET,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH,
            pd: domain.raw.as_ptr(),
            rwq_ind_tbl: queue.table.as_ptr(),
            rx_hash_function: IBV_RX_HASH_FUNC_TOEPLITZ,
            rx_hash_key_len: key.len() as u8,
            rx_hash_key: key.as_mut_ptr(),
            ..Default::default()
        };
        let create = provided(ACTION, domain.context.extended().and_then(|all| all.create_qp_ex))?;
        // SAFETY: the request names live objects, and every rule holds the new queue pair alive.
        let raw = unsafe {
            let raw = created(ACTION, create(domain.context.raw.as_ptr(), &mut request))?;
            Owned::new(raw, domain.context.verbs.ibv_destroy_qp, "destroy a queue pair")
        };
        Ok(Arc::new(Self {
            raw,
            transport: Transport::Ethernet { port },
            sizes: QueueSizes::default(),
            _rests_on: Box::new(Arc::clone(queue)),
            domain: Arc::clone(domain),
        }))
    }

    /// The sizes that the device granted.
    pub fn sizes(&self) -> QueueSizes {
        self.sizes
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and this field does not change.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// Has the kernel learn that the card has entered the error state by itself. Its commands name
    /// the state that is being left, so they fail until it knows.
    ///
    /// If only the receive half of a raw queue pair has failed, this raises a kernel warning.
    pub fn refresh_state(&self) {
        let (mut now, mut created) = Default::default();
        let query = self.context().verbs.ibv_query_qp;
        // SAFETY: the queue pair is live, and `created` starts as the plain request does. A failed
        // query shows in the next command.
        unsafe { query(self.raw.as_ptr(), &mut now, IBV_QP_STATE, &mut created) };
    }

    /// Moves to `state`.
    pub fn enter(&self, state: State) -> Result<()> {
        let mut change = ibv_qp_attr { qp_state: state as u32, ..Default::default() };
        let mut fields = IBV_QP_STATE;
        if let (State::Init, Transport::Ethernet { port }) = (state, self.transport) {
            change.port_num = port;
            fields |= IBV_QP_PORT;
        }
        self.modify("change a queue pair's state", change, fields)
    }

    pub(crate) fn modify(
        &self,
        action: &'static str,
        mut change: ibv_qp_attr,
        fields: c_int,
    ) -> Result<()> {
        // SAFETY: the queue pair is live.
        status(action, unsafe {
            (self.context().verbs.ibv_modify_qp)(self.raw.as_ptr(), &mut change, fields)
        })
    }

    /// Limits the rate of an Ethernet queue pair until it leaves [`State::Sending`]. 0 lifts it.
    pub fn pace(&self, pacing: Pacing) -> Result<()> {
        const ACTION: &str = "limit the send rate";
        let limit = self.context().extended().and_then(|all| all.modify_qp_rate_limit);
        let mut rate = ibv_qp_rate_limit_attr {
            rate_limit: pacing.kilobits_per_second,
            max_burst_sz: pacing.burst,
            typical_pkt_sz: pacing.typical_packet,
            ..Default::default()
        };
        // SAFETY: the queue pair is live.
        status(ACTION, unsafe { provided(ACTION, limit)?(self.raw.as_ptr(), &mut rate) })
    }

    /// The physical port, counted from 1, that it is set to send from under hardware LAG.
    pub fn lag_port(&self) -> Result<u8> {
        let (mut configured, mut active) = (0, 0);
        // SAFETY: the queue pair is live; libmlx5 refuses one that is not its own.
        status("query the LAG port", unsafe {
            (Lag::load()?.mlx5dv_query_qp_lag_port)(self.raw.as_ptr(), &mut configured, &mut active)
        })?;
        Ok(configured)
    }

    /// Sets that port. While it is down, the card uses the other one.
    pub fn set_lag_port(&self, port: u8) -> Result<()> {
        // SAFETY: the queue pair is live; libmlx5 refuses one that is not its own.
        status("set the LAG port", unsafe {
            (Lag::load()?.mlx5dv_modify_qp_lag_port)(self.raw.as_ptr(), port)
        })
    }

    /// Posts `requests` with one doorbell, linking them first.
    ///
    /// # Safety
    /// What they point at is valid now, and unless it is inline stays so until they complete.
    #[inline]
    pub unsafe fn post_sends(&self, requests: &mut [ibv_send_wr]) -> Result<()> {
        const ACTION: &str = "post sends";
        let Some(first) = link(requests, |request| &mut request.next) else { return Ok(()) };
        // SAFETY: the context and the queue pair are live, and the caller vouches for the requests.
        unsafe {
            let post = provided(ACTION, (*self.context().raw.as_ptr()).post_send)?;
            status(ACTION, post(self.raw.as_ptr(), first, &mut ptr::null_mut()))
        }
    }

    /// Posts `requests`, linking them first.
    ///
    /// # Safety
    /// Their pieces are valid now, and the card may write to the buffers until they complete.
    #[inline]
    pub unsafe fn post_receives(&self, requests: &mut [ibv_recv_wr]) -> Result<()> {
        const ACTION: &str = "post receives";
        let Some(first) = link(requests, |request| &mut request.next) else { return Ok(()) };
        // SAFETY: the context and the queue pair are live, and the caller vouches for the requests.
        unsafe {
            let post = provided(ACTION, (*self.context().raw.as_ptr()).post_recv)?;
            status(ACTION, post(self.raw.as_ptr(), first, &mut ptr::null_mut()))
        }
    }

    /// Where an mlx5 queue pair lies.
    pub fn expose(&self) -> Result<mlx5dv_qp> {
        let mut layout = mlx5dv_qp::default();
        let request =
            mlx5dv_obj { qp_in: self.raw.as_ptr(), qp_out: &mut layout, ..Default::default() };
        // SAFETY: the queue pair is live, and so is `layout`.
        unsafe { self.context().expose("map an mlx5 queue pair", MLX5DV_OBJ_QP, request) }?;
        Ok(layout)
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.domain.context
    }
}

/// Chains `requests` in order, and returns the first.
#[inline]
fn link<T>(requests: &mut [T], next: impl Fn(&mut T) -> &mut *mut T) -> Option<*mut T> {
    let first = requests.iter_mut().rfold(ptr::null_mut(), |following, request| {
        *next(request) = following;
        ptr::from_mut(request)
    });
    (!first.is_null()).then_some(first)
}
