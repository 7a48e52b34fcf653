"""UDP unicast."""

import fcntl
import os
import select
import struct
import time
from ctypes import c_long
from socket import (
    IP_RECVTOS,
    IP_TOS,
    IP_TTL,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPPROTO_UDP,
    IPV6_HOPLIMIT,
    IPV6_RECVHOPLIMIT,
    IPV6_RECVPKTINFO,
    IPV6_RECVTCLASS,
    IPV6_TCLASS,
    IPV6_UNICAST_HOPS,
    IPV6_V6ONLY,
    MSG_DONTWAIT,
    MSG_MORE,
    MSG_PEEK,
    MSG_TRUNC,
    SO_REUSEPORT,
    SOL_SOCKET,
    socket,
)

from support.clib import buffer, c
from support.constants import (
    IP_PKTINFO,
    IP_RECVTTL,
    MSG_WAITFORONE,
    PATIENCE,
    PEER,
    PEER6,
    PORT,
    QUIET,
    SO_TIMESTAMP,
    SO_TIMESTAMPING,
    SO_TIMESTAMPNS,
    SUBJECT,
    UDP_CORK,
)
from support.half import Half
from support.messages import Batch
from support.readiness import epoll_entries, pending, ready, state
from support.results import outcome
from support.sockets import bound, option, so_error
from support.threads import Blocked
from support.transfer import collect, pattern


class truncation_and_empty:
    """Short reads drop the tail, MSG_TRUNC tells the true size, and empty datagrams count."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        ready(s)
        t.call("FIONREAD is the first size", pending, s)
        t.call("size by peek", c.recv, s, None, 0, MSG_PEEK | MSG_TRUNC)
        t.call("short recvmsg", s.recvmsg, 4)
        t.note("empty one: poll, FIONREAD", (ready(s), pending(s)))
        t.call("empty recvfrom", s.recvfrom, 9)
        t.call("short read with MSG_TRUNC", c.recv, s, buffer(3), 3, MSG_TRUNC)
        t.call("then", s.recv, 9, MSG_DONTWAIT)
        t.call("send empty", s.send, b"")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        for data in (b"0123456789", b"", pattern(700)):
            s.send(data)
        t.note("got", collect(s, 1))


class fragments:
    """Datagrams around the MTU and up to 65507 bytes cross intact; one byte more is refused."""

    ends = "accelerated"

    SIZES = (1471, 1472, 1473, 2952, 2953, 20001, 65507)

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        for size in fragments.SIZES:
            t.note("sent, echoed", (s.send(pattern(size)), s.recv(70000)))
        t.call("too large", s.send, pattern(65508))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        for _ in fragments.SIZES:
            s.send(t.note("got", s.recv(70000))[::-1])


class fragmenting_follows_the_sockets_options:
    """Each mode of path MTU discovery, and IPV6_DONTFRAG, allows a long datagram or not."""

    ends = "accelerated", "accelerated"

    IP_MTU_DISCOVER, IPV6_MTU_DISCOVER, IPV6_DONTFRAG = 10, 23, 62

    @classmethod
    def subject(cls, t: Half) -> None:
        for v6 in False, True:
            s = t.udp(v6=v6)
            option = (
                (IPPROTO_IPV6, cls.IPV6_MTU_DISCOVER) if v6 else (IPPROTO_IP, cls.IP_MTU_DISCOVER)
            )
            changes = [(*option, mode) for mode in (2, 0, 3, 5, 4, 1)]
            changes += [(IPPROTO_IPV6, cls.IPV6_DONTFRAG, on) for on in (1, 0) if v6]
            for change in changes:
                s.setsockopt(*change)
                t.note(f"{change}", [cls.echo(s, size) for size in (1, 1, 4000, 4000, 1)])
            s.send(b"")

    @staticmethod
    def echo(s: socket, size: int) -> object:
        try:
            s.send(pattern(size))
        except OSError as error:
            return error.errno
        return s.recv(9999) == pattern(size)

    @staticmethod
    def peer(t: Half) -> None:
        for v6 in False, True:
            s = t.udp(v6=v6)
            while data := s.recv(9999):
                s.send(data)


class mtu_is_lowered:
    """The very next datagrams, which are now too long, leave in fragments."""

    ends = "accelerated", "accelerated"

    SIOCSIFMTU = 0x8922

    @staticmethod
    def subject(t: Half) -> None:
        sockets = t.udp(), t.udp(v6=True)
        fcntl.ioctl(sockets[0], mtu_is_lowered.SIOCSIFMTU, struct.pack("16si20x", b"wire0", 1300))
        t.note("sent", [s.send(pattern(1400)) for s in sockets * 3])
        t.post("sent")
        for s in sockets:
            t.warm(s)

    @staticmethod
    def peer(t: Half) -> None:
        sockets = t.udp(), t.udp(v6=True)
        t.wait("sent")
        for s in sockets:
            t.note("got", collect(s, 3))
        for s in sockets:
            t.warm(s)


class port_unreachable:
    """ICMP port unreachable reaches a connected socket as POLLERR and one ECONNREFUSED."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        t.wait("closed")
        t.call("send", s.send, b"anyone")
        t.note("poll", ready(s))
        t.call("recv", s.recv, 9, MSG_DONTWAIT)
        t.call("recv", s.recv, 9, MSG_DONTWAIT)
        reader = Blocked(s.recv, 9)
        s.send(b"again")
        t.note("blocked recv", reader.result())
        t.note("state, SO_ERROR", (state(s), so_error(s)))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.udp().close()
        t.post("closed")
        t.meet()


