//! The destinations that a socket has sent to, and which of them it can reach without the kernel.

use shunt_ring::Headers;
use shunt_stats::Reason;
use shunt_sys::Clock;

use super::detours::Cause;
use super::fragmentation::Fragmenting;
use super::message::Overrides;
use crate::lifecycle::{Obstacle, Turnover};
use crate::network::{Path, Permit};
use crate::request::{Addressee, ControlPattern, Name, Spelling};
use crate::review::{Claims, Subject};
use crate::rings::Rings;
use crate::socket::Socket;
use crate::{HashMap, MILLISECOND, SECOND, SendRequest};

/// When there are more, all are forgotten and those in use are learnt again.
const MOST_DESTINATIONS: usize = 4096;
/// The most that are looked up again at once; the others are when they are next used.
const MOST_REFRESHED: usize = 2;
/// A sender that has more sets of control messages than this in use parses some of them again.
const MOST_PATTERNS: usize = 16;
const LONGEST_RETRY_DELAY: u64 = 2 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(super) name: Name,
    pub(super) overrides: Overrides,
    /// The message has more segments than an older kernel allows.
    pub(super) is_long: bool,
}

/// The prebuilt headers and the ring for one destination.
pub(super) struct Fast {
    pub(super) headers: Headers,
    pub(super) slot: usize,
    pub(super) longest_payload: usize,
    /// Set once it has had a longer payload.
    pub(super) fragmenting: Option<Box<Fragmenting>>,
    pub(super) grounds: Box<(Permit, Path)>,
    /// It has been sent to since the service thread last looked.
    pub(super) used: bool,
}

enum State {
    /// The kernel has not sent to it yet.
    Untried,
    /// The kernel has sent to it. It is looked up at its next use after `at`.
    Approved {
        at: u64,
        delay: u64,
        /// Why the last look-up failed.
        reason: Reason,
    },
    Fast(Fast),
}

/// It is looked up at its next use.
const DUE: State = State::Approved { at: 0, delay: MILLISECOND, reason: Reason::WarmingUp };

struct Destination {
    key: Key,
    state: State,
}

/// A send that the kernel is making to an untried destination.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trial {
    index: u32,
    epoch: u32,
}

/// An index into the list of destinations, which by default names none.
struct Index(usize);

impl Default for Index {
    fn default() -> Self {
        Self(usize::MAX)
    }
}

#[derive(Default)]
pub(super) struct Destinations {
    list: Vec<Destination>,
    /// The last one that a plain datagram went to.
    recent: Index,
    recent_spelling: Spelling,
    /// Every one that a plain datagram has gone to, by the way in which the call named it.
    plain: HashMap<Spelling, usize>,
    /// The latest control messages of those calls, each with its number in the spellings.
    patterns: Vec<(ControlPattern, u16)>,
    indices: HashMap<Key, usize>,
    epoch: u32,
    trial: Option<Trial>,
    turnover: Turnover,
    /// So many have been new that the kernel alone would be quicker.
    pub(super) are_too_many: bool,
}

impl Destinations {
    pub(super) fn clear(&mut self) {
        let (epoch, turnover) = (self.epoch.wrapping_add(1), std::mem::take(&mut self.turnover));
        *self = Self { epoch, turnover, ..Self::default() };
    }

    pub(super) fn any_is_fast(&self) -> bool {
        self.list.iter().any(|destination| matches!(destination.state, State::Fast(_)))
    }

    /// The destination `to` and its spelling, if a plain datagram with this `control` has gone to it
    /// and it is fast.
    #[inline(always)]
    pub(super) fn recent(
        &mut self,
        to: Addressee<'_>,
        control: &[u8],
    ) -> Option<(&mut Fast, &Spelling)> {
        let controls = self.number_of(control)?;
        if !to.is(&self.recent_spelling, controls) {
            self.recall(to, controls)?;
        }
        match self.list.get_mut(self.recent.0)? {
            Destination { state: State::Fast(fast), .. } => Some((fast, &self.recent_spelling)),
            _ => None,
        }
    }

    #[inline(always)]
    fn number_of(&self, control: &[u8]) -> Option<u16> {
        if control.is_empty() {
            return Some(0);
        }
        for (pattern, number) in &self.patterns {
            if pattern.matches(control) {
                return Some(*number);
            }
        }
        None
    }

    /// Makes `to` the recent one, as a server with several clients needs for most datagrams.
    #[cold]
    #[inline(never)]
    fn recall(&mut self, to: Addressee<'_>, controls: u16) -> Option<()> {
        let spelling = to.spelling()?.with_controls(controls);
        (self.recent, self.recent_spelling) = (Index(*self.plain.get(&spelling)?), spelling);
        Some(())
    }

    /// Has later calls that are spelt like `request` find the destination at `index`.
    fn remember(&mut self, index: usize, request: &SendRequest<'_>) -> Option<()> {
        let spelling = request.to.spelling()?;
        // A program can spell one address in any number of ways. Each pattern has added a spelling,
        // so this also keeps their numbers from wrapping.
        if self.plain.len() == 2 * MOST_DESTINATIONS {
            self.forget_recent();
        }
        let controls = self.number_of(request.control).or_else(|| {
            let number = self.patterns.last().map_or(1, |(_, last)| last + 1);
            self.patterns.push((ControlPattern::of(request.control)?, number));
            self.patterns.drain(..self.patterns.len().saturating_sub(MOST_PATTERNS));
            Some(number)
        })?;
        (self.recent, self.recent_spelling) = (Index(index), spelling.with_controls(controls));
        self.plain.insert(self.recent_spelling, index);
        Some(())
    }

