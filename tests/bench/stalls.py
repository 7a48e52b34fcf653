"""The longest pause of a busy thread, while something unrelated goes on around it.

A pause is one call's elapsed time, less what its thread spent waiting for a core. None of the calls
waits for a peer, so that is the thread's processor time and its waits for Shunt's locks.
"""

import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median

from bench import footprint
from bench.contenders import Kind
from bench.crowd import allow_descriptors
from bench.match import Figures, Match, figures_in, probe
from bench.throughput import route_groups
from testbed.lab import PORT, Meter, Process, wait_until

CONNECTIONS, INHERITED, SOURCE_PORTS, GROUPS = 10_000, 17_000, 4_000, 200
TRIALS = 3
# Seconds. Work that a change puts off for longer falls into the next trial.
AFTERMATH = 0.4
# Nothing but the busy thread may take the core from a lock's holder, or the busy thread's wait for
# the lock would include a wait for a core after all.
PRIORITY = ("chrt", "--fifo", "1")

FIREWALL = """table ip host {
    set banned { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @banned drop; }
}"""
CHANGES = {
    "nothing changes": "true",
    "a route is added": "ip route add 10.200.{0}.0/24 dev wire0",
    "a veth is added": "ip link add other{0} type veth; ip link set other{0} up",
    "a set element is added": "nft add element ip host banned '{{ 10.201.0.{0} }}'",
}
# The far host queues the flood, and each queued frame keeps its place in the sender's device.
SLOW_RECEIVER = f"""ip link add slow0 type veth; ip link set slow0 up; ip link set veth0 up
tc qdisc add dev slow0 root tbf rate 80kbit burst 1600 limit 10mb
tc qdisc add dev wire0 ingress
tc filter add dev wire0 ingress u32 match ip dport {PORT + 1} 0xffff \
    action mirred egress redirect dev slow0"""

AMONG_CONNECTIONS = {name: f"pause when {name}, 10,000 connections (us)" for name in CHANGES}
AMONG_PORTS = {name: f"pause when {name}, 4,000 UDP source ports (us)" for name in CHANGES}
STILL_ADOPTED = "of the 10,000, adopted after the changes (%)"
MULTICAST = "pause while 200 multicast sockets are adopted (us)"
# By the probe's mode.
ON_EXEC = {"connections": "inherited", "private": "close-on-exec"}
SYSTEM_CALL = {mode: f"system, 17,000 {it} connections (us)" for mode, it in ON_EXEC.items()}
SYSTEM_PAUSE = {mode: f"pause during system, {it} (us)" for mode, it in ON_EXEC.items()}
LASTING_CHILD = "pause of another thread while a child lives on (us)"
FORK_CALL = "fork and wait, 17,000 connections (us)"
FORK_PAUSE = "pause of another thread during fork (us)"
FULL_DEVICE = "pause while the device is full (us)"
IDLE_LOAD = "idle behind a firewall (% of a core)"


class Subject:
    """probes/stalls.c under the contender, on `near`. Its peers are on `far`, on the kernel."""

    def __init__(self, match: Match, mode: str, size: int = 0) -> None:
        self._match, self._serials = match, count()
        near, far = match.lab.near, match.lab.far
        self._address = near.address if mode == "server" else far.address
        allow_descriptors(size)
        # A card's clock is a register. Waiting for the stand-in's thread would not be Shunt's work.
        match.card = ["counter_flushes=0"]
        if mode != "server":
            far.serve(*self._on_far("echo"), "epoll", far.address, PORT)
        argv = probe("stalls"), mode, self._address, PORT, size
        self._process = near.start(*PRIORITY, *match.prefix(near, plain=False), *argv)
        match.await_figure(self._process, "ready")

    def _on_far(self, name: str) -> list[object]:
        return [*PRIORITY, *self._match.prefix(self._match.lab.far, plain=True), probe(name)]

    def start_senders(self, mode: str, size: int = 0) -> Process:
        return self._match.lab.far.start(*self._on_far("senders"), mode, self._address, PORT, size)

    def take(self, command: str = "") -> Figures:
        """Has it run `command`, and returns the figures since the last time."""
        name = f"take{next(self._serials)}"
        assert self._process.popen.stdin
        os.write(self._process.popen.stdin.fileno(), f"{name} {command}\n".encode())
        pause = self._match.await_figure(self._process, name)
        figures = figures_in(self._process.stdout)
        parts = "call", "exchanges", "refusals"
        return {"pause": pause} | {part: figures[f"{name}-{part}"] for part in parts}

    def pause_after(self, seconds: float) -> float:
        time.sleep(seconds)
        return self.take()["pause"]

    def warm_up(self) -> None:
        """Waits until the busy thread's traffic bypasses the kernel, if it ever does."""

        def is_bypassed() -> bool:
            self.take()
            meter = Meter(self._match.lab.near)
            time.sleep(0.1)
            exchanges = self.take()["exchanges"]
            return exchanges > 10 and (not self.has_shunt or meter.packets() < exchanges / 2)

        wait_until("the busy thread's traffic bypasses the kernel", is_bypassed)
        # A real card does not wait for the program's core, so the stand-in's thread gets the other.
        for task in Path(f"/proc/{self._process.popen.pid}/task").iterdir():
            if (task / "comm").read_text() == "stand-in\n":
                os.sched_setaffinity(int(task.name), {int(self._match.cores[self._match.lab.far])})

    @property
    def has_shunt(self) -> bool:
        return self._match.contender.kind is not Kind.KERNEL

    def adopted(self) -> int:
        return sum(each["accelerated"] for each in self._process.sockets())

    def require_adopted(self, least: int) -> None:
        if self.has_shunt:
            sockets = self._process.sockets()
            reasons = Counter(each["reason"] for each in sockets if not each["accelerated"])
            adopted = len(sockets) - reasons.total()
            assert adopted >= least, f"only {adopted} of {least} sockets are adopted: {reasons}"


