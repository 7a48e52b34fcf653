"""A program that dies under load leaves its peer what the kernel would, and nothing else behind."""

import random
import signal
import socket
import sys
import time
from contextlib import suppress

import pytest

from testbed.clients import echo
from testbed.kernel import ingress_programs
from testbed.lab import PATIENCE, PORT, PROGRAMS, Lab, Meter, wait_until
from testbed.streams import MEGABYTE, End, Tools

# Deaths for each signal and device. Three signals on two devices make over 200.
DEATHS = 34
# What programs/stream.c can have sent without having counted it yet.
LARGEST_SEND = 128 * 1024


class Reader:
    """The peer's end, which checks each byte."""

    def __init__(self, connection: socket.socket, pattern: bytes) -> None:
        connection.settimeout(PATIENCE)
        self._connection = connection
        self._period, self._pattern = len(pattern), pattern * 2
        self.count = 0

    def read(self, limit: float = float("inf")) -> str:
        """Reads up to about `limit` bytes in all, and tells how the stream stands."""
        while self.count < limit:
            try:
                data = self._connection.recv(256 * 1024)
            except ConnectionResetError:
                return "reset"
            if not data:
                return "closed"
            is_right = self._pattern.startswith(data, self.count % self._period)
            assert is_right, f"wrong bytes after {self.count}"
            self.count += len(data)
        return "open"


def traces(lab: Lab) -> dict[str, object]:
    found = {
        "processes": lab.near.namespace.pids(),
        "BPF programs": ingress_programs(lab.near.interface()),
        "files": list(lab.stats_folder.iterdir()),
    }
    return {kind: some for kind, some in found.items() if some}


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGSEGV"])
def test_the_peer_gets_every_accepted_byte(lab: Lab, tools: Tools, name: str) -> None:
    moments, pattern = random.Random(name + lab.device), tools.pattern.read_bytes()
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()

    for death in range(DEATHS):
        leaves_input_unread = death % 5 == 4
        meter = Meter(lab.near)
        victim = End(tools, lab.near, lab.far.address, "--deaf", shunt=True, adopt="always")
        with listener.accept()[0] as connection:
            if leaves_input_unread:
                connection.sendall(b"unread")
            reader = Reader(connection, pattern)
            assert reader.read(moments.randint(MEGABYTE, 3 * MEGABYTE)) == "open"
            meter.assert_bytes_bypassed(reader.count, 0.95)
            if death == 0 and lab.has_shunt:
                assert len(traces(lab)) == 3
            time.sleep(moments.choice([0, moments.uniform(0, 0.005)]))

            victim.process.popen.send_signal(signal.Signals[name])
            ending = reader.read()

        assert victim.process.popen.wait(PATIENCE) == -signal.Signals[name]
        accepted, _ = victim.counts()
        if leaves_input_unread:
            # The kernel, too, drops what it has not sent, and resets.
            assert ending == "reset"
        else:
            assert ending == "closed"
            assert accepted <= reader.count <= accepted + LARGEST_SEND

    with suppress(AssertionError):
        wait_until("nothing is left", lambda: not traces(lab))
    assert traces(lab) == {}


def test_a_killed_udp_server_leaves_nothing(lab: Lab) -> None:
    program = (sys.executable, PROGRAMS / "udp_echo.py", PORT)
    server = lab.near.serve(*program, shunt=True, adopt="always")
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(echo([lab.far.connect(lab.near, socket.SOCK_DGRAM)], 200), 0.95)

    server.popen.kill()
    server.popen.wait()

    wait_until("nothing is left", lambda: not traces(lab))
