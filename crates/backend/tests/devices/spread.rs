//! Bonds whose frames arrive on any member. A bridge that stays down plays the kernel's part: it
//! lists the members. The bond's two members are cabled to each other.

use std::ptr::NonNull;

use rustix::event::{PollFd, PollFlags, poll};
use shunt_backend::Backend;
use shunt_device::{Delivery, Frame, Health, Pacing};
use shunt_netlink::{BondMode, Link, LinkKind};
use shunt_netns::{eventually, shell};
use shunt_settings::DeviceChoice;

use crate::frames::*;
use crate::host::*;

fn make_bond() -> (Link, Vec<Link>) {
    shell(
        "ip link add bond0 type bridge; ip link set near master bond0; ip link set far master bond0",
    );
    shell("ip link set far address 2:0:0:0:0:1");
    let kind = LinkKind::Bond { mode: BondMode::Lacp, active: None };
    let bond = Link { kind, mac: mac(NEAR), ..link("bond0") };
    (bond.clone(), vec![link("near"), link("far"), bond])
}

fn open_bond(device: DeviceChoice) -> Backend {
    let (bond, links) = make_bond();
    Backend::on_card(&bond, &links, &settings(device)).unwrap()
}

/// Sends three frames to each of 16 neighbours. Returns the neighbours on each member's wire.
fn spread(bond: &mut Backend, captures: &[std::path::PathBuf; 2]) -> [Vec<u8>; 2] {
    let before = captures.each_ref().map(|capture| captured(capture).len());
    let payload = pattern(0, 1000);
    // SAFETY: `payload` outlives its registration.
    let key = unsafe { bond.register(NonNull::from(&payload[..])) };
    for neighbour in (0..48).map(|number| number % 16) {
        let mut headers = UDP.headers(NEAR, payload.len(), 0);
        headers[5] = neighbour;
        queue(bond, &Frame { key, ..UDP.frame(&headers, &payload) });
    }
    bond.flush();
    let wires = eventually(|| {
        let wires = [0, 1].map(|member| captured(&captures[member]).split_off(before[member]));
        (wires[0].len() + wires[1].len() == 48).then_some(wires)
    });
    key.into_iter().for_each(|key| bond.deregister(key));
    assert!(wires.iter().flatten().all(|frame| frame.ends_with(&payload)));
    wires.map(|wire| wire.iter().map(|frame| frame[5]).collect())
}

#[test]
fn each_flow_keeps_one_member_and_moves_only_while_that_is_down() {
    Host::run(&[], |host| {
        for device in BOTH {
            let captures = [0, 1].map(|member| {
                host.share_file(&format!("mlx5_{member}:capture"), &format!("{device:?}{member}"))
            });
            let mut bond = open_bond(device);
            let mut after = |words| {
                host.control(words);
                synchronise(&mut bond);
                // A queue pair takes a few steps to drain.
                for _ in 0..3 {
                    assert_eq!(bond.maintain(true), Health::Up);
                    synchronise(&mut bond);
                }
                spread(&mut bond, &captures)
            };

            let [first, second] = after("");
            assert!(!first.is_empty() && !second.is_empty());
            assert!(first.iter().all(|neighbour| !second.contains(neighbour)));
            assert_eq!(after("port_down")[0], []);
            assert_eq!(after("port_up"), [first, second]);

            shell("ip link delete bond0");
            assert_eq!(bond.maintain(true), Health::Up, "it asked the kernel without cause");
            bond.note_link_change();
            assert_eq!(bond.maintain(true), Health::Failed);
        }
    });
}

#[test]
fn a_flow_arrives_by_either_member_and_wakes_a_sleeper() {
    Host::run(&[], |host| {
        for device in BOTH {
            let mut bond = open_bond(device);
            bond.steer(&UDP.flow(), Delivery::Exclusive, 1).unwrap();
            for opposite in ["near", "far"] {
                let mut sender = host.open(opposite, DeviceChoice::Mlx5).unwrap();
                assert!(bond.arm());
                let before = shunt_sys::realtime_nanos();
                send(&mut sender, UDP, FAR, opposite.repeat(9).as_bytes());

                let mut wake = [PollFd::from_borrowed_fd(bond.wake_fd(), PollFlags::IN)];
                eventually(|| (poll(&mut wake, Some(&Default::default())) == Ok(1)).then_some(()));
                let frame = bond.receive().unwrap();
                assert_eq!(frame.bytes, UDP.on_wire(FAR, opposite.repeat(9).as_bytes()));
                let ticks = frame.hardware_time;
                let time = bond.system_nanos(ticks).unwrap();
                assert!((before..shunt_sys::realtime_nanos()).contains(&time));
            }

            shell("ip link set far nomaster");
            bond.note_link_change();
            assert_eq!(bond.maintain(true), Health::Failed);
            shell("ip link delete bond0");
        }
    });
}

#[test]
fn what_one_member_refuses_no_member_keeps() {
    Host::run(&[], |host| {
        let mut bond = open_bond(DeviceChoice::Mlx5);
        let each = |name| host.statuses().iter().map(|it| it[name]).collect::<Vec<_>>();
        let pacing = Some(Pacing { kilobits_per_second: 5000, ..Pacing::default() });

        // A first rule makes objects that a card can do without.
        bond.steer(&UDP.flow(), Delivery::Exclusive, 1)
            .and_then(|()| bond.unsteer(&UDP.flow()))
            .unwrap();
        host.append("mlx5_1:fail_call=1");
        assert!(bond.steer(&UDP.flow(), Delivery::Exclusive, 1).is_err());
        host.append("mlx5_1:fail_call=1");
        assert!(bond.pace(pacing).is_err());
        assert_eq!([each("rules"), each("rate")], [[0, 0], [0, 0]]);

        bond.steer(&UDP.flow(), Delivery::Exclusive, 1).unwrap();
        bond.pace(pacing).unwrap();
        assert_eq!([each("rules"), each("rate")], [[1, 1], [5000, 5000]]);
    });
}

#[test]
fn a_paced_bond_sends_on_one_member_and_takes_a_rate_while_another_is_down() {
    Host::run(&[], |host| {
        let captures = [0, 1]
            .map(|member| host.share_file(&format!("mlx5_{member}:capture"), &format!("{member}")));
        let mut bond = open_bond(DeviceChoice::Mlx5);
        let rates = || host.statuses().iter().map(|it| it["rate"]).collect::<Vec<_>>();

        host.control("port_down");
        synchronise(&mut bond);
        assert_eq!(bond.maintain(true), Health::Up);
        bond.pace(Some(Pacing { kilobits_per_second: 50_000, ..Pacing::default() })).unwrap();
        assert_eq!(rates(), [0, 50_000]);

        host.control("port_up");
        eventually(|| (bond.maintain(true) == Health::Up && rates() == [50_000; 2]).then_some(()));
        assert!(spread(&mut bond, &captures).iter().any(Vec::is_empty));
    });
}

#[test]
fn a_member_without_a_card_is_named() {
    Host::run(&[], |_| {
        let (bond, mut links) = make_bond();
        links.push(Link { name: "plain".into(), index: 1000, ..link("far") });
        let refusal = Backend::on_card(&bond, &links, &settings(DeviceChoice::Auto)).err().unwrap();
        assert!(refusal.to_string().starts_with("bond0: its member plain has no RDMA card"));
    });
}
