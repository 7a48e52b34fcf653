//! Flow rules, which direct arriving packets to a queue pair.

use std::net::IpAddr;
use std::ptr::NonNull;
use std::sync::Arc;

use shunt_device::{Delivery, FlowKey, Protocol, multicast_mac};

use crate::error::{created, destroyed, provided};
use crate::ffi::*;
use crate::matcher::Matcher;
use crate::{Error, QueuePair, Result, Transport};

/// What a rule matches in the Ethernet header.
#[derive(Clone, Copy, Debug)]
pub struct LinkMatch {
    /// The interface's address. A multicast flow matches its group's address instead.
    pub mac: [u8; 6],
    /// The VLAN, if the interface is one.
    pub vlan: Option<u16>,
}

/// What a rule matches and does.
#[derive(Clone, Copy, Debug)]
pub struct FlowRule {
    /// The Ethernet header; `None` for IPoIB.
    pub link: Option<LinkMatch>,
    /// The addresses and ports.
    pub flow: FlowKey,
    /// Whether the kernel and other rules get the packet too.
    pub delivery: Delivery,
    /// What mlx5 completions then carry. Equal rules of two processes cannot have different tags.
    pub tag: Option<u32>,
}

impl FlowRule {
    /// The card does not prefer the more specific of two rules, so priorities do that. 0 is the
    /// highest. A VLAN's rules come first, because a shared rule that names no VLAN matches their
    /// frames too, and of two rules with one priority only the first counts.
    pub(crate) fn priority(&self) -> u16 {
        let is_vlan = self.link.is_some_and(|link| link.vlan.is_some());
        2 * u16::from(!is_vlan) + u16::from(self.flow.remote.is_none())
    }
}

/// A rule in force, until this is dropped.
#[derive(Debug)]
pub struct Flow {
    raw: NonNull<ibv_flow>,
    matcher: Option<Arc<Matcher>>,
    queue_pair: Arc<QueuePair>,
}

// SAFETY: libibverbs locks its objects itself, and ties none to a thread.
unsafe impl Send for Flow {}
// SAFETY: as above.
unsafe impl Sync for Flow {}

impl Flow {
    /// Directs what `rule` matches to `queue_pair`. `sibling` is another of its rules that compares
    /// the same fields, with which this one can share an object.
    pub fn new(
        queue_pair: &Arc<QueuePair>,
        rule: &FlowRule,
        sibling: Option<&Self>,
    ) -> Result<Self> {
        let untagged = rule.link.filter(|link| link.vlan.is_none());
        // A rule in the card's own format cannot leave the kernel a copy.
        if let Some(link) = untagged.filter(|_| rule.delivery == Delivery::Exclusive)
            && let Some(matcher) = match sibling {
                Some(sibling) => sibling.matcher.clone(),
                None => Matcher::new(queue_pair, rule)
                    .inspect_err(|error| tracing::debug!("a rule will match every VLAN: {error}"))
                    .ok(),
            }
        {
            let raw = matcher.create_flow(rule, link)?;
            return Ok(Self { raw, matcher: Some(matcher), queue_pair: Arc::clone(queue_pair) });
        }
        Self::by_verbs(queue_pair, rule)
    }

    fn by_verbs(queue_pair: &Arc<QueuePair>, rule: &FlowRule) -> Result<Self> {
        const ACTION: &str = "create a flow rule";
        let create = queue_pair.context().extended().and_then(|all| all.ibv_create_flow);
        let port = match queue_pair.transport {
            Transport::Ethernet { port } | Transport::Ipoib { port, .. } => port,
            Transport::Reliable => return Err(Error::Call { action: ACTION, errno: libc::EINVAL }),
        };
        let mut request = Request::new(rule, port);
        // SAFETY: the queue pair is live, and the specifications follow the header as it says.
        let raw = unsafe {
            provided(ACTION, create)?(queue_pair.raw.as_ptr(), (&raw mut request).cast())
        };
        Ok(Self { raw: created(ACTION, raw)?, matcher: None, queue_pair: Arc::clone(queue_pair) })
    }

    /// The kernel's number for it within its context: see [`destroy_flow`](crate::destroy_flow).
    pub fn handle(&self) -> u32 {
        // SAFETY: the rule is live.
        unsafe { self.raw.as_ref().handle }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        if let Some(destroy) =
            self.queue_pair.context().extended().and_then(|all| all.ibv_destroy_flow)
        {
            // SAFETY: the rule is live, and is not used again.
            destroyed("destroy a flow rule", unsafe { destroy(self.raw.as_ptr()) });
        }
    }
}

/// The destination address and the EtherType of frames to `destination`.
pub(crate) fn ethernet_fields(link: LinkMatch, destination: IpAddr) -> ([u8; 6], u16) {
    let ether_type = if destination.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
    let mac = if destination.is_multicast() { multicast_mac(destination) } else { link.mac };
    (mac, ether_type as u16)
}

/// A header, then specifications with no gaps.
#[repr(C)]
struct Request {
    header: ibv_flow_attr,
    specifications: [u8; Self::ROOM],
}

impl Request {
    const ROOM: usize = size_of::<ibv_flow_spec_eth>()
        + size_of::<ibv_flow_spec_ipv6>()
        + size_of::<ibv_flow_spec_tcp_udp>()
        + size_of::<ibv_flow_spec_action_tag>();

