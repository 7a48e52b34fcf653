"""Many connections between the lab's hosts, made with programs/crowd.c, and what they cost."""

import json
import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from testbed.kernel import FlowRules, ingress_programs
from testbed.lab import PORT, Lab, wait_until
from testbed.streams import Tools

# One command opens or closes at most this many connections, so that it cannot time out.
STRIDE = 1000
# KiB. The heap keeps a little, and tables that have grown keep their size.
KEPT_BY_THE_HEAP, KEPT_PER_CONNECTION = 2048, 0.5
# The program's echoers and diallers, and Shunt's service thread.
SLEEPERS = 4 + 4 + 1

Usage = dict[str, int]


def memory_kib(pid: int) -> int:
    """Its own and its shared memory. Files that it merely maps are left out."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


def most_threads_in_one_call(pid: int) -> int:
    calls = Counter[str]()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            calls[(thread / "syscall").read_text().split()[0]] += 1
    del calls["running"]
    return max(calls.values(), default=0)


class Crowd:
    """Shunt on `near` and the kernel on `far`. Each dials half of the connections."""

    def __init__(self, lab: Lab, tools: Tools, seed: int, **settings: str) -> None:
        self.lab, self.count, self._most = lab, 0, 0
        self.totals: Counter[str] = Counter()
        for host in lab.near, lab.far:
            # Without this limit, connections in TIME-WAIT would use up the ports.
            host.sh("echo 1000 > /proc/sys/net/ipv4/tcp_max_tw_buckets")
        program = tools.crowd, tools.pattern, PORT
        self.far = lab.far.serve(*program, lab.near.address, seed + 1)
        self.near = lab.near.serve(
            *program, lab.far.address, seed, shunt=True, adopt="always", **settings
        )

    def hold(self, count: int) -> None:
        self._most = max(self._most, count)
        if self.totals and count > self.count:
            # Earlier connections ended young, and Shunt remembers that for a quarter of a second.
            time.sleep(0.3)
        while self.count != count:
            self.count += max(-STRIDE, min(STRIDE, count - self.count))
            self._order(f"hold {self.count // 2}")

    def churn(self, steps: int, pause: float) -> None:
        self._order(f"churn {steps} {int(pause * 1e6)}")

    def warm_up(self) -> None:
        """Triggers Shunt's one-time allocations, so that later growth is a leak."""
        self.hold(256)
        self.churn(steps=100, pause=0)
        self._fill_waker_pool()
        self.hold(0)

    def usage(self) -> Usage:
        pid, report = self.near.popen.pid, self.near.report()
        (watcher,), (ring,) = self._others(), report["rings"]
        return {
            "memory, KiB": memory_kib(pid),
            "watcher's memory, KiB": memory_kib(watcher),
            "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
            "watcher's descriptors": len(os.listdir(f"/proc/{watcher}/fd")),
            "mappings": Path(f"/proc/{pid}/maps").read_text().count("/dev/zero"),
            "buffers in use": ring["total_buffers"] - ring["free_buffers"],
            "flow rules": FlowRules(pid).count(),
            "BPF programs": ingress_programs(self.lab.near.interface()),
            "counters' files": len(os.listdir(self.lab.stats_folder)),
            "sockets": len(report["sockets"]),
            "adopted": sum(each["accelerated"] for each in report["sockets"]),
        }

    def usage_at_rest(self) -> Usage:
        wait_until("only the listener is left", lambda: len(self.near.sockets()) == 1)
        return self.usage()

    def leaks_since(self, before: Usage) -> dict[str, tuple[int, int]]:
        """Some things are given back a moment later, by the service thread or the watcher."""
        kept = KEPT_BY_THE_HEAP + KEPT_PER_CONNECTION * self._most
        slack = {name: kept for name in before if name.endswith("KiB")}
        # A child whose connection stayed on the kernel has no watcher to clear up after SIGKILL.
        slack["counters' files"] = self.totals["killed"]

        def leaks() -> dict[str, tuple[int, int]]:
            return {
                name: (before[name], now)
                for name, now in self.usage().items()
                if now > before[name] + slack.get(name, 0)
            }

        with suppress(AssertionError):
            wait_until("all is given back", lambda: not leaks())
        return leaks()

    def finish(self) -> None:
        for process in self.near, self.far:
            process.finish()
            assert process.stderr == ""

    def _fill_waker_pool(self) -> None:
        """Shunt pools an eventfd for each sleeping thread. Stopping the peer makes all sleep."""
        pid = self.near.popen.pid
        self.far.popen.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            dialling = pool.submit(self.hold, self.count + 64)
            wait_until("every thread sleeps", lambda: most_threads_in_one_call(pid) == SLEEPERS)
            self.far.popen.send_signal(signal.SIGCONT)
            dialling.result()

    def _others(self) -> set[int]:
        def others() -> set[int]:
            return set(self.lab.near.namespace.pids()) - {self.near.popen.pid}

        wait_until("the children's watchers have ended", lambda: len(others()) == 1)
        return others()

    def _order(self, order: str) -> None:
        with ThreadPoolExecutor() as pool:
            answer, _ = pool.map(lambda process: process.ask(order), [self.near, self.far])
        self.totals = Counter(json.loads(answer))
