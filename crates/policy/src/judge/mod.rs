//! Takes a flow's packet past everything that the kernel would show it to, in the kernel's order.

mod evaluate;
mod fragments;
mod lookup;
mod packet;
mod stops;
mod walk;

use std::mem;
use std::net::{IpAddr, SocketAddr};

use shunt_sys::Result;

use self::evaluate::Evaluator;
use self::packet::{Connection, Packet, State, TCP, Tracked, UDP};
use self::stops::Stops;
use self::walk::{Path, RULE_BUDGET, Walk, merge};
use crate::bits::{Bits, Truth};
use crate::interfaces::{Device, Interface};
use crate::policy::BaseChain;
use crate::questions::Questions;
use crate::routes::RouteQuestion;
use crate::rules::{Check, End, Family, Hook, Role};
use crate::{Direction, Flow, Objection, ObjectionKind, Policy, Tracking};

/// `NF_IP_PRI_CONNTRACK`.
const TRACKING_PRIORITY: i32 = -200;

/// Judges flows. It has the sockets through which sets and routes are asked, and caches the answers.
pub struct Judge {
    questions: Questions,
}

impl Judge {
    /// Opens its sockets in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Ok(Self { questions: Questions::open()? })
    }

    /// Drops the cached answers about sets, ipsets and routes.
    pub fn forget(&mut self) {
        self.questions.forget();
    }

    /// Succeeds if every steady packet of the flow would pass unchanged. It opens nothing, dumps
    /// nothing and never waits for the kernel's routing lock, so it may run under a stack's lock.
    pub fn judge(
        &mut self,
        policy: &Policy,
        flow: &Flow,
        direction: Direction,
        tracking: Tracking,
    ) -> Result<(), Objection> {
        let packet = Packet::new(flow, direction);
        let tracked = Tracked::new(tracking, &packet, policy.needs.sets_connection_mark);
        let mut passage =
            Passage::new(policy, &mut self.questions, &packet, &tracked, Stops::default());
        let reverse_path = passage.run();
        let objection = passage.stops.objection(!passage.paths.is_empty());
        let to_fragments = || fragments::objection(policy, flow, direction);
        let objection = objection.or(reverse_path);
        objection.or_else(|| flow.is_fragmented.then(to_fragments)?).map_or(Ok(()), Err)
    }

    /// What could keep some long flow of an interface on the kernel, though the host lets it
    /// through. `local` is one of the interface's addresses.
    pub fn survey(
        &mut self,
        policy: &Policy,
        interface: u32,
        local: IpAddr,
        direction: Direction,
    ) -> Vec<Objection> {
        let mut objections = Vec::new();
        for protocol in [TCP, UDP] {
            let flow = Flow::new(protocol, SocketAddr::new(local, 0), interface);
            let mut packet = Packet::new(&flow, direction);
            packet.owner = None;
            // Of what a connection's first packet meets, only a translation lasts.
            let first = Tracked::new(Tracking::Missing, &packet, true);
            for tracked in [Tracked::long_lived(), first] {
                let stops = Stops::for_survey();
                let mut passage =
                    Passage::new(policy, &mut self.questions, &packet, &tracked, stops);
                passage.run();
                for objection in passage.stops.into_list() {
                    let lasts = tracked.is_past_nat || objection.kind == ObjectionKind::Translates;
                    if lasts && !objections.contains(&objection) {
                        objections.push(objection);
                    }
                }
            }
        }
        objections
    }
}

/// One packet's way between the wire and its socket.
struct Passage<'a> {
    evaluator: Evaluator<'a>,
    interface: Option<&'a Interface>,
    /// The paths that have been accepted so far.
    paths: Vec<Path<'a>>,
    stops: Stops<'a>,
    budget: usize,
}

impl<'a> Passage<'a> {
    fn new(
        policy: &'a Policy,
        questions: &'a mut Questions,
        packet: &'a Packet,
        tracked: &'a Tracked,
        stops: Stops<'a>,
    ) -> Self {
        let interface = policy.interface(packet.interface);
        let device = interface.map(|interface| &interface.device);
        let evaluator = Evaluator { policy, questions, packet, tracked, device, table: None };
        let mark = Bits::number(Some(packet.mark));
        let state = State { connection: Connection::Pending, mark, connection_mark: tracked.mark };
        let paths = vec![Path { state, doubt: None }];
        Self { evaluator, interface, paths, stops, budget: RULE_BUDGET }
    }

    /// Collects the stops. Returns the objection of `rp_filter`, which no rule holds.
    fn run(&mut self) -> Option<Objection> {
        let policy = self.evaluator.policy;
        self.check(&policy.ipsec);
        self.check(&policy.programs);
        if let Some(objection) = &policy.unreadable {
            self.stops.add_other(objection);
            return None;
        }
        let devices = self.interface.into_iter().flat_map(Interface::devices);
        if self.evaluator.packet.direction == Direction::In {
            devices.rev().for_each(|device| self.pass_device(device));
            self.pass_tracking_hook(Hook::Prerouting);
            let reverse_path = self.reverse_path();
            self.pass_hook(Hook::Input);
            reverse_path
        } else {
            self.pass_tracking_hook(Hook::Output);
            self.pass_hook(Hook::Postrouting);
            devices.for_each(|device| self.pass_device(device));
            None
        }
    }