    fn new(rule: &FlowRule, port: u8) -> Self {
        let is_shared = rule.delivery == Delivery::Shared;
        let header = ibv_flow_attr {
            size: size_of::<ibv_flow_attr>() as u16,
            priority: rule.priority(),
            port,
            flags: if is_shared { IBV_FLOW_ATTR_FLAGS_DONT_TRAP } else { 0 },
            ..Default::default()
        };
        let mut request = Self { header, specifications: [0; Self::ROOM] };
        if let Some(link) = rule.link {
            request.match_link(link, rule.flow.local.0);
        }
        request.match_addresses(rule.flow.local.0, rule.flow.remote.map(|(address, _)| address));
        if !rule.flow.is_group() {
            request.match_ports(&rule.flow);
        }
        if let Some(tag_id) = rule.tag {
            let kind = IBV_FLOW_SPEC_ACTION_TAG;
            request.push(|size| ibv_flow_spec_action_tag { kind, size, tag_id, _padding: 0 });
        }
        request
    }

    fn match_link(&mut self, link: LinkMatch, destination: IpAddr) {
        const VLAN_ID: u16 = 0x0fff;
        let filter = |dst_mac, ether_type: u16, vlan_tag: u16| ibv_flow_eth_filter {
            dst_mac,
            ether_type: ether_type.to_be(),
            vlan_tag: vlan_tag.to_be(),
            ..Default::default()
        };
        let (mac, ether_type) = ethernet_fields(link, destination);
        self.push(|size| ibv_flow_spec_eth {
            kind: IBV_FLOW_SPEC_ETH,
            size,
            val: filter(mac, ether_type, link.vlan.unwrap_or(0) & VLAN_ID),
            mask: filter([0xff; 6], 0xffff, link.vlan.map_or(0, |_| VLAN_ID)),
            _padding: 0,
        });
    }

    fn match_addresses(&mut self, destination: IpAddr, source: Option<IpAddr>) {
        let source_mask = if source.is_some() { 0xff } else { 0 };
        match destination {
            IpAddr::V4(destination) => {
                let src_ip =
                    if let Some(IpAddr::V4(source)) = source { source.octets() } else { [0; 4] };
                let val = ibv_flow_ipv4_filter { src_ip, dst_ip: destination.octets() };
                let mask = ibv_flow_ipv4_filter { src_ip: [source_mask; 4], dst_ip: [0xff; 4] };
                let kind = IBV_FLOW_SPEC_IPV4;
                self.push(|size| ibv_flow_spec_ipv4 { kind, size, val, mask, _padding: 0 });
            }
            IpAddr::V6(destination) => {
                let src_ip =
                    if let Some(IpAddr::V6(source)) = source { source.octets() } else { [0; 16] };
                let filter =
                    |src_ip, dst_ip| ibv_flow_ipv6_filter { src_ip, dst_ip, ..Default::default() };
                let val = filter(src_ip, destination.octets());
                let mask = filter([source_mask; 16], [0xff; 16]);
                let kind = IBV_FLOW_SPEC_IPV6;
                self.push(|size| ibv_flow_spec_ipv6 { kind, size, val, mask, _padding: 0 });
            }
        }
    }

    fn match_ports(&mut self, flow: &FlowKey) {
        let source = flow.remote.map(|(_, port)| port);
        let kind = match flow.protocol {
            Protocol::Tcp => IBV_FLOW_SPEC_TCP,
            Protocol::Udp => IBV_FLOW_SPEC_UDP,
        };
        let filter = |dst_port, src_port| ibv_flow_tcp_udp_filter { dst_port, src_port };
        let val = filter(flow.local.1.to_be(), source.unwrap_or(0).to_be());
        let mask = filter(0xffff, source.map_or(0, |_| 0xffff));
        self.push(|size| ibv_flow_spec_tcp_udp { kind, size, val, mask, _padding: 0 });
    }

    /// Appends the specification that `build` makes from its own size.
    fn push<T>(&mut self, build: impl FnOnce(u16) -> T) {
        let start = usize::from(self.header.size) - size_of::<ibv_flow_attr>();
        let place = &mut self.specifications[start..][..size_of::<T>()];
        // SAFETY: `place` has the size of a `T`.
        unsafe { place.as_mut_ptr().cast::<T>().write_unaligned(build(size_of::<T>() as u16)) };
        self.header.size += size_of::<T>() as u16;
        self.header.num_of_specs += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vlans_rule_is_searched_before_any_that_names_no_vlan() {
        let priority = |(vlan, has_source): (Option<u16>, bool)| {
            let end = (IpAddr::from([239, 1, 2, 3]), 7);
            let flow =
                FlowKey { protocol: Protocol::Udp, local: end, remote: has_source.then_some(end) };
            let link = Some(LinkMatch { mac: [2; 6], vlan });
            Request::new(&FlowRule { link, flow, delivery: Delivery::Shared, tag: None }, 1)
                .header
                .priority
        };
        let rules = [(Some(9), true), (Some(9), false), (None, true), (None, false)];
        assert_eq!(rules.map(priority), [0, 1, 2, 3]);
    }
}
