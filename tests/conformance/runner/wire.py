"""Two private network namespaces joined by the veth pair wire0."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys

from support.clib import c, libc
from support.results import until

ROLES = ("subject", "peer")
CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
MS_REC, MS_PRIVATE = 0x4000, 0x40000
SIOCGIFFLAGS, SIOCETHTOOL, IFF_RUNNING = 0x8913, 0x8946, 0x40
ETHTOOL_STXCSUM, ETHTOOL_STSO, ETHTOOL_SGSO = 0x17, 0x1F, 0x24


def ip(*lines: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines) + "\n", text=True, check=True)


def wire_ioctl(request: int, argument: int = 0) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as s:
        return fcntl.ioctl(s, request, struct.pack("16sP16x", b"wire0", argument))


def configure(host: int) -> None:
    # As on a cable, frames carry finished checksums and fit the MTU.
    for feature in (ETHTOOL_STXCSUM, ETHTOOL_STSO, ETHTOOL_SGSO):
        off = (ctypes.c_uint32 * 2)(feature, 0)
        wire_ioctl(SIOCETHTOOL, ctypes.addressof(off))
    ip(
        "link set lo up",
        "link set wire0 up",
        f"addr add 10.77.0.{host}/24 dev wire0",
        f"addr add fd77::{host}/64 dev wire0 nodad",
        "route add 239.0.0.0/8 dev wire0",
    )


def make_wire() -> dict[str, int]:
    """Returns a descriptor for each role's namespace."""
    namespaces = {}
    for role in ROLES:
        c.unshare(CLONE_NEWNET)
        namespaces[role] = os.open("/proc/self/ns/net", os.O_RDONLY)
    ip(
        "link add wire0 index 12 address 02:77:00:00:00:02 type veth peer name wire0 index 11"
        f" address 02:77:00:00:00:01 netns /proc/{os.getpid()}/fd/{namespaces['subject']}"
    )
    for host, role in enumerate(ROLES, 1):
        c.setns(namespaces[role], CLONE_NEWNET)
        configure(host)
    for role in ROLES:
        c.setns(namespaces[role], CLONE_NEWNET)
        if not until(lambda: wire_ioctl(SIOCGIFFLAGS)[16] & IFF_RUNNING):
            sys.exit("wire0 did not come up")
    return namespaces


def enter(namespace: int) -> None:
    """Joins the namespace and, where that is permitted, mounts a /sys that shows wire0."""
    c.setns(namespace, CLONE_NEWNET)
    c.unshare(CLONE_NEWNS)
    c.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
    libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None)
