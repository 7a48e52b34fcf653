//! A ring that slows the kernel closes once that has been found to be faster for all its sockets.

use super::*;

fn rings_after_a_while(story: &mut Story) -> usize {
    story.pass(SECOND);
    story.stack.inspect();
    story.serve();
    story.stack.cx.rings.iter().count()
}

#[test]
fn a_ring_closes_after_a_crowded_socket_has_left_and_opens_for_its_return() {
    for (reason, rings) in [(Reason::Quiet, 1), (Reason::Crowded, 0)] {
        let mut story = Story::adopted_tcp();

        story.socket().hand_back(reason);

        assert_eq!(rings_after_a_while(&mut story), rings);
        story.pass(20 * SECOND);
        assert_eq!((story.adopt(), rings_after_a_while(&mut story)), (Adoption::Adopted, 1));
    }
}

#[test]
fn a_ring_that_is_wanted_again_and_again_closes_ever_later() {
    let mut story = Story::adopted_tcp();

    let rings = [(); 4].map(|()| {
        story.socket().hand_back(Reason::Crowded);
        let rings = rings_after_a_while(&mut story);
        story.pass(100 * SECOND);
        assert_eq!(story.adopt(), Adoption::Adopted);
        rings
    });

    assert_eq!(rings, [0, 0, 0, 1]);
}

#[test]
fn a_ring_stays_for_another_connection_or_for_a_socket_that_only_sends() {
    for mut story in [Story::adopted_tcp(), Story::adopted_udp()] {
        let stays = story.id;
        let _ends = story.turn_to_new_connection();

        story.socket().hand_back(Reason::Crowded);

        assert_eq!((rings_after_a_while(&mut story), story.stack.is_adopted(stays)), (1, true));
    }
}
