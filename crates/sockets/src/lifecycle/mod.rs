//! When a socket is adopted: a state machine with no descriptor and no clock.
//!
//! ```text
//!               named              adopted            hand-back refused
//!  Ineligible ◀───────▶ WarmingUp ─────────▶ Adopted ───────────────────▶ Leaving
//!                        │  ▲  ▲                │                            │
//!                refused ▼  │  └── handed back ─┴────────────────────────────┘
//!                      BackingOff ◀─────────────┘        any state ─▶ Disabled
//! ```
//!
//! | State | Meaning | It ends when |
//! |---|---|---|
//! | Ineligible | Its addresses rule adoption out, or it has none. | It gets other addresses. |
//! | WarmingUp | The kernel carries some messages first. After the last, each call tries to adopt. | An attempt succeeds, or is refused for a while. |
//! | BackingOff | The same, but no call tries before a deadline. | The next attempt. |
//! | Adopted | Shunt carries its traffic. | It is handed back. |
//! | Leaving | The kernel should have it, but has not taken it yet. | A hand-back succeeds. |
//! | Disabled | It stays on the kernel for good. | Never. |
//!
//! The stack reports each [`Event`] with the time, and carries out the [`Action`] that it gets.
//! A state remembers a [`Reason`] only for `shunt stats` to show.

mod churn;
mod migration;
mod short_lives;
mod starvation;
#[cfg(test)]
mod tests;
mod turnover;

use std::time::Duration;

use shunt_settings::{Adopt, Settings};
use shunt_stats::Reason;

pub(crate) use self::churn::Churn;
pub(crate) use self::migration::Migration;
pub use self::migration::RingChoice;
pub(crate) use self::short_lives::ShortLives;
pub(crate) use self::starvation::{Relays, Starvation};
pub(crate) use self::turnover::Turnover;
use crate::{MILLISECOND, SECOND};

const LONGEST_BACK_OFF: u64 = 10 * SECOND;
/// Each try on crowded cores is slow for about a second, so their back-off doubles beyond the longest.
const MOST_CROWDED_DOUBLINGS: u8 = 3;
/// A delay stops doubling here, long before it could overflow.
const MOST_DOUBLINGS: u8 = 20;
const LONGEST_FIRST_DELAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Sends in a row that find the kernel still sending, before the sender is held.
const BUSY_SENDS: u8 = 4;
/// The search for a socket's heirs has its own back-off, so adoption is retried at a fixed rate.
const HEIRS_RETRY: u64 = 20 * MILLISECOND;
/// A peer on this host is asked again after this long, doubled each time up to about half a second.
const FIRST_PEER_RETRY: u64 = 16;
const MOST_PEER_DOUBLINGS: u8 = 15;
/// Messages that the kernel carries after a change of path, to let its firewall and path MTU act.
const PROBATION: u32 = 32;
/// An adoption and its hand-back cost about as much as Shunt saves on this many messages.
const BREAK_EVEN: u32 = 64;
/// The same for a meeting with a peer on this host, and the memory that it sets up.
const LOCAL_BREAK_EVEN: u32 = 256;
/// A stream of short connections shows itself as such within this time.
const TRIAL: u64 = 20 * MILLISECOND;
/// A connection that is this old is not short, however little it has carried.
const MATURITY: u64 = SECOND;
/// Messages that the kernel carries for a socket with too many peers, before Shunt looks again.
/// Each look is slow for some thousands, so this keeps the cost to a few percent.
const MANY_PEERS_PAUSE: u32 = 1 << 19;

/// Why adoption is being considered now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The socket has just been bound, connected or accepted.
    Named,
    /// The program is about to receive.
    Receiving,
    /// The program is about to send.
    Sending,
    /// It is about to send, and has been held for the kernel to catch up.
    AfterHold,
    /// It is about to arm a one-shot epoll entry, whose state is then known.
    Rearming,
}

