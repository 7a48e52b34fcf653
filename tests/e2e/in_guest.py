"""Traffic under Shunt over a real VLAN and bond. scripts/test-guest runs it where they exist.

Usage: in_guest.py vlan|failover STREAM, where STREAM is programs/stream.c, compiled.
"""

import random
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from lab import HERE, PORT, PROGRAMS, SHUNT, Host, Lab, Meter, Process, wait_until
from streams import MEGABYTE, End, Tools, finish


class CardHost(Host):
    """A host whose `wire0` is a VLAN. With the `mlx5` device, its cards are beneath that."""

    cards: Sequence[str] = ()

    def start(self, *argv: object, shunt: bool = False, **settings: str) -> Process:
        if shunt:
            argv = (SHUNT, "run", "--interface", "wire0", "--device", self.lab.device, "--", *argv)
        if shunt and self.lab.device == "mlx5":
            argv = (
                HERE.parents[1] / "scripts/with-model",
                *(word for card in self.cards for word in ("--interface", card)),
                *("--library", SHUNT.with_name("libshunt_stand_in.so")),
                *("--dir", tempfile.mkdtemp(dir=self.lab.folder), "--", *argv),
            )
        return super().start(*argv, shunt=False, **settings)


class VlanLab(Lab):
    """Two hosts on VLAN 42: over one cable, or over an active-backup bond of two."""

    def __init__(self, device: str, cleanup: ExitStack, bonded: bool) -> None:
        self.cables = ["cable1", "cable2"] if bonded else ["cable1"]
        super().__init__(device, cleanup)
        for cable in self.cables:
            peer = f"peer name {cable} netns {self.far.namespace.path}"
            self.near.sh(f"ip link add {cable} type veth {peer}")
        for number, host in enumerate([self.near, self.far], 1):
            if bonded:
                host.sh("""ip link add trunk type bond mode active-backup miimon 50
                           ip link set cable1 master trunk; ip link set cable2 master trunk""")
            lower = "trunk" if bonded else "cable1"
            host.addresses = {4: f"10.77.0.{number}"}
            host.sh(f"""ip link add link {lower} name wire0 type vlan id 42
                        ip address add {host.address}/24 dev wire0
                        ip link set {lower} up; ip link set wire0 up""")
        for host in self.near, self.far:
            wait_for(host, "ip link show wire0", "state UP")

    def add_host(self) -> Host:
        host = CardHost(self)
        host.cards = self.cables
        self.cleanup.callback(host.close)
        return host

    def fail_over(self, old: str, new: str) -> None:
        """Pulls the active cable, and plugs it in again once both bonds have left it."""
        wait_for(self.near, f"ip -d link show {new}", "mii_status UP")
        wait_for(self.near, "ip -d link show trunk", f"active_slave {old}")
        self.far.sh(f"ip link set {old} down")
        for host in self.near, self.far:
            wait_for(host, "ip -d link show trunk", f"active_slave {new}")
        self.far.sh(f"ip link set {old} up")


def wait_for(host: Host, command: str, text: str) -> None:
    wait_until(f"`{command}` says {text}", lambda: text in host.sh(command))


def assert_settles_on_the_fast_path(lab: Lab, program: Process, carry: Callable[[], int]) -> None:
    """Sooner or later, the bytes that `carry` moves each way pass the kernel by."""
    # The stand-in, unlike a card, leaves the kernel a copy of what a VLAN's rule takes.
    counters = ["IpExtOutOctets"] + ["IpExtInOctets"] * (lab.device != "mlx5")

    def received_directly() -> int:
        return sum(int(each["rx_bytes"]) for each in program.sockets())

    def is_bypassed() -> bool:
        before, meter = received_directly(), Meter(lab.near)
        carried = carry()
        seen = sum(meter.read()[name] for name in counters)
        return seen < 0.05 * carried and received_directly() - before > 0.9 * carried

    # A program has no counters before its first traffic.
    wait_until("traffic passes", carry)
    wait_until(f"the kernel no longer carries the traffic of {program}", is_bypassed)


def echo_datagrams(client: socket.socket) -> int:
    """Returns the bytes echoed, or 0 if a datagram is lost, as one may be in a failover."""
    messages = [random.randbytes(size) for size in range(8, 1400, 7)]
    with suppress(TimeoutError):
        for message in messages:
            client.send(message)
            while client.recv(2048) != message:
                pass
        return sum(map(len, messages))
    return 0


def check(lab: VlanLab, stream: Path) -> None:
    """A TCP stream runs throughout, and every byte of it is checked."""
    tools = Tools(stream, stream, stream, lab.write("pattern", random.randbytes(1_000_003)))
    failovers = [("cable1", "cable2"), ("cable2", "cable1")] if len(lab.cables) > 1 else []
    echo = (sys.executable, PROGRAMS / "udp_echo.py", PORT)
    server = lab.near.serve(*echo, shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_DGRAM)
    client.settimeout(2)
    far = End(tools, lab.far, lab.far.address, "--echo")
    near = End(tools, lab.near, lab.far.address, "--bursts", 20_000, shunt=True)

    for failover in [None, *failovers]:
        if failover:
            lab.fail_over(*failover)
        assert_settles_on_the_fast_path(lab, near.process, lambda: near.carry(MEGABYTE) // 2)
        assert_settles_on_the_fast_path(lab, server, lambda: echo_datagrams(client))
        print(f"{lab.device}: TCP and UDP pass the kernel by on {(failover or lab.cables[:1])[-1]}")
    print(f"{lab.device}: {finish(near, far)} bytes arrived intact")


if __name__ == "__main__":
    for name in "packet", "mlx5":
        with ExitStack() as stack:
            made = VlanLab(name, stack, bonded=sys.argv[1] == "failover")
            check(made, Path(sys.argv[2]))
            # Their output is printed only after a failure.
            stack.callback(made.processes.clear)
