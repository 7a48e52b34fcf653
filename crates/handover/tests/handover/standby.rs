//! The watcher gives the kernel a connection whose program then goes on, unaware.

use std::io::ErrorKind;
use std::net::{Shutdown, TcpStream};

use shunt_device::Device;
use shunt_handover::{Fate, Pulse};
use shunt_netdev::{Config, PacketDevice};

use crate::borrower::{Borrower, Loan};
use crate::endings::next_read;
use crate::network::{Family, IFINDEX, Network, filter, shell, unacknowledged, unread, wait_until};
use crate::traffic::{KB, assert_pattern, converse, expect, pattern, send};
use crate::watcher::spawn;

const KEEP_ALIVE_FDS: u64 = 1;

struct Program {
    borrower: Borrower,
    pulse: Pulse,
}

impl Program {
    fn new() -> Self {
        Self::with(Borrower::new())
    }

    fn with(mut borrower: Borrower) -> Self {
        let mut watcher = spawn(&borrower.shared_arena, None);
        watcher.hold_keep_alives(KEEP_ALIVE_FDS, &borrower.device.keep_alive_fds()).unwrap();
        borrower.watcher = Some(watcher);
        Self { pulse: Pulse::new(&borrower.shared_arena).unwrap(), borrower }
    }

    fn adopt<'a>(&mut self, socket: &'a TcpStream) -> Loan<'a> {
        let loan = self.borrower.adopt(socket);
        let watcher = self.borrower.watcher.as_ref().unwrap();
        watcher.offer(&loan.stream, &self.pulse, KEEP_ALIVE_FDS, []).unwrap();
        loan
    }

    fn call_watcher(&self, fate: Fate) {
        let request = self.pulse.request(fate);
        wait_until("the watcher answers", || self.pulse.has_answered(request));
    }

    fn let_go(&mut self, mut loan: Loan<'_>) {
        assert!(loan.stream.is_taken() && self.pulse.has_taken());
        self.borrower.handover.restore(loan.fd, &mut loan.stream).unwrap();
        self.borrower.handover.resume(loan.fd, &loan.stream).unwrap();
    }
}

#[test]
fn what_the_program_reads_and_writes_afterwards_counts_once() {
    let (network, mut program) = (Network::new(), Program::new());
    for family in Family::ALL {
        let (near, far) = network.accepted(family);
        let mut loan = program.adopt(&near);
        send(&far, 0..3000);
        program.borrower.turn_until(&mut loan, |loan| loan.engine.readable() == 3000);
        assert_eq!(loan.write(&pattern(0..5000)), 5000);

        program.call_watcher(Fate::MayGoOn);
        expect(&far, 0..5000);
        send(&far, 3000..4000);
        wait_until("the kernel acknowledges", || unacknowledged(&far) == 0);
        assert_pattern(&loan.read(1000), 0);
        assert_eq!(loan.write(&pattern(5000..7000)), 2000);
        program.let_go(loan);

        expect(&near, 1000..4000);
        expect(&far, 5000..7000);
        converse(&near, &far);
    }
}

#[test]
fn bytes_that_only_the_engine_got_and_acknowledged_are_kept() {
    let (network, mut program) = (Network::new(), Program::new());
    let (near, far) = network.accepted(Family::V4);
    let mut loan = program.adopt(&near);
    filter("input", "ip length > 200 drop");
    send(&far, 0..9000);

    program.call_watcher(Fate::MayGoOn);
    program.borrower.turn_until(&mut loan, |_| unacknowledged(&far) == 0);
    assert_eq!((loan.read(4000).len(), unread(&near)), (4000, 0));
    program.let_go(loan);

    expect(&near, 4000..9000);
    shell("nft flush ruleset");
    converse(&near, &far);
}

#[test]
fn the_kernel_accepts_the_acks_for_bytes_that_only_the_engine_sent() {
    let (network, mut program) = (Network::new(), Program::new());
    let (near, far) = network.accepted(Family::V4);
    let mut loan = program.adopt(&near);
    // Far more than the kernel may send before its first ACK.
    let mut options = *loan.engine.options();
    options.congestion = shunt_tcp::Algorithm::Unlimited;
    let now = shunt_sys::Clock::exact();
    loan.engine = shunt_tcp::Connection::new(&loan.engine.snapshot(now), &options, now);

    program.call_watcher(Fate::MayGoOn);
    assert_eq!(loan.write(&pattern(0..40 * KB)), 40 * KB);
    program.borrower.turn_until(&mut loan, |_| unread(&far) > 30 * KB);
    program.let_go(loan);

    expect(&far, 0..40 * KB);
    converse(&near, &far);
}

#[test]
fn a_flow_that_nftables_steers_is_freed_and_can_be_steered_again() {
    let (network, mut borrower) = (Network::new(), Borrower::new());
    let config = Config { use_tcx: false, ..Config::new(IFINDEX, 1500) };
    borrower.device = PacketDevice::open(&config).unwrap();
    let mut program = Program::with(borrower);
    let (near, far) = network.accepted(Family::V4);
    for _ in 0..2 {
        let mut loan = program.adopt(&near);
        send(&far, 0..100);
        program.borrower.turn_until(&mut loan, |loan| loan.engine.readable() == 100);

        program.call_watcher(Fate::MayGoOn);
        send(&far, 100..200);
        wait_until("the kernel receives", || unread(&near) == 200);
        program.borrower.hand_back(loan);

        expect(&near, 0..200);
    }
}

#[test]
fn a_fin_or_a_reset_that_came_meanwhile_reaches_the_program() {
    let (network, mut program) = (Network::new(), Program::new());
    for resets in [false, true] {
        let (near, far) = network.accepted(Family::V6);
        let mut loan = program.adopt(&near);
        program.call_watcher(Fate::MayGoOn);
        if resets {
            rustix::net::sockopt::set_socket_linger(&far, Some(Default::default())).unwrap();
            drop(far);
        } else {
            far.shutdown(Shutdown::Write).unwrap();
            std::mem::forget(far);
        }
        loan.write(b"late");
        program.let_go(loan);

        assert_eq!(next_read(&near), if resets { Err(ErrorKind::ConnectionReset) } else { Ok(0) });
    }
}

#[test]
fn a_socket_that_the_program_works_on_is_taken_only_if_the_program_ends() {
    let (network, mut program) = (Network::new(), Program::new());
    let (near, far) = network.accepted(Family::V4);
    let mut loan = program.adopt(&near);
    loan.write(&pattern(0..100));
    assert!(loan.stream.withdraw());

    program.call_watcher(Fate::MayGoOn);
    assert!(!loan.stream.is_taken() && !program.pulse.has_taken());

    program.call_watcher(Fate::Ends);
    assert!(!loan.stream.withdraw());
    expect(&far, 0..100);
}
