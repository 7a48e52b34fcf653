//! The header fields that a flow rule compares (`fte_match_set_lyr_2_4` in Linux's `mlx5_ifc.h`).

use core::mem::offset_of;

use zerocopy::big_endian::U16;

/// A rule's mask, or its values. An IPv4 address takes the last four bytes of its field.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are those of the packet's headers")]
pub struct HeaderMatch {
    pub source_mac: [u8; 6],
    pub ether_type: U16,
    pub destination_mac: [u8; 6],
    pub vlan: U16,
    pub protocol: u8,
    pub traffic_class: u8,
    /// Which tags the frame has, and then its fragment bit, IP version and TCP flags.
    pub flags: U16,
    /// Source, then destination.
    pub tcp_ports: [U16; 2],
    pub hop_limit: [u8; 4],
    pub udp_ports: [U16; 2],
    pub source: [u8; 16],
    pub destination: [u8; 16],
}

impl HeaderMatch {
    /// The flag of a frame with an 802.1Q tag (`cvlan_tag`).
    pub const TAGGED: u16 = 0x8000;
    /// The bit of `match_criteria_enable` that selects these fields of the outer headers.
    pub const OUTER: u8 = 1;
}

const _: () = {
    assert!(size_of::<HeaderMatch>() * 8 == 0x200);
    assert!(offset_of!(HeaderMatch, destination_mac) * 8 == 0x40);
    assert!(offset_of!(HeaderMatch, protocol) * 8 == 0x80);
    assert!(offset_of!(HeaderMatch, flags) * 8 == 0x90);
    assert!(offset_of!(HeaderMatch, tcp_ports) * 8 == 0xa0);
    assert!(offset_of!(HeaderMatch, udp_ports) * 8 == 0xe0);
    assert!(offset_of!(HeaderMatch, destination) * 8 == 0x180);
};
