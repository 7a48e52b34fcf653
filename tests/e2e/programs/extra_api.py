"""Checks of the extra API, made through libvma's offsets and not through Shunt's header.

Usage: extra_api.py CHECK PEER PORT. The peer echoes on both TCP and UDP.
"""

import ctypes
import errno
import os
import select
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, byref, c_int, c_long, c_size_t, c_void_p, string_at
from socket import (
    MSG_DONTWAIT,
    MSG_PEEK,
    MSG_TRUNC,
    MSG_WAITALL,
    SHUT_WR,
    SOCK_DGRAM,
    SOCK_STREAM,
    SOL_SOCKET,
    inet_ntoa,
    socket,
)
from typing import Any

REGISTER, ZCOPY, FREE, ADD_RULE, OFFLOAD, RINGS_NUM, RINGS_FDS = 0, 8, 16, 24, 32, 48, 56
DUMP, MODIFY_RING, MASK = 96, 144, 152
LENT, FORCE = 0x40000, 0x1000000
DROP, RECV, HOLD = range(3)
PEER, PATIENCE = (sys.argv[2], int(sys.argv[3])), 30
Callback = CFUNCTYPE(c_int, c_int, c_size_t, c_void_p, c_void_p, c_void_p)

table = c_void_p()
assert ctypes.CDLL(None).getsockopt(-1, SOL_SOCKET, 2800, byref(table), byref(c_int(8))) == 0


def word(address: int) -> int:
    return c_long.from_address(address).value


def call(offset: int, *arguments: Any) -> int:
    """The entry's result, or minus errno."""
    function = CFUNCTYPE(c_int, use_errno=True)(word((table.value or 0) + offset))
    plain = (each.fileno() if isinstance(each, socket) else each for each in arguments)
    result: int = function(*(c_long(each) if isinstance(each, int) else each for each in plain))
    return -ctypes.get_errno() if result < 0 else result


def connect(kind: int) -> socket:
    s = socket(type=kind)
    s.connect(PEER)
    return s


def is_accelerated(s: socket) -> bool:
    """By the line that dump_fd_stats logs."""
    assert call(DUMP, s, 3) == 0
    with open(os.environ["SHUNT_LOG_FILE"]) as log:
        line = log.readlines()[-1]
    assert f"fd {s.fileno()}:" in line
    return "path=accelerated" in line and " rx_packets=0" not in line


def warm(s: socket) -> socket:
    for _ in range(50):
        s.send(b"warm")
        assert s.recv(9) == b"warm"
    return s


def accelerated(kind: int) -> socket:
    s, deadline = connect(kind), time.monotonic() + PATIENCE
    while not is_accelerated(warm(s)):
        assert time.monotonic() < deadline
    return s


def borrow(s: socket, flags: int = 0, room: int = 40) -> tuple[int, int, bytes]:
    """The result of recvfrom_zcopy, its flags and its buffer."""
    buffer, inout = ctypes.create_string_buffer(room), c_int(flags)
    return call(ZCOPY, s, buffer, room, byref(inout), None, None), inout.value, buffer.raw


def payload(record: bytes) -> bytes:
    count, _, vectors, base, size = struct.unpack("5Q", record)
    assert (count, vectors) == (1, 1)
    return string_at(base, size)


def mask() -> None:
    bits = {0: 0, 8: 1, 16: 2, 24: 3, 32: 4, 96: 5, 48: 10, 56: 11, 144: 20}
    assert word((table.value or 0) + MASK) == sum(1 << bit for bit in bits.values())
    for offset in set(range(0, 168, 8)) - {MASK, *bits}:
        assert call(offset, 0, 0, 0, 0) == -errno.EOPNOTSUPP, offset
    reader, writer = os.pipe()
    for offset in REGISTER, FREE, DUMP:
        assert call(offset, reader, None, 0) == -errno.EINVAL
    assert call(RINGS_NUM, writer) == 0
    assert call(MODIFY_RING, struct.pack("4i", 2, reader, 0, 0)) == -errno.EBADFD
    assert call(MODIFY_RING, struct.pack("4i", 1, reader, 0, 0)) == -errno.EOPNOTSUPP


