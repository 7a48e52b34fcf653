"""Work in which Shunt must not be slower than the kernel: many processes, busy cores, long values.

Each measure gives a rate, and the processor time that both hosts spend on one operation.
"""

import atexit
import dataclasses
import json
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import fmean

from bench.contenders import Kind
from bench.crowd import allow_descriptors
from bench.match import Figures, Match, figures_in, number, probe
from testbed.lab import PORT, Meter, Process, wait_until

PROCESS_COUNTS = 16, 60
ADOPTED_COUNTS = 16, 1000
PGBENCH_CLIENTS = 16, 100
MARIADB = "MariaDB beside busy processes"
ZEROMQ = "ZeroMQ beside busy processes"
BULK = "megabytes of a stream beside busy processes"
BESIDE_BUSY = MARIADB, ZEROMQ, BULK
VALUE_KILOBYTES = 16, 256
EACH_PROCESS = "each of 1,000 processes, with its ring and watcher (KiB)"

NOBODY = "setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"
CAPABILITIES = "+net_admin,+net_raw,+bpf"
# Seconds in which Shunt adopts sockets, or gives them up, before a load counts as steady.
WARM_UP = 1


def processes_work(count: int) -> str:
    return f"a process for each of {count:,} connections"


def adopted_work(count: int) -> str:
    return f"{processes_work(count)}, all adopted"


def pgbench_work(clients: int) -> str:
    return f"pgbench -S, {clients} clients"


def redis_work(kilobytes: int) -> str:
    return f"Redis SET of {kilobytes} KB"


def rate_row(work: str) -> str:
    return f"{work} (1/s)"


def cost_row(work: str) -> str:
    return f"{work} (us of processor time each)"


def rows(work: str, rate: float, cores: float) -> Figures:
    assert rate, "nothing got through"
    return {rate_row(work): rate, cost_row(work): 1e6 * cores / rate}


def share_cores(match: Match) -> None:
    match.cores = dict.fromkeys(match.cores, ",".join(match.cores.values()))


def cores_in_use(match: Match) -> float:
    """How many cores the two hosts' threads keep busy, over the next `match.seconds`."""

    def run_times() -> dict[Path, int]:
        times = {}
        for pid in *match.lab.near.namespace.pids(), *match.lab.far.namespace.pids():
            with suppress(FileNotFoundError, ProcessLookupError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    times[thread] = int((thread / "schedstat").read_text().split()[0])
        return times

    started, before = time.monotonic_ns(), run_times()
    time.sleep(match.seconds)
    span, after = time.monotonic_ns() - started, run_times()
    return sum(total - before.get(thread, 0) for thread, total in after.items()) / span


def steady_cores(match: Match) -> float:
    """The same, for a load that has just been started for `lifetime(match)` seconds."""
    time.sleep(WARM_UP + 0.3)
    return cores_in_use(match)


def lifetime(match: Match) -> int:
    return WARM_UP + match.seconds + 1


def start_plain_client(match: Match, *argv: object) -> Process:
    """The client is the kernel's, so that the figures show the server's side alone."""
    return match.lab.far.start(*match.prefix(match.lab.far, plain=True), *argv)


def host_kib() -> int:
    """The machine's memory that cannot be reclaimed, with the kernel's."""
    memory = Path("/proc/meminfo").read_text()
    return int(number(r"MemTotal:\s+(\d+)", memory) - number(r"MemAvailable:\s+(\d+)", memory))


def process_each(count: int, match: Match, insists: bool = False) -> Figures:
    share_cores(match)
    allow_descriptors(count)
    match.settings = {"adopt": "always"} if insists else {}
    before = host_kib()
    match.serve(probe("echo"), "fork", match.address, PORT)
    client = start_plain_client(match, probe("clients"), match.address, PORT, count)

    def exchanges() -> float:
        return float(client.ask("exchanges").split()[1])

    def is_adopted() -> bool:
        meter, first = Meter(match.lab.near), exchanges()
        time.sleep(0.3)
        return meter.packets() < (exchanges() - first) / 50 or match.contender.kind != Kind.SHUNT

    exchanges()
    wait_until("all are accepted", lambda: match.lab.near.sh("ss -Hlnt").split()[1] == "0")
    if insists:
        wait_until("the connections are adopted", is_adopted)
    time.sleep(WARM_UP)
    first, started = exchanges(), time.monotonic()
    cores = cores_in_use(match)
    rate = (exchanges() - first) / (time.monotonic() - started)
    figures = rows(adopted_work(count) if insists else processes_work(count), rate, cores)
    if count == ADOPTED_COUNTS[-1]:
        figures[EACH_PROCESS] = (host_kib() - before) / count
    return figures


def lasting_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="shunt-bench-"))
    atexit.register(shutil.rmtree, folder)
    shutil.chown(folder, "nobody")
    return folder


