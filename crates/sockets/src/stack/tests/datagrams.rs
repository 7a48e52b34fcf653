//! A UDP socket's datagrams arrive once and in order, whichever path each takes.

use super::*;

/// An adopted socket whose port is steered, because the kernel has delivered a datagram to it.
pub(super) fn steered() -> Story {
    let mut story = Story::adopted_udp();
    assert!(story.fake.world().rules.is_empty());
    story.datagram_reaches_kernel("first");
    assert_eq!(story.receive_all(), ["first"]);
    assert_eq!((story.reason(), story.fake.world().rules.len()), (None, 1));
    story
}

#[test]
fn the_kernels_backlog_comes_before_what_the_ring_brings() {
    let mut story = Story::adopted_udp();
    ["1", "2", "3"].into_iter().for_each(|it| story.datagram_reaches_kernel(it));
    assert_eq!(story.receive(), Some(Ok("1".into())));

    story.datagram_reaches_ring("4");
    story.datagram_reaches_ring("5");

    assert_eq!(story.receive_all(), ["2", "3", "4", "5"]);
}

#[test]
fn a_later_datagram_through_the_kernel_does_not_overtake_the_rings() {
    let mut story = steered();
    story.datagram_reaches_ring("1");
    story.datagram_reaches_ring("2");
    story.datagram_reaches_kernel("3, in fragments");

    assert_eq!(story.receive_all(), ["1", "2", "3, in fragments"]);
}

#[test]
fn unread_datagrams_outlive_a_hand_back_and_are_not_sent_round_again() {
    let mut story = steered();
    story.datagram_reaches_ring("queued");
    story.stack.poll();
    story.datagram_reaches_ring("still on the ring");

    story.socket().hand_back(Reason::SocketOption);
    story.datagram_reaches_kernel("newer");

    assert_eq!((story.reason(), story.fake.world().rules.len()), (Some(Reason::SocketOption), 0));
    assert_eq!(story.receive_all(), ["queued", "still on the ring"]);
    assert!(!story.socket().is_adopted() && story.fake.world().injected == 0);
    assert_eq!(rustix::io::ioctl_fionread(&story.fd), Ok("newer".len() as u64));
}

#[test]
fn the_kernel_sends_the_first_datagram_to_a_destination_and_a_batch_has_one_doorbell() {
    let mut story = Story::adopted_udp();
    let name =
        crate::request::Name { ip: FAR.into(), scope: 0, port: 7, family: libc::AF_INET as u16 };
    let (to, to_len) = name.to_c();
    let vectors = [&b"in "[..], b"three ", b"pieces"].map(std::io::IoSlice::new);
    // SAFETY: the vectors and the address outlive each request.
    let request = |pieces| unsafe {
        SendRequest::from_vectors(vectors.as_ptr().cast(), pieces, 0)
            .with_destination(to.as_ptr().cast(), to_len as u32)
    };
    assert_eq!(story.attempt(&mut request(1)), Progress::Kernel);
    story.warm_up(1);

    let mut messages = [1, 2, 3].map(|pieces| {
        let mut message = message_of(vectors.as_ptr().cast(), pieces);
        message.msg_hdr.msg_name = to.as_ptr().cast_mut().cast();
        message.msg_hdr.msg_namelen = to_len as u32;
        message
    });
    // SAFETY: all that the messages point at outlives the batch.
    story.socket().send_batch(&mut unsafe { Batch::new(messages.as_mut_ptr(), 3, 0) });

    let lengths = messages.map(|it| it.msg_len);
    let world = story.fake.world();
    let payloads: Vec<_> = world.sent.iter().map(|frame| &frame[42..]).collect();
    assert_eq!(payloads, [&b"in "[..], b"in three ", b"in three pieces"]);
    assert_eq!((lengths, world.doorbells), ([3, 9, 15], 1));
}
