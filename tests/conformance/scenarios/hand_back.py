"""Connections that return to the kernel at a bad moment, and what they are like afterwards."""

import os
import signal
import struct
import subprocess
import time
from collections.abc import Callable
from select import POLLPRI
from socket import (
    AF_PACKET,
    IPPROTO_IPV6,
    IPPROTO_TCP,
    IPV6_V6ONLY,
    MSG_OOB,
    SHUT_WR,
    SO_RCVBUF,
    SOCK_DGRAM,
    SOCK_STREAM,
    SOL_SOCKET,
    TCP_INFO,
    TCP_MAXSEG,
    TCP_SYNCNT,
    create_connection,
    htons,
    socket,
)

from support.clib import c
from support.constants import PEER, PEER6, PORT, SUBJECT, SUBJECT6
from support.half import Half
from support.processes import reap
from support.readiness import ready
from support.sockets import bound, listener, option
from support.transfer import exactly, pattern, to_end

SYS_LANDLOCK_CREATE_RULESET, SYS_LANDLOCK_RESTRICT_SELF, PR_SET_NO_NEW_PRIVS = 444, 446, 38
LANDLOCK_BIND_AND_CONNECT = 3
ETH_P_IP = 0x800
RTO_AT, BYTES_ACKED_AT = 8, 120  # offsets in struct tcp_info
LAST_WORDS = pattern(5000)
# A link that goes down takes its IPv6 addresses with it, which leaves no route to borrow.
GO_OFFLINE = "ip link set lo down; ip link set wire0 down"
GO_ONLINE = f"ip addr add {SUBJECT6}/64 dev wire0 nodad; ip link set lo up; ip link set wire0 up"


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def sysctl(name: str, value: str) -> None:
    with open(f"/proc/sys/net/ipv4/{name}", "w") as setting:
        setting.write(value)


def nudge(s: socket) -> None:
    """Changes an option that no longer matters, but that only the kernel serves."""
    s.setsockopt(IPPROTO_TCP, TCP_SYNCNT, s.getsockopt(IPPROTO_TCP, TCP_SYNCNT) ^ 1)


def info(s: socket, offset: int, layout: str) -> tuple[int, ...]:
    return struct.unpack_from(layout, s.getsockopt(IPPROTO_TCP, TCP_INFO, 256), offset)


