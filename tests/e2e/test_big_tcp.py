"""The kernel gives `packet` merged frames that are too long for an IP length field."""

import socket
import sys

import pytest

from testbed.lab import PORT, Lab, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

BLOCK = bytes(range(251)) * 4000
READER = f"""import socket, sys
s = socket.create_connection((sys.argv[1], {PORT}))
while s.recv({len(BLOCK)}, socket.MSG_WAITALL) == bytes(range(251)) * 4000:
    s.send(b"!")
"""


def test_big_tcp_frames_are_received(lab: Lab) -> None:
    lab.far.sh("ip link set wire0 gso_max_size 400000")
    listener = lab.far.open_socket(version=6)
    listener.bind(("fd77::2", PORT))
    listener.listen()
    reader = lab.near.start(
        sys.executable, "-S", "-c", READER, "fd77::2", shunt=True, adopt="always"
    )
    sender, _ = listener.accept()
    sender.settimeout(60)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)

    def frames_are_long() -> bool:
        before = reader.report()["rings"]
        for _ in range(10):
            sender.sendall(BLOCK)
            assert sender.recv(1) == b"!"
        if not before:
            return False
        (ring,) = reader.report()["rings"]
        assert ring["drops_malformed"] == 0
        size, frames = (ring[it] - before[0][it] for it in ("rx_bytes", "rx_packets"))
        return bool(size > 70_000 * frames)

    with sender:
        wait_until("the ring's frames are longer than 64 KiB", frames_are_long)
