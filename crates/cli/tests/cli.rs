//! The command against counters that this process publishes. tests/e2e has it with the library.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use shunt_stats::{
    Call, Group, Multiplexer, Process, Publisher, Reason, Record, Ring, Slot, Socket,
};

const SHUNT: &str = env!("CARGO_BIN_EXE_shunt");
const AWKWARD_NAME: &str = "=a,\"b\\\x1b[2J\n";

/// The exit status, standard output and standard error of a shell command that may use `$SHUNT`.
fn shell(script: &str) -> (i32, String, String) {
    let output = Command::new("bash")
        .args(["-o", "pipefail", "-c", script])
        .env_clear()
        .envs([
            ("SHUNT", SHUNT),
            ("PATH", "/usr/bin:/bin"),
            ("PID", &std::process::id().to_string()),
        ])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn stdout(script: &str) -> String {
    let (status, stdout, stderr) = shell(script);
    assert_eq!(status, 0, "{script}: {stdout}{stderr}");
    stdout
}

/// A directory for one test's files.
fn scratch(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}

/// A process has one set of counters, so the tests that need them take turns.
struct Published {
    publisher: Publisher,
    sockets: [Slot<Socket>; 2],
    _slots: (Slot<Ring>, Slot<Group>),
    _turn: MutexGuard<'static, ()>,
}

fn publish() -> Published {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    let publisher = Publisher::create(Some(&scratch("counters"))).unwrap();
    publisher.process().program.set(AWKWARD_NAME);
    let [fast, slow] = [(3, 6), (4, 17)].map(|(fd, protocol)| {
        let socket = publisher.socket();
        socket.fd.set(fd);
        socket.protocol.set(protocol);
        socket
    });
    fast.local.set("[fd00::1]:80".parse().ok());
    fast.interface.set("eth1");
    fast.reason.set(None);
    fast.tx_packets.add(900);
    fast.tx_eagains.add(7);
    fast.kernel_tx_eagains.add(2);
    fast.rtt_us.set(25);
    slow.reason.set(Reason::Rule);
    slow.kernel_rx_packets.add(100);
    let set = publisher.epoll_set(0).unwrap();
    for ready in [Some(2), Some(1), Some(1), Some(0), None] {
        set.count(Call::Epoll(5), ready);
    }
    let (ring, group) = (publisher.ring(), publisher.group());
    ring.device.set("mlx5");
    ring.send_wqes.set(901);
    group.address.set("239.1.1.1:5000".parse().ok());
    group.fd.set(4);
    Published { publisher, sockets: [fast, slow], _slots: (ring, group), _turn: turn }
}

fn report(flags: &str) -> Value {
    let report: Value = stdout(&format!("$SHUNT stats --pid $PID --json {flags}")).parse().unwrap();
    report["processes"][0].clone()
}

#[test]
fn json_has_every_path_and_reason_and_zero_starts_again() {
    let _published = publish();
    let process = report("");
    for (pointer, value) in [
        ("/pid", json!(std::process::id())),
        ("/status", json!(null)),
        ("/totals/kernel_rx_packets", json!(100)),
        ("/sockets/0/local", json!("[fd00::1]:80")),
        ("/sockets/0/accelerated", json!(true)),
        ("/sockets/0/tx_packets", json!(900)),
        ("/sockets/1/protocol", json!("udp")),
        ("/sockets/1/reason", json!("rule")),
        ("/rings/0/send_wqes", json!(901)),
        ("/multiplexers/0/fd", json!(5)),
        ("/multiplexers/0/ready", json!(4)),
        ("/groups/0/group", json!("239.1.1.1")),
    ] {
        assert_eq!(process.pointer(pointer), Some(&value), "{pointer}");
    }
    report("--zero");
    assert_eq!(report("")["totals"]["tx_packets"], 0);
    assert!(stdout("$SHUNT stats -p $PID --prometheus").contains("} 900\n"));
}

#[test]
fn text_explains_each_socket_and_shows_rates() {
    let _published = publish();
    let text = stdout("$SHUNT stats --pid $PID --verbose");
    for expected in ["900 accelerated (90.0%), 100 kernel", "shunt: eth1", "kernel: rule", "rtt_us"]
    {
        assert!(text.contains(expected), "{text}");
    }
    assert!(text.contains(Reason::Rule.sentence()) && !text.contains('\x1b'));
    let rates = stdout("$SHUNT stats --pid $PID --interval 10ms --count 2");
    assert_eq!(rates.matches("packets/s: 0 accelerated").count(), 2, "{rates}");
}

#[test]
fn a_direction_that_goes_through_the_kernel_shows_in_every_format() {
    let published = publish();
    let fast = &published.sockets[0];
    fast.tx_bytes.set(300);
    fast.kernel_rx_bytes.set(100);
    fast.rx_detour.note(Reason::UnusualCall, "MSG_OOB");
    fast.rx_detour.count(1, 0);

    let process = report("");
    let labels = ["accelerated", "reason", "tx_reason", "rx_cause", "tx_share", "rx_share"];
    let shown = json!(labels.map(|name| &process["sockets"][0][name]));
    assert_eq!(shown, json!([false, "unusual_call", null, "MSG_OOB", 1.0, 0.0]));
    assert_eq!(process["share"], 0.75);
    for (flag, expected) in [
        ("", "0 of 2 sockets accelerated\n  bytes: 75.0% accelerated; 100.0% of 300 sent, 0.0% of"),
        ("", "rx kernel: unusual_call (MSG_OOB)"),
        ("", "can do without MSG_OOB"),
        ("--csv", ",1,true,true,0.75,1,0,,,unusual_call,MSG_OOB,0,0\n"),
        ("--prometheus", r#"direction="rx",reason="unusual_call",cause="MSG_OOB"} 1"#),
    ] {
        let text = stdout(&format!("$SHUNT stats --pid $PID {flag}"));
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
}

#[test]
fn sockets_without_a_record_are_listed_with_the_kernel_s_count_of_their_bytes() {
    let published = publish();
    published.sockets[0].tx_bytes.set(3000);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let mut pairs: Vec<_> = (0..10)
        .map(|_| (TcpStream::connect(address).unwrap(), listener.accept().unwrap().0))
        .collect();
    for (client, server) in &mut pairs {
        client.write_all(&[0; 100]).and_then(|()| server.read_exact(&mut [0; 100])).unwrap();
    }

    let (each, summed) = (report(""), report("--sum"));

    assert_eq!((each["sockets"].as_array().unwrap().len(), &each["tx_share"]), (23, &json!(0.75)));
    let labels = ["count", "local", "reason", "unseen_tx_bytes", "unseen_rx_bytes"];
    let uncounted =
        summed["sockets"].as_array().unwrap().iter().filter(|it| it["counted"] == false);
    let rows: Vec<_> = uncounted.map(|socket| labels.map(|name| &socket[name])).collect();
    let expected = json!([
        [1, address, "listening", 0, 0],
        [10, "127.0.0.1:*", "unseen", 1000, 0],
        [10, address, "unseen", 0, 1000],
    ]);
    assert_eq!(json!(rows), expected);
}

#[test]
fn csv_keeps_a_name_in_one_field_and_out_of_formulas() {
    let published = publish();
    let csv = stdout("$SHUNT stats --pid $PID --csv");
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(lines.len(), 3);
    assert!(
        lines[1].contains(r#","'=a,""b\?[2J?",3,0,tcp,[fd00::1]:80,,eth1,true,,,900,"#),
        "{csv}"
    );
    assert_eq!(lines[0].matches(',').count() + 1, lines[1].matches(',').count());
    published.publisher.process().program.set("a;b");
    assert!(stdout("$SHUNT stats --pid $PID --csv").contains(r#","a;b",3,"#));
}

/// `shunt stats --listen` on a free loopback port, reporting on this process.
struct Server {
    child: Child,
    address: String,
}

impl Server {
    const REQUEST: &str = "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n";

    fn start() -> Self {
        let pid = std::process::id().to_string();
        let mut command = Command::new(SHUNT);
        command.args(["stats", "--pid", &pid, "--verbose", "--listen", "0"]).stderr(Stdio::piped());
        let mut server = Self { child: command.spawn().unwrap(), address: String::new() };
        let mut announced = String::new();
        BufReader::new(server.child.stderr.take().unwrap()).read_line(&mut announced).unwrap();
        assert!(announced.contains("http://127.0.0.1:"), "{announced}");
        server.address = announced.split('/').nth(2).unwrap().into();
        server
    }

    fn send(&self, request: &str) -> TcpStream {
        let mut client = TcpStream::connect(&self.address).unwrap();
        client.write_all(request.as_bytes()).unwrap();
        client
    }

    fn ask(&self, request: &str) -> String {
        std::io::read_to_string(self.send(request)).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
fn promtool_accepts_the_export_and_the_server_is_on_loopback() {
    let published = publish();
    stdout("$SHUNT stats --pid $PID --prometheus --verbose | promtool check metrics");

    let server = Server::start();
    let response = server.ask(Server::REQUEST);
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    for expected in [
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n",
        "# TYPE shunt_tx_packets_total counter\n",
        r#"program="=a,\"b\\?[2J?"} 900"#,
        "} 0.000025\n",
    ] {
        assert!(response.contains(expected), "{expected} is not in {response}");
    }
    assert!(!response.contains("# EOF"));
    published.publisher.process().program.set("renamed");
    assert!(server.ask(Server::REQUEST).contains("renamed"), "a later scrape is stale");
    assert!(server.ask("GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(server.ask("nonsense\r\n\r\n").starts_with("HTTP/1.1 400"));
}

#[test]
fn slow_and_silent_clients_are_bounded_and_do_not_delay_a_scrape() {
    const MAX_CLIENTS: usize = 128;
    let _published = publish();
    let server = Server::start();
    let unfinished = ["", "GET /met", "GET /metrics HTTP/1.1\r\n"].into_iter().cycle();
    let clients: Vec<_> = unfinished.take(300).map(|start| server.send(start)).collect();

    assert!(server.ask(Server::REQUEST).starts_with("HTTP/1.1 200"));

    // The oldest have made room. The rest are still connected, so the scrape waited for no timeout.
    let (displaced, kept) = clients.split_at(clients.len() - (MAX_CLIENTS - 1));
    for mut client in displaced {
        let end = client.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
    }
    for mut client in kept {
        client.set_nonblocking(true).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn a_client_that_stops_reading_does_not_delay_a_scrape() {
    let published = publish();
    // The report for this many sockets is larger than the kernel buffers for a connection.
    let _sockets: Vec<_> = (0..1500).map(|_| published.publisher.socket()).collect();
    let server = Server::start();
    let stalled: Vec<_> = (0..5).map(|_| server.send(Server::REQUEST)).collect();

    let response = server.ask(Server::REQUEST);

    assert!(response.starts_with("HTTP/1.1 200") && response.len() > 5 << 20);
    for client in stalled {
        let late = std::io::read_to_string(client).unwrap();
        let (head, body) = late.split_once("\r\n\r\n").unwrap();
        assert!(body.len() > 5 << 20 && head.contains(&format!("Length: {}", body.len())));
    }
}

#[test]
fn top_quits_at_ctrl_c_and_does_not_crash_when_its_terminal_hangs_up() {
    let statuses = stdout(
        r#"python3 - <<'END'
import os, pty
for end in lambda terminal: os.write(terminal, b"\x03"), os.close:
    pid, terminal = pty.fork()
    if pid == 0:
        os.execl(os.environ["SHUNT"], "shunt", "top", "--name", "absent", "--interval", "10ms")
    screen = b""
    while b"absent" not in screen:
        screen += os.read(terminal, 4096)
    end(terminal)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
END"#,
    );
    // A hang-up in the middle of drawing is an error, but never a signal.
    assert!(matches!(&*statuses, "0\n0\n" | "0\n1\n"), "{statuses}");
}

#[test]
fn as_vma_stats_it_takes_that_tool_s_flags() {
    let _published = publish();
    let words = |flags: &str| {
        let text = stdout(&format!("exec -a vma_stats $SHUNT -p $PID {flags}"));
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let basic = words("-c 1 -v 1 -s 1-3,9");
    assert!(
        basic.contains("3 Rx: 0 0 0 0 - 0 0 0 0 Tx: 900 0 5 0 - 0 0 2 0")
            && !basic.contains("4 Rx:"),
        "{basic}"
    );
    assert!(basic.contains("epoll 5 5 4 0 1 1 0 75.0%"), "{basic}");
    assert!(words("-v 4").contains("239.1.1.1:5000 4"));
    assert!(words("-v 5").contains("tcp Yes 0 0 [fd00::1]:80"));
    assert!(words("-S 4").contains("kernel_rx_packets 100"));
    assert!(!words("-z -c 1").contains(" 900 "));
    for (flag, message) in [("-l loud", "details, debug"), ("-D 4", "0..=3"), ("-s 9-3", "rising")]
    {
        let (status, _, stderr) = shell(&format!("exec -a vma_stats $SHUNT -p $PID -c 1 {flag}"));
        assert!(status == 2 && stderr.contains(message), "{stderr}");
    }
}

#[test]
fn a_process_without_counters_is_an_error() {
    let (status, _, stderr) = shell("$SHUNT stats --pid $$; exit $?");
    assert!(status == 1 && stderr.contains("shunt doctor --pid"), "{stderr}");
    assert!(shell("$SHUNT stats --pid 999999999").2.contains("there is no process"));
    assert!(stdout("$SHUNT stats --name absent").starts_with("No process named \"absent\""));
}

#[test]
fn the_doctor_tells_another_release_s_counters_from_none() {
    const VERSION_OFFSET: u64 = 8;
    let published = publish();
    let file =
        std::fs::File::options().write(true).open(published.publisher.path().unwrap()).unwrap();
    file.write_all_at(&[99], VERSION_OFFSET).unwrap();

    let (_, report, _) = shell("$SHUNT doctor --json --pid $PID");
    assert!(report.contains("unreadable_counters") && report.contains("has format 99"), "{report}");
}

#[test]
fn run_passes_on_its_flags_its_preloads_and_its_signal_dispositions() {
    let prefix = scratch("pre fix");
    let script = format!(
        "cd '{}' && mkdir bin lib && cp $SHUNT bin && cc -shared -x c /dev/null -o lib/libshunt.so
        trap '' PIPE
        LD_PRELOAD=libm.so.6 bin/shunt run -i a -i b --device packet -- sh -c \
            'echo $SHUNT_INTERFACES $SHUNT_DEVICE $LD_PRELOAD; grep -c libshunt /proc/$$/maps >&2
             kill -PIPE $$; exit 7'",
        prefix.display()
    );
    let (status, stdout, stderr) = shell(&script);
    assert_eq!((status, &*stdout), (7, "a,b packet libshunt.so:libm.so.6\n"), "{stderr}");
    assert!(stderr.trim().parse::<u32>().unwrap() > 0);
    assert_eq!(shell(&format!("'{}/bin/shunt' run absent", prefix.display())).0, 127);
}

#[test]
fn run_refuses_wrong_settings() {
    for (script, message) in [
        ("$SHUNT run --device mlx4", "--device: \"mlx4\" is not valid; expected auto, mlx5"),
        ("SHUNT_SPINN=0 $SHUNT run", "did you mean SHUNT_SPIN?"),
        ("$SHUNT run --rules /absent", "cannot read the rules file /absent"),
        ("VMA_CONFIG_FILE=Cargo.toml $SHUNT run", "Cargo.toml: line 1, column 1: expected use"),
    ] {
        let (status, stdout, stderr) = shell(&format!("{script} -- echo started"));
        assert!(status == 2 && stdout.is_empty() && stderr.contains(message), "{stderr}");
    }
}

#[test]
fn config_shows_sources_and_checks_both_kinds_of_file() {
    let config: Value = stdout("VMA_SPEC=latency VMA_FORK=1 $SHUNT config --json").parse().unwrap();
    assert_eq!(config["settings"]["SHUNT_SPIN"], json!({ "value": "forever", "from": "VMA_SPEC" }));
    assert_eq!(config["libvma"]["RX_POLL"], json!({ "value": "-1", "from": "VMA_SPEC" }));
    assert!(config["no_effect"]["VMA_FORK"].is_string());
    assert!(stdout("$SHUNT config --check config/shunt.conf").contains("use os tcp_server *:22\n"));
    assert!(stdout("$SHUNT config --check config/shunt.env").contains("eth1"));
    assert!(stdout("$SHUNT config --check /dev/null").contains("no rules"));
    let (status, _, stderr) =
        shell("$SHUNT config --check <(printf 'A=1\\n\\nSHUNT_TSO=2\\nSHUNT_LOG_FILE=x\\t# y')");
    assert!(status == 2 && stderr.contains("line 3: SHUNT_TSO"), "{stderr}");
    assert!(stderr.contains("line 4: a comment needs"), "{stderr}");
}

#[test]
fn check_and_run_say_the_same_of_a_rules_file() {
    let directory = scratch("rules");
    stdout(&format!(
        "cd '{}' && mkdir bin lib && cp $SHUNT bin && cc -shared -x c /dev/null -o lib/libshunt.so",
        directory.display()
    ));
    let in_directory = |script: &str| shell(&format!("cd '{}' && {script}", directory.display()));
    let shadowed = "application-id * *\napplication-id feedd prod\nuse os tcp_server *:*";
    for (name, content, status, message) in [
        ("libvma.conf", "VMA_RX_POLL=-1", 2, "line 1, column 1: this sets a variable"),
        ("mixed", "use os tcp_server *:22\nVMA_RX_POLL=-1", 2, "line 2, column 1: this sets a"),
        ("xlio.json", "{\n  \"core\": {}\n}", 2, "XLIO's JSON configuration, which Shunt does not"),
        ("late.conf", shadowed, 0, "late.conf: line 2: `application-id feedd prod` never applies"),
    ] {
        std::fs::write(directory.join(name), content).unwrap();
        for command in ["config --check $FILE", "run --rules $FILE true"] {
            let (got, _, stderr) = in_directory(&format!("FILE={name}; bin/shunt {command}"));
            assert!(got == status && stderr.contains(message), "{name}, {command}: {stderr}");
        }
    }

    std::fs::copy(directory.join("libvma.conf"), directory.join("tuning")).unwrap();
    assert!(in_directory("$SHUNT config --check tuning").1.contains("not a rules file"));
    assert_eq!(in_directory("VMA_CONFIG_FILE=$PWD/tuning $SHUNT config --check tuning").0, 2);
    let (status, report, _) = in_directory("$SHUNT config --check-variables libvma.conf");
    assert!(status == 0 && report.contains("RX_POLL=-1"), "{report}");
}

#[test]
fn asking_for_xlio_s_json_configuration_gets_a_warning() {
    let (status, report, stderr) = shell("XLIO_USE_NEW_CONFIG=1 $SHUNT config --json");
    let warning = report.parse::<Value>().unwrap()["warnings"][0].as_str().unwrap().to_owned();
    assert!(warning.starts_with("XLIO_USE_NEW_CONFIG: Shunt does not read XLIO's JSON"));
    assert_eq!((status, stderr), (0, format!("shunt: warning: {warning}\n")));
    assert_eq!(shell("XLIO_USE_NEW_CONFIG=0 $SHUNT config").2, "");
}

#[test]
fn the_manual_of_settings_is_current() {
    let current = stdout("$SHUNT config --markdown") == include_str!("../../../docs/settings.md");
    assert!(current, "run `shunt config --markdown > docs/settings.md`");
}

#[test]
fn the_manual_names_every_reason_and_counter() {
    fn names<R: Record>() -> Vec<&'static str> {
        R::FIELDS.iter().map(|field| field.name).collect()
    }
    let manual = concat!(
        include_str!("../../../docs/compatibility.md"),
        include_str!("../../../docs/monitoring.md")
    );
    let reasons = Reason::ALL.iter().map(|reason| reason.name()).collect();
    let all =
        [reasons, names::<Process>(), names::<Socket>(), names::<Ring>(), names::<Multiplexer>()];
    for name in all.concat() {
        assert!(manual.contains(&format!("`{name}`")), "docs/ does not explain {name}");
    }
}
