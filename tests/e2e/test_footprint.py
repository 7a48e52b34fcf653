"""What Shunt adds to a process, and how the process fares when that is taken away again."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from testbed.clients import echo
from testbed.lab import PORT, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.needs_shunt

# Echoes one connection. Given `rest`, it enters its own namespace again, which ends Shunt's rings.
SERVER = f"""
import ctypes, os, socket
listener = socket.create_server(("", {PORT}))
connection = listener.accept()[0]
while data := connection.recv(4096):
    if data == b"rest":
        assert ctypes.CDLL(None).setns(os.open("/proc/self/ns/net", os.O_RDONLY), 0) == 0
    connection.sendall(data)
"""


def serve(lab: Lab) -> tuple[Process, socket.socket]:
    server = lab.near.serve(sys.executable, "-c", SERVER, shunt=True, adopt="always")
    return server, lab.far.connect(lab.near)


def connection_of(server: Process) -> dict[str, object]:
    (found,) = (each for each in server.sockets() if each["adoptions"])
    return found


def await_adoption(lab: Lab, server: Process, client: socket.socket, count: int) -> None:
    wait_until("it is adopted", lambda: echo([client], 5) and is_adopted(server, count))
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(echo([client], 200), 0.95)


def is_adopted(server: Process, count: int) -> bool:
    found = connection_of(server)
    return found["adoptions"] == count and found["hand_backs"] == count - 1


def test_a_program_without_a_socket_gets_no_thread_and_no_file(lab: Lab) -> None:
    program = lab.near.start("sh", "-c", "echo started; read line; true", shunt=True)
    wait_until("it has started", lambda: program.stdout)

    assert os.listdir(f"/proc/{program.popen.pid}/task") == [str(program.popen.pid)]
    assert sorted(os.listdir(f"/proc/{program.popen.pid}/fd")) == ["0", "1", "2"]
    assert list(lab.stats_folder.iterdir()) == []
    program.finish()


def test_one_accelerated_socket_takes_under_24_mib(lab: Lab) -> None:
    def resident_kib(process: Process) -> int:
        status = Path(f"/proc/{process.popen.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0])

    plain = lab.far.serve(sys.executable, "-c", SERVER)
    server, client = serve(lab)
    await_adoption(lab, server, client, 1)

    assert resident_kib(server) - resident_kib(plain) < 24 * 1024


def test_a_killed_watcher_is_replaced(lab: Lab) -> None:
    server, client = serve(lab)
    await_adoption(lab, server, client, 1)
    (watcher,) = set(lab.near.namespace.pids()) - {server.popen.pid}

    os.kill(watcher, signal.SIGKILL)

    await_adoption(lab, server, client, 2)
    assert connection_of(server)["last_hand_back"] == "no_watcher"


def test_a_connection_and_its_counters_outlive_the_rings(lab: Lab) -> None:
    server, client = serve(lab)
    await_adoption(lab, server, client, 1)

    client.sendall(b"rest")
    assert client.recv(4) == b"rest"

    await_adoption(lab, server, client, 2)
    assert connection_of(server)["last_hand_back"] == "namespace"
