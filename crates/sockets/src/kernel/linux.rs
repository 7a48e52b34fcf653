//! The real [`Kernel`]: netlink, `TCP_REPAIR` and the watcher.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use shunt_device::FlowKey;
use shunt_handover::{
    Failure, Handover, LateSegment, Outlook, Persistence, Refusal, SocketInfo, Stream,
};
use shunt_netlink::{
    Change, Conntrack, Diagnostics, Entry, IpoibAddress, Link, Mac, Monitor, Netlink, Route,
    RouteKind, RouteQuery,
};
use shunt_policy::{Direction, Flow, Judge, Objection, ObjectionKind, Policy, Tracking};
use shunt_ring::Backend;
use shunt_ring::IpoibPeer;
use shunt_stats::Reason;
use shunt_sys::{Clock, Errno, Result};
use shunt_tcp::{Options, Snapshot};

use super::namespace::Tools;
use super::observer::LinuxObserver;
use super::{Chosen, Kernel, Missed, Namespace, Outline, Replay, namespace_of};
use crate::request::{local_of, peer_of};
use crate::rings::RingSlot;
use crate::socket::Socket;
use crate::{Host, Reviewer};

const CLOSED: Failure = Failure { step: "reach the socket's namespace", error: Errno::NOTCONN };

/// Each of its sockets is opened when it is first needed.
pub(crate) struct Linux {
    host: &'static Host,
    /// With the cookie of its namespace.
    netlink: Option<(Netlink, u64)>,
    tools: Option<Box<Tools>>,
    policy: Option<Arc<Policy>>,
    judge: Option<Judge>,
    conntrack: Option<Conntrack>,
    monitor: Option<Monitor>,
    diagnostics: Option<Diagnostics>,
}

impl Linux {
    pub(crate) fn new(host: &'static Host) -> Self {
        let (netlink, tools, policy, judge, conntrack, monitor, diagnostics) = Default::default();
        Self { host, netlink, tools, policy, judge, conntrack, monitor, diagnostics }
    }

    /// One that is only asked for verdicts, and gives those of `policy`.
    pub(crate) fn judging_by(host: &'static Host, policy: Arc<Policy>) -> Self {
        Self { policy: Some(policy), ..Self::new(host) }
    }

    /// Returns the cookie of the calling thread's namespace.
    fn connect(&mut self) -> Result<u64> {
        let netlink = Netlink::open()?;
        let cookie = namespace_of(netlink.as_fd())?;
        Ok(self.netlink.insert((netlink, cookie)).1)
    }

    /// Asks through the namespace's netlink socket, or through a temporary one.
    fn ask<T>(&mut self, question: impl FnOnce(&mut Netlink) -> Result<T>) -> Result<T> {
        match &mut self.netlink {
            Some((netlink, _)) => question(netlink),
            None => question(&mut Netlink::open()?),
        }
    }

    fn handover(&mut self) -> Result<&mut Handover, Failure> {
        self.tools.as_mut().map(|tools| &mut tools.handover).ok_or(CLOSED)
    }

    /// Reads the host's policy and starts to follow the namespace, unless that has been done.
    fn share_namespace(&self) -> Result<()> {
        if self.host.namespace().cookie().is_some() {
            return Ok(());
        }
        let (observer, mut kernel) = (LinuxObserver::open(self.host)?, Self::new(self.host));
        let (cookie, policy) = (kernel.connect()?, observer.reader().policy());
        let reviewer = Reviewer::new(self.host, Box::new(kernel), Box::new(observer));
        let mut opened = Namespace::new(cookie, policy, reviewer, Tools::open()?);
        let mut shared = self.host.namespace();
        if shared.cookie().is_none() {
            opened.loopback_policy = shared.loopback_policy.take();
            *shared = opened;
        }
        Ok(())
    }

    fn report_unreachable(&self, error: Errno) -> Reason {
        self.host.report(format!(
            "cannot open the kernel's network interfaces ({error}); Shunt needs Linux 5.14, \
             netlink and raw sockets"
        ));
        Reason::NoResources
    }
}

fn get_or_open<T>(place: &mut Option<T>, open: impl FnOnce() -> Result<T>) -> Result<&mut T> {
    match place {
        Some(opened) => Ok(opened),
        none => Ok(none.insert(open()?)),
    }
}

impl Kernel for Linux {
    fn open(&mut self) -> Result<(), Reason> {
        self.host.usable_links()?;
        self.connect().map(drop).map_err(|error| self.report_unreachable(error))
    }

