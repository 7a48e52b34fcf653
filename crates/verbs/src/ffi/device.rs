//! Devices, ports and memory (`infiniband/verbs.h`).

use std::ffi::{c_char, c_int, c_void};

use super::*;

type Slot = *const c_void;
type Destroy<T> = Option<unsafe extern "C" fn(*mut T) -> c_int>;
type Call2<A, B, R = c_int> = Option<unsafe extern "C" fn(A, B) -> R>;
type Call3<A, B, C> = Option<unsafe extern "C" fn(A, B, C) -> c_int>;

c_interface! {
    struct ibv_device { _operations: [Slot; 2], _types: [c_int; 2], name: [c_char; 64], _rest: () }
    struct ibv_context {
        _device: Slot,
        _operations_0_to_10: [Slot; 11],
        poll_cq as "ops.poll_cq": Call3<*mut ibv_cq, c_int, *mut ibv_wc>,
        req_notify_cq as "ops.req_notify_cq": Call2<*mut ibv_cq, c_int>,
        _operations_13_to_24: [Slot; 12],
        post_send as "ops.post_send": Call3<*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr>,
        post_recv as "ops.post_recv": Call3<*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr>,
        _operations_27_to_31: [Slot; 5],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        _mutex: libc::pthread_mutex_t,
        abi_compat: usize,
    }
    struct ibv_device_attr_ex {
        _identity: [u64; 12],
        _vendor: [u32; 4],
        max_qp_wr as "orig_attr.max_qp_wr": c_int,
        device_cap_flags as "orig_attr.device_cap_flags": u32,
        max_sge as "orig_attr.max_sge": c_int,
        _other_limits: [c_int; 2],
        max_cqe as "orig_attr.max_cqe": c_int,
        _regions_and_domains: [c_int; 2],
        max_qp_rd_atom as "orig_attr.max_qp_rd_atom": c_int,
        _other_reads: [c_int; 2],
        max_qp_init_rd_atom as "orig_attr.max_qp_init_rd_atom": c_int,
        _more_limits: [u64; 13],
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        _more_flags: u64,
        max_tso as "tso_caps.max_tso": u32,
        tso_qp_types as "tso_caps.supported_qpts": u32,
        _rss: [u32; 9],
        rate_limit_min as "packet_pacing_caps.qp_rate_limit_min": u32,
        rate_limit_max as "packet_pacing_caps.qp_rate_limit_max": u32,
        rate_limit_qp_types as "packet_pacing_caps.supported_qpts": u32,
        _raw_packets_and_tags: [u32; 6],
        max_cq_count as "cq_mod_caps.max_cq_count": u16,
        max_cq_period as "cq_mod_caps.max_cq_period": u16,
        max_dm_size: u64,
        _rest: (),
    }
    struct ibv_port_attr {
        state: u32,
        _largest_mtu: u32,
        active_mtu: u32,
        _tables_and_counters: [u16; 11],
        lid: u16,
        _subnet_and_link: [u8; 10],
        link_layer: u8,
        flags: u8,
        _more_flags: [u8; 16],
        _rest: (),
    }
    struct ibv_async_event { element: usize, event_type: u32 }
    struct ibv_values_ex { comp_mask: u32, raw_clock: libc::timespec }
    struct ibv_pd { _rest: () }
    struct ibv_mr { _owners: [Slot; 2], _range: [usize; 2], _handle: u32, lkey: u32, rkey: u32 }
    struct ibv_dm { _rest: () }
    struct ibv_alloc_dm_attr { length: usize, _alignment_and_mask: [u32; 2] }
    struct ibv_ah { _rest: () }
    struct ibv_ah_attr {
        _alignment: [u64; 0],
        dgid as "grh.dgid": [u8; 16],
        _flow_label: u32,
        sgid_index as "grh.sgid_index": u8,
        hop_limit as "grh.hop_limit": u8,
        _traffic_class: u16,
        dlid: u16,
        sl: u8,
        _path_bits_and_rate: [u8; 2],
        is_global: u8,
        port_num: u8,
    }

    const IBV_DEVICE_UD_IP_CSUM: u32 = 1 << 18;
    const IBV_DEVICE_RAW_IP_CSUM: u32 = 1 << 26;
    const IBV_PORT_ACTIVE: u32 = 4;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_ACCESS_LOCAL_WRITE: c_int = 1;
    const IBV_ACCESS_REMOTE_WRITE: c_int = 1 << 1;
    const IBV_ACCESS_REMOTE_READ: c_int = 1 << 2;
    const IBV_ACCESS_ZERO_BASED: c_int = 1 << 5;
    const IBV_QPF_GRH_REQUIRED: u8 = 1;
    const IBV_VALUES_MASK_RAW_CLOCK: u32 = 1;
    const IBV_EVENT_CQ_ERR: u32 = 0;
    const IBV_EVENT_QP_FATAL: u32 = 1;
    const IBV_EVENT_DEVICE_FATAL: u32 = 8;
    const IBV_EVENT_PORT_ACTIVE: u32 = 9;
    const IBV_EVENT_PORT_ERR: u32 = 10;
    const IBV_EVENT_LID_CHANGE: u32 = 11;
    const IBV_EVENT_PKEY_CHANGE: u32 = 12;
    const IBV_EVENT_SM_CHANGE: u32 = 13;
    const IBV_EVENT_CLIENT_REREGISTER: u32 = 17;
}

/// The end of `verbs_context`, which lies just before the `ibv_context` and grows downwards.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct verbs_context_tail {
    pub reg_dm_mr:
        Option<unsafe extern "C" fn(*mut ibv_pd, *mut ibv_dm, u64, usize, c_int) -> *mut ibv_mr>,
    pub alloc_dm: Call2<*mut ibv_context, *mut ibv_alloc_dm_attr, *mut ibv_dm>,
    pub free_dm: Destroy<ibv_dm>,
    _flow_actions: [Slot; 3],
    pub modify_qp_rate_limit: Call2<*mut ibv_qp, *mut ibv_qp_rate_limit_attr>,
    _domains: [Slot; 3],
    pub modify_cq: Call2<*mut ibv_cq, *mut ibv_modify_cq_attr>,
    _shared_queues: Slot,
    pub destroy_rwq_ind_table: Destroy<ibv_rwq_ind_table>,
    pub create_rwq_ind_table:
        Call2<*mut ibv_context, *mut ibv_rwq_ind_table_init_attr, *mut ibv_rwq_ind_table>,
    pub destroy_wq: Destroy<ibv_wq>,
    pub modify_wq: Call2<*mut ibv_wq, *mut ibv_wq_attr>,
    _create_wq: Slot,
    pub query_rt_values: Call2<*mut ibv_context, *mut ibv_values_ex>,
    /// What it returns starts as an `ibv_cq` does.
    pub create_cq_ex: Call2<*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut ibv_cq>,
    _private: Slot,
    pub query_device_ex: Option<
        unsafe extern "C" fn(*mut ibv_context, Slot, *mut ibv_device_attr_ex, usize) -> c_int,
    >,
    pub ibv_destroy_flow: Option<unsafe extern "C" fn(*mut ibv_flow) -> c_int>,
    _unused_second: Slot,
    pub ibv_create_flow: Call2<*mut ibv_qp, *mut ibv_flow_attr, *mut ibv_flow>,
    _unused_third: [Slot; 2],
    pub create_qp_ex: Call2<*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut ibv_qp>,
    _unused_fourth: [Slot; 5],
    pub sz: usize,
}
