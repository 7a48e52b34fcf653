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

# In seconds. A turn is shorter than TCP's least timeout, and than any pause that Shunt reacts to.
TURN = 0.05
# The time in which Shunt adopts sockets, or gives them up, before a load counts as steady.
WARM_UP = 1.5
# The turns of each load, for each of `--seconds`.
TURNS = 40


@dataclass(frozen=True)
class Load:
    """Work that is under way, and goes on until its hosts close."""

    work: str
    # The operations so far.
    count: Callable[[], float]
    more_figures: Figures = field(default_factory=dict)


Starter = Callable[[Match], AbstractContextManager[Load]]


def rate_row(work: str) -> str:
    return f"{work} (1/s)"


def cost_row(work: str) -> str:
    return f"{work} (us of processor time each)"


@dataclass(frozen=True)
class Reading:
    operations: float
    seconds: float
    # The nanoseconds that each thread of both hosts has run.
    threads: dict[Path, int]

    def figures_since(self, first: "Reading", work: str) -> Figures:
        operations = self.operations - first.operations
        assert operations, "nothing got through"
        nanos = sum(total - first.threads.get(each, 0) for each, total in self.threads.items())
        rate = operations / (self.seconds - first.seconds)
        return {rate_row(work): rate, cost_row(work): nanos / 1e3 / operations}


class Runner:
    """A load whose client is stopped between its turns."""

    def __init__(self, match: Match, load: Load) -> None:
        self.match, self.load, self.seconds = match, load, 0.0
        self.clients = sorted(match.lab.far.namespace.pids())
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
        threads, lab = {}, self.match.lab
        for pid in *lab.near.namespace.pids(), *lab.far.namespace.pids():
            with suppress(FileNotFoundError, ProcessLookupError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    threads[thread] = int((thread / "schedstat").read_text().split()[0])
        return Reading(operations, self.seconds, threads)


def take_turns(runners: list[Runner], count: int) -> None:
    for runner in runners * count:
        with runner.running():
            time.sleep(TURN)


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
        take_turns(runners, TURNS * seconds)
        last = [runner.read() for runner in runners]
        return [
            after.figures_since(before, runner.load.work) | runner.load.more_figures
            for runner, before, after in zip(runners, first, last, strict=True)
        ]
