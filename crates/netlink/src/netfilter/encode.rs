//! nftables' messages and expressions, as bytes. Numbers follow `linux/netfilter/nf_tables.h`.

use super::attributes::*;
use super::{Bytes, Transaction, attribute, nest, number, text};

/// From `enum nft_meta_keys`.
#[derive(Clone, Copy)]
pub enum Meta {
    /// The frame's protocol.
    EtherType = 1,
    /// The packet's mark.
    Mark = 3,
    /// The IP protocol.
    Transport = 16,
    /// Whom the frame is addressed to.
    PacketType = 19,
}

/// From `enum nft_payload_bases`.
#[derive(Clone, Copy)]
pub enum Header {
    /// The link layer's.
    Ethernet,
    /// IPv4's or IPv6's.
    Ip,
    /// TCP's or UDP's.
    Transport,
}

/// From `enum nft_cmp_ops`.
#[derive(Clone, Copy)]
pub enum Comparison {
    /// All bytes are the same.
    Equal,
    /// Some byte differs.
    NotEqual,
}

/// From `enum nf_tables_msg_types`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    NewTable = 0,
    DeleteTable = 2,
    NewChain = 3,
    NewRule = 6,
    NewSet = 9,
    NewElement = 12,
    DeleteElement = 14,
}

const VERDICT_REGISTER: u32 = 0;
/// `NFT_REG32_00`. Expressions here name 32-bit registers by their byte offset from this one.
const FIRST_REGISTER: u32 = 8;

/// Changes to one table, which take effect together.
pub struct Batch<'a> {
    family: u8,
    table: &'a str,
    messages: Transaction,
}

impl<'a> Batch<'a> {
    /// `family` is an `NFPROTO_*` number.
    pub fn new(family: i32, table: &'a str) -> Self {
        Self { family: family as u8, table, messages: Transaction::default() }
    }

    /// Creates the table, which the kernel deletes when the socket that sends this closes.
    pub fn add_owned_table(&mut self) {
        const OWNER: u32 = 2;
        self.push(Kind::NewTable, &[number(TABLE_FLAGS, OWNER)]);
    }

    pub(super) fn delete_table(&mut self) {
        self.push(Kind::DeleteTable, &[]);
    }

    /// Adds a chain that only a jump reaches.
    pub fn add_chain(&mut self, name: &str) {
        self.push(Kind::NewChain, &[text(CHAIN_NAME, name)]);
    }

    /// Adds a chain that sees an interface's arriving frames before any other.
    pub fn add_ingress_chain(&mut self, name: &str, interface: &str) {
        const INGRESS: u32 = 0;
        self.add_first_chain(name, INGRESS, text(HOOK_DEV, interface));
    }

    /// Adds a chain that sees the host's own outgoing packets before any other.
    pub(super) fn add_output_chain(&mut self, name: &str) {
        self.add_first_chain(name, libc::NF_INET_LOCAL_OUT as u32, Bytes::new());
    }

    fn add_first_chain(&mut self, name: &str, hook: u32, device: Bytes) {
        let hook = [number(HOOK_HOOKNUM, hook), number(HOOK_PRIORITY, i32::MIN as u32), device];
        self.push(
            Kind::NewChain,
            &[text(CHAIN_NAME, name), nest(CHAIN_HOOK, &hook), text(CHAIN_TYPE, "filter")],
        );
    }

    /// Adds an empty set.
    pub fn add_set(&mut self, name: &str, key_len: usize) {
        self.push(
            Kind::NewSet,
            &[text(SET_NAME, name), number(SET_KEY_LEN, key_len as u32), number(SET_ID, 0)],
        );
    }

    /// Appends a rule: its expressions run in order until one fails.
    pub fn add_rule(&mut self, chain: &str, expressions: &[Bytes]) {
        self.push(Kind::NewRule, &[text(RULE_CHAIN, chain), nest(RULE_EXPRESSIONS, expressions)]);
    }

    /// Adds a key to a set.
    pub fn add_element(&mut self, set: &str, key: &[u8]) {
        self.push(Kind::NewElement, &element(set, key));
    }

    /// Removes a key from a set.
    pub fn delete_element(&mut self, set: &str, key: &[u8]) {
        self.push(Kind::DeleteElement, &element(set, key));
    }

    /// The changes, ready to commit.
    pub fn finish(self) -> Transaction {
        self.messages
    }

    fn push(&mut self, kind: Kind, attributes: &[Bytes]) {
        let deletes = matches!(kind, Kind::DeleteTable | Kind::DeleteElement);
        let flags = if deletes { 0 } else { libc::NLM_F_CREATE | libc::NLM_F_APPEND };
        // Every kind of message gives its table under this same number.
        let body = [text(TABLE_NAME, self.table), attributes.concat()].concat();
        self.messages.push(kind as u16, flags as u16, self.family, &body);
    }
}

/// Loads a fact about the packet.
pub fn load_meta(to: usize, key: Meta) -> Bytes {
    expression("meta", &[register(META_DREG, to), number(META_KEY, key as u32)])
}

/// Loads bytes of the packet.
pub fn load_header(to: usize, header: Header, offset: u32, len: u32) -> Bytes {
    let place = [
        number(PAYLOAD_BASE, header as u32),
        number(PAYLOAD_OFFSET, offset),
        number(PAYLOAD_LEN, len),
    ];
    expression("payload", &[register(PAYLOAD_DREG, to), place.concat()])
}

/// Loads these bytes.
pub fn load_constant(to: usize, bytes: &[u8]) -> Bytes {
    expression("immediate", &[register(IMMEDIATE_DREG, to), value(IMMEDIATE_DATA, bytes)])
}

/// Loads one byte: whether the IPv6 packet has this extension header.
pub fn load_has_extension(extension: u8) -> Bytes {
    const PRESENT: u32 = 1;
    let place =
        [attribute(EXTHDR_TYPE, &[extension]), number(EXTHDR_OFFSET, 0), number(EXTHDR_LEN, 1)];
    expression("exthdr", &[register(EXTHDR_DREG, 0), place.concat(), number(EXTHDR_FLAGS, PRESENT)])
}

/// Keeps these bits of what was loaded.
pub fn mask(bits: [u8; 2]) -> Bytes {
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

/// Ends the rule unless what was loaded compares so with `bytes`.
pub fn require(comparison: Comparison, bytes: &[u8]) -> Bytes {
    expression(
        "cmp",
        &[register(CMP_SREG, 0), number(CMP_OP, comparison as u32), value(CMP_DATA, bytes)],
    )
}

/// Ends the rule unless what was loaded is in the set.
pub fn require_member_of(set: &str) -> Bytes {
    expression("lookup", &[text(LOOKUP_SET, set), register(LOOKUP_SREG, 0)])
}

/// Changes a fact about the packet.
pub fn store_meta(key: Meta, bytes: &[u8]) -> Bytes {
    [
        load_constant(0, bytes),
        expression("meta", &[number(META_KEY, key as u32), register(META_SREG, 0)]),
    ]
    .concat()
}

/// Lets the packet pass this chain.
pub fn accept() -> Bytes {
    verdict(&[number(VERDICT_CODE, libc::NF_ACCEPT as u32)])
}

pub(super) fn discard() -> Bytes {
    verdict(&[number(VERDICT_CODE, libc::NF_DROP as u32)])
}

/// Continues in another chain.
pub fn go_to(chain: &str) -> Bytes {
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
