"""UDP multicast."""

import struct
from socket import (
    AF_INET6,
    IP_ADD_MEMBERSHIP,
    IP_DROP_MEMBERSHIP,
    IP_MULTICAST_IF,
    IP_MULTICAST_LOOP,
    IP_MULTICAST_TTL,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPV6_JOIN_GROUP,
    IPV6_LEAVE_GROUP,
    IPV6_MULTICAST_IF,
    IPV6_RECVPKTINFO,
    IPV6_V6ONLY,
    SO_REUSEADDR,
    SOL_SOCKET,
    if_nametoindex,
    inet_aton,
    inet_pton,
)

from support.constants import (
    GROUP,
    GROUP2,
    GROUP6,
    IP_ADD_SOURCE_MEMBERSHIP,
    IP_DROP_SOURCE_MEMBERSHIP,
    IP_PKTINFO,
    IP_RECVTTL,
    PEER,
    PEER6,
    PORT,
    SUBJECT,
    SUBJECT6,
)
from support.half import Half
from support.sockets import bound, member, option
from support.transfer import collect

REUSE = option(SOL_SOCKET, SO_REUSEADDR)


def publish(t: Half, *rounds: tuple[str, ...]) -> None:
    """The peer's usual part: warm up GROUP, then send to each round's groups when asked."""
    s = bound(PEER)
    t.warm_one_way(s, to=(GROUP, PORT))
    for n, groups in enumerate(rounds):
        t.meet()
        for group in groups:
            s.sendto(f"{n} to {group}".encode(), (group, PORT))
        t.meet()


def next_round(t: Half) -> None:
    t.meet()
    t.meet()


class join_leave_rejoin:
    """Leaving stops delivery, joining again resumes it, and repeats fail as on the kernel."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound("0.0.0.0")
        member(s, IP_ADD_MEMBERSHIP)
        t.warm_one_way(s)
        t.call("join twice", member, s, IP_ADD_MEMBERSHIP)
        t.call("join a unicast address", member, s, IP_ADD_MEMBERSHIP, PEER)
        t.call("leave", member, s, IP_DROP_MEMBERSHIP)
        t.call("leave twice", member, s, IP_DROP_MEMBERSHIP)
        next_round(t)
        t.note("while out", collect(s, 1))
        member(s, IP_ADD_MEMBERSHIP)
        next_round(t)
        t.note("back in", collect(s, 2))

    @staticmethod
    def peer(t: Half) -> None:
        publish(t, (GROUP, SUBJECT), (GROUP, SUBJECT))


class two_receivers:
    """Two members each get every datagram, bind() filters by group, and one closing spares
    the other."""

    ends = "closed", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        narrow, wide = bound(GROUP, REUSE), bound("0.0.0.0", REUSE)
        member(narrow, IP_ADD_MEMBERSHIP)
        member(wide, IP_ADD_MEMBERSHIP)
        t.warm_one_way(narrow, wide)
        member(narrow, IP_ADD_MEMBERSHIP, GROUP2)
        next_round(t)
        t.note("bound to the group", collect(narrow, 1))
        t.note("wildcard, which hears any group joined on the host", collect(wide, 3))
        narrow.close()
        next_round(t)
        t.note("wildcard alone", collect(wide, 2))

    @staticmethod
    def peer(t: Half) -> None:
        publish(t, (GROUP, GROUP2, SUBJECT), (GROUP, GROUP2, SUBJECT))


class source_specific:
    """Dropping one source of a source-specific join leaves the others; unlisted sources are
    silent."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s, absent = bound(GROUP), "10.77.0.9"
        for source in (PEER, absent):
            member(s, IP_ADD_SOURCE_MEMBERSHIP, GROUP, source)
        t.warm_one_way(s)
        t.call("drop the other source", member, s, IP_DROP_SOURCE_MEMBERSHIP, GROUP, absent)
        next_round(t)
        t.note("sender listed", collect(s, 1))
        member(s, IP_ADD_SOURCE_MEMBERSHIP, GROUP, absent)
        t.call("drop the sender", member, s, IP_DROP_SOURCE_MEMBERSHIP, GROUP, PEER)
        t.call("drop it twice", member, s, IP_DROP_SOURCE_MEMBERSHIP, GROUP, PEER)
        next_round(t)
        t.note("sender not listed", collect(s, 0))

    @staticmethod
    def peer(t: Half) -> None:
        publish(t, (GROUP,), (GROUP,))


class loop_and_ttl:
    """The sender's IP_MULTICAST_LOOP decides what local members hear; TTL and source reach
    the wire."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound("0.0.0.0", option(IPPROTO_IP, IP_MULTICAST_IF, inet_aton(SUBJECT)), port=PORT + 1)
        t.warm_one_way(s, to=(GROUP, PORT))
        local = bound(GROUP)
        member(local, IP_ADD_MEMBERSHIP)
        for loop, ttl in ((1, 1), (0, 5), (1, 7)):
            s.setsockopt(IPPROTO_IP, IP_MULTICAST_LOOP, loop)
            s.setsockopt(IPPROTO_IP, IP_MULTICAST_TTL, ttl)
            s.sendto(b"loop %d ttl %d" % (loop, ttl), (GROUP, PORT))
        t.note("local member", collect(local, 2))

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(GROUP, option(IPPROTO_IP, IP_RECVTTL), option(IPPROTO_IP, IP_PKTINFO))
        member(s, IP_ADD_MEMBERSHIP, via=PEER)
        t.warm_one_way(s)
        for _ in range(3):
            t.call("got", s.recvmsg, 99, 256)


class ipv6_group:
    """An IPv6 member hears its group, with the group as destination, until it leaves."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound("::", option(IPPROTO_IPV6, IPV6_RECVPKTINFO))
        request = inet_pton(AF_INET6, GROUP6) + struct.pack("I", if_nametoindex("wire0"))
        s.setsockopt(IPPROTO_IPV6, IPV6_JOIN_GROUP, request)
        t.warm_one_way(s)
        t.call("as a member", s.recvmsg, 99, 256)
        for _ in range(2):
            t.call("leave", s.setsockopt, IPPROTO_IPV6, IPV6_LEAVE_GROUP, request)
        t.meet()
        t.note("after leaving", collect(s, 1))

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(PEER6, option(IPPROTO_IPV6, IPV6_MULTICAST_IF, if_nametoindex("wire0")))
        t.warm_one_way(s, to=(GROUP6, PORT))
        s.sendto(b"to the group", (GROUP6, PORT))
        t.meet()
        s.sendto(b"to the group", (GROUP6, PORT))
        s.sendto(b"to the host", (SUBJECT6, PORT))


class ipv4_group_on_an_ipv6_socket:
    """As Java does it: IP_ADD_MEMBERSHIP on a dual-stack socket, here before it is bound."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound(
            "::", option(IPPROTO_IPV6, IPV6_V6ONLY, 0), lambda s: member(s, IP_ADD_MEMBERSHIP)
        )
        t.warm_one_way(s)
        next_round(t)
        t.call("got", s.recvfrom, 99)
        member(s, IP_DROP_MEMBERSHIP)
        next_round(t)
        t.note("after leaving", collect(s, 1))

    @staticmethod
    def peer(t: Half) -> None:
        publish(t, (GROUP,), (GROUP, SUBJECT))
