"""Programs that close, wait or send without passing through the preloaded symbols."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from testbed.clients import echo
from testbed.lab import PATIENCE, PORT, PROGRAMS, Lab, Meter, Process, wait_until

KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
# The round trips that makers.c makes on each connection.
MAKER_ROUNDS = 50


@pytest.fixture(scope="module")
def built(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("unseen")
    for output, source, *flags in [
        ("makers", "makers.c", "-D_FORTIFY_SOURCE=2"),
        ("raw_waiter", "raw_waiter.c"),
        ("raw_sweep", "raw_sweep.c"),
        ("tracer.so", "tracer.c", "-shared"),
        ("go_with_note.so", "go_like.c", "-shared", "-DWITH_NOTE"),
        ("go_with_symbol.so", "go_like.c", "-shared"),
    ]:
        compiler = ["cc", "-O1", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([*compiler, "-o", folder / output, PROGRAMS / source, *flags], check=True)
    return folder


@pytest.mark.parametrize("device", ["packet", "mlx5"])
def test_no_new_descriptor_inherits_a_closed_connection(lab: Lab, built: Path) -> None:
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()
    listener.settimeout(0.05)
    meter, heard = Meter(lab.near), []

    program = lab.near.start(built / "makers", lab.far.address, PORT, shunt=True, adopt="always")
    while program.popen.poll() is None:
        try:
            connection = listener.accept()[0]
        except TimeoutError:
            continue
        with connection, connection.makefile() as stream:
            for _ in range(MAKER_ROUNDS):
                connection.send(connection.recv(1))
            heard.append(stream.read())

    assert heard == program.finish().splitlines()
    meter.assert_packets_bypassed(2 * MAKER_ROUNDS * len(heard), 0.8)


def test_a_raw_close_range_takes_shunts_descriptors_too(lab: Lab, built: Path) -> None:
    """Cannot run on the stand-in, which unlike a real card does not pin a ring's memory."""
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()
    meter = Meter(lab.near)

    program = lab.near.start(built / "raw_sweep", lab.far.address, PORT, shunt=True, adopt="always")
    with listener.accept()[0] as connection, connection.makefile("rb") as stream:
        connection.settimeout(PATIENCE)
        wait_until("the connection is full", lambda: program.stdout)
        accepted = int(program.stdout)
        meter.assert_bytes_bypassed(accepted, 0.99)
        assert program.ask("close") == "written"

        assert len(stream.read()) == accepted
    assert (lab.folder / "file").read_bytes() == b"x" * 500
    program.finish()


class Waiter:
    """A raw_waiter.c on a port of its own, and a client of it."""

    def __init__(self, lab: Lab, built: Path, port: int, case: tuple[str, str, str]) -> None:
        kind, self.way, adopt = self.case = case
        argv = (built / "raw_waiter", kind, port, self.way)
        self.server = lab.near.start(*argv, shunt=True, adopt=adopt)
        wait_until("the server listens", lambda: lab.near.sh(f"ss -Hlntu sport = {port}"))
        self.client = lab.far.open_socket(KINDS[kind])
        self.client.connect((lab.near.address, port))

    def converse(self) -> None:
        """Pauses let the server's timer tick with nothing to read."""
        for _ in range(4):
            echo([self.client], 60)
            time.sleep(0.12)

    def report(self) -> dict[str, object]:
        (served,) = [it for it in self.server.sockets() if it["reason"] != "listening"]
        return served


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["packet"])
@pytest.mark.parametrize("adopt", ["auto", "always"])
def test_a_raw_waiter_keeps_its_socket_on_the_kernel(lab: Lab, built: Path, adopt: str) -> None:
    ways = ["epoll", "mixed", "poll", "first", "blocking", "late"]
    cases = [(kind, way, adopt) for kind in KINDS for way in ways]
    waiters = [Waiter(lab, built, PORT + index, case) for index, case in enumerate(cases)]

    with ThreadPoolExecutor(len(waiters)) as pool:
        list(pool.map(Waiter.converse, waiters))

    # A blocking connection gives no sign of its waiter, and need only have answered.
    for waiter in (it for it in waiters if it.case != ("tcp", "blocking", adopt)):
        report = waiter.report()
        # A UDP socket's sends may be accelerated meanwhile.
        assert report["reason"] == "unseen_waiter" or "udp" in waiter.case, waiter.case
        # Only a socket that was still blocking may have been adopted, even briefly.
        if waiter.way not in ("blocking", "late") and waiter.case != ("tcp", waiter.way, "always"):
            assert report["rx_packets"] == 0, waiter.case


@pytest.mark.parametrize("device", ["packet"])
@pytest.mark.parametrize("adopt", ["auto", "always"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_spinner_is_accelerated(lab: Lab, built: Path, kind: str, adopt: str) -> None:
    waiter = Waiter(lab, built, PORT, (kind, "spin", adopt))

    lab.near.warm_up(lambda: echo([waiter.client], 100))


def start_client(lab: Lab, *prefix: object) -> Process:
    lab.far.serve("socat", f"TCP-LISTEN:{PORT},nodelay", "PIPE")
    client = (sys.executable, PROGRAMS / "handle_echo.py", lab.far.address, PORT)
    return lab.near.start(*prefix, *client, shunt=True)


def send_with(client: Process, library: object, function: str = "send") -> int:
    client.ask(f"{library} {function} 100")
    return 200


@pytest.mark.parametrize("device", ["packet"])
def test_libcs_handle_beside_another_preloaded_library(lab: Lab, built: Path) -> None:
    client = start_client(
        lab, "sh", "-c", f'LD_PRELOAD="$LD_PRELOAD {built}/tracer.so" exec "$@"', "-"
    )

    assert client.ask("- send 5") == "5"
    assert client.ask("libc.so.6 send 5") == "5"
    lab.near.warm_up(lambda: send_with(client, "libc.so.6"))


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["packet"])
@pytest.mark.parametrize("library", ["go_with_note.so", "go_with_symbol.so"])
def test_loading_go_hands_every_socket_back(lab: Lab, built: Path, library: str) -> None:
    client = start_client(lab)
    lab.near.warm_up(lambda: send_with(client, "-"))

    send_with(client, built / library, "raw_send")

    assert [it["reason"] for it in client.sockets()] == ["raw_calls"]


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["packet"])
def test_strict_ends_a_program_that_loads_go(lab: Lab, built: Path) -> None:
    script = f"import ctypes; ctypes.CDLL('{built}/go_with_symbol.so')"

    program = lab.near.start(sys.executable, "-c", script, shunt=True, strict="1")

    assert program.popen.wait(PATIENCE) == 1
    assert "SHUNT_STRICT" in program.stderr and "Go" in program.stderr