/// What stands in the way of adopting a socket, or one of its flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// Its handshake is not over.
    #[default]
    NotConnected,
    /// The kernel has its data to send, or a thread is in a call on it.
    Busy,
    /// Its ring is being opened, which takes milliseconds.
    Opening,
    /// There is no evidence yet of how the program waits for it.
    UnseenWaiter,
    /// Another process uses it.
    Shared,
    /// A spawned program may hold it, or an epoll set that it is in.
    Heirs(Reason),
    /// Its peer on this host has the next step of their meeting.
    Peer(Reason),
    /// Anything that is unlikely to pass soon.
    Lasting(Reason),
}

impl From<Reason> for Obstacle {
    fn from(reason: Reason) -> Self {
        Self::Lasting(reason)
    }
}

impl Obstacle {
    /// What `shunt stats` calls it.
    pub(crate) fn reason(self) -> Reason {
        match self {
            Self::NotConnected => Reason::NotConnected,
            Self::Busy => Reason::Busy,
            Self::Opening => Reason::Opening,
            Self::UnseenWaiter => Reason::UnseenWaiter,
            Self::Shared => Reason::Shared,
            Self::Heirs(reason) | Self::Peer(reason) | Self::Lasting(reason) => reason,
        }
    }
}

/// Whether `reason` is still the cause when an attempt finds the socket busy. Such an attempt ends
/// before it has looked at the flow's path, the policy or the socket's options.
fn outlasts_busy(reason: Reason) -> bool {
    use Reason::*;
    matches!(reason, Blocked | HostPolicy | Nat | Ipsec | Tunnel | Interface | Loopback)
        || matches!(reason, NoDevice | Namespace | SocketOption | Signed | UpperLayer | Filter)
}

/// Something that has happened to a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// It has new addresses, of which the rules say this, or which can never be accelerated.
    Named(Result<Adopt, Reason>),
    /// It has just been named, and connections like it have lately ended young.
    LikelyShort,
    /// The kernel has carried this many of its messages.
    Carried(u32),
    /// An attempt to adopt it has failed.
    Refused(Obstacle, Occasion),
    /// No attempt can succeed before this time.
    Deferred(u64),
    Adopted,
    /// The kernel has refused to take it back.
    HandBackRefused(Reason),
    HandedBack(Reason),
    /// The program has done something that only the kernel can go on serving.
    Disabled(Reason),
    /// This process is a newly forked child, where no socket is adopted.
    Forked,
}

/// What the stack has to do about an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Hold the sender until the kernel's queue is empty, and try again.
    HoldWrites,
    HandBack(Reason),
}

/// The settings that time a lifecycle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// `SHUNT_ADOPT_AFTER`, in messages.
    warm_up: u32,
    /// `SHUNT_READOPT_DELAY`.
    first_delay: u64,
}

impl From<&Settings> for Timing {
    fn from(settings: &Settings) -> Self {
        let first_delay = settings.readopt_delay.min(LONGEST_FIRST_DELAY).as_micros() as u64;
        Self { warm_up: settings.adopt_after, first_delay }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Ineligible(Reason),
    WarmingUp { messages: u32, shown: Reason },
    BackingOff { until: u64, messages: u32, shown: Reason },
    Adopted { since: u64 },
    Leaving { since: u64, cause: Reason, next: Afterwards },
    Disabled(Reason),
}

/// Where a socket goes once the kernel has it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Afterwards {
    Retry,
    Ineligible,
    Disabled,
}

/// One socket's place in the state machine.
#[derive(Debug)]
pub(crate) struct Lifecycle {
    state: State,
    timing: Timing,
    /// It has no warm-up, and may open a ring within the call that adopts it.
    is_immediate: bool,
    /// When it got addresses that allow adoption.
    named_at: Option<u64>,
    /// The warm-up ends at this time, even if it has carried too few messages.
    warm_at: Option<u64>,
    /// How often the next delay doubles.
    back_offs: u8,
    busy_sends: u8,
    /// Its hand-backs for crowded cores, since it last stayed adopted for long.
    crowdings: u8,
    /// How often in a row the same step has found a peer on this host not ready.
    peer_retries: u8,
    break_even: u32,
}

