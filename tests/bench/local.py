"""Two programs on one host, as an ordinary user: shared memory against the kernel's loopback."""

import dataclasses
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from bench import latency, throughput
from bench.contention import NOBODY, pgbench_work, postgres_cluster, postgres_program, share_cores
from bench.match import Figures, Match, number, probe
from bench.turns import rate_row
from testbed.lab import PORT, wait_until

PLAIN_PEER = "Redis GET, 1 client without Shunt (1/s)"
# Around the end of the warm-up, and of the longer one that follows many short connections.
REQUEST_COUNTS = 1, 20, 170, 400
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; keepalive_requests %d;
server { listen %d; location / { return 200 ok; } } }"""


def short_row(requests: int) -> str:
    return f"wrk, connections of {requests} requests (1/s)"


def row(name: str) -> str:
    return f"loopback: {name}"


def on_one_host(run: Callable[[Match], Figures], match: Match) -> Figures:
    """Runs a measure with both of its programs on `near`."""
    if library := match.contender.library:
        # That user may be unable to reach the build.
        copy = Path(shutil.copy(library, match.lab.folder))
        match.contender = dataclasses.replace(match.contender, library=copy)
    match.use_one_host(NOBODY)
    return {row(name): figure for name, figure in run(match).items()}


def ping_pong(match: Match) -> Figures:
    times = latency.sockperf("tcp", match, most_per_second=5_000_000)
    return {latency.percentile_row("tcp", 50): times[latency.RANKS.index(50)]}


def redis(clients: int, match: Match) -> Figures:
    return throughput.redis(clients, match, profile="default")


def plain_peer(match: Match) -> Figures:
    match.serve("redis-server", "--port", PORT, "--save", "")
    load = (
        "redis-benchmark",
        "-p",
        PORT,
        "-c",
        1,
        "-n",
        50_000 * match.seconds,
        "-t",
        "get",
        "--csv",
    )
    report = match.lab.near.start(*match.prefix(match.lab.far, plain=True), *load).finish()
    return {PLAIN_PEER: number(r'"GET","([\d.]+)"', report)}


def short_connections(requests: int, match: Match) -> Figures:
    configuration = match.lab.write("nginx.conf", NGINX % (requests, PORT))
    match.serve("nginx", "-p", match.lab.stats_folder, "-e", "stderr", "-c", configuration)
    load = "-t1", "-c8", f"-d{match.seconds}", f"http://{match.address}:{PORT}/"
    return {
        short_row(requests): number(r"Requests/sec: +([\d.]+)", match.start("wrk", *load).finish())
    }


def busy_threads(match: Match) -> Figures:
    for name in "echo", "threads":
        probe(name).parent.chmod(0o755)
    return throughput.busy_threads(match)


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
    finally:
        server.popen.send_signal(signal.SIGQUIT)
        server.popen.wait()
    return {rate_row(pgbench_work(clients)): number(r"tps = ([\d.]+)", report)}
