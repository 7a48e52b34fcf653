//! Taking a connection from the kernel.

use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_handover::{Refusal, SocketInfo, Stream};
use shunt_netlink::RouteKind;
use shunt_ring::{Envelope, Headers};
use shunt_settings::DeviceChoice;
use shunt_stats::Reason;
use shunt_tcp::{Algorithm, Options, Snapshot};

use super::Connection;
use super::upkeep::Upkeep;
use crate::carrier::{Context, first_identification, route_query};
use crate::lifecycle::Obstacle;
use crate::network::{BOTH_WAYS, Path, Permit};
use crate::request::unmapped;
use crate::rings::Hop;
use crate::socket::{Culprit, Socket};
use crate::{NEVER, timestamping};

/// A connection that has passed every check, and has a ring and a stream waiting for it.
pub(crate) struct Candidate<'a> {
    socket: &'a mut Socket,
    cx: &'a mut Context,
    flow: FlowKey,
    info: SocketInfo,
    permit: Permit,
    path: Path,
    stream: Stream,
}

impl<'a> Candidate<'a> {
    /// Does all of an adoption that leaves the socket as it is. If its device is slow to make the
    /// flow's rule, this only asks for that, and sets `awaited` to the flow and its ring's slot.
    pub(crate) fn prepare(
        socket: &'a mut Socket,
        awaited: &mut Option<(FlowKey, usize)>,
        cx: &'a mut Context,
    ) -> Result<Self, Obstacle> {
        socket.read_remote(cx);
        let (local, remote) = socket.local.zip(socket.remote).ok_or(Obstacle::NotConnected)?;
        let query = route_query(socket.fd(), Protocol::Tcp, local, remote);
        let resolved = cx.opener().resolve(&query);
        socket.history.note_route(resolved.is_ok());
        // The kernel never resolves a peer's address that translation has made up.
        if resolved.err() == Some(Reason::Unresolved.into())
            && cx.network.is_translated(local, remote)
        {
            return Err(Reason::Nat.into());
        }
        let hop = resolved?;
        let device = cx.rings.ring(hop.slot).map(|ring| ring.device().kind());
        if device == Some(DeviceChoice::Packet) && socket.is_bulk_for(DeviceChoice::Packet) {
            return Err(Reason::Bulk.into());
        }
        let permit = cx.network.admit(
            socket,
            Path { query, hop }.flow(socket.fd(), Protocol::Tcp),
            BOTH_WAYS,
        )?;
        timestamping::prepare(socket, cx)?;
        let info = cx.kernel().inspect(socket.fd());
        if let Err(Refusal::Uses(feature)) = info {
            socket.blame(Reason::SocketOption, Culprit::Named(feature));
        }
        let info = info.map_err(obstacle_of)?;
        info.max_pacing_rate.inspect(|&rate| socket.options.follow_rate(rate));

        let hop = Hop { slot: cx.opener().for_sender(socket, hop.slot)?, ..hop };

        let slot = cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?;
        match (slot.ring.has_address(permit.flow.local.ip()), info.bound_device) {
            (true, _) => {}
            // A replayed segment arrives as if on the interface that has its destination address.
            (false, Some(_)) => {
                let culprit = Culprit::Option((libc::SOL_SOCKET, libc::SO_BINDTODEVICE));
                return Err(socket.blame(Reason::SocketOption, culprit).into());
            }
            (false, None)
                if cx.network.is_own_address(permit.flow.local.ip(), hop.route.interface) => {}
            (false, None) => return Err(Reason::Unresolved.into()),
        }
        let mtu = slot.ring.device().capabilities().mtu;
        if info.path_mtu as usize > mtu || hop.route.kind != RouteKind::Unicast {
            return Err(Reason::PathChanged.into());
        }

        let flow = FlowKey::new(Protocol::Tcp, info.local, Some(info.remote));
        if slot.ring.queue().is_some() && !cx.rings.has_asked_for(hop.slot, &flow, socket.id()) {
            cx.rings.ask_for(hop.slot, (&flow, Delivery::Exclusive), socket.id())?;
            *awaited = Some((flow, hop.slot));
            return Err(Obstacle::Busy);
        }
        let slot = cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?;
        let mut stream = cx.network.kernel().guard(socket, slot)?;
        stream.set_interface(hop.route.interface);
        Ok(Self { socket, cx, flow, info, permit, path: Path { query, hop }, stream })
    }

    /// Takes the connection out of its socket. After a failure the caller must poll, so that what
    /// the ring took meanwhile is replayed to the kernel.
    pub(crate) fn adopt(mut self) -> Result<Box<Connection>, Obstacle> {
        match self.steer_and_freeze() {
            Ok((snapshot, now)) => self.start_engine(&snapshot, now),
            Err(obstacle) => {
                self.cx.kernel().release(&[self.stream]);
                Err(obstacle)
            }
        }
    }

    fn steer_and_freeze(&mut self) -> Result<(Snapshot, u64), Obstacle> {
        let Self { socket, cx, flow, info, path: Path { hop, .. }, stream, .. } = self;
        let (id, watcher) = (socket.id(), cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?.watcher);
        socket.seize(watcher)?;
        // Another thread that is adopting the socket may not have made the rule yet.
        let steered = cx.rings.steer(hop.slot, (flow, Delivery::Exclusive), id);
        if steered != Ok(true) {
            socket.relinquish();
            return Err(steered.err().unwrap_or(Obstacle::Busy));
        }
        let slot = cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?;
        let frozen = cx.network.kernel().freeze(socket, info, stream, (flow, slot));
        frozen.map_err(|refusal| {
            slot.ring.forget(flow, id.0);
            socket.relinquish();
            obstacle_of(refusal)
        })
    }

    fn start_engine(self, snapshot: &Snapshot, now: u64) -> Result<Box<Connection>, Obstacle> {
        let Self { socket, cx, flow, info, permit, path: path @ Path { hop, .. }, stream } = self;
        let settings = cx.host.settings();
        cx.clock.catch_up(now);
        let slot = cx.rings.slot(hop.slot).ok_or(Reason::NoDevice)?;
        let offload = slot.ring.device().capabilities().segmentation_limit as u32;
        let mut options = Options { window_clamp: socket.options.window_clamp, ..info.options };
        options.segmentation_limit = if settings.tso { offload } else { 0 };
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
            region: None,
            copied_twice: 0,
            timer: NEVER,
            is_queued: false,
            is_cut_off: false,
            wants_space: false,
            departure: None,
            stamps: None,
            upkeep: Upkeep::new(flow, (permit, path), slot.watcher, snapshot, now),
        });
        connection.follow_reports(socket);
        cx.timers.add_timer(socket.id(), connection.upkeep.late_segment_at);
        connection.schedule(socket.id(), &mut cx.timers);
        socket.publish_accelerated(&slot.ring.link().name);
        Ok(connection)
    }
}

pub(crate) fn obstacle_of(refusal: Refusal) -> Obstacle {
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