    fn check(&mut self, checks: &'a [Check]) {
        let direction = self.evaluator.packet.direction;
        for check in checks.iter().filter(|check| check.direction == direction) {
            if self
                .paths
                .iter()
                .any(|path| self.evaluator.test(&check.test, &path.state) != Truth::No)
            {
                self.stops.add_other(&check.objection);
            }
        }
    }

    fn pass_device(&mut self, device: &'a Device) {
        let own = self.evaluator.device.replace(device);
        // The packet may use another of the devices beneath its interface, and miss this one.
        let is_beneath = device.index != self.evaluator.packet.interface;
        let bypassing = if is_beneath { self.paths.clone() } else { Vec::new() };
        self.check(&device.checks);
        let hooks: &[Hook] = match (self.evaluator.packet.direction, device.is_bridge_port) {
            (Direction::In, false) => &[Hook::Ingress],
            (Direction::In, true) => &[Hook::Ingress, Hook::BridgePrerouting, Hook::BridgeInput],
            (Direction::Out, false) => &[Hook::Egress],
            (Direction::Out, true) => &[Hook::BridgeOutput, Hook::BridgePostrouting, Hook::Egress],
        };
        hooks.iter().for_each(|&hook| self.pass_hook(hook));
        self.paths.extend(bypassing);
        merge(&mut self.paths);
        self.evaluator.device = own;
    }

    fn pass_hook(&mut self, hook: Hook) {
        self.evaluator.policy.chains_at(hook).for_each(|chain| self.pass_chain(chain));
    }

    /// A chain of conntrack's own priority may come before it or after it, so it is passed twice.
    fn pass_tracking_hook(&mut self, hook: Hook) {
        let policy = self.evaluator.policy;
        let early = policy.chains_at(hook).filter(|chain| chain.base.priority <= TRACKING_PRIORITY);
        early.for_each(|chain| self.pass_chain(chain));
        if policy.needs.tracking {
            self.track();
        }
        let late = policy.chains_at(hook).filter(|chain| chain.base.priority >= TRACKING_PRIORITY);
        late.for_each(|chain| self.pass_chain(chain));
    }

    fn track(&mut self) {
        for path in mem::take(&mut self.paths) {
            let connections = match path.state.connection {
                Connection::Pending => self.evaluator.tracked.connections,
                _ => &[Connection::Untracked],
            };
            let with = |&connection| Path { state: State { connection, ..path.state }, ..path };
            self.paths.extend(connections.iter().map(with));
        }
    }

    fn pass_chain(&mut self, chain: &'a BaseChain) {
        let Evaluator { packet, tracked, device, .. } = self.evaluator;
        let is_for_family = match chain.table.family {
            family @ (Family::Ipv4 | Family::Ipv6) => family == packet.family,
            _ => true,
        };
        let is_for_device = !matches!(chain.base.hook, Hook::Ingress | Hook::Egress)
            || chain
                .base
                .devices
                .iter()
                .any(|name| device.is_some_and(|d| d.name.starts_with(name)));
        let is_nat = chain.base.role == Role::Nat;
        if !is_for_family || !is_for_device || (is_nat && tracked.is_past_nat) {
            return;
        }
        let mut walk = Walk::new(&mut self.evaluator, &mut self.stops, &mut self.budget, chain);
        for path in mem::take(&mut self.paths) {
            match path.state.connection {
                Connection::New | Connection::Related => self.paths.extend(walk.run(path)),
                _ if is_nat => self.paths.push(path),
                _ => self.paths.extend(walk.run(path)),
            }
        }
        merge(&mut self.paths);
    }

    fn reverse_path(&mut self) -> Option<Objection> {
        let Evaluator { packet, .. } = self.evaluator;
        let interface = self.interface.filter(|interface| interface.filters_reverse_path)?;
        if packet.family != Family::Ipv4 {
            return None;
        }
        let mut passes = self.paths.iter().map(|path| {
            let question = RouteQuestion {
                source: Some(packet.address(End::Source)?),
                mark: path.state.mark.known_number()?,
                arrives_on: Some(packet.interface),
                ..RouteQuestion::to(packet.address(End::Destination)?)
            };
            Some(self.evaluator.questions.route(question).is_ok())
        });
        let kind = match passes.find(|passes| *passes != Some(true))? {
            Some(_) if self.paths.len() == 1 => ObjectionKind::Drops,
            _ => ObjectionKind::Varies,
        };
        let name = interface.device.name.split(|&byte| byte == 0).next().unwrap_or_default();
        Some(Objection::new(kind, format!("rp_filter on {}", String::from_utf8_lossy(name))))
    }
}
