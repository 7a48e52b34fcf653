"""Null pointers, impossible lengths and odd flags."""

import ctypes
import select
import struct
import termios
from ctypes import byref, c_int
from socket import (
    AF_INET,
    AF_UNIX,
    MSG_EOR,
    MSG_ERRQUEUE,
    MSG_MORE,
    MSG_NOSIGNAL,
    MSG_OOB,
    MSG_PEEK,
    MSG_WAITALL,
    SO_RCVBUF,
    SO_RCVLOWAT,
    SOL_SOCKET,
    socket,
)

from support.clib import buffer, c
from support.constants import PEER, PORT
from support.half import Half
from support.readiness import arrived, ready
from support.transfer import collect, to_end

IOV_MAX = 1024


def vector(address: int, size: int) -> bytes:
    return struct.pack("Pl", address, size)


def bad_calls(t: Half, s: socket) -> None:
    """Calls that fail without sending or consuming anything."""
    space = buffer(8)
    too_many = vector(ctypes.addressof(space), 1) * (IOV_MAX + 1)
    t.call("send from null", c.send, s, None, 5, 0)
    t.call("write from null", c.write, s, None, 5)
    t.call("writev from null", c.writev, s, vector(0, 5), 1)
    for name in ("writev", "readv"):
        function = getattr(c, name)
        t.call(f"{name}, null vector", function, s, None, 1)
        t.call(f"{name}, no pieces", function, s, None, 0)
        t.call(f"{name}, negative count", function, s, too_many, -1)
        t.call(f"{name}, too many pieces", function, s, too_many, IOV_MAX + 1)
        t.call(f"{name}, negative length", function, s, vector(ctypes.addressof(space), -1), 1)
    for name in ("sendmsg", "recvmsg"):
        t.call(f"{name}, null header", getattr(c, name), s, None, 0)
    t.call("sendmsg, too many pieces", s.sendmsg, [b"x"] * (IOV_MAX + 1))
    t.call("sendmmsg, null headers", c.sendmmsg, s, None, 1, 0)
    t.call("sendto, huge address", c.sendto, s, b"x", 1, 0, bytes(200), 200)
    t.call("read of nothing", c.read, s, None, 0)
    t.call("error queue", s.recv, 9, MSG_ERRQUEUE)
    t.call("FIONREAD to null", c.ioctl, s, termios.FIONREAD, None)
    t.call("getsockopt to null", c.getsockopt, s, SOL_SOCKET, SO_RCVBUF, None, byref(c_int(4)))
    t.call("setsockopt, short value", c.setsockopt, s, SOL_SOCKET, SO_RCVLOWAT, space, 1)
    t.call("shutdown, bad direction", s.shutdown, 7)
    t.call("poll, null entries", c.poll, None, 1, 0)
    t.call("epoll_ctl, null event", c.epoll_ctl, select.epoll(), 1, s, None)


class on_a_stream:
    """Bad calls fail with the kernel's errno, and the stream loses and gains nothing."""

    ends = "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        arrived(s, 4)
        bad_calls(t, s)
        t.call("recv to null", c.recv, s, None, 4, 0)
        t.call("send of nothing", c.send, s, None, 0, 0)
        t.call("flags that mean nothing here", s.send, b"fine", MSG_PEEK | MSG_WAITALL | MSG_EOR)
        t.call("recv", s.recv, 9, MSG_NOSIGNAL | MSG_MORE)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(b"kept")
        t.note("stream", to_end(s))


class on_datagrams:
    """Bad calls fail with the kernel's errno; only a failed copy costs its datagram."""

    ends = "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        ready(s)
        bad_calls(t, s)
        t.call("urgent", s.send, b"x", MSG_OOB)
        t.call("short address", c.sendto, s, b"x", 1, 0, struct.pack("H2x", AF_INET), 4)
        t.call("wrong family", c.sendto, s, b"x", 1, 0, struct.pack("H26x", AF_UNIX), 28)
        t.call("port zero", s.sendto, b"x", (PEER, 0))
        t.call("broadcast without leave", s.sendto, b"x", ("10.77.0.255", PORT))
        t.call("recv to null", c.recv, s, None, 4, 0)
        t.call("recv", s.recv, 9)
        s.send(b"fine")

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        s.send(b"lost")
        s.send(b"kept")
        t.note("got", collect(s, 1))
