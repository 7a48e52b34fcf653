"""Echoes TCP and UDP on one port, with a socket for each family: every_echo.py PORT.

It outlasts every error, and prints each one's name.
"""

import errno
import selectors
import socket
import sys
import threading
from functools import partial


def echo_stream(connection: socket.socket) -> None:
    try:
        while data := connection.recv(1 << 20):
            connection.sendall(data)
    except OSError as error:
        print(errno.errorcode[error.errno or 0], flush=True)


def accept(listener: socket.socket) -> None:
    threading.Thread(target=echo_stream, args=[listener.accept()[0]]).start()


def echo_datagram(server: socket.socket) -> None:
    try:
        server.sendto(*server.recvfrom(65536, socket.MSG_DONTWAIT))
    except OSError as error:
        print(errno.errorcode[error.errno or 0], flush=True)


selector = selectors.EpollSelector()
for family in socket.AF_INET, socket.AF_INET6:
    for kind, serve in (socket.SOCK_STREAM, accept), (socket.SOCK_DGRAM, echo_datagram):
        server = socket.socket(family, kind)
        if family == socket.AF_INET6:
            server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        server.bind(("", int(sys.argv[1])))
        if kind == socket.SOCK_STREAM:
            server.listen()
        selector.register(server, selectors.EVENT_READ, partial(serve, server))
while True:
    for key, _ in selector.select():
        key.data()