    /// An option has changed what a plain datagram is.
    pub(super) fn forget_recent(&mut self) {
        self.recent = Index::default();
        self.plain.clear();
        self.patterns.clear();
    }

    /// The destination at `index`, or why it is not fast. Given the request of a `plain` datagram
    /// for it, it becomes the [recent](Self::recent) one.
    pub(super) fn fast(
        &mut self,
        index: usize,
        plain: Option<&SendRequest<'_>>,
    ) -> Result<&mut Fast, Cause> {
        if let (Some(request), State::Fast(_)) = (plain, &self.list[index].state) {
            self.remember(index, request);
        }
        match &mut self.list[index].state {
            State::Untried => Err(Cause::NEW_DESTINATION),
            &mut State::Approved { reason, .. } => Err(reason.into()),
            State::Fast(fast) => Ok(fast),
        }
    }

    pub(super) fn find(&self, key: &Key) -> Option<usize> {
        self.indices.get(key).copied()
    }

    pub(super) fn key(&self, index: usize) -> Key {
        self.list[index].key
    }

    /// A datagram is about to go to `index`. Returns whether that is due to be looked up. If it is
    /// untried, the kernel's next send decides whether it is approved.
    pub(super) fn prepare(&mut self, index: usize, clock: &mut Clock) -> bool {
        let state = &self.list[index].state;
        let trial = Trial { index: index as u32, epoch: self.epoch };
        self.trial = matches!(state, State::Untried).then_some(trial);
        matches!(*state, State::Approved { at, .. } if at <= clock.now())
    }

    pub(super) fn take_trial(&mut self) -> Option<Trial> {
        self.trial.take()
    }

    pub(super) fn index_of(&mut self, key: Key) -> usize {
        if self.list.len() == MOST_DESTINATIONS && !self.indices.contains_key(&key) {
            self.clear();
        }
        *self.indices.entry(key).or_insert_with(|| {
            self.list.push(Destination { key, state: State::Untried });
            self.list.len() - 1
        })
    }

    /// The kernel has sent the datagram that was on `trial`.
    pub(super) fn approve(&mut self, trial: Trial, socket: &Socket) {
        let is_losing = self.turnover.note_destination(socket.counters.accelerated_messages());
        self.are_too_many = is_losing && !socket.lifecycle().is_immediate();
        let destination = self.list.get_mut(trial.index as usize);
        if let Some(it) = destination.filter(|_| trial.epoch == self.epoch) {
            it.state = DUE;
        }
    }

    /// Records the outcome of looking a destination up. A refusal is retried ever less often.
    pub(super) fn resolve(&mut self, index: usize, found: Result<Fast, Obstacle>, now: u64) {
        let state = &mut self.list[index].state;
        let delay = match (&found, &*state) {
            (Err(Obstacle::Opening), _) | (_, State::Untried | State::Fast(_)) => MILLISECOND,
            (_, State::Approved { delay, .. }) => (2 * delay).min(LONGEST_RETRY_DELAY),
        };
        let refused =
            |it: Obstacle| State::Approved { at: now + delay, delay, reason: it.reason() };
        *state = found.map_or_else(refused, State::Fast);
    }

    /// Forgets the headers of all, and returns some that were fast, to be looked up again now.
    pub(super) fn invalidate(&mut self) -> Vec<usize> {
        let mut refreshed = Vec::new();
        for (index, destination) in self.list.iter_mut().enumerate() {
            match destination.state {
                State::Untried => continue,
                State::Fast(_) if refreshed.len() < MOST_REFRESHED => refreshed.push(index),
                _ => {}
            }
            destination.state = DUE;
        }
        refreshed
    }

    /// Forgets the headers of the chosen ones, which are looked up again at their next use.
    pub(super) fn doubt(&mut self, is_chosen: impl Fn(&Fast) -> bool) {
        let chosen = self
            .list
            .iter_mut()
            .filter(|it| matches!(&it.state, State::Fast(fast) if is_chosen(fast)));
        chosen.for_each(|destination| destination.state = DUE);
    }

    /// Has the kernel send the next datagram to `key`, and so learn or refuse what it must.
    pub(super) fn revoke(&mut self, key: &Key) {
        self.find(key).inspect(|&index| self.list[index].state = State::Untried);
    }

    /// Offers the first `left` of them, from the last, until `claims` is full.
    pub(super) fn offer_claims(
        &mut self,
        left: &mut usize,
        claims: &mut Claims<'_>,
        rings: &mut Rings,
    ) {
        claims.begin_flows(self.list.len());
        *left = self.list.len().min(*left);
        while *left != 0 && !claims.is_full() {
            *left -= 1;
            if let Destination { key, state: State::Fast(fast) } = &mut self.list[*left]
                && let Some(ring) = rings.ring(fast.slot)
            {
                let ((permit, path), used) = (&mut *fast.grounds, &mut fast.used);
                claims.offer(Subject::Destination(*key), (permit, Some(path)), ring, |_| {
                    std::mem::take(used)
                });
            }
        }
    }
}
