"""Datagrams that wait unread while their socket goes back to the kernel, or to another process."""

import os
import select
import signal
import struct
import sys
from collections.abc import Callable
from resource import RLIMIT_FSIZE, setrlimit
from socket import (
    IP_ADD_MEMBERSHIP,
    IP_RECVTOS,
    IP_TOS,
    IP_TTL,
    IPPROTO_IP,
    IPPROTO_UDP,
    MSG_DONTWAIT,
    SCM_RIGHTS,
    SO_RCVBUF,
    SO_REUSEADDR,
    SO_REUSEPORT,
    SOL_SOCKET,
    recv_fds,
    socket,
    socketpair,
)
from subprocess import PIPE, Popen, check_output
from time import sleep, time

from support.constants import GROUP, PEER, PORT, SO_TIMESTAMP, SUBJECT, UDP_CORK
from support.half import Half
from support.processes import reap, run
from support.readiness import ready
from support.sockets import bound, member, option
from support.transfer import in_order

REUSE = option(SOL_SOCKET, SO_REUSEADDR)
IP_MTU_DISCOVER, IP_PMTUDISC_DONT, IP_RECVTTL = 10, 0, 12
COUNT = 20
# Prints the datagrams that wait on the given descriptor, until none comes for a moment.
READER = """import select, socket, sys
s = socket.socket(fileno=int(sys.argv[1]))
while select.select([s], [], [], 0.05)[0]: print(s.recv(99).decode(), end=" ")"""


def run_a_command(s: socket) -> None:
    s.set_inheritable(True)
    assert os.system("true") == 0


def read_in_a_child(t: Half, s: socket, count: int) -> None:
    def read() -> None:
        t.note("child", [s.recv(99) for _ in range(count)])

    reap(t.fork(read))


def read_in_a_program(t: Half, s: socket, environment: dict[str, str] | None = None) -> None:
    argv = [sys.executable, "-ISc", READER, "0"]
    t.note("program", check_output(argv, stdin=s.fileno(), env=environment))


def pass_to_a_child(t: Half, s: socket) -> None:
    here, there = socketpair()

    def take() -> None:
        s.close()
        t.note("passed", in_order(socket(fileno=recv_fds(there, 1, 1)[1][0]), 2 * COUNT))

    child = t.fork(take)
    here.sendmsg([b"x"], [(SOL_SOCKET, SCM_RIGHTS, struct.pack("i", s.fileno()))])
    reap(child)


def give_up_root(_: Half, s: socket) -> None:
    os.seteuid(65534)
    assert ready(s) == "IN"
    os.seteuid(0)


