//! Queues, work requests and completions (`infiniband/verbs.h`).

use std::ffi::{c_int, c_void};

use super::*;

type Reader<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

c_interface! {
    struct ibv_comp_channel { _context: usize, fd: c_int, _rest: () }
    struct ibv_cq { _owners: [usize; 3], _handle: u32, cqe: c_int, _rest: () }
    struct ibv_cq_init_attr_ex {
        cqe: u32,
        _context: usize,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        _options: [usize; 2],
    }
    struct ibv_poll_cq_attr { comp_mask: u32 }
    struct ibv_cq_ex {
        _owners_and_size: [usize; 4],
        _mutex: libc::pthread_mutex_t,
        _condition: [u64; size_of::<libc::pthread_cond_t>() / 8],
        _events_and_mask: [u32; 3],
        status: u32,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: Reader<c_int>,
        end_poll: Reader<()>,
        _opcode: usize,
        read_vendor_err: Reader<u32>,
        read_byte_len: Reader<u32>,
        _immediate_and_queues: [usize; 3],
        read_wc_flags: Reader<u32>,
        _source: [usize; 3],
        read_completion_ts: Reader<u64>,
        _rest: (),
    }
    struct ibv_qp { _owners: [usize; 6], _handle: u32, qp_num: u32, _rest: () }
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    struct ibv_qp_init_attr_ex {
        _context: usize,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        _srq: usize,
        cap: ibv_qp_cap,
        qp_type: u32,
        _signal_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        _xrcd: usize,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut ibv_rwq_ind_table,
        rx_hash_function as "rx_hash_conf.rx_hash_function": u8,
        rx_hash_key_len as "rx_hash_conf.rx_hash_key_len": u8,
        rx_hash_key as "rx_hash_conf.rx_hash_key": *mut u8,
        _hashed_fields: u64,
        source_qpn: u32,
        _send_operations: u64,
    }
    struct ibv_qp_attr {
        qp_state: u32,
        _current_state: u32,
        path_mtu: u32,
        _migration_and_key: [u32; 2],
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_int,
        _capacities: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        _other_path: ibv_ah_attr,
        _partitions_and_draining: [u8; 6],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _other_port_and_rate: [u8; 11],
    }
    struct ibv_qp_rate_limit_attr {
        rate_limit: u32,
        max_burst_sz: u32,
        typical_pkt_sz: u16,
        _mask: u32,
    }
    struct ibv_modify_cq_attr {
        attr_mask: u32,
        cq_count as "moderate.cq_count": u16,
        cq_period as "moderate.cq_period": u16,
    }
    struct ibv_wq { _rest: () }
    struct ibv_wq_init_attr {
        _context: usize,
        _type: u32,
        max_wr: u32,
        max_sge: u32,
        pd: *mut ibv_pd,
        cq: *mut ibv_cq,
        _mask_and_flags: [u32; 2],
    }
    struct ibv_wq_attr { attr_mask: u32, wq_state: u32, _others: [u32; 3] }
    struct ibv_rwq_ind_table { _rest: () }
    struct ibv_rwq_ind_table_init_attr { _log_size: u32, ind_tbl: *mut *mut ibv_wq, _mask: u32 }
    struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        ah as "wr.ud.ah": *mut ibv_ah,
        remote_qpn as "wr.ud.remote_qpn": u32,
        remote_qkey as "wr.ud.remote_qkey": u32,
        _other_transports: [u64; 3],
        hdr as "tso.hdr": *mut c_void,
        hdr_sz as "tso.hdr_sz": u16,
        mss as "tso.mss": u16,
        _window: [u64; 4],
    }
    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        _opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        _queues: [u32; 2],
        wc_flags: u32,
        _source: [u16; 4],
    }

    const IBV_QPT_RC: u32 = 2;
    const IBV_QPT_UD: u32 = 4;
    const IBV_QPT_RAW_PACKET: u32 = 8;
    const IBV_QP_INIT_ATTR_PD: u32 = 1 << 0;
    const IBV_QP_INIT_ATTR_CREATE_FLAGS: u32 = 1 << 2;
    const IBV_QP_INIT_ATTR_MAX_TSO_HEADER: u32 = 1 << 3;
    const IBV_QP_INIT_ATTR_IND_TABLE: u32 = 1 << 4;
    const IBV_QP_INIT_ATTR_RX_HASH: u32 = 1 << 5;
    const IBV_RX_HASH_FUNC_TOEPLITZ: u8 = 1;
    const IBV_CQ_ATTR_MODERATE: u32 = 1;
    const IBV_WQ_ATTR_STATE: u32 = 1;
    const IBV_WQS_RESET: u32 = 0;
    const IBV_WQS_RDY: u32 = 1;
    const IBV_WQS_ERR: u32 = 2;
    const IBV_QP_CREATE_SOURCE_QPN: u32 = 1 << 10;
    const IBV_QP_STATE: c_int = 1 << 0;
    const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    const IBV_QP_PORT: c_int = 1 << 5;
    const IBV_QP_AV: c_int = 1 << 7;
    const IBV_QP_PATH_MTU: c_int = 1 << 8;
    const IBV_QP_TIMEOUT: c_int = 1 << 9;
    const IBV_QP_RETRY_CNT: c_int = 1 << 10;
    const IBV_QP_RNR_RETRY: c_int = 1 << 11;
    const IBV_QP_RQ_PSN: c_int = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    const IBV_QP_SQ_PSN: c_int = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    const IBV_QP_DEST_QPN: c_int = 1 << 20;
    const IBV_QPS_RESET: u32 = 0;
    const IBV_QPS_INIT: u32 = 1;
    const IBV_QPS_RTR: u32 = 2;
    const IBV_QPS_RTS: u32 = 3;
    const IBV_QPS_ERR: u32 = 6;
    const IBV_WR_RDMA_WRITE: u32 = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: u32 = 1;
    const IBV_WR_SEND: u32 = 2;
    const IBV_WR_SEND_WITH_IMM: u32 = 3;
    const IBV_WR_RDMA_READ: u32 = 4;
    const IBV_WR_TSO: u32 = 10;
    const IBV_SEND_SIGNALED: u32 = 1 << 1;
    const IBV_SEND_INLINE: u32 = 1 << 3;
    const IBV_SEND_IP_CSUM: u32 = 1 << 4;
    const IBV_WC_SUCCESS: u32 = 0;
    const IBV_WC_WITH_IMM: u32 = 1 << 1;
    const IBV_WC_IP_CSUM_OK: u32 = 1 << 2;
    const IBV_WC_EX_WITH_BYTE_LEN: u64 = 1 << 0;
    const IBV_WC_EX_WITH_IMM: u64 = 1 << 1;
    const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: u64 = 1 << 7;
}

impl ibv_send_wr {
    /// Sets `wr.rdma`, which shares a union with `wr.ud`.
    #[inline]
    pub fn set_remote(&mut self, remote_addr: u64, rkey: u32) {
        (self.ah, self.remote_qpn) = (std::ptr::without_provenance_mut(remote_addr as usize), rkey);
    }
}
