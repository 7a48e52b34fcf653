use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::*;

/// How far before the `ibv_context` each of the tail's fields lies.
macro_rules! tail_distances {
    ($($field:ident),*) => {
        [$((
            stringify!($field),
            size_of::<verbs_context_tail>() - offset_of!(verbs_context_tail, $field),
        )),*]
    };
}

#[test]
fn layouts_and_constants_are_those_of_the_installed_headers() {
    let tail = tail_distances!(
        reg_dm_mr,
        alloc_dm,
        free_dm,
        modify_qp_rate_limit,
        modify_cq,
        destroy_rwq_ind_table,
        create_rwq_ind_table,
        destroy_wq,
        modify_wq,
        query_rt_values,
        create_cq_ex,
        query_device_ex,
        ibv_destroy_flow,
        ibv_create_flow,
        create_qp_ex,
        sz
    );
    let tail = tail.map(|(field, distance)| {
        let offset = |field| format!("offsetof(struct verbs_context, {field})");
        (format!("{} - {}", offset("context"), offset(field)), distance as u64)
    });
    // `ibv_query_port` fills a struct whose size it is not told.
    let room = (format!("sizeof(struct ibv_port_attr) <= {}", size_of::<ibv_port_attr>()), 1);
    let unions = [
        ("offsetof(struct ibv_send_wr, wr.rdma.remote_addr)", offset_of!(ibv_send_wr, ah)),
        ("offsetof(struct ibv_send_wr, wr.rdma.rkey)", offset_of!(ibv_send_wr, remote_qpn)),
        ("offsetof(struct ibv_cq_ex, cqe)", offset_of!(ibv_cq, cqe)),
    ];
    let others = unions.map(|(offset, value)| (offset.to_owned(), value as u64));
    let modules =
        [device::claims(), queue::claims(), flow::claims(), mlx5dv::claims(), manager::claims()];
    let headers = ["stddef.h", "infiniband/mlx5dv.h", "rdma/rdma_user_cm.h"];
    let mut source = headers.map(|header| format!("#include <{header}>\n")).concat();
    for (expression, value) in modules.into_iter().flatten().chain(tail).chain(others).chain([room])
    {
        source += &format!("_Static_assert(({expression}) == {value}, \"{expression}\");\n");
    }

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "a layout differs, or libibverbs-dev is missing");
}

#[cfg(feature = "oracle")]
#[test]
fn layouts_are_those_of_rdma_sys() {
    macro_rules! same {
        ($($name:ident { $($field:ident $(as $($path:ident).+)?),* })*) => {$($(
            let theirs = same!(@offset $name, $($($path).+,)? $field);
            assert_eq!(offset_of!($name, $field), theirs, stringify!($name, $field));
        )*)*};
        (@offset $name:ident, $($path:ident).+ $(, $unused:ident)?) => {
            offset_of!(rdma_sys::$name, $($path).+)
        };
    }
    same! {
        ibv_device { name }
        ibv_context {
            poll_cq as ops.poll_cq, req_notify_cq as ops.req_notify_cq, post_send as ops.post_send,
            post_recv as ops.post_recv, cmd_fd, async_fd, abi_compat
        }
        ibv_device_attr_ex {
            max_qp_wr as orig_attr.max_qp_wr, device_cap_flags as orig_attr.device_cap_flags,
            max_sge as orig_attr.max_sge, max_cqe as orig_attr.max_cqe, hca_core_clock,
            max_tso as tso_caps.max_tso, rate_limit_min as packet_pacing_caps.qp_rate_limit_min
        }
        ibv_port_attr { state, link_layer }
        ibv_async_event { element, event_type }
        ibv_mr { lkey }
        ibv_ah_attr { dlid, sl, port_num }
        ibv_comp_channel { fd }
        ibv_cq { cqe }
        ibv_qp { qp_num }
        ibv_qp_init_attr_ex {
            send_cq, recv_cq, cap, qp_type, comp_mask, pd, create_flags, max_tso_header, source_qpn
        }
        ibv_qp_attr { qp_state, port_num }
        ibv_qp_rate_limit_attr { rate_limit, max_burst_sz, typical_pkt_sz }
        ibv_sge { addr, length, lkey }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, ah as wr.ud.ah,
            remote_qpn as wr.ud.remote_qpn, remote_qkey as wr.ud.remote_qkey, hdr as bind_mw_tso_union
        }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_wc { wr_id, status, vendor_err, byte_len, wc_flags }
        ibv_flow_attr { size, priority, num_of_specs, port, flags }
        ibv_flow_spec_eth { size, val, mask }
        ibv_flow_spec_ipv4 { size, val, mask }
        ibv_flow_spec_ipv6 { size, val, mask }
        ibv_flow_spec_tcp_udp { size, val, mask }
        ibv_flow_spec_action_tag { size, tag_id }
    }
}
