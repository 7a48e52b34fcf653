"""UDP on a host with two accelerated interfaces."""

import json
import sys

import pytest

from testbed.lab import PORT, PROGRAMS, SHUNT, Lab, Meter, wait_until

pytestmark = pytest.mark.needs_shunt

# The pause lets both answers reach their rings before one receive call looks.
ASK_ON_BOTH = f"""import socket, time
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(("", {PORT}))
for n in range(200):
    asked = [(b"%d" % n, (peer, {PORT})) for peer in ("10.77.0.2", "10.78.0.2")]
    for question in asked:
        s.sendto(*question)
    time.sleep(0.001)
    for _ in range(2):
        asked.remove(s.recvfrom(99))
"""
SEND_UNBOUND = f"""import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
for _ in range(50):
    s.sendto(b"?", ("10.77.0.2", {PORT}))
    s.recv(9)
print(s.getsockname()[1], flush=True)
sys.stdin.read()
"""
JOIN_THEN_BIND = f"""import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
for request in ("239.7.7.1", "10.77.0.1"), ("239.7.7.2", "10.78.0.1"):
    s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, b"".join(map(socket.inet_aton, request)))
s.bind(("", {PORT}))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def python(lab: Lab) -> tuple[object, ...]:
    lab.join(78, (lab.near, "wire1"), (lab.far, "wire1"))
    library = SHUNT.with_name("libshunt.so")
    settings = ("SHUNT_INTERFACES=wire0,wire1", f"SHUNT_DEVICE={lab.device}", "SHUNT_ADOPT=always")
    return ("env", f"LD_PRELOAD={library}", *settings, sys.executable, "-c")


@pytest.mark.parametrize("device", ["packet", "model"])
def test_a_receive_takes_one_datagram_from_two_rings(lab: Lab, python: tuple[object, ...]) -> None:
    lab.far.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    meter = Meter(lab.near)

    lab.near.start(*python, ASK_ON_BOTH).finish()

    meter.assert_packets_bypassed(800, 0.9)


@pytest.mark.parametrize("device", ["packet"])
def test_stats_show_the_port_that_a_send_has_bound(lab: Lab, python: tuple[object, ...]) -> None:
    lab.far.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    sender = lab.near.start(*python, SEND_UNBOUND)
    wait_until("it has sent", lambda: sender.stdout)

    report = lab.far.start(SHUNT, "stats", "--json", "--pid", sender.popen.pid).finish()

    (shown,) = json.loads(report)["processes"][0]["sockets"]
    assert shown["local"] == f"0.0.0.0:{sender.stdout.strip()}"


@pytest.mark.parametrize("device", ["packet"])
def test_stats_show_each_groups_interface_and_port(lab: Lab, python: tuple[object, ...]) -> None:
    member = lab.near.start(*python, JOIN_THEN_BIND)
    wait_until("it has joined", lambda: member.stdout)

    report = lab.far.start(SHUNT, "stats", "--json", "--pid", member.popen.pid).finish()

    groups = json.loads(report)["processes"][0]["groups"]
    assert sorted((group["group"], group["port"], group["interface"]) for group in groups) == [
        ("239.7.7.1", PORT, "wire0"),
        ("239.7.7.2", PORT, "wire1"),
    ]
