"""Holds more inheritable connections than are handed back before a spawn, and starts programs.

    lender.py ADDRESS PORT

Each line of input is JSON: a way to start a program, the program's path, the static heir's path,
what to do next, and the uses for heir.c. It answers each with a line, once it has done that.
"""

import ctypes
import json
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

CONNECTIONS = 150
libc = ctypes.CDLL(None)
libc.popen.restype = ctypes.c_void_p


def connect() -> socket.socket:
    connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    connection.set_inheritable(True)
    connection.sendall(b"the ping")
    assert connection.recv(8, socket.MSG_PEEK) == b"the ping"
    return connection


def fork_and_exec(argv: list[str]) -> None:
    if os.fork() == 0:
        os.execvp(argv[0], argv)


STARTERS: dict[str, Callable[[list[str]], object]] = {
    "system": lambda argv: os.system(shlex.join(argv)),
    "popen": lambda argv: libc.popen(shlex.join(argv).encode(), b"w"),
    "posix_spawn": lambda argv: os.posix_spawnp(argv[0], argv, os.environ),
    "fork": fork_and_exec,
    # With a directory to change to, it uses vfork and not posix_spawn.
    "vfork": lambda argv: subprocess.Popen(argv, close_fds=False, cwd="/"),
    "vfork without Shunt": lambda argv: subprocess.Popen(argv, close_fds=False, cwd="/", env={}),
}
SEQUELS: dict[str, Callable[[], object]] = {
    "stay": lambda: None,
    "close": lambda: list(map(socket.socket.close, connections)),
    "exit": sys.exit,
    "exec": lambda: os.execvp("sleep", ["sleep", "100"]),
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
}

connections: list[socket.socket] = [connect() for _ in range(CONNECTIONS)]
members, carrier = select.epoll(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
carrier.bind("")
carrier.connect(carrier.getsockname())
for file in members, carrier:
    os.set_inheritable(file.fileno(), True)
members.poll(0)
print("ready", flush=True)

for line in sys.stdin:
    starter, program, static_heir, sequel, uses = json.loads(line)
    for connection in connections:
        connection.recv(4, socket.MSG_PEEK)
    # The newest are handed back last.
    used = dict(zip(uses, reversed(connections), strict=False))
    if "set" in used:
        members.register(used["set"], select.EPOLLIN)
    words = [static_heir, str(members.fileno()), str(carrier.fileno())]
    STARTERS[starter]([program, *words, *(f"{use}:{it.fileno()}" for use, it in used.items())])
    os.write(1, b"started\n")
    SEQUELS[sequel]()
