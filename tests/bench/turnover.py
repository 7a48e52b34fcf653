"""Work that Shunt cannot speed up, because peers come and go, and that it must not slow down."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.match import Figures, Match, figures_in, probe
from bench.turns import Load
from testbed.lab import PORT

NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; server { listen %d; return 200 ok; } }"""
QUERIES = 200_000

NEW_PORTS = "UDP server, a new source port for each query (us of processor time)"
SHORT_CONNECTIONS = "wrk, a connection per request"
ALWAYS = f"{SHORT_CONNECTIONS}, SHUNT_ADOPT=always"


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


@contextmanager
def short_connections(match: Match, insists: bool = False) -> Iterator[Load]:
    """A `use vma` rule has the same effect as SHUNT_ADOPT=always."""
    match.settings = {"adopt": "always"} if insists else {}
    match.serve("nginx", "-p", match.lab.folder, "-c", match.lab.write("nginx.conf", NGINX % PORT))
    load = "-t1", "-c8", "-d3600", "-H", "Connection: close"
    client = match.start("wrk", *load, f"http://{match.address}:{PORT}/")

    def connections() -> float:
        client.assert_running()
        counters = match.lab.far.namespace.counters()
        return counters["TcpActiveOpens"] - counters["TcpAttemptFails"]

    yield Load(ALWAYS if insists else SHORT_CONNECTIONS, connections)
