"""A libvma deployment switches by changing LD_PRELOAD alone."""

import json
import sys

import pytest

from testbed.lab import PORT, SHUNT, Lab, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

PRELOAD = ("env", f"LD_PRELOAD={SHUNT.with_name('libshunt.so')}", "SHUNT_INTERFACES=wire0")
RULES = f"""application-id sockperf *
use vma tcp_server *:{PORT}
use vma udp_receiver *:{PORT}
use os  tcp_server *:*
use os  udp_receiver *:*
use os  udp_sender *:*
"""
SHOW_DEFAULTS = """from socket import *
tcp, udp = socket(), socket(type=SOCK_DGRAM)
print([
    tcp.getsockopt(IPPROTO_TCP, TCP_NODELAY),
    tcp.getsockopt(IPPROTO_TCP, TCP_MAXSEG),
    int(tcp.getsockopt(IPPROTO_TCP, TCP_CONGESTION, 16).startswith(b"reno")),
    udp.getsockopt(IPPROTO_IP, IP_MULTICAST_LOOP),
])
"""


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_sockperf_is_accelerated_on_exactly_the_allowed_ports(lab: Lab, transport: str) -> None:
    libvma = ("VMA_SPEC=latency", f"VMA_CONFIG_FILE={lab.write('libvma.conf', RULES)}")
    for port in PORT, PORT + 1:
        where = ["--ip", lab.near.address, "--port", port] + ["--tcp"] * (transport == "tcp")
        server = lab.near.start(*PRELOAD, *libvma, "sockperf", "server", *where)
        wait_until("it listens", lambda: lab.near.sh(f"ss -Hlntu sport = {port}"))  # noqa: B023

        # A busy machine may spend all of a short run opening the ring.
        for seconds in 1, 5, 25:
            lab.far.start("sockperf", "ping-pong", *where, "--time", seconds).finish()
            report = lab.far.start(SHUNT, "stats", "--json", "--pid", server.popen.pid).finish()
            totals = json.loads(report)["processes"][0]["totals"]
            if port != PORT or totals["rx_packets"] > totals["kernel_rx_packets"]:
                break

        if port == PORT:
            assert totals["rx_packets"] > totals["kernel_rx_packets"]
        else:
            assert totals["kernel_rx_packets"] > totals["rx_packets"] == totals["tx_packets"] == 0
        server.popen.kill()


def test_socket_defaults_apply_to_new_sockets(lab: Lab) -> None:
    libvma = ("VMA_TCP_NODELAY=1", "VMA_MSS=1000", "VMA_TCP_CC_ALGO=0", "VMA_TX_MC_LOOPBACK=0")

    shown = lab.near.start(*PRELOAD, *libvma, sys.executable, "-c", SHOW_DEFAULTS).finish()

    assert json.loads(shown) == [1, 1000, 1, 0]


def test_the_bare_library_warns_of_a_wrong_value_and_carries_on(lab: Lab) -> None:
    log = lab.folder / "log"
    settings = ("SHUNT_SPIN=long", f"VMA_LOG_FILE={log}")
    program = lab.near.start(*PRELOAD, *settings, sys.executable, "-c", SHOW_DEFAULTS)

    assert json.loads(program.finish())[0] == 0
    assert "SHUNT_SPIN" in log.read_text() and program.stderr == ""


def test_a_group_that_never_applies_is_reported_once(lab: Lab) -> None:
    groups = (f"application-id {name} *\nuse os tcp_server *:*\n" for name in ("*", "late"))
    rules = str(lab.write("rules.conf", "".join(groups)))
    command = sys.executable, "-c", "import socket; socket.socket(type=2).bind(('', 0))"

    bare = lab.near.start(*PRELOAD, *command, rules=rules)
    launched = lab.near.start(*command, shunt=True, rules=rules)

    for program in bare, launched:
        program.finish()
        assert program.stderr.count("never applies") == 1


def test_strict_makes_a_start_without_a_device_fatal(lab: Lab) -> None:
    settings = ("SHUNT_INTERFACES=absent0", "SHUNT_STRICT=1")
    program = lab.near.start(*PRELOAD, *settings, "sockperf", "server", "--port", PORT)

    wait_until("it ends", lambda: program.popen.poll() is not None)
    assert program.popen.returncode != 0 and "absent0" in program.stderr
