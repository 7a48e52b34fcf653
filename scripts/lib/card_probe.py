"""The two ends of the UDP checks of scripts/test-hardware.

usage: card_probe.py ROLE INTERFACE SERVER-ADDRESS PORT

The role `serve` runs on the peer's kernel. Each other role runs under Shunt, prints what it found
as its last line, and fails if that is wrong.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROLE, INTERFACE, SERVER, PORT = sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4])
GROUP = "239.255.77.1"
SO_TIMESTAMPING, SO_MAX_PACING_RATE, UDP_NO_CHECK6_TX, DUMMY = 37, 47, 101, 0x400
RX_HARDWARE, RX_SOFTWARE, REPORT_SOFTWARE, REPORT_HARDWARE = 4, 8, 16, 64
# A request's first byte says what the server does with it.
ECHO, TO_GROUP, BURST, MARK, SPAN, CHECKED_IPV6, UNCHECKED_IPV6 = (bytes([it]) for it in range(7))
BURST_LENGTH = 1000


def serve() -> None:
    server, ipv6 = socket.socket(type=socket.SOCK_DGRAM), None
    server.bind((SERVER, PORT))
    server.setsockopt(0, socket.IP_MULTICAST_IF, socket.inet_aton(SERVER))
    marks = []
    while True:
        request, client = server.recvfrom(1 << 16)
        kind = request[:1]
        if kind == ECHO:
            server.sendto(request, client)
        elif kind == TO_GROUP:
            server.sendto(request, (GROUP, PORT))
        elif kind == BURST:
            for number in range(BURST_LENGTH):
                server.sendto(number.to_bytes(64, "big"), client)
        elif kind == MARK:
            marks.append(time.monotonic())
        elif kind == SPAN:
            server.sendto(struct.pack("!Id", len(marks), marks[-1] - marks[0]), client)
        else:
            ipv6 = ipv6 or socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
            ipv6.setsockopt(socket.IPPROTO_UDP, UDP_NO_CHECK6_TX, kind == UNCHECKED_IPV6)
            address = socket.inet_ntop(socket.AF_INET6, request[1:17])
            ipv6.sendto(request, (address, PORT, 0, socket.if_nametoindex(INTERFACE)))


def expect(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(problem)


def udp_socket(family: int = socket.AF_INET) -> socket.socket:
    """A blocking socket whose receives give up after two seconds."""
    udp = socket.socket(family, socket.SOCK_DGRAM)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 2, 0))
    return udp


def kernel_datagrams() -> int:
    """The UDP datagrams that the kernel has received and sent."""
    lines = Path("/proc/net/snmp").read_text().splitlines()
    counts = dict(zip(*(line.split() for line in lines if line.startswith("Udp:")), strict=True))
    with contextlib.suppress(FileNotFoundError):
        counts |= (line.split() for line in Path("/proc/net/snmp6").read_text().splitlines())
    return sum(int(counts.get(it, 0)) for it in ("InDatagrams", "OutDatagrams", "Udp6InDatagrams"))


def settle(exchange: Callable[[], object]) -> None:
    """Repeats `exchange` until the kernel sees hardly any of it."""
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        before = kernel_datagrams()
        for _ in range(50):
            exchange()
        if kernel_datagrams() - before < 10:
            return
    sys.exit("the kernel still carries the traffic; see `shunt stats`, or quieten the host")


def echo(udp: socket.socket, size: int = 64) -> None:
    request = ECHO + os.urandom(size - 1)
    udp.send(request)
    expect(udp.recv(1 << 16) == request, f"an echo of {size} bytes differs")


def client(*options: tuple[int, int]) -> socket.socket:
    """An accelerated socket with these `SOL_SOCKET` options."""
    udp = udp_socket()
    for name, value in options:
        udp.setsockopt(socket.SOL_SOCKET, name, value)
    udp.connect((SERVER, PORT))
    settle(lambda: echo(udp))
    return udp


def sizes() -> str:
    udp = client()
    for size in [*range(1, 1400)] * 2:
        echo(udp, size)
    settle(lambda: echo(udp, 1000))
    return "every size came back intact"


def burst() -> str:
    udp = client((socket.SO_RCVBUF, 1 << 20))
    for _ in range(20):
        udp.send(BURST)
        for number in range(BURST_LENGTH):
            expect(udp.recv(99) == number.to_bytes(64, "big"), f"datagram {number} was lost")
    return sizes() + ", as did 20 bursts"


def batch() -> str:
    """Shunt cuts a message with UDP_SEGMENT into a batch, of inline frames or else of pointers."""
    udp = client((socket.SO_RCVBUF, 1 << 20))
    for size in [100, 1200] * 10:
        datagrams = [ECHO + os.urandom(size - 1) for _ in range(40)]
        udp.sendmsg([b"".join(datagrams)], [(socket.IPPROTO_UDP, 103, struct.pack("H", size))])
        for sent in datagrams:
            expect(udp.recv(2000) == sent, f"a datagram of {size} bytes was lost or damaged")
    return "20 batches came back intact"


def multicast() -> str:
    requests, member = client(), udp_socket()
    member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    member.bind((GROUP, PORT))
    index = struct.pack("i", socket.if_nametoindex(INTERFACE))
    member.setsockopt(0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(GROUP) + bytes(4) + index)

    def hear(size: int = 64) -> None:
        request = TO_GROUP + os.urandom(size - 1)
        requests.send(request)
        expect(member.recv(1 << 16) == request, "a datagram was lost, repeated or damaged")

    # A switch may take a while to learn of the member.
    time.sleep(1)
    settle(hear)
    if ROLE == "two-members":
        subprocess.run([sys.executable, sys.argv[0], "multicast", *sys.argv[2:]], check=True)
        return "a second process heard the feed too"
    for _ in range(20):
        hear(1000)
        hear(20_000)
    return "each datagram came once, also in fragments"


def timestamps() -> str:
    udp = client((SO_TIMESTAMPING, RX_HARDWARE | RX_SOFTWARE | REPORT_SOFTWARE | REPORT_HARDWARE))
    offsets = []
    for _ in range(100):
        before = time.time_ns()
        udp.send(ECHO)
        ((_, _, stamps),) = udp.recvmsg(99, 999)[1]
        seconds, nanos, _, _, card_seconds, card_nanos = struct.unpack("6q", stamps)
        software, hardware = seconds * 10**9 + nanos, card_seconds * 10**9 + card_nanos
        expect(before - 5000 <= software <= time.time_ns(), "a stamp is outside its round trip")
        expect(hardware != 0, "a datagram has no hardware timestamp")
        offsets.append(hardware - software)
    return f"the card's time keeps within {max(offsets) - min(offsets)} ns of the converted one"


def rate() -> str:
    limit, count, size = 1_250_000, 200, 1200
    udp = client((SO_MAX_PACING_RATE, limit))
    for _ in range(count):
        udp.send(MARK + bytes(size - 1))
    udp.send(SPAN)
    arrived, seconds = struct.unpack("!Id", udp.recv(99))
    expect(arrived == count, f"only {arrived} of {count} datagrams arrived")
    share = (count - 1) * (size + 42) / seconds / limit
    expect(0.7 < share < 1.3, f"the card sent at {share:.0%} of the limit")
    return f"the card sent at {share:.0%} of 10 Mbit/s"


def long_nops() -> str:
    udp = client()

    def exchange() -> None:
        for size in 1, 150, 1400:
            udp.send(ECHO * size, DUMMY)
        echo(udp)

    for _ in range(20):
        settle(exchange)
    return "the card skips a NOP of any length"


def first_fragments() -> str:
    def replayed() -> int:
        lines = Path("/proc/net/dev").read_text().replace(":", " ").splitlines()
        return next(int(line.split()[2]) for line in lines if line.split()[0] == "lo")

    udp = client()
    before = replayed()
    for _ in range(100):
        echo(udp, 20_000)
    return f"a port's rule takes {'the first' if replayed() - before >= 100 else 'no'} fragment"


def zero_checksum() -> str:
    rows = (line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines())
    own = [bytes.fromhex(row[0]) for row in rows if row[5] == INTERFACE and row[3] == "20"]
    if not own:
        return "not tried: the interface has no link-local IPv6 address"
    requests, udp = client(), udp_socket(socket.AF_INET6)
    udp.bind(("::", PORT))

    def exchange(*kinds: bytes) -> None:
        for kind in *kinds, CHECKED_IPV6:
            requests.send(kind + own[0])
        expect(udp.recv(99)[:1] == CHECKED_IPV6, "the card passes a zero checksum over IPv6")

    settle(exchange)
    exchange(UNCHECKED_IPV6)
    return "it is dropped, as Linux drops it"


ROLES: dict[str, Callable[[], str | None]] = {
    "serve": serve,
    "sizes": sizes,
    "burst": burst,
    "batch": batch,
    "multicast": multicast,
    "two-members": multicast,
    "timestamps": timestamps,
    "rate": rate,
    "long-nops": long_nops,
    "first-fragments": first_fragments,
    "zero-checksum": zero_checksum,
}
print(ROLES[ROLE]())
