//! What is known about one socket, wherever its traffic goes.

mod allowance;
mod call_sizes;
mod counters;
mod culprit;
mod descriptors;
pub(crate) mod drops;
pub(crate) mod options;
pub(crate) mod unchanged;

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_timeout};
use shunt_device::Protocol;
use shunt_settings::{Adopt, DeviceChoice, Role};
use shunt_stats::Reason;
use shunt_sys::{Errno, Result, option};

pub use self::allowance::{Allowance, AllowedCall};
use self::call_sizes::CallSizes;
use self::counters::Counters;
pub(crate) use self::culprit::Culprit;
use self::descriptors::Descriptors;
pub(crate) use self::descriptors::FileId;
use self::drops::Drops;
use self::options::SocketOptions;
use crate::carrier::Context;
use crate::carrier::datagram::Multicast;
use crate::carrier::datagram::shares_port;
use crate::carrier::local::{Evidence, is_on_this_host};
use crate::carrier::stream::History;
use crate::lifecycle::{Action, Event, Lifecycle, Migration, Obstacle, RingChoice};
use crate::readiness::{FAILED, ReadyLists, Subscribers};
use crate::share::Holders;
use crate::timestamping::{self, Timestamping};
use crate::waiters::Waiters;
use crate::{Direction, Extra, Host, Progress, RecvRequest, Transfer};

/// A socket's number within its stack. It is reused after the socket closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketId(pub u32);

/// The kind of a socket that Shunt can accelerate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transport {
    protocol: Protocol,
    ipv6: bool,
}

impl Transport {
    /// From the arguments of `socket`; `None` for anything but plain TCP and UDP.
    pub fn of(domain: i32, kind: i32, protocol: i32) -> Option<Self> {
        let protocol = match (kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC), protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Protocol::Tcp,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Protocol::Udp,
            _ => return None,
        };
        matches!(domain, libc::AF_INET | libc::AF_INET6)
            .then_some(Self { protocol, ipv6: domain == libc::AF_INET6 })
    }

    /// From the kernel.
    pub fn ask(fd: impl AsFd) -> Option<Self> {
        let get = |name| option::get(fd.as_fd(), libc::SOL_SOCKET, name).ok();
        let domain = get(libc::SO_DOMAIN).filter(|&domain| domain != libc::AF_UNIX)?;
        Self::of(domain, get(libc::SO_TYPE)?, get(libc::SO_PROTOCOL)?)
    }

    /// Whether it is TCP, and not UDP.
    pub fn is_tcp(self) -> bool {
        self.protocol == Protocol::Tcp
    }

    pub(crate) fn family(self) -> u16 {
        if self.ipv6 { libc::AF_INET6 as u16 } else { libc::AF_INET as u16 }
    }
}

/// How a socket came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// From `socket`.
    Created,
    /// From `accept`, perhaps on a listener whose options rule adoption out, or choose its ring.
    Accepted(Option<Reason>, Option<RingChoice>),
}

/// A socket, apart from its [carrier](crate::carrier).
pub(crate) struct Socket {
    id: SocketId,
    transport: Transport,
    origin: Origin,
    lifecycle: Lifecycle,
    /// What decides its adoption where no rule does.
    policy: Adopt,
    /// What keeps the connections that it accepts on the kernel.
    pub(crate) children_reason: Option<Reason>,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) remote: Option<SocketAddr>,
    /// Whether it is a connection that shared memory could carry. `None` if only `sock_diag` can tell.
    pub(crate) has_local_peer: Option<bool>,
    pub(crate) evidence: Evidence,
    /// The calls on it that are under way in the kernel.
    kernel_calls: u32,
    call_sizes: CallSizes,
    /// Its count of accelerated sends when a fence was last put behind them.
    fenced_sends: u64,
    /// A datagram has had to wait for a fence, so the socket is not writable.
    pub(crate) is_send_blocked: bool,
    /// The host's policy has changed since one of its rules last kept a flow on the kernel.
    pub(crate) is_rule_outdated: std::cell::Cell<bool>,
    pub(crate) counters: Counters,
    pub(crate) descriptors: Descriptors,
    pub(crate) options: SocketOptions,
    pub(crate) subscribers: Subscribers,
    pub(crate) waiters: Waiters,
    pub(crate) holders: Holders,
    pub(crate) multicast: Multicast,
    pub(crate) migration: Migration,
    pub(crate) ring_choice: Option<RingChoice>,
    pub(crate) history: History,
    pub(crate) drops: Drops,
    pub(crate) timestamping: Option<Box<Timestamping>>,
    pub(crate) extra: Option<Box<Extra>>,
}

