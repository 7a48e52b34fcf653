"""Has checked messages echoed over TCP and UDP until its input ends: survivor.py ADDRESS PORT.

Each line of input makes it fork a child, which checks that it can use a socket of its own.
"""

import os
import random
import select
import signal
import socket
import sys
import time
from pathlib import Path

peer = (sys.argv[1], int(sys.argv[2]))
stream, datagrams = socket.create_connection(peer), socket.socket(type=socket.SOCK_DGRAM)
datagrams.connect(peer)
datagrams.settimeout(0.5)


def echo_on_stream(message: bytes) -> None:
    stream.sendall(message)
    echo = b""
    while len(echo) < len(message):
        piece = stream.recv(len(message) - len(echo))
        assert piece, "the stream ended"
        echo += piece
    assert echo == message, "the stream is corrupt"


def echo_a_datagram(client: socket.socket, message: bytes) -> None:
    """Retries, because a datagram that a panic interrupts may be lost or repeated."""
    while True:
        client.send(message)
        try:
            while client.recv(2000) != message:
                pass
            return
        except TimeoutError:
            pass


def fork() -> None:
    if (child := os.fork()) == 0:
        own = socket.socket(type=socket.SOCK_DGRAM)
        own.connect(peer)
        own.settimeout(0.5)
        echo_a_datagram(own, b"child")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child failed"


while True:
    for _ in range(20):
        echo_on_stream(random.randbytes(random.choice([50, 50, 1000, 20_000])))
    echo_a_datagram(datagrams, random.randbytes(50))
    if select.select([0], [], [], 0)[0]:
        if not os.read(0, 1):
            break
        fork()
        print("forked", flush=True)

echo_on_stream(b"no byte is left over")
assert not signal.pthread_sigmask(signal.SIG_BLOCK, []), "signals are left blocked"
stream.close()
datagrams.close()
# The test gives up if the connection stays established, which is state 01.
while " 01 " in Path("/proc/net/tcp").read_text():
    time.sleep(0.01)
print("intact")
