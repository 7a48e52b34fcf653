"""libvma's variables that have no `SHUNT_*` setting do what they do there."""

import sys
from typing import Any

import pytest

from testbed.cards import Card
from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.needs_shunt
on_packet = pytest.mark.parametrize("device", ["packet"])


def start(lab: Lab, variables: str, transport: str, *check: str) -> Process:
    """programs/waiter.py under Shunt, with its echo server."""
    if transport == "udp":
        lab.far.serve(sys.executable, "-S", PROGRAMS / "udp_echo.py", PORT)
    else:
        lab.far.serve("socat", f"TCP-LISTEN:{PORT},nodelay", "PIPE")
    program = (sys.executable, "-S", PROGRAMS / "waiter.py", transport, lab.far.address, PORT)
    client = lab.near.start("env", *variables.split(), *program, *check, shunt=True)

    def publishes() -> bool:
        client.assert_running()
        return any(path.stat().st_size for path in lab.stats_folder.iterdir())

    wait_until("it has a socket", publishes)
    wait_until("it talks", lambda: lab.near.sh(f"ss -Hntu dport = {PORT}"))
    return client


def accelerated(client: Process, messages: int = 100) -> dict[str, Any]:
    """The client's counters, once Shunt has received `messages` more for it."""
    goal = client.report()["totals"]["rx_packets"] + messages
    wait_until("it is accelerated", lambda: client.report()["totals"]["rx_packets"] >= goal)
    return client.report()


@on_packet
@pytest.mark.parametrize(
    ("transport", "call"), [("tcp", "epoll"), ("udp", "poll"), ("tcp", "recv")]
)
def test_a_socket_moves_to_the_ring_of_the_thread_that_waits(
    lab: Lab, transport: str, call: str
) -> None:
    variables = "SHUNT_ADOPT=always VMA_RING_ALLOCATION_LOGIC_RX=20 VMA_RING_MIGRATION_RATIO_RX=5"
    client = start(lab, variables, transport, "echo_on_another_thread", call)

    wait_until("it moves", lambda: client.report()["totals"]["migrations"])

    report = accelerated(client)
    assert [it["thread"] for it in report["sockets"]] == [int(client.stdout)]
    left, joined = (ring["rx_packets"] for ring in report["rings"])
    left_later, joined_later = (ring["rx_packets"] for ring in accelerated(client)["rings"])
    assert left_later == left and joined_later > joined
    client.finish()


@on_packet
@pytest.mark.parametrize("call", ["epoll", "poll", "select"])
def test_blocking_calls_and_multiplexers_spin_apart(lab: Lab, call: str) -> None:
    client = start(lab, "VMA_RX_POLL=-1 VMA_SELECT_POLL=0", "udp", "echo", "recv", call)

    def both_have_waited() -> bool:
        report = accelerated(client)
        return bool(report["totals"]["poll_hits"] and report["multiplexers"][0]["wake_ups"])

    wait_until("both have waited", both_have_waited)
    report = client.report()
    (multiplexer,) = report["multiplexers"]
    assert (multiplexer["call"], multiplexer["spin_us"], multiplexer["errors"]) == (call, 0, 0)
    assert multiplexer["ready"] > 0 and report["totals"]["poll_misses"] == 0


@on_packet
@pytest.mark.parametrize(("one_in", "calls_with_both"), [(1, 8), (2, 4)])
def test_select_skips_the_kernel(lab: Lab, one_in: int, calls_with_both: int) -> None:
    client = start(lab, f"VMA_SELECT_SKIP_OS={one_in}", "udp", "poll_with_a_pipe")
    accelerated(client)

    counts = client.finish().split()

    # The service thread may hold the ring at a call, which then asks the kernel after all.
    assert counts.count("2") >= calls_with_both and ("1" in counts) == (one_in != 1)


@on_packet
def test_an_unserved_call_is_logged_in_detail(lab: Lab) -> None:
    variables = "VMA_EXCEPTION_HANDLING=1 VMA_LOG_DETAILS=2 VMA_THREAD_MODE=3"
    client = start(lab, variables, "tcp", "send_urgent_data")
    accelerated(client)

    client.finish()

    pid = client.popen.pid
    assert f"shunt[pid={pid} tid={pid}]: fd 3 is no longer accelerated" in client.stderr


@on_packet
def test_without_congestion_control_the_window_is_wide_open(lab: Lab) -> None:
    client = start(lab, "VMA_TCP_CC_ALGO=2", "tcp", "echo", "recv")

    wait_until("it shows", lambda: accelerated(client)["sockets"][0]["cwnd_bytes"] > 64 << 20)


@on_packet
def test_no_rule_accelerates_a_socket_that_must_opt_in(lab: Lab) -> None:
    rules = lab.write("libvma.conf", "use vma tcp_client *:*:*:*")
    variables = f"VMA_OFFLOADED_SOCKETS=0 VMA_CONFIG_FILE={rules} VMA_STATS_FD_NUM=0"
    client = start(lab, variables, "tcp", "echo", "recv")

    wait_until("it echoes", lambda: client.report()["totals"]["kernel_rx_packets"] > 500)

    report = client.report()
    assert (report["totals"]["adoptions"], report["sockets"]) == (0, [])


@pytest.mark.parametrize("device", ["mlx5"])
@pytest.mark.parametrize(("refuses", "counter"), [(0, "drops_send_full"), (1, "tx_eagains")])
def test_a_send_to_a_full_ring_is_refused_or_dropped(lab: Lab, refuses: int, counter: str) -> None:
    variables = f"SHUNT_ADOPT=always VMA_TX_WRE=16 VMA_TX_NONBLOCKED_EAGAINS={refuses}"
    client = start(lab, variables, "udp", "flood")
    accelerated(client, 5)
    meter = Meter(lab.near)
    client.close_input()
    wait_until("it floods", lambda: client.stdout)

    Card(client).control("hold")

    wait_until("the ring is full", lambda: client.report()["totals"][counter] > 1)
    assert ("refused" in client.stdout) == refuses and meter.read()["UdpOutDatagrams"] == 0


@pytest.mark.parametrize("device", ["mlx5"])
@pytest.mark.parametrize("mode", [0, 3])
def test_hardware_stamps_are_refused_or_on_the_system_s_clock(lab: Lab, mode: int) -> None:
    client = start(lab, f"SHUNT_ADOPT=always VMA_HW_TS_CONVERSION={mode}", "udp", "time_an_echo")
    accelerated(client, 5)

    client.close_input()

    wait_until("it ends", lambda: client.popen.poll() is not None)
    assert ("PermissionError" in client.stderr) == (mode == 0), client
    if mode:
        before, stamp, after = map(int, client.stdout.split())
        assert before <= stamp <= after
