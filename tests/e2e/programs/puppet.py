"""A client of an echo server that obeys its standard input: puppet.py udp|tcp ADDRESS PORT.

Each line is a JSON list, of a function below and its arguments. Each gets a line with the result.
"""

import ctypes
import json
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import suppress

MSG_DUMMY = 0x400

kind = {"udp": socket.SOCK_DGRAM, "tcp": socket.SOCK_STREAM}[sys.argv[1]]
client = socket.socket(socket.AF_INET, kind)
client.connect((sys.argv[2], int(sys.argv[3])))
numbered: list[int] = []
others: list[socket.socket] = []
edges: list[select.epoll] = []


def set_option(name: int, value: str) -> None:
    client.setsockopt(socket.SOL_SOCKET, name, bytes.fromhex(value))


def get_option(name: int) -> int:
    return int.from_bytes(client.getsockopt(socket.SOL_SOCKET, name, 8), sys.byteorder)


def echo(rounds: int) -> None:
    for _ in range(rounds):
        message = os.urandom(100)
        client.sendall(message)
        assert client.recv(len(message), socket.MSG_WAITALL) == message


def send_and_close(sizes: list[int]) -> None:
    for size in sizes:
        client.send(bytes(size))
    client.close()


def echo_long(size: int) -> None:
    message = os.urandom(size)
    client.send(message)
    assert client.recv(size) == message


def send_and_exit(sizes: list[int]) -> None:
    for size in sizes:
        client.send(bytes(size))
    print("null", flush=True)
    sys.stdin.read()
    ctypes.CDLL(None).exit(0)


def send_until_refused(size: int) -> int:
    """Sends numbered datagrams without blocking, and returns how many have gone in all."""
    with suppress(BlockingIOError):
        for _ in range(1000):
            client.send(len(numbered).to_bytes(2).ljust(size), socket.MSG_DONTWAIT)
            numbered.append(size)
    return len(numbered)


def send_one(size: int) -> int:
    """Sends the next numbered datagram, and returns its `errno`."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.send(client.fileno(), len(numbered).to_bytes(2).ljust(size), size, 0) != size:
        return ctypes.get_errno()
    numbered.append(size)
    return 0


def send_until_interrupted(size: int) -> int:
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    error = send_one(size)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return error


def send_on_another_thread(size: int) -> None:
    threading.Thread(target=send_one, args=[size]).start()


def await_edge(seconds: float) -> bool:
    """Whether an edge-triggered epoll set reports the socket as writable in that time."""
    if not edges:
        edges.append(select.epoll())
        edges[0].register(client, select.EPOLLOUT | select.EPOLLET)
    return bool(edges[0].poll(seconds))


def echoed_numbers(count: int) -> list[int]:
    return [int.from_bytes(client.recv(2)) for _ in range(count)]


def connect_on_another_thread(port: int) -> None:
    address = (sys.argv[2], port)
    threading.Thread(target=lambda: others.append(socket.create_connection(address))).start()


def use_other() -> None:
    while not others:
        time.sleep(0.001)
    others[0].sendall(b"other")
    assert others[0].recv(5, socket.MSG_WAITALL) == b"other"


def close_on_another_thread() -> None:
    threading.Thread(target=others.pop().close).start()


def send_dummies(count: int) -> list[int]:
    return [client.send(b"dummy", MSG_DUMMY) for _ in range(count)]


def send_dummy_batch() -> int:
    payload = ctypes.create_string_buffer(b"dummy")
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(payload), 5)
    message = (ctypes.c_size_t * 8)(0, 0, ctypes.addressof(vector), 1)
    return int(ctypes.CDLL(None).sendmmsg(client.fileno(), message, 1, MSG_DUMMY))


def time_an_echo() -> list[int]:
    """In nanoseconds: the time before the echo, its two timestamps, and the time after it."""
    before = time.time_ns()
    client.send(b"when")
    _, [(_, _, stamps)], _, _ = client.recvmsg(100, 100)
    software, _, hardware = (s * 10**9 + ns for s, ns in struct.iter_unpack("qq", stamps))
    return [before, software, hardware, time.time_ns()]


def open_files(count: int) -> list[int]:
    return [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]


def claim_high_numbers() -> None:
    """Takes every number that Shunt or rdma-core has, and gives it up again."""
    for number in map(int, os.listdir("/proc/self/fd")):
        if number > 100:
            os.close(os.dup2(0, number))


for line in sys.stdin:
    function, *arguments = json.loads(line)
    print(json.dumps(globals()[function](*arguments)), flush=True)