    fn equip(&mut self) -> Result<(), Reason> {
        if self.tools.is_none() {
            let mut shared = self.host.namespace();
            // The reviewer follows one namespace, and knows nothing of flows in another.
            if shared.cookie() != self.netlink.as_ref().map(|it| it.1) {
                return Err(Reason::Namespace);
            }
            let spare = shared.take_tools();
            drop(shared);
            let tools = spare.map_or_else(|| Tools::open().map(Box::new), Ok);
            self.tools = Some(tools.map_err(|error| self.report_unreachable(error))?);
        }
        Ok(())
    }

    fn close(&mut self) {
        *self = Self::new(self.host);
        *self.host.namespace() = Namespace::default();
    }

    fn is_home_of(&self, fd: BorrowedFd<'_>) -> bool {
        self.netlink.as_ref().is_some_and(|it| namespace_of(fd) == Ok(it.1))
    }

    fn follow_links(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(Monitor::as_fd(get_or_open(&mut self.monitor, Monitor::links)?))
    }

    fn follow_memberships(&mut self) -> Result<()> {
        self.monitor.as_ref().ok_or(Errno::NOTCONN)?.add_memberships()
    }

    fn take_changes(&mut self, report: &mut dyn FnMut(Change)) {
        self.monitor.iter_mut().for_each(|monitor| monitor.drain(&mut *report));
    }

    fn reread_policy(&mut self) {
        self.policy = self.host.namespace().policy();
        self.judge.iter_mut().for_each(Judge::forget);
    }

    fn policy(&self) -> Outline {
        let policy = self.policy.as_deref();
        Outline {
            is_empty: policy.is_none_or(Policy::is_empty),
            tracks: policy.is_some_and(Policy::tracks),
            has_firewall: policy.is_some_and(Policy::has_firewall),
        }
    }

