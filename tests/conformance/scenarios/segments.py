"""How a stream is cut into segments, and what calls report of the connection."""

import struct
import time
from socket import (
    IPPROTO_TCP,
    MSG_EOR,
    MSG_MORE,
    SO_RCVBUF,
    SO_SNDBUF,
    SOL_SOCKET,
    TCP_CORK,
    TCP_INFO,
    TCP_SYNCNT,
    socket,
)

from support.half import Half
from support.results import outcome, until
from support.sockets import abort, tight
from support.transfer import exactly, fill, pattern

SO_SNDBUFFORCE, SO_RCVBUFFORCE = 32, 33
# Offsets in struct tcp_info.
STATE, RESENT, UNSENT, DATA_SEGMENTS_IN, BUSY_TIME, WINDOW_LIMITED = 0, 100, 144, 152, 168, 176


def info(s: socket, offset: int, kind: str = "I") -> int:
    return int(struct.unpack_from(kind, s.getsockopt(IPPROTO_TCP, TCP_INFO, 256), offset)[0])


class tail_after_msg_more:
    """The acknowledgement of the full segments releases the tail, and so does clearing a cork."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        t.meet()
        t.call("send", s.send, pattern(6000), MSG_MORE)
        s.recv(1)
        t.call("send", s.send, pattern(10), MSG_MORE)
        s.setsockopt(IPPROTO_TCP, TCP_CORK, 0)
        t.note("unsent after clearing the cork", info(s, UNSENT))
        s.recv(1)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        s.recv(1)
        start = time.monotonic()
        exactly(s, 5999)
        t.note("the tail came before the cork's timer", time.monotonic() - start < 0.18)
        s.send(b".")
        exactly(s, 10)
        s.send(b".")


class records_under_a_cork:
    """Bytes written after MSG_EOR start a new segment."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        t.meet()
        s.setsockopt(IPPROTO_TCP, TCP_CORK, 1)
        for flags in MSG_EOR, 0, MSG_EOR, MSG_EOR:
            t.call("send", s.send, pattern(100), flags)
        s.setsockopt(IPPROTO_TCP, TCP_CORK, 0)
        s.recv(1)
        t.post("resent", info(s, RESENT))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        before = info(s, DATA_SEGMENTS_IN)
        t.meet()
        exactly(s, 400)
        segments = info(s, DATA_SEGMENTS_IN) - before
        s.send(b".")
        # A busy machine can cause a tail loss probe, which arrives as one more segment.
        t.note("three segments", 0 <= segments - 3 <= int(t.wait("resent")))


class times_behind_a_closed_window:
    """TCP_INFO counts the time that a sender is busy, and held back by its peer's window."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight)
        before = {offset: info(s, offset, "Q") for offset in (BUSY_TIME, WINDOW_LIMITED)}
        fill(s)
        time.sleep(0.1)
        t.note("grew", [info(s, offset, "Q") - old >= 50_000 for offset, old in before.items()])
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.accept(tight)
        t.meet()


class reset_seen_by_getpeername:
    """TLS libraries call getpeername to learn of a reset, without reading first."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        t.meet()
        t.note("getpeername fails", until(lambda: outcome(s.getpeername) == "ENOTCONN"))
        t.note("state", info(s, STATE, "B"))
        t.note("recv", outcome(s.recv, 1))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        abort(s)


class extreme_buffer_sizes:
    """Forced, huge and negative sizes read back as Linux stores them, also after a hand-back."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()

        def sizes() -> list[int]:
            return [s.getsockopt(SOL_SOCKET, name) for name in (SO_SNDBUF, SO_RCVBUF)]

        for size in 2**31 - 1, 0, -1, 2**30, 2**29 + 1:
            for names in (SO_SNDBUF, SO_RCVBUF), (SO_SNDBUFFORCE, SO_RCVBUFFORCE):
                results = [outcome(s.setsockopt, SOL_SOCKET, name, size) for name in names]
                t.note(f"{names} to {size}", (results, sizes()))
        t.warm(s)
        s.setsockopt(IPPROTO_TCP, TCP_SYNCNT, 3)
        t.note("after another option", sizes())
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        with t.warm(t.accept()):
            t.meet()
