"""Timestamps of what is sent and received, the error queue, and the count of dropped datagrams."""

import fcntl
import os
import struct
import time
from collections.abc import Callable
from itertools import pairwise
from select import EPOLLET, EPOLLIN
from signal import SIGCONT, SIGSTOP
from socket import (
    IP_ADD_MEMBERSHIP,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPPROTO_TCP,
    IPPROTO_UDP,
    IPV6_RECVPKTINFO,
    MSG_DONTWAIT,
    MSG_EOR,
    MSG_ERRQUEUE,
    MSG_MORE,
    SO_RCVBUF,
    SOCK_STREAM,
    SOL_SOCKET,
    TCP_CORK,
    TCP_INFO,
    TCP_NODELAY,
    TCP_SYNCNT,
    socket,
)

from support.constants import (
    GROUP,
    IP_PKTINFO,
    PEER,
    PORT,
    QUIET,
    SO_TIMESTAMPING,
    SO_TIMESTAMPNS,
    SUBJECT,
    UDP_CORK,
    UDP_SEGMENT,
)
from support.counters import SENT, kernel_packets
from support.half import Half
from support.processes import stat_fields
from support.readiness import events, ready, state, watch
from support.results import outcome, until
from support.sockets import bound, listener, member, option, tight
from support.threads import Blocked
from support.transfer import collect, exactly, pattern

TX_SOFTWARE, RX_SOFTWARE, SOFTWARE, OPT_ID = 1 << 1, 1 << 3, 1 << 4, 1 << 7
TX_SCHED, TX_ACK, OPT_CMSG, OPT_TSONLY, OPT_ID_TCP = 1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 16
NUMBERED = SOFTWARE | OPT_ID | OPT_TSONLY
SO_RXQ_OVFL, TCP_INQ, SIOCGSTAMP, SIOCGSTAMPNS = 40, 36, 0x8906, 0x8907
FAMILIES = {"ipv4": {}, "ipv6": {"v6": True}, "mapped": {"mapped": True}}
Control = tuple[int, int, bytes]


def stamping(flags: int) -> Callable[[socket], object]:
    return option(SOL_SOCKET, SO_TIMESTAMPING, flags)


def asking(flags: int) -> list[Control]:
    return [(SOL_SOCKET, SO_TIMESTAMPING, struct.pack("I", flags))]


def plausible(control: list[Control]) -> list[tuple[int, int, object]]:
    """The control messages, with each time replaced by whether it is of the last few seconds."""

    def times(value: bytes) -> list[bool | None]:
        each = (whole + part / 1e9 for whole, part in struct.iter_unpack("qq", value))
        return [0 <= time.time() - moment < 10 if moment else None for moment in each]

    clocks = (SOL_SOCKET, SO_TIMESTAMPING), (SOL_SOCKET, SO_TIMESTAMPNS)
    return [(a, b, times(value) if (a, b) in clocks else value.hex()) for a, b, value in control]


def has_retransmitted(s: socket) -> bool:
    """Whether it is a connection whose `tcpi_total_retrans` is not 0."""
    return s.type == SOCK_STREAM and any(s.getsockopt(IPPROTO_TCP, TCP_INFO, 104)[100:])


def stamps(s: socket, expected: int, size: int = 2000) -> list[tuple[object, ...]]:
    """The error queue's entries. Headers vary, so only a packet's length and its end are kept."""
    got: list[tuple[object, ...]] = []
    while len(got) < expected and "ERR" in ready(s, 0):
        data, control, flags, source = s.recvmsg(size, 999, MSG_ERRQUEUE)
        entry = len(data), data[-4:], plausible(control), flags, source
        # A segment is stamped each time that it is sent, and a slow peer has it sent again.
        if entry not in got or not has_retransmitted(s):
            got.append(entry)
    return [*got, (outcome(s.recvmsg, size, 999, MSG_ERRQUEUE), state(s))]


