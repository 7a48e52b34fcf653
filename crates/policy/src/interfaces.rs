//! The interfaces that flows use, those beneath them, and what is attached to each.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use shunt_netlink::message::{self, AF_INET, NLM_F_DUMP, Request};
use shunt_netlink::socket::{self, Socket};
use shunt_netlink::{Link, LinkKind};
use shunt_sys::{Errno, Result};

use crate::Direction::{In, Out};
use crate::bits::{WIDTH, padded};
use crate::bpf::{self, Attachment};
use crate::fields::Fields;
use crate::rules::Check;
use crate::subscription::Subscription;
use crate::tc;

/// `RTNLGRP_LINK`, `RTNLGRP_TC` and `RTNLGRP_IPV4_NETCONF`.
const GROUPS: [i32; 3] = [1, 4, 24];
/// The groups of IPv4's and IPv6's routes and rules. Addresses show as local routes.
const ROUTE_GROUPS: [i32; 4] = [7, 8, 11, 19];

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const RTM_GETLINK: u16 = 18;
const RTM_NEWQDISC: u16 = 36;
const RTM_DELTFILTER: u16 = 45;
const RTM_NEWNETCONF: u16 = 80;
const RTM_DELNETCONF: u16 = 81;
const RTM_GETNETCONF: u16 = 82;
const RTM_NEWCHAIN: u16 = 100;
const RTM_DELCHAIN: u16 = 101;

const IFLA_LINK: u16 = 5;
const IFLA_LINKINFO: u16 = 18;
const IFLA_EXT_MASK: u16 = 29;
const IFLA_LINK_NETNSID: u16 = 37;
const IFLA_XDP: u16 = 43;
const IFLA_INFO_KIND: u16 = 1;
const IFLA_XDP_DRV_PROG_ID: u16 = 5;
const IFLA_XDP_SKB_PROG_ID: u16 = 6;
const IFLA_XDP_HW_PROG_ID: u16 = 7;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
const ARPHRD_LOOPBACK: u16 = 772;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_RP_FILTER: u16 = 3;
/// Stands for every interface in `netconf`, and for a block of filters that several share in tc.
const ALL: u32 = u32::MAX;

/// The name of every program that Shunt loads.
const OWN_PROGRAM: &str = "shunt";

/// An interface that flows use.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Interface {
    pub(crate) device: Device,
    /// A VLAN's parent, a bond's members and a bridge's ports, and theirs in turn.
    pub(crate) beneath: Vec<Device>,
    /// `rp_filter`, whether strict or loose.
    pub(crate) filters_reverse_path: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub(crate) index: u32,
    pub(crate) name: [u8; WIDTH],
    /// `ARPHRD_*`.
    pub(crate) hardware: u16,
    pub(crate) is_bridge_port: bool,
    /// What tc and BPF programs object to.
    pub(crate) checks: Vec<Check>,
}

impl Interface {
    pub(crate) fn devices(&self) -> impl DoubleEndedIterator<Item = &Device> {
        [&self.device].into_iter().chain(&self.beneath)
    }

    pub(crate) fn is_plain(&self) -> bool {
        !self.filters_reverse_path && self.devices().all(|device| device.checks.is_empty())
    }
}

/// What the kernel lists about a link.
#[derive(PartialEq)]
struct Listed {
    link: Link,
    hardware: u16,
    is_bridge: bool,
    /// The link that carries its frames, as for a VLAN or a macvlan.
    parent: Option<u32>,
    /// The XDP program in the driver, where Shunt's may be.
    driver_xdp: Option<u32>,
    other_xdp: Option<u32>,
}

impl Listed {
    fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = message::split::<[u8; 16]>(body)?;
        // A bridge announces its ports in messages of its own family.
        let link = message::link(body).filter(|_| header[0] == 0)?;
        let kind = attributes.nested(IFLA_LINKINFO).text(IFLA_INFO_KIND).unwrap_or_default();
        let is_peer = matches!(kind, b"veth" | b"netkit");
        let is_here = attributes.bytes(IFLA_LINK_NETNSID).is_none();
        let xdp = attributes.nested(IFLA_XDP);
        Some(Self {
            link,
            hardware: Fields(&header).u16(2)?,
            is_bridge: kind == b"bridge",
            parent: attributes.get(IFLA_LINK).filter(|_| is_here && !is_peer),
            driver_xdp: xdp.get(IFLA_XDP_DRV_PROG_ID),
            other_xdp: xdp.get(IFLA_XDP_SKB_PROG_ID).or(xdp.get(IFLA_XDP_HW_PROG_ID)),
        })
    }
}

/// What has been announced since the last update.
#[derive(Default)]
struct Stale {
    everything: bool,
    links: bool,
    /// The interfaces whose qdiscs or filters changed.
    tc: BTreeSet<u32>,
    routes: bool,
}

