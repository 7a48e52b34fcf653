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
        _rest: (),
    }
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
}
