//! Checking that accelerated flows would still get the same treatment from the kernel.
//!
//! The service thread does this, and asks the kernel only while it holds no stack's lock:
//!
//! ```text
//!  under the lock              with no lock                    under the lock
//!  copy a few claims ───▶ ask routes, neighbours, policy ───▶ act on one finding
//! ```
//!
//! | Pass | When | Over |
//! |---|---|---|
//! | Urgent | Linux has announced a change | The busy flows that the change can touch |
//! | Thorough | After that | All the flows that it can touch |
//! | Routine | Every 0.1 s, or up to 0.7 s with thousands of flows | Busy flows, and all if the host has a policy |
//!
//! The routine pass finds what Linux does not announce. It also keeps alive what the flows' packets
//! would have: their tracking entries and their neighbours.

mod claim;
mod examiner;
mod news;
mod scope;

use std::collections::VecDeque;

use shunt_sys::Lock;

pub(crate) use self::claim::{Claim, Claims, Cursor, Finding, Subject};
use self::examiner::Examiner;
pub(crate) use self::news::{LinkState, News};
pub(crate) use self::scope::Scope;
use crate::kernel::{Kernel, Observer};
use crate::{Host, MILLISECOND, STACK_LIMIT, SleepList, Stack};

const SHORTEST_ROUTINE: u64 = 100 * MILLISECOND;
const LONGEST_ROUTINE: u64 = 700 * MILLISECOND;
/// The pause after a routine pass grows by this much for each socket or flow that it looked at.
const PAUSE_PER_LOOK: u64 = 250;
/// How often the parts of the policy that Linux does not announce are read.
const POLICY_INTERVAL: u64 = 500 * MILLISECOND;
/// The lock is held this many times in one call to act on findings.
const HOLDS: usize = 8;
/// The most flows of one UDP socket that are given back under one hold.
const FLOWS_PER_HOLD: usize = 16;

/// Finds a process's stack by its index.
type Stacks<'a> = &'a dyn Fn(u8) -> Option<&'a Lock<Stack>>;

/// One walk over every stack, and what the next must cover.
#[derive(Default)]
struct Pass {
    current: Option<Scope>,
    stack: u8,
    cursor: Cursor,
    /// The sockets and flows that the current walk has looked at.
    looks: u64,
    next: Option<Scope>,
}

impl Pass {
    fn has_work(&self) -> bool {
        self.current.is_some() || self.next.is_some()
    }
}

const URGENT: usize = 0;
const THOROUGH: usize = 1;
const ROUTINE: usize = 2;

/// Reviews the flows of one process.
pub struct Reviewer {
    host: &'static Host,
    examiner: Examiner,
    passes: [Pass; 3],
    /// The thorough and the routine pass take turns.
    turns: [usize; 2],
    /// Each with its stack's index.
    findings: VecDeque<(u8, Claim, Finding)>,
    routine_at: u64,
    policy_at: u64,
    /// Where its descriptors are in the latest sleep's list.
    watched: std::ops::Range<usize>,
    has_news: bool,
}

impl Reviewer {
    pub(crate) fn new(
        host: &'static Host,
        kernel: Box<dyn Kernel>,
        observer: Box<dyn Observer>,
    ) -> Self {
        Self {
            host,
            examiner: Examiner::new(host.settings(), kernel, observer),
            passes: Default::default(),
            turns: [THOROUGH, ROUTINE],
            findings: VecDeque::new(),
            routine_at: 0,
            policy_at: 0,
            watched: 0..0,
            has_news: false,
        }
    }

    /// Does a bounded share of what is due. Returns whether the interface of a ring has changed.
    pub fn run(&mut self, stacks: Stacks<'_>, now: u64) -> bool {
        let is_routine_due = now >= self.routine_at;
        let has_news =
            std::mem::take(&mut self.has_news) || is_routine_due || now >= self.policy_at;
        if !has_news && !self.has_work() {
            return false;
        }
        let _raised = self.host.raise();
        let has_link_changed = has_news && self.take_news(stacks, now);
        if is_routine_due {
            (self.passes[ROUTINE].next, self.routine_at) = (Some(Scope::routine()), u64::MAX);
        }
        if self.findings.is_empty() {
            self.step(stacks, now);
        }
        (0..HOLDS).for_each(|_| self.settle_next(stacks));
        has_link_changed
    }

