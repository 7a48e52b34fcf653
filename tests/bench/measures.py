"""Every measure: its name, who takes part, and the table that its figures go to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bench import contention, counts, crowd, footprint, latency, local, stalls, throughput, turnover
from bench.contenders import Contender, Kind
from bench.match import Figures, Match
from bench.turns import Starter

LATENCY, PROGRAMS, CALLS = "Latency", "Throughput", "Calls on the stand-in"
FOOTPRINT, STALLS = "Footprint", "Stalls"
CONTENTION, LOCAL = "Never slower", "On one host"
LIBRARIES = Kind.SHUNT | Kind.PEER | Kind.ON_CARD
POLLERS = Kind.ON_WIRE | Kind.SPINNING


@dataclass(frozen=True)
class Measure:
    table: str
    run: Callable[[Match], Figures]
    kinds: Kind
    # A count needs no second round.
    repeats: bool = True
    # Runs in each round, for a short measure that the machine's drift would otherwise decide.
    turns: int = 1
    only: str | None = None
    never: tuple[str, ...] = ()

    def admits(self, contender: Contender) -> bool:
        is_named = self.only in (None, contender.name) and contender.name not in self.never
        return contender.kind in self.kinds and is_named


@dataclass(frozen=True)
class Comparison:
    """A load that each contender runs in turns with the kernel."""

    start: Starter
    # Whether each core also has a process that only computes.
    is_busy: bool = False
    repeats: bool = True
    # The model's cable joins only two processes, and its work would count as theirs.
    never: tuple[str, ...] = ("model",)
    table: str = CONTENTION
    kind: Kind = Kind.SHUNT

    @property
    def turns(self) -> int:
        """Beside busy processes, a run's rate varies by a fifth with where its threads land."""
        return 3 if self.is_busy else 1

    def admits(self, contender: Contender) -> bool:
        return contender.kind is self.kind and contender.name not in self.never


def on_packet(start: Starter) -> Comparison:
    """On `xdp`, every process but one would have `packet` too."""
    return Comparison(start, repeats=False, never=("model", "xdp"))


def stall(
    run: Callable[[Match], Figures], repeats: bool = True, never: tuple[str, ...] = ()
) -> Measure:
    return Measure(STALLS, run, Kind.KERNEL | Kind.SHUNT | Kind.SHUNT_ON_CARD, repeats, never=never)


def on_one_host(run: Callable[[Match], Figures], kernel: Kind = Kind.KERNEL) -> Measure:
    return Measure(LOCAL, partial(local.on_one_host, run), kernel | Kind.LOCAL)


def counted_on_one_host(run: Callable[[Match], Figures]) -> Measure:
    return Measure(LOCAL, partial(local.on_one_host, run), Kind.LOCAL, repeats=False)


def in_turns_on_one_host(start: Starter) -> Comparison:
    return Comparison(start, repeats=False, table=LOCAL, kind=Kind.LOCAL)


