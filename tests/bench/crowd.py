"""One active connection among many idle ones, against one that is alone."""

import os
import resource
import signal
from statistics import median

from bench.footprint import kib
from bench.match import Figures, Match, arrange, probe
from testbed.lab import PORT

IDLE_CONNECTIONS = 10_000
TURNS = 9

CROWDED = "tcp half round trip among 10,000 idle (us)"
CROWDING = "among 10,000 idle (times its latency alone)"
PER_CONNECTION = "each idle connection (bytes)"


def allow_descriptors(sockets: int) -> None:
    """Lets the programs that are started from now on have so many sockets."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert most > sockets + 100, f"RLIMIT_NOFILE is only {most}"
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Pair:
    """A client and its server, which is stopped between turns so that it leaves its core free."""

    def __init__(self, match: Match, idle: int) -> None:
        self._match = match
        match.profile = "latency"
        self._server = match.serve(probe("echo"), "epoll", match.address, PORT)
        self._client = match.start(probe("crowd"), match.address, PORT, idle)
        match.await_figure(self._client, "ready")
        self._connections = idle + 1
        self.assert_adopted()
        self._watchers = set(match.lab.near.namespace.pids()) - {self._server.popen.pid}
        self._signal(signal.SIGSTOP)

    def assert_adopted(self) -> None:
        adopted = sum(each["accelerated"] for each in self._server.sockets())
        assert adopted == self._connections, f"{adopted} of {self._connections} are adopted"

    def _signal(self, number: int) -> None:
        """The watcher stops too, or it would give the kernel the server's connections."""
        for pid in (*self._watchers, self._server.popen.pid):
            os.kill(pid, number)

    def take_turn(self, turn: int) -> float:
        assert self._client.popen.stdin
        self._signal(signal.SIGCONT)
        os.write(self._client.popen.stdin.fileno(), f"turn-{turn}\n".encode())
        time = self._match.await_figure(self._client, f"turn-{turn}")
        self._signal(signal.SIGSTOP)
        return time

    def server_bytes(self) -> int:
        """The server's memory and its watcher's, with the pages that they share counted once."""
        return 1024 * sum(kib(pid, "Pss") for pid in self._match.lab.near.namespace.pids())


def among_idle_connections(match: Match) -> Figures:
    """The two take turns, because a machine's speed drifts by more than the target allows."""
    allow_descriptors(IDLE_CONNECTIONS)
    with arrange(match.contender) as other:
        alone, crowded = Pair(other, 0), Pair(match, IDLE_CONNECTIONS)
        turns = [(alone.take_turn(turn), crowded.take_turn(turn)) for turn in range(TURNS)]
        crowded.assert_adopted()
        return {
            CROWDED: median(among for _, among in turns),
            CROWDING: median(among / single for single, among in turns),
            PER_CONNECTION: (crowded.server_bytes() - alone.server_bytes()) / IDLE_CONNECTIONS,
        }
