//! Two private network namespaces joined by a veth pair, and frames to put on it.

use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SendFlags, SocketType};
use rustix::thread::{CpuSet, sched_getaffinity};
use shunt_device::{Checksum, Device, FlowKey, Frame, Protocol, checksum};
use shunt_netdev::Config;
use shunt_netns::{FAR_MAC, Hosts, NEAR_MAC, TIMEOUT, Veth, shell};

const NEAR_INDEX: u32 = 10;
const FAR_INDEX: u32 = 20;

/// The calling thread lives on the near side, whose interface is `near`.
pub(crate) struct Wire(Hosts);

impl Wire {
    pub(crate) fn new() -> Self {
        Self::with_options("")
    }

    /// `options` go to `ip link add` for both ends.
    pub(crate) fn with_options(options: &str) -> Self {
        let veth = Veth { indexes: [NEAR_INDEX, FAR_INDEX], options, ..Veth::named("near", "far") };
        let hosts = veth.between_hosts().with_addresses();
        hosts.on_each(|name, _, _| _ = shell(&format!("ip route add 224.0.0.0/4 dev {name}")));
        Self(hosts)
    }

    /// Waits until both ends carry packets, which the kernel arranges in the background.
    pub(crate) fn await_carrier(&self) {
        self.0.await_ready("fd00::");
    }

    pub(crate) fn far<T>(&self, action: impl FnOnce() -> T) -> T {
        self.0.far().run(action)
    }

    pub(crate) fn far_socket(&self, address: SocketAddr) -> UdpSocket {
        self.far(|| udp_socket(address))
    }

    /// Sends whole frames from the far side.
    pub(crate) fn inject(&self, frames: &[Vec<u8>]) {
        let socket =
            self.far(|| rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None)).unwrap();
        let mut address = [0_u32; 5];
        (address[0], address[1]) = (libc::AF_PACKET as u32, FAR_INDEX);
        // SAFETY: the array is a whole `sockaddr_ll`.
        assert_eq!(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), 20) }, 0);
        for frame in frames {
            rustix::net::send(&socket, frame, SendFlags::empty()).unwrap();
        }
    }
}

pub(crate) fn config() -> Config {
    Config::new(NEAR_INDEX, 1500)
}

/// The first and last CPUs that this thread may use.
pub(crate) fn two_cpus() -> [usize; 2] {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    [cpus[0], cpus[cpus.len() - 1]]
}

pub(crate) fn near(ipv6: bool, port: u16) -> SocketAddr {
    SocketAddr::new(if ipv6 { "fd00::1" } else { "10.0.0.1" }.parse().unwrap(), port)
}

pub(crate) fn far(ipv6: bool, port: u16) -> SocketAddr {
    SocketAddr::new(if ipv6 { "fd00::2" } else { "10.0.0.2" }.parse().unwrap(), port)
}

pub(crate) fn udp_flow(local: SocketAddr, remote: Option<SocketAddr>) -> FlowKey {
    FlowKey::new(Protocol::Udp, local, remote)
}

pub(crate) fn udp_socket(address: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    shunt_sys::option::set(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, 32 << 20).unwrap();
    socket
}

#[track_caller]
pub(crate) fn read(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = [0; 1 << 16];
    let len = socket.recv(&mut buffer).expect("the kernel got no datagram");
    buffer[..len].to_vec()
}

/// One of this side's kernel counters, named as by `nstat`.
pub(crate) fn kernel_counter(name: &str) -> u64 {
    let table = |file| fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap();
    let ipv4 = table("snmp");
    let lines: Vec<Vec<_>> = ipv4.lines().map(|line| line.split(' ').collect()).collect();
    let mut counters = table("snmp6");
    for [names, values] in lines.as_chunks().0 {
        for (field, value) in names.iter().zip(values) {
            counters += &format!("{}{field} {value}\n", names[0].trim_end_matches(':'));
        }
    }
    let mut words = counters.split_whitespace().skip_while(|word| *word != name);
    words.nth(1).unwrap().parse().unwrap()
}

