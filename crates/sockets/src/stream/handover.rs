//! Taking a connection from the kernel, watching over it, and giving it back.

use std::mem;
use std::os::fd::BorrowedFd;

use shunt_device::{Delivery, Device, FlowKey, Protocol};
use shunt_handover::{Facts, Progress, Refusal, Stream};
use shunt_netlink::{RouteKind, RouteQuery};
use shunt_ring::{Envelope, Headers};
use shunt_stats::Reason;
use shunt_sys::{Clock, option, raw};
use shunt_tcp::{Algorithm, Options, Outcome, Snapshot};

use super::{Connection, Departure, Ending, Upkeep};
use crate::address::{scope_of, unmapped};
use crate::agenda::Agenda;
use crate::network::Hop;
use crate::socket::{Path, Socket};
use crate::{MILLISECOND, NEVER, Origin, SECOND, SocketId, Stack};

const STRAGGLER_DELAY: u64 = 2 * MILLISECOND;
/// A connection that has been still for this long gives back the memory that its rings grew to.
const IDLE: u64 = SECOND;

impl Socket {
    /// The cheapest of the tests, and the one that fails most. It waits until the route is known to
    /// lead to a ring, so that a sender is never held for nothing.
    pub(crate) fn check_stream_is_idle(&self) -> Result<(), Reason> {
        let busy = self.candidacy.routed && raw::ioctl_int(self.fd(), libc::TIOCOUTQ) != Ok(0);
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
        socket.remote = Some(crate::address::peer_of(socket.fd()).ok_or(Reason::NotConnected)?);
        let (fd, query) = (socket.fd(), socket.route_query().ok_or(Reason::NotConnected)?);
        let (origin, urgency) = (socket.origin, socket.candidacy.urgency());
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
        let mut stream = self.host.guard(fd, port)?;
        let (flow, watcher) =
            (FlowKey::new(Protocol::Tcp, facts.local, Some(facts.remote)), port.watcher);
        match self.steer_and_freeze(id, &flow, hop.port, &facts, origin, &mut stream) {
            Ok((snapshot, now)) => {
                let position = (snapshot.write_end, snapshot.rcv_nxt);
                let upkeep = Upkeep {
                    flow,
                    query,
                    route: hop.route,
                    straggler_at: now + STRAGGLER_DELAY,
                    kernel_drops: None,
                    position,
                    still_since: now,
                    retransmissions: snapshot.totals.total_retrans,
                    malformed: 0,
                    refused: 0,
                    postponed: None,
                };
                self.start_engine(id, hop, &facts, (&snapshot, now), stream, upkeep, watcher)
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
        facts: &Facts,
        origin: Origin,
        stream: &mut Stream,
    ) -> Result<(Snapshot, u64), Reason> {
        let fd = self.sockets.get(id).ok_or(Reason::Closing)?.fd();
        let watcher = Self::port(&mut self.ports, port).ok_or(Reason::NoDevice)?.watcher;
        self.seize(id, watcher)?;
        let origin = if origin == Origin::Created {
            shunt_handover::Origin::Connected
        } else {
            shunt_handover::Origin::Accepted
        };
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

    #[expect(clippy::too_many_arguments, reason = "it assembles what adoption has gathered")]
    fn start_engine(
        &mut self,
        id: SocketId,
        hop: Hop,
        facts: &Facts,
        (snapshot, now): (&Snapshot, u64),
        stream: Stream,
        upkeep: Upkeep,
        watcher: i32,
    ) -> Result<(), Reason> {
        self.clock.catch_up(now);
        let ring = &mut Self::port(&mut self.ports, hop.port).ok_or(Reason::NoDevice)?.ring;
        let socket = self.sockets.get_mut(id).ok_or(Reason::Closing)?;
        let segmentation_limit = if self.host.settings().tso {
            ring.device().capabilities().segmentation_limit as u32
        } else {
            0
        };
        let mut options =
            Options { segmentation_limit, window_clamp: socket.window_clamp, ..facts.options };
        if self.host.settings().habits.ignores_congestion {
            options.congestion = Algorithm::Unlimited;
        }
        let envelope = Envelope {
            protocol: Protocol::Tcp,
            source: unmapped(facts.local),
            destination: unmapped(facts.remote),
            hop_limit: facts.hop_limit,
            traffic_class: facts.traffic_class,
            flow_label: facts.flow_label,
            dont_fragment: facts.dont_fragment,
        };
        let mut connection = Box::new(Connection {
            engine: shunt_tcp::Connection::new(snapshot, &options, now),
            stream,
            headers: Headers::new(
                &envelope,
                ring.link().mac,
                hop.mac,
                crate::datagram::first_identification(),
            ),
            port: hop.port,
            key: None,
            timer: NEVER,
            on_agenda: false,
            wants_space: false,
            departure: None,
            watcher,
            upkeep,
        });
        self.agenda.add_timer(id, connection.upkeep.straggler_at);
        connection.plan(id, &mut self.agenda);
        socket.path = Path::Stream(connection);
        socket.note_accelerated(&ring.link().name);
        Ok(())
    }

    /// Hands a connection back, and returns the reason to show. `None` if it has to wait.
    pub(crate) fn return_stream(
        &mut self,
        id: SocketId,
        reason: Reason,
        at_any_price: bool,
    ) -> Option<Reason> {
        let socket = self.sockets.get_mut(id)?;
        let (fd, handover) = (socket.fd(), &mut self.network.as_mut()?.handover);
        let Path::Stream(connection) = &mut socket.path else { return None };
        let (port, flow) = (connection.port, connection.upkeep.flow);
        let ring = &mut Self::port(&mut self.ports, port)?.ring;
        ring.flush();
        connection.deregister(ring);
        let resent = connection.publish_gauges(&socket.counters, self.clock.now());
        ring.counters().retransmissions.add(resent);
        let Connection { engine, stream, departure, .. } = &mut **connection;
        let mut progress = Progress::from(&engine.snapshot(self.clock.now()));
        if reason == Reason::InternalError {
            // A panic may have come between an act and the engine's note of it.
            let published = stream.progress();
            progress.written = progress.written.later(published.written);
            progress.sent = progress.sent.later(published.sent);
            progress.read = progress.read.later(published.read);
        }
        stream.publish_all(&progress);
        stream.set_grown_buffers(engine.send_buffer(), engine.receive_buffer());
        let timed_out =
            departure.as_ref().is_some_and(|departure| departure.ending == Ending::TimedOut);
        let restored = if timed_out {
            handover.restore_timed_out(fd, stream)
        } else {
            handover.restore(fd, stream)
        };
        match restored {
            // A replay that fails costs only the peer's retransmission.
            Ok(()) => engine
                .out_of_order()
                .iter()
                .for_each(|&held| _ = handover.replay_held(stream, held)),
            Err(failure) if failure.is_temporary() && !at_any_price => {
                connection.upkeep.postponed = Some(reason);
                return None;
            }
            Err(_) => {}
        }
        let departure = departure.get_or_insert_with(|| {
            Box::new(Departure { reason, ending: Ending::Nothing, late: Vec::new() })
        });
        // A reset counts only at the exact position, so no later segment may reach the kernel first.
        if restored.is_ok() && departure.ending == Ending::Reset {
            let _ = handover.replay_reset(fd, stream, engine.rcv_nxt());
        }
        ring.unsteer(&flow, id.0);
        self.drain_rings();
        Self::port(&mut self.ports, port)?.ring.forget(&flow, id.0);

        let (socket, handover) = (self.sockets.get_mut(id)?, &self.network.as_ref()?.handover);
        let Path::Stream(connection) = mem::replace(&mut socket.path, Path::Kernel) else {
            return None;
        };
        let Connection { engine, stream, departure, .. } = *connection;
        let Departure { mut reason, ending, late } = *departure?;
        let resumed = restored.and_then(|()| {
            if ending == Ending::Fin {
                let _ = handover.replay_fin(fd, &stream, engine.rcv_nxt());
            }
            late.iter().for_each(|packet| _ = handover.replay(fd, &stream, packet));
            handover.resume(fd, &stream)
        });
        if let Err(failure) = resumed {
            tracing::error!("resetting the connection to {:?}: {failure}", flow.remote);
            handover.reset(fd, &stream);
            reason = Reason::HandBackFailed;
        }
        self.agenda.add_returned(stream);
        Some(reason)
    }

    /// Whether the kernel would still send the connection's packets the same way.
    pub(crate) fn stream_path_holds(&mut self, id: SocketId) -> bool {
        let Some(Path::Stream(connection)) = self.sockets.get(id).map(|socket| &socket.path) else {
            return true;
        };
        let Upkeep { query, route, .. } = &connection.upkeep;
        self.is_serviceable(connection.port)
            && self.network.as_mut().is_some_and(|network| network.route(query) == Ok(*route))
    }

    /// The service thread's look at a connection.
    pub(crate) fn visit_stream(&mut self, id: SocketId, now: u64) {
        let Some(socket) = self.sockets.get_mut(id) else { return };
        let fd = socket.fd();
        let Path::Stream(connection) = &mut socket.path else { return };
        let resent = connection.publish_gauges(&socket.counters, now);
        if let Some(port) = Self::port(&mut self.ports, connection.port) {
            port.ring.counters().retransmissions.add(resent);
        }
        let (upkeep, engine) = (&mut connection.upkeep, &connection.engine);
        let position = (engine.write_end(), engine.rcv_nxt());
        if mem::replace(&mut upkeep.position, position) != position {
            upkeep.still_since = now;
            if let Some(network) = &mut self.network {
                network.keep_fresh((upkeep.route.interface, upkeep.route.next_hop), now);
            }
        }
        let is_bypassed = upkeep.kernel_drops.is_some_and(|before| kernel_drops(fd) != before);
        if let Some(reason) = upkeep.postponed.or(is_bypassed.then_some(Reason::PathChanged)) {
            self.try_hand_back(id, reason);
        } else if now - upkeep.still_since > IDLE
            && let Some(port) = Self::port(&mut self.ports, connection.port)
        {
            // A ring that cannot shrink only keeps its memory.
            if engine.out_of_order().is_empty() {
                let _ = connection.stream.shrink_receive();
            }
            if engine.snd_una() == engine.write_end() {
                connection.deregister(&mut port.ring);
                let _ = connection.stream.shrink_send();
            }
        }
    }
}

impl Connection {
    /// Returns the events that the socket gains.
    pub(super) fn collect_straggler(
        &mut self,
        id: SocketId,
        fd: BorrowedFd<'_>,
        agenda: &mut Agenda,
    ) -> u32 {
        (self.upkeep.straggler_at, self.upkeep.kernel_drops) = (NEVER, Some(kernel_drops(fd)));
        let straggler = shunt_handover::collect_straggler(fd, &mut self.stream);
        if straggler.is_err() || straggler.is_ok_and(|straggler| straggler.ended) {
            self.depart(id, Reason::Closing, Ending::Nothing, agenda);
        }
        let outcome = match straggler {
            Ok(straggler) if straggler.len != 0 => self.engine.received_elsewhere(straggler.len),
            _ => Outcome::default(),
        };
        self.absorb(id, outcome, agenda)
    }

    /// Returns the segments that were sent again since the last time.
    fn publish_gauges(&mut self, counters: &shunt_stats::Socket, now: u64) -> u64 {
        let info = self.engine.info(now);
        counters.rtt_us.set(info.rtt.into());
        counters.cwnd_bytes.set(u64::from(info.snd_cwnd) * u64::from(info.snd_mss));
        counters.tx_queue_bytes.set(self.queued() as u64);
        counters.rx_queue_bytes.set(self.engine.readable() as u64);
        counters.rx_queue_max_bytes.raise(self.engine.readable() as u64);
        counters.rx_queue_limit_bytes.set(self.engine.receive_buffer().into());
        let (refused, upkeep) = (self.engine.counters().dropped, &mut self.upkeep);
        let newly_refused = refused - mem::replace(&mut upkeep.refused, refused);
        counters.drops_refused.add(newly_refused + mem::take(&mut upkeep.malformed));
        let total = info.totals.total_retrans;
        let resent =
            total.wrapping_sub(mem::replace(&mut self.upkeep.retransmissions, total)).into();
        counters.retransmissions.add(resent);
        resent
    }
}

/// How many segments the socket has dropped: `SK_MEMINFO_DROPS` of `SO_MEMINFO`.
fn kernel_drops(fd: BorrowedFd<'_>) -> u32 {
    let mut words = [0; 9 * size_of::<u32>()];
    let read = option::get_bytes(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, &mut words);
    read.ok().and(words.last_chunk().copied()).map_or(0, u32::from_ne_bytes)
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
