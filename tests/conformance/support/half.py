"""Sockets between the two halves, warmed up so that a wrapper has had time to take them over."""

import os
import time
from collections.abc import Callable
from socket import AF_INET, AF_INET6, socket

from support.channel import Channel
from support.constants import PEER, PEER6, PORT, SUBJECT, SUBJECT6
from support.sockets import Setup, bound, listener
from support.transfer import exactly, pattern, to_end

WARM, MEASURED = 300, 200  # messages in a warm-up; how many of the last are measured
SETTLE_AT = 75  # the warm-up message before which a preloaded half pauses
COUNTERS = (
    "Tcp:InSegs",
    "Tcp:OutSegs",
    "Udp:InDatagrams",
    "Udp:OutDatagrams",
    "Udp6InDatagrams",
    "Udp6OutDatagrams",
)

Address = tuple[str, int]


def kernel_packets() -> int:
    """TCP segments and UDP datagrams that this namespace's kernel has handled, IPv4 and IPv6."""
    with open("/proc/net/snmp") as table:
        rows = [line.split() for line in table]
    count = {
        names[0] + name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=False)
    }
    with open("/proc/net/snmp6") as table:
        count.update({name: value for name, value in map(str.split, table)})
    return sum(int(count[key]) for key in COUNTERS)


class Half(Channel):
    """The `t` that subject(t) and peer(t) receive."""

    listener: socket

    def measure(self, step: Callable[[int, bytes], None], packets_per_step: int) -> None:
        for i in range(WARM):
            if i == SETTLE_AT and os.environ.get("LD_PRELOAD"):
                # A library may open its device in the background.
                time.sleep(float(os.environ.get("CONFORMANCE_PAUSE", "0.1")))
            if i == WARM - MEASURED:
                before = kernel_packets()
            step(i, b"warm%04d" % i)
        self.record("warm", [kernel_packets() - before, MEASURED * packets_per_step])
        self.meet()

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
        self.measure(step, 2)
        return s

    def warm_one_way(self, *sockets: socket, to: Address | None = None) -> None:
        """Datagrams in batches: the half that gives `to` sends, the other reads each socket."""

        def step(i: int, message: bytes) -> None:
            if i % 50 == 0:
                self.meet()
            for s in sockets:
                if to:
                    s.sendto(message, to)
                else:
                    got = s.recv(100)
                    assert got == message, f"warm-up message {i} arrived as {got!r}"

        self.measure(step, len(sockets))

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
