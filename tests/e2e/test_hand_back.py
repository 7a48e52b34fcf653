"""A connection moves between Shunt and the kernel, under load and loss, and loses nothing."""

import pytest

from testbed.clients import number_after
from testbed.lab import PATIENCE, Meter, RoutedLab, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

EAGER = {"adopt": "always", "readopt_delay": "0"}


@pytest.fixture
def lossy(routed: RoutedLab) -> RoutedLab:
    routed.router.nft("""
        table inet loss {
            chain forward {
                type filter hook forward priority 0
                numgen random mod 100 == 0 counter drop
            }
        }""")
    return routed


def churn(lab: RoutedLab, near: End, far: End, moves: int) -> None:
    """Lets the stream run until `near` has been adopted and handed back this many times."""

    def has_moved_enough() -> bool:
        near.carry(1)
        sockets = near.process.sockets()
        return any(min(socket["adoptions"], socket["hand_backs"]) >= moves for socket in sockets)

    near.carry(8 * MEGABYTE)
    if lab.has_shunt:
        wait_until(f"it has moved {moves} times", has_moved_enough, 5 * PATIENCE)
    finish(near, far)
    assert number_after("packets ", lab.router.sh("nft list ruleset")) > 0


def test_five_thousand_times_at_random_moments(lossy: RoutedLab, tools: Tools) -> None:
    meter = Meter(lossy.near)
    far = End(tools, lossy.far, lossy.far.address, "--echo")
    options = ("--bursts", 16_000, "--hand-back", 3)
    near = End(tools, lossy.near, lossy.far.address, *options, shunt=True, **EAGER)

    churn(lossy, near, far, 5000)

    # Much of the traffic is the kernel's here, and rightly so.
    meter.assert_bytes_bypassed(sum(near.counts()), 0.05)


def test_with_full_buffers_and_shunt_at_both_ends(lossy: RoutedLab, tools: Tools) -> None:
    address, options = lossy.near.addresses[6], ("--hand-back", 50)
    near = End(tools, lossy.near, address, *options, shunt=True, **EAGER)
    far = End(tools, lossy.far, address, *options, shunt=True, **EAGER)

    churn(lossy, near, far, 20)
