//! What well-formed WQEs put on the wire.

use std::time::Instant;

use shunt_device::{Pacing, Protocol};
use shunt_model::{Config, Error, Event, Execution, Fault, QpState, Violation};
use shunt_netns::eventually;

use crate::driver::{Driver, ethernet, inline};
use crate::frames::{
    each_kind, finished, has_right_checksums, numbered, tagged, udp_to, unfinished,
};

fn hex(words: &str) -> Vec<u8> {
    let word = |word| u32::from_str_radix(word, 16).unwrap().to_be_bytes();
    words.split_whitespace().flat_map(word).collect()
}

fn minimum_inline(min_inline: usize) -> Config {
    Config { min_inline, ..Config::default() }
}

/// These bytes are what libmlx5 44 writes.
#[test]
fn libmlx5s_wqes_send_the_bytes_that_they_name() {
    let expected: Vec<u8> = (0..60).collect();
    let (mut driver, wire) = Driver::new(minimum_inline(18));
    driver.post(&hex("0000000a 00010604 00000008 00000000  00000000 c0000000 00000000 00120001
                      02030405 06070809 0a0b0c0d 0e0f1011  0000002a 00003034 00000000 10000012"));
    driver.post(&hex("0000010a 00010606 00000000 00000000  00000000 00000000 00000000 00120001
                      02030405 06070809 0a0b0c0d 0e0f1011  8000002a 12131415 16171819 1a1b1c1d
                      1e1f2021 22232425 26272829 2a2b2c2d  2e2f3031 32333435 36373839 3a3bffff"));
    assert_eq!([wire.recv().unwrap(), wire.recv().unwrap()], [&expected[..]; 2]);
    assert_eq!(driver.poll().unwrap().word(56), 0x0a00_0106);
    assert_eq!(driver.poll(), None);

    let (mut driver, wire) = Driver::new(minimum_inline(0));
    driver.post(&hex("0000000a 00010603 00000008 00000000  00000000 c0000000 00000000 00000000
                      0000003c 00003034 00000000 10000000"));
    assert_eq!(wire.recv().unwrap(), expected);
}

#[test]
fn checksums_are_filled_in_only_on_request() {
    let (mut driver, wire) = Driver::new(Config::default());
    for flow in each_kind() {
        let (before, after) = (unfinished(&flow, &[7; 33]), finished(&flow, &[7; 33]));
        driver.post(&driver.inline_send(&before));
        assert_eq!(wire.recv().unwrap(), after);
        driver.post(&driver.inline_send(&tagged(&before, 5)));
        assert_eq!(wire.recv().unwrap(), tagged(&after, 5));
        driver.post(&driver.wqe(0x0a, &[&ethernet(0, 0, &before)]));
        assert_eq!(wire.recv().unwrap(), before);
    }
}

#[test]
fn a_short_frame_is_padded_and_a_nop_sends_nothing() {
    let (mut driver, wire) = Driver::new(Config::default());
    let mut dummy = driver.inline_send(&finished(&udp_to(2, 7), &[1; 80]));
    dummy[3] = 0;
    driver.post(&dummy);
    driver.post(&driver.inline_send(&unfinished(&udp_to(2, 7), &[])));
    assert_eq!(wire.recv().unwrap(), [finished(&udp_to(2, 7), &[]), vec![0; 18]].concat());
    assert_eq!(driver.summaries(), [(0, 0, 0), (0, 3, 0)]);
}

#[test]
fn lso_cuts_the_payload_and_mends_each_header() {
    for flow in each_kind().filter(|flow| flow.protocol == Protocol::Tcp) {
        let (mut driver, wire) = Driver::new(Config::default());
        let header = unfinished(&flow, &[]);
        let data = [driver.pointer(0, 1000), driver.pointer(1000, 2000)].concat();
        driver.post(&driver.wqe(0x0e, &[&ethernet(0xc0, 1400, &header), &data]));

        let (tcp, mut payload) = (header.len() - 20, Vec::new());
        for (number, (sequence, flags)) in
            [(0xffff_ff00_u32, 0x10), (1144, 0x10), (2544, 0x19)].into_iter().enumerate()
        {
            let frame = wire.recv().unwrap();
            assert!(has_right_checksums(&frame));
            assert_eq!(
                (&frame[tcp + 4..tcp + 8], frame[tcp + 13]),
                (&sequence.to_be_bytes()[..], flags)
            );
            assert!(flow.local.0.is_ipv6() || usize::from(frame[19]) == 5 + number);
            payload.extend_from_slice(&frame[header.len()..]);
        }
        assert_eq!((wire.recv(), &payload[..]), (None, &driver.memory()[..3000]));
    }
}

#[test]
fn a_multi_packet_wqe_sends_one_frame_for_each_segment() {
    let (mut driver, wire) = Driver::new(minimum_inline(0));
    driver.post(
        &driver.wqe(0x29, &[&ethernet(0, 0, &[]), &driver.pointer(0, 70), &inline(&[9; 60])]),
    );
    assert_eq!([wire.recv().unwrap(), wire.recv().unwrap()], [(0..70).collect(), vec![9; 60]]);
    assert_eq!(driver.summaries(), [(0, 0, 0)]);
}

#[test]
fn blueflame_wqes_wrap_around_the_queue_and_the_counter() {
    let (mut driver, wire) = Driver::new(Config::default());
    let frame = finished(&udp_to(2, 7), &[3; 100]);
    for _ in 0..22_000 {
        let (counter, wqe) = (driver.produced, driver.inline_send(&frame));
        driver.write(&wqe);
        driver.ring(&wqe);
        assert_eq!(
            (driver.summaries(), wire.recv().unwrap()),
            (vec![(0, counter, 0)], frame.clone())
        );
    }
    assert_eq!(driver.card.counters().blueflames, 22_000);
}

#[test]
fn nothing_executes_until_the_register_is_written() {
    let (mut driver, _wire) = Driver::new(Config::default());
    driver.write(&driver.wqe(0, &[]));
    let last = driver.wqe(0, &[]);
    driver.write(&last);
    assert_eq!(driver.summaries(), []);
    driver.ring(&last[..8]);
    assert_eq!(driver.summaries(), [(0, 0, 0), (0, 1, 0)]);
}

#[test]
fn a_late_wqe_reads_its_buffer_and_its_key_when_it_executes() {
    let (mut driver, wire) = Driver::new(minimum_inline(0));
    driver.card.set_execution(Execution::Held);
    for _ in 0..2 {
        driver.post(&driver.wqe(0x0a, &[&ethernet(0, 0, &[]), &driver.pointer(0, 60)]));
    }
    driver.memory()[..60].fill(0xaa);
    assert_eq!((driver.poll(), driver.card.execute(1)), (None, 1));
    assert_eq!(wire.recv().unwrap(), [0xaa; 60]);

    driver.card.deregister(driver.key).unwrap();
    driver.register_again(0, shunt_model::Access::READ_ONLY);
    driver.card.set_execution(Execution::Late { seed: 1 });
    assert!(driver.card.before_sleep());
    assert_eq!(driver.summaries(), [(0, 0, 0), (13, 1, 0x04)]);
    assert_eq!(driver.card.first_violation(), Some(Violation::Key));
}

#[test]
fn a_rate_limit_spaces_frames_and_ends_with_rts() {
    let (mut driver, wire) = Driver::new(Config::default());
    let limit = Some(Pacing { kilobits_per_second: 80, ..Pacing::default() });
    driver.card.set_rate_limit(driver.qp.number, limit).unwrap();
    let start = Instant::now();
    for _ in 0..4 {
        driver.post(&driver.inline_send(&unfinished(&udp_to(2, 7), &[0; 58])));
    }
    eventually(|| driver.poll().filter(|cqe| cqe.summary().1 == 9));
    assert!(start.elapsed().as_millis() >= 29, "each 100 bytes take 10 ms");
    assert_eq!(std::iter::from_fn(|| wire.recv()).count(), 4);

    driver.card.modify_qp(driver.qp.number, QpState::Error).unwrap();
    assert!(matches!(driver.card.set_rate_limit(driver.qp.number, limit), Err(Error::Invalid(_))));
}

#[test]
fn a_lossy_or_dead_link_still_completes_sends() {
    let (mut driver, wire) = Driver::new(Config::default());
    let faults = [Fault::DropSent(1), Fault::PortDown, Fault::PortUp, Fault::Fatal];
    for (number, fault) in faults.into_iter().enumerate() {
        driver.card.inject(fault);
        driver.post(&driver.inline_send(&unfinished(&udp_to(2, 7), &numbered(number as u32))));
    }
    assert_eq!((wire.recv(), wire.recv()), (Some(finished(&udp_to(2, 7), &numbered(2))), None));
    assert_eq!(driver.summaries().len(), 3);
    let events: Vec<_> = std::iter::from_fn(|| driver.card.take_event()).collect();
    assert_eq!(events, [Event::PortDown, Event::PortUp, Event::DeviceFatal]);
    assert_eq!(driver.card.modify_qp(driver.qp.number, QpState::Reset), Err(Error::Failed));
    assert_eq!(driver.card.destroy_qp(driver.qp.number), Ok(()));
}
