//! Taking a connection from the kernel.

use shunt_device::{Delivery, Device, FlowKey, Protocol};
use shunt_handover::{Refusal, SocketInfo, Stream};
use shunt_netlink::{RouteKind, RouteQuery};
use shunt_ring::{Envelope, Headers};
use shunt_stats::Reason;
use shunt_sys::{Clock, option, raw};
use shunt_tcp::{Algorithm, Options, Snapshot};

use super::Connection;
use super::upkeep::Upkeep;
use crate::address::{peer_of, scope_of, unmapped};
use crate::network::{Hop, first_identification};
use crate::socket::{Path, Socket};
use crate::{NEVER, Origin, SocketId, Stack};

impl Socket {
    /// The cheapest of the tests, and the one that fails most. It waits until the route is known to
    /// lead to a ring, so that a sender is never held for nothing.
    pub(crate) fn check_stream_is_idle(&self) -> Result<(), Reason> {
        let busy =
            self.candidacy.routed && raw::ioctl_int(self.fd(), raw::Query::SendQueue) != Ok(0);
        if busy { Err(Reason::Busy) } else { Ok(()) }
    }

    fn route_query(&self) -> Option<RouteQuery> {
        let (local, remote) = (self.local?, self.remote?);
        let get = |level, name| option::get(self.fd(), level, name).unwrap_or(0);
        let bound = get(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX) as u32;
        Some(RouteQuery {
            source: Some(local.ip()),
            protocol: Protocol::Tcp as u8,
            source_port: local.port(),
            destination_port: remote.port(),
            interface: Some(bound).filter(|&index| index != 0).or(scope_of(remote)),
            mark: get(libc::SOL_SOCKET, libc::SO_MARK) as u32,
            tos: if remote.is_ipv4() {
                get(libc::SOL_IP, libc::IP_TOS)
            } else {
                get(libc::SOL_IPV6, libc::IPV6_TCLASS)
            } as u8,
            uid: rustix::fs::fstat(self.fd()).ok().map(|status| status.st_uid),
            ..RouteQuery::to(remote.ip())
        })
    }
}

impl Stack {
    pub(crate) fn adopt_stream(&mut self, id: SocketId) -> Result<(), Reason> {
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        socket.remote = Some(peer_of(socket.fd()).ok_or(Reason::NotConnected)?);
        let (fd, query) = (socket.fd(), socket.route_query().ok_or(Reason::NotConnected)?);
        let urgency = socket.candidacy.urgency();
        if let (Some(network), Some(local), Some(remote)) =
            (&mut self.network, socket.local, socket.remote)
        {
            network.check_untranslated(Protocol::Tcp, local, remote)?;
        }
        let resolved = self.resolve(&query, urgency);
        self.sockets.get_mut(id).ok_or(Reason::Closing)?.candidacy.routed = resolved.is_ok();
        let hop = resolved?;
        let handover = &mut self.network.as_mut().ok_or(Reason::NoDevice)?.handover;
        let facts = handover.inspect(fd).map_err(reason_for)?;
        if facts.max_pacing_rate.is_some() {
            self.sockets.get_mut(id).ok_or(Reason::Closing)?.read_pacing(facts.max_pacing_rate);
        }
        let hop = Hop { port: self.sending_port(id, hop.port)?, ..hop };

        let port = Self::port(&mut self.ports, hop.port).ok_or(Reason::NoDevice)?;
        // A replayed segment arrives as if on the interface that has its destination address.
        if facts.bound_device.is_some() && !port.ring.has_address(facts.local.ip().to_canonical()) {
            return Err(Reason::SocketOption);
        }
        if facts.path_mtu as usize > port.ring.device().capabilities().mtu
            || hop.route.kind != RouteKind::Unicast
        {
            return Err(Reason::PathChanged);
        }
        let origin = match self.sockets.get(id).ok_or(Reason::Closing)?.origin {
            Origin::Created => shunt_handover::Origin::Connected,
            Origin::Accepted(_) => shunt_handover::Origin::Accepted,
        };
        let mut stream = self.host.guard(fd, origin, port)?;
        stream.set_interface(hop.route.interface);
        let flow = FlowKey::new(Protocol::Tcp, facts.local, Some(facts.remote));
        match self.steer_and_freeze(id, &flow, hop.port, (&facts, origin), &mut stream) {
            Ok((snapshot, now)) => {
                let upkeep = Upkeep::new(flow, query, hop.route, &snapshot, now);
                self.start_engine(id, hop, &facts, (&snapshot, now), stream, upkeep)
            }
            Err(reason) => {
                self.host.release(&[stream]);
                Err(reason)
            }
        }
    }

