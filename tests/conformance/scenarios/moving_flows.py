"""UDP flows that move between the kernel and a ring while datagrams are unread or on their way."""

import struct
import time
from pathlib import Path
from socket import (
    AF_INET6,
    IP_ADD_MEMBERSHIP,
    IP_MULTICAST_IF,
    IP_MULTICAST_LOOP,
    IP_OPTIONS,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPPROTO_UDP,
    IPV6_JOIN_GROUP,
    IPV6_MULTICAST_IF,
    SHUT_WR,
    SO_RCVTIMEO,
    SO_REUSEADDR,
    SOL_SOCKET,
    if_nametoindex,
    inet_aton,
    inet_pton,
    socket,
)

from support.constants import (
    GROUP,
    GROUP2,
    GROUP6,
    IP_ADD_SOURCE_MEMBERSHIP,
    IP_PKTINFO,
    PEER,
    PEER6,
    PORT,
    SUBJECT,
)
from support.half import Half
from support.processes import run
from support.readiness import ready
from support.results import outcome
from support.sockets import Setup, bound, member, option, set_timeout
from support.transfer import collect, in_order, pattern

IP_BLOCK_SOURCE, IP_UNBLOCK_SOURCE, IPV6_RECVORIGDSTADDR, UDP_SEGMENT, UDP_GRO = (
    38,
    37,
    74,
    103,
    104,
)
REUSE = option(SOL_SOCKET, SO_REUSEADDR)
OTHER_PEER, FAR_PEER = "10.77.0.3", "10.78.0.2"


def warmed_member(t: Half, *setups: Setup) -> socket:
    s = bound(GROUP, *setups)
    member(s, IP_ADD_MEMBERSHIP)
    t.warm_one_way(s)
    return s


def warmed_publisher(t: Half, source: str = PEER) -> socket:
    s = bound(source)
    t.warm_one_way(s, to=(GROUP, PORT))
    return s


def join6(s: socket, group: str) -> None:
    request = inet_pton(AF_INET6, group) + struct.pack("I", if_nametoindex("wire0"))
    s.setsockopt(IPPROTO_IPV6, IPV6_JOIN_GROUP, request)


def publisher6() -> socket:
    return bound(PEER6, option(IPPROTO_IPV6, IPV6_MULTICAST_IF, if_nametoindex("wire0")))


class unread_multicast_survives_a_hand_back:
    """Unread datagrams stay, and another group's member on the same port gets none of them."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        bystander = bound(GROUP2, REUSE)
        s = warmed_member(t, REUSE, option(IPPROTO_IP, IP_PKTINFO))
        t.meet()
        ready(s)
        outcome(s.shutdown, SHUT_WR)
        t.note("ready", ready(s))
        t.call("first", s.recvmsg, 99, 256)
        t.note("the rest", in_order(s, 9))
        t.note("bystander", collect(bystander, 0))

    @staticmethod
    def peer(t: Half) -> None:
        s = warmed_publisher(t)
        for n in range(10):
            s.sendto(b"%d" % n, (GROUP, PORT))
        t.meet()


class unread_ipv6_multicast_reaches_a_child:
    """A forked child reads what its parent left unread, and none of it returns to the wire."""

    ends = "shared"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound("::", lambda s: join6(s, GROUP6))
        t.warm_one_way(s)
        t.meet()
        ready(s)
        t.fork(lambda: t.post("read", t.note("child", in_order(s, 5))))
        t.wait("read")

    @staticmethod
    def peer(t: Half) -> None:
        s = publisher6()
        t.warm_one_way(s, to=(GROUP6, PORT))
        for n in range(5):
            s.sendto(b"%d" % n, (GROUP6, PORT))
        s.close()
        listener = bound("::", lambda s: join6(s, GROUP6))
        t.meet()
        t.wait("read")
        t.note("back on the wire", collect(listener, 0))


class other_members_hear_no_replay:
    """One member's hand-back gives the others nothing twice."""

    ends = "accelerated", "closing"

    @staticmethod
    def subject(t: Half) -> None:
        first, second = bound(GROUP, REUSE), bound("0.0.0.0", REUSE)
        for s in (first, second):
            member(s, IP_ADD_MEMBERSHIP)
        t.warm_one_way(first, second)
        t.meet()
        ready(second)
        outcome(second.shutdown, SHUT_WR)
        t.note("the other member", in_order(first, 3))

    @staticmethod
    def peer(t: Half) -> None:
        s = warmed_publisher(t)
        for n in range(3):
            s.sendto(b"%d" % n, (GROUP, PORT))
        t.meet()


