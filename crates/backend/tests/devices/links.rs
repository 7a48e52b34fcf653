//! VLANs, bonds and IPoIB. The kernel need not have them: the tests describe the interfaces.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::ptr::NonNull;

use shunt_backend::{Backend, IpoibPeer};
use shunt_device::{Checksum, Delivery, Doorbell, FlowKey, Frame, Health, SendError};
use shunt_netlink::{BondMode, Link, LinkKind};
use shunt_netns::{eventually, shell};
use shunt_settings::{DeviceChoice, Settings};
use shunt_verbs::SubnetPath;

use crate::frames::*;
use crate::host::*;

const NO_SUCH_INDEX: u32 = 1000;

fn open_vlan(parent: &str, id: u16, device: DeviceChoice) -> Backend {
    let parent = link(parent);
    let kind = LinkKind::Vlan { id, parent: Some(parent.index) };
    let vlan = Link { index: NO_SUCH_INDEX, name: "vlan".into(), kind, ..parent.clone() };
    Backend::on_card(&vlan, &[parent], &settings(device)).unwrap()
}

#[test]
fn a_vlans_frames_are_tagged_on_the_wire_and_nowhere_else() {
    Host::run(&[], |host| {
        for device in BOTH {
            host.share_file("cable", &format!("cable-{device:?}"));
            let capture = host.share_file("mlx5_0:capture", &format!("{device:?}"));
            let far = open_vlan("far", 42, DeviceChoice::Mlx5);
            let mut pair = Pair::new(open_vlan("near", 42, device), far);
            pair.assert_carries();

            let payload = pattern(0, 3000);
            let headers = TCP.headers(NEAR, payload.len(), 0);
            queue(&mut pair.near, &Frame { segment_size: 1460, ..TCP.frame(&headers, &payload) });
            pair.near.flush();
            let segments = [(); 3].map(|()| receive(&mut pair.far).0);
            TCP.assert_segments(&segments, &payload, 1460);

            synchronise(&mut pair.near);
            let wire = captured(&capture);
            assert_eq!(wire[0], tagged(&UDP.on_wire(NEAR, &pattern(64, 64)), 42));
            assert_eq!(wire[8..], segments.map(|segment| tagged(&segment, 42)));
        }
    });
}

#[test]
fn a_vlan_does_not_take_untagged_frames() {
    Host::run(&[], |host| {
        let far = host.open("far", DeviceChoice::Mlx5).unwrap();
        let mut plain = host.open("near", DeviceChoice::Mlx5).unwrap();
        plain.steer(&UDP.flow(), Delivery::Exclusive, 1).unwrap();
        let mut pair = Pair::new(open_vlan("near", 42, DeviceChoice::Mlx5), far);
        send(&mut pair.far, UDP, FAR, &[0; 64]);
        receive(&mut plain);
        synchronise(&mut pair.near);
        assert!(pair.near.receive().is_none());
    });
}

/// A bond of `near` and `far`, and the host's interfaces with it.
fn bond(mode: BondMode, active: Option<&str>) -> (Link, Vec<Link>) {
    let kind = LinkKind::Bond { mode, active: active.map(|name| link(name).index) };
    let bond = Link { index: NO_SUCH_INDEX, name: "bond0".into(), kind, ..link("near") };
    let member = |name| Link { master: Some(bond.index), ..link(name) };
    (bond.clone(), vec![member("near"), member("far"), bond])
}

#[test]
fn an_active_backup_bond_uses_its_active_member_for_as_long_as_that_lasts() {
    Host::run(&[], |host| {
        let settings = settings(DeviceChoice::Auto);
        host.control("pacing=0");
        for (active, paces) in [("near", false), ("far", true)] {
            let (bond, links) = bond(BondMode::ActiveBackup, Some(active));
            let kind = LinkKind::Vlan { id: 7, parent: Some(bond.index) };
            for interface in [Link { kind, ..bond.clone() }, bond] {
                let mut device = Backend::on_card(&interface, &links, &settings).unwrap();
                assert_eq!(device.capabilities().pacing, paces, "it is on the wrong card");
                assert_eq!(device.maintain(false), Health::Up);
                assert_eq!(device.maintain(true), Health::Failed, "the kernel has no such bond");
            }
        }
        for (mode, cure) in
            [(BondMode::ActiveBackup, "bring one up"), (BondMode::Other, "use 802.3ad")]
        {
            let (bond, links) = bond(mode, None);
            let message = Backend::on_card(&bond, &links, &settings).err().unwrap().to_string();
            assert!(message.starts_with("bond0: ") && message.contains(cure), "{message}");
        }
    });
}

