"""Private hosts joined by veth pairs, with their offloads left on, and the programs on them."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from testbed.netns import Interface, Namespace, add_veth

REPOSITORY = Path(__file__).resolve().parents[3]
PROGRAMS = REPOSITORY / "tests/e2e/programs"
SHUNT = Path(os.environ.get("SHUNT_BUILD_DIR", REPOSITORY / "target/release")) / "shunt"
# Lets the real rdma-core, and so the `mlx5` device, find a card behind `wire0`.
WITH_MODEL = (
    *(REPOSITORY / "scripts/with-model", "--interface", "wire0"),
    *("--library", SHUNT.with_name("libshunt_stand_in.so")),
)
# The caller's settings and proxies must not reach the programs under test.
ENVIRONMENT = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "LC_ALL": "C"}
PORT = 7000
# Seconds. Only a failing test waits this long; a busy machine must not make one fail.
PATIENCE = 60.0


def wait_until(what: str, holds: Callable[[], object], patience: float = PATIENCE) -> None:
    deadline, pause = time.monotonic() + patience, 0.001
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)


class Process:
    """A started program, whose output goes to files."""

    def __init__(self, argv: Sequence[object], settings: dict[str, str], folder: Path) -> None:
        self.argv = [str(word) for word in argv]
        self.card_folder: Path | None = None
        self._files = Path(tempfile.mkdtemp(dir=folder))
        with open(self._files / "out", "w") as out, open(self._files / "err", "w") as err:
            self.popen = subprocess.Popen(
                self.argv,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                cwd=folder,
                env=ENVIRONMENT | settings,
            )

    @property
    def stdout(self) -> str:
        return (self._files / "out").read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return (self._files / "err").read_text(errors="replace")

    def close_input(self) -> None:
        assert self.popen.stdin
        self.popen.stdin.close()

    def ask(self, question: str) -> str:
        """Writes a line to its input, and returns the line that it answers with."""
        answered = self.stdout.count("\n")
        assert self.popen.stdin
        self.popen.stdin.write(question.encode() + b"\n")
        self.popen.stdin.flush()

        def has_answered() -> bool:
            self.assert_running()
            return self.stdout.count("\n") > answered

        wait_until(f"{question} is answered", has_answered)
        return self.stdout.splitlines()[-1]

    def assert_running(self) -> None:
        assert self.popen.poll() is None, f"ended too early: {self}"

    def finish(self) -> str:
        """Waits for it to succeed, and returns its output."""
        self.close_input()
        assert self.popen.wait(PATIENCE) == 0, f"failed: {self}"
        return self.stdout

    def report(self) -> dict[str, Any]:
        """What `shunt stats` says of it."""
        self.assert_running()
        command = [str(SHUNT), "stats", "--pid", str(self.popen.pid), "--json"]
        report = subprocess.check_output(command, env=ENVIRONMENT)
        (process,) = json.loads(report)["processes"]
        return dict(process)

    def sockets(self) -> list[dict[str, Any]]:
        return list(self.report()["sockets"])

    def __str__(self) -> str:
        output = self.stdout[-1500:] + self.stderr[-3000:]
        return f"{' '.join(self.argv)} (status {self.popen.poll()})\n{output}"


class Host:
    """A network namespace. Its interface towards the others is `wire0`."""

    def __init__(self, lab: "Lab") -> None:
        self.lab = lab
        self.namespace = Namespace()
        self.addresses: dict[int, str] = {}
        self.sh("echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad; ip link set lo up")

    @property
    def address(self) -> str:
        return self.addresses[4]

    def interface(self, name: str = "wire0") -> Interface:
        return Interface(self.namespace, name)

    def sh(self, script: str) -> str:
        with self.namespace.entered():
            return subprocess.check_output(["sh", "-ec", script], text=True, timeout=PATIENCE)

    def nft(self, rules: str) -> None:
        with self.namespace.entered():
            subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)

    def start(self, *argv: object, shunt: bool = False, **settings: str) -> Process:
        """Starts a program, under Shunt if asked. `adopt="always"` sets SHUNT_ADOPT, and so on."""
        card_folder = None
        if shunt and self.lab.has_shunt:
            # What a test finds must not depend on how busy the other tests keep the cores.
            settings.setdefault("keep_crowded", "1")
            argv = (SHUNT, "run", "--interface", "wire0", "--device", self.lab.device, "--", *argv)
            if self.lab.device in ("mlx5", "verbs"):
                card_folder = Path(tempfile.mkdtemp(dir=self.lab.folder))
                argv = (*WITH_MODEL, "--dir", card_folder, "--", *argv)
        settings["stats_dir"] = str(self.lab.stats_folder)
        variables = {f"SHUNT_{name.upper()}": value for name, value in settings.items()}
        with self.namespace.entered():
            self.lab.processes.append(Process(argv, variables, self.lab.folder))
        self.lab.processes[-1].card_folder = card_folder
        return self.lab.processes[-1]

    def serve(self, *argv: object, shunt: bool = False, **settings: str) -> Process:
        """Starts a server, and waits until it has opened PORT."""
        server = self.start(*argv, shunt=shunt, **settings)

        def listens() -> str:
            server.assert_running()
            return self.sh(f"ss -Hlntu sport = {PORT}")

        wait_until("the server listens", listens)
        return server

    def open_socket(self, kind: int = socket.SOCK_STREAM, version: int = 4) -> socket.socket:
        """A kernel socket on this host, for the test's own use."""
        with self.namespace.entered():
            made = socket.socket(socket.AF_INET if version == 4 else socket.AF_INET6, kind)
        made.settimeout(PATIENCE)
        return self.lab.cleanup.enter_context(made)

    def connect(
        self, server: "Host", kind: int = socket.SOCK_STREAM, version: int = 4
    ) -> socket.socket:
        client = self.open_socket(kind, version)
        client.connect((server.addresses[version], PORT))
        return client

    def warm_up(self, load: Callable[[], int]) -> None:
        """Repeats a load, which returns its count of messages, until it bypasses the kernel.

        Rings open in the background, so no fixed number of messages is sure to be enough.
        """

        def is_bypassed() -> bool:
            meter = Meter(self)
            messages = load()
            return not self.lab.has_shunt or meter.packets() < messages / 50

        wait_until("the load bypasses the kernel", is_bypassed)

    def close(self) -> None:
        def is_empty() -> bool:
            pids = self.namespace.pids()
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        wait_until("the host's processes have ended", is_empty)
        self.namespace.close()


