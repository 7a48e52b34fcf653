"""Benchmarks and bulk transfers arrive intact, and the kernel sees under 1% of them."""

import pytest

from testbed.clients import number_after
from testbed.lab import PORT, Lab, Meter
from testbed.streams import MEGABYTE, End, Tools, finish

GIGABYTE = 1 << 30
GROUP = "239.7.7.7"

either_peer = pytest.mark.parametrize("both", [False, True], ids=["kernel_peer", "shunt_peer"])


def meters(lab: Lab, both: bool) -> list[Meter]:
    return [Meter(lab.near), Meter(lab.far)] if both else [Meter(lab.near)]


def eager_on_a_card(lab: Lab) -> dict[str, str]:
    """The stand-in is slow to open, and the kernel would carry the messages meanwhile."""
    return {"adopt": "always"} if lab.device in ("mlx5", "verbs") else {}


@pytest.mark.on_cards_too
@either_peer
@pytest.mark.parametrize("transport", ["udp", "multicast", "tcp"])
def test_sockperf_ping_pong(lab: Lab, transport: str, both: bool) -> None:
    for host in lab.near, lab.far:
        host.sh("ip route add 239.0.0.0/8 dev wire0")
    options = ["--ip", GROUP if transport == "multicast" else lab.near.address, "--port", PORT]
    options += ["--tcp"] * (transport == "tcp")
    eager = eager_on_a_card(lab)
    lab.near.serve("sockperf", "server", *options, shunt=True, **eager)

    # The kernel carries the messages until the ring has opened. sockperf runs for a time, not a
    # count, so on a busy machine it needs longer to make those a small share.
    for seconds in 1, 5, 25:
        watching = meters(lab, both)
        client = ("sockperf", "ping-pong", *options, "--data-integrity", "--msg-size", 200)
        # Without --mps, sockperf aborts on a path that is faster than it expects.
        timing = ("--time", seconds, "--mps", 500_000)
        report = lab.far.start(*client, *timing, shunt=both, **eager).finish()
        replies = number_after(r"\[Total Run\].*ReceivedMessages=", report)
        assert "ERROR" not in report
        for fault in "dropped", "duplicated", "out-of-order":
            assert number_after(f"# {fault} messages = ", report) == 0
        if not lab.has_shunt or all(meter.packets() < 0.02 * replies for meter in watching):
            break

    for meter in watching:
        meter.assert_packets_bypassed(2 * replies, 0.99)


@pytest.mark.on_cards_too
@either_peer
def test_redis_benchmark(lab: Lab, both: bool) -> None:
    eager = eager_on_a_card(lab)
    lab.near.serve("redis-server", "--port", PORT, "--protected-mode", "no", shunt=True, **eager)
    target = ("-h", lab.near.address, "-p", PORT)

    # The kernel carries the requests until the ring has opened, so a busy machine needs more.
    sent = 0
    for requests in 20_000, 100_000, 400_000:
        watching = meters(lab, both)
        load = ("-c", 4, "-n", requests, "-t", "set,incr", "-q")
        lab.far.start("redis-benchmark", *target, *load, shunt=both, **eager).finish()
        sent += requests
        if not lab.has_shunt or all(meter.packets() < 0.03 * requests for meter in watching):
            break

    for meter in watching:
        meter.assert_packets_bypassed(4 * requests, 0.99)
    count = lab.far.start("redis-cli", *target, "get", "counter:__rand_int__").finish()
    assert int(count) == sent


@either_peer
@pytest.mark.parametrize("direction", ["sent", "received"])
def test_a_gigabyte(lab: Lab, tools: Tools, direction: str, both: bool) -> None:
    # An end that has shut its half down belongs to the kernel, so the receiver stays open.
    roles = [("--send", GIGABYTE), ("--quiet",)]
    near_role, far_role = roles if direction == "sent" else roles[::-1]
    watching = meters(lab, both)

    near = End(tools, lab.near, lab.near.address, *near_role, shunt=True, adopt="always")
    far = End(tools, lab.far, lab.near.address, *far_role, shunt=both, adopt="always")

    # Each step has its own timeout, so that a stall fails and a slow machine does not.
    for step in range(1, 9):
        far.wait_for_total(step * GIGABYTE // 8)

    assert finish(near, far) == GIGABYTE
    for meter in watching:
        meter.assert_bytes_bypassed(GIGABYTE, 0.99)


@either_peer
@pytest.mark.parametrize("form", ["ipv6", "mapped"])
def test_both_ways_at_once(lab: Lab, tools: Tools, form: str, both: bool) -> None:
    own = lab.near.addresses[6] if form == "ipv6" else lab.near.address
    dialled = own if form == "ipv6" else f"::ffff:{own}"
    watching = meters(lab, both)
    near = End(tools, lab.near, own, shunt=True, adopt="always")
    far = End(tools, lab.far, dialled, shunt=both, adopt="always")

    carried = far.carry(32 * MEGABYTE)

    for meter in watching:
        meter.assert_bytes_bypassed(carried, 0.99)
    finish(near, far)
