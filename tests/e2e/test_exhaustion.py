"""When something runs out, sockets go on working on the kernel, and `shunt stats` says why."""

import os
import re
import resource
import signal
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from testbed.clients import echo
from testbed.hubs import DRAIN, Hub, echo_bulk
from testbed.kernel import FlowRules
from testbed.lab import Lab, wait_until
from testbed.streams import MEGABYTE

pytestmark = pytest.mark.needs_shunt
on_one_device = pytest.mark.parametrize("device", ["packet"])


@contextmanager
def limited(pid: int, which: int, limit: int) -> Iterator[None]:
    before = resource.prlimit(pid, which)
    resource.prlimit(pid, which, (limit, before[1]))
    yield
    resource.prlimit(pid, which, before)


def address_space(pid: int) -> int:
    (kib,) = re.findall(r"VmSize:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def test_flow_rules(lab: Lab) -> None:
    hub = Hub(lab)
    early = [hub.connect()]
    hub.assert_accelerates(early)
    rules = FlowRules(hub.pid)

    rules.fill()

    late, datagrams = [hub.connect()], hub.connect(socket.SOCK_DGRAM, DRAIN)
    hub.assert_on_the_kernel(late, "no_resources")

    def after_a_datagram() -> dict[str, Any]:
        datagrams.send(b"one way")
        return hub.socket_for(datagrams)

    wait_until("the kernel delivers", lambda: after_a_datagram()["kernel_rx_packets"] > 1)
    assert after_a_datagram()["reason"] == "no_resources"
    hub.assert_accelerates(early)
    rules.make_room(2)
    hub.assert_accelerates(late)
    wait_until("the ring delivers", lambda: after_a_datagram()["rx_packets"])


@on_one_device
def test_descriptors_while_the_ring_is_open(lab: Lab) -> None:
    """Adopting and handing back need no free descriptor."""
    hub = Hub(lab)
    clients = hub.connect_both()
    hub.assert_accelerates(clients)

    with limited(hub.pid, resource.RLIMIT_NOFILE, 12):
        lab.near.sh("ip link set wire0 mtu 1400")
        wait_until("the ring is gone", lambda: echo(clients, 5) and not hub.is_bypassed(clients))
        wait_until("it says why", lambda: echo(clients, 5) and hub.process.report()["status"])
        assert "Too many open files" in hub.process.report()["status"]
        assert not any(hub.socket_for(client)["accelerated"] for client in clients)
        echo_bulk(clients[0], MEGABYTE)

    lab.near.sh("ip link set wire0 mtu 1500")
    hub.assert_accelerates(clients)


@on_one_device
def test_descriptors_at_each_step_of_starting(lab: Lab) -> None:
    reasons = []
    for spare in range(40):
        hub = Hub(lab, adopt="auto", adopt_after="4")
        with hub.connect() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            echo([client], 1)
            used = len(os.listdir(f"/proc/{hub.pid}/fd"))
            # Lower the hard limit too, or Shunt's descriptors would find room above the soft one.
            resource.prlimit(hub.pid, resource.RLIMIT_NOFILE, (used + spare, used + spare))
            reasons.append(hub.settled_reason(client))
        hub.process.popen.kill()
        hub.process.popen.wait()
        wait_until("it has gone", lambda: not lab.near.namespace.pids())
        if not reasons[-1]:
            break

    assert reasons.pop() is None
    assert {"no_resources", "no_device", "no_watcher"} == set(reasons), reasons


@pytest.mark.parametrize("which", ["address_space", "file_size"])
def test_buffers(lab: Lab, which: str) -> None:
    """Connections' buffers are in a memory file, which either limit keeps from growing."""
    hub = Hub(lab)
    first = hub.connect()
    hub.assert_accelerates([first])
    # The program itself needs a little room, but the file grows by 4 MiB at a time.
    limit = {
        "address_space": (resource.RLIMIT_AS, address_space(hub.pid) + 3 * MEGABYTE),
        "file_size": (resource.RLIMIT_FSIZE, 4 * MEGABYTE),
    }[which]

    with limited(hub.pid, *limit):
        # Each connection holds 64 KiB, so together they overflow the 4 MiB memory file.
        hoarders = [hub.neglected_connection(64_000) for _ in range(80)]
        late = hub.connect()
        echo_bulk(late, MEGABYTE)
        echo_bulk(first, MEGABYTE)
        hub.assert_on_the_kernel([late], "no_resources")
        assert hub.socket_for(hoarders[0])["accelerated"]

    hub.assert_accelerates([first, late])


@on_one_device
@pytest.mark.parametrize("pages", [1, 24])
def test_the_counters_file_system(lab: Lab, pages: int) -> None:
    """The file system is too small from the start, or has room for only some of the sockets."""
    mount = f"mount -t tmpfs -o nr_blocks={pages} none {lab.stats_folder}"
    hub = Hub(lab, "unshare", "--mount", "sh", "-c", mount + ' && exec "$@"', "-")
    clients = [hub.connect() for _ in range(200)]

    hub.assert_accelerates(clients)

    report = hub.process.report()
    assert str(lab.stats_folder) in report["status"] and "No space left" in report["status"]
    assert report["totals"]["adoptions"] == len(clients)


@pytest.mark.parametrize("device", ["mlx5", "verbs"])
def test_locked_memory(lab: Lab) -> None:
    hub = Hub(lab, test_card="memlock=65536")

    hub.assert_on_the_kernel(hub.connect_both(), "no_device")

    assert "ulimit -l" in hub.process.report()["status"]


@on_one_device
def test_a_killed_watcher_that_cannot_be_replaced(lab: Lab) -> None:
    hub = Hub(lab)
    clients = [hub.connect() for _ in range(20)]
    hub.assert_accelerates(clients)
    (watcher,) = set(lab.near.namespace.pids()) - {hub.pid}

    with limited(hub.pid, resource.RLIMIT_NOFILE, 12):
        os.kill(watcher, signal.SIGKILL)
        wait_until(
            "the kernel has them", lambda: not any(s["accelerated"] for s in hub.process.sockets())
        )
        echo(clients, 10)
        assert hub.socket_for(clients[0])["last_hand_back"] == "no_watcher"

    hub.assert_accelerates(clients)
