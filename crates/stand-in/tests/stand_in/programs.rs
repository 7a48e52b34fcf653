//! Unmodified programs from the packages ibverbs-utils and perftest.

use shunt_netns::{shell, wait_until};

use crate::host::{Finished, Host, MACS};

const ROCE: [&str; 2] = ["", ""];
const INFINIBAND: [&str; 2] = ["--infiniband 1", "--infiniband 2"];

fn require(command: &str) {
    let program = command.split(' ').next().unwrap();
    shell(&format!("command -v {program} || ! echo install ibverbs-utils and perftest >&2"));
}

/// Runs a server and its client, which leave nothing behind, and returns them in that order.
fn converse(options: [&str; 2], command: &str) -> [Finished; 2] {
    require(command);
    let host = Host::new();
    let server = host.start(1, options[0], command);
    wait_until("the server listens", || !shell("ss -Hltn").is_empty());
    let client = host.start(2, options[1], &format!("{command} 127.0.0.1")).succeed();
    let both = [server.succeed(), client];
    assert!(both.iter().all(|side| side.status["qps"] + side.status["regions"] == 0));
    assert!(both.iter().all(|side| !side.output.contains("invalid data")));
    both
}

#[test]
fn ibv_devinfo_describes_each_card() {
    require("ibv_devinfo");
    let host = Host::new();
    let options = "--interface wire2 --set mlx5_1:port_down --set mlx5_1:max_tso=4321";
    for (device, facts) in [
        ("mlx5_0", ["PORT_ACTIVE (4)", "::ffff:10.0.1.1, RoCE v2", "262144"]),
        ("mlx5_1", ["PORT_DOWN", "::ffff:10.0.2.2, RoCE v2", "4321"]),
    ] {
        let finished = host.start(1, options, &format!("ibv_devinfo -v -d {device}")).succeed();
        assert!(facts.iter().all(|fact| finished.output.contains(fact)), "{}", finished.output);
        assert_eq!(finished.status["objects"], 0);
    }
}

#[test]
fn raw_ethernet_bw_sends_and_receives() {
    require("raw_ethernet_bw");
    let host = Host::new();
    let command = |role, own: usize| {
        format!("raw_ethernet_bw --{role} -F -n 300 -s 200 -B {} -E {}", MACS[own], MACS[1 - own])
    };
    let server = host.start(1, "", &command("server", 0));
    wait_until("the server has its rule", || server.status().get("rules") == Some(&1));
    assert_eq!(
        host.start(2, "--set min_inline=0", &command("client", 1)).succeed().status["frames_sent"],
        300
    );
    assert_eq!(server.succeed().status["frames_received"], 300);
}

#[test]
fn ibv_rc_pingpong_polls_on_roce() {
    let sides = converse(ROCE, "ibv_rc_pingpong -g 3 -n 50 -c");
    assert!(sides.iter().all(|side| side.status["requests_served"] == 50));
}

#[test]
fn ibv_rc_pingpong_sleeps_on_infiniband() {
    let sides = converse(INFINIBAND, "ibv_rc_pingpong -e -N -n 50 -s 70000 -c");
    assert!(sides.iter().all(|side| side.status["wqes"] == 50));
}

#[test]
fn ibv_ud_pingpong_runs_on_both_link_layers() {
    for (options, gid) in [(ROCE, "-g 1"), (INFINIBAND, "")] {
        let sides = converse(options, &format!("ibv_ud_pingpong -e -n 50 -s 900 -c {gid}"));
        assert!(sides.iter().all(|side| side.status["frames_received"] == 50));
    }
}

#[test]
fn ib_send_lat_runs() {
    let [server, client] = converse(ROCE, "ib_send_lat -F -n 50");
    assert!(server.status["requests_served"] == 50 && client.status["blueflames"] > 0);
}

#[test]
fn ib_write_bw_runs() {
    let [server, _] = converse(INFINIBAND, "ib_write_bw -F -n 200 -s 4096");
    assert_eq!(server.status["requests_served"], 200);
}

#[test]
fn ib_read_lat_runs() {
    let [server, _] = converse(ROCE, "ib_read_lat -F -n 50");
    assert_eq!(server.status["requests_served"], 50);
}

#[test]
fn the_card_can_appear_under_sys() {
    let command =
        "cat /sys/class/infiniband/mlx5_0/device/net/wire1/address /sys/class/net/wire2/address";
    let host = Host::new();
    assert!(host.start(1, "--mount-sysfs", command).wait().output.lines().eq(MACS));
}

#[test]
fn mistakes_in_the_options_are_named() {
    let host = Host::new();
    for (options, words) in [
        ("--set min_inline=7", "`min_inline=7` is not a control"),
        ("--interface absent", "absent is not an Ethernet interface"),
        ("--infiniband 0", "a LID is from 1"),
        ("--frob", "unknown option --frob"),
    ] {
        let finished = host.start(1, options, "ibv_devinfo").wait();
        assert!(!finished.succeeded && finished.output.contains(words), "{}", finished.output);
    }
}
