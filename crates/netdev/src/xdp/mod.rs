//! The `xdp` device: `AF_XDP` sockets on all of an interface's queues.

mod program;
mod queue;
mod ring;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use shunt_device::{
    Capabilities, Checksum, Counters, Delivery, Device, ETHERNET_HEADER_LEN, FlowKey, Frame,
    Health, Received, SendError, checksum,
};
use shunt_sys::HiddenFd;

use self::queue::{Buffers, Queue};
use crate::bpf::{Map, MapKind};
use crate::error::Step;
use crate::rules::{Key, Rules};
use crate::{Config, OpenError, link, wake};

/// The kernel's `XDP_PACKET_HEADROOM`, an Ethernet header and a VLAN tag.
const BUFFER_OVERHEAD: usize = 256 + ETHERNET_HEADER_LEN + 4;
const BUFFER_LENS: [usize; 2] = [2048, 4096];
const FEWEST_RECEIVE_BUFFERS: usize = 64;
/// Sent frames keep their buffers until the driver has finished with them.
const FEWEST_SEND_BUFFERS: usize = 256;

/// A device that owns an interface's XDP hook and takes steered frames inside its driver.
///
/// It steers [`Delivery::Exclusive`] flows only: XDP cannot give the kernel a copy.
#[derive(Debug)]
pub struct XdpDevice {
    /// Never empty. The first one also sends.
    queues: Box<[Queue]>,
    /// The queue that was looked at last.
    turn: usize,
    /// Watches all the sockets, if there are several.
    wake: Option<HiddenFd>,
    link: HiddenFd,
    rules: Rules,
    control: HiddenFd,
    mac: [u8; 6],
    /// A veth hands over frames whose checksums are unfinished, and XDP is not told which.
    is_veth: bool,
    health: Health,
    config: Config,
}

impl XdpDevice {
    /// Opens the device. Needs `CAP_NET_RAW`, `CAP_BPF`, `CAP_NET_ADMIN` and lockable memory.
    ///
    /// After an error nothing is left on the interface, and `packet` may still work there.
    pub fn open(config: &Config) -> Result<Self, OpenError> {
        let config = config.checked()?;
        let control = link::control_socket()?;
        let link::Ethernet { name, mac } = link::ethernet(&control, config.ifindex)?;
        let count =
            link::receive_queues(&control, config.ifindex).step("count the interface's queues")?;
        let is_veth = link::is_veth(&control, config.ifindex);
        let buffers = size_buffers(&config, count as usize)?;
        let queue_sockets = (0..count).map(|_| queue::socket()).collect::<Result<Vec<_>, _>>()?;
        let rules = Rules::new(config.max_flows)?;
        let sockets = Map::new::<u32>(MapKind::XdpSockets, count)
            .privileged_step("create a map of XDP sockets", "CAP_NET_ADMIN")?;
        let link = program::attach(config.ifindex, mac, &rules, &sockets)?;

        let open_queue = |(index, socket): (u32, HiddenFd)| {
            let buffers = if index == 0 { buffers } else { Buffers { send: 1, ..buffers } };
            let queue = Queue::new(socket, config.ifindex, index, buffers)?;
            sockets
                .insert(&index.to_ne_bytes(), queue.socket.as_raw_fd() as u32)
                .step("register an XDP socket")?;
            Ok(queue)
        };
        let queues =
            (0..).zip(queue_sockets).map(open_queue).collect::<Result<Box<[_]>, OpenError>>()?;
        let wake = (count > 1)
            .then(|| wake::any_of(queues.iter().map(|it| it.socket.as_fd())))
            .transpose()?;
        tracing::debug!(
            interface = name,
            queues = count,
            zero_copy = queues[0].zero_copy,
            "opened an xdp device"
        );
        Ok(Self {
            queues,
            turn: 0,
            wake,
            link,
            rules,
            control,
            mac,
            is_veth,
            health: Health::Up,
            config,
        })
    }

    #[inline]
    fn next_queue(&mut self) -> &mut Queue {
        self.turn = if self.turn + 1 < self.queues.len() { self.turn + 1 } else { 0 };
        &mut self.queues[self.turn]
    }