impl Lifecycle {
    /// For a socket that has no addresses yet.
    pub(crate) fn new(timing: Timing) -> Self {
        let state = State::Ineligible(Reason::NotConnected);
        Self {
            state,
            timing,
            is_immediate: false,
            named_at: None,
            warm_at: None,
            back_offs: 0,
            busy_sends: 0,
            crowdings: 0,
            peer_retries: 0,
            break_even: BREAK_EVEN,
        }
    }

    /// Its peer is on this host.
    pub(crate) fn note_local_peer(&mut self) {
        self.break_even = LOCAL_BREAK_EVEN;
    }

    /// The one function that changes the state.
    #[inline]
    pub(crate) fn handle(&mut self, event: Event, now: u64) -> Option<Action> {
        use State::*;
        let adopted_since = match self.state {
            Adopted { since } | Leaving { since, .. } => Some(since),
            _ => None,
        };
        match (event, &mut self.state, adopted_since) {
            (Event::Carried(n), WarmingUp { messages, .. } | BackingOff { messages, .. }, _) => {
                *messages = messages.saturating_sub(n);
            }
            (Event::Forked, Leaving { cause, next: Afterwards::Disabled, .. }, _) => {
                self.state = Disabled(*cause);
            }
            (Event::HandedBack(cause), _, Some(since)) => self.come_back(cause, since, now),
            (Event::HandBackRefused(latest), Leaving { cause, .. }, _) => *cause = latest,
            (_, Disabled(_) | Leaving { next: Afterwards::Disabled, .. }, _) => {}
            (Event::Named(verdict), ..) => return self.rename(verdict, adopted_since, now),
            (Event::LikelyShort, WarmingUp { .. }, _) => {
                self.wait(None, self.warm_up().saturating_add(self.break_even), Reason::ShortLived);
                self.warm_at = self.is_immediate.then_some(now + MATURITY);
            }
            (Event::Disabled(cause), _, Some(since)) => {
                self.state = Leaving { since, cause, next: Afterwards::Disabled };
            }
            (Event::Disabled(reason), _, None) => self.state = Disabled(reason),
            (Event::HandBackRefused(cause), _, Some(since)) => {
                self.state = Leaving { since, cause, next: Afterwards::Retry };
            }
            (Event::Forked, Leaving { cause, next: Afterwards::Ineligible, .. }, _) => {
                self.state = Ineligible(*cause);
            }
            (Event::Forked, WarmingUp { shown, .. } | BackingOff { shown, .. }, _) => {
                *shown = Reason::Shared;
            }
            (Event::Forked, _, Some(_)) => {
                self.state = WarmingUp { messages: 0, shown: Reason::Shared };
            }
            (Event::Refused(obstacle, occasion), WarmingUp { .. } | BackingOff { .. }, _) => {
                return self.refuse(obstacle, occasion, now);
            }
            (
                Event::Deferred(until),
                &mut (WarmingUp { messages, shown } | BackingOff { messages, shown, .. }),
                _,
            ) => self.state = BackingOff { until, messages, shown },
            (Event::Adopted, WarmingUp { .. } | BackingOff { .. }, _) => {
                (self.state, self.busy_sends) = (Adopted { since: now }, 0);
            }
            _ => {}
        }
        None
    }

