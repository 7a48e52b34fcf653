//! The counters name what sends a socket's traffic through the kernel, in each direction.

use shunt_sys::option;

use super::datagrams::steered;
use super::*;
use crate::request::Name;

type Shown = (Option<Reason>, Option<String>);

impl Story {
    fn detour(&mut self, direction: Direction) -> Shown {
        let detour = self.socket().get().unwrap().counters.detour(direction).clone();
        (detour.reason(), detour.cause())
    }

    fn set_option(&mut self, level: i32, name: i32, value: i32) {
        let fd = self.fd.try_clone().unwrap();
        let kernel = || option::set(&fd, level, name, value).map(|()| 0);
        self.socket().set_option(level, name, &value.to_ne_bytes(), kernel).unwrap();
    }

    fn send_datagram(&mut self, len: usize, flags: i32, control: &[u8]) -> Progress {
        let name = Name { ip: FAR.into(), scope: 0, port: 7, family: libc::AF_INET as u16 };
        let ((to, to_len), bytes) = (name.to_c(), vec![0_u8; len]);
        // SAFETY: the bytes and the address outlive the request.
        let mut request = unsafe {
            SendRequest::new(bytes.as_ptr().cast(), len, flags)
                .with_destination(to.as_ptr().cast(), to_len as u32)
        };
        request.control = control;
        self.attempt(&mut request)
    }
}

fn shown(reason: Reason, cause: &str) -> Shown {
    (Some(reason), Some(cause.into()).filter(|it: &String| !it.is_empty()))
}

#[test]
fn each_kind_of_send_that_the_kernel_makes_is_named_and_receives_are_not_blamed() {
    let mut story = steered();
    let header = [
        20_usize.to_ne_bytes(),
        [libc::SOL_SOCKET, libc::SO_MARK].map(i32::to_ne_bytes).concat().try_into().unwrap(),
    ];
    let mark = [header.as_flattened(), &[0; 4]].concat();
    for (len, flags, control, expected) in [
        (1, 0, &[][..], shown(Reason::WarmingUp, "a new destination")),
        (66_000, 0, &[], shown(Reason::Fragmented, "")),
        (1, libc::MSG_DONTROUTE, &[], shown(Reason::UnusualCall, "MSG_DONTROUTE")),
        (1, 0, &mark, shown(Reason::UnusualCall, "cmsg SO_MARK")),
        (1, libc::MSG_MORE, &[], shown(Reason::UnusualCall, "MSG_MORE")),
    ] {
        assert_eq!(story.send_datagram(len, flags, control), Progress::Kernel);
        story.warm_up(1);
        assert_eq!(story.detour(Direction::Send), expected);
    }
    assert_eq!(story.detour(Direction::Receive), shown(Reason::WarmingUp, ""));
}

#[test]
fn a_datagram_from_this_host_to_a_steered_port_shows_as_loopback() {
    let mut story = steered();
    story.datagram_reaches_kernel("local");

    assert_eq!(story.receive_all(), ["local"]);

    assert_eq!(story.detour(Direction::Receive), shown(Reason::Loopback, ""));
}

#[test]
fn the_first_option_that_disables_a_socket_is_named_but_not_one_that_is_unchanged() {
    let mut story = steered();
    story.set_option(libc::SOL_SOCKET, libc::SO_NO_CHECK, 0);
    assert_eq!((story.reason(), story.fake.world().rules.len()), (None, 1));

    story.set_option(libc::SOL_UDP, libc::UDP_CORK, 1);
    story.set_option(libc::SOL_SOCKET, libc::SO_NO_CHECK, 1);

    assert_eq!(story.reason(), Some(Reason::SocketOption));
    assert_eq!(story.detour(Direction::Receive), shown(Reason::SocketOption, "UDP_CORK"));
}

#[test]
fn the_option_that_has_a_connection_handed_back_is_named() {
    let mut story = Story::adopted_tcp();

    story.set_option(libc::SOL_TCP, libc::TCP_SYNCNT, 3);

    assert_eq!(story.reason(), Some(Reason::SocketOption));
    assert_eq!(story.detour(Direction::Send), shown(Reason::SocketOption, "TCP_SYNCNT"));
}
