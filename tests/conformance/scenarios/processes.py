"""fork, exec, spawn and the end of a process."""

import ctypes
import os
import signal
import subprocess
from ctypes import c_void_p
from socket import SHUT_WR, create_connection, socket

from support.clib import buffer, c, libc
from support.constants import PORT, SUBJECT
from support.half import Half
from support.processes import gone, reap
from support.readiness import arrived, state
from support.results import until
from support.sockets import tight
from support.transfer import collect, exactly, fill, pattern, to_end


def converse(t: Half, s: socket, *requests: bytes) -> None:
    for request in requests:
        s.sendall(request)
        t.note("reply", exactly(s, len(request)))


def answer(t: Half, s: socket, who: str) -> None:
    s.sendall(t.note(who, exactly(s, 4)).upper())


def outlive(t: Half) -> None:
    s = t.accept(tight)
    pid = int(t.wait("pid"))
    t.note("the subject ended before its data was read", until(lambda: gone(pid)))
    t.expect_pattern(s)


class fork_child_serves:
    """A forked child keeps an accepted connection that its parent closes; its exit sends FIN."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept()

        def serve() -> None:
            t.listener.close()
            t.wait("parent closed")
            answer(t, s, "child")

        child = t.fork(serve)
        s.close()
        t.post("parent closed")
        t.note("status", reap(child))
        answer(t, t.listener.accept()[0], "parent, next connection")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        converse(t, s, b"abcd")
        t.note("ending", to_end(s))
        converse(t, create_connection((SUBJECT, PORT)), b"efgh")


class fork_takes_turns:
    """Parent and child read one stream in turn, and the child's close and exit do not
    disturb it."""

    ends = "shared"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        arrived(s, 12)
        answer(t, s, "parent")

        def take_a_turn() -> None:
            answer(t, s, "child")
            s.close()

        t.note("status", reap(t.fork(take_a_turn)))
        answer(t, s, "parent")
        answer(t, s, "parent")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        converse(t, s, b"aaaabbbbcccc", b"dddd")
        t.note("ending", to_end(s))


class exec_keeps_the_socket:
    """A socket on standard input and output survives exec, with data that was already queued."""

    ends = "stdio"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept()
        arrived(s, 6)
        t.note("before exec", s.recv(2))
        os.dup2(s.fileno(), 0)
        os.dup2(s.fileno(), 1)
        t.will_end()
        os.execvp("cat", ["cat"])

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        s.send(b"..kept")
        t.note("queued", exactly(s, 4))
        converse(t, s, pattern(20000))
        t.call("the close-on-exec listener", socket().connect, (SUBJECT, PORT))
        s.shutdown(SHUT_WR)
        t.note("ending", to_end(s))


class spawn_and_vfork:
    """Children from posix_spawn, vfork and system() can write to a socket and leave the
    parent's intact."""

    ends = "inherited"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        s.send(b"parent\n")
        t.note(
            "posix_spawn",
            reap(
                os.posix_spawnp(
                    "echo",
                    ["echo", "spawned"],
                    os.environ,
                    file_actions=[
                        (os.POSIX_SPAWN_DUP2, s.fileno(), 1),
                        (os.POSIX_SPAWN_CLOSE, s.fileno()),
                    ],
                )
            ),
        )
        t.note("vfork", subprocess.call(["echo", "vforked"], stdout=s.fileno()))
        t.note("system", os.system("true"))
        t.call("children left to wait for", os.waitpid, -1, os.WNOHANG)
        os.write(1, b"not for the socket\n")
        s.send(b"parent\n")
        s.shutdown(SHUT_WR)
        t.note("reply", to_end(s))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("stream", to_end(s))
        s.send(b"bye")
        s.close()


class daemon_keeps_sockets:
    """After daemon() ends the first process, its connection and its listener go on working."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept()
        t.post("pid", os.getpid())
        t.will_end()
        c.daemon(1, 1)
        answer(t, s, "old connection")
        answer(t, t.listener.accept()[0], "new connection")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        pid = int(t.wait("pid"))
        t.note("first process ended", until(lambda: gone(pid)))
        converse(t, s, b"abcd")
        converse(t, create_connection((SUBJECT, PORT)), b"efgh")
        t.note("ending", to_end(s))


class exit_with_unsent_data:
    """exit() returns at once with a full send buffer, and the peer still gets every byte
    and FIN."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight)
        t.post("filled", fill(s))
        t.note("state", state(s))
        t.post("pid", os.getpid())
        t.will_end()
        libc.exit(0)

    @staticmethod
    def peer(t: Half) -> None:
        outlive(t)


class killed_with_unsent_data:
    """After SIGKILL the peer still gets every byte that send accepted, and then FIN."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight)
        t.post("filled", fill(s))
        t.note("state", state(s))
        t.post("pid", os.getpid())
        t.will_end(128 + signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    @staticmethod
    def peer(t: Half) -> None:
        outlive(t)


class popen_inherits:
    """A popen() child reads what was queued on an inherited socket, and the parent carries on."""

    ends = "stdio"

    @staticmethod
    def subject(t: Half) -> None:
        libc.popen.restype, libc.fgets.restype = c_void_p, ctypes.c_char_p
        s = t.connect()
        arrived(s, 13)
        os.dup2(s.fileno(), 0)
        pipe = c.popen(b"read -r line; echo $line; echo child >&0", b"r")
        t.note("child read", c.fgets(buffer(99), 99, pipe))
        t.note("status", c.pclose(pipe))
        answer(t, s, "parent")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(b"one line\nrest")
        t.note("stream", to_end(s))


class datagrams_across_fork:
    """Queued datagrams go to whichever process reads next, once each and in order."""

    ends = "shared"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        t.meet()
        answer(t, s, "parent")
        t.note("status", reap(t.fork(answer, t, s, "child")))
        answer(t, s, "parent")
        answer(t, s, "parent")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        for data in (b"aaaa", b"bbbb", b"cccc"):
            s.send(data)
        t.meet()
        t.note("replies", collect(s, 3))
        converse(t, s, b"dddd")


class datagrams_across_exec:
    """A datagram socket keeps its queue over exec."""

    ends = "stdio"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        t.meet()
        t.note("before exec", s.recv(9))
        os.dup2(s.fileno(), 0)
        os.dup2(s.fileno(), 1)
        t.will_end()
        os.execvp("cat", ["cat"])

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        for data in (b"first", b"second", b"third"):
            s.send(data)
        t.meet()
        t.note("echoed", collect(s, 2))
        s.send(b"")


class immediate_exit_over_ipv6:
    """_exit runs no handlers, yet the peer gets every byte and FIN."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight, v6=True)
        size = fill(s)
        t.note("state", state(s))
        t.post("filled", size)  # only now, since the peer starts to drain the socket
        t.will_end()
        os._exit(0)

    @staticmethod
    def peer(t: Half) -> None:
        t.expect_pattern(t.accept(tight, v6=True))


class terminated_with_unread_data:
    """A process that dies with data unread resets its connection."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept(mapped=True)
        arrived(s, 6)
        t.note("state", state(s))
        t.will_end(128 + signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        s.send(b"unread")
        t.note("ending", to_end(s))
