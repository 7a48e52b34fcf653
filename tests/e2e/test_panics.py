"""A panic inside Shunt returns the sockets to the kernel, and the program goes on unharmed.

`SHUNT_TEST_PANIC` arms traps in cold code. Those in the capture code lie in the middle of a send
or a receive, and spring only once `shunt dump` runs.
"""

import re
import sys

import pytest

from testbed.lab import PORT, PROGRAMS, SHUNT, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.needs_shunt


def start(lab: Lab, traps: str, **settings: str) -> Process:
    python = (sys.executable, "-S")
    lab.far.serve(*python, PROGRAMS / "listener.py", "tcp", PORT)
    lab.far.start(*python, PROGRAMS / "udp_echo.py", PORT)
    wait_until("both serve", lambda: lab.far.sh(f"ss -Hlnu sport = {PORT}"))
    argv = (*python, PROGRAMS / "survivor.py", lab.far.address, PORT)
    program = lab.near.start(*argv, shunt=True, adopt="always", test_panic=traps, **settings)
    wait_until("it uses both sockets", lambda: lab.far.namespace.counters()["UdpInDatagrams"])
    return program


def await_acceleration(lab: Lab, program: Process) -> None:
    def messages() -> int:
        return sum(it["rx_packets"] for it in program.sockets() if it["protocol"] == "udp")

    def is_bypassed() -> bool:
        meter, before = Meter(lab.near), messages()
        wait_until("it goes on", lambda: messages() > before + 1)
        return meter.packets() == 0

    wait_until("the kernel sees neither socket", is_bypassed)


def fork(program: Process) -> None:
    assert program.popen.stdin
    program.popen.stdin.write(b"\n")
    program.popen.stdin.flush()
    wait_until("it has forked", lambda: program.stdout or program.popen.poll() is not None)


def assert_survives(lab: Lab, program: Process, traps: str, output: str = "") -> None:
    def is_on_the_kernel() -> bool:
        return [it["reason"] for it in program.sockets()] == ["internal_error"] * 2

    wait_until("both sockets are handed back", is_on_the_kernel)
    meter = Meter(lab.near)
    wait_until("the kernel carries them", lambda: meter.read()["UdpInDatagrams"] > 2)
    assert program.finish() == output + "intact\n"
    places = re.findall(r"^shunt: internal error.* trap at (\w+)$", program.stderr, re.MULTILINE)
    assert places == [trap.partition(":")[0] for trap in traps.split(",")]
    assert lab.near.namespace.counters()["TcpOutRsts"] == 0


@pytest.mark.parametrize(
    "traps",
    ["sent:1", "sent:2", "received:2", "sent:3,restore:1"],
)
def test_in_the_middle_of_a_data_call(lab: Lab, traps: str) -> None:
    program = start(lab, traps)
    await_acceleration(lab, program)

    lab.far.start(SHUNT, "dump", "--pid", program.popen.pid, "-w", lab.folder / "capture")

    assert_survives(lab, program, traps)


@pytest.mark.parametrize("device, traps", [("model", "aside:20"), ("packet", "sleep:200")])
def test_after_a_short_receive_or_in_a_wait(lab: Lab, traps: str) -> None:
    program = start(lab, traps, spin="0")
    wait_until("it panics", lambda: program.stderr)

    assert_survives(lab, program, traps)


@pytest.mark.parametrize("device", ["packet"])
def test_in_the_service_thread(lab: Lab) -> None:
    traps = "service:1"
    program = start(lab, traps)
    await_acceleration(lab, program)

    # The service thread's trap is in the code that changes the log level.
    (lab.folder / "vma_stats").symlink_to(SHUNT)
    lab.far.start(lab.folder / "vma_stats", "-p", program.popen.pid, "-l", "error", "-c", 1)

    assert_survives(lab, program, traps)


@pytest.mark.parametrize("device", ["packet"])
def test_before_a_fork(lab: Lab) -> None:
    program = start(lab, "fork:1")
    await_acceleration(lab, program)

    fork(program)

    assert_survives(lab, program, "fork:1", "forked\n")


@pytest.mark.parametrize("device", ["packet"])
def test_a_child_that_panics_leaves_its_parent_alone(lab: Lab) -> None:
    program = start(lab, "child:1")
    await_acceleration(lab, program)

    fork(program)

    await_acceleration(lab, program)
    assert program.finish() == "forked\nintact\n"
    assert program.stderr.endswith("trap at child\n")
