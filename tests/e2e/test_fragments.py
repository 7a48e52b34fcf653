"""Datagrams longer than the MTU bypass the kernel, unless it would treat them otherwise."""

import random
import socket
import sys

import pytest

from testbed.lab import PORT, PROGRAMS, Lab, Meter, wait_until

pytestmark = pytest.mark.needs_shunt

# Around the ends of the first two fragments in both IP versions, and the longest.
SIZES = 1453, 1473, 2888, 2889, 2952, 2953, 8000, 65507
CUTTING, JOINING = {"IpFragCreates", "Ip6FragCreates"}, {"IpReasmReqds", "Ip6ReasmReqds"}


class Echoes:
    """A server under Shunt, and a client on the kernel for each IP version."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        program = sys.executable, PROGRAMS / "udp_echo.py", PORT
        self.server = lab.near.serve(*program, shunt=True, adopt="always")
        self.clients = [lab.far.connect(lab.near, socket.SOCK_DGRAM, version) for version in (4, 6)]

    def kernels_part(self) -> set[str]:
        """Exchanges each size, and returns what the server's kernel did with fragments."""
        meter = Meter(self.lab.near)
        for client in self.clients:
            for message in map(random.randbytes, SIZES):
                client.send(message)
                assert client.recv(1 << 16) == message
        return (CUTTING | JOINING).intersection(meter.read())

    def await_part(self, *part: str) -> None:
        wait_until(f"the kernel does only {part}", lambda: self.kernels_part() == set(part))


@pytest.mark.parametrize("device", ["packet", "xdp", "mlx5", "verbs"])
def test_long_datagrams_bypass_the_kernel(lab: Lab) -> None:
    # A card cannot tell whose a later fragment is.
    Echoes(lab).await_part(*(JOINING if lab.device in ("mlx5", "verbs") else []))


@pytest.mark.parametrize("device", ["packet"])
def test_a_rule_that_would_see_fragments_gets_them(lab: Lab) -> None:
    echoes = Echoes(lab)
    echoes.await_part()

    lab.near.nft("""table netdev host {
        chain in { type filter hook ingress device wire0 priority 0; frag id 1 drop; }
        chain out { type filter hook egress device wire0 priority 0; frag id 1 drop; }
    }""")

    echoes.await_part(*CUTTING, *JOINING)

    def reasons() -> tuple[str, str]:
        echoes.kernels_part()
        (report,) = echoes.server.sockets()
        return report["tx_reason"], report["rx_reason"]

    wait_until("the counters say why", lambda: reasons() == ("fragmented", "fragmented"))
