"""Does one job at a given size, and prints its memory; once input ends, its processor time.

    many.py sockets|groups|memberships|rules COUNT ADDRESS PORT

`sockets` and `rules` have a message echoed on each of COUNT connections to ADDRESS. `groups` joins
COUNT groups with a socket each, and `memberships` with one socket; datagrams to ADDRESS name the
group that is to be sent one.
"""

import json
import re
import resource
import socket
import sys
import time
from pathlib import Path

ROUNDS = 10
IP_MULTICAST_ALL = 49
job, count, peer = sys.argv[1], int(sys.argv[2]), (sys.argv[3], int(sys.argv[4]))
kept: list[socket.socket] = []


def use_connections(count: int) -> None:
    connections = [socket.create_connection(peer) for _ in range(count)]
    for connection in connections * ROUNDS:
        connection.send(b"ping")
        assert connection.recv(4) == b"ping"
    kept.extend(connections)


def open_member() -> socket.socket:
    member = socket.socket(type=socket.SOCK_DGRAM)
    member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    member.setsockopt(socket.IPPROTO_IP, IP_MULTICAST_ALL, 0)
    member.bind(("", peer[1] + 1))
    kept.append(member)
    return member


def use_groups(count: int) -> None:
    batch = len(kept)
    only = open_member() if job == "memberships" else None
    members = {}
    for number in range(count):
        group, member = bytes([239, batch, *number.to_bytes(2)]), only or open_member()
        member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group + bytes(4))
        members[group] = member
    for _ in range(ROUNDS):
        for group, member in members.items():
            requests.sendto(group, peer)
            assert member.recv(4) == group
            # Shunt rations adoptions, and makes them within the program's calls.
            time.sleep(0.0004)
        # The service thread opens the ring, and looks for unseen waiters, in its own time.
        time.sleep(0.03)


def memory_kib() -> int:
    status = Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
requests = socket.socket(type=socket.SOCK_DGRAM)
work = use_connections if job in ("sockets", "rules") else use_groups
work(1)
started, memory = time.process_time(), memory_kib()
work(count)
print(json.dumps({"KiB": memory_kib() - memory}), flush=True)
sys.stdin.read()
for each in kept:
    each.close()
print(json.dumps({"seconds": time.process_time() - started}), flush=True)
