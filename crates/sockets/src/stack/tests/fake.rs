//! A kernel and a device that live in memory, and record what they are asked to do.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};
use shunt_backend::Backend;
use shunt_device::*;
use shunt_handover::{
    Failure, LateSegment, Outlook, Progress, Refusal, SharedArena, SocketInfo, Stream,
};
use shunt_netlink::{
    Change, IpoibAddress, Link, LinkKind, Mac, Policy, Route, RouteKind, RouteQuery,
};
use shunt_stats::Reason;
use shunt_sys::{Clock, Errno, Result, realtime_nanos};
use shunt_tcp::{Options, Snapshot};

use crate::Transport;
use crate::kernel::{Chosen, Kernel, Missed};
use crate::request::{local_of, peer_of};
use crate::rings::RingSlot;
use crate::socket::Socket;

pub(super) const INTERFACE: &str = "wire0";
pub(super) const NEAR: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
pub(super) const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
pub(super) const FAR_MAC: Mac = [2, 0, 0, 0, 0, 2];
pub(super) const WINDOW: u16 = 30_000;

/// What a test sets up and looks at.
#[derive(Default)]
pub(super) struct World {
    /// Frames on their way in, each with its time, and frames that have been sent.
    pub(super) arriving: VecDeque<(Vec<u8>, u64)>,
    pub(super) sent: Vec<Vec<u8>>,
    pub(super) rules: Vec<FlowKey>,
    pub(super) doorbells: usize,
    pub(super) device_has_failed: bool,
    changes: Vec<Change>,
    pub(super) policy: Policy,
    pub(super) gateway: Option<IpAddr>,
    pub(super) inspection_refusal: Option<Refusal>,
    pub(super) freeze_refusal: Option<Refusal>,
    pub(super) refuses_hand_backs: bool,
    /// The unread and the unacknowledged bytes of the connection that was last rebuilt.
    pub(super) rebuilt: Option<(Vec<u8>, Vec<u8>)>,
    /// What has been done to connections and their streams, in order.
    pub(super) log: Vec<&'static str>,
    pub(super) injected: usize,
}

#[derive(Clone)]
pub(super) struct Fake {
    world: Arc<Mutex<World>>,
    announcements: Arc<OwnedFd>,
    arena: Arc<Mutex<SharedArena>>,
}

