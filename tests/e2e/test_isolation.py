"""One socket's traffic neither starves the others nor takes more memory than its buffers."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import pytest

from testbed.clients import echo
from testbed.crowds import memory_kib
from testbed.hubs import ANSWERED_AT_FIRST, DRAIN, NEGLECT, Hub, echo_insistently
from testbed.lab import Lab, Meter, wait_until
from testbed.streams import End, Tools

pytestmark = pytest.mark.needs_shunt

TCP_REPAIR, TCP_REPAIR_QUEUE, TCP_QUEUE_SEQ = 19, 20, 21
RECEIVE_QUEUE, SEND_QUEUE = 1, 2
# Linux's first receive buffer, which only reading makes grow.
TCP_BUFFER_KIB = 128


@pytest.mark.parametrize("port", [DRAIN, NEGLECT], ids=["read", "unread"])
def test_a_flood_of_datagrams_leaves_other_sockets_their_turn(lab: Lab, port: int) -> None:
    hub = Hub(lab)
    stream, datagrams = hub.connect_both()
    hub.assert_accelerates([stream, datagrams])
    flooder, meter = hub.flood(port), Meter(lab.near)

    for number in range(50):
        echo([stream], 1)
        echo_insistently(datagrams, number)

    flooder.assert_running()
    assert meter.packets() < 20


def test_readers_that_never_read_cost_their_buffers_and_stall_nobody(lab: Lab) -> None:
    hub = Hub(lab)
    clients = hub.connect_both()
    hub.assert_accelerates(clients)
    # This much traffic faults all of the device's own buffers in, before memory is measured.
    echo(clients, 2500)
    before = memory_kib(hub.pid)

    stuck = [hub.connect(port=NEGLECT) for _ in range(50)]
    echo(stuck, ANSWERED_AT_FIRST)
    for client in stuck:
        client.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                client.send(bytes(1 << 16))
    datagrams = hub.connect(socket.SOCK_DGRAM, NEGLECT)
    echo([datagrams], ANSWERED_AT_FIRST)
    for size in [1, 1400] * 2000:
        datagrams.send(bytes(size))

    wait_until("it overflows", lambda: hub.socket_for(datagrams)["drops_buffer_full"])
    hub.assert_accelerates(clients)
    assert all(each["accelerated"] for each in hub.process.sockets() if each["remote"])
    udp_buffer_kib = datagrams.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) >> 10
    assert memory_kib(hub.pid) - before < len(stuck) * (TCP_BUFFER_KIB + 16) + 4 * udp_buffer_kib


class Forger:
    """Takes a connection over from the far kernel, to send whatever segments a test likes."""

    def __init__(self, lab: Lab, connection: socket.socket, pattern: bytes) -> None:
        connection.setsockopt(socket.SOL_TCP, TCP_REPAIR, 1)
        self._seq, self._ack = (self._position(connection, q) for q in (SEND_QUEUE, RECEIVE_QUEUE))
        lab.far.nft("table ip t { chain c { type filter hook input priority 0; policy drop; }; }")
        self._ends = connection.getsockname(), connection.getpeername()
        self._pattern = pattern
        with lab.far.namespace.entered():
            raw = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
        self._raw = lab.cleanup.enter_context(raw)

    @staticmethod
    def _position(connection: socket.socket, queue: int) -> int:
        connection.setsockopt(socket.SOL_TCP, TCP_REPAIR_QUEUE, queue)
        return connection.getsockopt(socket.SOL_TCP, TCP_QUEUE_SEQ) % 2**32

    def repeat(self, offsets: range, length: int, until: Callable[[], bool]) -> None:
        """A busy machine may drop some of the segments."""

        def has_worked() -> bool:
            if not (done := until()):
                self._send(offsets, length)
            return done

        wait_until("the segments have arrived", has_worked)

    def _send(self, offsets: range, length: int) -> None:
        (source, source_port), (target, target_port) = self._ends
        addresses = socket.inet_aton(source) + socket.inet_aton(target)
        pseudo_header = addresses + struct.pack("!HH", socket.IPPROTO_TCP, 20 + length)
        for offset in offsets:
            seq = (self._seq + offset) % 2**32
            head = struct.pack("!HHIIHH", source_port, target_port, seq, self._ack, 0x5010, 1000)
            tail = bytes(2) + self._pattern[offset : offset + length]
            words = int.from_bytes(pseudo_header + head + tail + bytes(length % 2))
            self._raw.sendto(head + (-words % 0xFFFF).to_bytes(2) + tail, (target, 0))


def test_scattered_one_byte_segments_cost_no_more_than_the_buffer(lab: Lab, tools: Tools) -> None:
    span = 60_000
    near = End(tools, lab.near, lab.near.address, "--quiet", shunt=True, adopt="always")
    connection = lab.far.connect(lab.near)
    wait_until("it is adopted", lambda: any(each["accelerated"] for each in near.process.sockets()))
    forger, meter = Forger(lab, connection, tools.pattern.read_bytes()), Meter(lab.near)

    def segments_taken() -> int:
        return int(near.process.report()["rings"][0]["rx_packets"])

    def scatter(offsets: range) -> None:
        goal = segments_taken() + len(offsets)
        forger.repeat(offsets, 1, until=lambda: segments_taken() >= goal)

    # Segments beyond the window are dropped, but fault the device's buffers in beforehand.
    scatter(range(900_000, 905_000))
    before = memory_kib(near.process.popen.pid)

    scatter(range(span - 1, 0, -4))

    assert memory_kib(near.process.popen.pid) - before < TCP_BUFFER_KIB + 64
    assert near.counts() == (0, 0)
    forger.repeat(range(0, span, 1000), 1000, until=lambda: near.counts()[1] == span)
    near.process.assert_running()
    assert meter.packets() == 0
