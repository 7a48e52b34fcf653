//! The kernel's connection manager (`rdma/rdma_user_cm.h`), which is commanded by `write`.

c_interface! {
    struct rdma_ucm_cmd_hdr { cmd: u32, size as "in": u16, out: u16 }
    struct rdma_ucm_create_id { uid: u64, response: u64, ps: u16, qp_type: u8, _reserved: [u8; 5] }
    struct rdma_ucm_resolve_ip { src_addr: [u8; 28], dst_addr: [u8; 28], id: u32, timeout_ms: u32 }
    struct rdma_ucm_resolve_route { id: u32, timeout_ms: u32 }
    struct rdma_ucm_get_event { response: u64 }
    struct rdma_ucm_event_resp { _owner: u64, id: u32, event: u32, status: i32, _more: [u32; 79] }
    struct rdma_ucm_query { response: u64, id: u32, option: u32 }
    struct rdma_ucm_query_route_resp {
        _guid: u64,
        dgid as "ib_route[0].dgid": [u8; 16],
        _source: [u8; 16],
        dlid as "ib_route[0].dlid": u16,
        _path: [u16; 10],
        hop_limit as "ib_route[0].hop_limit": u8,
        _class_and_count: [u8; 2],
        sl as "ib_route[0].sl": u8,
        _other_path_and_addresses: [u8; 126],
        num_paths: u32,
        _port_and_device: [u32; 3],
    }
    struct rdma_ucm_init_qp_attr { response: u64, id: u32, qp_state: u32 }
    struct ib_uverbs_qp_attr { _mask: u32, _states: [u32; 4], qkey: u32, _more: [u32; 30] }

    const RDMA_USER_CM_CMD_CREATE_ID: u32 = 0;
    const RDMA_USER_CM_CMD_RESOLVE_IP: u32 = 3;
    const RDMA_USER_CM_CMD_RESOLVE_ROUTE: u32 = 4;
    const RDMA_USER_CM_CMD_QUERY_ROUTE: u32 = 5;
    const RDMA_USER_CM_CMD_INIT_QP_ATTR: u32 = 11;
    const RDMA_USER_CM_CMD_GET_EVENT: u32 = 12;
    const RDMA_PS_IPOIB: u16 = 0x0002;
    const RDMA_PS_UDP: u16 = 0x0111;
}

// The kernel's `rdma_cm_event_type`, which none of its installed headers has.
pub const RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
pub const RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
