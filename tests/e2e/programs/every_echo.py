"""Echoes TCP and UDP on one port, with a socket for each family: every_echo.py PORT.

It outlasts every error, and prints each one's name.
"""

import errno
import socket
import sys
import threading


def echo_stream(connection: socket.socket) -> None:
    try:
        while data := connection.recv(1 << 20):
            connection.sendall(data)
    except OSError as error:
        print(errno.errorcode[error.errno or 0], flush=True)


def accept(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=echo_stream, args=[listener.accept()[0]]).start()


def echo_datagrams(server: socket.socket) -> None:
    while True:
        try:
            server.sendto(*server.recvfrom(65536))
        except OSError as error:
            print(errno.errorcode[error.errno or 0], flush=True)


for family in socket.AF_INET, socket.AF_INET6:
    for kind, serve in (socket.SOCK_STREAM, accept), (socket.SOCK_DGRAM, echo_datagrams):
        server = socket.socket(family, kind)
        if family == socket.AF_INET6:
            server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        server.bind(("", int(sys.argv[1])))
        if kind == socket.SOCK_STREAM:
            server.listen()
        threading.Thread(target=serve, args=[server]).start()
