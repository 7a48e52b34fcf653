//! A slow device makes and removes its rules while the stack is free, and loses nothing meanwhile.

use super::*;

impl Story {
    fn slow(self) -> Self {
        self.fake.world().has_slow_commands = true;
        self
    }

    fn rules(&self) -> usize {
        self.fake.world().rules.len()
    }

    /// Begins an adoption, and has its rule made.
    fn make_rule(&mut self) -> NewRule {
        let Adoption::MakeRule(rule) = self.adopt() else { panic!("it needs no rule") };
        assert_eq!(self.rules(), 0);
        self.stack.rule_changes(rule).run(self.host);
        rule
    }

    /// The service thread runs a batch of commands, but has yet to take the lock again.
    fn run_commands(&self) -> OpenedRing {
        self.host.open_wanted_with(&mut self.fake.clone()).unwrap().1
    }
}

fn slow_udp_with_rule_pending() -> Story {
    let mut story = Story::udp().slow().adopted();
    story.datagram_reaches_kernel("first");
    assert_eq!((story.receive_all(), story.rules()), (vec!["first".to_owned()], 0));
    story
}

#[test]
fn a_segment_that_comes_between_the_rule_and_the_freeze_reaches_the_connection() {
    let mut story = Story::tcp(Adopt::Always).slow();
    let rule = story.make_rule();
    story.segment_arrives(ACK, 0, "early, ");
    story.stack.poll();
    story.segment_arrives(ACK, 0, "and on time");

    assert_eq!(story.adopt(), Adoption::Adopted);
    story.stack.withdraw(rule);

    assert_eq!(story.receive_all().concat(), "early, and on time");
    assert_eq!((story.rules(), story.fake.world().injected), (1, 0));
}

#[test]
fn it_reaches_the_kernel_if_the_adoption_then_fails() {
    let mut story = Story::tcp(Adopt::Always).slow();
    let rule = story.make_rule();
    story.segment_arrives(ACK, 0, "early");
    story.stack.poll();
    let _call = story.socket().enter_kernel();

    assert_eq!(story.adopt(), Adoption::Refused);
    story.stack.withdraw(rule);
    story.serve();

    assert_eq!((story.rules(), story.fake.world().injected), (0, 1));
}

#[test]
fn a_connection_whose_rule_is_refused_stays_on_the_kernel() {
    let mut story = Story::tcp(Adopt::Always).slow();
    story.fake.world().refuses_rules = true;
    story.make_rule();

    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::NoResources)));
    assert!(!story.log().contains(&"freeze"));
}

#[test]
fn a_hand_back_does_not_wait_for_its_rule_to_go_and_the_kernel_gets_what_that_takes() {
    let mut story = Story::tcp(Adopt::Always).slow();
    story.make_rule();
    let mut story = story.adopted();

    story.socket().hand_back(Reason::SocketOption);
    assert_eq!((story.log(), story.rules()), (vec!["restore", "resume", "release"], 1));
    story.segment_arrives(ACK, 0, "late");
    story.serve();

    assert_eq!((story.rules(), story.fake.world().injected), (0, 1));
}

#[test]
fn the_kernel_has_those_segments_before_a_close_ends_the_connection() {
    let mut story = Story::tcp(Adopt::Always).slow();
    story.make_rule();
    let mut story = story.adopted();
    story.socket().hand_back(Reason::SocketOption);
    story.segment_arrives(ACK, 0, "late");
    let _batch = story.run_commands();

    assert!(story.socket().finish_departure().is_empty());

    assert_eq!((story.rules(), story.fake.world().injected), (0, 1));
}

#[test]
fn the_last_rules_of_a_process_go_before_it_ends() {
    let mut story = Story::tcp(Adopt::Always).slow();
    story.make_rule();
    let mut story = story.adopted();

    story.socket().hand_back(Reason::Exiting);

    assert_eq!(story.rules(), 0);
}

#[test]
fn datagrams_that_come_before_their_rule_is_known_to_be_made_keep_their_order() {
    let mut story = slow_udp_with_rule_pending();
    story.datagram_reaches_kernel("1");
    let batch = story.run_commands();
    story.datagram_reaches_ring("2");
    story.datagram_reaches_kernel("3, in fragments");
    story.datagram_reaches_ring("4");

    assert_eq!(story.receive_all(), ["1", "2", "3, in fragments", "4"]);
    story.stack.install_ring(batch);
    assert_eq!((story.reason(), story.rules()), (None, 1));
}

#[test]
fn a_flow_whose_rule_is_refused_stays_on_the_kernel() {
    let mut story = slow_udp_with_rule_pending();
    story.fake.world().refuses_rules = true;
    story.serve();

    story.datagram_reaches_kernel("second");

    assert_eq!(story.receive_all(), ["second"]);
    assert_eq!(story.reason(), Some(Reason::NoResources));
    assert!(
        story.host.open_wanted_with(&mut story.fake.clone()).is_none(),
        "it does not ask again at once"
    );
}

#[test]
fn a_socket_gets_a_released_flow_from_the_ring_until_its_rule_is_gone() {
    let mut story = slow_udp_with_rule_pending();
    story.serve();

    let removal = story.socket().vacate_rings();
    story.datagram_reaches_ring("1");
    assert_eq!((story.receive_all(), story.rules()), (vec!["1".to_owned()], 1));
    story.datagram_reaches_ring("2");
    removal.run(story.host);
    story.datagram_reaches_kernel("3");

    assert_eq!(story.receive_all(), ["2", "3"]);
    assert_eq!((story.rules(), story.fake.world().injected), (0, 0));
}

#[test]
fn a_hand_back_overtakes_a_rule_that_is_still_to_be_made() {
    let mut story = slow_udp_with_rule_pending();

    story.socket().hand_back(Reason::SocketOption);
    story.serve();

    assert!(!story.socket().is_adopted() && story.rules() == 0);
}

#[test]
fn flows_move_to_the_rings_a_few_at_a_time() {
    let mut timers = timer_queue::TimerQueue::default();
    let mut take = |now| timers.may_take_step(now).then(|| timers.note_step(now)).is_some();

    assert_eq!([SECOND; 3].map(&mut take), [true, true, false]);
    assert_eq!([399, 400, 401].map(|later| take(SECOND + later)), [false, true, false]);
}

#[test]
fn a_flood_does_not_prolong_the_emptying_of_a_ring() {
    let mut story = slow_udp_with_rule_pending();
    story.serve();
    (0..2 * fake::RING_DEPTH).for_each(|_| story.datagram_reaches_ring("flood"));

    story.stack.drain_rings();

    let left = story.fake.world().arriving.len();
    assert!((fake::RING_DEPTH - 64..=fake::RING_DEPTH).contains(&left), "{left} are left");
}