    fn steer_and_freeze(
        &mut self,
        id: SocketId,
        flow: &FlowKey,
        port: usize,
        (facts, origin): (&SocketInfo, shunt_handover::Origin),
        stream: &mut Stream,
    ) -> Result<(Snapshot, u64), Reason> {
        let fd = self.sockets.get(id).ok_or(Reason::Closing)?.fd();
        let watcher = Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.watcher;
        self.seize(id, watcher)?;
        let frozen = Self::port(&mut self.ports, port).ok_or(Reason::NoDevice).and_then(|port| {
            port.ring.steer(flow, Delivery::Exclusive, id.0).map_err(|_| Reason::NoResources)?;
            let now = Clock::exact();
            shunt_handover::freeze(fd, facts, origin, stream, now)
                .map(|snapshot| (snapshot, now))
                .map_err(|refusal| {
                    // What the ring took meanwhile is replayed as strays.
                    port.ring.unsteer(flow, id.0);
                    port.ring.forget(flow, id.0);
                    reason_for(refusal)
                })
        });
        if frozen.is_err() {
            self.relinquish(id);
            self.poll();
        }
        frozen
    }

    fn start_engine(
        &mut self,
        id: SocketId,
        hop: Hop,
        facts: &SocketInfo,
        (snapshot, now): (&Snapshot, u64),
        stream: Stream,
        upkeep: Upkeep,
    ) -> Result<(), Reason> {
        self.clock.catch_up(now);
        let port = Self::port(&mut self.ports, hop.port).ok_or(Reason::NoDevice)?;
        self.host.offer(&stream, &upkeep.flow, port);
        let (ring, watcher) = (&mut port.ring, port.watcher);
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let segmentation_limit = if self.host.settings().tso {
            ring.device().capabilities().segmentation_limit as u32
        } else {
            0
        };
        let mut options =
            Options { segmentation_limit, window_clamp: socket.window_clamp, ..facts.options };
        if self.host.settings().vma_options.ignores_congestion {
            options.congestion = Algorithm::Unlimited;
        }
        let follows_route = facts.has_default_ttl && !socket.chose_hop_limit;
        let envelope = Envelope {
            protocol: Protocol::Tcp,
            source: unmapped(facts.local),
            destination: unmapped(facts.remote),
            hop_limit: if follows_route { hop.route.hop_limit } else { facts.hop_limit },
            traffic_class: facts.traffic_class,
            flow_label: facts.flow_label,
            dont_fragment: facts.dont_fragment,
        };
        let mut engine = shunt_tcp::Connection::new(snapshot, &options, now);
        engine.hold_timestamps_until(stream.timestamps_held_until());
        let mut connection = Box::new(Connection {
            engine,
            stream,
            headers: Headers::new(&envelope, ring.link().mac, hop.mac, first_identification()),
            port: hop.port,
            key: None,
            timer: NEVER,
            is_queued: false,
            wants_space: false,
            departure: None,
            outlives_close: false,
            watcher,
            upkeep,
        });
        self.timers.add_timer(id, connection.upkeep.late_segment_at);
        connection.plan(id, &mut self.timers);
        socket.path = Path::Stream(connection);
        socket.note_accelerated(&ring.link().name);
        Ok(())
    }
}

fn reason_for(refusal: Refusal) -> Reason {
    tracing::debug!(%refusal, "not adopted");
    match refusal {
        Refusal::SendQueueBusy | Refusal::Receiving => Reason::Busy,
        Refusal::UrgentData => Reason::UrgentData,
        Refusal::NotEstablished => Reason::Closing,
        Refusal::Keyed => Reason::Signed,
        Refusal::UpperLayer => Reason::UpperLayer,
        Refusal::Filter => Reason::Filter,
        Refusal::Uses(_) => Reason::SocketOption,
        Refusal::Translated => Reason::Nat,
        Refusal::ForeignNamespace => Reason::Namespace,
        Refusal::Lacks(_) => Reason::NoPrivilege,
        Refusal::System(_) => Reason::NoResources,
    }
}
