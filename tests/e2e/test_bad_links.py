"""Streams cross a faulty link intact, to and from the kernel's TCP. scripts/soak times them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count

import pytest

from testbed.lab import wait_until
from testbed.links import CONDITIONS, Conditions, Crossing
from testbed.streams import MEGABYTE, Tools

Cross = Callable[[Conditions], Crossing]

EVERY_FAULT = Conditions({"loss": 0.01, "reordering": 0.05, "duplication": 0.05})
# The conditions, what they must leave in the link's report, and how much to carry.
CASES = {
    "every-fault": (EVERY_FAULT, ["lost", "reordered", "duplicated"], MEGABYTE),
    "heavy-loss": (CONDITIONS["loss-5%"], ["lost"], MEGABYTE // 4),
    "long-and-slow": (replace(CONDITIONS["slow-reader"], link={"delay": 2e4}), [], MEGABYTE // 2),
}

pytestmark = [
    pytest.mark.needs_shunt,
    pytest.mark.parametrize("near_sends", [True, False], ids=["sent", "received"]),
]


@pytest.fixture
def cross(tools: Tools, near_sends: bool) -> Iterator[Cross]:
    seeds = count(1)
    with ExitStack() as cleanup:
        yield lambda conditions: Crossing(
            cleanup,
            tools,
            "packet",
            conditions,
            near_sends=near_sends,
            congestion="cubic",
            seed=next(seeds),
        )


def carry(crossing: Crossing, amount: int) -> None:
    goal = crossing.received() + amount
    wait_until("the stream moves on", lambda: crossing.received() >= goal)


def carry_past_the_kernel(cross: Cross, conditions: Conditions, amount: int) -> Crossing:
    """Bad luck or a busy machine can stall a stream, which rightly gives it to the kernel."""
    for _ in range(4):
        crossing = cross(conditions)
        carry(crossing, amount)
        bypassed = crossing.bypassed()
        if not crossing.has_stalled():
            break
        crossing.finish()
    assert bypassed > 0.95
    return crossing


@pytest.mark.parametrize("name", CASES)
def test_every_byte_arrives_and_the_kernel_carries_none(cross: Cross, name: str) -> None:
    conditions, evidence, amount = CASES[name]

    report = carry_past_the_kernel(cross, conditions, amount).finish()

    assert all(report[fault] for fault in evidence), report


def test_a_window_closes_and_opens_again(cross: Cross, near_sends: bool) -> None:
    sleepy = Conditions({"rate": 4e8}, reader=("--naps", f"{MEGABYTE},500"), receive_buffer=1 << 18)
    crossing = carry_past_the_kernel(cross, sleepy, MEGABYTE // 2)
    # The far kernel either offers the closed window, or probes it.
    evidence = "TcpExtTCPToZeroWindowAdv" if near_sends else "TcpExtTCPWinProbe"

    wait_until("the window has closed", lambda: crossing.lab.far.namespace.counters()[evidence])

    carry(crossing, MEGABYTE // 2)
    assert crossing.has_stalled() or crossing.bypassed() > 0.95
    crossing.finish()


def test_a_blackout_loses_nothing(cross: Cross) -> None:
    crossing = carry_past_the_kernel(cross, Conditions({"blackout": 8e5}), MEGABYTE // 2)

    crossing.black_out()

    carry(crossing, MEGABYTE)
    assert crossing.finish()["blacked_out"]
