//! The network or the host's policy changes under an accelerated flow.

use std::net::IpAddr;

use shunt_netlink::{Change, Entry, Prefix};
use shunt_policy::{Direction as Way, ObjectionKind, Tracking};
use shunt_sys::{Clock, Lock};
use shunt_tcp::Seq;

use super::datagrams::steered;
use super::*;
use crate::kernel::Advice;

const ENTRY: Entry =
    Entry { translated: false, initiated_here: true, status: 0, mark: 0, timeout: 30 };
const OTHER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 254));

/// A story, and the service thread's part in it.
struct Reviewed {
    story: Story,
    reviewer: Reviewer,
    now: u64,
}

impl std::ops::Deref for Reviewed {
    type Target = Story;

    fn deref(&self) -> &Story {
        &self.story
    }
}

impl std::ops::DerefMut for Reviewed {
    fn deref_mut(&mut self) -> &mut Story {
        &mut self.story
    }
}

impl Reviewed {
    fn new(story: Story) -> Self {
        let (kernel, observer) = (Box::new(story.fake.clone()), Box::new(story.fake.clone()));
        let reviewer = Reviewer::new(story.host, kernel, observer);
        let mut reviewed = Self { story, reviewer, now: Clock::exact() };
        reviewed.review_after(0);
        reviewed.log();
        reviewed
    }

    /// A connection that was adopted while connection tracking had its entry.
    fn tracked_tcp() -> Self {
        let story = Story::tcp(Adopt::Always);
        story.fake.world().tracking = Some(Some(ENTRY));
        Self::new(story.adopted())
    }

    /// Reads the announcements, and finishes every pass that is due once `time` has gone by.
    fn review_after(&mut self, time: u64) {
        let mut sleep = SleepList::new(Waker::open().unwrap());
        self.reviewer.watch_during(&mut sleep);
        sleep.entries()[1].revents = libc::POLLIN;
        self.reviewer.note_wake_up(&mut sleep);
        self.now += time;
        let lock = Lock::new(Stack::with_kernel(0, self.host, Box::new(self.fake.clone())));
        std::mem::swap(&mut self.story.stack, &mut lock.lock());
        let stacks = |index| (index == 0).then_some(&lock);
        self.reviewer.run(&stacks, self.now);
        while self.reviewer.has_work() {
            self.reviewer.run(&stacks, self.now);
        }
        std::mem::swap(&mut self.story.stack, &mut lock.lock());
    }

    fn announce(&mut self, change: Change) {
        self.fake.announce(change);
        self.review_after(0);
    }

    /// Sends a datagram to a port of the far host. Returns whether a ring carried it.
    fn sends_on_ring(&mut self, port: u16) -> bool {
        let family = libc::AF_INET as u16;
        let (to, len) = crate::request::Name { ip: FAR.into(), scope: 0, port, family }.to_c();
        // SAFETY: the byte and the address outlive the request.
        let mut request = unsafe {
            SendRequest::new(c"x".as_ptr().cast(), 1, 0)
                .with_destination(to.as_ptr().cast(), len as u32)
        };
        let is_kernel = self.attempt(&mut request) == Progress::Kernel;
        if is_kernel {
            self.warm_up(1);
        }
        !is_kernel
    }

    fn shown_rule(&mut self) -> Option<String> {
        let number = self.socket().get().unwrap().counters.host_rule.get();
        self.host.counters().unwrap().host_rules.name(number)
    }
}

#[test]
fn a_connection_leaves_for_its_own_route_and_another_route_costs_it_nothing() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    let asked = it.fake.world().route_queries;
    it.fake.world().gateway = Some(OTHER);

    it.announce(Change::Route(Some(Prefix::host(OTHER))));
    it.announce(Change::Link { interface: 9, is_bonded: false, mtu: None });
    assert_eq!((it.reason(), it.fake.world().route_queries), (None, asked));

    it.announce(Change::Route(Some(Prefix { address: OTHER, len: 24 })));
    assert_eq!(it.reason(), Some(Reason::PathChanged));
}

