"""Two programs on one host, as an ordinary user: shared memory against the kernel's loopback."""

import dataclasses
import os
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bench import callgrind, latency, throughput
from bench.contention import (
    NOBODY,
    own_kib,
    pgbench_work,
    postgres_cluster,
    postgres_program,
    share_cores,
)
from bench.match import Figures, Match, figures_in, number, probe
from bench.turns import Load, rate_row
from testbed.lab import PORT, wait_until

PLAIN_PEER = "Redis GET, 1 client without Shunt"
SYSTEM_CALLS, ALLOCATIONS = "a message (system calls)", "a message (allocations)"
IDLE_BYTES = "each end of an idle connection, with its page tables (bytes)"
IDLE_DESCRIPTORS = "each end of an idle connection (descriptors within the limit)"
IDLE_CONNECTIONS = 200
# Around the end of the warm-up, and of the longer one that follows many short connections.
REQUEST_COUNTS = 1, 20, 170, 400
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; keepalive_requests %d;
server { listen %d; location / { return 200 ok; } } }"""


def short_work(requests: int) -> str:
    return f"wrk, connections of {requests} requests"


def row(name: str) -> str:
    return f"loopback: {name}"


def use_one_host(match: Match) -> None:
    if library := match.contender.library:
        # That user may be unable to reach the build.
        copy = Path(shutil.copy(library, match.lab.folder))
        match.contender = dataclasses.replace(match.contender, library=copy)
    match.use_one_host(NOBODY)


def on_one_host(run: Callable[[Match], Figures], match: Match) -> Figures:
    """Runs a measure with both of its programs on `near`."""
    use_one_host(match)
    return {row(name): figure for name, figure in run(match).items()}


def reachable_probe(name: str) -> Path:
    probe(name).parent.chmod(0o755)
    return probe(name)


def ping_pong(match: Match) -> Figures:
    times = latency.sockperf("tcp", match, most_per_second=5_000_000)
    return {latency.percentile_row("tcp", 50): times[latency.RANKS.index(50)]}


def redis(clients: int, match: Match) -> Figures:
    return throughput.redis(clients, match, profile="default")


@contextmanager
def plain_peer(match: Match) -> Iterator[Load]:
    use_one_host(match)
    near = match.lab.near
    match.serve("redis-server", "--port", PORT, "--save", "")
    load = "redis-benchmark", "-p", PORT, "-c", 1, "-n", 100_000_000, "-t", "get", "-q"
    client = near.start(*match.prefix(match.lab.far, plain=True), *load)

    def requests() -> float:
        client.assert_running()
        return near.namespace.counters()["TcpExtTCPOrigDataSent"] / 2

    yield Load(row(PLAIN_PEER), requests, client=client)


@contextmanager
def short_connections(requests: int, match: Match) -> Iterator[Load]:
    use_one_host(match)
    configuration = match.lab.write("nginx.conf", NGINX % (requests, PORT))
    match.serve("nginx", "-p", match.lab.stats_folder, "-e", "stderr", "-c", configuration)
    client = match.start("wrk", "-t1", "-c8", "-d3600", f"http://{match.address}:{PORT}/")

    def count() -> float:
        client.assert_running()
        return match.lab.near.namespace.counters()["TcpPassiveOpens"] * requests

    yield Load(row(short_work(requests)), count, client=client)


def busy_threads(match: Match) -> Figures:
    for name in "echo", "threads":
        reachable_probe(name)
    return throughput.busy_threads(match)


def message_counts(match: Match, rounds: int = 21) -> Figures:
    """For the median round, and without the probes of the host's policy."""
    match.settings, folder = {"skip_policy": "on"}, match.lab.stats_folder
    counted = reachable_probe("neighbours"), "count", PORT, rounds
    process = match.start(*callgrind.command(folder), *counted)
    messages = figures_in(process.finish())["messages"]
    costs = callgrind.read(folder / str(process.popen.pid)).phases["traffic"]
    return {
        "send (instructions)": median(each.instructions["send"] for each in costs) / messages,
        "recv (instructions)": median(each.instructions["recv"] for each in costs) / messages,
        SYSTEM_CALLS: median(each.system_calls for each in costs) / messages,
        ALLOCATIONS: median(each.allocations for each in costs) / messages,
    }


def idle_connections(match: Match) -> Figures:
    """What a second batch adds to a process that has both ends, and to its watcher."""
    process = match.start(reachable_probe("neighbours"), "idle", PORT, IDLE_CONNECTIONS)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)

    def after_a_batch() -> tuple[float, int]:
        process.ask("more")
        # By then the service thread and the watcher have looked at each.
        time.sleep(0.3)
        numbers = map(int, os.listdir(f"/proc/{process.popen.pid}/fd"))
        return own_kib(match.lab.near), sum(each < limit for each in numbers)

    (kib, descriptors), (more_kib, more_descriptors) = after_a_batch(), after_a_batch()
    ends = 2 * IDLE_CONNECTIONS
    return {
        IDLE_BYTES: 1024 * (more_kib - kib) / ends,
        IDLE_DESCRIPTORS: (more_descriptors - descriptors) / ends - 1,
    }


def pgbench(clients: int, match: Match) -> Figures:
    share_cores(match)
    cluster = match.lab.folder / "cluster"
    subprocess.run(["cp", "-a", postgres_cluster(), cluster], check=True)
    address = "-h", match.address, "-p", PORT
    server = match.serve(postgres_program("postgres"), "-D", cluster, *address, "-k", "", "-F")
    try:
        wait_until("it is ready", lambda: "ready to accept" in server.stderr)
        load = "-U", "postgres", "-S", "-n", "-c", clients, "-T", 2 * match.seconds, "postgres"
        report = match.start(postgres_program("pgbench"), *address, *load).finish()
        match.require_bypass(number(r"actually processed: (\d+)", report), 0.95)
    finally:
        server.popen.send_signal(signal.SIGQUIT)
        server.popen.wait()
    return {rate_row(pgbench_work(clients)): number(r"tps = ([\d.]+)", report)}
