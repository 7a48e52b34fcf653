//! nftables' messages and expressions, as bytes. Numbers follow `linux/netfilter/nf_tables.h`.

use shunt_netlink::netfilter::{Bytes, Transaction, attribute, nest, number, text};

/// From `enum nft_meta_keys`.
#[derive(Clone, Copy)]
pub(super) enum Meta {
    Length = 0,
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
    Below,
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
        self.push(Kind::NewTable, &[number(2, OWNER)]);
    }

    pub(super) fn add_chain(&mut self, name: &str) {
        self.push(Kind::NewChain, &[text(3, name)]);
    }

    /// Adds a chain that sees an interface's arriving frames before any other.
    pub(super) fn add_ingress_chain(&mut self, name: &str, interface: &str) {
        const INGRESS: u32 = 0;
        let hook = [number(1, INGRESS), number(2, i32::MIN as u32), text(3, interface)];
        self.push(Kind::NewChain, &[text(3, name), nest(4, &hook), text(7, "filter")]);
    }

    pub(super) fn add_set(&mut self, name: &str, key_len: usize) {
        self.push(Kind::NewSet, &[text(2, name), number(5, key_len as u32), number(10, 0)]);
    }

    /// Appends a rule: its expressions run in order until one fails.
    pub(super) fn add_rule(&mut self, chain: &str, expressions: &[Bytes]) {
        self.push(Kind::NewRule, &[text(2, chain), nest(4, expressions)]);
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
        let body = [text(1, self.table), attributes.concat()].concat();
        self.messages.push(kind as u16, flags as u16, libc::NFPROTO_NETDEV as u8, &body);
    }
}

pub(super) fn load_meta(to: usize, key: Meta) -> Bytes {
    expression("meta", &[register(1, to), number(2, key as u32)])
}

pub(super) fn load_header(to: usize, header: Header, offset: u32, len: u32) -> Bytes {
    let place = [number(2, header as u32), number(3, offset), number(4, len)];
    expression("payload", &[register(1, to), place.concat()])
}

pub(super) fn load_constant(to: usize, bytes: &[u8]) -> Bytes {
    expression("immediate", &[register(1, to), value(2, bytes)])
}

/// Loads one byte: whether the IPv6 packet has this extension header.
pub(super) fn load_has_extension(extension: u8) -> Bytes {
    const PRESENT: u32 = 1;
    let place = [attribute(2, &[extension]), number(3, 0), number(4, 1)];
    expression("exthdr", &[register(1, 0), place.concat(), number(5, PRESENT)])
}

/// Keeps these bits of what was loaded.
pub(super) fn mask(bits: [u8; 2]) -> Bytes {
    let registers = [register(1, 0), register(2, 0)].concat();
    expression("bitwise", &[registers, number(3, 2), value(4, &bits), value(5, &[0; 2])])
}

/// Makes a loaded 32-bit number big-endian, as [`Comparison::Below`] needs.
pub(super) fn to_big_endian() -> Bytes {
    const HOST_TO_NETWORK: u32 = 1;
    let registers = [register(1, 0), register(2, 0)].concat();
    expression("byteorder", &[registers, number(3, HOST_TO_NETWORK), number(4, 4), number(5, 4)])
}

pub(super) fn require(comparison: Comparison, bytes: &[u8]) -> Bytes {
    expression("cmp", &[register(1, 0), number(2, comparison as u32), value(3, bytes)])
}

pub(super) fn require_member_of(set: &str) -> Bytes {
    expression("lookup", &[text(1, set), register(2, 0)])
}

pub(super) fn store_meta(key: Meta, bytes: &[u8]) -> Bytes {
    [load_constant(0, bytes), expression("meta", &[number(2, key as u32), register(3, 0)])].concat()
}

pub(super) fn accept() -> Bytes {
    verdict(&[number(1, libc::NF_ACCEPT as u32)])
}

pub(super) fn go_to(chain: &str) -> Bytes {
    verdict(&[number(1, libc::NFT_GOTO as u32), text(2, chain)])
}

fn verdict(code_and_chain: &[Bytes]) -> Bytes {
    expression("immediate", &[number(1, VERDICT_REGISTER), nest(2, &[nest(2, code_and_chain)])])
}

fn expression(name: &str, attributes: &[Bytes]) -> Bytes {
    nest(1, &[text(1, name), nest(2, attributes)])
}

fn element(set: &str, key: &[u8]) -> [Bytes; 2] {
    [text(2, set), nest(3, &[nest(1, &[value(1, key)])])]
}

fn register(kind: u16, offset: usize) -> Bytes {
    number(kind, FIRST_REGISTER + offset as u32 / 4)
}

fn value(kind: u16, bytes: &[u8]) -> Bytes {
    nest(kind, &[attribute(1, bytes)])
}
