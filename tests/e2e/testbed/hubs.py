"""programs/hub.py on `near`, and its clients on `far`."""

import fcntl
import random
import socket
import sys
import termios
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from testbed.clients import echo, receive_exactly
from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until

ECHO, DRAIN, NEGLECT = range(PORT, PORT + 3)
# The messages that the neglected port echoes before it stops reading.
ANSWERED_AT_FIRST = 3


class Hub:
    def __init__(self, lab: Lab, *wrapper: object, **settings: str) -> None:
        self.lab = lab
        program = (*wrapper, sys.executable, "-S", PROGRAMS / "hub.py", PORT)
        self.process = lab.near.serve(*program, shunt=True, **({"adopt": "always"} | settings))
        self.pid = self.process.popen.pid
        wait_until("it listens", lambda: lab.near.sh(f"ss -Hlnt sport = {ECHO}"))

    def connect(self, kind: int = socket.SOCK_STREAM, port: int = ECHO) -> socket.socket:
        client = self.lab.far.open_socket(kind)
        client.connect((self.lab.near.address, port))
        return client

    def connect_both(self) -> list[socket.socket]:
        return [self.connect(socket.SOCK_STREAM), self.connect(socket.SOCK_DGRAM)]

    def neglected_connection(self, unread: int) -> socket.socket:
        """A connection that the hub has stopped reading, once it has acknowledged `unread` more."""
        client = self.connect(port=NEGLECT)
        echo([client], ANSWERED_AT_FIRST)
        client.sendall(bytes(unread))
        wait_until("they are acknowledged", lambda: not unacknowledged(client))
        return client

    def socket_for(self, client: socket.socket) -> dict[str, Any]:
        """What `shunt stats` says of the client's other end."""
        if client.type == socket.SOCK_STREAM:
            # Clients of different ports can have the same port themselves.
            local, remote = (f"{a}:{p}" for a, p in (client.getpeername(), client.getsockname()))
            wanted = {"protocol": "tcp", "local": local, "remote": remote}
        else:
            wanted = {"protocol": "udp", "local": f"0.0.0.0:{client.getpeername()[1]}"}
        (found,) = (each for each in self.process.sockets() if wanted.items() <= each.items())
        return found

    def settled_reason(self, client: socket.socket) -> str | None:
        """Echoes until the socket is accelerated, or stays on the kernel for a lasting reason."""
        reason: str | None = None

        def has_settled() -> bool:
            nonlocal reason
            echo([client], 5)
            reason = self.socket_for(client)["reason"]
            return reason not in ("warming_up", "opening", "busy")

        wait_until("its fate is settled", has_settled)
        return reason

    def is_bypassed(self, clients: Sequence[socket.socket]) -> bool:
        meter = Meter(self.lab.near)
        return echo(clients, 10) > 10 * meter.packets()

    def assert_accelerates(self, clients: Sequence[socket.socket]) -> None:
        wait_until("the kernel no longer carries the echoes", lambda: self.is_bypassed(clients))

    def assert_on_the_kernel(self, clients: Sequence[socket.socket], reason: str) -> None:
        for client in clients:
            meter = Meter(self.lab.near)
            assert echo([client], 20) <= meter.packets()
            assert self.settled_reason(client) == reason

    def flood(self, port: int) -> Process:
        """Starts small datagrams at full speed, and returns once they overflow the socket."""
        target = self.connect(socket.SOCK_DGRAM, port)
        options = ("--ip", self.lab.near.address, "--port", port, "--msg-size", 64, "--time", 200)
        flooder = self.lab.far.start("sockperf", "throughput", "--dontwarmup", *options)

        def overflows() -> bool:
            flooder.assert_running()
            if self.lab.has_shunt:
                return bool(self.socket_for(target)["drops_buffer_full"])
            return bool(self.lab.near.namespace.counters()["UdpRcvbufErrors"])

        wait_until("the flood overflows its socket", overflows)
        return flooder


def unacknowledged(client: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def echo_bulk(client: socket.socket, size: int) -> None:
    data = random.Random(size).randbytes(size)
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(client.sendall, data)
        assert receive_exactly(client, size) == data
        sending.result()


def echo_insistently(client: socket.socket, number: int) -> int:
    """Repeats a datagram until it is echoed, and returns how many were lost."""
    message, sent = b"%d" % number, 0

    def is_echoed() -> bool:
        nonlocal sent
        sent += 1
        client.send(message)
        with suppress(TimeoutError):
            while client.recv(100) != message:
                pass
            return True
        return False

    client.settimeout(0.2)
    wait_until("a datagram is echoed", is_echoed)
    return sent - 1
