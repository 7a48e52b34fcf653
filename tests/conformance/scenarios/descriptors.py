"""Copying, passing and closing descriptors, and the less obvious ways into libc."""

import ctypes
import fcntl
import os
import resource
import signal
import struct
from ctypes import c_void_p
from select import EPOLLIN, POLLIN, epoll
from socket import SHUT_WR, create_connection, recv_fds, send_fds, socket, socketpair

from support.clib import buffer, c, c_recv, libc
from support.constants import PEER, PORT, QUIET
from support.half import Half
from support.processes import reap
from support.readiness import arrived, events, ready, state, watch
from support.results import outcome
from support.threads import Blocked
from support.transfer import exactly, to_end

SYS_PIDFD_GETFD = 438


def greet_and_listen(t: Half, greeting: bytes) -> None:
    s = t.accept()
    s.sendall(greeting)
    t.note("stream", to_end(s))
    t.meet()


class copies_share_one_socket:
    """dup and F_DUPFD (past 1024) share data and O_NONBLOCK; only the last close sends FIN."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        s = t.connect()
        low, high = c.dup(s), c.fcntl64(s, fcntl.F_DUPFD, 3000)
        t.note("high number, epoll", (high, events(watch(high, EPOLLIN))))
        arrived(s, 6)
        t.note("in turn", (os.read(low, 2), s.recv(2), os.read(high, 2)))
        c.fcntl64(high, fcntl.F_SETFL, os.O_NONBLOCK)
        t.call("read on another copy", os.read, low, 9)
        t.note("inheritable", [os.get_inheritable(fd) for fd in (s.fileno(), low, high)])
        for fd, word in ((s.detach(), b"one "), (low, b"two "), (high, b"three")):
            os.write(fd, word)
            os.close(fd)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        greet_and_listen(t, b"aabbcc")


class copied_through_a_pidfd:
    """pidfd_getfd copies an own socket or epoll set, and another process's file of that number."""

    ends = "epoll", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        r, w = os.pipe()
        child = t.fork(lambda: t.wait("taken"))
        s, datagrams = t.connect(), t.udp()
        ep, me, other = watch(s, EPOLLIN), os.pidfd_open(os.getpid()), os.pidfd_open(child)
        t.note("no signal is set", [fcntl.fcntl(it, fcntl.F_GETSIG) for it in (s, ep)])
        os.dup2(s.fileno(), r)
        os.write(w, b"in the pipe")
        t.note("the child's", os.read(c.syscall(SYS_PIDFD_GETFD, other, r, 0), 99))
        t.post("taken")
        t.note("child", reap(child))
        t.meet()
        arrived(s, 4)
        copy = c.syscall(SYS_PIDFD_GETFD, me, s, 0)
        t.note("in turn", (os.read(copy, 2), s.recv(1), os.get_inheritable(copy)))
        t.note("set", events(epoll.fromfd(c.syscall(SYS_PIDFD_GETFD, me, ep, 0))))
        t.note("datagram", os.read(c.syscall(SYS_PIDFD_GETFD, me, datagrams, 0), 9))
        os.write(copy, b"from the copy")
        s.shutdown(SHUT_WR)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s, datagrams = t.accept(), t.udp()
        t.meet()
        s.send(b"aabc")
        datagrams.send(b"whole")
        t.note("stream", to_end(s))
        t.meet()


class dup2_replaces_a_socket:
    """dup2 onto a live socket ends its connection, and the number then means the new file."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        fd, (r, w) = t.connect().detach(), os.pipe()
        t.note("onto itself", (c.dup2(fd, fd) == fd, outcome(c.dup3, fd, fd, 0)))
        t.call("from a bad number", c.dup2, 999, fd)
        os.write(fd, b"to the socket")
        os.dup2(w, fd)
        os.write(fd, b"to the pipe")
        t.note("pipe", (ready(r), os.read(r, 99)))
        t.call("send", c.send, fd, b"x", 1, 0)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        greet_and_listen(t, b"")


class close_range_sweeps:
    """close_range over every other number spares the socket; over the socket, it closes it."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        fd = t.connect().detach()
        if fd > 3:
            c.close_range(3, fd - 1, 0)
        c.close_range(fd + 1, 0xFFFFFFFF, 0)
        t.call("read", os.read, fd, 99)
        t.call("write", os.write, fd, b"survived")
        c.close_range(fd, fd, 0)
        t.call("write after closing", os.write, fd, b"ghost")
        files = [
            os.open(f"{t.dir}/file", os.O_RDWR | os.O_CREAT | os.O_APPEND) for _ in range(3, fd + 1)
        ]
        t.note("number reused", fd in files)
        os.write(fd, b"on disk")
        t.note("file", os.pread(fd, 99, 0))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        greet_and_listen(t, b"hello")


