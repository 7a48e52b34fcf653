"""Sending and receiving in bulk."""

import hashlib
from socket import MSG_DONTWAIT, socket

from support.constants import PATIENCE, QUIET
from support.readiness import ready
from support.results import outcome

PERIOD = 65521  # a prime, so that no buffer size hides a repeated or missing block


def pattern(size: int) -> bytes:
    """The first `size` bytes of a fixed stream."""
    block = hashlib.shake_128(b"pattern").digest(min(size, PERIOD))
    return (block * (size // PERIOD + 1))[:size]


def exactly(s: socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size and (piece := s.recv(size - len(data))):
        data += piece
    return bytes(data)


def to_end(s: socket) -> tuple[bytes, str]:
    """Everything left on a stream, and how it ended."""
    data = bytearray()
    while isinstance(piece := outcome(s.recv, 1 << 16), bytes) and piece:
        data += piece
    return bytes(data), piece or "EOF"


def in_order(s: socket, expected: int) -> list[bytes]:
    """The expected number of datagrams and any that follow closely, as they come."""
    got: list[bytes] = []
    while ready(s, limit=PATIENCE if len(got) < expected else QUIET) == "IN":
        got.append(s.recv(1 << 16))
    return got


def collect(s: socket, expected: int) -> list[bytes]:
    """The same, sorted."""
    return sorted(in_order(s, expected))


def fill(s: socket) -> int:
    """Sends the pattern until the socket would block; returns how much it took."""
    block, total = pattern(PERIOD), 0
    while (sent := outcome(s.send, block[total % PERIOD :], MSG_DONTWAIT)) != "EAGAIN":
        total += sent
        assert total < 1 << 26, "the send buffer never fills"
    return total
