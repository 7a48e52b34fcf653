//! Flow rules. The model matches whole fields, so a partial mask is refused.

use std::collections::BTreeMap;
use std::net::IpAddr;

use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_model::{Error, Match, QpKind, Rule, Vlan};
use shunt_sys::{Errno, Result};

use super::{CORE_IN, CORE_OUT, core_input};
use crate::abi::CreateFlow;
use crate::context::Context;
use crate::mailbox::Job;
use crate::objects::Object;
use crate::request::zero_extended;

// Values of `ibv_flow_spec_type`.
const ETHERNET: u32 = 0x20;
const IPV4: u32 = 0x30;
const IPV6: u32 = 0x31;
const TCP: u32 = 0x40;
const UDP: u32 = 0x41;
const TAG: u32 = 0x1000;
const DONT_TRAP: u32 = 1 << 1;
/// What the kernel may charge a socket for a frame: a page.
const CHARGE_PER_FRAME: usize = 4096;
const SPECIFICATION_HEADER: usize = 8;
// Offsets in the IP filters, from which on they hold fields that the model cannot match.
const AFTER_IPV4_PROTOCOL: usize = 9;
const AFTER_IPV6_PROTOCOL: usize = 37;

/// The rules of one table that compare the same fields: the table, the protocol, and whether they
/// are for IPv6 and name a source.
pub(crate) type FlowGroup = (u16, Option<(u8, bool, bool)>);

/// The firmware builds a group for its first rule, which is slow, and destroys it with its last.
#[derive(Default)]
pub(crate) struct FlowGroups {
    rules: BTreeMap<FlowGroup, usize>,
    pub(crate) built: u64,
}

impl FlowGroups {
    fn join(&mut self, rule: &Rule) -> FlowGroup {
        let fields = |it: FlowKey| (it.protocol as u8, it.local.0.is_ipv6(), it.remote.is_some());
        let group = (rule.table(), rule.matches.flow.map(fields));
        let rules = self.rules.entry(group).or_default();
        self.built += u64::from(*rules == 0);
        *rules += 1;
        group
    }

    pub(crate) fn leave(&mut self, group: FlowGroup) {
        self.rules.entry(group).and_modify(|rules| *rules -= 1);
    }
}

/// Fails with the error that makes the caller try again, while `hold_rules` is set.
pub(super) fn hold_rule(context: &mut Context) -> Result<()> {
    context.is_holding_rule = context.settings.hold_rules;
    if context.is_holding_rule { Err(Errno::INPROGRESS) } else { Ok(()) }
}

pub(super) fn create_flow(context: &mut Context, job: &mut Job) -> Result<()> {
    let asked: CreateFlow = core_input(&job.request);
    let (qp, kind) = context.objects.destination(asked.qp)?;
    let mut bytes = job.request.bytes(CORE_IN).get(size_of::<CreateFlow>()..).unwrap_or_default();
    if !job.may_use_raw_packets {
        return Err(Errno::PERM);
    }
    if asked.port != 1 || asked.flags & !DONT_TRAP != 0 || usize::from(asked.size) != bytes.len() {
        return Err(Errno::INVAL);
    }
    if asked.priority > 15 {
        return Err(Errno::NOMEM);
    }
    if asked.kind != 0 || !matches!(kind, QpKind::RawPacket | QpKind::Ipoib { .. }) {
        return Err(Errno::OPNOTSUPP);
    }
    let mut fields = Fields::default();
    for _ in 0..asked.specifications {
        let (kind, [.., size, _]) = (zero_extended::<u32>(bytes), zero_extended::<[u16; 4]>(bytes));
        let (specification, rest) = bytes.split_at_checked(size.into()).ok_or(Errno::INVAL)?;
        fields.add(kind, specification.get(SPECIFICATION_HEADER..).ok_or(Errno::INVAL)?)?;
        bytes = rest;
    }
    let delivery = if asked.flags == DONT_TRAP { Delivery::Shared } else { Delivery::Exclusive };
    let rule =
        Rule { matches: fields.matches()?, delivery, tag: fields.tag, priority: asked.priority };
    job.request.output(CORE_OUT, &[0, add_rule(context, rule, qp, &[asked.qp])?]);
    Ok(())
}