impl Socket {
    /// A socket that the program has just got. It has no number until it joins a table.
    pub(crate) fn new(fd: RawFd, transport: Transport, origin: Origin, cx: &mut Context) -> Self {
        let settings = cx.host.settings();
        let mut socket = Self {
            id: SocketId(u32::MAX),
            transport,
            origin,
            lifecycle: Lifecycle::new(settings.into()),
            policy: settings.adopt,
            children_reason: None,
            local: None,
            remote: None,
            has_local_peer: Some(false),
            evidence: Evidence::default(),
            kernel_calls: 0,
            call_sizes: CallSizes::default(),
            fenced_sends: 0,
            is_send_blocked: false,
            is_rule_outdated: false.into(),
            counters: Counters::new(cx.host.spare_counters()),
            descriptors: Descriptors::new(fd),
            options: SocketOptions::default(),
            subscribers: Subscribers::default(),
            waiters: Waiters::default(),
            holders: Holders::default(),
            multicast: Multicast::default(),
            migration: Migration::default(),
            ring_choice: if let Origin::Accepted(_, choice) = origin { choice } else { None },
            history: History::default(),
            drops: Drops::default(),
            timestamping: None,
            extra: None,
        };
        // A UDP socket can send without ever being named.
        if !transport.is_tcp() {
            socket.apply(Event::Named(Ok(settings.adopt)), 0);
        }
        match origin {
            Origin::Created => options::apply_defaults(socket.fd(), transport, settings),
            Origin::Accepted(reason, _) => {
                socket.read_remote(cx);
                socket.rename(cx);
                reason.inspect(|&reason| socket.disable(reason));
            }
        }
        if fd <= libc::STDERR_FILENO {
            socket.disable(Reason::Stdio);
        }
        socket.publish(cx.host);
        socket
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> SocketId {
        self.id
    }

    pub(crate) fn renumber(&mut self, id: SocketId) {
        self.id = id;
    }

    /// A descriptor for the kernel's socket.
    #[inline]
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.descriptors.fd()
    }

    pub(crate) fn inode(&self) -> u64 {
        self.descriptors.file().inode
    }

    pub(crate) fn transport(&self) -> Transport {
        self.transport
    }

    /// Which end opened its connection.
    pub(crate) fn opening(&self) -> shunt_handover::Origin {
        use shunt_handover::Origin::{Accepted, Connected};
        if self.origin == Origin::Created { Connected } else { Accepted }
    }

    pub(crate) fn read_remote(&mut self, cx: &mut Context) {
        self.remote = cx.kernel().peer_address(self.fd());
    }

    #[inline]
    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    /// Moves its lifecycle on, and publishes the reason that follows from the new state.
    pub(crate) fn apply(&mut self, event: Event, now: u64) -> Option<Action> {
        self.counters.withdraw_allowance();
        let action = self.lifecycle.handle(event, now);
        self.lifecycle.reason().inspect(|&reason| self.counters.reason.set(reason));
        action
    }

    /// Keeps the socket on the kernel for good. The first reason stands.
    pub(crate) fn disable(&mut self, reason: Reason) {
        self.apply(Event::Disabled(reason), 0);
    }