    fn rename(
        &mut self,
        verdict: Result<Adopt, Reason>,
        since: Option<u64>,
        now: u64,
    ) -> Option<Action> {
        self.is_immediate = verdict == Ok(Adopt::Always);
        let problem = verdict.map_or_else(Some, |it| (it == Adopt::Never).then_some(Reason::Rule));
        self.named_at = problem.is_none().then_some(now);
        match (problem, since) {
            (None, Some(_)) => {}
            (None, None) => self.wait(None, self.warm_up(), Reason::WarmingUp),
            (Some(reason), None) => self.state = State::Ineligible(reason),
            (Some(cause), Some(since)) => {
                self.state = State::Leaving { since, cause, next: Afterwards::Ineligible };
                return Some(Action::HandBack(cause));
            }
        }
        None
    }

    fn refuse(&mut self, obstacle: Obstacle, occasion: Occasion, now: u64) -> Option<Action> {
        let delay = match (obstacle, occasion) {
            (Obstacle::Busy, Occasion::AfterHold) | (Obstacle::Shared, _) => {
                Some(self.next_delay(0))
            }
            (Obstacle::Busy | Obstacle::UnseenWaiter, _) => None,
            (Obstacle::NotConnected, Occasion::Named) => None,
            (Obstacle::Opening, _) => Some(MILLISECOND),
            (Obstacle::Peer(step), _) => {
                let retries = if self.reason() == Some(step) { self.peer_retries + 1 } else { 0 };
                self.peer_retries = retries.min(MOST_PEER_DOUBLINGS);
                Some(FIRST_PEER_RETRY << self.peer_retries)
            }
            (Obstacle::Heirs(_), _) => Some(HEIRS_RETRY),
            (Obstacle::Lasting(Reason::Crowded), _) => Some(self.next_delay(SECOND)),
            (Obstacle::NotConnected | Obstacle::Lasting(_), _) => {
                Some(self.next_delay(MILLISECOND))
            }
        };
        let cause = self.reason().filter(|&it| obstacle == Obstacle::Busy && outlasts_busy(it));
        // Only more messages can show whether the program goes on writing past Shunt.
        let messages =
            if obstacle == Obstacle::Peer(Reason::RawCalls) { self.warm_up() } else { 0 };
        self.wait(delay.map(|delay| now + delay), messages, cause.unwrap_or(obstacle.reason()));
        if (obstacle, occasion) != (Obstacle::Busy, Occasion::Sending) {
            return None;
        }
        self.busy_sends = (self.busy_sends + 1) % BUSY_SENDS;
        (self.busy_sends == 0).then_some(Action::HoldWrites)
    }

    /// Decides how soon a socket that has been handed back may be adopted again.
    fn come_back(&mut self, cause: Reason, since: u64, now: u64) {
        if now.saturating_sub(since) > LONGEST_BACK_OFF {
            (self.back_offs, self.crowdings) = (0, 0);
        }
        let next =
            if let State::Leaving { next, .. } = self.state { next } else { Afterwards::Retry };
        let (delay, messages) = match (next, cause) {
            (Afterwards::Disabled, _)
            | (_, Reason::Closing | Reason::Destroyed | Reason::HandBackFailed) => {
                return self.state = State::Disabled(cause);
            }
            (Afterwards::Ineligible, _) => return self.state = State::Ineligible(cause),
            (_, Reason::Migrating | Reason::Stopped) => (None, 0),
            (_, Reason::ManyPeers) => (None, MANY_PEERS_PAUSE),
            (_, Reason::Quiet) => (None, self.warm_up()),
            (_, Reason::PathChanged | Reason::Stalled) => (Some(self.next_delay(0)), PROBATION),
            (_, Reason::Crowded) => {
                let least = LONGEST_BACK_OFF << self.crowdings;
                self.crowdings = (self.crowdings + 1).min(MOST_CROWDED_DOUBLINGS);
                (Some(self.next_delay(least)), self.warm_up())
            }
            _ => (Some(self.next_delay(0)), self.warm_up()),
        };
        self.wait(delay.map(|delay| now + delay), messages, cause);
    }