def sandbox() -> None:
    """Forbids the calling thread to bind or connect a TCP socket, with Landlock (Linux 6.7)."""
    rules = struct.pack("QQ", 0, LANDLOCK_BIND_AND_CONNECT)
    ruleset = c.syscall(SYS_LANDLOCK_CREATE_RULESET, rules, len(rules), 0)
    c.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    c.syscall(SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def through_outage(
    t: Half, begin: Callable[[], None], end: str = "true", v6: bool = False
) -> socket:
    """After `begin`, one connection gets an option, one is shut down and one is closed. The first
    then sends urgent data, which only the kernel can, just before the command `end` runs."""
    kept, closed = t.accept(v6=v6), t.warm(t.listener.accept()[0])
    half_closed = t.connect(v6=v6)
    begin()
    t.call("option", nudge, kept)
    t.note("peer", kept.getpeername()[0])
    for s in (kept, half_closed, closed):
        t.call("send", s.send, LAST_WORDS)
    t.call("shutdown", half_closed.shutdown, SHUT_WR)
    t.call("close", closed.close)
    with subprocess.Popen(["sh", "-ec", f"sleep 0.03; {end}"]):
        t.call("urgent", kept.send, b"!", MSG_OOB)
    t.note("farewell", to_end(half_closed))
    t.note("answer", exactly(kept, 2))
    return kept


def beyond_outage(t: Half, v6: bool = False) -> socket:
    kept = t.connect(v6=v6)
    closed = t.warm(create_connection(kept.getpeername()[:2]))
    half_closed = t.accept(v6=v6)
    t.note("kept", exactly(kept, len(LAST_WORDS)))
    t.note("closed", to_end(closed))
    t.note("half closed", to_end(half_closed))
    half_closed.sendall(b"bye")
    half_closed.close()
    t.note("urgent", (ready(kept, POLLPRI), kept.recv(1, MSG_OOB)))
    kept.sendall(b"ok")
    return kept


class ipv6_without_route_or_address:
    """The peer's route is a black hole, and the local address is away."""

    ends = "accelerated", "path_changed", "path_changed"

    @staticmethod
    def subject(t: Half) -> None:
        route, address = f"blackhole {PEER6}", f"{SUBJECT6}/64 dev wire0"
        kept = through_outage(
            t,
            # Shunt has 0.1 s to follow a route. A `shutdown` before that would give its own reason.
            lambda: shell(f"ip route add {route}; ip addr del {address}; sleep 0.2"),
            f"ip addr add {address} nodad; ip route del {route}",
            v6=True,
        )
        t.warm(kept)

    @staticmethod
    def peer(t: Half) -> None:
        t.warm(beyond_outage(t, v6=True))


class every_interface_down:
    """The one outage in which the kernel cannot be made to take a connection."""

    ends = "urgent_data", "closed", "closing"

    @staticmethod
    def subject(t: Half) -> None:
        through_outage(t, lambda: shell(GO_OFFLINE), GO_ONLINE, v6=True)

    @staticmethod
    def peer(t: Half) -> None:
        beyond_outage(t, v6=True)


class sandboxed_later_behind_a_rejecting_firewall:
    """The program forbids itself new connections, and finishes those that it has. The rule would
    answer a replayed segment with a reset, which goes to the real peer."""

    ends = "socket_option", "closed", "closing"

    @staticmethod
    def subject(t: Half) -> None:
        rule = "iif lo ip saddr != 127.0.0.0/8 meta l4proto tcp reject with tcp reset"
        shell(f"nft 'table inet t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'")
        through_outage(t, sandbox)

    peer = staticmethod(beyond_outage)


class sandboxed_from_the_start:
    """The sandbox is older than anything of the wrapper's, and allows only `accept`."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        server = listener(SUBJECT)
        sandbox()
        t.udp()
        s = server.accept()[0]
        for _ in range(300):
            s.sendall(exactly(s, 4))
        t.call("send", s.send, LAST_WORDS)
        t.call("shutdown", s.shutdown, SHUT_WR)
        t.note("ending", to_end(s))

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()
        s = create_connection((SUBJECT, PORT))
        for _ in range(300):
            s.sendall(b"ping")
            exactly(s, 4)
        t.note("ending", to_end(s))
        s.close()


class killed_while_every_interface_is_down:
    """What a program sent before it was killed arrives when the network returns."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        def doomed() -> None:
            s = t.connect(v6=True)
            t.account()
            shell(GO_OFFLINE)
            s.sendall(LAST_WORDS)
            os.kill(os.getpid(), signal.SIGKILL)

        t.note("status", reap(t.fork(doomed)))
        time.sleep(0.05)
        shell(GO_ONLINE)
        t.wait("read")

    @staticmethod
    def peer(t: Half) -> None:
        t.note("stream", to_end(t.accept(v6=True)))
        t.post("read")


class left_to_a_child_while_every_interface_is_down:
    """The parent closes its copy, and the child sends before the network returns."""

    # The device may fail before the kernel has announced that its link is down.
    ends = "path_changed or device_failed"

    @staticmethod
    def subject(t: Half) -> None:
        def heir() -> None:
            t.wait("closed")
            t.call("send", s.send, b"child")

        s = t.connect(v6=True)
        shell(GO_OFFLINE)
        s.sendall(b"parent, ")
        child = t.fork(heir)
        t.call("close", s.close)
        t.post("closed")
        shell(GO_ONLINE)
        t.note("status", reap(child))
        t.wait("read")

    @staticmethod
    def peer(t: Half) -> None:
        t.note("stream", to_end(t.accept(v6=True)))
        t.post("read")


class port_stays_shared_and_fin_echoes_a_timestamp:
    """With a single ephemeral port, other servers can be reached from it, also after a close.
    Every segment with ACK echoes a timestamp of the peer's (RFC 7323)."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        sysctl("ip_local_port_range", "40000 40000")
        s, others = t.connect(), [socket(), socket()]
        nudge(s)
        t.call("beside it", others[0].connect, (PEER, PORT + 1))
        t.warm(s)
        t.meet()
        s.close()
        t.wait("FIN seen")
        t.call("after it", others[1].connect, (PEER, PORT + 2))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        protocol_at, flags_at, echo_at, fin = 9, 33, 48, 1
        servers = [bound(PEER, port=PORT + n, kind=SOCK_STREAM) for n in (1, 2)]
        for server in servers:
            server.listen()
        s = t.warm(t.accept())
        tap = socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_IP))
        t.meet()
        echoes, flags = [], 0
        while not flags & fin:
            packet = tap.recv(2000)
            if packet[protocol_at] == IPPROTO_TCP:
                flags = packet[flags_at]
                echoes.append(packet[echo_at : echo_at + 4])
        t.post("FIN seen")
        t.note("some segment echoes 0", bytes(4) in echoes)
        t.note("ending", to_end(s))
        t.meet()


class measures_carry_on:
    """Byte counts, IPV6_V6ONLY, the segment size for a small window, and a round-trip time without
    timestamps, through hand-backs and adoptions."""

    ends = "socket_option", "socket_option"

    @staticmethod
    def subject(t: Half) -> None:
        server = listener("::", option(IPPROTO_IPV6, IPV6_V6ONLY, 0))
        t.meet()
        for s in (t.warm(server.accept()[0]), t.connect(v6=True)):
            for step in (nudge, t.warm, nudge):
                step(s)
                t.note("acknowledged, received", info(s, BYTES_ACKED_AT, "QQ"))
                t.note("IPv6 only", s.getsockopt(IPPROTO_IPV6, IPV6_V6ONLY))
                t.note("timeout under 0.9 s", info(s, RTO_AT, "I")[0] < 900_000)
                t.note("segment size", s.getsockopt(IPPROTO_TCP, TCP_MAXSEG))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        sysctl("tcp_timestamps", "0")
        t.meet()
        roomy = t.warm(create_connection((SUBJECT6, PORT)))
        tight = t.accept(option(SOL_SOCKET, SO_RCVBUF, 1), v6=True)
        for s in (roomy, tight):
            t.warm(s)
        t.meet()
