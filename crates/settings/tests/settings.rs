//! Variables and rules files, as users write them.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use shunt_settings::Verdict::{Accelerate, Kernel};
use shunt_settings::*;

fn parse(assignments: &str) -> Parsed {
    Settings::parse(assignments.split('|').filter_map(|pair| pair.split_once('=')))
}

fn settings(assignments: &str) -> Settings {
    let parsed = parse(assignments);
    assert_eq!(parsed.warnings, [], "{assignments}");
    parsed.settings
}

fn micros(count: u64) -> Spin {
    Spin::For(Duration::from_micros(count))
}

#[test]
fn unrelated_empty_and_reserved_variables_change_nothing() {
    let parsed = settings("PATH=/bin|SHUNT_SPIN=|SHUNT_TEST_X=1|SHUNT_INTERNAL_Y=2|VMA_SPEC=");
    assert_eq!(parsed, Settings::default());
}

#[test]
fn what_is_shown_parses_back() {
    let tuned = settings(
        "SHUNT_PROFILE=throughput|SHUNT_INTERFACES=a b|SHUNT_SERVICE_CPUS=0x5|SHUNT_STATS_DIR=none|\
         SHUNT_TCP_CONGESTION=NewReno|SHUNT_LOG_FILE=/x.%d|SHUNT_READOPT_DELAY=1.5ms",
    );
    for original in [Settings::default(), tuned] {
        let again = Settings::parse(DEFINITIONS.iter().map(|it| (it.name, (it.show)(&original))));
        assert_eq!((again.settings, again.warnings), (original, vec![]));
    }
}

#[test]
fn values_take_units_and_the_usual_spellings() {
    for text in ["1500us", "1.5ms", "1.5 MS", "1_500µs", "1500 usec", "0.0015s", " \"1500us\"\r"] {
        assert_eq!(settings(&format!("SHUNT_SPIN={text}")).spin, micros(1500), "{text}");
    }
    for text in ["64M", "64mb", "64 MiB", "65536K", "0.0625G", "67108864", "0x4000000"] {
        assert_eq!(settings(&format!("SHUNT_MEMORY={text}")).memory, Some(64 << 20), "{text}");
    }
    for (text, value) in [("1", true), ("Yes", true), ("TRUE", true), ("off", false), ("0", false)]
    {
        assert_eq!(settings(&format!("SHUNT_STRICT={text}")).strict, value, "{text}");
    }
    assert_eq!(settings("SHUNT_INTERFACES=a, b;c a").interfaces, ["a", "b", "c"]);
    assert_eq!(settings("SHUNT_SERVICE_CPUS=6-8,2").service_cpus, [2, 6, 7, 8]);
    assert_eq!(settings("SHUNT_SERVICE_CPUS=0x103").service_cpus, [0, 1, 8]);
    assert_eq!(settings("SHUNT_SEND_QUEUE=1000").send_queue, 1024);
    assert_eq!(settings("SHUNT_SEND_QUEUE=16").signal_interval, 8);
    let log = settings("SHUNT_LOG_FILE=/l.%d.%d").log_file.unwrap();
    assert_eq!(log.for_process(7).to_str(), Some("/l.7.%d"));
}

