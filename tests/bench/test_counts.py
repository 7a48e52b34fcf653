"""Guards on what calls cost, in counts that do not depend on the machine's speed."""

import os
from statistics import median

import pytest

from bench import counts
from bench.contenders import shunt_on
from bench.match import arrange
from testbed.lab import wait_until

# The most instructions for the median call of 64 bytes on mlx5.
LIMITS = {
    "udp": {"send": 300, "recv": 350},
    "tcp": {"send": 500, "recv": 545},
}
# The same for the other styles of call, by protocol, style and function.
STYLE_LIMITS = {
    ("udp", "named", "sendto"): 300,
    ("udp", "named", "recvfrom"): 420,
    ("udp", "message", "sendmsg"): 350,
    ("udp", "message", "recvmsg"): 435,
    ("udp", "control", "send_control"): 420,
    ("udp", "control", "receive_control"): 560,
    ("udp", "stamped", "send_source"): 420,
    ("udp", "stamped", "receive_stamp"): 870,
    ("udp", "epoll", "epoll"): 720,
    ("udp", "epoll-many", "epoll_many"): 690,
    ("udp", "batch", "sendmmsg"): 205,
    ("udp", "batch", "recvmmsg"): 305,
    ("udp", "long", "write"): 455,
    ("udp", "named6", "sendto"): 310,
    ("udp", "named6", "recvfrom"): 460,
    ("udp", "control6", "send_control"): 430,
    ("udp", "control6", "receive_control"): 605,
    ("tcp", "message", "sendmsg"): 575,
    ("tcp", "message", "recvmsg"): 615,
    ("tcp", "epoll", "epoll"): 950,
    ("tcp", "poll", "poll"): 980,
    ("tcp", "select", "select"): 1390,
    ("tcp", "epoll-many", "epoll_many"): 910,
    ("tcp", "select-many", "select_many"): 960,
    ("tcp", "idle", "idle_epoll"): 240,
    ("tcp", "idle", "idle_recv"): 190,
    ("tcp", "long", "write"): 665,
    ("tcp", "bulk", "write"): 3700,
    ("tcp", "bulk", "read"): 9000,
    ("tcp", "epoll6", "write"): 490,
    ("tcp", "epoll6", "epoll"): 950,
}
FOREIGN_LIMIT = 30
ROUNDS = 100
STYLE_ROUNDS = 21


@pytest.mark.parametrize("protocol", LIMITS)
def test_a_message_on_mlx5(protocol: str) -> None:
    """Shunt's clock is stopped, so a slow or busy machine adds no timers to the calls."""
    limits = LIMITS[protocol]

    phases = counts.count_messages(shunt_on("mlx5"), protocol, ROUNDS, "frozen").phases

    rounds = phases["traffic"]
    medians = {call: median(each.instructions[call] for each in rounds) for call in limits}
    print(f"{protocol}, instructions: {medians}")
    assert len(rounds) == ROUNDS
    assert all(100 < medians[call] <= limits[call] for call in limits), (medians, limits)
    assert [each for each in rounds if each.system_calls or each.allocations] == []
    (control,) = phases["control"]
    assert control.system_calls and control.allocations, "opening a socket makes both"


@pytest.mark.parametrize("protocol", LIMITS)
def test_each_style_of_call_on_mlx5(protocol: str) -> None:
    profile = counts.count_styles(shunt_on("mlx5"), protocol, STYLE_ROUNDS, "frozen")

    calls = counts.calls_of(shunt_on("mlx5"), protocol)
    costs = {(protocol, call.style, call.function): call.cost(profile) for call in calls}
    print(f"instructions: {costs}")
    assert {
        call: cost for call, cost in costs.items() if not 100 < cost <= STYLE_LIMITS[call]
    } == {}
    for style in {call.style for call in calls}:
        rounds = profile.phases[style]
        assert len(rounds) == STYLE_ROUNDS
        assert median(each.system_calls + each.allocations for each in rounds) == 0, style


def test_a_call_on_a_foreign_descriptor() -> None:
    extra = counts.extra_on_foreign_descriptors(shunt_on("packet"))

    print(f"extra instructions: {extra}")
    assert min(extra.values()) > 0, "each call passes through Shunt"
    assert {call: n for call, n in extra.items() if n > FOREIGN_LIMIT} == {}


@pytest.mark.parametrize("device", ["packet", "mlx5"])
def test_a_program_without_a_socket_gets_no_thread_and_no_file(device: str) -> None:
    with arrange(shunt_on(device)) as match:
        program = match.start("sh", "-c", "echo started; read line; true")
        wait_until("it has started", lambda: program.stdout)

        assert os.listdir(f"/proc/{program.popen.pid}/task") == [str(program.popen.pid)]
        assert sorted(os.listdir(f"/proc/{program.popen.pid}/fd")) == ["0", "1", "2"]
        assert list(match.lab.stats_folder.iterdir()) == []
        assert "libshunt.so" in open(f"/proc/{program.popen.pid}/maps").read()
        program.finish()
