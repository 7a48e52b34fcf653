//! Datagrams cut up by hand, and joined again.

use std::ops::Range;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shunt_device::{Checksum, ETHERNET_HEADER_LEN, checksum};

use super::{MOST_MEMORY, Reassembly, SECOND};
use crate::Packet;
use crate::tests::{address, frame, received};

/// A datagram whose UDP header and payload are `len` bytes together.
struct Datagram {
    ip: Vec<u8>,
    header_len: usize,
    len: usize,
    identification: u16,
}

fn datagrams(len: usize, identification: u16) -> [Datagram; 2] {
    let payload: Vec<_> = (8..len).map(|index| (index % 251) as u8).collect();
    [("10.0.0.2:1", "239.1.1.1:2", 20), ("[fd00::2]:1", "[ff05::1]:2", 40)].map(
        |(from, to, header_len)| {
            let ip = frame(address(from), address(to), 1, &payload).split_off(ETHERNET_HEADER_LEN);
            Datagram { ip, header_len, len, identification }
        },
    )
}

impl Datagram {
    fn fragment(&self, part: Range<usize>) -> Vec<u8> {
        self.marked_fragment(part, 0)
    }

    fn marked_fragment(&self, part: Range<usize>, ecn: u8) -> Vec<u8> {
        let (header, rest) = self.ip.split_at(self.header_len);
        let (mut ip, more) = (header.to_vec(), u16::from(part.end < self.len));
        let (offset, len) = (part.start as u16, part.len() as u16);
        if self.header_len == 20 {
            let words = [20 + len, self.identification, more << 13 | (offset / 8)];
            ip.splice(2..8, words.map(u16::to_be_bytes).concat());
            ip[1] = ecn;
            checksum::finish_ipv4_header(&mut ip);
        } else {
            ip.splice(4..6, (8 + len).to_be_bytes());
            (ip[1], ip[6]) = (ecn << 4, 44);
            ip.extend(
                [17 << 8, offset | more, 0, self.identification].map(u16::to_be_bytes).concat(),
            );
        }
        [&ip, &rest[part]].concat()
    }

    /// Whether these fragments, in this order, give the datagram.
    fn is_joined_from(&self, parts: &[Range<usize>]) -> bool {
        let mut reassembly = Reassembly::default();
        let mut frames =
            parts.iter().filter_map(|it| reassembly.add(&self.fragment(it.clone()), 0));
        frames.next().inspect(|frame| self.assert_is(frame)).is_some()
    }

    #[track_caller]
    fn assert_is(&self, frame: &[u8]) {
        let frame = received(frame, Checksum::Unverified);
        let packet = Packet::parse(&frame).unwrap();
        assert!(packet.transport == &self.ip[self.header_len..] && packet.has_plain_header());
    }
}

#[test]
fn a_repeated_fragment_is_ignored_and_an_overlap_condemns_the_datagram() {
    for datagram in datagrams(65, 1) {
        assert!(datagram.is_joined_from(&[0..32, 0..32, 8..16, 32..65]));
        assert!(!datagram.is_joined_from(&[0..32, 24..40, 32..65]));
        assert!(!datagram.is_joined_from(&[32..65, 16..40, 0..32]));
        assert!(!datagram.is_joined_from(&[0..32, 32..32, 32..65]));
        assert!(!datagram.is_joined_from(&[0..32, 40..65]));
    }
}

#[test]
fn a_fragment_past_the_end_condemns_the_datagram() {
    for (short, long) in datagrams(64, 1).into_iter().zip(datagrams(128, 1)) {
        let mut reassembly = Reassembly::default();
        for ip in [short.fragment(32..64), long.fragment(64..72), short.fragment(0..32)] {
            assert_eq!(reassembly.add(&ip, 0), None);
        }
    }
}

#[test]
fn a_datagram_waits_as_long_as_in_linux() {
    for (datagram, timeout) in datagrams(64, 1).into_iter().zip([30 * SECOND, 60 * SECOND]) {
        for (delay, is_joined) in [(timeout - 1, true), (timeout, false)] {
            let mut reassembly = Reassembly::default();
            reassembly.add(&datagram.fragment(0..32), 5);
            assert_eq!(reassembly.add(&datagram.fragment(32..64), 5 + delay).is_some(), is_joined);
        }
    }
}

#[test]
fn an_ipv4_datagram_is_given_up_after_64_other_fragments_from_its_source() {
    for (others, is_joined) in [(63, true), (64, false)] {
        let ([datagram, _], mut reassembly) = (datagrams(64, 0), Reassembly::default());
        reassembly.add(&datagram.fragment(0..32), 0);
        (1..=others).for_each(|id| _ = reassembly.add(&datagrams(64, id)[0].fragment(0..32), 0));
        assert_eq!(reassembly.add(&datagram.fragment(32..64), 0).is_some(), is_joined);
    }
}

#[test]
fn a_congestion_mark_is_kept_and_a_mix_with_unmarkable_fragments_is_dropped() {
    for datagram in datagrams(64, 1) {
        for (first, second, joined) in [(2, 2, Some(2)), (2, 3, Some(3)), (0, 3, None)] {
            let mut reassembly = Reassembly::default();
            reassembly.add(&datagram.marked_fragment(0..32, first), 0);
            let frame = reassembly.add(&datagram.marked_fragment(32..64, second), 0);
            let class = |it: Vec<u8>| {
                Packet::parse(&received(&it, Checksum::Unverified)).unwrap().traffic_class()
            };
            assert_eq!(frame.map(class), joined);
        }
    }
}

#[test]
fn a_flood_of_incomplete_datagrams_stays_within_its_memory_and_blocks_no_other() {
    let ([_, mut datagram], mut reassembly) = (datagrams(60_000, 0), Reassembly::default());
    for _ in 0..200 {
        reassembly.add(&datagram.fragment(59_000..60_000), 0);
        datagram.identification += 1;
        assert!(reassembly.memory() <= MOST_MEMORY);
    }
    reassembly.add(&datagram.fragment(0..30_000), 0);
    datagram.assert_is(&reassembly.add(&datagram.fragment(30_000..60_000), 0).unwrap());
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn fragments_join_in_any_order(
        order in Just((0..6).collect::<Vec<usize>>()).prop_shuffle(),
        units in 1..20_usize,
        tail in 1..9_usize,
    ) {
        let (size, len) = (8 * units, 5 * 8 * units + tail);
        let parts: Vec<_> = order.iter().map(|at| at * size..len.min((at + 1) * size)).collect();
        for datagram in datagrams(len, 7) {
            prop_assert!(datagram.is_joined_from(&parts) && !datagram.is_joined_from(&parts[1..]));
        }
    }

    #[test]
    fn damaged_fragments_never_give_a_wrong_payload(
        damage in vec((0..3_usize, 0..64_usize, any::<u8>()), 1..3),
    ) {
        for datagram in datagrams(96, 1) {
            let mut fragments = [0..32, 32..64, 64..96].map(|part| datagram.fragment(part));
            for &(index, at, value) in &damage {
                fragments[index].iter_mut().skip(at).take(1).for_each(|byte| *byte = value);
            }
            let mut reassembly = Reassembly::default();
            for frame in fragments.iter().filter_map(|ip| reassembly.add(ip, 0)) {
                if let Ok(packet) = Packet::parse(&received(&frame, Checksum::Unverified)) {
                    prop_assert_eq!(packet.transport, &datagram.ip[datagram.header_len..]);
                }
            }
        }
    }
}
