//! Follows every path that a packet can take through a base chain.

use std::collections::BTreeMap;
use std::{mem, ptr, slice};

use super::evaluate::Evaluator;
use super::packet::{Connection, State};
use super::stops::{Place, Stops};
use crate::ObjectionKind::{self, Drops, Varies};
use crate::bits::{Bits, Truth};
use crate::policy::BaseChain;
use crate::rules::{Chain, Role, Rule, Step, Verdict};

/// Twice the depth of jumps that nftables allows. It bounds the use of the caller's stack.
const DEPTH_LIMIT: usize = 32;
/// With more paths than this side by side, their marks are forgotten so that they merge.
const PATH_LIMIT: usize = 32;
/// The most rules that one judgement runs.
pub(super) const RULE_BUDGET: usize = 200_000;

#[derive(Clone, Copy)]
pub(super) struct Path<'a> {
    pub(super) state: State,
    /// The last rule, such as a `limit`, that sent only some of a flow's packets this way.
    pub(super) doubt: Option<Place<'a>>,
}

/// Keeps the first path of each state.
pub(super) fn merge(paths: &mut Vec<Path<'_>>) {
    if paths.len() < 2 {
        return;
    }
    paths.sort_by_key(|path| path.state);
    paths.dedup_by_key(|path| path.state);
    if paths.len() > PATH_LIMIT {
        for Path { state, .. } in paths.iter_mut() {
            (state.mark, state.connection_mark) = (Bits::number(None), Bits::number(None));
        }
        paths.dedup_by_key(|path| path.state);
    }
}

/// How the paths through a chain end.
#[derive(Clone, Default)]
struct Outcome<'a> {
    accepted: Vec<Path<'a>>,
    returned: Vec<Path<'a>>,
    has_stop: bool,
}

pub(super) struct Walk<'a, 'b> {
    evaluator: &'b mut Evaluator<'a>,
    stops: &'b mut Stops<'a>,
    budget: &'b mut usize,
    base: &'a BaseChain,
    /// A chain is run once for each state, however many paths lead to it.
    outcomes: BTreeMap<(*const Chain, State), Outcome<'a>>,
    depth: usize,
}

impl<'a, 'b> Walk<'a, 'b> {
    pub(super) fn new(
        evaluator: &'b mut Evaluator<'a>,
        stops: &'b mut Stops<'a>,
        budget: &'b mut usize,
        base: &'a BaseChain,
    ) -> Self {
        evaluator.table = Some(&base.table);
        Self { evaluator, stops, budget, base, outcomes: BTreeMap::new(), depth: 0 }
    }

    /// The paths on which the base chain accepts the packet.
    pub(super) fn run(&mut self, path: Path<'a>) -> Vec<Path<'a>> {
        let BaseChain { table, chain, base } = self.base;
        let Outcome { mut accepted, returned, .. } = self.chain(chain, path);
        for path in returned {
            match base.drops {
                true => self.stops.add(
                    Drops,
                    Place { table, chain, rule: None, word: "drop" },
                    path.doubt,
                ),
                false => accepted.push(path),
            }
        }
        merge(&mut accepted);
        if let [only] = &mut accepted[..] {
            only.doubt = path.doubt;
        }
        accepted
    }

    fn chain(&mut self, chain: &'a Chain, path: Path<'a>) -> Outcome<'a> {
        let (mut outcome, mut paths, mut next) = (Outcome::default(), vec![path], Vec::new());
        for rule in &chain.rules {
            let place = Place { table: &self.base.table, chain, rule: Some(rule.number), word: "" };
            let Some(left) = self.budget.checked_sub(paths.len()) else {
                self.stop(Varies, place.saying("too many rules"), &mut outcome);
                break;
            };
            *self.budget = left;
            for path in paths.drain(..) {
                self.rule(rule, place, path, &mut next, &mut outcome);
            }
            merge(&mut next);
            mem::swap(&mut paths, &mut next);
            if paths.is_empty() {
                break;
            }
        }
        outcome.returned.append(&mut paths);
        merge(&mut outcome.returned);
        merge(&mut outcome.accepted);
        outcome
    }

