//! The one form into which every kind of rule is read. It follows nftables, with expression trees
//! in place of registers.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::bits::{WIDTH, padded};
use crate::ipset::IpsetMatch;
use crate::nftables::Set;
use crate::{Direction, Objection, ObjectionKind};

/// The name of a table, a chain or a set.
pub(crate) type Name = Arc<[u8]>;

// The bits of `Field::ConnectionState`.
pub(crate) const INVALID: u32 = 0x01;
pub(crate) const ESTABLISHED: u32 = 0x02;
pub(crate) const RELATED: u32 = 0x04;
pub(crate) const NEW: u32 = 0x08;
pub(crate) const UNTRACKED: u32 = 0x40;

/// The packets that a table sees: `NFPROTO_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Family {
    Inet = 1,
    Ipv4 = 2,
    Arp = 3,
    Netdev = 5,
    Bridge = 7,
    Ipv6 = 10,
}

impl Family {
    pub(crate) fn from_number(number: u8) -> Option<Self> {
        let all = [Self::Inet, Self::Ipv4, Self::Arp, Self::Netdev, Self::Bridge, Self::Ipv6];
        all.into_iter().find(|&family| family as u8 == number)
    }

    pub(crate) fn address_len(self) -> usize {
        if self == Self::Ipv4 { 4 } else { 16 }
    }
}

/// The hooks that a local flow passes, in the order in which it passes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Hook {
    Ingress,
    BridgePrerouting,
    BridgeInput,
    Prerouting,
    Input,
    Output,
    Postrouting,
    BridgeOutput,
    BridgePostrouting,
    Egress,
}

impl Hook {
    /// From the kernel's number. `None` for forwarding and ARP.
    pub(crate) fn new(family: Family, number: u32) -> Option<Self> {
        Some(match (family, number) {
            (Family::Arp, _) => return None,
            (Family::Netdev, 0) | (Family::Inet, 5) => Self::Ingress,
            (Family::Netdev, _) => Self::Egress,
            (Family::Bridge, 0) => Self::BridgePrerouting,
            (Family::Bridge, 1) => Self::BridgeInput,
            (Family::Bridge, 3) => Self::BridgeOutput,
            (Family::Bridge, 4) => Self::BridgePostrouting,
            (_, 0) => Self::Prerouting,
            (_, 1) => Self::Input,
            (_, 3) => Self::Output,
            (_, 4) => Self::Postrouting,
            _ => return None,
        })
    }

