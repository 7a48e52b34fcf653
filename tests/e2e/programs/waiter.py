"""A client of an echo server that waits in a chosen way: waiter.py udp|tcp ADDRESS PORT CHECK...

Each check is a function below. Those that echo go on until standard input ends.
"""

import os
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable

kind = {"udp": socket.SOCK_DGRAM, "tcp": socket.SOCK_STREAM}[sys.argv[1]]
client = socket.socket(socket.AF_INET, kind)
client.connect((sys.argv[2], int(sys.argv[3])))
told = threading.Event()


def waiter(call: str) -> Callable[[], object]:
    if call == "epoll":
        epoll = select.epoll()
        epoll.register(client, select.EPOLLIN)
        return epoll.poll
    poll = select.poll()
    poll.register(client, select.POLLIN)
    ways: dict[str, Callable[[], object]] = {
        "poll": poll.poll,
        "select": lambda: select.select([client], [], []),
        "recv": lambda: None,
    }
    return ways[call]


def echo(*calls: str, rounds: int = sys.maxsize) -> None:
    waiters = [waiter(call) for call in calls]
    for number in range(rounds):
        client.send(message := b"%d" % number)
        waiters[number % len(waiters)]()
        assert client.recv(len(message), socket.MSG_WAITALL) == message
        if told.is_set():
            return


def echo_on_another_thread(call: str) -> None:
    echo("recv", rounds=200)
    thread = threading.Thread(target=echo, args=[call])
    thread.start()
    print(thread.native_id, flush=True)
    thread.join()


def poll_with_a_pipe() -> None:
    """Prints how many descriptors each poll reports, while socket and pipe are both readable."""
    echo("recv")
    client.send(b"unread")
    client.recv(1, socket.MSG_PEEK)
    reader, writer = os.pipe()
    os.write(writer, b"unread")
    print(*(len(select.select([client.fileno(), reader], [], [])[0]) for _ in range(8)))


def send_urgent_data() -> None:
    echo("recv")
    client.send(b"!", socket.MSG_OOB)


def time_an_echo() -> None:
    """Prints the time before an echo, its hardware timestamp, and the time after it."""
    echo("recv")
    timestamping, receive_hardware, raw_hardware = 37, 1 << 2, 1 << 6
    client.setsockopt(socket.SOL_SOCKET, timestamping, receive_hardware | raw_hardware)
    before = time.time_ns()
    client.send(b"when")
    _, [(_, _, stamps)], _, _ = client.recvmsg(100, 100)
    seconds, nanos = struct.unpack_from("qq", stamps, 32)
    print(before, seconds * 10**9 + nanos, time.time_ns())


def flood() -> None:
    """Sends bursts without blocking, for a minute at most, and says when one is refused."""
    echo("recv")
    print("flooding", flush=True)
    for _ in range(600):
        try:
            for _ in range(200):
                client.send(b"flood", socket.MSG_DONTWAIT)
        except BlockingIOError:
            print("refused", flush=True)
        time.sleep(0.1)


def listen() -> None:
    os.read(0, 1)
    told.set()


threading.Thread(target=listen, daemon=True).start()
globals()[sys.argv[4]](*sys.argv[5:])
