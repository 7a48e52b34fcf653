//! How many unread frames a card holds, and what becomes of the rest.

use std::net::UdpSocket;

use shunt_backend::Backend;
use shunt_device::{Delivery, FlowKey, Health, Protocol};
use shunt_netns::eventually;
use shunt_ring::Ring;
use shunt_settings::{DeviceChoice, Settings};
use shunt_stats::Publisher;

use crate::frames::{FAR, UDP};
use crate::groups::{open_ring, prepare_senders};
use crate::host::{BOTH, Host, link, receive, send};

/// What Linux gives a socket that asks for nothing.
const DEFAULT_BUFFER: usize = 212_992;

#[test]
fn a_card_asks_for_a_queue_that_holds_what_the_sockets_buffers_would() {
    Host::run(&[], |_| {
        let (near, publisher) = (link("near"), Publisher::create(None).unwrap());
        let ring_of = |device| Ring::new(device, near.clone(), &publisher);
        for (receive_queue, bytes, depth) in [
            (2048, DEFAULT_BUFFER, None),
            (256, DEFAULT_BUFFER, Some(512)),
            (16, 9 * 768, Some(32)),
            (2048, 4090 * 768, Some(8192)),
        ] {
            let receive_batch = Settings::default().receive_batch.min(receive_queue / 2);
            let settings = Settings { receive_queue, receive_batch, ..Settings::default() };
            let mut ring = ring_of(Backend::open(&near, &settings).unwrap());
            assert_eq!(ring.hold_backlog(bytes), depth);
            if let Some(depth) = depth {
                let present = ring.device().capabilities().receive_depth.unwrap();
                let deeper = Backend::open_deeper(&near, &settings, present, depth).unwrap();
                let (at_once, _) =
                    Backend::open_and_explain(&near, &settings, bytes, None).unwrap();
                assert_eq!(at_once.capabilities(), deeper.capabilities());
                assert_eq!(ring_of(deeper).hold_backlog(bytes), None);
            }
        }
    });
}

#[test]
fn a_deeper_queue_is_the_deepest_that_can_be_had() {
    Host::run(&[], |host| {
        let depth = |settings: &Settings, present, frames| {
            let device = Backend::open_deeper(&link("near"), settings, present, frames)?;
            device.capabilities().receive_depth
        };
        let limited = Settings { memory: Some(12 << 20), ..Settings::default() };
        assert_eq!(depth(&limited, 2016, 1 << 16), Some(4064));
        assert_eq!(depth(&limited, 4064, 1 << 16), None);
        host.control(&format!("memlock={}", 12 << 20));
        assert_eq!(depth(&Settings::default(), 2016, 8192), Some(4064));
    });
}

#[test]
fn frames_that_find_no_room_are_counted() {
    const COUNT: u64 = 7000;
    Host::run(&[], |_| {
        prepare_senders();
        let publisher = Publisher::create(None).unwrap();
        let (peer, to) = (UdpSocket::bind("10.0.0.2:0").unwrap(), "10.0.0.1:7".parse().unwrap());
        for device in [DeviceChoice::Model, DeviceChoice::Mlx5, DeviceChoice::Verbs] {
            let mut ring = open_ring(device, &publisher);
            ring.steer(&FlowKey::new(Protocol::Udp, to, None), Delivery::Exclusive, 1).unwrap();
            (0..COUNT).for_each(|_| _ = peer.send_to(&[0; 1400], to).unwrap());

            let (device, mut received) = (ring.device(), 0);
            eventually(|| {
                received += std::iter::from_fn(|| device.receive().map(drop)).count() as u64;
                std::thread::sleep(std::time::Duration::from_millis(20));
                device.maintain(true);
                (received + device.counters().receive_drops == COUNT).then_some(())
            });
            assert!(received < COUNT);
        }
    });
}

#[test]
fn what_arrived_before_a_fault_can_still_be_read() {
    Host::run(&[], |host| {
        for (device, fault) in BOTH.into_iter().flat_map(|it| [(it, "port_down"), (it, "fatal")]) {
            let mut pair = host.pair(device);
            (0..20).for_each(|number| send(&mut pair.far, UDP, FAR, &[number; 64]));
            eventually(|| (host.status("frames_received") == 20).then_some(()));

            host.control(fault);
            eventually(|| (pair.near.maintain(true) != Health::Up).then_some(()));

            (0..20).for_each(|number| assert_eq!(receive(&mut pair.near).0[42..], [number; 64]));
            host.control("port_up");
            let end = if fault == "fatal" { Health::Failed } else { Health::Up };
            eventually(|| (pair.near.maintain(true) == end).then_some(()));
        }
    });
}
