"""The host's firewall and address translation keep their meaning."""

import socket
import sys

import pytest

from testbed.clients import echo
from testbed.lab import PORT, PROGRAMS, Host, Lab, Meter, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

ALLOWED, FORBIDDEN = 5001, 5002


def drop_by_default(host: Host) -> None:
    rules = f"""
        policy drop
        meta l4proto ipv6-icmp accept
        ct state invalid drop
        ct state established,related accept
        tcp dport {PORT} tcp flags & (syn | ack) == syn accept
        udp sport {ALLOWED} accept"""
    for hook in "input", "output":
        host.nft(f"""
            table inet wall {{
                chain {hook} {{
                    type filter hook {hook} priority 0
                    {rules}
                }}
            }}""")


@pytest.mark.parametrize(("role", "version"), [("server", 4), ("client", 4), ("server", 6)])
def test_a_connection_works_and_closes(lab: Lab, tools: Tools, role: str, version: int) -> None:
    drop_by_default(lab.near)
    server, client = (lab.near, lab.far) if role == "server" else (lab.far, lab.near)
    address = server.addresses[version]
    ends = {
        host: End(tools, host, address, shunt=host is lab.near, adopt="always")
        for host in (server, client)
    }

    ends[lab.near].assert_settles_on_the_fast_path()
    # Far more than a window, so that connection tracking loses its place.
    ends[lab.near].carry(32 * MEGABYTE)

    finish(*ends.values())
    for host in ends:
        wait_until_closed(host)


def wait_until_closed(host: Host) -> None:
    unfinished = "ss -Htn state connected exclude time-wait"
    wait_until("the closing handshake is over", lambda: not host.sh(unfinished))


@pytest.mark.parametrize("version", [4, 6])
def test_a_forbidden_datagram_never_arrives(lab: Lab, version: int) -> None:
    drop_by_default(lab.near)
    server = lab.near.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT, shunt=True)
    allowed, forbidden = (lab.far.open_socket(socket.SOCK_DGRAM, version) for _ in range(2))
    for client, port in (allowed, ALLOWED), (forbidden, FORBIDDEN):
        client.bind(("", port))
        client.connect((lab.near.addresses[version], PORT))
    forbidden.send(b"forbidden before adoption")
    lab.near.warm_up(lambda: echo([allowed], 50))
    meter, messages = Meter(lab.near), 0

    for _ in range(100):
        forbidden.send(b"forbidden")
        messages += echo([allowed], 50)

    assert server.stdout.split() == [str(ALLOWED)]
    meter.assert_packets_bypassed(messages, 0.95)


@pytest.mark.parametrize(
    ("hook", "rule"), [("prerouting", "redirect"), ("input", "snat to 10.77.0.99")]
)
def test_a_translated_connection_stays_on_the_kernel(
    lab: Lab, tools: Tools, hook: str, rule: str
) -> None:
    lab.near.sh("ip address add 10.77.0.50/24 dev wire0")
    lab.far.sh("ip address add 10.77.0.99/24 dev wire0")
    lab.near.nft(f"table ip nat {{ chain c {{ type nat hook {hook} priority 0; {rule}; }}; }}")
    dialled = "10.77.0.50" if rule == "redirect" else lab.near.address
    meter = Meter(lab.near)
    near = End(tools, lab.near, lab.near.address, shunt=True, adopt="always")
    far = End(tools, lab.far, dialled)

    far.carry(4 * MEGABYTE)

    if lab.has_shunt:
        (connection,) = near.process.sockets()
        assert (connection["accelerated"], connection["reason"]) == (False, "nat")
    assert finish(near, far) < meter.octets()


def test_translating_other_connections_costs_this_one_nothing(lab: Lab, tools: Tools) -> None:
    rule = "type nat hook postrouting priority 0; tcp dport 1 masquerade"
    lab.near.nft(f"table ip nat {{ chain c {{ {rule}; }}; }}")
    far = End(tools, lab.far, lab.far.address)
    near = End(tools, lab.near, lab.far.address, shunt=True, adopt="always")

    near.assert_settles_on_the_fast_path()

    finish(near, far)
