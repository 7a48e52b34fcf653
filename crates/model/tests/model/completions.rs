//! Completion queues: sizes, flushing, overruns and arming.

use std::time::Duration;

use shunt_model::{Card, Config, Event, Fault, MemoryPort, QpKind, QpState, Violation};

use crate::driver::{Driver, poke};
use crate::frames::{finished, udp_to};

fn with_cq(entries: u32, cqe_size: u32) -> Driver {
    let card = Card::new(Config::default(), MemoryPort::pair(1500).unwrap().0).unwrap();
    let mut driver = Driver::in_reset(card, QpKind::RawPacket, entries, cqe_size);
    driver.start();
    driver
}

#[test]
fn both_cqe_sizes_pass_ownership_over_several_laps() {
    for size in [64, 128] {
        let mut driver = with_cq(3, size);
        for counter in 0..20 {
            driver.post(&driver.wqe(0, &[]));
            assert_eq!(driver.summaries(), [(0, counter, 0)]);
        }
    }
}

#[test]
fn an_error_flushes_everything_and_reset_starts_afresh() {
    let mut driver = with_cq(63, 64);
    driver.post_receives(2);
    driver.card.inject(Fault::SendError(0x15));
    for _ in 0..2 {
        let mut unsignalled = driver.wqe(0, &[]);
        unsignalled[11] = 0;
        driver.post(&unsignalled);
    }
    driver.post_receives(1);
    assert_eq!(driver.summaries(), [(13, 0, 0x15), (13, 1, 5)], "the receive queue runs on");
    driver.card.modify_qp(driver.qp.number, QpState::Error).unwrap();
    assert_eq!(driver.summaries(), [(14, 0, 5), (14, 1, 5), (14, 2, 5)]);
    assert_eq!(driver.card.first_violation(), None);

    driver.card.modify_qp(driver.qp.number, QpState::Reset).unwrap();
    (driver.produced, driver.posted) = (0, 0);
    driver.start();
    driver.post(&driver.wqe(0, &[]));
    assert_eq!(driver.summaries(), [(0, 0, 0)]);
}

#[test]
fn a_moderated_event_waits_for_its_count_or_its_time_but_the_entries_do_not() {
    let mut driver = with_cq(63, 64);
    driver.card.moderate_cq(driver.cq.number, 3, 0).unwrap();
    driver.arm(0);
    driver.card.take_armings();
    for entries in 1..=3 {
        driver.post(&driver.wqe(0, &[]));
        assert_eq!(driver.summaries().len(), 1);
        assert_eq!(driver.card.take_completion_event().is_some(), entries == 3);
    }

    driver.card.moderate_cq(driver.cq.number, 100, 2000).unwrap();
    driver.arm(1);
    driver.card.take_armings();
    let start = std::time::Instant::now();
    driver.post(&driver.wqe(0, &[]));
    while driver.card.take_completion_event().is_none() {
        assert!(start.elapsed().as_secs() < 30);
        driver.card.take_armings();
    }
    assert!(start.elapsed().as_micros() >= 1990);
    assert!(driver.card.moderate_cq(driver.cq.number, 1, 4096).is_err());
}

#[test]
fn an_overrun_is_fatal_and_shows_only_as_an_event() {
    let mut driver = with_cq(3, 64);
    (0..5).for_each(|_| driver.post(&driver.wqe(0, &[])));
    assert_eq!(driver.summaries().len(), 4);
    driver.post(&driver.wqe(0, &[]));
    assert_eq!(driver.summaries(), []);
    let events: Vec<_> = std::iter::from_fn(|| driver.card.take_event()).collect();
    assert_eq!(events, [Event::CqError(driver.cq.number), Event::QpFatal(driver.qp.number)]);
    assert_eq!(driver.card.first_violation(), Some(Violation::CqOverrun));
}

#[test]
fn one_arming_gives_one_event_and_needs_the_next_sequence_number() {
    let (mut driver, wire) = Driver::new(Config::default());
    driver.steer(&udp_to(1, 7), 0);
    driver.post_receives(8);
    for (sequence, fires) in [(0, true), (0, false), (1, true)] {
        driver.arm(sequence);
        assert!(driver.card.before_sleep() && !driver.is_woken_within(Duration::ZERO));
        (0..2).for_each(|_| wire.send(&finished(&udp_to(1, 7), &[])));
        assert!(driver.is_woken_within(Duration::ZERO));
        assert_eq!(driver.summaries().len(), 2);
        assert_eq!(driver.card.take_completion_event(), fires.then_some(driver.cq.number));
        assert_eq!(driver.card.take_completion_event(), None);
    }
}

#[test]
fn arming_behind_a_completion_fires_at_once() {
    let mut driver = with_cq(3, 64);
    driver.post(&driver.wqe(0, &[]));
    driver.arm(0);
    assert!(!driver.card.before_sleep());
    assert_eq!(driver.card.take_completion_event(), Some(driver.cq.number));
}

#[test]
fn arming_without_the_record_is_a_violation() {
    let mut driver = with_cq(3, 64);
    driver.arm(0);
    poke(driver.cq.record.cast(), 4, &[1; 4]);
    driver.card.before_sleep();
    assert_eq!(driver.card.first_violation(), Some(Violation::Arming));
}