def through_changes(
    match: Match, subject: Subject, rows: dict[str, str], prepare: Callable[[], object]
) -> Figures:
    pauses = defaultdict(list)
    for trial in range(1, TRIALS + 1):
        for name, script in CHANGES.items():
            prepare()
            match.lab.near.sh(script.format(trial))
            pauses[rows[name]].append(subject.pause_after(AFTERMATH))
    time.sleep(AFTERMATH)
    assert subject.take()["exchanges"], "the busy thread gets no more answers"
    return {row: median(trials) for row, trials in pauses.items()}


def among_connections(match: Match) -> Figures:
    match.settings = {"adopt": "always"}
    match.lab.near.nft(FIREWALL)
    subject = Subject(match, "connections", CONNECTIONS)
    subject.warm_up()
    subject.require_adopted(CONNECTIONS)
    subject.take()
    figures = through_changes(match, subject, AMONG_CONNECTIONS, lambda: None)
    if subject.has_shunt:
        # Handing them all back at the first change would make every later trial easy.
        figures[STILL_ADOPTED] = 100 * subject.adopted() / (CONNECTIONS + 1)
    return figures


def among_source_ports(match: Match) -> Figures:
    """Behind a firewall, Shunt keeps a flow for each port."""

    def meet_ports() -> None:
        subject.start_senders("ports", SOURCE_PORTS).finish()
        subject.take()

    match.lab.near.nft(FIREWALL)
    subject = Subject(match, "server")
    subject.start_senders("steady")
    subject.warm_up()
    return through_changes(match, subject, AMONG_PORTS, meet_ports)


def adopting_groups(match: Match) -> Figures:
    match.profile = "latency"
    route_groups(match)
    subject = Subject(match, "groups", GROUPS)
    subject.warm_up()
    subject.start_senders("groups", GROUPS).finish()
    pause = subject.pause_after(0)
    subject.require_adopted(GROUPS + 1)
    return {MULTICAST: pause}


def starting_children(mode: str, match: Match) -> Figures:
    """The shell starts a second program in its turn."""

    def repeat(command: str) -> tuple[float, float]:
        calls, pauses = [], []
        for _ in range(3 * TRIALS):
            figures = subject.take(command)
            calls.append(figures["call"])
            pauses.append(max(figures["pause"], subject.pause_after(AFTERMATH / 2)))
        subject.require_adopted(INHERITED)
        return median(calls), median(pauses)

    match.settings = {"adopt": "always"}
    subject = Subject(match, mode, INHERITED)
    subject.warm_up()
    subject.require_adopted(INHERITED)
    figures = dict(zip((SYSTEM_CALL[mode], SYSTEM_PAUSE[mode]), repeat("/bin/true"), strict=True))
    if mode == "private":
        return figures
    figures |= zip((FORK_CALL, FORK_PAUSE), repeat("fork"), strict=True)
    # The connections are handed back one by one, throughout these trials.
    subject.take("sleep 3 &")
    trials = [subject.pause_after(AFTERMATH) for _ in range(TRIALS)]
    return figures | {LASTING_CHILD: median(trials)}


def filling_the_device(match: Match) -> Figures:
    """One thread blocks in its sends, and those of the busy thread must fail with EAGAIN."""
    lab = match.lab
    lab.far.open_socket(socket.SOCK_DGRAM).bind(("", PORT + 1))
    match.settings = {"adopt": "always"}
    subject = Subject(match, "flood")
    subject.warm_up()
    subject.require_adopted(3)
    if match.contender.kind in Kind.ON_CARD:
        with open(lab.folder / "card/control", "a") as control:
            control.write("hold\n")
    else:
        lab.far.sh(SLOW_RECEIVER)
    subject.take()
    time.sleep(2)
    figures = subject.take()
    assert figures["refusals"], "no send has failed with EAGAIN"
    return {FULL_DEVICE: figures["pause"]}


def idling(match: Match) -> Figures:
    """The service thread goes on reviewing the one adopted connection against the rules."""
    match.lab.far.nft(FIREWALL)
    return {IDLE_LOAD: footprint.idle_load(match, footprint.start_idle_client(match))}
