//! Each kind of wrong WQE, and wrong commands.

use shunt_device::Protocol;
use shunt_model::{Access, Config, Error, Fault, QpState, Violation};

use crate::driver::{Driver, MEMORY_LEN, ethernet, inline, pointer};
use crate::frames::{each_kind, unfinished};

const MALFORMED: u8 = 0x02;
const LENGTH: u8 = 0x01;
const PROTECTION: u8 = 0x04;

/// The mistake fails its WQE and its QP, and unless it is in the register nothing is sent.
#[track_caller]
fn refuses_with(config: Config, violation: Violation, syndrome: u8, mistake: impl Fn(&mut Driver)) {
    let (mut driver, wire) = Driver::new(config);
    mistake(&mut driver);
    let first_error = driver.summaries().into_iter().find(|(opcode, ..)| *opcode != 0);
    assert_eq!(first_error.map(|(opcode, _, syndrome)| (opcode, syndrome)), Some((13, syndrome)));
    assert_eq!(driver.card.first_violation(), Some(violation));
    assert_eq!(driver.card.qp_state(driver.qp.number), Some(QpState::Error));
    assert!(
        wire.recv().is_none() || matches!(violation, Violation::Doorbell | Violation::BlueFlame)
    );
}

#[track_caller]
fn refuses(violation: Violation, syndrome: u8, wqe: impl Fn(&mut Driver) -> Vec<u8>) {
    refuses_with(Config::default(), violation, syndrome, |driver| {
        let wqe = wqe(driver);
        driver.post(&wqe);
    });
}

fn send(driver: &Driver, data: &[u8]) -> Vec<u8> {
    driver.wqe(0x0a, &[&ethernet(0, 0, &[1; 18]), data])
}

fn sound(driver: &Driver) -> Vec<u8> {
    send(driver, &driver.pointer(0, 42))
}

fn with_byte(offset: usize, value: u8) -> impl Fn(&mut Driver) -> Vec<u8> {
    move |driver| {
        let mut wqe = sound(driver);
        wqe[offset] = value;
        wqe
    }
}

fn lso(checksums: u8, mss: u16, header: &[u8], len: usize) -> impl Fn(&mut Driver) -> Vec<u8> {
    move |driver| driver.wqe(0x0e, &[&ethernet(checksums, mss, header), &driver.pointer(0, len)])
}

#[test]
fn a_send_before_rts() {
    refuses(Violation::NotReady, MALFORMED, |driver| {
        for state in [QpState::Reset, QpState::Init, QpState::ReadyToReceive] {
            driver.card.modify_qp(driver.qp.number, state).unwrap();
        }
        sound(driver)
    });
}

#[test]
fn a_wrong_index() {
    refuses(Violation::Index, MALFORMED, |driver| {
        let wrong = with_byte(2, 9)(driver);
        driver.write(&wrong);
        sound(driver)
    });
}

#[test]
fn a_wrong_queue_number() {
    refuses(Violation::QueueNumber, MALFORMED, with_byte(6, 7));
}

#[test]
fn a_wrong_opcode() {
    refuses(Violation::Opcode, MALFORMED, with_byte(3, 0x08));
    refuses(Violation::Opcode, MALFORMED, with_byte(0, 1));
}

#[test]
fn a_wrong_size() {
    for segments in [0, 1, 2, 5, 64] {
        refuses(Violation::Size, MALFORMED, with_byte(7, segments));
    }
    refuses(Violation::Size, MALFORMED, |driver| send(driver, &inline(&[0; 13])[..16]));
}

#[test]
fn stale_bytes_in_reserved_fields() {
    for offset in [8, 9, 10, 11, 16, 20, 21, 27] {
        refuses(Violation::Reserved, MALFORMED, with_byte(offset, 1));
    }
}

#[test]
fn too_little_inline_header() {
    for (opcode, len) in [(0x0a, 0), (0x0a, 17), (0x29, 0)] {
        refuses(Violation::InlineHeader, MALFORMED, |driver| {
            driver.wqe(opcode, &[&ethernet(0, 0, &vec![1; len]), &driver.pointer(0, 60)])
        });
    }
}

#[test]
fn inconsistent_segmentation() {
    let header =
        |protocol| unfinished(&each_kind().find(|flow| flow.protocol == protocol).unwrap(), &[]);
    let (tcp, udp) = (header(Protocol::Tcp), header(Protocol::Udp));
    let with_payload = [&tcp[..], &[0]].concat();
    for (checksums, mss, header) in [
        (0xc0, 0, &tcp[..]),
        (0x40, 500, &tcp),
        (0xc0, 500, &tcp[..50]),
        (0xc0, 500, &udp),
        (0xc0, 500, &with_payload),
    ] {
        refuses(Violation::Segmentation, MALFORMED, lso(checksums, mss, header, 3000));
    }
    refuses(Violation::Segmentation, MALFORMED, with_byte(23, 1));
    refuses(Violation::Length, LENGTH, lso(0xc0, 1461, &tcp, 3000));
    refuses(Violation::Length, LENGTH, lso(0xc0, 1460, &tcp, (1 << 18) + 1));
    refuses_with(
        Config { lso_limit: 0, ..Config::default() },
        Violation::Opcode,
        MALFORMED,
        |driver| {
            let wqe = lso(0xc0, 1460, &tcp, 3000)(driver);
            driver.post(&wqe);
        },
    );
}