/// Directs frames to the QP with this number, and returns the rule's handle.
pub(super) fn add_rule(context: &mut Context, rule: Rule, qp: u32, uses: &[u32]) -> Result<u32> {
    let mut id = None;
    if !rule.matches.flow.is_some_and(|flow| flow.local.0.is_unspecified()) {
        // A real card fills its queue while the process is stopped. Here the port must hold as much.
        if rule.matches.flow.is_some_and(|flow| flow.protocol == Protocol::Udp) {
            let frames = context.card.receive_wqes(qp).unwrap_or(0);
            context.card.hold_backlog(frames * CHARGE_PER_FRAME);
        }
        id = Some(context.card.create_rule(qp, rule).map_err(Error::errno)?);
    }
    Ok(context.objects.insert(Object::Flow(id, context.flow_groups.join(&rule)), uses))
}

/// What a rule's specifications ask for.
#[derive(Default)]
pub(super) struct Fields {
    pub(super) mac: Option<[u8; 6]>,
    pub(super) ether_type: Option<u16>,
    pub(super) vlan: Vlan,
    /// Source, then destination.
    pub(super) addresses: [Option<IpAddr>; 2],
    pub(super) ports: [Option<u16>; 2],
    pub(super) protocol: Option<Protocol>,
    pub(super) tag: u32,
}

impl Fields {
    fn add(&mut self, kind: u32, body: &[u8]) -> Result<()> {
        let (values, masks) = body.split_at(body.len() / 2);
        let filter = Filter { values, masks };
        match kind {
            ETHERNET => {
                // A source address is not matched: a port here has one peer.
                self.mac = filter.field(0)?;
                self.ether_type = filter.field(12)?.map(u16::from_be_bytes);
                let [value, mask] = filter.raw(14).map(u16::from_be_bytes);
                self.vlan = match mask {
                    0 => Vlan::Any,
                    0x0fff | 0xffff => Vlan::Id(value & 0xfff),
                    _ => return Err(Errno::OPNOTSUPP),
                };
            }
            IPV4 => {
                self.addresses =
                    [filter.field::<4>(0)?, filter.field(4)?].map(|ip| ip.map(Into::into));
                filter.ignores_from(AFTER_IPV4_PROTOCOL)?;
            }
            IPV6 => {
                self.addresses =
                    [filter.field::<16>(0)?, filter.field(16)?].map(|ip| ip.map(Into::into));
                filter.ignores_from(AFTER_IPV6_PROTOCOL)?;
            }
            TCP | UDP => {
                self.protocol = Some(if kind == TCP { Protocol::Tcp } else { Protocol::Udp });
                self.ports =
                    [filter.field(2)?, filter.field(0)?].map(|port| port.map(u16::from_be_bytes));
            }
            TAG => self.tag = zero_extended(body),
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(())
    }

    pub(super) fn matches(&self) -> Result<Match> {
        let flow = match (self.protocol, self.addresses, self.ports) {
            (None, [None, None], _) => None,
            (None, [None, Some(group)], _) if group.is_multicast() => Some(FlowKey::group(group)),
            (Some(protocol), [source, Some(address)], [source_port, Some(port)])
                if source.is_some() == source_port.is_some() =>
            {
                let ether_type = if address.is_ipv4() { 0x0800 } else { 0x86dd };
                if self.ether_type.is_some_and(|named| named != ether_type) {
                    return Err(Errno::INVAL);
                }
                Some(FlowKey { protocol, local: (address, port), remote: source.zip(source_port) })
            }
            _ => return Err(Errno::OPNOTSUPP),
        };
        Ok(Match { flow, mac: self.mac, vlan: self.vlan })
    }
}

/// A specification's values and masks.
pub(super) struct Filter<'a> {
    pub(super) values: &'a [u8],
    pub(super) masks: &'a [u8],
}

impl Filter<'_> {
    pub(super) fn raw<const N: usize>(&self, offset: usize) -> [[u8; N]; 2] {
        [self.values, self.masks]
            .map(|bytes| zero_extended(bytes.get(offset..).unwrap_or_default()))
    }

    pub(super) fn field<const N: usize>(&self, offset: usize) -> Result<Option<[u8; N]>> {
        match self.raw(offset) {
            [_, mask] if mask == [0; N] => Ok(None),
            [value, mask] if mask == [0xff; N] => Ok(Some(value)),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    /// Refuses a mask on anything from `offset` on.
    fn ignores_from(&self, offset: usize) -> Result<()> {
        if self.masks.iter().skip(offset).all(|mask| *mask == 0) {
            Ok(())
        } else {
            Err(Errno::OPNOTSUPP)
        }
    }
}
