//! Cutting a UDP datagram into IP fragments (RFC 791 §3.2, RFC 8200 §4.5).

use shunt_device::{ETHERNET_HEADER_LEN, Frame, Payload, Protocol, checksum};

use crate::packet::{IPV6_FRAGMENT, IPV6_FRAGMENT_HEADER_LEN};
use crate::{Headers, UDP_HEADER_LEN};

const IP: usize = ETHERNET_HEADER_LEN;
const IPV4_END: usize = IP + 20;
const IPV6_END: usize = IP + 40;
/// Every fragment but the last holds a multiple of this many bytes.
const UNIT: usize = 8;

/// An IPv4 datagram that its device is to cut into fragments.
#[derive(Debug)]
pub struct Uncut<'a> {
    headers: [u8; IPV4_END + UDP_HEADER_LEN],
    payload: [&'a [u8]; 2],
    size: usize,
}

impl<'a> Uncut<'a> {
    /// As [`Fragments::new`], for an IPv4 flow.
    pub fn new(flow: &mut Headers, payload: [&'a [u8]; 2], mtu: usize) -> Self {
        let mut headers = [0; _];
        headers.copy_from_slice(flow.datagram(payload).headers);
        // This clears the flag that forbids fragments.
        headers[IP + 6] = 0;
        Self { headers, payload, size: (mtu - (IPV4_END - IP)) / UNIT * UNIT }
    }

    /// Its one frame.
    pub fn frame(&self) -> Frame<'_> {
        let whole = Frame::new(&self.headers, self.payload.into(), Protocol::Udp);
        Frame { segment_size: self.size as u16, wants_fragments: true, ..whole }
    }
}

/// The fragments of one datagram.
#[derive(Debug)]
pub struct Fragments<'a> {
    /// The headers of the fragment that was last asked for, and then the UDP header.
    headers: [u8; IPV6_END + IPV6_FRAGMENT_HEADER_LEN + UDP_HEADER_LEN],
    /// Where the UDP header starts.
    transport: usize,
    payload: [&'a [u8]; 2],
    /// The bytes of the datagram, with its header, in all and in each fragment but the last.
    len: usize,
    size: usize,
}

impl<'a> Fragments<'a> {
    /// Cuts the flow's next datagram, which must fit an IP packet, for an `mtu` of 68 or more. IPv4
    /// counts on from the flow's last packet, and only IPv6 asks for an `identification`.
    pub fn new(
        flow: &mut Headers,
        payload: [&'a [u8]; 2],
        mtu: usize,
        identification: impl FnOnce() -> [u8; 4],
    ) -> Self {
        let (whole, mut headers) = (flow.datagram(payload), [0; _]);
        let mut transport = whole.transport_offset();
        headers[..whole.headers.len()].copy_from_slice(whole.headers);
        // No card can compute a checksum that covers several frames.
        checksum::finish_frame(&whole, &mut headers);
        if whole.is_ipv6() {
            transport += IPV6_FRAGMENT_HEADER_LEN;
            headers.copy_within(IPV6_END..IPV6_END + UDP_HEADER_LEN, transport);
            headers[IP + 6] = IPV6_FRAGMENT;
            let header = [[Protocol::Udp as u8, 0, 0, 0], identification()];
            headers[IPV6_END..transport].copy_from_slice(header.as_flattened());
        }
        let (len, size) = (UDP_HEADER_LEN + whole.payload.len(), mtu - (transport - IP));
        Self { headers, transport, payload, len, size: size / UNIT * UNIT }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.len.div_ceil(self.size)
    }

    /// The frame of one of them.
    pub fn frame(&mut self, index: usize) -> Frame<'_> {
        let (start, end) = (index * self.size, self.len.min((index + 1) * self.size));
        let has_more = usize::from(end < self.len);
        let mut put = |at: usize, number: usize| {
            self.headers[at..at + 2].copy_from_slice(&(number as u16).to_be_bytes())
        };
        if self.transport == IPV4_END {
            put(IP + 2, IPV4_END - IP + end - start);
            put(IP + 6, (has_more << 13) | (start / UNIT));
            checksum::finish_ipv4_header(&mut self.headers[IP..]);
        } else {
            put(IP + 4, IPV6_FRAGMENT_HEADER_LEN + end - start);
            put(IPV6_END + 2, start | has_more);
        }
        let bytes = start.saturating_sub(UDP_HEADER_LEN)..end - UDP_HEADER_LEN;
        let headers = &self.headers[..self.transport + if index == 0 { UDP_HEADER_LEN } else { 0 }];
        let payload = Payload::part_of(self.payload, bytes);
        Frame { is_fragment: true, ..Frame::new(headers, payload, Protocol::Udp) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Envelope;
    use crate::reassembly::Reassembly;
    use crate::tests::{address, frame};

    proptest! {
        #[test]
        fn fragments_fill_the_mtu_and_join_to_what_smoltcp_would_send(
            ends in prop::sample::select(&[["10.0.0.1:1", "10.0.0.2:2"], ["[fd00::1]:1", "[fd00::2]:2"]]),
            (mtu, excess, seam) in (1280..1600_usize, 0..9000_usize, any::<prop::sample::Index>()),
        ) {
            let [source, destination] = ends.map(address);
            let envelope = Envelope { protocol: Protocol::Udp, source, destination, hop_limit: 9, traffic_class: 0, flow_label: 0, dont_fragment: true };
            let mut headers = Headers::new(&envelope, [2; 6], [4; 6], 7);
            let (ip_len, payload) = (headers.ip_len(), Vec::from_iter((0..mtu + excess).map(|it| it as u8)));
            let pieces = payload.split_at(seam.index(payload.len())).into();

            let mut fragments = Fragments::new(&mut headers, pieces, mtu, || [1, 2, 3, 4]);

            let (mut reassembly, mut whole, count) = (Reassembly::default(), None, fragments.count());
            for index in 0..count {
                let fragment = fragments.frame(index);
                let mut ip = fragment.headers[IP..].to_vec();
                fragment.payload.for_each(|piece| ip.extend(piece));
                prop_assert!(ip.len() <= mtu && (index + 1 == count || ip.len() + UNIT > mtu));
                prop_assert!(source.is_ipv6() || ip[4..6] == [0, 7] && ip[6] & 0x40 == 0);
                prop_assert!(std::mem::replace(&mut whole, reassembly.add(&ip, 0)).is_none());
            }
            let expected = frame(source, destination, 9, &payload);
            prop_assert_eq!(&whole.unwrap()[IP + ip_len..], &expected[IP + ip_len..]);
        }
    }
}
