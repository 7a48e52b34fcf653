//! A kernel and a device that live in memory, and record what they are asked to do.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::{EventfdFlags, eventfd};
use shunt_backend::{Backend, IpoibPeer};
use shunt_device::*;
use shunt_handover::{
    Failure, LateSegment, Outlook, Progress, Refusal, SharedArena, SocketInfo, Stream,
};
use shunt_netlink::{
    Change, Entry, IpoibAddress, Link, LinkKind, Mac, Route, RouteKind, RouteQuery,
};
use shunt_policy::{Direction, Flow, Objection, ObjectionKind, Tracking};
use shunt_stats::Reason;
use shunt_sys::{Clock, Errno, Result, realtime_nanos};
use shunt_tcp::{Options, Snapshot};

use crate::kernel::{Advice, Chosen, Kernel, Missed, Observer, Outline};
use crate::request::{local_of, peer_of};
use crate::rings::RingSlot;
use crate::socket::Socket;
use crate::{SleepList, Transport};

/// More frames than this in its ring stand for a flood that goes on arriving.
pub(super) const RING_DEPTH: usize = 4096;

pub(super) const INTERFACE: &str = "wire0";
pub(super) const NEAR: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
pub(super) const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
pub(super) const FAR_MAC: Mac = [2, 0, 0, 0, 0, 2];
pub(super) const WINDOW: u16 = 30_000;

pub(super) type Rule = fn(&Flow, Direction, Tracking) -> Option<ObjectionKind>;

/// What a test sets up and looks at.
#[derive(Default)]
pub(super) struct World {
    /// Frames on their way in, each with its time, and frames that have been sent.
    pub(super) arriving: VecDeque<(Vec<u8>, u64)>,
    pub(super) sent: Vec<Vec<u8>>,
    pub(super) rules: Vec<FlowKey>,
    pub(super) has_slow_commands: bool,
    pub(super) refuses_rules: bool,
    pub(super) doorbells: usize,
    pub(super) device_has_failed: bool,
    /// If set, the interface is an IPoIB one on the stand-in's card, with this one neighbour.
    pub(super) ipoib: Option<IpoibPeer>,
    changes: Vec<Change>,
    pub(super) advice: Vec<Advice>,
    /// The host's one rule, and whether that has changed since it was last announced.
    pub(super) rule: Option<Rule>,
    pub(super) has_policy_changed: bool,
    /// What connection tracking has for any flow, if it is on.
    pub(super) tracking: Option<Option<Entry>>,
    /// The neighbours' address, unless it is [`FAR_MAC`].
    pub(super) moved_to: Option<Option<Mac>>,
    pub(super) has_lost_address: bool,
    pub(super) keepalive: Option<shunt_tcp::Keepalive>,
    pub(super) route_queries: usize,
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
    wake: Arc<OwnedFd>,
    arena: Arc<Mutex<SharedArena>>,
}

