//! Netlink's framing (`linux/netlink.h`): building requests, and reading messages and attributes.
//! A malformed length ends the iteration; nothing here can panic on what it reads.

use std::iter;
use std::net::IpAddr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Asks for an acknowledgement.
pub const NLM_F_ACK: u16 = 0x4;
/// Asks for every row of a table.
pub const NLM_F_DUMP: u16 = 0x300;
/// Creates the object if it does not exist.
pub const NLM_F_CREATE: u16 = 0x400;
const NLM_F_REQUEST: u16 = 0x1;

/// The address family of IPv4.
pub const AF_INET: u8 = 2;
/// The address family of IPv6.
pub const AF_INET6: u8 = 10;

const ALIGNMENT: usize = 4;
/// Marks an attribute that holds others.
pub const NLA_F_NESTED: u16 = 0x8000;
const NLA_TYPE_MASK: u16 = 0x3fff;

/// `struct nlmsghdr`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    len: u32,
    /// What the message asks or announces.
    pub kind: u16,
    /// The `NLM_F_*` bits.
    pub flags: u16,
    pub(crate) sequence: u32,
    port: u32,
}

/// `struct nlattr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AttributeHeader {
    len: u16,
    kind: u16,
}

/// `struct nfgenmsg`, which starts every netfilter message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NetfilterHeader {
    /// An `NFPROTO_*` family; 0 for all.
    pub family: u8,
    version: u8,
    resource: u16,
}

impl NetfilterHeader {
    /// For a message about one family.
    pub fn new(family: u8) -> Self {
        Self { family, ..Self::default() }
    }

    /// For the messages that open and close a subsystem's batch.
    pub fn of_batch(subsystem: u16) -> Self {
        Self { resource: subsystem.to_be(), ..Self::default() }
    }
}

/// The address family of `address`.
pub fn family(address: IpAddr) -> u8 {
    if address.is_ipv4() { AF_INET } else { AF_INET6 }
}

/// A request under construction.
pub struct Request {
    kind: u16,
    flags: u16,
    bytes: Vec<u8>,
}

impl Request {
    /// Starts a request with the fixed structure that its kind begins with.
    pub fn new(kind: u16, flags: u16, fixed: impl IntoBytes + Immutable) -> Self {
        let mut request = Self { kind, flags, bytes: Vec::with_capacity(256) };
        request.append(Header::default().as_bytes());
        request.append(fixed.as_bytes());
        request
    }

    /// Adds an attribute.
    pub fn put(&mut self, kind: u16, value: impl IntoBytes + Immutable) -> &mut Self {
        append_attribute(&mut self.bytes, kind, value.as_bytes());
        self
    }

    /// Adds an attribute whose length is not fixed.
    pub fn put_bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        append_attribute(&mut self.bytes, kind, value);
        self
    }

    /// Adds an attribute with a C string.
    pub fn put_text(&mut self, kind: u16, text: &[u8]) -> &mut Self {
        self.put_bytes(kind, &[text, &[0]].concat())
    }

    /// Adds an attribute with an IP address.
    pub fn put_address(&mut self, kind: u16, address: IpAddr) -> &mut Self {
        match address {
            IpAddr::V4(address) => self.put(kind, address.octets()),
            IpAddr::V6(address) => self.put(kind, address.octets()),
        }
    }

    /// Adds an attribute that holds the attributes which `fill` adds.
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.bytes.len();
        fill(self.put(kind | NLA_F_NESTED, ()));
        let len = (self.bytes.len() - start) as u16;
        self.bytes[start..start + size_of::<u16>()].copy_from_slice(len.as_bytes());
        self
    }

    pub(crate) fn is_dump(&self) -> bool {
        self.flags & NLM_F_DUMP == NLM_F_DUMP
    }

    /// The finished message.
    pub fn seal(&mut self, sequence: u32) -> &[u8] {
        let (len, flags) = (self.bytes.len() as u32, self.flags | NLM_F_REQUEST);
        let header = Header { len, kind: self.kind, flags, sequence, port: 0 };
        self.bytes[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        &self.bytes
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) {
        append_padded(&mut self.bytes, bytes);
    }
}

#[inline(always)]
pub(crate) fn append_attribute(to: &mut Vec<u8>, kind: u16, value: &[u8]) {
    let len = (size_of::<AttributeHeader>() + value.len()) as u16;
    append_padded(to, AttributeHeader { len, kind }.as_bytes());
    append_padded(to, value);
}

