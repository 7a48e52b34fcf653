//! Runs the scenarios of `verbs.c` and `devx.c`, which check what libibverbs tells them.

use std::sync::LazyLock;

use shunt_netns::shell;

use crate::host::{Finished, Host};

static PROGRAMS: LazyLock<String> = LazyLock::new(|| {
    let (sources, built) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in"), env!("CARGO_TARGET_TMPDIR"));
    for name in ["verbs", "devx"] {
        shell(&format!(
            "cc -Wall -Werror -o {built}/stand-in-{name} {sources}/{name}.c -libverbs -lmlx5"
        ));
    }
    format!("{built}/stand-in-")
});

fn run_on(host: &Host, options: &str, scenario: &str) -> Finished {
    host.start(1, &format!("--interface wire2 {options}"), &format!("{}{scenario}", *PROGRAMS))
        .succeed()
}

fn run(options: &str, scenario: &str) -> Finished {
    run_on(&Host::new(), options, scenario)
}

#[test]
fn tso_frames_reach_a_second_card_and_the_capture_file() {
    for min_inline in [0, 18] {
        let host = Host::new();
        let capture = host.directory.join("sent.pcap");
        let options = format!("--set min_inline={min_inline} --set capture={}", capture.display());
        let finished = run_on(&host, &options, "verbs tso");
        assert_eq!((finished.status["lso_wqes"], finished.status["objects"]), (1, 0));
        assert_eq!(std::fs::read(capture).unwrap().len(), 24 + 3 * (16 + 54) + 2500);
    }
}

#[test]
fn a_vlan_rule_takes_only_its_vlan() {
    assert_eq!(run("", "verbs vlan").status["frames_received"], 1);
}

#[test]
fn completions_carry_times_that_the_clock_page_converts() {
    assert_eq!(run("", "verbs clock").status["frames_received"], 1);
}

#[test]
fn rate_limits_and_lag_ports_show_in_the_status() {
    let status = run("--set lag", "verbs pacing_and_lag").status;
    let shown =
        ["rate", "burst", "typical_packet", "rate_changes", "lag_port"].map(|name| status[name]);
    assert_eq!(shown, [5000, 3000, 1000, 1, 2]);
}

#[test]
fn missing_capabilities_and_limits_are_enforced() {
    assert_eq!(run("", "verbs limits").status["violations"], 0);
}

#[test]
fn faults_give_their_events_and_everything_can_still_be_destroyed() {
    assert_eq!(run("", "verbs events").status["objects"], 0);
}

#[test]
fn each_set_up_call_can_be_failed_and_leaks_are_counted() {
    let status = run("", "verbs failures").status;
    assert!(status["failed_calls"] >= 10);
    assert_eq!(status["objects"], 1);
}

#[test]
fn a_channel_that_closes_after_its_device_is_not_a_leak() {
    assert_eq!(run("", "verbs held_channel").status["objects"], 0);
}

#[test]
fn a_card_survives_a_fork_and_the_closing_of_every_descriptor() {
    assert_eq!(run("", "verbs fork_and_close").status["frames_received"], 2);
}

#[test]
fn rules_outlive_their_process_while_a_duplicate_descriptor_does() {
    assert_eq!(run("", "verbs orphaned_rule").status["rules"], 1);
}

#[test]
fn ipoib_datagrams_pass_between_underlay_qps() {
    assert_eq!(run("--infiniband 1", "verbs ipoib").status["frames_received"], 1);
}

#[test]
fn devx_commands_are_checked_and_make_a_working_qp() {
    for options in ["", "--infiniband 1"] {
        let finished = run(options, "devx");
        assert_eq!((finished.status["requests_served"], finished.status["objects"]), (1, 0));
        assert!(finished.output.contains("firmware command 0x500 refused: pd is not a pdn"));
    }
}
