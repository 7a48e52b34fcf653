"""What the halves do as a scenario ends, so that the runner can check how its sockets end up."""

import json
import os
import time
from contextlib import suppress
from socket import IPPROTO_TCP, MSG_DONTWAIT, MSG_NOSIGNAL, SOCK_STREAM, TCP_NODELAY, socket
from typing import NamedTuple

from support.channel import POST_PATIENCE, Channel
from support.constants import PROBE_MESSAGES, QUIET
from support.counters import RECEIVED, SENT, kernel_packets
from support.readiness import ready
from support.results import until

Address = tuple[str, int]


class Warmed(NamedTuple):
    """A socket that a half has warmed up. This keeps it open until the runner has looked at it."""

    socket: socket
    inode: int
    pid: int
    to: Address | None
    one_way: bool

    @property
    def sends(self) -> bool:
        return not self.one_way or self.to is not None

    def is_open(self) -> bool:
        """The scenario may have closed or replaced the descriptor without telling Python."""
        with suppress(OSError):
            return os.fstat(self.socket.fileno()).st_ino == self.inode
        return False

    def send_probe(self) -> None:
        """Sends as many of the probe's messages as the socket takes."""
        s, flags = self.socket, MSG_DONTWAIT | MSG_NOSIGNAL
        with suppress(OSError):
            if s.type == SOCK_STREAM:
                s.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
            for _ in range(PROBE_MESSAGES):
                s.sendto(b"probe", flags, self.to) if self.to else s.send(b"probe", flags)

    def discard_unread(self) -> None:
        with suppress(OSError):
            while self.socket.recv(99, MSG_DONTWAIT):
                pass

    def read_probe(self) -> None:
        with suppress(OSError):
            for _ in range(PROBE_MESSAGES):
                ready(self.socket, limit=QUIET)
                self.socket.recv(99, MSG_DONTWAIT)


class Ending(Channel):
    """The part of a half that keeps track of its warmed sockets."""

    def __init__(self, role: str, directory: str) -> None:
        super().__init__(role, directory)
        self._warmed: dict[int, Warmed] = {}

    def keep(self, sockets: tuple[socket, ...], to: Address | None, one_way: bool) -> None:
        """Notes that these sockets have just been warmed up."""
        inodes = [os.fstat(s.fileno()).st_ino for s in sockets]
        for s, inode in zip(sockets, inodes, strict=True):
            self._warmed[inode] = Warmed(s, inode, os.getpid(), to, one_way)
        self._ask_runner("warmed", inodes)

    def account(self) -> None:
        """Has the runner look at this process's warmed sockets now, and lets go of them."""
        self._ask_runner("ending", [each.inode for each in self._own()])
        self._warmed.clear()

    def will_end(self, status: int = 0) -> None:
        """Declares that this half's first process is about to end (128 + N for signal N)."""
        self.account()
        self._announce(f"the {self.role} has finished")
        self.record("end", status)

    def finish(self, probing: bool) -> None:
        """Ends a half whose function has returned. If `probing`, open sockets carry a probe."""
        still_open = [each for each in self._own() if each.is_open()]
        if not self.is_subject:
            self._stand_by(still_open)
        elif probing and still_open:
            self.wait("the peer has finished")
            self._probe_sending([each for each in still_open if each.sends])
            self._probe_receiving([each for each in still_open if not each.sends])
        self.will_end()

    def _stand_by(self, still_open: list[Warmed]) -> None:
        """Keeps the peer's sockets open, since a FIN would race with the runner's look."""
        self._announce("the peer has finished")
        names = "send a probe", "the subject has finished"
        until(lambda: any(map(self.is_posted, names)), POST_PATIENCE)
        if self.is_posted("send a probe"):
            for each in still_open:
                if each.sends and each.one_way:
                    each.send_probe()
        self.wait("the subject has finished")

    def _probe_sending(self, senders: list[Warmed]) -> None:
        for each in senders:
            before = kernel_packets(SENT)
            each.send_probe()
            self.record("probe", [each.inode, kernel_packets(SENT) - before])

    def _probe_receiving(self, receivers: list[Warmed]) -> None:
        for each in receivers:
            each.discard_unread()
        if receivers:
            self._announce("send a probe")
        for each in receivers:
            # Linux counts a datagram when it is read.
            before = kernel_packets(RECEIVED)
            each.read_probe()
            self.record("probe", [each.inode, kernel_packets(RECEIVED) - before])

    def _announce(self, name: str) -> None:
        """Posts the name, unless another process of this half has."""
        with suppress(FileExistsError):
            self.post(name)

    def _own(self) -> list[Warmed]:
        return [each for each in self._warmed.values() if each.pid == os.getpid()]

    def _ask_runner(self, kind: str, inodes: list[int]) -> None:
        requests = f"{self.dir}/{self.role}.requests"
        if inodes and os.path.exists(requests):
            reply = f"reply {os.getpid()} {time.monotonic_ns()}"
            with open(requests, "w") as fifo:
                fifo.write(json.dumps([kind, os.getpid(), inodes, reply]) + "\n")
            self.wait(reply)
