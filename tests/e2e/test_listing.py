"""`shunt stats` lists every socket, tells each direction's path, and sums up a server."""

import json
import socket
import subprocess
import sys
from typing import Any

import pytest

from testbed.clients import echo
from testbed.lab import PORT, SHUNT, Lab, Process, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]


def stats(process: Process, *flags: str) -> str:
    command = [str(SHUNT), "stats", "--pid", str(process.popen.pid), *flags]
    return subprocess.check_output(command, text=True)


def processes(process: Process, *flags: str) -> Any:
    return json.loads(stats(process, "--json", *flags))["processes"]


def test_a_process_for_each_connection_is_summed_up_unless_each_is_asked_for(lab: Lab) -> None:
    # By default, more busy processes than cores would be left to the kernel.
    program = "socat", f"TCP-LISTEN:{PORT},fork,backlog=16", "PIPE"
    server = lab.near.serve(*program, shunt=True, adopt="always")
    clients = [lab.far.connect(lab.near) for _ in range(10)]
    lab.near.warm_up(lambda: echo(clients, 50))

    def summed() -> list[tuple[int, str | None, str | None]]:
        echo(clients, 50)
        (whole,) = processes(server, "--sum")
        assert whole["count"] == 11 and 0 < whole["share"] <= 1
        return [(it["count"], it["remote"], it["reason"]) for it in whole["sockets"]]

    expected = [(1, None, "listening"), (10, f"{lab.far.address}:*", None)]
    wait_until("the connections are one row", lambda: summed() == expected)
    assert f"socat (pid {server.popen.pid}, 11 processes): " in stats(server)
    assert [it["server"] for it in processes(server, "--each")] == [server.popen.pid] * 11
    assert [it["pid"] for it in processes(server)] == [server.popen.pid]


HEIR = """import os, socket, sys
kinds = socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_DGRAM
listener, bound, unnamed = (socket.socket(socket.AF_INET6, kind) for kind in kinds)
for each in listener, bound:
    each.bind(("::", int(sys.argv[1])))
listener.listen()
for each in listener, bound, unnamed, *socket.socketpair():
    os.set_inheritable(each.detach(), True)
os.execlp("cat", "cat")
"""


@pytest.mark.parametrize("shunt", [True, False])
def test_a_program_that_only_inherits_sockets_has_them_listed(lab: Lab, shunt: bool) -> None:
    heir = lab.near.serve(sys.executable, "-c", HEIR, PORT, shunt=shunt)
    heir.ask("has cat started?")

    listener, bound, unnamed = heir.sockets()

    assert [it["protocol"] for it in (listener, bound, unnamed)] == ["tcp", "udp", "udp"]
    assert listener["local"] == bound["local"] == f"[::]:{PORT}"
    assert listener["reason"] == ("listening" if shunt else "not_loaded")


RELAY = """import socket, sys
relay, sink = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
sink.bind(("127.0.0.1", 0))
relay.bind(("", int(sys.argv[1])))
while True:
    relay.sendto(relay.recv(100), sink.getsockname())
"""


def test_a_socket_that_sends_through_the_kernel_is_not_shown_as_accelerated(lab: Lab) -> None:
    relay = lab.near.serve(sys.executable, "-c", RELAY, PORT, shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_DGRAM)

    def after_more_traffic() -> Any:
        for _ in range(50):
            client.send(bytes(100))
        return relay.sockets()[0]

    wait_until("it receives by the ring", lambda: (after_more_traffic()["rx_share"] or 0) > 0.5)

    shown = after_more_traffic()
    assert (shown["adopted"], shown["accelerated"], shown["tx_share"]) == (True, False, 0)
    assert (shown["tx_reason"], shown["rx_reason"]) == ("loopback", None)
    assert "tx kernel: loopback" in stats(relay)
    assert 'direction="tx",reason="loopback"} 2' in stats(relay, "--prometheus")


SPLICER = """import os, socket, sys
connection = socket.create_server(("", int(sys.argv[1]))).accept()[0]
out, into = os.pipe()
while count := os.splice(connection.fileno(), into, 1000):
    os.splice(out, connection.fileno(), count)"""


def test_spliced_bytes_count_as_the_kernels(lab: Lab) -> None:
    splicer = lab.near.serve(sys.executable, "-c", SPLICER, PORT, shunt=True)
    client = lab.far.connect(lab.near, socket.SOCK_STREAM)

    client.send(bytes(700))

    assert client.recv(1000) == bytes(700)
    wait_until(
        "both directions are counted",
        lambda: any(
            it["kernel_rx_bytes"] == it["kernel_tx_bytes"] == 700 for it in splicer.sockets()
        ),
    )


BUSY_LOOPBACK = """import os, select, socket, sys, threading
listener = socket.create_server(("", int(sys.argv[1])))
sender = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
reader = listener.accept()[0]
waiter = select.poll()
waiter.register(reader, select.POLLIN)

def send():
    for _ in range(500):
        sender.send(bytes(10))

threads = [threading.Thread(target=send) for _ in range(2)]
for thread in threads:
    thread.start()
for turn in range(1000):
    waiter.poll()
    if turn % 100 == 0:
        reader.recv(1, socket.MSG_PEEK)
    reader.recv(10, socket.MSG_WAITALL)
for thread in threads:
    thread.join()
if os.fork() == 0:
    send()
    os._exit(0)
for line in sys.stdin:
    print(os.wait()[1], flush=True)
"""


def test_the_calls_of_a_busy_connection_on_the_kernel_are_counted_exactly(lab: Lab) -> None:
    """Most of them take no lock. A peek is no message, and a child counts for itself."""
    program = lab.near.start(sys.executable, "-c", BUSY_LOOPBACK, PORT, shunt=True, local="off")

    assert program.ask("how has the child ended?") == "0"

    names = [f"kernel_{way}_{unit}" for way in ("tx", "rx") for unit in ("packets", "bytes")]
    counts = [[each[name] for name in names] for each in program.sockets()]
    assert counts == [[0, 0, 0, 0], [1000, 10_000, 0, 0], [0, 0, 1000, 10_000]]
    (poll,) = program.report()["multiplexers"]
    assert (poll["calls"], poll["kernel_ready"]) == (1000, 1000)


CHURNER = """import socket, sys
listener = socket.create_server(("127.0.0.1", 0))
for _ in range(500):
    socket.create_connection(listener.getsockname()).close()
    listener.accept()[0].close()
lasting = socket.create_connection(listener.getsockname())
for line in sys.stdin:
    print("%s:%d" % lasting.getsockname(), flush=True)
"""


def test_a_connection_made_amid_churn_is_listed_with_its_address(lab: Lab) -> None:
    client = lab.near.start(sys.executable, "-c", CHURNER, shunt=True)
    address = client.ask("address?").strip()

    assert [it["local"] for it in client.sockets() if it["remote"]] == [address]
