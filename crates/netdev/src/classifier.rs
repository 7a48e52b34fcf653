//! The BPF code that finds an Ethernet frame's rule.

mod fragments;

use std::mem::offset_of;

use shunt_device::checksum::IPV6_EXTENSIONS;
use shunt_device::{ETHERNET_HEADER_LEN, Protocol};

pub(crate) use self::fragments::{Exits, FragmentNotes};
use crate::bpf::asm::Condition::{AnyBitOf, Below, Equal, NotEqual};
use crate::bpf::asm::Operation::{Add, And, ShiftLeft};
use crate::bpf::asm::Register::{self, R0, R1, R2, R3, R4, R6, R7, R8, Stack};
use crate::bpf::asm::Width::{U8, U16, U32, U64};
use crate::bpf::asm::{Assembler, Helper, Label, Operand};
use crate::rules::{Key, Rules};

/// Holds the program's context throughout.
pub(crate) const CONTEXT: Register = R6;
/// Holds the transport protocol after a match.
pub(crate) const PROTOCOL: Register = R7;
const TRANSPORT_OFFSET: Register = R8;

/// A longer chain of IPv6 extension headers goes to the kernel.
const MAX_EXTENSIONS: usize = 16;
const ETHERNET: i32 = ETHERNET_HEADER_LEN as i32;
const TCP: i32 = Protocol::Tcp as i32;
const UDP: i32 = Protocol::Udp as i32;
const IPV6_FRAGMENT: u8 = 44;
/// The first byte of a plain IPv4 header.
const WITHOUT_OPTIONS: i32 = 0x45;

// Offsets in the IP headers.
const IPV4_FRAGMENT: i16 = 6;
const MORE_FRAGMENTS_OR_OFFSET: i32 = 0x3fff;
pub(crate) const IPV4_PROTOCOL: i16 = 9;
const IPV4_SOURCE: i16 = 12;
const IPV4_DESTINATION: i16 = 16;
const IPV4_LEN: i32 = 20;
pub(crate) const IPV6_NEXT_HEADER: i16 = 6;
const IPV6_ADDRESSES: i32 = 8;
const IPV6_DESTINATION: i32 = 24;
const IPV6_LEN: i32 = 40;

// The stack: the key, and below it the start of the frame, as far as plain IPv4's ports.
const KEY: i16 = -(size_of::<Key>() as i16);
const SOURCE: i16 = KEY + offset_of!(Key, source) as i16;
const DESTINATION: i16 = KEY + offset_of!(Key, destination) as i16;
const SOURCE_PORT: i16 = KEY + offset_of!(Key, source_port) as i16;
const PLAIN_PORTS: i16 = KEY - 4;
const IP: i16 = PLAIN_PORTS - IPV4_LEN as i16;
const ETHERTYPE: i16 = IP - 2;
/// Holds the Ethernet header after a match.
pub(crate) const FRAME: i16 = IP - ETHERNET as i16;
/// Four bytes of stack that are free for any use.
pub(crate) const SCRATCH: i16 = (FRAME - 4) & !3;

/// Emits the search for the rule of the frame in [`CONTEXT`], which `reader` reads.
///
/// If there is a rule, execution continues with its value in `R0`. Otherwise it jumps to `miss`.
/// The code leaves `R9` alone.
pub(crate) fn emit(asm: &mut Assembler, rules: &Rules, reader: Helper, miss: Label) {
    let mut classifier = Classifier { asm, reader, miss, skipped: 0 };
    classifier.clear_stack();
    classifier.asm.set(PROTOCOL, 0);
    classifier.read(FRAME, 0, i32::from(KEY - FRAME));
    classifier.asm.load(U16, R0, Stack, ETHERTYPE);
    emit_search(classifier, rules);
}

/// As [`emit`], for a socket buffer whose data starts at its IP header, as a fanout program's does.
pub(crate) fn emit_from_ip_header(asm: &mut Assembler, rules: &Rules, miss: Label) {
    /// Its offset in `struct __sk_buff`.
    const BUFFER_ETHERTYPE: i16 = 16;
    let mut classifier = Classifier { asm, reader: Helper::SkbLoadBytes, miss, skipped: ETHERNET };
    classifier.clear_stack();
    classifier.read(IP, ETHERNET, i32::from(KEY - IP));
    classifier.asm.load(U32, R0, CONTEXT, BUFFER_ETHERTYPE);
    emit_search(classifier, rules);
}

/// The start of the IP packet is on the stack, and the ethertype is in `R0`.
fn emit_search(mut classifier: Classifier<'_>, rules: &Rules) {
    let ([ipv6, transport, search], miss) = (classifier.asm.labels(), classifier.miss);
    classifier.asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IP), ipv6);
    classifier.ipv4(transport, search);
    classifier.asm.place(ipv6);
    classifier.asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IPV6), miss);
    classifier.ipv6(transport);
    classifier.asm.place(transport);
    classifier.read(SOURCE_PORT, TRANSPORT_OFFSET, 4);

    classifier.asm.place(search);
    emit_look_up(classifier.asm, rules, miss);
}

