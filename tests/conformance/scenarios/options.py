"""TCP options that change what calls do, or that report on the connection."""

import os
import struct
import time
from select import POLLRDHUP
from socket import (
    IP_TOS,
    IP_TTL,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPPROTO_TCP,
    IPV6_TCLASS,
    IPV6_UNICAST_HOPS,
    MSG_DONTWAIT,
    MSG_MORE,
    MSG_PEEK,
    MSG_WAITALL,
    SHUT_WR,
    SO_ERROR,
    SO_KEEPALIVE,
    SO_MARK,
    SO_OOBINLINE,
    SO_PROTOCOL,
    SO_RCVBUF,
    SO_RCVLOWAT,
    SO_RCVTIMEO,
    SO_REUSEADDR,
    SO_SNDBUF,
    SO_SNDTIMEO,
    SO_TYPE,
    SOL_SOCKET,
    TCP_CONGESTION,
    TCP_CORK,
    TCP_INFO,
    TCP_KEEPCNT,
    TCP_KEEPIDLE,
    TCP_MAXSEG,
    TCP_NODELAY,
    TCP_NOTSENT_LOWAT,
    TCP_SYNCNT,
    TCP_USER_TIMEOUT,
    socket,
)

from support.constants import QUIET, TCP_REPAIR
from support.half import Half
from support.readiness import arrived, ready, state
from support.results import timed
from support.sockets import option, set_timeout, tight
from support.threads import Blocked
from support.transfer import exactly, pattern, to_end

TCP_INQ = 36
HELD = 0.15  # seconds; the kernel lets a corked segment go after 0.2
# Offsets and formats in struct tcp_info.
INFO_FIELDS = {
    "state": (0, "B"),
    "snd_mss": (16, "I"),
    "unacked": (24, "I"),
    "rtt": (68, "I"),
    "snd_cwnd": (80, "I"),
    "bytes_acked": (120, "Q"),
    "bytes_received": (128, "Q"),
    "notsent_bytes": (144, "I"),
    "data_segs_in": (152, "I"),
    "data_segs_out": (156, "I"),
}


def info(s: socket) -> dict[str, int]:
    raw = s.getsockopt(IPPROTO_TCP, TCP_INFO, 256)
    return {name: struct.unpack_from(kind, raw, at)[0] for name, (at, kind) in INFO_FIELDS.items()}


def expect_held(t: Half) -> None:
    s = t.accept()
    t.note("held bytes", exactly(s, 4))
    t.note("held until the ceiling", time.monotonic() - float(t.wait("written at")) > HELD)
    t.meet()
    t.note("the rest", to_end(s))


class cork_holds_small_writes:
    """TCP_CORK holds a small write for 200 ms, and removing it sends at once."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(option(IPPROTO_TCP, TCP_NODELAY))
        s.setsockopt(IPPROTO_TCP, TCP_CORK, 1)
        t.post("written at", time.monotonic())
        s.send(b"held")
        t.meet()
        s.send(b"released")
        s.setsockopt(IPPROTO_TCP, TCP_CORK, 0)
        t.note("unsent", info(s)["notsent_bytes"])
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        expect_held(t)


class more_holds_small_writes:
    """MSG_MORE holds a small write for 200 ms; a plain send or a close releases it."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(option(IPPROTO_TCP, TCP_NODELAY))
        t.post("written at", time.monotonic())
        s.send(b"held", MSG_MORE)
        t.meet()
        s.send(b"one ", MSG_MORE)
        s.send(b"two ")
        t.note("unsent", info(s)["notsent_bytes"])
        s.send(b"three", MSG_MORE)
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        expect_held(t)


class corked_file_responses:
    """As nginx does it: cork, writev, sendfile, uncork, for each response."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept()
        source = os.memfd_create("body")
        os.write(source, pattern(20000))
        for size in (1, 615, 1448, 20000):
            s.recv(9)
            s.setsockopt(IPPROTO_TCP, TCP_CORK, 1)
            t.note(
                "sent",
                (os.writev(s.fileno(), [b"he", b"ad"]), os.sendfile(s.fileno(), source, 0, size)),
            )
            s.setsockopt(IPPROTO_TCP, TCP_CORK, 0)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        for size in (1, 615, 1448, 20000):
            s.send(b"get")
            t.note("response", exactly(s, 4 + size))


class receive_low_water:
    """Below SO_RCVLOWAT poll is silent and recv waits, unless it asks for less or cannot wait."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        s.setsockopt(SOL_SOCKET, SO_RCVLOWAT, 8)
        arrived(s, 5)
        t.note("below", (state(s), s.recv(1), s.recv(99, MSG_PEEK | MSG_DONTWAIT)))
        reader = Blocked(s.recv, 99)
        t.note("reader", reader.result(QUIET))
        t.meet()
        t.note("reader", reader.result())
        t.meet()
        t.note("at the end of the stream", (ready(s), s.recv(99)))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(option(IPPROTO_TCP, TCP_NODELAY))
        for data in (b"12345", b"6789abcd"):
            s.send(data)
            t.meet()
        s.send(b"z")
        s.close()


