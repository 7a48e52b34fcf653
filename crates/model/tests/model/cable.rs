//! Two cards joined by a cable as well as by a veth.

use std::io::{ErrorKind, Read, Write};
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use shunt_device::{Delivery, FlowKey};
use shunt_model::Rule;
use shunt_netns::{eventually, shell};

use crate::driver::{Driver, PATIENCE, Scratch};
use crate::frames::{number_in, numbered, udp_to, unfinished};
use crate::interface::Hosts;

fn send(driver: &mut Driver, number: u32) {
    driver.post(&driver.inline_send(&unfinished(&udp_to(2, 7), &numbered(number))));
}

fn send_and_complete(driver: &mut Driver, number: u32) {
    send(driver, number);
    eventually(|| driver.poll());
}

fn receive(driver: &mut Driver) -> Option<u32> {
    driver.next_frame().map(|(_, frame)| number_in(&frame))
}

fn receive_from_kernel(socket: &UdpSocket) -> Option<u32> {
    let mut buffer = [0; 32];
    socket.recv(&mut buffer).ok().map(|_| number_in(&buffer))
}

#[test]
fn steered_flows_take_the_cable_and_wake_a_sleeper() {
    let (hosts, scratch) = (Hosts::new(), Scratch::new("wake"));
    let [mut near, mut far] = [1, 2].map(|host| hosts.card(host, Some(&scratch.0.join("cable"))));
    let kernel = hosts.socket(false, 2, 7);
    send_and_complete(&mut near, 0);
    assert_eq!(receive_from_kernel(&kernel), Some(0));

    let shared = far.card.create_rule(far.qp.number, Rule::new(&udp_to(2, 7), Delivery::Shared, 0));
    send_and_complete(&mut near, 1);
    assert_eq!((receive_from_kernel(&kernel), eventually(|| receive(&mut far))), (Some(1), 1));
    far.card.destroy_rule(shared.unwrap()).unwrap();

    // From here on the veth is too narrow for these frames.
    hosts.enter(1);
    shell("ip link set wire mtu 68");
    far.steer(&FlowKey { remote: None, ..udp_to(2, 7) }, 0);
    for number in 2..5 {
        assert!(far.card.before_sleep() && !far.is_woken_within(Duration::ZERO));
        near.post(&near.inline_send(&unfinished(&udp_to(2, 7), &numbered(number).repeat(4))));
        assert!(far.is_woken_within(Duration::ZERO) && !far.card.before_sleep());
        assert_eq!(receive(&mut far), Some(number));
    }
}

#[test]
fn a_full_cable_holds_the_sender_back_and_loses_nothing() {
    let (hosts, scratch) = (Hosts::new(), Scratch::new("full"));
    let [mut near, mut far] = [1, 2].map(|host| hosts.card(host, Some(&scratch.0.join("cable"))));
    far.steer(&udp_to(2, 7), 0);
    let held = (0..1000).find(|number| {
        send(&mut near, *number);
        near.poll().is_none()
    });
    assert_eq!(held, Some(512));
    assert!(std::iter::from_fn(|| receive(&mut far)).eq(0..512));
    assert!(near.poll().is_some() && receive(&mut far) == Some(512));
}

#[test]
fn a_flow_stays_in_order_as_it_moves_between_port_and_cable() {
    let (hosts, scratch) = (Hosts::new(), Scratch::new("order"));
    let [mut near, mut far] = [1, 2].map(|host| hosts.card(host, Some(&scratch.0.join("cable"))));
    // This rule keeps the flow on the card, by way of the port, while the other is gone.
    let wide = Rule::new(&FlowKey { remote: None, ..udp_to(2, 7) }, Delivery::Shared, 0);
    far.card.create_rule(far.qp.number, wide).unwrap();
    for round in 0..10 {
        (0..5).for_each(|offset| send_and_complete(&mut near, round * 10 + offset));
        let rule = far.steer(&udp_to(2, 7), 0);
        (5..10).for_each(|offset| send_and_complete(&mut near, round * 10 + offset));
        far.card.destroy_rule(rule).unwrap();
    }
    assert!(std::iter::from_fn(|| receive(&mut far)).eq(0..100));
}

