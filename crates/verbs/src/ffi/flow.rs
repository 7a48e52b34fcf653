//! Flow rules (`infiniband/verbs.h`). Values and masks are in network order.

c_interface! {
    struct ibv_flow { _mask_and_context: [usize; 2], handle: u32, _rest: () }
    struct ibv_flow_attr {
        _mask_and_type: [u32; 2],
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        _padding: u16,
        flags: u32,
    }
    struct ibv_flow_eth_filter {
        dst_mac: [u8; 6],
        _source: [u8; 6],
        ether_type: u16,
        vlan_tag: u16,
    }
    struct ibv_flow_spec_eth {
        kind as "type": u32,
        size: u16,
        val: ibv_flow_eth_filter,
        mask: ibv_flow_eth_filter,
        _padding: u16,
    }
    struct ibv_flow_ipv4_filter { src_ip: [u8; 4], dst_ip: [u8; 4] }
    struct ibv_flow_spec_ipv4 {
        kind as "type": u32,
        size: u16,
        _padding: u16,
        val: ibv_flow_ipv4_filter,
        mask: ibv_flow_ipv4_filter,
    }
    struct ibv_flow_ipv6_filter { src_ip: [u8; 16], dst_ip: [u8; 16], _other_fields: [u32; 2] }
    struct ibv_flow_spec_ipv6 {
        kind as "type": u32,
        size: u16,
        _padding: u16,
        val: ibv_flow_ipv6_filter,
        mask: ibv_flow_ipv6_filter,
    }
    struct ibv_flow_tcp_udp_filter { dst_port: u16, src_port: u16 }
    struct ibv_flow_spec_tcp_udp {
        kind as "type": u32,
        size: u16,
        val: ibv_flow_tcp_udp_filter,
        mask: ibv_flow_tcp_udp_filter,
        _padding: u16,
    }
    struct ibv_flow_spec_action_tag { kind as "type": u32, size: u16, _padding: u16, tag_id: u32 }

    const IBV_FLOW_ATTR_FLAGS_DONT_TRAP: u32 = 1 << 1;
    const IBV_FLOW_SPEC_ETH: u32 = 0x20;
    const IBV_FLOW_SPEC_IPV4: u32 = 0x30;
    const IBV_FLOW_SPEC_IPV6: u32 = 0x31;
    const IBV_FLOW_SPEC_TCP: u32 = 0x40;
    const IBV_FLOW_SPEC_UDP: u32 = 0x41;
    const IBV_FLOW_SPEC_ACTION_TAG: u32 = 0x1000;
}
