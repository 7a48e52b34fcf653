//! What a send asks for, by its control messages and its socket's options.

use std::net::IpAddr;

use libc::{SOL_IP, SOL_IPV6, SOL_UDP};
use shunt_ring::Ip;

use super::Options;
use super::destinations::Key;
use super::segmentation::Division;
use crate::SendRequest;
use crate::request::control_messages;
use crate::socket::Culprit;
use crate::timestamping::Flags;

/// What can differ between the headers of two datagrams to one address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Overrides {
    pub(super) source: Option<IpAddr>,
    pub(super) interface: u32,
    pub(super) hop_limit: Option<u8>,
    pub(super) traffic_class: u8,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) key: Key,
    pub(super) division: Division,
    pub(super) stamping: Flags,
    /// The next datagram with this address and these control messages needs only the same headers.
    pub(super) is_plain: bool,
}

impl Message {
    /// Fails if it has an address or a control message that only the kernel understands.
    pub(super) fn read(request: &SendRequest<'_>, options: &Options) -> Result<Self, Culprit> {
        let name = request.to.name().ok_or(Culprit::Named("an address of this form"))?;
        let shape = options.shape;
        let is_ipv4 = match name.family {
            0 => options.peer.is_some_and(|peer| peer.is_ipv4()),
            _ => name.ip.is_v4(),
        };
        let traffic_class = if is_ipv4 { shape.ipv4_class } else { shape.ipv6_class };
        let usual = Overrides { traffic_class, ..Overrides::default() };
        let (mut overrides, mut size, mut stamping) = (usual, shape.segment_size, options.stamping);
        let has_ipv6_socket = i32::from(options.local.family) == libc::AF_INET6;
        let mut apply = |message: (i32, i32, &[u8])| {
            match message {
                (SOL_UDP, libc::UDP_SEGMENT, &[a, b]) => size = u16::from_ne_bytes([a, b]),
                (SOL_IPV6, libc::IPV6_PKTINFO, value) if has_ipv6_socket => {
                    let (address, interface) = value.split_first_chunk()?;
                    let source = Some(Ip::v6(*address)).filter(|it| it.is_v4() == is_ipv4)?;
                    overrides.source = Some(source.canonical());
                    overrides.interface = u32::from_ne_bytes(interface.try_into().ok()?);
                }
                (libc::SOL_SOCKET, ..) if options.stamping != Flags::default() => {
                    stamping = stamping.with_message(message)?
                }
                // The kernel ignores the other IP version's messages.
                (SOL_IP, ..) if !is_ipv4 => {}
                (SOL_IPV6, ..) if is_ipv4 => {}
                _ => overrides.apply(message)?,
            }
            Some(())
        };
        for message in control_messages(request.control) {
            let message @ (level, kind, _) = message.ok_or(Culprit::INVALID)?;
            apply(message).ok_or(Culprit::Message((level, kind)))?;
        }
        overrides.source.take_if(|source| source.is_unspecified());
        let division = Division { len: request.len(), size };
        let key = Key { name, overrides, is_long: division.is_long() };
        let is_plain = size == 0 && !stamping.stamps_datagram();
        Ok(Self { key, division, stamping, is_plain })
    }
}

impl Overrides {
    fn apply(&mut self, (level, kind, value): (i32, i32, &[u8])) -> Option<()> {
        let byte = || u8::try_from(i32::from_ne_bytes(value.try_into().ok()?)).ok();
        match (level, kind, value) {
            (SOL_IP, libc::IP_PKTINFO, &[i, j, k, l, a, b, c, d, _, _, _, _]) => {
                self.interface = u32::from_ne_bytes([i, j, k, l]);
                self.source = Some([a, b, c, d].into());
            }
            (SOL_IP, libc::IP_TTL, _) | (SOL_IPV6, libc::IPV6_HOPLIMIT, _) => {
                self.hop_limit = Some(byte()?)
            }
            (SOL_IP, libc::IP_TOS, &[class]) => self.traffic_class = class,
            (SOL_IP, libc::IP_TOS, _) | (SOL_IPV6, libc::IPV6_TCLASS, _) => {
                self.traffic_class = byte()?
            }
            _ => return None,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::request::Name;

    fn message(level: i32, kind: i32, value: &[u8]) -> Vec<u8> {
        let len = size_of::<libc::cmsghdr>() + value.len();
        let mut bytes =
            [&len.to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(len.next_multiple_of(8), 0);
        bytes
    }

    fn hops(value: i32) -> Vec<u8> {
        message(SOL_IP, libc::IP_TTL, &value.to_ne_bytes())
    }

    /// A send of 3,000 bytes to an IPv4 peer, on an IPv6 socket.
    fn read(control: &[u8]) -> Option<Message> {
        let local = Name { family: libc::AF_INET6 as u16, ..Name::default() };
        let options = Options { local, peer: "10.0.0.2:9".parse().ok(), ..Options::default() };
        let bytes = [0_u8; 3000];
        // SAFETY: the bytes outlive the request.
        let mut request = unsafe { SendRequest::new(bytes.as_ptr().cast(), bytes.len(), 0) };
        request.control = control;
        Message::read(&request, &options).ok()
    }

    #[test]
    fn both_versions_messages_apply_to_a_mapped_peer_as_far_as_the_kernel_heeds_them() {
        let source = Ip::v4([10, 0, 0, 1]);
        let control = [
            hops(9),
            message(SOL_IP, libc::IP_TOS, &[0x10]),
            message(SOL_IPV6, libc::IPV6_TCLASS, &2_i32.to_ne_bytes()),
            message(
                SOL_IPV6,
                libc::IPV6_PKTINFO,
                &[&source.octets()[..], &3_u32.to_ne_bytes()].concat(),
            ),
            message(SOL_UDP, libc::UDP_SEGMENT, &1200_u16.to_ne_bytes()),
        ];

        let Message { key, division, is_plain, .. } = read(&control.concat()).unwrap();

        let source = Some(source.canonical());
        let expected = Overrides { source, interface: 3, hop_limit: Some(9), traffic_class: 0x10 };
        assert_eq!((key.overrides, division.count(), is_plain), (expected, 3, false));
    }

    #[test]
    fn anything_else_is_left_to_the_kernel() {
        let wide_size = message(SOL_UDP, libc::UDP_SEGMENT, &1200_i32.to_ne_bytes());
        let unmapped_source = message(SOL_IPV6, libc::IPV6_PKTINFO, &[0; 20]);
        let mark = message(libc::SOL_SOCKET, libc::SO_MARK, &[0; 4]);
        for control in
            [hops(256), hops(-1), hops(9)[..18].to_vec(), wide_size, unmapped_source, mark]
        {
            assert!(read(&control).is_none(), "{control:?}");
        }
    }

    proptest! {
        #[test]
        fn a_message_is_accepted_only_if_its_length_fits(len in prop_oneof![0..40_usize, any::<usize>()]) {
            let mut control = hops(9);
            control[..8].copy_from_slice(&len.to_ne_bytes());
            prop_assert_eq!(read(&control).is_some(), len == 20);
        }
    }
}
