//! The `mlx5` and `verbs` devices under the real rdma-core.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::ptr::NonNull;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shunt_backend::Backend;
use shunt_device::{
    Checksum, Delivery, Doorbell, FlowKey, Frame, Health, Pacing, Protocol, SendError,
};
use shunt_netns::eventually;
use shunt_settings::{DeviceChoice, Settings};

use crate::frames::*;
use crate::host::*;

fn await_health(device: &mut Backend, health: Health) {
    eventually(|| (device.maintain(true) == health).then_some(()));
}

fn await_free(device: &mut Backend, buffers: u64) {
    eventually(|| {
        device.maintain(false);
        (device.counters().free_buffers == buffers).then_some(())
    });
}

#[test]
fn both_devices_carry_every_kind_of_frame_for_many_laps() {
    Host::run(&[], |host| {
        for device in BOTH {
            let mut pair = host.pair(device);
            let free = pair.near.counters().free_buffers;
            (0..20).for_each(|_| pair.assert_carries());
            await_free(&mut pair.near, free);
            assert!(pair.near.counters().send_completions < pair.near.counters().send_wqes);
        }
    });
}

#[test]
fn completion_entries_of_128_bytes_and_a_card_without_blueflame_work() {
    Host::run(&["--set", "blueflame=0"], |host| {
        // SAFETY: no other thread of this process is running.
        unsafe { std::env::set_var("MLX5_CQE_SIZE", "128") };
        let mut pair = host.pair(DeviceChoice::Mlx5);
        (0..20).for_each(|_| pair.assert_carries());
        synchronise(&mut pair.near);
        assert_eq!(host.status("blueflames"), 0);
    });
}

/// Sends the same seeded mix, many times round the queue, and returns what reached the wire.
fn wire_after_random_sends(host: &Host, device: DeviceChoice, name: &str) -> Vec<Vec<u8>> {
    let capture = host.share_file("capture", name);
    let mut device = host.open("near", device).unwrap();
    let memory = pattern(0, 12_000);
    // SAFETY: `memory` outlives its registration.
    let key = unsafe { device.register(NonNull::from(&memory[..])) };
    let mut random = seeded_random();
    let mut frames = 0;
    for _ in 0..2500 {
        let talk = TALKS[random(4)];
        let cut = talk.protocol == Protocol::Tcp && random(3) == 0;
        let len = if cut { 1 + random(8000) } else { [random(200), random(1400)][random(2)] };
        let segment_size = if cut { 500 + random(900) } else { 0 };
        let (headers, start) = (talk.headers(NEAR, len, 0), random(4000));
        let frame = Frame {
            key: [key, None][random(2)],
            segment_size: segment_size as u16,
            dummy: random(20) == 0,
            ..talk.frame(&headers, &memory[start..][..len])
        };
        queue(&mut device, &frame);
        frames += usize::from(!frame.dummy) * if cut { len.div_ceil(segment_size) } else { 1 };
        if random(3) == 0 {
            device.flush();
        }
    }
    device.flush();
    eventually(|| (captured(&capture).len() >= frames).then_some(()));
    key.into_iter().for_each(|key| device.deregister(key));
    drop(device);
    assert!(host.status("lso_wqes") > 10 && host.status("frames_sent") == frames as u64);
    captured(&capture)
}

#[test]
fn shunts_wqes_put_the_same_frames_on_the_wire_as_libmlx5s() {
    Host::run(&[], |host| {
        host.assert_same_wire(wire_after_random_sends);
    });
}

