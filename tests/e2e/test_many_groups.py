"""One socket in many multicast groups."""

import sys

import pytest

from testbed.lab import PORT, Lab, Meter, Process, wait_until
from testbed.scaling import serve_groups

pytestmark = pytest.mark.needs_shunt

GROUPS = 250
SHORT, LONG = 8, 1400
JOIN = f"""import os, socket, sys
requests, s = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
s.bind(("", {PORT + 1}))
groups = [bytes([239, 7, 7, n]) for n in range({GROUPS})]
for group in groups:
    s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, group + bytes(4))
"""
# For each size on its input, asks for one datagram to each group. A duplicate would be read in
# place of the next datagram, and fail the check.
MEMBER = f"""{JOIN}
for size in map(int, sys.stdin):
    for group in groups:
        datagram = group + os.urandom(size - 4)
        requests.sendto(datagram, ("10.77.0.2", {PORT}))
        assert s.recv(2000) == datagram
    print("heard", flush=True)
"""
# Reads bursts that have arrived whole. In each, datagrams of the given size to one group alternate
# with short ones, which go to the same group if the size is long, and otherwise to the first.
BURST_READER = f"""{JOIN}
for size in map(int, sys.stdin):
    for group in groups:
        between = groups[0] if size == {SHORT} else group
        pattern = [(group, size), (between, {SHORT})] * 3
        burst = [to + os.urandom(length - 4) for to, length in pattern]
        for datagram in *burst, b"?":
            requests.sendto(datagram, ("10.77.0.2", {PORT}))
        requests.recv(1)
        order = [burst.index(s.recv(2000)) for _ in burst]
        assert order == [0, 1, 2, 3, 4, 5], (size, order)
    print("heard", flush=True)
"""


def start_member(lab: Lab, *wrapper: object, code: str = MEMBER, **settings: str) -> Process:
    serve_groups(lab)
    program = (*wrapper, sys.executable, "-c", code)
    return lab.near.start(*program, shunt=True, adopt="always", **settings)


def groups_on_the_kernel(lab: Lab, member: Process, size: int) -> int:
    meter = Meter(lab.near)
    member.ask(str(size))
    return meter.read()["UdpInDatagrams"]


def await_bypass(lab: Lab, member: Process, size: int) -> None:
    wait_until("all bypass the kernel", lambda: not groups_on_the_kernel(lab, member, size))


def test_all_are_accelerated_by_few_filters(lab: Lab) -> None:
    trace = lab.folder / "trace"
    member = start_member(lab, "strace", "--output", trace, "--trace", "setsockopt")

    assert groups_on_the_kernel(lab, member, SHORT) > 0
    await_bypass(lab, member, SHORT)
    assert groups_on_the_kernel(lab, member, LONG) == 0
    member.finish()

    assert 0 < trace.read_text().count("SO_ATTACH_FILTER") < GROUPS / 10


@pytest.mark.on_cards_too
def test_a_source_keeps_its_order_while_its_groups_leave_the_kernel(lab: Lab) -> None:
    member = start_member(lab, code=BURST_READER)

    assert groups_on_the_kernel(lab, member, SHORT) > 0
    await_bypass(lab, member, SHORT)

    assert groups_on_the_kernel(lab, member, LONG) == 0


def test_exclusive_groups_need_no_filter_at_any_length(lab: Lab) -> None:
    # This much option memory holds the memberships, and leaves no room for a socket filter.
    lab.near.sh("echo 16384 > /proc/sys/net/core/optmem_max")
    member = start_member(lab, multicast_exclusive="1")

    await_bypass(lab, member, SHORT)

    assert groups_on_the_kernel(lab, member, LONG) == 0


def test_groups_that_the_filter_has_no_memory_for_stay_on_the_kernel(lab: Lab) -> None:
    # The memberships and the socket filter share this option memory.
    lab.near.sh("echo 16384 > /proc/sys/net/core/optmem_max")
    member = start_member(lab)

    wait_until("some bypass it", lambda: groups_on_the_kernel(lab, member, SHORT) < GROUPS - 10)

    for size in [SHORT, LONG] * 5:
        assert groups_on_the_kernel(lab, member, size) > 0
    assert groups_on_the_kernel(lab, member, SHORT) < GROUPS - 10
