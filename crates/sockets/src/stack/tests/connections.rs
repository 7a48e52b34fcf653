//! Adopting a connection, being refused, and handing it back.

use shunt_handover::Refusal;
use shunt_sys::Errno;

use super::*;

const FIN: u8 = 0x01;
const RESET: u8 = 0x04;

#[test]
fn it_is_adopted_after_its_warm_up_once_the_service_thread_has_opened_a_ring() {
    let mut story = Story::tcp(Adopt::Auto);
    story.warm_up(WARM_UP - 1);
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::WarmingUp)));
    story.warm_up(1);
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Opening)));

    let (_, ring) = story.host.open_wanted_with(&mut story.fake.clone()).unwrap();
    story.stack.install_ring(ring);
    story.pass(MILLISECOND);

    assert_eq!((story.adopt(), story.reason()), (Adoption::Adopted, None));
    assert_eq!(story.log(), ["guard", "freeze"]);
}

#[test]
fn it_carries_bytes_in_both_directions() {
    let mut story = Story::adopted_tcp();

    assert_eq!(story.send(b"ping"), Progress::Done(Ok(4)));
    assert_eq!(story.sent_bytes(), b"ping");
    assert_eq!(story.receive(), Some(Err(Errno::AGAIN)));
    story.segment_arrives(ACK, 4, "po");
    story.segment_arrives(ACK, 4, "ng");

    assert_eq!(story.receive_all(), ["pong"], "a call with room gets all that has arrived");
}

#[test]
fn the_bytes_are_the_same_whether_or_not_a_poll_has_queued_them() {
    let mut story = Story::adopted_tcp();
    story.segment_arrives(ACK, 0, "queued, ");
    story.stack.poll();
    story.segment_arrives(ACK, 0, "then on the ring");

    assert_eq!(story.receive_all().concat(), "queued, then on the ring");
}

#[test]
fn a_refusal_leaves_no_trace_and_is_retried_only_after_its_delay() {
    let mut story = Story::tcp(Adopt::Always);
    story.fake.world().inspection_refusal = Some(Refusal::Keyed);
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Signed)));
    assert!(story.log().is_empty() && story.fake.world().rules.is_empty());

    story.fake.world().inspection_refusal = None;
    let due = story.socket().get().unwrap().lifecycle().due_at().unwrap();
    assert!(due > 0, "it backs off");
    story.stack.cx.clock.catch_up(due);

    assert_eq!(story.adopt(), Adoption::Adopted);
}

#[test]
fn a_freeze_that_fails_is_undone_and_the_kernel_gets_what_the_ring_took() {
    let mut story = Story::tcp(Adopt::Always);
    story.fake.world().freeze_refusal = Some(Refusal::Receiving);
    story.segment_arrives(ACK, 0, "caught by the rule");

    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Busy)));

    assert_eq!(story.log(), ["guard", "release"]);
    let world = story.fake.world();
    assert_eq!((world.rules.len(), world.injected), (0, 1));
}

#[test]
fn address_translation_and_a_thread_in_the_kernel_each_prevent_adoption() {
    let mut story = Story::tcp(Adopt::Always);
    let ticket = story.socket().enter_kernel();
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Busy)));

    story.socket().leave_kernel(ticket, KernelCall::Other);
    story.fake.world().rule = Some(|_, _, _| Some(shunt_policy::ObjectionKind::Translates));

    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Nat)));
}

#[test]
fn a_hand_back_gives_the_kernel_every_byte_and_then_what_the_ring_still_held() {
    let mut story = Story::adopted_tcp();
    story.send(b"unacknowledged");
    story.segment_arrives(ACK, 2, "unread");
    story.stack.poll();
    story.segment_arrives(ACK, 2, "still on the ring");

    story.socket().hand_back(Reason::Splice);

    assert_eq!(story.log(), ["restore", "replay packet", "resume", "release"]);
    assert_eq!(story.fake.world().rebuilt, Some((b"unread".to_vec(), b"acknowledged".to_vec())));
    assert!(story.fake.world().rules.is_empty());
    assert_eq!((story.reason(), story.send(b"more")), (Some(Reason::Splice), Progress::Kernel));
    story.pass(SECOND);
    assert_eq!(story.adopt(), Adoption::Adopted);
}

#[test]
fn a_fin_or_a_reset_is_the_kernels_for_good() {
    for (flags, replay) in [(ACK | FIN, "replay FIN"), (RESET, "replay reset")] {
        let mut story = Story::adopted_tcp();
        story.segment_arrives(flags, 0, "");

        assert_eq!(story.receive(), None);

        assert_eq!(story.log(), ["restore", replay, "resume", "release"]);
        story.pass(100 * SECOND);
        assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Closing)));
    }
}

