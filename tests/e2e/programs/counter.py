"""Counts numbered datagrams to a port or a group, and answers one command a line.

usage: counter.py PORT [GROUP]

`read N` receives N datagrams, and says how many of them were in their place. `buffer BYTES` sets
the receive buffer. `echo ADDRESS N` makes N round trips on one TCP connection, which it keeps.
`drain` receives all that waits, and says how many that was.
"""

import select
import socket
import sys

SO_RCVBUFFORCE = 33


def count_in_place(receiver: socket.socket, count: int) -> int:
    for expected in range(count):
        try:
            if int(receiver.recv(99)) != expected:
                return expected
        except TimeoutError:
            return expected
    return count


def drain(receiver: socket.socket) -> int:
    count = 0
    while select.select([receiver], [], [], 0.2)[0]:
        receiver.recv(99)
        count += 1
    return count


def main() -> None:
    port, groups = int(sys.argv[1]), sys.argv[2:]
    receiver = socket.socket(type=socket.SOCK_DGRAM)
    receiver.bind(("", port))
    for group in groups:
        request = socket.inet_aton(group) + bytes(4)
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
    receiver.settimeout(10)
    stream = None
    for line in sys.stdin:
        match line.split():
            case ["read", count]:
                print(count_in_place(receiver, int(count)), flush=True)
            case ["drain"]:
                print(drain(receiver), flush=True)
            case ["buffer", size]:
                receiver.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, int(size))
                print("done", flush=True)
            case ["echo", address, count]:
                stream = stream or socket.create_connection((address, port))
                for number in range(int(count)):
                    stream.sendall(b"%08d" % number)
                    assert int(stream.recv(8, socket.MSG_WAITALL)) == number
                print("done", flush=True)


main()