class multicast_fragments_below_the_mtu:
    """A sender with a smaller MTU fragments datagrams that would have fitted the receiver's."""

    ends = "accelerated"

    SIZES = (10, 900, 1200, 900, 972, 1400, 11, 972, 973, 12)

    @staticmethod
    def subject(t: Half) -> None:
        s = warmed_member(t)
        for _ in multicast_fragments_below_the_mtu.SIZES:
            t.meet()
            t.note("got", in_order(s, 1))

    @staticmethod
    def peer(t: Half) -> None:
        run("ip link set wire0 mtu 1000")
        s = warmed_publisher(t)
        for size in multicast_fragments_below_the_mtu.SIZES:
            t.meet()
            s.sendto(pattern(size), (GROUP, PORT))


class long_multicast_is_bypassed:
    """Datagrams that fill the MTU leave the kernel too."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound(GROUP)
        member(s, IP_ADD_MEMBERSHIP)

        def step(i: int, message: bytes) -> None:
            if i % 5 == 0:
                t.meet()
            assert s.recv(2000) == message * 184, f"message {i} is out of place"

        t.measure(step, 1, s, one_way=True)
        t.note("left over", collect(s, 0))

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(PEER)

        def step(i: int, message: bytes) -> None:
            if i % 5 == 0:
                t.meet()
            s.sendto(message * 184, (GROUP, PORT))

        t.measure(step, 1, s, to=(GROUP, PORT), one_way=True)


class unusual_multicast_comes_once:
    """IP options, and datagrams that the receiver asks to have merged, make no duplicates."""

    ends = "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        s = warmed_member(t)
        t.meet()
        t.note("with IP options", in_order(s, 1))
        s.setsockopt(IPPROTO_UDP, UDP_GRO, 1)
        t.meet()
        t.note("merged or not", b"".join(in_order(s, 1)))

    @staticmethod
    def peer(t: Half) -> None:
        s = warmed_publisher(t)
        s.setsockopt(IPPROTO_IP, IP_OPTIONS, b"\x01" * 4)
        s.sendto(b"options", (GROUP, PORT))
        t.meet()
        s.setsockopt(IPPROTO_IP, IP_OPTIONS, b"")
        s.setsockopt(IPPROTO_UDP, UDP_SEGMENT, 500)
        t.meet()
        s.sendto(pattern(4100), (GROUP, PORT))


class group_moves_under_traffic:
    """A group that moves back and forth loses, repeats and reorders nothing."""

    ends = "accelerated"

    COUNT, BURST = 1400, 100

    @classmethod
    def subject(cls, t: Half) -> None:
        s, got, absent = warmed_member(t), [], "10.77.0.9"
        set_timeout(s, SO_RCVTIMEO, 1)
        for n in range(cls.COUNT):
            if n % cls.BURST == 0:
                t.meet()
            if n % 7 == 0:
                member(s, IP_UNBLOCK_SOURCE if n % 2 else IP_BLOCK_SOURCE, GROUP, absent)
            got.append(outcome(s.recv, 9))
        got += collect(s, 0)
        t.note("out of place", [(n, seen) for n, seen in enumerate(got) if seen != b"%d" % n][:3])
        t.warm_one_way(s)

    @classmethod
    def peer(cls, t: Half) -> None:
        s = warmed_publisher(t)
        for n in range(cls.COUNT):
            if n % cls.BURST == 0:
                t.meet()
            s.sendto(b"%d" % n, (GROUP, PORT))
        t.warm_one_way(s, to=(GROUP, PORT))


class source_join_narrows_a_plain_one:
    """Naming a source for a group that was joined for all of them silences the others."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = warmed_member(t)
        member(s, IP_ADD_SOURCE_MEMBERSHIP, GROUP, "10.77.0.9")
        t.meet()
        t.meet()
        t.note("got", collect(s, 0))

    @staticmethod
    def peer(t: Half) -> None:
        s = warmed_publisher(t)
        t.meet()
        s.sendto(b"unlisted", (GROUP, PORT))
        t.meet()


def refuse_after_a_backlog(t: Half, s: socket, refuse: Setup) -> None:
    """Reads a datagram that came before `refuse`, then sees whether its source gets through."""
    t.meet()
    ready(s)
    refuse(s)
    t.note("from before", in_order(s, 1))
    t.meet()
    t.meet()
    t.note("from after", collect(s, 0))


def send_before_and_after(t: Half, s: socket, to: str) -> None:
    for data in (b"before", b"after"):
        s.sendto(data, (to, PORT))
        t.meet()
        if data == b"before":
            t.meet()


