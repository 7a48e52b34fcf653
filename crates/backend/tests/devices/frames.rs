//! Frames between this side, host 1, and a peer, host 2.

use std::net::{IpAddr, SocketAddr};

use shunt_device::{FlowKey, Frame, Protocol, checksum};

pub(crate) const NEAR: u8 = 1;
pub(crate) const FAR: u8 = 2;

/// One conversation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Talk {
    pub(crate) protocol: Protocol,
    pub(crate) ipv6: bool,
}

pub(crate) const UDP: Talk = Talk { protocol: Protocol::Udp, ipv6: false };
pub(crate) const TCP: Talk = Talk { protocol: Protocol::Tcp, ipv6: false };
pub(crate) const TALKS: [Talk; 4] =
    [UDP, TCP, Talk { ipv6: true, ..UDP }, Talk { ipv6: true, ..TCP }];

pub(crate) fn mac(host: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, host]
}

/// Bytes that differ from those of other seeds, and from themselves when shifted.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (seed * 31 + index + index / 251) as u8).collect()
}

impl Talk {
    pub(crate) fn address(self, host: u8) -> SocketAddr {
        let ip = match self.ipv6 {
            true => IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, host.into()]),
            false => IpAddr::from([10, 0, 0, host]),
        };
        SocketAddr::new(ip, 7000 + u16::from(host))
    }

    /// What arrives from the peer.
    pub(crate) fn flow(self) -> FlowKey {
        FlowKey::new(self.protocol, self.address(NEAR), Some(self.address(FAR)))
    }

    /// Headers from host `from` to the other, with empty checksums. `offset` is TCP's sequence number.
    pub(crate) fn headers(self, from: u8, payload_len: usize, offset: u32) -> Vec<u8> {
        let to = NEAR + FAR - from;
        let (source, destination) = (self.address(from), self.address(to));
        let mut transport =
            [source.port().to_be_bytes(), destination.port().to_be_bytes()].concat();
        match self.protocol {
            Protocol::Udp => {
                transport.extend([(8 + payload_len as u16).to_be_bytes(), [0; 2]].concat())
            }
            Protocol::Tcp => {
                transport.extend(offset.to_be_bytes());
                transport.extend([0, 0, 0, 1, 0x50, 0x10, 0xff, 0xff, 0, 0, 0, 0]);
            }
        }
        let (len, protocol) = ((transport.len() + payload_len) as u16, self.protocol as u8);
        let network = match (source.ip(), destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let [high, low] = (20 + len).to_be_bytes();
                let start = [8, 0, 0x45, 0, high, low, 0, 0, 0x40, 0, 64, protocol, 0, 0];
                [&start[..], &source.octets(), &destination.octets()].concat()
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let [high, low] = len.to_be_bytes();
                let start = [0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 64];
                [&start[..], &source.octets(), &destination.octets()].concat()
            }
            _ => unreachable!("both addresses are of one family"),
        };
        [&mac(to)[..], &mac(from), &network, &transport].concat()
    }

    /// A plain frame to send, its payload in two pieces for one length in three.
    pub(crate) fn frame<'a>(self, headers: &'a [u8], payload: &'a [u8]) -> Frame<'a> {
        let len = payload.len();
        let (first, second) = payload.split_at(if len % 3 == 1 { len / 2 } else { len });
        let Self { protocol, .. } = self;
        let payload = [first, second].into();
        Frame::new(headers, payload, protocol)
    }

    /// The frame as a wire carries it, but for padding.
    pub(crate) fn on_wire(self, from: u8, payload: &[u8]) -> Vec<u8> {
        let mut frame = [&self.headers(from, payload.len(), 0), payload].concat();
        assert!(checksum::finish_packet(&mut frame[14..]));
        frame
    }

    /// Checks that `segments` are `payload` cut to `size`, each with its own right headers.
    #[track_caller]
    pub(crate) fn assert_segments(self, segments: &[Vec<u8>], payload: &[u8], size: usize) {
        assert_eq!(segments.len(), payload.len().div_ceil(size));
        for (index, (segment, part)) in segments.iter().zip(payload.chunks(size)).enumerate() {
            let headers = self.headers(NEAR, part.len(), (index * size) as u32);
            let sequence = headers.len() - 16..headers.len() - 12;
            assert_eq!(segment[sequence.clone()], headers[sequence]);
            assert_eq!(&segment[headers.len()..][..part.len()], part);
            assert!(checksum::verify(&segment[14..]));
        }
    }
}

/// `frame` as a card sends it: never under 60 bytes.
pub(crate) fn padded(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(60), 0);
    frame
}

pub(crate) fn tagged(frame: &[u8], tag: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat()
}

/// Gives numbers below its argument, the same ones in every run.
pub(crate) fn seeded_random() -> impl FnMut(usize) -> usize {
    let mut seed = 0x5eed_u64;
    move |below: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % below
    }
}