pub(crate) struct Interfaces {
    announcements: Subscription,
    routing: Socket,
    is_used: Box<dyn Fn(&Link) -> bool + Send>,
    /// Without privileges `bpf` is never called, because a sandbox may kill a process for trying.
    is_privileged: bool,
    stale: Stale,
    follows_routes: bool,
    links: BTreeMap<u32, Listed>,
    /// The interfaces on which `rp_filter` is set, and perhaps `ALL`.
    reverse_path_filters: BTreeSet<u32>,
    /// What tc objects to, by a device's index, its name and whether it has tagged frames.
    tc: BTreeMap<(u32, String, bool), Vec<Check>>,
    /// The names of the attached programs. Finding one takes a descriptor for a moment.
    program_names: BTreeMap<u32, Option<String>>,
    used: Vec<Interface>,
}

impl Interfaces {
    pub(crate) fn open(
        announcements: Subscription,
        is_used: Box<dyn Fn(&Link) -> bool + Send>,
        is_privileged: bool,
    ) -> Result<Self> {
        announcements.join(&GROUPS)?;
        Ok(Self {
            announcements,
            routing: Socket::open(socket::ROUTE)?,
            is_used,
            is_privileged,
            stale: Stale { everything: true, ..Stale::default() },
            follows_routes: false,
            links: BTreeMap::new(),
            reverse_path_filters: BTreeSet::new(),
            tc: BTreeMap::new(),
            program_names: BTreeMap::new(),
            used: Vec::new(),
        })
    }

    pub(crate) fn used(&self) -> &[Interface] {
        &self.used
    }

    /// Routes change all day on some hosts, so they are followed only while verdicts rest on them.
    pub(crate) fn follow_routes(&mut self, wanted: bool) -> Result<()> {
        match (self.follows_routes, wanted) {
            (false, true) => self.announcements.join(&ROUTE_GROUPS)?,
            (true, false) => self.announcements.leave(&ROUTE_GROUPS)?,
            _ => {}
        }
        self.follows_routes = wanted;
        Ok(())
    }

    pub(crate) fn drain(&mut self) {
        let has_lost = self.announcements.drain(|kind, body| match kind {
            RTM_NEWLINK | RTM_DELLINK => {
                let Some(listed) = Listed::parse(body) else { return };
                let (index, is_up) = (listed.link.index, listed.link.up && kind == RTM_NEWLINK);
                let before = match kind {
                    RTM_NEWLINK => self.links.insert(index, listed),
                    _ => self.links.remove(&index),
                };
                self.stale.links = true;
                // A link that comes up gets the default qdisc, and one that goes down loses its
                // IPv4 routes. Neither is announced.
                if before.is_some_and(|before| before.link.up) != is_up {
                    self.stale.tc.insert(index);
                    self.stale.routes |= !is_up;
                }
            }
            RTM_NEWQDISC..=RTM_DELTFILTER | RTM_NEWCHAIN | RTM_DELCHAIN => {
                self.stale.tc.extend(Fields(body).u32(4));
            }
            RTM_NEWNETCONF | RTM_DELNETCONF => {
                let Some((index, is_on)) = reverse_path_setting(body) else { return };
                match is_on {
                    true => self.reverse_path_filters.insert(index),
                    false => self.reverse_path_filters.remove(&index),
                };
                // A change between strict and loose shows only in the answers about routes.
                (self.stale.links, self.stale.routes) = (true, true);
            }
            _ => self.stale.routes = true,
        });
        self.stale.everything |= has_lost;
    }

    /// Returns whether verdicts may have changed. Attaching a program is not announced, so only a
    /// `thorough` update is sure to find it.
    pub(crate) fn update(&mut self, thorough: bool) -> Result<bool> {
        let stale = mem::take(&mut self.stale);
        let has_rerouted = self.follows_routes && (stale.routes || stale.everything);
        if !(thorough || stale.everything || stale.links || !stale.tc.is_empty()) {
            return Ok(has_rerouted);
        }
        let used = self.read(&stale, thorough).inspect_err(|_| self.stale.everything = true)?;
        Ok(mem::replace(&mut self.used, used) != self.used || has_rerouted)
    }

