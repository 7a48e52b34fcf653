"""Two private network namespaces joined by the veth pair wire0."""

import sys

from support.clib import c, libc
from support.constants import PEER, PEER6, SUBJECT, SUBJECT6
from support.results import until
from testbed.netns import Interface, Namespace, add_veth

ROLES = ("subject", "peer")
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000
# Scenarios record indexes and addresses, so every run must get the same ones.
IDENTITIES = ("index 11 address 02:77:00:00:00:01", "index 12 address 02:77:00:00:00:02")


def make_wire() -> dict[str, Namespace]:
    """Returns each role's namespace."""
    namespaces = {role: Namespace() for role in ROLES}
    subject, peer = ends = [Interface(each, "wire0") for each in namespaces.values()]
    add_veth(subject, peer, IDENTITIES)
    for host, end in enumerate(ends, 1):
        end.turn_offloads_off()
        end.bring_up(77, host, "link set lo up", "route add 239.0.0.0/8 dev wire0")
    if not all(until(end.is_running) for end in ends):
        sys.exit("wire0 did not come up")
    return namespaces


def make_host() -> dict[str, Namespace]:
    """The same for two roles that share a namespace, whose loopback has the addresses of both."""
    namespace = Namespace()
    addresses = (f"address add {each} dev lo" for each in (SUBJECT, PEER, SUBJECT6, PEER6))
    namespace.ip("link set lo up", *addresses)
    return dict.fromkeys(ROLES, namespace)


def mount_sysfs() -> None:
    """Gives this process a /sys that shows wire0, where that is permitted."""
    c.unshare(CLONE_NEWNS)
    c.mount(None, b"/", None, MS_REC | MS_PRIVATE, None)
    libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None)