impl Fake {
    pub(super) fn new() -> Self {
        let wake = Arc::new(eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        Self { world: Arc::default(), wake, arena: Arc::new(SharedArena::new().unwrap().into()) }
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    pub(super) fn announce(&self, change: Change) {
        self.world().changes.push(change);
    }

    /// Changes the host's rule, with an announcement.
    pub(super) fn set_rule(&self, rule: Rule) {
        let mut world = self.world();
        (world.rule, world.has_policy_changed) = (Some(rule), true);
    }

    pub(super) fn receive(&self, frame: Vec<u8>) {
        self.world().arriving.push_back((frame, realtime_nanos()));
    }

    fn note(&self, step: &'static str) {
        self.world().log.push(step);
    }

    pub(super) fn the_link(&self) -> Link {
        let (mac, kind) = match self.world().ipoib {
            Some(_) => ([0; 6], LinkKind::Infiniband),
            None => ([2, 0, 0, 0, 0, 1], LinkKind::Ethernet),
        };
        let name = INTERFACE.into();
        Link { index: 1, name, mac, mtu: 1500, up: true, running: true, kind, master: None }
    }
}

/// A connection on loopback appears to be between [`NEAR`] and [`FAR`].
fn disguise(fd: BorrowedFd<'_>, address: SocketAddr, ip: IpAddr) -> SocketAddr {
    if Transport::ask(fd).unwrap().is_tcp() { (ip, address.port()).into() } else { address }
}

#[rustfmt::skip]
impl Kernel for Fake {
    fn open(&mut self) -> Result<(), Reason> { Ok(()) }
    fn equip(&mut self) -> Result<(), Reason> { Ok(()) }
    fn close(&mut self) {}
    fn is_home_of(&self, _: BorrowedFd<'_>) -> bool { true }
    fn follow_links(&mut self) -> Result<BorrowedFd<'_>> { Err(Errno::INVAL) }
    fn follow_memberships(&mut self) -> Result<()> { Err(Errno::INVAL) }
    fn take_changes(&mut self, _: &mut dyn FnMut(Change)) {}
    fn reread_policy(&mut self) {}
    fn forget_links(&mut self) {}
    fn tracking(&mut self, _: u8, _: SocketAddr, _: SocketAddr) -> Result<Option<Entry>> { Ok(self.world().tracking.flatten()) }
    fn usable_links(&self) -> Result<Vec<Link>, Reason> { Ok(vec![self.the_link()]) }
    fn link(&mut self, _: u32) -> Result<Link> { Ok(self.the_link()) }
    fn addresses(&mut self, _: u32) -> Vec<IpAddr> { if self.world().has_lost_address { vec![] } else { vec![NEAR] } }
    fn neighbour(&mut self, _: u32, _: IpAddr) -> Option<Mac> { self.world().moved_to.unwrap_or(Some(FAR_MAC)) }
    fn ipoib_neighbour(&mut self, _: u32, _: IpAddr) -> Option<IpoibAddress> { self.world().ipoib.map(|_| [7; 20]) }
    fn ipoib_peer(&self, _: &Route, _: &IpoibAddress) -> io::Result<IpoibPeer> { self.world().ipoib.ok_or(io::ErrorKind::TimedOut.into()) }
    fn local_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> { Some(disguise(fd, local_of(fd)?, NEAR)) }
    fn peer_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> { Some(disguise(fd, peer_of(fd)?, FAR)) }
    fn udp_receiver(&mut self, _: SocketAddr, _: SocketAddr, _: u32) -> Option<u64> { None }
    fn inject(&mut self, _: &mut [u8], _: usize, _: u32) { self.world().injected += 1 }
    fn injection_works(&self) -> bool { true }
    fn collect_late(&mut self, _: BorrowedFd<'_>, _: &mut Stream) -> Result<LateSegment> { Ok(LateSegment::default()) }
    fn stored_options(&self, _: BorrowedFd<'_>, _: &Stream) -> Option<Options> { None }
    fn reset(&mut self, _: BorrowedFd<'_>, _: &Stream) { self.note("reset") }
    fn release(&mut self, _: &[Stream]) { self.note("release") }

    fn policy(&self) -> Outline {
        let World { rule, tracking, .. } = *self.world();
        Outline { is_empty: rule.is_none() && tracking.is_none(), tracks: tracking.is_some(), has_firewall: rule.is_some() }
    }

    fn judge(&mut self, flow: &Flow, direction: Direction, tracking: Tracking) -> Result<(), Objection> {
        let kind = self.world().rule.and_then(|rule| rule(flow, direction, tracking));
        kind.map_or(Ok(()), |kind| Err(Objection { kind, rule: "the rule".into() }))
    }

    fn route_kind(&mut self, address: IpAddr, _: Option<u32>) -> Result<RouteKind> {
        let is_local = address == Ipv4Addr::LOCALHOST || address == NEAR && !self.world().has_lost_address;
        Ok(if is_local { RouteKind::Local } else { RouteKind::Unicast })
    }

    fn open_device(&self, link: &Link, _: usize) -> Result<Chosen, Reason> {
        if link.kind == LinkKind::Infiniband {
            return Ok((Backend::on_card(link, &[], &Default::default()).unwrap(), None));
        }
        self.world().device_has_failed = false;
        Ok((Backend::new(shunt_settings::DeviceChoice::Packet, MemoryDevice { fake: self.clone(), next: None }), None))
    }

    fn route(&mut self, query: &RouteQuery) -> Result<Route> {
        self.world().route_queries += 1;
        let kind = self.route_kind(query.destination, None)?;
        let next_hop = self.world().gateway.unwrap_or(query.destination);
        Ok(Route { interface: 1, source: NEAR, next_hop, mtu: 1500, hop_limit: 64, kind })
    }

    fn inspect(&mut self, fd: BorrowedFd<'_>) -> Result<SocketInfo, Refusal> {
        self.world().inspection_refusal.map_or(Ok(()), Err)?;
        Ok(SocketInfo {
            local: self.local_address(fd).unwrap(), remote: self.peer_address(fd).unwrap(),
            bound_device: None, mark: 0, priority: 0, hop_limit: 64, has_default_ttl: true,
            traffic_class: 0, flow_label: 0, path_mtu: 1500, dont_fragment: true, max_pacing_rate: None,
            options: Options { nodelay: true, keepalive: self.world().keepalive, ..Options::default() },
        })
    }

    fn guard(&mut self, _: &Socket, _: &mut RingSlot) -> Result<Stream, Reason> {
        self.note("guard");
        Ok(self.arena.lock().unwrap().stream().unwrap())
    }

    fn freeze(&mut self, _: &Socket, _: &SocketInfo, stream: &mut Stream, (flow, _): (&FlowKey, &mut RingSlot))
    -> Result<(Snapshot, u64), Refusal> {
        let is_on_card = self.world().ipoib.is_some();
        assert!(is_on_card || self.world().rules.contains(flow), "a frozen socket would drop its segments");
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
        let is_on_card = self.world().ipoib.is_some();
        assert!(is_on_card || !self.world().rules.is_empty(), "the kernel would answer a segment with a reset");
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

#[rustfmt::skip]
impl Observer for Fake {
    fn watch_during(&self, sleep: &mut SleepList) { sleep.watch(-1, libc::POLLIN) }
    fn take_changes(&mut self, report: &mut dyn FnMut(Change)) { self.world().changes.drain(..).for_each(report) }
    fn take_advice(&mut self, report: &mut dyn FnMut(Advice)) { self.world().advice.drain(..).for_each(report) }
    fn repeat(&mut self, _: &Advice) { self.note("repeat advice") }
    fn follow_policy(&mut self, _: bool) -> bool { std::mem::take(&mut self.world().has_policy_changed) }
    fn use_neighbour(&mut self, _: u32, _: IpAddr, confirmed: Option<Mac>) -> Option<Mac> { self.note(if confirmed.is_some() { "confirm neighbour" } else { "use neighbour" }); None }
    fn keep_tracked(&mut self, _: &Flow, _: &Entry) { self.note("keep tracked") }
    fn untrack(&mut self, _: &Flow) { self.note("untrack") }
}

struct MemoryDevice {
    fake: Fake,
    next: Option<(Vec<u8>, u64)>,
}

#[rustfmt::skip]
impl Device for MemoryDevice {
    fn should_close_when_idle(&self) -> bool { true }
    fn capabilities(&self) -> Capabilities { Capabilities { mtu: 1500, ..Capabilities::default() } }
    fn flush(&mut self) { self.fake.world().doorbells += 1 }
    fn consume(&mut self) { self.next = None }
    fn arm(&mut self) -> bool { self.peek().is_none() }
    fn wake_fd(&self) -> BorrowedFd<'_> { self.fake.wake.as_fd() }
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

    fn occupancy(&mut self) -> Occupancy {
        match usize::from(self.next.is_some()) + self.fake.world().arriving.len() {
            0 => Occupancy::Empty,
            1 => Occupancy::One,
            _ => Occupancy::Unknown,
        }
    }

    fn most_waiting(&self) -> usize {
        RING_DEPTH
    }

    fn slow_commands(&self) -> Option<Box<dyn Commands>> {
        let copy = || Box::new(Self { fake: self.fake.clone(), next: None }) as _;
        self.fake.world().has_slow_commands.then(copy)
    }

    fn maintain(&mut self, _: bool) -> Health {
        if self.fake.world().device_has_failed { Health::Failed } else { Health::Up }
    }
}

impl Commands for MemoryDevice {
    fn steer(&mut self, flow: &FlowKey, _: Delivery, _: u32) -> io::Result<()> {
        let mut world = self.fake.world();
        if world.refuses_rules {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        world.rules.push(*flow);
        Ok(())
    }

    fn unsteer(&mut self, flow: &FlowKey) -> io::Result<()> {
        self.fake.world().rules.retain(|other| other != flow);
        Ok(())
    }
}
