//! A ring's shared multicast flows, on every device. The kernel sends from the far interface.

use std::net::{SocketAddr, UdpSocket};

use shunt_backend::Backend;
use shunt_device::Delivery::{Exclusive, Shared};
use shunt_device::{FlowKey, Protocol};
use shunt_netns::{eventually, shell, stay_on_this_cpu};
use shunt_ring::{Fate, Packet, Polled, Receiver, Ring, UDP_HEADER_LEN};
use shunt_settings::{DeviceChoice, Settings};
use shunt_stats::Publisher;
use shunt_sys::option;

use crate::frames::{FAR, UDP, pattern};
use crate::host::{Host, link, queue, settings};

const DEVICES: [DeviceChoice; 5] = {
    use DeviceChoice::*;
    [Packet, Model, Mlx5, Verbs, Xdp]
};

/// Each datagram's owner and payload.
#[derive(Default)]
struct Delivered(Vec<(u32, Vec<u8>)>);

impl Delivered {
    #[track_caller]
    fn take(ring: &mut Ring, count: usize) -> Vec<(u32, Vec<u8>)> {
        let mut delivered = Self::default();
        eventually(|| {
            while ring.receive(&mut delivered) == Polled::Taken {}
            (delivered.0.len() >= count).then_some(())
        });
        delivered.0
    }
}

impl Receiver for Delivered {
    fn deliver(&mut self, owner: u32, packet: &Packet<'_>) -> Fate {
        assert!(packet.frame.system_time != 0 || packet.frame.hardware_time != 0);
        self.0.push((owner, packet.transport[UDP_HEADER_LEN..].to_vec()));
        Fate::Consume
    }

    fn stray(&mut self, ip: &[u8], _: u16) {
        panic!("the kernel has its own copy of {ip:?}");
    }
}

pub(crate) fn open_ring(device: DeviceChoice, publisher: &Publisher) -> Ring {
    let settings = Settings { interfaces: vec!["near".into()], ..settings(device) };
    let (backend, fallback) = Backend::open_and_explain(&link("near"), &settings, 0, None).unwrap();
    assert_eq!(fallback, None);
    Ring::new(backend, link("near"), publisher)
}

/// Routes the groups, and 10.0.0.1, through the far interface. Keeps this thread's packets in order.
pub(crate) fn prepare_senders() {
    let commands = "ip address add 10.0.0.2/24 dev far; ip address add fd00::2/64 dev far nodad
                    ip neighbour add 10.0.0.1 dev far lladdr 2:0:0:0:0:1
                    ip route add 224.0.0.0/4 dev far
                    ip route add multicast ff05::/16 dev far table local";
    shell(commands);
    stay_on_this_cpu();
}

/// A socket that sends plain packets, and one whose packets have options.
fn senders(group: SocketAddr) -> [UdpSocket; 2] {
    let (source, level, name, options) = match group {
        SocketAddr::V4(_) => ("10.0.0.2:0", libc::SOL_IP, libc::IP_OPTIONS, [1; 8]),
        SocketAddr::V6(_) => {
            ("[fd00::2]:0", libc::SOL_IPV6, libc::IPV6_HOPOPTS, [0, 0, 1, 4, 0, 0, 0, 0])
        }
    };
    let sockets = [(); 2].map(|()| eventually(|| UdpSocket::bind(source).ok()));
    option::set_bytes(&sockets[1], level, name, &options).unwrap();
    sockets
}

fn flow(group: SocketAddr) -> FlowKey {
    FlowKey::new(Protocol::Udp, group, None)
}

#[test]
fn a_shared_flow_gets_each_datagram_once_whatever_its_length_or_options() {
    Host::run(&[], |_| {
        prepare_senders();
        let publisher = Publisher::create(None).unwrap();
        for device in DEVICES {
            let mut ring = open_ring(device, &publisher);
            for group in ["239.129.2.3:1", "[ff05::7]:1"].map(|it| it.parse().unwrap()) {
                let at = |port| SocketAddr::new(SocketAddr::ip(&group), port);
                ring.steer(&flow(group), Shared, 1).unwrap();
                ring.steer(&flow(at(2)), Exclusive, 2).unwrap();
                assert_eq!(ring.delivery(&flow(at(2))), Some(Shared));
                // The group's rule outlasts its first flow.
                for (owner, port) in [(1, 1), (2, 2)] {
                    for sender in senders(group) {
                        // At 1,473 bytes IPv4's last fragment has one byte.
                        let payloads = [0, 1473, 100, 9000, 1400].map(|len| pattern(len, len));
                        for payload in &payloads {
                            sender.send_to(payload, at(3)).unwrap();
                            sender.send_to(payload, at(port)).unwrap();
                        }
                        let delivered = Delivered::take(&mut ring, payloads.len());
                        assert!(delivered == payloads.map(|it| (owner, it)), "{device:?} {group}");
                    }
                    ring.unsteer(&flow(at(port)), owner);
                    ring.forget(&flow(at(port)), owner);
                }
                // Only with every rule gone can the same ones be added again.
                ring.steer(&flow(group), Exclusive, 1).unwrap();
                assert!(ring.steer(&flow(at(2)), Shared, 2).is_err());
                ring.unsteer(&flow(group), 1);
                ring.forget(&flow(group), 1);
                ring.steer(&flow(group), Shared, 1).unwrap();
            }
            let counters = ring.counters();
            assert_eq!((counters.drops_no_socket.get(), counters.drops_malformed.get()), (0, 0));
        }
    });
}

#[test]
fn a_shared_flow_leaves_what_came_by_unicast_or_broadcast_to_the_kernel() {
    Host::run(&[], |host| {
        prepare_senders();
        let (publisher, group) = (Publisher::create(None).unwrap(), "239.1.2.3:7001");
        let mut far = host.open("far", DeviceChoice::Mlx5).unwrap();
        for device in DEVICES {
            let mut ring = open_ring(device, &publisher);
            ring.steer(&flow(group.parse().unwrap()), Shared, 1).unwrap();
            for mac in [[2, 0, 0, 0, 0, 1], [0xff; 6], [1, 0, 0x5e, 1, 2, 3]] {
                let mut headers = UDP.headers(FAR, mac.len(), 0);
                headers[..6].copy_from_slice(&mac);
                headers[30..34].copy_from_slice(&[239, 1, 2, 3]);
                queue(&mut far, &UDP.frame(&headers, &mac));
            }
            far.flush();
            assert_eq!(Delivered::take(&mut ring, 1), [(1, vec![1, 0, 0x5e, 1, 2, 3])]);
        }
    });
}
