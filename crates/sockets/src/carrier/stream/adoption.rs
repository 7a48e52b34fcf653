//! Taking a connection from the kernel.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use shunt_device::{Delivery, Device, FlowKey, Protocol};
use shunt_handover::{Origin, Refusal, SocketInfo, Stream};
use shunt_netlink::{RouteKind, RouteQuery};
use shunt_ring::{Envelope, Headers};
use shunt_stats::Reason;
use shunt_sys::option;
use shunt_tcp::{Algorithm, Options, Snapshot};

use super::Connection;
use super::upkeep::Upkeep;
use crate::NEVER;
use crate::carrier::{Context, first_identification};
use crate::lifecycle::Obstacle;
use crate::request::{scope_of, unmapped};
use crate::rings::Hop;
use crate::socket::Socket;

/// A connection that has passed every check, and has a ring and a stream waiting for it.
pub(crate) struct Candidate {
    info: SocketInfo,
    origin: Origin,
    query: RouteQuery,
    hop: Hop,
    stream: Stream,
}

impl Candidate {
    /// Does all of an adoption that leaves the socket as it is.
    pub(crate) fn prepare(socket: &mut Socket, cx: &mut Context) -> Result<Self, Obstacle> {
        socket.read_remote(cx);
        let (Some(local), Some(remote)) = socket.addresses() else {
            return Err(Obstacle::NotConnected);
        };
        cx.network.check_untranslated(Protocol::Tcp, local, remote)?;
        let query = route_query(socket.fd(), local, remote);
        let resolved = cx.rings.resolve(&query, socket.urgency(), &mut cx.network);
        socket.history.note_route(resolved.is_ok());
        let hop = resolved?;
        let info = cx.kernel().inspect(socket.fd()).map_err(obstacle_of)?;
        info.max_pacing_rate.inspect(|&rate| socket.options.follow_rate(rate));
        let sender = (socket.id(), socket.options.pacing);
        let hop = Hop { slot: cx.rings.for_sender(sender, hop.slot, &mut cx.network)?, ..hop };

        let slot = cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?;
        // A replayed segment arrives as if on the interface that has its destination address.
        if info.bound_device.is_some() && !slot.ring.has_address(info.local.ip().to_canonical()) {
            return Err(Reason::SocketOption.into());
        }
        let mtu = slot.ring.device().capabilities().mtu;
        if info.path_mtu as usize > mtu || hop.route.kind != RouteKind::Unicast {
            return Err(Reason::PathChanged.into());
        }
        let origin = if socket.was_accepted() { Origin::Accepted } else { Origin::Connected };
        let mut stream = cx.network.kernel().guard(socket.fd(), origin, slot)?;
        stream.set_interface(hop.route.interface);
        Ok(Self { info, origin, query, hop, stream })
    }

    /// Takes the connection out of its socket. After a failure the caller must poll, so that what
    /// the ring took meanwhile is replayed to the kernel.
    pub(crate) fn adopt(
        mut self,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> Result<Box<Connection>, Obstacle> {
        let flow = FlowKey::new(Protocol::Tcp, self.info.local, Some(self.info.remote));
        match self.steer_and_freeze(&flow, socket, cx) {
            Ok((snapshot, now)) => self.start_engine(flow, &snapshot, now, socket, cx),
            Err(obstacle) => {
                cx.kernel().release(&[self.stream]);
                Err(obstacle)
            }
        }
    }

    fn steer_and_freeze(
        &mut self,
        flow: &FlowKey,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> Result<(Snapshot, u64), Obstacle> {
        let (slot, owner) = (cx.rings.slot(self.hop.slot).ok_or(Reason::NoDevice)?, socket.id().0);
        socket.seize(slot.watcher())?;
        if slot.ring.steer(flow, Delivery::Exclusive, owner).is_err() {
            socket.relinquish();
            return Err(Reason::NoResources.into());
        }
        let described = (&self.info, self.origin);
        let frozen =
            cx.network.kernel().freeze(socket.fd(), described, &mut self.stream, (flow, slot));
        frozen.map_err(|refusal| {
            slot.ring.unsteer(flow, owner);
            slot.ring.forget(flow, owner);
            socket.relinquish();
            obstacle_of(refusal)
        })
    }

    fn start_engine(
        self,
        flow: FlowKey,
        snapshot: &Snapshot,
        now: u64,
        socket: &mut Socket,
        cx: &mut Context,
    ) -> Result<Box<Connection>, Obstacle> {
        let (Self { info, query, hop, stream, .. }, settings) = (self, cx.host.settings());
        cx.clock.catch_up(now);
        let slot = cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?;
        let offload = slot.ring.device().capabilities().segmentation_limit as u32;
        let mut options = Options {
            segmentation_limit: if settings.tso { offload } else { 0 },
            window_clamp: socket.options.window_clamp,
            ..info.options
        };
        if settings.vma_options.ignores_congestion {
            options.congestion = Algorithm::Unlimited;
        }
        let follows_route = info.has_default_ttl && !socket.options.chose_hop_limit;
        let envelope = Envelope {
            protocol: Protocol::Tcp,
            source: unmapped(info.local),
            destination: unmapped(info.remote),
            hop_limit: if follows_route { hop.route.hop_limit } else { info.hop_limit },
            traffic_class: info.traffic_class,
            flow_label: info.flow_label,
            dont_fragment: info.dont_fragment,
        };
        let mut engine = shunt_tcp::Connection::new(snapshot, &options, now);
        engine.hold_timestamps_until(stream.timestamps_held_until());
        let mut connection = Box::new(Connection {
            engine,
            stream,
            headers: Headers::new(&envelope, slot.ring.link().mac, hop.mac, first_identification()),
            slot: hop.slot,
            key: None,
            timer: NEVER,
            is_queued: false,
            wants_space: false,
            departure: None,
            upkeep: Upkeep::new(flow, (query, hop.route), slot.watcher(), snapshot, now),
        });
        cx.timers.add_timer(socket.id(), connection.upkeep.late_segment_at());
        connection.schedule(socket.id(), &mut cx.timers);
        socket.publish_accelerated(&slot.ring.link().name);
        Ok(connection)
    }
}

/// The question that the kernel's own routing of the connection answers.
fn route_query(fd: BorrowedFd<'_>, local: SocketAddr, remote: SocketAddr) -> RouteQuery {
    let get = |level, name| option::get(fd, level, name).unwrap_or(0);
    let bound = get(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX) as u32;
    RouteQuery {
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
        uid: rustix::fs::fstat(fd).ok().map(|status| status.st_uid),
        ..RouteQuery::to(remote.ip())
    }
}

fn obstacle_of(refusal: Refusal) -> Obstacle {
    tracing::debug!(%refusal, "not adopted");
    Obstacle::Lasting(match refusal {
        Refusal::SendQueueBusy | Refusal::Receiving => return Obstacle::Busy,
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
    })
}