    /// Whether [`run`](Self::run) has more to do at once.
    pub fn has_work(&self) -> bool {
        !self.findings.is_empty() || self.passes.iter().any(Pass::has_work)
    }

    /// Has `sleep` end when Linux announces something.
    pub fn watch_during(&mut self, sleep: &mut SleepList) {
        let start = sleep.entries().len();
        self.examiner.observer().watch_during(sleep);
        self.watched = start..sleep.entries().len();
    }

    /// The `sleep` that it watched during is over.
    pub fn note_wake_up(&mut self, sleep: &mut SleepList) {
        let watched = sleep.entries().get(std::mem::take(&mut self.watched)).unwrap_or_default();
        self.has_news |= watched.iter().any(|entry| entry.revents != 0);
    }

    fn take_news(&mut self, stacks: Stacks<'_>, now: u64) -> bool {
        let is_thorough = now >= self.policy_at;
        if is_thorough {
            self.policy_at = now + POLICY_INTERVAL;
        }
        let (news, mut scope) = self.examiner.take_news(is_thorough);
        let mut has_link_changed = false;
        for stack in (0..STACK_LIMIT as u8).filter(|_| !news.is_empty()).filter_map(stacks) {
            let mut interfaces = stack.lock_in_turn().ring_interfaces();
            interfaces.retain(|&interface| news.concerns(interface));
            let states: Vec<_> =
                interfaces.iter().map(|&it| self.examiner.link_state(it)).collect();
            stack.lock_in_turn().follow(&news, &states, &mut scope);
            has_link_changed |= !states.is_empty();
        }
        if !scope.is_empty() {
            self.passes[URGENT].next.get_or_insert_with(Scope::busy_only).merge(&scope);
            self.passes[THOROUGH].next.get_or_insert_default().merge(&scope);
        }
        has_link_changed
    }

    /// Examines the next few claims of the pass whose turn it is.
    fn step(&mut self, stacks: Stacks<'_>, now: u64) {
        self.turns.reverse();
        let order = [URGENT, self.turns[0], self.turns[1]];
        let Some(index) = order.into_iter().find(|&it| self.passes[it].has_work()) else { return };
        let pass = &mut self.passes[index];
        if pass.current.is_none() {
            *pass = Pass { current: pass.next.take(), ..Pass::default() };
            self.examiner.begin_pass();
        }
        let Some(scope) = &pass.current else { return };
        let mut claims = Claims::new(scope, self.examiner.has_policy(), now);
        let stack = pass.stack;
        if stacks(stack)
            .is_none_or(|it| it.lock_in_turn().collect_claims(&mut pass.cursor, &mut claims))
        {
            let next = (stack + 1..STACK_LIMIT as u8).find(|&it| stacks(it).is_some());
            (pass.stack, pass.cursor) = (next.unwrap_or(STACK_LIMIT as u8), Cursor::default());
        }
        pass.looks += claims.looks() as u64;
        let found = self.examiner.examine(claims.into_list(), scope, now);
        self.findings.extend(found.into_iter().map(|(claim, finding)| (stack, claim, finding)));
        if pass.stack == STACK_LIMIT as u8 {
            pass.current = None;
            if index == ROUTINE {
                let pause = (pass.looks * PAUSE_PER_LOOK).clamp(SHORTEST_ROUTINE, LONGEST_ROUTINE);
                self.routine_at = now + pause;
            }
        }
    }

    /// Acts on the findings about one socket.
    fn settle_next(&mut self, stacks: Stacks<'_>) {
        let Some(&(index, Claim { owner, .. }, _)) = self.findings.front() else { return };
        let same = self.findings.iter().take(FLOWS_PER_HOLD);
        let count = same.take_while(|(stack, claim, _)| (*stack, claim.owner) == (index, owner));
        let batch: Vec<_> = self.findings.drain(..count.count()).map(|it| (it.1, it.2)).collect();
        if stacks(index).is_some_and(|stack| stack.lock_in_turn().settle(owner, &batch)) {
            batch
                .iter()
                .for_each(|(claim, finding)| self.examiner.follow_hand_back(claim, finding));
        }
    }
}
