//! A card's optional offloads: each when it is asked for, when it is not, and when the card refuses.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_backend::Backend;
use shunt_device::Health;
use shunt_netns::eventually;
use shunt_settings::{DeviceChoice, Settings};

use crate::frames::*;
use crate::host::*;

fn pair_with(host: &Host, settings: &Settings) -> Pair {
    let far = host.open("far", DeviceChoice::Mlx5).unwrap();
    Pair::new(Backend::open(&link("near"), settings).unwrap(), far)
}

#[test]
fn moderation_reaches_the_card_and_a_lone_frame_still_wakes_its_sleeper() {
    Host::run(&[], |host| {
        let on_card = || ["moderation_count", "moderation_micros"].map(|name| host.status(name));
        for device in BOTH {
            let fixed = Settings {
                moderation: true,
                moderation_interval: Duration::ZERO,
                ..settings(device)
            };
            let Pair { mut near, mut far } = pair_with(host, &fixed);
            near.maintain(true);
            assert_eq!(on_card(), [48, 50]);
            assert!(near.arm());
            send(&mut far, UDP, FAR, &[0; 64]);
            let (fd, patience) = (near.wake_fd(), Timespec { tv_sec: 30, tv_nsec: 0 });
            assert_eq!(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&patience)), Ok(1));
        }
        for (moderation, card) in [(false, "moderation=1"), (true, "moderation=0")] {
            host.control(card);
            pair_with(host, &Settings { moderation, ..settings(DeviceChoice::Mlx5) })
                .assert_carries();
            assert_eq!(on_card(), [0, 0]);
        }
    });
}

#[test]
fn adaptive_moderation_follows_the_traffic() {
    Host::run(&[], |host| {
        let adaptive = Settings {
            moderation: true,
            moderation_interval: Duration::from_millis(1),
            moderation_rate: 1,
            moderation_max_count: 2,
            ..settings(DeviceChoice::Mlx5)
        };
        let mut pair = pair_with(host, &adaptive);
        for (is_busy, micros) in [(false, 0), (true, 250), (false, 0)] {
            eventually(|| {
                is_busy.then(|| pair.assert_carries());
                pair.near.maintain(true);
                (host.status("moderation_micros") == micros).then_some(())
            });
        }
    });
}

#[test]
fn payloads_are_sent_from_device_memory_for_many_laps_if_there_is_any() {
    Host::run(&[], |host| {
        for (device_memory, card, accesses) in [
            (8192, "", 80),
            (1 << 20, "", 80),
            (1024, "", 0),
            (0, "", 0),
            (8192, "device_memory_taken", 0),
            (8192, "device_memory_taken=0 device_memory=0", 0),
        ] {
            host.control(card);
            let mut pair =
                pair_with(host, &Settings { device_memory, ..settings(DeviceChoice::Mlx5) });
            (0..20).for_each(|_| pair.assert_carries());
            synchronise(&mut pair.near);
            assert_eq!(host.status("device_memory_accesses"), accesses, "{device_memory} {card}");
        }
    });
}

#[test]
fn device_memory_is_not_overwritten_while_the_card_may_read_it() {
    Host::run(&[], |host| {
        let mut pair =
            pair_with(host, &Settings { device_memory: 4096, ..settings(DeviceChoice::Mlx5) });
        let mut random = seeded_random();
        for lap in 0..10 {
            host.control("hold=1");
            synchronise(&mut pair.near);
            let payloads: Vec<_> =
                (0..12).map(|seed| pattern(12 * lap + seed, 200 + random(1200))).collect();
            pair.near.unsent();
            payloads.iter().for_each(|payload| send(&mut pair.near, UDP, NEAR, payload));
            host.control("hold=0");
            for payload in &payloads {
                assert_eq!(receive(&mut pair.far).0, UDP.on_wire(NEAR, payload));
            }
        }
        synchronise(&mut pair.near);
        assert!((10..120).contains(&host.status("device_memory_accesses")));
    });
}

/// The smallest queue that can stride.
fn striding(striding: bool) -> Settings {
    Settings { striding, receive_queue: 256, ..settings(DeviceChoice::Mlx5) }
}

