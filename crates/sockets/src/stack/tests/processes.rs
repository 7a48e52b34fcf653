//! A socket that a forked child or a spawned program holds too.

use rustix::process::{Pid, WaitOptions, waitpid};

use super::*;
use crate::Heirs;

/// Forks, and returns what `in_child` says of the child's copy of the socket.
fn fork(story: &mut Story, in_child: impl FnOnce(&mut SocketHandle<'_>) -> bool) -> bool {
    story.stack.share_sockets(&Sharing::new(story.host));
    let mut host = story.host.hold();
    // SAFETY: the child uses only this story's own state and the allocator, and then exits.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        host.reset_after_fork();
        drop(host);
        story.stack.reset_with_kernel(Box::new(story.fake.clone()));
        // SAFETY: it never returns.
        unsafe { libc::_exit(in_child(&mut story.socket()).into()) }
    };
    drop(host);
    waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(1)
}

fn bequeath(story: &mut Story, can_wait: bool) {
    let sharing = Sharing::new(story.host);
    story.socket().bequeath(Heirs { since: 0, can_wait }, &sharing);
}

#[test]
fn a_child_that_only_holds_a_connection_costs_it_nothing() {
    let mut story = Story::adopted_tcp();

    assert!(fork(&mut story, |socket| !socket.is_adopted() && socket.is_unclaimed()));

    story.socket().yield_to_holders();
    assert_eq!((story.reason(), story.host.hand_back_requests()), (None, 0));
}

#[test]
fn a_child_that_uses_it_waits_for_the_parents_hand_back() {
    let mut story = Story::adopted_tcp();

    assert!(fork(&mut story, |socket| socket.claim().is_some()));

    assert_eq!((story.host.hand_back_requests(), story.socket().is_awaited()), (1, true));
    story.socket().yield_to_holders();
    assert_eq!((story.reason(), story.socket().is_awaited()), (Some(Reason::Shared), false));
    story.pass(SECOND);
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Shared)));
}

#[test]
fn a_child_may_use_what_its_parent_merely_holds() {
    let mut story = Story::tcp(Adopt::Always);

    assert!(fork(&mut story, |socket| {
        socket.claim().is_none() && socket.get().is_some_and(|it| it.check_privacy().is_ok())
    }));
}

#[test]
fn a_spawned_program_keeps_it_on_the_kernel_until_no_heir_is_found() {
    let mut story = Story::adopted_tcp();
    bequeath(&mut story, false);
    story.pass(SECOND);
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Inherited)));

    story.socket().inheritance().unwrap().end();
    story.pass(SECOND);

    assert_eq!(story.adopt(), Adoption::Adopted);
}

#[test]
fn a_lent_connection_stays_adopted_and_is_free_again_if_no_heir_is_found() {
    let mut story = Story::adopted_tcp();
    bequeath(&mut story, true);
    assert_eq!((story.reason(), story.socket().is_on_loan()), (None, true));

    story.socket().inheritance().unwrap().end();
    story.socket().end_loan();

    assert_eq!((story.reason(), story.socket().is_on_loan()), (None, false));
}

#[test]
fn a_loan_ends_when_it_is_overdue_or_for_an_heir_that_cannot_wait() {
    for end in [|story: &mut Story| story.socket().end_loan(), |it: &mut Story| bequeath(it, false)]
    {
        let mut story = Story::adopted_tcp();
        bequeath(&mut story, true);

        end(&mut story);

        story.pass(SECOND);
        assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Inherited)));
    }
}

#[test]
fn a_udp_socket_is_never_lent() {
    let mut story = Story::adopted_udp();
    bequeath(&mut story, true);
    assert!(!story.socket().is_adopted());
}

#[test]
fn the_end_of_the_process_hands_everything_back_and_adopts_nothing_more() {
    let mut story = Story::adopted_tcp();
    story.send(b"last words");

    story.host.stop(Reason::Exiting);
    story.stack.release_all();

    assert_eq!(story.fake.world().rebuilt, Some((Vec::new(), b"last words".to_vec())));
    story.pass(SECOND);
    assert_eq!(story.adopt(), Adoption::Refused);
}