    pub(crate) fn direction(self) -> Direction {
        if self <= Self::Input { Direction::In } else { Direction::Out }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Table {
    pub(crate) family: Family,
    /// How its tool names it, such as `nft inet filter`.
    pub(crate) label: String,
    /// What its tool calls a rule's number.
    pub(crate) numbering: &'static str,
    pub(crate) is_dormant: bool,
    pub(crate) chains: HashMap<Name, Arc<Chain>>,
    /// The named sets that rules look up.
    pub(crate) sets: HashMap<Name, Arc<Set>>,
    /// The sets that packets add to or delete from.
    pub(crate) written_sets: HashSet<Name>,
}

impl Table {
    pub(crate) fn new(family: Family, label: String, numbering: &'static str) -> Self {
        let (chains, sets, written_sets) = Default::default();
        Self { family, label, numbering, is_dormant: false, chains, sets, written_sets }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Chain {
    pub(crate) name: Name,
    pub(crate) base: Option<Base>,
    pub(crate) rules: Box<[Rule]>,
    pub(crate) needs: Needs,
}

/// Where a base chain is attached.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Base {
    pub(crate) hook: Hook,
    pub(crate) priority: i32,
    pub(crate) role: Role,
    /// Whether its policy is to drop.
    pub(crate) drops: bool,
    /// For ingress and egress: what the interface's name, with its terminator, must start with.
    pub(crate) devices: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Filter,
    /// Only a connection's first packet passes it.
    Nat,
    /// A packet whose mark it changes is routed again.
    Route,
}

impl Base {
    /// NAT chains run inside the kernel's own NAT hooks, whatever priority they declare.
    pub(crate) fn new(hook: Hook, priority: i32, role: Role, drops: bool) -> Self {
        let priority = match (role, hook) {
            (Role::Nat, Hook::Prerouting | Hook::Output) => -100,
            (Role::Nat, _) => 100,
            _ => priority,
        };
        Self { hook, priority, role, drops, devices: Vec::new() }
    }
}

/// What some rules need of the kernel, whether or not a packet reaches them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Needs {
    pub(crate) tracking: bool,
    pub(crate) routes: bool,
    pub(crate) sets_connection_mark: bool,
}

impl Needs {
    pub(crate) fn add(&mut self, other: Self) {
        self.tracking |= other.tracking;
        self.routes |= other.routes;
        self.sets_connection_mark |= other.sets_connection_mark;
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) number: u64,
    pub(crate) steps: Box<[Step]>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Ends the rule unless the test holds.
    Match(Test),
    Verdict(Verdict),
    /// Takes the verdict from a map, or ends the rule if the key is not in it.
    Dispatch(Box<Lookup>),
    SetMark(Value),
    SetConnectionMark(Value),
    Untrack,
    /// Adds to a set, or deletes from it.
    WriteSet(Name),
    /// A statement that accelerated packets would escape, with the word for it.
    Object(ObjectionKind, Box<str>),
}

impl Step {
    pub(crate) fn varies(word: &str) -> Self {
        Self::Object(ObjectionKind::Varies, word.into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Verdict {
    Accept,
    /// With the word that the tool uses, such as `drop` or `REJECT`.
    Drop(&'static str),
    Queue,
    Continue,
    Return,
    Jump(Name),
    Goto(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Test {
    Always(bool),
    /// It may hold for some packets only, or is not understood. The word says what it is.
    Unknown(Box<str>),
    /// Compares the first `len` bytes. It fails if the value is absent, even when inverted.
    Range {
        of: Value,
        len: u8,
        low: [u8; WIDTH],
        high: [u8; WIDTH],
        inverted: bool,
    },
    InSet {
        lookup: Box<Lookup>,
        inverted: bool,
    },
    InIpset(IpsetMatch),
    Not(Box<Test>),
    All(Box<[Test]>),
    Any(Box<[Test]>),
}

impl Test {
    pub(crate) fn within(of: impl Into<Value>, low: &[u8], high: &[u8]) -> Self {
        let len = low.len().min(WIDTH) as u8;
        Self::Range { of: of.into(), len, low: padded(low), high: padded(high), inverted: false }
    }

    pub(crate) fn equals(of: impl Into<Value>, value: &[u8]) -> Self {
        Self::within(of, value, value)
    }

    /// Whether the bits of `mask` are the same as in `value`.
    pub(crate) fn masked(of: impl Into<Value>, mask: &[u8], value: &[u8]) -> Self {
        if mask.iter().all(|&byte| byte == 0) {
            return Self::Always(true);
        }
        let value: Vec<u8> = value.iter().zip(mask).map(|(value, mask)| value & mask).collect();
        if mask.iter().all(|&byte| byte == 0xff) {
            return Self::equals(of, &value);
        }
        Self::equals(of.into().with(Operator::And, Value::constant(mask)), &value)
    }

    /// Whether a 32-bit number has any of these bits.
    pub(crate) fn has_any(of: Field, bits: u32) -> Self {
        let masked = Value::from(of).with(Operator::And, Value::number(bits));
        Self::within(masked, &[0, 0, 0, 1], &[0xff; 4])
    }

    pub(crate) fn inverted_if(self, inverted: bool) -> Self {
        match self {
            _ if !inverted => self,
            Self::Always(holds) => Self::Always(!holds),
            _ => Self::Not(self.into()),
        }
    }

    pub(crate) fn all(tests: impl IntoIterator<Item = Self>) -> Self {
        let tests: Vec<_> = tests.into_iter().filter(|test| *test != Self::Always(true)).collect();
        match <[Self; 1]>::try_from(tests) {
            Ok([only]) => only,
            Err(none) if none.is_empty() => Self::Always(true),
            Err(tests) => Self::All(tests.into()),
        }
    }

    pub(crate) fn any(tests: impl IntoIterator<Item = Self>) -> Self {
        Self::Any(tests.into_iter().collect())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lookup {
    pub(crate) set: SetRef,
    /// The parts of the key with their lengths. Each is padded to four bytes.
    pub(crate) key: Box<[(Value, u8)]>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SetRef {
    Named(Name),
    /// It belongs to the rule, and never changes.
    Anonymous(Arc<Set>),
}

/// A string of bytes, laid out as nftables would have it in a register.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Field(Field),
    Constant([u8; WIDTH]),
    /// It differs from packet to packet, or is not understood. The word says what it is.
    Unknown(&'static str),
    /// Steady packets have no such thing.
    Absent,
    Binary(Operator, Box<[Value; 2]>),
    /// Shifts a 32-bit number; to the right if `left` is negative.
    Shift {
        of: Box<Value>,
        left: i8,
    },
    /// Converts each `size` bytes between the host's byte order and the network's.
    Swap {
        of: Box<Value>,
        size: u8,
    },
    Mapped(Box<Lookup>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    And,
    Or,
    Xor,
}

impl Value {
    pub(crate) fn constant(bytes: &[u8]) -> Self {
        Self::Constant(padded(bytes))
    }

    pub(crate) fn number(number: u32) -> Self {
        Self::constant(&number.to_ne_bytes())
    }

    pub(crate) fn with(self, operator: Operator, other: Self) -> Self {
        match operator {
            Operator::Or | Operator::Xor if other == Self::number(0) => self,
            _ => Self::Binary(operator, [self, other].into()),
        }
    }
}

impl From<Field> for Value {
    fn from(field: Field) -> Self {
        Self::Field(field)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum End {
    Source,
    Destination,
}

impl End {
    pub(crate) fn opposite(self) -> Self {
        if self == Self::Source { Self::Destination } else { Self::Source }
    }
}

/// Something about a packet. Numbers that are not in its headers are in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Field {
    Network {
        offset: u16,
        len: u8,
    },
    Transport {
        offset: u16,
        len: u8,
    },
    Address(End),
    Port(End),
    Family,
    EtherType,
    Protocol,
    PacketType,
    Mark,
    Uid,
    Gid,
    /// Of the interface that a packet in this direction uses; zero for the other direction.
    InterfaceIndex(Direction),
    InterfaceName(Direction),
    InterfaceType(Direction),
    /// One byte: whether the flow's interface is a bridge, or lies on one.
    IsBridged,
    ConnectionState,
    ConnectionStatus,
    ConnectionMark,
    /// One byte: whether the packet is a reply.
    ConnectionDirection,
    /// Of the connection's original tuple, or of that of its replies.
    TupleAddress {
        of_reply: bool,
        end: End,
    },
    TuplePort {
        of_reply: bool,
        end: End,
    },
    /// The `RTN_*` type of an address. If it is `on_interface`, other interfaces' are not local.
    AddressType {
        end: End,
        on_interface: bool,
    },
    /// The index of the interface that leads to an address, or zero. If it is `on_interface`, only
    /// the packet's own counts.
    RouteInterface {
        end: End,
        on_interface: bool,
        uses_mark: bool,
    },
    /// One byte: whether there is such an interface.
    HasRoute {
        end: End,
        on_interface: bool,
        uses_mark: bool,
    },
}

/// Something outside netfilter's tables that objects to the packets which match a test.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Check {
    pub(crate) direction: Direction,
    pub(crate) test: Test,
    pub(crate) objection: Objection,
}

impl Check {
    /// Objects to every packet in one direction.
    pub(crate) fn always(direction: Direction, rule: String) -> Self {
        Self { direction, test: Test::Always(true), objection: Objection::varies(rule) }
    }
}
