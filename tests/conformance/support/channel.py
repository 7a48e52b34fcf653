"""How a half speaks to the runner and to the other half.

Both go through files in a scratch directory, with no descriptor held open, so a scenario may
fork, exec or close everything.
"""

import contextlib
import json
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from support.clib import libc
from support.results import outcome, show, until

T = TypeVar("T")
POST_PATIENCE = 8.0  # seconds to wait for the other half


class Channel:
    def __init__(self, role: str, directory: str) -> None:
        self.role, self.dir, self.meetings = role, directory, 0
        self.is_subject = role == "subject"

    def record(self, kind: str, value: object) -> None:
        with open(f"{self.dir}/{self.role}.log", "a") as log:
            log.write(json.dumps([kind, value]) + "\n")

    def note(self, label: str, value: T) -> T:
        """Records a value that must be the same in both runs."""
        self.record("note", f"{label} = {show(value)}")
        return value

    def call(self, label: str, function: Callable[..., Any], *args: Any) -> Any:
        """Notes the function's result or errno."""
        return self.note(label, outcome(function, *args))

    def post(self, name: str, value: object = "") -> None:
        os.symlink(f"={value}", f"{self.dir}/{name}.posted")

    def is_posted(self, name: str) -> bool:
        return os.path.islink(f"{self.dir}/{name}.posted")

    def wait(self, name: str) -> str:
        assert until(lambda: self.is_posted(name), POST_PATIENCE), f"{name!r} was never posted"
        return os.readlink(f"{self.dir}/{name}.posted")[1:]

    def meet(self) -> None:
        """Returns when the other half has reached its matching meet()."""
        self.meetings += 1
        self.post(f"meeting {self.meetings} {self.is_subject}")
        self.wait(f"meeting {self.meetings} {not self.is_subject}")

    def guarded(self, function: Callable[..., object], *args: Any) -> int:
        """Runs the function and records any exception. Returns an exit status."""
        try:
            function(*args)
        except Exception as error:
            self.record("raised", f"{type(error).__name__}: {error}{place_in_scenario(error)}")
            return 1
        return 0

    def fork(self, function: Callable[..., object], *args: Any) -> int:
        """Runs the function in a child that leaves through C's exit(), destructors included."""
        pid = os.fork()
        if pid == 0:
            libc.exit(self.guarded(function, *args))
        return pid

    @contextlib.contextmanager
    def ticking(self, restart: bool) -> Iterator[None]:
        """SIGALRM every 10 ms; each run of the handler adds a byte to a file for ticks()."""
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, not restart)
        signal.set_wakeup_fd(os.open(f"{self.dir}/ticks", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK))
        self.post("ticking")
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def ticks(self, more: int) -> bool:
        """Waits until the other half's handler has run `more` further times."""
        self.wait("ticking")
        goal = os.path.getsize(f"{self.dir}/ticks") + more
        return until(lambda: os.path.getsize(f"{self.dir}/ticks") >= goal)


def place_in_scenario(error: Exception) -> str:
    trace = error.__traceback__
    while trace:
        directory, name = os.path.split(trace.tb_frame.f_code.co_filename)
        if directory != os.path.dirname(__file__):
            return f" at {name}:{trace.tb_lineno}"
        trace = trace.tb_next
    return ""
