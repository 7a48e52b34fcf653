"""Counters, `shunt top` and captures show the traffic that a test sent."""

import json
import signal
import socket
import subprocess
import sys
from typing import Any

import pytest

from testbed.clients import receive_exactly
from testbed.lab import PORT, PROGRAMS, SHUNT, Lab, Process, wait_until

pytestmark = pytest.mark.needs_shunt

MESSAGE = bytes(range(100))
transports = pytest.mark.parametrize("transport", ["tcp", "udp"])


def serve(lab: Lab, transport: str, **settings: str) -> tuple[Process, socket.socket]:
    """A server that echoes in one process, and its client."""
    programs = {
        "tcp": ("socat", f"tcp-listen:{PORT}", "pipe"),
        "udp": (sys.executable, PROGRAMS / "udp_echo.py", PORT),
    }
    server = lab.near.serve(*programs[transport], shunt=True, **settings)
    kind = socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM
    return server, lab.far.connect(lab.near, kind)


def exchange(client: socket.socket, rounds: int) -> None:
    for _ in range(rounds):
        client.sendall(MESSAGE)
        assert receive_exactly(client, len(MESSAGE)) == MESSAGE


def accelerate(server: Process, client: socket.socket) -> int:
    """Exchanges messages until Shunt carries them, and returns how many were sent."""
    rounds = 0

    def is_accelerated() -> bool:
        nonlocal rounds
        exchange(client, 50)
        rounds += 50
        return any(each["accelerated"] for each in server.sockets())

    wait_until("the socket is accelerated", is_accelerated)
    exchange(client, 500)
    return rounds + 500


def stats(server: Process, *flags: str) -> str:
    return subprocess.check_output(
        [SHUNT, "stats", "--pid", str(server.popen.pid), *flags], text=True
    )


def process_report(server: Process) -> Any:
    return json.loads(stats(server, "--json"))["processes"][0]


@transports
def test_counters_equal_the_traffic_on_both_paths_together(lab: Lab, transport: str) -> None:
    server, client = serve(lab, transport)

    rounds = accelerate(server, client)

    def both_paths(name: str) -> int:
        totals = process_report(server)["totals"]
        return int(totals[name] + totals[f"kernel_{name}"])

    # A reply can arrive before its sender has counted it.
    wait_until("the last reply is counted", lambda: both_paths("tx_bytes") >= rounds * len(MESSAGE))
    assert both_paths("tx_bytes") == both_paths("rx_bytes") == rounds * len(MESSAGE)
    assert both_paths("tx_packets") == both_paths("rx_packets") == rounds
    totals = process_report(server)["totals"]
    assert totals["tx_packets"] > 0 and totals["rx_packets"] > 0 and totals["adoptions"] >= 1
    wait_until(
        "the ring has counted them too",
        lambda: process_report(server)["rings"][0]["tx_packets"] >= totals["tx_packets"],
    )
    (ring,) = process_report(server)["rings"]
    assert (ring["interface"], ring["device"]) == ("wire0", lab.device)
    export = stats(server, "--prometheus", "--verbose")
    subprocess.run(["promtool", "check", "metrics"], input=export, text=True, check=True)


@transports
@pytest.mark.parametrize("adopt", ["never", "auto"])
def test_a_peek_is_not_counted(lab: Lab, transport: str, adopt: str) -> None:
    program = (sys.executable, PROGRAMS / "peeking_echo.py", transport, PORT)
    server = lab.near.serve(*program, shunt=True, adopt=adopt)
    kind = socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM
    client = lab.far.connect(lab.near, kind)

    rounds = 100
    exchange(client, rounds)
    if adopt == "auto":
        rounds += accelerate(server, client)

    totals = process_report(server)["totals"]
    assert totals["rx_packets"] + totals["kernel_rx_packets"] == rounds
    assert totals["rx_bytes"] + totals["kernel_rx_bytes"] == rounds * len(MESSAGE)


@pytest.mark.parametrize(("spin", "counter"), [("forever", "poll_hits"), ("0", "poll_misses")])
def test_a_blocked_receive_is_a_poll_hit_or_a_miss(lab: Lab, spin: str, counter: str) -> None:
    server, client = serve(lab, "udp", spin=spin, adopt="always")

    def is_woken(report: Any) -> bool:
        (ring,) = report["rings"]
        return bool(
            report["waits"]["interrupts"] and ring["interrupts"] and ring["interrupt_requests"]
        )

    def is_counted() -> bool:
        exchange(client, 5)
        report = process_report(server)
        return bool(report["totals"][counter] and (spin != "0" or is_woken(report)))

    wait_until("the waits are counted", is_counted)
    totals = process_report(server)["totals"]
    assert totals["poll_misses" if counter == "poll_hits" else "poll_hits"] == 0


@pytest.mark.parametrize("device", ["packet"])
def test_an_adoption_counts_as_a_pause(lab: Lab) -> None:
    server, client = serve(lab, "tcp")
    accelerate(server, client)

    assert process_report(server)["longest_pause_us"] > 0
    assert "longest pause: " in stats(server)
    assert "# TYPE shunt_longest_pause_seconds gauge" in stats(server, "--prometheus")