    fn tracking(
        &mut self,
        protocol: u8,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Result<Option<Entry>> {
        get_or_open(&mut self.conntrack, Conntrack::open)?.lookup(protocol, local, remote)
    }

    fn judge(
        &mut self,
        flow: &Flow,
        direction: Direction,
        tracking: Tracking,
    ) -> Result<(), Objection> {
        let Some(policy) = &self.policy else { return Ok(()) };
        let judge = get_or_open(&mut self.judge, Judge::open).map_err(|error| Objection {
            kind: ObjectionKind::Varies,
            rule: format!("a policy that cannot be read ({error})"),
        })?;
        judge.judge(policy, flow, direction, tracking)
    }

    fn usable_links(&self) -> Result<Vec<Link>, Reason> {
        self.host.usable_links()
    }

    fn open_device(&self, link: &Link, backlog: usize) -> Result<Chosen, Reason> {
        let launch = |socket: BorrowedFd<'_>| self.host.watch().start_dispatcher(socket);
        let chosen = Backend::open_and_explain(link, self.host.settings(), backlog, Some(&launch));
        let chosen = chosen.map_err(|error| {
            self.host.report(error.to_string());
            Reason::NoDevice
        })?;
        self.share_namespace().map_err(|error| self.report_unreachable(error))?;
        tracing::info!("{}: accelerating with the {} device", link.name, chosen.0.kind().name());
        self.host.report_success();
        // Even without TCP it has a job: removing the counters' file after a crash.
        let _ = self.host.start_watcher();
        Ok(chosen)
    }

    fn link(&mut self, interface: u32) -> Result<Link> {
        self.ask(|netlink| netlink.link(interface))
    }

    fn addresses(&mut self, interface: u32) -> Vec<IpAddr> {
        self.ask(|netlink| netlink.addresses(interface)).unwrap_or_default()
    }

    fn route(&mut self, query: &RouteQuery) -> Result<Route> {
        self.ask(|netlink| netlink.route(query))
    }

    fn neighbour(&mut self, interface: u32, address: IpAddr) -> Option<Mac> {
        self.ask(|netlink| netlink.neighbour(interface, address)).ok()?
    }

    fn ipoib_peer(&self, route: &Route, hardware: &IpoibAddress) -> std::io::Result<IpoibPeer> {
        IpoibPeer::find(route.interface, route.source, route.next_hop, hardware)
    }

    fn ipoib_neighbour(&mut self, interface: u32, address: IpAddr) -> Option<IpoibAddress> {
        self.ask(|netlink| netlink.ipoib_neighbour(interface, address)).ok()?
    }

    fn route_kind(&mut self, address: IpAddr, interface: Option<u32>) -> Result<RouteKind> {
        self.ask(|netlink| netlink.route_kind(address, interface))
    }

    fn forget_links(&mut self) {
        self.netlink.iter_mut().for_each(|(netlink, _)| netlink.forget_defaults());
    }

    fn local_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> {
        local_of(fd)
    }

    fn peer_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> {
        peer_of(fd)
    }

    fn udp_receiver(&mut self, from: SocketAddr, to: SocketAddr, interface: u32) -> Option<u64> {
        let diagnostics = get_or_open(&mut self.diagnostics, Diagnostics::open);
        diagnostics.and_then(|it| it.udp_receiver(from, to, interface)).ok()
    }

    fn inject(&mut self, packet: &mut [u8], segment_size: usize, interface: u32) {
        let mut send = |replay: &Replay| replay.send_merged(packet, segment_size, interface);
        match &self.tools {
            Some(tools) => send(&tools.replay),
            None => drop(Replay::open().map(|replay| send(&replay))),
        }
    }

    fn injection_works(&self) -> bool {
        self.tools.as_ref().is_some_and(|it| it.handover.replay_has_worked())
    }

    fn inspect(&mut self, fd: BorrowedFd<'_>) -> Result<SocketInfo, Refusal> {
        self.handover().map_err(|failure| failure.error)?.inspect(fd)
    }

    fn guard(&mut self, socket: &Socket, slot: &mut RingSlot) -> Result<Stream, Reason> {
        self.host.start_watcher().map_err(|error| {
            self.host.report(format!(
                "cannot start the watcher that TCP needs ({error}); it needs /proc, and \
                 libshunt.so where it may be executed"
            ));
            Reason::NoWatcher
        })?;
        self.host.watch().guard(socket, slot).map_err(|error| match error {
            Errno::PIPE | Errno::PERM => Reason::NoWatcher,
            Errno::ACCESS => Reason::Seccomp,
            _ => Reason::NoResources,
        })
    }

    fn freeze(
        &mut self,
        socket: &Socket,
        info: &SocketInfo,
        stream: &mut Stream,
        (flow, slot): (&FlowKey, &mut RingSlot),
    ) -> Result<(Snapshot, u64), Refusal> {
        let now = Clock::exact();
        let snapshot = shunt_handover::freeze(socket.fd(), info, socket.opening(), stream, now)?;
        if let Err(error) = self.host.watch().offer(stream, flow, slot, self.host) {
            tracing::debug!(%error, "nobody will answer this peer while the process is stopped");
        }
        Ok((snapshot, now))
    }

    fn collect_late(&mut self, fd: BorrowedFd<'_>, stream: &mut Stream) -> Result<LateSegment> {
        shunt_handover::collect_late_segment(fd, stream)
    }

    fn stored_options(&self, fd: BorrowedFd<'_>, stream: &Stream) -> Option<Options> {
        self.tools.as_ref()?.handover.read_options(fd, stream).ok()
    }

    fn restore(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        outlook: Outlook,
    ) -> Result<(), Failure> {
        self.handover()?.restore_for(fd, stream, outlook).or_else(|failure| {
            // The watcher is outside any sandbox that the program has entered since it started.
            let mut ask =
                || self.host.watch().watcher()?.take(stream, fd, outlook, Persistence::TryOnce);
            if failure.is_forbidden() && ask().is_ok() { Ok(()) } else { Err(failure) }
        })
    }

    fn replay(&mut self, fd: BorrowedFd<'_>, stream: &Stream, missed: Missed<'_>) {
        let _ = self.handover().map(|handover| match missed {
            Missed::Held(range) => handover.replay_held(stream, range),
            Missed::Fin(seq) => handover.replay_fin(fd, stream, seq),
            Missed::Reset(seq) => handover.replay_reset(fd, stream, seq),
            Missed::Packet(packet) => handover.replay(fd, stream, packet),
        });
    }

    fn resume(&mut self, fd: BorrowedFd<'_>, stream: &Stream) -> Result<(), Failure> {
        self.handover()?.resume(fd, stream)
    }

    fn delegate(
        &mut self,
        fd: BorrowedFd<'_>,
        stream: &mut Stream,
        outlook: Outlook,
    ) -> Result<()> {
        if self.host.watch().live_pid() == 0 {
            self.host.start_watcher()?;
        }
        self.host.watch().watcher()?.take(stream, fd, outlook, Persistence::KeepTrying)
    }

    fn reset(&mut self, fd: BorrowedFd<'_>, stream: &Stream) {
        let _ = self.handover().map(|handover| handover.reset(fd, stream));
    }

    fn release(&mut self, streams: &[Stream]) {
        self.host.release(|watcher| watcher.release(streams));
    }
}
