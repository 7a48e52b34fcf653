"""How much gets through in a second."""

import json

from bench.match import Figures, Match, figures_in, number, probe
from testbed.lab import PORT

GROUP = "239.7.7.7"
THREADS_PER_CORE = 4

IPERF = "iperf3 (Gbit/s)"
DEAREST_RECEIVE = "dearest recv of a backlog of 100,000 (us of processor time)"
MEAN_RECEIVE = "mean recv of that backlog (us of processor time)"
MULTICAST = "multicast received without loss (1/s)"
BUSY_THREADS = "more busy threads than cores (exchanges/s)"


def redis_row(clients: int) -> str:
    return f"Redis GET, {clients} clients (1/s)"


def redis(clients: int, match: Match, profile: str = "latency") -> Figures:
    match.profile = profile
    requests = match.seconds * (50_000 if clients == 1 else 150_000)
    match.serve("redis-server", "--port", PORT, "--protected-mode", "no", "--save", "")
    load = "-c", clients, "-n", requests, "-t", "get", "--csv"
    report = match.start("redis-benchmark", "-h", match.address, "-p", PORT, *load).finish()
    match.require_bypass(requests)
    return {redis_row(clients): number(r'"GET","([\d.]+)"', report)}


def iperf(match: Match) -> Figures:
    match.serve("iperf3", "--server", "--port", PORT)
    options = "--port", PORT, "--time", match.seconds, "--json"
    report = json.loads(match.start("iperf3", "--client", match.address, *options).finish())
    return {IPERF: report["end"]["sum_received"]["bits_per_second"] / 1e9}


def bulk(tso: str, match: Match) -> Figures:
    match.profile, match.settings = "throughput", {"adopt": "always", "tso": tso}
    rate = iperf(match)[IPERF]
    assert match.meter.octets() < rate * 1e9 / 8 * match.seconds / 10, "the kernel carried it"
    return {f"bulk TCP on the mlx5 path, TSO {tso} (Gbit/s)": rate}


def busy_threads(match: Match) -> Figures:
    """Both ends share both cores, so a thread that spins keeps its own peer waiting."""
    match.cores = dict.fromkeys(match.cores, ",".join(match.cores.values()))
    match.serve(probe("echo"), "threads", match.address, PORT)
    figures = match.ask("threads", match.address, PORT, match.seconds, 2 * THREADS_PER_CORE)
    return {BUSY_THREADS: figures["rate"]}


def exclusive_multicast(match: Match) -> Figures:
    """With no copy for the kernel, the frames can take the cable and not the veth."""
    match.settings = {"multicast_exclusive": "on"}
    return {"exclusive multicast received without loss (1/s)": multicast(match)[MULTICAST]}


def route_groups(match: Match) -> None:
    for host in match.lab.near, match.lab.far:
        host.sh("ip route add 239.0.0.0/8 dev wire0")


def backlog(match: Match) -> Figures:
    """Processor time in receive calls, with 100,000 datagrams queued on the two paths."""
    route_groups(match)
    receiver = match.serve(probe("backlog"), "receive", GROUP, PORT)
    far = match.lab.far
    far.start(*match.prefix(far, plain=True), probe("backlog"), "send", GROUP, PORT).finish()
    figures = figures_in(receiver.finish())
    return {DEAREST_RECEIVE: figures["longest"], MEAN_RECEIVE: figures["mean"]}


def multicast(match: Match) -> Figures:
    """The fastest of the sender's steps of which every datagram arrived."""
    match.profile = "latency"
    route_groups(match)
    receiver = match.serve(probe("multicast"), "spin" if match.spins else "receive", GROUP, PORT)
    sent = match.ask("multicast", "send", GROUP, PORT)
    received = figures_in(receiver.finish())
    steps = (name.removeprefix("received-") for name in received)
    whole = (step for step in steps if received[f"received-{step}"] == sent.get(f"sent-{step}"))
    best = max((sent[f"rate-{step}"] for step in whole), default=0)
    return {MULTICAST: best}
