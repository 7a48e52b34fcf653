//! Evaluates tests and values for a packet of which only some bits are known.

use std::net::IpAddr;

use shunt_sys::Errno;

use super::packet::{Packet, State, Tracked};
use crate::bits::{Bits, Truth};
use crate::interfaces::Device;
use crate::questions::Questions;
use crate::routes::{RTN_LOCAL, RTN_MULTICAST, RTN_UNICAST, RTN_UNREACHABLE, RouteQuestion};
use crate::rules::{End, Family, Field, Operator, Table, Test, Value};
use crate::{Direction, Policy};

const PACKET_HOST: u8 = 0;
const PACKET_MULTICAST: u8 = 2;

/// Everything that a test can look at, apart from the packet's [`State`].
pub(super) struct Evaluator<'a> {
    pub(super) policy: &'a Policy,
    pub(super) questions: &'a mut Questions,
    pub(super) packet: &'a Packet,
    pub(super) tracked: &'a Tracked,
    /// The interface that the packet is on; `None` if the policy does not know it.
    pub(super) device: Option<&'a Device>,
    /// The table whose sets are meant.
    pub(super) table: Option<&'a Table>,
}

/// Bits, with the word for why some are unknown unless that is only the flow's wildcards.
#[derive(Clone, Copy)]
pub(super) struct Evaluated {
    pub(super) bits: Bits,
    pub(super) cause: Option<&'static str>,
}

impl From<Bits> for Evaluated {
    fn from(bits: Bits) -> Self {
        Self { bits, cause: None }
    }
}

impl Evaluated {
    pub(super) fn unknown(cause: Option<&'static str>) -> Self {
        Self { bits: Bits::UNKNOWN, cause }
    }

    fn map(self, change: impl FnOnce(Bits) -> Bits) -> Self {
        Self { bits: change(self.bits), ..self }
    }
}

