//! nftables' messages and expressions, as bytes. Numbers follow `linux/netfilter/nf_tables.h`.

use shunt_netlink::netfilter::{Bytes, Transaction, attribute, nest, number, text};

use super::attributes::*;

/// From `enum nft_meta_keys`.
#[derive(Clone, Copy)]
pub(super) enum Meta {
    EtherType = 1,
    Mark = 3,
    Transport = 16,
    PacketType = 19,
}

/// From `enum nft_payload_bases`.
#[derive(Clone, Copy)]
pub(super) enum Header {
    Ethernet,
    Ip,
    Transport,
}

/// From `enum nft_cmp_ops`.
#[derive(Clone, Copy)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
}

/// From `enum nf_tables_msg_types`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    NewTable = 0,
    NewChain = 3,
    NewRule = 6,
    NewSet = 9,
    NewElement = 12,
    DeleteElement = 14,
}

const VERDICT_REGISTER: u32 = 0;
/// `NFT_REG32_00`. Expressions here name 32-bit registers by their byte offset from this one.
const FIRST_REGISTER: u32 = 8;

/// Changes to one table of the netdev family, which take effect together.
pub(super) struct Batch<'a> {
    table: &'a str,
    messages: Transaction,
}

impl<'a> Batch<'a> {
    pub(super) fn new(table: &'a str) -> Self {
        Self { table, messages: Transaction::default() }
    }

    /// Creates the table, which the kernel deletes when the socket that sends this closes.
    pub(super) fn add_owned_table(&mut self) {
        const OWNER: u32 = 2;
        self.push(Kind::NewTable, &[number(TABLE_FLAGS, OWNER)]);
    }

    pub(super) fn add_chain(&mut self, name: &str) {
        self.push(Kind::NewChain, &[text(CHAIN_NAME, name)]);
    }

    /// Adds a chain that sees an interface's arriving frames before any other.
    pub(super) fn add_ingress_chain(&mut self, name: &str, interface: &str) {
        const INGRESS: u32 = 0;
        let hook = [
            number(HOOK_HOOKNUM, INGRESS),
            number(HOOK_PRIORITY, i32::MIN as u32),
            text(HOOK_DEV, interface),
        ];
        self.push(
            Kind::NewChain,
            &[text(CHAIN_NAME, name), nest(CHAIN_HOOK, &hook), text(CHAIN_TYPE, "filter")],
        );
    }

    pub(super) fn add_set(&mut self, name: &str, key_len: usize) {
        self.push(
            Kind::NewSet,
            &[text(SET_NAME, name), number(SET_KEY_LEN, key_len as u32), number(SET_ID, 0)],
        );
    }

    /// Appends a rule: its expressions run in order until one fails.
    pub(super) fn add_rule(&mut self, chain: &str, expressions: &[Bytes]) {
        self.push(Kind::NewRule, &[text(RULE_CHAIN, chain), nest(RULE_EXPRESSIONS, expressions)]);
    }

    pub(super) fn add_element(&mut self, set: &str, key: &[u8]) {
        self.push(Kind::NewElement, &element(set, key));
    }

    pub(super) fn delete_element(&mut self, set: &str, key: &[u8]) {
        self.push(Kind::DeleteElement, &element(set, key));
    }

    pub(super) fn finish(self) -> Transaction {
        self.messages
    }

    fn push(&mut self, kind: Kind, attributes: &[Bytes]) {
        let flags =
            if kind == Kind::DeleteElement { 0 } else { libc::NLM_F_CREATE | libc::NLM_F_APPEND };
        // Every kind of message gives its table under this same number.
        let body = [text(TABLE_NAME, self.table), attributes.concat()].concat();
        self.messages.push(kind as u16, flags as u16, libc::NFPROTO_NETDEV as u8, &body);
    }
}

pub(super) fn load_meta(to: usize, key: Meta) -> Bytes {
    expression("meta", &[register(META_DREG, to), number(META_KEY, key as u32)])
}

pub(super) fn load_header(to: usize, header: Header, offset: u32, len: u32) -> Bytes {
    let place = [
        number(PAYLOAD_BASE, header as u32),
        number(PAYLOAD_OFFSET, offset),
        number(PAYLOAD_LEN, len),
    ];
    expression("payload", &[register(PAYLOAD_DREG, to), place.concat()])
}

pub(super) fn load_constant(to: usize, bytes: &[u8]) -> Bytes {
    expression("immediate", &[register(IMMEDIATE_DREG, to), value(IMMEDIATE_DATA, bytes)])
}

/// Loads one byte: whether the IPv6 packet has this extension header.
pub(super) fn load_has_extension(extension: u8) -> Bytes {
    const PRESENT: u32 = 1;
    let place =
        [attribute(EXTHDR_TYPE, &[extension]), number(EXTHDR_OFFSET, 0), number(EXTHDR_LEN, 1)];
    expression("exthdr", &[register(EXTHDR_DREG, 0), place.concat(), number(EXTHDR_FLAGS, PRESENT)])
}

/// Keeps these bits of what was loaded.
pub(super) fn mask(bits: [u8; 2]) -> Bytes {
    let registers = [register(BITWISE_SREG, 0), register(BITWISE_DREG, 0)].concat();
    expression(
        "bitwise",
        &[
            registers,
            number(BITWISE_LEN, 2),
            value(BITWISE_MASK, &bits),
            value(BITWISE_XOR, &[0; 2]),
        ],
    )
}

pub(super) fn require(comparison: Comparison, bytes: &[u8]) -> Bytes {
    expression(
        "cmp",
        &[register(CMP_SREG, 0), number(CMP_OP, comparison as u32), value(CMP_DATA, bytes)],
    )
}

pub(super) fn require_member_of(set: &str) -> Bytes {
    expression("lookup", &[text(LOOKUP_SET, set), register(LOOKUP_SREG, 0)])
}

pub(super) fn store_meta(key: Meta, bytes: &[u8]) -> Bytes {
    [
        load_constant(0, bytes),
        expression("meta", &[number(META_KEY, key as u32), register(META_SREG, 0)]),
    ]
    .concat()
}

pub(super) fn accept() -> Bytes {
    verdict(&[number(VERDICT_CODE, libc::NF_ACCEPT as u32)])
}

pub(super) fn go_to(chain: &str) -> Bytes {
    verdict(&[number(VERDICT_CODE, libc::NFT_GOTO as u32), text(VERDICT_CHAIN, chain)])
}

fn verdict(code_and_chain: &[Bytes]) -> Bytes {
    expression(
        "immediate",
        &[
            number(IMMEDIATE_DREG, VERDICT_REGISTER),
            nest(IMMEDIATE_DATA, &[nest(DATA_VERDICT, code_and_chain)]),
        ],
    )
}

fn expression(name: &str, attributes: &[Bytes]) -> Bytes {
    nest(LIST_ELEM, &[text(EXPR_NAME, name), nest(EXPR_DATA, attributes)])
}

fn element(set: &str, key: &[u8]) -> [Bytes; 2] {
    [
        text(SET_ELEM_LIST_SET, set),
        nest(SET_ELEM_LIST_ELEMENTS, &[nest(LIST_ELEM, &[value(SET_ELEM_KEY, key)])]),
    ]
}

fn register(kind: u16, offset: usize) -> Bytes {
    number(kind, FIRST_REGISTER + offset as u32 / 4)
}

fn value(kind: u16, bytes: &[u8]) -> Bytes {
    nest(kind, &[attribute(DATA_VALUE, bytes)])
}
