//! The real [`Kernel`]: netlink, `TCP_REPAIR` and the watcher.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use shunt_device::{FlowKey, Protocol};
use shunt_handover::{
    Failure, Handover, LateSegment, Outlook, Persistence, Refusal, SocketInfo, Stream,
};
use shunt_netlink::{
    Change, Conntrack, Diagnostics, IpoibAddress, Link, Mac, Monitor, Netlink, Policy, Route,
    RouteQuery,
};
use shunt_ring::Backend;
use shunt_stats::Reason;
use shunt_sys::{Clock, Errno, Result};
use shunt_tcp::{Options, Snapshot};

use super::watch::WATCHER_TIMEOUT;
use super::{Chosen, Kernel, Missed, Replay, namespace_of};
use crate::Host;
use crate::request::{local_of, peer_of};
use crate::rings::RingSlot;
use crate::socket::Socket;

const CLOSED: Failure = Failure { step: "reach the socket's namespace", error: Errno::NOTCONN };

pub(crate) struct Linux {
    host: &'static Host,
    namespace: Option<Namespace>,
}

/// The sockets through which one network namespace is reached.
struct Namespace {
    cookie: u64,
    netlink: Netlink,
    monitor: Monitor,
    conntrack: Conntrack,
    handover: Handover,
    replay: Replay,
    /// Opened once a flow is steered on a port that another process could bind.
    diagnostics: Option<Diagnostics>,
}

impl Namespace {
    fn open() -> Result<Self> {
        let (monitor, replay) = (Monitor::open()?, Replay::open()?);
        let (netlink, conntrack) = (Netlink::open()?, Conntrack::open()?);
        let (handover, cookie) = (Handover::open()?, replay.namespace()?);
        Ok(Self { cookie, netlink, monitor, conntrack, handover, replay, diagnostics: None })
    }
}

impl Linux {
    pub(crate) fn new(host: &'static Host) -> Self {
        Self { host, namespace: None }
    }

    /// Asks through the namespace's netlink socket, or through a temporary one.
    fn ask<T>(&mut self, question: impl FnOnce(&mut Netlink) -> Result<T>) -> Result<T> {
        match &mut self.namespace {
            Some(namespace) => question(&mut namespace.netlink),
            None => question(&mut Netlink::open()?),
        }
    }

    fn handover(&mut self) -> Result<&mut Handover, Failure> {
        self.namespace.as_mut().map(|namespace| &mut namespace.handover).ok_or(CLOSED)
    }
}

impl Kernel for Linux {
    fn open(&mut self) -> Result<BorrowedFd<'_>, Reason> {
        self.host.usable_links()?;
        let namespace = Namespace::open().map_err(|error| {
            self.host.report(format!(
                "cannot open the kernel's network interfaces ({error}); Shunt needs Linux 5.14, \
                 netlink and raw sockets"
            ));
            Reason::NoResources
        })?;
        Ok(self.namespace.insert(namespace).monitor.as_fd())
    }

    fn close(&mut self) {
        self.namespace = None;
    }

    fn is_home_of(&self, fd: BorrowedFd<'_>) -> bool {
        self.namespace.as_ref().is_some_and(|it| namespace_of(fd) == Ok(it.cookie))
    }

    fn take_changes(&mut self, report: &mut dyn FnMut(Change)) {
        self.namespace.iter_mut().for_each(|it| it.monitor.drain(&mut *report));
    }

    fn announces_joins(&self) -> bool {
        self.namespace.as_ref().is_none_or(|it| it.monitor.reports_membership())
    }

    fn policy(&mut self) -> (Policy, bool) {
        Policy::read_or_guess()
    }

    fn translates(&mut self, protocol: Protocol, local: SocketAddr, remote: SocketAddr) -> bool {
        let found =
            self.namespace.as_mut().map(|it| it.conntrack.lookup(protocol as u8, local, remote));
        !matches!(found, Some(Ok(entry)) if entry.is_none_or(|entry| !entry.translated))
    }

    fn usable_links(&self) -> Result<Vec<Link>, Reason> {
        self.host.usable_links()
    }

    fn open_device(&self, link: &Link, backlog: usize) -> Result<Chosen, Reason> {
        let chosen = Backend::open_and_explain(link, self.host.settings(), backlog);
        let chosen = chosen.map_err(|error| {
            self.host.report(error.to_string());
            Reason::NoDevice
        })?;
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

    fn ipoib_neighbour(&mut self, interface: u32, address: IpAddr) -> Option<IpoibAddress> {
        self.ask(|netlink| netlink.ipoib_neighbour(interface, address)).ok()?
    }

    fn use_neighbour(&mut self, interface: u32, address: IpAddr) {
        // If it fails, a neighbour that moves is found by the stall that follows.
        let _ = self.ask(|netlink| netlink.use_neighbour(interface, address));
    }

    fn local_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> {
        local_of(fd)
    }

    fn peer_address(&self, fd: BorrowedFd<'_>) -> Option<SocketAddr> {
        peer_of(fd)
    }

    fn udp_receiver(&mut self, from: SocketAddr, to: SocketAddr, interface: u32) -> Option<u64> {
        let diagnostics = &mut self.namespace.as_mut()?.diagnostics;
        *diagnostics = diagnostics.take().or_else(|| Diagnostics::open().ok());
        diagnostics.as_mut()?.udp_receiver(from, to, interface).ok()
    }

    fn inject(&mut self, packet: &mut [u8], segment_size: usize, interface: u32) {
        let mut send = |replay: &Replay| replay.send_merged(packet, segment_size, interface);
        match &self.namespace {
            Some(namespace) => send(&namespace.replay),
            None => drop(Replay::open().map(|replay| send(&replay))),
        }
    }

    fn injection_works(&self) -> bool {
        self.namespace.as_ref().is_some_and(|it| it.handover.replay_has_worked())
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
            Errno::PIPE => Reason::NoWatcher,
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
        self.namespace.as_ref()?.handover.read_options(fd, stream).ok()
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
        let released =
            self.host.watch().watcher().map(|it| it.release_all(streams, WATCHER_TIMEOUT));
        if let Ok(Err(error)) = released {
            tracing::warn!("the watcher does not answer, so a closed socket may linger: {error}");
        }
    }
}
