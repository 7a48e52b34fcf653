"""Work that Shunt cannot speed up, because peers come and go, and that it must not slow down."""

from pathlib import Path

from bench import throughput
from bench.match import Figures, Match, figures_in, probe
from testbed.lab import PORT

QUERIES = 200_000

NEW_PORTS = "UDP server, a new source port for each query (us of processor time)"
ALWAYS = "wrk, a connection per request, SHUNT_ADOPT=always (1/s)"


def processor_micros(match: Match) -> float:
    """The time of every thread on the server's host, which includes Shunt's own."""
    pids = match.lab.near.namespace.pids()
    files = (each for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(each.read_text().split()[0]) for each in files) / 1e3


def new_source_ports(match: Match) -> Figures:
    """The time includes all that Shunt spends on finding out that it cannot help."""
    match.serve(probe("echo"), "udp", match.address, PORT)
    far, before = match.lab.far, processor_micros(match)
    load = probe("newcomers"), match.address, PORT, QUERIES * match.seconds
    answered = figures_in(far.start(*match.prefix(far, plain=True), *load).finish())["answered"]
    assert answered == QUERIES * match.seconds, f"only {answered:.0f} queries were answered"
    return {NEW_PORTS: (processor_micros(match) - before) / answered}


def short_connections_always(match: Match) -> Figures:
    """A `use vma` rule has the same effect as this setting."""
    match.settings = {"adopt": "always"}
    return {ALWAYS: throughput.short_connections(match)[throughput.SHORT_CONNECTIONS]}