def loans() -> None:
    for kind in SOCK_DGRAM, SOCK_STREAM:
        for s in connect(kind), accelerated(kind):
            assert borrow(s, MSG_DONTWAIT)[0] == -errno.EAGAIN
            assert borrow(s, room=23 if kind == SOCK_DGRAM else 39)[0] == -errno.ENOBUFS
            records = []
            for n in range(100):
                s.send(b"%03d" % n)
                size, flags, record = borrow(s)
                assert (size, flags) == (3, LENT)
                records.append(record)
            s.send(b"end")
            assert s.recv(9) == b"end"
            if kind == SOCK_STREAM:
                s.shutdown(SHUT_WR)
                assert borrow(s)[:2] == (0, 0)
            assert [payload(each) for each in records] == [b"%03d" % n for n in range(100)]
            stride = 16 if kind == SOCK_DGRAM else 32
            assert call(FREE, connect(kind), records[0][8:], 1) == -errno.ENOENT
            assert call(FREE, s, b"".join(each[8 : 8 + stride] for each in records), 100) == 0
            assert call(FREE, s, records[-1][8:], 1) == -errno.ENOENT


def in_place() -> None:
    for kind in SOCK_DGRAM, SOCK_STREAM:
        s, kept, deadline = accelerated(kind), dict[bytes, bytes](), time.monotonic() + PATIENCE
        # The ring goes round several times meanwhile.
        while len(kept) < 200:
            assert time.monotonic() < deadline
            s.send(message := os.urandom(50))
            size, flags, record = borrow(s, FORCE)
            assert (size, flags & LENT, payload(record)) == (50, LENT, message)
            (base,) = struct.unpack_from("Q", record, 24)
            if is_in_place(s, base):
                kept[message] = record
            else:
                assert call(FREE, s, record[8:], 1) == 0
        for message, record in kept.items():
            assert payload(record) == message and call(FREE, s, record[8:], 1) == 0
        # The freed buffers go back to the card with later loans, and carry plain traffic too.
        for _ in range(100):
            s.send(b"again")
            assert call(FREE, s, borrow(s)[2][8:], 1) == 0
        for _ in range(3):
            assert is_accelerated(warm(s))


def is_in_place(s: socket, address: int) -> bool:
    """A message that was not copied still has its packet's ports in front of it."""
    ports = struct.pack("!HH", PEER[1], s.getsockname()[1])
    header_lengths = [8] if s.type == SOCK_DGRAM else [20, 32]
    # A copy may start a mapping, and reading this file cannot crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory, suppress(OSError):
        return any(os.pread(memory.fileno(), 4, address - it) == ports for it in header_lengths)
    return False


def in_place_after_waiting() -> None:
    """Each way to wait leaves a burst of datagrams on the ring, as it does a lone segment."""
    deadline = time.monotonic() + PATIENCE
    for kind, count in (SOCK_DGRAM, 4), (SOCK_STREAM, 1):
        s = accelerated(kind)
        for wait in waiters(s)[:3]:
            lent = 0
            # The service thread may take a message first.
            while lent < count:
                assert time.monotonic() < deadline
                sent, lent = [os.urandom(50) for _ in range(count)], 0
                assert all(map(s.send, sent))
                time.sleep(0.002)
                for message in sent:
                    assert wait(PATIENCE)
                    record = borrow(s, FORCE | MSG_DONTWAIT)[2]
                    assert payload(record) == message
                    lent += is_in_place(s, struct.unpack_from("Q", record, 24)[0])
                    assert call(FREE, s, record[8:], 1) == 0