def postgres_program(name: str) -> Path:
    programs = list(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    assert programs, f"PostgreSQL's {name} is not installed"
    return max(programs)


@cache
def postgres_cluster() -> Path:
    """It has pgbench's tables, and trusts every client."""
    folder = lasting_folder()

    def run(name: str, *arguments: object) -> None:
        command = [*NOBODY, str(postgres_program(name)), *map(str, arguments)]
        subprocess.run(command, check=True, cwd="/", capture_output=True)

    run("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--locale=C", folder)
    (folder / "pg_hba.conf").write_text("local all all trust\nhost all all all trust\n")
    run("pg_ctl", "start", "-D", folder, "-l", folder / "log", "-o", f"-h '' -k {folder} -F")
    try:
        run("pgbench", "--initialize", "--quiet", "-h", folder, "-U", "postgres", "postgres")
    finally:
        run("pg_ctl", "stop", "-D", folder)
    return folder


def pgbench(clients: int, match: Match) -> Figures:
    """PostgreSQL refuses to run as root, so it gets the capabilities and a copy of the library."""
    share_cores(match)
    if library := match.contender.library:
        copy = Path(shutil.copy(library, match.lab.folder))
        match.contender = dataclasses.replace(match.contender, library=copy)
    near, cluster = match.lab.near, postgres_cluster()
    user = *NOBODY, "--inh-caps", CAPABILITIES, "--ambient-caps", CAPABILITIES
    options = "-D", cluster, "-h", match.address, "-p", PORT, "-k", "", "-N", clients + 10, "-F"
    launcher = match.prefix(near, plain=False)
    server = near.serve(*user, *launcher, postgres_program("postgres"), *options)
    try:
        wait_until("it is ready", lambda: "ready to accept" in server.stderr)
        target = "-h", match.address, "-p", PORT, "-U", "postgres"
        load = "-S", "-n", "-c", clients, "-j", 2, "-T", 3600, "-P", 1
        client = start_plain_client(match, postgres_program("pgbench"), *target, *load, "postgres")

        def rates() -> list[float]:
            client.assert_running()
            return [float(rate) for rate in re.findall(r"([\d.]+) tps", client.stderr)]

        wait_until("it is under way", lambda: sum(map(bool, rates())) > WARM_UP)
        first, cores = len(rates()), cores_in_use(match)
        wait_until("those seconds are reported", lambda: len(rates()) >= first + match.seconds)
        return rows(pgbench_work(clients), fmean(rates()[first : first + match.seconds]), cores)
    finally:
        server.popen.send_signal(signal.SIGINT)
        server.popen.wait()


@contextmanager
def beside_busy_processes(match: Match) -> Iterator[None]:
    """Each core gets a process that only computes. They are on neither host."""
    loop = "sh", "-c", "while :; do :; done"
    cores = list(match.cores.values())
    busy = [subprocess.Popen(["taskset", "-c", core, "timeout", "60", *loop]) for core in cores]
    share_cores(match)
    try:
        yield
    finally:
        for process in busy:
            process.terminate()
            process.wait()


def mariadb(match: Match) -> Figures:
    """Four connections, each with a thread at both ends."""
    with beside_busy_processes(match):
        options = f"--datadir={lasting_folder()}", f"--port={PORT}", "--socket=mariadb.sock"
        plain = "--skip-grant-tables", "--skip-innodb", "--default-storage-engine=memory"
        server = match.serve("mariadbd", "--no-defaults", "--user=root", *options, *plain)
        wait_until("it is ready", lambda: "ready for connections" in server.stderr)
        target = "--no-defaults", "-h", match.address, "-P", PORT
        load = "--concurrency=4", "--query=select 1", "--number-of-queries=1000000000"
        match.start("mariadb-slap", *target, "--create-schema=information_schema", *load)

        def queries() -> float:
            status = match.lab.far.sh(f"mariadb-admin {' '.join(map(str, target))} status")
            return number(r"Questions: (\d+)", status)

        time.sleep(WARM_UP)
        first, started = queries(), time.monotonic()
        cores = cores_in_use(match)
        return rows(MARIADB, (queries() - first) / (time.monotonic() - started), cores)


def zeromq(match: Match) -> Figures:
    with beside_busy_processes(match):
        program = probe("linked/zeromq", "-lzmq"), f"tcp://{match.address}:{PORT}"
        match.serve(*program)
        client = match.start(*program, lifetime(match))
        cores = steady_cores(match)
        return rows(ZEROMQ, figures_in(client.finish())["rate"], cores)


def bulk(match: Match) -> Figures:
    with beside_busy_processes(match):
        match.serve("iperf3", "--server", "--port", PORT)
        options = "--port", PORT, "--omit", WARM_UP, "--time", match.seconds + 1, "--json"
        client = match.start("iperf3", "--client", match.address, *options)
        cores = steady_cores(match)
        received = json.loads(client.finish())["end"]["sum_received"]
        return rows(BULK, received["bits_per_second"] / 8e6, cores)


def long_values(kilobytes: int, match: Match) -> Figures:
    match.serve("redis-server", "--port", PORT, "--protected-mode", "no", "--save", "")
    load = "-c", 4, "-n", 1_000_000_000, "-t", "set", "-d", kilobytes * 1024, "-q"
    match.start("redis-benchmark", "-h", match.address, "-p", PORT, *load)

    def commands() -> float:
        info = match.lab.near.sh(f"redis-cli -p {PORT} info stats")
        return number(r"total_commands_processed:(\d+)", info)

    time.sleep(WARM_UP)
    first, started = commands(), time.monotonic()
    cores = cores_in_use(match)
    return rows(redis_work(kilobytes), (commands() - first) / (time.monotonic() - started), cores)
