"""One-way streams over programs/link.c, the faulty link."""

import json
import signal
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from testbed.lab import Lab, Meter, wait_until
from testbed.streams import End, Tools

# Slow enough to need little of a processor: 40 Mbit/s, a round trip of 4 ms, a queue of 20 ms.
PLAIN_LINK = {"rate": 4e7, "delay": 2e3, "queue": 2e4}


@dataclass(frozen=True)
class Conditions:
    """Settings of programs/link.c, and the reader's options."""

    link: dict[str, float] = field(default_factory=dict)
    reader: tuple[str, ...] = ()
    copies: int = 1  # to average over, where luck decides much
    receive_buffer: int = 0  # the most that it may grow to, if not the kernel's default
    is_judged: bool = True  # or else its goodput is only shown


CONDITIONS = {
    "clean": Conditions(),
    "loss-0.1%": Conditions({"loss": 0.001}),
    "loss-1%": Conditions({"loss": 0.01}, copies=2),
    "loss-5%": Conditions({"loss": 0.05}, copies=4),
    "reordering": Conditions({"reordering": 0.05}),
    "duplication": Conditions({"duplication": 0.05}),
    "delay": Conditions({"delay": 2e4, "queue": 4e4}),
    "delay+loss": Conditions({"delay": 2e4, "queue": 4e4, "loss": 0.01}, copies=4),
    "short-queue": Conditions({"delay": 1e4, "queue": 2e3}, is_judged=False),
    "slow-reader": Conditions(reader=("--naps", "131072,80")),
    "zero-window": Conditions(reader=("--naps", "4000000,1000"), receive_buffer=1 << 18),
    "burst-reader": Conditions(reader=("--naps", "4000000,1000"), is_judged=False),
    "blackout": Conditions({"blackout": 1e7}),
}


class Crossing:
    """A stream between `near` and the kernel on `far`, which flows until it is finished."""

    def __init__(
        self,
        cleanup: ExitStack,
        tools: Tools,
        device: str,
        conditions: Conditions,
        *,
        near_sends: bool,
        congestion: str,
        seed: int,
    ) -> None:
        self.lab = lab = Lab(device, cleanup)
        settings = PLAIN_LINK | conditions.link | {"seed": seed}
        namespaces = lab.near.namespace.path, lab.far.namespace.path
        words = (f"{name}={value}" for name, value in settings.items())
        self._link = lab.add_host().start(tools.link, *namespaces, *words)
        wait_until("the link is up", lambda: self._link.stdout or self._link.stderr)
        self._link.assert_running()
        lab.number(77, (lab.near, "wire0"), (lab.far, "wire0"))
        for host in lab.near, lab.far:
            # The tap's own queue must not add losses while the link waits for a processor.
            host.sh("ip link set wire0 txqueuelen 20000")
            if conditions.receive_buffer:
                sizes = f"4096 131072 {conditions.receive_buffer}"
                host.sh(f"echo {sizes} > /proc/sys/net/ipv4/tcp_rmem")

        writer, reader = ("--congestion", congestion), ("--quiet", *conditions.reader)
        near_role, far_role = (writer, reader) if near_sends else (reader, writer)
        far = End(tools, lab.far, lab.far.address, *far_role)
        self.near = End(tools, lab.near, lab.far.address, *near_role, shunt=True, adopt="always")
        self.writer, self.reader = (self.near, far) if near_sends else (far, self.near)
        wait_until("the stream flows", self.received)
        if lab.has_shunt:
            wait_until("it is adopted", lambda: self._counters()["adoptions"])
        self._meter, self._unmetered = Meter(lab.near), self.received()

    def _counters(self) -> dict[str, Any]:
        (only,) = self.near.process.sockets()
        return only

    def has_stalled(self) -> bool:
        """Whether a run of timeouts has given the connection to the kernel."""
        return self.lab.has_shunt and self._counters()["last_hand_back"] == "stalled"

    def bypassed(self) -> float:
        """The share of the stream that `near`'s kernel has not seen, by its own counters."""
        return 1 - self._meter.octets() / (self.received() - self._unmetered)

    def received(self) -> int:
        for end in self.writer, self.reader:
            end.process.assert_running()
        return self.reader.counts()[1]

    def black_out(self) -> None:
        self._link.popen.send_signal(signal.SIGUSR1)

    def finish(self) -> dict[str, int]:
        """Checks that every byte arrives, and returns what the link did to the frames."""
        self.writer.process.finish()
        self.reader.process.finish()
        assert self.writer.counts() == self.reader.counts()[::-1]
        return dict(json.loads(self._link.finish().splitlines()[-1]))
