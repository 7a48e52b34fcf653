"""Making sockets and setting their options."""

import errno
import struct
from collections.abc import Callable
from socket import (
    AF_INET,
    AF_INET6,
    IPPROTO_IP,
    SO_ERROR,
    SO_LINGER,
    SO_RCVBUF,
    SO_SNDBUF,
    SOCK_DGRAM,
    SOCK_STREAM,
    SOL_SOCKET,
    inet_aton,
    socket,
)

from support.constants import GROUP, PORT, SUBJECT

Setup = Callable[[socket], object]


def option(level: int, name: int, value: int | bytes = 1) -> Setup:
    return lambda s: s.setsockopt(level, name, value)


def tight(s: socket) -> None:
    """Fixed buffers, the sender's far larger than any window, so that a full socket stays full."""
    s.setsockopt(SOL_SOCKET, SO_SNDBUF, 1 << 17)
    s.setsockopt(SOL_SOCKET, SO_RCVBUF, 1 << 14)


def bound(address: str, *setups: Setup, port: int = PORT, kind: int = SOCK_DGRAM) -> socket:
    s = socket(AF_INET6 if ":" in address else AF_INET, kind)
    for setup in setups:
        setup(s)
    s.bind((address, port))
    return s


def listener(address: str, *setups: Setup) -> socket:
    s = bound(address, *setups, kind=SOCK_STREAM)
    s.listen(16)
    return s


def member(
    s: socket, action: int, group: str = GROUP, source: str | None = None, via: str = SUBJECT
) -> None:
    """Joins or leaves an IPv4 group."""
    s.setsockopt(IPPROTO_IP, action, b"".join(map(inet_aton, filter(None, (group, via, source)))))


def set_timeout(s: socket, option: int, seconds: float) -> None:
    s.setsockopt(SOL_SOCKET, option, struct.pack("ll", int(seconds), round(seconds % 1 * 1e6)))


def so_error(s: socket) -> str | int:
    return errno.errorcode.get(s.getsockopt(SOL_SOCKET, SO_ERROR), 0)


def abort(s: socket) -> None:
    """Closes with a reset."""
    s.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", 1, 0))
    s.close()
