"""Calls that do not pass through a preloaded library's symbols."""

import ctypes
import os
import shutil
import struct
from ctypes import CFUNCTYPE, byref, c_int, c_long, c_ulong, c_void_p
from select import EPOLLIN, epoll
from socket import MSG_DONTWAIT, SHUT_WR, socket, socketpair

from support.clib import buffer, build_handlers, c, libc
from support.constants import PORT, QUIET, SUBJECT
from support.half import Half
from support.readiness import arrived, events, ready, watch
from support.results import outcome, until
from support.sockets import bound, tight
from support.transfer import exactly, fill, to_end

# glibc's first symbol version, and the numbers of io_setup, io_getevents and io_submit.
FIRST_VERSION, IO_SETUP, IO_GETEVENTS, IO_SUBMIT = {
    "x86_64": (b"GLIBC_2.2.5", 206, 208, 209),
    "aarch64": (b"GLIBC_2.17", 0, 4, 2),
}[os.uname().machine]
IOCB_CMD_PWRITE = 1


class libc_by_other_routes:
    """dlsym and dlvsym on libc's handle, and an RTLD_DEEPBIND library, carry a warm-up."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        build_handlers(t.dir, "unseen")
        deep = ctypes.CDLL(shutil.copy(f"{t.dir}/unseen.so", f"{t.dir}/deep.so"), os.RTLD_DEEPBIND)
        handle = ctypes.CDLL("libc.so.6")
        libc.dlvsym.restype = c_void_p
        transfer = CFUNCTYPE(c_long, c_int, c_void_p, c_long, c_int)
        versioned = [
            transfer(libc.dlvsym(c_void_p(handle._handle), name, FIRST_VERSION))
            for name in (b"send", b"recv")
        ]
        routes = [(handle.send, handle.recv), (deep.bound_send, deep.bound_recv), versioned]
        s, space = t.connect(), buffer(8)

        def step(i: int, message: bytes) -> None:
            send, recv = routes[i % len(routes)]
            assert send(s.fileno(), message, 8, 0) == recv(s.fileno(), space, 8, 0) == 8
            assert space.raw == message

        t.meet()
        t.measure(step, 2, s)
        t.note("close", handle.close(s.detach()))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.note("the rest", to_end(t.warm(t.accept())))
        t.meet()


class raw_close_of_a_connection:
    """The peer gets every accepted byte and the end, though another socket has the number."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        raw, (near, far) = build_handlers(t.dir, "unseen"), socketpair()
        s = t.connect(tight, v6=True)
        t.post("filled", fill(s))
        fd = s.detach()
        t.note("replaced", raw.raw_dup3(near.fileno(), fd) == fd)
        t.meet()
        t.meet()
        os.write(fd, b"local")
        t.note("the other socket", far.recv(99))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight, v6=True)
        t.meet()
        t.expect_pattern(s)
        t.meet()


class raw_close_meets_the_peers_fin:
    """Handing the closed socket back must not touch the file that has its number now."""

    ends = "accelerated", "closed"

    @staticmethod
    def subject(t: Half) -> None:
        raw = build_handlers(t.dir, "unseen")
        other, s = t.connect(), t.accept()
        s.send(b"last")
        raw.raw_dup3(other.fileno(), s.detach())
        t.meet()
        t.meet()
        other.send(b"unharmed")
        t.note("the other connection", exactly(other, 5))

    @staticmethod
    def peer(t: Half) -> None:
        other, s = t.accept(), t.connect()
        t.meet()
        s.shutdown(SHUT_WR)
        t.note("stream", to_end(s))
        t.meet()
        t.note("the other connection", exactly(other, 8))
        other.send(b"reply")