#[test]
fn a_wrong_value_keeps_the_default_and_names_the_choices() {
    for (assignment, hint) in [
        ("SHUNT_DEVICE=mlx4", "auto, mlx5, verbs, packet, xdp or model"),
        ("SHUNT_SPIN=50", "with a unit"),
        ("SHUNT_SPIN=99999999999999999999999999999999999999999s", "with a unit"),
        ("SHUNT_SPIN=.", "with a unit"),
        ("SHUNT_ADOPT_AFTER=1.000", "0 to"),
        ("SHUNT_ADOPT_AFTER=-1", "0 to"),
        ("SHUNT_MEMORY=64", "from 1MiB"),
        ("SHUNT_SERVICE_CPUS=0-99999999999", "2,6-9"),
        ("SHUNT_SERVICE_CPUS=0x0", "2,6-9"),
        ("SHUNT_INTERFACES=../eth0", "eth0,eth1"),
        ("SHUNT_INTERFACES=eth0 # fast", "eth0,eth1"),
        ("SHUNT_INTERFACE=eth0", "did you mean SHUNT_INTERFACES?"),
        ("SHUNT_LOG=debug", "did you mean SHUNT_LOG_"),
        ("SHUNT_WHATEVER=1", "`shunt config` lists them"),
        ("VMA_SPEC=fast", "latency, ultra-latency"),
        ("VMA_RING_ALLOCATION_LOGIC_RX=7", "0, 1, 10, 20, 30 or 31"),
    ] {
        let Parsed { settings, warnings, .. } = parse(assignment);
        assert_eq!((settings, warnings.len()), (Settings::default(), 1), "{assignment}");
        assert!(assignment.starts_with(&warnings[0].variable));
        assert!(warnings[0].problem.contains(hint), "{}", warnings[0]);
    }
    let binary = Settings::parse([("SHUNT_RULES", std::ffi::OsStr::from_bytes(b"\xff"))]);
    assert_eq!(binary.warnings[0].to_string(), "SHUNT_RULES: the value is not UTF-8");
}

#[test]
fn each_layer_overrides_the_one_before_in_any_order() {
    let layers = [
        ("VMA_SPEC=wombat_fh", micros(0)),
        ("VMA_SELECT_POLL=7", micros(7)),
        ("XLIO_SELECT_POLL=8", micros(8)),
        ("SHUNT_PROFILE=latency", Spin::Forever),
        ("SHUNT_SPIN=9us", micros(9)),
    ];
    let spin = DEFINITIONS.iter().find(|it| it.name == "SHUNT_SPIN").unwrap();
    for (top, (assignment, expected)) in layers.iter().enumerate() {
        let mut set: Vec<_> = layers[..=top].iter().map(|(assignment, _)| *assignment).collect();
        for _ in 0..2 {
            let parsed = parse(&set.join("|"));
            assert_eq!(parsed.settings.spin, *expected);
            assert!(assignment.starts_with(&parsed.source(spin).to_string()));
            set.reverse();
        }
    }
}

#[test]
fn libvma_variables_are_read_as_libvma_reads_them() {
    let latency = settings("VMA_SPEC=Latency|VMA_TX_WRE=3000");
    assert_eq!(
        (latency.spin, latency.tcp_nodelay, latency.adopt),
        (Spin::Forever, true, Adopt::Auto)
    );
    assert_eq!(
        (latency.send_queue, latency.receive_queue, latency.signal_interval),
        (4096, 256, 4)
    );
    assert_eq!(latency.service_cpus, [0]);

    assert!(!settings("VMA_TCP_NODELAY=true").tcp_nodelay, "atoi makes this 0");
    assert!(settings("VMA_TCP_NODELAY=2x").tcp_nodelay);
    assert_eq!(settings("VMA_RX_BUFS=1024|VMA_TX_BUFS=512").memory, Some(3 << 20));
    assert_eq!(settings("XLIO_MEMORY_LIMIT=128M").memory, Some(128 << 20));
    let rings = settings("VMA_RING_ALLOCATION_LOGIC_RX=20|VMA_RING_ALLOCATION_LOGIC_TX=0").rings;
    assert_eq!(rings, RingPolicy::Thread);
    assert_eq!(settings("VMA_STATS_SHMEM_DIR=").stats_dir, None);
    assert_eq!(settings("VMA_OFFLOADED_SOCKETS=0").adopt, Adopt::Never);
    assert_eq!(settings("VMA_MTU=1500").tcp_mss, Some(1460));
    assert_eq!(settings("VMA_MTU=1500|VMA_MSS=0").tcp_mss, Some(1460));
    assert_eq!(settings("VMA_MTU=1500|VMA_MSS=900").tcp_mss, Some(900));
    assert_eq!(settings("VMA_TRACELEVEL=4").log_level, LogLevel::Debug);
    assert!(settings("VMA_EXCEPTION_HANDLING=-2").strict);
    assert!(settings("VMA_RX_POLL_ON_TX_TCP=1").send_poll_interval.is_zero());
    assert_eq!(settings("VMA_RX_POLL_ON_TX_TCP=0"), Settings::default());
    for (given, millis) in [(10, 10), (100, 25), (0, 25)] {
        let interval = settings(&format!("VMA_PROGRESS_ENGINE_INTERVAL={given}")).service_interval;
        assert_eq!(interval.as_millis(), millis);
    }
}

