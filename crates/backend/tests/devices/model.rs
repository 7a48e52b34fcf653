//! The mlx5 data path on the in-process model, which refuses whatever a card would.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::ptr::NonNull;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_backend::Backend;
use shunt_device::{Checksum, Delivery, Doorbell, Frame, Health, Pacing, Received, SendError};
use shunt_model::{Card, Config, Execution, Fault, MemoryPort};
use shunt_ring::{Flaw, Packet};
use shunt_settings::Settings;

use crate::frames::*;

/// A device, and the far end of its wire.
pub(crate) struct Rig {
    pub(crate) device: Backend,
    pub(crate) wire: MemoryPort,
}

pub(crate) fn small_queues() -> Settings {
    Settings { send_queue: 16, receive_queue: 16, ..Settings::default() }
}

impl Rig {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self::on(Config::default(), 1500, settings)
    }

    pub(crate) fn on(config: Config, mtu: usize, settings: &Settings) -> Self {
        let (port, wire) = MemoryPort::pair(mtu).unwrap();
        let mut device = Backend::on_model(Card::new(config, port).unwrap(), settings).unwrap();
        for (tag, talk) in (1..).zip(TALKS) {
            device.steer(&talk.flow(), Delivery::Exclusive, tag).unwrap();
        }
        Self { device, wire }
    }

    pub(crate) fn card(&mut self) -> &mut Card {
        self.device.model().unwrap()
    }

    pub(crate) fn queue(&mut self, talk: Talk, payload: &[u8]) -> Result<(), SendError> {
        self.device
            .send(&talk.frame(&talk.headers(NEAR, payload.len(), 0), payload), Doorbell::Later)
    }

    pub(crate) fn sent(&self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.wire.recv()).collect()
    }

    /// Checks that a short and a long frame pass each way.
    #[track_caller]
    pub(crate) fn assert_carries(&mut self) {
        for payload in [pattern(1, 64), pattern(2, 1000)] {
            self.queue(UDP, &payload).unwrap();
            self.device.flush();
            assert_eq!(self.sent(), [UDP.on_wire(NEAR, &payload)]);
            self.wire.send(&UDP.on_wire(FAR, &payload));
            assert_eq!(self.device.receive().unwrap().bytes, UDP.on_wire(FAR, &payload));
        }
    }

    /// The free buffers once housekeeping has found the device idle.
    pub(crate) fn free_when_idle(&mut self) -> u64 {
        self.device.maintain(false);
        self.device.maintain(false);
        self.device.counters().free_buffers
    }

    fn is_awake(&self) -> bool {
        let fd = self.device.wake_fd();
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.card().first_violation(), None);
        }
    }
}

#[test]
fn every_size_leaves_intact_on_every_kind_of_card() {
    for (min_inline, blueflame, inline_limit) in [(18, true, 204), (0, false, 0), (18, true, 884)] {
        let config = Config { min_inline, blueflame, ..Config::default() };
        let mut rig = Rig::on(config, 1500, &Settings { inline_limit, ..small_queues() });
        for talk in TALKS {
            let longest = 1514 - talk.headers(NEAR, 0, 0).len();
            for len in 0..=longest {
                let payload = pattern(len, len);
                rig.queue(talk, &payload).unwrap();
                rig.device.flush();
                assert_eq!(rig.sent(), [padded(talk.on_wire(NEAR, &payload))], "{talk:?} {len}");
            }
            assert_eq!(rig.queue(talk, &pattern(0, longest + 1)), Err(SendError::TooLong));
        }
        assert_eq!(rig.card().counters().blueflames != 0, blueflame);
    }
}

#[test]
fn a_batch_costs_one_doorbell_and_one_send_in_n_a_completion() {
    let mut rig = Rig::new(&Settings { signal_interval: 8, ..Settings::default() });
    for seed in 0..40 {
        rig.queue(UDP, &pattern(seed, 64)).unwrap();
    }
    assert_eq!(rig.sent().len(), 0);
    rig.device.flush();
    rig.device.flush();
    rig.device.maintain(false);

    let counters = rig.device.counters();
    assert_eq!((counters.send_wqes, counters.doorbells, counters.send_completions), (40, 1, 5));
    assert_eq!(rig.sent().len(), 40);
}

