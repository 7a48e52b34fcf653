"""Pointers to memory that is unmapped, protected or cut short."""

import ctypes
import mmap
import os
import select
import signal
import struct
import termios
from collections.abc import Iterator
from socket import (
    AF_INET,
    MSG_DONTWAIT,
    SO_RCVBUF,
    SOCK_DGRAM,
    SOL_SOCKET,
    create_connection,
    create_server,
    socket,
    socketpair,
)

from support.clib import buffer, c, libc
from support.half import Half
from support.results import outcome

PAGE = mmap.PAGESIZE
PROT_NONE = 0
EPOLL_CTL_ADD = 1


def pages(protection: int) -> int:
    """The address of a page with this protection, which follows one that can be written."""
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start: int = c.mmap(None, 2 * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    c.mprotect(start + PAGE, PAGE, protection)
    return start + PAGE


def wild_pointers() -> dict[str, int]:
    protected = pages(PROT_NONE)
    return {"protected": protected, "cut short": protected - 2, "not canonical": 1 << 60}


def message(vectors: int = 0, count: int = 0, name: int = 0, control: int = 0) -> object:
    return buffer(
        struct.pack("PIPNPNiQ", name, name and 16, vectors, count, control, control and 24, 0, 0)
    )


def kernel_sockets() -> Iterator[tuple[str, socket]]:
    """One socket of each kind that is not adopted, with something to read."""
    with create_server(("127.0.0.1", 0)) as server:
        with create_connection(server.getsockname()) as client, server.accept()[0] as accepted:
            client.send(bytes(99))
            yield "tcp", accepted
    with socket(AF_INET, SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.connect(datagrams.getsockname())
        for _ in range(20):
            datagrams.send(bytes(8))
        yield "udp", datagrams
    near, far = socketpair()
    far.send(bytes(99))
    yield "unix", near


def socket_calls(s: socket, wild: int) -> dict[str, object]:
    space, size = buffer(64), buffer(struct.pack("i", 16))
    good = buffer(struct.pack("PN", ctypes.addressof(space), 8))
    bad = buffer(struct.pack("PN", wild, 8))
    good_at, bad_at = ctypes.addressof(good), ctypes.addressof(bad)
    with select.epoll() as poller:
        calls = {
            "connect": (s, wild, 16),
            "sendto": (s, space, 8, 0, wild, 16),
            "writev": (s, wild, 1),
            "readv": (s, wild, 1),
            "sendmsg header": (s, wild, 0),
            "sendmsg vectors": (s, message(wild, 1), 0),
            "sendmsg data": (s, message(bad_at, 1), 0),
            "sendmsg name": (s, message(good_at, 1, name=wild), 0),
            "sendmsg control": (s, message(good_at, 1, control=wild), 0),
            "sendmmsg headers": (s, wild, 2, 0),
            "sendmmsg control": (s, message(good_at, 1, control=wild), 1, 0),
            "recvfrom": (s, space, 1, MSG_DONTWAIT, space, wild),
            "recvmsg header": (s, wild, MSG_DONTWAIT),
            "recvmsg vectors": (s, message(wild, 1), MSG_DONTWAIT),
            "recvmmsg headers": (s, wild, 2, MSG_DONTWAIT, None),
            "recvmmsg timeout": (s, message(good_at, 1), 1, MSG_DONTWAIT, wild),
            "setsockopt": (s, SOL_SOCKET, SO_RCVBUF, wild, 4),
            "getsockopt": (s, SOL_SOCKET, SO_RCVBUF, wild, size),
            "getpeername": (s, space, wild),
            "ioctl FIONREAD": (s, termios.FIONREAD, wild),
            "ioctl FIOASYNC": (s, termios.FIOASYNC, wild),
            "sendfile": (s, s, wild, 1),
            "epoll_ctl": (poller, EPOLL_CTL_ADD, s, wild),
        }
        return {name: outcome(getattr(c, name.split()[0]), *it) for name, it in calls.items()}


def waiting_calls(s: socket, wild: int) -> dict[str, object]:
    entry, bits = buffer(struct.pack("ihh", s.fileno(), select.POLLOUT, 0)), 1 << s.fileno()
    writable, events = buffer(bits.to_bytes(128, "little")), buffer(16)
    with select.epoll() as poller:
        poller.register(s, select.EPOLLOUT)
        calls = {
            "select": (64, wild, writable, None, buffer(16)),
            "pselect mask": (64, None, writable, None, None, wild),
            "poll one": (wild, 1, 0),
            "poll many": (wild, 3, 0),
            "ppoll mask": (entry, 1, None, wild),
            "epoll_pwait mask": (poller, events, 1, 0, wild),
            "epoll_pwait2 timeout": (poller, events, 1, wild, None),
        }
        return {name: outcome(getattr(c, name.split()[0]), *it) for name, it in calls.items()}


class beside_an_adopted_socket:
    """Each call on a socket that the kernel serves gives EFAULT, and the process carries on."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        adopted = t.connect()
        for place, wild in wild_pointers().items():
            for kind, s in kernel_sockets():
                for name, result in (socket_calls(s, wild) | waiting_calls(s, wild)).items():
                    t.note(f"{kind}, {place}: {name}", result)
        t.warm(adopted)

    @staticmethod
    def peer(t: Half) -> None:
        t.warm(t.accept())


class control_messages_of_an_adopted_socket:
    """A send whose control messages cannot be read gives EFAULT, and sends nothing."""

    ends = "accelerated", "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        space = buffer(8)
        vector = buffer(struct.pack("PN", ctypes.addressof(space), 8))
        datagrams, stream = t.udp(), t.connect()
        for kind, s in ("udp", datagrams), ("tcp", stream):
            for place, wild in wild_pointers().items():
                header = message(ctypes.addressof(vector), 1, control=wild)
                t.call(f"{kind}, {place}", c.sendmsg, s, header, 0)
            s.send(b"last")

    @staticmethod
    def peer(t: Half) -> None:
        for s in t.udp(), t.accept():
            t.note("received", s.recv(100))


class waiting_for_an_adopted_socket:
    """A wait on an adopted socket gives EFAULT too, whatever the program does with SIGSEGV."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        for action in signal.SIG_DFL, lambda *_: os._exit(9), signal.SIG_DFL:
            signal.signal(signal.SIGSEGV, action)
            for place, wild in wild_pointers().items():
                for name, result in waiting_calls(s, wild).items():
                    t.note(f"{place}: {name}", result)

        fixed = pages(mmap.PROT_READ | mmap.PROT_WRITE)
        contents = struct.pack("ihhQ", s.fileno(), select.POLLOUT, 0, 1 << s.fileno())
        ctypes.memmove(fixed, contents, len(contents))
        c.mprotect(fixed, PAGE, mmap.PROT_READ)
        t.call("poll, read-only", c.poll, fixed, 1, 0)
        t.call("select, read-only", c.select, 64, None, fixed + 8, None, None)
        t.call("FIONREAD, read-only", c.ioctl, s, termios.FIONREAD, fixed)
        t.warm(s)

    @staticmethod
    def peer(t: Half) -> None:
        t.warm(t.accept())
