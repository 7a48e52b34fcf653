"""libvma's extra API: the shipped example, and each entry of the table."""

import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.clients import echo
from testbed.lab import PORT, PROGRAMS, REPOSITORY, Lab, Meter, wait_until

pytestmark = pytest.mark.needs_shunt

PRELOAD = REPOSITORY / "preload"
CHECKS = "mask loans loan_limit callback threads_share_a_callback rules_and_threads ring_descriptor"


def build(source: Path, folder: Path) -> Path:
    compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-I", str(PRELOAD / "include")]
    subprocess.run([*compiler, "-o", folder / source.stem, source], check=True)
    return folder / source.stem


@pytest.fixture(scope="module")
def example(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build(PRELOAD / "examples/extra_echo.c", tmp_path_factory.mktemp("extra"))


def test_the_example_echoes_past_the_kernel(lab: Lab, example: Path) -> None:
    server = lab.near.serve(example, PORT, shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_DGRAM)

    def converse() -> None:
        for n in range(100):
            for question, answer in (b"ping", b"pong"), (bytes([n]) * 10 * n,) * 2:
                client.send(question)
                assert client.recv(2000) == answer

    def is_bypassed() -> bool:
        meter = Meter(lab.near)
        converse()
        return meter.packets() == 0

    wait_until("a conversation bypasses the kernel", is_bypassed)
    client.send(b"quit")
    server.finish()
    assert "udp path=accelerated" in server.stderr and "loans=0" in server.stderr


def test_without_the_library_there_is_no_api(example: Path) -> None:
    result = subprocess.run([example, str(PORT)], capture_output=True, text=True, check=False)

    assert result.returncode == 1 and "no extra API" in result.stderr


def test_socketxtreme_echoes_past_the_kernel_and_reports_each_end(lab: Lab) -> None:
    program = build(PROGRAMS / "completions.c", lab.folder)
    server = lab.near.serve("env", "VMA_SOCKETXTREME=1", program, PORT, shunt=True)
    wait_until("it is ready", lambda: server.stdout)
    ended, reset = lab.far.connect(lab.near), lab.far.connect(lab.near)
    clients = [ended, reset, lab.far.connect(lab.near, socket.SOCK_DGRAM)]
    expected = ["ready", *(f"accepted {it.getsockname()[1]}" for it in (ended, reset))]

    def is_bypassed() -> bool:
        meter = Meter(lab.near)
        echo(clients, 20)
        return meter.packets() == 0

    wait_until("a conversation bypasses the kernel", is_bypassed)

    def is_lent_in_place() -> bool:
        echo(clients, 20)
        return sum(it["zero_copy_receives"] != 0 for it in server.sockets()) == len(clients)

    if lab.device != "packet":
        wait_until("each socket has lent a card's buffer", is_lent_in_place)
    reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    for client, event in (ended, "ended"), (reset, "reset"):
        client.close()
        expected.append(event)
        wait_until("it has heard", lambda: len(server.stdout.splitlines()) >= len(expected))
    assert server.stdout.splitlines() == expected


@pytest.mark.parametrize("device", ["model", "mlx5"])
@pytest.mark.parametrize("when", ["", "_after_waiting", "_in_the_callback"])
def test_a_card_s_buffers_are_lent_in_place(lab: Lab, when: str) -> None:
    run_check(lab, f"in_place{when}", adopt="always", receive_queue="64")


@pytest.mark.parametrize(
    ("check", "adopt"), [*((check, "always") for check in CHECKS.split()), ("opting_in", "never")]
)
def test_the_table(lab: Lab, check: str, adopt: str) -> None:
    run_check(lab, check, adopt=adopt)


def run_check(lab: Lab, check: str, **settings: str) -> None:
    lab.far.start(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    lab.far.start("socat", f"TCP-LISTEN:{PORT},fork,nodelay", "PIPE")
    wait_until("both echo", lambda: lab.far.sh(f"ss -Hlntu sport = {PORT}").count("\n") == 2)

    program = (sys.executable, PROGRAMS / "extra_api.py", check, lab.far.address, PORT)
    lab.near.start(*program, shunt=True, log_file=str(lab.folder / "log"), **settings).finish()


# Each input line names a socket and its ring's logic and user id. Some exchanges follow.
CHOOSER = f"""import socket, struct, sys
listener, sockets = socket.create_server(("", {PORT})), {{}}
def choose(s, logic, user_id):
    s.setsockopt(socket.SOL_SOCKET, 2810, struct.pack("5I", 14, logic, 0, user_id, 1))
choose(listener, 11, 7)
for line in sys.stdin:
    name, *choice = line.split()
    if name not in sockets:
        sockets[name] = listener.accept()[0] if name == "accepted" else socket.socket(type=2)
        name == "accepted" or sockets[name].connect((sys.argv[1], {PORT}))
    try:
        choice and choose(sockets[name], *map(int, choice))
        s = sockets[name]
        print(all(s.send(b"x") and s.recv(1) for _ in range(20)), flush=True)
    except OSError as error:
        print(error.strerror, flush=True)
"""


@pytest.mark.parametrize("device", ["packet"])
def test_a_socket_uses_the_ring_that_its_program_chooses(lab: Lab) -> None:
    lab.far.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    program = sys.executable, "-c", CHOOSER, lab.far.address
    chooser = lab.near.serve(*program, shunt=True, adopt="always")
    lab.far.start("socat", f"TCP:{lab.near.address}:{PORT},nodelay", "PIPE")

    def ring_of(line: str) -> int:
        """Counts the rings in the order of their opening."""
        gains: list[int] = []

        def is_on_one_ring() -> bool:
            meter, before = Meter(lab.near), [it["tx_packets"] for it in chooser.report()["rings"]]
            assert chooser.ask(line) == "True"
            after = [it["tx_packets"] for it in chooser.report()["rings"]]
            gains[:] = (new - old for old, new in zip(before, after, strict=False))
            return meter.packets() == 0 and max(gains, default=0) >= 20

        wait_until(f"{line} bypasses the kernel", is_on_one_ring)
        return gains.index(max(gains))

    lines = "plain", "first 11 7", "second 10 0", "accepted", "third 11 7", "third 0 0"
    assert [ring_of(line) for line in lines] == [0, 1, 2, 1, 1, 0]
    assert chooser.ask("plain 12 0") == "Invalid argument"
