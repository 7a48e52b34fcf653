//! Asking the kernel whether claims still hold. No stack's lock is held meanwhile.

use shunt_netlink::{Change, Mac, RouteKind};
use shunt_settings::Settings;
use shunt_stats::Reason;

use super::{Claim, Finding, LinkState, News, Scope, Subject};
use crate::kernel::{Kernel, Observer};
use crate::network::{Neighbour, Path, Tracked, Verdict, is_own_address, is_shortage};
use crate::rings::Hop;
use crate::{HashMap, MILLISECOND};

pub(super) struct Examiner {
    settings: &'static Settings,
    kernel: Box<dyn Kernel>,
    observer: Box<dyn Observer>,
    /// The next hops that connections are waiting for, with the time of the first look at each.
    unresolved: HashMap<Neighbour, u64>,
}

/// A next hop that answers at all does so within this time.
const RESOLUTION_TIME: u64 = 50 * MILLISECOND;

/// What one step has learnt of each next hop, by what it had the kernel do about it.
type Neighbours = HashMap<(Neighbour, bool, bool), Option<Mac>>;

impl Examiner {
    pub(super) fn new(
        settings: &'static Settings,
        kernel: Box<dyn Kernel>,
        observer: Box<dyn Observer>,
    ) -> Self {
        Self { settings, kernel, observer, unresolved: HashMap::default() }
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
            Change::Link { interface, is_bonded, .. } => {
                news.interfaces.push(interface);
                news.is_about_bond |= is_bonded;
            }
            Change::Address(interface) => news.interfaces.push(interface),
            Change::Route(prefix) => scope.add_routes(prefix),
            Change::Neighbour { interface, address, mac } => {
                self.unresolved.remove(&(interface, address));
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

    pub(super) fn examine(
        &mut self,
        claims: Vec<Claim>,
        scope: &Scope,
        now: u64,
    ) -> Vec<(Claim, Finding)> {
        let mut neighbours = Neighbours::default();
        let examine = |claim: Claim| {
            let finding = (claim.is_expendable.then_some(Finding::Lapsed(Reason::WarmingUp)))
                .or_else(|| self.check_policy(&claim, scope))
                .or_else(|| self.check_path(&claim, scope, &mut neighbours, now))
                .or_else(|| claim.subject.is_cut_off().then_some(Finding::Cleared))?;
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
            Subject::Connection { .. } => (is_new && claim.is_active, Reason::PathChanged),
            Subject::Destination(_) => (is_new || scope.has_policy_changed, Reason::WarmingUp),
            Subject::Steered(_) | Subject::Group(_) => (is_new, Reason::WarmingUp),
        };
        // A connection that is cut off is on its way back already, and its path must be checked.
        (tracked == Tracked::No && lapses && !claim.subject.is_cut_off())
            .then_some(Finding::Lapsed(reason))
    }

    fn check_path(
        &mut self,
        claim: &Claim,
        scope: &Scope,
        neighbours: &mut Neighbours,
        now: u64,
    ) -> Option<Finding> {
        let flow = &claim.permit.flow;
        let is_connection = matches!(claim.subject, Subject::Connection { .. });
        let takes_advice = is_connection && !claim.subject.is_cut_off();
        if !claim.is_path_in_doubt {
            return None;
        } else if let Some(advice) = scope.advice_for(flow).filter(|_| takes_advice) {
            return Some(Finding::Advised(advice.clone()));
        } else if !claim.has_address
            && !is_own_address(&mut *self.kernel, flow.local.ip(), flow.interface)
        {
            return Some(Finding::Unreachable);
        }
        let Path { query, hop } = claim.path?;
        match self.kernel.route(&query) {
            Err(error) if !is_shortage(error) => Some(Finding::Unreachable),
            Ok(route) if route != hop.route => Some(Finding::Lapsed(Reason::PathChanged)),
            _ if hop.route.kind != RouteKind::Unicast => None,
            _ => match self.look_up_neighbour(claim, &hop, neighbours) {
                mac if !claim.has_neighbour || mac == Some(hop.mac) => None,
                Some(mac) if is_connection => Some(Finding::Moved(mac)),
                // TCP sends again whatever is lost while the kernel looks for the neighbour.
                None if is_connection && !claim.subject.is_cut_off() => {
                    let since = claim
                        .is_active
                        .then(|| *self.unresolved.entry(hop.neighbour()).or_insert(now))?;
                    (now - since >= RESOLUTION_TIME).then_some(Finding::Unreachable)
                }
                _ => Some(Finding::Unreachable),
            },
        }
    }

    /// Also has the kernel treat the next hop as it would if it carried the flow itself.
    fn look_up_neighbour(
        &mut self,
        claim: &Claim,
        hop: &Hop,
        neighbours: &mut Neighbours,
    ) -> Option<Mac> {
        let neighbour @ (interface, address) = hop.neighbour();
        let is_used = claim.is_active || claim.subject.is_cut_off();
        let is_confirmed = claim.is_active
            && claim.has_neighbour
            && matches!(claim.subject, Subject::Connection { has_progressed: true, .. });
        *neighbours.entry((neighbour, is_used, is_confirmed)).or_insert_with(|| {
            // The kernel checks a neighbour only while something sends to it, and TCP's progress
            // spares it that check (RFC 4861 §7.3.1).
            let confirmed = is_confirmed.then_some(hop.mac);
            let seen = is_used.then(|| self.observer.use_neighbour(interface, address, confirmed));
            let mac = seen.flatten().or_else(|| self.kernel.neighbour(interface, address));
            mac.inspect(|_| _ = self.unresolved.remove(&neighbour))
        })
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