#[test]
fn an_idle_queue_gets_its_buffers_back_with_one_nop() {
    let mut rig = Rig::new(&Settings::default());
    let free = rig.free_when_idle();
    for seed in 0..3 {
        rig.queue(UDP, &pattern(seed, 1000)).unwrap();
    }
    rig.device.flush();
    rig.device.maintain(false);
    assert_eq!(rig.device.counters().free_buffers, free - 3);

    assert_eq!((rig.free_when_idle(), rig.free_when_idle()), (free, free));
    assert_eq!((rig.device.counters().send_wqes, rig.sent().len()), (4, 3));
}

#[test]
fn a_stalled_card_pushes_back_and_loses_nothing() {
    for len in [64, 1000] {
        let mut rig = Rig::new(&small_queues());
        rig.card().set_execution(Execution::Held);
        let accepted =
            (0..100).take_while(|&seed| rig.queue(UDP, &pattern(seed, len)).is_ok()).count();
        assert_eq!(rig.queue(UDP, &pattern(0, len)), Err(SendError::Full));
        assert!(accepted >= 16 && rig.device.counters().send_full == 2);

        rig.card().execute(usize::MAX);

        let expected: Vec<_> =
            (0..accepted).map(|seed| UDP.on_wire(NEAR, &pattern(seed, len))).collect();
        assert_eq!(rig.sent(), expected);
        assert_eq!(rig.queue(UDP, &pattern(0, len)), Ok(()));
    }
}

#[test]
fn the_card_cuts_long_payloads_copied_or_in_place() {
    let mut rig = Rig::new(&Settings::default());
    let limit = rig.device.capabilities().segmentation_limit;
    assert!(limit > 64_000);
    let memory = pattern(7, limit + 1);
    // SAFETY: `memory` outlives its registration.
    let key = unsafe { rig.device.register(NonNull::from(&memory[..])) };
    for (talk, key) in [(TCP, None), (TCP, key), (TALKS[3], None), (TALKS[3], key)] {
        for (len, segment_size) in [(limit, 1400), (1401, 1400), (1400, 1400), (100, 40)].repeat(8)
        {
            let headers = talk.headers(NEAR, len, 0);
            let frame = Frame { key, segment_size, ..talk.frame(&headers, &memory[..len]) };
            rig.device.send(&frame, Doorbell::Later).unwrap();
            rig.device.flush();
            talk.assert_segments(&rig.sent(), &memory[..len], segment_size.into());
        }
    }
    let headers = TCP.headers(NEAR, 0, 0);
    for (len, segment_size) in [(limit + 1, 1400), (4000, 1461)] {
        let frame = Frame { segment_size, ..TCP.frame(&headers, &memory[..len]) };
        assert_eq!(rig.device.send(&frame, Doorbell::Later), Err(SendError::TooLong));
    }
    rig.device.deregister(key.unwrap());

    let without = Rig::new(&Settings { tso: false, ..small_queues() });
    assert_eq!(without.device.capabilities().segmentation_limit, 0);
}

#[test]
fn registered_memory_takes_no_buffer_and_is_read_once_no_frame_is_unsent() {
    let mut rig = Rig::new(&small_queues());
    let free = rig.free_when_idle();
    let memory = pattern(3, 1000);
    // SAFETY: `memory` outlives its registration.
    let key = unsafe { rig.device.register(NonNull::from(&memory[..])) };
    rig.card().set_execution(Execution::Late { seed: 1 });
    let headers = TCP.headers(NEAR, memory.len(), 0);
    for _ in 0..10 {
        rig.device.send(&Frame { key, ..TCP.frame(&headers, &memory) }, Doorbell::Later).unwrap();
    }
    assert_eq!(rig.device.counters().free_buffers, free);

    assert!((0..10_000).any(|_| rig.device.unsent().is_empty()));
    rig.device.deregister(key.unwrap());

    assert_eq!(rig.sent(), vec![TCP.on_wire(NEAR, &memory); 10]);
    assert_eq!(rig.card().objects().regions, 1);
}

