"""Checked TCP streams between the lab's hosts, made with programs/stream.c."""

import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lab import PORT, Host, Meter, wait_until

MEGABYTE = 1 << 20


@dataclass(frozen=True)
class Tools:
    """What is built once for all tests."""

    stream: Path
    static_stream: Path
    uring_echo: Path
    pattern: Path


class End:
    """One end of a stream. It listens if `address` is the host's own, and connects otherwise."""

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
        listens = address in host.addresses.values()
        role, launch = ("listen", host.serve) if listens else ("connect", host.start)
        argv = (tools.stream, tools.pattern, role, address, PORT, "--ledger", ledger.name, *options)
        self.process = launch(*argv, shunt=shunt, **settings)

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
        """A stretch of the stream, sooner or later, passes the kernel by."""

        def is_bypassed() -> bool:
            meter = Meter(self.host)
            carried = self.carry(4 * MEGABYTE)
            return (meter.octets() < 0.05 * carried) == self.host.lab.has_shunt

        wait_until("the kernel no longer carries the stream", is_bypassed)


def finish(one: End, other: End) -> int:
    """Ends a stream, checks that all of it arrived and nobody reset it, and returns its size."""
    one.process.close_input()
    other.process.finish()
    one.process.finish()
    assert one.counts() == other.counts()[::-1]
    for host in one.host, other.host:
        assert host.namespace.counters()["TcpOutRsts"] == 0
    return sum(one.counts())
