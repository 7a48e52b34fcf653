"""Programs built with a sanitizer start, are accelerated, and report only their own faults."""

import subprocess
import sys
from pathlib import Path

import pytest

from testbed.lab import PATIENCE, PORT, PROGRAMS, Lab, Meter, Process

# By default gcc links a sanitizer's runtime as a shared library, and clang links it statically.
BUILDS = {
    "address": ["-fsanitize=address"],
    "address-static": ["-fsanitize=address", "-static-libasan"],
    "thread": ["-fsanitize=thread"],
    "thread-static": ["-fsanitize=thread", "-static-libtsan"],
}

pytestmark = pytest.mark.parametrize("device", ["packet"])


@pytest.fixture(scope="module", params=BUILDS)
def program(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    built = tmp_path_factory.mktemp("sanitized") / str(request.param)
    compiler = ["cc", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", *BUILDS[request.param]]
    subprocess.run([*compiler, "-o", built, PROGRAMS / "sanitized.c"], check=True)
    return built


def start_accelerated(lab: Lab, *command: object) -> Process:
    lab.far.serve(sys.executable, "-S", PROGRAMS / "listener.py", "tcp", PORT)
    client = lab.near.start(*command, lab.far.address, PORT, shunt=True)
    lab.near.warm_up(lambda: int(client.ask("talk")))
    return client


def test_a_correct_program_gets_no_report(lab: Lab, program: Path) -> None:
    client = start_accelerated(lab, program)
    client.ask("fork")

    meter = Meter(lab.near)
    meter.assert_packets_bypassed(int(client.ask("talk")), 0.9)

    client.finish()
    assert "Sanitizer" not in client.stderr


@pytest.mark.parametrize("program", ["address", "thread"], indirect=True)
def test_a_shells_child_still_has_its_own_fault_reported(lab: Lab, program: Path) -> None:
    options = "ASAN_OPTIONS=symbolize=0 TSAN_OPTIONS=symbolize=0:halt_on_error=1"
    client = start_accelerated(lab, "sh", "-c", f'{options} "$0" "$@"; exit', program)
    assert "Sanitizer" not in client.stderr

    client.popen.communicate(b"fault\n", PATIENCE)

    assert client.popen.returncode != 0
    assert "heap-buffer-overflow" in client.stderr or "data race" in client.stderr
