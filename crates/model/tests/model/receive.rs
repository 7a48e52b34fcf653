//! Steering, and filling receive WQEs.

use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_model::{Access, Config, Error, Fault, Rule, Violation, Vlan};

use crate::driver::{BUFFERS, Driver, pointer, terminator};
use crate::frames::{each_kind, finished, number_in, numbered, tagged, udp_to};

#[test]
fn a_completion_describes_its_frame() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.post_receives(1);
    for (tag, flow) in (1..).zip(each_kind()) {
        driver.steer(&flow, tag);
        let (frame, before) = (finished(&flow, &[5; 31]), shunt_sys::realtime_nanos());
        wire.send(&frame);
        let (cqe, received) = driver.next_frame().unwrap();
        let headers = if flow.local.0.is_ipv4() { 8 } else { 4 }
            | if flow.protocol == Protocol::Udp { 0x20 } else { 0x10 };
        assert_eq!((&received, cqe.word(56), cqe.0[28], cqe.0[29]), (&frame, tag, 7, headers));
        let time = driver.card.system_time(u64::from(cqe.word(48)) << 32 | u64::from(cqe.word(52)));
        assert!((before..=shunt_sys::realtime_nanos()).contains(&time));

        driver.card.inject(Fault::CorruptReceived);
        wire.send(&frame);
        let (cqe, received) = driver.next_frame().unwrap();
        assert_eq!((cqe.0[28], received.last()), (3, Some(&!5)));
    }
}

#[test]
fn the_most_specific_rule_takes_a_frame() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.post_receives(4);
    let (flow, qp) = (udp_to(1, 7), driver.qp.number);
    let frame = finished(&flow, &[]);
    let tag_of = |driver: &mut Driver, frame: &[u8]| {
        wire.send(frame);
        driver.next_frame().map(|(cqe, _)| cqe.word(56))
    };
    assert_eq!(tag_of(&mut driver, &frame), None);
    driver.steer(&FlowKey { remote: None, ..flow }, 1);
    assert_eq!(tag_of(&mut driver, &frame), Some(1));

    let mut on_vlan = Rule::new(&flow, Delivery::Exclusive, 2);
    on_vlan.matches.vlan = Vlan::Id(5);
    let rule = driver.card.create_rule(qp, on_vlan).unwrap();
    assert_eq!(driver.card.create_rule(qp, Rule { tag: 3, ..on_vlan }), Err(Error::Exists));
    assert_eq!(tag_of(&mut driver, &tagged(&frame, 5)), Some(2));
    assert_eq!(tag_of(&mut driver, &tagged(&frame, 6)), Some(1));
    driver.card.destroy_rule(rule).unwrap();
    assert_eq!(tag_of(&mut driver, &tagged(&frame, 5)), Some(1));

    let mut fragment = frame.clone();
    fragment[20] = 0x20;
    assert_eq!(tag_of(&mut driver, &fragment), None);
}

#[test]
fn of_two_unequal_rules_in_one_table_only_the_first_counts() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.post_receives(4);
    let flow = udp_to(1, 7);
    for (vlan, tag) in [(Vlan::Untagged, 1), (Vlan::Any, 2), (Vlan::Id(5), 3)] {
        let mut rule = Rule::new(&flow, Delivery::Shared, tag);
        rule.matches.vlan = vlan;
        driver.card.create_rule(driver.qp.number, rule).unwrap();
    }
    let frame = finished(&flow, &[]);
    for (frame, tag) in [(tagged(&frame, 5), 2), (frame, 1)] {
        wire.send(&frame);
        assert_eq!(driver.next_frame().unwrap().0.word(56), tag);
    }
}

#[test]
fn a_frame_that_is_too_long_takes_its_wqe_and_leaves_the_queue_running() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.steer(&udp_to(1, 7), 0);
    driver.post_receive_wqe(&[driver.pointer(BUFFERS, 41), terminator()].concat());
    driver.post_receives(1);
    (0..2).for_each(|_| wire.send(&finished(&udp_to(1, 7), &[])));
    assert_eq!(driver.summaries(), [(14, 0, 1), (2, 1, 0)]);
    assert_eq!(driver.card.first_violation(), None);
}

#[test]
fn frames_are_lost_without_a_wqe_or_on_request() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.steer(&udp_to(1, 7), 0);
    driver.post_receives(1);
    driver.card.inject(Fault::DropReceived(1));
    (0..3).for_each(|number| wire.send(&finished(&udp_to(1, 7), &numbered(number))));
    assert_eq!(number_in(&driver.next_frame().unwrap().1), 1);
    assert_eq!((driver.next_frame(), driver.card.counters().out_of_buffer), (None, 1));
}

#[test]
fn a_frame_is_scattered_over_the_list() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.steer(&udp_to(1, 7), 0);
    driver.post_receive_wqe(&[driver.pointer(0, 42), driver.pointer(100, 42)].concat());
    wire.send(&finished(&udp_to(1, 7), &[0xcc; 3]));
    assert_eq!(driver.poll().unwrap().word(44), 45);
    assert_eq!(driver.memory()[99..104], [99, 0xcc, 0xcc, 0xcc, 103]);
}

#[test]
fn a_wrong_receive_wqe_fails_its_queue() {
    type Mistake = fn(&mut Driver) -> [Vec<u8>; 2];
    let mistakes: [(Violation, u8, Mistake); 4] = [
        (Violation::Key, 4, |driver| [driver.pointer(BUFFERS, 99), vec![0; 16]]),
        (Violation::Bounds, 4, |driver| [driver.pointer(BUFFERS, 1 << 20), terminator()]),
        (Violation::Access, 4, |driver| {
            [pointer(driver.register_again(0, Access::READ_ONLY), 0, 99), terminator()]
        }),
        (Violation::QueueOverrun, 2, |driver| {
            driver.post_receives(16);
            [driver.pointer(BUFFERS, 99), terminator()]
        }),
    ];
    for (violation, syndrome, mistake) in mistakes {
        let (mut driver, wire) = Driver::new(Config::default());
        driver.steer(&udp_to(1, 7), 0);
        let wqe = mistake(&mut driver).concat();
        driver.post_receive_wqe(&wqe);
        driver.post_receives(1);
        wire.send(&finished(&udp_to(1, 7), &[]));
        assert_eq!(driver.summaries()[..2], [(14, 0, syndrome), (14, 1, 5)]);
        assert_eq!(driver.card.first_violation(), Some(violation));
    }
}

#[test]
fn no_truncated_or_damaged_frame_upsets_the_card() {
    let (mut driver, wire) = Driver::new(Config { min_inline: 0, ..Config::default() });
    driver
        .card
        .create_rule(
            driver.qp.number,
            Rule { matches: Default::default(), ..Rule::new(&udp_to(1, 7), Delivery::Shared, 0) },
        )
        .unwrap();
    driver.post_receives(1);
    for frame in each_kind().map(|flow| finished(&flow, &[1; 9])) {
        let damaged = (0..frame.len()).flat_map(|at| {
            [0, 0x4f, 0xff].map(|byte| [&frame[..at], &[byte], &frame[at + 1..]].concat())
        });
        for frame in damaged.chain((18..frame.len()).map(|len| frame[..len].to_vec())) {
            wire.send(&frame);
            driver.post(&driver.inline_send(&frame));
            assert_eq!(driver.next_frame().unwrap().1, frame);
            assert_eq!(wire.recv().unwrap().len(), frame.len().max(60));
        }
    }
}
