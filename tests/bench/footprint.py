"""What a library adds to a process: start-up time, memory, and work while nothing happens."""

import os
import time
from pathlib import Path

from bench.contenders import KERNEL
from bench.match import Figures, Match, arrange, figures_in, probe
from testbed.lab import PORT, Host, Process

# Shunt's service thread slows down after a second without traffic.
SETTLING_SECONDS = 1.2

START_UP = "start-up without a socket (extra us)"
THREADS = "threads without a socket (extra)"
FILES = "files without a socket (extra)"
RESIDENT = "resident with one socket (extra MiB)"
IDLE_LOAD = "idle with one socket (% of a core)"


def kib(pid: int, field: str) -> int:
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(rollup.partition(f"\n{field}:")[2].split()[0])


def busy_nanoseconds(host: Host) -> int:
    """The processor time of every thread on the host, except the one that runs the card."""
    tasks = (task for pid in host.namespace.pids() for task in Path(f"/proc/{pid}/task").iterdir())
    own = (task for task in tasks if (task / "comm").read_text() != "stand-in\n")
    return sum(int((task / "schedstat").read_text().split()[0]) for task in own)


def without_a_socket(match: Match) -> Figures:
    """The variables reach only the programs that the probe starts."""
    launcher = match.prefix(match.lab.far, plain=False)
    last_env = max(index for index, word in enumerate(launcher) if word == "env")
    command = *launcher[:last_env], "env", "-u", "LD_PRELOAD", probe("startup"), match.seconds
    timing = match.lab.far.start(*command, *launcher[last_env + 1 :])
    figures = {START_UP: figures_in(timing.finish())["extra"]}

    program = match.start("sh", "-c", "echo started 1; read line; true")
    match.await_figure(program, "started")
    threads, descriptors = (os.listdir(f"/proc/{program.popen.pid}/{f}") for f in ("task", "fd"))
    files = len(descriptors) - 3 + len(os.listdir(match.lab.stats_folder))
    program.finish()
    return figures | {THREADS: len(threads) - 1, FILES: files}


def start_idle_client(match: Match) -> Process:
    # By default the idle connection would be the kernel's again after a second.
    match.settings = {"adopt": "always"}
    match.serve(probe("echo"), "threads", match.address, PORT, plain=True)
    client = match.start(probe("moments"), "idle", match.address, PORT)
    match.require_bypass(match.await_figure(client, "exchanges"), 0.1)
    return client


def idle_load(match: Match, client: Process) -> float:
    """The percentage of a core that the client's host takes."""
    time.sleep(SETTLING_SECONDS)
    began, busy = time.monotonic_ns(), busy_nanoseconds(match.lab.far)
    time.sleep(match.seconds)
    share = (busy_nanoseconds(match.lab.far) - busy) / (time.monotonic_ns() - began)
    client.assert_running()
    return 100 * share


def one_idle_socket(match: Match) -> Figures:
    def resident(host: Host) -> float:
        return sum(kib(pid, "Rss") for pid in host.namespace.pids()) / 1024

    with arrange(KERNEL) as plain:
        start_idle_client(plain)
        before = resident(plain.lab.far)
    load = idle_load(match, start_idle_client(match))
    return {RESIDENT: resident(match.lab.far) - before, IDLE_LOAD: load}
