//! What decides whether a socket on the kernel is ready to be adopted.

use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_timeout};
use shunt_device::Protocol;
use shunt_settings::{Adopt, Role};
use shunt_stats::Reason;

use super::audit::Audit;
use super::migration::Pull;
use super::waiters::Waiters;
use crate::address::local_of;
use crate::rings::Urgency;
use crate::socket::Socket;
use crate::{Host, NEVER, Origin, SECOND};

pub(super) const LONGEST_BACK_OFF: u64 = 10 * SECOND;
/// A delay stops doubling here, long before it could overflow.
pub(super) const MOST_DOUBLINGS: u8 = 20;
const LONGEST_FIRST_DELAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A socket's progress towards adoption.
#[derive(Debug)]
pub(crate) struct Candidacy {
    /// Why it is on the kernel.
    pub(crate) reason: Reason,
    /// It stays there for good.
    pub(super) disabled: bool,
    /// A bar that the connections of a listener inherit.
    pub(crate) inherited_reason: Option<Reason>,
    /// Adopt at once, opening a ring within the call if need be.
    pub(super) immediate: bool,
    /// Messages that the kernel has yet to carry.
    pub(super) countdown: u32,
    /// The time of the next attempt; [`NEVER`] if its addresses rule adoption out.
    pub(super) not_before: u64,
    /// Doubles the next delay.
    pub(super) setbacks: u8,
    pub(super) adopted_at: u64,
    /// Calls under way in the kernel.
    pub(crate) in_kernel: u32,
    pub(super) waiters: Waiters,
    pub(super) audit: Audit,
    /// A moving average of the bytes in the kernel's calls.
    pub(super) usual_len: u16,
    pub(super) busy_sends: u8,
    /// Its route led to an open ring when last looked up.
    pub(crate) routed: bool,
    pub(super) pull: Pull,
}

impl Candidacy {
    pub(crate) fn new(protocol: Protocol, host: &Host) -> Self {
        let mut candidacy = Self {
            reason: Reason::NotConnected,
            disabled: false,
            inherited_reason: None,
            immediate: false,
            countdown: 0,
            not_before: NEVER,
            setbacks: 0,
            adopted_at: 0,
            in_kernel: 0,
            waiters: Waiters::default(),
            audit: Audit::default(),
            usual_len: 0,
            busy_sends: 0,
            routed: false,
            pull: Pull::default(),
        };
        if protocol == Protocol::Udp {
            candidacy.begin(host.settings().adopt, host);
        }
        candidacy
    }

    fn begin(&mut self, adopt: Adopt, host: &Host) {
        self.immediate = adopt == Adopt::Always;
        self.countdown = if self.immediate { 0 } else { host.settings().adopt_after };
        (self.reason, self.not_before) =
            if adopt == Adopt::Never { (Reason::Rule, NEVER) } else { (Reason::WarmingUp, 0) };
    }

    pub(crate) fn reset_after_fork(&mut self) {
        (self.in_kernel, self.routed) = (0, false);
        if !self.disabled && self.not_before != NEVER {
            self.reason = Reason::Shared;
        }
    }

    /// The kernel has carried `messages`.
    #[inline]
    pub(crate) fn count(&mut self, messages: u32) {
        self.countdown = self.countdown.saturating_sub(messages);
    }

    /// One of the kernel's calls has moved `len` bytes.
    #[inline]
    pub(crate) fn note_len(&mut self, len: usize) {
        let len = len.min(u16::MAX.into());
        let before = if self.usual_len == 0 { len } else { self.usual_len.into() };
        self.usual_len = (7 * before + len).div_ceil(8) as u16;
    }

    pub(crate) fn urgency(&self) -> Urgency {
        if self.immediate { Urgency::Now } else { Urgency::Soon }
    }

    /// Puts the next attempt off by `first`, doubled for each setback so far.
    pub(super) fn back_off(&mut self, first: u64, now: u64) {
        self.not_before =
            now + first.saturating_mul(1 << self.setbacks).min(LONGEST_BACK_OFF.max(first));
        self.setbacks = (self.setbacks + 1).min(MOST_DOUBLINGS);
    }
}

impl Socket {
    pub(crate) fn is_disabled(&self) -> bool {
        self.candidacy.disabled
    }

    /// Keeps a socket that is on the kernel there for good. The first reason stands.
    pub(crate) fn disable(&mut self, reason: Reason) {
        if !std::mem::replace(&mut self.candidacy.disabled, true) {
            self.set_reason(reason);
        }
    }

    pub(crate) fn set_reason(&mut self, reason: Reason) {
        self.candidacy.reason = reason;
        self.counters.reason.set(reason);
    }

    pub(super) fn is_nonblocking_in_kernel(&self) -> bool {
        fcntl_getfl(self.fd()).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
    }

    /// Judges it by its addresses, which have changed.
    pub(crate) fn reconsider(&mut self, host: &Host) {
        self.local = local_of(self.fd());
        self.publish_names();
        let decide = |role| host.decide(role, self.local, self.remote, self.adopt);
        let adopt = match (self.transport.protocol, self.origin, self.remote) {
            _ if self.is_disabled() => return,
            (Protocol::Tcp, _, None) => return,
            (Protocol::Tcp, Origin::Created, _) => decide(Role::TcpClient),
            (Protocol::Tcp, Origin::Accepted(_), _) => decide(Role::TcpServer),
            (Protocol::Udp, _, Some(_))
                if host.with_rules(|rules| !rules.is_empty())
                    && decide(Role::UdpConnect) == Adopt::Never =>
            {
                Adopt::Never
            }
            // Each source and destination has its own verdict later.
            (Protocol::Udp, ..) => match decide(Role::UdpReceiver) {
                Adopt::Never if host.with_rules(|rules| !rules.is_empty()) => Adopt::Auto,
                adopt => adopt,
            },
        };
        self.candidacy.begin(adopt, host);
        if [self.local, self.remote].into_iter().flatten().any(|address| address.ip().is_loopback())
        {
            (self.candidacy.reason, self.candidacy.not_before) = (Reason::Loopback, NEVER);
        }
        self.set_reason(self.candidacy.reason);
    }

    /// Reads how it blocks.
    pub(crate) fn read_blocking(&mut self) {
        let fd = self.fd();
        self.nonblocking = self.is_nonblocking_in_kernel();
        self.counters.nonblocking.set(self.nonblocking.into());
        self.timeouts =
            [Timeout::Recv, Timeout::Send].map(|which| socket_timeout(fd, which).ok().flatten());
    }
}

/// `SHUNT_READOPT_DELAY`.
pub(super) fn first_delay(host: &Host) -> u64 {
    host.settings().readopt_delay.min(LONGEST_FIRST_DELAY).as_micros() as u64
}