impl<'a> Evaluator<'a> {
    pub(super) fn test(&mut self, test: &'a Test, state: &State) -> Truth<'a> {
        match test {
            Test::Always(holds) => Truth::new(Some(*holds), None),
            Test::Unknown(word) => Truth::Maybe(Some(word)),
            Test::Range { of, len, low, high, inverted } => match self.value(of, state) {
                None => Truth::No,
                Some(Evaluated { bits, cause }) => {
                    let holds = bits.prefix((*len).into()).is_within(*low, *high);
                    Truth::new(holds, cause).inverted_if(*inverted)
                }
            },
            Test::InSet { lookup, inverted } => self.is_in_set(lookup, *inverted, state),
            Test::InIpset(wanted) => self.is_in_ipset(*wanted),
            Test::Not(test) => !self.test(test, state),
            Test::All(tests) => Truth::all(tests.iter().map(|test| self.test(test, state))),
            Test::Any(tests) => Truth::any(tests.iter().map(|test| self.test(test, state))),
        }
    }

    /// `None` if the packet has no such thing, which ends the rule.
    pub(super) fn value(&mut self, value: &'a Value, state: &State) -> Option<Evaluated> {
        Some(match value {
            Value::Field(field) => return self.field(*field, state),
            Value::Constant(bytes) => Bits::of(bytes).into(),
            Value::Unknown(word) => Evaluated::unknown(Some(word)),
            Value::Absent => return None,
            Value::Binary(operator, operands) => {
                let (a, b) = (self.value(&operands[0], state)?, self.value(&operands[1], state)?);
                let bits = match operator {
                    Operator::And => a.bits & b.bits,
                    Operator::Or => a.bits | b.bits,
                    Operator::Xor => a.bits ^ b.bits,
                };
                Evaluated { bits, cause: a.cause.or(b.cause) }
            }
            Value::Shift { of, left } => self.value(of, state)?.map(|bits| shift(bits, *left)),
            Value::Swap { of, size } => self.value(of, state)?.map(|bits| swap(bits, *size)),
            Value::Mapped(lookup) => return self.mapped(lookup, state),
        })
    }

    fn field(&mut self, field: Field, state: &State) -> Option<Evaluated> {
        let packet = self.packet;
        let entry = || state.connection.has_entry().then_some(state.connection);
        // A tuple has the packet's own ends if it is that of the packet's direction.
        let in_packet = |of_reply, end: End| {
            entry().map(|entry| if entry.is_reply() == of_reply { end } else { end.opposite() })
        };
        let bits = match field {
            Field::Network { offset, len } => return Some(self.header(offset.into(), len)),
            Field::Transport { offset, len } => {
                return Some(self.header(packet.transport_offset() + usize::from(offset), len));
            }
            Field::Address(end) => packet.address_bits(end),
            Field::Port(end) => packet.port_bits(end),
            Field::Family => Bits::of(&[packet.family as u8]),
            Field::EtherType if packet.family == Family::Ipv4 => Bits::of(&[0x08, 0x00]),
            Field::EtherType => Bits::of(&[0x86, 0xdd]),
            Field::Protocol => Bits::of(&[packet.protocol]),
            Field::PacketType => match (packet.address(End::Destination), packet.direction) {
                (Some(address), _) if !address.is_multicast() => Bits::of(&[PACKET_HOST]),
                (Some(_), Direction::In) => Bits::of(&[PACKET_MULTICAST]),
                _ => Bits::UNKNOWN.prefix(1),
            },
            Field::Mark => state.mark,
            Field::Uid => Bits::number(packet.owner.map(|(uid, _)| uid)),
            Field::Gid => Bits::number(packet.owner.map(|(_, gid)| gid)),
            Field::InterfaceIndex(side) | Field::InterfaceName(side)
                if side != packet.direction =>
            {
                Bits::ZERO
            }
            Field::InterfaceType(side) if side != packet.direction => return None,
            Field::InterfaceIndex(_) => Bits::number(Some(self.interface_index())),
            Field::InterfaceName(_) => self.of_device(|device| Bits::of(&device.name)),
            Field::InterfaceType(_) => {
                self.of_device(|device| Bits::of(&device.hardware.to_ne_bytes()))
            }
            Field::IsBridged => {
                self.policy.interface(packet.interface).map_or(Bits::UNKNOWN, |used| {
                    Bits::of(&[used.beneath.iter().any(|device| device.is_bridge_port).into()])
                })
            }
            Field::ConnectionState => Bits::number(Some(state.connection.state())),
            Field::ConnectionStatus => entry().map(|_| self.tracked.status)?,
            Field::ConnectionMark => entry().map(|_| state.connection_mark)?,
            Field::ConnectionDirection => Bits::of(&[entry()?.is_reply().into()]),
            Field::TupleAddress { of_reply, end } => packet.address_bits(in_packet(of_reply, end)?),
            Field::TuplePort { of_reply, end } => packet.port_bits(in_packet(of_reply, end)?),
            Field::AddressType { end, on_interface } => {
                Bits::number(self.address_type(end, on_interface).map(u32::from))
            }
            Field::RouteInterface { end, on_interface, uses_mark } => {
                match self.interfaces_to(end, on_interface, uses_mark, state).as_deref() {
                    Some([]) => Bits::ZERO,
                    Some(&[only]) => Bits::number(Some(only)),
                    _ => Bits::number(None),
                }
            }
            Field::HasRoute { end, on_interface, uses_mark } => {
                let interfaces = self.interfaces_to(end, on_interface, uses_mark, state);
                interfaces
                    .map_or(Bits::partly(&[], &[1]), |all| Bits::of(&[(!all.is_empty()).into()]))
            }
        };
        Some(bits.into())
    }

    fn header(&self, offset: usize, len: u8) -> Evaluated {
        let (bits, varies) = self.packet.bytes(offset, len.into());
        Evaluated { bits, cause: varies.then_some("header field") }
    }

    fn interface_index(&self) -> u32 {
        self.device.map_or(self.packet.interface, |device| device.index)
    }

    fn of_device(&self, read: impl FnOnce(&Device) -> Bits) -> Bits {
        self.device.map_or(Bits::UNKNOWN, read)
    }

    fn route_question(&self, destination: IpAddr) -> RouteQuestion {
        let is_scoped = matches!(destination, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let scope = is_scoped.then_some(self.packet.interface);
        RouteQuestion { scope, ..RouteQuestion::to(destination) }
    }

    fn address_type(&mut self, end: End, on_interface: bool) -> Option<u8> {
        let address = self.packet.address(end)?;
        if address.is_multicast() {
            return Some(RTN_MULTICAST);
        }
        match self.questions.route(self.route_question(address)) {
            Ok(route) if !on_interface || route.kind == RTN_UNICAST => Some(route.kind),
            Ok(route) if route.interfaces.contains(&self.interface_index()) => Some(route.kind),
            // IPv4 looks only at the local table, and calls everything else unicast.
            Ok(_) if address.is_ipv4() => Some(RTN_UNICAST),
            Err(error) if address.is_ipv4() && is_unroutable(error) => Some(RTN_UNICAST),
            Err(Errno::NETUNREACH | Errno::HOSTUNREACH) => Some(RTN_UNREACHABLE),
            _ => None,
        }
    }

    /// The interfaces through which a packet would go to one of this packet's ends.
    fn interfaces_to(
        &mut self,
        end: End,
        on_interface: bool,
        uses_mark: bool,
        state: &State,
    ) -> Option<Vec<u32>> {
        // The kernel routes only from an address of its own, which is the local end's.
        let is_to_remote = (end == End::Source) == (self.packet.direction == Direction::In);
        let source = self.packet.address(end.opposite());
        let question = RouteQuestion {
            source: source.filter(|source| is_to_remote && !source.is_multicast()),
            mark: if uses_mark { state.mark.known_number()? } else { 0 },
            ..self.route_question(self.packet.address(end)?)
        };
        match self.questions.route(question) {
            Ok(route) if route.kind == RTN_LOCAL => Some(Vec::new()),
            Ok(route) if route.kind != RTN_UNICAST || route.interfaces.is_empty() => None,
            Ok(mut route) => {
                route.interfaces.retain(|&index| !on_interface || index == self.interface_index());
                Some(route.interfaces)
            }
            Err(error) => is_unroutable(error).then(Vec::new),
        }
    }
}

/// The errors of a missing, unreachable, prohibited or blackhole route.
fn is_unroutable(error: Errno) -> bool {
    matches!(error, Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::ACCESS | Errno::INVAL)
}

fn shift(bits: Bits, left: i8) -> Bits {
    bits.prefix(4).rearranged(|bytes| {
        let number = u32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        let distance = left.unsigned_abs().into();
        let shifted =
            if left < 0 { number.checked_shr(distance) } else { number.checked_shl(distance) };
        bytes[..4].copy_from_slice(&shifted.unwrap_or(0).to_ne_bytes());
    })
}

fn swap(bits: Bits, size: u8) -> Bits {
    if cfg!(target_endian = "big") {
        return bits;
    }
    bits.rearranged(|bytes| bytes.chunks_exact_mut(size.into()).for_each(<[u8]>::reverse))
}