def in_place_in_the_callback() -> None:
    """What it holds outlasts a lap of the ring, and what it lets through is read once."""
    deadline = time.monotonic() + PATIENCE
    for kind in SOCK_DGRAM, SOCK_STREAM:
        s = accelerated(kind)
        judge, wait = Judge(s), waiters(s)[0]
        sent = [word.ljust(50) for word in (b"drop", b"hold", b"read")]
        while sum(is_in_place(s, each) for each in judge.held) < 5:
            assert time.monotonic() < deadline
            judge.seen.clear()
            for count, data in enumerate(sent[:2], 1):
                s.send(data)
                while len(judge.seen) < count:
                    assert not wait(0.001)
            s.send(sent[2])
            assert (s.recv(99), judge.seen) == (sent[2], sent)
        assert judge.facts == {(s.fileno(), 1, 77, 80, True, (PEER, s.getsockname()))}
        assert call(REGISTER, s, None, None) == 0
        for _ in range(2):
            assert is_accelerated(warm(s))
        assert {string_at(each, 50) for each in judge.held} == {sent[1]}
        records = b"".join(struct.pack("2Q", each, 0) for each in judge.held)
        assert call(FREE, s, records, len(judge.held)) == 0


def loan_limit() -> None:
    s, records = connect(SOCK_DGRAM), []
    s.send(b"short of room")
    assert borrow(s, room=24)[:2] == (13, LENT | MSG_TRUNC)
    while s.send(bytes(60000)) and (lent := borrow(s, FORCE))[0] == 60000:
        records.append(lent[2])
        assert len(records) * 60000 <= 16 << 20
    assert lent[0] == -errno.ENOBUFS and len(records) > 200
    assert borrow(s) == (40, 0, bytes(40))
    assert call(FREE, s, b"".join(each[8:24] for each in records), len(records)) == 0
    s.send(b"again")
    assert payload(borrow(s, FORCE)[2]) == b"again"


class Judge:
    """A callback that follows each message's first letter, and answers "ask" with "recv"."""

    def __init__(self, s: socket) -> None:
        self.socket, self.function = s, Callback(self.judge)
        self.seen: list[bytes] = []
        self.held: list[int] = []
        self.facts: set[object] = set()
        assert call(REGISTER, s, self.function, 77) == 0

    def judge(self, fd: int, count: int, vectors: int, info: int, context: int) -> int:
        size, packet, source, destination, length = struct.unpack("5Q", string_at(info, 40))
        ends = (struct.unpack("!2xH4s", string_at(each, 8)) for each in (source, destination))
        names = tuple((inet_ntoa(address), port) for port, address in ends)
        self.facts.add((fd, count, context, size, length == word(vectors + 8), names))
        self.seen.append(data := string_at(word(vectors), length))
        if data == b"ask":
            self.socket.send(b"recv")
        elif data.rstrip() == b"hold":
            self.held.append(packet)
        return {b"r": RECV, b"h": HOLD}.get(data[:1], DROP)


def waiters(s: socket) -> list[Callable[[float], object]]:
    """Each way to wait for the socket to be readable, for some seconds."""
    poller, level, edge = select.poll(), select.epoll(), select.epoll()
    poller.register(s, select.POLLIN)
    edge.register(s, select.EPOLLIN | select.EPOLLET)
    event = struct.pack("=IQ" if os.uname().machine == "x86_64" else "IQ", select.EPOLLIN, 1 << 40)
    assert ctypes.CDLL(None).epoll_ctl(level.fileno(), 1, s.fileno(), event) == 0
    return [
        lambda t: poller.poll(t * 1000),
        lambda t: select.select([s], [], [], t)[0],
        level.poll,
        edge.poll,
    ]