    #[cold]
    fn check_link(&mut self) {
        self.queues[0].troubled = false;
        let (socket, ifindex) = (&self.control, self.config.ifindex);
        // The program and the sockets were made for the address and the queues as they were.
        let is_outdated = link::ethernet(socket, ifindex).is_ok_and(|now| now.mac != self.mac)
            || link::receive_queues(socket, ifindex)
                .is_ok_and(|now| now as usize != self.queues.len());
        self.health = if is_outdated || self.queues[0].was_orphaned() {
            Health::Failed
        } else {
            link::health(socket, ifindex)
        };
    }
}

/// The first queue's buffers.
fn size_buffers(config: &Config, queues: usize) -> Result<Buffers, OpenError> {
    let len = BUFFER_LENS.into_iter().find(|len| config.mtu + BUFFER_OVERHEAD <= *len);
    let len = len.ok_or(OpenError::NoXdp("the MTU is above 3822, too large for an XDP buffer"))?;
    let room = config.receive_memory / len / queues;
    if room < FEWEST_RECEIVE_BUFFERS {
        return Err(OpenError::NoXdp("the interface has too many queues for the receive memory"));
    }
    let wanted = config.receive_slots.clamp(FEWEST_RECEIVE_BUFFERS, room).next_power_of_two();
    let send = config.send_slots.max(FEWEST_SEND_BUFFERS).next_power_of_two();
    Ok(Buffers { len, receive: if wanted > room { wanted / 2 } else { wanted }, send })
}

impl Device for XdpDevice {
    fn capabilities(&self) -> Capabilities {
        Capabilities { mtu: self.config.mtu, ..Capabilities::default() }
    }

    #[inline]
    fn send(&mut self, frame: &Frame<'_>) -> Result<(), SendError> {
        if self.health != Health::Up {
            return Err(SendError::Down);
        }
        if frame.total_len() > ETHERNET_HEADER_LEN + self.config.mtu {
            return Err(SendError::TooLong);
        }
        self.queues[0].send(frame)
    }

    #[inline]
    fn flush(&mut self) {
        self.queues[0].flush();
    }

    #[inline]
    fn receive(&mut self) -> Option<Received<'_>> {
        if !(0..self.queues.len()).any(|_| self.next_queue().has_frame()) {
            self.next_queue().drive();
            return None;
        }
        let bytes = self.queues[self.turn].receive()?;
        let never_had_checksum =
            |packet| checksum::is_unfinished(packet) && checksum::verify_ip_header(packet);
        let trusted =
            self.is_veth && bytes.get(ETHERNET_HEADER_LEN..).is_some_and(never_had_checksum);
        let checksum = if trusted { Checksum::Trusted } else { Checksum::Unverified };
        Some(Received {
            bytes,
            checksum,
            tag: 0,
            segment_size: 0,
            system_time: 0,
            hardware_time: 0,
        })
    }

    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, _tag: u32) -> io::Result<()> {
        if delivery == Delivery::Shared {
            let problem = "xdp cannot share a flow with the kernel; the packet device can";
            return Err(io::Error::new(io::ErrorKind::Unsupported, problem));
        }
        self.rules.insert(&Key::new(flow)?, delivery)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.rules.remove(&Key::new(flow)?)
    }

    fn arm(&mut self) -> bool {
        self.queues.iter_mut().all(|queue| {
            let is_empty = !queue.has_frame();
            queue.drive();
            is_empty
        })
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_ref().unwrap_or(&self.queues[0].socket).as_fd()
    }

    fn anchors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.link.as_fd()]
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        if self.health == Health::Failed {
            return self.health;
        }
        self.flush();
        self.queues[0].reclaim();
        if thorough {
            self.queues.iter_mut().for_each(Queue::collect_drops);
        }
        if thorough || self.queues[0].troubled || self.health == Health::Down {
            self.check_link();
        }
        self.health
    }

    fn counters(&self) -> Counters {
        self.queues[1..].iter().map(Queue::counters).fold(self.queues[0].counters(), |sum, it| {
            Counters {
                receive_completions: sum.receive_completions + it.receive_completions,
                receive_drops: sum.receive_drops + it.receive_drops,
                free_buffers: sum.free_buffers + it.free_buffers,
                total_buffers: sum.total_buffers + it.total_buffers,
                ..sum
            }
        })
    }
}