/// Near the end of its queue `verbs` sends a long frame in parts, and may run out of room meanwhile.
#[test]
fn a_long_frame_that_is_refused_has_sent_no_part() {
    Host::run(&[], |host| {
        let (capture, payload) = (host.share_file("capture", "wire"), pattern(0, 1500));
        let (short, long) = (TCP.headers(NEAR, 0, 0), TCP.headers(NEAR, payload.len(), 0));
        let short = TCP.frame(&short, &[]);
        let long = Frame { segment_size: 500, ..TCP.frame(&long, &payload) };
        let settings = Settings { send_queue: 16, ..settings(DeviceChoice::Verbs) };
        let mut device = Backend::open(&link("near"), &settings).unwrap();
        let (mut random, mut frames, mut refusals) = (seeded_random(), 0, 0);
        for _ in 0..200 {
            host.control("hold=1");
            synchronise(&mut device);
            for _ in 0..20 {
                let (frame, segments) = [(&short, 1), (&long, 3)][random(2)];
                match device.send(frame, Doorbell::Later) {
                    Ok(()) => frames += segments,
                    Err(error) => refusals += usize::from(error == SendError::Full),
                }
            }
            device.flush();
            host.control("hold=0");
            synchronise(&mut device);
            eventually(|| (captured(&capture).len() >= frames).then_some(()));
            device.maintain(false);
        }
        drop(device);
        assert!(refusals > 0);
        assert_eq!(captured(&capture).len(), frames);
    });
}

#[test]
fn an_armed_device_wakes_its_sleeper_each_time() {
    Host::run(&[], |host| {
        for device in BOTH {
            let Pair { mut near, mut far } = host.pair(device);
            for _ in 0..10 {
                assert!(near.arm());
                send(&mut far, UDP, FAR, &[0; 64]);
                let (fd, patience) = (near.wake_fd(), Timespec { tv_sec: 30, tv_nsec: 0 });
                assert_eq!(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&patience)), Ok(1));
                receive(&mut near);
            }
        }
    });
}

#[test]
fn arrivals_carry_a_verdict_and_the_cards_time_and_on_mlx5_a_tag() {
    Host::run(&[], |host| {
        for (device, expected_tag) in BOTH.into_iter().zip([1, 0]) {
            host.control("clock=1");
            let Pair { mut near, mut far } = host.pair(device);
            assert!(near.capabilities().hardware_time);
            let before = shunt_sys::realtime_nanos();
            send(&mut far, UDP, FAR, &[0; 64]);
            let (tag, checksum, ticks) = eventually(|| {
                near.receive().map(|frame| (frame.tag, frame.checksum, frame.hardware_time))
            });
            let after = shunt_sys::realtime_nanos();
            assert_eq!((tag, checksum), (expected_tag, Checksum::Trusted));
            for time in [near.hardware_nanos(ticks), near.system_nanos(ticks)] {
                assert!((before..after).contains(&time.unwrap()));
            }

            host.control("clock=0");
            let mut without = host.open("near", device).unwrap();
            assert!(!without.capabilities().hardware_time && without.system_nanos(1).is_none());
        }
    });
}

#[test]
fn a_shared_multicast_rule_gives_each_device_a_copy() {
    Host::run(&[], |host| {
        let mut far = host.open("far", DeviceChoice::Mlx5).unwrap();
        let mut members = BOTH.map(|device| host.open("near", device).unwrap());
        let group = FlowKey::new(Protocol::Udp, "239.129.2.3:7001".parse().unwrap(), None);
        for (tag, member) in (1..).zip(&mut members) {
            member.steer(&group, Delivery::Shared, tag).unwrap();
        }
        let mut headers = UDP.headers(FAR, 64, 0);
        headers[..6].copy_from_slice(&[1, 0, 0x5e, 1, 2, 3]);
        headers[30..34].copy_from_slice(&[239, 129, 2, 3]);
        queue(&mut far, &UDP.frame(&headers, &[7; 64]));
        far.flush();
        for member in &mut members {
            assert_eq!(receive(member).0[42..], [7; 64]);
        }
    });
}