    /// Names what is about to keep the whole socket on the kernel for `reason`, and returns that.
    pub(crate) fn blame(&self, reason: Reason, culprit: Culprit) -> Reason {
        if !self.lifecycle.is_disabled() {
            let name = culprit.to_string();
            self.counters.detour(Direction::Send).note(reason, &name);
            self.counters.detour(Direction::Receive).note(reason, &name);
        }
        reason
    }

    /// Lets it be adopted in spite of `SHUNT_ADOPT=never`. Rules can still forbid that.
    pub(crate) fn allow_adoption(&mut self, cx: &mut Context) {
        if self.policy == Adopt::Never {
            self.policy = Adopt::Auto;
            self.rename(cx);
        }
    }

    /// Whether the rules, or else the socket's policy, keep one of its flows on the kernel.
    pub(crate) fn forbids(
        &self,
        host: &Host,
        role: Role,
        local: SocketAddr,
        remote: Option<SocketAddr>,
    ) -> bool {
        host.verdict(role, Some(local), remote).unwrap_or(self.policy) == Adopt::Never
    }

    /// Decides whether the socket may be adopted, after a change of its addresses.
    pub(crate) fn rename(&mut self, cx: &mut Context) -> Option<Action> {
        self.local =
            if self.name_can_wait(cx) { None } else { cx.kernel().local_address(self.fd()) };
        self.publish_names();
        let decide = |role| cx.host.verdict(role, self.local, self.remote).unwrap_or(self.policy);
        let has_rules = || cx.host.with_rules(|rules| !rules.is_empty());
        let adopt = match (self.transport.protocol, self.remote) {
            _ if self.lifecycle.is_disabled() => return None,
            (Protocol::Tcp, None) => return None,
            (Protocol::Tcp, _) if self.origin != Origin::Created => decide(Role::TcpServer),
            (Protocol::Tcp, _) => decide(Role::TcpClient),
            (Protocol::Udp, Some(_)) if has_rules() && decide(Role::UdpConnect) == Adopt::Never => {
                Adopt::Never
            }
            // Each source and destination has its own verdict later.
            (Protocol::Udp, _) => match decide(Role::UdpReceiver) {
                Adopt::Never if has_rules() => Adopt::Auto,
                // Another process on its port may have taken the whole feed that would warm it up.
                Adopt::Auto if cx.host.settings().multicast_exclusive && shares_port(self.fd()) => {
                    Adopt::Always
                }
                adopt => adopt,
            },
        };
        let is_local = [self.local, self.remote].iter().flatten().any(|it| it.ip().is_loopback());
        if self.transport.is_tcp() && cx.host.settings().local {
            self.has_local_peer = is_on_this_host(self.local, self.remote).then_some(true);
        }
        let has_local_peer = self.has_local_peer == Some(true);
        if has_local_peer {
            self.lifecycle.note_local_peer();
        }
        let is_barred = is_local && !has_local_peer;
        let (verdict, now) =
            (if is_barred { Err(Reason::Loopback) } else { Ok(adopt) }, cx.clock.now());
        let action = self.apply(Event::Named(verdict), now);
        if self.service().is_some_and(|service| cx.host.short_lives.are_usual(service, now)) {
            self.apply(Event::LikelyShort, now);
            if !has_local_peer {
                cx.rings.note_reason(Reason::ShortLived, now);
            }
        }
        action
    }

    /// Whether it is one of a stream of outgoing connections, and nothing needs its own address
    /// before an adoption does. `shunt stats` then asks the kernel.
    fn name_can_wait(&self, cx: &mut Context) -> bool {
        self.origin == Origin::Created
            && self.service().is_some()
            && cx.churn.is_high(cx.clock.now())
            && cx.host.settings().stats_file.is_none()
            && cx.host.with_rules(|rules| rules.is_empty())
    }

    pub(crate) fn read_local(&mut self, cx: &mut Context) {
        self.local = cx.kernel().local_address(self.fd());
        self.publish_names();
    }

    /// The address at which a connection was accepted, by this host or by its peer.
    fn service(&self) -> Option<SocketAddr> {
        let service = if self.origin == Origin::Created { self.remote } else { self.local };
        service.filter(|_| self.transport.is_tcp())
    }