#[test]
fn a_connection_follows_its_neighbour_and_outlasts_a_flush() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    for mac in [None, Some([2; 6])] {
        it.fake.world().moved_to = Some(mac);
        it.announce(Change::Neighbour { interface: 1, address: FAR, mac });
    }

    it.send(b"x");

    assert_eq!((it.reason(), &it.fake.world().sent[0][..6]), (None, &[2; 6][..]));
}

#[test]
fn progress_confirms_a_neighbour_and_one_that_never_answers_ends_acceleration() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    it.send(b"x");
    it.segment_arrives(ACK, 1, "");
    it.receive();
    it.review_after(SECOND);
    assert!(it.log().contains(&"confirm neighbour"));

    it.fake.world().moved_to = Some(None);
    it.send(b"y");
    it.review_after(SECOND);
    assert_eq!(it.reason(), None);
    it.review_after(SECOND);
    assert_eq!(it.reason(), Some(Reason::PathChanged));
}

#[test]
fn a_ban_or_a_lost_address_holds_although_the_hand_back_is_refused() {
    for is_ban in [true, false] {
        let mut it = Reviewed::new(Story::adopted_tcp());
        let set = |it: &mut Reviewed, holds: bool| {
            it.fake.world().has_lost_address = holds && !is_ban;
            match holds && is_ban {
                true => it.fake.set_rule(|_, _, _| Some(ObjectionKind::Drops)),
                false => it.fake.set_rule(|_, _, _| None),
            }
            it.announce(Change::Address(1));
            it.review_after(SECOND);
        };
        it.fake.world().refuses_hand_backs = true;

        set(&mut it, true);
        it.segment_arrives(ACK, 0, "in");
        assert_eq!(it.send(b"out"), Progress::Done(Ok(3)));
        assert_eq!((it.receive_all().len(), it.fake.world().sent.len()), (0, 0));

        set(&mut it, false);
        it.peer_seq -= 2;
        it.segment_arrives(ACK, 0, "in");
        assert_eq!(it.receive_all(), ["in"]);
    }
}

#[test]
fn a_connection_whose_address_is_removed_leaves_and_is_not_adopted_again() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    it.fake.world().has_lost_address = true;

    it.announce(Change::Address(1));
    it.pass(60 * SECOND);
    it.warm_up(100);

    assert_eq!((it.adopt(), it.reason()), (Adoption::Refused, Some(Reason::Unresolved)));
}

#[test]
fn a_ban_holds_however_much_is_read_and_its_end_lets_the_connection_back() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    it.fake.set_rule(|flow, _, _| (flow.remote_ip == Some(OTHER)).then_some(ObjectionKind::Drops));
    it.review_after(0);
    assert_eq!((it.reason(), it.log()), (None, vec![]), "another host's ban is not its concern");

    it.fake.set_rule(|_, way, _| (way == Way::In).then_some(ObjectionKind::Drops));
    it.review_after(0);
    it.pass(60 * SECOND);
    it.warm_up(100);
    assert_eq!((it.adopt(), it.reason()), (Adoption::Refused, Some(Reason::Blocked)));
    assert_eq!(it.shown_rule().unwrap(), "the rule");

    it.fake.set_rule(|_, _, _| None);
    it.pass(60 * SECOND);
    assert_eq!((it.adopt(), it.shown_rule()), (Adoption::Adopted, None));
}

#[test]
fn an_idle_connection_meets_a_rule_that_is_not_announced() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    it.review_after(10 * SECOND);
    it.fake.world().rule = Some(|_, _, _| Some(ObjectionKind::Varies));

    it.review_after(100 * MILLISECOND);

    assert_eq!(it.reason(), Some(Reason::HostPolicy));
}

