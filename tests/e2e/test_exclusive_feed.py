"""Multicast that is taken from the kernel, and multicast that a card loops back."""

import socket
import sys

import pytest

from testbed.lab import PORT, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.needs_shunt

GROUP = "239.7.8.9"
# For each line of its input, prints the datagrams that have come, once it has waited a moment.
MEMBER = f"""import select, socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
s.bind(("", {PORT}))
request = socket.inet_aton("{GROUP}") + socket.inet_aton(sys.argv[1])
s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, request)
for _ in sys.stdin:
    heard = []
    while select.select([s], [], [], 0.02)[0]:
        heard.append(s.recv(99).decode())
    print("heard", *heard, flush=True)
"""
SENDER = f"""import socket, struct, sys
s = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
s.bind(("::", {PORT}))
index = socket.if_nametoindex("wire0")
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
request = socket.inet_pton(socket.AF_INET6, "ff05::7") + struct.pack("I", index)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
for group in sys.stdin:
    for _ in range(10):
        s.sendto(b"x", (group.strip(), {PORT}))
    print("sent", flush=True)
"""


@pytest.mark.parametrize("device", ["packet", "mlx5"])
def test_a_process_that_joins_later_gets_an_exclusive_feed_too(lab: Lab) -> None:
    sender = lab.far.open_socket(socket.SOCK_DGRAM)
    sender.setsockopt(0, socket.IP_MULTICAST_IF, socket.inet_aton(lab.far.address))
    members: list[Process] = []

    def all_hear_without_the_kernel() -> bool:
        meter = Meter(lab.near)
        sender.sendto(b"tick", (GROUP, PORT))
        answers = [member.ask("").split() for member in members]
        return meter.read()["UdpInDatagrams"] == 0 and all(
            it == ["heard", "tick"] for it in answers
        )

    for _ in range(2):
        program = (sys.executable, "-S", "-c", MEMBER, lab.near.address)
        members.append(lab.near.start(*program, shunt=True, multicast_exclusive="on"))
        wait_until("every member hears the feed", all_hear_without_the_kernel)


@pytest.mark.parametrize("device", ["mlx5"])
def test_a_card_sends_to_no_ipv6_group_that_has_a_member_here(lab: Lab) -> None:
    sender = lab.near.start(sys.executable, "-S", "-c", SENDER, shunt=True, adopt="always")

    def sent_by_the_kernel(group: str) -> int:
        meter = Meter(lab.near)
        sender.ask(group)
        return meter.read()["Udp6OutDatagrams"]

    wait_until("another group is accelerated", lambda: sent_by_the_kernel("ff05::8") == 0)
    assert [sent_by_the_kernel("ff05::7") for _ in range(3)] == [10] * 3
