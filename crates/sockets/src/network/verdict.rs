//! What the host's policy says of a flow, given what connection tracking knows of it.

use std::net::SocketAddr;

use shunt_netlink::Entry;
use shunt_policy::{Direction, Flow, Objection, ObjectionKind, Tracking};
use shunt_settings::Settings;
use shunt_stats::Reason;

use crate::kernel::Kernel;

/// The directions in which a connection's packets are judged.
pub(crate) const BOTH_WAYS: &[Direction] = &[Direction::In, Direction::Out];

/// Whether connection tracking has an entry for a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tracked {
    /// Tracking is off, or the flow stands for many.
    Unasked,
    No,
    Yes,
}

pub(crate) struct Verdict {
    pub(crate) tracked: Tracked,
    pub(crate) entry: Option<Entry>,
    pub(crate) objection: Option<Objection>,
}

impl Verdict {
    /// Judges `flow` by the policy that `kernel` has last read.
    pub(crate) fn on(
        flow: &Flow,
        directions: &[Direction],
        kernel: &mut dyn Kernel,
        settings: &Settings,
    ) -> Self {
        let mut verdict = Self { tracked: Tracked::Unasked, entry: None, objection: None };
        if !kernel.policy().is_empty {
            verdict.objection = verdict.reach(flow, directions, kernel, settings).err();
        }
        verdict
    }

    fn reach(
        &mut self,
        flow: &Flow,
        mut directions: &[Direction],
        kernel: &mut dyn Kernel,
        settings: &Settings,
    ) -> Result<(), Objection> {
        let skips =
            settings.skip_policy || settings.udp_skip_firewall && directions == [Direction::In];
        let tracking = match remote_of(flow) {
            // Nobody answers from a group's address, so its datagrams always count as new.
            _ if flow.local.ip().is_multicast() || !kernel.policy().tracks => Tracking::Missing,
            None => {
                // Tracking will never see these requests, so the replies must not depend on it.
                directions = BOTH_WAYS;
                Tracking::Any
            }
            Some(remote) => self.track(flow, remote, kernel)?,
        };
        directions.iter().try_for_each(|&direction| {
            let judged = kernel.judge(flow, direction, tracking);
            let is_skipped = |it: &Objection| {
                skips && matches!(it.kind, ObjectionKind::Drops | ObjectionKind::Varies)
            };
            judged.or_else(|objection| if is_skipped(&objection) { Ok(()) } else { Err(objection) })
        })
    }

    fn track(
        &mut self,
        flow: &Flow,
        remote: SocketAddr,
        kernel: &mut dyn Kernel,
    ) -> Result<Tracking, Objection> {
        let translates = |rule| Objection { kind: ObjectionKind::Translates, rule };
        let found = kernel.tracking(flow.protocol, flow.local, remote);
        self.entry =
            found.map_err(|error| translates(format!("unreadable conntrack ({error})")))?;
        self.tracked = if self.entry.is_some() { Tracked::Yes } else { Tracked::No };
        match self.entry {
            Some(entry) if entry.translated => Err(translates("address translation".into())),
            entry => Ok(entry.map_or(Tracking::Missing, Tracking::Entry)),
        }
    }
}

/// The other end of a flow that has only one.
pub(crate) fn remote_of(flow: &Flow) -> Option<SocketAddr> {
    flow.remote_ip.zip(flow.remote_port).map(SocketAddr::from)
}

/// What `shunt stats` shows for a socket that `objection` keeps on the kernel.
pub(crate) fn reason_for(objection: &Objection) -> Reason {
    match objection.kind {
        ObjectionKind::Drops => Reason::Blocked,
        ObjectionKind::Varies => Reason::HostPolicy,
        ObjectionKind::Translates => Reason::Nat,
        ObjectionKind::Ipsec => Reason::Ipsec,
    }
}
