"""Seeded random sequences of calls. CONFORMANCE_SEED, any text, chooses other sequences.

Both halves draw the same list of steps. The peer acts only at its own steps, and the subject
waits for their effect, so on the kernel every result depends on the seed alone. The totals stay
well inside the default buffers, so no send is ever short.
"""

import os
import select
from collections.abc import Callable
from functools import partial
from random import Random
from select import EPOLLET, EPOLLONESHOT, POLLIN, POLLOUT, POLLPRI, POLLRDHUP
from socket import (
    IPPROTO_TCP,
    MSG_DONTWAIT,
    MSG_MORE,
    MSG_NOSIGNAL,
    MSG_PEEK,
    MSG_TRUNC,
    MSG_WAITALL,
    SHUT_WR,
    SO_KEEPALIVE,
    SO_RCVLOWAT,
    SOL_SOCKET,
    TCP_CORK,
    TCP_NODELAY,
    socket,
)
from typing import Any

from support.clib import c
from support.constants import PORT
from support.half import Half
from support.messages import Batch
from support.readiness import arrived, mask, pending, ready
from support.results import outcome
from support.sockets import option, so_error
from support.transfer import to_end

STEPS = 240
PEER_SENDS = "peer sends"
ENDINGS = ("peer shuts down", "shutdown")
SIZES = (0, 1, 2, 7, 64, 500, 1400)
POLL_MASKS = (0, POLLIN, POLLOUT, POLLIN | POLLOUT | POLLPRI | POLLRDHUP)


class Calls:
    """The subject's calls that suit any socket. Each picks its arguments and one of two copies."""

    NAMES: tuple[str, ...] = (
        "send",
        "receive",
        "receive",
        "poll",
        "select",
        "count",
        "epoll_ctl",
        "epoll_wait",
        "epoll_wait",
    )
    SEND_FLAGS: tuple[int, ...] = (0, MSG_DONTWAIT, MSG_NOSIGNAL)
    RECEIVE_FLAGS = (0, 0, MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_PEEK | MSG_TRUNC, MSG_WAITALL)

    def __init__(self, s: socket, random: Random) -> None:
        s.setblocking(False)
        self.copies, self.ep, self.random = (s, s.dup()), select.epoll(), random
        self.s = s
        self.epoll_modes = [0, EPOLLONESHOT]

    def take(self, name: str) -> Any:
        self.s = self.random.choice(self.copies)
        return getattr(self, name)()

    def one_of(self, **variants: Callable[[], Any]) -> tuple[str, Any]:
        name = self.random.choice(list(variants))
        return name, outcome(variants[name])

    def send(self) -> tuple[Any, ...]:
        s, flags = self.s, self.random.choice(self.SEND_FLAGS)
        data = self.random.randbytes(self.random.choice(SIZES))
        pieces, batch = [data[:3], b"", data[3:]], Batch([data])
        variants: dict[str, Callable[[], Any]] = {
            "send": lambda: s.send(data, flags),
            "write": lambda: os.write(s.fileno(), data),
            "writev": lambda: os.writev(s.fileno(), pieces),
            "sendmsg": lambda: s.sendmsg(pieces, [], flags),
            "sendmmsg": lambda: c.sendmmsg(s, batch.headers, 1, flags),
        }
        sends = {name: partial(self.transmit, call) for name, call in variants.items()}
        return len(data), flags, *self.one_of(**sends)

    def transmit(self, call: Callable[[], Any]) -> Any:
        return call()

    def receive(self) -> tuple[Any, ...]:
        s, flags = self.s, self.random.choice(self.RECEIVE_FLAGS)
        size = self.random.choice((*SIZES[1:], 9000))
        pieces, space, batch = (
            [bytearray(1), bytearray(0), bytearray(size)],
            bytearray(size),
            Batch([bytes(size)]),
        )
        return (
            size,
            flags,
            *self.one_of(
                recv=lambda: (s.recv_into(space, size, flags), space),
                recvfrom=lambda: (s.recvfrom_into(space, size, flags), space),
                recvmsg=lambda: (s.recvmsg_into(pieces, 64, flags), pieces),
                recvmmsg=lambda: batch.results(c.recvmmsg(s, batch.headers, 1, flags, None)),
                read=lambda: os.read(s.fileno(), size),
                readv=lambda: (os.readv(s.fileno(), pieces), pieces),
            ),
        )

    def poll(self) -> tuple[str, str]:
        want = self.random.choice(POLL_MASKS)
        return mask(want), ready(self.s, want, 0)

    def select(self) -> list[int]:
        return [len(found) for found in select.select([self.s], [self.s], [self.s], 0)]

    def count(self) -> tuple[int, str | int]:
        return pending(self.s), so_error(self.s)

    def epoll_ctl(self) -> tuple[Any, ...]:
        want = self.random.choice(POLL_MASKS) | self.random.choice(self.epoll_modes)
        return (
            self.copies.index(self.s),
            mask(want),
            *self.one_of(
                add=lambda: self.ep.register(self.s, want),
                modify=lambda: self.ep.modify(self.s, want),
                delete=lambda: self.ep.unregister(self.s),
            ),
        )

    def epoll_wait(self) -> list[tuple[bool, str]]:
        return sorted((fd == self.s.fileno(), mask(bits)) for fd, bits in self.ep.poll(0))


