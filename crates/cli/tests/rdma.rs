//! `shunt rdma` and the card's self-test, on the stand-in, in a private network namespace.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use shunt_netns::{Veth, shell};

const OPERATIONS: [&str; 5] = ["send", "send-imm", "write", "write-imm", "read"];
const LISTEN: &str = "rdma ping --listen --timeout 60 --json";
const PING: &str = "rdma ping 127.0.0.1 --timeout 60 --json";

/// The calling thread's namespace. Side N has a card on `wireN`, whose address is `10.0.N.1`.
struct Lab(PathBuf);

struct Running(Child, PathBuf);

impl Lab {
    fn new() -> Self {
        Veth::named("wire1", "wire2").in_one_namespace();
        shell("for n in 1 2; do ip address add 10.0.$n.1/24 dev wire$n; done");
        let name = format!("shunt-rdma-{}-{:?}", std::process::id(), std::thread::current().id());
        let directory = std::env::temp_dir().join(name);
        fs::create_dir_all(directory.join("fabric")).unwrap();
        Self(directory)
    }

    /// `card` holds options for scripts/with-model, and `arguments` those for `shunt`.
    fn start(&self, side: u8, card: &str, arguments: &str) -> Running {
        let state = self.0.join(side.to_string());
        let _ = fs::remove_dir_all(&state);
        let child = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-model"))
            .args(["--interface", &format!("wire{side}"), "--library"])
            .arg(std::env::current_exe().unwrap().with_file_name("libshunt_stand_in.so"))
            .arg("--dir")
            .arg(&state)
            .args(["--set", &format!("fabric={}/fabric", self.0.display())])
            .args(card.split_whitespace())
            .args(["--", env!("CARGO_BIN_EXE_shunt")])
            .args(arguments.split_whitespace())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Running(child, state)
    }

