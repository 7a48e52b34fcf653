"""One run of one contender: two fresh hosts, each with a core of its own."""

import atexit
import io
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from pathlib import Path

from bench.contenders import Contender, Kind
from testbed.lab import Host, Lab, Meter, Process, wait_until

Figures = dict[str, float]


@cache
def probe(name: str, *libraries: str) -> Path:
    """Compiles probes/NAME.c. Those in probes/linked need a library as well."""
    folder = Path(tempfile.mkdtemp(prefix="shunt-bench-"))
    atexit.register(shutil.rmtree, folder)
    source = Path(__file__).with_name("probes") / f"{name}.c"
    compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]
    subprocess.run([*compiler, "-o", folder / source.stem, source, *libraries], check=True)
    return folder / source.stem


def figures_in(output: str) -> Figures:
    """What a probe has printed."""
    return {name: float(value) for name, value in re.findall(r"^(\S+) (-?[\d.]+)$", output, re.M)}


def number(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    assert found, f"no {pattern!r} in:\n{text}"
    return float(found[1])


class Match:
    """The server is on `near` and the first core, the client on `far` and the last."""

    def __init__(self, lab: Lab, contender: Contender, seconds: int) -> None:
        self.lab, self.contender, self.seconds = lab, contender, seconds
        self.address = lab.near.address
        self.spins = contender.kind is Kind.SPINNING
        self.profile = "default"
        self.settings: dict[str, str] = {}
        # The stand-in's controls.
        self.card: list[str] = []
        first, *_, last = sorted(os.sched_getaffinity(0))
        self.cores = {lab.near: str(first), lab.far: str(last)}
        self.meter = Meter(lab.far)
        # If it is set, the client runs on `near` too, and both programs run under this command.
        self.local_user: tuple[str, ...] = ()

    def use_one_host(self, user: tuple[str, ...]) -> None:
        self.address, self.meter, self.local_user = "127.0.0.1", Meter(self.lab.near), user

    def serve(self, *argv: object, plain: bool = False) -> Process:
        """Starts the server under the contender or, if `plain`, on the kernel."""
        return self.lab.near.serve(*self.prefix(self.lab.near, plain), *argv)

    def start(self, *argv: object, host: Host | None = None) -> Process:
        host = host or self.lab.far
        place = self.lab.near if self.local_user else host
        return place.start(*self.prefix(host, plain=False), *argv)

    def await_figure(self, process: Process, name: str) -> float:
        def is_printed() -> bool:
            process.assert_running()
            return name in figures_in(process.stdout)

        wait_until(f"{name} is printed", is_printed)
        return figures_in(process.stdout)[name]

    def ask(self, name: str, *arguments: object) -> Figures:
        """Runs a probe as the client."""
        return figures_in(self.start(probe(name), *arguments).finish())

    def prefix(self, host: Host, plain: bool) -> list[object]:
        launcher = self.contender.launcher(self.lab.folder, self.profile, self.settings, self.card)
        return ["taskset", "-c", self.cores[host], *self.local_user, *([] if plain else launcher)]

    def introduce_hosts(self) -> None:
        """Gives each host a permanent neighbour entry for the other."""
        for host, other in (self.lab.near, self.lab.far), (self.lab.far, self.lab.near):
            mac = other.sh("ip -brief link show wire0").split()[2]
            for address in other.addresses.values():
                host.sh(f"ip neighbour replace {address} lladdr {mac} dev wire0 nud permanent")

    def require_bypass(self, exchanges: float, share: float = 0.5) -> None:
        """Fails if a figure that is meant to be a library's own is really the kernel's."""
        if self.contender.kind in Kind.SHUNT | Kind.ON_CARD | Kind.LOCAL:
            seen, total = self.meter.packets(), 2 * exchanges
            assert seen < total * (1 - share), f"the kernel carried {seen} of {total:.0f} messages"


@contextmanager
def arrange(contender: Contender, seconds: int = 1) -> Iterator[Match]:
    # The lab ends by printing its programs' output, which only a failing test needs.
    with redirect_stdout(io.StringIO()), ExitStack() as cleanup:
        # On a disk, writing the counters back would stall the program at its next count.
        in_memory = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        lab = Lab("kernel", cleanup)
        lab.stats_folder = Path(in_memory)
        lab.stats_folder.chmod(0o1777)
        lab.join(77, (lab.near, "wire0"), (lab.far, "wire0"))
        match = Match(lab, contender, seconds)
        if contender.kind is Kind.PEER_ON_CARD:
            # libvma resolves neighbours through rdma_cm, which the stand-in lacks.
            match.introduce_hosts()
        yield match