class raw_close_of_one_copy:
    """The connection and its epoll entry live on in the other copy."""

    ends = "raw_calls"

    @staticmethod
    def subject(t: Half) -> None:
        raw = build_handlers(t.dir, "unseen")
        s = t.connect()
        ep, copy, fd = watch(s, EPOLLIN), s.dup(), s.detach()
        raw.raw_close(fd)
        r, w = os.pipe()
        os.write(w, b"pipe")
        t.note("same number, its data", (r == fd, os.read(r, 9)))
        t.meet()
        t.note("events, data", (events(ep), copy.recv(9)))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        s.send(b"wire")
        t.note("stream", to_end(s))


class raw_close_of_a_datagram_socket:
    """Its port refuses datagrams, and then serves a new socket."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        raw = build_handlers(t.dir, "unseen")
        raw.raw_close(t.udp().detach())
        t.meet()
        t.meet()
        s = bound(SUBJECT, port=PORT)
        t.meet()
        t.note("the new socket", s.recv(9))

    @staticmethod
    def peer(t: Half) -> None:
        def is_refused() -> bool:
            s.send(b"old")
            return ready(s, 0, QUIET) == "ERR"

        s = t.udp()
        t.meet()
        t.note("refused", until(is_refused))
        t.call("error", s.recv, 9)
        t.meet()
        t.meet()
        s.send(b"new")


class raw_close_of_an_epoll_set:
    """A set that gets the number has none of the old one's members."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        raw = build_handlers(t.dir, "unseen")
        s = t.connect()
        old = watch(s, EPOLLIN)
        t.meet()
        t.note("before", events(old))
        raw.raw_close(old.fileno())
        t.note("same number", raw.raw_epoll_create() == old.fileno())
        t.note("emptied", until(lambda: not events(old, 0)))

        closed: epoll = watch(s, EPOLLIN)
        raw.raw_close(closed.fileno())
        with socket() as successor:
            t.note("same number", successor.fileno() == closed.fileno())
            t.note("not a set", outcome(closed.poll, 0))
        t.note("data", s.recv(9))
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        s.send(b"data")
        t.note("stream", to_end(s))


class raw_shutdown:
    """The peer sees the end of the stream, and can still answer."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        raw = build_handlers(t.dir, "unseen")
        s = t.connect()
        s.send(b"question")
        t.note("shutdown", raw.raw_shutdown(s.fileno()))
        t.note("answer", to_end(s))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("question", to_end(s))
        s.send(b"answer")
        s.close()


class raw_fork:
    """No datagram is read twice, and the child's exit leaves the parent's connection alone."""

    ends = "accelerated", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        raw = build_handlers(t.dir, "unseen")
        s, datagrams = t.connect(), t.udp()
        t.meet()
        ready(datagrams)
        child = raw.raw_fork()
        if child == 0:
            libc.exit(outcome(datagrams.recv, 9, MSG_DONTWAIT) == b"once")
        in_child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        t.note("readers", in_child + (outcome(datagrams.recv, 9, MSG_DONTWAIT) == b"once"))
        t.warm(s)

    @staticmethod
    def peer(t: Half) -> None:
        s, datagrams = t.accept(), t.udp()
        t.meet()
        datagrams.send(b"once")
        t.warm(s)


class kernel_aio:
    """A write through io_submit, as libaio makes it, keeps its place in the stream."""

    ends = "async_io"

    @staticmethod
    def subject(t: Half) -> None:
        s, context, data, event = t.connect(), c_ulong(), buffer(b"two "), buffer(32)
        c.syscall(IO_SETUP, 1, byref(context))
        fields = (IOCB_CMD_PWRITE, s.fileno(), ctypes.addressof(data), 4)
        request = buffer(struct.pack("16xH2xIQQ24x", *fields))
        s.send(b"one ")
        t.call(
            "submit", c.syscall, IO_SUBMIT, context, 1, byref(c_void_p(ctypes.addressof(request)))
        )
        c.syscall(IO_GETEVENTS, context, 1, 1, event, None)
        t.note("written", struct.unpack_from("16xq", event.raw))
        s.send(b"three")
        arrived(s, 2)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("stream", exactly(s, 13))
        s.send(b"ok")
