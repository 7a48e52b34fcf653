//! The same connection, adopted and handed back over and over.

use std::net::TcpStream;

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::net::{RecvFlags, SendFlags};
use shunt_sys::{Errno, option};

use crate::borrower::{Borrower, Loan};
use crate::network::{Family, Network, filter, shell, tcp_info, unacknowledged, wait_until};
use crate::timestamps::exact_timestamp_offset;
use crate::traffic::{Dice, KB, assert_pattern, converse, pattern};

const SO_BUF_LOCK: i32 = 72;
const TCP_RTO_MIN_US: i32 = 45;

/// One end of a two-way transfer, on the kernel or on the engine by turns.
struct End<'a> {
    socket: &'a TcpStream,
    borrower: Borrower,
    loan: Option<Loan<'a>>,
    written: usize,
    read: usize,
    loans: usize,
}

impl<'a> End<'a> {
    fn new(socket: &'a TcpStream, mut borrower: Borrower) -> Self {
        socket.set_nodelay(true).unwrap();
        borrower.loss_percent = 1;
        Self { socket, borrower, loan: None, written: 0, read: 0, loans: 0 }
    }

    fn change_hands(&mut self) {
        if let Some(loan) = self.loan.take() {
            return self.borrower.hand_back(loan);
        }
        match self.borrower.try_adopt(self.socket) {
            Ok(loan) => (self.loan, self.loans) = (Some(loan), self.loans + 1),
            Err(refusal) => assert!(refusal.is_temporary(), "{refusal}"),
        }
    }

    fn transfer(&mut self, write: usize, read: usize) {
        let outgoing = pattern(self.written..self.written + write);
        let mut incoming = vec![0; read];
        if let Some(loan) = &mut self.loan {
            self.written += loan.write(&outgoing);
            incoming = loan.read(read);
            self.borrower.turn(loan);
            assert_eq!(loan.ending, None);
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
fn change_hands_under_load(far_too: bool, loans_each: usize) {
    let run = |seed: usize| {
        let network = Network::new();
        let (near, far) = network.accepted(Family::ALL[seed % Family::ALL.len()]);
        let lose =
            || filter("prerouting", "iif wire meta l4proto tcp numgen random mod 100 0 drop");
        lose();
        network.far(lose);
        let mut ends =
            [End::new(&near, Borrower::new()), End::new(&far, network.far(Borrower::new))];
        let mut dice = Dice(seed as u64);
        for loans in 1..=loans_each {
            wait_until("the next adoption", || {
                for (end, borrows) in ends.iter_mut().zip([true, far_too]) {
                    let may_write =
                        end.loan.is_some() || unacknowledged(end.socket) == 0 || !borrows;
                    if borrows && dice.below(2) == 0 {
                        end.change_hands();
                    }
                    end.transfer(
                        usize::from(may_write) * dice.below(12 * KB),
                        1 + dice.below(32 * KB),
                    );
                }
                ends[0].loans >= loans
            });
        }
        wait_until("every byte has arrived", || {
            ends.iter_mut().for_each(|end| end.transfer(0, 64 * KB));
            ends[0].read == ends[1].written && ends[1].read == ends[0].written
        });
        assert!(ends.iter().all(|end| end.read > loans_each * KB));
        assert_eq!(ends[1].loans > 0, far_too);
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

fn assert_nothing_drifts(
    borrower: &mut Borrower,
    near: &TcpStream,
    far: &TcpStream,
    cycles: usize,
) {
    converse(near, far);
    wait_until("all is acknowledged", || unacknowledged(near) == 0);
    let settings = visible_settings(near);
    let mut cycle = || {
        let loan = borrower.adopt(near);
        let snapshot = loan.engine.snapshot(0);
        borrower.hand_back(loan);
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
    let (network, mut borrower) = (Network::new(), Borrower::new());
    network.sysctl("tcp_ecn", "1");
    let (near, far) = network.accepted(Family::V4);
    let before = exact_timestamp_offset(&near);
    assert_nothing_drifts(&mut borrower, &near, &far, 3000);
    assert_eq!(exact_timestamp_offset(&near), before);
}

#[test]
fn nothing_that_the_program_tuned_drifts() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    network.sysctl("tcp_ecn", "1");
    shell("ip link set wire mtu 1400");
    let (near, far) = network.connected(Family::V6);
    option::set(&near, SOL_SOCKET, libc::SO_RCVBUF, 100_000).unwrap();
    option::set(&near, SOL_TCP, libc::TCP_NOTSENT_LOWAT, 20_000).unwrap();
    // An older kernel lacks the option, before and after alike.
    let _ = option::set(&near, SOL_TCP, TCP_RTO_MIN_US, 50_000);
    assert_nothing_drifts(&mut borrower, &near, &far, 100);
}