#[test]
fn under_hardware_lag_a_queue_pair_keeps_its_port_through_restarts_and_failover() {
    Host::run(&["--set", "lag=1"], |host| {
        let class = host.directory.join("sys/class");
        fs::rename(class.join("infiniband/mlx5_0"), class.join("infiniband/mlx5_bond_0")).unwrap();
        fs::write(class.join("infiniband_verbs/uverbs0/ibdev"), "mlx5_bond_0\n").unwrap();
        let (bond, links) = bond(BondMode::Lacp, None);
        let far = host.open("far", DeviceChoice::Mlx5).unwrap();
        let near = Backend::on_card(&bond, &links, &settings(DeviceChoice::Auto)).unwrap();
        let mut pair = Pair::new(near, far);
        let port = host.status("lag_port");

        host.append(&format!("failed_lag_port={port} mlx5_bond_0:qp_fatal"));
        synchronise(&mut pair.near);
        eventually(|| (pair.near.maintain(true) == Health::Up).then_some(()));

        assert!(pair.near.counters().error_completions > 0);
        assert_eq!(host.status("lag_port"), port);
        pair.assert_carries();
    });
}

/// Each of the stand-in's contexts starts at the first port, as other programs can make a card's do.
#[test]
fn rings_spread_over_the_ports_of_a_hardware_lag() {
    Host::run(&["--set", "lag=1"], |host| {
        let class = host.directory.join("sys/class");
        fs::rename(class.join("infiniband/mlx5_0"), class.join("infiniband/mlx5_bond_0")).unwrap();
        fs::write(class.join("infiniband_verbs/uverbs0/ibdev"), "mlx5_bond_0\n").unwrap();
        let (bond, links) = bond(BondMode::Lacp, None);
        let open = |lag_spread| {
            let settings = Settings { lag_spread, ..settings(DeviceChoice::Auto) };
            (Backend::on_card(&bond, &links, &settings).unwrap(), host.status("lag_port"))
        };
        assert_eq!([false; 2].map(open).map(|(_, port)| port), [1, 1]);
        let mut rings = Vec::from([true; 4].map(open));
        assert_eq!(rings.iter().map(|(_, port)| *port).collect::<Vec<_>>(), [1, 2, 1, 2]);
        rings.remove(1);
        assert_eq!(open(true).1, 2, "a closed ring frees its place");
    });
}

/// Makes `/sys/class/net` an empty directory of this host's own.
fn own_interfaces(host: &Host) -> PathBuf {
    let interfaces = host.directory.join("sys/class/net");
    fs::remove_file(&interfaces).unwrap();
    fs::create_dir(&interfaces).unwrap();
    interfaces
}

#[test]
fn hardware_lag_is_found_whatever_udev_has_called_its_device() {
    Host::run(&["--set", "lag=1"], |host| {
        let (interfaces, pci) = (own_interfaces(host), host.directory.join("sys/pci"));
        let device = host.directory.join("sys/class/infiniband/mlx5_0/device");
        fs::create_dir(&pci).unwrap();
        fs::rename(&device, pci.join("0000:03:00.0")).unwrap();
        symlink(pci.join("0000:03:00.0"), device).unwrap();
        let (bond, mut links) = bond(BondMode::Lacp, None);
        links[1].name = "second".into();
        let open = |second| {
            for (name, function) in [("near", "0000:03:00.0"), ("second", second)] {
                let _ = fs::remove_dir_all(interfaces.join(name));
                fs::create_dir(interfaces.join(name)).unwrap();
                symlink(pci.join(function), interfaces.join(name).join("device")).unwrap();
            }
            Backend::on_card(&bond, &links, &settings(DeviceChoice::Auto))
                .map_err(|it| it.to_string())
        };

        let far = host.open("far", DeviceChoice::Mlx5).unwrap();
        Pair::new(open("0000:03:00.1").unwrap(), far).assert_carries();
        assert!(open("0000:04:00.1").err().unwrap().contains("second has no RDMA card"));
        host.control("lag=0");
        assert!(open("0000:03:00.1").err().unwrap().contains("no hardware LAG"));
    });
}