#[test]
fn a_rate_reaches_the_card_with_as_much_detail_as_it_takes() {
    Host::run(&[], |host| {
        let pacing = Pacing { kilobits_per_second: 50_000, burst: 3000, typical_packet: 1500 };
        let on_card =
            || ["rate", "burst", "typical_packet", "rate_changes"].map(|name| host.status(name));
        for device in BOTH {
            let mut device = host.open("near", device).unwrap();
            device.pace(Some(pacing)).unwrap();
            device.pace(Some(pacing)).unwrap();
            assert_eq!(on_card(), [50_000, 3000, 1500, 1]);
            device.pace(Some(Pacing { kilobits_per_second: u32::MAX, ..pacing })).unwrap();
            assert_eq!(host.status("rate"), 100_000_000);
            device.pace(None).unwrap();
            assert_eq!(on_card(), [0, 0, 0, 3]);
        }
        host.control("burst=0");
        host.open("near", DeviceChoice::Mlx5).unwrap().pace(Some(pacing)).unwrap();
        assert_eq!(on_card(), [50_000, 0, 0, 1]);

        host.control("pacing=0");
        let refusal = host.open("near", DeviceChoice::Mlx5).unwrap().pace(Some(pacing));
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn after_each_fault_in_mid_transfer_every_buffer_is_back_and_traffic_resumes() {
    Host::run(&[], |host| {
        for device in BOTH {
            let mut pair = host.pair(device);
            let free = pair.near.counters().free_buffers;
            for fault in ["send_error=4", "qp_fatal", "port_down"] {
                host.control("hold=1");
                synchronise(&mut pair.near);
                (0..5).for_each(|seed| send(&mut pair.near, UDP, NEAR, &pattern(seed, 300 * seed)));
                let errors = pair.near.counters().error_completions;
                host.control(&format!("{fault} hold=0"));
                synchronise(&mut pair.near);

                eventually(|| {
                    assert!(pair.near.receive().is_none());
                    pair.near.maintain(true);
                    (pair.near.counters().error_completions > errors).then_some(())
                });
                if fault == "port_down" {
                    let all = pair.near.counters().total_buffers;
                    await_free(&mut pair.near, all);
                    assert_eq!(pair.near.maintain(true), Health::Down);
                    host.control("port_up");
                }
                await_health(&mut pair.near, Health::Up);
                await_free(&mut pair.near, free);
                pair.assert_carries();
            }
        }
    });
}

#[test]
fn a_length_error_loses_only_its_own_frame() {
    Host::run(&[], |host| {
        for device in BOTH {
            let mut pair = host.pair(device);
            host.control("receive_error=1");
            synchronise(&mut pair.near);
            (0..2).for_each(|seed| send(&mut pair.far, UDP, FAR, &pattern(seed, 64)));
            assert_eq!(receive(&mut pair.near).0, UDP.on_wire(FAR, &pattern(1, 64)));
            assert_eq!(
                (pair.near.maintain(true), pair.near.counters().receive_drops),
                (Health::Up, 1)
            );
        }
    });
}

/// The stand-in counts the kernel's warning as a violation.
#[test]
fn a_queue_pair_whose_receive_half_has_failed_is_given_up_without_a_query() {
    Host::run(&[], |host| {
        for device in BOTH {
            let mut pair = host.pair(device);
            host.control("receive_error=4");
            synchronise(&mut pair.near);
            send(&mut pair.far, UDP, FAR, &[0; 64]);
            eventually(|| {
                assert!(pair.near.receive().is_none());
                (pair.near.maintain(true) == Health::Failed).then_some(())
            });
        }
    });
}

#[test]
fn one_connection_after_another_builds_one_flow_group_which_excludes_vlans_if_it_can() {
    Host::run(&[], |host| {
        for matchers in [1, 0] {
            host.control(&format!("matchers={matchers}"));
            let mut device = host.open("near", DeviceChoice::Mlx5).unwrap();
            for _ in 0..5 {
                device.steer(&TCP.flow(), Delivery::Exclusive, 1).unwrap();
                device.unsteer(&TCP.flow()).unwrap();
            }
            assert_eq!(["flow_groups_built", "matchers"].map(|it| host.status(it)), [1, matchers]);
            Pair::new(device, host.open("far", DeviceChoice::Mlx5).unwrap()).assert_carries();
        }
    });
}

#[test]
fn rings_take_the_cards_interrupts_in_turn() {
    Host::run(&[], |host| {
        let vectors = [BOTH, BOTH].concat().into_iter().map(|device| {
            let _device = host.open("near", device).unwrap();
            host.status("completion_vector")
        });
        assert_eq!(vectors.collect::<HashSet<_>>().len(), 4);
    });
}

#[test]
fn a_card_whose_counter_cannot_be_read_still_gives_its_own_time() {
    Host::run(&["--set", "counter=0"], |host| {
        let Pair { mut near, mut far } = host.pair(DeviceChoice::Mlx5);
        let before = shunt_sys::realtime_nanos();
        send(&mut far, UDP, FAR, &[0; 64]);
        let ticks = eventually(|| near.receive()).hardware_time;
        assert!(
            (before..shunt_sys::realtime_nanos()).contains(&near.hardware_nanos(ticks).unwrap())
        );
        assert_eq!(near.system_nanos(ticks), None);
    });
}

/// Each such mapping would keep the parent's flow rules in force after its death.
#[test]
fn a_forked_child_inherits_no_mapping_of_the_device() {
    Host::run(&[], |host| {
        let _devices = BOTH.map(|device| host.open("near", device).unwrap());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let start =
            |line: &str| usize::from_str_radix(line.split_once('-').unwrap().0, 16).unwrap();
        let pages: Vec<_> = maps.lines().filter(|it| it.contains("/uverbs")).map(start).collect();
        assert!(pages.len() >= 8, "doorbell and clock pages are missing from {maps}");
        assert!(!child_inherits_any(&pages));
    });
}

fn child_inherits_any(pages: &[usize]) -> bool {
    let mut status = -1;
    // SAFETY: the child makes only system calls, which touch no memory.
    unsafe {
        let is_mapped = |&page: &usize| libc::msync(page as *mut _, 1, libc::MS_ASYNC) == 0;
        match libc::fork() {
            0 => libc::_exit(pages.iter().any(is_mapped).into()),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    status != 0
}

#[test]
fn a_dead_card_gives_back_every_buffer_and_object() {
    Host::run(&[], |host| {
        for device in BOTH {
            let mut pair = host.pair(device);
            send(&mut pair.near, UDP, NEAR, &[0; 1000]);
            host.control("fatal");
            await_health(&mut pair.near, Health::Failed);
            assert_eq!(pair.near.counters().free_buffers, pair.near.counters().total_buffers);
            let headers = UDP.headers(NEAR, 0, 0);
            assert_eq!(
                pair.near.send(&UDP.frame(&headers, &[]), Doorbell::Later),
                Err(SendError::Down)
            );
        }
    });
}

#[test]
fn a_port_that_is_down_at_first_is_used_once_it_is_up() {
    Host::run(&[], |host| {
        host.control("port_down");
        let mut pair = host.pair(DeviceChoice::Mlx5);
        assert_eq!(pair.near.maintain(true), Health::Down);
        host.control("port_up");
        await_health(&mut pair.near, Health::Up);
        pair.assert_carries();
    });
}

fn descriptors() -> Vec<i32> {
    let is_open = |fd: &i32| std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok();
    let names = shunt_sys::file::list("/proc/self/fd").unwrap();
    names.iter().map(|name| name.parse().unwrap()).filter(is_open).collect()
}

#[test]
fn failing_each_set_up_call_in_turn_leaks_nothing() {
    Host::run(&[], |host| {
        let before = descriptors();
        for device in BOTH {
            let mut refusals = 0;
            for call in 1.. {
                host.control(&format!("fail_call={call}"));
                // libmlx5 does without the answers to some of its questions.
                if let Err(error) = host.open("near", device) {
                    let message = error.to_string();
                    assert!(message.starts_with("near: cannot ") && !message.contains('\n'));
                    refusals += 1;
                }
                assert_eq!((host.status("objects"), descriptors()), (0, before.clone()), "{call}");
                if host.status("failed_calls") == 0 {
                    break;
                }
            }
            assert!(refusals >= 11, "only {refusals} calls mattered");
        }
    });
}

#[test]
fn rdma_cores_descriptors_are_hidden_while_the_device_is_open() {
    Host::run(&[], |host| {
        let before = descriptors();
        let device = host.open("near", DeviceChoice::Mlx5).unwrap();
        let mut new = descriptors();
        new.retain(|fd| !before.contains(fd));
        assert_eq!(new.len(), 3, "commands, events and completions");
        assert!(new[0] > 200, "{new:?} are in the program's way");
        assert_eq!(shunt_sys::hidden::numbers(), new);
        drop(device);
        assert_eq!(shunt_sys::hidden::numbers(), []);
    });
}

#[test]
fn a_forked_child_inherits_no_buffer_and_disturbs_nothing() {
    Host::run(&[], |host| {
        let mut pair = host.pair(DeviceChoice::Mlx5);
        send(&mut pair.far, UDP, FAR, &[0; 64]);
        let buffer = eventually(|| pair.near.peek().map(|frame| frame.bytes.as_ptr().addr()));
        pair.near.consume();
        let page = buffer & !(rustix::param::page_size() - 1);
        assert!(!child_inherits_any(&[page]));
        pair.assert_carries();
    });
}

#[test]
fn sizes_are_cut_to_what_the_card_allows() {
    Host::run(&[], |host| {
        let greedy = |device| Settings {
            device,
            send_queue: 4096,
            inline_limit: 884,
            ..Settings::default()
        };
        for (limit, most_buffers) in [
            ("max_wqe=512", 4096 + 2048),
            ("max_wqe=1024 max_qp_wr=1024", 256 + 1024),
            ("max_qp_wr=32768 max_cqe=255", 128 + 128),
            ("max_cqe=65535 refuse_cq_above=300", 128 + 128),
        ] {
            host.control(limit);
            for device in BOTH {
                let far = host.open("far", DeviceChoice::Mlx5).unwrap();
                let near = Backend::open(&link("near"), &greedy(device)).expect(limit);
                assert_eq!(near.counters().total_buffers, most_buffers, "{limit} {device:?}");
                Pair::new(near, far).assert_carries();
            }
        }
    });
}

#[test]
fn a_card_without_offloads_gets_verbs_and_software_checksums() {
    Host::run(&[], |host| {
        assert_eq!(host.open("near", DeviceChoice::Auto).unwrap().kind(), DeviceChoice::Mlx5);
        host.control("checksum=0 max_tso=0");
        let mut pair = host.pair(DeviceChoice::Auto);
        assert_eq!(pair.near.kind(), DeviceChoice::Verbs);
        assert_eq!(pair.near.capabilities().segmentation_limit, 0);
        pair.assert_carries();
        send(&mut pair.far, UDP, FAR, &[0; 64]);
        assert_eq!(receive(&mut pair.near).1, Checksum::Unverified);
    });
}

#[test]
fn what_is_missing_is_named_with_its_cure() {
    Host::run(&[], |host| {
        for (lack, cure) in [
            ("memlock=65536", "ulimit -l"),
            ("memlock=1000000000 raw_packet=0", "CAP_NET_RAW"),
            ("checksum=0", "SHUNT_DEVICE=auto"),
        ] {
            host.control(lack);
            let message = host.open("near", DeviceChoice::Mlx5).err().unwrap().to_string();
            assert!(message.contains(cure), "{message}");
        }
    });
}