    fn read(&mut self, stale: &Stale, thorough: bool) -> Result<Vec<Interface>> {
        if stale.everything {
            self.list_links()?;
        }
        let is_all_tc_stale = stale.everything || stale.tc.contains(&ALL);
        let mut known_tc = mem::take(&mut self.tc);
        known_tc.retain(|(index, ..), _| !is_all_tc_stale && !stale.tc.contains(index));
        let known_names = mem::take(&mut self.program_names);
        let mut qdiscs = None;

        let used = self.links.values().filter(|listed| (self.is_used)(&listed.link));
        let stacks: Vec<_> = used.map(|listed| self.stack(listed.link.index)).collect();
        let mut interfaces = Vec::new();
        for stack in stacks {
            let (mut devices, mut is_tagged) = (Vec::new(), false);
            for index in stack {
                if thorough {
                    self.refresh_link(index)?;
                }
                let Some(mut device) = self.device(index, &known_names) else { continue };
                let Some(Listed { link, .. }) = self.links.get(&index) else { continue };
                let key = (index, link.name.clone(), is_tagged);
                let checks = match known_tc.remove(&key).or_else(|| self.tc.remove(&key)) {
                    Some(checks) => checks,
                    None => {
                        let qdiscs = match &mut qdiscs {
                            Some(qdiscs) => qdiscs,
                            none => none.insert(tc::qdiscs(&mut self.routing)?),
                        };
                        tc::checks(&mut self.routing, qdiscs, (index, &link.name), is_tagged)?
                    }
                };
                device.checks.extend_from_slice(&checks);
                self.tc.insert(key, checks);
                is_tagged |= link.kind != LinkKind::Ethernet || device.is_bridge_port;
                devices.push(device);
            }
            let mut devices = devices.into_iter();
            let Some(device) = devices.next() else { continue };
            // Loopback's packets arrive with their route, so the kernel never checks their source.
            let filters_reverse_path = device.hardware != ARPHRD_LOOPBACK
                && [ALL, device.index]
                    .iter()
                    .any(|index| self.reverse_path_filters.contains(index));
            interfaces.push(Interface { device, beneath: devices.collect(), filters_reverse_path });
        }
        Ok(interfaces)
    }

    fn list_links(&mut self) -> Result<()> {
        let links = self.routing.dump(&mut link_request(NLM_F_DUMP, 0), Listed::parse)?;
        self.links = links.into_iter().map(|listed| (listed.link.index, listed)).collect();
        let mut request = Request::new(RTM_GETNETCONF, NLM_F_DUMP, AF_INET);
        let settings = self.routing.dump(&mut request, reverse_path_setting)?;
        self.reverse_path_filters =
            settings.into_iter().filter_map(|(index, is_on)| is_on.then_some(index)).collect();
        Ok(())
    }

    fn refresh_link(&mut self, index: u32) -> Result<()> {
        match self.routing.get(&mut link_request(0, index), Listed::parse) {
            Err(Errno::NODEV) => self.links.remove(&index),
            listed => self.links.insert(index, listed?),
        };
        Ok(())
    }

    /// A link's index, and then those of the links beneath it.
    fn stack(&self, top: u32) -> Vec<u32> {
        let (mut stack, mut visited) = (vec![top], 0);
        while let Some(&upper) = stack.get(visited) {
            let parent = self.links.get(&upper).and_then(|listed| listed.parent);
            let members = self.links.values().filter(|listed| listed.link.master == Some(upper));
            for lower in members.map(|listed| listed.link.index).chain(parent) {
                if !stack.contains(&lower) {
                    stack.push(lower);
                }
            }
            visited += 1;
        }
        stack
    }

    /// A device with the objections of others' BPF programs.
    fn device(
        &mut self,
        index: u32,
        known_names: &BTreeMap<u32, Option<String>>,
    ) -> Option<Device> {
        let Listed { link, hardware, driver_xdp, other_xdp, .. } = self.links.get(&index)?;
        let attached = |at| if self.is_privileged { bpf::attached(index, at) } else { Vec::new() };
        // Each hook, and whether Shunt attaches programs there.
        let hooks = [
            (In, "xdp", self.is_privileged, Vec::from_iter(*driver_xdp)),
            (In, "xdp", false, Vec::from_iter(*other_xdp)),
            (In, "tcx ingress", true, attached(Attachment::TcxIngress)),
            (Out, "tcx egress", false, attached(Attachment::TcxEgress)),
        ];
        let mut checks = Vec::new();
        for (direction, hook, may_be_own, ids) in hooks {
            for id in ids {
                let name = match known_names
                    .get(&id)
                    .cloned()
                    .or((!self.is_privileged).then_some(None))
                    .ok_or(())
                    .or_else(|()| bpf::name(id).map(Some))
                {
                    Err(Errno::PERM) => self.program_names.entry(id).or_default().as_deref(),
                    Ok(name) => self.program_names.entry(id).or_insert(name).as_deref(),
                    Err(_) => None,
                };
                // A program whose name cannot be read may be another Shunt process's.
                if !may_be_own || name.is_some_and(|name| name != OWN_PROGRAM) {
                    let rule = format!("{hook} program id {id} on {}", link.name);
                    checks.push(Check::always(direction, rule));
                }
            }
        }
        let master = link.master.and_then(|master| self.links.get(&master));
        let is_bridge_port = master.is_some_and(|master| master.is_bridge);
        let name = padded(link.name.as_bytes());
        Some(Device { index, name, hardware: *hardware, is_bridge_port, checks })
    }
}

fn link_request(flags: u16, index: u32) -> Request {
    let mut request = Request::new(RTM_GETLINK, flags, [0, index, 0, 0]);
    request.put(IFLA_EXT_MASK, RTEXT_FILTER_SKIP_STATS);
    request
}

/// An interface, and whether `rp_filter` is set on it.
fn reverse_path_setting(body: &[u8]) -> Option<(u32, bool)> {
    let (_, settings) = message::split::<u32>(body)?;
    Some((settings.get(NETCONFA_IFINDEX)?, settings.get::<u32>(NETCONFA_RP_FILTER)? != 0))
}
