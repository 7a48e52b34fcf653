"""Guards on what calls cost, in counts that do not depend on the machine's speed."""

import os

import pytest

from bench import counts
from bench.contenders import shunt_on
from bench.match import arrange
from testbed.lab import wait_until

# The most instructions for one call of 64 bytes on mlx5, when no periodic work falls due in it.
LIMITS = {
    ("udp", "send"): 280,
    ("udp", "recv"): 350,
    ("tcp", "send"): 480,
    ("tcp", "recv"): 700,
}
FOREIGN_LIMIT = 30

ROUNDS = 100
ATTEMPTS = 10
WITNESSES = 3


@pytest.mark.parametrize("protocol", ["udp", "tcp"])
def test_a_message_on_mlx5(protocol: str) -> None:
    """A longer path raises every round's count, while a busy machine adds timers to only some."""
    limits = {call: limit for (name, call), limit in LIMITS.items() if name == protocol}
    rounds, least = [], {}
    for _ in range(ATTEMPTS):
        phases = counts.count_messages(shunt_on("mlx5"), protocol, ROUNDS).phases
        rounds += phases["traffic"]
        if len(rounds) > ROUNDS // 2:
            least = {c: sorted(r.instructions[c] for r in rounds)[WITNESSES] for c in limits}
            if all(least[call] <= limits[call] for call in limits):
                break

    print(f"{protocol}, instructions: {least}")
    assert least and all(100 < least[call] <= limits[call] for call in limits), f"limits: {limits}"
    (control,) = phases["control"]
    assert control.system_calls and control.allocations, "opening a socket makes both"
    # A list that grows for the last time, or a lock that meets the service thread, is rare.
    assert sum(each.system_calls > 0 for each in rounds) <= len(rounds) // 10
    assert sum(each.allocations > 0 for each in rounds) <= len(rounds) // 10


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
