//! The card on a veth, with a real kernel at the other end.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;

use parking_lot::{Mutex, MutexGuard};
use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_model::{Config, Event, InterfacePort, Match, Port};
use shunt_netns::{Veth, eventually, shell, stay_on_this_cpu};

use crate::driver::{Driver, PATIENCE};
use crate::frames::{address, has_right_checksums, udp_to, unfinished};

/// A child process briefly holds every descriptor, and so another test's end of a cable.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Hosts 1 and 2: private network namespaces, joined by a veth with its offloads on.
pub(crate) struct Hosts {
    hosts: shunt_netns::Hosts,
    _turn: MutexGuard<'static, ()>,
}

impl Hosts {
    pub(crate) fn new() -> Self {
        let turn = ONE_AT_A_TIME.lock();
        let veth = Veth { indexes: [11, 12], ..Veth::named("wire", "wire") };
        let hosts = veth.between_hosts().with_addresses();
        stay_on_this_cpu();
        Self { hosts, _turn: turn }
    }

    pub(crate) fn enter(&self, host: u8) {
        [self.hosts.near(), self.hosts.far()][usize::from(host) - 1].enter();
    }

    pub(crate) fn port(&self, host: u8, cable: Option<&Path>) -> std::io::Result<InterfacePort> {
        self.enter(host);
        InterfacePort::open(&shunt_netdev::Config::new(10 + u32::from(host), 1500), cable)
    }

    /// A card with two receive WQEs posted, so that any burst outruns them.
    pub(crate) fn card(&self, host: u8, cable: Option<&Path>) -> Driver {
        let mut driver = Driver::on(Config::default(), self.port(host, cable).unwrap());
        driver.post_receives(2);
        driver
    }

    pub(crate) fn socket(&self, ipv6: bool, host: u8, port: u16) -> UdpSocket {
        self.enter(host);
        let socket = UdpSocket::bind(address(ipv6, host, port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        shunt_sys::option::set(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 32 << 20).unwrap();
        socket
    }
}

#[test]
fn a_steered_flow_wakes_the_card_and_bypasses_the_kernel() {
    let hosts = Hosts::new();
    let (mut driver, own, peer) =
        (hosts.card(1, None), hosts.socket(false, 1, 7), hosts.socket(false, 2, 9));
    let mut buffer = [0; 9];
    driver.post(&driver.inline_send(&unfinished(&udp_to(2, 9), b"out")));
    assert_eq!(peer.recv(&mut buffer).unwrap(), 3);

    let rule = driver.steer(&udp_to(1, 7), 0);
    assert!(driver.card.before_sleep() && !driver.card.keep_alive_fds().is_empty());
    let before = shunt_sys::realtime_nanos();
    (0..5).for_each(|_| _ = peer.send_to(b"card", address(false, 1, 7)).unwrap());
    assert!(driver.is_woken_within(PATIENCE));
    let woken = shunt_sys::realtime_nanos();
    driver.card.destroy_rule(rule).unwrap();
    peer.send_to(b"kernel", address(false, 1, 7)).unwrap();
    assert_eq!(own.recv(&mut buffer).unwrap(), 6);

    let frames: Vec<_> = std::iter::from_fn(|| driver.next_frame()).collect();
    assert_eq!(frames.len(), 5, "what arrived before the rule went is still delivered");
    assert!(frames.iter().all(|(_, frame)| frame.ends_with(b"card") && has_right_checksums(frame)));
    let ticks = u64::from(frames[0].0.word(48)) << 32 | u64::from(frames[0].0.word(52));
    assert!((before..woken).contains(&driver.card.system_time(ticks)), "the time is the port's");
}

#[test]
fn merged_frames_arrive_as_a_wire_would_have_carried_them() {
    let hosts = Hosts::new();
    let mut driver = hosts.card(1, None);
    let bytes: Vec<u8> = (0..60_000).map(|i| (i % 251) as u8).collect();
    let collect = |driver: &mut Driver, headers: usize, total: usize| {
        let mut payloads: Vec<Vec<u8>> = Vec::new();
        while payloads.iter().map(Vec::len).sum::<usize>() < total {
            let (cqe, frame) = eventually(|| driver.next_frame());
            assert!(frame.len() <= 1514 && cqe.0[28] == 7 && has_right_checksums(&frame));
            payloads.push(frame[headers..].to_vec());
        }
        payloads
    };
    for (ipv6, ip_end) in [(false, 34), (true, 54)] {
        let (own, peer) = (address(ipv6, 1, 7), hosts.socket(ipv6, 2, 9));
        driver.steer(&FlowKey::new(Protocol::Udp, own, None), 0);
        shunt_sys::option::set(&peer, libc::SOL_UDP, libc::UDP_SEGMENT, 1100).unwrap();
        peer.send_to(&bytes, own).unwrap();
        assert!(collect(&mut driver, ip_end + 8, 60_000).iter().eq(bytes.chunks(1100)));

        hosts.enter(1);
        let _listener = TcpListener::bind(own).unwrap();
        hosts.enter(2);
        let mut stream = TcpStream::connect(own).unwrap();
        stream.set_nodelay(true).unwrap();
        let rule = driver.steer(&FlowKey::new(Protocol::Tcp, own, None), 0);
        stream.write_all(&bytes[..6000]).unwrap();
        assert!(collect(&mut driver, ip_end + 32, 6000).concat() == bytes[..6000]);
        driver.card.destroy_rule(rule).unwrap();
        while driver.next_frame().is_some() {}
    }
}

/// Not every kernel has VLANs, so here the veth plays a VLAN's interface above an idle one.
#[test]
fn a_vlans_flow_gets_its_tag_back_and_bypasses_the_kernel() {
    let hosts = Hosts::new();
    let (peer, own) = (hosts.socket(false, 2, 9), hosts.socket(false, 1, 7));
    shell("ip link add trunk index 20 up type veth peer name idle");
    shell("ip link set idle up");
    eventually(|| shell("ip link show trunk").contains("state UP").then_some(()));
    let mut port = InterfacePort::open(&shunt_netdev::Config::new(20, 1500), None).unwrap();
    port.add_vlan(42, &shunt_netdev::Config::new(11, 1500)).unwrap();
    let matches = Match { flow: Some(udp_to(1, 7)), vlan: shunt_model::Vlan::Id(42), mac: None };

    port.steer(&matches, Delivery::Exclusive).unwrap();
    peer.send_to(b"card", address(false, 1, 7)).unwrap();
    let frame = eventually(|| port.peek().map(|arrival| arrival.bytes.to_vec()));
    port.unsteer(&matches).unwrap();
    peer.send_to(b"kernel", address(false, 1, 7)).unwrap();

    assert_eq!(frame[12..18], [0x81, 0, 0, 42, 8, 0]);
    assert!(frame.ends_with(b"card"));
    assert_eq!(own.recv(&mut [0; 9]).unwrap(), 6);
}

#[test]
fn the_carrier_gives_port_events() {
    let hosts = Hosts::new();
    let mut driver = hosts.card(1, None);
    hosts.enter(2);
    for (command, event) in [("set wire down", Event::PortDown), ("set wire up", Event::PortUp)] {
        shell(&format!("ip link {command}"));
        let next = eventually(|| {
            driver.card.maintain(true);
            driver.card.take_event()
        });
        assert_eq!(next, event);
    }
}
