//! Both ends of a loopback connection, in one process.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType, sockopt,
};
use shunt_local::{
    Address, CAPACITY, Doorbell, End, Meeting, Mishap, Peer, ReaderState, Refusal, Segment, Side,
    Strays, meeting_place,
};
use shunt_netlink::Diagnostics;
use shunt_sys::Errno;

/// The host's end comes first.
fn connection(listen: &str, connect: &str) -> [TcpStream; 2] {
    let listener = TcpListener::bind((listen, 0)).unwrap();
    let client = TcpStream::connect((connect, listener.local_addr().unwrap().port())).unwrap();
    let mut both = [client, listener.accept().unwrap().0];
    both.sort_by_key(|it| it.peer_addr().unwrap().port());
    both
}

fn ends(socket: &TcpStream) -> [std::net::SocketAddr; 2] {
    [socket.local_addr().unwrap(), socket.peer_addr().unwrap()]
}

fn peer_of(socket: &TcpStream) -> Result<Peer, Refusal> {
    Peer::find(&mut Diagnostics::open().unwrap(), ends(socket))
}

/// Both meetings, once they are in contact.
fn contact(sockets: &[TcpStream; 2]) -> [Meeting; 2] {
    let [mut host, mut guest] = sockets.each_ref().map(|it| Meeting::begin(ends(it)).unwrap());
    assert_eq!(host.make_contact(|| panic!("nobody has come")), Ok(false));
    assert_eq!(guest.make_contact(|| peer_of(&sockets[1])), Ok(true));
    assert_eq!(host.make_contact(|| peer_of(&sockets[0])), Ok(true));
    [host, guest]
}

fn two_ends(file: impl AsFd) -> [End; 2] {
    [Side::Host, Side::Guest].map(|side| End::new(Segment::map(file.as_fd()).unwrap(), side))
}

fn write(end: &mut End, bytes: &[u8]) -> ReaderState {
    assert!(end.writer().reserve(bytes.len(), CAPACITY));
    end.writer().put(bytes);
    end.writer().publish()
}

fn read(end: &mut End, len: usize) -> Vec<u8> {
    let unread = end.reader().look();
    let bytes = end.reader().bytes(&unread, len).concat();
    assert!(end.reader().consume(&unread, len));
    bytes
}

#[test]
fn the_ends_meet_in_every_family_and_learn_how_to_wake_each_other() {
    for (listen, connect) in [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::", "127.0.0.1")] {
        let (sockets, doorbell) = (connection(listen, connect), Doorbell::open().unwrap());
        let [mut host, mut guest] = contact(&sockets);

        assert!(guest.advance(sockets[1].as_fd(), doorbell.address(2)).unwrap().is_none());
        let mut host = host.advance(sockets[0].as_fd(), doorbell.address(1)).unwrap().unwrap();
        let mut guest = guest.advance(sockets[1].as_fd(), doorbell.address(2)).unwrap().unwrap();

        guest.end.reader().sleep();
        assert_eq!(write(&mut host.end, b"one"), ReaderState::Asleep);
        assert_eq!(write(&mut host.end, b"two"), ReaderState::Polling);
        assert_eq!(read(&mut guest.end, 9), b"onetwo");
        [host.peer, guest.peer].iter().for_each(|peer| doorbell.ring(peer).unwrap());
        let mut tokens = Vec::new();
        assert!(doorbell.take(|token| tokens.push(token)));
        assert_eq!(tokens, [2, 1]);
    }
}

#[test]
fn a_guest_that_holds_another_socket_gets_nothing() {
    let (sockets, others) = (connection("::1", "::1"), connection("::1", "::1"));
    let [mut host, mut guest] = contact(&sockets);

    guest.advance(others[1].as_fd(), Address::default()).unwrap();

    assert_eq!(host.advance(sockets[0].as_fd(), Address::default()).err(), Some(Refusal::Unproven));
    drop(host);
    assert_eq!(guest.advance(others[1].as_fd(), Address::default()).err(), Some(Refusal::Left));
}

#[test]
fn a_listener_is_not_taken_for_the_other_end() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let ends = ["127.0.0.1:9".parse().unwrap(), listener.local_addr().unwrap()];

    assert_eq!(Peer::find(&mut Diagnostics::open().unwrap(), ends), Err(Refusal::NoPeer));
}

#[test]
fn memory_cannot_shrink_and_is_not_mapped_if_it_could() {
    let sealed = Segment::create().unwrap();
    assert_eq!(ftruncate(&sealed, 0), Err(Errno::PERM));

    let unsealed = memfd_create(c"test", MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, fstat(&sealed).unwrap().st_size as u64).unwrap();

    assert_eq!(Segment::map(unsealed.as_fd()).err(), Some(Errno::PROTO));
}

