//! Which device an interface gets.

use shunt_backend::Backend;
use shunt_settings::{DeviceChoice, Settings};

use crate::host::*;

fn naming(interface: &str, device: DeviceChoice) -> Settings {
    Settings { interfaces: vec![interface.into()], ..settings(device) }
}

/// Whether `near` is eligible, and its device or the message.
fn outcome(settings: &Settings) -> (bool, Result<DeviceChoice, String>) {
    let opened = Backend::open(&link("near"), settings);
    let kind = opened.map(|device| device.kind()).map_err(|error| error.to_string());
    (Backend::eligible(&link("near"), settings), kind)
}

#[test]
fn an_interface_without_a_card_is_touched_only_if_it_is_named() {
    make_wire();
    for (device, kind) in [
        (DeviceChoice::Auto, DeviceChoice::Packet),
        (DeviceChoice::Packet, DeviceChoice::Packet),
        (DeviceChoice::Xdp, DeviceChoice::Xdp),
        (DeviceChoice::Model, DeviceChoice::Model),
    ] {
        assert_eq!(outcome(&naming("near", device)), (true, Ok(kind)));
        for unnamed in [settings(device), naming("far", device)] {
            let (eligible, opened) = outcome(&unnamed);
            assert!(!eligible && opened.unwrap_err().contains("SHUNT_INTERFACES"));
        }
    }
    for device in BOTH {
        assert!(outcome(&naming("near", device)).1.unwrap_err().contains("no RDMA card"));
    }
    assert!(!Backend::eligible(&link("lo"), &naming("lo", DeviceChoice::Auto)));
}

#[test]
fn an_interface_with_a_card_needs_no_name_and_falls_back_only_with_one() {
    Host::run(&[], |host| {
        assert!(Backend::eligible(&link("near"), &settings(DeviceChoice::Auto)));
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("libibverbs"), "rdma-core is loaded only to open a card");

        assert_eq!(outcome(&settings(DeviceChoice::Auto)), (true, Ok(DeviceChoice::Mlx5)));
        assert_eq!(outcome(&settings(DeviceChoice::Verbs)), (true, Ok(DeviceChoice::Verbs)));
        assert!(!outcome(&naming("far", DeviceChoice::Auto)).0);

        host.control("raw_packet=0");
        assert!(outcome(&settings(DeviceChoice::Auto)).1.is_err());
        assert_eq!(outcome(&naming("near", DeviceChoice::Auto)).1, Ok(DeviceChoice::Packet));
    });
}

#[test]
fn an_interface_with_members_gets_packet_in_place_of_xdp() {
    make_wire();
    shunt_netns::shell("ip link add upper up type bridge; ip link set near master upper");
    let settings = naming("upper", DeviceChoice::Xdp);
    let (device, why) = Backend::open_and_explain(&link("upper"), &settings, 0, None).unwrap();
    assert_eq!(device.kind(), DeviceChoice::Packet);
    assert!(why.unwrap().contains("arrive on its members"));
}
