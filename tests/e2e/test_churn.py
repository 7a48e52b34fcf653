"""Connections come and go among threads, forks and signals, and leave nothing behind."""

import pytest

from testbed.crowds import Crowd
from testbed.lab import Lab, Meter
from testbed.streams import Tools

pytestmark = pytest.mark.needs_shunt


def test_all_returns_to_where_it_began(lab: Lab, tools: Tools) -> None:
    crowd = Crowd(lab, tools, seed=1)
    crowd.warm_up()
    before = crowd.usage_at_rest()

    crowd.hold(400)
    assert crowd.usage()["flow rules"] > 390
    opened, meter = crowd.totals, Meter(lab.near)
    crowd.churn(steps=200, pause=0)
    done = crowd.totals - opened
    # Connections that follow many short ones start on the kernel.
    meter.assert_bytes_bypassed(done["bytes"], 0.5)
    crowd.hold(0)

    crowd.hold(128)
    opened, meter = crowd.totals, Meter(lab.near)
    # About 40 connections end at each listener, too few for Shunt to take them for short-lived.
    crowd.churn(steps=40, pause=0)
    meter.assert_bytes_bypassed((crowd.totals - opened)["bytes"], 0.8)
    crowd.hold(0)

    assert done["forks"] == 8 and done["dialled"] > 100 and done["signals"]
    assert crowd.leaks_since(before) == {}
    crowd.finish()