impl Fake {
    pub(super) fn new() -> Self {
        let announcements = Arc::new(eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        Self {
            world: Arc::default(),
            announcements,
            arena: Arc::new(SharedArena::new().unwrap().into()),
        }
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    pub(super) fn announce(&self, change: Change) {
        self.world().changes.push(change);
        rustix::io::write(&self.announcements, &1_u64.to_ne_bytes()).unwrap();
    }

    pub(super) fn receive(&self, frame: Vec<u8>) {
        self.world().arriving.push_back((frame, realtime_nanos()));
    }

    fn note(&self, step: &'static str) {
        self.world().log.push(step);
    }

    fn the_link() -> Link {
        let (name, mac, kind) = (INTERFACE.into(), [2, 0, 0, 0, 0, 1], LinkKind::Ethernet);
        Link { index: 1, name, mac, mtu: 1500, up: true, running: true, kind, master: None }
    }
}

/// A connection on loopback appears to be between [`NEAR`] and [`FAR`].
fn disguise(fd: BorrowedFd<'_>, address: SocketAddr, ip: IpAddr) -> SocketAddr {
    if Transport::ask(fd).unwrap().is_tcp() { (ip, address.port()).into() } else { address }
}

#[rustfmt::skip]
impl Kernel for Fake {
    fn open(&mut self) -> Result<BorrowedFd<'_>, Reason> { Ok(self.announcements.as_fd()) }
    fn close(&mut self) {}
    fn is_home_of(&self, _: BorrowedFd<'_>) -> bool { true }
    fn announces_joins(&self) -> bool { true }
    fn policy(&mut self) -> (Policy, bool) { (self.world().policy, false) }
    fn translates(&mut self, _: Protocol, _: SocketAddr, _: SocketAddr) -> bool { true }
    fn usable_links(&self) -> Result<Vec<Link>, Reason> { Ok(vec![Self::the_link()]) }
    fn link(&mut self, _: u32) -> Result<Link> { Ok(Self::the_link()) }
    fn addresses(&mut self, _: u32) -> Vec<IpAddr> { vec![NEAR] }
    fn neighbour(&mut self, _: u32, _: IpAddr) -> Option<Mac> { Some(FAR_MAC) }
    fn ipoib_neighbour(&mut self, _: u32, _: IpAddr) -> Option<IpoibAddress> { None }
    fn use_neighbour(&mut self, _: u32, _: IpAddr) {}
    fn local_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> { Some(disguise(fd, local_of(fd)?, NEAR)) }
    fn peer_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> { Some(disguise(fd, peer_of(fd)?, FAR)) }
    fn udp_receiver(&mut self, _: SocketAddr, _: SocketAddr, _: u32) -> Option<u64> { None }
    fn inject(&mut self, _: &mut [u8], _: usize, _: u32) { self.world().injected += 1 }
    fn injection_works(&self) -> bool { true }
    fn collect_late(&mut self, _: BorrowedFd<'_>, _: &mut Stream) -> Result<LateSegment> { Ok(LateSegment::default()) }
    fn stored_options(&self, _: BorrowedFd<'_>, _: &Stream) -> Option<Options> { None }
    fn reset(&mut self, _: BorrowedFd<'_>, _: &Stream) { self.note("reset") }
    fn release(&mut self, _: &[Stream]) { self.note("release") }

    fn take_changes(&mut self, report: &mut dyn FnMut(Change)) {
        let _ = rustix::io::read(&self.announcements, &mut [0; 8]);
        self.world().changes.drain(..).for_each(report);
    }

    fn open_device(&self, _: &Link, _: usize) -> Result<Chosen, Reason> {
        self.world().device_has_failed = false;
        Ok((Backend::new(shunt_settings::DeviceChoice::Packet, MemoryDevice { fake: self.clone(), next: None }), None))
    }

    fn route(&mut self, query: &RouteQuery) -> Result<Route> {
        let is_local = [NEAR, Ipv4Addr::LOCALHOST.into()].contains(&query.destination);
        let kind = if is_local { RouteKind::Local } else { RouteKind::Unicast };
        let next_hop = self.world().gateway.unwrap_or(query.destination);
        Ok(Route { interface: 1, source: NEAR, next_hop, mtu: 1500, hop_limit: 64, kind })
    }

    fn inspect(&mut self, fd: BorrowedFd<'_>) -> Result<SocketInfo, Refusal> {
        self.world().inspection_refusal.map_or(Ok(()), Err)?;
        Ok(SocketInfo {
            local: self.local_address(fd).unwrap(), remote: self.peer_address(fd).unwrap(),
            bound_device: None, mark: 0, priority: 0, hop_limit: 64, has_default_ttl: true,
            traffic_class: 0, flow_label: 0, path_mtu: 1500, dont_fragment: true, max_pacing_rate: None,
            options: Options { nodelay: true, ..Options::default() },
        })
    }

    fn guard(&mut self, _: &Socket, _: &mut RingSlot) -> Result<Stream, Reason> {
        self.note("guard");
        Ok(self.arena.lock().unwrap().stream().unwrap())
    }

    fn freeze(&mut self, _: &Socket, _: &SocketInfo, stream: &mut Stream, (flow, _): (&FlowKey, &mut RingSlot))
    -> Result<(Snapshot, u64), Refusal> {
        assert!(self.world().rules.contains(flow), "a frozen socket would drop its segments");
        self.world().freeze_refusal.map_or(Ok(()), Err)?;
        self.note("freeze");
        let window = WINDOW.into();
        let snapshot = Snapshot { snd_wnd: window, rcv_wnd: window, mss: 1460, srtt: 100, ..Snapshot::default() };
        stream.publish_all(&Progress::from(&snapshot));
        Ok((snapshot, Clock::exact()))
    }

    fn restore(&mut self, _: BorrowedFd<'_>, stream: &mut Stream, _: Outlook) -> Result<(), Failure> {
        if self.world().refuses_hand_backs {
            return Err(Failure { step: "find any route", error: Errno::NETUNREACH });
        }
        assert!(!self.world().rules.is_empty(), "the kernel would answer a segment with a reset");
        let progress = stream.progress();
        let unread = stream.receive_ring().slices(progress.read, progress.unread()).concat();
        let queued = stream.send_ring().slices(progress.acknowledged, progress.queued()).concat();
        self.world().rebuilt = Some((unread, queued));
        self.note("restore");
        Ok(())
    }

    fn replay(&mut self, _: BorrowedFd<'_>, _: &Stream, missed: Missed<'_>) {
        self.note(match missed {
            Missed::Held(_) => "replay held",
            Missed::Fin(_) => "replay FIN",
            Missed::Reset(_) => "replay reset",
            Missed::Packet(_) => "replay packet",
        });
    }

    fn resume(&mut self, _: BorrowedFd<'_>, _: &Stream) -> Result<(), Failure> {
        self.note("resume");
        Ok(())
    }

    fn delegate(&mut self, _: BorrowedFd<'_>, _: &mut Stream, _: Outlook) -> Result<()> {
        self.note("delegate");
        Ok(())
    }
}

struct MemoryDevice {
    fake: Fake,
    next: Option<(Vec<u8>, u64)>,
}

#[rustfmt::skip]
impl Device for MemoryDevice {
    fn capabilities(&self) -> Capabilities { Capabilities { mtu: 1500, ..Capabilities::default() } }
    fn flush(&mut self) { self.fake.world().doorbells += 1 }
    fn consume(&mut self) { self.next = None }
    fn arm(&mut self) -> bool { self.peek().is_none() }
    fn wake_fd(&self) -> BorrowedFd<'_> { self.fake.announcements.as_fd() }
    fn keep_alive_fds(&self) -> Vec<BorrowedFd<'_>> { Vec::new() }
    fn counters(&self) -> Counters { Counters::default() }

    fn send(&mut self, frame: &Frame<'_>, doorbell: Doorbell) -> Result<(), SendError> {
        let mut bytes = frame.headers.to_vec();
        frame.payload.for_each(|piece| bytes.extend(piece));
        self.fake.world().sent.push(bytes);
        self.fake.world().doorbells += usize::from(doorbell == Doorbell::Now);
        Ok(())
    }

    fn peek(&mut self) -> Option<Received<'_>> {
        self.next = self.next.take().or_else(|| self.fake.world().arriving.pop_front());
        let (bytes, system_time) = self.next.as_ref()?;
        let checksum = Checksum::Trusted;
        Some(Received { bytes, checksum, tag: 0, segment_size: 0, system_time: *system_time, hardware_time: 0 })
    }

    fn steer(&mut self, flow: &FlowKey, _: Delivery, _: u32) -> io::Result<()> {
        self.fake.world().rules.push(*flow);
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.fake.world().rules.retain(|other| other != flow);
        Ok(())
    }

    fn maintain(&mut self, _: bool) -> Health {
        if self.fake.world().device_has_failed { Health::Failed } else { Health::Up }
    }
}