def test_unread_datagrams_show_as_the_queue_s_depth(lab: Lab) -> None:
    program = (sys.executable, PROGRAMS / "peeking_echo.py", "udp", PORT)
    server = lab.near.serve(*program, shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_DGRAM)
    accelerate(server, client)

    def depths() -> list[tuple[int, int]]:
        return [(it["rx_queue_packets"], it["rx_queue_max_packets"]) for it in server.sockets()]

    for message in b"pause", *[MESSAGE] * 7:
        client.send(message)
        wait_until("the server pauses", lambda: "paused" in server.stdout)
    wait_until("they are queued", lambda: depths() == [(7, 7)])
    assert server.sockets()[0]["rx_queue_limit_bytes"] > 0
    assert server.report()["rings"][0]["drained_max_packets"] > 0
    server.close_input()
    wait_until("they are read", lambda: depths() == [(0, 7)])


@pytest.mark.parametrize("device", ["packet"])
def test_vma_stats_changes_the_log_level(lab: Lab) -> None:
    server, client = serve(lab, "udp")
    accelerate(server, client)
    vma_stats = lab.folder / "vma_stats"
    vma_stats.symlink_to(SHUNT)
    assert server.stderr == ""

    lab.near.start(vma_stats, "-p", server.popen.pid, "-l", "details", "-D1", "-c1").finish()

    wait_until("it logs more", lambda: "the log level is now info" in server.stderr)
    assert server.stderr.startswith("shunt[tid=")


@transports
def test_tshark_finds_a_capture_sound(lab: Lab, transport: str) -> None:
    server, client = serve(lab, transport, adopt="always")
    accelerate(server, client)

    def mark() -> None:
        # A reply can arrive before its sender has captured it, but not the one after it.
        client.sendall(b".")
        receive_exactly(client, 1)

    mark()
    capture = lab.folder / "capture.pcapng"
    dump = lab.far.start(SHUNT, "dump", "--pid", server.popen.pid, "-w", capture)
    wait_until("the capture has begun", lambda: "capturing" in dump.stderr)

    exchange(client, 200)
    mark()
    dump.popen.send_signal(signal.SIGINT)
    dump.finish()

    checks = [f"-o{layer}.check_checksum:TRUE" for layer in ("ip", transport)]
    names = ["ip.checksum.status", f"{transport}.checksum.status", "frame.interface_name"]
    names += ["tcp.analysis.lost_segment", "frame.packet_flags_direction", f"{transport}.payload"]
    fields = [word for name in names for word in ("-e", name)]
    listing = subprocess.check_output(["tshark", "-nr", capture, *checks, "-Tfields", *fields])
    rows = [line.split("\t") for line in listing.decode().splitlines()]
    good = "1"
    assert {tuple(row[:4]) for row in rows} == {(good, good, "wire0", "")}
    for direction in 1, 2:
        messages = [row for row in rows if int(row[4], 0) == direction and row[5] == MESSAGE.hex()]
        # A busy machine can cause a retransmission, which the capture rightly shows.
        assert len(messages) >= 200 if transport == "tcp" else len(messages) == 200


@pytest.mark.parametrize("device", ["packet"])
def test_top_shows_the_socket_in_80_columns_and_quits(lab: Lab) -> None:
    server, client = serve(lab, "tcp", adopt="always")
    accelerate(server, client)
    tmux = f"tmux -u -f /dev/null -S {lab.folder}/tmux"
    top = f"{SHUNT} top --pid {server.popen.pid} --interval 100ms; echo status $?; cat"
    lab.far.sh(f"{tmux} new-session -d -x 80 -y 24 '{top}'")

    def shows(*texts: str) -> bool:
        exchange(client, 10)
        screen = lab.far.sh(f"{tmux} capture-pane -p")
        return all(text in screen for text in texts)

    wait_until("top draws", lambda: shows("socat", "shunt: wire0", "█", "SPIN-HITS", "q quits"))
    lab.far.sh(f"{tmux} send-keys q")
    wait_until("top quits", lambda: shows("status 0"))


@pytest.mark.parametrize("device", ["packet"])
def test_a_closed_socket_is_logged_and_the_counters_go_with_the_process(lab: Lab) -> None:
    log = lab.folder / "closed.%d"
    server = lab.near.serve(
        "redis-server", "--port", PORT, "--protected-mode", "no", shunt=True, stats_file=str(log)
    )
    with lab.far.connect(lab.near) as client:
        client.sendall(b"PING\r\n")
        assert receive_exactly(client, 7) == b"+PONG\r\n"

    written = log.with_suffix(f".{server.popen.pid}")
    wait_until("the socket is logged", lambda: "kernel_tx_bytes=7 " in written.read_text())
    assert len(list(lab.stats_folder.iterdir())) == 1
    server.popen.terminate()
    server.finish()
    assert not list(lab.stats_folder.iterdir())


MANY_SOCKETS = """import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (10_100, 10_100))
sockets = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(10_000)]
for number, each in enumerate(sockets):
    each.sendto(bytes(number % 100), ("127.0.0.1", 9))
    try:
        each.recv(1, socket.MSG_DONTWAIT)
    except BlockingIOError:
        pass
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("device", ["packet"])
def test_ten_thousand_sockets_are_counted_and_swept_away_after_a_kill(lab: Lab) -> None:
    program = lab.near.start(sys.executable, "-c", MANY_SOCKETS, shunt=True)
    wait_until("they have sent", lambda: program.stdout or program.popen.poll())

    counted = [(it["kernel_tx_bytes"], it["kernel_rx_eagains"]) for it in program.sockets()]
    assert sorted(counted) == sorted((number % 100, 1) for number in range(10_000))

    program.popen.kill()
    program.popen.wait()
    assert list(lab.stats_folder.iterdir())
    lab.far.start(SHUNT, "stats").finish()
    assert not list(lab.stats_folder.iterdir())
