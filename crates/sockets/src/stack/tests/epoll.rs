//! An epoll entry is served by exactly one of Shunt and the kernel.

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT};
use shunt_sys::Errno;

use super::*;

#[test]
fn an_entry_moves_with_its_socket() {
    let (mut story, set) = (Story::tcp(Adopt::Always), Set::new());
    set.control(&mut story, EPOLL_CTL_ADD, EPOLLOUT).unwrap();
    assert_eq!(set.ready(&mut story), (0, 1));

    assert_eq!(story.adopt(), Adoption::Adopted);
    assert_eq!(set.ready(&mut story), (1, 0));

    story.socket().hand_back(Reason::Splice);
    assert_eq!(set.ready(&mut story), (0, 1));
}

#[test]
fn level_edge_and_one_shot_entries_fire_as_the_kernels_do() {
    // The events at: an arrival, no change, another arrival, and arming it again.
    for (mode, expected) in
        [(0, [1, 1, 1, 1]), (EPOLLET, [1, 0, 1, 1]), (EPOLLONESHOT, [1, 0, 0, 1])]
    {
        let (mut story, set) = (Story::adopted_tcp(), Set::new());
        set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN | mode).unwrap();
        assert_eq!(set.ready(&mut story), (0, 0));

        let seen = [0, 1, 2, 3].map(|step| {
            match step {
                0 | 2 => story.segment_arrives(ACK, 0, "data"),
                3 => _ = set.control(&mut story, EPOLL_CTL_MOD, EPOLLIN | mode).unwrap(),
                _ => {}
            }
            set.ready(&mut story).0
        });

        assert_eq!(seen, expected, "mode {mode:#x}");
        story.receive_all();
        assert_eq!(set.ready(&mut story), (0, 0));
    }
}

#[test]
fn mistakes_get_the_kernels_errors() {
    let (mut story, set) = (Story::adopted_tcp(), Set::new());
    assert_eq!(set.control(&mut story, EPOLL_CTL_MOD, EPOLLIN), Err(Errno::NOENT));
    assert_eq!(set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN), Ok(0));
    assert_eq!(set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN), Err(Errno::EXIST));
    assert_eq!(set.control(&mut story, EPOLL_CTL_DEL, 0), Ok(0));
    assert_eq!(set.control(&mut story, EPOLL_CTL_DEL, 0), Err(Errno::NOENT));
}

#[test]
fn a_one_shot_entry_that_the_kernel_may_have_fired_delays_adoption_until_it_is_armed_again() {
    let (mut story, set) = (Story::tcp(Adopt::Always), Set::new());
    set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN | EPOLLONESHOT).unwrap();

    assert!(!story.socket().is_due(Occasion::Receiving));
    assert_eq!(story.socket().adopt(Occasion::Rearming), Adoption::AwaitRing);
    story.serve();
    assert_eq!(story.socket().adopt(Occasion::Rearming), Adoption::Adopted);
}

#[test]
fn the_kernels_set_reports_the_datagrams_that_only_shunt_has() {
    let (mut story, set) = (Story::adopted_udp(), Set::new());
    story.datagram_reaches_kernel("first");
    story.receive_all();
    set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN).unwrap();
    story.datagram_reaches_ring("unread");

    set.set.expose();
    story.socket().yield_to_holders();

    assert_eq!((set.ready(&mut story), story.reason()), ((0, 1), Some(Reason::Epoll)));
    assert_eq!(story.receive_all(), ["unread"]);
    assert_eq!(set.ready(&mut story), (0, 0));
}

#[test]
fn a_non_blocking_connection_is_adopted_only_once_its_waiter_is_known() {
    let mut story = Story::tcp(Adopt::Always);
    rustix::io::ioctl_fionbio(&story.fd, true).unwrap();
    assert_eq!((story.adopt(), story.reason()), (Adoption::Refused, Some(Reason::UnseenWaiter)));

    let set = Set::new();
    set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN).unwrap();

    assert_eq!(story.adopt(), Adoption::Adopted);
}

#[test]
fn a_set_whose_members_have_all_gone_back_is_waited_on_in_the_kernel_until_one_is_due() {
    let (mut story, set) = (Story::adopted_tcp(), Set::new());
    let direct_wait = || {
        let mut events = [MaybeUninit::uninit(); 4];
        set.set.wait(set.fd.as_raw_fd(), &mut events, std::time::Duration::from_millis(1))
    };
    let first_of_many = || (0..100).find_map(|_| direct_wait());
    set.control(&mut story, EPOLL_CTL_ADD, EPOLLOUT).unwrap();
    assert_eq!((set.set.stacks(), first_of_many()), (1, None));

    story.socket().hand_back(Reason::Splice);
    assert_eq!((set.set.stacks(), first_of_many()), (0, Some(Ok(1))));

    assert!(!set.set.recall_waiters());
    assert_eq!(direct_wait(), None);
    story.pass(SECOND);
    assert_eq!((story.adopt(), set.set.stacks()), (Adoption::Adopted, 1));
    set.control(&mut story, EPOLL_CTL_DEL, 0).unwrap();
    assert_eq!(set.set.stacks(), 0);
}
