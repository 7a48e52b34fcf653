"""`shunt dump` on a server with a process for each connection."""

import subprocess

import pytest

from testbed.clients import echo
from testbed.lab import PORT, SHUNT, Lab, wait_until


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["packet"])
def test_it_follows_old_and_new_workers_and_keeps_the_chosen_ports(lab: Lab) -> None:
    program = "socat", f"TCP-LISTEN:{PORT},fork,nodelay", "PIPE"
    server = lab.near.serve(*program, shunt=True, adopt="always")
    clients = [lab.far.open_socket() for _ in range(3)]
    for port, client in enumerate(clients, 5001):
        client.bind(("", port))

    def accelerate(index: int) -> None:
        clients[index].connect((lab.near.address, PORT))
        lab.near.warm_up(lambda: echo(clients[: index + 1], 50))

    accelerate(0)
    capture = lab.folder / "capture.pcapng"
    chosen = ("--host", lab.far.address, "--port", 5001, "--port", 5003)
    dump = lab.far.start(SHUNT, "dump", "--pid", server.popen.pid, "-w", capture, *chosen)
    wait_until("the capture has begun", lambda: "capturing" in dump.stderr)
    accelerate(1)
    accelerate(2)
    wait_until("it has found every worker", lambda: dump.stderr.count("capturing") == 4)

    rival = [str(SHUNT), "dump", "--pid", str(server.popen.pid), "-w", "/dev/null"]
    assert b"another `shunt dump`" in subprocess.run(rival, capture_output=True, timeout=10).stderr

    lab.near.warm_up(lambda: echo(clients, 50))
    for client in clients:
        client.close()
    server.popen.terminate()

    dump.finish()
    listing = subprocess.check_output(["tshark", "-nr", capture, "-Tfields", "-e", "tcp.srcport"])
    assert set(map(int, listing.split())) == {PORT, 5001, 5003}
