//! The structures of `rdma/ib_user_verbs.h` and `rdma/mlx5-abi.h`.
//!
//! Requests leave out the response pointer that classic commands start with.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Declares plain C structures, and breaks the build if one's size is not the header's.
macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident[$size:literal] { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

structures! {
    /// `mlx5_ib_alloc_ucontext_req_v2`.
    ContextRequest[32] {
        registers: [u32; 2], flags: u32, comp_mask: u32, versions: u64, library_caps: u64,
    }

    /// `mlx5_ib_alloc_ucontext_resp`.
    ContextResponse[72] {
        qp_table_size: u32, register_size: u32, static_registers: u32, cache_line: u32,
        largest_send_wqe: u16, largest_receive_wqe: u16,
        most_send_blocks: u32, most_receive_wqes: u32, most_shared_receive_wqes: u32,
        ports: u16, flow_action_flags: u16, comp_mask: u32, len: u32,
        cqe_version: u8, commands_with_driver_data: u8, min_inline_mode: u8, clock_info_versions: u8,
        core_clock_offset: u64, log_uar_size: u32, uars_per_page: u32,
        dynamic_registers: u32, dump_fill_key: u32,
    }

    /// `ib_uverbs_ex_query_device_resp`, whose first 176 bytes are the classic response.
    Device[304] {
        firmware: u64, node_guid: [u8; 8], system_guid: [u8; 8], largest_region: u64,
        page_sizes: u64, vendor: u32, part: u32, hardware: u32,
        most_qps: u32, most_wqes: u32, flags: u32, most_segments: u32, most_read_segments: u32,
        most_cqs: u32, most_cqes: u32, most_regions: u32, most_domains: u32,
        most_reads_served: u32, unused_ee: u32, most_reads_in_all: u32, most_reads_started: u32,
        unused_limits: [u32; 7], most_groups: u32, most_members: u32, most_memberships: u32,
        most_address_handles: u32, unused_fmr_and_srq: [u32; 5],
        pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
        comp_mask: u32, len: u32, on_demand_paging: [u64; 3],
        timestamp_mask: u64, clock_khz: u64, extended_flags: u64, rss: [u32; 5],
        raw_packet_caps: u32, tag_matching: [u32; 6], most_moderation: [u16; 4],
        device_memory: u64, xrc_paging: u64,
    }

    /// `mlx5_ib_query_device_resp`, as far as the striding queues' capabilities.
    DriverDevice[96] {
        comp_mask: u32, len: u32, largest_tso: u32, tso_qp_types: u32, rss: [u64; 2],
        compression: [u32; 2], lowest_rate: u32, highest_rate: u32, pacing_qp_types: u32,
        pacing_flags: u32, multi_packet: u32, flags: u32, software_parsing: [u32; 2],
        log_stride: [u32; 2], log_strides: [u32; 2], striding_qp_types: u32, reserved: u32,
    }

    /// `ib_uverbs_query_port_resp`.
    Port[40] {
        capabilities: u32, largest_message: u32, violations: [u32; 2], gids: u32, pkeys: u16,
        lid: u16, manager_lid: u16, state: u8, largest_mtu: u8, mtu: u8, lmc: u8, lanes: u8,
        manager: [u8; 3], width: u8, speed: u8, physical_state: u8, link_layer: u8, flags: u8,
        reserved: u8,
    }

    /// `ib_uverbs_reg_mr`.
    RegisterMemory[32] { start: u64, len: u64, address: u64, domain: u32, access: u32 }

    /// `ib_uverbs_ex_create_cq`, which the classic command begins like.
    CreateCq[32] {
        user_handle: u64, entries: u32, vector: u32, channel: i32, comp_mask: u32, flags: u32,
        reserved: u32,
    }

    /// `mlx5_ib_create_cq`.
    DriverCreateCq[32] {
        buffer: u64, record: u64, cqe_size: u32, compression: [u8; 2], flags: u16, page: u16,
        reserved: [u16; 3],
    }

    /// `ib_uverbs_ex_create_qp`, which the classic command begins like.
    CreateQp[64] {
        user_handle: u64, domain: u32, send_cq: u32, receive_cq: u32, shared_queue: u32,
        limits: [u32; 5], signal_all: u8, qp_type: u8, has_shared_queue: u8, reserved: u8,
        comp_mask: u32, flags: u32, indirection_table: u32, source_qp: u32,
    }

    /// `mlx5_ib_create_qp`.
    DriverCreateQp[56] {
        buffer: u64, record: u64, send_blocks: u32, receive_wqes: u32, log_receive_stride: u32,
        flags: u32, user_index: u32, page: u32, send_buffer: u64, options: u64,
    }

    /// `ib_uverbs_ex_create_qp_resp`.
    QpCreated[40] {
        handle: u32, number: u32, limits: [u32; 5], reserved: u32, comp_mask: u32, len: u32,
    }

    /// `mlx5_ib_create_qp_resp`, as far as the TIS number.
    DriverQpCreated[20] { register: u32, options: u32, comp_mask: u32, tir: u32, tis: u32 }

    /// `ib_uverbs_ex_modify_cq`.
    ModifyCq[16] { handle: u32, mask: u32, count: u16, micros: u16, reserved: u32 }
    /// `ib_uverbs_ex_create_wq`.
    CreateWq[40] {
        comp_mask: u32, kind: u32, user_handle: u64, domain: u32, cq: u32, wqes: u32,
        segments: u32, flags: u32, reserved: u32,
    }
    /// `mlx5_ib_create_wq`.
    DriverCreateWq[48] {
        buffer: u64, record: u64, wqes: u32, log_wqe_size: u32, user_index: u32, flags: u32,
        comp_mask: u32, log_stride: u32, log_strides: u32, two_byte_shift: u32,
    }
    /// `mlx5_ib_create_qp_rss`, as far as the key.
    DriverCreateRssQp[16] { hashed_fields: u64, function: u8, key_len: u8, reserved: [u8; 6] }
    /// `ib_uverbs_qp_dest`.
    Destination[32] {
        gid: [u8; 16], flow_label: u32, lid: u16, reserved: u16, source_index: u8,
        quality: [u8; 5], is_global: u8, port: u8,
    }

    /// `ib_uverbs_ex_modify_qp`, which the classic command begins like.
    ModifyQp[120] {
        destination: Destination, alternate: Destination, handle: u32, mask: u32, q_key: u32,
        receive_psn: u32, send_psn: u32, remote_qp: u32, access: u32, pkey_index: u16,
        alternate_pkey_index: u16, state: u8, current_state: u8, mtu: u8, migration: [u8; 2],
        reads: [u8; 2], rnr_timer: u8, port: u8, timeout: u8, retries: u8, rnr_retries: u8,
        reserved: [u8; 4], rate_limit: u32, padding: u32,
    }

    /// `mlx5_ib_modify_qp`.
    DriverModifyQp[16] { comp_mask: u32, burst: u32, typical_packet: u16, reserved: [u16; 3] }

    /// `ib_uverbs_query_qp_resp`.
    QpAttributes[128] {
        destination: Destination, alternate: Destination, limits: [u32; 5], q_key: u32,
        receive_psn: u32, send_psn: u32, remote_qp: u32, access: u32, pkey_indexes: [u16; 2],
        state: u8, current_state: u8, mtu: u8, migration: [u8; 2], reads: [u8; 2], rnr_timer: u8,
        port: u8, timeout: u8, retries: u8, rnr_retries: u8, reserved: [u8; 8],
    }

    /// `ib_uverbs_create_ah`.
    CreateAddressHandle[48] {
        user_handle: u64, domain: u32, reserved: u32, gid: [u8; 16], flow_label: u32,
        source_index: u8, quality: [u8; 3], path: [u8; 5], is_global: u8, port: u8, padding: u8,
    }

    /// `ib_uverbs_attach_mcast`.
    Membership[24] { group: [u8; 16], qp: u32, lid: u16, reserved: u16 }

    /// `ib_uverbs_create_flow`. The specifications follow it.
    CreateFlow[24] {
        comp_mask: u32, qp: u32, kind: u32, size: u16, priority: u16, specifications: u8,
        reserved: [u8; 2], port: u8, flags: u32,
    }
}