class stdio_on_a_socket:
    """fdopen, fgets, fprintf, dprintf and fclose work, though libc makes their calls internally."""

    ends = "stdio"

    @staticmethod
    def subject(t: Half) -> None:
        libc.fdopen.restype, libc.fgets.restype = c_void_p, ctypes.c_char_p
        fd = t.connect().detach()
        reading, writing = c.fdopen(os.dup(fd), b"r"), c.fdopen(fd, b"w")
        t.note("lines", [c.fgets(buffer(99), 99, reading) for _ in range(2)])
        t.call("dprintf", c.dprintf, fd, b"direct %d;", 1)
        os.write(fd, b"write;")
        t.call("fprintf", c.fprintf, writing, b"buffered %s", b"two")
        t.note("fclose", (c.fclose(reading), c.fclose(writing)))
        t.call("write after fclose", os.write, fd, b"ghost")
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        greet_and_listen(t, b"line one\nline two\n")


class fortified_and_syscall:
    """The _FORTIFY_SOURCE entry points and libc's syscall() see the same stream as recv and
    send."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s, space = t.connect(), buffer(4)
        entry = buffer(struct.pack("ihh", s.fileno(), POLLIN, 0), 8)
        t.call("__poll_chk", getattr(c, "__poll_chk"), entry, 1, 3000, 8)
        t.call("__ppoll_chk", getattr(c, "__ppoll_chk"), entry, 1, struct.pack("ll", 3, 0), None, 8)
        for name, rest in (
            ("__recv_chk", (0,)),
            ("__read_chk", ()),
            ("__recvfrom_chk", (0, None, None)),
        ):
            t.note(name, (getattr(c, name)(s, space, 4, 4, *rest), space.raw))
        read, write = {"x86_64": (0, 1), "aarch64": (63, 64)}[os.uname().machine]
        t.note("syscall read", (c.syscall(read, s, space, 4), space.raw))
        t.note("recv", s.recv(9))
        s.send(b"a")
        t.call("syscall write", c.syscall, write, s, b"b", 1)
        s.send(b"c")
        s.close()
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        greet_and_listen(t, b"1111222233334444rest")


class passed_over_unix_socket:
    """A connection sent with SCM_RIGHTS carries its unread data to a process that never had it."""

    ends = "passed"

    @staticmethod
    def subject(t: Half) -> None:
        near, far = socketpair()

        def receiver() -> None:
            t.wait("sender closed")
            s = socket(fileno=recv_fds(far, 9, 1)[1][0])
            t.note("receiver", (s.recv(99), s.getpeername()))
            s.send(b"from the receiver")

        child = t.fork(receiver)
        s = t.connect()
        t.note("sender", exactly(s, 4))
        send_fds(near, [b"fd"], [s.fileno()])
        s.close()
        t.post("sender closed")
        t.note("child", reap(child))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        greet_and_listen(t, b"headbody")


class close_while_blocked:
    """close() does not wake another thread's recv, which keeps the connection until it returns."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        fd = t.connect().detach()
        reader = Blocked(c_recv, fd)
        t.call("close", os.close, fd)
        t.note("reader", reader.result(QUIET))
        t.meet()
        t.note("reader", reader.result())
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        t.note("still open", state(s))
        s.send(b"late")
        t.note("ending", to_end(s))
        t.meet()


class closefrom_sweeps:
    """closefrom spares lower sockets and ends higher ones, and new sockets work afterwards."""

    ends = "accelerated", "closed"

    @staticmethod
    def subject(t: Half) -> None:
        low = t.udp()
        high = t.connect().detach()
        os.write(high, b"last words")
        libc.closefrom(high)
        t.call("the closed one", os.write, high, b"ghost")
        t.warm(low)
        t.meet()
        t.note("a new one", to_end(create_connection((PEER, PORT))))

    @staticmethod
    def peer(t: Half) -> None:
        low, high = t.udp(), t.accept()
        t.note("stream", to_end(high))
        t.warm(low)
        t.meet()
        with t.listener.accept()[0] as new:
            new.send(b"hello")


class dup2_under_a_blocked_reader:
    """Java's close: dup2 a dead socket over the descriptor, then signal the blocked thread."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        signal.signal(signal.SIGRTMAX - 2, lambda *_: None)
        dead = socketpair()[0]
        fd = t.accept(mapped=True).detach()
        reader = Blocked(c_recv, fd)
        os.dup2(dead.fileno(), fd)
        t.note("after dup2", reader.result(QUIET))
        t.meet()
        t.meet()
        signal.pthread_kill(reader.ident or 0, signal.SIGRTMAX - 2)
        t.note("after the signal", reader.result())
        t.call("the number now", c_recv, fd)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        t.meet()
        t.note("still open", state(s))
        t.meet()
        t.note("ending", to_end(s))
        t.meet()