/// A bridge plays netvsc, so that the kernel can take the member away.
#[test]
fn netvsc_uses_its_virtual_function_for_as_long_as_it_has_one() {
    Host::run(&[], |host| {
        shell("ip link add synthetic address 2:0:0:0:0:1 type bridge");
        let class = own_interfaces(host).join("synthetic/device");
        let far = host.open("far", DeviceChoice::Mlx5).unwrap();
        shell("ip link set near master synthetic");
        assert!(!Backend::has_card(&link("synthetic")), "a bridge has no card of its own");

        fs::create_dir_all(&class).unwrap();
        fs::write(class.join("class_id"), "{f8615163-df3e-46c5-913f-f2d2f965ed0e}\n").unwrap();
        let mut pair = Pair::new(host.open("synthetic", DeviceChoice::Auto).unwrap(), far);
        pair.assert_carries();
        assert_eq!(pair.near.maintain(true), Health::Up);
        shell("ip link set near nomaster");
        eventually(|| (pair.near.maintain(true) == Health::Failed).then_some(()));
    });
}

/// Describes `name` as an IPoIB interface whose kernel queue pair is `0x48` plus `host`.
fn ipoib_link(on: &Host, name: &str, host: u8, mode: &str) -> Link {
    let card = format!("sys/class/infiniband/mlx5_{}/device/net/{name}", host - 1);
    let attribute = |name| on.directory.join(&card).join(name);
    // Only the start of the 20 bytes, since the stand-in reads this file as a MAC address.
    let address = format!("00:00:00:{:02x}:fe:80", 0x48 + host);
    fs::write(attribute("address"), address).unwrap();
    fs::write(attribute("mode"), mode).unwrap();
    Link { kind: LinkKind::Infiniband, mac: [0; 6], mtu: 2044, ..link(name) }
}

#[test]
fn shunts_datagram_wqes_put_the_same_frames_on_the_wire_as_libmlx5s() {
    Host::run(&["--infiniband", "17"], |host| {
        host.assert_same_wire(wire_after_random_datagrams);
    });
}

/// Sends the same seeded mix to three peers, many times round the queue.
fn wire_after_random_datagrams(host: &Host, device: DeviceChoice, name: &str) -> Vec<Vec<u8>> {
    let capture = host.share_file("capture", name);
    let link = ipoib_link(host, "near", NEAR, "datagram");
    let mut device = Backend::open(&link, &settings(device)).unwrap();
    let addresses = [1, 2, 3].map(|number: u8| {
        let (queue_pair, queue_key) = (0x1_0000 * u32::from(number) + 9, 0xb00 + u32::from(number));
        let peer = IpoibPeer {
            queue_pair,
            queue_key,
            lid: 300 * u16::from(number),
            service_level: number,
        };
        device.add_ipoib_peer(&peer).unwrap()
    });
    let memory = pattern(0, 6000);
    // SAFETY: `memory` outlives its registration.
    let key = unsafe { device.register(NonNull::from(&memory[..])) };
    let (mut random, mut frames) = (seeded_random(), 0);
    for _ in 0..400 {
        let (talk, len) = (TALKS[random(4)], [0, random(200), random(1900)][random(3)]);
        let mut headers = talk.headers(NEAR, len, 0);
        headers[..6].copy_from_slice(&addresses[random(3)]);
        let frame = Frame {
            key: [key, None][random(2)],
            dummy: random(20) == 0,
            ..talk.frame(&headers, &memory[random(4000)..][..len])
        };
        queue(&mut device, &frame);
        frames += usize::from(!frame.dummy);
        if random(3) == 0 {
            device.flush();
        }
    }
    device.flush();
    eventually(|| (captured(&capture).len() >= frames).then_some(()));
    key.into_iter().for_each(|key| device.deregister(key));
    drop(device);
    assert_eq!(host.status("frames_sent"), frames as u64);
    captured(&capture)
}

