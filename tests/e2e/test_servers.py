"""Real servers give the right answers, with at least 95% of their steady traffic bypassed."""

import signal
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from testbed.clients import echo, fetch, number_after, receive_exactly, start_wrk
from testbed.lab import PORT, PROGRAMS, Host, Lab, Meter, Process, wait_until
from testbed.servers import LARGE_PAGE, SMALL_PAGE, start_nginx

SHARE = 0.95
# Rounds of requests: enough for Shunt to adopt a connection, and then those that are measured.
WARM_UP, STEADY = 200, 500
MEMCACHED = ("memcached", "-u", "nobody", "-t", 4, "-p", PORT, "-U", PORT)


def assert_steady_traffic_bypassed(lab: Lab, load: Callable[[int], int]) -> None:
    """`load` runs a number of rounds, and returns how many messages that made."""
    lab.near.warm_up(lambda: load(WARM_UP))
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(load(STEADY), SHARE)


def connect(lab: Lab, count: int) -> list[socket.socket]:
    return [lab.far.connect(lab.near) for _ in range(count)]


@pytest.mark.parametrize(
    "server",
    [
        ("socat", f"TCP-LISTEN:{PORT},fork", "EXEC:cat"),
        (sys.executable, PROGRAMS / "asyncio_echo.py", PORT),
        (sys.executable, PROGRAMS / "asyncio_echo.py", PORT, "uvloop"),
        ("java", PROGRAMS / "NioEcho.java", PORT),
    ],
    ids=["socat_with_fork", "python_asyncio", "uvloop", "java_nio"],
)
def test_echo_server(lab: Lab, server: tuple[object, ...]) -> None:
    lab.near.serve(*server, shunt=True)
    connections = connect(lab, 3)

    assert_steady_traffic_bypassed(lab, lambda rounds: echo(connections, rounds))

    for connection in connections:
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""


def test_node_http(lab: Lab) -> None:
    page = lab.write("small", SMALL_PAGE)
    lab.near.serve("node", PROGRAMS / "http_server.js", PORT, page, shunt=True)
    connections = connect(lab, 3)

    assert_steady_traffic_bypassed(lab, lambda rounds: fetch(connections, "/", SMALL_PAGE, rounds))


def test_redis_with_a_replica_and_a_background_save(lab: Lab) -> None:
    requests = 30_000

    def start_redis(host: Host, *options: object) -> None:
        files = ("--unixsocket", f"{host.address}.sock", "--dbfilename", f"{host.address}.rdb")
        server = ("redis-server", "--port", PORT, "--protected-mode", "no", *files, *options)
        host.serve(*server, shunt=host is lab.near)
        wait_until("Redis is ready", (lab.folder / f"{host.address}.sock").exists)

    def ask(host: Host, *command: str) -> str:
        return host.start("redis-cli", "-s", f"{host.address}.sock", *command).finish()

    def count(host: Host) -> int:
        return int(ask(host, "get", "counter:__rand_int__").strip() or 0)

    def is_not_saving() -> bool:
        return "rdb_bgsave_in_progress:0" in ask(lab.near, "info")

    start_redis(lab.near, "--repl-diskless-sync-delay", 0)
    start_redis(lab.far, "--replicaof", lab.near.address, PORT)
    wait_until("the replica has synced", lambda: "link_status:up" in ask(lab.far, "info"))
    wait_until("the replica's own save is over", is_not_saving)
    pinger = lab.far.connect(lab.near)

    def ping() -> int:
        for _ in range(WARM_UP):
            pinger.sendall(b"PING\r\n")
            assert receive_exactly(pinger, 7) == b"+PONG\r\n"
        return 2 * WARM_UP

    lab.near.warm_up(ping)
    meter = Meter(lab.near)

    load = ("-h", lab.near.address, "-p", PORT, "-c", 4, "-n", requests, "-t", "incr", "-q")
    benchmark = lab.far.start("redis-benchmark", *load)
    wait_until("the load has begun", lambda: count(lab.near) > 1000)
    assert "started" in ask(lab.near, "bgsave")
    benchmark.finish()

    meter.assert_packets_bypassed(2 * requests, SHARE)
    assert count(lab.near) == requests
    wait_until("the replica has caught up", lambda: count(lab.far) == requests)
    wait_until("the save is over", is_not_saving)
    lab.near.start("redis-check-rdb", f"{lab.near.address}.rdb").finish()
    assert number_after("sync_full:", ask(lab.near, "info")) == 1