class batches:
    """recvmmsg sets flags per message, honours MSG_WAITFORONE, and times out only on an arrival."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        out = Batch([b"a", b"", pattern(900)])
        t.call("sendmmsg", c.sendmmsg, s, out.headers, 3, 0)
        b = Batch([bytes(8)] * 3)
        t.note("three", b.results(c.recvmmsg(s, b.headers, 3, 0, None)))
        t.call("none", c.recvmmsg, s, b.headers, 3, MSG_DONTWAIT, None)
        t.meet()
        t.note("wait for one", b.results(c.recvmmsg(s, b.headers, 3, MSG_WAITFORONE, None)))
        reader = Blocked(c.recvmmsg, s, b.headers, 3, 0, (c_long * 2)(0, 1000000))
        t.note("past its timeout", reader.result(QUIET))
        t.meet()
        t.note("after an arrival", reader.result())

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        t.note("got", [s.recv(999) for _ in range(3)])
        for data in (b"fits", b"does not fit", b"fits too"):
            s.send(data)
        for data in (b"one", b"late"):
            t.meet()
            s.send(data)


class ancillary_data:
    """IP_PKTINFO, TTL, TOS and SO_TIMESTAMP arrive as control messages; no room gives
    MSG_CTRUNC."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(
            *(option(IPPROTO_IP, o) for o in (IP_PKTINFO, IP_RECVTTL, IP_RECVTOS)),
            option(SOL_SOCKET, SO_TIMESTAMP),
            connected=False,
        )
        before = time.time()
        t.meet()
        data, control, flags, source = s.recvmsg(99, 256)
        t.note("message", (data, flags, source))
        for level, kind, value in control:
            if (level, kind) == (SOL_SOCKET, SO_TIMESTAMP):
                seconds, micros = struct.unpack("ll", value)
                value = before - 0.001 <= seconds + micros / 1e6 <= time.time() + 0.001
            t.note(f"control {level}/{kind}", value)
        t.call("no room", s.recvmsg, 99, 0)
        s.sendmsg([b"out"], [(IPPROTO_IP, IP_TTL, struct.pack("i", 9))], 0, (PEER, PORT))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp(
            option(IPPROTO_IP, IP_TTL, 17),
            option(IPPROTO_IP, IP_TOS, 0x28),
            option(IPPROTO_IP, IP_RECVTTL),
        )
        t.meet()
        s.send(b"one")
        s.send(b"two")
        t.call("got", s.recvmsg, 99, 256)


class shared_port:
    """On a shared port a connected socket takes its own flow and SO_REUSEPORT spreads the rest."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        share = option(SOL_SOCKET, SO_REUSEPORT)
        mine = t.udp(share)
        others = [bound(SUBJECT, share) for _ in range(2)]
        t.call("bind without the option", bound, SUBJECT)
        t.meet()
        got: dict[socket, list[bytes]] = {s: [] for s in [mine] + others}
        while readable := select.select(
            list(got), [], [], PATIENCE if sum(map(len, got.values())) < 81 else QUIET
        )[0]:
            for s in readable:
                got[s].append(s.recv(9))
        t.note("connected socket", got[mine])
        a, b = (got[s] for s in others)
        t.note("total, both used, flows split", (len(a + b), bool(a and b), len(set(a) & set(b))))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        t.meet()
        s.send(b"own")
        for flow in range(40):
            with bound(PEER, port=PORT + 1 + flow) as other:
                other.sendto(b"%d" % flow, (SUBJECT, PORT))
                other.sendto(b"%d" % flow, (SUBJECT, PORT))


class ipv6_and_mapped:
    """A dual-stack socket exchanges small and fragmented datagrams with IPv6 and IPv4 peers."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound(
            "::", option(IPPROTO_IPV6, IPV6_V6ONLY, 0), option(IPPROTO_IPV6, IPV6_RECVPKTINFO)
        )
        for there in (PEER6, "::ffff:" + PEER):
            t.warm(s, (there, PORT))
            for size in (5, 9000):
                s.sendto(pattern(size), (there, PORT))
                t.call("echo", s.recvmsg, 9999, 256)

    @staticmethod
    def peer(t: Half) -> None:
        for v6 in (True, False):
            s = t.udp(v6=v6)
            for _ in range(2):
                s.send(t.note("got", s.recv(9999)))


