"""What is particular to the `xdp` device: it owns an interface's queues, and gives them back."""

import signal
import socket
import sys

import pytest

from testbed.clients import echo, receive_exactly
from testbed.lab import PATIENCE, PORT, PROGRAMS, SHUNT, Lab, Meter, Process, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["xdp"])]


def has_program(lab: Lab) -> bool:
    return "prog/xdp" in lab.near.sh("ip -details link show wire0")


def ring_of(process: Process) -> dict[str, object]:
    (ring,) = process.report()["rings"]
    return dict(ring)


def start_echoing(lab: Lab, port: int = PORT, clients: int = 1) -> Process:
    """A UDP server that has been seen to bypass the kernel."""
    server = lab.near.start(
        sys.executable, PROGRAMS / "udp_echo.py", port, shunt=True, adopt="always"
    )
    wait_until("the server listens", lambda: lab.near.sh(f"ss -Hlnu sport = {port}"))
    sockets = [lab.far.open_socket(socket.SOCK_DGRAM) for _ in range(clients)]
    for client in sockets:
        client.connect((lab.near.address, port))
    echo(sockets, 3)
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(echo(sockets, 20), 0.95)
    return server


@pytest.mark.parametrize("version", [4, 6])
def test_a_stream_is_whole_and_the_offloads_stay_on(lab: Lab, tools: Tools, version: int) -> None:
    def offloads() -> list[str]:
        return [host.sh("ethtool -k wire0") for host in (lab.near, lab.far)]

    before, address = offloads(), lab.far.addresses[version]
    assert "tcp-segmentation-offload: on" in before[0]
    far = End(tools, lab.far, address, "--echo")
    near = End(tools, lab.near, address, shunt=True, adopt="always")

    near.assert_settles_on_the_fast_path()

    assert ring_of(near.process)["device"] == "xdp"
    assert (
        "tx-checksumming: on" in offloads()[0] and "tcp-segmentation-offload: on" in offloads()[0]
    )
    finish(near, far)
    wait_until("the program is gone", lambda: not has_program(lab))
    assert offloads() == before


def test_a_bulk_stream_is_left_to_the_kernel_until_it_turns_to_small_messages(lab: Lab) -> None:
    program = (sys.executable, PROGRAMS / "forking_echo.py", PORT)
    server = lab.near.serve(*program, shunt=True)
    client = lab.far.connect(lab.near)

    def reasons() -> set[str | None]:
        return {each["reason"] for each in server.sockets() if each["remote"]}

    for _ in range(100):
        client.sendall(bytes(30_000))
        receive_exactly(client, 30_000)

    assert reasons() == {"bulk"} and not has_program(lab)
    wait_until("it is adopted", lambda: echo([client], 20) and reasons() == {None})
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(echo([client], 100), 0.95)


def test_flows_arrive_on_every_queue(lab: Lab) -> None:
    for host in lab.near, lab.far:
        host.sh("ethtool -L wire0 rx 2 tx 2")

    server = start_echoing(lab, clients=32)

    assert ring_of(server)["device"] == "xdp"
    statistics = lab.near.sh("ethtool -S wire0")
    assert "rx_queue_1_xdp_redirect" in statistics and "xdp_redirect: 0\n" not in statistics


def test_a_second_process_gets_packet_and_is_told_why(lab: Lab) -> None:
    first, second = start_echoing(lab), start_echoing(lab, PORT + 1)

    assert [ring_of(each)["device"] for each in (first, second)] == ["xdp", "packet"]
    reason = "cannot use xdp: the interface already has an XDP program"
    assert [ring_of(each)["fallback"] for each in (first, second)] == [None, reason]
    assert reason in second.stderr
    shown = lab.near.sh(f"{SHUNT} stats --pid {second.popen.pid}")
    assert f"wire0 fell back to packet: {reason}" in shown


def test_the_queues_are_free_however_their_owner_ends(lab: Lab) -> None:
    for ending in signal.SIGINT, signal.SIGKILL, signal.SIGTERM:
        server = start_echoing(lab)
        assert ring_of(server)["device"] == "xdp"
        server.popen.send_signal(ending)
        server.popen.wait(PATIENCE)
        wait_until("the program is gone", lambda: not has_program(lab))


def test_the_watcher_delivers_a_killed_senders_bytes_and_detaches(lab: Lab, tools: Tools) -> None:
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()
    meter = Meter(lab.near)
    victim = End(tools, lab.near, lab.far.address, "--deaf", shunt=True, adopt="always")
    connection = lab.cleanup.enter_context(listener.accept()[0])
    connection.settimeout(PATIENCE)
    with connection.makefile("rb") as stream:
        data = stream.read(2 * MEGABYTE)
        meter.assert_bytes_bypassed(len(data), 0.95)
        assert has_program(lab)

        victim.process.popen.kill()
        data += stream.read()

    pattern = tools.pattern.read_bytes()
    assert len(data) >= victim.counts()[0]
    assert (pattern * (len(data) // len(pattern) + 1)).startswith(data)
    wait_until("nothing is left", lambda: not (has_program(lab) or lab.near.namespace.pids()))


def test_a_forked_child_keeps_nothing_attached(lab: Lab) -> None:
    program = (sys.executable, PROGRAMS / "forking_echo.py", PORT)
    parent = lab.near.serve(*program, shunt=True, adopt="always")
    client, meter = lab.far.connect(lab.near), Meter(lab.near)
    meter.assert_packets_bypassed(echo([client], 200), 0.9)
    assert has_program(lab)

    client.sendall(b"fork")
    assert parent.popen.wait(PATIENCE) == 0

    wait_until("the child alone is left", lambda: len(lab.near.namespace.pids()) == 1)
    wait_until("the program is gone", lambda: not has_program(lab))
    assert ring_of(start_echoing(lab))["device"] == "xdp"
