//! Frames that wait on the ring for their reader, bursts of segments, and batches.

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLET, EPOLLIN};

use super::datagrams::steered;
use super::*;

/// Has a message reach the ring.
type Arrives = fn(&mut Story, &str);

/// A connection and a UDP socket that have each had a message, and how their next ones arrive.
fn both() -> [(Story, Arrives); 2] {
    let all: [(_, Arrives); 2] = [
        (Story::adopted_tcp(), |story, payload| story.segment_arrives(ACK, 0, payload)),
        (steered(), Story::datagram_reaches_ring),
    ];
    all.map(|(mut story, arrives)| {
        arrives(&mut story, "earlier");
        assert_eq!(story.receive_all(), ["earlier"]);
        (story, arrives)
    })
}

fn frames_taken(story: &mut Story) -> u64 {
    story.stack.cx.rings.ring(0).unwrap().counters().rx_packets.get()
}

#[test]
fn a_lone_frame_is_reported_and_stays_on_the_ring_for_its_reader() {
    for (mut story, arrives) in both() {
        let (set, before) = (Set::new(), frames_taken(&mut story));
        set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN).unwrap();
        arrives(&mut story, "lone");

        assert_eq!((set.ready(&mut story).0, frames_taken(&mut story)), (1, before));

        assert_eq!(story.receive(), Some(Ok("lone".into())));
        assert_eq!(story.socket().readiness().unwrap() & EPOLLIN as u32, 0);
        assert_eq!(set.ready(&mut story).0, 0);
    }
}

#[test]
fn each_arrival_is_one_edge_whoever_takes_its_frame() {
    for (mut story, arrives) in both() {
        let set = Set::new();
        set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN | EPOLLET).unwrap();
        let edges = |story: &mut Story| [(); 3].map(|()| set.ready(story).0);

        arrives(&mut story, "taken by the next poll");
        assert_eq!(edges(&mut story), [1, 0, 0]);
        story.receive_all();

        arrives(&mut story, "taken by the reader");
        assert_eq!(set.ready(&mut story).0, 1);
        story.receive();
        arrives(&mut story, "taken together");
        assert_eq!(set.ready(&mut story).0, 1);
        arrives(&mut story, "with this");
        assert_eq!(edges(&mut story), [1, 0, 0]);
    }
}

#[test]
fn an_entry_that_is_armed_after_the_announcement_still_fires() {
    for (mut story, arrives) in both() {
        let set = Set::new();
        set.control(&mut story, EPOLL_CTL_ADD, 0).unwrap();
        arrives(&mut story, "data");
        assert_eq!(set.ready(&mut story).0, 0);

        set.control(&mut story, EPOLL_CTL_MOD, EPOLLIN | EPOLLET).unwrap();

        assert_eq!([(); 2].map(|()| set.ready(&mut story).0), [1, 0]);
    }
}

#[test]
fn a_bare_acknowledgement_makes_nothing_readable() {
    let [(mut story, arrives), _] = both();
    let set = Set::new();
    set.control(&mut story, EPOLL_CTL_ADD, EPOLLIN).unwrap();
    story.send(b"sent");
    story.segment_arrives(ACK, 4, "");
    assert_eq!(set.ready(&mut story).0, 0);
    arrives(&mut story, "");
    assert_eq!(set.ready(&mut story).0, 0);
}

#[test]
fn an_announced_datagram_outlives_a_hand_back() {
    let [_, (mut story, arrives)] = both();
    arrives(&mut story, "announced");
    story.stack.poll_for_readiness();

    story.socket().hand_back(Reason::SocketOption);

    assert_eq!(story.receive_all(), ["announced"]);
}

#[test]
fn a_burst_is_read_in_order_whatever_the_readers_room() {
    let segments = ["a", "b", "c", "d", "e"].map(|letter| letter.repeat(600));
    for (room, is_polled_first) in [(4000, false), (3000, false), (1900, false), (4000, true)] {
        let [(mut story, arrives), _] = both();
        segments.iter().for_each(|segment| arrives(&mut story, segment));
        if is_polled_first {
            story.stack.poll_for_readiness();
        }

        let mut buffer = vec![0_u8; room];
        // SAFETY: the buffer outlives the request.
        let mut request = unsafe { RecvRequest::new(buffer.as_mut_ptr().cast(), room, 0) };
        assert_eq!(story.attempt(&mut request), Progress::Done(Ok(room.min(3000))));

        buffer.truncate(3000);
        let all = String::from_utf8(buffer).unwrap() + &story.receive_all().concat();
        assert_eq!(all, segments.concat());
    }
}