/// Finds the rule for the key on the stack, or else the one for any source. Its value is then in `R0`.
fn emit_look_up(asm: &mut Assembler, rules: &Rules, miss: Label) {
    let [found] = asm.labels();
    asm.store(U8, Stack, KEY + offset_of!(Key, protocol) as i16, PROTOCOL);
    asm.look_up(&rules.map, KEY);
    asm.jump_if(R0, NotEqual, 0, found);
    asm.store(U64, Stack, SOURCE, 0);
    asm.store(U64, Stack, SOURCE + 8, 0);
    asm.store(U16, Stack, SOURCE_PORT, 0);
    asm.store(U8, Stack, KEY + offset_of!(Key, any_source) as i16, 1);
    asm.look_up(&rules.map, KEY);
    asm.jump_if(R0, Equal, 0, miss);
    asm.place(found);
    asm.load(U32, R0, R0, 0);
}

/// As [`emit`], but the search is for the rule of a [group](shunt_device::FlowKey::group).
pub(crate) fn emit_group(asm: &mut Assembler, rules: &Rules, reader: Helper, miss: Label) {
    let [ipv6, search] = asm.labels();
    // A whole datagram with no options has already been tested against the rule for its port.
    let plain = if rules.whole_groups { search } else { miss };
    let mut classifier = Classifier { asm, reader, miss, skipped: 0 };
    classifier.clear_stack();
    // A last fragment may end before the place of the ports.
    classifier.read(FRAME, 0, ETHERNET + IPV4_LEN);
    let asm = &mut *classifier.asm;
    asm.load(U16, R0, Stack, ETHERTYPE);
    asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IP), ipv6);
    asm.load(U32, R0, Stack, IP + IPV4_DESTINATION);
    asm.store(U32, Stack, DESTINATION, R0);
    jump_unless_plain_ipv4(asm, search);
    asm.jump(plain);

    asm.place(ipv6);
    asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IPV6), miss);
    classifier.read(DESTINATION, ETHERNET + IPV6_DESTINATION, IPV6_LEN - IPV6_DESTINATION);
    let asm = classifier.asm;
    asm.store(U8, Stack, KEY + offset_of!(Key, is_ipv6) as i16, 1);
    asm.load(U8, R0, Stack, IP + IPV6_NEXT_HEADER);
    asm.jump_if(R0, Equal, UDP, plain);

    asm.place(search);
    asm.set(PROTOCOL, UDP);
    asm.store(U8, Stack, KEY + offset_of!(Key, protocol) as i16, PROTOCOL);
    asm.store(U8, Stack, KEY + offset_of!(Key, any_source) as i16, 1);
    asm.look_up(&rules.map, KEY);
    asm.jump_if(R0, Equal, 0, miss);
    asm.load(U32, R0, R0, 0);
}

/// After a miss of [`emit`], jumps to `other` unless the frame may carry UDP that no rule for a port
/// can match: a fragment, or a datagram with IP options or extension headers.
pub(crate) fn emit_require_unmatchable(asm: &mut Assembler, other: Label) {
    let [ipv6, done] = asm.labels();
    asm.load(U16, R0, Stack, ETHERTYPE);
    // A frame that was too short to read can only be a last fragment.
    asm.jump_if(R0, Equal, 0, done);
    asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IP), ipv6);
    asm.load(U8, R0, Stack, IP + IPV4_PROTOCOL);
    asm.jump_if(R0, NotEqual, UDP, other);
    jump_unless_plain_ipv4(asm, done);
    asm.jump(other);
    asm.place(ipv6);
    asm.jump_if(R0, NotEqual, big_endian(libc::ETH_P_IPV6), other);
    // The search has skipped the extension headers. Every MLD report has one.
    asm.jump_if(PROTOCOL, Equal, libc::IPPROTO_ICMPV6, other);
    asm.load(U8, R0, Stack, IP + IPV6_NEXT_HEADER);
    for header in IPV6_EXTENSIONS.into_iter().chain([IPV6_FRAGMENT]) {
        asm.jump_if(R0, Equal, i32::from(header), done);
    }
    asm.jump(other);
    asm.place(done);
}

/// Jumps if the IPv4 header on the stack is a fragment's, or has options.
fn jump_unless_plain_ipv4(asm: &mut Assembler, label: Label) {
    asm.load(U16, R0, Stack, IP + IPV4_FRAGMENT);
    asm.jump_if(R0, AnyBitOf, big_endian(MORE_FRAGMENTS_OR_OFFSET), label);
    asm.load(U8, R0, Stack, IP);
    asm.jump_if(R0, NotEqual, WITHOUT_OPTIONS, label);
}

