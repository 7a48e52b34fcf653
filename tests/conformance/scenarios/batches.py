"""recvmmsg and sendmmsg, when something happens between two of their messages."""

import time
from socket import (
    IPPROTO_IP,
    IPPROTO_TCP,
    IPPROTO_UDP,
    MSG_DONTWAIT,
    MSG_ERRQUEUE,
    MSG_WAITALL,
    SHUT_RD,
    TCP_WINDOW_CLAMP,
    socket,
)

from support.clib import c
from support.constants import IP_RECVERR, MSG_WAITFORONE, QUIET, UDP_CORK
from support.half import Half
from support.messages import Batch
from support.readiness import arrived, state
from support.results import until
from support.sockets import abort, so_error, tight
from support.threads import Blocked
from support.transfer import fill

PIECES = (b"body", b"ta", b"il")


def begin_batch(t: Half, s: socket, batch: Batch, flags: int) -> Blocked:
    """Leaves recvmmsg waiting for its second message."""
    t.meet()
    arrived(s, 4)
    return Blocked(c.recvmmsg, s, batch.headers, len(batch.spaces), flags, None)


def feed(t: Half, reader: Blocked, batch: Batch, piece: bytes) -> None:
    """Has the peer send its next piece, and the reader take it."""
    t.meet()
    t.note("taken", until(lambda: piece in b"".join(space.raw for space in batch.spaces)))
    reader.settle()


def send_pieces(t: Half, s: socket, *later: bytes) -> None:
    for piece in (b"head", *later):
        t.meet()
        s.send(piece)
    t.meet()


class reset_after_a_hand_back:
    """A batch that has moved to the kernel fills its messages, and leaves a reset for later."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s, batch = t.connect(), Batch([bytes(4)] * 4)
        reader = begin_batch(t, s, batch, MSG_WAITALL)
        s.setsockopt(IPPROTO_TCP, TCP_WINDOW_CLAMP, 1 << 20)
        for piece in PIECES:
            feed(t, reader, batch, piece)
        t.meet()
        t.note("messages", batch.results(reader.result()))
        for _ in range(2):
            t.call("recv", s.recv, 99)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        send_pieces(t, s, *PIECES)
        abort(s)


class refusal_after_a_hand_back:
    """A batch that has moved to the kernel leaves ECONNREFUSED for the next call."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s, batch = t.udp(), Batch([bytes(4)] * 4)
        reader = begin_batch(t, s, batch, 0)
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 1)
        feed(t, reader, batch, b"body")
        t.meet()
        t.wait("closed")
        s.send(b"anyone")
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 0)
        t.note("messages", batch.results(reader.result()))
        for _ in range(2):
            t.call("recv", s.recv, 9, MSG_DONTWAIT)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        with t.udp() as s:
            send_pieces(t, s, b"body")
        t.post("closed")
        t.meet()


class signal_between_messages:
    """A handler ends a batch that has moved a message, even with SA_RESTART."""

    ends = "accelerated", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s, batch = t.connect(tight), Batch([bytes(4)] * 3)
        arrived(s, 4)
        full = t.connect(tight, v6=True)
        while fill(full):
            time.sleep(QUIET)
        # An empty message needs no room.
        out = Batch([b"", bytes(1 << 20)])
        with t.ticking(restart=True):
            t.call("received", c.recvmmsg, s, batch.headers, 3, 0, None)
            t.note("sent some", c.sendmmsg(full, out.headers, 2, 0) > 0)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.accept().send(b"head")
        t.accept(tight, v6=True)
        t.meet()


class shutdown_under_a_batch:
    """Only a message that would wait is told of a shutdown, so MSG_WAITFORONE gives one."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s, batch = t.udp(), Batch([bytes(4)] * 3)
        reader = Blocked(c.recvmmsg, s, batch.headers, 3, MSG_WAITFORONE, None)
        s.shutdown(SHUT_RD)
        t.note("messages", batch.results(reader.result()))

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()


class error_queue:
    """One recvmmsg takes all that the error queue has."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s, batch = t.udp(lambda s: s.setsockopt(IPPROTO_IP, IP_RECVERR, 1)), Batch([bytes(8)] * 4)
        t.wait("closed")
        for data in (b"one", b"two", b"three"):
            s.send(data)
            t.note("refused", until(lambda: so_error(s) == "ECONNREFUSED"))
        t.note("errors", batch.results(c.recvmmsg(s, batch.headers, 4, MSG_ERRQUEUE, None)))
        t.note("state", state(s))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.udp().close()
        t.post("closed")
        t.meet()
