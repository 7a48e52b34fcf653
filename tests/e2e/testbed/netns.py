"""Private network namespaces and the veth pairs between them, for every Python suite."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

CLONE_NEWNET = 0x40000000
SIOCGIFFLAGS, SIOCETHTOOL, IFF_RUNNING = 0x8913, 0x8946, 0x40
ETHTOOL_STXCSUM, ETHTOOL_STSO, ETHTOOL_SGSO = 0x17, 0x1F, 0x24
OWN_NAMESPACE = "/proc/thread-self/ns/net"

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


@contextmanager
def returning_home() -> Iterator[None]:
    with open(OWN_NAMESPACE) as home:
        try:
            yield
        finally:
            check(libc.setns(home.fileno(), CLONE_NEWNET), "setns (these tests need root)")


class Namespace:
    """A network namespace without a name, so that it cannot outlive the tests."""

    def __init__(self) -> None:
        with returning_home():
            check(libc.unshare(CLONE_NEWNET), "unshare (these tests need root)")
            self._fd = os.open(OWN_NAMESPACE, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def close(self) -> None:
        os.close(self._fd)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets made and programs started meanwhile stay in the namespace."""
        with returning_home():
            check(libc.setns(self._fd, CLONE_NEWNET), "setns")
            yield

    def ip(self, *commands: str) -> None:
        """Runs commands of `ip`, all in one process."""
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def pids(self) -> list[int]:
        """Every live process in it, however it was started."""
        found, own = [], os.fstat(self._fd)
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if os.path.samestat(os.stat(f"/proc/{name}/ns/net"), own):
                    found.append(int(name))
        return found

    def counters(self) -> Counter[str]:
        """The protocol counters, named as by nstat."""
        with self.entered():
            snmp, netstat, snmp6 = (
                Path("/proc/thread-self/net", name).read_text().splitlines()
                for name in ("snmp", "netstat", "snmp6")
            )
        counters = Counter({name: int(value) for name, value in map(str.split, snmp6)})
        rows = [line.replace(":", "").split() for line in snmp + netstat]
        for (group, *names), (_, *values) in zip(rows[::2], rows[1::2], strict=True):
            counters.update({group + n: int(v) for n, v in zip(names, values, strict=True)})
        return counters


@dataclass(frozen=True)
class Interface:
    namespace: Namespace
    name: str

    def bring_up(self, subnet: int, host: int, *more: str) -> dict[int, str]:
        """Makes it 10.SUBNET.0.HOST/24 and fdSUBNET::HOST/64, then runs `more` commands of `ip`.

        Returns the addresses by IP version.
        """
        addresses = {4: f"10.{subnet}.0.{host}", 6: f"fd{subnet}::{host}"}
        self.namespace.ip(
            f"address add {addresses[4]}/24 dev {self.name}",
            f"address add {addresses[6]}/64 dev {self.name} nodad",
            f"link set {self.name} up",
            *more,
        )
        return addresses

    def is_running(self) -> bool:
        return bool(self._ioctl(SIOCGIFFLAGS)[16] & IFF_RUNNING)

    def turn_offloads_off(self) -> None:
        """Its frames then carry finished checksums and fit the MTU, as on a cable."""
        for feature in ETHTOOL_STXCSUM, ETHTOOL_STSO, ETHTOOL_SGSO:
            off = (ctypes.c_uint32 * 2)(feature, 0)
            self._ioctl(SIOCETHTOOL, ctypes.addressof(off))

    def _ioctl(self, request: int, argument: int = 0) -> bytes:
        with self.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as s:
            return fcntl.ioctl(s, request, struct.pack("16sP16x", self.name.encode(), argument))


def add_veth(first: Interface, second: Interface, options: tuple[str, str] = ("", "")) -> None:
    """Makes the two interfaces, as the ends of a veth pair. `options` go to `ip link add`."""
    peer = f"peer name {second.name} {options[1]} netns {second.namespace.path}"
    first.namespace.ip(f"link add {first.name} {options[0]} type veth {peer}")
