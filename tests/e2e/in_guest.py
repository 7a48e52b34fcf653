"""Traffic under Shunt over a real VLAN and bond. scripts/test-guest runs it where they exist.

Usage: in_guest.py vlan|failover|lacp STREAM, where STREAM is programs/stream.c, compiled.
"""

import random
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import permutations, product
from pathlib import Path

from testbed.lab import PORT, PROGRAMS, REPOSITORY, SHUNT, Host, Lab, Meter, Process, wait_until
from testbed.netns import add_veth
from testbed.streams import MEGABYTE, End, Tools, finish


class CardHost(Host):
    """A host whose `wire0` is a VLAN or a bond. With `mlx5`, its cards are beneath that."""

    cards: Sequence[str] = ()

    def start(self, *argv: object, shunt: bool = False, **settings: str) -> Process:
        if shunt:
            argv = (SHUNT, "run", "--interface", "wire0", "--device", self.lab.device, "--", *argv)
        if shunt and self.lab.device == "mlx5":
            argv = (
                REPOSITORY / "scripts/with-model",
                *(word for card in self.cards for word in ("--interface", card)),
                *("--library", SHUNT.with_name("libshunt_stand_in.so")),
                *("--dir", tempfile.mkdtemp(dir=self.lab.folder), "--", *argv),
            )
        return super().start(*argv, shunt=False, **settings)


class CabledLab(Lab):
    """Two hosts, with these cables between them."""

    def __init__(self, device: str, cleanup: ExitStack, cables: Sequence[str]) -> None:
        self.cables = cables
        super().__init__(device, cleanup)
        for cable in self.cables:
            add_veth(self.near.interface(cable), self.far.interface(cable))

    def add_host(self) -> Host:
        host = CardHost(self)
        host.cards = self.cables
        self.cleanup.callback(host.close)
        return host

    def changes(self) -> Iterator[str]:
        """Brings about each state in which traffic must pass, and names it."""
        yield "the cable"


class VlanLab(CabledLab):
    """VLAN 42: over one cable, or over an active-backup bond of two."""

    def __init__(self, device: str, cleanup: ExitStack, bonded: bool) -> None:
        super().__init__(device, cleanup, ["cable1", "cable2"] if bonded else ["cable1"])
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

    def changes(self) -> Iterator[str]:
        yield "cable1"
        for old, new in permutations(self.cables, 2):
            self.fail_over(old, new)
            yield new

    def fail_over(self, old: str, new: str) -> None:
        """Pulls the active cable, and plugs it in again once both bonds have left it."""
        wait_for(self.near, f"ip -d link show {new}", "mii_status UP")
        wait_for(self.near, "ip -d link show trunk", f"active_slave {old}")
        self.far.sh(f"ip link set {old} down")
        for host in self.near, self.far:
            wait_for(host, "ip -d link show trunk", f"active_slave {new}")
        self.far.sh(f"ip link set {old} up")


class LacpLab(CabledLab):
    """An 802.3ad bond of two cables."""

    def __init__(self, device: str, cleanup: ExitStack) -> None:
        super().__init__(device, cleanup, ["cable1", "cable2"])
        for number, host in enumerate([self.near, self.far], 1):
            host.addresses = {4: f"10.77.0.{number}"}
            options = "mode 802.3ad miimon 50 lacp_rate fast xmit_hash_policy layer3+4"
            host.sh(f"""ip link add wire0 type bond {options}
                        ip link set cable1 master wire0; ip link set cable2 master wire0
                        ip address add {host.address}/24 dev wire0; ip link set wire0 up""")
        self.await_members(*self.cables)

    def await_members(self, *cables: str) -> None:
        for host, cable in product([self.near, self.far], cables):
            wait_for(host, f"ip -d link show {cable}", "state ACTIVE mii_status UP")

    def changes(self) -> Iterator[str]:
        yield "both cables"
        for lost, left in permutations(self.cables):
            self.far.sh(f"ip link set {lost} down")
            for host in self.near, self.far:
                wait_for(host, f"ip -d link show {lost}", "mii_status DOWN")
            yield f"{left} alone"
            self.far.sh(f"ip link set {lost} up")
            self.await_members(lost)
        yield "both again"


def wait_for(host: Host, command: str, text: str) -> None:
    wait_until(f"`{command}` says {text}", lambda: text in host.sh(command))


def assert_settles_on_the_fast_path(lab: Lab, program: Process, carry: Callable[[], int]) -> None:
    """Waits until the bytes that `carry` moves each way bypass the kernel."""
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


def check(lab: CabledLab, stream: Path) -> None:
    """A TCP stream runs throughout, and every byte of it is checked."""
    tools = Tools(stream, stream, stream, lab.write("pattern", random.randbytes(1_000_003)))
    echo = (sys.executable, PROGRAMS / "udp_echo.py", PORT)
    server = lab.near.serve(*echo, shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_DGRAM)
    client.settimeout(2)
    far = End(tools, lab.far, lab.far.address, "--echo")
    near = End(tools, lab.near, lab.far.address, "--bursts", 20_000, shunt=True)

    for state in lab.changes():
        assert_settles_on_the_fast_path(lab, near.process, lambda: near.carry(MEGABYTE) // 2)
        assert_settles_on_the_fast_path(lab, server, lambda: echo_datagrams(client))
        print(f"{lab.device}: TCP and UDP pass the kernel by on {state}")
    if isinstance(lab, LacpLab):
        # One ring has both members, so the connection never had to leave it.
        assert [it["hand_backs"] for it in near.process.sockets()] == [0]
    print(f"{lab.device}: {finish(near, far)} bytes arrived intact")


if __name__ == "__main__":
    stage = sys.argv[1]
    for name in ["mlx5"] if stage == "lacp" else ["packet", "mlx5"]:
        with ExitStack() as stack:
            bonded = stage == "failover"
            made = LacpLab(name, stack) if stage == "lacp" else VlanLab(name, stack, bonded)
            check(made, Path(sys.argv[2]))
            # Their output is printed only after a failure.
            stack.callback(made.processes.clear)
