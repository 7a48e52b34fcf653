"""TCP between two programs on one host goes through shared memory, with no privileges."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from testbed.lab import PATIENCE, PORT, PROGRAMS, SHUNT, Lab, Meter, Process, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", SHUNT, "run", "--")
# `scripts/test conformance-more` multiplies the switches and the kills by this.
SCALE = int(os.environ.get("LOCAL_SCALE", "1"))
USUAL_FIREWALL = """table inet usual {
chain input { type filter hook input priority 0; policy drop; ct state established accept
    ct state new limit rate 100/second accept; }
}"""
NGINX_PROXY = """daemon off; worker_processes 2; pid nginx.pid; error_log stderr; events {}
http { access_log off; keepalive_requests 100000000; root .;
upstream origin { server 127.0.0.1:%d; keepalive 8; keepalive_requests 100000000; }
server { listen %d; }
server { listen %d; location / {
    proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection ""; } } }"""
Options = tuple[object, ...]


class Server(End):
    wrapper: tuple[object, ...] = UNPRIVILEGED


class Client(Server):
    def listens(self, address: str) -> bool:
        return False


class PrivilegedClient(Client):
    wrapper = (SHUNT, "run", "--")


def pair(
    lab: Lab, tools: Tools, server: Options, client: Options, version: int = 4, **settings: str
) -> tuple[End, End]:
    host, address = lab.near, lab.near.addresses[version]
    return (
        Server(tools, host, address, *server, shunt=False, **settings),
        Client(tools, host, address, *client, shunt=False, **settings),
    )


def connection_of(process: Process) -> dict[str, object]:
    return next((each for each in process.sockets() if each["remote"]), {})


def await_ring(*ends: End) -> None:
    def is_carried(end: End) -> bool:
        maps = f"/proc/{end.process.popen.pid}/maps"
        with open(maps) as lines:
            return "shunt-local" in lines.read() and bool(connection_of(end.process)["adoptions"])

    try:
        wait_until("both ends are adopted", lambda: all(map(is_carried, ends)))
    except AssertionError:
        print(*(connection_of(end.process) for end in ends), ends[0].host.sh("ss -tinx"), sep="\n")
        raise


@pytest.mark.parametrize("version", [4, 6])
def test_a_stream_bypasses_the_kernel_and_says_so(lab: Lab, tools: Tools, version: int) -> None:
    server, client = pair(lab, tools, ("--echo",), ("--bursts", 60_000), version)
    client.assert_settles_on_the_fast_path()

    assert [connection_of(end.process)["interface"] for end in (server, client)] == ["local"] * 2
    finish(client, server)
    assert server.process.stderr + client.process.stderr == ""


@pytest.mark.parametrize("server", ["redis", "nginx_proxy"])
def test_a_server_carries_its_steady_bytes_this_way(lab: Lab, server: str) -> None:
    load: Options
    if server == "redis":
        lab.near.serve(*UNPRIVILEGED, "redis-server", "--port", PORT, "--save", "")
        load, hops = ("redis-benchmark", "-p", PORT, "-c", 4, "-n", 10**8, "-q", "-t", "get"), 1
    else:
        # Its workers give up root.
        lab.write("page", bytes(5000))
        configuration = lab.write("nginx.conf", NGINX_PROXY % (PORT + 1, PORT + 1, PORT))
        lab.near.serve(SHUNT, "run", "--", "nginx", "-p", lab.folder, "-c", configuration)
        load, hops = ("wrk", "-t1", "-c4", "-d3600", f"http://127.0.0.1:{PORT}/page"), 2
    client = lab.near.start(*UNPRIVILEGED, *load)
    wait_until("the client has connected", lambda: lab.near.sh("ss -Htn state established"))

    def total() -> int:
        names = "rx_bytes", "tx_bytes", "kernel_rx_bytes", "kernel_tx_bytes"
        return sum(each[name] for each in client.sockets() for name in names)

    def is_bypassed() -> bool:
        meter, before = Meter(lab.near), total()
        wait_until("it moves on", lambda: total() > before + MEGABYTE / 4)
        carried = hops * (total() - before)
        # Loopback counts each byte as it leaves and as it arrives, and with its headers.
        return meter.octets() / 2 < 0.05 * carried

    wait_until("the kernel carries under 5%", is_bypassed)


@pytest.mark.parametrize(("setting", "reason"), [("1", "no_peer"), ("0", "loopback")])
def test_why_it_stays_on_the_kernel(lab: Lab, setting: str, reason: str) -> None:
    holder = (sys.executable, PROGRAMS / "holder.py", PORT)
    server = lab.near.serve(*UNPRIVILEGED, *holder, local=setting)
    client = lab.near.open_socket()
    client.connect(("127.0.0.1", PORT))

    def says_why() -> bool:
        for _ in range(200):
            client.sendall(b"?")
            assert client.recv(9) == b"?"
        return connection_of(server)["reason"] == reason

    wait_until("it says why", says_why)


def firewall(rule: str) -> str:
    chain = f"chain i {{ type filter hook input priority 0; {rule}; }}"
    return f"echo 'table inet limits {{\n{chain}\n}}' | nft -f -"


@pytest.mark.parametrize(
    ("command", "is_privileged", "rule"),
    [
        ("tc qdisc add dev lo root tbf rate 10gbit burst 1m limit 10m", False, "tc qdisc tbf"),
        (
            "tc qdisc add dev lo clsact; tc filter add dev lo ingress u32 match u8 0 0",
            False,
            "tc filter u32",
        ),
        (
            firewall(f"tcp sport {PORT} limit rate over 9000000/second drop"),
            True,
            "nft inet limits",
        ),
        (firewall("meta l4proto tcp limit rate over 20/second drop"), False, "a rule that drops"),
    ],
    ids=["qdisc", "tc_filter", "readable_limit", "unreadable_limit"],
)
def test_a_limit_on_loopback_keeps_it_on_the_kernel(
    lab: Lab, tools: Tools, command: str, is_privileged: bool, rule: str
) -> None:
    # The usual rules of a host are no obstacle.
    lab.near.nft(USUAL_FIREWALL)
    address, role = lab.near.address, PrivilegedClient if is_privileged else Client
    server = Server(tools, lab.near, address, "--echo")
    client = role(tools, lab.near, address, "--bursts", 60_000)
    client.assert_settles_on_the_fast_path()

    lab.near.sh(command)

    def is_explained(end: End) -> bool:
        shown = connection_of(end.process)
        return shown["last_hand_back"] == "host_policy" and rule in str(shown)

    wait_until("it says why", lambda: any(map(is_explained, (server, client))))
    if "drops" not in rule:
        meter = Meter(lab.near)
        carried = client.carry(4 * MEGABYTE)
        assert meter.octets() > carried / 2
        finish(client, server)


def test_a_dump_shows_its_bytes(lab: Lab, tools: Tools) -> None:
    server, client = pair(lab, tools, ("--echo",), ("--bursts", 100))
    await_ring(server, client)
    dump = [str(SHUNT), "dump", "--pid", str(server.process.popen.pid), "--port", str(PORT)]

    capture = subprocess.check_output([*dump, "--count", "20", "-w", "-"], timeout=PATIENCE)

    pattern = tools.pattern.read_bytes()
    assert b"local" in capture
    assert any(capture[at : at + 12] in pattern for at in range(len(capture) - 12))
    finish(client, server)


def test_switching_at_random_moments_under_load_both_ways(lab: Lab, tools: Tools) -> None:
    options = ("--switch", 20)
    server, client = pair(
        lab,
        tools,
        ("--echo", *options),
        ("--bursts", 30_000, *options),
        readopt_delay="0",
        adopt_after="0",
    )
    await_ring(server, client)
    for done in range(50, 50 * SCALE + 1, 50):
        wait_until(
            "both ends have been handed back often",
            lambda goal=done: all(  # type: ignore[misc]
                int(str(connection_of(end.process)["hand_backs"])) >= goal
                for end in (server, client)
            ),
        )

    finish(client, server)


@pytest.mark.parametrize("with_watcher", [False, True])
def test_a_killed_sender_loses_nothing(lab: Lab, tools: Tools, with_watcher: bool) -> None:
    for _ in range(SCALE):
        receiver, sender = pair(lab, tools, ("--quiet",), (), adopt_after="0")
        await_ring(receiver, sender)
        time.sleep(random.uniform(0, 0.01))
        # A stopped reader leaves bytes in the ring, and the sender in the middle of anything.
        receiver.process.popen.send_signal(signal.SIGSTOP)
        if with_watcher:
            programs = {receiver.process.popen.pid, sender.process.popen.pid}
            sender.process.popen.send_signal(signal.SIGSTOP)
            for pid in set(lab.near.namespace.pids()) - programs:
                os.kill(pid, signal.SIGKILL)
        sender.process.popen.kill()
        sender.process.popen.wait()
        receiver.process.popen.send_signal(signal.SIGCONT)

        receiver.process.finish()
        # The kill may have come after a send, and before the sender had counted that.
        assert 0 <= receiver.counts()[1] - sender.counts()[0] <= 128 * 1024
        wait_until("the watchers have ended", lambda: not lab.near.namespace.pids())


def test_a_reader_that_is_killed_with_bytes_unread_resets(lab: Lab, tools: Tools) -> None:
    for _ in range(SCALE):
        receiver, sender = pair(lab, tools, ("--quiet",), (), adopt_after="0")
        await_ring(receiver, sender)
        receiver.process.popen.send_signal(signal.SIGSTOP)
        sender.wait_for_total(receiver.counts()[1] + MEGABYTE)

        receiver.process.popen.kill()

        assert sender.process.popen.wait(PATIENCE) == 1
        assert "Connection reset by peer" in sender.process.stderr


def test_killing_both_ends_leaves_nothing_behind(lab: Lab, tools: Tools) -> None:
    for _ in range(SCALE):
        ends = pair(lab, tools, ("--echo",), ("--bursts", 60_000), adopt_after="0")
        await_ring(*ends)
        time.sleep(random.uniform(0, 0.01))

        for end in random.sample(ends, 2):
            end.process.popen.kill()

        wait_until("the watchers have ended", lambda: not lab.near.namespace.pids())
        assert not any("wrong bytes" in end.process.stderr for end in ends)
        assert not lab.near.sh("ss -Htn state established")


def test_a_ban_stops_it_within_a_second_and_loses_nothing(lab: Lab, tools: Tools) -> None:
    server, client = pair(lab, tools, ("--echo",), ("--bursts", 60_000))
    client.assert_settles_on_the_fast_path()
    lab.near.sh(firewall("meta l4proto tcp counter drop"))
    meter = Meter(lab.near)
    wait_until("the kernel has had to send again", lambda: meter.read()["TcpRetransSegs"])
    counts = client.counts()
    time.sleep(0.1)
    assert client.counts() == counts

    lab.near.nft("delete table inet limits")

    client.assert_settles_on_the_fast_path()
    finish(client, server)
