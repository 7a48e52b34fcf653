//! The expressions that load something about a packet into a register. The numbers are those of
//! `enum nft_meta_keys`, `enum nft_ct_keys` and so on.

use shunt_netlink::message::Attributes;

use crate::Direction::{In, Out};
use crate::rules::{End, Family, Field, Value};

pub(super) const NFTA_META_KEY: u16 = 2;
pub(super) const NFTA_CT_KEY: u16 = 2;
pub(super) const NFT_META_MARK: u32 = 3;
pub(super) const NFT_CT_MARK: u32 = 3;

const NFTA_PAYLOAD_BASE: u16 = 2;
const NFTA_PAYLOAD_OFFSET: u16 = 3;
const NFTA_PAYLOAD_LEN: u16 = 4;
const NFTA_CT_DIRECTION: u16 = 3;
const NFTA_EXTHDR_TYPE: u16 = 2;
const NFTA_EXTHDR_LEN: u16 = 4;
const NFTA_EXTHDR_FLAGS: u16 = 5;
const NFTA_EXTHDR_OP: u16 = 6;
const NFT_EXTHDR_OP_TCPOPT: u32 = 1;
const NFT_EXTHDR_F_PRESENT: u32 = 1;
const NFTA_FIB_RESULT: u16 = 2;
const NFTA_FIB_FLAGS: u16 = 3;
const NFT_FIB_RESULT_OIF: u32 = 1;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFTA_FIB_F_SADDR: u32 = 0x01;
const NFTA_FIB_F_MARK: u32 = 0x04;
const NFTA_FIB_F_IIF_OR_OIF: u32 = 0x18;
const NFTA_FIB_F_PRESENT: u32 = 0x20;

/// A value and its length in bytes.
pub(super) type Loaded = (Value, usize);

pub(super) fn payload(data: Attributes<'_>) -> Option<Loaded> {
    let offset = data.big_endian(NFTA_PAYLOAD_OFFSET)?.try_into().ok()?;
    let len = data.big_endian(NFTA_PAYLOAD_LEN)?.try_into().ok()?;
    let value = match (data.big_endian(NFTA_PAYLOAD_BASE)?, offset, len) {
        (1, ..) => Field::Network { offset, len }.into(),
        (2, ..) => Field::Transport { offset, len }.into(),
        (0, 12, 2) => Field::EtherType.into(),
        _ => Value::Unknown("payload"),
    };
    Some((value, len.into()))
}

pub(super) fn meta(data: Attributes<'_>) -> Option<Loaded> {
    let (field, len) = match data.big_endian(NFTA_META_KEY)? {
        0 => return Some((Value::Unknown("meta length"), 4)),
        1 => (Field::EtherType, 2),
        NFT_META_MARK => (Field::Mark, 4),
        4 => (Field::InterfaceIndex(In), 4),
        5 => (Field::InterfaceIndex(Out), 4),
        6 => (Field::InterfaceName(In), 16),
        7 => (Field::InterfaceName(Out), 16),
        8 => (Field::InterfaceType(In), 2),
        9 => (Field::InterfaceType(Out), 2),
        10 => (Field::Uid, 4),
        11 => (Field::Gid, 4),
        15 => (Field::Family, 1),
        16 => (Field::Protocol, 1),
        19 => (Field::PacketType, 1),
        // `meta ipsec`: packets that IPsec decrypts are never accelerated.
        25 => return Some((Value::number(0), 1)),
        _ => return None,
    };
    Some((field.into(), len))
}

pub(super) fn connection(data: Attributes<'_>, family: Family) -> Option<Loaded> {
    let of_reply = data.get::<u8>(NFTA_CT_DIRECTION) == Some(1);
    let address = |end| Field::TupleAddress { of_reply, end };
    let (field, len) = match data.big_endian(NFTA_CT_KEY)? {
        // A bridge tracks connections at hooks of its own.
        _ if family == Family::Bridge => return None,
        0 => (Field::ConnectionState, 4),
        1 => (Field::ConnectionDirection, 1),
        2 => (Field::ConnectionStatus, 4),
        NFT_CT_MARK => (Field::ConnectionMark, 4),
        8 => (address(End::Source), family.address_len()),
        9 => (address(End::Destination), family.address_len()),
        11 => (Field::TuplePort { of_reply, end: End::Source }, 2),
        12 => (Field::TuplePort { of_reply, end: End::Destination }, 2),
        19 => (address(End::Source), 4),
        20 => (address(End::Destination), 4),
        21 => (address(End::Source), 16),
        22 => (address(End::Destination), 16),
        _ => return None,
    };
    Some((field.into(), len))
}

/// Whether steady packets can have the option or extension header. Of TCP's options, the segment
/// size, the window scale and the offer of SACK are only on a SYN.
pub(super) fn may_have_extension(data: Attributes<'_>) -> bool {
    data.big_endian(NFTA_EXTHDR_OP) == Some(NFT_EXTHDR_OP_TCPOPT)
        && !matches!(data.get::<u8>(NFTA_EXTHDR_TYPE), Some(2..=4))
}

pub(super) fn extension(data: Attributes<'_>) -> Option<Loaded> {
    let value = match data.big_endian(NFTA_EXTHDR_FLAGS).unwrap_or(0) & NFT_EXTHDR_F_PRESENT {
        _ if may_have_extension(data) => Value::Unknown("tcp option"),
        0 => Value::Absent,
        _ => Value::number(0),
    };
    Some((value, data.big_endian(NFTA_EXTHDR_LEN)? as usize))
}

pub(super) fn fib(data: Attributes<'_>) -> Option<Loaded> {
    let flags = data.big_endian(NFTA_FIB_FLAGS)?;
    let end = if flags & NFTA_FIB_F_SADDR != 0 { End::Source } else { End::Destination };
    let on_interface = flags & NFTA_FIB_F_IIF_OR_OIF != 0;
    let uses_mark = flags & NFTA_FIB_F_MARK != 0;
    let field = match data.big_endian(NFTA_FIB_RESULT)? {
        NFT_FIB_RESULT_OIF if flags & NFTA_FIB_F_PRESENT != 0 => {
            Field::HasRoute { end, on_interface, uses_mark }
        }
        NFT_FIB_RESULT_OIF => Field::RouteInterface { end, on_interface, uses_mark },
        NFT_FIB_RESULT_ADDRTYPE => Field::AddressType { end, on_interface },
        _ => return None,
    };
    Some((field.into(), 4))
}