    /// Adds the paths that go on to the next rule to `next`, and the others to `outcome`.
    fn rule(
        &mut self,
        rule: &'a Rule,
        place: Place<'a>,
        mut path: Path<'a>,
        next: &mut Vec<Path<'a>>,
        outcome: &mut Outcome<'a>,
    ) {
        let (first_fork, mut doubt, mut verdicts) = (next.len(), None, None);
        let mut dispatched = Vec::new();
        for step in &rule.steps {
            let truth = match step {
                Step::Match(test) => self.evaluator.test(test, &path.state),
                Step::Verdict(verdict) => {
                    verdicts = Some(slice::from_ref(verdict));
                    break;
                }
                Step::Dispatch(lookup) => match self.evaluator.find(lookup, &path.state) {
                    None => Truth::No,
                    Some(found) => {
                        if found.elements.is_none() {
                            self.stop(Varies, place.saying("vmap"), outcome);
                        }
                        dispatched
                            .extend(found.elements.into_iter().flatten().filter_map(|e| e.verdict));
                        found.truth
                    }
                },
                statement => {
                    let before = path.state;
                    let goes_on = self.statement(statement, place, &mut path.state, outcome);
                    if path.state != before {
                        path.doubt = doubt.or(path.doubt);
                    }
                    Truth::new(Some(goes_on), None)
                }
            };
            match truth {
                Truth::Yes => {}
                Truth::No => break,
                Truth::Maybe(cause) => {
                    next.push(path);
                    doubt = doubt.or(cause.map(|word| place.saying(word)));
                }
            }
            if !dispatched.is_empty() {
                verdicts = Some(&dispatched);
                break;
            }
        }
        let Some(verdicts) = verdicts else { return next.push(path) };

        let (forks, taken) = (first_fork..next.len(), Path { doubt: doubt.or(path.doubt), ..path });
        for verdict in verdicts {
            if !self.follow(verdict, place, taken, next, outcome) {
                next.push(path);
            } else if doubt.is_some() {
                next[forks.clone()].iter_mut().for_each(|fork| fork.doubt = doubt);
            }
        }
    }

    /// Returns whether the rule goes on.
    fn statement(
        &mut self,
        step: &'a Step,
        place: Place<'a>,
        state: &mut State,
        outcome: &mut Outcome<'a>,
    ) -> bool {
        match step {
            Step::SetMark(value) => {
                let Some(mark) = self.evaluator.value(value, state) else { return false };
                let before = mem::replace(&mut state.mark, mark.bits.prefix(4));
                if self.base.base.role == Role::Route
                    && (before != state.mark || before.known().is_none())
                {
                    self.stop(Varies, place.saying("mark"), outcome);
                }
            }
            Step::SetConnectionMark(value) if state.connection.has_entry() => {
                let Some(mark) = self.evaluator.value(value, state) else { return false };
                state.connection_mark = mark.bits.prefix(4);
                // The next packet would start from another mark than the one that was judged.
                let judged = self.evaluator.tracked.mark;
                if judged.known().is_some() && judged != state.connection_mark {
                    self.stop(Varies, place.saying("connection mark"), outcome);
                }
            }
            Step::Untrack if state.connection == Connection::Pending => {
                state.connection = Connection::Untracked;
            }
            Step::WriteSet(set) if self.base.table.sets.contains_key(set) => {
                self.stop(Varies, place.saying("dynamic set"), outcome);
            }
            Step::Object(kind, word) => self.stop(*kind, place.saying(word), outcome),
            _ => {}
        }
        true
    }

    /// Returns false if the packet merely goes on to the next rule, as it was.
    fn follow(
        &mut self,
        verdict: &Verdict,
        place: Place<'a>,
        path: Path<'a>,
        next: &mut Vec<Path<'a>>,
        outcome: &mut Outcome<'a>,
    ) -> bool {
        match verdict {
            Verdict::Continue => return false,
            Verdict::Accept => outcome.accepted.push(path),
            Verdict::Return => outcome.returned.push(path),
            Verdict::Queue => self.stop(Varies, place.saying("queue"), outcome),
            Verdict::Drop(word) => {
                self.stops.add(Drops, place.saying(word), path.doubt);
                outcome.has_stop = true;
            }
            Verdict::Jump(name) | Verdict::Goto(name) => {
                let Some(mut called) = self.call(name, path) else {
                    self.stop(Varies, place.saying("jump"), outcome);
                    return true;
                };
                let is_jump = matches!(verdict, Verdict::Jump(_));
                let is_unchanged =
                    matches!(&called.returned[..], [only] if only.state == path.state);
                if is_jump && is_unchanged && called.accepted.is_empty() && !called.has_stop {
                    return false;
                }
                outcome.has_stop |= called.has_stop;
                outcome.accepted.append(&mut called.accepted);
                if is_jump { next } else { &mut outcome.returned }.append(&mut called.returned);
            }
        }
        true
    }

    /// `None` if the chain is missing or lies too deep.
    fn call(&mut self, name: &[u8], path: Path<'a>) -> Option<Outcome<'a>> {
        let chain = &**self.base.table.chains.get(name).filter(|_| self.depth < DEPTH_LIMIT)?;
        let key = (ptr::from_ref(chain), path.state);
        if let Some(outcome) = self.outcomes.get(&key) {
            return Some(outcome.clone());
        }
        self.depth += 1;
        let outcome = self.chain(chain, path);
        self.depth -= 1;
        self.outcomes.insert(key, outcome.clone());
        Some(outcome)
    }

    fn stop(&mut self, kind: ObjectionKind, place: Place<'a>, outcome: &mut Outcome<'a>) {
        self.stops.add(kind, place, None);
        outcome.has_stop = true;
    }
}
