"""An io_uring takes from Shunt only the sockets that it is given, and those lose nothing."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from testbed.clients import echo
from testbed.lab import PATIENCE, PORT, PROGRAMS, SHUNT, Lab, Meter, Process

pytestmark = pytest.mark.parametrize("device", ["packet"])

KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("uring") / "uring_mixed"
    compiler = ("cc", "-O1", "-Wall", "-Wextra", "-Werror")
    subprocess.run([*compiler, "-o", path, PROGRAMS / "uring_mixed.c", "-luring"], check=True)
    return path


def switch(
    lab: Lab, program: Path, kind: str, *ways: str, **settings: str
) -> tuple[Process, socket.socket]:
    """Proves that the socket bypasses the kernel beside a ring, and then has the ring meet it."""
    server = lab.near.serve(program, kind, PORT, *ways, shunt=True, **settings)
    client = lab.far.connect(lab.near, KINDS[kind])
    lab.near.warm_up(lambda: echo([client], 100))
    client.send(b"switch")
    assert client.recv(9) == b"switch"
    return server, client


@pytest.mark.parametrize(
    ("kind", "ring", "adopt"),
    [("tcp", "syscall", "auto"), ("tcp", "liburing", "always"), ("udp", "syscall", "always")],
)
def test_epoll_ctl_through_a_ring_has_the_kernels_results(
    lab: Lab, program: Path, kind: str, ring: str, adopt: str
) -> None:
    _, client = switch(lab, program, kind, ring, "control", adopt=adopt)
    meter = Meter(lab.near)

    meter.assert_packets_bypassed(echo([client], 200), 0.95)


@pytest.mark.parametrize(
    ("kind", "ring", "way"),
    [
        ("tcp", "liburing", "data"),
        ("tcp", "liburing", "registered"),
        ("tcp", "syscall", "registered"),
        ("tcp", "syscall", "wait"),
        ("tcp", "polled", "data"),
        ("udp", "syscall", "data"),
    ],
)
def test_an_adopted_socket_that_meets_a_ring_loses_nothing(
    lab: Lab, program: Path, kind: str, ring: str, way: str
) -> None:
    server, client = switch(lab, program, kind, ring, way)

    echo([client], 200)

    if lab.has_shunt:
        (reason,) = (it["reason"] for it in server.sockets() if it["reason"] != "listening")
        assert reason == ("epoll" if way == "wait" else "async_io")


@pytest.mark.needs_shunt
def test_doctor_finds_a_socket_that_a_ring_serves(lab: Lab, program: Path) -> None:
    server, client = switch(lab, program, "tcp", "liburing", "data")
    echo([client], 1)

    doctor = lab.near.start(SHUNT, "doctor", "--json", "--pid", server.popen.pid)

    assert doctor.popen.wait(PATIENCE) == 1
    findings = json.loads(doctor.stdout)["findings"]
    assert [it["check"] for it in findings if it["level"] == "problem"] == ["io_uring"]


@pytest.mark.needs_shunt
@pytest.mark.parametrize("ring", ["liburing", "polled"])
def test_strict_ends_a_program_whose_ring_takes_its_socket(
    lab: Lab, program: Path, ring: str
) -> None:
    server, client = switch(lab, program, "tcp", ring, "data", strict="1")

    client.send(b"for the ring")

    assert server.popen.wait(PATIENCE) == 1
    assert "SHUNT_STRICT" in server.stderr and "io_uring" in server.stderr
