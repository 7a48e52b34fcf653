"""Sockets between the two halves, warmed up so that a wrapper has had time to take them over."""

import os
import time
from collections.abc import Callable
from socket import AF_INET, AF_INET6, SOCK_STREAM, socket

from support.constants import PEER, PEER6, PORT, SUBJECT, SUBJECT6
from support.counters import kernel_packets
from support.ending import Address, Ending
from support.sockets import Setup, bound, listener
from support.transfer import exactly, pattern, to_end

WARM, MEASURED = 300, 200  # messages in a warm-up; how many of the last are measured
FIRST_PAUSED = 16  # before this message, a wrapper is not expected to want the socket
FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.05  # seconds

Step = Callable[[int, bytes], None]


def warm_up(step: Step) -> int:
    """Takes a warm-up's steps, and returns the kernel's count of packets in the measured ones.

    A preloaded library opens its device in the background, and backs off after a hand-back. So
    the early steps get slower and slower for as long as the kernel carries them.
    """
    pause, is_preloaded = FIRST_PAUSE, bool(os.environ.get("LD_PRELOAD"))
    count = kernel_packets()
    for i in range(WARM - MEASURED):
        step(i, b"warm%04d" % i)
        if is_preloaded and i >= FIRST_PAUSED and count != (count := kernel_packets()):
            time.sleep(pause)
            pause = min(1.1 * pause, LONGEST_PAUSE)
    count = kernel_packets()
    for i in range(WARM - MEASURED, WARM):
        step(i, b"warm%04d" % i)
    return kernel_packets() - count


class Half(Ending):
    """The `t` that subject(t) and peer(t) receive."""

    listener: socket

    def measure(
        self,
        step: Step,
        packets_per_step: int,
        *sockets: socket,
        to: Address | None = None,
        one_way: bool = False,
    ) -> None:
        """Warms the sockets up with these steps. `to` and `one_way` are for the final probe."""
        self.record("warm", [warm_up(step), MEASURED * packets_per_step])
        if any(s.type != SOCK_STREAM for s in sockets):
            self.record("datagrams", True)
        self.keep(sockets, to, one_way)
        self.meet()

    def bypassed(self, through_kernel: int, messages: int) -> None:
        """Has the runner judge some messages of the scenario's own, as it does a warm-up's."""
        self.record("warm", [through_kernel, messages])

    def warm(self, s: socket, to: Address | None = None) -> socket:
        """Round trips on the socket, asked by the subject; `to` is for unconnected datagrams."""

        def send(data: bytes) -> None:
            if to:
                s.sendto(data, to)
            else:
                s.sendall(data)

        def step(i: int, message: bytes) -> None:
            if self.is_subject:
                send(message)
            got = exactly(s, len(message))
            assert got == message, f"warm-up message {i} arrived as {got!r}"
            if not self.is_subject:
                send(message)

        self.meet()
        self.measure(step, 2, s, to=to)
        return s

    def warm_one_way(self, *sockets: socket, to: Address | None = None) -> None:
        """Datagrams in batches: the half that gives `to` sends, the other reads each socket."""

        def step(i: int, message: bytes) -> None:
            if i % (5 if i < WARM - MEASURED else 50) == 0:
                self.meet()
            for s in sockets:
                if to:
                    s.sendto(message, to)
                else:
                    got = s.recv(100)
                    assert got == message, f"warm-up message {i} arrived as {got!r}"

        self.measure(step, len(sockets), *sockets, to=to, one_way=True)

    def addresses(self, v6: bool, mapped: bool = False) -> tuple[str, str]:
        """This half's address and the other's. `mapped` gives IPv4 for an AF_INET6 socket."""
        pair = (SUBJECT6, PEER6) if v6 else (SUBJECT, PEER)
        if mapped:
            pair = (f"::ffff:{SUBJECT}", f"::ffff:{PEER}")
        return pair if self.is_subject else pair[::-1]

    def accept(self, *setups: Setup, v6: bool = False, mapped: bool = False) -> socket:
        """A warmed connection that the other half makes with connect(); t.listener stays open."""
        self.listener = listener(self.addresses(v6, mapped)[0], *setups)
        self.meet()
        return self.warm(self.listener.accept()[0])

    def connect(self, *setups: Setup, v6: bool = False, mapped: bool = False) -> socket:
        s = socket(AF_INET6 if v6 or mapped else AF_INET)
        for setup in setups:
            setup(s)
        self.meet()
        s.connect((self.addresses(v6, mapped)[1], PORT))
        return self.warm(s)

    def udp(
        self, *setups: Setup, v6: bool = False, mapped: bool = False, connected: bool = True
    ) -> socket:
        """A warmed datagram socket on PORT; both halves call this."""
        here, there = self.addresses(v6, mapped)
        s = bound(here, *setups)
        if connected:
            s.connect((there, PORT))
        return self.warm(s, None if connected else (there, PORT))

    def expect_pattern(self, s: socket) -> None:
        """Reads to the end, and checks it against the count from fill() posted as "filled"."""
        size = int(self.wait("filled"))
        data, ending = to_end(s)
        self.note(
            "bytes missing, content intact, ending",
            (size - len(data), data == pattern(len(data)), ending),
        )