#[test]
fn xlio_s_receive_queue_holds_a_frame_for_each_stride() {
    for (assignments, frames) in [
        ("XLIO_RX_WRE=16|XLIO_STRQ_NUM_STRIDES=8192", 32768),
        ("XLIO_RX_WRE=4", 4 * 2048),
        ("XLIO_RX_WRE=4|XLIO_STRQ=auto|XLIO_STRQ_STRIDE_SIZE_BYTES=512", 4 * 2048),
        ("XLIO_RX_WRE=4|XLIO_STRQ_NUM_STRIDES=600", 4 * 1024),
        ("XLIO_RX_WRE=1|XLIO_STRQ_NUM_STRIDES=1", 2 * 512),
        ("XLIO_RX_WRE=99999999999|XLIO_STRQ_NUM_STRIDES=99999999999", 32768),
        ("XLIO_STRQ_NUM_STRIDES=512", 32768),
        ("XLIO_RX_WRE=4096|XLIO_STRQ=Off|XLIO_STRQ_NUM_STRIDES=8192", 4096),
        ("XLIO_RX_WRE=4096|XLIO_STRQ=regular_rq", 4096),
        ("VMA_RX_WRE=4096|XLIO_STRQ=on", 4096),
        ("XLIO_SPEC=latency", 4 * 2048),
        ("XLIO_SPEC=latency|XLIO_RX_WRE=8", 8 * 2048),
        ("XLIO_SPEC=latency|XLIO_STRQ_NUM_STRIDES=512", 4 * 512),
        ("XLIO_SPEC=latency|XLIO_STRQ=0", 256),
        ("XLIO_SPEC=nvme_bf3", 32768),
        ("VMA_SPEC=nvme_bf3", 32768),
        ("XLIO_RX_WRE=16|SHUNT_RECEIVE_QUEUE=64", 64),
    ] {
        assert_eq!(settings(assignments).receive_queue, frames, "{assignments}");
    }
    let striding = parse("XLIO_RX_WRE_BATCHING=1");
    assert_eq!(striding.settings, Settings::default());
    assert!(striding.ignored[0].why.contains("SHUNT_RECEIVE_BATCH"));
    let regular = parse("XLIO_RX_WRE_BATCHING=1|XLIO_STRQ=off|XLIO_STRQ_NUM_STRIDES=512");
    assert_eq!(regular.settings, Settings { receive_batch: 1, ..Settings::default() });
    assert_eq!(regular.ignored[0].variable, "XLIO_STRQ_NUM_STRIDES");
}

#[test]
fn a_queue_holds_at_least_two_of_that_library_s_batches() {
    for (assignments, receive, send) in [
        ("VMA_RX_WRE=16|VMA_TX_WRE=16", 128, 128),
        ("XLIO_RX_WRE=16|XLIO_TX_WRE=16|XLIO_STRQ=off", 2048, 128),
        ("VMA_RX_WRE=16|VMA_RX_WRE_BATCHING=256|VMA_TX_WRE=16|VMA_TX_WRE_BATCHING=4", 512, 16),
    ] {
        let got = settings(assignments);
        assert_eq!((got.receive_queue, got.send_queue), (receive, send), "{assignments}");
    }
}

#[test]
fn memory_is_limited_in_each_library_s_units() {
    for (assignments, bytes) in [
        ("XLIO_MEMORY_LIMIT=2GB", Some(2 << 30)),
        ("XLIO_MEMORY_LIMIT=0", None),
        ("XLIO_MEMORY_LIMIT=4g|XLIO_NGINX_WORKERS_NUM=16", Some(256 << 20)),
        ("XLIO_SPEC=ultra_latency", Some(128 << 20)),
        ("VMA_SPEC=ultra-latency", Some(3 << 20)),
        ("XLIO_RX_BUFS=64|XLIO_TX_BUFS=512", Some(257 << 20)),
        ("XLIO_RX_BUFS=1024|XLIO_TX_BUFS=512|XLIO_STRQ=off", Some(3 << 20)),
        ("VMA_TX_BUFS=512", Some(200_512 * 2048)),
    ] {
        assert_eq!(settings(assignments).memory, bytes, "{assignments}");
    }
    for (kind, huge) in [("ANON", false), ("0", false), ("hugepages", true), ("1", true)] {
        assert_eq!(settings(&format!("XLIO_MEM_ALLOC_TYPE={kind}")).huge_pages, huge, "{kind}");
    }
    assert!(!settings("VMA_MEM_ALLOC_TYPE=1").huge_pages);
}

