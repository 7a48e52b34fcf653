"""An echo server whose workers get their connection from it: passing_echo.py PORT WAY.

exec   the worker is a new program, which inherits the connection
many   the same, among many other descriptors
late   two workers are sent the connection. One echoes up to "switch", and then holds on.
       Only then does the other receive its copy, and echo.
twice  one worker is sent two copies, and uses them in turn
"""

import itertools
import os
import socket
import subprocess
import sys


def echo(*copies: socket.socket) -> None:
    for connection in itertools.cycle(copies):
        data = connection.recv(4096)
        connection.sendall(data)
        if data in (b"", b"switch"):
            return


def receive(channel: socket.socket) -> socket.socket:
    return socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0])


def serve(port: int, way: str) -> None:
    channels = [socket.socketpair() for _ in range(2)]
    (_, first), (_, second) = channels
    has_switched, announce = os.pipe()
    if way in ("late", "twice") and os.fork() == 0:
        copies = [receive(first), *([receive(second)] if way == "twice" else [])]
        echo(*copies)
        os.write(announce, b".")
        sys.stdin.read()
        return
    if way == "late" and os.fork() == 0:
        os.read(has_switched, 1)
        return echo(receive(second))

    with socket.create_server(("", port)) as listener, listener.accept()[0] as connection:
        fd = connection.fileno()
        if way in ("exec", "many"):
            others = [os.dup(announce) for _ in range(200 if way == "many" else 0)]
            subprocess.Popen([sys.executable, __file__, str(fd), "worker"], pass_fds=[fd, *others])
        else:
            for ours, _ in channels:
                socket.send_fds(ours, [b"."], [fd])
    os.wait()


if sys.argv[2] == "worker":
    echo(socket.socket(fileno=int(sys.argv[1])))
else:
    serve(int(sys.argv[1]), sys.argv[2])
