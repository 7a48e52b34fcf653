//! Each system call of a hand-back fails in turn, and the hand-back is then tried again.
//!
//! Set `SHUNT_TEST_SEED` to a number for other queue lengths, errors and endings.

use std::net::{Shutdown, TcpStream};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP};
use shunt_handover::{Failure, Origin};
use shunt_netns::{shell, wait_until};
use shunt_sys::{Errno, option};

use crate::adopter::{Adopter, Adoption};
use crate::endings::next_read;
use crate::faults::Faults;
use crate::network::{Family, Network, unread};
use crate::traffic::{Dice, assert_pattern, converse, expect, pattern, send};

const ERRORS: [Errno; 5] = [Errno::NOMEM, Errno::NOBUFS, Errno::MFILE, Errno::PERM, Errno::ACCESS];
/// A socket with this mark has no route.
const BLACKHOLED: i32 = 1;
/// The most calls in a row that fail, so that clearing up after a failure fails too.
const LONGEST_RUN: usize = 3;

/// Every option that rebuilding changes for a while, and the socket's names.
fn observe(socket: &TcpStream) -> impl PartialEq + std::fmt::Debug + use<> {
    const SO_BINDTOIFINDEX: i32 = 62;
    const SO_BUF_LOCK: i32 = 72;
    const IP_LOCAL_PORT_RANGE: i32 = 51;
    let numbers = [
        (SOL_SOCKET, libc::SO_REUSEADDR),
        (SOL_SOCKET, libc::SO_KEEPALIVE),
        (SOL_SOCKET, libc::SO_ERROR),
        (SOL_SOCKET, SO_BINDTOIFINDEX),
        (SOL_SOCKET, SO_BUF_LOCK),
        (SOL_IP, libc::IP_TRANSPARENT),
        (SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT),
        (SOL_IP, IP_LOCAL_PORT_RANGE),
        (SOL_TCP, libc::TCP_REPAIR),
        (SOL_TCP, libc::TCP_NOTSENT_LOWAT),
        (SOL_TCP, libc::TCP_NODELAY),
    ]
    .map(|(level, name)| option::get(socket, level, name));
    let lengths = [(SOL_IP, libc::IP_OPTIONS), (SOL_IPV6, libc::IPV6_RTHDR)]
        .map(|(level, name)| option::get_bytes(socket, level, name, &mut [0; 40]));
    let filter = option::get_bytes(socket, SOL_SOCKET, libc::SO_GET_FILTER, &mut []);
    (numbers, lengths, filter, socket.local_addr().unwrap(), socket.peer_addr().unwrap())
}

/// Repeats a step until it succeeds.
fn persevere<'a>(
    adoption: &mut Adoption<'a>,
    mut step: impl FnMut(&mut Adoption<'a>) -> Result<(), Failure>,
) {
    let succeeded = (0..=LONGEST_RUN).any(|_| {
        step(adoption).inspect_err(|failure| assert!(!failure.is_final(), "{failure}")).is_ok()
    });
    assert!(succeeded, "it still fails, although the faults are over");
}

/// One connection's hand-back under `faults`, with bytes in every queue.
fn hand_back_under(
    faults: &mut Faults,
    adopter: &mut Adopter,
    (near, far): (TcpStream, TcpStream),
    mark: i32,
    dice: &mut Dice,
) {
    near.set_nodelay(true).unwrap();
    let before = observe(&near);
    let (early, late) = (1 + dice.below(3000), 1 + dice.below(9000));
    let (read, mut written) = (dice.below(early + late), dice.below(30_000));
    let (peer_ends, program_ends) = (dice.below(4) == 0, dice.below(4) == 0);
    send(&far, 0..early);
    wait_until("the first bytes arrive", || unread(&near) == early);
    let mut adoption = adopter.adopt(&near);
    send(&far, early..early + late);
    if peer_ends {
        far.shutdown(Shutdown::Write).unwrap();
    }
    adopter.turn_until(&mut adoption, |adoption| {
        adoption.engine.readable() == early + late && adoption.ending.is_some() == peer_ends
    });
    if peer_ends {
        adoption.stream.note_fin();
    }
    assert_pattern(&adoption.read(read), 0);
    written = adoption.write(&pattern(0..written));
    adopter.turn(&mut adoption);
    adoption.stream.shut_down(false, program_ends);

    option::set(&near, SOL_SOCKET, libc::SO_MARK, mark).unwrap();
    persevere(&mut adoption, |adoption| {
        let restored = faults.run(|| adopter.handover.restore(adoption.fd, &mut adoption.stream));
        if restored.is_err() {
            written += adoption.write(&pattern(written..written + 500));
            adopter.turn(adoption);
        }
        restored
    });
    option::set(&near, SOL_SOCKET, libc::SO_MARK, 0).unwrap();
    adopter.unsteer(&adoption.socket_info, &adoption.stream, adoption.fd);
    persevere(&mut adoption, |adoption| {
        faults.run(|| adopter.handover.resume(adoption.fd, &adoption.stream))
    });

    // Once both ends have shut down, the connection soon closes and has no peer address.
    if !(peer_ends && program_ends) {
        assert_eq!(observe(&near), before);
    }
    expect(&near, read..early + late);
    expect(&far, 0..written);
    if peer_ends {
        assert_eq!(next_read(&near), Ok(0));
    }
    if program_ends {
        assert_eq!(next_read(&far), Ok(0));
    }
    if !peer_ends && !program_ends {
        converse(&near, &far);
    }
}

fn fail_each_step(network: &Network, mark: i32) {
    let seed = std::env::var("SHUNT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut adopter, mut dice) = (Adopter::new(), Dice(seed));
    for origin in [Origin::Accepted, Origin::Connected] {
        adopter.origin = origin;
        // Hand-backs differ in their number of calls, so stop only after several in a row have
        // ended before the fault.
        let (mut step, mut unharmed) = (0, 0);
        while unharmed < 8 {
            let family = Family::ALL[dice.below(Family::ALL.len())];
            let failing = step..step + [1, 1, 2, LONGEST_RUN][dice.below(4)];
            let error = ERRORS[dice.below(ERRORS.len())];
            println!("seed {seed}, {origin:?}, {family:?}: calls {failing:?} give {error:?}");
            let mut faults = Faults::new(failing, error);
            let pair = match origin {
                Origin::Accepted => network.accepted(family),
                Origin::Connected => network.connected(family),
            };
            hand_back_under(&mut faults, &mut adopter, pair, mark, &mut dice);
            (step, unharmed) =
                if faults.have_struck() { (step + 1, 0) } else { (step, unharmed + 1) };
        }
        assert!(step > 50, "only {step} calls were seen");
    }
    let resets_sent = || shell("nstat -asz TcpOutRsts | awk '/Rsts/ { print $2 }'");
    assert_eq!([resets_sent(), network.far(resets_sent)], ["0\n"; 2]);
}

#[test]
fn on_an_ordinary_connection() {
    fail_each_step(&Network::new(), 0);
}

#[test]
fn without_a_route_or_timestamps() {
    let network = Network::new();
    network.sysctl("tcp_timestamps", "0");
    shell(&format!("for v in 4 6; do ip -$v rule add fwmark {BLACKHOLED} blackhole; done"));
    fail_each_step(&network, BLACKHOLED);
}