#[test]
fn a_dummy_send_reaches_the_card_but_not_the_wire() {
    let mut rig = Rig::new(&small_queues());
    for payload in [pattern(0, 64), pattern(0, 1000)] {
        let headers = UDP.headers(NEAR, payload.len(), 0);
        rig.device
            .send(&Frame { dummy: true, ..UDP.frame(&headers, &payload) }, Doorbell::Later)
            .unwrap();
        rig.device.flush();
    }
    assert_eq!((rig.card().counters().blueflames, rig.sent().len()), (2, 0));
    rig.assert_carries();
}

#[test]
fn arrivals_carry_their_tag_checksum_verdict_and_time() {
    let mut rig = Rig::new(&small_queues());
    for (tag, talk) in (1..).zip(TALKS) {
        let (frame, before) = (talk.on_wire(FAR, &pattern(0, 100)), shunt_sys::realtime_nanos());
        rig.wire.send(&frame);
        let received = rig.device.receive().unwrap();
        assert_eq!((&received.bytes[..], received.tag), (&frame[..], tag));
        assert_eq!(received.checksum, Checksum::Trusted);
        let (ticks, time) = (received.hardware_time, received.system_time);
        assert!((before..=shunt_sys::realtime_nanos()).contains(&time));
        assert_eq!(rig.device.hardware_nanos(ticks), Some(time));

        rig.card().inject(Fault::CorruptReceived);
        rig.wire.send(&frame);
        assert_eq!(rig.device.receive().unwrap().checksum, Checksum::Unverified);
    }
}

#[test]
fn a_priority_tag_is_taken_off() {
    let mut rig = Rig::new(&small_queues());
    let frame = UDP.on_wire(FAR, &pattern(0, 100));
    rig.wire.send(&tagged(&frame, 0x6000));
    assert_eq!(rig.device.receive().unwrap().bytes, frame);
}

#[test]
fn another_vlans_frame_is_no_packet() {
    let mut rig = Rig::new(&small_queues());
    for talk in TALKS {
        rig.wire.send(&tagged(&talk.on_wire(FAR, &pattern(0, 100)), 0x6000 | 42));
        assert_eq!(Packet::parse(&rig.device.peek().unwrap()).err(), Some(Flaw::OtherProtocol));
        rig.device.consume();
    }
    rig.assert_carries();
}

#[test]
fn frames_that_are_too_long_are_counted_and_cost_no_other_frame() {
    let mut rig = Rig::new(&small_queues());
    for seed in 0..100 {
        let frame = UDP.on_wire(FAR, &pattern(seed, 100));
        rig.wire.send(&UDP.on_wire(FAR, &pattern(seed, 3000)));
        rig.wire.send(&frame);
        assert_eq!(rig.device.receive().unwrap().bytes, frame);
        assert_eq!(rig.device.maintain(true), Health::Up);
    }
    assert_eq!(rig.device.counters().receive_drops, 100);
}

#[test]
fn only_steered_flows_arrive_and_shared_ones_have_no_tag() {
    let mut rig = Rig::new(&small_queues());
    let (flow, frame) = (UDP.flow(), UDP.on_wire(FAR, &pattern(0, 100)));
    let again = rig.device.steer(&flow, Delivery::Exclusive, 9);
    assert_eq!(again.unwrap_err().kind(), ErrorKind::AlreadyExists);
    rig.device.unsteer(&flow).unwrap();
    rig.wire.send(&frame);
    assert!(rig.device.receive().is_none());

    rig.device.steer(&flow, Delivery::Shared, 9).unwrap();
    rig.wire.send(&frame);
    assert_eq!(rig.device.receive().unwrap().tag, 0);
}