class send_timeout:
    """With SO_SNDTIMEO a large send comes back short, and later ones fail with EAGAIN, on time."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s, data = t.connect(tight), pattern(1 << 21)
        set_timeout(s, SO_SNDTIMEO, 0.04)
        total, punctuality = timed(0.04, s.send, data)
        t.note("short", (0 < total < len(data), punctuality))
        while isinstance((result := timed(0.04, s.send, data[total:]))[0], int):
            total += result[0]
        t.note("full", result)
        for name in (SO_RCVTIMEO, SO_SNDTIMEO):
            set_timeout(s, name, -1)
        t.call("a negative timeout never waits", s.recv, 1)
        t.post("filled", total)

    @staticmethod
    def peer(t: Half) -> None:
        t.expect_pattern(t.accept(tight))


class info_follows_the_traffic:
    """TCP_INFO counts every byte and segment since the handshake, and can be cut short."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        s.send(pattern(1000))
        exactly(s, 700)
        now = info(s)
        t.note("plausible", (0 < now.pop("rtt") < 1_000_000, now.pop("snd_cwnd") > 0))
        # A slow machine may cause a loss probe, which counts as one more segment.
        t.note("segments", [301 <= now.pop(f"data_segs_{way}") < 320 for way in ("in", "out")])
        t.note("exact", sorted(now.items()))
        t.note("one byte of it", s.getsockopt(IPPROTO_TCP, TCP_INFO, 1))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(exactly(s, 1000)[:700])
        t.meet()


class values_read_back:
    """Options read as they were set, in mid-stream, and nothing else shows on the socket."""

    ends = "socket_option"

    SET = (
        (SOL_SOCKET, SO_KEEPALIVE, 1),
        (IPPROTO_TCP, TCP_KEEPIDLE, 300),
        (IPPROTO_TCP, TCP_KEEPCNT, 3),
        (IPPROTO_TCP, TCP_USER_TIMEOUT, 9000),
        (IPPROTO_TCP, TCP_NOTSENT_LOWAT, 5000),
        (SOL_SOCKET, SO_SNDBUF, 50000),
        (SOL_SOCKET, SO_RCVBUF, 60000),
        (IPPROTO_IP, IP_TOS, 0x10),
    )
    UNTOUCHED = (
        (SOL_SOCKET, SO_REUSEADDR),
        (SOL_SOCKET, SO_TYPE),
        (SOL_SOCKET, SO_PROTOCOL),
        (SOL_SOCKET, SO_ERROR),
        (IPPROTO_TCP, TCP_MAXSEG),
        (IPPROTO_TCP, TCP_REPAIR),
    )

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        for level, name, value in values_read_back.SET:
            s.setsockopt(level, name, value)
        s.setsockopt(IPPROTO_TCP, TCP_CONGESTION, b"reno")
        t.call("a bad value", s.setsockopt, IPPROTO_TCP, TCP_KEEPIDLE, 0)
        for moment in ("open", "shut"):
            asked = values_read_back.SET + values_read_back.UNTOUCHED
            t.note(moment, [s.getsockopt(*entry[:2]) for entry in asked])
            t.note("algorithm", s.getsockopt(IPPROTO_TCP, TCP_CONGESTION, 16))
            if moment == "open":
                s.shutdown(SHUT_WR)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("ending", to_end(s))
        t.meet()


class unchanged_values:
    """Setting options to the values that they have costs a connection nothing."""

    ends = "accelerated", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        common = (SOL_SOCKET, SO_MARK), (SOL_SOCKET, SO_OOBINLINE), (IPPROTO_TCP, TCP_SYNCNT)
        ipv4 = (IPPROTO_IP, IP_TOS), (IPPROTO_IP, IP_TTL)
        ipv6 = (IPPROTO_IPV6, IPV6_TCLASS), (IPPROTO_IPV6, IPV6_UNICAST_HOPS)
        for v6, own in (False, ipv4), (True, ipv6):
            s = t.connect(option(*own[0], 0x28), v6=v6)
            for entry in 2 * (common + own):
                t.call(f"{entry}", s.setsockopt, *entry, t.note("value", s.getsockopt(*entry)))

    @staticmethod
    def peer(t: Half) -> None:
        t.accept()
        t.accept(v6=True)


class bytes_left_to_read:
    """With TCP_INQ each recvmsg tells gRPC how much is left. A FIN counts as a byte."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(option(IPPROTO_TCP, TCP_INQ))
        for size, room, flags in (
            (10, 99, 0),
            (10, 99, MSG_PEEK),
            (10, 18, 0),
            (10, 0, 0),
            (99, 99, 0),
        ):
            arrived(s, 1)
            t.call(f"{size} bytes, room {room}", s.recvmsg, size, room, flags)
        t.call("nothing", s.recvmsg, 9, 99, MSG_DONTWAIT)
        for on in 0, 1:
            s.setsockopt(IPPROTO_TCP, TCP_INQ, on)
            s.send(b"more")
            t.call(f"waiting with the option at {on}", s.recvmsg, 8, 99, MSG_WAITALL)
        t.warm(s)
        s.send(b"last")
        ready(s, POLLRDHUP)
        t.call("before the end", s.recvmsg, 2, 99)
        t.note("the end", [s.recvmsg(9, 99) for _ in range(2)])

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(option(IPPROTO_TCP, TCP_NODELAY))
        s.send(pattern(100))
        for _ in range(2):
            s.send(exactly(s, 4))
            time.sleep(QUIET)
            s.send(b"rest")
        t.warm(s)
        s.send(exactly(s, 4))
        s.close()
