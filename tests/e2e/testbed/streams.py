"""Checked TCP streams between the lab's hosts, made with programs/stream.c."""

import random
import struct
import subprocess
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path

from testbed.lab import PORT, PROGRAMS, Host, Meter, wait_until

MEGABYTE = 1 << 20
# A prime, so that no buffer or segment size can hide a repeated or missing stretch.
PATTERN_PERIOD = 1_000_003


@dataclass(frozen=True)
class Tools:
    """What is built once for all tests."""

    stream: Path
    static_stream: Path
    uring_echo: Path
    pattern: Path

    @property
    def link(self) -> Path:
        return self.stream.with_name("link")

    @property
    def crowd(self) -> Path:
        return self.stream.with_name("crowd")

    @staticmethod
    def build(folder: Path) -> "Tools":
        built = Tools(*(folder / field.name for field in fields(Tools)))
        for output, source, *flags in [
            (str(built.stream), "stream.c"),
            (str(built.static_stream), "stream.c", "-static"),
            (str(built.uring_echo), "uring_echo.c", "-luring"),
            (str(built.link), "link.c"),
            (str(built.crowd), "crowd.c", "-pthread"),
        ]:
            compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror"]
            subprocess.run([*compiler, "-o", output, PROGRAMS / source, *flags], check=True)
        built.pattern.write_bytes(random.Random(0).randbytes(PATTERN_PERIOD))
        return built


class End:
    """One end of a stream. It listens if `address` is the host's own, and connects otherwise."""

    wrapper: tuple[object, ...] = ()

    def __init__(
        self,
        tools: Tools,
        host: Host,
        address: str,
        *options: object,
        shunt: bool = False,
        **settings: str,
    ) -> None:
        self.host = host
        with tempfile.NamedTemporaryFile(dir=host.lab.folder, delete=False) as ledger:
            ledger.write(bytes(16))
        self._ledger = Path(ledger.name)
        listens = self.listens(address)
        role, launch = ("listen", host.serve) if listens else ("connect", host.start)
        argv = (tools.stream, tools.pattern, role, address, PORT, "--ledger", ledger.name, *options)
        self.process = launch(*self.wrapper, *argv, shunt=shunt, **settings)

    def listens(self, address: str) -> bool:
        return address in self.host.addresses.values()

    def counts(self) -> tuple[int, int]:
        """The bytes sent and received so far."""
        sent, received = struct.unpack("QQ", self._ledger.read_bytes())
        return sent, received

    def carry(self, amount: int) -> int:
        """Waits until this many more bytes have gone each way, and returns how many did in all."""
        before = self.counts()

        def has_moved() -> bool:
            self.process.assert_running()
            return all(
                now >= then + amount for now, then in zip(self.counts(), before, strict=True)
            )

        wait_until("the stream moves on", has_moved)
        return sum(self.counts()) - sum(before)

    def wait_for_total(self, total: int) -> None:
        wait_until(f"{total} bytes have passed", lambda: sum(self.counts()) >= total)

    def assert_settles_on_the_fast_path(self) -> None:
        """Waits until a stretch of the stream bypasses the kernel."""

        def is_bypassed() -> bool:
            meter = Meter(self.host)
            carried = self.carry(4 * MEGABYTE)
            return (meter.octets() < 0.05 * carried) == self.host.lab.has_shunt

        wait_until("the kernel no longer carries the stream", is_bypassed)


def assert_nobody_reset(one: Host, other: Host) -> None:
    """Allows one kind of reset: Linux's answer to a late segment from a peer in TIME-WAIT."""
    for host, peer in (one, other), (other, one):
        resets = host.namespace.counters()["TcpOutRsts"]
        assert resets == 0 or peer.namespace.counters()["TcpExtTW"] > 0


def finish(one: End, other: End) -> int:
    """Ends a stream, checks that all of it arrived and nobody reset it, and returns its size."""
    assert_nobody_reset(one.host, other.host)
    one.process.close_input()
    other.process.finish()
    one.process.finish()
    assert one.counts() == other.counts()[::-1]
    assert_nobody_reset(one.host, other.host)
    return sum(one.counts())