/// `to` has a whole number of words already.
#[inline(always)]
fn append_padded(to: &mut Vec<u8>, bytes: &[u8]) {
    to.extend_from_slice(bytes);
    to.extend_from_slice(&[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()]);
}

/// Splits `bytes` into aligned records, each with a header that gives its whole length.
fn records<H: FromBytes>(
    mut bytes: &[u8],
    len: fn(&H) -> usize,
) -> impl Iterator<Item = (H, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = H::read_from_prefix(bytes).ok()?;
        let len = len(&header);
        let body = bytes.get(size_of::<H>()..len)?;
        bytes = bytes.get(len.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((header, body))
    })
}

/// The messages of one datagram, each with its body.
pub fn messages(datagram: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    records(datagram, |header: &Header| header.len as usize)
}

/// Splits a message's body into its fixed structure and its attributes.
pub fn split<T: FromBytes>(body: &[u8]) -> Option<(T, Attributes<'_>)> {
    T::read_from_prefix(body).ok().map(|(fixed, rest)| (fixed, Attributes(rest)))
}

/// A run of attributes.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    /// Reads `bytes` as attributes.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The kind and value of each attribute, in order.
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        records(self.0, |header: &AttributeHeader| header.len.into())
            .map(|(header, value)| (header.kind & NLA_TYPE_MASK, value))
    }

    /// The value of the first attribute of a kind.
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    /// As [`bytes`](Self::bytes) for each of several kinds, in one pass.
    pub fn pick<const COUNT: usize>(self, kinds: [u16; COUNT]) -> [Option<&'a [u8]>; COUNT] {
        let mut values = [None; COUNT];
        for (found, value) in self.iter() {
            if let Some(index) = kinds.iter().position(|&kind| kind == found) {
                values[index].get_or_insert(value);
            }
        }
        values
    }

    /// Reads the start of an attribute's value. Newer kernels append fields, so extra bytes are
    /// ignored.
    pub fn get<T: FromBytes>(self, kind: u16) -> Option<T> {
        T::read_from_prefix(self.bytes(kind)?).ok().map(|(value, _)| value)
    }

    /// A number in network byte order.
    pub fn big_endian(self, kind: u16) -> Option<u32> {
        self.get(kind).map(u32::from_be_bytes)
    }

    /// The attributes inside one; none if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    /// A C string, without its terminator.
    pub fn text(self, kind: u16) -> Option<&'a [u8]> {
        self.bytes(kind)?.split(|&byte| byte == 0).next()
    }

    /// An IP address.
    pub fn address(self, kind: u16) -> Option<IpAddr> {
        address(self.bytes(kind)?)
    }

    /// A link-layer address, if it is as long as Ethernet's.
    pub fn mac(self, kind: u16) -> Option<crate::Mac> {
        self.bytes(kind)?.try_into().ok()
    }
}

/// Reads an IP address. The length gives the family.
pub fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Reads the body of a message about an interface.
pub fn link(body: &[u8]) -> Option<crate::Link> {
    crate::link::parse_link(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Vec<u8> {
        let mut request = Request::new(16, 0, 7u32);
        request.put(999, [1u8; 5]).nest(2, |inner| inner.put(1, *b"vlan\0")).put(3, [9u32, 10]);
        request.seal(1).to_vec()
    }

    #[test]
    fn unknown_attributes_and_grown_values_are_passed_over() {
        let datagram = sample();
        let (_, body) = messages(&datagram).next().unwrap();
        let (fixed, attributes) = split::<u32>(body).unwrap();

        assert_eq!(fixed, 7);
        assert_eq!(attributes.nested(2).text(1), Some(&b"vlan"[..]));
        assert_eq!(attributes.get::<u32>(3), Some(9));
        assert_eq!(attributes.get::<u64>(999), None);
    }

    #[test]
    fn a_length_that_is_too_short_or_too_long_ends_the_reading() {
        for len in [0u16, 3, 9, u16::MAX] {
            let attribute = AttributeHeader { len, kind: 1 };
            assert_eq!(Attributes(&[attribute.as_bytes(), &[0; 4]].concat()).bytes(1), None);
        }
        let datagram = sample();
        for len in 0..datagram.len() {
            assert_eq!(messages(&datagram[..len]).count(), 0);
        }
    }
}
