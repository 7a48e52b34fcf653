"""Ends what a scenario leaves running, and nothing else."""

import contextlib
import os
import signal
from pathlib import Path

from support.clib import c
from support.processes import stat_fields

PR_SET_CHILD_SUBREAPER = 36


def children() -> set[int]:
    found = set()
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat_fields(directory.name)[1]) == os.getpid():
                found.add(int(directory.name))
    return found


class Orphans:
    """The runner adopts the orphans of what it starts, so its own children are all there is."""

    def __init__(self) -> None:
        self.inherited = children()
        c.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def end(self) -> None:
        while pids := children() - self.inherited:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