class Meter:
    """What a host's kernel has handled since the meter was made."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._before = host.namespace.counters()

    def read(self) -> Counter[str]:
        return self._host.namespace.counters() - self._before

    def packets(self) -> int:
        names = "TcpInSegs TcpOutSegs UdpInDatagrams UdpOutDatagrams"
        return self._sum(f"{names} Udp6InDatagrams Udp6OutDatagrams")

    def octets(self) -> int:
        """The better measure of bulk traffic, where one counted packet can be 64 KB."""
        return self._sum("IpExtInOctets IpExtOutOctets Ip6InOctets Ip6OutOctets")

    def assert_packets_bypassed(self, messages: int, share: float) -> None:
        """At least this share of the host's messages must have bypassed its kernel."""
        self._judge(self.packets(), messages, share)

    def assert_bytes_bypassed(self, total: int, share: float) -> None:
        self._judge(self.octets(), total, share)

    def _sum(self, names: str) -> int:
        counters = self.read()
        return sum(counters[name] for name in names.split())

    def _judge(self, seen: int, total: int, share: float) -> None:
        bypassed = seen < total * (1 - share)
        # Without Shunt the verdict must be the opposite, or the measure proves nothing.
        assert total and bypassed == self._host.lab.has_shunt, f"the kernel saw {seen} of {total}"


class Lab:
    """Two hosts, `near` and `far`. Shunt runs on `near`, and in some tests on both."""

    def __init__(self, device: str, cleanup: ExitStack) -> None:
        self.device = device
        self.has_shunt = device != "kernel"
        self.cleanup = cleanup
        self.processes: list[Process] = []
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shunt-e2e-")))
        self.stats_folder = self.folder / "stats"
        self.stats_folder.mkdir()
        # Servers that give up root still need these.
        self.folder.chmod(0o755)
        self.stats_folder.chmod(0o1777)
        cleanup.callback(self._reap)
        self.near, self.far = self.add_host(), self.add_host()

    def add_host(self) -> Host:
        host = Host(self)
        self.cleanup.callback(host.close)
        return host

    def join(self, subnet: int, *ends: tuple[Host, str]) -> None:
        """Joins two hosts with a veth pair of the given names, and numbers them."""
        first, second = (host.interface(name) for host, name in ends)
        add_veth(first, second)
        self.number(subnet, *ends)

    def number(self, subnet: int, *ends: tuple[Host, str]) -> None:
        """Brings interfaces up as .1 and .2 of 10.SUBNET.0.0/24 and fdSUBNET::/64."""
        for number, (host, name) in enumerate(ends, 1):
            addresses = host.interface(name).bring_up(subnet, number)
            host.addresses = host.addresses or addresses
        for host, name in ends:
            wait_for_link(host, name)

    def write(self, name: str, content: str | bytes) -> Path:
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(0o644)
        return path

    def _reap(self) -> None:
        for process in self.processes:
            process.close_input()
            process.popen.wait()
        # pytest shows this if the test failed.
        print(*self.processes[-6:], sep="\n")


class RoutedLab(Lab):
    """The same, with a router between the two. Its interfaces are `to_near` and `to_far`."""

    def __init__(self, device: str, cleanup: ExitStack) -> None:
        super().__init__(device, cleanup)
        self.router = self.add_host()
        self.router.sh("cd /proc/sys/net; echo 1 | tee ipv4/ip_forward ipv6/conf/all/forwarding")
        for subnet, host, name in (77, self.near, "to_near"), (78, self.far, "to_far"):
            self.join(subnet, (host, "wire0"), (self.router, name))
            set_gateway(host, f"10.{subnet}.0.2", f"fd{subnet}::2")


def wait_for_link(host: Host, name: str) -> None:
    wait_until(f"{name} runs", lambda: "fe80" in host.sh(f"ip -6 address show {name} -tentative"))


def set_gateway(host: Host, *gateways: str) -> None:
    """Short timers keep the tests that lose packets quick."""
    for gateway in gateways:
        host.sh(f"ip route replace default via {gateway} rto_min 5ms")
