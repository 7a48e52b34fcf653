"""A connection that is quiet or stuck is the kernel's, so that it survives a kill of everything."""

import os
import resource
import signal
import socket
import sys
import time
from collections import Counter

import pytest

from testbed.clients import count_to_end, echo
from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.needs_shunt

HOLDER = (sys.executable, PROGRAMS / "holder.py")


def paths(server: Process) -> Counter[str]:
    """Counts the connections that are adopted, and those handed back for each reason."""
    known = (each for each in server.sockets() if each["adoptions"])
    return Counter(
        "adopted" if each["adoptions"] > each["hand_backs"] else each["last_hand_back"]
        for each in known
    )


def kill_everything(lab: Lab, server: Process) -> None:
    for pid in [*(set(lab.near.namespace.pids()) - {server.popen.pid}), server.popen.pid]:
        os.kill(pid, signal.SIGKILL)


def test_quiet_and_stuck_connections_outlive_a_kill_of_everything(lab: Lab) -> None:
    server = lab.near.serve(*HOLDER, PORT, shunt=True)
    clients = [lab.far.connect(lab.near, version=version) for version in (4, 6, 4, 4, 6)]
    quiet, stuck, stuck_but_receiving, woken, busy = clients
    for client in clients:
        # If the client's buffer were left to grow, it could take all that the server has accepted.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
    lab.near.warm_up(lambda: echo(clients, 50))
    stuck.sendall(b"!")
    wait_until("one has filled its buffer", lambda: server.stdout)
    stuck_but_receiving.sendall(b"!")
    wait_until("both have", lambda: server.stdout.count("\n") == 2)

    def only_the_busy_one_is_adopted() -> bool:
        stuck_but_receiving.sendall(b"more")
        echo([busy], 1)
        return paths(server) == {"quiet": 4, "adopted": 1}

    wait_until("the others are the kernel's", only_the_busy_one_is_adopted)
    echo([woken], 40)
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(echo([woken, busy], 100), 0.95)
    kill_everything(lab, server)

    accepted = [0, *map(int, server.stdout.split())]
    assert [count_to_end(each) for each in (quiet, stuck, stuck_but_receiving)] == accepted


@pytest.mark.parametrize("device", ["packet"])
def test_more_connections_than_one_step_of_a_sweep_covers(lab: Lab) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    server = lab.near.serve(*HOLDER, PORT, shunt=True, adopt_after="2")
    clients = [lab.far.connect(lab.near) for _ in range(1500)]
    wait_until(
        "each has been adopted", lambda: echo(clients, 2) and paths(server).total() == len(clients)
    )

    wait_until("each is the kernel's", lambda: paths(server) == {"quiet": len(clients)})
    kill_everything(lab, server)

    assert {count_to_end(each) for each in clients} == {0}


@pytest.mark.parametrize("device", ["packet"])
def test_what_asks_for_the_least_latency_keeps_a_quiet_connection(lab: Lab) -> None:
    rules = lab.write("rules", "application-id * *\nuse vma tcp_server *:*\n")
    choices = ["SHUNT_ADOPT=always", f"SHUNT_RULES={rules}", "SHUNT_PROFILE=latency"]
    # The last server has the default, and falls silent last. Once its connection is handed back,
    # the others have been quiet for long enough too.
    choices += ["VMA_SPEC=latency", "SHUNT_ADOPT=auto"]
    servers: list[Process] = []
    clients: list[socket.socket] = []
    for port, choice in enumerate(choices, PORT):
        argv = ("env", choice, *HOLDER, port)
        servers.append(lab.near.start(*argv, shunt=True, spin="0"))
        clients.append(lab.far.open_socket())
    wait_until("all listen", lambda: lab.near.sh("ss -Hlnt").count("\n") == len(servers))
    for port, client in enumerate(clients, PORT):
        client.connect((lab.near.address, port))
    lab.near.warm_up(lambda: echo(clients, 50))

    # The last connection talks a little longer, so that its quiet second ends after the others'.
    until = time.monotonic() + 0.3
    wait_until("it has gone on", lambda: echo(clients[-1:], 1) and time.monotonic() > until)
    wait_until("the default has let go", lambda: paths(servers[-1]) == {"quiet": 1})

    assert [paths(server) for server in servers[:-1]] == [{"adopted": 1}] * 4
