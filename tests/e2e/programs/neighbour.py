"""One end of a connection over loopback, which obeys its standard input: neighbour.py PORT.

Each line is a JSON list, of a function below and its arguments. Each gets a line with the result.
Every byte that is not a ping comes from one endless pattern, so a reader can tell what is missing.
"""

import array
import ctypes
import errno
import fcntl
import json
import os
import resource
import socket
import sys
import termios
import threading
from contextlib import suppress

PING, LAST_PING = b"p", b"q"
PATTERN = bytes(range(251)) * 20_000
ADDRESS = "127.0.0.1", int(sys.argv[1])
# This is not one of the functions that a preloaded library can replace.
raw_write = ctypes.CDLL("libc.so.6")["__write_nocancel"]

listener: socket.socket
connections: list[socket.socket] = []
counts = {"sent": 0, "received": 0}
echoes: list[threading.Thread] = []


def become(user: int) -> None:
    os.setuid(user)


def listen() -> None:
    global listener
    listener = socket.create_server(ADDRESS)


def connect() -> None:
    connections.append(socket.socket())
    connections[-1].connect(ADDRESS)
    connections[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def accept() -> None:
    connections.append(listener.accept()[0])


def start_echo() -> None:
    def echo() -> None:
        ping = PING
        while ping == PING:
            connections[-1].sendall(ping := connections[-1].recv(1))

    echoes.append(threading.Thread(target=echo))
    echoes[-1].start()


def end_echo() -> None:
    echoes.pop().join()


def ping(rounds: int, raw_every: int = 0) -> None:
    for left in reversed(range(rounds)):
        message = PING if left else LAST_PING
        if raw_every and left % raw_every == 0:
            assert raw_write(connections[-1].fileno(), message, 1) == 1
        else:
            connections[-1].sendall(message)
        assert connections[-1].recv(1) == message


def send(size: int, is_raw: bool = False) -> None:
    message = PATTERN[counts["sent"] :][:size]
    counts["sent"] += size
    if is_raw:
        assert raw_write(connections[-1].fileno(), message, size) == size
    else:
        connections[-1].sendall(message)


def read(fd: int, limit: int) -> tuple[int, str]:
    """How many bytes have come, and what has ended them."""
    before = counts["received"]
    try:
        while (left := before + limit - counts["received"]) and (got := os.read(fd, left)):
            assert got == PATTERN[counts["received"] :][: len(got)], "wrong bytes"
            counts["received"] += len(got)
        ending = "end" if left else "limit"
    except OSError as error:
        ending = errno.errorcode[error.errno or 0]
    return counts["received"] - before, ending


def receive(limit: int) -> tuple[int, str]:
    return read(connections[-1].fileno(), limit)


def count(request: str) -> int:
    answer = fcntl.ioctl(connections[-1], getattr(termios, request), bytes(4))
    return int.from_bytes(answer, sys.byteorder)


def fill(most_unsent: int) -> int:
    """Returns how many bytes the socket accepts without blocking."""
    connections[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, most_unsent)
    total = 0
    with suppress(BlockingIOError):
        while True:
            total += connections[-1].send(bytes(4096), socket.MSG_DONTWAIT)
    return total


def forbid_processes() -> None:
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))


def pass_on() -> None:
    """Passes the connection over a Unix socket, after which only the kernel serves it."""
    one, other = socket.socketpair()
    rights = array.array("i", [connections[-1].fileno()])
    one.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    connections.append(socket.socket(fileno=socket.recv_fds(other, 1, 1)[1][0]))


def close() -> None:
    connections.pop().close()


def leave_heir(limit: int) -> None:
    """Forks a child that reads on once this process has died, and prints what `receive` would."""
    alive, _held = os.pipe()
    if os.fork() == 0:
        os.close(_held)
        os.read(alive, 1)
        print(json.dumps(receive(limit)), flush=True)
        os._exit(0)


for line in sys.stdin:
    function, *arguments = json.loads(line)
    print(json.dumps(globals()[function](*arguments)), flush=True)
