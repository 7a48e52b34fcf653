"""Peers that come and go are left to the kernel, and those that stay are not."""

import socket
import sys

import pytest

from testbed.clients import echo
from testbed.lab import PATIENCE, PORT, PROGRAMS, Lab, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]


def test_short_connections_stop_being_adopted_and_one_that_lasts_still_is(lab: Lab) -> None:
    server = lab.near.serve(sys.executable, PROGRAMS / "hub.py", PORT, shunt=True, adopt="always")

    def adoptions_among(connections: int) -> int:
        before = server.report()["totals"]["adoptions"]
        for _ in range(connections):
            with lab.far.connect(lab.near) as client:
                echo([client], 1)
        return int(server.report()["totals"]["adoptions"] - before)

    assert adoptions_among(20) == 20
    wait_until("most are left to the kernel", lambda: adoptions_among(300) < 100)

    lasting = lab.far.connect(lab.near)
    lab.near.warm_up(lambda: echo([lasting], 100))


def test_a_udp_server_with_a_new_peer_for_each_query_is_handed_back(lab: Lab) -> None:
    server = lab.near.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT, shunt=True)
    steady = lab.far.connect(lab.near, socket.SOCK_DGRAM)
    lab.near.warm_up(lambda: echo([steady], 50))
    ports = iter(range(10_000, 30_000))

    def reason_after_more_peers() -> object:
        with lab.far.namespace.entered():
            for _ in range(1000):
                with socket.socket(type=socket.SOCK_DGRAM) as client:
                    client.settimeout(PATIENCE)
                    client.bind(("", next(ports)))
                    client.sendto(b"query", (lab.near.address, PORT))
                    assert client.recv(100) == b"query"
        return server.sockets()[0]["reason"]

    wait_until("it is handed back", lambda: reason_after_more_peers() == "many_peers")
    assert not server.sockets()[0]["adopted"]
