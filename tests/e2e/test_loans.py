"""A program with many inheritable connections starts another without handing them back first."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from testbed.lab import PORT, PROGRAMS, Lab, Meter, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

STARTERS = ["system", "popen", "posix_spawn", "fork", "vfork"]
USES = "recv recvmmsg write ioctl poll select epoll set dup fdopen stdin passed exec".split()
CONNECTIONS = 150
# Seconds.
LONGEST_LOAN = 0.1


@pytest.fixture(scope="module")
def heirs(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("heirs")
    for name, *flags in [["dynamic"], ["raw", "-DRAW_CALLS"], ["static", "-static"]]:
        compiler = ["cc", "-O1", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([*compiler, "-o", folder / name, PROGRAMS / "heir.c", *flags], check=True)
    return folder


class Lender:
    """programs/lender.py on `near`, with all of its connections adopted."""

    def __init__(self, lab: Lab, heirs: Path) -> None:
        self._heirs, meter = heirs, Meter(lab.near)
        lab.far.serve(sys.executable, "-S", PROGRAMS / "hub.py", PORT)
        argv = sys.executable, "-S", PROGRAMS / "lender.py", lab.far.address, PORT
        self.process = lab.near.start(*argv, shunt=True, adopt="always")
        wait_until("it is ready", lambda: self.process.stdout or self.process.stderr)
        # A handshake takes three segments, and the exchange would take at least two more.
        assert meter.packets() < 4 * CONNECTIONS, self.process

    def start(self, starter: str, program: object, uses: list[str], sequel: str = "stay") -> None:
        """Returns once each use has printed its name."""
        order = [starter, str(program), str(self._heirs / "static"), sequel, uses]
        lines = len(self.process.stdout.split())
        assert self.process.popen.stdin
        self.process.popen.stdin.write(json.dumps(order).encode() + b"\n")
        self.process.popen.stdin.flush()

        def has_answered() -> bool:
            assert self.process.stderr == ""
            return len(self.process.stdout.split()) > lines + len(uses)

        wait_until("each use has worked", has_answered)


def test_connections_stay_adopted_across_short_programs(lab: Lab, heirs: Path) -> None:
    """A busy machine can make any program a long one, after which the next order adopts again."""
    lender = Lender(lab, heirs)

    def leaves_them_adopted(starter: str) -> bool:
        lender.start(starter, "true", [])
        time.sleep(1.5 * LONGEST_LOAN)
        return sum(each["accelerated"] for each in lender.process.sockets()) == CONNECTIONS

    for starter in STARTERS:
        wait_until(f"{starter} leaves them adopted", partial(leaves_them_adopted, starter))


@pytest.mark.parametrize("starter", STARTERS)
def test_an_heir_finds_each_connection_as_the_kernel_would_give_it(
    lab: Lab, heirs: Path, starter: str
) -> None:
    Lender(lab, heirs).start(starter, heirs / "dynamic", USES)


@pytest.mark.parametrize(
    ("starter", "heir"),
    [
        ("posix_spawn", "static"),
        ("fork", "static"),
        ("system", "static"),
        ("system", "raw"),
        ("vfork without Shunt", "dynamic"),
    ],
)
def test_a_program_whose_calls_shunt_cannot_see_starts_once_they_are_handed_back(
    lab: Lab, heirs: Path, starter: str, heir: str
) -> None:
    Lender(lab, heirs).start(starter, heirs / heir, ["raw", "set"])


@pytest.mark.parametrize("sequel", ["close", "exit", "exec", "crash"])
def test_an_heir_outlives_the_lenders_hold(lab: Lab, heirs: Path, sequel: str) -> None:
    Lender(lab, heirs).start("posix_spawn", heirs / "dynamic", ["recv", "poll", "exec"], sequel)