pub(crate) fn is_ready(fd: impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// A received frame, copied.
pub(crate) struct Taken {
    pub(crate) bytes: Vec<u8>,
    pub(crate) checksum: Checksum,
    pub(crate) segment_size: u16,
    pub(crate) system_time: u64,
}

impl Taken {
    pub(crate) fn udp_payload(&self) -> &[u8] {
        &self.bytes[if self.bytes[14] >> 4 == 6 { 62 } else { 42 }..]
    }
}

/// Sleeps on the device until it has a frame.
#[track_caller]
pub(crate) fn take(device: &mut dyn Device) -> Taken {
    let start = Instant::now();
    loop {
        if let Some(place) = device.peek().map(|frame| frame.bytes.as_ptr()) {
            assert_eq!(device.peek().unwrap().bytes.as_ptr(), place, "peeking must not move on");
            let shunt_device::ReceivedFrame { bytes, checksum, segment_size, system_time, .. } =
                device.receive().unwrap();
            return Taken { bytes, checksum, segment_size, system_time };
        }
        assert!(start.elapsed() < TIMEOUT, "the device got no frame");
        assert!(!device.arm() || is_ready(device.wake_fd(), TIMEOUT), "the device never woke");
    }
}

/// Describes a packet between the two sides.
#[derive(Clone)]
pub(crate) struct Packet {
    pub(crate) protocol: Protocol,
    pub(crate) from: SocketAddr,
    pub(crate) to: SocketAddr,
    /// IPv4 options, or IPv6 destination options headers, in units of eight bytes.
    pub(crate) options: usize,
    pub(crate) sequence: u32,
}

impl Packet {
    pub(crate) fn new(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Self {
        Self { protocol, from, to, options: 0, sequence: 0 }
    }

    /// The headers, with zero checksums.
    pub(crate) fn headers(&self, payload_len: usize) -> Vec<u8> {
        let mut transport = [self.from.port(), self.to.port()].map(u16::to_be_bytes).concat();
        transport.extend(match self.protocol {
            Protocol::Udp => [(8 + payload_len as u16).to_be_bytes(), [0; 2]].concat(),
            Protocol::Tcp => {
                [self.sequence.to_be_bytes(), [0; 4], [0x50, 0x10, 1, 0], [0; 4]].concat()
            }
        });
        let len = (8 * self.options + transport.len() + payload_len) as u16;
        let outbound = self.to.ip() == far(self.to.is_ipv6(), 0).ip();
        let mut frame = if outbound { [FAR_MAC, NEAR_MAC] } else { [NEAR_MAC, FAR_MAC] }.concat();
        let protocol = self.protocol as u8;
        match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                frame.extend([8, 0, 0x45 + 2 * self.options as u8, 0]);
                frame.extend((20 + len).to_be_bytes());
                frame.extend([0, 0, 0, 0, 64, protocol, 0, 0]);
                frame.extend([from.octets(), to.octets()].concat());
                frame.extend(vec![1; 8 * self.options]);
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let next = |index| if index == self.options { protocol } else { 60 };
                frame.extend([0x86, 0xdd, 0x60, 0, 0, 0]);
                frame.extend([len.to_be_bytes(), [next(0), 64]].concat());
                frame.extend([from.octets(), to.octets()].concat());
                frame.extend(
                    (1..=self.options).flat_map(|index| [next(index), 0, 1, 4, 0, 0, 0, 0]),
                );
            }
            _ => panic!("mixed families"),
        }
        [frame, transport].concat()
    }

    /// The whole frame, with its checksums.
    pub(crate) fn bytes(&self, payload: &[u8]) -> Vec<u8> {
        let mut bytes = [&self.headers(payload.len()), payload].concat();
        assert!(checksum::finish_packet(&mut bytes[14..]));
        bytes
    }

    /// A frame to send, whose payload wraps in the middle.
    pub(crate) fn frame<'a>(&self, headers: &'a [u8], payload: &'a [u8]) -> Frame<'a> {
        Frame::new(
            headers,
            <[_; 2]>::from(payload.split_at(payload.len() / 2)).into(),
            self.protocol,
        )
    }
}

pub(crate) fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (seed..seed + len).map(|index| (index % 251) as u8).collect()
}