#[test]
fn connections_that_end_together_go_back_a_few_at_a_time_and_the_callers_at_once() {
    use crate::stack::poll::HAND_BACKS;
    let (mut story, mut others, mut fins) = (Story::adopted_tcp(), Vec::new(), Vec::new());
    for _ in 0..2 * HAND_BACKS {
        story.segment_arrives(ACK | FIN, 0, "");
        fins.extend(story.fake.world().arriving.drain(..));
        others.push(story.turn_to_new_connection());
    }
    story.fake.world().arriving.extend(fins);
    story.segment_arrives(ACK | FIN, 0, "");
    let adopted = |it: &Story| it.stack.ids().filter(|&id| it.stack.is_adopted(id)).count();

    assert_eq!((story.receive(), adopted(&story)), (None, HAND_BACKS));

    story.stack.poll();
    assert_eq!(adopted(&story), 0);
}

#[test]
fn a_hand_back_that_the_kernel_refuses_leaves_the_engine_running_until_it_succeeds() {
    let mut story = Story::adopted_tcp();
    story.fake.world().refuses_hand_backs = true;
    story.socket().try_hand_back(Reason::PathChanged);
    story.stack.inspect();
    assert_eq!((story.send(b"meanwhile"), story.reason()), (Progress::Done(Ok(9)), None));

    story.fake.world().refuses_hand_backs = false;
    story.stack.inspect();

    assert_eq!(story.reason(), Some(Reason::PathChanged));
    assert_eq!(story.fake.world().rebuilt, Some((Vec::new(), b"meanwhile".to_vec())));
}

#[test]
fn a_close_that_the_kernel_refuses_is_left_to_the_watcher_and_resets_nothing() {
    let mut story = Story::adopted_tcp();
    story.fake.world().refuses_hand_backs = true;

    let fd = story.fd.as_raw_fd();
    story.socket().remove_descriptor(fd);

    assert_eq!(story.log(), ["delegate", "release"]);
    assert!(story.socket().get().is_none());
}

#[test]
fn a_shutdown_that_cannot_reach_the_kernel_yet_is_remembered() {
    let mut story = Story::adopted_tcp();
    story.fake.world().refuses_hand_backs = true;
    assert_eq!(story.socket().shut_down(libc::SHUT_WR, || panic!("the socket is frozen")), Ok(0));

    story.fake.world().refuses_hand_backs = false;
    story.stack.inspect();

    assert_eq!(story.reason(), Some(Reason::Closing));
}

#[test]
fn a_blocked_call_keeps_the_connection_past_its_close() {
    let mut story = Story::adopted_tcp();
    story.socket().pin();
    let fd = story.fd.as_raw_fd();
    story.socket().remove_descriptor(fd);
    story.segment_arrives(ACK, 0, "late");
    assert_eq!((story.receive_all(), story.log()), (vec!["late".into()], vec![]));

    story.socket().unpin();

    assert_eq!(story.log(), ["restore", "resume", "release"]);
}

#[test]
fn a_failed_device_gives_it_back_and_a_new_ring_takes_it_again() {
    let mut story = Story::adopted_tcp();
    story.fake.world().device_has_failed = true;

    story.stack.inspect();
    story.stack.sweep_from(0);

    assert_eq!(story.reason(), Some(Reason::DeviceFailed));
    story.pass(SECOND);
    assert_eq!(story.adopt(), Adoption::Adopted);
}

#[test]
fn a_quiet_connection_goes_back_unless_it_was_asked_for() {
    for (adopt, reason) in [(Adopt::Auto, Some(Reason::Quiet)), (Adopt::Always, None)] {
        let mut story = Story::tcp(adopt);
        story.warm_up(WARM_UP);
        story.adopt();
        story
            .host
            .open_wanted_with(&mut story.fake.clone())
            .into_iter()
            .for_each(|it| story.stack.install_ring(it.1));
        story.pass(MILLISECOND);
        let mut story = story.adopted();

        story.pass(SECOND);
        assert_eq!(story.stack.sweep_from(0), None);

        assert_eq!(story.reason(), reason);
    }
}

#[test]
fn a_quiet_connection_with_a_short_keepalive_leaves_only_if_its_peer_is_alive() {
    let mut story = Story::tcp(Adopt::Auto);
    story.fake.world().keepalive =
        Some(shunt_tcp::Keepalive { idle: 5 * SECOND, interval: SECOND, probes: 2 });
    story.warm_up(WARM_UP);
    assert_eq!(story.adopt(), Adoption::Refused);
    story.stack.install_ring(story.host.open_wanted_with(&mut story.fake.clone()).unwrap().1);
    story.pass(SECOND);
    let mut story = story.adopted();

    for _ in 0..3 {
        story.pass(SECOND);
        story.stack.sweep_from(0);
    }
    assert_eq!((story.reason(), story.fake.world().sent.len()), (None, 1));

    story.segment_arrives(ACK, 0, "");
    story.stack.poll();
    story.stack.sweep_from(0);
    assert_eq!(story.reason(), Some(Reason::Quiet));
}

#[test]
fn amid_churn_a_connections_own_address_is_read_only_for_its_adoption() {
    let mut story = Story::tcp(Adopt::Always);
    // Ends in the future leave no gap, however slowly the test runs.
    (0..100).for_each(|_| story.stack.cx.churn.note_end(u64::MAX));
    story.note_connected();
    assert_eq!(story.socket().get().unwrap().local, None);

    assert_eq!(story.adopt(), Adoption::Adopted);

    assert_eq!(story.socket().get().unwrap().local.unwrap().ip(), NEAR);
}
