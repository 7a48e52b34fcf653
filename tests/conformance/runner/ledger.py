"""How each socket that the subject warmed up ends, according to Shunt's published counters.

The subject cannot read them itself: starting a program would change what becomes of its sockets.
So it writes a request to a FIFO, and waits until the runner has looked.
"""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.constants import ACCELERATED, CLOSED

# Shunt hands a connection back when it has been quiet or stuck for this many seconds.
QUIET_AFTER = 1.0

Counters = dict[str, Any]
Names = tuple[str | None, ...]


def names(socket: Counters) -> Names:
    """Identifies a socket in the log of closed ones, which has no inodes."""
    return tuple(socket.get(label) for label in ("protocol", "local", "remote"))


@dataclass
class Entry:
    """One socket, since its latest warm-up."""

    warmed_at: float
    when_warmed: Counters
    outcome: str = "unreported"
    may_be_quiet: bool = False

    def close(self, counters: Counters | None, is_open: bool) -> None:
        self.may_be_quiet = time.monotonic() - self.warmed_at >= QUIET_AFTER
        if counters is None:
            self.outcome = "unknown to Shunt"
        elif int(counters["hand_backs"]) > self.when_warmed.get("hand_backs", 0):
            # Not the present reason: whether Shunt has adopted it again is a matter of timing.
            reason = counters["last_hand_back"]
            self.outcome = CLOSED if reason == "closing" and not is_open else reason
        else:
            # An adopted socket has a reason too, while one direction goes through the kernel.
            reason = None if counters.get("adopted") else counters.get("reason")
            self.outcome = reason or (ACCELERATED if is_open else CLOSED)


class Ledger:
    def __init__(self, shunt: Path, directory: Path) -> None:
        self._shunt, self._directory = shunt, directory
        # By inode, in the order of their first warm-ups.
        self.entries: dict[int, Entry] = {}
        os.mkfifo(directory / "subject.requests")
        self._requests = os.open(directory / "subject.requests", os.O_RDWR)

    def fileno(self) -> int:
        return self._requests

    def close(self) -> None:
        os.close(self._requests)

    def environment(self) -> dict[str, str]:
        """Has the subject's Shunt keep the last counters of each socket that closes.

        It must also keep its sockets, however busy the other runs keep the cores.
        """
        return {"SHUNT_STATS_FILE": str(self._directory / "closed.%d"), "SHUNT_KEEP_CROWDED": "1"}

    def serve(self) -> None:
        """Answers the requests that are waiting."""
        for line in os.read(self._requests, 1 << 16).splitlines():
            kind, pid, inodes, reply = json.loads(line)
            {"warmed": self._note_warm_up, "ending": self._note_ending}[kind](pid, inodes)
            os.symlink("=", self._directory / f"{reply}.posted")

    def _note_warm_up(self, pid: int, inodes: list[int]) -> None:
        warmed_at, known = time.monotonic(), self._open_sockets(pid)
        for inode in inodes:
            self.entries[inode] = Entry(warmed_at, known.get(inode, {}))

    def _note_ending(self, pid: int, inodes: list[int]) -> None:
        # In this order, a socket that closes meanwhile is in at least one of them.
        still_open, closed = self._open_sockets(pid), self._closed_sockets(pid)
        for inode in inodes:
            entry = self.entries[inode]
            counters = still_open.get(inode) or closed.get(names(entry.when_warmed))
            entry.close(counters, is_open=inode in still_open)

    def _open_sockets(self, pid: int) -> dict[int, Counters]:
        command = [str(self._shunt), "stats", "--json", "--pid", str(pid)]
        printed = subprocess.run(command, capture_output=True).stdout
        processes = json.loads(printed)["processes"] if printed else []
        sockets = [each for process in processes for each in process["sockets"]]
        return {each["inode"]: each for each in sockets if each["counted"]}

    def _closed_sockets(self, pid: int) -> dict[Names, Counters]:
        log = self._directory / f"closed.{pid}"
        lines = log.read_text().splitlines() if log.exists() else []
        sockets = [dict(pair.split("=", 1) for pair in line.split()) for line in lines]
        return {names(each): each for each in sockets}
