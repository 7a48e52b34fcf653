//! The watcher gives the kernel a connection whose program then goes on, unaware.

use std::io::ErrorKind;
use std::net::{Shutdown, TcpStream};

use shunt_device::Device;
use shunt_handover::{Fate, Heartbeat};
use shunt_netdev::{Config, PacketDevice};
use shunt_netns::{shell, wait_until};

use crate::adopter::{Adopter, Adoption};
use crate::endings::next_read;
use crate::network::{Family, IFINDEX, Network, filter, unacknowledged, unread};
use crate::traffic::{KB, assert_pattern, converse, expect, pattern, send};
use crate::watcher::spawn;

const KEEP_ALIVE_FDS: u64 = 1;

struct Program {
    adopter: Adopter,
    heartbeat: Heartbeat,
}

impl Program {
    fn new() -> Self {
        Self::with(Adopter::new())
    }

    fn with(mut adopter: Adopter) -> Self {
        let mut watcher = spawn(&adopter.shared_arena, None);
        watcher.hold_keep_alives(KEEP_ALIVE_FDS, &adopter.device.keep_alive_fds()).unwrap();
        adopter.watcher = Some(watcher);
        Self { heartbeat: Heartbeat::new(&adopter.shared_arena).unwrap(), adopter }
    }

    fn adopt<'a>(&mut self, socket: &'a TcpStream) -> Adoption<'a> {
        let adoption = self.adopter.adopt(socket);
        let watcher = self.adopter.watcher.as_ref().unwrap();
        watcher.offer(&adoption.stream, &self.heartbeat, KEEP_ALIVE_FDS, []).unwrap();
        adoption
    }

    fn call_watcher(&self, fate: Fate) {
        let request = self.heartbeat.request(fate);
        wait_until("the watcher answers", || self.heartbeat.has_answered(request));
    }

    fn release_keys(&mut self, mut adoption: Adoption<'_>) {
        assert!(adoption.stream.is_taken() && self.heartbeat.has_taken());
        self.adopter.handover.restore(adoption.fd, &mut adoption.stream).unwrap();
        self.adopter.handover.resume(adoption.fd, &adoption.stream).unwrap();
    }
}

#[test]
fn what_the_program_reads_and_writes_afterwards_counts_once() {
    let (network, mut program) = (Network::new(), Program::new());
    for family in Family::ALL {
        let (near, far) = network.accepted(family);
        let mut adoption = program.adopt(&near);
        send(&far, 0..3000);
        program.adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 3000);
        assert_eq!(adoption.write(&pattern(0..5000)), 5000);

        program.call_watcher(Fate::MayGoOn);
        expect(&far, 0..5000);
        send(&far, 3000..4000);
        wait_until("the kernel acknowledges", || unacknowledged(&far) == 0);
        assert_pattern(&adoption.read(1000), 0);
        assert_eq!(adoption.write(&pattern(5000..7000)), 2000);
        program.release_keys(adoption);

        expect(&near, 1000..4000);
        expect(&far, 5000..7000);
        converse(&near, &far);
    }
}

#[test]
fn bytes_that_only_the_engine_got_and_acknowledged_are_kept() {
    let (network, mut program) = (Network::new(), Program::new());
    let (near, far) = network.accepted(Family::V4);
    let mut adoption = program.adopt(&near);
    filter("input", "ip length > 200 drop");
    send(&far, 0..9000);

    program.call_watcher(Fate::MayGoOn);
    program.adopter.turn_until(&mut adoption, |_| unacknowledged(&far) == 0);
    assert_eq!((adoption.read(4000).len(), unread(&near)), (4000, 0));
    program.release_keys(adoption);

    expect(&near, 4000..9000);
    shell("nft flush ruleset");
    converse(&near, &far);
}

#[test]
fn the_kernel_accepts_the_acks_for_bytes_that_only_the_engine_sent() {
    let (network, mut program) = (Network::new(), Program::new());
    let (near, far) = network.accepted(Family::V4);
    let mut adoption = program.adopt(&near);
    // Far more than the kernel may send before its first ACK.
    let mut options = *adoption.engine.options();
    options.congestion = shunt_tcp::Algorithm::Unlimited;
    let now = shunt_sys::Clock::exact();
    adoption.engine = shunt_tcp::Connection::new(&adoption.engine.snapshot(now), &options, now);

    program.call_watcher(Fate::MayGoOn);
    assert_eq!(adoption.write(&pattern(0..40 * KB)), 40 * KB);
    program.adopter.turn_until(&mut adoption, |_| unread(&far) > 30 * KB);
    program.release_keys(adoption);

    expect(&far, 0..40 * KB);
    converse(&near, &far);
}

#[test]
fn a_flow_that_nftables_steers_is_freed_and_can_be_steered_again() {
    let (network, mut adopter) = (Network::new(), Adopter::new());
    let config = Config { use_tcx: false, ..Config::new(IFINDEX, 1500) };
    adopter.device = PacketDevice::open(&config).unwrap();
    let mut program = Program::with(adopter);
    let (near, far) = network.accepted(Family::V4);
    for _ in 0..2 {
        let mut adoption = program.adopt(&near);
        send(&far, 0..100);
        program.adopter.turn_until(&mut adoption, |adoption| adoption.engine.readable() == 100);

        program.call_watcher(Fate::MayGoOn);
        send(&far, 100..200);
        wait_until("the kernel receives", || unread(&near) == 200);
        program.adopter.hand_back(adoption);

        expect(&near, 0..200);
    }
}

#[test]
fn a_fin_or_a_reset_that_came_meanwhile_reaches_the_program() {
    let (network, mut program) = (Network::new(), Program::new());
    for resets in [false, true] {
        let (near, far) = network.accepted(Family::V6);
        let mut adoption = program.adopt(&near);
        program.call_watcher(Fate::MayGoOn);
        if resets {
            rustix::net::sockopt::set_socket_linger(&far, Some(Default::default())).unwrap();
            drop(far);
        } else {
            far.shutdown(Shutdown::Write).unwrap();
            std::mem::forget(far);
        }
        adoption.write(b"late");
        program.release_keys(adoption);

        assert_eq!(next_read(&near), if resets { Err(ErrorKind::ConnectionReset) } else { Ok(0) });
    }
}

#[test]
fn a_socket_that_the_program_works_on_is_taken_only_if_the_program_ends() {
    let (network, mut program) = (Network::new(), Program::new());
    let (near, far) = network.accepted(Family::V4);
    let mut adoption = program.adopt(&near);
    adoption.write(&pattern(0..100));
    assert!(adoption.stream.withdraw());

    program.call_watcher(Fate::MayGoOn);
    assert!(!adoption.stream.is_taken() && !program.heartbeat.has_taken());

    program.call_watcher(Fate::Ends);
    assert!(!adoption.stream.withdraw());
    expect(&far, 0..100);
}