/// A 16-bit field's value as a load from the packet gives it.
pub(crate) fn big_endian(value: i32) -> i32 {
    (value as u16).to_be().into()
}

struct Classifier<'a> {
    asm: &'a mut Assembler,
    reader: Helper,
    miss: Label,
    /// How many bytes at the start of the frame `reader` does not see.
    skipped: i32,
}

impl Classifier<'_> {
    /// Without CAP_PERFMON, the verifier does not count a helper's writes as initializing.
    fn clear_stack(&mut self) {
        for offset in ((SCRATCH & !7)..0).step_by(8) {
            self.asm.store(U64, Stack, offset, 0);
        }
    }

    /// Copies the frame's bytes to the stack. A frame that lacks them is a miss.
    fn read(&mut self, to: i16, from: impl Into<Operand>, len: i32) {
        self.asm.set(R1, CONTEXT);
        self.asm.set(R2, from);
        if self.skipped != 0 {
            self.asm.apply(R2, Add, -self.skipped);
        }
        self.asm.set_to_stack(R3, to);
        self.asm.set(R4, len);
        self.asm.call(self.reader);
        self.asm.jump_if(R0, NotEqual, 0, self.miss);
    }

    /// Jumps to `transport` if the ports have yet to be read, or else to `search`.
    fn ipv4(&mut self, transport: Label, search: Label) {
        let asm = &mut *self.asm;
        let [has_options] = asm.labels();
        asm.load(U16, R0, Stack, IP + IPV4_FRAGMENT);
        asm.jump_if(R0, AnyBitOf, big_endian(MORE_FRAGMENTS_OR_OFFSET), self.miss);
        for (field, offset) in [
            (SOURCE, IP + IPV4_SOURCE),
            (DESTINATION, IP + IPV4_DESTINATION),
            (SOURCE_PORT, PLAIN_PORTS),
        ] {
            asm.load(U32, R0, Stack, offset);
            asm.store(U32, Stack, field, R0);
        }
        asm.load(U8, TRANSPORT_OFFSET, Stack, IP);
        asm.apply(TRANSPORT_OFFSET, And, 0xf);
        asm.apply(TRANSPORT_OFFSET, ShiftLeft, 2);
        asm.apply(TRANSPORT_OFFSET, Add, ETHERNET);
        asm.load(U8, PROTOCOL, Stack, IP + IPV4_PROTOCOL);
        asm.jump_if(TRANSPORT_OFFSET, NotEqual, ETHERNET + IPV4_LEN, has_options);
        asm.jump_if(PROTOCOL, Equal, TCP, search);
        asm.jump_if(PROTOCOL, Equal, UDP, search);
        asm.jump(self.miss);
        asm.place(has_options);
        asm.jump_if(TRANSPORT_OFFSET, Below, ETHERNET + IPV4_LEN, self.miss);
        // UDP with IP options is left to the kernel, whose socket still works and can report the
        // options.
        asm.jump_if(PROTOCOL, Equal, TCP, transport);
        asm.jump(self.miss);
    }

    fn ipv6(&mut self, transport: Label) {
        self.read(SOURCE, ETHERNET + IPV6_ADDRESSES, IPV6_LEN - IPV6_ADDRESSES);
        self.asm.store(U8, Stack, KEY + offset_of!(Key, is_ipv6) as i16, 1);
        self.asm.set(TRANSPORT_OFFSET, ETHERNET + IPV6_LEN);
        self.asm.load(U8, PROTOCOL, Stack, IP + IPV6_NEXT_HEADER);
        self.asm.jump_if(PROTOCOL, Equal, UDP, transport);
        for _ in 0..MAX_EXTENSIONS {
            self.asm.jump_if(PROTOCOL, Equal, TCP, transport);
            self.skip_extension();
        }
        self.asm.jump_if(PROTOCOL, NotEqual, TCP, self.miss);
    }

    fn skip_extension(&mut self) {
        let [skip] = self.asm.labels();
        for extension in IPV6_EXTENSIONS {
            self.asm.jump_if(PROTOCOL, Equal, i32::from(extension), skip);
        }
        self.asm.jump(self.miss);
        self.asm.place(skip);
        self.read(SCRATCH, TRANSPORT_OFFSET, 2);
        self.asm.load(U8, PROTOCOL, Stack, SCRATCH);
        self.asm.load(U8, R0, Stack, SCRATCH + 1);
        self.asm.apply(R0, Add, 1);
        self.asm.apply(R0, ShiftLeft, 3);
        self.asm.apply(TRANSPORT_OFFSET, Add, R0);
    }
}
