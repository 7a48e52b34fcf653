"""A TCP and a UDP flow in each family, from the test to one echo server."""

import select
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from testbed.clients import echo
from testbed.lab import PORT, PROGRAMS, Lab, Meter, wait_until

TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM


class Flows:
    def __init__(
        self,
        lab: Lab,
        kinds: Sequence[int] = (TCP, UDP),
        versions: Sequence[int] = (4, 6),
        **settings: str,
    ) -> None:
        self.lab = lab
        program = (sys.executable, PROGRAMS / "every_echo.py", PORT)
        self.server = lab.near.start(*program, shunt=True, **settings)
        wait_until("it listens", lambda: len(lab.near.sh("ss -Hlntu").splitlines()) == 4)
        self.clients = [lab.far.connect(lab.near, k, v) for k in kinds for v in versions]

    def assert_bypassed(self) -> None:
        self.lab.near.warm_up(lambda: echo(self.clients, 25))
        meter = Meter(self.lab.near)
        meter.assert_packets_bypassed(echo(self.clients, 100), 0.95)

    def sockets(self) -> list[dict[str, Any]]:
        """What `shunt stats` says of the server's sockets that have had traffic."""
        used = [it for it in self.server.sockets() if it["rx_bytes"] or it["kernel_rx_bytes"]]
        assert len(used) == len(self.clients)
        return used

    def await_hand_back(self) -> None:
        """Waits until the kernel has the connections, and the device has removed their rules."""

        def has_connections() -> bool:
            return any(it["adopted"] for it in self.sockets() if it["protocol"] == "tcp")

        def has_rules_to_remove() -> bool:
            return any(it["pending_rules"] for it in self.server.report()["rings"])

        wait_until("the connections are the kernel's", lambda: not has_connections())
        wait_until("their rules are gone", lambda: not has_rules_to_remove())

    def answered(self, seconds: float = 0.1, message: bytes = b"?") -> int:
        """Sends on each flow, and returns how many get an answer in time."""
        for client in self.clients:
            client.send(message)
        time.sleep(seconds)
        return len(select.select(self.clients, [], [], 0)[0])

    def discard_answers(self) -> None:
        for client in self.clients:
            client.send(b"the end")
            while not client.recv(1 << 20).endswith(b"the end"):
                pass