#[test]
fn ipoib_datagrams_pass_between_two_ports_as_ethernet_frames() {
    Host::run(&["--infiniband", "17"], |host| {
        BOTH.into_iter().for_each(|device| {
            let settings = settings(device);
            let capture = host.share_file("mlx5_0:capture", &format!("{device:?}"));
            let [mut near, mut far] = [("near", NEAR), ("far", FAR)].map(|(name, number)| {
                Backend::open(&ipoib_link(host, name, number, "datagram"), &settings).unwrap()
            });
            let gid = "fe80::12".parse().unwrap();
            let path =
                SubnetPath { gid, lid: 18, service_level: 3, is_routed: false, queue_key: 0xb1b };
            let hardware =
                [&[0x80, 0, 0, 0x48 + 2], &gid.octets()[..]].concat().try_into().unwrap();
            let peer = IpoibPeer::along(&path, &hardware).unwrap();
            assert!(IpoibPeer::along(&SubnetPath { is_routed: true, ..path }, &hardware).is_err());
            assert!(IpoibPeer::along(&path, &[0; 20]).is_err(), "it leads to another port");
            let address = near.add_ipoib_peer(&peer).unwrap();
            assert_eq!(near.add_ipoib_peer(&peer).unwrap(), address);
            for (talk, len) in TALKS.into_iter().zip([20, 2004, 1000, 64]) {
                let flow = FlowKey::new(talk.protocol, talk.address(FAR), None);
                far.steer(&flow, Delivery::Exclusive, 1).unwrap();
                let (payload, mut headers) = (pattern(len, len), talk.headers(NEAR, len, 0));
                assert_eq!(
                    near.send(&talk.frame(&headers, &payload), Doorbell::Later),
                    Err(SendError::Down)
                );
                headers[..6].copy_from_slice(&address);
                queue(&mut near, &talk.frame(&headers, &payload));
                near.flush();

                let (frame, checksum) = receive(&mut far);
                assert_eq!(frame, [&[0; 12], &talk.on_wire(NEAR, &payload)[12..]].concat());
                assert_eq!(
                    checksum == Checksum::Trusted,
                    !talk.ipv6 || device == DeviceChoice::Mlx5
                );
            }
            synchronise(&mut near);
            let queue_pair_key_lid_level_and_header =
                [0, 0, 0, 0x4a, 0, 0, 0xb, 0x1b, 0, 18, 3, 0, 8, 0, 0, 0];
            assert_eq!(captured(&capture)[0][14..30], queue_pair_key_lid_level_and_header);

            let connected = Backend::open(&ipoib_link(host, "near", NEAR, "connected"), &settings);
            assert!(connected.err().unwrap().to_string().contains("datagram mode"));
        })
    });
}

#[test]
fn mlx5_cuts_segments_on_ipoib_until_a_send_fails() {
    Host::run(&["--infiniband", "17"], |host| {
        let open = |name, number, settings: &Settings| {
            Backend::open(&ipoib_link(host, name, number, "datagram"), settings).unwrap()
        };
        let mlx5 = settings(DeviceChoice::Mlx5);
        for without in [Settings { tso: false, ..mlx5.clone() }, settings(DeviceChoice::Verbs)] {
            assert_eq!(open("near", NEAR, &without).capabilities().segmentation_limit, 0);
        }
        let (mut far, mut near) = (open("far", FAR, &mlx5), open("near", NEAR, &mlx5));
        let peer = IpoibPeer { queue_pair: 0x4a, queue_key: 0xb1b, lid: 18, service_level: 0 };
        let (address, payload) = (near.add_ipoib_peer(&peer).unwrap(), pattern(0, 5000));
        let send_long = |near: &mut Backend, talk: Talk| {
            let mut headers = talk.headers(NEAR, payload.len(), 0);
            headers[..6].copy_from_slice(&address);
            queue(near, &Frame { segment_size: 1900, ..talk.frame(&headers, &payload) });
            near.flush();
        };
        for talk in [TCP, TALKS[3]] {
            far.steer(
                &FlowKey::new(talk.protocol, talk.address(FAR), None),
                Delivery::Exclusive,
                1,
            )
            .unwrap();
            send_long(&mut near, talk);
            talk.assert_segments(&[(); 3].map(|()| receive(&mut far).0), &payload, 1900);
        }

        host.control("send_error=2");
        synchronise(&mut near);
        assert_eq!(host.status("lso_wqes"), 2);
        send_long(&mut near, TCP);
        eventually(|| (near.maintain(true) == Health::Failed).then_some(()));
        assert_eq!(open("near", NEAR, &mlx5).capabilities().segmentation_limit, 0);
    });
}
