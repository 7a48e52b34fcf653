//! The same connection, adopted and handed back over and over.

use std::net::TcpStream;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::net::{RecvFlags, SendFlags};
use shunt_netns::{shell, wait_until};
use shunt_sys::{Errno, option};

use crate::adopter::{Adopter, Adoption};
use crate::network::{Family, Network, filter, tcp_info, unacknowledged};
use crate::timestamps::exact_timestamp_offset;
use crate::traffic::{Dice, KB, assert_pattern, converse, pattern};

const SO_BUF_LOCK: i32 = 72;
const TCP_RTO_MIN_US: i32 = 45;

/// One end of a two-way transfer, on the kernel or on the engine by turns.
struct End<'a> {
    socket: &'a TcpStream,
    adopter: Adopter,
    adoption: Option<Adoption<'a>>,
    written: usize,
    read: usize,
    adoptions: usize,
}

impl<'a> End<'a> {
    fn new(socket: &'a TcpStream, mut adopter: Adopter) -> Self {
        socket.set_nodelay(true).unwrap();
        adopter.loss_percent = 1;
        Self { socket, adopter, adoption: None, written: 0, read: 0, adoptions: 0 }
    }

    fn change_hands(&mut self) {
        if let Some(adoption) = self.adoption.take() {
            return self.adopter.hand_back(adoption);
        }
        match self.adopter.try_adopt(self.socket) {
            Ok(adoption) => (self.adoption, self.adoptions) = (Some(adoption), self.adoptions + 1),
            Err(refusal) => assert!(refusal.is_temporary(), "{refusal}"),
        }
    }

    fn transfer(&mut self, write: usize, read: usize) {
        let outgoing = pattern(self.written..self.written + write);
        let mut incoming = vec![0; read];
        if let Some(adoption) = &mut self.adoption {
            self.written += adoption.write(&outgoing);
            incoming = adoption.read(read);
            self.adopter.turn(adoption);
            assert_eq!(adoption.ending, None);
        } else {
            let or_none = |moved| if moved == Err(Errno::AGAIN) { Ok(0) } else { moved };
            let sent = rustix::net::send(self.socket, &outgoing, SendFlags::DONTWAIT);
            self.written += or_none(sent).unwrap();
            let received = rustix::net::recv(self.socket, &mut incoming[..], RecvFlags::DONTWAIT);
            incoming.truncate(or_none(received.map(|(len, _)| len)).unwrap());
        }
        assert_pattern(&incoming, self.read);
        self.read += incoming.len();
    }
}

/// Runs many connections side by side, so that one's retransmission timeout does not hold all up.
fn change_hands_under_load(far_too: bool, adoptions_each: usize) {
    let run = |seed: usize| {
        let network = Network::new();
        let (near, far) = network.accepted(Family::ALL[seed % Family::ALL.len()]);
        let lose =
            || filter("prerouting", "iif wire meta l4proto tcp numgen random mod 100 0 drop");
        lose();
        network.far(lose);
        let mut ends = [End::new(&near, Adopter::new()), End::new(&far, network.far(Adopter::new))];
        let mut dice = Dice(seed as u64);
        for adoptions in 1..=adoptions_each {
            wait_until("the next adoption", || {
                for (end, adopts) in ends.iter_mut().zip([true, far_too]) {
                    let may_write =
                        end.adoption.is_some() || unacknowledged(end.socket) == 0 || !adopts;
                    if adopts && dice.below(2) == 0 {
                        end.change_hands();
                    }
                    end.transfer(
                        usize::from(may_write) * dice.below(12 * KB),
                        1 + dice.below(32 * KB),
                    );
                }
                ends[0].adoptions >= adoptions
            });
        }
        wait_until("every byte has arrived", || {
            ends.iter_mut().for_each(|end| end.transfer(0, 64 * KB));
            ends[0].read == ends[1].written && ends[1].read == ends[0].written
        });
        assert!(ends.iter().all(|end| end.read > adoptions_each * KB));
        assert_eq!(ends[1].adoptions > 0, far_too);
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || run(seed)))));
}

#[test]
fn no_byte_is_lost_against_a_kernel_under_two_way_load_and_loss() {
    change_hands_under_load(false, 250);
}

#[test]
fn no_byte_is_lost_when_both_ends_change_hands() {
    change_hands_under_load(true, 250);
}

fn visible_settings(socket: &TcpStream) -> impl PartialEq + std::fmt::Debug + use<> {
    let options = [
        (SOL_SOCKET, libc::SO_SNDBUF),
        (SOL_SOCKET, libc::SO_RCVBUF),
        (SOL_SOCKET, SO_BUF_LOCK),
        (SOL_SOCKET, libc::SO_REUSEADDR),
        (SOL_SOCKET, libc::SO_PEEK_OFF),
        (SOL_SOCKET, libc::SO_ERROR),
        (SOL_TCP, libc::TCP_MAXSEG),
        (SOL_TCP, libc::TCP_WINDOW_CLAMP),
        (SOL_TCP, libc::TCP_NOTSENT_LOWAT),
        (SOL_TCP, TCP_RTO_MIN_US),
    ];
    let info = tcp_info(socket);
    let values = options.map(|(level, name)| option::get(socket, level, name));
    (values, info.tcpi_options, info.tcpi_snd_rcv_wscale, rustix::fs::fcntl_getfl(socket))
}

fn assert_nothing_drifts(adopter: &mut Adopter, near: &TcpStream, far: &TcpStream, cycles: usize) {
    converse(near, far);
    wait_until("all is acknowledged", || unacknowledged(near) == 0);
    let settings = visible_settings(near);
    let mut cycle = || {
        let adoption = adopter.adopt(near);
        let snapshot = adoption.engine.snapshot(0);
        adopter.hand_back(adoption);
        snapshot
    };
    let first = cycle();
    let last = (0..cycles).map(|_| cycle()).last().unwrap();

    assert_eq!(visible_settings(near), settings);
    assert_eq!((last.snd_nxt, last.rcv_nxt), (first.snd_nxt, first.rcv_nxt));
    assert_eq!((last.mss, last.sack, last.ecn), (first.mss, true, true));
    assert!(last.rcv_wnd <= receive_buffer(near), "{first:?} became {last:?}");
    converse(near, far);
}

fn receive_buffer(socket: &TcpStream) -> u32 {
    option::get(socket, SOL_SOCKET, libc::SO_RCVBUF).unwrap() as u32
}

#[test]
fn nothing_drifts_in_thousands_of_cycles() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    network.sysctl("tcp_ecn", "1");
    let (near, far) = network.accepted(Family::V4);
    let before = exact_timestamp_offset(&near);
    assert_nothing_drifts(&mut adopter, &near, &far, 3000);
    assert_eq!(exact_timestamp_offset(&near), before);
}

#[test]
fn nothing_that_the_program_tuned_drifts() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    network.sysctl("tcp_ecn", "1");
    shell("ip link set wire mtu 1400");
    let (near, far) = network.connected(Family::V6);
    option::set(&near, SOL_SOCKET, libc::SO_RCVBUF, 100_000).unwrap();
    option::set(&near, SOL_TCP, libc::TCP_NOTSENT_LOWAT, 20_000).unwrap();
    // An older kernel lacks the option, before and after alike.
    let _ = option::set(&near, SOL_TCP, TCP_RTO_MIN_US, 50_000);
    assert_nothing_drifts(&mut adopter, &near, &far, 100);
}