#[test]
fn xlio_has_profiles_of_its_own_and_nginx_s_workers_select_one() {
    assert!(settings("VMA_SPEC=latency").tso && !settings("XLIO_SPEC=latency").tso);
    let nginx = settings("XLIO_SPEC=nginx");
    assert_eq!((nginx.spin, nginx.send_poll_interval), (micros(0), Duration::ZERO));
    assert_eq!(settings("XLIO_NGINX_WORKERS_NUM=4"), nginx);
    assert_eq!(settings("XLIO_NGINX_WORKERS_NUM=4|XLIO_SPEC=none"), nginx);
    assert_eq!(settings("XLIO_NGINX_WORKERS_NUM=4|XLIO_SPEC=latency").spin, Spin::Forever);
    assert_eq!(settings("XLIO_NGINX_WORKERS_NUM=0"), Settings::default());
}

#[test]
fn only_a_name_that_neither_library_has_is_called_a_misspelling() {
    assert_eq!(parse("XLIO_NGINX_WORKERS_NUM=4").ignored, []);
    for (variable, why) in [
        ("XLIO_ENVOY_WORKERS_NUM", "among a server's workers."),
        ("XLIO_TCP_NODELAY_TRESHOLD", "follow Linux."),
        ("VMA_WINDOW_SCALING", "no longer reads it either."),
        ("XLIO_NGINX_WORKER_NUM", "Did you mean XLIO_NGINX_WORKERS_NUM?"),
        ("VMA_RX_POL", "Did you mean VMA_RX_POLL?"),
        ("VMA_WHATEVER", "has it."),
    ] {
        let parsed = parse(&format!("{variable}=1"));
        assert!(parsed.warnings.is_empty() && parsed.ignored[0].why.ends_with(why), "{parsed:?}");
    }
}

#[test]
fn blocking_calls_have_a_spin_of_their_own_unless_shunt_s_is_given() {
    for (assignments, spin, transfer_spin) in [
        ("VMA_RX_POLL=-1|VMA_SELECT_POLL=5", micros(5), Some(Spin::Forever)),
        ("VMA_SPEC=29west", micros(100_000), Some(micros(0))),
        ("VMA_SELECT_POLL=0", micros(0), Some(micros(10_000))),
        ("XLIO_RX_POLL=-2|XLIO_SELECT_POLL=100000001", micros(100_000), Some(micros(10_000))),
        ("VMA_RX_POLL=-1|SHUNT_SPIN=9us", micros(9), None),
        ("VMA_SPEC=latency|SHUNT_PROFILE=efficient", micros(0), None),
    ] {
        let got = settings(assignments);
        assert_eq!(
            (got.spin, got.vma_options.transfer_spin),
            (spin, transfer_spin),
            "{assignments}"
        );
    }
}

#[test]
fn every_option_is_in_force_and_shunt_s_variables_win() {
    for VmaOption { name, .. } in VMA_OPTIONS {
        let changes =
            |value| settings(&format!("XLIO_{name}={value}")).vma_options != VmaOptions::default();
        assert!([0, 2, 3].into_iter().any(changes), "{name}");
        assert_eq!(parse(&format!("VMA_{name}=1")).ignored, []);
    }
    let both =
        "VMA_OFFLOADED_SOCKETS=0|SHUNT_ADOPT=auto|VMA_TCP_CC_ALGO=2|SHUNT_TCP_CONGESTION=reno";
    assert_eq!(settings(both).vma_options, VmaOptions::default());
}

