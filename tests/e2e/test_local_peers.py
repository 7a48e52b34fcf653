"""Shared memory with a peer that stops, dies, bypasses libc or belongs to another user."""

import json
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from testbed.lab import PORT, PROGRAMS, SHUNT, Lab, Meter, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

# Less than any ring holds, and more than a new connection's window.
SIZE = 300_000
EVERYTHING = 1 << 22
ROUNDS = 200


def sockets_of(pid: int) -> set[str]:
    links = set()
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.add(os.readlink(each))
    return {link for link in links if link.startswith("socket:")}


class Neighbour:
    """A running neighbour.py. Without policy probes, all that it sends stays in its ring."""

    def __init__(self, lab: Lab, user: int) -> None:
        argv = (SHUNT, "run", "--", sys.executable, "-S", PROGRAMS / "neighbour.py", PORT)
        self.process = lab.near.start(*argv, skip_policy="1")
        self.pid = self.process.popen.pid
        self._namespace = lab.near.namespace
        self.call("become", user)

    def call(self, *words: object) -> Any:
        return json.loads(self.process.ask(json.dumps(words)))

    def watcher(self) -> int:
        """The other holder of its connection. Adopting does not wait for that to arrive."""

        def holders() -> list[int]:
            own, others = sockets_of(self.pid), set(self._namespace.pids()) - {self.pid}
            return [pid for pid in others if sockets_of(pid) & own]

        wait_until("the watcher holds the connection", holders)
        (watcher,) = holders()
        return watcher

    def stop(self, with_watcher: bool) -> list[int]:
        pids = [self.pid, *[self.watcher()] * with_watcher]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        threads = [each for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/stat")]
        wait_until("it has stopped", lambda: all(") T " in each.read_text() for each in threads))
        return pids

    def kill_with_watcher(self) -> None:
        for pid in self.stop(with_watcher=True):
            os.kill(pid, signal.SIGKILL)


class Pair:
    def __init__(self, lab: Lab, users: tuple[int, int] = (65534, 65534)) -> None:
        self.lab = lab
        self.server, self.client = (Neighbour(lab, user) for user in users)
        self.server.call("listen")
        self.connect()

    def connect(self) -> None:
        self.client.call("connect")
        self.server.call("accept")

    def exchange(self, raw_every: int = 0) -> int:
        """Returns how many packets the kernel has carried."""
        meter = Meter(self.lab.near)
        self.server.call("start_echo")
        self.client.call("ping", ROUNDS, raw_every)
        self.server.call("end_echo")
        return meter.packets()

    def settle(self) -> tuple[Neighbour, Neighbour]:
        wait_until("the kernel carries nothing", lambda: self.exchange() == 0)
        return self.server, self.client

    def fill_ring(self, sender: Neighbour, size: int = SIZE) -> None:
        meter = Meter(self.lab.near)
        sender.call("send", size)
        assert meter.packets() == 0


def test_two_users_meet_and_idle_connections_cost_little(lab: Lab) -> None:
    pair, count = Pair(lab, users=(65534, 65533)), 4
    pair.settle()
    folder = Path(f"/proc/{pair.server.pid}")

    def descriptors() -> int:
        return sum(int(each.name) < 1024 for each in (folder / "fd").iterdir())

    def kilobytes() -> list[int]:
        sizes = re.findall(r"shunt-local.*?Rss: +(\d+)", (folder / "smaps").read_text(), re.DOTALL)
        return [int(size) for size in sizes]

    before = descriptors()
    for _ in range(count - 1):
        pair.connect()
        pair.settle()
    pair.fill_ring(pair.client)
    assert pair.server.call("receive", SIZE) == [SIZE, "limit"]

    pages = 3 * os.sysconf("SC_PAGE_SIZE") // 1024
    wait_until("each keeps three pages", lambda: kilobytes() == [pages] * count)
    assert descriptors() == before + count - 1


@pytest.mark.parametrize("passes_on", [False, True])
@pytest.mark.parametrize(("unread", "ending"), [(0, "end"), (10, "ECONNRESET")])
def test_a_peer_that_is_killed_with_its_watcher_loses_nothing(
    lab: Lab, passes_on: bool, unread: int, ending: str
) -> None:
    pair = Pair(lab)
    survivor, victim = pair.settle()
    pair.fill_ring(victim)
    if unread:
        pair.fill_ring(survivor, unread)

    victim.kill_with_watcher()
    wait_until("its end has closed", lambda: not lab.near.sh("ss -Htn state established"))
    if passes_on:
        survivor.call("pass_on")

    assert survivor.call("receive", EVERYTHING) == [SIZE, ending]


def test_what_counts_as_acknowledged_survives_a_reset(lab: Lab) -> None:
    pair = Pair(lab)
    receiver, sender = pair.settle()
    pair.fill_ring(sender)
    pair.fill_ring(receiver, 1)

    acknowledged = SIZE - sender.call("count", "TIOCOUTQ")
    sender.call("close")

    received, ending = receiver.call("receive", EVERYTHING)
    assert received >= acknowledged and ending == "ECONNRESET"


def test_what_counts_as_readable_stays_so_in_the_kernel(lab: Lab) -> None:
    pair = Pair(lab)
    receiver, sender = pair.settle()
    pair.fill_ring(sender)
    assert receiver.call("count", "FIONREAD") == SIZE

    sender.call("pass_on")

    wait_until("the kernel has it all", lambda: receiver.call("count", "FIONREAD") == SIZE)


def test_a_limit_on_unsent_bytes_holds_the_sender_back(lab: Lab) -> None:
    _, sender = Pair(lab).settle()

    assert 0 < sender.call("fill", 16_384) < SIZE


def test_a_program_that_forbids_itself_processes_still_meets_its_peer(lab: Lab) -> None:
    pair = Pair(lab)
    pair.client.call("forbid_processes")

    pair.settle()

    assert pair.client.process.stderr == ""


def test_an_heir_gets_every_byte_after_both_ends_are_killed(lab: Lab) -> None:
    pair = Pair(lab)
    receiver, sender = pair.settle()
    pair.fill_ring(sender)
    receiver.call("leave_heir", EVERYTHING)
    lines = receiver.process.stdout.count("\n")

    for end in sender, receiver:
        end.process.popen.kill()

    wait_until("the heir has read", lambda: receiver.process.stdout.count("\n") > lines)
    assert json.loads(receiver.process.stdout.splitlines()[-1]) == [SIZE, "end"]


def test_the_watcher_returns_the_bytes_of_a_stopped_peer(lab: Lab) -> None:
    pair = Pair(lab)
    receiver, sender = pair.settle()
    pair.fill_ring(sender)
    sender.stop(with_watcher=False)

    receiver.call("pass_on")

    assert receiver.call("receive", SIZE) == [SIZE, "limit"]
    os.kill(sender.pid, signal.SIGCONT)
    sender.call("send", 10)
    sender.call("close")
    assert receiver.call("receive", EVERYTHING) == [10, "end"]


def test_closing_with_bytes_unread_needs_no_answer_from_the_peer(lab: Lab) -> None:
    pair = Pair(lab)
    receiver, sender = pair.settle()
    pair.fill_ring(sender)
    stopped = sender.stop(with_watcher=True)

    receiver.call("close")

    wait_until("it is reset", lambda: not lab.near.sh("ss -Htn state connected"))
    for pid in stopped:
        os.kill(pid, signal.SIGCONT)
    assert sender.call("receive", EVERYTHING) == [0, "ECONNRESET"]


def test_a_program_that_often_writes_past_libc_stays_on_the_kernel(lab: Lab) -> None:
    pair = Pair(lab)

    def says_why() -> bool:
        assert pair.exchange(raw_every=10) >= 2 * ROUNDS
        return [each["reason"] for each in pair.client.process.sockets()] == ["raw_calls"]

    wait_until("it says why", says_why)
    for is_raw in [False, True] * 3:
        pair.client.call("send", 100, is_raw)
    assert pair.server.call("receive", 600) == [600, "limit"]


@pytest.mark.parametrize(("later", "outcome"), [(0, [100, "limit"]), (100, [0, "ECONNRESET"])])
def test_a_first_write_past_libc_is_never_misplaced(
    lab: Lab, later: int, outcome: list[object]
) -> None:
    receiver, sender = Pair(lab).settle()

    sender.call("send", 100, True)
    if later:
        sender.call("send", later)

    assert receiver.call("receive", 100 + later) == outcome
