"""Clients that run in the test itself, on kernel sockets, and check every reply."""

import http.client
import random
import re
import socket
from collections.abc import Sequence

from testbed.lab import PORT, Host, Process


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        piece = connection.recv(count - len(data))
        assert piece, f"the stream ended after {len(data)} of {count} bytes"
        data += piece
    return data


def count_to_end(connection: socket.socket) -> int:
    """Reads until the peer's FIN, and returns how many bytes came before it."""
    return sum(map(len, iter(lambda: connection.recv(1 << 20), b"")))


def echo(connections: Sequence[socket.socket], rounds: int) -> int:
    """Has random messages echoed on each connection; returns how many went either way."""
    source = random.Random(rounds)
    for _ in range(rounds):
        messages = [source.randbytes(source.randint(1, 1200)) for _ in connections]
        for connection, message in zip(connections, messages, strict=True):
            connection.sendall(message)
        for connection, message in zip(connections, messages, strict=True):
            assert receive_exactly(connection, len(message)) == message
    return 2 * rounds * len(connections)


def fetch(connections: Sequence[socket.socket], path: str, body: bytes, rounds: int) -> int:
    """Fetches a page over HTTP on each connection; returns how many messages went either way."""
    for _ in range(rounds):
        for connection in connections:
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: lab\r\n\r\n".encode())
        for connection in connections:
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert response.status == 200
            assert response.read() == body
    return 2 * rounds * len(connections)


def start_wrk(client: Host, server: Host, path: str, *options: object) -> Process:
    """Starts a load that lasts until it gets SIGINT."""
    url = f"http://{server.address}:{PORT}{path}"
    return client.start("wrk", "-t1", "-d60", "--timeout", 60, *options, url)


def number_after(label: str, report: str) -> int:
    """The number that follows a regular expression in a program's report."""
    found = re.search(label + r"(\d+)", report)
    assert found, f"no {label!r} in:\n{report}"
    return int(found[1])