#[test]
fn only_packets_keep_a_tracking_entry_and_a_neighbour_alive() {
    let mut it = Reviewed::tracked_tcp();
    it.review_after(SECOND);
    assert_eq!(it.log(), [""; 0]);

    it.segment_arrives(ACK, 0, "x");
    it.stack.poll();
    it.review_after(SECOND);

    assert_eq!(it.log(), ["keep tracked", "use neighbour"]);
}

#[test]
fn a_deleted_entry_ends_a_stateful_pass_and_the_hand_back_does_not_renew_it() {
    let mut it = Reviewed::tracked_tcp();
    it.fake
        .set_rule(|_, _, tracking| (tracking == Tracking::Missing).then_some(ObjectionKind::Drops));
    it.review_after(SECOND);
    assert_eq!(it.reason(), None);

    it.fake.world().tracking = Some(None);
    it.review_after(SECOND);

    assert_eq!((it.reason(), it.log().last()), (Some(Reason::Blocked), Some(&"untrack")));
}

#[test]
fn a_routers_advice_counts_only_if_it_quotes_a_recent_byte() {
    let mut it = Reviewed::new(Story::adopted_tcp());
    it.send(b"x");
    let [local, remote] = {
        let socket = it.story.stack.sockets.get(it.id).map(|entry| &entry.socket).unwrap();
        [socket.local.unwrap(), socket.remote.unwrap()]
    };
    for (seq, reason) in [(1 << 30, None), (0, Some(Reason::PathChanged))] {
        let advice = Advice { protocol: 6, local, remote, seq: Seq(seq), message: Vec::new() };
        it.fake.world().advice.push(advice);
        it.review_after(0);
        assert_eq!((it.reason(), it.log().contains(&"repeat advice")), (reason, reason.is_some()));
    }
}

#[test]
fn a_rule_that_tells_sources_apart_ends_the_steering_of_a_whole_port() {
    let mut it = Reviewed::new(steered());
    it.fake.set_rule(|flow, _, _| flow.remote_ip.is_none().then_some(ObjectionKind::Varies));
    it.review_after(0);
    assert!(it.fake.world().rules.is_empty());

    it.datagram_reaches_kernel("allowed");

    assert_eq!(it.receive_all(), ["allowed"]);
    assert!(it.fake.world().rules[0].remote.is_some(), "only that source is steered");
}

#[test]
fn a_flushed_neighbour_or_entry_has_the_kernel_send_the_next_datagram() {
    let story = Story::adopted_udp();
    story.fake.world().tracking = Some(Some(ENTRY));
    let mut it = Reviewed::new(story);
    assert_eq!([7, 7].map(|port| it.sends_on_ring(port)), [false, true]);

    it.fake.world().moved_to = Some(None);
    it.announce(Change::Neighbour { interface: 1, address: FAR, mac: None });
    it.fake.world().moved_to = None;
    assert_eq!([7, 7].map(|port| it.sends_on_ring(port)), [false, true]);

    it.fake.world().tracking = Some(None);
    it.review_after(SECOND);
    assert_eq!([7, 7].map(|port| it.sends_on_ring(port)), [false, true]);

    it.review_after(SECOND);
    assert!(it.sends_on_ring(7), "the kernel does not track this flow at all");
}

#[test]
fn every_one_of_many_destinations_is_judged_and_the_idle_ones_are_dropped() {
    let mut it = Reviewed::new(Story::adopted_udp());
    for port in (1..=1000).flat_map(|port| [port, port]) {
        it.sends_on_ring(port);
    }
    it.fake.set_rule(|flow, _, _| (flow.remote_port? % 2 == 1).then_some(ObjectionKind::Drops));
    it.review_after(0);
    assert!((1..=1000).all(|port| it.sends_on_ring(port) == (port % 2 == 0)));

    it.review_after(10 * SECOND);
    it.sends_on_ring(2);
    it.review_after(10 * SECOND);

    assert_eq!([2, 4].map(|port| it.sends_on_ring(port)), [true, false]);
}
