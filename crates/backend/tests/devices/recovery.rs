//! Faults in mid-transfer: every buffer comes back, and the device returns or says that it cannot.

use std::sync::Arc;

use shunt_backend::Backend;
use shunt_device::{Doorbell, Frame, Health, SendError};
use shunt_model::{Card, Config, Execution, Fault, MemoryPort, QpState};
use shunt_netlink::{Link, LinkKind};
use shunt_ring::{Region, Ring};
use shunt_stats::Publisher;

use crate::frames::*;
use crate::model::{Rig, small_queues};

/// A device with sends that the card has not read, and arrivals that nobody has.
fn busy() -> (Rig, u64) {
    let mut rig = Rig::new(&small_queues());
    let free = rig.free_when_idle();
    rig.assert_carries();
    rig.card().set_execution(Execution::Held);
    for seed in 0..7 {
        rig.queue(UDP, &pattern(seed, 200 * seed)).unwrap();
        rig.wire.send(&UDP.on_wire(FAR, &[0; 64]));
    }
    rig.device.flush();
    (rig, free)
}

fn all_buffers_are_free(rig: &Rig) -> bool {
    let counters = rig.device.counters();
    counters.free_buffers == counters.total_buffers
}

#[test]
fn after_an_error_the_queue_pair_is_drained_and_restarted() {
    for fault in [Fault::SendError(0x04), Fault::ReceiveError(0x04), Fault::QpFatal] {
        let (mut rig, free) = busy();
        rig.card().inject(fault);
        rig.card().execute(1);
        while rig.device.receive().is_some() {}

        assert_eq!(rig.device.maintain(true), Health::Down, "{fault:?}: sends are outstanding");
        assert_eq!(rig.queue(UDP, &[]), Err(SendError::Down));
        rig.card().set_execution(Execution::Prompt);
        assert_eq!(rig.device.maintain(false), Health::Up);

        assert!(rig.device.counters().error_completions > 0);
        assert_eq!(rig.device.counters().free_buffers, free);
        rig.sent();
        while rig.device.receive().is_some() {}
        for _ in 0..50 {
            rig.assert_carries();
        }
    }
}

#[test]
fn a_port_that_goes_down_returns_every_buffer_and_comes_back_with_its_rules() {
    let (mut rig, free) = busy();
    rig.card().inject(Fault::PortDown);
    rig.card().set_execution(Execution::Prompt);
    for _ in 0..3 {
        assert_eq!(rig.device.maintain(true), Health::Down);
    }
    assert!(all_buffers_are_free(&rig) && rig.device.receive().is_none());
    assert_eq!(rig.card().qp_state(0x106), Some(QpState::Reset));
    assert_eq!(rig.queue(UDP, &[]), Err(SendError::Down));

    rig.card().inject(Fault::PortUp);

    assert_eq!(rig.device.maintain(false), Health::Up);
    rig.assert_carries();
    assert_eq!(rig.free_when_idle(), free);
}

#[test]
fn a_dead_card_fails_for_good_with_every_buffer_back() {
    let (mut rig, _) = busy();
    rig.card().inject(Fault::Fatal);
    assert_eq!([rig.device.maintain(true), rig.device.maintain(true)], [Health::Failed; 2]);
    assert!(all_buffers_are_free(&rig) && rig.device.receive().is_none());
    assert_eq!(rig.queue(UDP, &[]), Err(SendError::Down));
    rig.device.unsteer(&UDP.flow()).unwrap();
}

#[test]
fn a_command_that_fails_during_a_restart_fails_the_device() {
    for succeeding in 1..5 {
        let (mut rig, _) = busy();
        rig.card().inject(Fault::QpFatal);
        rig.card().inject(Fault::FailCommand(succeeding));
        rig.card().set_execution(Execution::Prompt);
        assert_eq!(rig.device.maintain(true), Health::Failed);
        assert!(all_buffers_are_free(&rig));
    }
}

#[test]
fn a_queue_pair_that_refuses_the_error_state_is_reset_without_draining() {
    let (mut rig, free) = busy();
    rig.card().inject(Fault::QpFatal);
    rig.card().inject(Fault::FailCommand(0));
    assert_eq!(rig.device.maintain(true), Health::Up);
    assert_eq!(rig.device.counters().free_buffers, free);
}

#[test]
fn errors_without_end_fail_the_device() {
    let mut rig = Rig::new(&small_queues());
    let gave_up = (0..10_000).any(|_| {
        rig.card().inject(Fault::QpFatal);
        rig.device.maintain(true) == Health::Failed
    });
    assert!(gave_up);
}

#[test]
fn a_ring_keeps_a_region_for_as_long_as_the_card_may_read_it() {
    let (port, _wire) = MemoryPort::pair(1500).unwrap();
    let card = Card::new(Config::default(), port).unwrap();
    let device = Backend::on_model(card, &small_queues()).unwrap();
    let (name, kind, publisher) =
        ("model".into(), LinkKind::Ethernet, Publisher::create(None).unwrap());
    let link = Link {
        index: 1,
        name,
        mac: [2; 6],
        mtu: 1500,
        up: true,
        running: true,
        kind,
        master: None,
    };
    let (mut ring, memory) = (Ring::new(device, link, &publisher), Arc::new(pattern(0, 1000)));
    // SAFETY: the region owns the memory, and is deregistered.
    let region = unsafe { ring.register(Region::new(memory[..].into(), Arc::clone(&memory))) };
    ring.device().model().unwrap().set_execution(Execution::Held);
    let (headers, key) = (TCP.headers(NEAR, memory.len(), 0), region.key());
    ring.send(&Frame { key, ..TCP.frame(&headers, &memory) }, Doorbell::Now).unwrap();

    ring.deregister(region);
    ring.release_regions();
    assert_eq!(Arc::strong_count(&memory), 2);

    ring.device().model().unwrap().set_execution(Execution::Prompt);
    ring.release_regions();
    assert_eq!(Arc::strong_count(&memory), 1);
    assert_eq!(ring.device().model().unwrap().objects().regions, 1);
}

#[test]
fn each_failed_step_of_opening_is_an_error_of_one_line() {
    let open = |succeeding| {
        let mut card = Card::new(Config::default(), MemoryPort::pair(1500).unwrap().0).unwrap();
        card.inject(Fault::FailCommand(succeeding));
        Backend::on_model(card, &small_queues()).err().map(|error| error.to_string())
    };
    let messages: Vec<_> = (0..100).map_while(open).collect();
    assert_eq!(messages.len(), 7, "two completion queues, a queue pair, memory and three states");
    assert!(
        messages.iter().all(|line| line.contains("failed the command") && !line.contains('\n'))
    );
}
