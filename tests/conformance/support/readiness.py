"""Asking poll, epoll and FIONREAD, with the answers in words."""

import fcntl
import os
import select
import struct
import termios
from contextlib import suppress
from select import POLLIN, POLLOUT, POLLPRI, POLLRDHUP
from socket import socket

from support.clib import Descriptor
from support.constants import PATIENCE
from support.results import until

EVENT_NAMES = {
    getattr(select, f"POLL{name}"): name
    for name in ("IN", "PRI", "OUT", "ERR", "HUP", "NVAL", "RDHUP")
}


def mask(bits: int) -> str:
    names = (EVENT_NAMES.get(1 << i, hex(1 << i)) for i in range(32) if bits >> i & 1)
    return "|".join(names) or "none"


def ready(s: Descriptor, want: int = POLLIN, limit: float = PATIENCE) -> str:
    poller = select.poll()
    poller.register(s, want)
    return mask(sum(bits for _, bits in poller.poll(limit * 1000)))


def state(s: Descriptor) -> str:
    return ready(s, POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0)


def watch(s: Descriptor, want: int) -> select.epoll:
    ep = select.epoll()
    ep.register(s, want)
    return ep


def events(ep: select.epoll, limit: float = PATIENCE) -> list[str]:
    return sorted(mask(bits) for _, bits in ep.poll(limit))


def pending(s: Descriptor) -> int:
    return int(struct.unpack("i", fcntl.ioctl(s, termios.FIONREAD, bytes(4)))[0])


def arrived(s: Descriptor, size: int) -> None:
    assert until(lambda: pending(s) >= size), f"FIONREAD never reached {size}"


def epoll_entries(s: socket) -> int:
    """How many entries the socket has in the kernel's epoll sets of this process."""
    inode, count = f" ino:{os.fstat(s.fileno()).st_ino:x} ", 0
    for fd in os.listdir("/proc/self/fdinfo"):
        with suppress(FileNotFoundError), open(f"/proc/self/fdinfo/{fd}") as info:
            count += info.read().count(inode)
    return count
