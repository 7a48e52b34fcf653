"""An io_uring takes from Shunt only the sockets that it is given, and those lose nothing."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from testbed.clients import echo
from testbed.lab import PATIENCE, PORT, PROGRAMS, SHUNT, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.parametrize("device", ["packet"])

KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


def build(folder: Path, name: str, library: str = "-luring") -> Path:
    compiler = ("cc", "-O1", "-Wall", "-Wextra", "-Werror")
    subprocess.run([*compiler, "-o", folder / name, PROGRAMS / f"{name}.c", library], check=True)
    return folder / name


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build(tmp_path_factory.mktemp("uring"), "uring_mixed")


@pytest.fixture(scope="module")
def dialer(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build(tmp_path_factory.mktemp("uring"), "uring_dialer")


def problems(lab: Lab, process: Process) -> list[str]:
    doctor = lab.near.start(SHUNT, "doctor", "--json", "--pid", process.popen.pid)
    assert doctor.popen.wait(PATIENCE) == 1
    return [it["check"] for it in json.loads(doctor.stdout)["findings"] if it["level"] == "problem"]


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

    assert problems(lab, server) == ["io_uring"]


@pytest.fixture(scope="module")
def static(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build(tmp_path_factory.mktemp("static"), "uring_mixed", "-l:liburing.a")


@pytest.mark.needs_shunt
def test_a_late_ring_of_a_static_liburing_is_found_without_an_adoption(
    lab: Lab, static: Path
) -> None:
    server, client = switch(lab, static, "tcp", "liburing", "late")

    wait_until("the ring is found", lambda: "async_io" in {it["reason"] for it in server.sockets()})

    echo([client], 20)


@pytest.mark.needs_shunt
def test_a_statically_linked_liburing_gets_no_adopted_socket(lab: Lab, static: Path) -> None:
    server = lab.near.serve(static, "tcp", PORT, "liburing", "data", shunt=True)
    client = lab.far.connect(lab.near)

    echo([client], 300)
    assert "async_io" in {it["reason"] for it in server.sockets()}
    client.send(b"switch")

    assert client.recv(9) == b"switch"
    echo([client], 20)


@pytest.mark.needs_shunt
@pytest.mark.parametrize("kind", ["plain", "direct"])
def test_doctor_and_strict_find_a_socket_that_a_ring_makes(
    lab: Lab, dialer: Path, kind: str
) -> None:
    listener = lab.far.open_socket()
    listener.bind(("", PORT))
    listener.listen()
    command = dialer, lab.far.address, PORT, kind

    tolerant = lab.near.start(*command, shunt=True)
    with listener.accept()[0]:
        assert problems(lab, tolerant) == ["io_uring"]
    strict = lab.near.start(*command, shunt=True, strict="1")

    assert strict.popen.wait(PATIENCE) == 1
    assert "SHUNT_STRICT" in strict.stderr and "io_uring" in strict.stderr


@pytest.mark.needs_shunt
@pytest.mark.parametrize("ring", ["liburing", "polled"])
def test_strict_ends_a_program_whose_ring_takes_its_socket(
    lab: Lab, program: Path, ring: str
) -> None:
    server, client = switch(lab, program, "tcp", ring, "data", strict="1")

    client.send(b"for the ring")

    assert server.popen.wait(PATIENCE) == 1
    assert "SHUNT_STRICT" in server.stderr and "io_uring" in server.stderr
