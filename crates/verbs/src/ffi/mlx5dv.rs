//! Direct access to mlx5 queues (`infiniband/mlx5dv.h`).

use super::*;

c_interface! {
    struct mlx5dv_qp {
        dbrec: *mut u32,
        sq_buf as "sq.buf": *mut u8,
        sq_wqe_cnt as "sq.wqe_cnt": u32,
        _sq_stride: u32,
        rq_buf as "rq.buf": *mut u8,
        rq_wqe_cnt as "rq.wqe_cnt": u32,
        rq_stride as "rq.stride": u32,
        bf_reg as "bf.reg": *mut u8,
        bf_size as "bf.size": u32,
        _mask: u64,
        _on_request: [u64; 4],
    }
    struct mlx5dv_cq {
        buf: *mut u8,
        dbrec: *mut u32,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut u8,
        cqn: u32,
        _mask: u64,
    }
    struct mlx5dv_obj {
        qp_in as "qp.in": *mut ibv_qp,
        qp_out as "qp.out": *mut mlx5dv_qp,
        cq_in as "cq.in": *mut ibv_cq,
        cq_out as "cq.out": *mut mlx5dv_cq,
        _shared_queue: [usize; 2],
        rwq_in as "rwq.in": *mut ibv_wq,
        rwq_out as "rwq.out": *mut mlx5dv_rwq,
        dm_in as "dm.in": *mut ibv_dm,
        dm_out as "dm.out": *mut mlx5dv_dm,
        ah_in as "ah.in": *mut ibv_ah,
        ah_out as "ah.out": *mut mlx5dv_ah,
        pd_in as "pd.in": *mut ibv_pd,
        pd_out as "pd.out": *mut mlx5dv_pd,
        _rest: (),
    }
    struct mlx5dv_rwq { buf: *mut u8, dbrec: *mut u32, wqe_cnt: u32, stride: u32, _mask: u64 }
    struct mlx5dv_dm { buf: *mut u8, _length_mask_and_address: [u64; 3] }
    struct mlx5dv_wq_init_attr {
        comp_mask: u64,
        log_stride as "striding_rq_attrs.single_stride_log_num_of_bytes": u32,
        log_strides as "striding_rq_attrs.single_wqe_log_num_of_strides": u32,
        _shift: u8,
    }
    struct mlx5dv_context {
        _version: u8,
        flags: u64,
        comp_mask: u64,
        _compression_and_parsing: [u32; 4],
        least_stride as "striding_rq_caps.min_single_stride_log_num_of_bytes": u32,
        most_stride as "striding_rq_caps.max_single_stride_log_num_of_bytes": u32,
        fewest_strides as "striding_rq_caps.min_single_wqe_log_num_of_strides": u32,
        most_strides as "striding_rq_caps.max_single_wqe_log_num_of_strides": u32,
        striding_qp_types as "striding_rq_caps.supported_qpts": u32,
        _other_abilities: [u32; 9],
        num_lag_ports: u8,
        _rest: (),
    }
    struct mlx5dv_flow_matcher_attr {
        _type_and_flags: [u32; 2],
        priority: u16,
        match_criteria_enable: u8,
        match_mask: *mut MatchParameters,
        _mask_and_table: [u64; 2],
    }
    struct mlx5dv_flow_matcher { _rest: () }
    struct mlx5dv_flow_action_attr { kind as "type": u32, value as "qp": u64 }
    struct mlx5dv_ah { av: *mut mlx5_wqe_av, _mask: u64 }
    struct mlx5_wqe_av { _keys_and_lid: [u8; 20], rmac: [u8; 6], _global_route: [u8; 22] }
    struct mlx5dv_pd { pdn: u32, _mask: u64 }
    struct mlx5dv_context_attr { flags: u32, _mask: u64 }
    struct mlx5dv_devx_obj { _rest: () }
    struct mlx5dv_devx_umem { umem_id: u32 }
    struct mlx5dv_devx_uar { reg_addr: *mut u8, base_addr: *mut u8, page_id: u32, _rest: () }
    struct mlx5dv_clock_info {
        nsec: u64,
        last_cycles: u64,
        frac: u64,
        mult: u32,
        shift: u32,
        mask: u64,
    }

    const MLX5DV_OBJ_QP: u64 = 1 << 0;
    const MLX5DV_OBJ_CQ: u64 = 1 << 1;
    const MLX5DV_OBJ_RWQ: u64 = 1 << 3;
    const MLX5DV_OBJ_DM: u64 = 1 << 4;
    const MLX5DV_OBJ_AH: u64 = 1 << 5;
    const MLX5DV_OBJ_PD: u64 = 1 << 6;
    const MLX5DV_CONTEXT_FLAGS_DEVX: u32 = 1;
    const MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW: u64 = 1 << 3;
    const MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ: u64 = 1;
    const MLX5DV_CONTEXT_MASK_STRIDING_RQ: u64 = 1 << 2;
    const MLX5DV_CONTEXT_MASK_NUM_LAG_PORTS: u64 = 1 << 9;
    const MLX5DV_FLOW_ACTION_DEST_IBV_QP: u32 = 0;
    const MLX5DV_FLOW_ACTION_TAG: u32 = 4;
    const MLX5DV_UAR_ALLOC_TYPE_BF: u32 = 0;
    const MLX5DV_UAR_ALLOC_TYPE_NC: u32 = 1;
}

/// `mlx5dv_flow_match_parameters`, with room for the outer headers.
#[derive(Debug)]
#[repr(C)]
pub struct MatchParameters {
    pub match_sz: usize,
    pub match_buf: shunt_mlx5::HeaderMatch,
}
