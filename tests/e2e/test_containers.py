"""A program's end, when its watcher dies with it, leaves the peer what the kernel would."""

import os
import socket
import subprocess
from pathlib import Path
from signal import Signals

import pytest

from testbed.clients import count_to_end, echo, receive_exactly
from testbed.lab import PATIENCE, PORT, PROGRAMS, Lab, Meter, wait_until

# The length of the first message of programs/mortal.c.
NAME_LEN = 32
# Each way to end, and its exit code. A negative one is a signal.
UNDER_AN_INIT = {
    "term": -Signals.SIGTERM,
    "realtime": -(Signals.SIGRTMIN + 3),
    "pipe": -Signals.SIGPIPE,
    "fault": -Signals.SIGSEGV,
    "abort": -Signals.SIGABRT,
    "abort_past_handler": -Signals.SIGABRT,
    "abort_ignored": -Signals.SIGABRT,
    "overflow": -Signals.SIGSEGV,
    "overflow_in_thread": -Signals.SIGSEGV,
    "reset_and_raise": -Signals.SIGHUP,
    "one_shot": -Signals.SIGINT,
    "one_shot_fault": -Signals.SIGSEGV,
    "unblocked_by_ppoll": -Signals.SIGTERM,
    "in_other_thread": -Signals.SIGTERM,
    "while_blocked": -Signals.SIGALRM,
    "while_spinning": -Signals.SIGALRM,
    "fault_in_call": -Signals.SIGBUS,
    "exit_from_fault_in_call": Signals.SIGBUS,
}
AS_PROCESS_1 = {
    "fault": -Signals.SIGSEGV,
    "overflow": -Signals.SIGSEGV,
    "ignored_by_init": 7,
    "_exit": 3,
    "exit_group": 4,
    "quick_exit": 5,
}


@pytest.fixture(scope="module")
def mortal(tmp_path_factory: pytest.TempPathFactory) -> Path:
    program = tmp_path_factory.mktemp("mortal") / "mortal"
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-pthread"]
    subprocess.run(["cc", *flags, "-o", program, PROGRAMS / "mortal.c"], check=True)
    return program


@pytest.mark.parametrize("role", ["init", "alone"])
def test_the_peer_gets_every_byte_and_the_status_is_the_same(
    lab: Lab, mortal: Path, role: str
) -> None:
    endings = UNDER_AN_INIT if role == "init" else AS_PROCESS_1
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()
    command = ("unshare", "--pid", "--fork", "--mount-proc", mortal, lab.far.address, PORT, role)
    programs = {
        name: lab.near.start(*command, name, shunt=True, adopt="always") for name in endings
    }
    peers: dict[str, socket.socket] = {}
    for _ in endings:
        peer = lab.cleanup.enter_context(listener.accept()[0])
        peer.settimeout(PATIENCE)
        peers[receive_exactly(peer, NAME_LEN).rstrip(b"\0").decode()] = peer
    lab.near.warm_up(lambda: echo(list(peers.values()), 10))

    meter = Meter(lab.near)
    for peer in peers.values():
        peer.sendall(b"!")
    wait_until("each has filled its buffer", lambda: all(it.stdout for it in programs.values()))
    accepted = {name: int(program.stdout) for name, program in programs.items()}
    meter.assert_bytes_bypassed(sum(accepted.values()), 0.995)
    for program in programs.values():
        program.close_input()

    codes = {name: program.popen.wait(PATIENCE) for name, program in programs.items()}
    if role == "init":
        statuses = {name: int(program.stdout.split()[1]) for name, program in programs.items()}
        codes = {name: os.waitstatus_to_exitcode(status) for name, status in statuses.items()}
    assert codes == endings
    assert {name: count_to_end(peer) for name, peer in peers.items()} == accepted


@pytest.mark.needs_shunt
@pytest.mark.parametrize("device", ["packet"])
def test_a_hand_back_that_hangs_does_not_hang_the_death(lab: Lab, mortal: Path) -> None:
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()
    program = lab.near.start(
        mortal, lab.far.address, PORT, "alone", "term", shunt=True, adopt="always"
    )
    peer = lab.cleanup.enter_context(listener.accept()[0])
    peer.settimeout(PATIENCE)
    receive_exactly(peer, NAME_LEN)
    lab.near.warm_up(lambda: echo([peer], 50))
    peer.sendall(b"!")
    wait_until("it has filled its buffer", lambda: program.stdout)
    (watcher,) = set(lab.near.namespace.pids()) - {program.popen.pid}

    # A hand-back waits for the watcher's answer, for longer than a dying process may.
    os.kill(watcher, Signals.SIGSTOP)
    program.close_input()

    assert program.popen.wait(PATIENCE) == -Signals.SIGTERM
    assert "the watcher does not answer" not in program.stderr
    os.kill(watcher, Signals.SIGCONT)
    assert count_to_end(peer) == int(program.stdout)