#[test]
fn every_libvma_variable_sets_a_real_setting_or_says_why_not() {
    for LibvmaVariable { name, effect } in libvma_variables() {
        let prefix = if name.starts_with("STRQ") { "XLIO" } else { "VMA" };
        let value = if name == "SPEC" { "latency" } else { "1" };
        let parsed = parse(&format!("{prefix}_{name}={value}"));
        assert_eq!(parsed.warnings, []);
        match effect {
            Effect::Indirect(_) => assert_eq!(parsed.ignored, []),
            Effect::Sets(setting) => {
                let definition = DEFINITIONS.iter().find(|it| it.name == setting).unwrap();
                assert_eq!(parsed.source(definition), Source::Variable(format!("{prefix}_{name}")));
            }
            Effect::Nothing(why) => assert_eq!(parsed.ignored[0].why, why),
        }
    }
    let specs = "15 10 multi_ring_latency 29 554 623 624 784 7750 nginx nvme_bf3";
    for spec in specs.split(' ') {
        assert_ne!(settings(&format!("VMA_SPEC={spec}")), Settings::default(), "{spec}");
    }
}

const EXAMPLE: &str = include_str!("../../../config/shunt.conf");

fn rules(text: &str, program: &str, id: Option<&str>) -> Rules {
    let mut rules = Rules::new(program, id);
    rules.extend(text).unwrap();
    rules
}

fn decide(rules: &Rules, role: Role, local: &str, remote: &str) -> Option<Verdict> {
    let address = |text: &str| text.parse().unwrap_or(SocketAddr::from(([0; 4], 0)));
    rules.decide(role, address(local), address(remote))
}

fn load(name: &str, content: &[u8]) -> Result<Rules, RulesError> {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, content).unwrap();
    Rules::load(&Settings { rules_file: Some(path), ..Settings::default() }, "program")
}

#[test]
fn the_first_fitting_rule_of_the_first_fitting_group_decides() {
    let feed = rules(EXAMPLE, "feedd2", Some("prod"));
    for (group, verdict) in [
        ("239.10.255.1:30099", Accelerate),
        ("[::ffff:239.10.0.1]:30000", Accelerate),
        ("[ff15::1]:30000", Accelerate),
        ("239.11.0.1:30000", Kernel),
        ("239.10.0.1:30100", Kernel),
        ("[ff16::1]:30000", Kernel),
    ] {
        assert_eq!(decide(&feed, Role::UdpReceiver, group, ""), Some(verdict), "{group}");
    }
    assert_eq!(decide(&feed, Role::TcpClient, "", "10.20.0.5:9001"), Some(Accelerate));
    assert_eq!(decide(&feed, Role::TcpServer, "10.0.0.1:22", ""), None, "no fall-through");
    for other in [rules(EXAMPLE, "feedd2", None), rules(EXAMPLE, "sshd", Some("prod"))] {
        assert_eq!(decide(&other, Role::TcpServer, "10.0.0.1:22", ""), Some(Kernel));
        assert_eq!(decide(&other, Role::TcpClient, "", "10.20.0.5:9001"), None);
    }
    assert_eq!(rules("application-id a b", "c", Some("d")).unmatched_id(), Some("d"));
}

#[test]
fn connecting_roles_match_the_local_address_second() {
    let text = "use os tcp_client *:80:10.0.0.0/8:1000-2000\nuse vma udp_connect *:1\nuse os udp_connect *:*";
    let rules = rules(text, "program", None);
    assert_eq!(decide(&rules, Role::TcpClient, "10.1.1.1:1500", "1.1.1.1:80"), Some(Kernel));
    assert_eq!(decide(&rules, Role::TcpClient, "10.1.1.1:2001", "1.1.1.1:80"), None);
    assert_eq!(decide(&rules, Role::UdpConnect, "", "1.1.1.1:1"), None);
    assert_eq!(decide(&rules, Role::UdpConnect, "", "1.1.1.1:2"), Some(Kernel));
}

#[test]
fn programs_are_matched_by_shell_globs() {
    let fits = |glob| {
        !rules(&format!("application-id {glob} *\nuse os tcp_server *:*"), "redis-7", None)
            .is_empty()
    };
    assert!(["*", "redis-7", "r*-?", "*[0-9]", "redis-[!a-z]", "**s*7*"].into_iter().all(fits));
    assert!(!["redis", "?", "*[8-9]", "redis-7?", "[", "*x*"].into_iter().any(fits));
}