#[test]
fn a_multi_packet_wqe_without_a_frame() {
    let config = Config { min_inline: 0, ..Config::default() };
    refuses_with(config, Violation::Size, MALFORMED, |driver| {
        driver.post(&driver.wqe(0x29, &[&ethernet(0, 0, &[])]));
    });
}

#[test]
fn a_frame_too_long_or_too_short() {
    refuses(Violation::Length, LENGTH, |driver| send(driver, &driver.pointer(0, 1501)));
    refuses_with(
        Config { min_inline: 0, ..Config::default() },
        Violation::Length,
        LENGTH,
        |driver| {
            driver.post(&driver.wqe(0x0a, &[&ethernet(0, 0, &[]), &driver.pointer(0, 13)]));
        },
    );
}

#[test]
fn a_wrong_key() {
    refuses(Violation::Key, PROTECTION, |driver| send(driver, &pointer(driver.key + 1, 0, 42)));
    refuses(Violation::Key, PROTECTION, |driver| {
        let foreign = driver.register_again(1, Access::READ_ONLY);
        send(driver, &pointer(foreign, 0, 42))
    });
}

#[test]
fn a_buffer_out_of_bounds() {
    refuses(Violation::Bounds, PROTECTION, |driver| {
        send(driver, &driver.pointer(MEMORY_LEN - 41, 42))
    });
    refuses(Violation::Bounds, PROTECTION, with_byte(60, 0x0f));
    refuses(Violation::Bounds, PROTECTION, |driver| send(driver, &driver.pointer(0, 0)));
}

#[test]
fn an_overwritten_queue() {
    refuses(Violation::QueueOverrun, MALFORMED, |driver| {
        (0..16).for_each(|_| driver.write(&sound(driver)));
        sound(driver)
    });
}

#[test]
fn a_register_that_differs_from_the_queue() {
    for (len, flipped) in [(8, 3), (64, 63), (32, 32)] {
        refuses_with(Config::default(), Violation::Doorbell, MALFORMED, |driver| {
            let mut wqe = sound(driver);
            driver.write(&wqe);
            wqe[flipped] ^= 1;
            driver.ring(&wqe[..len]);
        });
    }
    let concurrent = Config { concurrent: true, ..Config::default() };
    refuses_with(concurrent, Violation::Doorbell, MALFORMED, |driver| {
        let mut wqe = sound(driver);
        driver.write(&wqe);
        wqe[63] ^= 1;
        driver.ring(&wqe);
    });
}

#[test]
fn blueflame_where_it_is_not_allowed() {
    let copy = |driver: &mut Driver| {
        let wqe = sound(driver);
        driver.write(&wqe);
        driver.ring(&wqe);
    };
    refuses_with(
        Config { blueflame: false, ..Config::default() },
        Violation::BlueFlame,
        MALFORMED,
        copy,
    );
    refuses_with(Config::default(), Violation::BlueFlame, MALFORMED, |driver| {
        driver.post(&driver.wqe(0, &[]));
        driver.half = 0;
        copy(driver);
    });
}

#[test]
fn only_the_documented_transitions_are_allowed() {
    use QpState::{Error as Failed, Init, ReadyToReceive as Rtr, ReadyToSend as Rts, Reset};
    let (mut driver, _wire) = Driver::new(Config::default());
    let (card, qp, states) = (&mut driver.card, driver.qp.number, [Reset, Init, Rtr, Rts, Failed]);
    let allowed: [&[_]; 5] = [
        &[Reset, Init],
        &[Reset, Init, Rtr, Failed],
        &[Reset, Rts, Failed],
        &[Reset, Rts, Failed],
        &[Reset, Failed],
    ];
    for (index, from) in states.into_iter().enumerate() {
        for to in states {
            states[..=index].iter().for_each(|state| card.modify_qp(qp, *state).unwrap());
            let expected = if allowed[index].contains(&to) {
                Ok(())
            } else {
                Err(Error::Transition(from, to))
            };
            assert_eq!(card.modify_qp(qp, to), expected);
        }
    }
}

#[test]
fn commands_check_their_arguments_and_fail_on_request() {
    let (mut driver, _wire) = Driver::new(Config::default());
    let rule = driver.steer(&each_kind().next().unwrap(), 1);
    let card = &mut driver.card;
    assert!(matches!(card.create_cq(4, 32), Err(Error::Invalid(_))));
    assert!(matches!(card.create_cq(u32::MAX, 64), Err(Error::Invalid(_))));
    assert_eq!(card.destroy_cq(driver.cq.number), Err(Error::Busy("completion queue")));
    assert_eq!(card.destroy_qp(driver.qp.number), Err(Error::Busy("queue pair")));

    card.inject(Fault::FailCommand(1));
    let made = [(); 3]
        .map(|()| card.create_cq(4, 64).map(|cq| (cq.cqe_count, card.destroy_cq(cq.number))));
    assert_eq!(made, [Ok((8, Ok(()))), Err(Error::Failed), Ok((8, Ok(())))]);

    card.destroy_rule(rule).unwrap();
    card.destroy_qp(driver.qp.number).unwrap();
    card.destroy_cq(driver.cq.number).unwrap();
    card.deregister(driver.key).unwrap();
    assert_eq!(card.objects(), shunt_model::Objects::default());
}

#[test]
fn segmentation_of_a_frame_with_cwr() {
    let mut header = unfinished(&each_kind().find(|it| it.protocol == Protocol::Tcp).unwrap(), &[]);
    header[47] |= 0x80;
    refuses(Violation::Segmentation, MALFORMED, lso(0xc0, 1000, &header, 3000));
}
