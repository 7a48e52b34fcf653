"""Programs that depend on particular options and control messages are accelerated."""

import socket
import struct
import sys
from collections.abc import Callable

import pytest

from testbed.lab import PORT, PROGRAMS, Host, Lab, Meter, wait_until

SHARE = 0.95
SO_RCVBUFFORCE, SO_MAX_PACING_RATE, UDP_SEGMENT, ECT_0 = 33, 47, 103, 2


def assert_steady_load_bypassed(load: Callable[[], int], *hosts: Host) -> None:
    """`load` returns how many messages it has made."""
    for host in hosts:
        host.warm_up(load)
    meters = [Meter(host) for host in hosts]
    messages = load()
    for meter in meters:
        meter.assert_packets_bypassed(messages, SHARE)


@pytest.mark.parametrize("device", ["packet"])
def test_grpc_client_and_server(lab: Lab) -> None:
    program = sys.executable, PROGRAMS / "grpc_echo.py", PORT
    lab.far.serve(*program, shunt=True)
    client = lab.near.start(*program, lab.far.address, shunt=True)

    def call() -> int:
        assert client.ask("100") == "done"
        return 200

    assert_steady_load_bypassed(call, lab.near, lab.far)


@pytest.mark.parametrize("device", ["packet", "xdp", "model", "mlx5"])
def test_quic_server(lab: Lab) -> None:
    server = lab.near.serve(sys.executable, PROGRAMS / "quic_like.py", PORT, shunt=True)
    clients = [lab.far.connect(lab.near, socket.SOCK_DGRAM, version) for version in (4, 6)]
    clients[0].setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
    clients[1].setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVTCLASS, 1)
    datagrams = [bytes([number]) * 1200 for number in range(5)]

    def exchange() -> int:
        for client in 50 * clients:
            client.sendmsg(datagrams, [(socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", 1200))])
            answers = [client.recvmsg(2000, 64) for _ in 2 * datagrams]
            assert sorted(data for data, *_ in answers) == sorted(2 * datagrams)
            assert {control[0][2][0] for _, control, *_ in answers} == {ECT_0}
        return 200

    assert_steady_load_bypassed(exchange, lab.near)

    if lab.device == "packet":
        # The kernel has not cut the client's sends up, so they are read whole.
        before = int(server.ask(""))
        assert exchange() == 2 * (int(server.ask("")) - before)


@pytest.mark.parametrize("device", ["packet", "xdp", "model", "mlx5", "verbs"])
def test_feed_handler_and_order_gateway(lab: Lab) -> None:
    lab.far.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    lab.far.start("socat", f"TCP-LISTEN:{PORT}", "PIPE")
    wait_until("the market listens", lambda: lab.far.sh(f"ss -Hlnt sport = {PORT}"))
    program = "env", "VMA_HW_TS_CONVERSION=3", sys.executable, PROGRAMS / "gateway.py"
    gateway = lab.near.start(*program, lab.far.address, PORT, shunt=True)
    by_card = []

    def trade() -> int:
        by_card.append(int(gateway.ask("100")))
        return 600

    assert_steady_load_bypassed(trade, lab.near)

    assert by_card[-1] == (200 if lab.device in ("model", "mlx5", "verbs") else 0)


# A paced socket keeps its card's queue full.
SEGMENTED_FLOOD = f"""import select, socket, struct, sys
s = socket.socket(type=socket.SOCK_DGRAM)
s.connect((sys.argv[1], {PORT}))
s.setsockopt(socket.SOL_SOCKET, {SO_MAX_PACING_RATE}, 5_000_000)
s.setsockopt(socket.IPPROTO_UDP, {UDP_SEGMENT}, 1200)
for line in sys.stdin:
    for first in range(0, 1000, 40):
        data = b"".join(struct.pack("I1196x", first + number) for number in range(40))
        while True:
            select.select([], [s], [])
            try:
                assert s.send(data, socket.MSG_DONTWAIT) == len(data)
                break
            except BlockingIOError:
                pass
    print(flush=True)
"""


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["model"])
@pytest.mark.parametrize("queue", ["128", "16"])
def test_a_segmented_send_goes_whole_or_not_at_all(lab: Lab, queue: str) -> None:
    receiver = lab.far.open_socket(socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
    receiver.bind(("", PORT))
    program = sys.executable, "-c", SEGMENTED_FLOOD, lab.far.address
    sender = lab.near.start(*program, shunt=True, send_queue=queue, adopt="always")

    def flood() -> int:
        sender.ask("")
        numbers = [struct.unpack_from("I", receiver.recv(2000))[0] for _ in range(1000)]
        assert numbers == list(range(1000))
        return 25

    if queue == "16":
        # No message fits, so the kernel sends them.
        flood()
        flood()
        assert sender.sockets()[0]["tx_packets"] == 0
    else:
        assert_steady_load_bypassed(flood, lab.near)
        assert sender.sockets()[0]["tx_eagains"] != 0


# Each input line is a statement about `s`, which sends the datagram of each of many exchanges.
UNUSUAL_CLIENT = f"""import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
s.connect((sys.argv[1], {PORT}))
for line in sys.stdin:
    for _ in range(50):
        exec(line)
        s.recv(9999)
    print(flush=True)
"""


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["packet"])
def test_stats_name_what_keeps_a_direction_on_the_kernel(lab: Lab) -> None:
    lab.far.serve(sys.executable, PROGRAMS / "udp_echo.py", PORT)
    client = lab.near.start(sys.executable, "-c", UNUSUAL_CLIENT, lab.far.address, shunt=True)

    def shown_after(statement: str) -> tuple[object, ...]:
        client.ask(statement)
        (report,) = client.sockets()
        return tuple(report[key] for key in ("accelerated", "tx_reason", "tx_cause", "rx_reason"))

    wait_until("it is accelerated", lambda: shown_after("s.send(b'x')")[0])
    flagged = shown_after("s.send(b'x', socket.MSG_DONTROUTE)")
    assert flagged == (False, "unusual_call", "MSG_DONTROUTE", None)
    unchecked = shown_after("s.setsockopt(socket.SOL_SOCKET, 11, 1); s.send(b'x')")
    assert unchecked == (False, "socket_option", "SO_NO_CHECK", "socket_option")