def store_and_get(connections: list[socket.socket], rounds: int) -> int:
    for turn in range(rounds):
        for key, connection in enumerate(connections):
            connection.sendall(b"set k%d 0 0 8\r\n%08d\r\nget k%d\r\n" % (key, turn, key))
        for key, connection in enumerate(connections):
            reply = b"STORED\r\nVALUE k%d 0 8\r\n%08d\r\nEND\r\n" % (key, turn)
            assert receive_exactly(connection, len(reply)) == reply
    return 2 * rounds * len(connections)


def test_memcached_over_tcp_and_udp(lab: Lab) -> None:
    lab.near.serve(*MEMCACHED, shunt=True, keep_capabilities="1")
    connections = connect(lab, 8)
    datagrams = lab.far.connect(lab.near, socket.SOCK_DGRAM)

    def get_over_udp(rounds: int) -> int:
        for request in range(rounds):
            header = struct.pack("!4H", request, 0, 1, 0)
            datagrams.send(header + b"get k0\r\n")
            assert datagrams.recv(2000) == header + b"VALUE k0 0 8\r\n%08d\r\nEND\r\n" % (
                STEADY - 1
            )
        return 2 * rounds

    assert_steady_traffic_bypassed(lab, lambda rounds: store_and_get(connections, rounds))
    assert_steady_traffic_bypassed(lab, get_over_udp)


@pytest.mark.needs_shunt
def test_a_server_that_gives_up_root_stays_on_the_kernel_by_default(lab: Lab) -> None:
    server = lab.near.serve(*MEMCACHED, shunt=True)
    meter = Meter(lab.near)

    messages = store_and_get(connect(lab, 1), WARM_UP)

    assert meter.packets() >= messages
    assert "dropped_privileges" in {socket["reason"] for socket in server.sockets()}


@pytest.mark.parametrize("role", ["files", "proxy"])
def test_nginx(lab: Lab, role: str) -> None:
    start_nginx(lab.far)
    upstream = lab.far if role == "proxy" else None
    start_nginx(lab.near, upstream=upstream, shunt=True, keep_capabilities="1")

    assert_pages_bypassed(lab)


def test_haproxy(lab: Lab) -> None:
    start_nginx(lab.far)
    configuration = f"""
        listen proxy
            mode http
            bind :{PORT}
            timeout connect 60s
            timeout client 60s
            timeout server 60s
            server origin {lab.far.address}:{PORT}\n"""
    lab.near.serve("haproxy", "-f", lab.write("haproxy.cfg", configuration), shunt=True)

    assert_pages_bypassed(lab)


def assert_pages_bypassed(lab: Lab) -> None:
    connections = connect(lab, 4)
    assert_steady_traffic_bypassed(
        lab, lambda rounds: fetch(connections, "/small", SMALL_PAGE, rounds)
    )
    meter = Meter(lab.near)
    pages = fetch(connections, "/large", LARGE_PAGE, 25) // 2
    meter.assert_bytes_bypassed(pages * len(LARGE_PAGE), SHARE)


def workers(nginx: Process) -> set[str]:
    pid = nginx.popen.pid
    return set(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_nginx_reloads_under_wrk(lab: Lab, connection: str) -> None:
    clients = 8
    nginx = start_nginx(lab.near, shunt=True, keep_capabilities="1", adopt="always")
    load = start_wrk(lab.far, lab.near, "/small", "-c", clients, "-H", f"Connection: {connection}")

    def let_the_load_run() -> None:
        meter = Meter(lab.far)
        wait_until("wrk has made requests", lambda: meter.packets() > 4000)

    let_the_load_run()
    old = workers(nginx)
    nginx.popen.send_signal(signal.SIGHUP)
    wait_until("the old workers have gone", lambda: not old & workers(nginx))
    let_the_load_run()
    load.popen.send_signal(signal.SIGINT)
    report = load.finish()

    assert "Non-2xx" not in report and nginx.stderr == ""
    if "Socket errors" in report:
        # On any stack, a retiring worker closes idle connections, and wrk counts each as an error.
        errors = [number_after(f"{kind} ", report) for kind in ("connect", "read", "write")]
        assert connection == "keep-alive" and errors[0] == 0 and sum(errors) <= clients, report
    assert_pages_bypassed(lab)
