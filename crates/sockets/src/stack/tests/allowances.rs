//! Which connections may make calls without the stack's lock, and what ends that.

use super::*;

fn allowance() -> &'static Allowance {
    Box::leak(Box::default())
}

/// A busy connection that has been handed back for `reason`.
fn handed_back(reason: Reason) -> Story {
    let mut story = Story::adopted_tcp();
    story.socket().hand_back(reason);
    story.warm_up(100);
    story
}

#[test]
fn only_a_busy_connection_that_will_stay_on_the_kernel_gets_an_allowance() {
    let disabled = |mut story: Story, messages| {
        story.socket().disable(Reason::Stdio);
        story.warm_up(messages);
        story
    };
    let stories = [
        (handed_back(Reason::Crowded), true),
        (disabled(Story::tcp(Adopt::Auto), 100), true),
        (disabled(Story::tcp(Adopt::Auto), 10), false),
        (disabled(Story::udp(), 100), false),
        (handed_back(Reason::Bulk), false),
        (Story::adopted_tcp(), false),
    ];

    for (index, (mut story, is_allowed)) in stories.into_iter().enumerate() {
        assert_eq!(story.socket().allow(allowance()), is_allowed, "story {index}");
    }
}

#[test]
fn a_call_without_the_lock_holds_off_the_adoption_which_ends_the_allowance() {
    let (mut story, allowance) = (handed_back(Reason::Crowded), allowance());
    assert!(story.socket().allow(allowance));
    let call = allowance.begin().unwrap();
    story.pass(20 * SECOND);

    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::Busy)));

    assert!(allowance.begin().is_none() && !story.socket().allow(allowance));
    call.end();
    assert_eq!(story.adopt(), Adoption::Adopted);
}

#[test]
fn an_allowance_ends_with_a_close_and_in_a_forked_child() {
    let close =
        |story: &mut Story| story.stack.socket(story.id).remove_descriptor(story.fd.as_raw_fd());
    let fork = |story: &mut Story| story.socket().get().unwrap().reset_after_fork();
    for end in [close, fork] {
        let (mut story, allowance) = (handed_back(Reason::Crowded), allowance());
        assert!(story.socket().allow(allowance));

        end(&mut story);

        assert!(allowance.begin().is_none());
        assert!(handed_back(Reason::Crowded).socket().allow(allowance));
    }
}