class StreamCalls(Calls):
    NAMES = (*Calls.NAMES, "set_option")
    SEND_FLAGS = (*Calls.SEND_FLAGS, MSG_MORE)
    OPTIONS = (
        (IPPROTO_TCP, TCP_NODELAY, (0, 1)),
        (IPPROTO_TCP, TCP_CORK, (0, 1)),
        (SOL_SOCKET, SO_KEEPALIVE, (0, 1)),
        (SOL_SOCKET, SO_RCVLOWAT, (0, 1, 100)),
    )

    def __init__(self, s: socket, random: Random) -> None:
        super().__init__(s, random)
        self.epoll_modes.append(EPOLLET)

    def set_option(self) -> tuple[int, int, int]:
        level, name, values = self.random.choice(self.OPTIONS)
        self.s.setsockopt(level, name, self.random.choice(values))
        return level, name, self.s.getsockopt(level, name)

    def forget_edges(self) -> None:
        """Closing handshakes make edges at moments that the subject cannot wait for."""
        self.ep, self.epoll_modes = select.epoll(), [0, EPOLLONESHOT]


class DatagramCalls(Calls):
    NAMES = (*Calls.NAMES, "sendto")

    def __init__(self, s: socket, random: Random, peer: str) -> None:
        super().__init__(s, random)
        self.peer, self.queued = peer, 0

    def take(self, name: str) -> Any:
        if self.queued:
            ready(self.s)
        return super().take(name)

    def transmit(self, call: Callable[[], Any]) -> Any:
        """A software card stands still while its thread has no core, so it can seem full."""
        try:
            return call()
        except BlockingIOError:
            select.select([], [self.s], [])
            return call()

    def sendto(self) -> Any:
        data = self.random.randbytes(self.random.choice(SIZES))
        return self.transmit(partial(self.s.sendto, data, (self.peer, PORT)))

    def receive(self) -> tuple[Any, ...]:
        _, flags, name, result = description = super().receive()
        peeked = flags & MSG_PEEK and name not in ("read", "readv")
        if result != "EAGAIN" and not peeked:
            self.queued -= 1
        return description


def plan(random: Random, names: tuple[str, ...], count: int) -> list[tuple[str, int]]:
    """Steps, each with the size that the peer sends if it is the peer's."""
    return [(random.choice((*names, PEER_SENDS)), random.choice(SIZES)) for _ in range(count)]


def seeded(name: str) -> Random:
    return Random(name + os.environ.get("CONFORMANCE_SEED", ""))


def play_stream(t: Half, family: str) -> None:
    random = seeded(f"tcp {family}")
    steps = plan(random, StreamCalls.NAMES, STEPS)
    for ending in random.sample(ENDINGS, 2):
        later = plan(random, StreamCalls.NAMES, STEPS // 8)
        steps += [(ending, 0), *(step for step in later if step[0] != PEER_SENDS)]
    opening = t.accept if random.choice((True, False)) == t.is_subject else t.connect
    s = opening(option(IPPROTO_TCP, TCP_NODELAY), v6=family == "ipv6", mapped=family == "mapped")
    (stream_subject if t.is_subject else stream_peer)(t, s, steps, random)


def stream_subject(t: Half, s: socket, steps: list[tuple[str, int]], random: Random) -> None:
    calls = StreamCalls(s, random)
    for number, (name, size) in enumerate(steps):
        if name == PEER_SENDS:
            expected = pending(s) + size
            t.meet()
            arrived(s, expected)
        elif name == "shutdown":
            calls.forget_edges()
            s.shutdown(SHUT_WR)
        elif name in ENDINGS:
            calls.forget_edges()
            t.meet()
            ready(s, POLLRDHUP)
        else:
            t.note(f"{number} {name}", calls.take(name))
    t.note("unread", to_end(s))


def stream_peer(t: Half, s: socket, steps: list[tuple[str, int]], random: Random) -> None:
    for name, size in steps:
        if name == PEER_SENDS:
            t.meet()
            s.sendall(random.randbytes(size))
        elif name == "peer shuts down":
            t.meet()
            s.shutdown(SHUT_WR)
    t.note("stream", to_end(s))


def play_datagrams(t: Half, family: str, connected: bool) -> None:
    random, v6, mapped = seeded(f"udp {family} {connected}"), family == "ipv6", family == "mapped"
    steps = plan(random, DatagramCalls.NAMES, STEPS)
    s = t.udp(v6=v6, mapped=mapped, connected=connected)
    other = t.addresses(v6, mapped)[1]
    if not t.is_subject:
        for name, size in steps:
            if name == PEER_SENDS:
                t.meet()
                s.sendto(random.randbytes(size), (other, PORT))
        t.note("got", list(iter(partial(s.recv, 9999), b"the end")))
        t.meet()
        return
    calls = DatagramCalls(s, random, other)
    for number, (name, _) in enumerate(steps):
        if name == PEER_SENDS:
            t.meet()
            calls.queued += 1
        else:
            t.note(f"{number} {name}", calls.take(name))
    s.sendto(b"the end", (other, PORT))
    t.meet()


def scenario(play: Callable[..., None], ends: str, **arguments: Any) -> type:
    half = partial(play, **arguments)
    return type("Scenario", (), {"subject": half, "peer": half, "ends": ends})


tcp_ipv4 = scenario(play_stream, "closing", family="ipv4")
tcp_ipv6 = scenario(play_stream, "closing", family="ipv6")
tcp_mapped = scenario(play_stream, "closing", family="mapped")
udp_ipv4 = scenario(play_datagrams, "accelerated", family="ipv4", connected=False)
udp_ipv6 = scenario(play_datagrams, "accelerated", family="ipv6", connected=False)
udp_mapped = scenario(play_datagrams, "accelerated", family="mapped", connected=False)
udp_ipv4_connected = scenario(play_datagrams, "accelerated", family="ipv4", connected=True)
udp_ipv6_connected = scenario(play_datagrams, "accelerated", family="ipv6", connected=True)
udp_mapped_connected = scenario(play_datagrams, "accelerated", family="mapped", connected=True)