    /// Whether it is too early to tell that the connection will last.
    pub(crate) fn is_untried(&self, now: u64) -> bool {
        self.lifecycle.is_untried(self.counters.messages(), now)
    }

    /// The program has closed it.
    pub(crate) fn note_end(&self, cx: &mut Context) {
        let (Some(service), now) = (self.service(), cx.clock.now()) else { return };
        cx.churn.note_end(now);
        if self.lifecycle.ends_young(self.counters.messages(), now) {
            cx.host.short_lives.note(service, now);
        }
    }

    /// Fails if the socket has a user or a waiter that Shunt cannot serve.
    pub(crate) fn check_privacy(&self) -> Result<(), Obstacle> {
        self.holders.check_sole_user()?;
        if self.subscribers.are_private() { Ok(()) } else { Err(Reason::Epoll.into()) }
    }

    /// The last step before an adoption: no other process, and no kernel set, has it any more.
    pub(crate) fn seize(&self, watcher: i32) -> Result<(), Obstacle> {
        self.holders.own(watcher)?;
        let left = self.subscribers.leave_kernel_sets().inspect_err(|_| self.holders.disown());
        left.map_err(|_| Reason::Epoll.into())
    }

    /// Undoes [`seize`](Self::seize).
    pub(crate) fn relinquish(&mut self) {
        self.subscribers.rejoin_kernel_sets();
        self.holders.disown();
        self.subscribers.wake(FAILED);
    }

    /// Tells whoever waits for it that it has gained `events`, if it has gained any.
    #[inline(always)]
    pub(crate) fn notify(&mut self, events: u32, ready: &mut ReadyLists) {
        if events != 0 {
            self.subscribers.notify(self.id, events, ready);
        }
    }

    /// The same for the events that a frame has brought, unless they were announced before.
    #[inline(always)]
    pub(crate) fn notify_of_frame(&mut self, events: u32, ready: &mut ReadyLists) {
        self.notify(events & !ready.announced().events_of(self.id), ready);
    }

    pub(crate) fn is_nonblocking_in_kernel(&self) -> bool {
        fcntl_getfl(self.fd()).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
    }

    /// Asks the kernel whether and for how long its calls block.
    pub(crate) fn read_blocking(&mut self) {
        self.options.nonblocking = self.is_nonblocking_in_kernel();
        self.counters.nonblocking.set(self.options.nonblocking.into());
        self.options.timeouts = [Timeout::Recv, Timeout::Send]
            .map(|which| socket_timeout(self.fd(), which).ok().flatten());
    }

    /// Whether the socket is non-blocking, with no evidence of how it is waited for. If so, its
    /// calls are followed from now on.
    pub(crate) fn may_have_unseen_waiter(&mut self) -> bool {
        let has_evidence = self.subscribers.is_in_seen_set() || self.waiters.has_evidence();
        let in_doubt = !has_evidence
            && (self.options.nonblocking
                || self.waiters.audit.is_provisional() && self.is_nonblocking_in_kernel());
        if in_doubt {
            self.waiters.seek_evidence();
        }
        in_doubt
    }

    /// A frozen socket keeps the bytes that were unread at its adoption. A waiter outside libc
    /// would find it readable for ever, and would pass for a program that spins.
    pub(crate) fn could_mislead_waiter(&self) -> bool {
        self.options.nonblocking
            && !self.subscribers.is_in_seen_set()
            && !self.waiters.is_polled()
            && self.transport.is_tcp()
            && rustix::io::ioctl_fionread(self.fd()).is_ok_and(|unread| unread != 0)
    }

    #[cold]
    fn follow_failure(&mut self, direction: Direction) {
        let is_decided = if self.lifecycle.is_adopted() {
            !self.options.nonblocking || self.waiters.has_evidence()
        } else {
            !self.lifecycle.is_candidate()
        };
        if is_decided || self.subscribers.is_in_seen_set() {
            self.waiters.is_settled = true;
        } else {
            self.waiters.note_failure(direction);
        }
    }