#[test]
fn a_full_ring_fits_into_a_socket_with_any_send_buffer() {
    for size in [None, Some(1), Some(20_000), Some(300_000)] {
        let [sender, mut receiver] = connection("127.0.0.1", "127.0.0.1");
        size.inspect(|&it| sockopt::set_socket_send_buffer_size(&sender, it).unwrap());
        let [mut end, _] = two_ends(Segment::create().unwrap());
        let bytes: Vec<_> = (0..end.resume(sender.as_fd()).unwrap()).map(|at| at as u8).collect();
        write(&mut end, &bytes);

        assert_eq!(end.give_back(sender.as_fd()), Ok(bytes.len()));

        let mut got = vec![0; bytes.len()];
        receiver.read_exact(&mut got).unwrap();
        assert!(got == bytes);
    }
}

#[test]
fn a_successor_finishes_a_take_back_that_was_cut_short_anywhere() {
    for done in 0..=4 {
        let [mut sender, mut receiver] = connection("127.0.0.1", "127.0.0.1");
        let file = Segment::create().unwrap();
        let [mut end, mut peer] = two_ends(&file);
        end.resume(sender.as_fd()).unwrap();
        write(&mut end, b"abcdef");
        assert_eq!(read(&mut peer, 2), b"ab");
        let taken = end.writer().take_back(shunt_local::accepted(sender.as_fd())).concat();
        sender.write_all(&taken[..done]).unwrap();

        let [mut successor, _] = two_ends(&file);
        successor.give_back_for_program(sender.as_fd());

        drop(sender);
        let mut got = Vec::new();
        receiver.read_to_end(&mut got).unwrap();
        assert_eq!((&got[..], peer.reader().look().is_pending()), (&b"cdef"[..], false));
    }
}

#[test]
fn a_reader_finishes_a_take_back_whose_writer_has_no_successor() {
    for (done, sender_is_host) in (0..=4).flat_map(|done| [(done, true), (done, false)]) {
        let mut sockets = connection("127.0.0.1", "127.0.0.1");
        sockets.rotate_left(sender_is_host.into());
        let [mut sender, mut receiver] = sockets;
        let [mut end, mut peer] = two_ends(Segment::create().unwrap());
        // An earlier take-back, which is complete.
        end.resume(sender.as_fd()).unwrap();
        write(&mut end, b"ab");
        end.give_back(sender.as_fd()).unwrap();
        receiver.read_exact(&mut [0; 2]).unwrap();
        while end.resume(sender.as_fd()).is_none() {
            std::thread::yield_now();
        }
        write(&mut end, b"cdef");
        let taken = end.writer().take_back(shunt_local::accepted(sender.as_fd())).concat();
        sender.write_all(&taken[..done]).unwrap();
        assert!(!peer.is_stranded(receiver.as_fd()));
        assert!(peer.reader().look().is_returning(), "the writer may yet finish");
        drop(sender);
        let mut got = Vec::new();
        receiver.read_to_end(&mut got).unwrap();

        assert_eq!(peer.is_stranded(receiver.as_fd()), done < 4);

        let unread = peer.reader().look();
        got.extend(peer.reader().bytes(&unread, 9).concat());
        assert_eq!((&got[..], unread.is_returning()), (&b"cdef"[..], false));
    }
}

#[test]
fn bytes_stay_in_the_ring_once_the_socket_cannot_send() {
    let [sender, _receiver] = connection("127.0.0.1", "127.0.0.1");
    let [mut end, mut peer] = two_ends(Segment::create().unwrap());
    write(&mut end, b"question");
    sender.shutdown(std::net::Shutdown::Write).unwrap();

    assert_eq!(end.give_back(sender.as_fd()), Ok(0));

    assert_eq!(read(&mut peer, 99), b"question");
}

#[test]
fn an_idle_connection_keeps_three_pages() {
    let (file, page) = (Segment::create().unwrap(), rustix::param::page_size());
    let [mut host, mut guest] = two_ends(&file);
    for len in [CAPACITY, 100].into_iter().chain([64; 10_000]) {
        for _ in 0..2 {
            write(&mut host, &vec![1; len]);
            read(&mut guest, len);
            if len == 100 {
                host.trim();
            }
            std::mem::swap(&mut host, &mut guest);
        }
    }

    assert_eq!(fstat(&file).unwrap().st_blocks as usize * 512, 3 * page);
}

