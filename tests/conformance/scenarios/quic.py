"""What QUIC stacks ask of a UDP socket: segmentation, merging, and ECN marks."""

import struct
from socket import (
    AF_INET6,
    IP_RECVTOS,
    IP_TOS,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPPROTO_UDP,
    IPV6_PKTINFO,
    IPV6_RECVTCLASS,
    IPV6_TCLASS,
    SO_RCVBUF,
    SOL_SOCKET,
    inet_pton,
    socket,
)

from support.constants import PATIENCE, PORT, QUIET, UDP_CORK, UDP_GRO, UDP_SEGMENT
from support.counters import SENT, kernel_packets
from support.half import Half
from support.readiness import ready
from support.results import outcome
from support.sockets import option
from support.transfer import pattern

ROOMY = option(SOL_SOCKET, SO_RCVBUF, 1 << 20)
FAMILIES = {"ipv4": {}, "ipv6": {"v6": True}, "mapped": {"mapped": True}}
# Each message's length and segment size. The last three are too many, too long and too wide.
MESSAGES = (
    *((12000, 1200), (12001, 1200), (1199, 1200), (1200, 1200), (0, 1200), (1300, 0), (64, 1)),
    *((100, 1), (65000, 1300), (129, 1), (65530, 1400), (4000, 1480)),
)
Control = tuple[int, int, bytes]


def segments(size: int) -> Control:
    return IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", size)


def report_classes(s: socket) -> None:
    s.setsockopt(IPPROTO_IP, IP_RECVTOS, 1)
    if s.family == AF_INET6:
        s.setsockopt(IPPROTO_IPV6, IPV6_RECVTCLASS, 1)


def note_arrivals(t: Half, s: socket) -> None:
    """Notes each datagram's size and control messages up to the one that says "end"."""
    got = []
    while ready(s, limit=PATIENCE) == "IN" and (message := s.recvmsg(1 << 16, 99))[0] != b"end":
        got.append(message)
    t.note("sizes and control messages", [(len(data), control) for data, control, *_ in got])
    t.note("bytes", b"".join(data for data, *_ in got))
    t.meet()


def segmentation(family: dict[str, bool]) -> type:
    class Segmentation:
        """UDP_SEGMENT cuts a send into datagrams, as an option and as a control message."""

        ends = "accelerated"

        @staticmethod
        def subject(t: Half) -> None:
            s = t.udp(**family)
            for as_option in False, True:
                before = kernel_packets(SENT)
                for length, size in MESSAGES:
                    data = pattern(length)
                    s.setsockopt(IPPROTO_UDP, UDP_SEGMENT, size if as_option else 7)
                    control = [] if as_option else [segments(size)]
                    t.call(f"{length} by {size}", s.sendmsg, [data[:1500], data[1500:]], control)
                    s.setsockopt(IPPROTO_UDP, UDP_SEGMENT, 0)
                    s.send(b"end")
                    t.meet()
                t.bypassed(kernel_packets(SENT) - before, 2 * len(MESSAGES) - 3)
            t.call("a size of the wrong width", s.sendmsg, [b"x"], [(*segments(0)[:2], bytes(4))])

        @staticmethod
        def peer(t: Half) -> None:
            s = t.udp(ROOMY, **family)
            for _ in 2 * MESSAGES:
                note_arrivals(t, s)

    return Segmentation


def marks(family: dict[str, bool]) -> type:
    class Marks:
        """The traffic class is set before each send, or goes with it beside the source address."""

        ends = "accelerated"

        @staticmethod
        def subject(t: Half) -> None:
            s = t.udp(connected=False, **family)
            here, there = t.addresses(**{"v6": False, **family})
            name = (IPPROTO_IPV6, IPV6_TCLASS) if "v6" in family else (IPPROTO_IP, IP_TOS)
            source = (
                [(IPPROTO_IPV6, IPV6_PKTINFO, inet_pton(AF_INET6, here) + bytes(4))]
                if family
                else []
            )
            before = kernel_packets(SENT)
            for turn in range(40):
                s.setsockopt(*name, 2 if turn % 4 else 0)
                s.setsockopt(IPPROTO_UDP, UDP_CORK, 0)
                s.sendto(b"by option", (there, PORT))
                control = [*source, (*name, struct.pack("i", 1)), segments(5)]
                s.sendmsg([b"by message"], control, 0, (there, PORT))
            t.bypassed(kernel_packets(SENT) - before, 80)
            t.note(
                "class",
                (s.getsockopt(*name), outcome(s.setsockopt, IPPROTO_IPV6, IPV6_TCLASS, 256)),
            )
            s.sendto(b"end", (there, PORT))
            t.meet()

        @staticmethod
        def peer(t: Half) -> None:
            note_arrivals(t, t.udp(ROOMY, report_classes, connected=False, **family))

    return Marks


class merging_is_asked_for:
    """With UDP_GRO, datagrams that arrive one by one are read one by one."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(option(IPPROTO_UDP, UDP_GRO))
        s.setsockopt(IPPROTO_UDP, UDP_GRO, 1)
        t.meet()
        note_arrivals(t, s)
        t.note("nothing more", ready(s, limit=QUIET))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        t.meet()
        s.sendmsg([pattern(5000)], [segments(1200)])
        s.send(b"end")
        t.meet()


for kind, addressing in FAMILIES.items():
    globals()[f"segmentation_{kind}"] = segmentation(addressing)
    globals()[f"marks_{kind}"] = marks(addressing)
