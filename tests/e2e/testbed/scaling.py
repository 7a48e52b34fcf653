"""What programs/many.py's jobs cost at a given size."""

import json
import sys

from testbed.lab import PATIENCE, PORT, PROGRAMS, Lab, wait_until

USUAL_SIZES = {"sockets": 500, "groups": 100, "memberships": 15, "rules": 1000}
CONNECTIONS_UNDER_RULES = 100
# Repeats each datagram to the group that it starts with. A question mark is answered instead.
SOURCE = f"""
import socket
source = socket.socket(type=socket.SOCK_DGRAM)
source.bind(("", {PORT}))
while True:
    datagram, asker = source.recvfrom(2000)
    to = asker if datagram == b"?" else (socket.inet_ntoa(datagram[:4]), {PORT + 1})
    source.sendto(datagram, to)
"""


def serve_groups(lab: Lab) -> None:
    """Lets the near host join many groups, and starts their source on the far one."""
    lab.near.sh("echo 2000 > /proc/sys/net/ipv4/igmp_max_memberships")
    for host in lab.near, lab.far:
        host.sh("ip route add 239.0.0.0/8 dev wire0")
    lab.far.serve(sys.executable, "-c", SOURCE)


def cost(lab: Lab, job: str, size: int) -> dict[str, float]:
    """Processor seconds and KiB, and how many sockets ended up accelerated."""
    settings, count = {"adopt": "always", "spin": "0"}, size
    if job in ("sockets", "rules"):
        lab.far.serve("prlimit", "--nofile=16384", sys.executable, PROGRAMS / "hub.py", PORT)
    else:
        serve_groups(lab)
    if job == "rules":
        lines = (f"use os tcp_client 192.0.2.1:{port + 1}:*:*\n" for port in range(size))
        settings["rules"] = str(lab.write("rules", "".join(lines)))
        count = CONNECTIONS_UNDER_RULES
    program = (sys.executable, "-S", PROGRAMS / "many.py", job, count, lab.far.address, PORT)
    process = lab.near.start(*program, shunt=True, **settings)

    def figures(line: int) -> dict[str, float]:
        def has_printed() -> bool:
            return bool(process.stderr) or process.stdout.count("\n") > line

        wait_until("the job is done", has_printed, patience=PATIENCE * max(1, count / 1000))
        assert process.stderr == ""
        return dict(json.loads(process.stdout.splitlines()[line]))

    found = figures(0)
    if lab.has_shunt:
        found["accelerated"] = sum(each["accelerated"] for each in process.sockets())
    process.close_input()
    return found | figures(1)