def datagrams(family: dict[str, bool]) -> type:
    class Datagrams:
        """Datagrams are stamped and numbered in order, whichever way each of them leaves."""

        ends = "accelerated"

        @staticmethod
        def subject(t: Half) -> None:
            s = t.udp(**family)
            stamping(NUMBERED | TX_SCHED | TX_SOFTWARE)(s)
            edges = watch(s, EPOLLIN | EPOLLET)
            before = kernel_packets(SENT)
            for turn in range(40):
                s.send(pattern(3000 if turn == 20 else 10))
            t.bypassed(kernel_packets(SENT) - before, 40)
            t.note("edges", (events(edges), events(edges, 0)))
            t.note("in a row", stamps(s, 80))

            t.call("too long", s.send, bytes(66000))
            s.send(b"in two ", MSG_MORE)
            s.send(b"pieces")
            s.sendmsg([b"unstamped"], asking(0))
            s.sendmsg([b"once"], asking(TX_SOFTWARE))
            t.call("an invalid request", s.sendmsg, [b"x"], asking(OPT_ID))
            s.sendmsg([pattern(30)], [(IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 10))])
            t.note("unusual sends", stamps(s, 5))

            s.setsockopt(IPPROTO_IP, IP_PKTINFO, 1)
            s.setsockopt(SOL_SOCKET, SO_TIMESTAMPNS, 1)
            if family:
                s.setsockopt(IPPROTO_IPV6, IPV6_RECVPKTINFO, 1)
            for flags, size in (SOFTWARE, 2000), (OPT_CMSG | OPT_ID, 2000), (SOFTWARE, 6):
                stamping(TX_SOFTWARE | flags)(s)
                s.send(b"with its packet")
                t.note(f"flags {flags:#x}", stamps(s, 1, size))
            t.meet()

        @staticmethod
        def peer(t: Half) -> None:
            s = t.udp(option(SOL_SOCKET, SO_RCVBUF, 1 << 20), **family)
            t.meet()
            t.note("received", len(collect(s, 49)))

    return Datagrams


def writes(family: dict[str, bool]) -> type:
    class Writes:
        """A write's last byte is stamped as it is queued, sent and acknowledged."""

        ends = "accelerated"

        @staticmethod
        def subject(t: Half) -> None:
            s = t.connect(option(IPPROTO_TCP, TCP_NODELAY), **family)
            stamping(NUMBERED | TX_SCHED | TX_SOFTWARE | TX_ACK)(s)

            def ask(label: str, expected: int) -> None:
                exactly(s, 1)
                t.note(label, stamps(s, expected))

            for size in 10, 5000:
                s.send(pattern(size))
                ask(f"{size} bytes", 3)
            s.setsockopt(IPPROTO_TCP, TCP_CORK, 1)
            for flags in 0, 0, MSG_EOR, 0:
                s.send(pattern(10), flags)
            s.setsockopt(IPPROTO_TCP, TCP_CORK, 0)
            ask("joined writes", 6)
            s.sendmsg([pattern(10)], asking(TX_ACK))
            ask("by control message", 1)
            stamping(SOFTWARE | TX_SOFTWARE | TX_ACK)(s)
            s.send(pattern(10))
            ask("with its packet", 2)

        @staticmethod
        def peer(t: Half) -> None:
            s = t.accept(**family)
            for size in 10, 5000, 40, 10, 10:
                exactly(s, size)
                s.send(b".")

    return Writes


for kind, addressing in FAMILIES.items():
    globals()[f"datagrams_{kind}"] = datagrams(addressing)
    globals()[f"writes_{kind}"] = writes(addressing)