def callback() -> None:
    for kind in SOCK_DGRAM, SOCK_STREAM:
        assert call(OFFLOAD, 0, threading.get_ident()) == 0
        on_kernel = connect(kind)
        assert call(OFFLOAD, 1, threading.get_ident()) == 0
        for s in on_kernel, accelerated(kind):
            judge = Judge(s)
            s.send(b"ask")
            assert (s.recv(9, MSG_PEEK), s.recv(9), judge.seen) == (
                b"recv",
                b"recv",
                [b"ask", b"recv"],
            )
            for wait in waiters(s):
                judge.seen.clear()
                for count, data in enumerate((b"drop", b"hold"), 1):
                    s.send(data)
                    while len(judge.seen) < count:
                        assert not wait(0.01)
                s.send(b"ask")
                assert wait(PATIENCE) and s.recv(9) == b"recv"
                assert judge.seen == [b"drop", b"hold", b"ask", b"recv"]
            assert [string_at(each, 4) for each in judge.held] == [b"hold"] * 4
            assert (
                call(FREE, s, b"".join(struct.pack("2Q", each, 0) for each in judge.held), 4) == 0
            )
            assert judge.facts == {(s.fileno(), 1, 77, 80, True, (PEER, s.getsockname()))}
            if kind == SOCK_STREAM:
                s.send(b"read")
                assert s.recv(1) == b"r"
                s.send(b"ask")
                assert s.recv(7, MSG_WAITALL) == b"eadrecv"
            assert call(REGISTER, s, None, None) == 0
            assert is_accelerated(warm(s)) == (s is not on_kernel)


def threads_share_a_callback() -> None:
    s, got = accelerated(SOCK_DGRAM), list[bytes]()
    judge = Judge(s)
    readers = [
        threading.Thread(target=lambda: got.extend(s.recv(9) for _ in range(20))) for _ in range(3)
    ]
    for reader in readers:
        reader.start()
    sent = [b"%s%d" % (kind, n) for n in range(60) for kind in (b"d", b"r")]
    for data in sent:
        s.send(data)
    for reader in readers:
        reader.join()
    assert judge.seen == sent and sorted(got) == sorted(sent[1::2])


def rules_and_threads() -> None:
    made: list[socket] = []
    go = threading.Event()

    def connect_when_told() -> None:
        go.wait()
        made.append(connect(SOCK_DGRAM))

    other = threading.Thread(target=connect_when_told)
    other.start()
    assert call(OFFLOAD, 0, other.ident) == 0
    go.set()
    other.join()
    before = accelerated(SOCK_STREAM)
    assert (call(RINGS_NUM, made[0]), call(RINGS_NUM, before)) == (0, 1)
    assert not is_accelerated(warm(made[0]))

    assert call(ADD_RULE, b"use nonsense") == -errno.EINVAL
    assert call(ADD_RULE, b"use os tcp_client *:%d:*:*" % PEER[1]) == 0
    assert not is_accelerated(warm(connect(SOCK_STREAM))) and is_accelerated(warm(before))


def opting_in() -> None:
    """Run with SHUNT_ADOPT=never."""
    before = connect(SOCK_DGRAM)
    assert call(OFFLOAD, 1, threading.get_ident()) == 0
    accelerated(SOCK_DGRAM)
    accelerated(SOCK_STREAM)
    assert not is_accelerated(warm(before))


def ring_descriptor() -> None:
    ring = c_int()

    def arm() -> int:
        return call(MODIFY_RING, struct.pack("4i", 2, ring.value, 0, 0))

    def falls_quiet() -> bool:
        return any(
            arm() == 0 and not select.select([ring.value], [], [], 0.02)[0] for _ in range(500)
        )

    for kind in SOCK_DGRAM, SOCK_STREAM:
        for s in connect(kind), accelerated(kind):
            assert call(RINGS_FDS, s, byref(ring), 1) == 1
            # The pause lets the service thread take the message from the ring first.
            for pause in 0, 0.1:
                assert falls_quiet()
                s.send(b"wake")
                time.sleep(pause)
                assert select.select([ring.value], [], [], PATIENCE)[0]
                assert s.recv(9, MSG_PEEK) == b"wake"
                assert arm() == 1 or select.select([ring.value], [], [], 0)[0]
                assert s.recv(9) == b"wake"
            s.close()


globals()[sys.argv[1]]()
