//! Flow rules in an mlx5 card's own format, which can say that a frame has no VLAN tag.
//!
//! A verbs rule that names no VLAN matches the frames of every VLAN, and takes them from the kernel.

use std::net::IpAddr;
use std::ptr::NonNull;
use std::sync::Arc;

use shunt_device::{FlowKey, Protocol};
use shunt_mlx5::HeaderMatch;

use crate::error::{created, provided};
use crate::ffi::*;
use crate::flow::ethernet_fields;
use crate::owned::Owned;
use crate::{FlowRule, LinkMatch, QueuePair, Result};

/// A mask and a priority, which any number of exclusive rules to one queue pair can share.
#[derive(Debug)]
pub(crate) struct Matcher {
    raw: Owned<mlx5dv_flow_matcher>,
    queue_pair: Arc<QueuePair>,
}

impl Matcher {
    /// For untagged rules that compare the same fields as `rule`.
    pub(crate) fn new(queue_pair: &Arc<QueuePair>, rule: &FlowRule) -> Result<Arc<Self>> {
        const ACTION: &str = "create a flow matcher";
        let context = queue_pair.context();
        let mlx5 = provided(ACTION, context.mlx5.as_ref())?;
        let all = match rule.flow.local.0 {
            IpAddr::V4(_) => (IpAddr::from([0xff; 4]), 0xffff),
            IpAddr::V6(_) => (IpAddr::from([0xff; 16]), 0xffff),
        };
        let flow = FlowKey { local: all, remote: rule.flow.remote.map(|_| all), ..rule.flow };
        let mut mask = parameters(([0xff; 6], 0xffff), &flow);
        (mask.match_buf.protocol, mask.match_buf.flags) = (0xff, HeaderMatch::TAGGED.into());
        let mut request = mlx5dv_flow_matcher_attr {
            priority: rule.priority(),
            match_criteria_enable: HeaderMatch::OUTER,
            match_mask: &mut mask,
            ..Default::default()
        };
        // SAFETY: the context is open, the matcher is new, and each of its rules holds it alive.
        let raw = unsafe {
            let raw = (mlx5.mlx5dv_create_flow_matcher)(context.raw.as_ptr(), &mut request);
            Owned::new(
                created(ACTION, raw)?,
                mlx5.mlx5dv_destroy_flow_matcher,
                "destroy a flow matcher",
            )
        };
        Ok(Arc::new(Self { raw, queue_pair: Arc::clone(queue_pair) }))
    }

    /// Makes a rule, which must be destroyed before the matcher is.
    pub(crate) fn create_flow(
        &self,
        rule: &FlowRule,
        link: LinkMatch,
    ) -> Result<NonNull<ibv_flow>> {
        const ACTION: &str = "create a flow rule";
        let create = provided(ACTION, self.queue_pair.context().mlx5.as_ref())?.mlx5dv_create_flow;
        let mut values = parameters(ethernet_fields(link, rule.flow.local.0), &rule.flow);
        let queue_pair = self.queue_pair.raw.as_ptr().expose_provenance() as u64;
        let mut actions = [
            mlx5dv_flow_action_attr { kind: MLX5DV_FLOW_ACTION_DEST_IBV_QP, value: queue_pair },
            mlx5dv_flow_action_attr {
                kind: MLX5DV_FLOW_ACTION_TAG,
                value: rule.tag.unwrap_or(0).into(),
            },
        ];
        let count = if rule.tag.is_some() { 2 } else { 1 };
        // SAFETY: the matcher and the queue pair are live, and there are that many actions.
        created(ACTION, unsafe {
            create(self.raw.as_ptr(), &mut values, count, actions.as_mut_ptr())
        })
    }
}

fn parameters((destination_mac, ether_type): ([u8; 6], u16), flow: &FlowKey) -> MatchParameters {
    let field = |address| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    };
    let mut fields = HeaderMatch {
        destination_mac,
        ether_type: ether_type.into(),
        protocol: flow.protocol as u8,
        source: flow.remote.map_or([0; 16], |(address, _)| field(address)),
        destination: field(flow.local.0),
        ..HeaderMatch::default()
    };
    let ports = [flow.remote.map_or(0, |(_, port)| port).into(), flow.local.1.into()];
    match flow.protocol {
        Protocol::Tcp => fields.tcp_ports = ports,
        Protocol::Udp => fields.udp_ports = ports,
    }
    MatchParameters { match_sz: size_of::<HeaderMatch>(), match_buf: fields }
}