class unread_stamps_outlive_a_hand_back:
    """The stamps of datagrams stay readable, and show in poll and epoll. Their numbers go on."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(stamping(NUMBERED | TX_SOFTWARE), option(SOL_SOCKET, SO_RCVBUF, 1 << 20))
        t.note("the warm-up's", stamps(s, 300))
        early = watch(s, EPOLLIN)
        for _ in range(3):
            s.send(b"before")
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 1)
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 0)
        late = watch(s, EPOLLIN)
        t.note("ready", (state(s), events(early), events(late)))
        s.send(b"after")
        t.note("stamps", stamps(s, 4))
        t.note("ready", (events(early, 0), events(late, 0)))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()
        t.meet()


class owed_stamps_outlive_a_hand_back:
    """Writes that are unread, unacknowledged or unsent at a hand-back get their stamps, once."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight, option(IPPROTO_TCP, TCP_NODELAY))
        stamping(NUMBERED | TX_SOFTWARE | TX_ACK)(s)
        s.send(b"done")
        exactly(s, 1)
        s.sendmsg([pattern(60_000)], asking(0), MSG_EOR)
        for _ in range(3):
            s.send(b"behind a closed window", MSG_EOR)
        s.sendmsg([b"unstamped"], asking(0))
        s.setsockopt(IPPROTO_TCP, TCP_SYNCNT, 3)
        t.note("unread", stamps(s, 2)[:2])
        t.meet()
        exactly(s, 1)
        t.note("owed", sorted(map(str, stamps(s, 6))))
        stamping(NUMBERED)(s)
        t.warm(s)
        s.sendmsg([b"adopted again"], asking(TX_ACK))
        exactly(s, 1)
        t.note("later", stamps(s, 1))
        s.setsockopt(IPPROTO_TCP, TCP_SYNCNT, 4)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight)
        s.send(exactly(s, 4)[:1])
        t.meet()
        s.send(exactly(s, 60_000 + 3 * 22 + 9)[:1])
        t.warm(s)
        s.send(exactly(s, 13)[:1])
        t.meet()


class blocked_calls_outlive_a_hand_back:
    """Unread stamps neither cut a blocked call short nor make it spin. A write is stamped once."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight, option(IPPROTO_TCP, TCP_NODELAY))
        stamping(NUMBERED | TX_ACK)(s)
        s.sendmsg([pattern(60_000)], asking(TX_ACK), MSG_EOR)
        receive, send = Blocked(s.recv, 9), Blocked(s.send, pattern(1_000_000))
        s.setsockopt(IPPROTO_TCP, TCP_SYNCNT, 3)
        t.meet()
        t.note("sent", send.result())
        t.meet()
        assert receive.ident
        clock = time.pthread_getcpuclockid(receive.ident)
        before = time.clock_gettime(clock)
        time.sleep(0.2)
        t.note("the receive sleeps", time.clock_gettime(clock) - before < 0.03)
        t.meet()
        t.note("received", receive.result())
        t.note("stamps", stamps(s, 2))
        s.setsockopt(IPPROTO_TCP, TCP_SYNCNT, 4)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight)
        t.meet()
        t.note("intact", exactly(s, 1_060_000) == pattern(60_000) + pattern(1_000_000))
        t.meet()
        t.meet()
        s.send(b"done")
        t.meet()


class owed_stamps_outlive_a_stop:
    """Writes that are acknowledged while the process is stopped get their stamps, once."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight, option(IPPROTO_TCP, TCP_NODELAY))
        stamping(NUMBERED | TX_ACK)(s)
        t.post("pid", os.getpid())
        for size in 10, 60_000, 10, 10:
            s.send(pattern(size), MSG_EOR)
        os.kill(os.getpid(), SIGSTOP)
        exactly(s, 1)
        t.note("stamps", stamps(s, 4))
        stamping(0)(s)
        t.warm(s)

    @staticmethod
    def peer(t: Half) -> None:
        s, pid = t.accept(tight), int(t.wait("pid"))
        until(lambda: stat_fields(pid)[0] == "T")
        s.send(exactly(s, 60_030)[:1])
        os.kill(pid, SIGCONT)
        t.warm(s)