#[test]
fn a_group_is_called_unreachable_only_if_no_process_can_get_it() {
    for (earlier, later, unreachable) in [
        ("* *", "feed[0-9] prod", true),
        ("feed* *", "feedd prod", true),
        ("feed* prod", "feed-*-? prod", true),
        ("feed[0-9] *", "feed7 *", true),
        ("sshd *", "\"feedd\" *", true),
        ("sshd *", "feedd 'prod'", true),
        ("sshd *", "/usr/bin/feedd *", true),
        ("* *", "* *", false),
        ("feedd *", "feed* *", false),
        ("* prod", "feedd *", false),
        ("* prod", "feedd test", false),
        ("feed? *", "feed* *", false),
        ("*a* *", "[ab] *", false),
    ] {
        let text =
            format!("application-id {earlier}\napplication-id {later}\nuse os tcp_server *:1");
        let warnings = rules(&text, "", None).unreachable_groups();
        assert_eq!(warnings.len(), usize::from(unreachable), "{text}");
    }
    let unnamed = rules(&format!("use os udp_connect *:53\n{EXAMPLE}"), "", None);
    assert!(unnamed.unreachable_groups()[0].contains("the rules before the first group"));
    assert!(rules(EXAMPLE, "", None).unreachable_groups().is_empty());
}

#[test]
fn a_rule_added_at_run_time_goes_first_and_a_bad_one_changes_nothing() {
    let mut rules = rules(EXAMPLE, "sshd", None);
    rules.add("use vma tcp_server 10.0.0.1:22").unwrap();
    assert_eq!(decide(&rules, Role::TcpServer, "10.0.0.1:22", ""), Some(Accelerate));
    let before = rules.clone();
    assert!(rules.add("use os tcp_server *:*\nnonsense").is_err());
    assert_eq!(rules, before);
}

#[test]
fn encodings_line_ends_and_case_make_no_difference() {
    let utf16: Vec<_> =
        format!("\u{feff}{EXAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let meaning = rules(EXAMPLE, "", None).to_string();
    for variant in [
        format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")).into_bytes(),
        EXAMPLE.replace('\n', "\r").replace(' ', "\t").into_bytes(),
        EXAMPLE.to_uppercase().replace(":*", " : *").replace("]/16", "/16]").into_bytes(),
        [b"# caf\xe9\nlog min-level 9 destination syslog\n", EXAMPLE.as_bytes()].concat(),
        meaning.clone().into_bytes(),
        utf16,
    ] {
        assert_eq!(load("variant.conf", &variant).unwrap().to_string(), meaning);
    }
}

#[test]
fn mistakes_have_a_line_and_a_column() {
    for (line, expected) in [
        ("usr os tcp_server *:1", "column 1: expected use, application-id or log, found \"usr\""),
        ("use os tcp *:1", "column 8: expected tcp_server,"),
        ("use os tcp_server 10.0.0.256:1", "column 19: expected *, an IPv4"),
        ("use os tcp_server fd00::1:1", "column 19: expected *, an IPv4 address or an [IPv6]"),
        ("use os tcp_server 10.0.0.0/33:1", "column 28: expected a prefix length from 0 to 32"),
        ("use os tcp_server *:65536", "column 21: expected a port"),
        ("use os tcp_server *:9-8", "column 23: expected a port from 9"),
        ("use os tcp_server *", "column 20: expected a colon and a port, but the line ends"),
        ("use os tcp_server *:1,2", "column 22: expected the end of the line"),
        ("VMA_RX_POLL=-1", "column 1: this sets a variable"),
        ("export VMA_SPEC = latency", "column 1: this sets a variable"),
        (" {\"core\": {}}", "column 2: this looks like XLIO's JSON"),
        ("application-id é", "column 17: expected an application id"),
    ] {
        let error = Rules::default().extend(&format!("# first\n{line}")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line 2, {expected}")), "{error}");
    }
    assert!(load("limit.conf", &[b'\n'; 1 << 20]).is_ok());
    assert!(matches!(load("large.conf", &[b'\n'; (1 << 20) + 1]), Err(RulesError::TooLarge(_))));
}
