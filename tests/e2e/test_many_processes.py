"""A process for each connection on `packet`: all but two lease their rings from a dispatcher."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from testbed.clients import echo, receive_exactly
from testbed.lab import PORT, PROGRAMS, SHUNT, Lab, Meter, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

OWN_RINGS = 2
# An interface takes 63 tc programs, so this many processes cannot have one each.
MANY = 66


class Server:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.pids: dict[socket.socket, int] = {}
        program = sys.executable, PROGRAMS / "process_each.py", PORT
        self.parent = lab.near.serve(*program, shunt=True, adopt="always")

    def connect(self, count: int) -> list[socket.socket]:
        """Returns connections, of both IP versions, that have been seen to bypass the kernel."""
        far, near = self.lab.far, self.lab.near
        clients = [far.connect(near, version=(4, 6)[index % 2]) for index in range(count)]
        self.pids |= {client: int.from_bytes(receive_exactly(client, 4)) for client in clients}
        self.await_bypass(clients)
        return clients

    def await_bypass(self, clients: list[socket.socket]) -> None:
        def is_bypassed() -> bool:
            meter = Meter(self.lab.near)
            echo(clients, 3)
            return meter.packets() == 0

        wait_until("every connection bypasses the kernel", is_bypassed)

    def lab_pids(self, name: str) -> set[int]:
        def is_named(pid: int) -> bool:
            try:
                return Path(f"/proc/{pid}/comm").read_text().strip() == name
            except OSError:
                return False

        return set(filter(is_named, self.lab.near.namespace.pids()))


def test_more_processes_than_tc_programs_bypass_and_rings_are_lent_again(lab: Lab) -> None:
    server = Server(lab)
    clients = server.connect(MANY)
    (dispatcher,) = server.lab_pids("shunt-dispatch")
    leaving, staying = clients[-20:], clients[:-20]

    for client in leaving:
        client.close()
    gone = {server.pids[client] for client in leaving}
    wait_until("they have ended", lambda: not gone & set(lab.near.namespace.pids()))
    meter = Meter(lab.near)
    # The kernel may carry a packet of each connection that has been idle meanwhile.
    meter.assert_packets_bypassed(echo(staying, 50), 0.95)

    server.await_bypass(staying + server.connect(20))
    assert server.lab_pids("shunt-dispatch") == {dispatcher}


def test_no_death_leaves_a_flow_in_a_ring_that_nobody_reads(lab: Lab) -> None:
    server = Server(lab)
    server.connect(OWN_RINGS)
    (survivor,), (killed,) = server.connect(1), server.connect(1)
    watchers = server.lab_pids("shunt-watcher")
    (killed_with_watcher,) = server.connect(1)
    (watcher,) = server.lab_pids("shunt-watcher") - watchers

    os.kill(server.pids[killed], signal.SIGKILL)
    assert killed.recv(1) == b""

    os.kill(watcher, signal.SIGSTOP)
    for pid in server.pids[killed_with_watcher], watcher:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(ConnectionResetError):
        echo([killed_with_watcher], 1)

    (dispatcher,) = server.lab_pids("shunt-dispatch")
    os.kill(dispatcher, signal.SIGKILL)
    wait_until("it has ended", lambda: dispatcher not in lab.near.namespace.pids())
    server.await_bypass([survivor])


def test_a_lessee_survives_its_link_going_down_and_gets_its_own_ring_for_udp(lab: Lab) -> None:
    server = Server(lab)
    server.connect(OWN_RINGS)
    lessees = [server.connect(1)[0] for _ in range(3)]

    lab.near.sh("ip link set wire0 down; ip link set wire0 up")
    server.await_bypass(lessees)

    lessees[0].sendall(b"udp")
    assert receive_exactly(lessees[0], 3) == b"udp"
    datagrams = lab.far.open_socket(socket.SOCK_DGRAM)
    datagrams.connect((lab.near.address, PORT + 1))
    server.await_bypass([datagrams, *lessees])


def test_the_dispatcher_ends_after_its_last_lessee(lab: Lab) -> None:
    server = Server(lab)
    clients = server.connect(OWN_RINGS + 1)
    assert server.lab_pids("shunt-dispatch")

    server.parent.popen.kill()
    for client in clients:
        client.close()

    wait_until("it has ended", lambda: not server.lab_pids("shunt-dispatch"))


@pytest.mark.parametrize("is_proven", [True, False])
def test_only_a_process_that_proves_its_privilege_gets_a_ring(lab: Lab, is_proven: bool) -> None:
    Server(lab).connect(OWN_RINGS + 1)
    with lab.near.namespace.entered():
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel.connect(f"\0shunt/dispatcher/1/{os.geteuid()}/{socket.if_nametoindex('wire0')}")
    proof, other = socket.socketpair()

    with channel, proof, other:
        proof.setsockopt(socket.SOL_SOCKET, socket.SO_DEBUG, is_proven)
        socket.send_fds(channel, [bytes(4)], [proof.fileno()])
        _, descriptors, _, _ = socket.recv_fds(channel, 4, 8)
        for descriptor in descriptors:
            os.close(descriptor)

    assert bool(descriptors) == is_proven


def test_many_processes_that_wait_for_a_core_are_left_to_the_kernel(lab: Lab) -> None:
    on_one_core = "taskset", "-c", min(os.sched_getaffinity(0))
    lab.near.start(*on_one_core, "timeout", 60, "sh", "-c", "while :; do :; done")
    # As batch processes, they do not push the busy process aside when they wake.
    program = *on_one_core, "chrt", "--batch", 0, sys.executable, PROGRAMS / "process_each.py"
    lab.near.serve(*program, PORT, shunt=True, keep_crowded="0")
    clients = [lab.far.connect(lab.near) for _ in range(16)]
    pids = [int.from_bytes(receive_exactly(client, 4)) for client in clients]

    def reasons(pid: int) -> list[str | None]:
        report = lab.near.start(SHUNT, "stats", "--pid", pid, "--json").finish()
        return [each["reason"] for each in json.loads(report)["processes"][0]["sockets"]]

    wait_until("it says why", lambda: echo(clients, 30) and reasons(pids[-1]) == ["crowded"])