MEASURES: dict[str, Measure | Comparison] = {
    "udp": Measure(LATENCY, partial(latency.ping_pong, "udp"), POLLERS | Kind.BARE, turns=2),
    "tcp": Measure(LATENCY, partial(latency.ping_pong, "tcp"), POLLERS, turns=2),
    # A card leaves arriving fragments to the kernel.
    "udp-long": Measure(LATENCY, latency.long_datagrams, POLLERS, never=("model",)),
    # On `xdp` the kernel carries it, as a bulk transfer.
    "tcp-long": Measure(LATENCY, latency.long_messages, POLLERS, never=("model", "xdp")),
    "silence": Measure(LATENCY, latency.after_silence, POLLERS, repeats=False),
    "pauses": Measure(LATENCY, latency.pauses, Kind.SHUNT),
    "redis-1": Measure(PROGRAMS, partial(throughput.redis, 1), Kind.ON_WIRE),
    "redis-50": Measure(PROGRAMS, partial(throughput.redis, 50), Kind.ON_WIRE),
    "iperf3": Measure(PROGRAMS, throughput.iperf, Kind.ON_WIRE),
    "new-ports": Measure(PROGRAMS, turnover.new_source_ports, Kind.ON_WIRE),
    "threads": Measure(PROGRAMS, throughput.busy_threads, Kind.ON_WIRE),
    "multicast": Measure(PROGRAMS, throughput.multicast, POLLERS),
    "backlog": Measure(PROGRAMS, throughput.backlog, Kind.ON_WIRE),
    "exclusive": Measure(PROGRAMS, throughput.exclusive_multicast, Kind.SHUNT, only="model"),
    "tso": Measure(PROGRAMS, partial(throughput.bulk, "on"), Kind.SHUNT, only="model"),
    "no-tso": Measure(PROGRAMS, partial(throughput.bulk, "off"), Kind.SHUNT, only="model"),
    "local-tcp": on_one_host(local.ping_pong, Kind.KERNEL | Kind.SPINNING),
    "local-redis-1": on_one_host(partial(local.redis, 1)),
    "local-redis-50": on_one_host(partial(local.redis, 50)),
    "local-pgbench-1": on_one_host(partial(local.pgbench, 1)),
    "local-pgbench-16": on_one_host(partial(local.pgbench, 16)),
    "local-iperf3": on_one_host(throughput.iperf),
    "local-threads": on_one_host(local.busy_threads),
    "local-plain-peer": in_turns_on_one_host(local.plain_peer),
    "local-counts": counted_on_one_host(local.message_counts),
    "local-idle": counted_on_one_host(local.idle_connections),
    **{
        f"local-short-{count}": in_turns_on_one_host(partial(local.short_connections, count))
        for count in local.REQUEST_COUNTS
    },
    "wrk": Comparison(turnover.short_connections, never=()),
    "wrk-always": Comparison(partial(turnover.short_connections, insists=True), never=()),
    "processes-16": Comparison(partial(contention.process_each, 16)),
    "processes-60": Comparison(partial(contention.process_each, 60)),
    "adopted-16": on_packet(partial(contention.process_each, 16, insists=True)),
    "adopted-1000": on_packet(partial(contention.process_each, 1000, insists=True)),
    "pgbench-16": Comparison(partial(contention.pgbench, 16)),
    "pgbench-100": Comparison(partial(contention.pgbench, 100)),
    "busy-mariadb": Comparison(contention.mariadb, is_busy=True),
    "busy-zeromq": Comparison(contention.zeromq, is_busy=True),
    "busy-bulk": Comparison(contention.bulk, is_busy=True),
    "redis-16k": Comparison(partial(contention.long_values, 16)),
    "redis-256k": Comparison(partial(contention.long_values, 256)),
    "udp-counts": Measure(CALLS, partial(counts.messages, "udp"), Kind.ON_CARD, repeats=False),
    "tcp-counts": Measure(CALLS, partial(counts.messages, "tcp"), Kind.ON_CARD, repeats=False),
    "udp-styles": Measure(CALLS, partial(counts.styles, "udp"), Kind.ON_CARD, repeats=False),
    "tcp-styles": Measure(CALLS, partial(counts.styles, "tcp"), Kind.ON_CARD, repeats=False),
    "call-time": Measure(CALLS, latency.time_in_calls, Kind.ON_CARD, turns=3),
    "foreign": Measure(FOOTPRINT, counts.foreign, LIBRARIES, repeats=False),
    "no-socket": Measure(FOOTPRINT, footprint.without_a_socket, LIBRARIES, repeats=False),
    "one-socket": Measure(FOOTPRINT, footprint.one_idle_socket, LIBRARIES, repeats=False),
    "crowd": Measure(FOOTPRINT, crowd.among_idle_connections, Kind.SHUNT, repeats=False),
    "stalls-tcp": stall(stalls.among_connections, repeats=False),
    "stalls-udp": stall(stalls.among_source_ports, repeats=False),
    "stalls-multicast": stall(stalls.adopting_groups),
    "stalls-spawn": stall(partial(stalls.starting_children, "connections"), repeats=False),
    "stalls-cloexec": stall(partial(stalls.starting_children, "private"), repeats=False),
    # Only the stand-in can make the software card hold its send queue.
    "stalls-full": stall(stalls.filling_the_device, never=("model",)),
    "stalls-idle": stall(stalls.idling, repeats=False, never=("kernel",)),
}
# A name for several measures.
GROUPS = {
    group: [name for name, measure in MEASURES.items() if measure.table == table]
    for group, table in {"stalls": STALLS, "contention": CONTENTION, "local": LOCAL}.items()
}
