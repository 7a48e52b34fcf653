"""Work in which Shunt must not be slower than the kernel: many processes, busy cores, long values.

Each function starts a load, which `turns` compares with the kernel's.
"""

import atexit
import dataclasses
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from bench.contenders import Kind
from bench.crowd import allow_descriptors
from bench.match import Match, number, probe
from bench.turns import Load
from testbed.lab import PORT, Host, Meter, Process, wait_until

PROCESS_COUNTS = 16, 60
ADOPTED_COUNTS = 16, 1000
PGBENCH_CLIENTS = 16, 100
MARIADB = "MariaDB beside busy processes"
ZEROMQ = "ZeroMQ beside busy processes"
BULK = "megabytes of a stream beside busy processes"
BESIDE_BUSY = MARIADB, ZEROMQ, BULK
VALUE_KILOBYTES = 16, 256
EACH_PROCESS = "each of 1,000 processes, with its ring and watcher (KiB)"

MEMORY_FILES = "smaps_rollup", "status"
NOBODY = "setpriv", "--reuid", "nobody", "--regid", "nogroup", "--clear-groups"
CAPABILITIES = "+net_admin,+net_raw,+bpf"


def processes_work(count: int) -> str:
    return f"a process for each of {count:,} connections"


def adopted_work(count: int) -> str:
    return f"{processes_work(count)}, all adopted"


def pgbench_work(clients: int) -> str:
    return f"pgbench -S, {clients} clients"


def redis_work(kilobytes: int) -> str:
    return f"Redis SET of {kilobytes} KB"


def share_cores(match: Match) -> None:
    match.cores = dict.fromkeys(match.cores, ",".join(match.cores.values()))


def start_plain_client(match: Match, *argv: object) -> Process:
    """The client is the kernel's, so that the figures show the server's side alone."""
    return match.lab.far.start(*match.prefix(match.lab.far, plain=True), *argv)


def kernel_kib() -> int:
    """The machine's memory that is neither free, nor files, nor some process's own."""
    memory = Path("/proc/meminfo").read_text()
    others = "MemFree", "Buffers", "Cached", "SReclaimable", "AnonPages", "PageTables"
    total, *rest = (number(rf"(?m)^{name}:\s+(\d+)", memory) for name in ("MemTotal", *others))
    return int(total - sum(rest))


def own_kib(host: Host) -> float:
    """What its processes hold. Other work on the machine does not disturb this part."""
    files = (Path(f"/proc/{pid}", name) for pid in host.namespace.pids() for name in MEMORY_FILES)
    text = "".join(file.read_text() for file in files)
    return sum(map(int, re.findall(r"(?:Pss_Anon|Pss_Shmem|VmPTE):\s+(\d+)", text)))


@contextmanager
def process_each(count: int, match: Match, insists: bool = False) -> Iterator[Load]:
    share_cores(match)
    allow_descriptors(count)
    match.settings = {"adopt": "always"} if insists else {}
    before = kernel_kib()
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
    if count == ADOPTED_COUNTS[-1]:
        memory = {EACH_PROCESS: (kernel_kib() - before + own_kib(match.lab.near)) / count}
        yield Load(adopted_work(count), exchanges, memory, turn=1, shows_client=True)
    else:
        work = adopted_work(count) if insists else processes_work(count)
        yield Load(work, exchanges, shows_client=insists)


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


@contextmanager
def pgbench(clients: int, match: Match) -> Iterator[Load]:
    """PostgreSQL refuses to run as root, so it gets the capabilities and a copy of the library."""
    share_cores(match)
    if library := match.contender.library:
        copy = Path(shutil.copy(library, match.lab.folder))
        match.contender = dataclasses.replace(match.contender, library=copy)
    near, cluster = match.lab.near, match.lab.folder / "cluster"
    subprocess.run(["cp", "-a", postgres_cluster(), cluster], check=True)
    user = *NOBODY, "--inh-caps", CAPABILITIES, "--ambient-caps", CAPABILITIES
    options = "-D", cluster, "-h", match.address, "-p", PORT, "-k", "", "-N", clients + 10, "-F"
    launcher = match.prefix(near, plain=False)
    server = near.serve(*user, *launcher, postgres_program("postgres"), *options)
    try:
        wait_until("it is ready", lambda: "ready to accept" in server.stderr)
        target = "-h", match.address, "-p", PORT, "-U", "postgres"
        load = "-S", "-n", "-c", clients, "-j", 2, "-T", 3600, "--log"
        client = start_plain_client(match, postgres_program("pgbench"), *target, *load, "postgres")

        def transactions() -> float:
            client.assert_running()
            logs = match.lab.folder.glob("pgbench_log.*")
            return sum(log.read_bytes().count(b"\n") for log in logs)

        wait_until("it is under way", transactions)
        yield Load(pgbench_work(clients), transactions)
    finally:
        server.popen.send_signal(signal.SIGQUIT)
        server.popen.wait()


@contextmanager
def mariadb(match: Match) -> Iterator[Load]:
    """Four connections, each with a thread at both ends."""
    share_cores(match)
    options = f"--datadir={lasting_folder()}", f"--port={PORT}", "--socket=mariadb.sock"
    plain = "--skip-grant-tables", "--skip-innodb", "--default-storage-engine=memory"
    server = match.serve("mariadbd", "--no-defaults", "--user=root", *options, *plain)
    wait_until("it is ready", lambda: "ready for connections" in server.stderr)
    target = "--no-defaults", "-h", match.address, "-P", PORT
    load = "--concurrency=4", "--query=select 1", "--number-of-queries=1000000000"
    match.start("mariadb-slap", *target, "--create-schema=information_schema", *load)
    observer = match.lab.near.start("mariadb", *target, "--unbuffered", "--skip-column-names")
    yield Load(
        MARIADB, lambda: number(r"(\d+)", observer.ask("show global status like 'Queries';"))
    )


@contextmanager
def zeromq(match: Match) -> Iterator[Load]:
    share_cores(match)
    program, endpoint = probe("linked/zeromq", "-lzmq"), f"tcp://{match.address}:{PORT}"
    match.serve(program, "reply", endpoint)
    client = match.start(program, "request", endpoint)
    yield Load(ZEROMQ, lambda: float(client.ask("exchanges").split()[1]))


@contextmanager
def bulk(match: Match) -> Iterator[Load]:
    share_cores(match)
    server = match.serve("iperf3", "--server", "--port", PORT, "--interval", 0.1, "--forceflush")
    match.start("iperf3", "--client", match.address, "--port", PORT, "--time", 3600)

    def megabytes() -> float:
        reports = re.findall(r"([\d.]+) ([KMG])Bytes", server.stdout)
        return sum(float(size) * 1024 ** ("KMG".index(unit) + 1) for size, unit in reports) / 1e6

    yield Load(BULK, megabytes)


@contextmanager
def long_values(kilobytes: int, match: Match) -> Iterator[Load]:
    match.serve("redis-server", "--port", PORT, "--protected-mode", "no", "--save", "")
    load = "-c", 4, "-n", 1_000_000_000, "-t", "set", "-d", kilobytes * 1024, "-q"
    match.start("redis-benchmark", "-h", match.address, "-p", PORT, *load)
    observer = match.lab.near.connect(match.lab.near)

    def commands() -> float:
        observer.sendall(b"info stats\r\n")
        return number(r"total_commands_processed:(\d+)", observer.recv(1 << 16).decode())

    yield Load(redis_work(kilobytes), commands)
