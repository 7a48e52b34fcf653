"""One thread that serves TCP and UDP on three ports, from PORT up: hub.py PORT.

The first port echoes. The second reads all that comes, and the third echoes three messages and
then reads no more.
"""

import select
import socket
import sys
from collections import Counter
from contextlib import suppress

FIRST_FEW = 3
ECHO, DRAIN, NEGLECT = range(int(sys.argv[1]), int(sys.argv[1]) + 3)

buffer = memoryview(bytearray(1 << 16))
poller = select.epoll()
watched: dict[int, tuple[socket.socket, int]] = {}
listeners = set()
messages: Counter[socket.socket] = Counter()


def watch(endpoint: socket.socket, port: int) -> None:
    watched[endpoint.fileno()] = endpoint, port
    poller.register(endpoint, select.EPOLLIN)


def serve(endpoint: socket.socket, port: int) -> None:
    length, source = endpoint.recvfrom_into(buffer)
    data = buffer[:length]
    messages[endpoint] += 1
    if endpoint.type == socket.SOCK_STREAM and not data:
        del messages[endpoint]
        endpoint.close()
    elif port != DRAIN and source:
        endpoint.sendto(data, source)
    elif port != DRAIN:
        endpoint.sendall(data)
    if port == NEGLECT and messages[endpoint] == FIRST_FEW:
        poller.unregister(endpoint)


for port in NEGLECT, DRAIN, ECHO:
    datagrams, listener = socket.socket(type=socket.SOCK_DGRAM), socket.socket()
    for endpoint in datagrams, listener:
        endpoint.bind(("", port))
    listener.listen(1024)
    listeners.add(listener)
    watch(datagrams, port)
    watch(listener, port)

while True:
    for fd, _ in poller.poll():
        endpoint, port = watched[fd]
        if endpoint in listeners:
            watch(endpoint.accept()[0], port)
        else:
            with suppress(ConnectionResetError):
                serve(endpoint, port)