#[test]
fn a_striding_queue_holds_eight_times_as_many_small_frames_in_less_memory() {
    Host::run(&[], |host| {
        for (is_on, frames) in [(true, 2048), (false, 256)] {
            let mut pair = pair_with(host, &striding(is_on));
            for seed in 0..2048 {
                send(&mut pair.far, UDP, FAR, &pattern(seed, 64));
                // The wire itself holds little.
                if seed % 256 == 255 && is_on {
                    synchronise(&mut pair.near);
                }
            }
            eventually(|| {
                synchronise(&mut pair.near);
                (host.status("frames_received") == frames).then_some(())
            });
            for seed in 0..frames as usize {
                assert_eq!(receive(&mut pair.near).0, UDP.on_wire(FAR, &pattern(seed, 64)));
            }
        }
    });
}

#[test]
fn a_striding_queue_carries_every_size_for_many_laps_and_through_faults() {
    Host::run(&[], |host| {
        let (mut pair, mut random) = (pair_with(host, &striding(true)), seeded_random());
        assert_eq!(host.status("striding_queues"), 1);
        for fault in ["receive_error=1", "qp_fatal", "port_down port_up qp_fatal"] {
            for _ in 0..40 {
                let payloads: Vec<_> =
                    (0..16).map(|seed| pattern(seed, 18 + random(1455))).collect();
                payloads.iter().for_each(|payload| send(&mut pair.far, UDP, FAR, payload));
                for payload in &payloads {
                    assert_eq!(receive(&mut pair.near).0, UDP.on_wire(FAR, payload));
                }
            }
            let errors = pair.near.counters().error_completions;
            host.control(fault);
            synchronise(&mut pair.near);
            if fault == "receive_error=1" {
                send(&mut pair.far, UDP, FAR, &[0; 1000]);
            }
            eventually(|| {
                assert!(pair.near.receive().is_none());
                let is_up = pair.near.maintain(true) == Health::Up;
                (is_up && pair.near.counters().error_completions > errors).then_some(())
            });
            pair.assert_carries();
        }
    });
}

#[test]
fn a_card_that_lacks_or_refuses_a_striding_queue_gets_an_ordinary_one() {
    Host::run(&[], |host| {
        for card in ["striding=0", "striding=1 refuse_striding", "refuse_striding=0 max_cqe=1023"] {
            host.control(card);
            let mut pair = pair_with(host, &striding(true));
            assert_eq!(host.status("striding_queues"), 0, "{card}");
            pair.assert_carries();
        }
    });
}

/// Sends `count` frames under one doorbell, and checks that all arrive.
#[track_caller]
fn assert_batch_arrives(Pair { near, far }: &mut Pair, count: usize, len: usize) {
    let payloads: Vec<_> = (0..count).map(|seed| pattern(seed, len)).collect();
    payloads.iter().for_each(|it| queue(near, &UDP.frame(&UDP.headers(NEAR, len, 0), it)));
    near.flush();
    payloads.iter().for_each(|it| assert_eq!(receive(far).0, UDP.on_wire(NEAR, it)));
    synchronise(near);
}

fn multi_packet(multi_packet: bool) -> Settings {
    Settings { multi_packet, send_queue: 256, ..settings(DeviceChoice::Mlx5) }
}

#[test]
fn a_batch_shares_wqes_if_the_card_offers_that_and_the_switch_is_on() {
    Host::run(&[], |host| {
        for (min_inline, is_on, wqes) in
            [(0, true, [3, 2]), (0, false, [16; 2]), (18, true, [16; 2])]
        {
            host.control(&format!("min_inline={min_inline}"));
            // Eight short frames fit one WQE, and the first of a batch has its own.
            for (len, wqes) in [64, 1200].into_iter().zip(wqes) {
                let mut pair = pair_with(host, &multi_packet(is_on));
                assert_batch_arrives(&mut pair, 16, len);
                assert_eq!(host.status("wqes"), wqes, "{min_inline} {is_on} {len}");
            }
        }
    });
}

#[test]
fn a_ring_does_without_multi_packet_wqes_once_its_card_has_refused_one() {
    Host::run(&["--set", "min_inline=0", "--set", "refuse_multi_packet=1"], |host| {
        let (mut pair, headers) = (pair_with(host, &multi_packet(true)), UDP.headers(NEAR, 64, 0));
        (0..2).for_each(|_| queue(&mut pair.near, &UDP.frame(&headers, &[0; 64])));
        pair.near.flush();
        receive(&mut pair.far);
        eventually(|| {
            let is_up = pair.near.maintain(true) == Health::Up;
            (is_up && pair.near.counters().error_completions != 0).then_some(())
        });

        assert_batch_arrives(&mut pair, 16, 64);
    });
}
