//! An mlx5 receive queue whose WQEs each take many frames (a multi-packet RQ).

use std::sync::Arc;

use shunt_mlx5::wqe::{STRIDE, STRIDES_PER_WQE};

use crate::error::{created, provided, status};
use crate::ffi::*;
use crate::owned::Owned;
use crate::{CompletionQueue, Context, ProtectionDomain, Result, State};

/// A work queue, and a table that holds it alone. Flow rules reach it through a
/// [queue pair](crate::QueuePair::leading_to) that has no queues of its own.
#[derive(Debug)]
pub struct StridingQueue {
    pub(crate) table: Owned<ibv_rwq_ind_table>,
    raw: Owned<ibv_wq>,
    _completions: Arc<CompletionQueue>,
    pub(crate) domain: Arc<ProtectionDomain>,
}

impl Context {
    /// Whether the card can make a [`StridingQueue`].
    pub fn has_striding_queues(&self) -> bool {
        self.abilities(MLX5DV_CONTEXT_MASK_STRIDING_RQ).is_some_and(|it| {
            it.striding_qp_types & 1 << IBV_QPT_RAW_PACKET != 0
                && (it.least_stride..=it.most_stride).contains(&STRIDE.ilog2())
                && (it.fewest_strides..=it.most_strides).contains(&STRIDES_PER_WQE.ilog2())
        })
    }
}

impl StridingQueue {
    /// Makes a queue of `wqes` in the reset state.
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        wqes: u32,
        completions: &Arc<CompletionQueue>,
    ) -> Result<Arc<Self>> {
        const ACTION: &str = "create a striding receive queue";
        let context = &domain.context;
        let (mlx5, all) =
            (provided(ACTION, context.mlx5.as_ref())?, provided(ACTION, context.extended())?);
        let (destroy, destroy_table) =
            (provided(ACTION, all.destroy_wq)?, provided(ACTION, all.destroy_rwq_ind_table)?);
        let (pd, cq) = (domain.raw.as_ptr(), completions.raw.as_ptr());
        let mut request =
            ibv_wq_init_attr { max_wr: wqes, max_sge: 1, pd, cq, ..Default::default() };
        let mut strides = mlx5dv_wq_init_attr {
            comp_mask: MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ,
            log_stride: STRIDE.ilog2(),
            log_strides: STRIDES_PER_WQE.ilog2(),
            _shift: 0,
        };
        // SAFETY: the requests name live objects, the results are new, and the table drops first.
        unsafe {
            let raw = (mlx5.mlx5dv_create_wq)(context.raw.as_ptr(), &mut request, &mut strides);
            let raw = Owned::new(created(ACTION, raw)?, destroy, "destroy a receive queue");
            let mut queues = [raw.as_ptr()];
            let mut request =
                ibv_rwq_ind_table_init_attr { ind_tbl: queues.as_mut_ptr(), ..Default::default() };
            let table =
                provided(ACTION, all.create_rwq_ind_table)?(context.raw.as_ptr(), &mut request);
            let table =
                Owned::new(created(ACTION, table)?, destroy_table, "destroy a table of queues");
            Ok(Arc::new(Self {
                table,
                raw,
                _completions: Arc::clone(completions),
                domain: Arc::clone(domain),
            }))
        }
    }

    /// Follows the queue pair that sends beside it into `state`.
    pub fn enter(&self, state: State) -> Result<()> {
        const ACTION: &str = "change a receive queue's state";
        let wq_state = match state {
            State::Init | State::Sending => return Ok(()),
            State::Reset => IBV_WQS_RESET,
            State::Receiving => IBV_WQS_RDY,
            State::Error => IBV_WQS_ERR,
        };
        let modify =
            provided(ACTION, self.domain.context.extended().and_then(|all| all.modify_wq))?;
        let mut change =
            ibv_wq_attr { attr_mask: IBV_WQ_ATTR_STATE, wq_state, ..Default::default() };
        // SAFETY: the queue is live.
        status(ACTION, unsafe { modify(self.raw.as_ptr(), &mut change) })
    }

    /// Where it lies.
    pub fn expose(&self) -> Result<mlx5dv_rwq> {
        let mut layout = mlx5dv_rwq::default();
        let request =
            mlx5dv_obj { rwq_in: self.raw.as_ptr(), rwq_out: &mut layout, ..Default::default() };
        // SAFETY: the queue is live, and so is `layout`.
        unsafe { self.domain.context.expose("map a receive queue", MLX5DV_OBJ_RWQ, request) }?;
        Ok(layout)
    }
}