    /// Starts a listener on side 1 and then a client on side 2.
    fn pair(&self, cards: [&str; 2], listener: &str, client: &str) -> [Running; 2] {
        let listener = self.start(1, cards[0], &format!("{LISTEN} {listener}"));
        [listener, self.start(2, cards[1], &format!("{PING} {client}"))]
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Running {
    /// The exit status, standard output and standard error.
    fn finish(&mut self) -> (Option<i32>, String, String) {
        let text = |pipe: &mut dyn Read| std::io::read_to_string(pipe).unwrap();
        let output = text(self.0.stdout.as_mut().unwrap());
        let errors = text(self.0.stderr.as_mut().unwrap());
        (self.0.wait().unwrap().code(), output, errors)
    }

    /// The JSON of a command that succeeds, makes no mistake in a queue and leaks nothing.
    #[track_caller]
    fn passes(&mut self) -> Value {
        let (status, output, errors) = self.finish();
        assert_eq!(status, Some(0), "{output}{errors}");
        assert_eq!([self.counter("violations"), self.counter("objects")], [0, 0], "{errors}");
        serde_json::from_str(&output).unwrap()
    }

    #[track_caller]
    fn fails(mut self, expected_status: i32, cause: &str) {
        let (status, _, errors) = self.finish();
        assert!(status == Some(expected_status) && errors.contains(cause), "{status:?}: {errors}");
    }

    /// The sum over the process's cards.
    fn counter(&self, name: &str) -> u64 {
        let files = fs::read_dir(self.1.join("status")).unwrap();
        let text: String =
            files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix('=')?.parse::<u64>().ok();
        text.lines().filter_map(value).sum()
    }

    /// Connects to this listener, as a peer that the test plays by hand.
    fn meet(&mut self) -> TcpStream {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("waiting for a peer"), "{line}");
        TcpStream::connect("127.0.0.1:18525").unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Returns the client's report.
#[track_caller]
fn every_operation_passes(mut sides: [Running; 2], count: u64, batch: u64) -> Value {
    let report = sides[1].passes();
    assert_eq!(sides[0].passes()["operations"], json!(OPERATIONS));
    for (index, name) in OPERATIONS.into_iter().enumerate() {
        let timing = &report["timings"][index];
        assert_eq!(timing["operation"], name);
        assert_eq!(timing["round_trips"], count.div_ceil(batch));
        let times = ["min", "p50", "p99", "max"].map(|it| timing["round_trip_us"][it].as_f64());
        assert!(times.is_sorted() && times[0] > Some(0.0), "{timing}");
    }
    // The listener also serves the reads that check writes; the client serves three echoes.
    assert!(sides[0].counter("requests_served") >= 6 * count);
    assert!(sides[1].counter("requests_served") >= 3 * count);
    report
}

/// Inline messages that wrap every queue, and then batches of several packets.
fn apis_interoperate(listener: &str, client: &str) {
    let lab = Lab::new();
    for (size, count, batch) in [(61, 40, 1), (70_001, 11, 3)] {
        let client = format!("--api {client} --size {size} --count {count} --batch {batch}");
        let sides = lab.pair(["", ""], &format!("--api {listener}"), &client);
        let report = every_operation_passes(sides, count, batch);
        assert_eq!((&report["fabric"], &report["gid_index"]), (&json!("RoCE v2"), &json!(3)));
    }
}

#[test]
fn verbs_to_verbs() {
    apis_interoperate("verbs", "verbs");
}

#[test]
fn devx_to_devx() {
    apis_interoperate("devx", "devx");
}

#[test]
fn verbs_to_devx_and_back() {
    apis_interoperate("devx", "verbs");
    apis_interoperate("verbs", "devx");
}

#[test]
fn infiniband_roce_v1_and_plainer_cards_work() {
    let lab = Lab::new();
    let infiniband = ["--infiniband 5", "--infiniband 9"];
    let plain = ["--set late=3", "--set blueflame=0 --set ts_format=1 --set max_wqe=64"];
    let by_hand = "--gid-index 0 --peer-mac 02:00:00:00:00:01";
    for (cards, listener, client, fabric, mtu) in [
        (infiniband, "", "", "InfiniBand", 4096),
        (infiniband, "--api devx --gid-index 0", "--mtu 512", "InfiniBand", 512),
        (plain, "--gid-index 0 --mtu 256", by_hand, "RoCE v1", 256),
    ] {
        let client = format!("--api devx --size 600 --count 9 --batch 4 {client}");
        let report = every_operation_passes(lab.pair(cards, listener, &client), 9, 4);
        assert_eq!((&report["fabric"], &report["mtu"]), (&json!(fabric), &json!(mtu)));
    }
}

#[test]
fn both_sides_name_a_fault_of_either() {
    let lab = Lab::new();
    for (client, cause) in [
        ("--api devx --peer-mac 02:00:00:00:00:09", "transport retry counter exceeded"),
        ("--gid-index 1", "RoCE v2 over IPv6"),
    ] {
        lab.pair(["", ""], "", client).into_iter().for_each(|side| side.fails(1, cause));
    }
    let sides = lab.pair(["--set memlock=1000000", ""], "", "--size 1000000");
    sides.into_iter().for_each(|side| side.fails(1, "cannot register memory"));
}

#[test]
fn a_malformed_or_silent_peer_gets_an_error() {
    let lab = Lab::new();
    let frame =
        |kind: u8, body: &[u8]| [b"ShuntR1", &[kind][..], body, &[0; 248]].concat()[..256].to_vec();
    let plan =
        |size: u32| frame(1, &[&[1][..], &size.to_be_bytes(), &[0, 0, 0, 1, 0, 0, 0, 1]].concat());
    for (bytes, cause) in [
        (Vec::new(), "gave up waiting for the peer"),
        (plan(64)[..100].to_vec(), "gave up waiting for the peer"),
        (b"GET / HTTP/1.0\r\n\r\n".to_vec(), "is not this version"),
        (plan(u32::MAX), "sent a bad plan"),
        (frame(5, &[]), "malformed"),
        ([plan(64), frame(2, &[0xff; 99])].concat(), "malformed"),
        (frame(6, "\x1b[2J\u{202e}".as_bytes()), "the peer says: ?[2J?"),
    ] {
        let timeout = if cause.starts_with("gave up") { 0.2 } else { 60.0 };
        let mut listener = lab.start(1, "", &format!("rdma ping --listen --timeout {timeout}"));
        let mut peer = listener.meet();
        peer.write_all(&bytes).unwrap();
        listener.fails(1, cause);
    }
    let mut listener = lab.start(1, "", LISTEN);
    drop(listener.meet());
    listener.fails(1, "the peer closed the connection");

    let hasty = "rdma ping 127.0.0.1 --timeout 0.2";
    lab.start(2, "", hasty).fails(1, "cannot reach a listener");
    let _silent = TcpListener::bind("127.0.0.1:18525").unwrap();
    lab.start(2, "", hasty).fails(1, "gave up waiting for the peer");
}

#[test]
fn a_wrong_argument_or_an_unfit_card_is_explained() {
    let lab = Lab::new();
    for (card, arguments, status, cause) in [
        ("", "ping --loopback --size 0", 2, "size must be from 1 to 16777216"),
        ("", "ping --loopback --peer-mac 2:0:0:0:0:1", 2, "needs --api devx"),
        ("", "ping --listen --device mlx5_9", 1, "this host has mlx5_0 port 1"),
        ("", "ping --listen --gid-index 7", 1, "has no GID at index 7"),
        ("", "ping --listen --mtu 4096", 1, "has an MTU of only 1024"),
        ("--set port_down", "ping --listen", 1, "is not active"),
        ("--set devx=0", "ping --listen --api devx", 1, "DevX"),
        ("", "write-ring --rings 0", 2, "rings must be from 1 to 64"),
        ("--set max_qp_wr=64", "write-ring", 1, "the card's limit is 64"),
    ] {
        lab.start(1, card, &format!("rdma {arguments}")).fails(status, cause);
    }
}

#[test]
fn four_threads_and_late_completions_leave_the_target_equal_to_a_copy() {
    let lab = Lab::new();
    let arguments = "rdma write-ring --json --timeout 60 --updates 100000 --threads 4 --rings 3 \
        --signal-every 256 --largest-send 512";
    let mut run = lab.start(1, "--set late=1", arguments);
    assert_eq!(run.passes()["loopback"], "forced");
    assert!(run.counter("requests_served") > 200_000);
}

#[test]
fn the_write_ring_adapts_to_the_card() {
    let lab = Lab::new();
    for (card, arguments, loopback, doorbell) in [
        ("--set isolated_vl=0 --set ts_format=1", "--doorbell uncached", "forced", "uncached"),
        ("--set forced_loopback=0 --set ts_format=2", "--signal-every 3", "addressed", "cached"),
        ("--infiniband 5 --set blueflame=0", "", "addressed", "uncached"),
    ] {
        let arguments = format!("rdma write-ring --json --timeout 60 -n 300 -t 2 {arguments}");
        let report = lab.start(1, card, &arguments).passes();
        assert_eq!(
            (&report["loopback"], &report["doorbell"]),
            (&json!(loopback), &json!(doorbell))
        );
    }
}

#[test]
fn the_doctor_tests_a_card_by_loopback() {
    let lab = Lab::new();
    let (_, sound, _) = lab.start(1, "", "doctor -i wire1").finish();
    assert!(sound.contains("ok       mlx5_0 port 1 passed a loopback ping"), "{sound}");
    let (_, broken, _) = lab.start(1, "--set memlock=0", "doctor -i wire1").finish();
    assert!(broken.contains("warning  mlx5_0 port 1 failed a loopback ping"), "{broken}");
}