#[test]
fn each_frame_reaches_either_the_card_or_the_kernel_while_rules_race_with_it() {
    const FRAMES: u32 = 5000;
    let processors = rustix::thread::sched_getaffinity(None).unwrap();
    let (hosts, scratch) = (Hosts::new(), Scratch::new("race"));
    let [mut near, mut far] = [1, 2].map(|host| hosts.card(host, Some(&scratch.0.join("cable"))));
    let (kernel, done, mut seen) = (hosts.socket(false, 2, 7), AtomicBool::new(false), Vec::new());
    kernel.set_nonblocking(true).unwrap();

    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..FRAMES).for_each(|number| send_and_complete(&mut near, number));
            done.store(true, Ordering::Release);
        });
        rustix::thread::sched_setaffinity(None, &processors).unwrap();
        while !done.load(Ordering::Acquire) {
            let rule = far.steer(&udp_to(2, 7), 0);
            seen.extend(std::iter::from_fn(|| receive(&mut far)).take(20));
            far.card.destroy_rule(rule).unwrap();
            seen.extend(std::iter::from_fn(|| receive(&mut far)));
        }
    });
    // The kernel may deliver the last frames some time after they were sent.
    let mut by_kernel = Vec::new();
    eventually(|| {
        seen.extend(std::iter::from_fn(|| receive(&mut far)));
        by_kernel.extend(std::iter::from_fn(|| receive_from_kernel(&kernel)));
        (seen.len() + by_kernel.len() >= FRAMES as usize).then_some(())
    });
    assert!(seen.is_sorted());
    seen.extend(by_kernel);
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..FRAMES));
}

#[test]
fn a_killed_end_strands_nothing_and_can_be_replaced() {
    let (hosts, scratch) = (Hosts::new(), Scratch::new("killed"));
    let (cable, kernel) = (scratch.0.join("cable"), hosts.socket(false, 2, 7));
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the child takes no lock but the allocator's, which the C library keeps sound.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        let mut victim = hosts.card(2, Some(&cable));
        victim.steer(&udp_to(2, 7), 0);
        writer.write_all(&[0]).unwrap();
        std::thread::sleep(PATIENCE);
        std::process::abort();
    };
    drop(writer);
    reader.read_exact(&mut [0]).unwrap();
    let mut near = hosts.card(1, Some(&cable));
    (0..3).for_each(|number| send_and_complete(&mut near, number));
    kill_process(child, Signal::KILL).unwrap();
    waitpid(Some(child), WaitOptions::empty()).unwrap();

    kernel.set_nonblocking(true).unwrap();
    for number in 0..3 {
        let resent = eventually(|| {
            near.card.maintain(false);
            receive_from_kernel(&kernel)
        });
        assert_eq!(resent, number);
    }
    for number in 3..5 {
        let mut successor = hosts.card(2, Some(&cable));
        successor.steer(&udp_to(2, 7), 0);
        send_and_complete(&mut near, number);
        assert_eq!(receive(&mut successor), Some(number));
    }
    send_and_complete(&mut near, 5);
    assert_eq!(eventually(|| receive_from_kernel(&kernel)), 5);
}

#[test]
fn a_foreign_corrupt_or_taken_cable_is_refused_with_its_reason() {
    let (hosts, scratch) = (Hosts::new(), Scratch::new("refused"));
    let path = scratch.0.join("cable");
    let refusal = |kind, words| {
        let error = hosts.port(1, Some(&path)).err().unwrap();
        let text = error.to_string();
        assert!(
            error.kind() == kind && text.contains(words) && text.contains(path.to_str().unwrap()),
            "{text}"
        );
    };
    std::fs::write(&path, "someone's notes").unwrap();
    refusal(ErrorKind::InvalidData, "not a cable");
    assert_eq!(std::fs::read(&path).unwrap(), b"someone's notes");

    std::fs::remove_file(&path).unwrap();
    let [_first, second] = [1, 2].map(|host| hosts.port(host, Some(&path)).unwrap());
    refusal(ErrorKind::ResourceBusy, "both of its ends");
    drop(second);
    std::fs::File::options().append(true).open(&path).unwrap().write_all(b"more").unwrap();
    refusal(ErrorKind::InvalidData, "corrupt");
}
