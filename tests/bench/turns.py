"""Comparing a contender with the kernel on a machine whose speed drifts.

Both loads are set up side by side, each on its own two hosts. Their clients then take short turns,
so that a slow spell of the machine costs both alike.
"""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.contenders import KERNEL, Contender
from bench.match import Figures, Match, arrange
from testbed.lab import Host, Process

# In seconds. A turn is shorter than TCP's least timeout, and than any pause that Shunt reacts to.
TURN = 0.05
# The time in which Shunt adopts sockets, or gives them up, before a load counts as steady.
WARM_UP = 1.5
# The time that each load runs, for each of `--seconds`.
SPAN = 2


@dataclass(frozen=True)
class Load:
    """Work that is under way, and goes on until its hosts close."""

    work: str
    # The operations so far.
    count: Callable[[], float]
    more_figures: Figures = field(default_factory=dict)
    # A server must need only a small part of a turn to answer what its stopped client has sent.
    turn: float = TURN
    # Whether to report the client's processor time by itself too.
    shows_client: bool = False
    # The client, if it shares its host with the server.
    client: Process | None = None


Starter = Callable[[Match], AbstractContextManager[Load]]


def rate_row(work: str) -> str:
    return f"{work} (1/s)"


def cost_row(work: str) -> str:
    return f"{work} (us of processor time each)"


def client_row(work: str) -> str:
    """On a veth, the sender also does the work of steering each packet at the far end."""
    return f"{work} (us of the client's processor time each)"


def run_times(host: Host) -> dict[Path, int]:
    """The nanoseconds that each of its threads has run."""
    times = {}
    for pid in host.namespace.pids():
        with suppress(FileNotFoundError, ProcessLookupError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                times[thread] = int((thread / "schedstat").read_text().split()[0])
    return times


def micros_between(before: dict[Path, int], after: dict[Path, int]) -> float:
    return sum(total - before.get(thread, 0) for thread, total in after.items()) / 1e3


@dataclass(frozen=True)
class Reading:
    operations: float
    seconds: float
    server: dict[Path, int]
    client: dict[Path, int]

    def figures_since(self, first: "Reading", load: Load) -> Figures:
        operations = self.operations - first.operations
        assert operations, "nothing got through"
        server = micros_between(first.server, self.server) / operations
        client = micros_between(first.client, self.client) / operations
        rate = operations / (self.seconds - first.seconds)
        figures = {rate_row(load.work): rate, cost_row(load.work): server + client}
        if load.shows_client:
            figures[client_row(load.work)] = client
        return figures | load.more_figures


class Runner:
    """A load whose client is stopped between its turns."""

    def __init__(self, match: Match, load: Load) -> None:
        self.match, self.load, self.seconds = match, load, 0.0
        pids = [load.client.popen.pid] if load.client else match.lab.far.namespace.pids()
        self.clients = sorted(pids)
        self.stop()

    def stop(self) -> None:
        # A watcher is younger than its program, and must not see that stopped.
        self.send(signal.SIGSTOP, self.clients[::-1])

    @staticmethod
    def send(number: int, pids: list[int]) -> None:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.monotonic()
        self.send(signal.SIGCONT, self.clients)
        try:
            yield
        finally:
            self.stop()
            self.seconds += time.monotonic() - started

    def read(self) -> Reading:
        with self.running():
            operations = self.load.count()
        lab = self.match.lab
        return Reading(operations, self.seconds, run_times(lab.near), run_times(lab.far))


def take_turns(runners: list[Runner], count: int) -> None:
    for runner in runners * count:
        with runner.running():
            time.sleep(runner.load.turn)


@contextmanager
def busy_processes() -> Iterator[None]:
    """Each of the hosts' cores gets a process that only computes. They are on neither host."""
    first, *_, last = sorted(os.sched_getaffinity(0))
    loop = "timeout", "300", "sh", "-c", "while :; do :; done"
    busy = [subprocess.Popen(["taskset", "-c", str(core), *loop]) for core in (first, last)]
    try:
        yield
    finally:
        for process in busy:
            process.terminate()
            process.wait()


def compare(start: Starter, contender: Contender, seconds: int, is_busy: bool) -> list[Figures]:
    """Returns the kernel's figures, and the contender's. `is_busy` adds processes that compute."""
    with ExitStack() as cleanup:
        if is_busy:
            cleanup.enter_context(busy_processes())
        runners = []
        for each, warm_up in (KERNEL, WARM_UP / 3), (contender, WARM_UP):
            match = cleanup.enter_context(arrange(each, seconds))
            load = cleanup.enter_context(start(match))
            time.sleep(warm_up)
            runners.append(Runner(match, load))
        take_turns(runners, 2)
        first = [runner.read() for runner in runners]
        take_turns(runners, round(SPAN * seconds / load.turn))
        last = [runner.read() for runner in runners]
        return [
            after.figures_since(before, runner.load)
            for runner, before, after in zip(runners, first, last, strict=True)
        ]
