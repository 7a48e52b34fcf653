//! Matches. The offsets are those of the structures in `linux/netfilter/xt_*.h`.

use super::Extension;
use crate::ipset::IpsetMatch;
use crate::routes::{RTN_ANYCAST, RTN_LOCAL, RTN_MULTICAST, RTN_UNICAST, RTN_UNREACHABLE};
use crate::rules::End::{self, Destination, Source};
use crate::rules::{Family, Field, Operator, Test, Value};

impl Extension<'_> {
    pub(crate) fn as_match(&self) -> Test {
        self.understood_match().unwrap_or_else(|| self.unknown())
    }

    pub(super) fn unknown(&self) -> Test {
        Test::Unknown(self.word())
    }

    fn understood_match(&self) -> Option<Test> {
        let info = self.info;
        Some(match (self.name, self.revision) {
            (b"comment", _) => Test::Always(true),
            _ if !self.is_for_ip() => return None,
            // Steady packets have none of these headers, and then even an inverted match fails.
            (
                b"icmp" | b"icmp6" | b"rt" | b"frag" | b"hbh" | b"dst" | b"ah" | b"mh" | b"srh",
                _,
            ) => Test::Always(false),
            (b"tcp", 0) => self.tcp()?,
            (b"udp", 0) => self.ports(info.u8(8)?)?,
            (b"multiport", 1) => self.multiport()?,
            (b"iprange", 1) => self.iprange()?,
            (b"conntrack", 1..=3) => self.conntrack()?,
            (b"state", 0) => Test::has_any(Field::ConnectionState, info.u32(0)?),
            (b"mark", 1) => self.mark(Field::Mark)?,
            (b"connmark", 1) => self.mark(Field::ConnectionMark)?,
            (b"addrtype", 0 | 1) => self.addrtype()?,
            (b"rpfilter", 0) => self.rpfilter()?,
            (b"owner", 1) => self.owner()?,
            (b"set", 0..=4) => self.set()?,
            (b"physdev", 0) => self.physdev()?,
            (b"pkttype", 0) => Test::equals(Field::PacketType, &[info.u32(0)? as u8])
                .inverted_if(info.u32(4)? != 0),
            (b"dscp", 0) => {
                self.traffic_class(0xfc, info.u8(0)? << 2).inverted_if(info.u8(1)? != 0)
            }
            (b"tos", 1) => {
                self.traffic_class(info.u8(0)?, info.u8(1)?).inverted_if(info.u8(2)? != 0)
            }
            // What IPsec handles is never accelerated, so only `--pol none` holds.
            (b"policy", 0) => Test::Always(info.u16(0)? & 0x4 != 0),
            // Only a SYN has the option, so only the inverted match holds.
            (b"tcpmss", 0) => Test::Always(info.u8(4)? != 0),
            _ => return None,
        })
    }

    /// The ranges that `xt_tcp` and `xt_udp` both start with.
    fn ports(&self, inversions: u8) -> Option<Test> {
        let range = |end, offset, inversion: u8| {
            let test =
                port_range(Field::Port(end), self.info.u16(offset)?, self.info.u16(offset + 2)?);
            Some(test.inverted_if(inversions & inversion != 0))
        };
        Some(Test::all([range(Source, 0, 0x1)?, range(Destination, 4, 0x2)?]))
    }

    fn tcp(&self) -> Option<Test> {
        let &[option, mask, flags, inversions] = self.info.bytes(8, 4)? else { return None };
        let flags = match flags & !mask {
            0 => Test::masked(Field::Transport { offset: 13, len: 1 }, &[mask], &[flags]),
            _ => Test::Always(false),
        };
        let option =
            if option == 0 { Test::Always(true) } else { Test::Unknown("tcp-option".into()) };
        Some(Test::all([self.ports(inversions)?, flags.inverted_if(inversions & 0x4 != 0), option]))
    }

    fn multiport(&self) -> Option<Test> {
        let info = self.info;
        let ends: &[End] = match info.u8(0)? {
            0 => &[Source],
            1 => &[Destination],
            _ => &[Source, Destination],
        };
        let (mut tests, mut index) = (Vec::new(), 0);
        while index < info.u8(1)?.into() {
            // A flag says that the port starts a range, which the next one ends.
            let last = index + usize::from(info.u8(32 + index)? != 0);
            let (low, high) = (info.u16(2 + 2 * index)?, info.u16(2 + 2 * last)?);
            tests.extend(ends.iter().map(|&end| port_range(Field::Port(end), low, high)));
            index = last + 1;
        }
        Some(Test::any(tests).inverted_if(info.u8(47)? != 0))
    }

    fn iprange(&self) -> Option<Test> {
        let (flags, len) = (self.info.u8(64)?, self.family.address_len());
        let range = |end, offset, flag: u8| {
            let (low, high) = (self.info.bytes(offset, len)?, self.info.bytes(offset + 16, len)?);
            Some(option(
                flags & flag,
                flags >> 4 & flag,
                Test::within(Field::Address(end), low, high),
            ))
        };
        Some(Test::all([range(Source, 0, 0x1)?, range(Destination, 32, 0x2)?]))
    }

    fn mark(&self, field: Field) -> Option<Test> {
        let of = Value::from(field).with(Operator::And, Value::number(self.info.u32(4)?));
        let mark = crate::bits::padded(self.info.bytes(0, 4)?);
        Some(Test::Range { of, len: 4, low: mark, high: mark, inverted: self.info.u8(8)? != 0 })
    }

    fn addrtype(&self) -> Option<Test> {
        let flags = match self.revision {
            0 => u32::from(self.info.u32(4)? != 0) | u32::from(self.info.u32(8)? != 0) << 1,
            _ => self.info.u32(4)?,
        };
        let side = |end, types: u16, inversion: u32| {
            let field = Field::AddressType { end, on_interface: flags & 0xc != 0 };
            let is = |kind: u8| Test::equals(field, &u32::from(kind).to_ne_bytes());
            let wanted = |kind: &u8| types & 1 << kind != 0;
            let test = if self.family == Family::Ipv4 {
                Test::any((0..16).filter(wanted).map(is))
            } else {
                // IPv6 wants all that the address's form shows, and any of what its route does.
                let is_multicast = Test::equals(Field::Address(end), &[0xff]);
                let routed = [RTN_LOCAL, RTN_ANYCAST, RTN_UNREACHABLE];
                Test::all([
                    Test::Always(!wanted(&0)),
                    option(wanted(&RTN_MULTICAST).into(), 0, is_multicast.clone()),
                    option(wanted(&RTN_UNICAST).into(), 1, is_multicast),
                    option(
                        routed.iter().any(wanted).into(),
                        0,
                        Test::any(routed.into_iter().filter(wanted).map(is)),
                    ),
                ])
            };
            option((types != 0).into(), (flags & inversion) as u8, test)
        };
        Some(Test::all([
            side(Source, self.info.u16(0)?, 0x1),
            side(Destination, self.info.u16(2)?, 0x2),
        ]))
    }

    /// Ignores `--accept-local`, because no accelerated packet has a source of this host.
    fn rpfilter(&self) -> Option<Test> {
        let flags = self.info.u8(0)?;
        let (on_interface, uses_mark) = (flags & 0x1 == 0, flags & 0x2 != 0);
        let test = Test::equals(Field::HasRoute { end: Source, on_interface, uses_mark }, &[1]);
        Some(test.inverted_if(flags & 0x8 != 0))
    }

    fn owner(&self) -> Option<Test> {
        const UID: u8 = 0x1;
        const GID: u8 = 0x2;
        const SOCKET: u8 = 0x4;
        const SUPPLEMENTARY_GROUPS: u8 = 0x8;
        let (given, inverted) = (self.info.u8(16)?, self.info.u8(17)?);
        let range = |field: Field, offset| {
            let number = Value::Swap { of: Box::new(field.into()), size: 4 };
            let (low, high) = (self.info.u32(offset)?, self.info.u32(offset + 4)?);
            Some(Test::within(number, &low.to_be_bytes(), &high.to_be_bytes()))
        };
        let group = match given & SUPPLEMENTARY_GROUPS {
            0 => range(Field::Gid, 8)?,
            _ => Test::any([range(Field::Gid, 8)?, self.unknown()]),
        };
        let tests = [(UID, range(Field::Uid, 0)?), (GID, group), (SOCKET, Test::Always(true))];
        Some(Test::all(tests.map(|(flag, test)| option(given & flag, inverted & flag, test))))
    }

    fn set(&self) -> Option<Test> {
        const INVERTED: u8 = 0x01;
        const RETURN_NOMATCH: u8 = 0x80;
        let info = self.info;
        let offset = if self.revision == 0 { 28 } else { 2 };
        let (dimensions, flags) = (info.u8(offset)?, info.u8(offset + 1)?);
        let compares_counters = match self.revision {
            3 => info.u8(8)? | info.u8(24)? != 0,
            4 => info.u8(16)? | info.u8(32)? != 0,
            _ => false,
        };
        let member = Test::InIpset(IpsetMatch { index: info.u16(0)?, dimensions, sources: flags });
        let test = Test::all([member, option(compares_counters.into(), 0, self.unknown())]);
        (flags & RETURN_NOMATCH == 0).then(|| test.inverted_if(flags & INVERTED != 0))
    }

    /// Off a bridge, it holds only if all of its options are inverted.
    fn physdev(&self) -> Option<Test> {
        let (inverted, given) = (self.info.u8(64)?, self.info.u8(65)?);
        let bridged = |is: u8, test| Test::all([Test::equals(Field::IsBridged, &[is]), test]);
        Some(Test::any([
            bridged(1, self.unknown()),
            bridged(0, Test::Always(given & !inverted == 0)),
        ]))
    }

    fn traffic_class(&self, mask: u8, value: u8) -> Test {
        let shift = if self.family == Family::Ipv4 { 0 } else { 4 };
        let [mask, value] = [mask, value].map(|byte| (u16::from(byte) << shift).to_be_bytes());
        Test::masked(Field::Network { offset: 0, len: 2 }, &mask, &value)
    }
}

/// A test that applies only if its flag is given, and that another flag inverts.
pub(super) fn option(given: u8, inverted: u8, test: Test) -> Test {
    if given == 0 { Test::Always(true) } else { test.inverted_if(inverted != 0) }
}

pub(super) fn port_range(port: Field, low: u16, high: u16) -> Test {
    match (low, high) {
        (0, u16::MAX) => Test::Always(true),
        _ => Test::within(port, &low.to_be_bytes(), &high.to_be_bytes()),
    }
}