class numbers_begin_before_the_adoption:
    """A connection's bytes are counted from the option's setting, with its stamps still unread."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = socket()
        t.meet()
        s.connect((PEER, PORT))
        s.send(b"uncounted")
        stamping(NUMBERED | OPT_ID_TCP)(s)
        s.sendmsg([b"first"], asking(TX_ACK), MSG_EOR)
        t.warm(s)
        s.sendmsg([b"second"], asking(TX_ACK))
        exactly(s, 1)
        t.note("stamps", stamps(s, 2))

    @staticmethod
    def peer(t: Half) -> None:
        server = listener(PEER)
        t.meet()
        s = server.accept()[0]
        exactly(s, 14)
        t.warm(s)
        s.send(exactly(s, 6)[:1])


class received_bytes:
    """A connection's bytes come with their time, ahead of TCP_INQ."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(stamping(SOFTWARE | RX_SOFTWARE), option(IPPROTO_TCP, TCP_INQ))
        for with_nanoseconds in 0, 1:
            s.setsockopt(SOL_SOCKET, SO_TIMESTAMPNS, with_nanoseconds)
            s.send(b"?")
            t.note("read", [plausible(s.recvmsg(2, 999)[1]) for _ in range(2)])

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        for _ in range(2):
            s.send(4 * exactly(s, 1))


def last_stamp(s: socket, request: int = SIOCGSTAMPNS) -> float:
    whole, part = struct.unpack("qq", fcntl.ioctl(s, request, bytes(16)))
    return float(whole + part / (1e9 if request == SIOCGSTAMPNS else 1e6))


class time_of_the_last_datagram:
    """SIOCGSTAMP gives the arrival of the datagram that was read last, by either path."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        t.call("before any", last_stamp, bound("", port=0))
        s = t.udp()
        first = last_stamp(s)
        t.note("first", (0 <= time.time() - first < 10, last_stamp(s) == first))
        t.warm(s)
        t.meet()
        t.meet()
        asked_at, times = time.time(), []
        for _ in range(4):
            s.recv(9999)
            times.append(last_stamp(s))
        t.note("times", [a + QUIET / 2 < b for a, b in pairwise([*times, asked_at])])
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 1)
        t.note("in microseconds", abs(last_stamp(s, SIOCGSTAMP) - times[-1]) < 2e-6)
        t.meet()
        s.recv(9)
        t.note("by the kernel", last_stamp(s) > asked_at)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.warm(t.udp())
        t.meet()
        for size in 1, 3000, 1, 1:
            s.send(bytes(size))
            time.sleep(QUIET)
        t.meet()
        t.meet()
        s.send(b"last")


def drops(control: list[Control]) -> int:
    counts = (value for *kind, value in control if kind == [SOL_SOCKET, SO_RXQ_OVFL])
    return sum(struct.unpack("I", value)[0] for value in counts)


def overflow(group: str | None) -> type:
    class Overflow:
        """SO_RXQ_OVFL counts each datagram that found the buffer full, and no other."""

        ends = "socket_option"

        @staticmethod
        def subject(t: Half) -> None:
            s = bound("", option(SOL_SOCKET, SO_RXQ_OVFL), option(IPPROTO_IP, IP_PKTINFO))
            if group:
                member(s, IP_ADD_MEMBERSHIP)
            t.warm_one_way(s)
            s.setsockopt(SOL_SOCKET, SO_RCVBUF, 20_000)
            t.meet()
            t.meet()
            time.sleep(QUIET)
            kept = []
            while (message := outcome(s.recvmsg, 9, 99, MSG_DONTWAIT)) != "EAGAIN":
                kept.append(drops(message[1]))
            t.note("those that came before any drop", (set(kept), 0 < len(kept) < 400))
            for way in "by the ring", "in fragments", "after a hand-back":
                if way == "after a hand-back":
                    s.setsockopt(IPPROTO_UDP, UDP_CORK, 1)
                    time.sleep(QUIET)
                t.meet()
                control = s.recvmsg(9, 99)[1]
                t.note(way, (len(kept) + drops(control), [kind for *kind, _ in control]))

        @staticmethod
        def peer(t: Half) -> None:
            s, to = bound(PEER), (group or SUBJECT, PORT)
            t.warm_one_way(s, to=to)
            t.meet()
            for _ in range(400):
                s.sendto(bytes(200), to)
            t.meet()
            for size in 1, 3000, 1:
                t.meet()
                s.sendto(bytes(size), to)

    return Overflow


overflow_of_unicast = overflow(None)
overflow_of_a_group = overflow(GROUP)
