"""Programs as they are deployed: confined, launched, real-time, or given their connections."""

import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from testbed.clients import echo, fetch, receive_exactly
from testbed.lab import PORT, PROGRAMS, SHUNT, Lab, Meter, Process
from testbed.servers import SMALL_PAGE

pytestmark = pytest.mark.parametrize("device", ["packet"])

KEEP: dict[str, Any] = {"keep_capabilities": "1"}
# NET_BIND_SERVICE, NET_ADMIN, NET_RAW, IPC_LOCK and BPF.
NEEDED = sum(1 << bit for bit in (10, 12, 13, 14, 39))
LAUNCHERS = {
    "runuser": ("runuser", "-u", "nobody", "--"),
    "setpriv": ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
}


def assert_bypassed(lab: Lab, load: Callable[[int], int]) -> None:
    lab.near.warm_up(lambda: load(50))
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(load(100), 0.95)


def capabilities(status: str) -> dict[str, int]:
    return {name: int(bits, 16) for name, bits in re.findall(r"Cap(Prm|Eff|Amb):\s(\w+)", status)}


def start_haproxy(
    lab: Lab, confinement: str, *launcher: str, threads: int, settings: dict[str, str]
) -> tuple[Process, Callable[[int], int]]:
    """Returns it, and a load on one connection."""
    (lab.folder / "jail").mkdir()
    lines = {"user": "user nobody", "chroot": f"chroot {lab.folder}/jail"}
    configuration = f"""
        global
            nbthread {threads}
            {chr(10).join(lines[word] for word in confinement.split())}
        frontend front
            mode http
            bind :{PORT}
            timeout client 60s
            http-request return content-type text/plain string served\n"""
    command = (*launcher, "haproxy", "-f", lab.write("haproxy.cfg", configuration))
    server = lab.near.serve(*command, shunt=True, **settings)
    connection = lab.far.connect(lab.near)
    return server, lambda rounds: fetch([connection], "/", b"served", rounds)


@pytest.mark.needs_shunt
def test_haproxy_in_a_chroot_finds_a_card_unasked(lab: Lab) -> None:
    lab.device = "mlx5"
    unasked = "env", "-u", "SHUNT_INTERFACES", "-u", "SHUNT_DEVICE"
    _, load = start_haproxy(lab, "chroot", *unasked, threads=2, settings={})

    assert_bypassed(lab, load)


@pytest.mark.parametrize(
    ("confinement", "settings"), [("user", KEEP), ("chroot", {}), ("chroot user", KEEP)]
)
def test_confined_haproxy(lab: Lab, confinement: str, settings: dict[str, str]) -> None:
    server, load = start_haproxy(lab, confinement, threads=2, settings=settings)

    assert_bypassed(lab, load)

    process = Path(f"/proc/{server.popen.pid}")
    assert ((process / "root").readlink() == lab.folder / "jail") == ("chroot" in confinement)
    assert "Landlock" not in server.stderr
    assert Path("/") not in [it.readlink() for it in (process / "fd").iterdir()]
    if "user" in confinement and lab.has_shunt:
        for thread in (process / "task").iterdir():
            assert capabilities((thread / "status").read_text())["Prm"] & ~NEEDED == 0
            # Entering Landlock is what sets this flag, and the only sign of it in /proc.
            is_locked_in = "NoNewPrivs:\t1" in (thread / "status").read_text()
            assert is_locked_in or (thread / "root").readlink() == (process / "root").readlink()


@pytest.mark.needs_shunt
@pytest.mark.parametrize(
    ("launcher", "settings", "reason", "advice"),
    [
        ((), {}, "dropped_privileges", "SHUNT_KEEP_CAPABILITIES"),
        (("prlimit", "--nproc=0"), KEEP, "no_resources", "RLIMIT_NPROC"),
    ],
)
def test_haproxy_says_why_it_gets_no_ring(
    lab: Lab, launcher: tuple[str, ...], settings: dict[str, str], reason: str, advice: str
) -> None:
    server, load = start_haproxy(lab, "chroot user", *launcher, threads=1, settings=settings)

    load(300)

    assert reason in {it["reason"] for it in server.sockets()}
    assert advice in server.report()["status"]


def launch(lab: Lab, launcher: str) -> tuple[object, ...]:
    """Starts what follows as nobody, with a copy of the library that nobody can reach."""
    library = shutil.copy(SHUNT.with_name("libshunt.so"), lab.folder)
    return ("env", f"LD_PRELOAD={library}", *LAUNCHERS[launcher])


@pytest.mark.needs_shunt
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_forking_server_behind_a_launcher_and_a_shell(lab: Lab, launcher: str) -> None:
    server = f"socat TCP-LISTEN:{PORT},fork PIPE; true"
    lab.near.serve(*launch(lab, launcher), "sh", "-c", server, shunt=True, **KEEP)
    connection = lab.far.connect(lab.near)

    assert_bypassed(lab, lambda rounds: echo([connection], rounds))


