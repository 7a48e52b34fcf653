"""A client of an echo server that answers each line with its value: claimant.py ADDRESS PORT.

A line is a Python expression over the functions here, which claim or examine descriptor numbers.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

libc = ctypes.CDLL(None, use_errno=True)
connection: socket.socket


def connect() -> None:
    global connection
    connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))


def talk() -> int:
    for _ in range(200):
        connection.send(b"ping")
        assert connection.recv(4) == b"ping"
    return 400


def limit(soft: int, hard: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def limits_seen_during(work: Callable[[], object]) -> set[int]:
    """The soft limits that a thread reads while this one works."""
    seen, done = set(), threading.Event()

    def read() -> None:
        while not done.is_set():
            seen.add(os.sysconf("SC_OPEN_MAX"))

    (reader := threading.Thread(target=read)).start()
    work()
    done.set()
    reader.join()
    return seen


def available(below: int = 1 << 30) -> int:
    """How many more descriptors under `below` the program can open."""
    opened = []
    with suppress(OSError):
        while True:
            opened.append(os.dup(0))
    for fd in opened:
        os.close(fd)
    return sum(fd < below for fd in opened)


def error_of(result: int) -> str | int:
    return errno.errorcode[ctypes.get_errno()] if result == -1 else result


def peer_name_error() -> str | int:
    name, size = ctypes.create_string_buffer(16), ctypes.c_int(16)
    return error_of(libc.getpeername(connection.fileno(), name, ctypes.byref(size)))


def use_closed(numbers: range) -> set[str | int]:
    """What calls give on each number that the program has not opened."""
    space = ctypes.create_string_buffer(64)
    vector = struct.pack("PN", ctypes.addressof(space), 8)
    calls: list[tuple[Any, ...]] = [
        *((name, space, 8) for name in ("write", "read", "connect", "bind")),
        *((name, space, 8, socket.MSG_DONTWAIT) for name in ("send", "recv")),
        *((name, vector, 1) for name in ("writev", "readv")),
        *((name, space, socket.MSG_DONTWAIT) for name in ("sendmsg", "recvmsg")),
        ("setsockopt", socket.SOL_SOCKET, socket.SO_RCVBUF, space, 4),
        ("ioctl", 0x5421, space),
        ("sendfile", 0, None, 8),
        ("shutdown", socket.SHUT_RDWR),
        ("close",),
    ]
    return {error_of(getattr(libc, name)(fd, *rest)) for fd in numbers for name, *rest in calls}


def select_carelessly(fd: int) -> tuple[str | int, bool]:
    """Passes the size of the table with an ordinary set. Says whether what follows it is intact."""
    following = b"\xff" * 4096
    bits = ctypes.create_string_buffer((1 << fd).to_bytes(128, "little") + following)
    result = libc.select(libc.getdtablesize(), None, bits, None, None)
    return error_of(result), bits.raw[128:-1] == following


def select_high(number: int) -> str | int:
    """Passes a set that is as large as the table, and names a copy of the connection in it."""
    fd, size = fcntl.fcntl(connection, fcntl.F_DUPFD, number), libc.getdtablesize()
    bits = ctypes.create_string_buffer((1 << fd).to_bytes(size // 8, "little"))
    result = libc.select(size, None, bits, None, bytes(16))
    os.close(fd)
    return error_of(result)


def in_new_program(line: str) -> int:
    """The status of this program, started by fork and exec, after it has answered the line."""
    if (child := os.fork()) == 0:
        os.execv(sys.executable, [sys.executable, "-S", __file__, "--assert", line])
    return os.waitpid(child, 0)[1]


def send_dummy_unseen() -> bytes:
    """What arrives first after a dummy send and a real one, on a socket that libc did not make."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as made:
        made.bind(("127.0.0.1", 0))
        made.connect(made.getsockname())
        near, far = socket.socketpair()
        socket.send_fds(near, [b"."], [made.fileno()])
        with socket.socket(fileno=socket.recv_fds(far, 1, 1)[1][0]) as passed:
            passed.send(b"dummy", 0x400)
            passed.sendmsg([b"dummy"], [], 0x400)
            passed.send(b"real")
        return made.recv(9)


def replace_standard_error(how: str, path: str, flags: int) -> None:
    if how == "freopen":
        libc.freopen(path.encode(), b"w", ctypes.c_void_p.in_dll(libc, "stderr"))
    elif how == "dup2":
        os.dup2(os.open(path, flags | os.O_CREAT), 2)
    else:
        os.close(2)
        assert os.open(path, flags | os.O_CREAT) == 2


def provoke_log_line() -> None:
    """Hands the connection back, which Shunt logs at the debug level."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, 3)


if sys.argv[1] == "--assert":
    sys.exit(not eval(sys.argv[2]))
for question in sys.stdin:
    print(repr(eval(question)), flush=True)
