//! Keeps the policy up to date.

use std::collections::BTreeMap;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use shunt_netlink::Link;
use shunt_netlink::socket::{self, Socket};
use shunt_sys::{Errno, HiddenFd, Result};

use crate::cgroup::Cgroup;
use crate::hooks::Hooks;
use crate::interfaces::Interfaces;
use crate::ipsec::Ipsec;
use crate::nftables::Nftables;
use crate::rules::{Check, Family};
use crate::subscription::Subscription;
use crate::xtables::Legacy;
use crate::{Objection, Policy};

/// Keeps a [`Policy`] up to date. It may be slow, so use it with no lock held. Its descriptor polls
/// readable when [`follow`](Self::follow) has announcements to read.
pub struct Reader {
    epoll: HiddenFd,
    /// `None` if the kernel has no netfilter sockets.
    netfilter: Option<(Socket, Nftables)>,
    legacy: [Legacy; 2],
    interfaces: Interfaces,
    ipsec: Option<Ipsec>,
    cgroup: Cgroup,
    hooks: Hooks,
    programs: Vec<Check>,
    failures: Failures,
    policy: Arc<Policy>,
    is_privileged: bool,
}

/// The parts of the policy that could not be read, by name.
#[derive(Default)]
struct Failures(BTreeMap<&'static str, Errno>);

impl Failures {
    /// Notes how a reading went, and returns whether it has changed the policy.
    fn note(&mut self, part: &'static str, has_changed: Result<bool>) -> bool {
        match has_changed {
            Ok(has_changed) => self.0.remove(part).is_some() || has_changed,
            Err(error) => self.0.insert(part, error) != Some(error),
        }
    }

    /// A part that failed waits for the next thorough `follow`.
    fn is_due(&self, part: &str, thorough: bool) -> bool {
        thorough || !self.0.contains_key(part)
    }

    fn objection(&self) -> Option<Objection> {
        let (part, error) = self.0.first_key_value()?;
        Some(Objection::varies(match *error {
            Errno::PERM => format!("{part} cannot be read without CAP_NET_ADMIN"),
            error => format!("{part} cannot be read: {error}"),
        }))
    }
}

impl Reader {
    /// Subscribes, then reads. tc and BPF attachments are read only for the links that `is_used`
    /// accepts, and for those beneath them. Rules that cannot be read are an objection, not an error.
    pub fn open(is_used: Box<dyn Fn(&Link) -> bool + Send>) -> Result<Self> {
        Self::open_as(true, is_used)
    }

    /// As [`open`](Self::open), but it reads only what any user may: tc, and whether a link has an XDP
    /// program. The rest is no objection.
    pub fn open_unprivileged(is_used: Box<dyn Fn(&Link) -> bool + Send>) -> Result<Self> {
        Self::open_as(false, is_used)
    }

    fn open_as(is_privileged: bool, is_used: Box<dyn Fn(&Link) -> bool + Send>) -> Result<Self> {
        let epoll = HiddenFd::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let subscribe = |protocol| -> Result<Option<Subscription>> {
            let Some(subscription) = Subscription::open(protocol)? else { return Ok(None) };
            epoll::add(&epoll, &subscription, EventData::new_u64(0), EventFlags::IN)?;
            Ok(Some(subscription))
        };
        let if_privileged = |protocol| if is_privileged { subscribe(protocol) } else { Ok(None) };
        let netfilter = match if_privileged(socket::NETFILTER)? {
            Some(subscription) => {
                Some((Socket::open(socket::NETFILTER)?, Nftables::new(subscription)))
            }
            None => None,
        };
        let routing = subscribe(socket::ROUTE)?.ok_or(Errno::PROTONOSUPPORT)?;
        let mut reader = Self {
            netfilter,
            legacy: [Family::Ipv4, Family::Ipv6].map(Legacy::new),
            interfaces: Interfaces::open(routing, is_used, is_privileged)?,
            ipsec: if_privileged(socket::XFRM)?.map(Ipsec::new),
            cgroup: Cgroup::open(),
            hooks: Hooks::default(),
            programs: Vec::new(),
            failures: Failures::default(),
            policy: Arc::default(),
            is_privileged,
            epoll,
        };
        reader.follow(true);
        Ok(reader)
    }

    /// The latest reading.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.clone()
    }

    /// Reads announcements, and if `thorough` also looks for what Linux does not announce. Call it
    /// so twice a second.
    ///
    /// Returns whether verdicts may have changed, also if only a set or a route has. Then every
    /// judge must [`forget`](crate::Judge::forget), and flows must be judged again: the sets that
    /// change silently are watched only for the keys that judges have asked about since.
    pub fn follow(&mut self, thorough: bool) -> bool {
        let mut has_changed = self.follow_interfaces(thorough);
        has_changed |= self.follow_nftables(thorough);
        has_changed |= self.follow_ipsec(thorough);
        has_changed |= thorough && self.is_privileged && self.poll();
        if has_changed {
            self.publish();
        }
        has_changed
    }

    fn follow_interfaces(&mut self, thorough: bool) -> bool {
        const PART: &str = "traffic control";
        self.interfaces.drain();
        if !self.failures.is_due(PART, thorough) {
            return false;
        }
        let has_changed = self.failures.note(PART, self.interfaces.update(thorough));
        let names = |interfaces: &[crate::interfaces::Interface]| -> Vec<_> {
            interfaces.iter().flat_map(|used| used.devices().map(|device| device.name)).collect()
        };
        if let Some((_, nftables)) = &mut self.netfilter
            && has_changed
            && names(self.interfaces.used()) != names(&self.policy.interfaces)
        {
            nftables.note_renamed_interface();
        }
        has_changed
    }

    fn follow_nftables(&mut self, thorough: bool) -> bool {
        const PART: &str = "nftables";
        let Some((socket, nftables)) = &mut self.netfilter else { return false };
        if !self.failures.is_due(PART, thorough) {
            nftables.skip();
            return false;
        }
        self.failures.note(PART, nftables.follow(socket, thorough))
    }

    fn follow_ipsec(&mut self, thorough: bool) -> bool {
        const PART: &str = "the IPsec policies";
        let Some(ipsec) = &mut self.ipsec else { return false };
        ipsec.drain();
        self.failures.is_due(PART, thorough) && self.failures.note(PART, ipsec.update())
    }

    /// Looks at the parts that are never announced.
    fn poll(&mut self) -> bool {
        let mut has_changed = false;
        for (part, legacy) in
            ["iptables-legacy", "ip6tables-legacy"].into_iter().zip(&mut self.legacy)
        {
            has_changed |= self.failures.note(part, legacy.poll());
        }
        let mut programs = self.cgroup.checks();
        if let Some((socket, _)) = &mut self.netfilter {
            programs.extend(self.hooks.checks(socket));
            has_changed |= self.policy.polled.poll(socket);
        }
        mem::replace(&mut self.programs, programs) != self.programs || has_changed
    }

    fn publish(&mut self) {
        let nftables = self.netfilter.iter().flat_map(|(_, nftables)| nftables.tables());
        let policy = Policy {
            interfaces: self.interfaces.used().to_vec(),
            ipsec: self.ipsec.iter().flat_map(Ipsec::checks).cloned().collect(),
            programs: self.programs.clone(),
            unreadable: self.failures.objection(),
            polled: self.policy.polled.clone(),
            ..Policy::of_tables(nftables.chain(self.legacy.iter().flat_map(Legacy::tables)))
        };
        if let Err(error) = self.interfaces.follow_routes(policy.depends_on_routes()) {
            tracing::warn!(%error, "cannot follow the routes that the firewall's verdicts rest on");
        }
        self.policy = Arc::new(policy);
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
