"""libvma's extra API: the shipped example, and each entry of the table."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lab import HERE, PORT, PROGRAMS, Lab, Meter, wait_until

pytestmark = pytest.mark.needs_shunt

PRELOAD = HERE.parents[1] / "preload"
CHECKS = "mask loans loan_limit callback threads_share_a_callback rules_and_threads ring_descriptor"


@pytest.fixture(scope="module")
def example(tmp_path_factory: pytest.TempPathFactory) -> Path:
    program = tmp_path_factory.mktemp("extra") / "extra_echo"
    compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-I", str(PRELOAD / "include")]
    subprocess.run([*compiler, "-o", program, PRELOAD / "examples/extra_echo.c"], check=True)
    return program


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


@pytest.mark.parametrize(
    ("check", "adopt"), [*((check, "always") for check in CHECKS.split()), ("opting_in", "never")]
)
def test_the_table(lab: Lab, check: str, adopt: str) -> None:
    lab.far.start(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    lab.far.start("socat", f"TCP-LISTEN:{PORT},fork,nodelay", "PIPE")
    wait_until("both echo", lambda: lab.far.sh(f"ss -Hlntu sport = {PORT}").count("\n") == 2)

    program = (sys.executable, PROGRAMS / "extra_api.py", check, lab.far.address, PORT)
    lab.near.start(*program, shunt=True, adopt=adopt, log_file=str(lab.folder / "log")).finish()