#[test]
fn a_batch_takes_the_queue_and_then_the_ring_and_stops_at_a_datagram_that_does_not_fit() {
    let [_, (mut story, arrives)] = both();
    arrives(&mut story, "queued");
    story.stack.poll();
    ["on ring", "this one is too long", "last"].iter().for_each(|it| arrives(&mut story, it));
    let mut buffers = [[b' '; 8]; 4];
    let vectors = buffers.each_mut().map(|buffer| {
        let (first, second) = buffer.split_at_mut(3);
        [first, second]
            .map(|it| libc::iovec { iov_base: it.as_mut_ptr().cast(), iov_len: it.len() })
    });
    let mut messages = vectors.each_ref().map(|it| message_of(it.as_ptr(), 2));

    // SAFETY: all that the messages point at outlives the batch.
    story.socket().receive_batch(&mut unsafe { Batch::new(messages.as_mut_ptr(), 4, 0) });

    assert_eq!(messages.map(|it| it.msg_len), [6, 7, 0, 0]);
    assert_eq!(buffers[..2].as_flattened(), b"queued  on ring ");
    assert_eq!(story.receive_all(), ["this one is too long", "last"]);
}

/// A control message with one `int`.
#[repr(C)]
struct Control(libc::cmsghdr, i32);

fn message_to(vector: &libc::iovec, to: &libc::sockaddr_in) -> libc::mmsghdr {
    let mut message = message_of(vector, 1);
    message.msg_hdr.msg_name = std::ptr::from_ref(to).cast_mut().cast();
    message.msg_hdr.msg_namelen = size_of_val(to) as u32;
    message
}

fn far_port(port: u16) -> libc::sockaddr_in {
    let sin_addr = libc::in_addr { s_addr: u32::from_ne_bytes([10, 0, 0, 2]) };
    libc::sockaddr_in {
        sin_family: libc::AF_INET as u16,
        sin_port: port.to_be(),
        sin_addr,
        sin_zero: [0; 8],
    }
}

/// The kernel sends the first message of its kind, and the slow path the second.
fn introduce(story: &mut Story, header: &libc::msghdr) {
    // SAFETY: the callers keep all that the header points at.
    let request = || unsafe { SendRequest::from_message(header, 0) };
    assert_eq!(story.attempt(&mut request()), Progress::Kernel);
    story.warm_up(1);
    assert!(matches!(story.attempt(&mut request()), Progress::Done(Ok(_))));
    story.fake.world().sent.clear();
}

#[test]
fn each_datagram_of_a_batch_goes_to_its_own_destination() {
    let (mut story, ends) = (Story::adopted_udp(), [7, 8].map(far_port));
    let vector = libc::iovec { iov_base: c"x".as_ptr().cast_mut().cast(), iov_len: 1 };
    ends.iter().for_each(|to| introduce(&mut story, &message_to(&vector, to).msg_hdr));
    let mut messages = [0, 0, 1, 0, 1, 1].map(|end| message_to(&vector, &ends[end]));

    // SAFETY: all that the messages point at outlives the batch.
    story.socket().send_batch(&mut unsafe { Batch::new(messages.as_mut_ptr(), 6, 0) });

    let ports: Vec<_> = story.fake.world().sent.iter().map(|frame| frame[37]).collect();
    assert_eq!(ports, [7, 7, 8, 7, 8, 8]);
}

#[test]
fn the_fast_path_heeds_a_control_message_for_one_datagram_only() {
    let (mut story, to) = (Story::adopted_udp(), far_port(7));
    let vector = libc::iovec { iov_base: c"x".as_ptr().cast_mut().cast(), iov_len: 1 };
    let mut control = Control(
        libc::cmsghdr { cmsg_len: 20, cmsg_level: libc::SOL_IP, cmsg_type: libc::IP_TOS },
        0x10,
    );
    let [plain, mut marked] = [message_to(&vector, &to).msg_hdr; 2];
    (marked.msg_control, marked.msg_controllen) = ((&raw mut control).cast(), size_of::<Control>());
    [plain, marked].iter().for_each(|header| introduce(&mut story, header));

    for header in [marked, plain, marked] {
        // SAFETY: all that the header points at outlives the call.
        let fast =
            unsafe { SendRequest::fast_path_of::<ANY_COUNT>(&header, 0, &mut story.socket()) };
        assert_eq!(fast, FastPath::Done(1));
    }

    let classes: Vec<_> = story.fake.world().sent.iter().map(|frame| frame[15]).collect();
    assert_eq!(classes, [0x10, 0, 0x10]);
}