class backlog_does_not_undo_connect:
    """An unread datagram from a stranger does not let the stranger in after connect()."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(REUSE, connected=False)
        refuse_after_a_backlog(t, s, lambda s: s.connect((PEER, PORT)))

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()
        send_before_and_after(t, bound(PEER, port=PORT + 1), SUBJECT)


class backlog_does_not_undo_a_block:
    """An unread datagram from a source does not let it in after IP_BLOCK_SOURCE."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = warmed_member(t)
        refuse_after_a_backlog(t, s, lambda s: member(s, IP_BLOCK_SOURCE, GROUP, OTHER_PEER))
        t.warm_one_way(s)

    @staticmethod
    def peer(t: Half) -> None:
        run(f"ip address add {OTHER_PEER}/24 dev wire0")
        s = warmed_publisher(t)
        send_before_and_after(t, bound(OTHER_PEER), GROUP)
        t.warm_one_way(s, to=(GROUP, PORT))


def start_firewall() -> None:
    run("nft add table ip f ; add chain ip f i { type filter hook input priority 0 ; }")
    run("nft add rule ip f i udp sport 9 drop")


class backlog_does_not_undo_the_firewall:
    """An unread datagram from a source does not let it past a new firewall rule."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        start_firewall()
        s = t.udp(connected=False)

        def ban(_: socket) -> None:
            run(f"nft add rule ip f i udp sport {PORT + 1} drop")
            time.sleep(0.2)  # Shunt has 0.1 s to follow a new rule.

        refuse_after_a_backlog(t, s, ban)

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()
        send_before_and_after(t, bound(PEER, port=PORT + 1), SUBJECT)


class firewall_tells_a_publishers_ports_apart:
    """A group's source that the firewall accepts on one port stays refused on another."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        start_firewall()
        s = warmed_member(t)
        t.meet()
        t.note("got", collect(s, 1))

    @staticmethod
    def peer(t: Half) -> None:
        s = warmed_publisher(t)
        bound(PEER, port=9).sendto(b"forbidden", (GROUP, PORT))
        s.sendto(b"allowed", (GROUP, PORT))
        t.meet()


class new_flow_keeps_the_others_in_order:
    """Learning a second source does not let the first one's fragments overtake."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(REUSE, connected=False)
        t.meet()
        t.note("got", in_order(s, 4))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        bound(PEER, port=PORT + 1).sendto(b"newcomer", (SUBJECT, PORT))
        for size in (1, 4000, 2):
            s.send(pattern(size))
        t.meet()


class packet_info_for_an_unroutable_source:
    """IP_PKTINFO offers the interface's address for replies, with no route back to the source."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        for scope in ("all", "wire0"):
            Path(f"/proc/sys/net/ipv4/conf/{scope}/rp_filter").write_text("0")
        s = warmed_member(t, option(IPPROTO_IP, IP_PKTINFO))
        t.call("got", s.recvmsg, 99, 256)

    @staticmethod
    def peer(t: Half) -> None:
        run(f"ip address add {FAR_PEER}/24 dev wire0")
        warmed_publisher(t, FAR_PEER).sendto(b"far", (GROUP, PORT))


class link_scope_group_has_a_scope:
    """The original destination of a link-local group's datagram names the interface."""

    ends = "accelerated"

    GROUP = "ff12::77:1"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound("::", option(IPPROTO_IPV6, IPV6_RECVORIGDSTADDR))
        join6(s, link_scope_group_has_a_scope.GROUP)
        t.warm_one_way(s)
        t.call("got", s.recvmsg, 99, 256)

    @staticmethod
    def peer(t: Half) -> None:
        s, to = publisher6(), (link_scope_group_has_a_scope.GROUP, PORT)
        t.warm_one_way(s, to=to)
        s.sendto(b"scoped", to)


class multicast_interface_outranks_the_bound_address:
    """IP_MULTICAST_IF, given by address, picks the interface of a socket bound to another."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        run("ip address add 10.79.0.1/24 dev lo")
        s = bound(SUBJECT, option(IPPROTO_IP, IP_MULTICAST_LOOP, 0))
        t.warm_one_way(s, to=(GROUP, PORT))
        for address, count in (("10.79.0.1", 5), (SUBJECT, 1)):
            s.setsockopt(IPPROTO_IP, IP_MULTICAST_IF, inet_aton(address))
            for _ in range(count):
                t.call("sent", s.sendto, address.encode(), (GROUP, PORT))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(GROUP)
        member(s, IP_ADD_MEMBERSHIP, via=PEER)
        t.warm_one_way(s)
        t.meet()
        t.note("got", collect(s, 1))