#[test]
fn a_peer_that_never_answers_its_doorbell_costs_no_other_a_wake_up() {
    let [own, deaf, other] = [(); 3].map(|()| Doorbell::open().unwrap());
    (0..1000).for_each(|token| own.ring(&deaf.address(token)).unwrap());

    own.ring(&other.address(7)).unwrap();

    let mut tokens = Vec::new();
    assert!(other.take(|token| tokens.push(token)) && tokens == [7]);
    assert!(!deaf.take(|_| {}), "it must learn that it has missed some");
}

/// Waits until the peer's FIN or reset has come.
fn await_end(socket: &TcpStream) {
    let mut entry = [rustix::event::PollFd::new(socket, rustix::event::PollFlags::RDHUP)];
    rustix::event::poll(&mut entry, None).unwrap();
}

#[test]
fn a_dead_peers_bytes_are_replayed_into_the_same_socket_with_its_ending() {
    let families = [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::", "127.0.0.1")];
    for ((listen, connect), variant) in
        families.into_iter().flat_map(|it| (0..4).map(move |n| (it, n)))
    {
        let (mut sockets, resets) = (connection(listen, connect), variant >= 2);
        sockets.rotate_left(variant % 2);
        let [mut sender, mut receiver] = sockets;
        let [mut end, mut peer] = two_ends(Segment::create().unwrap());
        // Linux too loses what a reset finds unsent, so that case fits in the first window.
        let len = if resets { 10_000 } else { CAPACITY };
        let bytes: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
        sender.write_all(&bytes[..1000]).unwrap();
        while end.resume(sender.as_fd()).is_none() {
            std::thread::yield_now();
        }
        write(&mut end, &bytes[1000..]);
        drop(sender);
        await_end(&receiver);
        assert!(peer.is_stranded(receiver.as_fd()));

        peer.replay(receiver.as_fd(), resets).unwrap();

        let mut got = Vec::new();
        let ending = receiver.read_to_end(&mut got).err().map(|it| it.kind());
        assert_eq!((got == bytes, ending), (true, resets.then_some(ErrorKind::ConnectionReset)));
    }
}

#[test]
fn bytes_that_were_written_past_the_ring_are_not_overtaken_by_a_take_back() {
    let [mut sender, receiver] = connection("127.0.0.1", "127.0.0.1");
    let [mut end, mut peer] = two_ends(Segment::create().unwrap());
    end.resume(sender.as_fd()).unwrap();
    write(&mut end, b"first");
    sender.write_all(b"second").unwrap();
    receiver.peek(&mut [0]).unwrap();

    assert_eq!(end.give_back(sender.as_fd()), Err(Mishap::Strays(Strays::Unordered)));

    await_end(&receiver);
    assert_eq!(peer.replay(receiver.as_fd(), false), Err(Errno::CONNRESET));
    assert_eq!((&receiver).read(&mut [0; 9]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

/// A socket whose last `close` waits until its other end, which comes second, has closed.
fn lingering() -> [TcpStream; 2] {
    let [mut socket, other] = connection("127.0.0.1", "127.0.0.1");
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 1 << 16]).is_ok() {}
    sockopt::set_socket_linger(&socket, Some(Duration::from_secs(60))).unwrap();
    [socket, other]
}

#[test]
fn a_descriptor_that_is_slow_to_close_holds_up_no_meeting() {
    // The host has not accepted, has accepted or has received; the slow one is in the first message or not.
    for (steps, earlier) in (0..3).flat_map(|steps| (0..3).map(move |earlier| (steps, earlier))) {
        let (sockets, [slow, other]) = (connection("::1", "::1"), lingering());
        let mut host = Meeting::begin(ends(&sockets[0])).unwrap();
        let guest = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&guest, &meeting_place(ends(&sockets[0])).unwrap().1).unwrap();
        (0..earlier).for_each(|_| _ = net::send(&guest, &[], SendFlags::empty()).unwrap());
        {
            let (mut space, fds) = ([MaybeUninit::uninit(); 64], [slow.as_fd()]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
            net::sendmsg(&guest, &[IoSlice::new(b"?")], &mut control, SendFlags::empty()).unwrap();
        }
        drop(slow);
        let started = std::time::Instant::now();

        if steps > 0 {
            assert_eq!(host.make_contact(|| peer_of(&sockets[0])), Ok(true));
        }
        if steps > 1 {
            assert!(host.advance(sockets[0].as_fd(), Address::default()).is_err());
        }
        drop(host);

        assert!(started.elapsed() < Duration::from_secs(50), "it has waited out the linger time");
        drop(other);
    }
}