    /// Counts a call that Shunt has served.
    #[inline(always)]
    pub(crate) fn count(&mut self, direction: Direction, result: Result<usize>) {
        if result == Err(Errno::AGAIN) && !self.waiters.is_settled {
            self.follow_failure(direction);
        }
        counters::count(&self.counters, direction, result);
    }

    /// Counts a call that the kernel has served, whose bytes were so many `messages`.
    #[inline(always)]
    pub(crate) fn count_kernel(
        &mut self,
        direction: Direction,
        result: Result<usize>,
        messages: u32,
    ) {
        match (direction, &mut self.timestamping) {
            (Direction::Send, Some(it)) => it.keys.finish_kernel_send(result),
            (Direction::Receive, _) if result.is_ok() => self.options.last_stamp.leave_to_kernel(),
            _ => {}
        }
        match result {
            // A peek is no message, and neither is the end of a stream.
            Ok(len) if messages == 0 || len == 0 && self.transport.is_tcp() => return,
            Ok(_) => self.waiters.note_kernel_success(direction),
            Err(_) => self.count(direction, result),
        }
        counters::count_kernel(&self.counters, direction, result, messages);
    }

    /// Ends a call that Shunt has served.
    #[inline(always)]
    pub(crate) fn done(&mut self, direction: Direction, result: Result<usize>) -> Progress {
        self.count(direction, result);
        Progress::Done(result)
    }

    /// Ends a receive of `len` bytes, which does not count if it was a peek.
    #[inline(always)]
    pub(crate) fn received(&mut self, request: &RecvRequest<'_>, len: usize) -> Progress {
        if request.is_traffic() {
            self.count(Direction::Receive, Ok(len));
        }
        Progress::Done(Ok(len))
    }

    /// A call with `flags` can go no further now, having moved `moved` bytes.
    #[inline(always)]
    pub(crate) fn stalled(&mut self, direction: Direction, moved: usize, flags: i32) -> Progress {
        if self.options.nonblocking | (flags & libc::MSG_DONTWAIT != 0) {
            self.done(direction, if moved == 0 { Err(Errno::AGAIN) } else { Ok(moved) })
        } else {
            Progress::Blocked
        }
    }

    /// This withdraws its allowance, so that no call begins until the lock is free again.
    pub(crate) fn is_in_kernel_call(&self) -> bool {
        self.counters.withdraw_allowance() || self.kernel_calls != 0
    }

    /// Renews `allowance` if counting is all that its next calls need, and returns whether it has.
    #[inline]
    pub(crate) fn allow(&mut self, allowance: &'static Allowance) -> bool {
        let messages = self.counters.messages();
        // One exchange would not repay an allowance.
        let is_short = self.has_local_peer == Some(true)
            && messages >= 2
            && self.lifecycle.outlasts(messages, allowance::CALLS);
        let lifecycle = &self.lifecycle;
        // Only a busy connection is crowded, so its allowance soon runs out.
        let sits_out = || {
            let is_wait_known =
                !self.options.nonblocking || self.waiters.is_settled || self.waiters.is_polled();
            lifecycle.due_at().is_some() && is_wait_known
        };
        let stays = match lifecycle.reason() {
            Some(Reason::Crowded) => sits_out(),
            Some(Reason::NoPeer) => lifecycle.has_waited_long_for_peer() && sits_out(),
            reason => reason.is_some() && !lifecycle.is_candidate(),
        };
        (is_short || stays && messages >= allowance::CALLS)
            && self.transport.is_tcp()
            && self.timestamping.is_none()
            && !self.drops.is_reported
            && !self.holders.is_unclaimed()
            && self.counters.allow(allowance)
    }

    #[inline]
    pub(crate) fn enter_kernel(&mut self) {
        self.kernel_calls += 1;
        self.timestamping.iter_mut().for_each(|it| it.keys.enter_kernel());
    }

    #[inline]
    pub(crate) fn leave_kernel(&mut self) {
        self.kernel_calls = self.kernel_calls.saturating_sub(1);
    }