#[test]
fn each_datagram_gets_its_own_class_and_port_however_many_are_in_use() {
    const CLASSES: i32 = 40;
    let (mut story, ends) = (Story::adopted_udp(), [7, 8].map(far_port));
    let vector = libc::iovec { iov_base: c"x".as_ptr().cast_mut().cast(), iov_len: 1 };
    let header = libc::cmsghdr { cmsg_len: 20, cmsg_level: libc::SOL_IP, cmsg_type: libc::IP_TOS };
    let controls: Vec<_> = (0..CLASSES).map(|class| Control(header, class)).collect();
    let message = |(class, end): (usize, usize)| {
        let mut message = message_to(&vector, &ends[end]);
        message.msg_hdr.msg_control = std::ptr::from_ref(&controls[class]).cast_mut().cast();
        message.msg_hdr.msg_controllen = 20;
        message
    };
    let all: Vec<_> = (0..controls.len()).flat_map(|class| [(class, 0), (class, 1)]).collect();
    all.iter().for_each(|&it| introduce(&mut story, &message(it).msg_hdr));
    let order: Vec<_> = all.iter().rev().chain(&all).copied().collect();
    let mut messages: Vec<_> = order.iter().copied().map(message).collect();

    // SAFETY: all that the messages point at outlives the calls.
    unsafe {
        let latest = &messages[1].msg_hdr;
        let fast = SendRequest::fast_path_of::<WITH_CONTROLS>(latest, 0, &mut story.socket());
        assert_eq!((fast, story.fake.world().sent.drain(..).len()), (FastPath::Done(1), 1));
        story.socket().send_batch(&mut Batch::new(messages.as_mut_ptr(), order.len(), 0));
    }

    let world = story.fake.world();
    let sent = world.sent.iter().map(|frame| (frame[15].into(), usize::from(frame[37]) - 7));
    assert_eq!(sent.collect::<Vec<_>>(), order);
}

/// What the fast path of a `recvmsg` gives: the payload, and the kind and value of each message.
fn receive_with_controls(story: &mut Story) -> (Vec<u8>, Vec<(i32, Vec<u8>)>) {
    let (mut buffer, mut control) = ([0_u8; 20], [0_u8; 100]);
    let vector = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut header = message_of(&vector, 1).msg_hdr;
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
    // SAFETY: all that the header points at outlives the call.
    let fast =
        unsafe { RecvRequest::fast_path_of::<WITH_CONTROLS>(&mut header, 0, &mut story.socket()) };
    let FastPath::Done(len) = fast else { panic!("the fast path ended with {fast:?}") };
    let messages = crate::request::control_messages(&control[..header.msg_controllen]).flatten();
    (buffer[..len].into(), messages.map(|(_, kind, value)| (kind, value.into())).collect())
}

#[test]
fn the_fast_path_gives_control_messages_from_the_ring_and_from_the_queue() {
    for (is_stamped, is_queued) in [(false, false), (false, true), (true, false), (true, true)] {
        let story = Story::udp();
        let set = |level, name, on| shunt_sys::option::set(story.fd.as_fd(), level, name, on);
        set(libc::SOL_IP, libc::IP_RECVTTL, 1).unwrap();
        set(libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, is_stamped.into()).unwrap();
        let mut story = story.adopted();
        story.datagram_reaches_kernel("first");
        story.receive_all();
        story.datagram_reaches_ring("second");
        story.receive_all();
        let before = shunt_sys::realtime_nanos();
        story.datagram_reaches_ring("third");
        if is_queued {
            story.stack.poll();
        }

        let (payload, mut messages) = receive_with_controls(&mut story);

        assert_eq!(payload, b"third");
        assert_eq!(messages.pop(), Some((libc::IP_TTL, 64_i32.to_ne_bytes().into())));
        assert_eq!(messages.len(), usize::from(is_stamped));
        for (kind, time) in messages {
            let seconds = u64::from_ne_bytes(*time.first_chunk().unwrap());
            let around = before / 1_000_000_000 - 1..=shunt_sys::realtime_nanos() / 1_000_000_000;
            assert!(kind == libc::SCM_TIMESTAMPNS && around.contains(&seconds), "{kind}: {time:?}");
        }
    }
}

#[test]
fn the_fast_path_reads_what_a_poll_has_queued_and_a_connection_has_no_control_messages() {
    for (mut story, arrives) in both() {
        arrives(&mut story, "queued");
        story.stack.poll();

        assert_eq!(receive_with_controls(&mut story), (b"queued".into(), vec![]));
        assert!(story.receive_all().is_empty());
    }
}

#[test]
fn a_read_with_room_to_spare_gets_the_ring_s_bytes_behind_the_queued_ones() {
    let [(mut story, arrives), _] = both();
    arrives(&mut story, "queued, ");
    story.stack.poll();
    arrives(&mut story, "and on the ring");

    assert_eq!(story.receive_all(), ["queued, and on the ring"]);
}

#[test]
fn two_pieces_leave_as_one_segment_wherever_they_lie_in_the_send_ring() {
    let (mut story, mut sent) = (Story::adopted_tcp(), 0);
    for round in 0..100 {
        let bytes: Vec<_> = (0..67).map(|it| it + round).collect();
        let vectors = [&bytes[..9], &bytes[9..]].map(std::io::IoSlice::new);
        let header = message_of(vectors.as_ptr().cast(), 2).msg_hdr;
        // SAFETY: all that the header points at outlives the call.
        let request = unsafe { SendRequest::exactly::<2>(&header, 0) };

        assert_eq!(story.attempt(&mut request.unwrap()), Progress::Done(Ok(bytes.len())));

        assert_eq!(story.sent_bytes(), bytes);
        sent += bytes.len() as u32;
        story.segment_arrives(ACK, sent, "");
        story.stack.poll();
    }
}