    fn wait(&mut self, until: Option<u64>, messages: u32, shown: Reason) {
        self.warm_at = None;
        self.state = match until {
            Some(until) => State::BackingOff { until, messages, shown },
            None => State::WarmingUp { messages, shown },
        };
    }

    /// The first delay, or `least` if that is longer, doubled for each back-off so far.
    fn next_delay(&mut self, least: u64) -> u64 {
        let first = self.timing.first_delay.max(least);
        let delay = first.saturating_mul(1 << self.back_offs).min(LONGEST_BACK_OFF.max(first));
        self.back_offs = (self.back_offs + 1).min(MOST_DOUBLINGS);
        delay
    }

    fn warm_up(&self) -> u32 {
        if self.is_immediate { 0 } else { self.timing.warm_up }
    }

    /// The time from which adoption may be tried, once the warm-up is over.
    #[inline]
    pub(crate) fn due_at(&self) -> Option<u64> {
        match self.state {
            State::WarmingUp { messages: 0, .. } => Some(0),
            State::WarmingUp { .. } => self.warm_at,
            State::BackingOff { until, messages: 0, .. } => Some(until),
            _ => None,
        }
    }

    /// Whether a connection that ends now, after so many `messages`, has lasted long enough to be
    /// adopted but not to gain from it.
    pub(crate) fn ends_young(&self, messages: u64, now: u64) -> bool {
        self.named_at.is_some_and(|at| now.saturating_sub(at) < MATURITY)
            && messages
                .checked_sub(self.warm_up().into())
                .is_some_and(|it| it < self.break_even.into())
    }

    /// Why the socket is on the kernel, unless it is adopted.
    pub(crate) fn reason(&self) -> Option<Reason> {
        match self.state {
            State::Ineligible(reason) | State::Disabled(reason) => Some(reason),
            State::WarmingUp { shown, .. } | State::BackingOff { shown, .. } => Some(shown),
            State::Adopted { .. } | State::Leaving { .. } => None,
        }
    }

    /// The cause of a hand-back that is still to be done.
    pub(crate) fn leaving(&self) -> Option<Reason> {
        if let State::Leaving { cause, .. } = self.state { Some(cause) } else { None }
    }

    /// Whether it is on the kernel, and could be adopted with the addresses that it has.
    pub(crate) fn is_candidate(&self) -> bool {
        matches!(self.state, State::WarmingUp { .. } | State::BackingOff { .. })
    }

    pub(crate) fn is_adopted(&self) -> bool {
        self.reason().is_none()
    }

    pub(crate) fn is_disabled(&self) -> bool {
        matches!(self.state, State::Disabled(_) | State::Leaving { next: Afterwards::Disabled, .. })
    }

    /// Catches up with the messages that a connection which is likely to be short has `carried` in all,
    /// some of them unreported. Returns whether its warm-up outlasts `more` of them.
    pub(crate) fn outlasts(&mut self, carried: u64, more: u64) -> bool {
        let left =
            u64::from(self.warm_up().saturating_add(self.break_even)).saturating_sub(carried);
        let State::WarmingUp { messages, shown: Reason::ShortLived } = &mut self.state else {
            return false;
        };
        *messages = (*messages).min(left as u32);
        !self.is_immediate && u64::from(*messages) > more
    }

    /// Whether a connection that has `carried` so many messages could still turn out to be short.
    pub(crate) fn is_untried(&self, carried: u64, now: u64) -> bool {
        !self.is_immediate
            && carried < self.warm_up().saturating_add(self.break_even).into()
            && self.named_at.is_some_and(|at| now.saturating_sub(at) < TRIAL)
    }

    /// Whether a peer on this host is by now asked only at the longest interval.
    pub(crate) fn has_waited_long_for_peer(&self) -> bool {
        self.peer_retries == MOST_PEER_DOUBLINGS
    }

    pub(crate) fn is_immediate(&self) -> bool {
        self.is_immediate
    }
}
