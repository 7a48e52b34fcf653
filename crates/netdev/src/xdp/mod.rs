//! The `xdp` device: `AF_XDP` sockets on all of an interface's queues.

mod detour;
mod program;
mod queue;
mod ring;
mod stamp;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use shunt_device::{
    Capabilities, Checksum, Commands, Counters, Delivery, Device, Doorbell, ETHERNET_HEADER_LEN,
    Errand, FlowKey, Frame, Health, Protocol, Received, SendError, SlowReading, checksum, wake,
};
use shunt_sys::HiddenFd;

use self::detour::Detour;
use self::program::Maps;
use self::queue::{Buffers, Queue};
use self::stamp::LeapSeconds;
use crate::bpf::{Map, MapKind};
use crate::error::Step;
use crate::packet::{SEGMENTATION_LIMIT, Sidecar};
use crate::rules::{Key, Rules};
use crate::{Config, OpenError, gauge, link};

/// The kernel's `XDP_PACKET_HEADROOM`, an Ethernet header, and a stamp or a VLAN tag.
const BUFFER_OVERHEAD: usize = 256 + ETHERNET_HEADER_LEN + stamp::LEN;
const BUFFER_LENS: [usize; 2] = [2048, 4096];
const FEWEST_RECEIVE_BUFFERS: usize = 64;
/// Sent frames keep their buffers until the driver has finished with them.
const FEWEST_SEND_BUFFERS: usize = 256;

/// Where the frame that is to be received next lies.
#[derive(Clone, Copy, Debug)]
enum Source {
    Queue(usize),
    Sidecar,
}

/// A device that owns an interface's XDP hook and takes steered frames inside its driver.
///
/// XDP cannot copy a frame, so it passes a [`Delivery::Shared`] flow on, and a packet socket takes
/// the copy. It also passes a datagram whose queue is full, which the flow's own socket then holds.
#[derive(Debug)]
pub struct XdpDevice {
    /// Never empty. The first one can also send.
    queues: Box<[Queue]>,
    /// The queue that was looked at last.
    turn: usize,
    /// The source is chosen once for each frame, so that the frame stays the next until it is
    /// consumed.
    source: Option<Source>,
    sidecar: Sidecar,
    /// Whether frames are sent through the sidecar. In copy mode that is faster than `AF_XDP`, and
    /// has the offloads.
    sidecar_sends: bool,
    /// Alternates, to choose between the sidecar and a queue whose frame has no timestamp.
    sidecar_is_due: bool,
    /// An epoll set over the receiving sockets. It exists only if there are several, because it
    /// adds to the cost of each frame.
    wake: Option<HiddenFd>,
    link: HiddenFd,
    leap_seconds: LeapSeconds,
    rules: Rules,
    control: HiddenFd,
    /// The interface's receive queues. The kernel takes its RTNL lock to count them.
    queue_count: SlowReading<Option<u32>>,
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
        let driver_ring = link::receive_ring_len(&control, config.ifindex);
        let buffers = size_buffers(&config, count as usize, driver_ring)?;
        let queue_sockets = (0..count).map(|_| queue::socket()).collect::<Result<Vec<_>, _>>()?;
        let rules = Rules::new(&config)?;
        let sockets = Map::new::<u32, u32>(MapKind::XdpSockets, count)
            .privileged_step("create a map of XDP sockets", "CAP_NET_ADMIN")?;
        let (gauges, detour) = (gauge::map(count)?, Detour::new()?);
        let maps = Maps { rules: &rules, sockets: &sockets, gauges: &gauges, detour: &detour };
        let link = program::attach(config.ifindex, mac, maps)?;

