"""Echoes on any number of connections: holder.py PORT.

A connection that is sent a lone `!` fills its send buffer, prints how many bytes that took, and
from then on only reads.
"""

import resource
import select
import socket
import sys
from contextlib import suppress

most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
listener = socket.create_server(
    ("::", int(sys.argv[1])), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096
)
poller = select.epoll()
poller.register(listener, select.EPOLLIN)
connections: dict[int, socket.socket] = {}
filled: set[int] = set()


def fill(connection: socket.socket) -> None:
    accepted = 0
    with suppress(BlockingIOError):
        while True:
            accepted += connection.send(bytes(65536), socket.MSG_DONTWAIT)
    filled.add(connection.fileno())
    print(accepted, flush=True)


while True:
    for number, _ in poller.poll():
        if number == listener.fileno():
            new = listener.accept()[0]
            connections[new.fileno()] = new
            poller.register(new, select.EPOLLIN)
        elif not (data := connections[number].recv(65536)):
            connections.pop(number).close()
        elif data == b"!":
            fill(connections[number])
        elif number not in filled:
            connections[number].sendall(data)
