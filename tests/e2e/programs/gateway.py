"""gateway.py ADDRESS PORT: a feed handler and an order gateway, whose market is an echo server.

It trades on a TCP and a UDP socket as often as each input line says. It checks every timestamp, and
prints how many of them were the card's.
"""

import fcntl
import select
import socket
import struct
import sys
import time

SO_TIMESTAMPING, SO_RXQ_OVFL, SIOCGSTAMPNS = 37, 40, 0x8907
TX_HARDWARE, TX_SOFTWARE, SOFTWARE, RAW_HARDWARE = 1 << 0, 1 << 1, 1 << 4, 1 << 6
OPT_ID, OPT_TSONLY = 1 << 7, 1 << 11
ORDER = b"buy 100!"
# Nanoseconds. A card's clock is compared with the system's only now and then.
SLACK = 1_000_000

market = sys.argv[1], int(sys.argv[2])
flags = TX_SOFTWARE | SOFTWARE | TX_HARDWARE | RAW_HARDWARE | OPT_ID | OPT_TSONLY
orders, quotes, feed = socket.socket(), *(socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
for s in orders, quotes, feed:
    s.connect(market)
for s in orders, quotes:
    s.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPING, flags)
feed.setsockopt(socket.SOL_SOCKET, SO_RXQ_OVFL, 1)


def assert_since(start: int, seconds: int, nanos: int) -> None:
    assert start - SLACK <= seconds * 10**9 + nanos <= time.time_ns() + SLACK


def trade(s: socket.socket, key: int) -> bool:
    """Sends an order, and waits for its stamp. Returns whether that is the card's."""
    start, errors = time.time_ns(), select.poll()
    errors.register(s, 0)
    s.send(ORDER)
    assert errors.poll(30_000) == [(s.fileno(), select.POLLERR)]
    (*_, times), (*_, error) = s.recvmsg(0, 999, socket.MSG_ERRQUEUE)[1]
    software, _, hardware = struct.iter_unpack("qq", times)
    assert_since(start, *max(software, hardware))
    assert struct.unpack_from("12xI", error) == (key,)
    assert s.recv(len(ORDER), socket.MSG_WAITALL) == ORDER
    return hardware != (0, 0)


def read_quote() -> None:
    start = time.time_ns()
    feed.send(ORDER)
    assert feed.recvmsg(99, 99)[:2] == (ORDER, [])
    assert_since(start, *struct.unpack("qq", fcntl.ioctl(feed, SIOCGSTAMPNS, bytes(16))))


sent = 0
for line in sys.stdin:
    by_card = 0
    for _ in range(int(line)):
        # A connection's stamp has the number of its last byte.
        by_card += trade(orders, (sent + 1) * len(ORDER) - 1) + trade(quotes, sent)
        read_quote()
        sent += 1
    print(by_card, flush=True)