Step = Callable[[Half, socket], object]
# Each step, with the reason for which it has the socket handed back.
STEPS: dict[str, tuple[Step, str]] = {
    "a_command": (lambda _, s: run_a_command(s), "inherited"),
    "an_option": (lambda _, s: s.setsockopt(IPPROTO_UDP, UDP_CORK, 1), "socket_option"),
    "a_change_of_user": (give_up_root, "namespace"),
    "a_child_reads_some": (lambda t, s: read_in_a_child(t, s, COUNT // 2), "shared"),
    "a_program_reads": (read_in_a_program, "inherited"),
    "passing": (pass_to_a_child, "passed"),
}


def scenario(step: Step, reason: str) -> type:
    class Unread:
        """Unread multicast and unicast datagrams survive the step without a replay. Loopback is
        down, the firewall admits only the wire, and a second socket would notice a replay."""

        ends = reason

        @staticmethod
        def subject(t: Half) -> None:
            run("ip link set lo down")
            run("nft add table ip f ; add chain ip f i { type filter hook input priority 0 ; }")
            run("nft add rule ip f i iifname != wire0 drop")
            neighbour, s = bound(GROUP, REUSE), bound("0.0.0.0", REUSE)
            member(s, IP_ADD_MEMBERSHIP)
            entries = select.epoll()
            entries.register(s, select.EPOLLIN)
            t.warm_one_way(s)
            t.warm_one_way(s)
            in_order(neighbour, 0)
            t.meet()
            t.meet()
            ready(s)
            step(t, s)
            t.meet()
            t.meet()
            got = []
            while entries.poll(0.05):
                got.append(s.recv(99, MSG_DONTWAIT))
            t.note("the rest", got)
            t.note("neighbour", len(in_order(neighbour, 0)))

        @staticmethod
        def peer(t: Half) -> None:
            s, both = bound(PEER), [(GROUP, PORT), (SUBJECT, PORT)]
            for to in both:
                t.warm_one_way(s, to=to)
            for numbers in range(2 * COUNT), range(2 * COUNT, 2 * COUNT + 4):
                t.meet()
                for n in numbers:
                    s.sendto(b"%d" % n, both[n % 2])
                t.meet()

    return Unread


for name, each in STEPS.items():
    globals()[f"outlast_{name}"] = scenario(*each)


def send_a_few(t: Half) -> None:
    s = t.udp()
    for n in range(COUNT):
        s.send(b"%d" % n)
    t.meet()


class reach_a_program_without_the_library:
    """A program that runs without Shunt gets the unread datagrams too."""

    ends = "inherited"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        t.meet()
        ready(s)
        read_in_a_program(t, s, environment={})

    peer = staticmethod(send_a_few)


class from_both_paths_reach_a_program_without_the_library:
    """It gets them in order, although the kernel has joined the long ones and holds those."""

    ends = "inherited", "inherited"

    SIZES = 3000, 99, 99, 3000, 3000, 99, 3000

    @staticmethod
    def subject(t: Half) -> None:
        for v6 in False, True:
            s = t.udp(v6=v6)
            t.meet()
            t.meet()
            ready(s)
            read_in_a_program(t, s, environment={})

    @classmethod
    def peer(cls, t: Half) -> None:
        for v6 in False, True:
            s = t.udp(v6=v6)
            t.meet()
            for number, size in enumerate(cls.SIZES):
                s.send(b"%d" % number * size)
                # A card and the kernel stamp a datagram at different moments.
                sleep(0.02)
            t.meet()


class from_both_paths_keep_their_headers_and_their_room:
    """The kernel's are replayed with their own TTL and TOS, also when they fill half the buffer."""

    ends = "inherited"

    SIZES = 99, 30_000, 99, 99, 30_000, 99
    READER = """import select, socket
s = socket.socket(fileno=0)
while select.select([s], [], [], 0.05)[0]: print(s.recvmsg(9, 99)[:2])"""

    @classmethod
    def subject(cls, t: Half) -> None:
        s = t.udp(option(IPPROTO_IP, IP_RECVTTL), option(IPPROTO_IP, IP_RECVTOS))
        s.setsockopt(SOL_SOCKET, SO_RCVBUF, 90_000)
        t.warm(s)
        t.meet()
        t.meet()
        ready(s)
        argv = [sys.executable, "-ISc", cls.READER]
        t.note("program", check_output(argv, stdin=s.fileno(), env={}))
        t.note("buffer", s.getsockopt(SOL_SOCKET, SO_RCVBUF))

    @classmethod
    def peer(cls, t: Half) -> None:
        s = t.udp()
        t.warm(s)
        t.meet()
        for number, size in enumerate(cls.SIZES):
            s.setsockopt(IPPROTO_IP, IP_TTL, 10 + number)
            s.setsockopt(IPPROTO_IP, IP_TOS, 4 * number)
            s.send(b"%d" % number * size)
            sleep(0.02)
        t.meet()


class of_a_group_from_both_paths_reach_a_program_without_the_library:
    ends = "inherited"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound("0.0.0.0")
        member(s, IP_ADD_MEMBERSHIP)
        t.warm_one_way(s)
        t.meet()
        t.meet()
        ready(s)
        read_in_a_program(t, s, environment={})

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(PEER)
        t.warm_one_way(s, to=(GROUP, PORT))
        t.meet()
        for number, size in enumerate((99, 3000, 99, 99, 3000, 99)):
            s.sendto(b"%d" % number * size, (GROUP, PORT))
            sleep(0.02)
        t.meet()


class keep_their_time_and_their_acceleration:
    """A command changes no timestamp, and the socket is carried again afterwards."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(option(SOL_SOCKET, SO_TIMESTAMP))
        t.meet()
        sleep(0.02)
        before = time()
        run_a_command(s)
        stamps = [struct.unpack("ll", s.recvmsg(99, 99)[1][0][2]) for _ in range(COUNT)]
        t.note("older than the command", all(a + b / 1e6 < before for a, b in stamps))
        t.warm(s)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        for n in range(COUNT):
            s.send(b"%d" % n)
        t.meet()
        t.warm(s)


def forbid_files() -> None:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    setrlimit(RLIMIT_FSIZE, (0, 0))


def daemon(before: Callable[[], object], after: Callable[[], object]) -> type:
    class Daemon:
        """A child that cannot open its parent's files still gets what the parent left unread."""

        ends = "accelerated"

        @staticmethod
        def subject(t: Half) -> None:
            def serve() -> None:
                s = t.udp(option(SOL_SOCKET, SO_TIMESTAMP))
                t.meet()
                ready(s)
                t.account()
                before()
                if os.fork() == 0:
                    after()
                    sleep(0.05)
                    os.write(there, repr(in_order(s, 0)).encode())
                os._exit(0)

            here, there = os.pipe()
            reap(t.fork(serve))
            os.close(there)
            t.note("daemon", os.read(here, 999))

        peer = staticmethod(send_a_few)

    return Daemon


CONFINEMENTS: dict[str, Callable[[], object]] = {
    "setuid": lambda: os.setuid(65534),
    "chroot": lambda: os.chroot("/usr"),
    "a_file_size_limit": forbid_files,
}
for name, confine in CONFINEMENTS.items():
    globals()[f"reach_a_daemon_after_{name}"] = daemon(confine, lambda: None)
    globals()[f"reach_a_daemon_before_{name}"] = daemon(lambda: None, confine)


class show_in_sets_that_the_kernel_serves:
    """Unread datagrams that cannot be replayed still show in nested and exclusive epoll sets."""

    ends = "epoll"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp(option(SOL_SOCKET, SO_TIMESTAMP))
        inner, outer, exclusive = select.epoll(), select.epoll(), select.epoll()
        inner.register(s, select.EPOLLIN)
        t.meet()
        ready(s)
        outer.register(inner, select.EPOLLIN)
        exclusive.register(s, select.EPOLLIN | select.EPOLLEXCLUSIVE)

        def note(step: str) -> None:
            t.note(step, [[e for _, e in each.poll(0)] for each in (inner, outer, exclusive)])

        note("unread")
        inner.modify(s, select.EPOLLPRI)
        note("not asked for")
        inner.modify(s, select.EPOLLIN)
        t.note("first", s.recv(99))
        note("asked for again")
        t.note("the rest", in_order(s, 0))
        note("read")

    peer = staticmethod(send_a_few)


class feed_outlives_a_killed_worker:
    """What arrives between a worker's death and its parent's next call waits in the socket."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound(GROUP)
        member(s, IP_ADD_MEMBERSHIP)

        def work() -> None:
            t.warm_one_way(s)
            sleep(0.2)  # Shunt filters the kernel's copies once the ring has taken over.
            t.account()
            os.kill(os.getpid(), signal.SIGKILL)

        reap(t.fork(work))
        sleep(0.3)
        t.post("dead")
        t.wait("sent")
        t.note("survivor", in_order(s, 0))

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(PEER)
        t.warm_one_way(s, to=(GROUP, PORT))
        t.wait("dead")
        for n in range(COUNT):
            s.sendto(b"%d" % n, (GROUP, PORT))
        t.post("sent")


class feed_starts_to_come_in_fragments:
    """A length that used to come whole is fragmented, and still bypasses the kernel's socket."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = bound(GROUP)
        member(s, IP_ADD_MEMBERSHIP)

        def step(i: int, message: bytes) -> None:
            if i % 10 == 0:
                t.meet()
            assert s.recv(2000) == message * 170, f"message {i} is out of place"

        t.measure(step, 1, s, one_way=True)
        t.note("left over", in_order(s, 0))

    @staticmethod
    def peer(t: Half) -> None:
        s = bound(PEER, option(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT))

        def step(i: int, message: bytes) -> None:
            if i % 10 == 0:
                t.meet()
            if i == 150:
                run("ip link set wire0 mtu 1300")
            s.sendto(message * 170, (GROUP, PORT))

        t.measure(step, 1, s, to=(GROUP, PORT), one_way=True)


def successor(sharing: int, address: str, connects: bool) -> type:
    class Successor:
        """Another program binds the port, and gets the flow that the kernel would give it."""

        ends = "accelerated"

        @staticmethod
        def subject(t: Half) -> None:
            v6 = ":" in address
            s = t.udp(option(SOL_SOCKET, sharing), v6=v6, connected=False)
            code = f"""if True:
                import socket
                s = socket.socket({s.family.value}, socket.SOCK_DGRAM)
                s.setsockopt({SOL_SOCKET}, {sharing}, 1)
                s.bind(("{address}", {PORT}))
                if {connects}: s.connect(("{t.addresses(v6)[1]}", {PORT}))
                s.settimeout(3)
                print(flush=True)
                print([s.recv(9) for _ in range({COUNT})])"""
            with Popen([sys.executable, "-ISc", code], stdout=PIPE, env={}) as new:
                assert new.stdout
                new.stdout.readline()
                sleep(0.3)
                t.meet()
                t.note("successor", new.stdout.read())
            t.note("predecessor", in_order(s, 0))

        @staticmethod
        def peer(t: Half) -> None:
            s = t.udp(v6=":" in address)
            t.meet()
            for n in range(COUNT):
                s.send(b"%d" % n)

    return Successor


successor_takes_the_port = successor(SO_REUSEADDR, SUBJECT, connects=False)
successor_takes_its_own_flow = successor(SO_REUSEPORT, "fd77::1", connects=True)