    /// One of the kernel's calls has moved `messages` of `len` bytes in all.
    #[inline(always)]
    pub(crate) fn warm_up(&mut self, direction: Direction, messages: u32, len: usize) {
        self.lifecycle.handle(Event::Carried(messages), 0);
        self.call_sizes.note(direction, len);
    }

    /// Whether its calls are so long that `device` would slow them, and nothing insists on it.
    pub(crate) fn is_bulk_for(&self, device: DeviceChoice) -> bool {
        !self.lifecycle.is_immediate() && self.call_sizes.are_bulk_for(device)
    }

    /// Puts a fence behind the socket's datagrams on the rings, before its next one goes another
    /// way. Returns when it got its oldest fence, unless all of them have left.
    pub(crate) fn fence_sends(&mut self, cx: &mut Context) -> Option<u64> {
        let sent = self.counters.tx_packets.get();
        if std::mem::replace(&mut self.fenced_sends, sent) != sent {
            cx.rings.fence_all(self.id, cx.clock.now());
        }
        cx.rings.fenced_since(self.id, &mut cx.clock)
    }

    /// Makes the socket visible to `shunt stats`.
    pub(crate) fn publish(&mut self, host: &Host) {
        if !self.counters.is_published() {
            self.counters.replace(host.publisher().map(shunt_stats::Publisher::socket));
            self.counters.protocol.set(self.transport.protocol as u64);
            self.counters.inode.set(self.inode());
            self.counters.reason.set(self.lifecycle.reason());
            self.publish_names();
        }
    }

    pub(crate) fn publish_names(&self) {
        self.counters.fd.set(self.fd().as_raw_fd() as u64);
        self.counters.local.set(self.local);
        self.counters.remote.set(self.remote);
        self.multicast.publish(self.fd(), self.local);
    }

    pub(crate) fn unpublish(&mut self) {
        self.counters.replace(None);
    }

    /// Shunt has begun to carry its traffic on `interface`.
    pub(crate) fn publish_accelerated(&self, interface: &str) {
        if !self.counters.accelerated() {
            self.counters.adoptions.add(1);
            self.counters.interface.set(interface);
            self.counters.reason.set(None);
            self.counters.tx_detour.end_run();
            self.counters.rx_detour.end_run();
            self.publish_names();
        }
    }

    /// The kernel has the socket again.
    pub(crate) fn note_hand_back(&mut self, reason: Reason, cx: &mut Context) {
        if self.counters.accelerated() {
            self.counters.hand_backs.add(1);
            self.counters.last_hand_back.set(reason);
            self.counters.clear_queues();
            self.counters.migrations.add((reason == Reason::Migrating).into());
            if cx.host.settings().vma_options.logs_unserved_calls && reason.is_unserved_call() {
                let fd = self.counters.fd.get();
                tracing::error!("fd {fd} is no longer accelerated. {}", reason.sentence());
            }
        }
        timestamping::collect(self, cx);
        cx.rings.note_reason(reason, cx.clock.now());
        self.apply(Event::HandedBack(reason), cx.clock.now());
        tracing::debug!(fd = ?self.descriptors.numbers(), reason = reason.name(), "handed back");
    }

    /// Becomes a plain kernel socket, in a forked child. What it had is the parent's to clean up.
    pub(crate) fn reset_after_fork(&mut self) {
        std::mem::forget(self.counters.replace(None));
        self.descriptors.reset_after_fork();
        self.subscribers.reset_after_fork();
        self.holders.reset_after_fork();
        self.multicast.reset_after_fork();
        self.history.note_route(false);
        self.timestamping.iter_mut().for_each(|it| it.reset_after_fork());
        let attachment = self.extra.as_mut().and_then(|it| it.attachment.as_mut());
        attachment.into_iter().for_each(|it| it.reset_after_fork());
        self.lifecycle.handle(Event::Forked, 0);
        (self.kernel_calls, self.is_send_blocked) = (0, false);
    }
}
