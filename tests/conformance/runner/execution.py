"""One execution of one scenario."""

import atexit
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from runner.ledger import Entry, Ledger
from runner.orphans import Orphans
from runner.wire import ROLES, make_host, make_wire, mount_sysfs
from testbed.netns import Namespace

SUITE = Path(__file__).resolve().parent.parent
TIMEOUT = 10.0  # seconds for both halves
GRACE = 0.5  # seconds left to one half once the other has failed


@dataclass(frozen=True)
class Scenario:
    path: Path
    name: str
    ends: tuple[str, ...]
    # Both halves play on one host.
    is_local: bool = False

    @property
    def topic(self) -> str:
        return self.path.stem

    def __str__(self) -> str:
        return f"{self.topic}.{self.name}"


@dataclass
class Report:
    notes: list[str] = field(default_factory=list)
    # For each of the subject's warm-ups: packets that its kernel counted, and packets in all.
    warmups: list[tuple[int, int]] = field(default_factory=list)
    # By inode: how each warmed socket ended, and the packets that the kernel counted in its probe.
    endings: dict[int, Entry] = field(default_factory=dict)
    probes: dict[int, int] = field(default_factory=dict)
    warms_datagrams: bool = False
    faults: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)


@cache
def python() -> list[str]:
    """The command that plays a half. Compiling the suite would be a large part of each run, so the
    halves share their bytecode in a temporary folder."""
    folder = tempfile.mkdtemp(prefix="conformance-bytecode-")
    atexit.register(shutil.rmtree, folder)
    return [sys.executable, "-ES", "-X", f"pycache_prefix={folder}"]


class Player:
    """The process that plays one half."""

    def __init__(
        self,
        scenario: Scenario,
        role: str,
        wrapper: list[str],
        namespace: Namespace,
        directory: Path,
        variables: dict[str, str],
    ) -> None:
        self.role = role
        self.log, self.output = directory / f"{role}.log", directory / f"{role}.out"
        self.status: int | None = None
        arguments = [SUITE / "play.py", scenario.path, scenario.name, role, directory]
        with self.output.open("wb") as out, namespace.entered():
            self.process = subprocess.Popen(
                [*wrapper, *python(), *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                # A wrapper's own clean-up is killed with the scenario's other orphans.
                env=os.environ | variables | {"TMPDIR": str(directory)},
                start_new_session=True,
                preexec_fn=mount_sysfs,
            )

    def reap(self) -> None:
        status = self.process.wait()
        self.status = 128 - status if status < 0 else status

    def records(self) -> list[Any]:
        lines = self.log.read_text().splitlines(keepends=True) if self.log.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def ended_as_planned(self) -> bool:
        return ["end", self.status] in self.records()

    def add_to(self, report: Report) -> None:
        for kind, value in self.records():
            if kind == "note":
                report.notes.append(f"{self.role}: {value}")
            elif kind == "warm" and self.role == "subject":
                report.warmups.append(tuple(value))
            elif kind == "datagrams":
                report.warms_datagrams = True
            elif kind == "probe":
                report.probes.update([value])
            elif kind == "raised":
                report.faults.append(f"{self.role} raised {value}")
        if self.status is None:
            limit = f"limit {TIMEOUT:.0f} s, less once the other half fails"
            report.faults.append(f"{self.role} did not finish ({limit})")
        elif not self.ended_as_planned():
            report.faults.append(f"{self.role} ended early or badly, status {self.status}")
        printed = self.output.read_text(errors="replace").splitlines()
        report.output += [f"{self.role} printed: {line}" for line in printed[-8:]]


def await_players(players: list[Player], ledger: Ledger | None) -> None:
    deadline = time.monotonic() + TIMEOUT
    waiting = {os.pidfd_open(player.process.pid): player for player in players}
    while waiting and (left := deadline - time.monotonic()) > 0:
        ready = select.select([*waiting, *([ledger.fileno()] if ledger else [])], [], [], left)[0]
        if ledger and ledger.fileno() in ready:
            ledger.serve()
        for fd in waiting.keys() & ready:
            player = waiting.pop(fd)
            os.close(fd)
            player.reap()
            if not player.ended_as_planned():
                deadline = min(deadline, time.monotonic() + GRACE)
    for fd in waiting:
        os.close(fd)


def execute(
    scenario: Scenario, wrappers: dict[str, list[str]], orphans: Orphans, shunt: Path | None = None
) -> Report:
    """Plays both halves on a fresh wire, each under its role's wrapper if it has one.

    With the command `shunt`, the report says how the subject's warmed sockets ended.
    """
    namespaces, report = make_host() if scenario.is_local else make_wire(), Report()
    with tempfile.TemporaryDirectory(prefix="conformance-") as name:
        directory = Path(name)
        ledger = Ledger(shunt, directory) if shunt else None
        variables = {"subject": ledger.environment() if ledger else {}, "peer": {}}
        try:
            players = [
                Player(
                    scenario,
                    role,
                    wrappers.get(role, []),
                    namespaces[role],
                    directory,
                    variables[role],
                )
                for role in ROLES
            ]
            await_players(players, ledger)
        finally:
            orphans.end()
            for namespace in set(namespaces.values()):
                namespace.close()
            if ledger:
                ledger.close()
                report.endings = ledger.entries
        for player in players:
            player.process.poll()  # or subprocess would later wait for a reused process id
            player.add_to(report)
    return report
