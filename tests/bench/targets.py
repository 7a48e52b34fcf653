"""The figures that Shunt aims at, and whether a run has met them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypedDict

from bench import contention, counts, crowd, footprint, local, stalls, throughput, turnover
from bench.latency import LONG_DATAGRAM, LONG_MESSAGE, percentile_row
from bench.results import Results
from bench.turns import client_row, cost_row, rate_row

KERNEL, SPINNING, PEERS = "kernel", "kernel-spinning", "each peer"
MLX5, MODEL, ANY_NIC = ("mlx5",), ("model",), ("packet", "xdp")
ON_WIRE = ANY_NIC + MODEL
EVERY_DEVICE = ON_WIRE + MLX5
# "Never" is less than once in a hundred messages, because the benchmark includes periodic work.
NEVER = 0.01


@dataclass(frozen=True)
class Target:
    row: str
    devices: tuple[str, ...]
    limit: float
    # If it is set, the limit is on the ratio to this contender.
    against: str | None = None
    at_least: bool = False
    # A row whose figure is added to this one's.
    plus: str | None = None


class Verdict(TypedDict):
    row: str
    contender: str
    against: str | None
    value: float
    limit: float
    at_least: bool
    met: bool


def per_call(protocol: str, send: int, recv: int) -> Iterator[Target]:
    moved = f"{protocol} exchange, on other threads (instructions)"
    yield Target(f"{protocol} send (instructions)", MLX5, send)
    yield Target(f"{protocol} recv (instructions)", MLX5, recv, plus=moved)
    yield Target(f"{protocol} exchange (system calls)", MLX5, NEVER)
    yield Target(f"{protocol} exchange (allocations)", MLX5, NEVER)
    for call in "send", "recv":
        yield Target(f"{protocol} {call} (ns inside)", MLX5, 0.5, PEERS)


def ping_pong(protocol: str, share_on_any_nic: float) -> Iterator[Target]:
    yield Target(percentile_row(protocol, 50), MODEL, 0.2, SPINNING)
    yield Target(percentile_row(protocol, 50), ANY_NIC, share_on_any_nic, SPINNING)
    yield Target(percentile_row(protocol, 50), ANY_NIC, 0.2, KERNEL)
    for rank in 99, 99.9:
        yield Target(percentile_row(protocol, rank), ON_WIRE, 1, SPINNING)


def never_slower() -> Iterator[Target]:
    many = map(contention.processes_work, contention.PROCESS_COUNTS)
    databases = map(contention.pgbench_work, contention.PGBENCH_CLIENTS)
    for work in *many, *databases, *contention.BESIDE_BUSY:
        yield Target(rate_row(work), ANY_NIC, 0.95, KERNEL, at_least=True)
        yield Target(cost_row(work), ANY_NIC, 1.2, KERNEL)
    for work in map(contention.redis_work, contention.VALUE_KILOBYTES):
        yield Target(rate_row(work), ANY_NIC, 0.95, KERNEL, at_least=True)
    largest = contention.pgbench_work(contention.PGBENCH_CLIENTS[-1])
    yield Target(rate_row(largest), ("packet",), 1, KERNEL, at_least=True)
    for work in map(contention.adopted_work, contention.ADOPTED_COUNTS):
        yield Target(client_row(work), ("packet",), 1.2, KERNEL)
    yield Target(contention.EACH_PROCESS, ("packet",), 1024)


def on_one_host() -> Iterator[Target]:
    yield Target(local.row(percentile_row("tcp", 50)), ("local",), 0.12, SPINNING)
    gains = {
        throughput.redis_row(1): 8,
        throughput.redis_row(50): 4,
        rate_row(contention.pgbench_work(1)): 1.8,
        rate_row(contention.pgbench_work(16)): 1.3,
        throughput.IPERF: 2,
        throughput.BUSY_THREADS: 0.95,
        rate_row(local.PLAIN_PEER): 0.95,
        **{rate_row(local.short_work(count)): 0.95 for count in local.REQUEST_COUNTS},
    }
    for row, gain in gains.items():
        yield Target(local.row(row), ("local",), gain, KERNEL, at_least=True)
    for row in local.SYSTEM_CALLS, local.ALLOCATIONS, local.IDLE_DESCRIPTORS:
        yield Target(local.row(row), ("local",), NEVER)
    yield Target(local.row(local.IDLE_BYTES), ("local",), 16 << 10)


TARGETS = [
    *per_call("udp", send=280, recv=350),
    *per_call("tcp", send=480, recv=700),
    *(Target(call.row, MLX5, call.target) for call in counts.CALLS if call.target),
    *(Target(call.row, MLX5, 1 / 3, PEERS) for call in counts.CALLS),
    *ping_pong("udp", 0.8),
    *ping_pong("tcp", 0.6),
    Target(LONG_DATAGRAM, ANY_NIC, 0.9, SPINNING),
    Target(LONG_MESSAGE, ("packet",), 0.8, SPINNING),
    Target(throughput.redis_row(1), ("packet",), 3, KERNEL, at_least=True),
    Target(throughput.redis_row(50), ("packet",), 1.3, KERNEL, at_least=True),
    Target(throughput.IPERF, ON_WIRE, 0.9, KERNEL, at_least=True),
    Target(rate_row(turnover.SHORT_CONNECTIONS), ON_WIRE, 0.95, KERNEL, at_least=True),
    Target(rate_row(turnover.ALWAYS), ON_WIRE, 0.95, KERNEL, at_least=True),
    Target(turnover.NEW_PORTS, ON_WIRE, 1.2, KERNEL),
    Target(throughput.BUSY_THREADS, ON_WIRE, 0.9, KERNEL, at_least=True),
    Target(throughput.DEAREST_RECEIVE, ON_WIRE, 1000),
    *never_slower(),
    *on_one_host(),
    Target(crowd.CROWDING, ON_WIRE, 1.2),
    Target(crowd.PER_CONNECTION, ON_WIRE, 8000),
    Target(counts.FOREIGN, EVERY_DEVICE, 30),
    Target(footprint.START_UP, EVERY_DEVICE, 1000),
    Target(footprint.THREADS, EVERY_DEVICE, 0),
    Target(footprint.FILES, EVERY_DEVICE, 0),
    Target(footprint.RESIDENT, EVERY_DEVICE, 24),
    Target(footprint.IDLE_LOAD, EVERY_DEVICE, 1),
    *(Target(row, EVERY_DEVICE, 2000) for row in stalls.AMONG_CONNECTIONS.values()),
    Target(stalls.STILL_ADOPTED, EVERY_DEVICE, 99, at_least=True),
    *(Target(row, EVERY_DEVICE, 2000) for row in stalls.AMONG_PORTS.values()),
    Target(stalls.MULTICAST, EVERY_DEVICE, 500),
    *(Target(row, EVERY_DEVICE, 20, KERNEL) for row in stalls.SYSTEM_CALL.values()),
    *(Target(row, EVERY_DEVICE, 2000) for row in stalls.SYSTEM_PAUSE.values()),
    Target(stalls.LASTING_CHILD, EVERY_DEVICE, 2000),
    Target(stalls.FULL_DEVICE, EVERY_DEVICE, 2000),
    Target(stalls.IDLE_LOAD, EVERY_DEVICE, 1),
]


def judge(results: Results, peers: list[str]) -> Iterator[Verdict]:
    """A target gets no verdict unless the run has all of its figures."""
    for target in TARGETS:
        medians = {name: each["median"] for name, each in results.get(target.row, {}).items()}
        for against in peers if target.against == PEERS else [target.against]:
            baseline = medians.get(against) if against else 1
            for device in target.devices:
                if baseline and device in medians:
                    more = results[target.plus][device]["median"] if target.plus else 0
                    value = (medians[device] + more) / baseline
                    if against == KERNEL and SPINNING not in medians:
                        # This is the same, unless each run had a run of the kernel's beside it.
                        value = results[target.row][device]["ratio"] or value
                    yield Verdict(
                        row=target.row,
                        contender=device,
                        against=against,
                        value=value,
                        limit=target.limit,
                        at_least=target.at_least,
                        met=value >= target.limit if target.at_least else value <= target.limit,
                    )