@pytest.mark.needs_shunt
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_only_a_program_with_shunt_and_the_setting_gets_capabilities(
    lab: Lab, launcher: str
) -> None:
    start = launch(lab, launcher)

    def held(*environment: str, **settings: str) -> dict[str, int]:
        command = (*start, "env", *environment, "cat", "/proc/self/status")
        return capabilities(lab.near.start(*command, shunt=True, **settings).finish())

    available = capabilities(Path("/proc/self/status").read_text())["Prm"]
    nothing = {"Prm": 0, "Eff": 0, "Amb": 0}
    assert held(**KEEP) == nothing | {"Prm": NEEDED & available}
    assert held("-u", "LD_PRELOAD", **KEEP) == nothing
    assert held("SHUNT_KEEP_CAPABILITIES=0", **KEEP) == nothing
    assert held() == nothing
    # A server's commands get nothing, although they load Shunt and have the setting.
    assert held("bash", "-c", ': 3<>/dev/udp/127.0.0.1/9; "$@"; :', "server", **KEEP) == nothing


@pytest.fixture(scope="module")
def waiter(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("deployments") / "raw_waiter"
    subprocess.run(["cc", "-O1", "-o", path, PROGRAMS / "raw_waiter.c"], check=True)
    return path


def test_a_pinned_real_time_thread_that_spins(lab: Lab, waiter: Path) -> None:
    pinned = ("taskset", "-c", max(os.sched_getaffinity(0)), "chrt", "--fifo", 1)
    server = lab.near.serve(*pinned, waiter, "tcp", PORT, "busy", shunt=True)

    with lab.far.connect(lab.near) as connection:
        assert_bypassed(lab, lambda rounds: echo([connection], rounds))
        threads = Path(f"/proc/{server.popen.pid}/task").iterdir()
        service = [int(it.name) for it in threads if (it / "comm").read_text() == "shunt\n"]
        # An ordinary job must not preempt it while it holds the lock.
        assert [os.sched_getparam(it).sched_priority for it in service] == [2] * lab.has_shunt

    server.finish()


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_a_socket_that_is_read_between_sleeps(lab: Lab, waiter: Path, kind: str) -> None:
    lab.near.serve(waiter, kind, PORT, "nap", shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM)

    assert_bypassed(lab, lambda rounds: echo([client], rounds))


@pytest.mark.parametrize("kind", ["tcp", "udp"])
def test_a_napping_reader_that_always_finds_data(lab: Lab, waiter: Path, kind: str) -> None:
    lab.near.serve(waiter, kind, PORT, "behind", shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM)
    backlog = 50
    for number in range(backlog):
        client.send(b"%8d" % number)
    numbers = itertools.count(backlog)

    def load(rounds: int) -> int:
        for number in itertools.islice(numbers, rounds):
            client.send(b"%8d" % number)
            assert int(receive_exactly(client, 8)) == number - backlog
        return 2 * rounds

    assert_bypassed(lab, load)


@pytest.mark.parametrize("adopt", ["auto", "always"])
def test_node_cluster(lab: Lab, adopt: str) -> None:
    server = ("node", PROGRAMS / "http_server.js", PORT, lab.write("small", SMALL_PAGE), 2)
    lab.near.serve(*server, shunt=True, adopt=adopt)
    connections = [lab.far.connect(lab.near) for _ in range(4)]

    assert_bypassed(lab, lambda rounds: fetch(connections, "/", SMALL_PAGE, rounds))


def connect_to_passing_echo(lab: Lab, way: str) -> socket.socket:
    lab.near.serve(sys.executable, PROGRAMS / "passing_echo.py", PORT, way, shunt=True)
    return lab.far.connect(lab.near)


@pytest.mark.parametrize("way", ["exec", "many"])
def test_a_connection_that_comes_over_exec(lab: Lab, way: str) -> None:
    connection = connect_to_passing_echo(lab, way)

    assert_bypassed(lab, lambda rounds: echo([connection], rounds))


def test_a_copy_that_was_still_on_its_way_recalls_the_connection(lab: Lab) -> None:
    connection = connect_to_passing_echo(lab, "late")
    assert_bypassed(lab, lambda rounds: echo([connection], rounds))

    connection.send(b"switch")

    assert connection.recv(9) == b"switch"
    echo([connection], 300)


def test_two_copies_in_one_process_stay_on_the_kernel(lab: Lab) -> None:
    connection = connect_to_passing_echo(lab, "twice")
    meter, messages = Meter(lab.near), 0

    # This outlasts the first few searches for the connection's holders.
    for _ in range(10):
        messages += echo([connection], 100)
        time.sleep(0.05)

    assert meter.packets() >= messages