#[test]
fn a_burst_beyond_the_receive_queue_is_a_counted_drop() {
    let mut rig = Rig::new(&small_queues());
    for seed in 0..20 {
        rig.wire.send(&UDP.on_wire(FAR, &pattern(seed, 100)));
    }
    for seed in 0..16 {
        assert_eq!(rig.device.receive().unwrap().bytes, UDP.on_wire(FAR, &pattern(seed, 100)));
    }
    assert!(rig.device.receive().is_none());
    assert_eq!(rig.device.counters().receive_drops, 4);
    rig.assert_carries();
}

#[test]
fn an_armed_device_wakes_for_each_arrival_and_not_otherwise() {
    let mut rig = Rig::new(&small_queues());
    for _ in 0..10 {
        assert!(rig.device.arm() && rig.device.arm() && !rig.is_awake());
        rig.wire.send(&UDP.on_wire(FAR, &[0; 64]));
        assert!(rig.is_awake() && !rig.device.arm());
        assert!(rig.device.receive().is_some());
    }
}

#[test]
fn a_rate_is_set_only_when_it_changes_and_again_after_a_restart() {
    let mut rig = Rig::new(&small_queues());
    let pacing = Some(Pacing { kilobits_per_second: 1_000_000, burst: 3000, typical_packet: 1500 });
    rig.device.pace(None).unwrap();
    rig.device.pace(pacing).unwrap();
    rig.device.pace(pacing).unwrap();
    assert_eq!(rig.card().counters().rate_changes, 1);

    rig.card().inject(Fault::QpFatal);
    assert_eq!(rig.device.maintain(true), Health::Up);
    assert_eq!(rig.card().counters().rate_changes, 2);

    rig.card().inject(Fault::PortDown);
    assert_eq!(rig.device.maintain(true), Health::Down);
    rig.device.pace(None).unwrap();
    assert_eq!(rig.device.pace(pacing).unwrap_err().kind(), ErrorKind::NetworkDown);

    let mut unable = Rig::on(Config { pacing: false, ..Config::default() }, 1500, &small_queues());
    assert!(!unable.device.capabilities().pacing);
    assert_eq!(unable.device.pace(pacing).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn buffers_stay_within_the_memory_allowed_whatever_the_mtu() {
    for (mtu, memory, allowed) in
        [(1500, None, 4 << 20), (9000, None, 8 << 20), (9000, Some(1 << 20), 1 << 20)]
    {
        let mut rig = Rig::on(Config::default(), mtu, &Settings { memory, ..Settings::default() });
        let bytes = rig.device.counters().total_buffers as usize * mtu;
        assert!((allowed / 2..allowed).contains(&bytes), "{bytes} bytes at an MTU of {mtu}");
        let longest = UDP.on_wire(FAR, &pattern(0, mtu - 28));
        rig.wire.send(&longest);
        assert_eq!(rig.device.receive().unwrap().bytes, longest);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn late_completions_lose_no_frame_and_no_buffer_past_the_counter_wrap(
        seed: u64,
        signal_interval in 1u32..20,
        receive_batch in 1u32..10,
        steps in prop::collection::vec((prop_oneof![0usize..170, 170usize..1400], 0u8..8), 30..60),
    ) {
        let mut rig = Rig::new(&Settings { signal_interval, receive_batch, ..small_queues() });
        let free = rig.free_when_idle();
        rig.card().set_execution(Execution::Late { seed });
        let frames: Vec<_> = steps.iter().enumerate().map(|(seed, &(len, action))| {
            let payload = pattern(seed, len);
            (UDP.on_wire(NEAR, &payload), UDP.on_wire(FAR, &pattern(seed, 20)), payload, action)
        }).collect();
        let mut expected = VecDeque::new();
        for (out, back, payload, action) in frames.iter().cycle().take(66_000) {
            let headers = UDP.headers(NEAR, payload.len(), 0);
            let frame = UDP.frame(&headers, payload);
            prop_assert!((0..1000).any(|_| rig.device.send(&frame, Doorbell::Later).is_ok()));
            expected.push_back(out);
            match action {
                0 => drop(rig.device.maintain(false)),
                1..4 => rig.device.flush(),
                _ => {}
            }
            rig.wire.send(back);
            prop_assert_eq!(rig.device.receive().unwrap().bytes, &back[..]);
            while let Some(sent) = rig.wire.recv() {
                prop_assert!(sent.starts_with(expected.pop_front().unwrap()));
            }
        }
        rig.card().set_execution(Execution::Prompt);
        prop_assert_eq!(rig.free_when_idle(), free);
        prop_assert_eq!(rig.sent().len(), expected.len());
    }
}

#[test]
fn a_payload_in_many_pieces_leaves_whole_with_its_own_doorbell() {
    let mut rig = Rig::new(&small_queues());
    for len in [0, 5, 64, 150, 1000].repeat(8) {
        let (payload, headers) = (pattern(len, len), UDP.headers(NEAR, len, 0));
        let pieces: Vec<&[u8]> = payload.chunks(len / 7 + 1).flat_map(|it| [it, &[]]).collect();
        let frame = Frame { payload: pieces[..].into(), ..UDP.frame(&headers, &[]) };
        rig.device.send(&frame, Doorbell::Now).unwrap();
        assert_eq!(rig.sent(), [padded(UDP.on_wire(NEAR, &payload))]);
    }
}

#[test]
fn a_frame_stays_until_it_is_consumed() {
    let mut rig = Rig::new(&small_queues());
    let frames = [1, 2].map(|seed| UDP.on_wire(FAR, &pattern(seed, 100)));
    for frame in &frames {
        rig.wire.send(frame);
        rig.card().before_poll();
    }
    for expected in &frames {
        for _ in 0..2 {
            assert_eq!(rig.device.peek().unwrap().bytes, expected);
            assert!(!rig.device.is_empty());
        }
        rig.device.consume();
    }
    assert!(rig.device.peek().is_none());
}

#[test]
fn kept_frames_outlast_many_laps_and_the_device_and_never_starve_it() {
    let (mut rig, mut kept) = (Rig::new(&small_queues()), Vec::new());
    let frame = |seed| UDP.on_wire(FAR, &pattern(seed, 100));
    while rig.device.can_keep() {
        rig.wire.send(&frame(kept.len()));
        let bytes = NonNull::from(rig.device.peek().unwrap().bytes);
        kept.push((bytes, rig.device.keep().unwrap()));
    }
    assert_eq!(kept.len(), 1024);

    rig.wire.send(&frame(7));
    assert!(rig.device.peek().is_some() && rig.device.keep().is_none());
    assert_eq!(rig.device.receive().unwrap().bytes, frame(7));
    kept.pop();
    assert!(rig.device.can_keep());

    drop(rig);
    for (seed, (bytes, _kept)) in kept.iter().enumerate() {
        // SAFETY: the frame is kept.
        assert_eq!(unsafe { bytes.as_ref() }, frame(seed));
    }
}

/// As `inet_gro_complete` and `ipv6_gro_complete` leave it, with the jumbo option or without.
#[test]
fn a_merged_frame_may_be_longer_than_its_length_field_can_say() {
    let payload = pattern(0, 100_000);
    let jumbo = [&[6, 0, 0xc2, 4][..], &100_028_u32.to_be_bytes()].concat();
    for (talk, length_at, option) in
        [(TCP, 16, &[][..]), (TALKS[3], 18, &[]), (TALKS[3], 18, &jumbo)]
    {
        let mut headers = talk.headers(FAR, 0, 0);
        headers[length_at..][..2].fill(0);
        if !option.is_empty() {
            headers[20] = 0;
            headers.splice(54..54, option.iter().copied());
        }
        let bytes = &[headers, payload.clone()].concat()[..];
        let (checksum, segment_size) = (Checksum::Trusted, 1448);
        let frame =
            Received { bytes, checksum, tag: 0, segment_size, system_time: 0, hardware_time: 0 };
        assert!(Packet::parse(&frame).unwrap().transport[20..] == payload);
        let unmerged = Received { segment_size: 0, ..frame };
        assert_eq!(Packet::parse(&unmerged).err(), Some(Flaw::Malformed));
    }
}