class fragments_keep_their_place:
    """Small and fragmented datagrams of one flow stay in order, in both directions."""

    ends = "accelerated"

    SIZES = (10, 4000, 11, 12, 9000, 3000, 13, 1473, 14)

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        for size in fragments_keep_their_place.SIZES:
            s.send(pattern(size))
        t.meet()
        t.note("sizes", [len(s.recv(9999)) for _ in fragments_keep_their_place.SIZES])

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        got = [s.recv(9999) for _ in fragments_keep_their_place.SIZES]
        t.note("sizes", [len(data) for data in got])
        for data in got:
            s.send(data)
        t.meet()


class fionread_agrees_with_recv_beside_fragments:
    """A short datagram is next, although the fragmented one behind it may be ready sooner."""

    ends = "accelerated"

    ROUNDS = 200

    @classmethod
    def subject(cls, t: Half) -> None:
        s = t.udp()
        sizes = set()
        for _ in range(cls.ROUNDS):
            s.send(b"?")
            select.select([s], [], [])
            sizes.add((pending(s), len(s.recv(9999)), len(s.recv(9999))))
        t.note("FIONREAD, first, second", sorted(sizes))

    @classmethod
    def peer(cls, t: Half) -> None:
        s = t.udp()
        for _ in range(cls.ROUNDS):
            s.recv(1)
            s.send(pattern(10))
            s.send(pattern(3000))


class fragments_keep_their_place_when_no_time_is_reported:
    """SO_TIMESTAMPING without the system's time, as for a card's stamps alone, changes no order."""

    ends = "accelerated"

    RX_HARDWARE, RX_SOFTWARE, RAW_HARDWARE = 1 << 2, 1 << 3, 1 << 6

    @classmethod
    def subject(cls, t: Half) -> None:
        flags = cls.RX_HARDWARE | cls.RX_SOFTWARE | cls.RAW_HARDWARE
        s = t.udp(option(SOL_SOCKET, SO_TIMESTAMPING, flags))
        t.meet()
        t.meet()
        t.note("sizes", [len(s.recv(9999)) for _ in fragments_keep_their_place.SIZES])
        t.note("SO_TIMESTAMPNS", s.getsockopt(SOL_SOCKET, SO_TIMESTAMPNS))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        t.meet()
        for size in fragments_keep_their_place.SIZES:
            s.send(pattern(size))
        t.meet()


class pieces_make_one_datagram:
    """MSG_MORE and UDP_CORK join sends, and an ordinary send completes what was begun."""

    ends = "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        t.note("MSG_MORE", (s.send(b"a", MSG_MORE), s.send(b"b", MSG_MORE), s.send(b"c")))
        with s as original:
            s = original.dup()
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 1)
        t.note("epoll entries left by the closed copy", epoll_entries(s))
        t.note("corked", (s.send(b"d"), os.write(s.fileno(), b"e")))
        s.setsockopt(IPPROTO_UDP, UDP_CORK, 0)
        s.send(b"f")

    @staticmethod
    def peer(t: Half) -> None:
        t.note("got", collect(t.udp(), 3))


class connect_changes_the_source:
    """connect() narrows a socket to one source, moves it to another, and AF_UNSPEC widens it."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(connected=False)
        for port, expected in ((PORT, 1), (PORT + 1, 1), (None, 2)):
            if port:
                s.connect((PEER, port))
            else:
                c.connect(s, bytes(16), 16)
            t.note("peer name, send", (outcome(s.getpeername), outcome(s.send, b"out")))
            t.meet()
            t.note("got", collect(s, expected))

    @staticmethod
    def peer(t: Half) -> None:
        first, second = t.udp(connected=False), bound(PEER, port=PORT + 1)
        for _ in range(3):
            t.meet()
            first.sendto(b"first", (SUBJECT, PORT))
            second.sendto(b"second", (SUBJECT, PORT))
        t.note("got", (collect(first, 1), collect(second, 1)))


class connected_ipv6_control_messages:
    """IPv6 hop limit and traffic class travel both ways, set per socket or per message."""

    ends = "accelerated"

    WANTED = (option(IPPROTO_IPV6, IPV6_RECVHOPLIMIT), option(IPPROTO_IPV6, IPV6_RECVTCLASS))

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(*connected_ipv6_control_messages.WANTED, v6=True)
        s.setsockopt(IPPROTO_IPV6, IPV6_UNICAST_HOPS, 21)
        s.setsockopt(IPPROTO_IPV6, IPV6_TCLASS, 0x48)
        s.send(b"per socket")
        t.call("reply", s.recvmsg, 99, 256)
        s.sendmsg([b"per message"], [(IPPROTO_IPV6, IPV6_HOPLIMIT, struct.pack("i", 3))])

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp(
            *connected_ipv6_control_messages.WANTED,
            option(IPPROTO_IPV6, IPV6_TCLASS, 0x20),
            v6=True,
        )
        t.call("got", s.recvmsg, 99, 256)
        s.send(b"reply")
        t.call("got", s.recvmsg, 99, 256)
