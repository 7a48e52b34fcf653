"""Makes each bad call on a new socket with unread data: bad_calls.py udp|tcp ADDRESS PORT [fast].

It prints the call's result, and what an echo then brings. With `fast` it first waits until the
kernel no longer sees the socket's traffic, since one bad call may leave the next to the kernel.
"""

import ctypes
import errno
import select
import socket
import struct
import sys
import termios
from collections.abc import Iterator
from ctypes import addressof, c_long, create_string_buffer
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
kind = {"udp": socket.SOCK_DGRAM, "tcp": socket.SOCK_STREAM}[sys.argv[1]]
peer = (sys.argv[2], int(sys.argv[3]))
MSG_DUMMY = 0x400
kept: list[object] = []


def memory(content: bytes) -> int:
    kept.append(block := create_string_buffer(content, len(content) + 256))
    return addressof(block)


def number(value: int) -> int:
    return memory(struct.pack("i", value))


def vectors(*pieces: tuple[int, int]) -> int:
    return memory(b"".join(struct.pack("Pl", *piece) for piece in pieces))


def header(name: int = 0, name_len: int = 0, iov: int = -1, count: int = 1, *control: int) -> int:
    iov = vectors((memory(b"data"), 4)) if iov == -1 else iov
    return memory(struct.pack("PiPlPli", name, name_len, iov, count, *(control or (0, 0)), 0))


def calls() -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each one's label, its function, and its arguments after the descriptor."""
    data, space = memory(b"data"), memory(b"")
    port, ip = peer[1].to_bytes(2), socket.inet_aton(peer[0])
    address = memory(struct.pack("H", socket.AF_INET) + port + ip)
    for flag in (1 << bit for bit in range(32)):
        yield f"flag {flag:#x}", "recv", (space, 4, flag)
        if flag != MSG_DUMMY:
            yield f"flag {flag:#x}", "send", (data, 4, flag)
    for function in "send", "recv":
        yield "null", function, (0, 4, 0)
        yield "null and empty", function, (0, 0, 0)
    yield "null, peeking", "recv", (0, 4, socket.MSG_PEEK)
    yield "null, truncating", "recv", (0, 4, socket.MSG_TRUNC)
    for function in "read", "write":
        yield "null", function, (0, 4)
        yield "negative length", function, (space, -1)
    for length in -1, 0, 1, 15, 128, 129:
        yield f"address of {length}", "sendto", (data, 4, 0, address, length)
        yield f"address of {length}", "sendmsg", (header(address, length), 0)
        yield f"room for {length}", "recvfrom", (space, 4, 0, memory(b""), number(length))
        yield f"room for {length}", "recvmsg", (header(memory(b""), length), 0)
    yield "null address", "sendto", (data, 4, 0, 0, 16)
    yield "null address", "recvfrom", (space, 4, 0, 0, number(16))
    yield "null length", "recvfrom", (space, 4, 0, memory(b""), 0)
    for function in "sendmsg", "recvmsg", "sendmmsg", "recvmmsg":
        rest = (1, 0, 0) if "mm" in function else (0,)
        headers = {
            "null": 0,
            "null address": header(0, -1),
            "null vectors": header(iov=0),
            "no vectors": header(0, 0, 0, 0),
            "too many vectors": header(count=1025),
            "null piece": header(iov=vectors((0, 4))),
            "null and empty piece": header(0, 0, vectors((0, 0), (memory(b"data"), 4)), 2),
            "negative piece": header(iov=vectors((space, -1))),
            "null control": header(0, 0, -1, 1, 0, 64),
            "short control": header(0, 0, -1, 1, memory(b""), 3),
            "empty control message": header(0, 0, -1, 1, memory(b""), 16),
            "endless control": header(0, 0, -1, 1, memory(b""), -1),
        }
        for label, pointer in headers.items():
            yield label, function, (pointer, *rest)
    yield "bad timeout", "recvmmsg", (header(), 1, 0, memory(struct.pack("ll", 0, -1)))
    for function in "readv", "writev":
        yield "null", function, (0, 1)
        yield "negative count", function, (vectors((space, 4)), -1)
        yield "null piece", function, (vectors((0, 4)), 1)
        yield "negative piece", function, (vectors((space, -1)), 1)
    for request in termios.FIONREAD, termios.TIOCOUTQ, termios.FIONBIO:
        yield f"{request:#x} with null", "ioctl", (request, 0)
    tcp = [socket.TCP_NODELAY, socket.TCP_CORK, socket.TCP_QUICKACK, socket.TCP_INFO]
    general = [socket.SO_RCVBUF, socket.SO_ERROR, socket.SO_KEEPALIVE, socket.SO_RCVTIMEO]
    for level, names in (socket.SOL_TCP, tcp), (socket.SOL_SOCKET, general):
        for name in names:
            option = f"option {level}/{name}"
            yield f"{option} to null", "getsockopt", (level, name, 0, number(4))
            yield f"{option}, null length", "getsockopt", (level, name, space, 0)
            yield f"{option}, negative length", "getsockopt", (level, name, space, number(-1))
            yield f"{option} from null", "setsockopt", (level, name, 0, 16)
            yield f"{option}, short", "setsockopt", (level, name, number(1), 3)
            yield f"{option}, negative length", "setsockopt", (level, name, number(1), -1)
    for function in "getsockname", "getpeername":
        yield "null", function, (0, number(16))
        yield "null length", function, (space, 0)
        yield "negative length", function, (space, number(-1))
    for function in "connect", "bind":
        yield "null", function, (0, 16)
        yield "negative length", function, (address, -1)


def kernel_arrivals() -> str:
    return Path("/proc/net/snmp").read_text().splitlines()[1].split()[3]


def echo(client: socket.socket) -> list[bytes]:
    client.send(b"$")
    pieces = [client.recv(100)]
    while not pieces[-1].endswith(b"$"):
        pieces.append(client.recv(100))
        assert pieces[-1] or kind == socket.SOCK_DGRAM, "the stream ended"
    return pieces if kind == socket.SOCK_DGRAM else [b"".join(pieces)]


for label, function, arguments in calls():
    with socket.socket(type=kind) as client:
        client.connect(peer)
        before = None
        while "fast" in sys.argv and before != (before := kernel_arrivals()):
            echo(client)
        client.send(b"kept")
        select.select([client], [], [])
        result = getattr(libc, function)(client.fileno(), *map(c_long, arguments))
        outcome = errno.errorcode[ctypes.get_errno()] if result == -1 else result
        print(f"{function}, {label}: {outcome}, then {echo(client)}", flush=True)