        let open_queue = |(index, socket): (u32, HiddenFd)| {
            let buffers = if index == 0 { buffers } else { Buffers { send: 1, ..buffers } };
            let queue = Queue::new(socket, &config, index, buffers, &gauges)?;
            sockets
                .insert(&index.to_ne_bytes(), queue.socket.as_raw_fd() as u32)
                .step("register an XDP socket")?;
            Ok(queue)
        };
        let queues =
            (0..).zip(queue_sockets).map(open_queue).collect::<Result<Box<[_]>, OpenError>>()?;
        let quarter = Config { receive_memory: config.receive_memory / 4, ..config };
        let sidecar = Sidecar::new(&quarter, &rules, |asm| detour.emit_end(asm))?;
        let wake = (count > 1).then(|| wake_set(&queues)).transpose()?;
        let own = HiddenFd::duplicate(&control).step("copy a socket")?;
        let queue_count = SlowReading::new(move || link::receive_queues(&own, config.ifindex).ok());
        let zero_copy = queues[0].zero_copy;
        tracing::debug!(interface = name, queues = count, zero_copy, "opened an xdp device");
        Ok(Self {
            sidecar_sends: !(zero_copy || config.always_drive),
            queues,
            turn: 0,
            source: None,
            sidecar,
            sidecar_is_due: false,
            wake,
            link,
            leap_seconds: LeapSeconds::now(),
            rules,
            control,
            queue_count,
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

    #[inline]
    fn find_source(&mut self) -> Option<Source> {
        // The sidecar is asked both before and after the queues, so that an older frame in either
        // is not missed.
        let sidecar_had_frame = self.sidecar.has_frame();
        if !(0..self.queues.len()).any(|_| self.next_queue().has_frame()) {
            self.next_queue().drive();
            return sidecar_had_frame.then_some(Source::Sidecar);
        }
        let is_sidecars = self.sidecar.has_frame() && self.sidecar_goes_first();
        Some(if is_sidecars { Source::Sidecar } else { Source::Queue(self.turn) })
    }

    /// Chooses between the sidecar's frame and the queues' oldest.
    fn sidecar_goes_first(&mut self) -> bool {
        self.sidecar_is_due ^= true;
        let arrivals = self.queues.iter().filter_map(Queue::peek);
        match arrivals.map(|frame| self.leap_seconds.split(frame).0).min() {
            None | Some(0) => self.sidecar_is_due,
            Some(time) => self.sidecar.ring.head().is_some_and(|frame| frame.system_time < time),
        }
    }

    #[cold]
    fn check_link(&mut self) {
        self.sidecar.take_error();
        self.queues[0].was_refused = false;
        let (socket, ifindex) = (&self.control, self.config.ifindex);
        // The XDP program fits only the MAC address that it was made for.
        let is_outdated = link::ethernet(socket, ifindex).is_ok_and(|now| now.mac != self.mac);
        self.health =
            if is_outdated || self.health == Health::Failed || self.queues[0].was_orphaned() {
                Health::Failed
            } else {
                link::health(socket, ifindex)
            };
    }
}

fn wake_set(queues: &[Queue]) -> Result<HiddenFd, OpenError> {
    wake::any_of(queues.iter().map(|queue| queue.socket.as_fd())).step("create an epoll set")
}

/// The first queue's buffers. In zero-copy mode the kernel's own traffic uses them too, so that
/// mode needs as many as the driver's ring has.
fn size_buffers(config: &Config, queues: usize, driver_ring: usize) -> Result<Buffers, OpenError> {
    let len = BUFFER_LENS.into_iter().find(|len| config.mtu + BUFFER_OVERHEAD <= *len);
    let len = len.ok_or(OpenError::NoXdp("the MTU is above 3816, too large for an XDP buffer"))?;
    let room = config.receive_memory / len / queues;
    if room < FEWEST_RECEIVE_BUFFERS {
        return Err(OpenError::NoXdp("the interface has too many queues for the receive memory"));
    }
    let wanted = config.receive_slots.clamp(FEWEST_RECEIVE_BUFFERS, room).next_power_of_two();
    let send = config.send_slots.max(FEWEST_SEND_BUFFERS).next_power_of_two();
    let receive = if wanted > room { wanted / 2 } else { wanted };
    Ok(Buffers { len, receive, send, may_replace_drivers: receive >= driver_ring })
}

impl Commands for XdpDevice {
    fn steer(&mut self, flow: &FlowKey, delivery: Delivery, _tag: u32) -> io::Result<()> {
        if delivery == Delivery::Shared && !self.sidecar.listens() {
            let wake = match &mut self.wake {
                Some(wake) => wake,
                none => none.insert(wake_set(&self.queues)?),
            };
            self.sidecar.listen(wake)?;
        } else if flow.protocol == Protocol::Udp {
            self.sidecar.watch()?;
        }
        self.rules.insert(&Key::new(flow)?, delivery)
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.rules.remove(&Key::new(flow)?)
    }
}

impl Device for XdpDevice {
    fn capabilities(&self) -> Capabilities {
        let segmentation_limit = if self.sidecar_sends { SEGMENTATION_LIMIT } else { 0 };
        let Config { mtu, whole_groups, send_slots, use_udp_offload_headers, .. } = self.config;
        Capabilities {
            mtu,
            segmentation_limit,
            segments_datagrams: self.sidecar_sends && use_udp_offload_headers,
            send_depth: send_slots,
            whole_groups,
            steers_fragments: true,
            keeps_batches_whole: !self.sidecar_sends,
            cuts_fragments: self.sidecar_sends && use_udp_offload_headers,
            ..Capabilities::default()
        }
    }

    #[inline]
    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        if self.health != Health::Up {
            return Err(SendError::Down);
        }
        if self.sidecar_sends {
            return self.sidecar.send(frame, doorbell);
        }
        frame.cut_size(self.config.mtu, 0)?;
        self.queues[0].send(frame)?;
        if doorbell == Doorbell::Now {
            self.flush();
        }
        Ok(())
    }

    #[inline]
    fn flush(&mut self) {
        if self.sidecar_sends { self.sidecar.flush() } else { self.queues[0].flush() }
    }

    fn steer_fragments(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.rules.insert_for_fragments(&Key::new(flow)?)
    }

    fn unsent(&mut self) -> Range<u64> {
        if self.sidecar_sends { self.sidecar.unsent() } else { self.queues[0].unsent() }
    }

    #[inline]
    fn peek(&mut self) -> Option<Received<'_>> {
        self.source = self.source.or_else(|| self.find_source());
        let Source::Queue(index) = self.source? else { return self.sidecar.ring.head() };
        let (system_time, bytes) = self.leap_seconds.split(self.queues[index].peek()?);
        let never_had_checksum =
            |packet| checksum::is_unfinished(packet) && checksum::verify_ip_header(packet);
        let trusted =
            self.is_veth && bytes.get(ETHERNET_HEADER_LEN..).is_some_and(never_had_checksum);
        let checksum = if trusted { Checksum::Trusted } else { Checksum::Unverified };
        Some(Received { bytes, checksum, tag: 0, segment_size: 0, system_time, hardware_time: 0 })
    }

