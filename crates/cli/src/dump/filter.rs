//! Choosing frames by address and port.

use std::net::IpAddr;

use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv6Packet};

#[derive(clap::Args, Default)]
pub(super) struct Filter {
    /// Only packets from or to this address; may be repeated
    #[arg(long, value_name = "ADDRESS")]
    host: Vec<IpAddr>,
    /// Only packets from or to this port; may be repeated
    #[arg(long, value_name = "PORT")]
    port: Vec<u16>,
}

impl Filter {
    pub(super) fn accepts(&self, frame: &[u8]) -> bool {
        let (hosts, transport) = dissect(frame).unzip();
        let ports = transport.flatten().and_then(<[u8]>::first_chunk);
        let ports = ports.map(|&[a, b, c, d]| [[a, b], [c, d]].map(u16::from_be_bytes));
        let has_host = |host: &IpAddr| hosts.is_some_and(|it| it.contains(&host.to_canonical()));
        let has_port = |port| ports.is_some_and(|it| it.contains(port));
        (self.host.is_empty() || self.host.iter().any(has_host))
            && (self.port.is_empty() || self.port.iter().any(has_port))
    }
}

/// A frame's IP addresses, and its TCP or UDP header if that comes straight after the IP header.
fn dissect(frame: &[u8]) -> Option<([IpAddr; 2], Option<&[u8]>)> {
    let frame = EthernetFrame::new_checked(frame).ok()?;
    let (bytes, has_ports) =
        (frame.payload(), |it| matches!(it, IpProtocol::Tcp | IpProtocol::Udp));
    // A frame that awaits segmentation may not state its length, so that is not checked.
    match frame.ethertype() {
        EthernetProtocol::Ipv4 => {
            let ip = Ipv4Packet::new_unchecked(bytes.get(..20)?);
            let transport = bytes.get(ip.header_len().into()..);
            let is_first = has_ports(ip.next_header()) && ip.frag_offset() == 0;
            Some(([ip.src_addr().into(), ip.dst_addr().into()], transport.filter(|_| is_first)))
        }
        EthernetProtocol::Ipv6 => {
            let (header, transport) = bytes.split_at_checked(40)?;
            let ip = Ipv6Packet::new_unchecked(header);
            let hosts = [ip.src_addr().into(), ip.dst_addr().into()];
            Some((hosts, has_ports(ip.next_header()).then_some(transport)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_must_have_one_of_the_hosts_and_one_of_the_ports() {
        let ports = [0, 80, 1, 0];
        let ipv4 = [0x45, 0, 0, 0, 0, 0, 0, 0, 0, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
        let ipv4 = [&[0; 12][..], &[0x08, 0], &ipv4, &ports].concat();
        let [from, to] = [1_u128, 2].map(|last| (0xfd << 120 | last).to_be_bytes());
        let ipv6 = [&[0; 12][..], &[0x86, 0xdd, 0x60, 0, 0, 0, 0, 0, 17, 0], &from, &to, &ports];
        let accepted = |hosts: &[&str], ports: &[u16]| {
            let host = hosts.iter().map(|it| it.parse().unwrap()).collect();
            let filter = Filter { host, port: ports.to_vec() };
            [&ipv4[..], &ipv6.concat(), &ipv4[..20]].map(|frame| filter.accepts(frame))
        };
        assert_eq!(accepted(&[], &[]), [true; 3]);
        assert_eq!(accepted(&[], &[7, 256]), [true, true, false]);
        assert_eq!(accepted(&["::ffff:10.0.0.2"], &[80]), [true, false, false]);
        assert_eq!(accepted(&["10.0.0.9", "fd00::1"], &[]), [false, true, false]);
        assert_eq!(accepted(&["10.0.0.1"], &[81]), [false; 3]);
    }
}
