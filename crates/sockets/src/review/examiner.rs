//! Asking the kernel whether claims still hold. No stack's lock is held meanwhile.

use shunt_netlink::{Change, Mac, RouteKind};
use shunt_settings::Settings;
use shunt_stats::Reason;

use super::{Claim, Finding, LinkState, News, Scope, Subject};
use crate::HashMap;
use crate::kernel::{Kernel, Observer};
use crate::network::{Neighbour, Path, Tracked, Verdict, is_own_address, is_shortage};

pub(super) struct Examiner {
    settings: &'static Settings,
    kernel: Box<dyn Kernel>,
    observer: Box<dyn Observer>,
}

/// What one step has learnt of each next hop.
type Neighbours = HashMap<Neighbour, Option<Mac>>;

impl Examiner {
    pub(super) fn new(
        settings: &'static Settings,
        kernel: Box<dyn Kernel>,
        observer: Box<dyn Observer>,
    ) -> Self {
        Self { settings, kernel, observer }
    }

    pub(super) fn observer(&self) -> &dyn Observer {
        &*self.observer
    }

    pub(super) fn has_policy(&self) -> bool {
        !self.kernel.policy().is_empty
    }

    /// Reads the announcements, and if `is_thorough` also looks for what Linux does not announce.
    pub(super) fn take_news(&mut self, is_thorough: bool) -> (News, Scope) {
        let (mut news, mut scope) = (News::default(), Scope::default());
        self.observer.take_changes(&mut |change| match change {
            Change::Link { interface, is_bonded } => {
                news.interfaces.push(interface);
                news.is_about_bond |= is_bonded;
            }
            Change::Address(interface) => news.interfaces.push(interface),
            Change::Route(prefix) => scope.add_routes(prefix),
            Change::Neighbour { interface, address, mac } => {
                news.neighbours.push(((interface, address), mac));
            }
            Change::Membership(_) => {}
            Change::Overflow => {
                news.is_incomplete = true;
                scope.add_routes(None);
            }
        });
        self.observer.take_advice(&mut |advice| scope.add_advice(advice));
        if is_thorough || news.is_incomplete || !news.interfaces.is_empty() {
            self.kernel.forget_links();
        }
        if self.observer.follow_policy(is_thorough) {
            scope.has_policy_changed = true;
            self.kernel.reread_policy();
        }
        (news, scope)
    }

    pub(super) fn link_state(&mut self, interface: u32) -> LinkState {
        let link = self.kernel.link(interface).ok();
        LinkState { interface, link, addresses: self.kernel.addresses(interface) }
    }

    /// Sets can change without an announcement, so each pass asks about them again.
    pub(super) fn begin_pass(&mut self) {
        self.kernel.reread_policy();
    }

    pub(super) fn examine(&mut self, claims: Vec<Claim>, scope: &Scope) -> Vec<(Claim, Finding)> {
        let mut neighbours = Neighbours::default();
        let examine = |claim: Claim| {
            let finding = (claim.is_expendable.then_some(Finding::Lapsed(Reason::WarmingUp)))
                .or_else(|| self.check_policy(&claim, scope))
                .or_else(|| self.check_path(&claim, scope, &mut neighbours))?;
            Some((claim, finding))
        };
        claims.into_iter().filter_map(examine).collect()
    }

    fn check_policy(&mut self, claim: &Claim, scope: &Scope) -> Option<Finding> {
        let (flow, directions) = (&claim.permit.flow, claim.subject.directions());
        let Verdict { tracked, entry, objection } =
            Verdict::on(flow, directions, &mut *self.kernel, self.settings);
        let has_lost_entry = (claim.permit.tracked, tracked) == (Tracked::Yes, Tracked::No);
        if let Some(objection) = objection {
            return Some(Finding::Forbidden(objection, has_lost_entry));
        }
        entry.filter(|_| claim.is_active).inspect(|entry| self.observer.keep_tracked(flow, entry));
        // The kernel would make an entry from the flow's next packet, so it must see one.
        let is_new = claim.permit.tracked != Tracked::No;
        let (lapses, reason) = match claim.subject {
            Subject::Connection => (is_new && claim.is_active, Reason::PathChanged),
            Subject::Destination(_) => (is_new || scope.has_policy_changed, Reason::WarmingUp),
            Subject::Steered(_) | Subject::Group(_) => (is_new, Reason::WarmingUp),
        };
        (tracked == Tracked::No && lapses).then_some(Finding::Lapsed(reason))
    }

    fn check_path(
        &mut self,
        claim: &Claim,
        scope: &Scope,
        neighbours: &mut Neighbours,
    ) -> Option<Finding> {
        const CHANGED: Option<Finding> = Some(Finding::Lapsed(Reason::PathChanged));
        let (flow, is_connection) = (&claim.permit.flow, claim.subject == Subject::Connection);
        if !claim.is_path_in_doubt {
            return None;
        } else if let Some(advice) = scope.advice_for(flow).filter(|_| is_connection) {
            return Some(Finding::Advised(advice.clone()));
        } else if !claim.has_address
            && !is_own_address(&mut *self.kernel, flow.local.ip(), flow.interface)
        {
            return CHANGED;
        }
        let Path { query, hop } = claim.path?;
        if self.kernel.route(&query).map_or_else(|it| !is_shortage(it), |it| it != hop.route) {
            return CHANGED;
        } else if hop.route.kind != RouteKind::Unicast {
            return None;
        }
        let (interface, address) = hop.neighbour();
        let mac = *neighbours.entry(hop.neighbour()).or_insert_with(|| {
            // The kernel checks a neighbour only while something sends to it.
            if claim.is_active {
                self.observer.use_neighbour(interface, address);
            }
            self.kernel.neighbour(interface, address)
        });
        match mac {
            _ if !claim.has_neighbour || mac == Some(hop.mac) => None,
            Some(mac) if is_connection => Some(Finding::Moved(mac)),
            // TCP sends again whatever is lost while the kernel looks for the neighbour.
            None if is_connection => None,
            _ => CHANGED,
        }
    }

    /// A connection has been handed back because of `finding`.
    pub(super) fn follow_hand_back(&mut self, claim: &Claim, finding: &Finding) {
        match finding {
            Finding::Advised(advice) => self.observer.repeat(advice),
            // The hand-back's own segments have made a new entry, which would lift the ban.
            Finding::Forbidden(_, true) => self.observer.untrack(&claim.permit.flow),
            _ => {}
        }
    }
}