    #[inline]
    fn consume(&mut self) {
        match self.source.take() {
            Some(Source::Queue(index)) => self.queues[index].consume(),
            Some(Source::Sidecar) => self.sidecar.ring.consume(),
            None => {}
        }
    }

    fn hold_backlog(&mut self, bytes: usize) {
        self.sidecar.hold_backlog(bytes, self.wake.as_ref());
    }

    /// A veth copies every packet for an XDP program. A card's driver does not, and many drop the
    /// link when a program detaches.
    fn should_close_when_idle(&self) -> bool {
        self.is_veth
    }

    fn most_waiting(&self) -> usize {
        let each = self.config.receive_slots.max(FEWEST_RECEIVE_BUFFERS).next_power_of_two();
        // The queues may take turns with the sidecar.
        2 * (each * self.queues.len()).max(self.sidecar.ring.most_waiting())
    }

    fn arm(&mut self) -> bool {
        if self.sidecar.listens() && self.sidecar.take_error() {
            self.check_link();
        }
        self.sidecar.is_idle()
            && self.queues.iter_mut().all(|queue| {
                let is_empty = !queue.has_frame();
                queue.drive();
                is_empty
            })
    }

    fn wake_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_ref().unwrap_or(&self.queues[0].socket).as_fd()
    }

    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.link.as_fd(), self.rules.map.as_fd()]
    }

    fn maintain(&mut self, thorough: bool) -> Health {
        if self.health == Health::Failed {
            return self.health;
        }
        self.flush();
        self.queues[0].reclaim();
        if thorough {
            self.queue_count.ask();
            self.queues.iter_mut().for_each(Queue::collect_drops);
            self.sidecar.maintain(self.wake.as_ref());
            self.leap_seconds = LeapSeconds::now();
        }
        let was_refused = self.sidecar.take_refusal() || self.queues[0].was_refused;
        if was_refused || thorough || self.health == Health::Down {
            self.check_link();
        }
        if self.queue_count.take().flatten().is_some_and(|now| now as usize != self.queues.len()) {
            self.health = Health::Failed;
        }
        self.health
    }

    fn slow_readings(&mut self) -> Vec<Errand> {
        Vec::from_iter(self.queue_count.errand())
    }

    fn counters(&self) -> Counters {
        self.queues.iter().map(Queue::counters).chain([self.sidecar.counters()]).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_keeps_its_own_buffers_unless_it_would_get_as_many() {
        let sized = |queues, receive_memory| {
            let config = Config { receive_memory, ..Config::new(1, 1500) };
            let buffers = size_buffers(&config, queues, 1024).unwrap();
            (buffers.receive, buffers.may_replace_drivers)
        };
        assert_eq!(sized(4, 8 << 20), (1024, true));
        assert_eq!(sized(32, 8 << 20), (128, false));
        assert_eq!(sized(32, 1 << 30), (2048, true));
    }
}
